"""Unroll lists of tensors. An unoptimised export has one for each `split`, `chunk` and `unbind`.

Every list whose members are known becomes a SequenceConstruct, and its readers then take the members directly.
"""

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, optional, upstream
from onnx_cachefix.graph.values import constant, dims, is_static

# Far above the heads or the experts of any layer.
MAX_MEMBERS = 1 << 12


def unroll(node: ir.Node) -> list[ir.Node]:
    """The new nodes that now stand in for this one, if there are any."""
    members, result = _members(optional(node, 0)), None
    if members is not None:
        result = _read(node, members)
    elif kind(node) == "SplitToSequence":
        result = _split(node)
    if result is None:
        return []
    result.name = node.outputs[0].name
    build.replace(node.outputs[0], result)
    return upstream([result], {*operands(node), *(members or ())})


def _members(value: ir.Value | None) -> list[ir.Value] | None:
    node = None if value is None else value.producer()
    return operands(node) if node is not None and kind(node) in ("SequenceConstruct", "SequenceEmpty") else None


def _split(node: ir.Node) -> ir.Value | None:
    source, given, axis = operand(node, 0), optional(node, 1), attribute(node, "axis", 0)
    sizes = constant(build.literal(1) if given is None else given)
    if sizes is None or not is_static(source) or not -len(dims(source)) <= axis < len(dims(source)):
        return None
    extent = dims(source)[axis]
    if sizes.ndim:
        lengths = sizes.ravel().tolist()
    elif 0 < extent <= (step := int(sizes)) * MAX_MEMBERS:
        lengths = [min(step, extent - start) for start in range(0, extent, step)]
    else:
        return None
    if not 0 < len(lengths) <= MAX_MEMBERS:
        return None
    parts = build.multi_op("Split", len(lengths), source, lengths, axis=axis)
    # The standard ignores `keepdims` once a size is given. torch's `unbind` and onnxruntime heed it for a scalar.
    if not sizes.ndim and not attribute(node, "keepdims", 1):
        parts = [op("Squeeze", part, [axis]) for part in parts]
    return op("SequenceConstruct", *parts)


def _read(node: ir.Node, members: list[ir.Value]) -> ir.Value | None:
    count = len(members)
    match kind(node):
        case "Identity" if members:
            return op("SequenceConstruct", *members)
        case "SequenceLength":
            return op("Identity", count)
        case "SequenceAt" if (at := _index(node, 1, count, count - 1)) is not None:
            return op("Identity", members[at])
        case "SequenceInsert" if (at := _index(node, 2, count, count)) is not None:
            return op("SequenceConstruct", *members[:at], operand(node, 1), *members[at:])
        case "SequenceErase" if count > 1 and (at := _index(node, 1, count, count - 1)) is not None:
            return op("SequenceConstruct", *members[:at], *members[at + 1 :])
        case "ConcatFromSequence" if members and (axis := attribute(node, "axis")) is not None:
            parts = [op("Unsqueeze", member, [axis]) for member in members] if attribute(node, "new_axis") else members
            return op("Concat", *parts, axis=axis)
    return None


def _index(node: ir.Node, index: int, count: int, last: int) -> int | None:
    """The place that an input names among `count` members, if it is a constant in range. By default it is `last`."""
    if (given := optional(node, index)) is None:
        return last if last >= 0 else None
    array = constant(given)
    if array is None or array.size != 1 or not -count <= (at := int(array.item())) <= last:
        return None
    return at + count if at < 0 else at
