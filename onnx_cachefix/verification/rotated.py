"""Read the matrices of `--quantize w8a8` as the weights that they stand for, and find the source's among them.

Only their numbers and their inputs' factors are taken from the file. The rotation is the one that it should have.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import kind, operand, operands, optional, upstream
from onnx_cachefix.graph.paths import behind
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import FLOAT, Array, Derived, load, rows_of, shape_of
from onnx_cachefix.graph.values import constant
from onnx_cachefix.weights.rotation import (
    INPUT_SCALE,
    INPUT_ZERO,
    INTEGER_PRODUCT,
    LARGEST_FACTOR,
    WEIGHT_GRID,
    hadamard,
    rotated,
)
from onnx_cachefix.weights.rounding import GROUP

# Between an input's factor and its product.
PREPARATION = ("QuantizeLinear", "Div", "Reshape", "MatMul")


@dataclass(frozen=True, eq=False)
class Rotated:
    name: str
    # [inputs, outputs]
    levels: ir.TensorProtocol
    scales: Array
    factors: Array

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        return len(self.scales), len(self.factors)

    @cached_property
    def rotation(self) -> Array:
        return hadamard(len(self.factors))

    @cached_property
    def first_block(self) -> Array:
        """The rotated weights of the first inputs."""
        weights: Array = next(rows_of(self.levels, len(self.rotation))) * self.scales
        return weights


@dataclass(frozen=True, eq=False)
class RotatedSlice:
    """Adjacent outputs of a rotated matrix. They lie as [outputs, inputs] if `axis` is 1, and else the other way."""

    packed: Rotated
    outputs: Array
    axis: int

    def levels(self) -> Array:
        """Return them as [inputs, outputs]."""
        return load(self.packed.levels)[:, self.outputs[0] : self.outputs[-1] + 1]

    def value(self) -> ir.Value:
        """Return the weights in float32, computed where they are used: they would not all fit in memory."""
        levels, scales = self._constants()
        shape = (self.packed.shape[1], len(self.outputs))[:: -1 if self.axis else 1]
        return build.typed(self._restored(levels, scales), FLOAT, shape)

    def gathered(self, lookup: ir.Node) -> ir.Value:
        """Return the rows of a table that a node takes, without widening the others."""
        levels, scales = (op(kind(lookup), each, operand(lookup, 1)) for each in self._constants())
        return build.typed(self._restored(levels, scales), FLOAT, None)

    def _constants(self) -> tuple[ir.Value, ir.Value]:
        scales, shape = self.packed.scales[self.outputs], (self.packed.shape[1], len(self.outputs))
        if not self.axis:
            return build.weight(Derived(lambda: iter([self.levels()]), ir.DataType.INT8, shape)), build.literal(scales)
        levels = Derived(lambda: iter([self.levels().T]), ir.DataType.INT8, shape[::-1])
        return build.weight(levels), build.literal(scales[:, None])

    def _restored(self, levels: ir.Value, scales: ir.Value) -> ir.Value:
        rotation, factors = self.packed.rotation, self.packed.factors
        weights = op("Mul", build.cast(levels, FLOAT), scales)
        if self.axis:
            blocks = op("MatMul", op("Reshape", weights, [-1, len(rotation)]), rotation)
            return op("Mul", op("Reshape", blocks, op("Shape", levels)), factors)
        inverses = factors.reshape(-1, len(rotation), 1) * rotation
        blocks = op("MatMul", inverses, op("Reshape", weights, [-1, len(rotation), len(self.outputs)]))
        return op("Reshape", blocks, [len(factors), -1])


def rotated_matrices(model: Model) -> dict[ir.Node, Rotated]:
    """Return the matrix of each product in the form of --quantize w8a8."""
    stored: dict[tuple[ir.Value, ...], Rotated] = {}
    found = {}
    for node in upstream(model.outputs):
        if kind(node) != INTEGER_PRODUCT or not len(node.inputs) == len(operands(node)) == 5:
            continue
        source, levels, peaks, scales, zero = operands(node)
        rounding, smoothing = source.producer(), behind(source, lambda each: kind(each) in PREPARATION)[-1].producer()
        if rounding is None or smoothing is None or (kind(rounding), kind(smoothing)) != ("QuantizeLinear", "Mul"):
            continue
        read, stated = (levels, scales, operand(smoothing, 1)), [*operands(rounding)[1:], zero]
        is_ours = _are_our_steps(stated) and _is_divided_by_own_peaks(operand(rounding, 0), peaks)
        if is_ours and (matrix := stored.get(read) or _matrix(*read)):
            found[node] = stored[read] = matrix
    return found


def _are_our_steps(stated: Sequence[ir.Value]) -> bool:
    """Return whether a QuantizeLinear has the inputs' scale and zero point, and its product that zero point."""
    arrays = [array for array in map(constant, stated) if array is not None]
    wanted: list[Array] = [INPUT_SCALE, INPUT_ZERO, INPUT_ZERO]
    return len(arrays) == len(wanted) and all(map(np.array_equal, arrays, wanted))


