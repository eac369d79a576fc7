"""Round a matrix [inputs, outputs] to a few bits, so that its products with typical inputs change least.

Each output has one scale for each block of inputs, and a weight is its level times that scale. Two things use the
inputs' second moments. The inputs are rounded in turn, block by block and the largest first, and later ones make up for
the error of those that they correlate with: this is GPTQ (Frantar et al., 2022) in the form that QuIP (Chee et al.,
2023) calls LDLQ. And each block's scale is chosen when its turn comes, by an error in which each input counts by its
mean square. Unlike in GPTQ, no weight may move by more than `step`, which is what lets verification tell a rounded
weight from a wrong one.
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
# A sample misses some directions, so each input's mean square gains this share of the median one. The mean would follow
# a few large inputs, and only sets a floor, for when most inputs were never seen.
DAMPING, LEAST_DAMPING = 0.35, 0.01
SYMMETRIC_ROWS = 256
# A scale that is stored as a byte is at most this many of its output's units, with either sign.
MOST_UNITS = 127


@dataclass(frozen=True)
class Grid:
    """The levels of `bits` bits, from `-half` to `half - 1`, with a scale of the type `element` for `block` inputs."""

    bits: int
    element: ir.DataType
    block: int = BLOCK_SIZES[0]
    # With them, each block's levels begin where its weights need them to.
    has_zero_points: bool = False

    @property
    def half(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def spans(self) -> int:
        """The distance from the lowest level to the highest."""
        return 2 * self.half - 1

    @property
    def smallest_scale(self) -> float:
        """Below this, scales are too coarse to follow the weights."""
        return 2.0**-24 if self.element == FLOAT16 else float(np.finfo(np.float32).tiny)

    def step(self, largest: Array) -> Array:
        """Return how far a weight may move in a block whose largest magnitude is `largest`."""
        step: Array = largest / np.float32(self.half - 1) + np.float32(self.half * self.smallest_scale)
        return step

    def storable(self, scales: Array, units: Array | None = None) -> Array:
        """Return the nearest scales that the type holds, or that a byte times `units` does."""
        if units is not None:
            multiples: Array = np.rint(scales / units).clip(-MOST_UNITS, MOST_UNITS) * units
            return multiples
        return scales.astype(self.element.numpy()).astype(np.float32)

    def units(self, peaks: Array) -> Array:
        """Return the unit of each output's scales, from its largest magnitude. The type holds each multiple exactly."""
        least = peaks.astype(np.float64) / ((self.half - 1) * MOST_UNITS)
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


def row_lengths(inputs: Array) -> Array:
    lengths: Array = np.sqrt(np.einsum("ij,ij->i", inputs, inputs))
    return lengths


