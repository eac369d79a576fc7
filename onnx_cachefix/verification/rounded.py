"""Give the oracle the weights as a quantised file has rounded them, so that the comparison can stay strict.

Weights are paired by their numbers alone. So the oracle keeps the source's wiring, and takes from the file nothing
but numbers that lie within a rounding step of the source's own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.errors import VerificationError
from onnx_cachefix.files.read import Model
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, before_reshapes, kind, operands, transposed_matrix, upstream
from onnx_cachefix.graph.tensors import BLOCK_ELEMENTS, FLOATS, Array, Derived, load, shape_of
from onnx_cachefix.weights.layout import float_matrix, source_name
from onnx_cachefix.weights.packed import unpack
from onnx_cachefix.weights.quantise import LOOKUP, PRODUCT
from onnx_cachefix.weights.rounding import BLOCK, Grid
from onnx_cachefix.weights.transposed import copy_transposed, rows_of

# Of a block's largest weight: --dtype float16 rounds it once before --quantize does.
CONVERSION_ERROR = 2**-10


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix of the fixed file."""

    name: str
    levels: ir.TensorProtocol
    scales: ir.TensorProtocol
    grid: Grid

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        outputs, blocks = shape_of(self.scales)
        return outputs, blocks * BLOCK

    @cached_property
    def first_block(self) -> Array:
        """Each output's weights for the first inputs."""
        weights: Array = unpack(load(self.levels)[:, 0], self.grid) * load(self.scales)[:, :1].astype(np.float32)
        return weights

    def limit(self, blocks: Array, axis: int) -> Array:
        """Return how far the weights of the source's blocks may have moved."""
        largest = np.abs(blocks).max(axis=axis, keepdims=True)
        limit: Array = self.grid.step(largest) + CONVERSION_ERROR * largest
        return limit


