"""Recognise a cache write: a node where the position decides which part of a buffer takes the tokens' data."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.nodes import (
    RESHAPES,
    Dims,
    Flow,
    dims,
    downstream,
    dtype,
    is_static,
    kind,
    operand,
    operands,
    permutation,
    size,
    upstream,
)
from onnx_cachefix.mixers.attention.state import State

# The inputs that hold the update and its indices. The buffer is input 0.
SCATTER_INPUTS = {"ScatterND": (2, 1), "ScatterElements": (2, 1), "TensorScatter": (1, 2)}
BUFFER_RANK = 3


@dataclass(frozen=True, eq=False)
class Write:
    node: ir.Node
    update: ir.Value
    state: State


def as_write(node: ir.Node, flow: Flow, cached: Container[ir.Value]) -> Write | None:
    """`cached` holds the values that carry an earlier write's buffer, as in one buffer for all layers."""
    result = node.outputs[0]
    if result not in flow.token or not is_static(result):
        return None
    for buffer_index, update in _candidates(node, flow):
        buffer = operand(node, buffer_index)
        if update in flow.token and update not in cached and (buffer not in flow.token or buffer in cached):
            state = _state(node, buffer_index, flow)
            if state is not None:
                return Write(node, update, state)
    return None


def _candidates(node: ir.Node, flow: Flow) -> list[tuple[int, ir.Value]]:
    """Each way to read the node as (the input that holds the buffer, the new data)."""
    inputs, result = operands(node), node.outputs[0]
    if kind(node) in SCATTER_INPUTS and len(inputs) == 3:
        update, indices = SCATTER_INPUTS[kind(node)]
        return [(0, inputs[update])] if inputs[indices] in flow.position else []
    if len(dims(result)) < BUFFER_RANK or not all(map(is_static, inputs)):
        return []
    if kind(node) == "Where" and inputs[0] in flow.position:
        pairs = [(1, _before_expand(inputs[2])), (2, _before_expand(inputs[1]))]
    elif kind(node) == "Add":  # buffer * (1 - one_hot) + new * one_hot
        pairs = [(i, new) for i in (0, 1) if inputs[i] in flow.position for new in _selected(inputs[1 - i], flow)]
    elif kind(node) == "Concat" and len(inputs) == 2:  # all but the oldest slot, then the new one
        return [(0, inputs[1])] if inputs[0] not in flow.token and _origin(inputs[0], result, flow) else []
    else:
        return []
    return [(i, new) for i, new in pairs if dims(inputs[i]) == dims(result) and size(new) < size(result)]


def _before_expand(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and kind(node) in ("Expand", "Identity"):
        value = operand(node, 0)
    return value


def _selected(value: ir.Value, flow: Flow) -> list[ir.Value]:
    node = value.producer()
    if node is None or kind(node) not in ("Mul", "MatMul") or flow.position.isdisjoint(operands(node)):
        return []
    return [_before_expand(factor) for factor in operands(node) if factor in flow.token]


def _origin(buffer: ir.Value, result: ir.Value, flow: Flow) -> ir.Value | None:
    """The one constant of the cache's size that `buffer` is shifted or blended from."""
    nodes = upstream([buffer])
    values = dict.fromkeys(value for node in nodes for value in (*operands(node), *node.outputs))
    sized = [
        value
        for value in values
        if not flow.varies(value) and value.dtype == result.dtype and is_static(value) and size(value) == size(result)
    ]
    derived = {value for source in sized for value in downstream(nodes, source) - {source}}
    origins = [value for value in sized if value not in derived]
    return origins[0] if len(origins) == 1 else None


def _state(node: ir.Node, buffer_index: int, flow: Flow) -> State | None:
    buffer, result = operand(node, buffer_index), node.outputs[0]
    plain = State(str(result.name), buffer_index, dims(result), dtype(result), stacked=buffer in flow.token)
    must_move = kind(node) in ("Add", "Concat")
    origin = _origin(buffer, result, flow) if must_move or buffer in flow.position else None
    if origin is None:
        return None if must_move else plain
    nodes = upstream([buffer], {origin})
    moved = downstream(nodes, origin)
    undo = _undo_layout(buffer, origin, moved)
    path = tuple(str(step.outputs[0].name) for step in nodes if step.outputs[0] in moved)
    return State(plain.write, buffer_index, plain.shape, plain.dtype, False, str(origin.name), path, undo)


def _undo_layout(buffer: ir.Value, origin: ir.Value, moved: set[ir.Value]) -> tuple[tuple[str, Dims], ...]:
    """The steps from the written cache's layout back to the constant's, which an optimiser may have transposed."""
    steps: list[tuple[str, Dims]] = []
    while buffer is not origin and (node := buffer.producer()) is not None:
        buffer = next(value for value in operands(node) if value in moved)
        if kind(node) == "Transpose":
            steps.append(("Transpose", tuple(np.argsort(permutation(node)).tolist())))
        elif kind(node) in RESHAPES and is_static(buffer) and size(buffer) == size(origin):
            steps.append(("Reshape", dims(buffer)))
    return (*steps, ("Reshape", dims(origin)))
