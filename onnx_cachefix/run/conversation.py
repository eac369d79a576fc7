"""Feed tokens to a fixed file through whichever interface it has."""

import copy
import math
from collections.abc import Mapping

import numpy as np

from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.engines import Engine
from onnx_cachefix.run.ports import Interface, Port
from onnx_cachefix.step.inputs import Placement, Role


class Conversation:
    """Starts from states of zeros, or from those of an earlier conversation if given `noise`."""

    def __init__(
        self,
        interface: Interface,
        engine: Engine,
        rows: int,
        length: int,
        noise: np.random.Generator | None = None,
        context: Mapping[str, Array] | None = None,
    ) -> None:
        self._interface, self.engine, self._look_up = interface, engine, interface.look_up()
        self._tokens_name, self._mask = str(interface.tokens.name), np.zeros((rows, 0), np.int64)
        self.length, self._reached = interface.cache_length or length, 0
        drawn: dict[int, Array] = {}

        def fresh(port: Port) -> Array:
            slots = (port.window or length) if port.in_place else 0
            declared = enumerate(port.present.shape or port.past.shape or ())
            shape = [dim if isinstance(dim, int) else {0: rows, 2: slots}.get(axis, 0) for axis, dim in declared]
            if noise is None:
                return np.zeros(shape, np.float32)
            # Drawing is slow, so states of one size have the same numbers, each in other places.
            if (count := math.prod(shape)) not in drawn:
                drawn[count] = noise.standard_normal(count, np.float32)
            return np.roll(drawn[count], noise.integers(count or 1)).reshape(shape)

        engine.set_states(map(fresh, interface.ports))
        if context:
            engine.set_context(context)

    def fork(self) -> "Conversation":
        other = copy.copy(self)
        other.engine, other._look_up = self.engine.fork(), self._interface.look_up()
        return other

    def feed(
        self, tokens: Array, positions: Array, is_token: Array | None = None, given: Mapping[str, Array] | None = None
    ) -> list[Array]:
        """Run one call on `tokens`, which are ids or embeddings, and return the file's results.

        `positions` and `is_token` are [rows, tokens]. The second is False for the interface's padding.
        `given` has inputs by name. Other positions equal `positions`, and other masks are causal.
        Data and results begin with the rows and the tokens, wherever the file has those.
        """
        interface = self._interface.taking(positions.shape[1])
        if (first := max(positions[:, 0].tolist())) != self._reached:
            self._skip_to(first)
        self._reached = first + 1 if positions.shape[1] == 1 else int(positions.max()) + 1
        feeds = {self._tokens_name: self.as_data(tokens), **(given or {})}
        if interface.padding:
            self._mask = np.hstack([self._mask, np.ones_like(positions) if is_token is None else is_token])
            feeds |= {each.name: self._mask for each in interface.with_roles([Role.SLOT_MASK])}
        for each in interface.derived_inputs:
            if each.name not in feeds:
                feeds[each.name] = (
                    each.blank() if each.role is Role.UNUSED else each.control(Placement.of(positions, self.length))
                )
        if not interface.layouts:
            return self.engine.run(feeds)
        feeds |= {name: own.array_in_file(feeds[name]) for name, own in interface.layouts.items() if name in feeds}
        results = zip(interface.results, self.engine.run(feeds), strict=True)
        return [interface.layout_of(value).array_in_step(array) for value, array in results]

    def as_data(self, tokens: Array) -> Array:
        """Return the tokens as the decoder takes them: ids are looked up for one that takes embeddings."""
        return self._look_up(tokens) if self._look_up and tokens.ndim == 2 else tokens

    def lengthen(self, length: int) -> None:
        """Make room for `length` positions. The file's cache length must be free."""
        self.engine.change_states(lambda port, state: _with_slots(state, length) if port.has_every_slot else state)
        self.length = length

    def go_back(self, position: int) -> None:
        """Forget all from `position` on. Each state must have every slot; one in place is simply overwritten."""
        self._mask, self._reached = self._mask[:, :position], min(position, self._reached)
        if not self._interface.in_place:
            self.engine.change_states(lambda _, cache: cache[:, :, :position])

    def _skip_to(self, position: int) -> None:
        """Positions that were left out count as tokens whose keys and values are zero."""

        def slide(port: Port, cache: Array) -> Array:
            if port.window is None:
                return cache
            evicted = max(0, position - port.window) - max(0, self._reached - port.window)
            # The operator may leave anything in the slots that it has not filled yet.
            return _with_slots(cache[:, :, evicted : self._reached], cache.shape[2])

        if position > self._reached and any(port.window for port in self._interface.ports):
            self.engine.change_states(slide)
        if self._interface.padding and (gap := position - self._mask.shape[1]) > 0:
            self._mask = np.pad(self._mask, [(0, 0), (0, gap)], constant_values=1)
            if not self._interface.in_place:
                self.lengthen(position)


def _with_slots(cache: Array, length: int) -> Array:
    """Return the cache with zeros after it, up to `length` slots."""
    return np.pad(cache, [(0, 0), (0, 0), (0, length - cache.shape[2]), (0, 0)])
