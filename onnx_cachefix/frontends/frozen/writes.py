"""Find the writes into frozen buffers, and give each the memory that the export took from it."""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import RESHAPES, describe, kind, operand, operands, upstream
from onnx_cachefix.graph.paths import behind, largest_constant, permutation, reached
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS, INT64, Array
from onnx_cachefix.graph.values import dims, dtype, is_blank, is_static, size
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.step.function import Dependence, Kind, State, Step
from onnx_cachefix.step.moves import unexplained_change

# The inputs that hold the update and its indices. The buffer is input 0.
SCATTER_INPUTS = {"ScatterND": (2, 1), "ScatterElements": (2, 1), "TensorScatter": (1, 2)}
BUFFER_RANK = 3


@dataclass(frozen=True)
class Write:
    """A node where the position decides which part of a constant takes the tokens' data."""

    node: ir.Node
    # Which of the node's inputs holds the buffer.
    buffer_index: int
    update: ir.Value
    # For a buffer that is changed before the write: the constant that it comes from.
    origin: ir.Value | None = None

    @property
    def buffer(self) -> ir.Value:
        return operand(self.node, self.buffer_index)


def find_writes(step: Step, assumed: Collection[str]) -> list[Write]:
    """The writes in the order that they run, but for those into a constant that is `assumed` to be one."""
    dependence, writes = Dependence.of(step), []
    # Values whose only token data is that of earlier writes, as in one buffer for all layers.
    held: set[ir.Value] = set()
    # What is shifted before a convolution is a history, and has no slots.
    convolved = {before_views(operand(node, 0)) for node in step.nodes() if kind(node) == "Conv"}
    for node in step.nodes():
        data = [value for value in operands(node) if value in dependence.token]
        write = _as_write(node, dependence, held)
        is_assumed = write and assumed and largest_constant(write.buffer).name in assumed
        is_open = write and write.buffer in dependence.state
        if write and node.outputs[0] not in convolved and not is_assumed and not is_open:
            writes.append(write)
            held.add(node.outputs[0])
        elif data and held.issuperset(data):
            held.update(node.outputs)
    return writes


def with_states(step: Step, writes: list[Write]) -> Step:
    """The step with a state for each write. Rewires the writes in place."""
    dependence = Dependence.of(step)
    _refuse_lost_changes(step, writes, dependence)
    updates = {update: build.handle(update) for update in dict.fromkeys(write.update for write in writes)}
    return replace(step, states=tuple(_open(write, updates[write.update], dependence) for write in writes))


def _refuse_lost_changes(step: Step, writes: list[Write], dependence: Dependence) -> None:
    """Refuse a change to a buffer before its write, where the past takes the changed buffer's place."""
    earlier = {write.node.outputs[0] for write in writes}
    for write in (each for each in writes if each.origin is None or each.buffer in dependence.token):
        if node := unexplained_change(write.buffer, earlier, write.node, write.update, step, dependence):
            raise refusal(
                f"{describe(node)} changes a cache before {describe(write.node)} writes to it, "
                "and the graph does not show which of its inputs is that cache alone"
            )


def _as_write(node: ir.Node, dependence: Dependence, held: Container[ir.Value]) -> Write | None:
    result = node.outputs[0]
    if result not in dependence.token or not is_static(result):
        return None
    for buffer_index, update in _candidates(node, dependence):
        buffer = operand(node, buffer_index)
        is_handed_on = buffer in held and buffer.dtype in FLOATS
        if update not in dependence.token or update in held or (dependence.is_data(buffer) and not is_handed_on):
            continue
        must_move = kind(node) in ("Add", "Concat")
        origin = _origin(buffer, result, dependence) if must_move or not _is_as_stored(buffer, held) else None
        if origin is not None or not must_move:
            return Write(node, buffer_index, update, origin)
    return None


def _is_as_stored(buffer: ir.Value, held: Container[ir.Value]) -> bool:
    """Whether a buffer reaches its write unchanged, and is not shifted, blended or decayed on the way."""
    path = behind(buffer, lambda node: kind(node) in (*RESHAPES, "Transpose", "Cast", "Expand"))
    return path[-1].producer() is None or any(value in held for value in path)


def _candidates(node: ir.Node, dependence: Dependence) -> list[tuple[int, ir.Value]]:
    """Each way to read the node as (the input that holds the buffer, the new data)."""
    inputs, result = operands(node), node.outputs[0]
    if kind(node) in SCATTER_INPUTS and len(inputs) == 3:
        update, indices = SCATTER_INPUTS[kind(node)]
        return [(0, inputs[update])] if inputs[indices] in dependence.position else []
    has_buffers = len(dims(result)) >= BUFFER_RANK and all(map(is_static, inputs))
    if kind(node) not in ("Where", "Add", "Concat") or not has_buffers:
        return []
    if kind(node) == "Where" and inputs[0] in dependence.position:
        pairs = [(1, _before_expand(inputs[2])), (2, _before_expand(inputs[1]))]
    elif kind(node) == "Add":  # buffer * (1 - one_hot) + new * one_hot
        pairs = [
            (i, new) for i in (0, 1) if inputs[i] in dependence.position for new in _selected(inputs[1 - i], dependence)
        ]
    elif kind(node) == "Concat" and len(inputs) == 2:  # all but the oldest slot, then the new one
        return [] if dependence.is_data(inputs[0]) else [(0, inputs[1])]
    else:
        return []
    return [(i, new) for i, new in pairs if dims(inputs[i]) == dims(result) and size(new) < size(result)]


