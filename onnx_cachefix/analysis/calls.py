"""Find from where on a source that takes prompts places a token otherwise than it does in a call of its own.

The step is studied for one token, which is the last of its call. LongRoPE's angles, or a mask that counts back from
the call's end, then look as if they followed the token's position.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
import z3

from onnx_cachefix.analysis.attention.spellings import mask_instead_of_slicing
from onnx_cachefix.errors import refusal
from onnx_cachefix.graph.bounds import clone_clamped
from onnx_cachefix.graph.nodes import Unsupported, describe, kind, operand, read_by, upstream
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, dtype, is_static
from onnx_cachefix.operators.derive import derive
from onnx_cachefix.operators.formulas import Formulas, Symbolic, Tensor, Underived, distinct_tuples
from onnx_cachefix.operators.meanings import Formula, converted, magnitude, sort_of
from onnx_cachefix.operators.table import PRODUCTS
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.inputs import CONTROL_ROLES, MASK_ROLES, Input
from onnx_cachefix.step.ops.attention import HIDDEN
from onnx_cachefix.step.positions import FARTHEST, PositionLimit, first_position

# A change within so few positions leaves no file that is of use.
LEAST_POSITIONS = 16
ROUNDING = 1e-3


@dataclass(frozen=True)
class _Placing:
    """What the controls give a node on the tokens' data, or a Softmax's logits if its `products` are 0.

    Masks hide nothing here, since what they hide is `MaskProof`'s to check.
    """

    step: Step
    node: ir.Node
    value: ir.Value
    products: tuple[ir.Value, ...] = ()

    def derived(self, formulas: Formulas, start: Formula) -> Symbolic:
        def counted(each: Input, first: Array) -> Tensor:
            if each.role in MASK_ROLES:
                return formulas.symbolic(first, dtype(each.value))
            sort = sort_of(dtype(each.value), formulas.context)
            return formulas.tensor(first.shape, lambda *index: converted(start + int(first[index]), sort))

        given = {each.value: counted(each, first) for each, first in self._first_controls()}
        return derive(formulas, self.value, given | dict(zip(self.products, self._zeros(), strict=True)))

    def region(self) -> Region:
        copies, _ = clone_clamped(upstream([self.value], self.products), Dependence.of(self.step).position, {})
        return self.step.region([copies.get(self.value, self.value)], *self.products)

    def run(self, start: int) -> Array:
        controls = (first if each.role in MASK_ROLES else first + start for each, first in self._first_controls())
        found: Array = self.region()(*self._zeros(), *controls)[0].astype(np.float64)
        return np.maximum(found - found.max(-1, keepdims=True) if self.products else found, -HIDDEN)

    def _first_controls(self) -> Iterator[tuple[Input, Array]]:
        for each, array in zip(self.step.with_roles(CONTROL_ROLES), self.step.controls_at(0), strict=True):
            yield each, each.encode(np.ones(array.shape, bool)) if each.role in MASK_ROLES else array

    def _zeros(self) -> list[Array]:
        return [np.broadcast_to(np.float32(0), dims(each)) for each in self.products]


def call_limits(one: Step, longer: Collection[Step], lengths: set[int], *, rolls: bool) -> Iterator[PositionLimit]:
    """Yield a limit for each difference. Scores are not compared if a cache `rolls`: its slots then follow the call."""
    one, longer = _unsliced(one), [_unsliced(step) for step in longer]
    singles, fewest = dict(_placings(one, lengths)), min((step.count for step in longer), default=0)
    for step in longer:
        named = ((singles[name], each) for name, each in _placings(step, lengths) if name in singles)
        # A long call shows only how far a token sees ahead.
        wanted = (pair for pair in named if (not rolls if pair[1].products else step.count == fewest))
        distinct = {each.step.region([each.value], *each.products).fingerprint: (own, each) for own, each in wanted}
        for single, many in distinct.values():
            if (count := _Pair(single, many, lengths).agreeing_positions(only_ahead=step.count > fewest)) is None:
                continue
            reason = f"{describe(many.node)} places a token by the other tokens of its call"
            if count < LEAST_POSITIONS:
                raise refusal(f"{reason}, so a prompt differs from the same tokens one by one")
            yield PositionLimit(count, f"in a longer text, {reason}", silent=False)


def _unsliced(step: Step) -> Step:
    """The step with a mask for each slice of a cache. One that takes a prompt only as its first call has none such."""
    if all(is_static(node.outputs[0]) for node in step.nodes() if kind(node) == "Slice"):
        return step
    try:
        mask_instead_of_slicing(copy := step.copy())
    except (Unsupported, EvaluationError):
        return step
    return copy


def _placings(step: Step, lengths: set[int]) -> Iterator[tuple[str, _Placing]]:
    """Yield each with the name of its value. What only tells a write where to go is left out."""
    dependence, writes = Dependence.of(step), {state.write for state in step.states}
    meeting = [node for node in step.nodes() if node.outputs[0] in dependence.token and node not in writes]
    meeting = [node for node in meeting if kind(node) != "Slice" or is_static(node.outputs[0])]
    products = {node.outputs[0] for node in meeting if kind(node) in PRODUCTS}
    for value in read_by(meeting):
        is_placing = value in dependence.position and is_static(value) and lengths.isdisjoint(dims(value))
        if is_placing and value.name and (node := value.producer()):
            yield value.name, _Placing(step, node, value)
    for node in (node for node in meeting if kind(node) == "Softmax"):
        logits = operand(node, 0)
        own = tuple(products.intersection(read_by([*upstream([logits], products), node])))
        if node.outputs[0].name and is_static(logits) and dims(logits)[-1] in lengths and len(own) == 1:
            yield node.outputs[0].name, _Placing(step, node, logits, own)


class _Pair:
    """One placing, in a call of one token and in one of many."""

    def __init__(self, single: _Placing, many: _Placing, lengths: set[int]) -> None:
        self._single, self._many, self._lengths = single, many, lengths
        shapes = dims(single.value), dims(many.value)
        grown = {axis: sizes for axis, sizes in enumerate(zip(*shapes, strict=False)) if sizes[0] != sizes[1]}
        self._axis = next(iter(grown), None)
        self._is_comparable = len(shapes[0]) == len(shapes[1]) and [*grown.values()] in ([], [(1, many.step.count)])
        self._formulas = Formulas(single.step.opsets, lengths)
        self._start = self._formulas.whole("start")
        self._formulas.facts += [self._start >= 0, self._start < FARTHEST]

    def agreeing_positions(self, *, only_ahead: bool) -> int | None:
        """Return the length of the longest text in which they agree. z3 finds it, and a run confirms it if one can."""
        if not self._is_comparable:
            return None
        formulas, start, count = self._formulas, self._start, self._many.step.count
        tokens = range(1 if only_ahead else count)
        try:
            differs = z3.Or(list(self._differences(tokens)))
        except Underived:
            return 0 if self._runs_differ(0, tokens) else None
        # The last position of the text that shows it.
        last = formulas.slot if only_ahead else start + count - 1
        differs = z3.And(differs, formulas.slot > start) if only_ahead else differs
        if (end := first_position(lambda n: not formulas.hold(z3.Not(differs), last <= n))) is None:
            return None
        # Nothing is known of most functions of floats, so a difference may be the formulas' alone.
        _, example = formulas.solve(differs, last == end, formulas.slot < min(self._lengths, default=FARTHEST))
        is_real = example is None or self._runs_differ(example.eval(start, model_completion=True).as_long(), tokens)
        return end if is_real else None

    def _differences(self, tokens: range) -> Iterator[Formula]:
        formulas = self._formulas
        formulas.telling_slots = [self._start + token for token in tokens]
        together = self._many.derived(formulas, self._start)
        for token, position in enumerate(formulas.telling_slots):
            sides = together.moved(partial(self._of_token, token)), self._single.derived(formulas, position)
            if not self._many.products:
                yield from (formulas[x] != formulas[y] for x, y in distinct_tuples([s.numbers for s in sides])[0])
                continue
            rows, which = zip(*(formulas.vectors(side, -1) for side in sides), strict=True)
            for key in distinct_tuples(which)[0]:
                # A softmax ignores what is added to a whole row.
                x, y = (own[n] - formulas.at(own[n], position) for own, n in zip(rows, key, strict=True))
                yield z3.And(magnitude(x - y) > ROUNDING, z3.Or(x > -HIDDEN, y > -HIDDEN))

    def _runs_differ(self, start: int, tokens: range) -> bool:
        try:
            together = self._many.run(start)
        except EvaluationError:  # the source takes no such call
            return False
        return any(
            (np.abs(self._of_token(token, together) - self._single.run(start + token)) > ROUNDING).any()
            for token in tokens
        )

    def _of_token(self, token: int, array: Array) -> Array:
        return array if self._axis is None else np.take(array, [token], self._axis)
