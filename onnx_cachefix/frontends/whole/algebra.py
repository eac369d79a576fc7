"""The whole numbers that place a token in its text, and arithmetic on them that stays as simple as it can."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.whole.picks import Index
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Opsets, kind, operands, upstream
from onnx_cachefix.graph.paths import leaves
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.shapes import PARAMETER_ELEMENTS, Shapes, attributes_key
from onnx_cachefix.graph.tensors import HALF, INDEX_TYPES, INT64, Array, raw_bytes
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.table import COMPARISONS, TABLE_READS
from onnx_cachefix.step.positions import FARTHEST, telling_positions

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
        if leaves(comparison) != {self.position} or any(kind(node) in TABLE_READS for node in upstream([comparison])):
            return comparison
        runs = [found for _, _, found in self.runs(comparison)]
        return build.literal(runs[0]) if runs and (np.array(runs) == runs[0]).all() else comparison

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
        lasts = sorted(
            {
                first,
                first + 1,
                min(self.end, FARTHEST // 2) - 1,
                *(each for each in telling_positions(upstream([value])) if first < each < self.end),
            }
        )
        try:
            region = Region([self.last], [value], self.shapes.opsets)
            found = [region(np.array([last]))[0] for last in lasts]
        except EvaluationError:
            return None
        slope = np.asarray(found[1] - found[0]) if value.dtype in INDEX_TYPES else np.zeros_like(found[0])
        intercept = np.asarray(found[0] - slope * first) if slope.any() else found[0]
        fits = (
            np.array_equal(array, intercept + slope * last if slope.any() else intercept)
            for array, last in zip(found, lasts, strict=True)
        )
        return (slope, intercept) if all(fits) else None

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
        runs = list(self.runs(flat)) if self.alone_decide(flat) else []
        if runs and len(offsets := np.unique([found - position for position, _, found in runs])) == 1:
            return Index(self.position, int(offsets[0])), np.zeros(dims(indices), np.int64)
        places = np.unique([found - slots[0] for _, slots, found in runs], axis=0)
        if len(places) == 1 and places.min() >= 0 and places.max() < size(self.slots):
            return Index(self.slots), places.reshape(dims(indices))
        return Index(flat), np.arange(size(flat)).reshape(dims(indices))

    def runs(self, value: ir.Value) -> Iterator[tuple[int, Array, Array]]:
        """A position, some slots and the value there, wherever it may change its course. It stops at a table's end."""
        region, marks = self.region([value]), telling_positions(upstream([value]))
        for number, position in enumerate(marks):
            # The three must vary apart, or a value that follows one would pass for following another. So the slots
            # start at a mark that lags behind, and the text ends at the position or a far mark or two after it.
            slots = marks[number // 2] + np.arange(size(self.slots))
            last = position + number % 3 * marks[-number]
            try:
                (found,) = region(np.array([position]), slots, np.array([last]))
            except EvaluationError:
                return
            yield position, slots, found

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
