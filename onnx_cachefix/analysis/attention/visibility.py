"""Learn which earlier positions a query sees, by running the layer's mask."""

import dataclasses
from bisect import bisect_left
from collections.abc import Iterable, Iterator

import numpy as np

from onnx_cachefix.analysis.attention.view import Policy, Slots, View
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, describe
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import MASK_ROLES, Input, Role
from onnx_cachefix.step.ops.attention import HIDDEN, Visibility
from onnx_cachefix.step.positions import FARTHEST
from onnx_cachefix.step.shrink import shrink_slots

MAX_PROBES, MIN_PROBES, PROBED_ELEMENTS = 1024, 48, 1 << 27


class KeptBias:
    """What the source adds to the scores, at any position. `step` gives each head's, for a position and a slot."""

    def __init__(self, view: View, head_order: Array) -> None:
        self._view, self._head_order = view, head_order
        self.step = _for_one_slot(view, head_order)

    def __call__(self, position: int, others: Array) -> Array:
        """[heads, others], by the source's own nodes."""
        start = position // self._view.tokens * self._view.tokens
        picked: Array = self._view.logits(start)[0, position - start][self._head_order][:, others]
        return picked


def _for_one_slot(view: View, head_order: Array) -> Step:
    scores, source = view.scores, view.scores.step
    shapes = Shapes(source.opsets)
    if scores.reads_table or dims(scores.logits)[-1] != view.slot_count:
        raise Unsupported(scores.softmax, "has a stored mask or bias that is not causal, windowed, chunked or linear")
    # The query is the first token of a call, and no input hides a slot from it.
    position = build.variable(dtype(source.position), (1,), "position")
    offsets = np.broadcast_to(source.controls_at(0)[source.controls.index(source.position)], dims(source.position))
    call = shapes.op("Add", build.reshape(position, ()), build.literal(offsets, dtype(position)))
    given = {
        each.value: build.literal(each.encode(np.ones(dims(each.value), bool)), dtype(each.value))
        for each in source.with_roles(MASK_ROLES)
    }
    given[source.position] = (
        call if offsets.any() or offsets.size > 1 else build.reshape(position, dims(source.position))
    )
    given[scores.products] = shapes.op("Expand", build.literal(0, dtype(scores.products)), scores.shape)
    logits = build.clone(scores.nodes, {**scores.counting, **given})[scores.logits]
    by_head = build.reshape(logits, (int(np.prod(dims(logits)[:-1])), view.slot_count))
    rows = view.head_rows[0, 0][head_order]
    if not np.array_equal(rows, np.arange(dims(by_head)[0])):
        by_head = shapes.op("Gather", by_head, rows, axis=0)
    bias = Step((Input(position, Role.START),), (by_head,), source.opsets, arguments=(scores.columns,))
    return shrink_slots(bias, {scores.columns: 1}, view.slot_count)[0].copy()


