"""What a node does along one axis of an input."""

import onnx_ir as ir

from onnx_cachefix.graph import operators
from onnx_cachefix.graph.lower import einsum_terms
from onnx_cachefix.graph.nodes import RESHAPES, attribute, kind, operand, operands, optional
from onnx_cachefix.graph.values import constant, dims, size

# These treat every index along an axis alike, or else change that axis's size.
HARMLESS = (
    operators.ELEMENTWISE
    | operators.REDUCTIONS
    | RESHAPES
    | {"Transpose", "Expand", "Tile", "Dropout", "OneHot", "Range", "MatMulInteger", "Gemm", "DynamicQuantizeLinear"}
    | {"QuantizeLinear", "DequantizeLinear", "RotaryEmbedding", "com.microsoft.RotaryEmbedding", "Attention"}
    | {"com.microsoft.GatherBlockQuantized"}
)


def acts_along(node: ir.Node, value: ir.Value, axis: int) -> bool:
    """Whether the node may combine or reorder elements along `axis` of an input, in a way that shapes do not show.

    An operator that is not known here may.
    """
    name, rank = kind(node), len(dims(value))
    if name in HARMLESS:
        return False
    if name in operators.NORMS:
        return bool(axis >= attribute(node, "axis", -1) % rank)
    if name in operators.ON_LAST_AXIS | operators.SKIP_NORMS:
        return axis == rank - 1
    if name in (*operators.ALONG_AXIS, "Concat", "GatherElements", "ScatterElements"):
        return bool(axis == attribute(node, "axis", operators.ALONG_AXIS.get(name, 0)) % rank)
    if name in ("MatMul", "com.microsoft.FusedMatMul"):
        return axis == rank - 1 if value is node.inputs[0] else axis == max(rank - 2, 0)
    if name == "Einsum":
        terms, result = einsum_terms(node)
        return terms[operands(node).index(value)][axis] not in result
    if name == "CumSum":
        return _names_axis(node.inputs[1], axis, rank)
    if name == "Slice":
        steps = constant(optional(node, 4))
        is_stepped = optional(node, 4) is not None and (steps is None or bool((steps != 1).any()))
        return is_stepped and (optional(node, 3) is None or _names_axis(node.inputs[3], axis, rank))
    if name == "Pad":
        pads = constant(node.inputs[1])
        return pads is None or dims(value)[axis] != dims(node.outputs[0])[axis] or bool(pads.min(initial=0) < 0)
    if name == "Gather":
        return value is node.inputs[0] and axis == attribute(node, "axis", 0) % rank
    if name == "GatherND":
        return value is node.inputs[0] and attribute(node, "batch_dims", 0) <= axis < dims(operand(node, 1))[-1]
    if name == "ScatterND":
        untouched = len(dims(operand(node, 0))) - dims(operand(node, 1))[-1]
        return value is node.inputs[1] or axis < rank - untouched
    if name == "Trilu":
        return axis >= rank - 2
    if name == "Conv" and axis > 1:
        return dims(operand(node, 1))[axis] > 1 or not slides_densely(node)
    return axis > 0 or name not in ("Conv", "InstanceNormalization", "GroupNormalization")


def slides_densely(conv: ir.Node) -> bool:
    """Whether a convolution visits each place where its kernel fits, and no other."""
    is_padded = any(attribute(conv, "pads", [0])) or attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID")
    return not is_padded and set(attribute(conv, "strides", [1])) == {1}


def picks_last(node: ir.Node, axis: int) -> bool:
    """Whether the node takes the last element along `axis` of its first input, and changes nothing else."""
    if kind(node) not in ("Gather", "Slice") or (index := constant(node.inputs[1])) is None or index.size != 1:
        return False
    source = dims(operand(node, 0))
    if kind(node) == "Gather":
        is_along = attribute(node, "axis", 0) % len(source) == axis
    else:
        is_along = axis == 0 if optional(node, 3) is None else _names_axis(node.inputs[3], axis, len(source))
    is_one = size(node.outputs[0]) * source[axis] == size(operand(node, 0))
    return bool(is_along and is_one and index.item() in (-1, source[axis] - 1))


def _names_axis(axes: ir.Value | None, axis: int, rank: int) -> bool:
    given = constant(axes)
    return given is None or axis in given.ravel() % rank
