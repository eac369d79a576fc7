"""The bytes that MatMulNBits and GatherBlockQuantized read: each output's levels in a row, the low bits first."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.tensors import Array, Derived, shape_of
from onnx_cachefix.weights.rounding import BLOCK, GROUP, Grid, one_blas_thread, round_group
from onnx_cachefix.weights.transposed import copy_transposed, rows_of


def pack(levels: Array, grid: Grid) -> Array:
    """Return int8 levels [inputs, outputs] as bytes [inputs * bits / 8, outputs]."""
    unsigned: Array = levels.view(np.uint8) + np.uint8(grid.half)
    return unsigned if grid.bits == 8 else unsigned[::2] | (unsigned[1::2] << 4)


def unpack(rows: Array, grid: Grid) -> Array:
    """Return bytes [outputs, inputs * bits / 8] as int8 levels [outputs, inputs]."""
    if grid.bits == 4:
        pairs = rows.astype("<u2")
        rows = ((pairs & 0x0F) | ((pairs & 0xF0) << 4)).view(np.uint8)
    return (rows - np.uint8(grid.half)).view(np.int8)


def packed_tensors(
    name: str, matrix: ir.TensorProtocol, moments: Sequence[Array] | None, grid: Grid
) -> tuple[Derived, Derived]:
    """Return the levels and the scales of a matrix [inputs, outputs]. It is rounded once, when the first is written."""
    inputs, outputs = shape_of(matrix)
    waiting: dict[int, Array] = {}

    def part(index: int) -> Iterator[Array]:
        if index not in waiting:
            with one_blas_thread():
                waiting.update(enumerate(_round(name, matrix, moments, grid)))
        yield waiting.pop(index)

    return (
        Derived(lambda: part(0), ir.DataType.UINT8, (outputs, inputs // BLOCK, BLOCK * grid.bits // 8)),
        Derived(lambda: part(1), grid.element, (outputs, inputs // BLOCK)),
    )


def _round(name: str, matrix: ir.TensorProtocol, moments: Sequence[Array] | None, grid: Grid) -> tuple[Array, Array]:
    inputs, outputs = shape_of(matrix)
    levels = np.empty((outputs, inputs * grid.bits // 8), np.uint8)
    scales = np.empty((outputs, inputs // BLOCK), grid.element.numpy())
    for index, rows in enumerate(rows_of(matrix, GROUP)):
        with np.errstate(invalid="ignore"):
            own_levels, own_scales = round_group(rows, moments[index] if moments else None, grid)
        if not np.isfinite(own_scales).all():
            raise UnfixableError(f"The weight '{name}' holds NaN or infinity, which no level can. Drop --quantize.")
        start, end = index * GROUP, index * GROUP + len(rows)
        copy_transposed(pack(own_levels, grid), levels[:, start * grid.bits // 8 : end * grid.bits // 8])
        scales[:, start // BLOCK : end // BLOCK] = own_scales.T
    return levels, scales
