"""Lay rounded weights out as onnxruntime's packed operators read them. Each is rounded when it is first written."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.cores import on_cores
from onnx_cachefix.graph.tensors import (
    BLOCK_ELEMENTS,
    FLOAT,
    Array,
    Derived,
    Transposed,
    copy_transposed,
    rows_of,
    shape_of,
)
from onnx_cachefix.graph.values import Dims
from onnx_cachefix.weights.rounding import GROUP, MOST_UNITS, Feedback, Grid, one_blas_thread, round_group

BYTE, SIGNED_BYTE = ir.DataType.UINT8, ir.DataType.INT8
# A part this small may be read for its value before it is written, and is not rounded again for that.
KEPT_BYTES = 4096
# A thread rounds this many outputs at a time.
COLUMNS = 8192
# A matrix gets a thread for each so many outputs. On short rows, threads mostly wait for the interpreter.
COLUMNS_PER_THREAD = 1024


@dataclass(frozen=True)
class Rounded:
    """What a packed operator reads in the place of a matrix."""

    levels: ir.Value
    scales: ir.Value
    # Without them, each is the middle level.
    zero_points: ir.Value | None = None


def pack(unsigned: Array, bits: int) -> Array:
    """Return numbers [count, outputs] as bytes [count * bits / 8, outputs]. An odd count is padded."""
    if bits == 8:
        return unsigned
    packed = unsigned[::2].copy()
    packed[: len(unsigned) // 2] |= unsigned[1::2] << 4
    return packed


def unpack(rows: Array, grid: Grid) -> Array:
    """Return bytes [outputs, count * bits / 8] as int8 [outputs, count], counted from the middle level."""
    if grid.bits == 4:
        pairs = rows.astype("<u2")
        rows = ((pairs & 0x0F) | ((pairs & 0xF0) << 4)).view(np.uint8)
    return (rows - np.uint8(grid.half)).view(np.int8)


def unpack_transposed(rows: Array, grid: Grid, levels: Array) -> None:
    """Set `levels` to the transpose of `unpack`. Moving whole words first is several times faster."""
    words, per_word = rows.view("<u4"), 32 // grid.bits
    columns = np.empty(words.shape[::-1], words.dtype)
    copy_transposed(words, columns)
    for place in range(per_word):
        unsigned = (columns >> place * grid.bits).astype(np.uint8) & np.uint8(grid.spans)
        np.subtract(unsigned, np.uint8(grid.half), out=levels[place::per_word].view(np.uint8))


def packed_matrix(name: str, matrix: ir.TensorProtocol, moments: Sequence[Array] | None, grid: Grid) -> Rounded:
    """Return a matrix [inputs, outputs] with a float for each scale, and no zero points."""
    levels, blocks = _shapes(matrix, grid)
    parts = {"levels": (BYTE, levels), "scales": (grid.element, blocks)}
    return Rounded(*computed_together(name, lambda: _round(name, matrix, moments, grid)[:2], parts))


def compact_matrix(name: str, matrix: ir.TensorProtocol, moments: Sequence[Array] | None, grid: Grid) -> Rounded | None:
    """Return it with scales that are a byte times a float for each output, unless a block is too small for that."""
    largest = _largest_in_blocks(matrix, grid.block)
    peaks = largest.max(axis=0)
    if not np.isfinite(peaks).all() or ((largest > 0) & (largest < peaks / MOST_UNITS)).any():
        return None
    units, (levels_shape, (outputs, blocks)) = grid.units(peaks), _shapes(matrix, grid)
    parts = {"levels": (BYTE, levels_shape), "scales": (SIGNED_BYTE, (outputs, blocks))}
    if grid.has_zero_points:
        parts["zero_points"] = BYTE, (outputs, -(-blocks * grid.bits // 8))

    def compute() -> Sequence[Array]:
        levels, scales, zero_points = _round(name, matrix, moments, grid, units)
        return [levels, np.rint(scales.astype(np.float32) / units[:, None]).astype(np.int8), zero_points][: len(parts)]

    levels, counts, *zero_points = computed_together(name, compute, parts)
    # A runtime multiplies these once, on loading, and only in float32 has a CPU the kernel for that.
    factors = counts, build.literal(units[:, None], grid.element, f"{name}.units")
    scales = build.op("Mul", *(build.cast(each, FLOAT) for each in factors))
    return Rounded(levels, build.cast(build.typed(scales, FLOAT, (outputs, blocks)), grid.element), *zero_points)


def packed_stack(
    name: str, shape: Dims, experts: Callable[[], Iterable[tuple[Array, Sequence[Array] | None]]], grid: Grid
) -> Rounded:
    """Return a stack [experts, inputs, outputs], as if the experts' outputs were those of one packed matrix.

    `experts` yields each one's matrix and moments.
    """
    count, inputs, outputs = shape
    shapes = (count, outputs, inputs * grid.bits // 8), (count, outputs, inputs // grid.block)

    def round_all() -> tuple[Array, Array]:
        levels, scales = np.empty(shapes[0], np.uint8), np.empty(shapes[1], grid.element.numpy())
        for index, (matrix, moments) in enumerate(experts()):
            levels[index], scales[index], _ = _round(name, ir.Tensor(matrix), moments, grid)
        return levels, scales

    parts = {"levels": (BYTE, shapes[0]), "scales": (grid.element, shapes[1])}
    return Rounded(*computed_together(name, round_all, parts))


def computed_together(
    name: str, compute: Callable[[], Sequence[Array]], parts: Mapping[str, tuple[ir.DataType, Dims]]
) -> list[ir.Value]:
    """Return a constant for each of `parts`, by its name's ending. All are computed when the first is read."""
    waiting: dict[str, Array] = {}

    def constant(ending: str) -> ir.Value:
        def make_blocks() -> Iterator[Array]:
            if ending not in waiting:
                with one_blas_thread():
                    waiting.update(zip(parts, compute(), strict=True))
            yield waiting[ending] if waiting[ending].nbytes <= KEPT_BYTES else waiting.pop(ending)

        return build.weight(Derived(make_blocks, *parts[ending]), f"{name}.{ending}")

    return [constant(ending) for ending in parts]


