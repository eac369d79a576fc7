"""Learn every shape and small constant at the exported sizes. Weights and caches are neither folded nor read."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import (
    Opsets,
    attribute,
    describe,
    kind,
    operand,
    operands,
    optional,
    subgraphs,
    upstream,
)
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.shapes import InvalidNode, Shapes, signature
from onnx_cachefix.graph.tensors import BFLOAT16, FLOAT, HALF, INDEX_TYPES, Array
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size

FOLDED_ELEMENTS = 1 << 16
# Four times the output projection of the largest open models.
MAX_ELEMENTS = 1 << 34
MAX_RANK = 16
# Returns what takes the place of a node's first outputs, if anything.
Spelling = Callable[[ir.Node], Sequence[ir.Value | None]]
NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "DequantizeLinear")
# Far above the heads or the experts of any layer.
MAX_MEMBERS = 1 << 12


def fold(
    outputs: Sequence[ir.Value],
    opsets: Opsets,
    samples: Mapping[ir.Value, Sequence[Array]],
    kept: Collection[str] = (),
    spell: Spelling | None = None,
) -> None:
    """Give every value its type and shape, and turn what can be known into constants.

    The inputs' shapes are static. `samples` has arrays for each input that may decide a shape. A node that reads
    a constant named in `kept` stays a node. `spell` sees each node once its inputs have their shapes.
    """
    shapes = Shapes(opsets)
    results: dict[Hashable, list[Array] | None] = {}
    sampled = set(samples)
    pending = deque(upstream(outputs))
    while pending:
        node = pending.popleft()
        if kind(node) == "If" and (condition := constant(node.inputs[0])) is not None:
            pending.extendleft(reversed(take_branch(node, bool(condition.any()))))
            continue
        is_output = not set(node.outputs).isdisjoint(outputs)
        if not is_output and (
            replacements := _unroll(node) or _slice_blank(node, sampled) or _compute_in_float32(node, opsets)
        ):
            pending.extendleft(reversed(replacements))
            continue
        if spell and (spelled := spell(node)):
            for old, new in zip(node.outputs, spelled, strict=False):
                if new is not None:
                    build.replace(old, new)
            pending.extendleft(reversed(upstream(filter(None, spelled), set(operands(node)))))
            continue
        node = _plain_form(node)
        declared = [(value.type, value.shape) for value in node.outputs]
        shapes.infer(node)
        for value, (declared_type, declared_shape) in zip(node.outputs, declared, strict=True):
            value.type = value.type or declared_type
            # A valid file declares each output's shape, even where inference has lost it.
            if is_output and value.shape is None:
                value.shape = declared_shape
        if not is_output and _drop_empty(node):
            continue
        if all(value in sampled or value.const_value is not None for value in operands(node)):
            sampled.update(node.outputs)
            if not subgraphs(node) and not all(map(is_static, node.outputs)):
                _measure_shapes(node, opsets, samples)
        _check_size(node)
        if is_output:
            continue
        arrays = _shape_query(node)
        if arrays is None and _is_foldable(node) and not any(value.name in kept for value in operands(node)):
            key = signature(node, FOLDED_ELEMENTS)
            if key not in results:
                results[key] = _evaluate(node, opsets)
            arrays = results[key]
        for value, array in zip(node.outputs, arrays or (), strict=False):
            _replace_with_constant(value, array)


def _replace_with_constant(value: ir.Value, array: Array) -> None:
    folded = build.literal(array, name=value.name)
    folded.meta[build.FOLDED_FROM] = value
    build.replace(value, folded)


def take_branch(node: ir.Node, condition: bool) -> list[ir.Node]:
    """Make the readers of an If read one of its branches, and return that branch's nodes."""
    branch = attribute(node, "then_branch" if condition else "else_branch")
    nodes, results = list(branch), list(branch.outputs)
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for value, result in zip(node.outputs, results, strict=True):
        build.replace(value, result)
    return nodes


def _plain_form(node: ir.Node) -> ir.Node:
    """CastLike reads only a type, and would look like a dependence on the tokens."""
    if kind(node) != "CastLike" or len(node.inputs) != 2 or operand(node, 1).dtype is None:
        return node
    result = op("Cast", node.inputs[0], to=dtype(operand(node, 1)).value)
    build.replace_node(node, result)
    return result.producer() or node


def _drop_empty(node: ir.Node) -> bool:
    """Make each empty result a constant, and skip a scatter of nothing. Returns whether the node is now unused.

    No later stage then reshapes an empty tensor, whose size of 0 a Reshape would read as "unchanged".
    """
    # What only the samples showed to be empty may not always be.
    if any(_is_empty(value) and value.const_value is None for value in operands(node)):
        return False
    if kind(node) in ("ScatterND", "ScatterElements") and _is_empty(operand(node, 2)):
        build.replace(node.outputs[0], operand(node, 0))
        return True
    empty = [value for value in node.outputs if _is_empty(value) and value.dtype is not None]
    for value in empty:
        _replace_with_constant(value, np.zeros(dims(value), dtype(value).numpy()))
    return len(empty) == len(node.outputs)


def _is_empty(value: ir.Value) -> bool:
    return is_static(value) and 0 in dims(value)


