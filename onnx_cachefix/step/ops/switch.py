"""The choice that a source makes once for each call, by the length of its text, as of LongRoPE's angles."""

from dataclasses import dataclass

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.op import Op
from onnx_cachefix.step.positions import Switch

# The name of the truth value that says so. A fixed file keeps it, and is read back by it.
PAST_SWITCH = "token_is_past_switch"


@dataclass(frozen=True)
class AnyInCall(Op):
    """(x) -> whether x is true for any token of any row in the call."""


def mark_choice(step: Step, switch: Switch) -> None:
    """Put a `PAST_SWITCH` behind the choice. It is a plain node, since the analysis must still run it.

    No Op hides a reader of it: the front end refuses attention scores that depend on the text's length.
    """

    def like(value: ir.Value, name: str, *operands: ir.Value) -> ir.Value:
        return build.typed(build.op(name, value, *operands), dtype(value), dims(value))

    for choice in _named(step, switch.name):
        readers, choice.name = tuple(choice.uses()), None
        marked = like(choice, "Or", choice) if switch.when_long else like(choice, "Not")
        marked.name, same = PAST_SWITCH, marked if switch.when_long else like(marked, "Not")
        for reader, index in readers:
            reader.replace_input_with(index, same)


def marked_choice(step: Step) -> ir.Value | None:
    found = _named(step, PAST_SWITCH)
    return found[0] if len(found) == 1 else None


def _named(step: Step, name: str) -> list[ir.Value]:
    return [node.outputs[0] for node in step.nodes() if node.outputs[0].name == name]