def require_finite(name: str, scales: Array) -> None:
    if not np.isfinite(scales).all():
        raise UnfixableError(f"The weight '{name}' holds NaN or infinity, which no level can. Drop --quantize.")


def _shapes(matrix: ir.TensorProtocol, grid: Grid) -> tuple[Dims, Dims]:
    """Return the shapes of the levels and of the scales."""
    inputs, outputs = shape_of(matrix)
    return (outputs, inputs // grid.block, grid.block * grid.bits // 8), (outputs, inputs // grid.block)


def _largest_in_blocks(matrix: ir.TensorProtocol, block: int) -> Array:
    """Return each block's largest magnitude, as [blocks, outputs]."""
    stored, axis = (matrix.original, 1) if isinstance(matrix, Transposed) else (matrix, 0)

    def largest(rows: Array) -> Array:
        sizes = np.abs(rows.swapaxes(0, axis), dtype=np.float32)
        return np.asarray(sizes.reshape(-1, block, sizes.shape[1]).max(axis=1))

    count = max(1, BLOCK_ELEMENTS // shape_of(stored)[1] // block) * block
    return np.concatenate(list(on_cores(largest, rows_of(stored, count))), axis)


def _round(
    name: str, matrix: ir.TensorProtocol, moments: Sequence[Array] | None, grid: Grid, units: Array | None = None
) -> tuple[Array, Array, Array]:
    """Return the packed levels, the scales and the packed zero points, each with a row for each output."""
    inputs, outputs = shape_of(matrix)
    levels = np.empty((outputs, inputs * grid.bits // 8), np.uint8)
    scales = np.empty((outputs, inputs // grid.block), grid.element.numpy())
    zero_points = np.empty(scales.shape[::-1], np.uint8)
    group = len(moments[0]) if moments else GROUP

    def round_tile(tile: tuple[int, slice, Array, Feedback | None]) -> None:
        index, part, rows, feedback = tile
        with np.errstate(invalid="ignore"):
            own_levels, own_scales, lowest = round_group(
                rows[:, part], feedback, grid, None if units is None else units[part]
            )
        require_finite(name, own_scales)
        start, end = index * group, index * group + len(rows)
        blocks = np.s_[start // grid.block : end // grid.block]
        scales[part, blocks], zero_points[blocks, part] = own_scales.T, -lowest.view(np.uint8)
        unsigned = own_levels.view(np.uint8) + np.repeat(zero_points[blocks, part], grid.block, axis=0)
        copy_transposed(pack(unsigned, grid.bits), levels[part, start * grid.bits // 8 : end * grid.bits // 8])

    def tiles() -> Iterator[tuple[int, slice, Array, Feedback | None]]:
        for index, rows in enumerate(rows_of(matrix, group)):
            feedback = Feedback.of(moments[index], grid.block) if moments else None
            yield from ((index, np.s_[at : at + COLUMNS], rows, feedback) for at in range(0, outputs, COLUMNS))

    list(on_cores(round_tile, tiles(), outputs // COLUMNS_PER_THREAD))
    return levels, scales, pack(zero_points, grid.bits).T
