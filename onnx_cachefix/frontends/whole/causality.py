"""Prove that no token's result depends on a later token or on the text's length, which no cache could hold."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import z3

from onnx_cachefix.frontends.roles import Undecided
from onnx_cachefix.frontends.whole.reader import LOOKS_AHEAD
from onnx_cachefix.frontends.whole.scores import LayerScores
from onnx_cachefix.frontends.whole.tokens import Tokens
from onnx_cachefix.graph.nodes import Unsupported, kind, operands, read_by, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.values import dims, dtype, size
from onnx_cachefix.operators.derive import derive
from onnx_cachefix.operators.formulas import Tensor
from onnx_cachefix.operators.meanings import Formula, converted, magnitude, sort_of
from onnx_cachefix.operators.table import PRODUCTS
from onnx_cachefix.step.function import Kind
from onnx_cachefix.step.inputs import CACHE, DATA_ROLES, HIDDEN_SCORE, MASK_ROLES, Input, Role
from onnx_cachefix.step.ops.attention import HIDDEN

ON_LENGTH = "makes a token's result depend on the length of the text"
NO_POSITION = "takes the length of a trimmed past for a position"
# How far two logits may lie apart that are meant to be one.
ROUNDING = 1e-4


def require_causal(tokens: Tokens, outputs: Sequence[ir.Value]) -> None:
    """Raise `Unsupported` unless the token's result is the same in every text that begins alike.

    Only scores may read the length, where a Softmax can ignore it.
    """
    algebra, nodes = tokens.algebra, upstream(outputs)
    data = reached(nodes, (each.value for each in tokens.inputs.given.values() if each.role in DATA_ROLES))
    products = {value for value in data if kind(value.producer()) in PRODUCTS}
    layers = [_Logits(scores, tokens, products, data) for scores in tokens.scores]
    is_trimmed = tokens.kept is not None and not tokens.is_padded
    distinct: dict[bytes, _Logits] = {}
    for layer in (each for each in layers if distinct.setdefault(each.fingerprint, each) is each):
        layer.require_hiding_masks()
        if algebra.last is not algebra.position:
            layer.require_causal()
        if is_trimmed:
            layer.require_distances_alone(tokens.kept or 0)
    proved, of_length = {node for layer in layers for node in layer.nodes}, {algebra.last} - {algebra.position}
    if is_trimmed:
        of_length = {algebra.position}
        proved |= {state.write for state in tokens.parts.states if state.kind is Kind.SLOTS}
        proved |= {node for scores in tokens.scores for node in scores.value.consumers()}
    for node in (node for node in nodes if not of_length.isdisjoint(operands(node))):
        if node.outputs[0] not in data:
            of_length.update(node.outputs)
        elif node not in proved:
            raise Unsupported(node, NO_POSITION if is_trimmed else ON_LENGTH)


class _Logits:
    """One layer's scores, from its products on, as formulas of the position, the slot and the text's last position."""

    def __init__(
        self, scores: LayerScores, tokens: Tokens, products: Collection[ir.Value], data: Collection[ir.Value]
    ) -> None:
        self._scores, self._algebra, self._formulas = scores, tokens.algebra, tokens.algebra.formulas
        self.nodes = upstream([scores.value], products)
        made = {value for node in self.nodes for value in node.outputs}
        self._read = dict.fromkeys([scores.value, *read_by(self.nodes)])
        self._data = [value for value in self._read if value in data and value not in made]
        self._inputs = [e for e in tokens.inputs.given.values() if e.value in self._read and e.value not in data]
        self.fingerprint = self._algebra.region(
            [scores.value], *self._data, *(e.value for e in self._inputs)
        ).fingerprint

    def require_hiding_masks(self) -> None:
        """An input was taken for a mask because it reaches the scores. A zero must hide a slot that a one shows."""
        slot, position = self._formulas.slot, self._algebra.at_position
        for each in (each for each in self._inputs if each.role is Role.SLOT_MASK):
            shown, padded = (self._of_slots(self._given(position, padding, each)) for padding in (-1, 1))
            lower = [a < b - HIDDEN for a, b in zip(padded, shown, strict=True)]
            if not any(self._formulas.hold(z3.And(lower), slot == 1, position == n) for n in (2, 1)):
                raise Undecided({each.value: [Role.ROW_POSITIONS]})

    def require_causal(self) -> None:
        formulas, softmax = self._formulas, self._scores.softmax
        slot, position, last = formulas.slot, self._algebra.at_position, self._algebra.at_last
        for logit in self._of_slots(self._given(last)):
            verdict, example = formulas.solve(slot > position, slot <= last, logit >= self._own(logit) - HIDDEN)
            if verdict != z3.unsat:
                where = example and f": position {example[position]} attends to position {example[slot]}"
                raise Unsupported(softmax, LOOKS_AHEAD + (where or ""))
        if self._algebra.last not in self._read:
            return
        for within, alone in zip(self._relative(last), self._relative(position), strict=True):
            is_same = z3.Or(magnitude(within - alone) <= ROUNDING, z3.And(within < -HIDDEN, alone < -HIDDEN))
            if not formulas.hold(is_same, slot <= position):
                raise Unsupported(softmax, ON_LENGTH)

    def require_distances_alone(self, kept: int) -> None:
        """Once a past is trimmed, the source sees each token at the position `kept`, and the slots moved with it."""
        formulas, slot, position = self._formulas, self._formulas.slot, self._algebra.at_position
        for within in self._relative(position):
            moved = z3.substitute(within, (slot, slot - position + kept), (position, z3.IntVal(kept, formulas.context)))
            is_same = z3.Or(magnitude(within - moved) <= ROUNDING, z3.And(within < -HIDDEN, moved < -HIDDEN))
            if not formulas.hold(is_same, position > kept, slot <= position, slot >= position - kept):
                raise Unsupported(self._scores.softmax, NO_POSITION)

    def _own(self, logit: Formula) -> Formula:
        return self._formulas.at(logit, self._algebra.at_position)

    def _relative(self, last: Formula) -> list[Formula]:
        """Return the logits of the slots and of the learned keys less the token's own, for some products."""
        formulas, scores, given = self._formulas, self._scores, self._given(last, has_data=True)
        logits = self._of_slots(given)
        found = [logit - self._own(logit) for logit in logits]
        for key in range(scores.prefix):
            learned = derive(formulas, self._algebra.shapes.op("Gather", scores.value, key, axis=scores.axis), given)
            found += [each - self._own(logit) for each, logit in zip(formulas.elements(learned), logits, strict=True)]
        return found

    def _of_slots(self, given: Mapping[ir.Value, Tensor]) -> list[Formula]:
        """Return each row's and head's logit."""
        scores, axis, prefix = self._scores.value, self._scores.axis, self._scores.prefix
        text = self._algebra.shapes.op("Slice", scores, [prefix], [dims(scores)[axis]], [axis]) if prefix else scores
        logits, which = self._formulas.vectors(derive(self._formulas, text, given), axis)
        return [logits[number] for number in which.flat]

    def _given(
        self, last: Formula, padding: int = -1, padded: Input | None = None, *, has_data: bool = False
    ) -> dict[ir.Value, Tensor]:
        """Return what the scores read in a text that ends at `last`. One mask may hide the slot `padding`."""
        formulas, algebra = self._formulas, self._algebra
        given: dict[ir.Value, Tensor] = {**algebra.symbols, algebra.last: formulas.tensor([1], lambda _: last)}
        for value in self._data:
            given[value] = self._some_scores(value) if has_data else np.zeros(dims(value), np.float32)
        for each in self._inputs:
            given[each.value] = self._control(each, last, padding if each is padded else -1)
        return given

    def _some_scores(self, value: ir.Value) -> Tensor:
        """Return products that differ by the slot, so that a factor on them shows."""
        prefix = self._scores.prefix
        axes = [axis for axis, extent in enumerate(dims(value)) if extent == prefix + size(self._algebra.slots)]
        if not axes:
            return np.ones(dims(value), np.float32)
        if prefix:
            return np.where(np.indices(dims(value))[axes[-1]] < prefix, np.float32(2), np.float32(1))
        sort = sort_of(dtype(value), self._formulas.context)
        score = converted(self._formulas.slot == self._algebra.at_position, sort)
        return self._formulas.tensor(dims(value), lambda *_: score, axes[-1])

    def _control(self, given: Input, last: Formula, padding: int) -> Tensor:
        formulas, position = self._formulas, self._algebra.at_position
        sort = sort_of(dtype(given.value), formulas.context)
        if given.role in MASK_ROLES:
            is_shown = z3.And(
                formulas.slot <= (last if given.role is Role.SLOT_MASK else position), formulas.slot != padding
            )
            element = converted(is_shown, sort)
            element = (1 - element) * HIDDEN_SCORE if given.is_additive else element
            return formulas.tensor(dims(given.value), lambda *_: element, given.axis(CACHE))
        # Any other input may hold anything.
        unknown = z3.Const(given.name, sort)
        return formulas.tensor(dims(given.value), lambda *_: unknown)