def _before_expand(value: ir.Value) -> ir.Value:
    return behind(value, lambda node: kind(node) in ("Expand", "Identity"))[-1]


def _selected(value: ir.Value, dependence: Dependence) -> list[ir.Value]:
    node = value.producer()
    if node is None or kind(node) not in ("Mul", "MatMul") or dependence.position.isdisjoint(operands(node)):
        return []
    return [_before_expand(factor) for factor in operands(node) if factor in dependence.token]


def _origin(buffer: ir.Value, result: ir.Value, dependence: Dependence) -> ir.Value | None:
    """The one constant of the cache's size that `buffer` is shifted or blended from."""
    nodes = upstream([buffer])
    values = dict.fromkeys(value for node in nodes for value in (*operands(node), *node.outputs))
    fixed = (value for value in values if not dependence.varies(value) and is_static(value))
    sized = [value for value in fixed if value.dtype == result.dtype and size(value) == size(result)]
    derived = {value for source in sized for value in reached(nodes, [source]) - {source}}
    origins = [value for value in sized if value not in derived]
    return origins[0] if len(origins) == 1 else None


def _open(write: Write, update: ir.Value, dependence: Dependence) -> State:
    node, written = write.node, write.node.outputs[0]
    past = build.variable(dtype(written), dims(written))
    if write.buffer in dependence.token:
        # The state holds only this write's part of the buffer, and NaN elsewhere.
        own = build.clone([node], {write.buffer: past})[written]
        unset = build.typed(build.op("IsNaN", past), ir.DataType.BOOL, dims(past))
        merged = build.typed(build.op("Where", unset, write.buffer, past), dtype(past), dims(past))
        node.replace_input_with(write.buffer_index, merged)
        return State(Kind.SLOTS, past, own, written, update, None)
    frozen = largest_constant(write.origin or write.buffer)
    moved = past
    if write.origin is not None:
        moved = computed_from(write.buffer, write.origin, _as_origin(past, write.buffer, write.origin))
    node.replace_input_with(write.buffer_index, moved)
    return State(Kind.SLOTS, past, written, written, update, frozen)


def computed_from(buffer: ir.Value, origin: ir.Value, past: ir.Value) -> ir.Value:
    """Return `past` after the shift or blend that leads from `origin` to `buffer`."""
    nodes = upstream([buffer], {origin})
    moved = reached(nodes, [origin])
    # Keys and values may share the path as well as the constant, so each gets a copy.
    return build.clone([node for node in nodes if node.outputs[0] in moved], {origin: past})[buffer]


def _as_origin(past: ir.Value, buffer: ir.Value, origin: ir.Value) -> ir.Value:
    """Return `past`, which lies as `buffer` does, laid out as `origin`. That may have been transposed."""
    moved, value = reached(upstream([buffer], {origin}), [origin]), buffer
    while value is not origin and (node := value.producer()) is not None:
        value = next(each for each in operands(node) if each in moved)
        if kind(node) == "Transpose":
            order = np.argsort(permutation(node)).tolist()
            shape = [dims(past)[axis] for axis in order]
            past = build.typed(build.op("Transpose", past, perm=order), dtype(past), shape)
        elif kind(node) in RESHAPES and is_static(value) and size(value) == size(origin):
            past = build.reshape(past, dims(value))
    return build.reshape(past, dims(origin))


def cache_contents(step: Step, writes: Sequence[Write]) -> dict[ir.Value, Array]:
    """Return what each write's buffer holds before any call, by the write's result. Empty if all are blank."""
    dependence = Dependence.of(step)
    frozen = {largest_constant(each.origin or each.buffer) for each in writes if each.buffer not in dependence.token}
    if all(value.const_value is None or is_blank(value) for value in frozen):
        return {}
    writes = [replace(each, origin=None) if each.buffer in dependence.token else each for each in writes]
    unwritten: dict[ir.Value, ir.Value] = {}
    for write in writes:
        # A buffer that several writes share is taken as if the earlier ones had not happened.
        copies = build.clone(upstream([write.buffer], set(unwritten)), unwritten)
        unwritten[write.node.outputs[0]] = copies.get(write.buffer, write.buffer)
    arrays = step.region([each.origin or unwritten[each.node.outputs[0]] for each in writes])(*step.controls_at(0))
    return {write.node.outputs[0]: _as_written(array, write, step) for write, array in zip(writes, arrays, strict=True)}


def _as_written(array: Array, write: Write, step: Step) -> Array:
    if write.origin is None:
        return array
    result = write.node.outputs[0]
    numbers, laid_out = build.variable(INT64, dims(result)), np.empty(size(result), array.dtype)
    region = Region([numbers], [_as_origin(numbers, write.buffer, write.origin)], step.opsets)
    laid_out[region(np.arange(size(result)).reshape(dims(result)))[0].ravel()] = array.ravel()
    return laid_out.reshape(dims(result))
