"""Learn which earlier positions a query sees. A few runs of the mask propose a closed form, and a proof admits it."""

import contextlib
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from onnx_cachefix.analysis.attention.probe import counting_constants
from onnx_cachefix.analysis.attention.proof import MaskProof
from onnx_cachefix.analysis.attention.view import Policy, Slots, View
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, describe
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import INT64, Array
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.formulas import Underived
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import MASK_ROLES, Input, Role
from onnx_cachefix.step.ops.attention import HIDDEN, Visibility
from onnx_cachefix.step.positions import FARTHEST
from onnx_cachefix.step.shrink import shrink_slots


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
    # The number of the slot that each column of the scores stands for.
    columns = build.variable(INT64, (1, view.slot_count), "slots")
    counting, has_table = counting_constants(scores.nodes, columns, shapes)
    if has_table or scores.reads_table or dims(scores.logits)[-1] != view.slot_count:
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
    # Other positions were proved to change nothing.
    for each in (each for each in scores.inputs if each.value not in given):
        counted = shapes.op("Add", build.reshape(position, ()), build.literal(np.arange(view.tokens), dtype(position)))
        given[each.value] = build.cast(shapes.op("Expand", counted, dims(each.value)), dtype(each.value))
    given[scores.products] = shapes.op("Expand", build.literal(0, dtype(scores.products)), scores.shape)
    logits = build.clone(scores.nodes, {**counting, **given})[scores.logits]
    by_head = build.reshape(logits, (int(np.prod(dims(logits)[:-1])), view.slot_count))
    rows = view.head_rows[0, 0][head_order]
    if not np.array_equal(rows, np.arange(dims(by_head)[0])):
        by_head = shapes.op("Gather", by_head, rows, axis=0)
    bias = Step((Input(position, Role.START),), (by_head,), source.opsets, arguments=(columns,))
    return shrink_slots(bias, {columns: 1}, view.slot_count)[0].copy()


class MaskReader:
    """`span` is the number of positions that the source works for, and `lengths` are those of all its caches."""

    def __init__(self, view: View, slots: Slots, head_order: Array, span: int, lengths: Collection[int]) -> None:
        self.view, self.slots, self.head_order = view, slots, head_order
        self.proof = MaskProof(view, slots, head_order, lengths)
        self.last_start = span - view.tokens
        self.steepest = 0.0
        self.steepest = float(np.abs(self._slopes(1)).max())

    def measure(self, *, is_endless: bool, takes_prompts: bool) -> tuple[Visibility, str | None]:
        """Return the visibility, and why it holds only inside the exported cache, if it does.

        `is_endless` says that the source works past its span too, since all its caches roll.
        """
        visibility, bound = self._without_inputs(is_endless=is_endless)
        return self.proof.with_inputs(visibility, takes_prompts=takes_prompts), bound

    def _without_inputs(self, *, is_endless: bool) -> tuple[Visibility, str | None]:
        softmax, proposed = self.view.scores.softmax, self._proposed()
        with contextlib.suppress(Underived):
            if self._is_proved(proposed):
                return proposed, None
            # A run shows no edge past the cache if rows with nothing to see are unmasked.
            if proposed.horizon is None and (horizon := self.proof.first_start_that_forgets()):
                for each in (replace(proposed, window=horizon), replace(proposed, chunk=horizon)):
                    if self.proof.equals(each):
                        return each, None
        if self.slots.policy is Policy.PLAIN:
            with contextlib.suppress(Unsupported):
                if self.proof.is_causal():
                    return Visibility(kept=KeptBias(self.view, self.head_order)), None
        # What happens past the exported cache does not matter while the cache keeps its length.
        if (proposed.horizon or 0) > self.last_start:
            proposed = replace(proposed, window=None, chunk=None)
        misfit = self._first_misfit(proposed)
        if misfit and proposed.window and misfit > proposed.window:  # the first chunk may end there
            with contextlib.suppress(Underived):
                if self._is_proved(both := replace(proposed, chunk=misfit)):
                    return both, None
        if misfit is not None or is_endless:
            where = "" if misfit is None else f" (at position {misfit})"
            raise Unsupported(softmax, f"has a mask or a bias that is not causal, windowed, chunked or linear{where}")
        return proposed, f"the mask of {describe(softmax)} fits no known pattern past the exported cache"

    def _is_proved(self, visibility: Visibility) -> bool:
        return self.proof.equals(visibility) or self._equals_beside_a_table(visibility)

    def _equals_beside_a_table(self, visibility: Visibility) -> bool:
        """Whether a stored pattern is the closed form in all its rows, and what is computed adds nothing to that."""
        formulas = self.proof.formulas
        if not formulas.has_stored_pattern or self._first_misfit(visibility) is not None:
            return False
        near = replace(visibility, window=None, chunk=None)
        computed = dict.fromkeys(
            replace(each, slopes=own) for each in (visibility, near) for own in (each.slopes, None)
        )
        formulas.overlooks_stored_patterns = True
        try:
            return any(map(self.proof.equals, computed))
        finally:
            formulas.overlooks_stored_patterns = False

    def _proposed(self) -> Visibility:
        horizon = self._first_start_that_forgets()
        window, chunk = (horizon, None) if horizon is None or self._sees(horizon, 1) else (None, horizon)
        slopes = self._slopes(min(self.last_start + self.view.tokens, horizon or FARTHEST) - 1)
        first = self._logits(0)[0, 0]
        sinks = first[:, -1] - first[:, self.slots.slot_of(0, self.view.tokens - 1)]
        own_slopes = tuple(slopes.astype(np.float32).tolist()) if slopes.any() else None
        has_sinks = first.shape[-1] == self.slots.count + 1
        return Visibility(window, chunk, own_slopes, tuple(sinks.tolist()) if has_sinks else None)

    def _first_misfit(self, visibility: Visibility) -> int | None:
        """Run the mask at every start that the source works for."""
        return next((start for start in range(self.last_start + 1) if not self._fits(visibility, start)), None)

    def _logits(self, start: int) -> Array:
        return self.view.logits(start)[:, :, self.head_order].astype(np.float64)

    def _held(self, start: int) -> Array:
        return self.slots.held(start + self.view.tokens - 1)

    def _visible(self, logits: Array, start: int) -> Array:
        floor = -HIDDEN - 1.01 * self.steepest * max(start + self.view.tokens, self.slots.count)
        return logits[..., : self.slots.count] > floor

    def _sees(self, start: int, position: int) -> bool:
        visible = self._visible(self._logits(start)[0, 0], start)
        return bool(visible[:, self._held(start) == position].any())

    def _first_start_that_forgets(self) -> int | None:
        """The first position that no longer sees position 0: probe geometrically, then bisect."""
        low = 0
        for high in (1 << power for power in range(FARTHEST.bit_length())):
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

    def _fits(self, visibility: Visibility, start: int) -> bool:
        logits, held = self._logits(start), self._held(start)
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