def unit_rows(inputs: Array) -> Array:
    """Return each token's inputs at a length of 1, without those that have none.

    A first token's activations can be a thousand times the others', and would be all that counts.
    """
    norms = row_lengths(inputs)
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
    weights: Array, feedback: "Feedback | None", grid: Grid, units: Array | None = None
) -> tuple[Array, Array, Array]:
    """Return the int8 levels of one group of rows, and each block's scale and lowest level.

    With `units`, the scales are whole multiples of those.
    """
    order = np.arange(len(weights)) if feedback is None else feedback.order
    levels = np.empty(weights.shape, np.int8)
    scales, lowest = np.empty((2, len(weights) // grid.block, weights.shape[1]), np.float32)
    # The weights, each of which gives way to its error once it is rounded.
    errors = weights[order].astype(np.float32, copy=False)
    for turn in (np.s_[start : start + grid.block] for start in range(0, len(weights), grid.block)):
        block = _Block.of(errors[turn], grid, units)
        rounded = block.nearest() if feedback is None else feedback.round(block, turn, errors[: turn.start])
        at = order[turn.start] // grid.block
        levels[order[turn]], scales[at], lowest[at] = rounded
        errors[turn] -= rounded[0] * rounded[1]
    return levels, scales, lowest.astype(np.int8)


def _inverse(scales: Array) -> Array:
    return np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) >= np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class _Block:
    """The weights [inputs, outputs] that share a scale, with each output's range and how far it may move."""

    weights: Array
    low: Array
    high: Array
    step: Array
    grid: Grid
    units: Array | None

    @classmethod
    def of(cls, weights: Array, grid: Grid, units: Array | None) -> "_Block":
        low, high = np.minimum(weights.min(axis=0), 0), np.maximum(weights.max(axis=0), 0)
        return cls(weights, low, high, grid.step(np.maximum(high, -low)), grid, units)

    def nearest(self) -> tuple[Array, Array, Array]:
        """Return the levels, the scales and the lowest levels, where nothing is known of the inputs."""
        scales, lowest = self.best_scales(self.weights, np.ones(len(self.weights), np.float32))
        return self._levels(self.weights * _inverse(scales), lowest), scales, lowest

    def best_scales(self, wanted: Array, importance: Array) -> tuple[Array, Array]:
        """Return each output's scale and lowest level that come nearest to `wanted`, of those that its step allows."""
        scales, lowest = self._candidates()
        # Errors are compared in units of the step, where their squares neither overflow nor vanish.
        sizes, inverse = np.abs(scales), _inverse(scales)
        costs = np.square(np.minimum(sizes, 2 * self.step) / self.step)
        for index, own in enumerate(lowest):
            exact = wanted * inverse[index]
            exact -= self._levels(exact, own)
            costs[index] *= importance @ np.square(exact, out=exact)
        ends = lowest * scales, (lowest + self.grid.spans) * scales
        moved = np.maximum(np.maximum(np.minimum(*ends) - self.low, self.high - np.maximum(*ends)), sizes / 2)
        # The first candidate clips nothing, and stays if no other is allowed.
        is_allowed = (moved <= self.step) & (inverse != 0)
        best = np.argmin(np.where(is_allowed, costs, np.inf), axis=0), np.arange(len(self.step))
        return scales[best], lowest[best]

    def allowed_levels(self, inverse: Array, lowest: Array) -> tuple[Array, Array]:
        """Return each weight's lowest and highest level within a step of it."""
        exact, reach = self.weights * inverse, self.step * np.abs(inverse)
        return np.maximum(np.ceil(exact - reach), lowest), self._levels(np.floor(exact + reach), lowest)

    def rescaled(self, levels: Array, scales: Array, factors: Array) -> Array:
        """Return the scales times `factors`, except where that would move a weight too far."""
        changed = self.grid.storable(scales * factors, self.units)
        return np.where(np.abs(self.weights - levels * changed).max(axis=0) <= self.step, changed, scales)

    def _levels(self, exact: Array, lowest: Array) -> Array:
        levels: Array = np.rint(exact)
        np.minimum(np.maximum(levels, lowest, out=levels), lowest + self.grid.spans, out=levels)
        return levels

    def _candidates(self) -> tuple[Array, Array]:
        """Return scales and lowest levels, as [candidates, outputs]."""
        grid, low, high = self.grid, self.low, self.high
        if grid.has_zero_points:
            scales = (high - low) / (grid.spans + np.array([0, *RANGE_MARGINS], np.float32))[:, None]
        else:  # the sign puts the largest weight on the side with one more level
            scales = np.where(high > -low, high, low) / -(grid.half + np.array([-1, *MARGINS], np.float32))[:, None]
        if self.units is not None:
            scales[0] = np.copysign(np.ceil(np.abs(scales[0]) / self.units) * self.units, scales[0])
        scales = grid.storable(scales, self.units)
        if grid.has_zero_points:
            return scales, np.rint(((low + high) * _inverse(scales) - grid.spans) / 2).clip(-grid.spans, 0)
        return scales, np.full_like(scales, -grid.half)


@dataclass(frozen=True)
class Feedback:
    """The order in which inputs are rounded, and in that order, the share of each earlier error that one takes on."""

    order: Array
    shares: Array
    # An input's error costs only what the later ones cannot make up for.
    importance: Array

    @classmethod
    def of(cls, moments: Array, block: int) -> "Feedback | None":
        """`moments` is the sum of x xᵀ over a group's inputs. Inputs that were never seen give none."""
        if not np.trace(moments) > 0:
            return None
        damped = (moments / np.diag(moments).mean()).astype(np.float32, copy=False)
        squares = np.diag(damped) + max(DAMPING * np.median(np.diag(damped)), LEAST_DAMPING)
        np.fill_diagonal(damped, squares)
        totals = squares.reshape(-1, block).sum(axis=1)
        rising = np.lexsort((squares, np.arange(len(squares)) // block, np.repeat(totals, block)))
        factor = np.linalg.cholesky(damped.take(rising, 0).take(rising, 1))
        shares = np.empty_like(factor)
        copy_transposed((factor / np.diag(factor))[::-1, ::-1], shares)
        return cls(rising[::-1], shares, np.square(np.diag(factor)[::-1]))

    def round(self, block: _Block, turn: slice, earlier_errors: Array) -> tuple[Array, Array, Array]:
        """Return the levels, the scales and the lowest levels of the block at `turn` in the order."""
        shares, importance = self.shares[turn, turn], self.importance[turn]
        wanted = block.weights + self.shares[turn, : turn.start] @ earlier_errors
        scales, lowest = block.best_scales(wanted, importance)
        inverse = _inverse(scales)
        # From here on, everything counts in levels.
        errors, levels = block.weights * inverse, wanted * inverse
        left = np.empty_like(levels)
        for index, (level, least, most) in enumerate(zip(levels, *block.allowed_levels(inverse, lowest), strict=True)):
            np.add(level, shares[index, :index] @ errors[:index], out=left[index])
            np.minimum(np.maximum(np.rint(left[index], out=level), least, out=level), most, out=level)
            errors[index] -= level
        # Now that the levels are known, least squares finds the scale that leaves least.
        left -= levels
        slopes = shares @ levels
        changes = (importance @ (slopes * left)) * _inverse(importance @ np.square(slopes))
        return levels, block.rescaled(levels, scales, 1 + changes), lowest
