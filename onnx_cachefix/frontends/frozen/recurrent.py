"""Find the state that is no buffer of slots, and give it its memory back. Each finder rewires its nodes in place."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.errors import EXPORT_UNOPTIMISED, START_EMPTY, refusal
from onnx_cachefix.frontends.frozen.buffers import states_in
from onnx_cachefix.frontends.frozen.constants import is_matrix_for_each_row
from onnx_cachefix.frontends.frozen.signature import Signature
from onnx_cachefix.frontends.frozen.writes import computed_from
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import RESHAPES, attribute, describe, kind, operand, operands, read_by, upstream
from onnx_cachefix.graph.paths import before_casts, behind, largest_constant, readers, stored_constants
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import END, INDEX_TYPES, uniform_value
from onnx_cachefix.graph.values import dims, dtype, is_blank, is_static, size
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import PRODUCTS, SCATTERS
from onnx_cachefix.step.function import Dependence, Kind, State, Step
from onnx_cachefix.step.moves import only_selects

SAME_ELEMENTS = RESHAPES | {"Cast"}
# What torch calls a value that is a buffer's contents, unchanged. The optimiser gives a folded constant such a name.
UNCHANGED = re.compile(
    r"(clone|alias|contiguous|to|_to_copy|type_as|view|unsqueeze|convert_element_type_default)(_\d+)?"
)


def with_other_states(step: Step, signature: Signature | None, assumed: Collection[str]) -> Step:
    """The step with its histories, recurrences and buffers of positions as states too, in the order that they run."""
    dependence, signature = Dependence.of(step), signature or Signature((), frozenset(), {})
    for find in (_histories, _named_recurrences, _decayed_recurrences, _position_buffers):
        if found := tuple(find(step, dependence, signature, assumed)):
            step = replace(step, states=(*step.states, *found))
            dependence = Dependence.of(step)
    order = {node: index for index, node in enumerate(step.nodes())}
    return replace(step, states=tuple(sorted(step.states, key=lambda state: order[state.write])))


def _initial(frozen: ir.Value, reader: ir.Node) -> float:
    initial = None if frozen.const_value is None else uniform_value(frozen.const_value)
    if initial is None:
        raise refusal(
            f"{describe(reader)} reads the frozen state '{frozen.name}', which holds data, perhaps from an example",
            START_EMPTY,
        )
    return initial


def _histories(step: Step, dependence: Dependence, signature: Signature, assumed: Collection[str]) -> Iterator[State]:
    """A history is `Concat(past, new)` before a convolution. Its update, now dead code, is that Concat's tail."""
    shapes = Shapes(step.opsets)
    taken = {state.written for state in step.states}
    for conv in (node for node in step.nodes() if kind(node) == "Conv"):
        window = before_casts(operand(conv, 0))
        join = window.producer()
        if join is None or kind(join) != "Concat" or len(join.inputs) != 2 or window in taken or not is_static(window):
            continue
        (old, new), axis = operands(join), attribute(join, "axis") % len(dims(window))
        frozen = largest_constant(old)
        if dependence.varies(old) or new not in dependence.token or frozen.name in assumed:
            continue
        if axis != 2 or len(dims(window)) != 3 or dims(window)[0] != step.rows or dims(new)[2] != step.count:
            continue
        if change := next((node for node in upstream([old]) if not only_selects(node)), None):
            raise refusal(f"{describe(change)} changes the history '{frozen.name}' before {describe(conv)} reads it")
        past = build.variable(dtype(window), dims(old))
        join.replace_input_with(0, past)
        taken.add(window)
        tail = shapes.op("Slice", window, [step.count], [END], [axis])
        yield State(Kind.HISTORY, past, tail, window, build.handle(new), frozen, _initial(frozen, join))


def _named_recurrences(
    step: Step, dependence: Dependence, signature: Signature, assumed: Collection[str]
) -> Iterator[State]:
    """A recurrence's next value stays in the graph, since the output reads it, and the signature has its name."""
    listed = {each.value for each in signature.mutations if each.buffer not in assumed}
    buffers, ends = signature.changed, {state.written for state in step.states}
    for node in step.nodes():
        result = node.outputs[0]
        is_update = result.name in listed and result in dependence.token and is_static(result)
        if not is_update or before_views(result) in ends or states_in(result, step, dependence):
            continue
        nodes = _own_update(result, ends, dependence)
        stored = dict.fromkeys(v for v in read_by(nodes) if v.const_value is not None and size(v) == size(result))
        origins = [value for value in stored if value.name in buffers or UNCHANGED.fullmatch(str(value.name))]
        if len(origins) == 1 and dims(origins[0]) == dims(result):
            ends.add(result)
            yield _open(origins[0], nodes, result, step)


