"""Transpose a matrix while it is written."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.tensors import BLOCK_ELEMENTS, Array, Derived, blocks, regrouped, shape_of

# The matrix is read once for each stripe of its columns, so this trades memory for time.
STRIPE_BYTES = 128 << 20
# A tile of this many rows is turned within the CPU's cache.
TILE_ROWS = 64


class Transposed(Derived):
    """A matrix that is another one with its axes swapped."""

    def __init__(self, original: ir.TensorProtocol) -> None:
        super().__init__(lambda: _columns(original), original.dtype, shape_of(original)[::-1])
        self.original = original


def transposed(matrix: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return the transpose, without reading anything yet."""
    return matrix.original if isinstance(matrix, Transposed) else Transposed(matrix)


def rows_of(matrix: ir.TensorProtocol, count: int) -> Iterator[Array]:
    """Yield the matrix `count` rows at a time. A stack's matrices follow each other."""
    width = shape_of(matrix)[-1]
    for block in regrouped(blocks(matrix, count * width), count * width):
        yield block.reshape(-1, width)


def copy_transposed(source: Array, target: Array) -> None:
    """Set `target` to the transpose of `source`. numpy alone misses the cache on each element."""
    for start in range(0, len(source), TILE_ROWS):
        target[:, start : start + TILE_ROWS] = source[start : start + TILE_ROWS].T


def _columns(matrix: ir.TensorProtocol) -> Iterator[Array]:
    height, width = shape_of(matrix)
    count = max(1, STRIPE_BYTES * width // matrix.nbytes)
    # numpy moves plain integers faster than bfloat16.
    raw = f"u{int(matrix.dtype.itemsize)}"
    for first in range(0, width, count):
        stripe, done = np.empty((min(count, width - first), height), raw), 0
        for rows in rows_of(matrix, max(1, BLOCK_ELEMENTS // width)):
            copy_transposed(rows.view(raw)[:, first : first + count], stripe[:, done : done + len(rows)])
            done += len(rows)
        yield stripe.view(matrix.dtype.numpy())