def _is_divided_by_own_peaks(divided: ir.Value, peaks: ir.Value) -> bool:
    """Return whether each token is divided by its largest magnitude. A run without rounding cancels any other."""
    division, reduction = divided.producer(), peaks.producer()
    if division is None or reduction is None or (kind(division), kind(reduction)) != ("Div", "ReduceMax"):
        return False
    sizes, axes = operand(reduction, 0).producer(), constant(optional(reduction, 1))
    if sizes is None or kind(sizes) != "Abs" or axes is None:
        return False
    return axes.tolist() == [-1] and operands(division) == [operand(sizes, 0), peaks]


def _matrix(*operands: ir.Value) -> Rotated | None:
    levels, scales, factors = (value.const_value for value in operands)
    if levels is None or scales is None or factors is None or levels.dtype != ir.DataType.INT8:
        return None
    if shape_of(levels) != (factors.size, scales.size) or factors.size % 32 or {scales.dtype, factors.dtype} != {FLOAT}:
        return None
    return Rotated(str(operands[0].name), levels, load(scales).ravel() / INPUT_SCALE, load(factors).ravel())


def spell_integer_products(model: Model, *, rounds_inputs: bool) -> None:
    """Turn the integer products into MatMuls of floats, on inputs that are whole or rounded by standard operators."""
    for node in rotated_matrices(model):
        rounding = operand(node, 0).producer()
        assert rounding is not None
        # QuantizeLinear gives some level for NaN too.
        x = op("Div", operand(rounding, 0), INPUT_SCALE)
        x = op("Where", op("IsNaN", x), build.literal(1, FLOAT), x)
        product = op("MatMul", op("Round", x) if rounds_inputs else x, build.cast(operand(node, 1), FLOAT))
        build.replace(node.outputs[0], op("Mul", op("Mul", product, operand(node, 3)), operand(node, 2)))


def rotated_matches(tensor: ir.TensorProtocol, matrices: Sequence[Rotated]) -> dict[RotatedSlice, float]:
    """Return each slice that is a rounding of the tensor, with its squared error."""
    parts = _candidates(tensor, matrices) if matrices and len(tensor.shape) == 2 else ()
    return {part: error for part in parts if (error := _error(tensor, part)) is not None}


def _candidates(tensor: ir.TensorProtocol, matrices: Sequence[Rotated]) -> Iterator[RotatedSlice]:
    """Yield the slices whose first corner looks like the tensor's. A scale is about a step, which is all this needs."""
    height, width = shape_of(tensor)
    corner = next(rows_of(tensor, min(height, 64)))[:, :64]
    for axis, (weights, inputs, outputs) in enumerate([(corner, height, width), (corner.T, width, height)]):
        for each in (each for each in matrices if each.shape[1] == inputs and _is_bounded(each)):
            block, starts = len(each.rotation), np.arange(each.shape[0] - outputs + 1)
            wanted = rotated(weights[:block], each.factors[:block], each.rotation)
            for row in range(block):
                at = starts + (column := row % wanted.shape[1])
                starts = starts[np.abs(each.first_block[row, at] - wanted[row, column]) <= 2 * each.scales[at]]
                if not starts.size:
                    break
            yield from (RotatedSlice(each, start + np.arange(outputs), axis) for start in starts)


def _is_bounded(matrix: Rotated) -> bool:
    return bool(matrix.factors.min() >= 1 / LARGEST_FACTOR and matrix.factors.max() <= LARGEST_FACTOR)


def _error(tensor: ir.TensorProtocol, part: RotatedSlice) -> float | None:
    """Return the squared error of the slice as a rounding of the rotated tensor, or None if one has moved too far."""
    matrix, levels, total = part.packed, part.levels(), 0.0
    scales, (moved, largest) = matrix.scales[part.outputs], np.zeros((2, len(part.outputs)), np.float32)
    for index, rows in enumerate(rows_of(tensor, GROUP)):
        inputs, outputs = (np.s_[index * GROUP : (index + 1) * GROUP], np.s_[:])[:: -1 if part.axis else 1]
        exact = rotated(rows.T if part.axis else rows, matrix.factors[inputs], matrix.rotation)
        gaps = np.abs(levels[inputs, outputs] * scales[outputs] - exact)
        moved[outputs] = np.maximum(moved[outputs], gaps.max(axis=0))
        largest[outputs] = np.maximum(largest[outputs], np.abs(exact).max(axis=0))
        total += float(np.square(gaps, out=gaps).sum())
    return total if (moved <= WEIGHT_GRID.step(largest)).all() else None
