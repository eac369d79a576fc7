"""Make a step's histories and recurrences of a fixed file's other states."""

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand
from onnx_cachefix.graph.paths import before_reshapes, readers
from onnx_cachefix.graph.values import constant
from onnx_cachefix.step.function import Kind, State, Step


def open_state(past: ir.Value) -> float:
    """Take out the choice by which a state starts afresh at position 0. Returns what it starts from."""
    for node, _ in tuple(past.uses()):
        if kind(node) == "Where" and node.inputs[2] is past and (initial := constant(node.inputs[1])) is not None:
            build.replace(node.outputs[0], past)
            return float(initial.item())
    raise Unsupported(None, f"the state '{past.name}' does not start afresh")


def as_state(given: State, initial: float, step: Step) -> State:
    """Return the state, once the step is folded: a history if the tokens are only put after it."""
    past, result, reading = given.past, before_reshapes(given.next), readers(step.nodes())[given.past]
    join = reading[0]
    if len(reading) == 1 and kind(join) == "Concat" and join.inputs[0] is past and attribute(join, "axis") in (2, -1):
        new = build.handle(operand(join, 1))
        return State(Kind.HISTORY, past, given.next, join.outputs[0], new, past, initial)
    held = build.handle(result)
    return State(Kind.RECURRENT, past, given.next, result, held, past, initial)
