"""Round a matrix [inputs, outputs] to a few bits, so that its products with typical inputs change least, and pack it.

Each output has one scale for each block of inputs, and a weight is its level times that scale. Two things use the
inputs' second moments. Scales are chosen by an error in which each input counts by its mean square. Then the inputs are
rounded in turn, the largest first, and later ones make up for the error of those that they correlate with: this is GPTQ
(Frantar et al., 2022) in the form that QuIP (Chee et al., 2023) calls LDLQ. Unlike there, no weight may move by more
than `step`, which is what lets verification tell a rounded weight from a wrong one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.tensors import FLOAT16, Array, Derived, copy_transposed, rows_of, shape_of
from onnx_cachefix.graph.values import Dims
from onnx_cachefix.options import BLOCK_SIZES

# Correlations count within groups of at least this many inputs. The work and the memory grow with it.
GROUP = 512
# A block's largest weight is divided by the largest level plus one of these. A positive one clips it.
MARGINS = (-0.6, -0.3, 0.0, 0.3, 0.6, 0.9, 1.2)
# The share of the mean square that is added to each input's own, since a sample misses some directions.
DAMPING = 0.1
# This many outputs at a time keep a block's arrays in the CPU's cache.
COLUMNS = 2048

# The constants that stand for a weight: its packed levels, and its scales.
Rounded = tuple[ir.Value, ir.Value]


@dataclass(frozen=True)
class Grid:
    """The levels of `bits` bits, from `-half` to `half - 1`, with a scale of the type `element` for `block` inputs."""

    bits: int
    element: ir.DataType
    block: int = BLOCK_SIZES[0]

    @property
    def half(self) -> int:
        return 1 << (self.bits - 1)

    def step(self, largest: Array) -> Array:
        """Return how far a weight may move in a block whose largest magnitude is `largest`."""
        # Below this, scales are too coarse to follow the weights.
        smallest_scale = 2.0**-24 if self.element == FLOAT16 else np.finfo(np.float32).tiny
        step: Array = largest / np.float32(self.half - 1) + np.float32(self.half * smallest_scale)
        return step

    def storable(self, scales: Array) -> Array:
        """Return the nearest scales that the type holds."""
        return scales.astype(self.element.numpy()).astype(np.float32)


def block_for(inputs: int, wanted: int | None) -> int | None:
    """Return the largest block size up to `wanted` that divides `inputs`, if any does."""
    largest = wanted or BLOCK_SIZES[0]
    return max((size for size in BLOCK_SIZES if size <= largest and inputs % size == 0), default=None)


def one_blas_thread() -> AbstractContextManager[object]:
    """Return a context for many small products. Threads that wait for each other make them far slower on busy cores."""
    context: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return context


def unit_rows(inputs: Array) -> Array:
    """Return each token's inputs at a length of 1, without those that have none.

    A first token's activations can be a thousand times the others', and would be all that counts.
    """
    norms = np.linalg.norm(inputs, axis=1, keepdims=True)
    usable = (np.isfinite(norms) & (norms > 0))[:, 0]
    unit: Array = inputs[usable] / norms[usable]
    return unit


def group_moments(unit: Array, size: int) -> Iterator[Array]:
    """Yield the sum of x xᵀ over the rows of `unit`, for each group of `size` inputs."""
    for start in range(0, unit.shape[1], size):
        group = unit[:, start : start + size]
        yield group.T.copy() @ group


def round_group(weights: Array, moments: Array | None, grid: Grid) -> tuple[Array, Array]:
    """Return the int8 levels and the scales of one group of rows. `moments` is the sum of x xᵀ over their inputs."""
    feedback = None if moments is None or not np.trace(moments) > 0 else _Feedback.of(moments)
    importance = np.ones(len(weights), np.float32) if feedback is None else feedback.importance
    levels = np.empty(weights.shape, np.int8)
    scales = np.empty((len(weights) // grid.block, weights.shape[1]), np.float32)
    for start in range(0, weights.shape[1], COLUMNS):
        part = np.s_[:, start : start + COLUMNS]
        wide = weights[part].astype(np.float32)
        steps = np.empty_like(scales[part])
        for index, rows in enumerate(np.s_[first : first + grid.block] for first in range(0, len(wide), grid.block)):
            scales[part][index], steps[index] = _choose_scales(wide[rows], importance[rows], grid)
        if feedback is None:
            levels[part] = _nearest(wide, np.repeat(_inverse(scales[part]), grid.block, axis=0), grid)
        else:
            levels[part] = feedback.round(wide, scales[part], steps, grid)
    return levels, scales


def _inverse(scales: Array) -> Array:
    return np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) >= np.finfo(np.float32).tiny)


def _nearest(weights: Array, inverse: Array, grid: Grid) -> Array:
    levels: Array = weights * inverse
    np.rint(levels, out=levels)
    return levels.clip(-grid.half, grid.half - 1, out=levels)


def _choose_scales(block: Array, importance: Array, grid: Grid) -> tuple[Array, Array]:
    """Return each column's best scale and its step. The sign puts the largest weight on the side with more levels."""
    low, high = block.min(axis=0), block.max(axis=0)
    peak, opposite = np.where(high > -low, high, low), np.maximum(0, np.minimum(high, -low))
    largest = np.abs(peak)
    step = grid.step(largest)
    # Errors are compared in units of the step, where their squares neither overflow nor vanish.
    unit = _inverse(step)
    best, least = grid.storable(peak / (1 - grid.half)), np.full_like(peak, np.inf)
    for margin in MARGINS:
        scale = grid.storable(peak / -(grid.half + margin))
        errors = _nearest(block, _inverse(scale), grid)
        errors *= scale
        errors -= block
        errors *= unit
        cost = importance @ np.square(errors, out=errors)
        clipped = np.maximum(largest - grid.half * np.abs(scale), opposite - (grid.half - 1) * np.abs(scale))
        better = (cost < least) & (clipped <= step)
        best, least = np.where(better, scale, best), np.where(better, cost, least)
    return best, step


