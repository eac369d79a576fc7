"""Cut histories and recurrences out of a one-token step, so that only they are stepped token by token."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import (
    PLACEHOLDER,
    Unsupported,
    attribute,
    kind,
    made_by,
    operand,
    operands,
    optional,
    read_by,
    upstream,
)
from onnx_cachefix.graph.paths import before_reshapes, reached, readers
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import Dims, dims, dtype, is_static, require_static, size
from onnx_cachefix.operators.follow import picks_last
from onnx_cachefix.operators.reduction import slides_densely
from onnx_cachefix.operators.table import CELLS, PRODUCTS
from onnx_cachefix.step.function import Dependence, Kind, State, Step
from onnx_cachefix.step.ops.op import PortKind, StateSpec, op_of
from onnx_cachefix.step.ops.recurrence import Cell, Convolve, LatestTokens, Recur


def cut_states(step: Step) -> Step:
    """The step with an Op in place of each history and each recurrence. Rewrites the nodes in place."""
    step = _cut_cells(step)
    for number, state in enumerate(step.states):
        if state.kind is Kind.HISTORY:
            _cut_history(state, step)
        else:
            _cut_recurrence(state, step, f"recurrence_{number}")
        step = replace(step, states=step.states[1:])
    return step


def _spec(state: State, element: ir.DataType, shape: Dims) -> StateSpec:
    return StateSpec(PortKind.OTHER, element, shape, initial=state.initial)


def _cut_cells(step: Step) -> Step:
    """For one token, an operator's final hidden state is its result. It has no other state for each token."""
    cells, others = [each for each in step.states if each.is_cell], [each for each in step.states if not each.is_cell]
    outputs = tuple(_held(value) if kind(value.producer()) in CELLS else value for value in step.outputs)
    step = replace(step, outputs=outputs, states=tuple(others))
    for node in dict.fromkeys(state.write for state in cells):
        results, hidden, *rest = node.outputs
        if not set(rest).isdisjoint(read_by(step.nodes())):
            raise Unsupported(node, "hands on its cell state, which the operator gives for the last token alone")
        own = [state for last in node.outputs[1:] for state in cells if state.written is last]
        specs = tuple(_spec(state, dtype(state.past), dims(state.past)[1:]) for state in own)
        build.replace(hidden, build.reshape(results, dims(hidden)))
        weights = (optional(node, index) for index in (1, 2, 3, 7))
        Cell(node.op_type, dict(node.attributes), specs).substitute([results], operand(node, 0), *weights)
    return step


def _held(output: ir.Value) -> ir.Value:
    held = build.handle(output)
    held.name, output.name = output.name, None
    return held


def _cut_history(state: State, step: Step) -> None:
    reading, window = readers(upstream(step.outputs)), state.written
    (_, channels, length), new = dims(window), operand(state.write, 1)
    conv = _only_reader(window, reading)
    if conv is not None and _is_depthwise(conv, channels):
        result = conv.outputs[0]
        if dims(result)[2] > 1 and (after := _only_reader(result, reading)) is not None and picks_last(after, 2):
            result = after.outputs[0]
        if size(result) == channels:
            history = _spec(state, dtype(new), (channels, dims(operand(conv, 1))[2] - 1))
            (convolved,) = Convolve(history).place(new, *conv.inputs[1:])
            convolved = build.cast(build.typed(convolved, dtype(conv.outputs[0]), dims(new)), dtype(result))
            build.replace(result, build.reshape(convolved, dims(result)))
            return
    LatestTokens(_spec(state, dtype(new), (channels, length - 1))).substitute([window], new)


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
    return slides_densely(conv) and set(attribute(conv, "dilations", [1])) == {1} and dims(operand(conv, 1))[2] > 1


def _cut_recurrence(state: State, step: Step, name: str) -> None:
    dependence, nodes = Dependence.of(step), step.nodes()
    body = _body(state, nodes, dependence)
    inside = {state.past, *made_by(body)}
    for node in body:
        require_static(node, [*operands(node), node.outputs[0]])
        if (found := op_of(node)) and found.mixes_tokens:
            raise Unsupported(state.write, "updates a state from what attention or another state makes of it")
    # A value that is read in several shapes is one input.
    views: dict[ir.Value, list[ir.Value]] = {}
    for value in (v for v in read_by(body) if v not in inside and dependence.varies(v)):
        views.setdefault(before_reshapes(value), []).append(value)
    reads = [same[0] for same in views.values()]
    outside = [node for node in nodes if node not in body]
    gives = [value for value in read_by(outside) if value in inside]
    if any(value in dependence.state for value in reads) or not gives:
        raise Unsupported(state.write, "updates a state from another one")

    variables = tuple(build.variable(dtype(value), (1, 1, *dims(value))) for value in (state.past, *reads))
    groups = zip([[state.past], *views.values()], variables, strict=True)
    given = {old: build.reshape(new, dims(old)) for same, new in groups for old in same}
    copies = build.clone(list(body), given)
    results = (build.cast(copies[state.next], dtype(state.past)), *(copies[value] for value in gives))
    shape, inner = dims(state.past), Step((), results, step.opsets, arguments=variables).copy()
    recur = Recur(_spec(state, dtype(state.past), shape[1:] if shape[:1] == (1,) else shape), inner, name)
    for old, new in zip(gives, recur.place(*reads, outputs=len(gives)), strict=True):
        for reader, index in [use for use in old.uses() if use[0] not in body]:
            reader.replace_input_with(index, build.typed(new, dtype(old), dims(old)))


def _body(state: State, nodes: Sequence[ir.Node], dependence: Dependence) -> dict[ir.Node, None]:
    """The update, and the nodes around it that handle a tensor as large as the state, which no token needs to keep."""
    carried = reached(nodes, [state.past])
    body = {node for node in upstream([state.next]) if node.outputs[0] in carried}

    def is_large(value: ir.Value) -> bool:
        return is_static(value) and size(value) >= size(state.past) and sum(extent > 1 for extent in dims(value)) > 1

    def is_light(node: ir.Node) -> bool:
        is_weighted = kind(node) in PRODUCTS and not all(map(dependence.varies, operands(node)))
        return (not is_weighted and node.domain != PLACEHOLDER and kind(node) != "Identity") or node.outputs[
            0
        ] is state.update

    for node in filter(is_light, nodes):
        if any(is_large(value) and (value is state.past or value.producer() in body) for value in operands(node)):
            body.add(node)
    body.update(node for node in upstream(made_by(body)) if node.outputs[0] in carried)
    reading = readers(nodes)
    for node in filter(is_light, reversed(nodes)):
        result = node.outputs[0]
        is_carried = len(node.outputs) == 1 and dependence.varies(result) and is_large(result)
        if is_carried and body.issuperset(reading[result]):
            body.add(node)
    return dict.fromkeys(node for node in nodes if node in body)