def _slice_blank(node: ir.Node, sampled: Collection[ir.Value]) -> list[ir.Node]:
    """Let a Slice that is made only for its shape cut zeros, so that it can be measured. Returns the nodes to visit.

    `buffer[start : start + n] = new` is traced so, and the buffer may hold the data of an earlier write.
    """
    if kind(node) != "Slice" or any(kind(each) != "Shape" for each in node.outputs[0].consumers()):
        return []
    source, start = operand(node, 0), operand(node, 1)
    if start.const_value is not None or source in sampled or source.const_value is not None or not is_static(source):
        return []
    node.replace_input_with(0, blank := op("Expand", build.literal(0, dtype(source)), dims(source)))
    return [*upstream([blank]), node]


def _measure_shapes(node: ir.Node, opsets: Opsets, samples: Mapping[ir.Value, Sequence[Array]]) -> None:
    """Take the shapes that all samples give. Inference cannot see that of `table[index : index + 1]`."""
    if any(value.dtype is None for value in node.outputs):
        return
    region = Region(list(samples), node.outputs, opsets)
    try:
        seen = {tuple(array.shape for array in region(*arrays)) for arrays in zip(*samples.values(), strict=True)}
    except EvaluationError:
        return
    if len(seen) == 1:
        for value, shape in zip(node.outputs, seen.pop(), strict=True):
            value.shape = ir.Shape(shape)


def _check_size(node: ir.Node) -> None:
    for value in node.outputs:
        if not is_static(value):
            continue
        if min(dims(value), default=0) < 0:
            raise InvalidNode(f"{describe(node)} has the shape {value.shape}")
        if size(value) > MAX_ELEMENTS or len(dims(value)) > MAX_RANK:
            raise UnfixableError(
                f"{describe(node)} computes a tensor of shape {value.shape}, past the limit of {MAX_ELEMENTS:,} "
                f"elements in {MAX_RANK} dimensions. The file is probably damaged: export it again."
            )


def _shape_query(node: ir.Node) -> list[Array] | None:
    if kind(node) not in ("Shape", "Size") or not is_static(source := operand(node, 0)):
        return None
    if kind(node) == "Size":
        return [np.array(size(source), np.int64)]
    return [np.array(dims(source)[attribute(node, "start", 0) : attribute(node, "end")], np.int64)]


def _is_foldable(node: ir.Node) -> bool:
    def is_parameter(value: ir.Value) -> bool:
        is_matrix = sum(dim > 1 for dim in dims(value)) > 1
        return size(value) <= FOLDED_ELEMENTS and (value.dtype in (*INDEX_TYPES, ir.DataType.BOOL) or not is_matrix)

    if node.op_type.startswith(NEVER_FOLDED) or subgraphs(node):
        return False
    is_known = all(value.const_value is not None and is_parameter(value) for value in operands(node))
    return is_known and all(v.dtype is not None and is_static(v) and is_parameter(v) for v in node.outputs)


def _evaluate(node: ir.Node, opsets: Opsets) -> list[Array] | None:
    try:
        wide = Region([], node.outputs, opsets)()
    except EvaluationError:
        return None
    with np.errstate(over="ignore"):
        arrays = [array.astype(dtype(value).numpy()) for array, value in zip(wide, node.outputs, strict=True)]
    # Rounding here would make the fixed file differ from the source when both are run widened.
    rounded = any(
        value.dtype in HALF and not np.array_equal(array.astype(np.float32), exact)
        for value, array, exact in zip(node.outputs, arrays, wide, strict=True)
    )
    return None if rounded else arrays


def _compute_in_float32(node: ir.Node, opsets: Opsets) -> list[ir.Node]:
    """Put a node whose operator lacks bfloat16 between Casts. Returns the nodes that replace it, if any."""
    first = node.inputs[0] if node.inputs else None
    if first is None or first.dtype != BFLOAT16 or node.domain or not onnx.defs.has(node.op_type, opsets[""]):
        return []
    schema = onnx.defs.get_schema(node.op_type, opsets[""])
    constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    types = constraints.get(schema.inputs[0].type_str, ())
    keeps_type = len(node.outputs) == 1 and schema.outputs[0].type_str == schema.inputs[0].type_str
    if "tensor(bfloat16)" in types or "tensor(float)" not in types or not keeps_type:
        return []
    inputs = (build.cast(each, FLOAT) if each and each.dtype == BFLOAT16 else each for each in node.inputs)
    (wide,) = build.like(node, *inputs)
    result = op("Cast", wide, to=BFLOAT16.value)
    wide.name = None
    build.replace_node(node, result)
    return upstream([result], set(operands(node)))


def _unroll(node: ir.Node) -> list[ir.Node]:
    """Return the new nodes, if any, that now stand in for one that makes or reads a list of tensors.

    An unoptimised export has a list for each `split`, `chunk` and `unbind`. Every list whose members are known
    becomes a SequenceConstruct, and its readers then take the members directly.
    """
    members, result = _members(optional(node, 0)), None
    if members is not None:
        result = _read(node, members)
    elif kind(node) == "SplitToSequence":
        result = _split(node)
    if result is None:
        return []
    build.replace_node(node, result)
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
