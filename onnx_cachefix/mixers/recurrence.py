"""Cut histories and recurrences out of a one-token step, so that only they are stepped token by token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_cachefix.graph import build, operators
from onnx_cachefix.graph.axes import picks_last
from onnx_cachefix.graph.nodes import (
    PLACEHOLDER,
    Dims,
    Unsupported,
    attribute,
    before_reshapes,
    dims,
    downstream,
    dtype,
    is_static,
    kind,
    operand,
    operands,
    readers,
    require_static,
    size,
    upstream,
)
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Kind, State, Step
from onnx_cachefix.step.inputs import Input, Role

# (new [1, channels, 1]) -> the latest tokens' data [1, channels, length], the new token's last.
RECALL = f"{PLACEHOLDER}.Recall"
# (new [1, channels, 1], weight [channels, 1, length], bias) -> that, weighted and summed in the weight's type.
CONVOLVE = f"{PLACEHOLDER}.Convolve"
# (what the body reads of each token) -> what the rest reads of the body.
RECUR = f"{PLACEHOLDER}.Recur"


@dataclass(frozen=True)
class Memory:
    """A state of the fixed file that is no cache. Each placeholder names its memory by the attribute `memory`."""

    # For one row, without its axis.
    shape: Dims
    dtype: ir.DataType
    initial: float
    # For a recurrence: (past, *inputs) -> (next, *outputs), each input with axes for one row and one token.
    body: Step | None = None


def cut_memories(step: Step) -> tuple[Step, list[Memory]]:
    """The step with a placeholder for each history and each recurrence. Rewrites the nodes in place."""
    memories: list[Memory] = []
    while step.states:
        state, rest = step.states[0], step.states[1:]
        cut = _cut_history if state.kind is Kind.HISTORY else _cut_recurrence
        memories.append(cut(state, step, len(memories)))
        step = replace(step, states=rest)
    return step, memories


def _cut_history(state: State, step: Step, number: int) -> Memory:
    reading, window = readers(upstream(step.outputs)), state.written
    (_, channels, length), new = dims(window), operand(state.write, 1)
    conv = _only_reader(window, reading)
    if conv is not None and _is_depthwise(conv, channels):
        result = conv.outputs[0]
        if dims(result)[2] > 1 and (after := _only_reader(result, reading)) is not None and picks_last(after, 2):
            result = after.outputs[0]
        if size(result) == channels:
            convolved = build.op(CONVOLVE, new, *conv.inputs[1:], memory=number)
            convolved = build.cast(build.typed(convolved, dtype(conv.outputs[0]), dims(new)), dtype(result))
            build.replace(result, build.reshape(convolved, dims(result)))
            return Memory((channels, dims(operand(conv, 1))[2] - 1), dtype(new), state.initial)
    build.replace(window, build.typed(build.op(RECALL, new, memory=number), dtype(window), dims(window)))
    return Memory((channels, length - 1), dtype(new), state.initial)


def _only_reader(value: ir.Value, reading: Mapping[ir.Value, list[ir.Node]]) -> ir.Node | None:
    """The one node that reads `value`, after any casts to another float type."""
    if len(reading[value]) != 1:
        return None
    (node,) = reading[value]
    is_cast = kind(node) == "Cast" and node.outputs[0].dtype in FLOATS
    return _only_reader(node.outputs[0], reading) if is_cast else node


def _is_depthwise(conv: ir.Node, channels: int) -> bool:
    if kind(conv) != "Conv" or attribute(conv, "group", 1) != channels or dims(conv.outputs[0])[1] != channels:
        return False
    is_plain = {*attribute(conv, "strides", [1]), *attribute(conv, "dilations", [1])} == {1} and not any(
        attribute(conv, "pads", [0])
    )
    return is_plain and attribute(conv, "auto_pad", "NOTSET") in ("NOTSET", "VALID") and dims(operand(conv, 1))[2] > 1


def _cut_recurrence(state: State, step: Step, number: int) -> Memory:
    dependence, nodes = Dependence.of(step), step.nodes()
    body = _body(state, nodes, dependence)
    inside = {state.past, *(value for node in body for value in node.outputs)}
    for node in body:
        require_static(node, [*operands(node), node.outputs[0]])
        if node.domain == PLACEHOLDER and not node.op_type.endswith(("RmsNorm", "Rotate")):
            raise Unsupported(state.write, "updates a state from what attention or another state makes of it")
    # A value that is read in several shapes is one input.
    views: dict[ir.Value, list[ir.Value]] = {}
    for value in (v for node in body for v in operands(node) if v not in inside and dependence.varies(v)):
        views.setdefault(before_reshapes(value), []).append(value)
    reads = [same[0] for same in views.values()]
    outside = [node for node in nodes if node not in body]
    gives = list(dict.fromkeys(value for node in outside for value in operands(node) if value in inside))
    if any(value in dependence.state for value in reads) or not gives:
        raise Unsupported(state.write, "updates a state from another one")

    variables = [build.variable(dtype(v), (1, 1, *dims(v)), f"input_{n}") for n, v in enumerate([state.past, *reads])]
    groups = zip([[state.past], *views.values()], variables, strict=True)
    given = {old: build.reshape(new, dims(old)) for same, new in groups for old in same}
    copies = build.clone(list(body), given)
    results = (build.cast(copies[state.next], dtype(state.past)), *(copies[value] for value in gives))
    inner = Step(tuple(Input(value, Role.EMBEDS) for value in variables), results, step.opsets).copy()
    for old, new in zip(gives, build.multi_op(RECUR, len(gives), *reads, memory=number), strict=True):
        for reader, index in [use for use in old.uses() if use[0] not in body]:
            reader.replace_input_with(index, build.typed(new, dtype(old), dims(old)))
    shape = dims(state.past)
    return Memory(shape[1:] if shape[:1] == (1,) else shape, dtype(state.past), state.initial, inner)


def _body(state: State, nodes: Sequence[ir.Node], dependence: Dependence) -> dict[ir.Node, None]:
    """The update, and the nodes around it that handle a tensor as large as the state, which no token needs to keep."""
    carried = downstream(nodes, state.past)
    body = {node for node in upstream([state.next]) if node.outputs[0] in carried}

    def is_large(value: ir.Value) -> bool:
        return is_static(value) and size(value) >= size(state.past) and sum(extent > 1 for extent in dims(value)) > 1

    def is_light(node: ir.Node) -> bool:
        is_weighted = kind(node) in operators.PRODUCTS and not all(map(dependence.varies, operands(node)))
        return (not is_weighted and node.domain != PLACEHOLDER and kind(node) != "Identity") or node.outputs[
            0
        ] is state.update

    for node in filter(is_light, nodes):
        if any(is_large(value) and (value is state.past or value.producer() in body) for value in operands(node)):
            body.add(node)
    body.update(
        node for node in upstream(value for each in body for value in each.outputs) if node.outputs[0] in carried
    )
    reading = readers(nodes)
    for node in filter(is_light, reversed(nodes)):
        result = node.outputs[0]
        if (
            dependence.varies(result)
            and is_large(result)
            and len(node.outputs) == 1
            and body.issuperset(reading[result])
        ):
            body.add(node)
    return dict.fromkeys(node for node in nodes if node in body)
