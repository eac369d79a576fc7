"""Round a matrix [inputs, outputs] to a few bits, so that its products with typical inputs change least.

Each output has one scale for each block of inputs, and a weight is its level times that scale. Two things use the
inputs' second moments. Scales are chosen by an error in which each input counts by its mean square. Then the inputs are
rounded in turn, the largest first, and later ones make up for the error of those that they correlate with: this is GPTQ
(Frantar et al., 2022) in the form that QuIP (Chee et al., 2023) calls LDLQ. Unlike there, no weight may move by more
than `step`, which is what lets verification tell a rounded weight from a wrong one.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from onnx_cachefix.graph.tensors import FLOAT16, Array, copy_transposed
from onnx_cachefix.options import BLOCK_SIZES

# Correlations count within groups of at least this many inputs. The work and the memory grow with it.
GROUP = 512
# A block's largest weight is divided by the largest level plus one of these. A positive one clips it.
MARGINS = (-0.6, -0.3, 0.0, 0.3, 0.6, 0.9, 1.2)
# With zero points, a block's range is divided by the number of steps between the levels plus one of these.
RANGE_MARGINS = (-0.5, 0.0, 0.4, 0.8, 1.3, 1.9)
# The share of the mean square that is added to each input's own, since a sample misses some directions.
DAMPING = 0.1
# This many outputs at a time keep a block's arrays in the CPU's cache.
COLUMNS = 2048
SYMMETRIC_ROWS = 256
# A scale that is stored as a byte is at most this many of its output's units.
MOST_UNITS = 255


@dataclass(frozen=True)
class Grid:
    """The levels of `bits` bits, from `-half` to `half - 1`, with a scale of the type `element` for `block` inputs."""

    bits: int
    element: ir.DataType
    block: int = BLOCK_SIZES[0]

    @property
    def half(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def smallest_scale(self) -> float:
        """Below this, scales are too coarse to follow the weights."""
        return 2.0**-24 if self.element == FLOAT16 else float(np.finfo(np.float32).tiny)

    def step(self, largest: Array) -> Array:
        """Return how far a weight may move in a block whose largest magnitude is `largest`."""
        step: Array = largest / np.float32(self.half - 1) + np.float32(self.half * self.smallest_scale)
        return step

    def storable(self, scales: Array) -> Array:
        """Return the nearest scales that the type holds."""
        return scales.astype(self.element.numpy()).astype(np.float32)

    def units(self, peaks: Array) -> Array:
        """Return the unit of each output's scales, from its largest magnitude. The type holds each multiple exactly."""
        least = peaks.astype(np.float64) * 2 / ((2 * self.half - 1) * MOST_UNITS)
        spare_bits = max(1, self.element.mantissa_bitwidth + 1 - MOST_UNITS.bit_length())
        spacing = np.maximum(np.ldexp(1.0, np.frexp(least)[1] - spare_bits), self.smallest_scale)
        units: Array = (np.maximum(1, np.ceil(least / spacing)) * spacing).astype(np.float32)
        return units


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
    norms = np.sqrt(np.einsum("ij,ij->i", inputs, inputs))
    usable = np.isfinite(norms) & (norms > 0)
    unit: Array = inputs[usable]
    unit /= norms[usable, None]
    return unit


def group_moments(unit: Array, size: int) -> Iterator[Array]:
    """Yield the sum of x xᵀ over the rows of `unit`, for each group of `size` inputs."""
    for start in range(0, unit.shape[1], size):
        group = unit[:, start : start + size]
        # numpy computes half of a symmetric product, but then mirrors it slowly.
        yield (group.T if len(unit) >= SYMMETRIC_ROWS else group.T.copy()) @ group


def round_group(
    weights: Array, moments: Array | None, grid: Grid, units: Array | None = None
) -> tuple[Array, Array, Array]:
    """Return the int8 levels of one group of rows, and each block's scale and lowest level.

    `moments` is the sum of x xᵀ over their inputs. With `units`, the scales are whole multiples of those, and each
    block has its own range of levels, which a zero point stores.
    """
    feedback = None if moments is None or not np.trace(moments) > 0 else _Feedback.of(moments)
    importance = np.ones(len(weights), np.float32) if feedback is None else feedback.importance
    levels = np.empty(weights.shape, np.int8)
    scales, lowest = np.empty((2, len(weights) // grid.block, weights.shape[1]), np.float32)
    for start in range(0, weights.shape[1], COLUMNS):
        part = np.s_[..., start : start + COLUMNS]
        wide = weights[part].astype(np.float32)
        steps = np.empty_like(scales[part])
        for index, rows in enumerate(np.s_[first : first + grid.block] for first in range(0, len(wide), grid.block)):
            chosen = _choose_scales(wide[rows], importance[rows], grid, None if units is None else units[part])
            scales[part][index], lowest[part][index], steps[index] = chosen
        if feedback is None:
            blocks, inverse = wide.reshape(len(steps), grid.block, -1), _inverse(scales[part])
            levels[part] = _nearest(blocks, inverse[:, None], lowest[part][:, None], grid).reshape(wide.shape)
        else:
            levels[part] = feedback.round(wide, scales[part], lowest[part], steps, grid)
    return levels, scales, lowest.astype(np.int8)


def _inverse(scales: Array) -> Array:
    return np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) >= np.finfo(np.float32).tiny)


