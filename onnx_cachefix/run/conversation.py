"""Feed tokens to a fixed file through whichever interface it has."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.engines import Engine
from onnx_cachefix.run.interface import Interface
from onnx_cachefix.step.inputs import CONTROL_ROLES, Placement, Role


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
        self._interface, self._engine = interface, engine
        self._mask = np.zeros((rows, 0), np.int64)
        self.length, self._reached = interface.cache_length or length, 0

        def fresh(past: ir.Value, present: ir.Value) -> Array:
            slots = 0 if interface.grows else interface.windows.get(past, length)
            declared = enumerate(present.shape or past.shape or ())
            shape = [dim if isinstance(dim, int) else {0: rows, 2: slots}.get(axis, 0) for axis, dim in declared]
            return np.zeros(shape, np.float32) if noise is None else noise.standard_normal(shape, np.float32)

        engine.set_states(fresh(past, present) for past, present in interface.states)
        if context:
            engine.set_context(context)

    def feed(
        self, tokens: Array, positions: Array, is_token: Array | None = None, given: Mapping[str, Array] | None = None
    ) -> list[Array]:
        """Run one call on `tokens`, which are ids or embeddings, and return the file's results.

        `positions` and `is_token` are [rows, tokens]. The second is False for the padding of a folder's interface.
        `given` has inputs by name. Other positions equal `positions`, and other masks are causal.
        """
        interface = self._interface
        self._skip_to(int(positions[:, 0].max()))
        self._reached = int(positions.max()) + 1
        feeds = {str(interface.tokens.name): tokens, **(given or {})}
        if interface.mask is not None:
            self._mask = np.hstack([self._mask, np.ones_like(positions) if is_token is None else is_token])
            feeds[str(interface.mask.name)] = self._mask
        for each in interface.with_roles({*CONTROL_ROLES, Role.UNUSED}):
            if each.name not in feeds:
                feeds[each.name] = (
                    each.blank() if each.role is Role.UNUSED else each.control(Placement.of(positions, self.length))
                )
        return self._engine.run(feeds)

    def lengthen(self, length: int) -> None:
        """Make room for `length` positions. The file's cache length must be free."""
        interface = self._interface
        growing = {past for past, _ in interface.states if interface.has_slots(past) and past not in interface.windows}
        self._engine.change_states(lambda past, state: _with_slots(state, length) if past in growing else state)
        self.length = length

    def _skip_to(self, position: int) -> None:
        """Positions that were left out count as tokens whose keys and values are zero."""
        windows, reached = self._interface.windows, self._reached

        def slide(past: ir.Value, cache: Array) -> Array:
            if past not in windows:
                return cache
            evicted = max(0, position - windows[past]) - max(0, reached - windows[past])
            return _with_slots(cache[:, :, evicted:], cache.shape[2])

        if position > reached and windows:
            self._engine.change_states(slide)
        if self._interface.mask is not None and (gap := position - self._mask.shape[1]) > 0:
            self._mask = np.pad(self._mask, [(0, 0), (0, gap)], constant_values=1)
            if self._interface.grows:
                self.lengthen(position)


def _with_slots(cache: Array, length: int) -> Array:
    """Return the cache with zeros after it, up to `length` slots."""
    return np.pad(cache, [(0, 0), (0, 0), (0, length - cache.shape[2]), (0, 0)])
