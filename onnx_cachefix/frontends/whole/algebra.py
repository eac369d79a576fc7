"""The whole numbers that place a token in its text, and arithmetic on them that stays as simple as it can."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import z3

from onnx_cachefix.frontends.whole.picks import Index
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Opsets, kind, operands
from onnx_cachefix.graph.paths import leaves
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.shapes import PARAMETER_ELEMENTS, Shapes, attributes_key
from onnx_cachefix.graph.tensors import HALF, INDEX_TYPES, INT64, Array, raw_bytes
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.derive import derive
from onnx_cachefix.operators.formulas import NO_SLOT, Formulas, Underived
from onnx_cachefix.operators.meanings import Formula, numeral, sort_of
from onnx_cachefix.operators.table import COMPARISONS

# A value as `slope * last + intercept`.
Line = tuple[Array, Array]


class PositionAlgebra:
    """Three int64 vectors stand for the token's `position`, the `last` position of its text, and the `slots`.

    With `is_last` the token is its text's last, and the first two are one value. No text reaches the position `end`.
    """

    def __init__(self, opsets: Opsets, slot_count: int, end: int, *, is_last: bool) -> None:
        self.end = end
        self.shapes = Shapes(opsets)
        self.position = build.variable(INT64, (1,), "position")
        self.last = self.position if is_last else build.variable(INT64, (1,), "last")
        self.slots = build.variable(INT64, (slot_count,), "slots")
        self.formulas = formulas = Formulas(opsets, [slot_count])
        self.at_position = formulas.whole("position")
        self.at_last = self.at_position if is_last else formulas.whole("last")
        formulas.facts += [self.at_position >= 0, self.at_position <= self.at_last, self.at_last < end]
        formulas.telling_slots = [self.at_position]
        # The formulas of the three vectors.
        self.symbols = {
            self.position: formulas.tensor([1], lambda _: self.at_position),
            self.last: formulas.tensor([1], lambda _: self.at_last),
            self.slots: formulas.tensor([slot_count], lambda slot: slot, 0),
        }
        self._after = {0: self.slots}
        self._of_last = {self.last}
        self._simplest: dict[Hashable, ir.Value] = {}
        self._lines: dict[tuple[ir.Value, int], Line | None] = {}

    def op(self, name: str, *inputs: build.Operand, **attributes: Any) -> ir.Value:
        return self.simplified(self.shapes.op(name, *inputs, **attributes))

    def simplified(self, value: ir.Value) -> ir.Value:
        """A new value as a constant or a line in the last position, if it is one. Layers share the result."""
        node = value.producer()
        if node is None or len(node.outputs) > 1 or not _is_small(value) or value.dtype in HALF:
            return value
        if not all(each in self._of_last or (each.const_value and _is_small(each)) for each in operands(node)):
            return self._decided(value) if kind(node) in COMPARISONS else value
        key = (kind(node), attributes_key(node), *(each and _identity(each) for each in node.inputs))
        if key not in self._simplest:
            line = self.line(value)
            self._simplest[key] = value if line is None else self.from_line(*line)
            self._of_last.add(self._simplest[key])
        return self._simplest[key]

    def _decided(self, comparison: ir.Value) -> ir.Value:
        """A comparison as a constant if it holds alike at every position, as `position >= 0` does."""
        if leaves(comparison) != {self.position}:
            return comparison
        first = self.at_start(comparison)
        return build.literal(first) if first is not None and self.follows(comparison, first) else comparison

    def from_line(self, slope: Array, intercept: Array) -> ir.Value:
        if not slope.any():
            return build.literal(intercept)
        key = (slope.shape, str(intercept.dtype), slope.tobytes(), intercept.tobytes())
        if key not in self._simplest:
            value = build.reshape(self.last, (1,) * slope.ndim)
            value = build.cast(value, ir.DataType.from_numpy(intercept.dtype))
            if slope.size > 1 or slope.item() != 1:
                value = self.shapes.op("Mul", value, slope)
            self._simplest[key] = self.shapes.op("Add", value, intercept) if intercept.any() else value
            self._of_last.add(self._simplest[key])
        return self._simplest[key]

    def line(self, value: ir.Value, first: int = 0) -> Line | None:
        """The line that a value follows from the position `first` on, if the last position alone decides it so."""
        if (array := constant(value)) is not None:
            return np.zeros_like(array), array
        if (value, first) not in self._lines:
            self._lines[value, first] = self._fit(value, first)
        return self._lines[value, first]

    def _fit(self, value: ir.Value, first: int) -> Line | None:
        one, following = (self.at_start(value, last) for last in (first, first + 1))
        if one is None or following is None:
            return None
        slope = np.asarray(following - one) if value.dtype in INDEX_TYPES else np.zeros_like(one)
        intercept = np.asarray(one - slope * first) if slope.any() else one
        holds = self.follows(value, intercept, slope, self.at_last, self.at_last >= first)
        return (slope, intercept) if holds else None

    def at_start(self, value: ir.Value, last: int = 0) -> Array | None:
        """Return the value for the first token that a call can have, in a text up to `last`, if it can be computed."""
        try:
            position = last if self.last is self.position else 0
            return self.region([value])(np.array([position]), np.arange(size(self.slots)), np.array([last]))[0]
        except EvaluationError:
            return None

    def follows(
        self, value: ir.Value, intercept: Array, slope: Array | int = 0, symbol: Formula = 0, *assumed: Formula
    ) -> bool:
        """Whether each element was proved to be `intercept + slope * symbol`, in every text."""
        try:
            found = self.formulas.elements(derive(self.formulas, value, self.symbols))
        except Underived:
            return False
        sort, claims = sort_of(dtype(value), self.formulas.context), []
        for element, start, step in zip(
            found, intercept.flat, np.broadcast_to(slope, intercept.shape).flat, strict=True
        ):
            claims.append(element == (numeral(start, sort) + int(step) * symbol if step else numeral(start, sort)))
        return self.formulas.hold(z3.And(*claims, self.formulas.context), *assumed)

    def is_alike_along(self, value: ir.Value, axis: int, first: Array) -> bool:
        """Whether each vector along the slots was proved to hold only its element of `first`, in every text."""
        try:
            vectors, which = self.formulas.vectors(derive(self.formulas, value, self.symbols), axis)
        except Underived:
            return False
        pairs = set(zip(which.flat, first.flat, strict=True))
        return all(self.formulas.hold(vectors[n] == numeral(own, vectors[n].sort())) for n, own in pairs)

    def slots_after(self, prefix: int) -> ir.Value:
        """The places of so many learned keys, and then those of the slots."""
        if prefix not in self._after:
            moved = self.shapes.op("Add", self.slots, [prefix])
            self._after[prefix] = self.shapes.op("Concat", np.arange(prefix, dtype=np.int64), moved, axis=0)
        return self._after[prefix]

    def prefix_of(self, index: Index) -> int:
        """How many learned keys come before the slots in an index."""
        return next((prefix for prefix, places in self._after.items() if index == Index(places)), 0)

    def value_of(self, index: Index) -> ir.Value:
        return self.op("Add", index.base, [index.offset]) if index.offset else index.base

    def along(self, vector: ir.Value, tensor: ir.Value, axis: int) -> ir.Value:
        """A vector in the shape in which it broadcasts along one axis of a tensor."""
        return build.reshape(vector, (size(vector), *[1] * (len(dims(tensor)) - axis - 1)))

    def clamped(self, index: Index, extent: int) -> ir.Value:
        return self.op("Max", self.op("Min", self.value_of(index), [extent - 1]), [0])

    def resolved(self, indices: ir.Value) -> tuple[Index, Array]:
        """An index, and the place in it of each of `indices`. It is the position or the slots wherever they will do."""
        flat = build.cast(build.reshape(indices, (size(indices),)), INT64)
        places = self.at_start(flat) if self.alone_decide(flat) else None
        if (
            places is not None
            and self.position in leaves(flat)
            and np.ptp(places) == 0
            and self.follows(flat, places, 1, self.at_position)
        ):
            return Index(self.position, int(places[0])), np.zeros(dims(indices), np.int64)
        if places is not None and self._moves_with_slots(flat, places):
            return Index(self.slots), places.reshape(dims(indices))
        return Index(flat), np.arange(size(flat)).reshape(dims(indices))

    def _moves_with_slots(self, flat: ir.Value, places: Array) -> bool:
        """Whether the indices were proved to be the slots at `places`, however far those count."""
        try:
            found = derive(self.formulas, flat, self.symbols)
        except Underived:
            return False
        is_inside = places.min() >= 0 and places.max() < size(self.slots) and (found.slots != NO_SLOT).all()
        shifts = set(zip(found.numbers.tolist(), (places - found.slots).tolist(), strict=True))
        claims = (self.formulas[number] == self.formulas.slot + shift for number, shift in shifts)
        return bool(is_inside) and all(map(self.formulas.hold, claims))

    def region(self, outputs: Sequence[ir.Value], *others: ir.Value) -> Region:
        """The part that computes `outputs`. It takes `others`, then the position, the slots and the last position."""
        last = build.twin(self.last) if self.last is self.position else self.last
        return Region([*others, self.position, self.slots, last], outputs, self.shapes.opsets)

    def alone_decide(self, value: ir.Value) -> bool:
        return leaves(value) <= {self.position, self.last, self.slots}


def _is_small(value: ir.Value) -> bool:
    return is_static(value) and value.dtype is not None and size(value) <= PARAMETER_ELEMENTS


def _identity(value: ir.Value) -> Hashable:
    return value if value.const_value is None else (dtype(value), dims(value), raw_bytes(value.const_value))
