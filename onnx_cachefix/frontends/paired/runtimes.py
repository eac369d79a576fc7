"""Take out of a folder's decoder what is there only for its runtime, in a call of one token that is no padding.

Each function rewires the step. The file as it is stays the witness to what is left.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import MICROSOFT, Unsupported, attribute, kind, operand
from onnx_cachefix.graph.paths import before_reshapes, behind, reached, readers
from onnx_cachefix.graph.tensors import END, INT64
from onnx_cachefix.step.function import State, Step
from onnx_cachefix.step.inputs import ADDED_INPUT, Input, Role


def is_spare(state: State) -> bool:
    """Return whether the state comes back as it went in, and nothing else reads it."""
    way = behind(state.next, lambda node: kind(node) == "Identity")
    return way[-1] is state.past and all(node.outputs[0] in way for node in state.past.consumers())


def drop_padding(step: Step, others: Iterable[State]) -> None:
    """Take out what keeps padding from the states that are no caches."""
    for state in others:
        _slide_history(state)
    nodes, masks = step.nodes(), [each.value for each in step.with_roles([Role.SLOT_MASK])]
    reading = readers(nodes)

    def after(values: Sequence[ir.Value], name: str) -> list[ir.Value]:
        return [node.outputs[0] for value in values for node in reading[value] if kind(node) == name]

    by_count = after(after(after(masks, "ReduceSum"), "Min"), "Less")
    by_element = after(after(masks, "Slice"), "Greater")
    for is_token in after([*by_count, *by_element], "Unsqueeze"):
        for node in reading[is_token]:
            if kind(node) == "Where" and node.inputs[0] is is_token:
                build.replace(node.outputs[0], operand(node, 1))
        build.replace(is_token, build.literal([[[True]]], ir.DataType.BOOL))


def _slide_history(state: State) -> None:
    """A history is gathered from before each row's padding. With none, it only loses its oldest token."""
    way = behind(state.next, lambda node: kind(node) in ("Identity", "Cast", "Transpose"))
    if (gather := way[-1].producer()) is None or kind(gather) != "GatherND":
        return
    if (joined := operand(gather, 0).producer()) is None:
        return
    if kind(joined) == "Transpose" and len(way) > 1:
        build.replace(way[-2], op("Slice", operand(joined, 0), [1], [END], [2]))
    for node in operand(joined, 0).consumers():
        if kind(node) == f"{MICROSOFT}.CausalConvWithState":
            build.replace(way[-1], node.outputs[1])


def drop_kept_context(step: Step, kept: Sequence[ir.Value]) -> None:
    """Make each call work on all of the context, as the first does: the `kept` keys and values are then empty."""
    nodes = step.nodes()
    empty = reached(nodes, kept, lambda node: kind(node) in ("Reshape", "Cast", "Transpose", "MatMul"))
    lengths = {node.outputs[0] for node in nodes if kind(node) == "Shape" and node.inputs[0] in empty}
    for node in nodes:
        if kind(node) in ("Concat", "Add") and len(node.inputs) == 2 and node.inputs[0] in empty:
            build.replace(node.outputs[0], operand(node, 1))
        elif kind(node) == "Slice" and node.inputs[1] in lengths:
            build.replace(node.outputs[0], operand(node, 0))


def with_position(step: Step, first_past: ir.Value, length: int) -> Step:
    """Return the step with an input for the token's slot, which the length of its first past gave."""
    slot = build.variable(INT64, [1], ADDED_INPUT)
    reading = readers(step.nodes())
    lengths = (
        node.outputs[0] for node in reading[first_past] if kind(node) == "Shape" and attribute(node, "start") == 2
    )
    for node in (node for each in lengths for node in reading[each]):
        if kind(node) != "Add":
            raise Unsupported(node, "uses the past's length in a way that this tool never writes")
        # It is added to the tokens' numbers for their slots, and to their count for the cache's length.
        is_slot = kind(before_reshapes(operand(node, 1)).producer()) == "Range"
        build.replace(node.outputs[0], op("Identity", slot) if is_slot else build.literal([length], INT64))
    return replace(step, inputs=(*step.inputs, Input(slot, Role.POSITIONS)))