def _own_update(result: ir.Value, ends: Collection[ir.Value], dependence: Dependence) -> list[ir.Node]:
    """The nodes that compute `result`, back to the products with weights and to other states."""
    found: dict[ir.Node, None] = {}
    pending = [result]
    while pending:
        value = pending.pop()
        if (node := value.producer()) is None or node in found or value in ends:
            continue
        weights = [
            each for each in operands(node) if not dependence.varies(each) and is_static(each) and len(dims(each)) == 2
        ]
        if kind(node) not in PRODUCTS or not weights:
            found[node] = None
            pending += operands(node)
    return list(found)


def _decayed_recurrences(
    step: Step, dependence: Dependence, signature: Signature, assumed: Collection[str]
) -> Iterator[State]:
    """Where a copy after the update took its name: the update is `blank * decay + new`, on a matrix for each row."""
    nodes = step.nodes()
    reading, buffers = readers(nodes), signature.changed
    for node in (node for node in nodes if kind(node) == "Mul" and node.outputs[0] in dependence.token):
        for old in (value for value in operands(node) if not dependence.varies(value) and is_static(value)):
            frozen, shape = largest_constant(old), dims(old)
            if not is_matrix_for_each_row(old, step) or size(frozen) != size(old) or frozen.name in assumed:
                continue
            is_buffer = frozen.name in buffers or (UNCHANGED.fullmatch(str(frozen.name)) and is_blank(frozen))
            sums = [each for each in _same_sized_readers(node.outputs[0], reading) if kind(each) in ("Add", "Sub")]
            if (is_buffer if buffers else is_blank(frozen)) and len(sums) == 1 and dims(sums[0].outputs[0]) == shape:
                if not _is_only_moved(old):
                    raise refusal(
                        f"The state '{frozen.name}' is changed before {describe(node)} reads it", EXPORT_UNOPTIMISED
                    )
                yield _open(old, [node], sums[0].outputs[0], step)


def _is_only_moved(value: ir.Value) -> bool:
    return behind(value, lambda node: kind(node) in SAME_ELEMENTS)[-1].const_value is not None


def _same_sized_readers(value: ir.Value, reading: dict[ir.Value, list[ir.Node]]) -> Iterator[ir.Node]:
    for node in reading[value]:
        if kind(node) in SAME_ELEMENTS:
            yield from _same_sized_readers(node.outputs[0], reading)
        else:
            yield node


def _open(old: ir.Value, nodes: Collection[ir.Node], result: ir.Value, step: Step) -> State:
    """The state whose past replaces `old` in `nodes`. An optimiser merges equal buffers, so others keep it."""
    frozen, past = largest_constant(old), build.variable(dtype(old), dims(old))
    initial = _initial(frozen, next(node for node in nodes if old in node.inputs))
    for node, index in [use for use in old.uses() if use[0] in nodes]:
        node.replace_input_with(index, past)
    held = build.handle(result)
    return State(Kind.RECURRENT, past, build.cast(held, dtype(past)), result, held, frozen, initial)


def _position_buffers(
    step: Step, dependence: Dependence, signature: Signature, assumed: Collection[str]
) -> Iterator[State]:
    """A changed buffer in which the position alone is noted, as a ring keeps the position that each slot holds."""
    buffers = signature.changed - set(assumed)
    for node in step.nodes():
        result = node.outputs[0]
        if kind(node) not in SCATTERS or result not in dependence.position or result.dtype not in INDEX_TYPES:
            continue
        buffer = operand(node, 0)
        named = [value for value in stored_constants([buffer]) if value.name in buffers]
        if len(named) == 1 and is_static(result) and dims(named[0]) == dims(result):
            past = build.variable(dtype(result), dims(result))
            node.replace_input_with(0, computed_from(buffer, named[0], past))
            yield State(Kind.POSITIONS, past, result, result, result, named[0], _initial(named[0], node))
