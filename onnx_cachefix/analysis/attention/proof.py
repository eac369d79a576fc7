"""Prove what a layer's mask does, at every position and slot, for every head and whatever its inputs hold."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import z3

from onnx_cachefix.analysis.attention.view import Policy, Slots, View
from onnx_cachefix.errors import refusal
from onnx_cachefix.graph.nodes import Unsupported, describe
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.derive import derive
from onnx_cachefix.operators.formulas import Formulas, Symbolic, Tensor
from onnx_cachefix.operators.meanings import Formula, clamped, converted, magnitude, numeral, sort_of
from onnx_cachefix.step.inputs import BATCH, CACHE, HIDDEN_SCORE, MASK_ROLES, SEQUENCE, Input, Role
from onnx_cachefix.step.ops.attention import HIDDEN, Visibility
from onnx_cachefix.step.positions import FARTHEST, first_position

# How far a logit may lie from its closed form.
ROUNDING = 1e-4
# An additive mask either hides a slot, or shifts its score by no more than this.
MAX_SHIFT = 100


class CountsByInput(Unsupported):
    """A mask that an input does more to than hide slots, as where chunks begin at a row's first real token."""


class _Query(NamedTuple):
    """One head of one token of one row, with its logit as a formula of the slot, and that of its sink."""

    row: int
    token: int
    head: int
    logit: Formula
    sink: Formula | None