@dataclass(frozen=True)
class _Feedback:
    """The order in which inputs are rounded, and in that order, the share of each earlier error that one takes on."""

    importance: Array
    order: Array
    shares: Array

    @classmethod
    def of(cls, moments: Array) -> "_Feedback":
        damped = moments.astype(np.float64) / np.diag(moments).mean() + DAMPING * np.eye(len(moments))
        rising = np.argsort(np.diag(damped), kind="stable")
        factor = np.linalg.cholesky(damped[np.ix_(rising, rising)])
        shares = (factor / np.diag(factor))[::-1, ::-1].T
        return cls(np.diag(damped).astype(np.float32), rising[::-1], np.ascontiguousarray(shares, np.float32))

    def round(self, weights: Array, scales: Array, steps: Array, grid: Grid) -> Array:
        """Return the levels."""
        levels, errors = np.empty(weights.shape, np.int8), np.empty_like(weights)
        inverse, slack = _inverse(scales), steps - np.abs(scales) / 2
        for start in range(0, len(weights), grid.block):
            # One matrix product brings in all errors up to here, and only the latest few come one by one.
            earlier = self.shares[start : start + grid.block, :start] @ errors[:start]
            for index, shift in enumerate(earlier, start):
                row = self.order[index]
                block = row // grid.block
                shift += self.shares[index, start:index] @ errors[start:index]
                np.maximum(np.minimum(shift, slack[block], out=shift), -slack[block], out=shift)
                levels[row] = nearest = _nearest(weights[row] + shift, inverse[block], grid)
                errors[index] = weights[row] - nearest * scales[block]
        return levels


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


def packed_matrix(name: str, matrix: ir.TensorProtocol, moments: Sequence[Array] | None, grid: Grid) -> Rounded:
    """Return the levels and the scales of a matrix [inputs, outputs]. It is rounded once, when the first is written."""
    inputs, outputs = shape_of(matrix)
    blocks = outputs, inputs // grid.block
    shapes = (*blocks, grid.block * grid.bits // 8), blocks
    return _once(name, lambda: _round(name, matrix, moments, grid), shapes, grid)


def packed_stack(
    name: str, shape: Dims, experts: Callable[[], Iterable[tuple[Array, Sequence[Array] | None]]], grid: Grid
) -> Rounded:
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

    return _once(name, round_all, shapes, grid)


def _once(name: str, compute: Callable[[], tuple[Array, Array]], shapes: tuple[Dims, Dims], grid: Grid) -> Rounded:
    """Return levels and scales of these shapes, which are computed together when the first is read."""
    waiting: dict[int, Array] = {}

    def part(index: int) -> Iterator[Array]:
        if index not in waiting:
            with one_blas_thread():
                waiting.update(enumerate(compute()))
        yield waiting.pop(index)

    levels = build.weight(Derived(lambda: part(0), ir.DataType.UINT8, shapes[0]), f"{name}.levels")
    return levels, build.weight(Derived(lambda: part(1), grid.element, shapes[1]), f"{name}.scales")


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
