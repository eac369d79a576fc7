"""Replace a ring's buffer of positions by what it holds, which follows from the position alone."""

from dataclasses import replace

import numpy as np

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, upstream
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.values import dims, dtype, size
from onnx_cachefix.mixers.attention.slots import Policy, Slots
from onnx_cachefix.step.function import Kind, State, Step
from onnx_cachefix.step.landmarks import telling_positions

TURNS = 3


def without_position_buffers(step: Step) -> Step:
    """Rewrites the nodes in place."""
    shapes = Shapes(step.opsets)
    for state in step.states_of(Kind.POSITIONS):
        count, element = size(state.past), dtype(state.past)
        unwritten = build.literal(_unwritten_mark(state, step), element)
        newest = build.cast(shapes.op("Gather", build.reshape(step.position, (size(step.position),)), -1), element)
        distance = shapes.op(
            "Mod", shapes.op("Sub", newest, build.literal(np.arange(count), element)), build.literal(count, element)
        )
        held = shapes.op("Sub", newest, distance)
        marked = shapes.op("Where", shapes.op("Less", held, build.literal(0, element)), unwritten, held)
        build.replace(state.written, build.reshape(marked, dims(state.past)))
    return replace(step, states=tuple(state for state in step.states if state.kind is not Kind.POSITIONS))


def _unwritten_mark(state: State, step: Step) -> int:
    """What the buffer holds for a slot that was never written, once it is seen to hold each other slot's position."""
    odd = Unsupported(state.write, "keeps numbers for each slot that are not the slots' positions")
    if (size(step.position) != step.count and step.count > 1) or (step.rows > 1 and len(dims(step.position)) > 1):
        raise odd
    slots, region = Slots(Policy.RING, size(state.past)), step.region([state.next], state.past)
    buffer, marks = state.blank(), set()
    for start in range(0, TURNS * slots.count, step.count):
        (buffer,) = region(buffer, *step.controls_at(start))
        held = slots.held(start + step.count - 1)
        marks.update(buffer.ravel()[held < 0].tolist())
        if not np.array_equal(buffer.ravel()[held >= 0], held[held >= 0]):
            raise odd
    for start in (start for start in telling_positions(upstream([state.next])) if start > slots.count):
        (buffer,) = region(slots.held(start - 1).reshape(buffer.shape), *step.controls_at(start))
        if not np.array_equal(buffer.ravel(), slots.held(start + step.count - 1)):
            raise odd
    if len(marks) != 1:
        raise odd
    return int(marks.pop())
