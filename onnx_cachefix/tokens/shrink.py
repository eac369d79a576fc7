"""Shrink a program made for several rows or tokens to one token of one row.

Such an axis is longer than 1, so it can be followed from the inputs. It is tracked as a stride in the flattened tensor,
which a Reshape leaves alone, and is never recognised by its size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build, operators
from onnx_cachefix.graph.fold import positions_from
from onnx_cachefix.graph.nodes import (
    Dims,
    Flow,
    Program,
    Unsupported,
    attribute,
    before_reshapes,
    constant,
    dims,
    dtype,
    integers,
    is_reshape,
    kind,
    operand,
    operands,
    size,
    subgraphs,
)
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.shapes import InvalidNode, Shapes
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.mixers.attention.cut import ATTEND
from onnx_cachefix.tokens.positions import replace_with_position
from onnx_cachefix.tokens.rules import RULES

# The inputs of these line up from their last axis, so one without the token axis may still span it.
ALIGNED = operators.ELEMENTWISE | {"Concat", "GatherElements", "ScatterElements", "ScatterND", "MatMul"}


def shrink(program: Program, watched: Sequence[ir.Value]) -> tuple[Program, dict[ir.Value, Array]]:
    """The one-token program, and for each watched value the flat indices of each token: [rows, tokens, elements]."""
    rows, count = dims(program.tokens)
    if (dims(program.position) or (1,))[-1] != count:
        raise Unsupported(None, f"the input '{program.position.name}' does not hold one position for each token")
    owned = {value: np.arange(size(value))[None, None] for value in watched}
    current = {value: value for value in watched}
    if count > 1:
        _read_each_position(program)
    for axis, length in ((1, count), (0, rows)):
        if length > 1:
            step = _Shrinker(program, axis)
            program = step.run()
            for value, indices in owned.items():
                split = indices.reshape(indices.shape[1], -1, length, step.stride(current[value]))
                split = split.transpose((0, 2, 1, 3) if axis else (2, 0, 1, 3))
                owned[value] = split.reshape(*split.shape[:2], -1)
                current[value] = step.copies[current[value]]
    return program, owned


def _read_each_position(program: Program) -> None:
    """`position[0] + arange(tokens)` is the position input, since positions are consecutive."""

    def is_first(value: ir.Value) -> bool:
        node = before_reshapes(value).producer()
        if node is None or kind(node) not in ("Gather", "Slice") or size(value) != 1:
            return False
        index = constant(node.inputs[1])
        return before_reshapes(operand(node, 0)) is program.position and index is not None and not index.any()

    count, shapes = dims(program.tokens)[1], Shapes(program.opsets)
    for node in program.nodes() if size(program.position) == count else ():
        result, offsets = node.outputs[0], None
        if kind(node) == "Range" and is_first(operand(node, 0)) and integers(node, 2) == [1]:
            offsets = np.arange(size(result))
        elif kind(node) == "Add" and any(map(is_first, operands(node))):
            offsets = next((found.ravel() for found in map(constant, node.inputs) if found is not None), None)
        if offsets is not None and np.array_equal(offsets - offsets[0], np.arange(count)):
            replace_with_position(result, offsets[0], program, shapes)


@dataclass(frozen=True)
class _Place:
    """Where the tokens lie in a tensor. An axis may hold more than them, `inner` elements for each."""

    axis: int
    inner: int


class _Shrinker:
    """Shrinks one axis of the token input to 1."""

    def __init__(self, program: Program, axis: int) -> None:
        self.program, self.axis, self.length = program, axis, dims(program.tokens)[axis]
        self.flow, self.shapes = Flow.of(program), Shapes(program.opsets)
        self.places: dict[ir.Value, _Place] = {}
        self.copies: dict[ir.Value, ir.Value] = {}
        for value in (program.tokens, program.position):
            own = axis - 2 + len(dims(value))
            if own >= 0 and dims(value)[own] == self.length:
                self.places[value] = _Place(own, 1)
                self.copies[value] = build.variable(dtype(value), self._shrunk(value), value.name)

    def run(self) -> Program:
        for node in self.program.nodes():
            if any(value in self.places for value in operands(node)):
                self._shrink(node)
            elif any(value in self.copies for value in operands(node)):
                self.copies.update(build.clone([node], {v: self._copy(v) for v in operands(node)}))
        for value in self.program.outputs:
            if self.places.get(value) != _Place(self.axis, 1) or dims(value)[self.axis] != self.length:
                raise Unsupported(None, f"the output '{value.name}' does not begin with the rows and the tokens")
        program = self.program
        outputs = tuple(self.shapes.op("Identity", self.copies[value]) for value in program.outputs)
        for new, old in zip(outputs, program.outputs, strict=True):
            new.name = old.name
        return Program(self._copy(program.tokens), self._copy(program.position), outputs, program.opsets)

    def stride(self, value: ir.Value) -> int:
        if value not in self.places:
            raise Unsupported(value.producer(), "is the same for every row or token")
        place = self.places[value]
        return place.inner * math.prod(dims(value)[place.axis + 1 :])

    def _copy(self, value: ir.Value) -> ir.Value:
        return self.copies.get(value, value)

    def _shrunk(self, value: ir.Value) -> Dims:
        return tuple(n // self.length if i == self.places[value].axis else n for i, n in enumerate(dims(value)))

    def _place_at(self, node: ir.Node, stride: int) -> None:
        shape = dims(node.outputs[0])
        for axis, extent in enumerate(shape):
            inner, remainder = divmod(stride, math.prod(shape[axis + 1 :]))
            if inner and not remainder and extent % (inner * self.length) == 0:
                self.places[node.outputs[0]] = _Place(axis, inner)
                return
        raise _mixes(node)

    def _shrink(self, node: ir.Node) -> None:
        source, result = operand(node, 0), node.outputs[0]
        if subgraphs(node) or kind(node) not in (*RULES, ATTEND):
            raise Unsupported(node, "has no rule for other numbers of rows and tokens")
        if is_reshape(node):
            self._place_at(node, self.stride(source))
            self.copies[result] = build.reshape(self._copy(source), self._shrunk(result))
        elif kind(node) == ATTEND:
            self._place_at(node, self.stride(source) * size(result) // size(source))
            copy = build.like(node, *map(self._copy, operands(node)))[0]
            self.copies[result] = build.typed(copy, dtype(result), self._shrunk(result))
        elif kind(node) == "Expand":
            place = self.places[source]
            self.places[result] = _Place(place.axis + len(dims(result)) - len(dims(source)), place.inner)
            self.copies[result] = self.shapes.op("Expand", self._copy(source), self._shrunk(result))
        elif kind(node) == "Gather" and (picks := self._own_picks(node)) is not None:
            self.copies[result] = self.shapes.op("Gather", self._copy(source), picks, axis=attribute(node, "axis", 0))
        else:
            self._shrink_by_inference(node)

    def _own_picks(self, node: ir.Node) -> Array | None:
        """A mixture of experts repeats each token's row with a constant index such as [0, 0, 1, 1]."""
        source, indices = operand(node, 0), constant(node.inputs[1])
        axis = attribute(node, "axis", 0) % len(dims(source))
        if indices is None or indices.ndim != 1 or self.places.get(source) != _Place(axis, 1):
            return None
        repeats = indices.size // self.length
        if dims(source)[axis] != self.length or not np.array_equal(indices, np.repeat(range(self.length), repeats)):
            return None
        self.places[node.outputs[0]] = _Place(axis, repeats)
        return indices[:repeats]

    def _shrink_by_inference(self, node: ir.Node) -> None:
        """Give the unchanged node shrunk inputs. The axis of its output that shrinks in step holds the tokens."""
        placed = {value: self.places[value] for value in operands(node) if value in self.places}
        inners = {place.inner for place in placed.values()}
        if len(inners) > 1 or any(_acts_on(node, value, place.axis) for value, place in placed.items()):
            raise _mixes(node)
        outputs = build.like(node, *(value and self._fitted(node, value, placed) for value in node.inputs))
        copy = outputs[0].producer()
        assert copy is not None
        try:
            self.shapes.infer(copy)
        except InvalidNode as error:
            raise _mixes(node) from error
        for old, new in zip(node.outputs, outputs, strict=True):
            self.copies[old] = new
            if old.name == "" or (kind(node) == "DynamicQuantizeLinear" and old is not node.outputs[0]):
                continue
            changed = [axis for axis, (a, b) in enumerate(zip(dims(old), dims(new), strict=True)) if a != b]
            if len(changed) != 1 or dims(old)[changed[0]] != dims(new)[changed[0]] * self.length:
                raise _mixes(node)
            self.places[old] = _Place(changed[0], min(inners))

    def _fitted(self, node: ir.Node, value: ir.Value, placed: Mapping[ir.Value, _Place]) -> ir.Value:
        """An input without the token axis that was expanded along it anyway: keep one token's part."""
        leader, place = next(iter(placed.items()))
        from_end = place.axis - len(dims(leader))
        exempt = (kind(node) == "MatMul" and from_end >= -2) or (kind(node) == "ScatterND" and value is node.inputs[1])
        if value in placed or kind(node) not in ALIGNED or exempt:
            return self._copy(value)
        if len(dims(value)) < -from_end or dims(value)[from_end] == 1:
            return self._copy(value)
        slots = np.arange(dims(value)[from_end]).reshape(-1, self.length, place.inner)
        try:
            region = Region([self.program.position], [value], self.program.opsets)
            samples = [region(positions_from(start, self.program))[0] for start in (0, 1, 5)]
        except EvaluationError as error:
            raise _mixes(node) from error
        for sample in samples:
            parts = [np.take(sample, slots[:, token].ravel(), from_end) for token in range(self.length)]
            if not all(np.array_equal(part, parts[0]) for part in parts):
                raise _mixes(node)
        if not self.flow.varies(value):
            return build.literal(parts[0], dtype(value))
        return self.shapes.op("Gather", self._copy(value), slots[:, 0].ravel(), axis=from_end)


