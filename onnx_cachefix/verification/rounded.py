"""Give the oracle the weights as a quantised file has rounded them, so that the comparison can stay strict.

Weights are paired by their numbers alone. So the oracle keeps the source's wiring, and takes from the file nothing
but numbers that lie within a rounding step of the source's own.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.errors import VerificationError
from onnx_cachefix.files.read import Model
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import operand, transposed_matrix, upstream
from onnx_cachefix.graph.tensors import BLOCK_ELEMENTS, Array, shape_of
from onnx_cachefix.verification.unpacked import Packed, Part, packed_matrices
from onnx_cachefix.weights.layout import float_matrix, is_lookup, source_name
from onnx_cachefix.weights.rounding import BLOCK, Grid
from onnx_cachefix.weights.transposed import rows_of

# Of a block's largest weight: --dtype float16 rounds it once before --quantize does.
CONVERSION_ERROR = 2**-10


def round_like(fixed: Model, source: Model) -> None:
    """Replace in `source` each weight that `fixed` holds rounded. A rounded one that is no source's is an error."""
    own = {value.name for value in source.used_values()}
    packed = [each for each in dict.fromkeys(packed_matrices(fixed).values()) if each.name not in own]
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


def _limit(blocks: Array, axis: int, grid: Grid) -> Array:
    """Return how far the weights of the source's blocks may have moved."""
    largest = np.abs(blocks).max(axis=axis, keepdims=True)
    limit: Array = grid.step(largest) + CONVERSION_ERROR * largest
    return limit


def _candidates(tensor: ir.TensorProtocol, packed: Sequence[Packed]) -> Iterator[Part]:
    """Yield the parts whose first corner looks like the tensor's."""
    corner = next(rows_of(tensor, BLOCK))[:, :BLOCK].astype(np.float32)
    for axis, weights in enumerate((corner.T, corner)):
        inputs, outputs = shape_of(tensor)[axis], shape_of(tensor)[1 - axis]
        for each in (each for each in packed if each.shape[1] == inputs and each.shape[0] >= outputs):
            starts, limit = np.arange(each.shape[0] - outputs + 1), _limit(weights, 1, each.grid)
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
        if not (gaps <= _limit(exact, part.axis + 1, part.packed.grid)).all():
            return None
        total += float(np.square(gaps, out=gaps).sum())
    return total


def _substitute(source: Model, parts: dict[ir.Value, Part]) -> None:
    """Replace the weights, with their transposes and lookups: on each call those would cost a whole matrix more."""
    for node in upstream(source.outputs):
        if is_lookup(node) and (table := parts.get(operand(node, 0))) is not None and table.axis == 1:
            build.replace(node.outputs[0], table.rows(operand(node, 1)))
        if (weight := transposed_matrix(node.outputs[0])) in parts and weight is not None:
            part = parts[weight]
            parts[node.outputs[0]] = Part(part.packed, part.outputs, 1 - part.axis)
    for value, part in parts.items():
        build.replace(value, part.value())
