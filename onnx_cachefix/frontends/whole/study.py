"""An export at one length of its text, beside the same at another, which shows what grows with the text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.sizes import Extents, at_extents
from onnx_cachefix.graph import build
from onnx_cachefix.graph.fold import fold
from onnx_cachefix.graph.nodes import RESHAPES, Unsupported, attribute, kind, operand, operands, optional, subgraphs
from onnx_cachefix.graph.values import constant, dims, is_static, size
from onnx_cachefix.operators.table import expand_compounds
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.positions import FARTHEST

# Short, since every table of positions must be as long.
LENGTHS = (5, 7)


@dataclass(frozen=True)
class Folded:
    """A copy of an export with every shape known."""

    step: Step
    # Each If that the shapes have decided.
    decided: Sequence[ir.Node]

    @classmethod
    def at(cls, export: Step, extents: Extents) -> "Folded":
        step = at_extents(export, extents)
        blank = [each.value for each in step.inputs if each.name in extents.pasts and not size(each.value)]
        for past in (*blank, *(state.past for state in step.states if extents.tokens == extents.slots)):
            build.replace(past, build.literal(np.zeros(dims(past)), past.dtype, past.name))
        nodes = step.nodes()
        nodes += [inner for node in nodes for graph in subgraphs(node) for inner in graph.all_nodes()]
        fold([*step.outputs, *(state.next for state in step.states)], step.opsets, {})
        expand_compounds(step.nodes(), step.opsets)
        return cls(step, [node for node in nodes if kind(node) == "If" and operands(node)[0].const_value is not None])

    @property
    def roots(self) -> list[ir.Value]:
        return [*self.step.outputs, *(s.next for s in self.step.states), *(operands(node)[0] for node in self.decided)]


def unfolded(value: ir.Value) -> ir.Value:
    """The computed value whose place a constant took, or else `value`."""
    origin: ir.Value = value.meta.get(build.FOLDED_FROM, value) if value.const_value is not None else value
    return origin


class Study:
    """`step` is the export for `length` tokens. One of a fixed length is compared with itself, so nothing grows."""

    def __init__(self, export: Step, calls: Sequence[Extents]) -> None:
        own, *others = (Folded.at(export, extents) for extents in calls)
        lengths = [extents.slots for extents in calls]
        self.step, self.decided, self.length, self.is_fixed = own.step, own.decided, lengths[0], not others
        self._distance = lengths[-1] - lengths[0]
        self._growth: dict[ir.Value, list[int]] = {}
        self._varying = {each.value for each in own.step.inputs} | {state.past for state in own.step.states}
        # How many rows each table has of which the export takes one for each token. It ends with the shortest.
        self.table_lengths: set[int] = set()
        other = others[0] if others else own
        for one, twin in zip(own.step.inputs, other.step.inputs, strict=True):
            self._compare(one.value, twin.value)
        for node, twin_node in _side_by_side(own.roots, other.roots):
            for value, twin_value in zip(_values(node), _values(twin_node), strict=True):
                self._compare(value, twin_value)
            asks_shape = kind(node) in ("Shape", "Size") and is_static(operands(node)[0])
            if any(map(self.grows if asks_shape else self.varies, operands(node))):
                self._varying.update(node.outputs)
            self.table_lengths.update(self._tables_read_by(node))

    @property
    def end(self) -> int:
        """The first position that the export does not work for, as far as its tables show."""
        return min(self.table_lengths, default=FARTHEST)

    def varies(self, value: ir.Value) -> bool:
        """Whether the value may depend on the length or on an input."""
        return unfolded(value) in self._varying or self.grows(value)

    def grows(self, value: ir.Value) -> bool:
        return unfolded(value) in self._growth

    def growth(self, value: ir.Value) -> list[int]:
        """By how much each axis grows with one more token."""
        return self._growth.get(unfolded(value)) or [0] * len(value.shape or ())

    def _tables_read_by(self, node: ir.Node) -> list[int]:
        table, result = optional(node, 0), node.outputs[0]
        if table is None or kind(node) not in ("Slice", "Gather") or not is_static(table) or not self.grows(result):
            return []
        if kind(node) == "Slice":
            sizes = zip(dims(table), self.growth(table), self.growth(result), strict=True)
            return [extent for extent, before, after in sizes if after and not before]
        axis, rows = attribute(node, "axis", 0), constant(node.inputs[1])
        source = unfolded(operand(node, 1))
        while (view := source.producer()) is not None and kind(view) in (*RESHAPES, "Expand", "Cast"):
            source = unfolded(operand(view, 0))
        counts = kind(view) == "Range" and rows is not None and rows.max() == self.length - 1
        return [dims(table)[axis]] if counts and not self.growth(table)[axis] else []

    def _compare(self, value: ir.Value, twin: ir.Value) -> None:
        if not is_static(value) or not is_static(twin) or dims(value) == dims(twin):
            return
        changes = [after - before for before, after in zip(dims(value), dims(twin), strict=False)]
        if len(dims(value)) != len(dims(twin)) or any(change < 0 or change % self._distance for change in changes):
            raise Unsupported(unfolded(value).producer(), "has a shape that does not grow evenly with the text")
        self._growth[unfolded(value)] = [change // self._distance for change in changes]


def _values(node: ir.Node) -> list[ir.Value]:
    return [*operands(node), *node.outputs]


def _side_by_side(roots: Sequence[ir.Value], twins: Sequence[ir.Value]) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Each node behind `roots`, folded or not, with its counterpart, in an order that can run."""
    seen: set[ir.Node] = set()
    stack: list[tuple[tuple[ir.Node, ir.Node] | None, Iterator[tuple[ir.Value, ir.Value]]]]
    stack = [(None, zip(roots, twins, strict=False))]
    while stack:
        for value, twin in stack[-1][1]:
            node, other = unfolded(value).producer(), unfolded(twin).producer()
            if node is None or node in seen:
                continue
            if other is None or kind(node) != kind(other) or len(_values(node)) != len(_values(other)):
                raise Unsupported(node, "runs only at some lengths of the text")
            seen.add(node)
            stack.append(((node, other), zip(operands(node), operands(other), strict=True)))
            break
        else:
            if (pair := stack.pop()[0]) is not None:
                yield pair
