"""Compute a part of a value without the rest, by moving the pick up through the nodes that make it.

Before: `Trilu(ones(n, n))[position, slots]`, or `Cos(Range(n) * rates)[position]`.
After: `slots <= position`, and `Cos(position * rates)`.

Each move is an identity, so the result holds at every position, and no tensor in it grows with the text.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.whole.algebra import Line, PositionAlgebra
from onnx_cachefix.frontends.whole.picks import ALL, Index, Pick, Picks, in_order, lined_up, on_axis, picked_dims
from onnx_cachefix.frontends.whole.study import Study, unfolded
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, kind, operands, subgraphs
from onnx_cachefix.graph.paths import leaves
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import LINEAR_ERROR, Array
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.axes import Use
from onnx_cachefix.operators.table import operator

MIXES = "combines the tokens in a way that no cache or history holds"
LOOKS_AHEAD = "lets a token's result depend on a later token"
# A rule gives the picked part of a node's result, or None if the node can stay as it is.
Rule = Callable[["Reader", ir.Node, Picks], ir.Value | None]


class PartSource(Protocol):
    """Answers for the inputs, and for the values that depend on the tokens."""

    def part(self, value: ir.Value, picks: Picks) -> ir.Value | None: ...

    def is_data(self, value: ir.Value) -> bool: ...

    def has_tokens_along(self, value: ir.Value, axis: int) -> bool: ...


class Reader:
    def __init__(self, study: Study, algebra: PositionAlgebra, given: PartSource, rules: Mapping[str, Rule]) -> None:
        self.study, self.algebra, self.given, self._rules = study, algebra, given, rules
        self.op = algebra.op
        # How many slots each stored table has that is read at the slots.
        self.table_ends: set[int] = set()
        self._parts: dict[tuple[ir.Value, Picks], ir.Value] = {}

    def read(self, value: ir.Value, picks: Picks = ALL) -> ir.Value:
        """The picked part of a value. Every axis that grows with the text must be picked."""
        if (part := self.given.part(value, picks)) is not None:
            return part
        if (value, picks) not in self._parts:
            self._parts[value, picks] = self._compute(value, picks)
        return self._parts[value, picks]

    def _compute(self, value: ir.Value, picks: Picks) -> ir.Value:
        # At a fixed length, a mask for all pairs of tokens varies with nothing, and would be computed in every call.
        is_square = self.study.is_fixed and len(picks) > 1 and unfolded(value).producer() is not None
        if not self.study.varies(value) and not is_square:
            return self.from_table(value, picks)
        origin = unfolded(value)
        if (node := origin.producer()) is None:
            return self._counted(origin, picks)
        try:
            return self.rebuild(node, picks)[node.outputs.index(origin)]
        except Unsupported:
            if not self.study.is_fixed or not picks:
                raise
            return self.from_table(self.read(value) if self.study.varies(value) else value, picks)

    def rebuild(self, node: ir.Node, picks: Picks) -> Sequence[ir.Value]:
        """The picked part of each of the node's results. A pick on a product's sum says which terms count."""
        rule = self._rules.get(kind(node)) if all(map(is_static, (*operands(node), node.outputs[0]))) else None
        if rule is not None and (part := rule(self, node, picks)) is not None:
            return [part]
        if picks:  # without a rule, only what treats each element by itself gives a part from parts
            relation = operator(node).axes(node)
            if any(pick.axis >= 0 and relation.result_uses(pick.axis) - {Use.ALIKE} for pick in picks):
                raise Unsupported(node, MIXES)
        return self.clone(node, picks)

    def clone(self, node: ir.Node, picks: Picks, inputs: Mapping[int, ir.Value] | None = None) -> Sequence[ir.Value]:
        """The same operator on the parts of its inputs that line up with `picks`, or on the given `inputs`."""
        inputs = inputs or {}
        if subgraphs(node) and not picks:
            copies = build.clone([node], {value: self.part_for(node, value, ALL) for value in operands(node)})
            return [copies[value] for value in node.outputs]
        own = self.picks_of_inputs(node, picks)
        if not inputs and not {pick.axis for pick in picks} <= self._axes_behind(node, own):
            raise Unsupported(node, MIXES)
        parts = [
            inputs[index] if index in inputs else value and self.part_for(node, value, own[index])
            for index, value in enumerate(node.inputs)
        ]
        results = build.like(node, *parts)
        copy = results[0].producer()
        assert copy is not None
        self.algebra.shapes.infer(copy)
        wanted = frozenset(pick for pick in picks if pick.axis >= 0)
        if is_static(node.outputs[0]) and results[0].shape != ir.Shape(picked_dims(node.outputs[0], wanted)):
            raise Unsupported(node, MIXES)
        return [self.algebra.simplified(results[0]), *results[1:]]

    def part_for(self, node: ir.Node, value: ir.Value, picks: Picks) -> ir.Value:
        """`read`, for a node that would be at fault if it took in a whole axis of tokens."""
        if any(self.spans(value, axis) and on_axis(picks, axis) is None for axis in range(len(value.shape or ()))):
            raise Unsupported(node, MIXES)
        return self.read(value, picks)

    def picks_of_inputs(self, node: ir.Node, picks: Picks) -> list[Picks]:
        """For each input, the picks on its axes that line up with picked ones and do not broadcast."""
        if not picks:
            return [ALL] * len(node.inputs)
        relation = operator(node).axes(node)
        return [
            frozenset(
                replace(pick, axis=axis)
                for axis, result_axis in enumerate(lined_up(relation, index))
                for pick in picks
                if value is not None and result_axis == pick.axis and _fills(value, axis, pick, node.outputs[0])
            )
            for index, value in enumerate(node.inputs)
        ]

    def _axes_behind(self, node: ir.Node, own: Sequence[Picks]) -> set[int | None]:
        if not any(own):
            return set()
        relation = operator(node).axes(node)
        return {lined_up(relation, index)[pick.axis] for index, picks in enumerate(own) for pick in picks}

    def spans(self, value: ir.Value, axis: int) -> bool:
        """Whether the axis runs over the text."""
        return bool(self.study.growth(value)[axis]) or self.given.has_tokens_along(value, axis)

    def extent(self, value: ir.Value, axis: int) -> tuple[int, int]:
        """The size of an axis, as the slope and the intercept of a line in the text's last position."""
        slope = self.study.growth(value)[axis]
        return slope, dims(value)[axis] - slope * (self.study.length - 1)

    def steady(self, node: ir.Node, value: ir.Value) -> Line:
        """The line that a shape or a bound follows. Only then do the shapes at two lengths show those at all others."""
        if (line := self.algebra.line(self.read(value), self.study.length - 1)) is None:
            raise Unsupported(node, "changes its course at some length of the text")
        return line

    def from_table(self, table: ir.Value, picks: Picks) -> ir.Value:
        """The picked part of a value that is there in full."""
        for pick in in_order(picks):
            shape, wanted = dims(table), picked_dims(table, frozenset([pick]))
            split = (pick.extent,) if pick.is_whole_axis_of(table) else (pick.outer(table), pick.extent, pick.inner)
            table = build.reshape(table, (*shape[: pick.axis], *split, *shape[pick.axis + 1 :]))
            table = build.reshape(self._rows(table, pick.axis + len(split) // 2, pick.index), wanted)
        return table

    def _rows(self, table: ir.Value, axis: int, index: Index) -> ir.Value:
        algebra, extent = self.algebra, dims(table)[axis]
        places = algebra.value_of(index)
        # Such slots lie past the table's end once they lie past the text's.
        are_shifted = index != Index(algebra.slots) and algebra.slots in leaves(places)
        if (self.study.is_fixed or are_shifted) and not leaves(table):
            (array,) = Region([], [table], self.study.step.opsets)()
            last = np.take(array, [-1], axis)
            if (array == last).all():
                return build.literal(np.repeat(last, size(places), axis), table.dtype)
            if are_shifted and (slope := _slope(array, axis)) is not None:
                distances = algebra.along(self.op("Sub", places, [extent - 1]), table, axis)
                line = self.op("Add", self.op("Mul", build.cast(distances, ir.DataType.FLOAT), slope), last)
                return build.cast(line, dtype(table))
        if algebra.slots in leaves(places) and extent in self.study.table_lengths:
            self.table_ends.add(extent)
        return self.op("Gather", table, algebra.clamped(index, extent) if are_shifted else places, axis=axis)

    def _counted(self, value: ir.Value, picks: Picks) -> ir.Value:
        """A constant that grows with the text is the count that spelling out a compound operator has left."""
        array, pick = constant(value), next(iter(picks), None)
        if array is None or pick is None or not np.array_equal(array.ravel(), np.arange(pick.extent)):
            raise Unsupported(None, f"'{value.name}' grows with the text in a way that the graph does not show")
        return build.reshape(self.algebra.value_of(pick.index), picked_dims(value, picks))


def _fills(value: ir.Value, axis: int, pick: Pick, result: ir.Value) -> bool:
    return dims(value)[axis] == (dims(result)[pick.axis] if pick.axis >= 0 else pick.extent)


def _slope(array: Array, axis: int) -> Array | None:
    """The step from row to row of a table of floats that rises evenly, as ALiBi's does."""
    if array.dtype != np.float32 or not np.isfinite(array).all():
        return None
    slope = np.diff(np.take(array, [0, -1], axis), axis=axis) / np.float32(array.shape[axis] - 1)
    distances = np.arange(1 - array.shape[axis], 1).reshape(-1, *[1] * (array.ndim - axis - 1))
    return slope if np.allclose(array, np.take(array, [-1], axis) + slope * distances, LINEAR_ERROR, 0) else None
