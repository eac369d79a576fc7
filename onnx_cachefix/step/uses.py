"""How a graph uses a value, asked before any shape is known, and so which output holds the logits."""

import math
from collections.abc import Collection, Sequence
from enum import StrEnum
from functools import cached_property

import onnx_ir as ir

from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, optional, read_by, upstream
from onnx_cachefix.graph.paths import behind, reached, stored_constants
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES, shape_of
from onnx_cachefix.graph.values import Dims
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import COMPARISONS, GATHERS, PRODUCTS, SCATTERS, VIEWS
from onnx_cachefix.step.function import Step

# These turn whole numbers into other whole numbers.
INDEX_ARITHMETIC = VIEWS | {
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Min", "Max", "Clip", "Where", "Concat", "Range", "Cast", "CastLike")
}


def data_operands(node: ir.Node) -> list[ir.Value]:
    """The operands whose contents the node reads, and not only their shapes or types."""
    if kind(node) in ("Shape", "Size"):
        return []
    return operands(node)[:1] if kind(node) == "CastLike" else operands(node)


def is_attention(node: ir.Node) -> bool:
    return node.op_type.endswith("Attention")


class Uses:
    def __init__(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> None:
        self.inputs, self.outputs, self.nodes = inputs, outputs, upstream(outputs)
        self._crossing: dict[ir.Value, set[ir.Node]] = {}

    @classmethod
    def of(cls, step: Step) -> "Uses":
        return cls([each.value for each in step.inputs], step.outputs)

    @cached_property
    def _sources(self) -> dict[ir.Value, frozenset[ir.Value]]:
        found = {value: frozenset([value]) for value in self.inputs}
        for node in self.nodes:
            if read := [found[value] for value in data_operands(node) if value in found]:
                found.update(dict.fromkeys(node.outputs, read[0].union(*read[1:])))
        return found

    def sources(self, value: ir.Value | None) -> frozenset[ir.Value]:
        """The inputs whose contents `value` depends on."""
        return frozenset() if value is None else self._sources.get(value, frozenset())

    def is_read(self, value: ir.Value) -> bool:
        return any(value in self.sources(output) for output in self.outputs)

    def indices_from(self, value: ir.Value) -> set[ir.Value]:
        """`value` and the whole numbers that are computed from it."""
        reached = {value}
        for node in self.nodes:
            if kind(node) not in INDEX_ARITHMETIC or reached.isdisjoint(data_operands(node)):
                continue
            picks = kind(node) in ("Gather", "Slice") and node.inputs[0] not in reached
            if picks and not _holds_indices(operand(node, 0)):
                continue
            if kind(node) != "Cast" or attribute(node, "to") in INDEX_TYPES:
                reached.update(node.outputs)
        return reached

    def tables(self, value: ir.Value, readers: Collection[str] = GATHERS | {"GatherND"}) -> set[Dims]:
        """The shape of each stored table that `value` picks rows of."""
        indices = self.indices_from(value)
        reads = (node for node in self.nodes if kind(node) in readers and optional(node, 1) in indices)
        tables = (stored_constants([operand(node, 0)]) for node in reads if not self.sources(node.inputs[0]))
        shapes = (
            max((shape_of(each.const_value) for each in table if each.const_value), key=math.prod, default=())
            for table in tables
        )
        return {shape for shape in shapes if shape}

    def table_rows(self, value: ir.Value) -> set[int]:
        """The number of rows of each table that `value` reads as an embedding does."""
        return {shape[0] for shape in self.tables(value, GATHERS)}

    def gives_angles(self, value: ir.Value) -> bool:
        """Whether a sine or a rotation is computed from `value` alone."""
        angled = (node for node in self.nodes if kind(node).endswith(("Sin", "Cos", "RotaryEmbedding")))
        return frozenset([value]) in map(self.sources, read_by(angled))

    def slot_count(self, attentions: Sequence[ir.Node]) -> int | None:
        """The length of a cache, as the first of `attentions` to declare it does."""
        for node in attentions:
            value, axis = (node.outputs[0], -1) if kind(node) == "Softmax" else (node.inputs[1], -2)
            if value is not None and value.shape and isinstance(count := value.shape[axis], int) and count > 0:
                return count
        return None

    def picks_slots(self, value: ir.Value) -> bool:
        """Whether `value` says where a scatter writes, or is compared with a row of numbers."""
        indices = self.indices_from(value)
        for node in self.nodes:
            if kind(node) in COMPARISONS and not indices.isdisjoint(node.inputs):
                others = [each for each in operands(node) if each not in indices and not self.sources(each)]
                if any(each.const_value is None or each.const_value.size > 1 for each in others):
                    return True
        return self.steers_scatter(value)

    def steers_scatter(self, value: ir.Value) -> bool:
        indices, scatters = self.indices_from(value), (node for node in self.nodes if kind(node) in SCATTERS)
        return any(optional(node, 2 if kind(node) == "TensorScatter" else 1) in indices for node in scatters)

    def attentions_masked_by(self, value: ir.Value) -> list[ir.Node]:
        """The attention operators, or their Softmax nodes, that `value` reaches without passing a product."""
        reached, found = {value}, []
        for node in self.nodes:
            if reached.isdisjoint(data_operands(node)) or kind(node) in PRODUCTS:
                continue
            if is_attention(node):
                found += [node] if reached.isdisjoint(node.inputs[:3]) and optional(node, 3) in reached else []
            elif kind(node) == "Softmax":
                found += [node] if self.keys_of(node) else []
            else:
                reached.update(node.outputs)
        return found

    def keys_of(self, attention: ir.Node) -> list[ir.Value]:
        """The sides of the product of two varying values that an attention operator or a Softmax weighs: keys first."""
        if is_attention(attention):
            return [optional(attention, 1) or operand(attention, 0), operand(attention, 0)]  # they may be packed
        pending, seen = operands(attention), set()
        while pending:
            node = pending.pop().producer()
            if node is None or node in seen:
                continue
            seen.add(node)
            varying = [value for value in data_operands(node) if self.sources(value)]
            if kind(node) not in PRODUCTS:
                pending += varying
            elif len(varying) > 1:
                return varying[1::-1]
        return []

    def is_only_attended(self, value: ir.Value, tokens: ir.Value) -> bool:
        """Whether the input meets the tokens' data only as keys or values, in attention that has no keys of theirs."""
        if tokens not in self._crossing:
            self._crossing[tokens] = self._cross_attention(tokens)
        own = {value}
        for node in (node for node in self.nodes if not own.isdisjoint(data_operands(node))):
            if tokens not in self.sources(node.outputs[0]):
                own.update(node.outputs)
            elif node not in self._crossing[tokens] or (is_attention(node) and own.isdisjoint(node.inputs[1:3])):
                return False
        return True

    def _cross_attention(self, tokens: ir.Value) -> set[ir.Node]:
        """The attention operators, and the products around each Softmax, whose keys owe nothing to the tokens."""
        products = {node.outputs[0] for node in self.nodes if kind(node) in PRODUCTS}
        found, weights = set(), set[ir.Value]()
        for node in self.attentions:
            if is_attention(node):
                found |= {node} if all(tokens not in self.sources(each) for each in node.inputs[1:3]) else set()
                continue
            scores, pending, seen = list[ir.Node](), [node], set()
            while pending:
                for value in (each for each in data_operands(pending.pop()) if tokens in self.sources(each)):
                    if (before := value.producer()) is not None and before not in seen:
                        seen.add(before)
                        (scores if value in products else pending).append(before)
            if all(any(tokens not in self.sources(each) for each in operands(product)) for product in scores):
                found.update(scores)
                weights.update(node.outputs)
        weights = reached(self.nodes, weights, lambda node: kind(node) not in (*PRODUCTS, "Shape"))
        return found | {node for node in self.nodes if kind(node) in PRODUCTS and not weights.isdisjoint(node.inputs)}

    @cached_property
    def attentions(self) -> list[ir.Node]:
        """Each attention operator, and each Softmax that weighs a product of varying values, unlike a router's."""
        return [node for node in self.nodes if (is_attention(node) or kind(node) == "Softmax") and self.keys_of(node)]


def _holds_indices(table: ir.Value) -> bool:
    return table.dtype in INDEX_TYPES or kind(table.producer()) == "Range"


class OutputRole(StrEnum):
    # What the next token is chosen from, or the token itself where the model takes the argmax.
    LOGITS = "logits"
    OTHER = "other"


def logits_first(
    inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], named: str | None = None
) -> tuple[ir.Value, ...]:
    """The outputs as a step orders them: the logits, and then the others as they were. `named` overrules the search."""
    logits = next((value for value in outputs if value.name == named), None) or _find_logits(Uses(inputs, outputs))
    return logits, *(value for value in outputs if value is not logits)


def width(output: ir.Value) -> int:
    """The last dimension of an output, or of what it is the argmax of. It is 0 where it is not known."""
    picking = {*VIEWS, "ArgMax", "Cast"}
    output = behind(output, lambda node: node.outputs[0].dtype not in FLOATS and kind(node) in picking)[-1]
    return last if output.shape and isinstance(last := output.shape[-1], int) else 0


def _find_logits(uses: Uses) -> ir.Value:
    if len(uses.outputs) == 1:
        return uses.outputs[0]
    vocabularies = {rows for value in uses.inputs if value.dtype in INDEX_TYPES for rows in uses.table_rows(value)}
    # Hidden states, caches and attention's weights all go on into a product.
    inner = set(upstream(value for node in uses.nodes if kind(node) in PRODUCTS for value in operands(node)))

    def rank(output: ir.Value) -> tuple[bool, ...]:
        is_last = before_views(output).producer() not in inner
        return is_last, width(output) > 1, width(output) in vocabularies, output.dtype in FLOATS

    return max(uses.outputs, key=rank)