def _acts_on(node: ir.Node, value: ir.Value, axis: int) -> bool:
    """Whether the node combines or reorders elements along `axis` of an input, in a way that shapes do not show."""
    name, rank = kind(node), len(dims(value))
    if name in operators.NORMS:
        return bool(axis >= attribute(node, "axis", -1) % rank)
    if name in (*operators.ALONG_AXIS, "Concat", "GatherElements", "ScatterElements"):
        return bool(axis == attribute(node, "axis", operators.ALONG_AXIS.get(name, 0)) % rank)
    if name == "CumSum":
        return axis in [given % rank for given in integers(node, 1) or ()]
    if name == "Slice":
        axes = integers(node, 3) or range(len(integers(node, 1) or ()))
        return any(a % rank == axis and step != 1 for a, step in zip(axes, integers(node, 4) or (), strict=False))
    if name == "Pad":
        return dims(value)[axis] != dims(node.outputs[0])[axis] or min(integers(node, 1) or [0]) < 0
    if name == "Gather":
        return value is node.inputs[0] and axis == attribute(node, "axis", 0) % rank
    if name == "GatherND":
        return value is node.inputs[0] and attribute(node, "batch_dims", 0) <= axis < dims(operand(node, 1))[-1]
    if name == "ScatterND":
        untouched = len(dims(operand(node, 0))) - dims(operand(node, 1))[-1]
        return value is node.inputs[1] or axis < rank - untouched
    return name == "Trilu" and axis >= rank - 2


def _mixes(node: ir.Node) -> Unsupported:
    return Unsupported(node, "does not treat each exported row and token alike")