@dataclass(frozen=True)
class Part:
    """Some outputs of a packed matrix. They lie as [outputs, inputs] if `axis` is 1, and else the other way."""

    packed: Packed
    outputs: range
    axis: int

    def tensors(self) -> tuple[Derived, Derived]:
        """Return the levels, with the axis of inputs split into blocks, and the scales that broadcast over them."""
        count, blocks = len(self.outputs), self.packed.shape[1] // BLOCK
        shapes = [(count, blocks, n) if self.axis else (blocks, n, count) for n in (BLOCK, 1)]
        return (
            Derived(lambda: iter([self.levels()]), ir.DataType.INT8, shapes[0]),
            Derived(lambda: iter([self.scales()]), ir.DataType.FLOAT, shapes[1]),
        )

    def levels(self) -> Array:
        rows = load(self.packed.levels)[self.outputs.start : self.outputs.stop].reshape(len(self.outputs), -1)
        shape = len(rows), self.packed.shape[1]
        levels, count = np.empty(shape if self.axis else shape[::-1], np.int8), max(1, BLOCK_ELEMENTS // shape[1])
        for part in (np.s_[start : start + count] for start in range(0, len(rows), count)):
            if self.axis:
                levels[part] = unpack(rows[part], self.packed.grid)
            else:
                copy_transposed(unpack(rows[part], self.packed.grid), levels[:, part])
        return levels

    def scales(self) -> Array:
        scales = load(self.packed.scales)[self.outputs.start : self.outputs.stop]
        return np.ascontiguousarray(scales if self.axis else scales.T, np.float32)


def packed_matrices(model: Model) -> list[Packed]:
    """Return the matrices that are stored as --quantize stores them."""
    found = {}
    for node in upstream(model.outputs):
        bits, inputs = attribute(node, "bits", 4), operands(node)
        if kind(node) not in (PRODUCT, LOOKUP) or len(inputs) != 3 or bits not in (4, 8):
            continue
        value = inputs[1] if kind(node) == PRODUCT else before_reshapes(inputs[0])
        levels, scales = value.const_value, inputs[2].const_value
        if levels is None or scales is None or len(scales.shape) != 2 or scales.dtype not in FLOATS:
            continue
        if levels.dtype == ir.DataType.UINT8 and shape_of(levels) == (*shape_of(scales), BLOCK * bits // 8):
            found[value, inputs[2]] = Packed(str(value.name), levels, scales, Grid(bits, scales.dtype))
    return list(found.values())


def round_like(fixed: Model, source: Model) -> None:
    """Replace in `source` each weight that `fixed` holds rounded. A rounded one that is no source's is an error."""
    own = {value.name for value in source.used_values()}
    packed = [each for each in packed_matrices(fixed) if each.name not in own]
    if not packed:
        return
    kept = {source_name(value.name) for value in fixed.used_values() if float_matrix(value) is not None}
    weights = {value: tensor for value in source.used_values() if (tensor := float_matrix(value)) is not None}
    explained = {each: np.zeros(each.shape[0], bool) for each in packed}
    parts = {}
    for done, (value, tensor) in enumerate(weights.items()):
        progress.advance("Checking the rounding", done / len(weights))
        errors = {part: error for part in _candidates(tensor, packed) if (error := _error(tensor, part)) is not None}
        for part in errors:
            explained[part.packed][part.outputs] = True
        if errors and value.name not in kept:
            parts[value] = min(errors, key=errors.__getitem__)
    for each, rows in explained.items():
        if not rows.all():
            raise VerificationError(
                f"Verification failed: '{each.name}' is not within a rounding step of any weight of the source. "
                "Do not use the fixed file."
            )
    _substitute(source, parts)


def _candidates(tensor: ir.TensorProtocol, packed: Sequence[Packed]) -> Iterator[Part]:
    """Yield the parts whose first corner looks like the tensor's."""
    corner = next(rows_of(tensor, BLOCK))[:, :BLOCK].astype(np.float32)
    for axis, weights in enumerate((corner.T, corner)):
        inputs, outputs = shape_of(tensor)[axis], shape_of(tensor)[1 - axis]
        for each in (each for each in packed if each.shape[1] == inputs and each.shape[0] >= outputs):
            starts, limit = np.arange(each.shape[0] - outputs + 1), each.limit(weights, 1)
            for column in range(BLOCK):
                row = column % len(weights)
                starts = starts[np.abs(each.first_block[starts + row, column] - weights[row, column]) <= limit[row]]
                if not starts.size:
                    break
            yield from (Part(each, range(start, start + outputs), axis) for start in starts)


def _error(tensor: ir.TensorProtocol, part: Part) -> float | None:
    """Return the squared error of the part as a rounding of the tensor, or None if a weight has moved too far."""
    shapes = [shape_of(each) for each in part.tensors()]
    levels, scales = part.levels().reshape(shapes[0]), part.scales().reshape(shapes[1])
    count, total = max(1, BLOCK_ELEMENTS // 8 // levels[0].size), 0.0
    for index, rows in enumerate(rows_of(tensor, count if part.axis else count * BLOCK)):
        at = np.s_[index * count : (index + 1) * count]
        exact = rows.astype(np.float32).reshape(levels[at].shape)
        gaps = np.abs(levels[at] * scales[at] - exact)
        if not (gaps <= part.packed.limit(exact, part.axis + 1)).all():
            return None
        total += float(np.square(gaps, out=gaps).sum())
    return total


def _substitute(source: Model, parts: dict[ir.Value, Part]) -> None:
    """Each weight is computed where it is used, by plain operators: in float32 they would not all fit in memory."""
    for node in upstream(source.outputs):
        if (weight := transposed_matrix(node.outputs[0])) in parts and weight is not None:
            part = parts[weight]
            parts[node.outputs[0]] = Part(part.packed, part.outputs, 1 - part.axis)
    for value, part in parts.items():
        levels, scales = map(build.weight, part.tensors())
        shape = (part.packed.shape[1], len(part.outputs))[:: -1 if part.axis else 1]
        product = build.op("Mul", build.cast(levels, ir.DataType.FLOAT), scales)
        build.replace(value, build.typed(build.op("Reshape", product, shape), ir.DataType.FLOAT, shape))
