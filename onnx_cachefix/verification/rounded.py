"""Give the oracle the weights as a quantised file has rounded them, so that the comparison can stay strict.

Weights are paired by their numbers alone. So the oracle keeps the source's wiring, and takes from the file nothing
but numbers that lie within a rounding step of the source's own.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, kind, operand, upstream
from onnx_cachefix.graph.paths import transposed_matrix
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import (
    FLOAT,
    HALF,
    Array,
)
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.verification.packed import Packed, PackedSlice, packed_matches, packed_matrices, packed_stacks
from onnx_cachefix.verification.rotated import Rotated, RotatedSlice, rotated_matches, rotated_matrices
from onnx_cachefix.verification.tolerance import failure
from onnx_cachefix.weights.layout import is_lookup, source_name

Slice = PackedSlice | RotatedSlice


def rounding_of(fixed: Model) -> Callable[[Model], None] | None:
    """Return `round_like` for this file, or None if it holds no rounded weight."""
    is_rounded = packed_matrices(fixed) or packed_stacks(fixed) or rotated_matrices(fixed)
    return partial(round_like, fixed) if is_rounded else None


def round_like(fixed: Model, source: Model) -> None:
    """Replace in `source` each weight that `fixed` holds rounded. A rounded one that is no source's is an error."""
    own = {value.name for value in source.used_values()}
    stored = *dict.fromkeys(packed_matrices(fixed).values()), *packed_stacks(fixed)
    packed = [each for each in stored if each.name not in own]
    rotated = [each for each in dict.fromkeys(rotated_matrices(fixed).values()) if each.name not in own]
    if not packed and not rotated:
        return
    kept = {source_name(value.name) for value in fixed.used_values() if _float_weight(value) is not None}
    weights = {value: tensor for value in source.used_values() if (tensor := _float_weight(value)) is not None}
    explained: dict[Packed | Rotated, Array] = {each: np.zeros(each.shape[0], bool) for each in packed}
    explained |= {each: np.zeros(each.shape[0], bool) for each in rotated}
    parts = {}
    for done, (value, tensor) in enumerate(weights.items()):
        progress.advance("Checking the rounding", done / len(weights))
        with np.errstate(over="ignore", invalid="ignore"):  # a damaged scale simply matches nothing
            errors: dict[Slice, float] = dict(packed_matches(tensor, packed).items())
            errors.update(rotated_matches(tensor, rotated).items())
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


def _substitute(source: Model, parts: dict[ir.Value, Slice]) -> None:
    """Replace the weights, with their transposes and lookups: on each call those would cost a whole matrix more."""
    for node in upstream(source.outputs):
        table = parts.get(operand(node, 0)) if _takes_whole_rows(node) else None
        if table is not None and (table.axis == 1 or table.outputs.ndim == 2):
            build.replace(node.outputs[0], table.gathered(node))
        if (weight := transposed_matrix(node.outputs[0])) in parts and weight is not None:
            part = parts[weight]
            parts[node.outputs[0]] = replace(part, axis=1 - part.axis)
        matrix = parts.get(operand(node, 1)) if kind(node) == "MatMul" else None
        if isinstance(matrix, PackedSlice) and matrix.axis == 0 and matrix.outputs.ndim == 1:
            result = matrix.product(operand(node, 0))
            result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
            build.replace(node.outputs[0], result)
    for value, part in parts.items():
        build.replace(value, part.value())


def _takes_whole_rows(node: ir.Node) -> bool:
    """Return whether the node indexes the first axis alone."""
    if kind(node) == "GatherND":
        return not attribute(node, "batch_dims") and declared_shape(operand(node, 1))[-1:] == [1]
    return is_lookup(node)
