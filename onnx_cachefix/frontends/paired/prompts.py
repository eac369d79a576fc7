"""Hold a growing export to what it does with a whole text and an empty past.

One token in a call hides whatever mixes a call's tokens, or counts from the first of them. Both readings keep
the export's nodes on the tokens' data, so they can differ only in what the position adds to those.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import onnx_ir as ir
import z3

from onnx_cachefix.frontends.paired.switches import Switches
from onnx_cachefix.frontends.sizes import Extents
from onnx_cachefix.frontends.whole.causality import ROUNDING
from onnx_cachefix.frontends.whole.step import Followed, follow_tokens
from onnx_cachefix.frontends.whole.study import LENGTHS, Study
from onnx_cachefix.frontends.whole.tokens import Tokens
from onnx_cachefix.graph.bounds import clone_clamped
from onnx_cachefix.graph.nodes import RESHAPES, Unsupported, kind, operands, read_by, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.graph.values import Dims, dims, dtype, size
from onnx_cachefix.operators.derive import derive
from onnx_cachefix.operators.formulas import Formulas, Tensor, Underived
from onnx_cachefix.operators.meanings import Formula, clamped, converted, magnitude, sort_of
from onnx_cachefix.operators.table import PRODUCTS, operator
from onnx_cachefix.step.function import Kind, Step
from onnx_cachefix.step.inputs import CACHE, CONTROL_ROLES, DATA_ROLES, HIDDEN_SCORE, MASK_ROLES, Placement
from onnx_cachefix.step.ops.attention import HIDDEN
from onnx_cachefix.step.positions import FARTHEST, PositionLimit, Switch, telling_positions

DIFFERS = "treats a token in a prompt otherwise than the same token after a past"


def require_prompts_like_steps(export: Step, extents: Extents, stepped: Followed) -> PositionLimit | None:
    """Raise `Unsupported` unless a prompt gives what its tokens give one by one. Returns how long it may be."""
    switches = Switches()
    study = Study(export, [extents.of_text(length, length) for length in LENGTHS])
    whole = follow_tokens(study, Extents(), rules=switches.rules)
    for state in (state for state in whole.tokens.parts.states if state.kind is Kind.HISTORY):
        if not export.states or _shifts_tokens(whole.tokens):
            raise Unsupported(state.update.producer(), "is read by later tokens of its call, and no past keeps it")
    ends = [each.tokens.algebra.end for each in (whole, stepped)] + ([switches.limit.count] if switches.limit else [])
    _require_same_places(whole, stepped, min(ends))
    return _passable(switches, whole, stepped, extents) or switches.limit


def _passable(switches: Switches, whole: Followed, stepped: Followed, extents: Extents) -> Switch | None:
    """Return the switch, if a prompt is also like its steps when both choose as a long text does."""
    if (found := switches.of_long_text()) is None:
        return None
    switch, rules = found
    try:
        one = follow_tokens(whole.tokens.parts.study, Extents(), rules)
        other = follow_tokens(stepped.tokens.parts.study, extents, rules)
        _require_same_places(one, other, min(each.tokens.algebra.end for each in (one, other)))
    except Unsupported:
        return None
    return switch


def _shifts_tokens(tokens: Tokens) -> bool:
    """Whether anything but a given history puts something before the tokens of a call, or reorders them."""
    parts, step = tokens.parts, tokens.parts.study.step
    for node in set(step.nodes()) - {state.write for state in step.states}:
        name, result = kind(node), node.outputs[0]
        if not parts.picks.get(result) or name in RESHAPES | PRODUCTS - {"Conv"} or name == "Slice":
            continue
        if name == "Conv" and node not in parts.padded:
            continue
        if name == "Concat" and sum(size(value) > 0 for value in operands(node)) == 1:
            continue
        relation = operator(node).axes(node)
        for index, value in enumerate(node.inputs):
            own = parts.picks.get(value, ()) if value else ()
            if any(parts.is_query(pick) and not relation.is_alike(index, pick.axis) for pick in own):
                return True
    return False


@dataclass(frozen=True)
class _Meeting:
    """An operand of a node on the tokens' data, or the scores of a Softmax."""

    node: ir.Node
    value: ir.Value
    # For scores, the axis of the slots.
    axis: int | None = None