class MaskProof:
    """Each method raises `Underived` if the mask has no formula. `lengths` are those of all the source's caches."""

    def __init__(self, view: View, slots: Slots, head_order: Array, lengths: Collection[int]) -> None:
        self._view, self._slots, self._head_order = view, slots, head_order
        scores = view.scores
        self.formulas = Formulas(scores.step.opsets, {*lengths, slots.count + scores.prefix})
        self._start, self._slot = self.formulas.whole("start"), self.formulas.slot
        self._held = self._position_in(self._slot)
        self.formulas.facts += [self._start >= 0, self._start < FARTHEST]
        self.formulas.telling_slots = [self._own_slot(token) + scores.prefix for token in range(view.tokens)]
        self._masks = [each for each in scores.inputs if each.role in MASK_ROLES]

    def equals(self, visibility: Visibility) -> bool:
        """Whether, under causal masks, the logits are the closed form's at every position."""
        claims = []
        for query in self._queries(self._causal):
            position, own = self._start + query.token, self._at_own_slot(query.logit, query.token)
            seen = [self._held >= 0, self._held <= position]
            seen += [self._held > position - visibility.window] if visibility.window else []
            seen += [self._held / visibility.chunk == position / visibility.chunk] if visibility.chunk else []
            slope = self._slope(query) if visibility.slopes else 0
            relative, bias = query.logit - own, slope * z3.ToReal(self._held - position)
            is_hidden = z3.Or(relative < -HIDDEN, relative - bias < -HIDDEN)
            claims += [z3.If(z3.And(seen), magnitude(relative - bias) <= ROUNDING, is_hidden)]
            claims += [] if visibility.slopes else [own > -HIDDEN]  # a row that is hidden whole would pass too
            if query.sink is not None:
                claims.append(magnitude(query.sink - own - (visibility.sinks or ())[query.head]) <= ROUNDING)
        return self._hold(claims)

    def first_start_that_forgets(self) -> int | None:
        """Return the first position from which position 0 may be hidden, which can lie past the exported cache."""
        query = next(self._queries(self._causal))
        is_shown = query.logit - self._at_own_slot(query.logit, query.token) >= -HIDDEN
        return first_position(lambda last: not self.formulas.hold(is_shown, self._held == 0, self._start <= last))

    def is_causal(self) -> bool:
        """Whether each query sees itself and nothing later, and its logits follow from its position alone."""
        claims, firsts = [], dict[int, Formula]()
        for query in self._queries(self._causal, each_head=True):
            own, position = self._at_own_slot(query.logit, query.token), self._start + query.token
            first = z3.substitute(firsts.setdefault(query.head, query.logit), (self._start, position))
            claims += [own > -HIDDEN, z3.If(self._held > position, query.logit < -HIDDEN, query.logit == first)]
        return self._hold(claims)

    def with_inputs(self, visibility: Visibility, *, takes_prompts: bool) -> Visibility:
        """Return the visibility with the masks that the layer honours. Raises `Unsupported` if inputs do more."""
        scores = self._view.scores
        others = [each for each in scores.inputs if each.value is not scores.step.position]
        if not others:
            return visibility
        if self._masks and (
            self._slots.policy is not Policy.PLAIN or any(set(dims(each.value)[1:-2]) - {1} for each in self._masks)
        ):
            raise Unsupported(scores.softmax, "takes a mask for each head, or for a cache that rolls")
        may_skip = visibility.slopes is not None and [each.role for each in self._masks] == [Role.SLOT_MASK]
        for skips_padding in (False, True) if may_skip else (False,):
            if self._only_masks(skips_padding=skips_padding):
                names = tuple(each.name for each in self._masks)
                causal = self._is_causal_anyway(takes_prompts=takes_prompts)
                return replace(visibility, masks=names, causal=causal, skips_padding=skips_padding)
        if positions := [each for each in others if each not in self._masks]:
            raise CountsByInput(
                scores.softmax, f"is masked by '{positions[0].name}', which does not say where the tokens are written"
            )
        raise CountsByInput(scores.softmax, f"does more with '{others[0].name}' than hide or shift its scores")

    def _only_masks(self, *, skips_padding: bool) -> bool:
        """Whether a mask acts on each slot by its own element alone, and positions that are no slots do nothing."""
        claims = []
        for plain, query in self._pairs(
            self._queries(self._open, each_head=True), self._queries(self._any, each_head=True)
        ):
            shifts = [self._shift(each, query.row, query.token) for each in self._masks]
            shift = sum(shifts, numeral(0, query.logit.sort()))
            expected = plain.logit + shift
            if skips_padding:
                shown = converted(shifts[0] == 0, self._slot.sort())
                expected += self._slope(plain) * z3.ToReal(self.formulas.running_sum(shown) - self._slot)
            own, own_expected = (self._at_own_slot(each, query.token) for each in (query.logit, expected))
            is_hidden = z3.Or(shift < -HIDDEN, plain.logit - self._at_own_slot(plain.logit, query.token) < -HIDDEN)
            agrees = magnitude(query.logit - own - expected + own_expected) <= ROUNDING
            claim = [z3.If(is_hidden, z3.Or(query.logit - own < -HIDDEN / 2, agrees), agrees)]
            if query.sink is not None:
                claim.append(magnitude(query.sink - own - plain.sink + own_expected) <= ROUNDING)
            # What padding computes is of no use to anyone.
            claims.append(z3.Implies(self._at_own_slot(shift, query.token) >= -HIDDEN, z3.And(claim)))
        return self._hold(claims)

    def _is_causal_anyway(self, *, takes_prompts: bool) -> bool:
        """Whether later slots are hidden whatever the masks say. Raises unless a mask alone hides them otherwise."""
        has_rows = any(each.role is not Role.SLOT_MASK for each in self._masks)
        # A call of one token has no later ones, and the mask of the slots hides the empty ones.
        if not has_rows and not takes_prompts:
            return True
        queries = list(self._queries(self._open))
        later = [
            (self._held > self._start + each.token, each.logit - self._at_own_slot(each.logit, each.token))
            for each in queries
        ]
        if self._hold([z3.Implies(is_later, relative < -HIDDEN) for is_later, relative in later]):
            return True
        if not has_rows:
            raise refusal(f"{describe(self._view.scores.softmax)} lets a token see later ones of its call")
        if self._hold([z3.Implies(is_later, relative >= -HIDDEN) for is_later, relative in later]):
            return False
        raise Unsupported(self._view.scores.softmax, f"hides some later slots that '{self._masks[0].name}' shows")

    def _hold(self, claims: Sequence[Formula]) -> bool:
        inside = [self._slot < (self._slots.count if self._slots.rolls else FARTHEST)]
        return all(self.formulas.hold(claim, *inside) for claim in {each.get_id(): each for each in claims}.values())

    @staticmethod
    def _pairs(*sides: Iterator[_Query]) -> Iterator[tuple[_Query, ...]]:
        pairs = zip(*sides, strict=True)
        yield from {(*one[:2], one.logit.get_id(), other.logit.get_id()): (one, other) for one, other in pairs}.values()

    def _queries(self, control: Any, *, each_head: bool = False) -> Iterator[_Query]:
        """Yield the queries, when `control` gives the inputs. By default just one of those that are alike."""
        view, scores, count = self._view, self._view.scores, self._slots.count
        given: dict[Any, Tensor] = {each.value: control(each) for each in scores.inputs}
        given[scores.products] = np.zeros(dims(scores.products), np.float32)
        logits = derive(self.formulas, scores.logits, given).moved(lambda array: array.reshape(-1, array.shape[-1]))
        formulas, which = self.formulas.vectors(logits.moved(lambda array: array[:, scores.prefix :][:, :count]), 1)
        if scores.prefix:
            learned = self.formulas.vectors(logits.moved(lambda array: array[:, : scores.prefix]), 1)[0]
            if control == self._causal and not self.formulas.hold(
                z3.And([each == 0 for each in learned]), self._slot < scores.prefix
            ):
                raise Unsupported(scores.softmax, "hides or shifts the scores of its learned keys")
        has_sinks = logits.numbers.shape[1] > scores.prefix + count
        sinks = self.formulas.elements(logits.moved(lambda array: array[:, -1])) if has_sinks else None
        known = set()
        for (row, token, head), place in np.ndenumerate(view.head_rows[:, :, self._head_order]):
            if each_head or has_sinks or (token, which[place]) not in known:
                known.add((token, which[place]))
                yield _Query(row, token, head, formulas[which[place]], sinks and sinks[place])

    def _causal(self, given: Input) -> Symbolic:
        """The input as it is with no padding, and with positions that are the slots."""
        if given.role not in MASK_ROLES:
            return self._positions(given, is_slot=True)
        last = self._view.tokens - 1
        return self._mask(
            given, lambda _, token: self._slot <= self._start + (last if given.role is Role.SLOT_MASK else token)
        )

    def _open(self, given: Input) -> Symbolic:
        if given.role not in MASK_ROLES:
            return self._positions(given, is_slot=True)
        return self._mask(given, lambda *_: z3.BoolVal(True, self.formulas.context))

    def _any(self, given: Input) -> Symbolic:
        if given.role not in MASK_ROLES:
            return self._positions(given, is_slot=given.value is self._view.scores.step.position)
        if given.is_additive:
            return self._over_mask(given, lambda row, token: self._shift(given, row, token))
        return self._mask(given, lambda row, token: self._shift(given, row, token) == 0)

    def _positions(self, given: Input, *, is_slot: bool) -> Symbolic:
        """Positions count up by one within a call. Those that are no slots may start anywhere."""
        axis, sort = given.axis(SEQUENCE), sort_of(dtype(given.value), self.formulas.context)

        def position(*index: int) -> Formula:
            first = self._start if is_slot else self.formulas.whole(f"{given.name} {index[:-1]}")
            return converted(first + (0 if axis is None else index[axis]), sort)

        return self.formulas.tensor(dims(given.value), position)

    def _mask(self, given: Input, is_shown: Any) -> Symbolic:
        sort = sort_of(dtype(given.value), self.formulas.context)
        if given.is_additive:
            return self._over_mask(
                given, lambda *at: z3.If(is_shown(*at), numeral(0, sort), numeral(HIDDEN_SCORE, sort))
            )
        return self._over_mask(given, lambda *at: converted(is_shown(*at), sort))

    def _over_mask(self, given: Input, element: Any) -> Symbolic:
        rows, tokens = given.axis(BATCH), given.axis(SEQUENCE)

        def make(*index: Any) -> Formula:
            return element(*(0 if axis is None else index[axis] for axis in (rows, tokens)))

        return self.formulas.tensor(dims(given.value), make, given.axis(CACHE))

    def _shift(self, mask: Input, row: int, token: int) -> Formula:
        """Return what a mask that may hold anything is meant to add to a score."""
        row, token = (n if (mask.extent(name) or 1) > 1 else 0 for name, n in ((BATCH, row), (SEQUENCE, token)))
        real = z3.RealSort(self.formulas.context)
        held = z3.Function(f"{mask.name} {row} {token}", self._slot.sort(), real)(self._slot)
        shown = clamped(held, -MAX_SHIFT, MAX_SHIFT) if mask.is_additive else numeral(0, real)
        return z3.If(held > HIDDEN_SCORE, shown, held if mask.is_additive else numeral(HIDDEN_SCORE, real))

    def _slope(self, query: _Query) -> Formula:
        """Return the exact change of a logit from one position to the next, which a measured one only comes near."""
        start, newest = max(0, 1 - query.token), max(1, query.token)
        slots = (self._slots.slot_of(position, start + self._view.tokens - 1) for position in (newest, newest - 1))
        own, before = (self.formulas.at(query.logit, slot) for slot in slots)
        _, example = self.formulas.solve(self._start == start)
        return example.eval(own - before, model_completion=True)

    def _position_in(self, slot: Formula) -> Formula:
        """`Slots.held`, as a formula."""
        newest, (policy, count) = self._start + self._view.tokens - 1, (self._slots.policy, self._slots.count)
        if policy is Policy.RING:
            return newest - (newest - slot) % count
        moved = newest + 1 - count
        return slot + {Policy.SHIFT_WHEN_FULL: clamped(moved, 0), Policy.SHIFT_ALWAYS: moved}.get(policy, 0)

    def _own_slot(self, token: int) -> Formula:
        position = self._start + token
        if self._slots.policy is Policy.RING:
            return position % self._slots.count
        return position - self._position_in(z3.IntVal(0, self.formulas.context))

    def _at_own_slot(self, formula: Formula, token: int) -> Formula:
        return self.formulas.at(formula, self._own_slot(token))
