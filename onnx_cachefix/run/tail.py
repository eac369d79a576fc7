"""Use a cache to its last slot, though each call has a pinned number of tokens."""

import numpy as np

from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.interface.fixed import Bundle
from onnx_cachefix.run.arguments import position_parts, token_shape


class Tail:
    """What was fed to the slots of the last call that fits. A call that would pass the end is made on those instead."""

    def __init__(self, fixed: Bundle, capacity: int, rows: int) -> None:
        size = fixed.sequence_length or 1
        self._first = capacity - size
        self._tokens = np.zeros((rows, size, *token_shape(fixed)), np.int64 if fixed.takes_tokens else np.float64)
        self._positions = np.zeros((max(position_parts(fixed)), rows, size), np.int64)

    def keep(self, tokens: Array, slots: Array, own: Array | None) -> None:
        """Record the part of a call that lies in the tail."""
        places = slots - self._first
        rows, columns = np.nonzero((places >= 0) & (places < self._tokens.shape[1]))
        self._tokens[rows, places[rows, columns]] = tokens[rows, columns]
        self._positions[:, rows, places[rows, columns]] = _positions(slots, own)[:, rows, columns]

    def moved_back(self, tokens: Array, slots: Array, own: Array | None) -> tuple[Array, Array, Array]:
        """Return a call that was kept, with each row that passes the end begun so much earlier that it fits."""
        excess = np.maximum(slots[:, :1] - self._first, 0)
        fitting = excess[:, 0] == 0
        moved, positions = self._tokens.copy(), self._positions.copy()
        moved[fitting], positions[:, fitting] = tokens[fitting], _positions(slots, own)[:, fitting]
        return moved, slots - excess, positions


def _positions(slots: Array, own: Array | None) -> Array:
    return slots[None] if own is None else own
