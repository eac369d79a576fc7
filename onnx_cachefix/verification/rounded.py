"""Give the oracle the weights as a quantised file has rounded them, so that the comparison can stay strict.

Weights are paired by their numbers alone. So the oracle keeps the source's wiring, and takes from the file nothing
but numbers that lie within a rounding step of the source's own.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.files.read import Model
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, kind, operand, upstream
from onnx_cachefix.graph.paths import transposed_matrix
from onnx_cachefix.graph.tensors import BLOCK_ELEMENTS, FLOAT, HALF, Array, shape_of
from onnx_cachefix.graph.transposed import rows_of
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.options import BLOCK_SIZES
from onnx_cachefix.verification.failure import failure
from onnx_cachefix.verification.unpacked import Packed, PackedSlice, packed_matrices, packed_stacks
from onnx_cachefix.weights.layout import is_lookup, source_name
from onnx_cachefix.weights.rounding import Grid

# Of a block's largest weight: --dtype float16 rounds it once before --quantize does.
CONVERSION_ERROR = 2**-10


def round_like(fixed: Model, source: Model) -> None:
    """Replace in `source` each weight that `fixed` holds rounded. A rounded one that is no source's is an error."""
    own = {value.name for value in source.used_values()}
    stored = *dict.fromkeys(packed_matrices(fixed).values()), *packed_stacks(fixed)
    packed = [each for each in stored if each.name not in own]
    if not packed:
        return
    kept = {source_name(value.name) for value in fixed.used_values() if _float_weight(value) is not None}
    weights = {value: tensor for value in source.used_values() if (tensor := _float_weight(value)) is not None}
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
            raise failure(f"'{each.name}' is not within a rounding step of any weight of the source")
    _substitute(source, parts)


def _float_weight(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the value's tensor if it is a constant matrix of floats, or a stack of them."""
    tensor = value.const_value
    is_weight = tensor is not None and len(tensor.shape) in (2, 3) and tensor.size and tensor.dtype in (FLOAT, *HALF)
    return tensor if is_weight else None


def _limit(blocks: Array, axis: int, grid: Grid) -> Array:
    """Return how far the weights of the source's blocks may have moved."""
    largest = np.abs(blocks).max(axis=axis, keepdims=True)
    limit: Array = grid.step(largest) + CONVERSION_ERROR * largest
    return limit


def _candidates(tensor: ir.TensorProtocol, packed: Sequence[Packed]) -> Iterator[PackedSlice]:
    """Yield the parts whose first corner looks like the tensor's."""
    *experts, height, width = shape_of(tensor)
    corner = next(rows_of(tensor, min(height, max(BLOCK_SIZES))))[:, : max(BLOCK_SIZES)].astype(np.float32)
    for axis, (weights, inputs, outputs) in enumerate([(corner.T, height, width), (corner, width, height)]):
        for each in (each for each in packed if each.shape[1] == inputs):
            limit = _limit(weights[:, : each.grid.block], 1, each.grid)
            for starts, offsets in _placements(each, experts, outputs):
                for column in range(each.grid.block):
                    row = column % len(weights)
                    gaps = each.first_block[starts + offsets.flat[row], column] - weights[row, column]
                    if not (starts := starts[np.abs(gaps) <= limit[row]]).size:
                        break
                yield from (PackedSlice(each, start + offsets, axis) for start in starts)


def _placements(packed: Packed, experts: Sequence[int], outputs: int) -> Iterator[tuple[Array, Array]]:
    """Yield the rows at which a weight could begin, and where its outputs would lie from there."""
    own = np.arange(outputs)
    if packed.experts is None:
        yield np.arange(0 if experts else packed.shape[0] - outputs + 1), own
        return
    width = packed.shape[0] // packed.experts
    # A stack may hold each gate beside its linear part, wherever the source has the two.
    orders = [2 * own, 2 * own + 1] if width == 2 * outputs else [own] if width == outputs else []
    if width == outputs and outputs % 2 == 0:
        by_halves = own.reshape(-1, 2).T.ravel()
        orders += [own ^ 1, by_halves, by_halves ^ 1]
    starts = np.arange(packed.experts) * width
    for order in orders:
        if not experts:
            yield starts, order
        elif experts[0] == packed.experts:
            yield starts[:1], starts[:, None] + order


def _error(tensor: ir.TensorProtocol, part: PackedSlice) -> float | None:
    """Return the squared error of the part as a rounding of the tensor, or None if a weight has moved too far."""
    shapes = [(-1, *shape_of(each)[-2:]) for each in part.tensors()]
    levels, scales = part.levels().reshape(shapes[0]), part.scales().reshape(shapes[1])
    count, total = max(1, BLOCK_ELEMENTS // 8 // levels[0].size), 0.0
    for index, rows in enumerate(rows_of(tensor, count if part.axis else count * part.packed.grid.block)):
        at = np.s_[index * count : (index + 1) * count]
        exact = rows.astype(np.float32).reshape(levels[at].shape)
        gaps = np.abs(levels[at] * scales[at] - exact)
        if not (gaps <= _limit(exact, part.axis + 1, part.packed.grid)).all():
            return None
        total += float(np.square(gaps, out=gaps).sum())
    return total


def _substitute(source: Model, parts: dict[ir.Value, PackedSlice]) -> None:
    """Replace the weights, with their transposes and lookups: on each call those would cost a whole matrix more."""
    for node in upstream(source.outputs):
        table = parts.get(operand(node, 0)) if _takes_whole_rows(node) else None
        if table is not None and (table.axis == 1 or table.outputs.ndim == 2):
            build.replace(node.outputs[0], table.gathered(node))
        if (weight := transposed_matrix(node.outputs[0])) in parts and weight is not None:
            part = parts[weight]
            parts[node.outputs[0]] = PackedSlice(part.packed, part.outputs, 1 - part.axis)
    for value, part in parts.items():
        build.replace(value, part.value())


def _takes_whole_rows(node: ir.Node) -> bool:
    """Return whether the node indexes the first axis alone."""
    if kind(node) == "GatherND":
        return not attribute(node, "batch_dims") and declared_shape(operand(node, 1))[-1:] == [1]
    return is_lookup(node)