class MaskReader:
    """`span` is the number of positions that the source works for."""

    def __init__(self, view: View, slots: Slots, head_order: Array, span: int) -> None:
        self.view, self.slots, self.head_order = view, slots, head_order
        self.last_start = span - view.tokens
        self.steepest = 0.0
        slopes = self._slopes(1)
        self.steepest = float(np.abs(slopes).max())

    def measure(self, *, is_endless: bool) -> tuple[Visibility, str | None]:
        """The visibility, and why it holds only inside the exported cache, if it does.

        `is_endless` says that the source works past its span too, since all its caches roll.
        """
        softmax, visibility = self.view.scores.softmax, self._closed_form()
        inside = [(start, 0) for start in self._starts(visibility.horizon)]
        if is_endless:
            inside += [(start, 0) for start in self._affordable(self.view.scores.telling_positions)]
        misfit = self._first_misfit(visibility, inside)
        late = (
            None if self.slots.rolls or misfit is not None else self._first_misfit(visibility, self._beyond(visibility))
        )
        if misfit is None and late is None:
            return visibility, None
        try:
            return self._kept(), None
        except Unsupported:
            # What happens past the exported cache does not matter while the cache keeps its length.
            if (visibility.horizon or 0) > self.last_start:
                visibility = dataclasses.replace(visibility, window=None, chunk=None)
                misfit = self._first_misfit(visibility, inside)
            if misfit is not None:
                reason = f"has a mask or a bias that is not causal, windowed, chunked or linear (at position {misfit})"
                raise Unsupported(softmax, reason) from None
        return visibility, f"the mask of {describe(softmax)} fits no known pattern at position {late}"

    def _closed_form(self) -> Visibility:
        horizon = self._first_start_that_forgets()
        window, chunk = (horizon, None) if horizon is None or self._sees(horizon, 1) else (None, horizon)
        slopes = self._slopes(min(self.last_start + self.view.tokens, horizon or FARTHEST) - 1)
        first = self._logits(0)[0, 0]
        sinks = first[:, -1] - first[:, self.slots.slot_of(0, self.view.tokens - 1)]
        own_slopes = tuple(slopes.astype(np.float32).tolist()) if slopes.any() else None
        has_sinks = first.shape[-1] == self.slots.count + 1
        return Visibility(window, chunk, own_slopes, tuple(sinks.tolist()) if has_sinks else None)

    def _kept(self) -> Visibility:
        """The source's own nodes, if each query sees itself and nothing later, whatever its place in a call."""
        softmax, tokens = self.view.scores.softmax, self.view.tokens
        if self.slots.policy is not Policy.PLAIN:
            raise Unsupported(softmax, "masks a cache that rolls")
        bias = KeptBias(self.view, self.head_order)
        for start, column in [*((start, 0) for start in self._starts(None)), *self._beyond(Visibility())]:
            logits, held = self._logits(start, column), column + self._held(start)
            later = held > start + np.arange(tokens)[:, None, None]
            visible = logits > -HIDDEN
            hides_own = (~visible & (held == start + np.arange(tokens)[:, None, None])).any()
            firsts = [self._logits(start + token, column)[0, 0] for token in range(1, tokens)]
            is_wrong = (visible & later).any() or hides_own
            if is_wrong or not np.array_equal(logits, np.broadcast_to([logits[0, 0], *firsts], logits.shape)):
                raise Unsupported(softmax, "has a mask that is not causal")
        return Visibility(kept=bias)

    def _beyond(self, visibility: Visibility) -> Iterator[tuple[int, int]]:
        """Starts past the exported cache, each with the slot that the scores' first column is to stand for."""
        scores, count, horizon = self.view.scores, self.slots.count, visibility.horizon or 0
        around_horizon = [horizon - 1, horizon, horizon + 1, horizon + count // 2, horizon + count - 2, 2 * horizon]
        starts = sorted({count, count + 1, *around_horizon, *self._affordable(scores.telling_positions)})
        marks = [mark for mark in {horizon, *scores.landmarks[-3:]} if mark > count // 2]
        for start in (start for start in starts if start >= count):
            # A mask changes near the query, near a landmark, and a landmark's distance before the query or its block.
            centres = {start, *(each for mark in marks for each in (mark, start - mark, start // mark * mark))}
            columns = (
                {0} if scores.reads_table else {0, *(max(0, each - count // 2) for each in centres if each <= start)}
            )
            yield from ((start, column) for column in sorted(columns))

    def _first_misfit(self, visibility: Visibility, probes: Iterable[tuple[int, int]]) -> int | None:
        last = self._logits(self.last_start)[:, -1]
        for start, column in probes:
            # Past its last row a table says nothing new.
            if not self._fits(visibility, start, column) and not (
                start > self.last_start
                and self.view.scores.reads_table
                and np.array_equal(self._logits(start)[:, -1], last)
            ):
                return start
        return None

    def _logits(self, start: int, first_column: int = 0) -> Array:
        return self.view.logits(start, first_column=first_column)[:, :, self.head_order].astype(np.float64)

    def _held(self, start: int) -> Array:
        return self.slots.held(start + self.view.tokens - 1)

    def _visible(self, logits: Array, start: int) -> Array:
        floor = -HIDDEN - 1.01 * self.steepest * max(start + self.view.tokens, self.slots.count)
        return logits[..., : self.slots.count] > floor

    def _sees(self, start: int, position: int) -> bool:
        visible = self._visible(self._logits(start)[0, 0], start)
        return bool(visible[:, self._held(start) == position].any())

    def _far_starts(self) -> list[int]:
        doublings = [1 << power for power in range(FARTHEST.bit_length())]
        return sorted({*doublings, *(mark + step for mark in self.view.scores.landmarks for step in (0, 1))})

    @property
    def _budget(self) -> int:
        return min(MAX_PROBES, max(MIN_PROBES, PROBED_ELEMENTS // max(1, self.view.scores.region.elements)))

    def _affordable(self, positions: list[int]) -> list[int]:
        """All of `positions`, or for a large layer the landmarks and an even share of the others."""
        stride = -(-4 * len(positions) // self._budget)
        return sorted(
            {*positions[::stride], *(mark + step for mark in self.view.scores.landmarks for step in (-1, 0, 1))}
        )

    def _first_start_that_forgets(self) -> int | None:
        """The first position that no longer sees position 0: probe geometrically, then bisect."""
        low = 0
        for high in self._far_starts():
            if not self._sees(high, 0):
                return low + bisect_left(range(low, high), True, lo=1, key=lambda start: not self._sees(start, 0))
            low = high
        return None

    def _slopes(self, newest: int) -> Array:
        """Each head's change of logit for each position, over the longest distance that `newest` sees."""
        start = max(0, newest - self.view.tokens + 1)
        logits, held = self._logits(start)[0, newest - start], self._held(start)
        own = logits[:, np.flatnonzero(held == newest)[0]]
        near = logits[:, : self.slots.count] > own[:, None] - HIDDEN - 1.01 * self.steepest * newest
        seen = np.flatnonzero(near.all(axis=0) & (held >= 0) & (held < newest))
        if not seen.size:
            return np.zeros(len(logits))
        oldest = seen[held[seen].argmin()]
        slopes: Array = (own - logits[:, oldest]) / (newest - held[oldest])
        return slopes

    def _starts(self, horizon: int | None) -> list[int]:
        """Every start, if that is affordable. Each one shows all distances, so a sample misses little."""
        if self.last_start < self._budget:
            return list(range(self.last_start + 1))
        marks = [0, self.last_start, horizon or 0, self.slots.count, *self._far_starts()]
        spread = np.random.default_rng(0).integers(self.last_start, size=self._budget).tolist()
        starts = {*spread, *(mark + step for mark in marks for step in (-1, 0, 1))}
        return sorted(start for start in starts if 0 <= start <= self.last_start)

    def _fits(self, visibility: Visibility, start: int, first_column: int) -> bool:
        logits, held = self._logits(start, first_column), first_column + self._held(start)
        if logits.shape[-1] != self.slots.count + (visibility.sinks is not None):
            return False
        for token in range(self.view.tokens):
            position, row = start + token, logits[:, token]
            seen = visibility.sees(position, held)
            visible = self._visible(row, start)
            if not seen.any() and (visible.all() or not visible.any()):
                continue  # some exporters unmask a row that has nothing to see
            if (visible != seen).any():
                return False
            # A softmax ignores what is added to a whole row.
            shift = row[..., : self.slots.count][..., seen] - visibility.bias(position, held[seen])
            if visibility.sinks is not None and position in held:
                shift = np.concatenate([shift, row[..., -1:] - np.array(visibility.sinks)[:, None]], axis=-1)
            rounding = 1e-4 + 1e-6 * self.steepest * max(position, self.slots.count)
            if not np.ptp(shift, axis=-1).max() <= rounding:
                return False
        return True