class _Side:
    def __init__(self, followed: Followed) -> None:
        tokens, nodes = followed.tokens, upstream(followed.outputs)
        self.algebra, given = tokens.algebra, tokens.inputs.given.values()
        self.controls = [each for each in given if each.role in CONTROL_ROLES]
        self.places = {self.algebra.position, self.algebra.slots, self.algebra.last, *(c.value for c in self.controls)}
        self.placed = reached(nodes, self.places)
        data = reached(nodes, (each.value for each in given if each.role in DATA_ROLES))
        self.products = {value for value in data if kind(value.producer()) in PRODUCTS}
        skipped = {*upstream([each.value for each in tokens.scores], self.products)}
        skipped |= {state.write for state in tokens.parts.states}
        skipped |= {node for each in tokens.scores for node in each.value.consumers()}
        # By the name that a node has in the export. Those without one are paired in their order.
        self.meetings: dict[object, list[_Meeting]] = defaultdict(list)
        self.meetings["scores"] = [_Meeting(each.softmax, each.value, each.axis) for each in tokens.scores]
        for node in (node for node in nodes if node.outputs[0] in data and node not in skipped):
            for index, value in enumerate(operands(node)):
                if value not in data and (node.outputs[0].name or value in self.placed):
                    self.meetings[kind(node), node.outputs[0].name, index].append(_Meeting(node, value))


class _MeetingProbe:
    """Runs a meeting at any position, with noise for the data that it reads."""

    def __init__(self, side: _Side, meeting: _Meeting) -> None:
        self._side, self._axis, value = side, meeting.axis, meeting.value
        self.nodes = upstream([value], side.products)
        read = (each for each in dict.fromkeys([value, *read_by(self.nodes)]) if each not in side.places)
        others = [each for each in read if each in side.products or not (each.producer() or each.const_value)]
        self._value, self._others = value, others
        self._noise = [_noise(dims(each)) * (each.dtype in FLOATS) for each in others]
        within_tables = clone_clamped(self.nodes, side.placed, {})[0].get(value, value)
        self.region = side.algebra.region([within_tables], *others, *(each.value for each in side.controls))

    def derived(self, formulas: Formulas, position: Formula) -> list[Formula]:
        """Return the value's elements, or its rows of scores less the token's own, with no data and no padding."""
        algebra = self._side.algebra
        given: dict[ir.Value, Tensor] = {each: np.zeros(dims(each), np.float32) for each in self._others}
        given |= {each: formulas.tensor([1], lambda _: position) for each in (algebra.position, algebra.last)}
        given[algebra.slots] = formulas.tensor(dims(algebra.slots), lambda slot: slot, 0)
        for each in self._side.controls:
            is_mask = each.role in MASK_ROLES
            element = converted(
                formulas.slot <= position if is_mask else position, sort_of(dtype(each.value), formulas.context)
            )
            element = (1 - element) * HIDDEN_SCORE if is_mask and each.is_additive else element
            given[each.value] = formulas.tensor(dims(each.value), lambda *_, x=element: x, each.axis(CACHE))
        found = derive(formulas, self._value, given)
        if self._axis is None:
            return formulas.elements(found)
        rows, which = formulas.vectors(found, self._axis)
        return [clamped(rows[n] - formulas.at(rows[n], position), -HIDDEN) for n in which.flat]

    def __call__(self, position: int, first: int, count: int, padding: int) -> Array:
        """The value for a token and `count` slots from `first` on, which begin with `padding`."""
        slots, here = first + np.arange(size(self._side.algebra.slots)), np.array([position])
        placement = Placement(here[None], here[None, None], (slots >= min(first + padding, position))[None])
        # A mask's first column stands for the slot `first`.
        in_masks = replace(placement, slots=placement.slots - first)
        controls = (each.control(in_masks if each.role in MASK_ROLES else placement) for each in self._side.controls)
        (found,) = self.region(*self._noise, *controls, here, slots, here)
        if self._axis is None:
            return found.astype(np.float64)
        return np.moveaxis(found, self._axis, -1)[..., : min(count, position + 1 - first)].astype(np.float64)


