"""The bytes that MatMulNBits, GatherBlockQuantized and QMoE read: each output's levels in a row, the low bits first."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.tensors import Array, Derived, shape_of
from onnx_cachefix.graph.transposed import copy_transposed, rows_of
from onnx_cachefix.graph.values import Dims
from onnx_cachefix.weights.rounding import GROUP, Grid, one_blas_thread, round_group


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
    blocks = outputs, inputs // grid.block
    return _once(lambda: _round(name, matrix, moments, grid), (*blocks, grid.block * grid.bits // 8), blocks, grid)


def packed_stack(
    name: str, shape: Dims, experts: Callable[[], Iterable[tuple[Array, Sequence[Array] | None]]], grid: Grid
) -> tuple[Derived, Derived]:
    """Return the same for a stack [experts, inputs, outputs], as if the experts' outputs were those of one matrix.

    `experts` yields each one's matrix and moments.
    """
    count, inputs, outputs = shape
    shapes = (count, outputs, inputs * grid.bits // 8), (count, outputs, inputs // grid.block)

    def round_all() -> tuple[Array, Array]:
        levels, scales = np.empty(shapes[0], np.uint8), np.empty(shapes[1], grid.element.numpy())
        for index, (matrix, moments) in enumerate(experts()):
            levels[index], scales[index] = _round(name, ir.Tensor(matrix), moments, grid)
        return levels, scales

    return _once(round_all, *shapes, grid)


def _once(
    compute: Callable[[], tuple[Array, Array]], levels: Dims, scales: Dims, grid: Grid
) -> tuple[Derived, Derived]:
    """Return levels and scales of these shapes, which are computed together when the first is read."""
    waiting: dict[int, Array] = {}

    def part(index: int) -> Iterator[Array]:
        if index not in waiting:
            with one_blas_thread():
                waiting.update(enumerate(compute()))
        yield waiting.pop(index)

    return Derived(lambda: part(0), ir.DataType.UINT8, levels), Derived(lambda: part(1), grid.element, scales)


def _round(name: str, matrix: ir.TensorProtocol, moments: Sequence[Array] | None, grid: Grid) -> tuple[Array, Array]:
    inputs, outputs = shape_of(matrix)
    levels = np.empty((outputs, inputs * grid.bits // 8), np.uint8)
    scales = np.empty((outputs, inputs // grid.block), grid.element.numpy())
    group = len(moments[0]) if moments else GROUP
    for index, rows in enumerate(rows_of(matrix, group)):
        with np.errstate(invalid="ignore"):
            own_levels, own_scales = round_group(rows, moments[index] if moments else None, grid)
        if not np.isfinite(own_scales).all():
            raise UnfixableError(f"The weight '{name}' holds NaN or infinity, which no level can. Drop --quantize.")
        start, end = index * group, index * group + len(rows)
        copy_transposed(pack(own_levels, grid), levels[:, start * grid.bits // 8 : end * grid.bits // 8])
        scales[:, start // grid.block : end // grid.block] = own_scales.T
    return levels, scales
