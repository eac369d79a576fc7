"""Undo a convention: whatever way a file places its tokens, the step takes one input that names their slots."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand
from onnx_cachefix.graph.paths import behind, readers
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.step.function import Step, slot_input
from onnx_cachefix.step.inputs import ADDED_INPUT, Input, Role


def by_position(step: Step, length: int, *, is_masked: bool) -> Step:
    """Return the step with positions that are the same for all rows, unless its export had others. Rewires it."""
    given = slot_input(step.inputs)
    if not is_masked and (given.role is not Role.POSITIONS or given.rank == 1):
        return step
    slots = build.variable(dtype(given.value), [step.count], ADDED_INPUT if is_masked else given.name)
    build.replace(given.value, op("Expand", slots, dims(given.value)))
    dropped = step.with_roles([Role.SLOT_MASK]) if is_masked else []
    for mask in dropped:
        _undo_mask(mask.value, op("Expand", slots, [1, 1]), length, step)
    inputs = (Input(slots, Role.POSITIONS) if each is given else each for each in step.inputs if each not in dropped)
    return replace(step, inputs=tuple(inputs))


def _undo_mask(mask: ir.Value, slot: ir.Value, length: int, step: Step) -> None:
    """Replace what the conventions compute from a mask, for one token after others with no padding among them."""
    nodes, replacements = step.nodes(), {mask: build.literal(np.ones((1, length)), dtype(mask))}
    reading = readers(nodes)

    def after(values: Sequence[ir.Value], name: str) -> list[ir.Value]:
        """Return what that operator makes of `values`, as its first input."""
        return [n.outputs[0] for value in values for n in reading[value] if kind(n) == name and n.inputs[0] is value]

    # `RightPaddedCall` counts the mask's tokens, and takes the new ones off.
    filled = after([mask], "ReduceSum")
    replacements |= dict.fromkeys(filled, op("Add", slot, 1))
    replacements |= dict.fromkeys(after(after(filled, "Sub"), "Max"), slot)
    # `GrowingCall` takes them off the mask's length, and counts along it for each slot's position.
    replacements |= dict.fromkeys(after(after([mask], "Shape"), "Sub"), op("Reshape", slot, [1]))
    replacements |= dict.fromkeys(after([mask], "CumSum"), op("Add", op("Unsqueeze", np.arange(length), [0]), 1))
    for node in (node for node in nodes if kind(node) == "GatherND" and attribute(node, "batch_dims")):
        if behind(operand(node, 1), lambda node: node.inputs)[-1] is mask:  # the last token is the only one
            replacements[node.outputs[0]] = build.handle(operand(node, 0))
    for old, new in replacements.items():
        build.replace(old, new)


def slot_grid(step: Step) -> ir.Value:
    """Return each token's slot, as int64 [rows or 1, tokens]."""
    given, count = slot_input(step.inputs), step.count
    grid = op("Cast", op("Reshape", given.value, [dims(given.value)[0] if given.rank == 2 else 1, -1]), to=INT64.value)
    return op("Add", grid, np.arange(count)) if given.role is Role.START else grid


def write_slots(buffer: ir.Value, new: ir.Value, step: Step) -> ir.Value:
    """Return the buffer with `new`, which is [rows, heads, tokens, dim], in the tokens' slots."""
    rows, heads, _, width = dims(buffer)
    places = op("Expand", op("Unsqueeze", slot_grid(step), [1, 3]), [rows, heads, step.count, width])
    return op("ScatterElements", buffer, places, new, axis=2)