def _require_same_places(one: Followed, other: Followed, end: int) -> None:
    """Raise `Unsupported` where the two differ for the last token of a text, before the position `end`."""
    sides, done = (_Side(one), _Side(other)), set()
    count = min(size(side.algebra.slots) for side in sides)
    for meetings in _pairs(*sides):
        probes = [_MeetingProbe(*each) for each in zip(sides, meetings, strict=True)]
        if (key := tuple(each.region.fingerprint for each in probes)) in done:
            continue
        done.add(key)
        marks = {*range(count), *telling_positions(node for each in probes for node in each.nodes)}
        agree = _are_equal if meetings[0].axis is None else _weigh_alike
        places = {(mark, first) for mark in marks if mark < end for first in (0, max(0, mark + 1 - count))}
        for (position, first), padding in product(sorted({*places, *_derived_difference(sides, probes, end)}), (0, 2)):
            if not agree(*(each(position, first, count, padding) for each in probes)):
                raise Unsupported(meetings[0].node, f"{DIFFERS}, at position {position}")


def _derived_difference(sides: Sequence[_Side], probes: Sequence[_MeetingProbe], end: int) -> list[tuple[int, int]]:
    """Return a position and a slot at which the formulas differ, if there is one."""
    formulas = Formulas(sides[0].algebra.shapes.opsets, [size(side.algebra.slots) for side in sides])
    formulas.telling_slots = [position := formulas.whole("position")]
    try:
        one, other = (each.derived(formulas, position) for each in probes)
    except Underived:
        return []
    pairs = {(x.get_id(), y.get_id()): (x, y) for x, y in zip(one, other, strict=False) if not x.eq(y)}
    differs = [x != y if z3.is_bool(x) else magnitude(x - y) > ROUNDING for x, y in pairs.values()]
    _, example = formulas.solve(z3.Or(*differs, formulas.context), formulas.slot <= position, position < end)
    if example is None:
        return []
    at, slot = (example.eval(each, model_completion=True).as_long() for each in (position, formulas.slot))
    return [(at, max(0, slot - 1))]


def _pairs(one: _Side, other: _Side) -> Iterator[tuple[_Meeting, _Meeting]]:
    for key in dict.fromkeys([*one.meetings, *other.meetings]):
        own, others = one.meetings[key], other.meetings[key]
        if placed := [each for each in (*own, *others) if each.value in one.placed or each.value in other.placed]:
            if len(own) != len(others):
                raise Unsupported(placed[0].node, DIFFERS)
            yield from zip(own, others, strict=True)


def _noise(shape: Dims) -> Array:
    """Numbers that depend on an element's indices alone, since the two rewrites may differ in their slots' number."""
    noise: Array = np.sin(np.tensordot(np.sqrt(np.arange(len(shape)) + 2.0), np.indices(shape), 1))
    return noise


def _weigh_alike(one: Array, other: Array) -> bool:
    """Whether two rows of scores give the same weights, up to the rounding of their largest."""
    with np.errstate(invalid="ignore"):
        tops = [scores.max(axis=-1, keepdims=True) for scores in (one, other)]
        gaps = np.nan_to_num(np.exp(one - tops[0])) - np.nan_to_num(np.exp(other - tops[1]))
    # Where one hides every slot, the other must too.
    if ((tops[0] < -FARTHEST) != (tops[1] < -FARTHEST)).any():
        return False
    return bool((np.abs(gaps) <= 1e-4 + 1e-6 * np.maximum(np.abs(tops[0]), np.abs(tops[1]))).all())


def _are_equal(one: Array, other: Array) -> bool:
    if one.size == other.size:
        other = other.reshape(one.shape)
    elif any(a != b and 1 not in (a, b) for a, b in zip(one.shape[::-1], other.shape[::-1], strict=False)):
        return False
    return bool(np.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True))
