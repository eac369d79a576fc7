"""Feed tokens to a fixed file through whichever interface it has."""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.nodes import dtype
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.engines import Engine
from onnx_cachefix.run.interface import Interface


class Conversation:
    """Starts from caches of zeros, or from those of an earlier conversation if given `noise`."""

    def __init__(
        self, interface: Interface, engine: Engine, rows: int, length: int, noise: np.random.Generator | None = None
    ) -> None:
        self._interface, self._engine = interface, engine
        self._mask = np.zeros((rows, 0), np.int64)
        self.length, self._reached = length, 0

        def fresh(past: ir.Value, present: ir.Value) -> Array:
            declared = present.shape or past.shape or ()
            free = [rows, 0, 0 if interface.grows else interface.windows.get(past, length), 0]
            shape = [dim if isinstance(dim, int) else size for dim, size in zip(declared, free, strict=True)]
            return np.zeros(shape, np.float32) if noise is None else noise.standard_normal(shape, np.float32)

        engine.set_caches(fresh(past, present) for past, present in interface.caches)

    def feed(self, tokens: Array, positions: Array, is_token: Array | None = None) -> list[Array]:
        """All three are [rows, tokens]. `is_token` is False for padding, which only a mask can express."""
        interface = self._interface
        rank = len(interface.position.shape or ())
        feeds = {interface.tokens: tokens, interface.position: positions[(0,) * (2 - rank)]}
        self._skip_to(int(positions[:, 0].max()))
        self._reached = int(positions.max()) + 1
        if interface.mask is not None:
            self._mask = np.hstack([self._mask, np.ones_like(tokens) if is_token is None else is_token])
            feeds[interface.mask] = self._mask
        for value in interface.unused:
            feeds[value] = np.zeros([dim if isinstance(dim, int) else 1 for dim in value.shape or ()])
        return self._engine.run({value: np.require(array, dtype(value).numpy(), "C") for value, array in feeds.items()})

    def lengthen(self, length: int) -> None:
        """Make room for `length` positions. The file's cache length must be free."""
        windows = self._interface.windows
        self._engine.change_caches(lambda past, cache: cache if past in windows else _with_slots(cache, length))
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
            self._engine.change_caches(slide)
        if self._interface.mask is not None and (gap := position - self._mask.shape[1]) > 0:
            self._mask = np.pad(self._mask, [(0, 0), (0, gap)], constant_values=1)
            if self._interface.grows:
                self.lengthen(position)


def _with_slots(cache: Array, length: int) -> Array:
    """Return the cache with zeros after it, up to `length` slots."""
    return np.pad(cache, [(0, 0), (0, 0), (0, length - cache.shape[2]), (0, 0)])
