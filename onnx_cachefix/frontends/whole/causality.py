"""Check that no token's result depends on a later token or on the text's length, which no cache could hold."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.roles import Undecided
from onnx_cachefix.frontends.whole.reader import LOOKS_AHEAD
from onnx_cachefix.frontends.whole.scores import LayerScores
from onnx_cachefix.frontends.whole.tokens import Tokens
from onnx_cachefix.graph.bounds import clone_clamped
from onnx_cachefix.graph.nodes import Unsupported, kind, operands, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, size
from onnx_cachefix.operators.table import PRODUCTS
from onnx_cachefix.step.inputs import DATA_ROLES, MASK_ROLES, Input, Placement, Role
from onnx_cachefix.step.ops.attention import HIDDEN
from onnx_cachefix.step.positions import telling_positions

ON_LENGTH = "makes a token's result depend on the length of the text"
# Of a stored mask's rows, at most about this many are looked at.
MAX_ROWS = 512


def require_causal(tokens: Tokens, outputs: Sequence[ir.Value]) -> None:
    """Raise `Unsupported` unless the token's result is the same in every text that begins alike.

    Only scores may read the length, where a Softmax can ignore it.
    """
    algebra, nodes = tokens.algebra, upstream(outputs)
    data = reached(nodes, (each.value for each in tokens.inputs.given.values() if each.role in DATA_ROLES))
    products = {value for value in data if kind(value.producer()) in PRODUCTS}
    probes = [_LengthProbe(scores, tokens, products, data) for scores in tokens.scores]
    distinct: dict[bytes, _LengthProbe] = {}
    for probe in (probe for probe in probes if distinct.setdefault(probe.region.fingerprint, probe) is probe):
        probe.require_hiding_masks()
        if algebra.last is not algebra.position:
            probe.require_causal()
    probed, of_length = {node for probe in probes for node in probe.nodes}, {algebra.last} - {algebra.position}
    for node in (node for node in nodes if not of_length.isdisjoint(operands(node))):
        if node.outputs[0] not in data:
            of_length.update(node.outputs)
        elif node not in probed:
            raise Unsupported(node, ON_LENGTH)


def visible(logits: Array) -> Array:
    seen: Array = logits > logits.max(axis=-1, keepdims=True) - HIDDEN
    return seen


class _LengthProbe:
    """Runs one layer's scores, from its products on, for any position, length and stretch of slots."""

    def __init__(
        self, scores: LayerScores, tokens: Tokens, products: Collection[ir.Value], data: Collection[ir.Value]
    ) -> None:
        self._scores, self._algebra = scores, (algebra := tokens.algebra)
        self.nodes = upstream([scores.value], products)
        made = {value for node in self.nodes for value in node.outputs}
        read = dict.fromkeys([scores.value, *(value for node in self.nodes for value in operands(node))])
        rng = np.random.default_rng(0)
        self._data = {v: rng.standard_normal(dims(v), np.float32) for v in read if v in data and v not in made}
        self._inputs = [each for each in tokens.inputs.given.values() if each.value in read and each.value not in data]
        computed = reached(self.nodes, [algebra.position, algebra.slots, algebra.last])
        clamped = clone_clamped(self.nodes, computed, {})[0].get(scores.value, scores.value)
        self.region = algebra.region([clamped], *self._data, *(each.value for each in self._inputs))
        self._is_stored = tokens.parts.study.is_fixed or bool(tokens.mask_reader.table_ends)

    def __call__(self, position: int, last: int, first_slot: int = 0, padding: Sequence[int] = ()) -> Array:
        """[rows and heads, slots from `first_slot` to `last`]"""
        slots = first_slot + np.arange(size(self._algebra.slots))
        is_token = (slots <= last) & ~np.isin(slots, padding)
        inputs = [_fed(each, position, is_token, first_slot) for each in self._inputs]
        (logits,) = self.region(*self._data.values(), *inputs, np.array([position]), slots, np.array([last]))
        return np.moveaxis(logits, self._scores.axis, -1).reshape(-1, len(slots))[:, slots <= last].astype(np.float64)

    def require_hiding_masks(self) -> None:
        """An input was taken for a mask because it reaches the scores. Its zeros must hide a slot, and its ones not."""
        for each in (each for each in self._inputs if each.role is Role.SLOT_MASK):
            shown = self(2, 2)
            if not any((self(2, 2, padding=[slot])[:, slot] < shown[:, slot] - HIDDEN).all() for slot in (1, 2)):
                raise Undecided({each.value: [Role.ROW_POSITIONS]})

    def require_causal(self) -> None:
        count, softmax = size(self._algebra.slots), self._scores.softmax
        for position, lasts in self._places():
            first = 0 if self._is_stored else max(0, position - count // 2)
            alone = self(position, position, first)
            for last in lasts:
                logits = self(position, last, first)
                seen, later = np.split(visible(logits), [alone.shape[1]], axis=1)
                if later.any():
                    slot = position + 1 + int(later.any(axis=0).argmax())
                    raise Unsupported(softmax, f"{LOOKS_AHEAD}: position {position} attends to position {slot}")
                if (seen != visible(alone)).any() or not _differ_by_row(logits[:, : alone.shape[1]], alone, seen):
                    raise Unsupported(softmax, ON_LENGTH)

    def _places(self) -> Iterator[tuple[int, list[int]]]:
        """Positions, each with the last positions of some longer texts."""
        count, end = size(self._algebra.slots), self._algebra.end
        marks = [mark for mark in telling_positions(self.nodes) if mark < end]
        if self._is_stored:
            rows = {*range(0, count, -(-count // MAX_ROWS)), *range(min(count, 64)), *marks}
            yield from ((row, [row + 1, count - 1]) for row in sorted(rows) if row < count - 1)
            return
        for position in sorted({*range(count), *marks} - {end - 1}):
            yield position, [position + 1, min(position + count, end - 1)]
        yield count // 2, [mark for mark in marks if mark > count // 2]


def _differ_by_row(one: Array, other: Array, seen: Array) -> bool:
    """Whether the visible scores differ by no more than one number for each row, which a Softmax ignores."""
    one, other = np.where(seen, one, np.nan), np.where(seen, other, np.nan)
    spread = np.fmax.reduce(one - other, axis=1) - np.fmin.reduce(one - other, axis=1)
    return not (spread > 1e-4 + 1e-6 * np.fmax.reduce(np.abs(one), axis=1)).any()


def _fed(given: Input, position: int, is_token: Array, first_slot: int) -> Array:
    if given.role is Role.SLOT_MASK:
        return np.broadcast_to(is_token, dims(given.value))
    if given.role in MASK_ROLES:
        return given.control(Placement(np.array([[position]]), np.array([[[position]]]), is_token[None], first_slot))
    return np.ones(dims(given.value))