def _nearest(weights: Array, inverse: Array, lowest: Array, grid: Grid) -> Array:
    levels: Array = weights * inverse
    np.maximum(np.rint(levels, out=levels), lowest, out=levels)
    np.minimum(levels, lowest + (2 * grid.half - 1), out=levels)
    return levels


def _choose_scales(block: Array, importance: Array, grid: Grid, units: Array | None) -> tuple[Array, Array, Array]:
    """Return each column's best scale, its lowest level, and its step."""
    low, high = np.minimum(block.min(axis=0), 0), np.maximum(block.max(axis=0), 0)
    step = grid.step(np.maximum(high, -low))
    scales, lowest = _centred(low, high, grid) if units is None else _shifted(low, high, grid, units)
    # Errors are compared in units of the step, where their squares neither overflow nor vanish.
    sizes, inverse = np.abs(scales), _inverse(scales)
    costs = np.square(np.minimum(sizes, 2 * step) / step)
    for index, own in enumerate(lowest):
        exact = block * inverse[index]
        errors = np.maximum(levels := np.rint(exact), own, out=levels)
        np.minimum(errors, own + (2 * grid.half - 1), out=errors)
        errors -= exact
        costs[index] *= importance @ np.square(errors, out=errors)
    ends = lowest * scales, (lowest + (2 * grid.half - 1)) * scales
    moved = np.maximum(np.maximum(np.minimum(*ends) - low, high - np.maximum(*ends)), sizes / 2)
    # The first candidate clips nothing, and stays if no other is allowed.
    best = np.argmin(np.where((moved <= step) & (inverse != 0), costs, np.inf), axis=0), np.arange(len(step))
    return scales[best], lowest[best], step


def _centred(low: Array, high: Array, grid: Grid) -> tuple[Array, Array]:
    """Return the candidates' scales and lowest levels. The sign puts the largest weight on the side with more."""
    peak = np.where(high > -low, high, low)
    scales = grid.storable(peak / -(grid.half + np.array([-1, *MARGINS], np.float32))[:, None])
    return scales, np.full_like(scales, -grid.half)


def _shifted(low: Array, high: Array, grid: Grid, units: Array) -> tuple[Array, Array]:
    """Return the same for scales that are multiples of `units`, with the levels around the middle of the range."""
    spans = 2 * grid.half - 1
    counts = (high - low) / units / (spans + np.array([0, *RANGE_MARGINS], np.float32))[:, None]
    scales = np.vstack([np.ceil(counts[:1]), np.rint(counts[1:])]).clip(1, MOST_UNITS) * units
    return scales, np.rint((low + high) / (2 * scales) - spans / 2).clip(-spans, 0)


@dataclass(frozen=True)
class _Feedback:
    """The order in which inputs are rounded, and in that order, the share of each earlier error that one takes on."""

    importance: Array
    order: Array
    shares: Array

    @classmethod
    def of(cls, moments: Array) -> "_Feedback":
        damped = (moments / np.diag(moments).mean()).astype(np.float32, copy=False)
        np.fill_diagonal(damped, np.diag(damped) + DAMPING)
        rising = np.argsort(np.diag(damped), kind="stable")
        factor = np.linalg.cholesky(damped.take(rising, 0).take(rising, 1))
        shares = np.empty_like(factor)
        copy_transposed((factor / np.diag(factor))[::-1, ::-1], shares)
        # An input's error costs only what the later ones cannot make up for.
        importance = np.square(np.diag(factor))[np.argsort(rising)]
        return cls(importance, rising[::-1], shares)

    def round(self, weights: Array, scales: Array, lowest: Array, steps: Array, grid: Grid) -> Array:
        """Return the levels."""
        levels, errors = np.empty(weights.shape, np.int8), np.empty_like(weights)
        inverse, slack = _inverse(scales), np.maximum(0, steps - np.abs(scales) / 2)
        for start in range(0, len(weights), grid.block):
            # One matrix product brings in all errors up to here, and only the latest few come one by one.
            earlier = self.shares[start : start + grid.block, :start] @ errors[:start]
            for index, shift in enumerate(earlier, start):
                row = self.order[index]
                block = row // grid.block
                shift += self.shares[index, start:index] @ errors[start:index]
                np.maximum(np.minimum(shift, slack[block], out=shift), -slack[block], out=shift)
                levels[row] = nearest = _nearest(weights[row] + shift, inverse[block], lowest[block], grid)
                errors[index] = weights[row] - nearest * scales[block]
        return levels
