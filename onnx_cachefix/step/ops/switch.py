"""The choice that a source makes once for each call, by the length of its text, as of LongRoPE's angles."""

from dataclasses import dataclass

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import kind
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.table import PRODUCTS
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.ops.op import Op
from onnx_cachefix.step.positions import Switch

# The name of the truth value that says so. A fixed file keeps it, and is read back by it.
PAST_SWITCH = "token_is_past_switch"


@dataclass(frozen=True)
class AnyInCall(Op):
    """(x) -> whether x is true for any token of any row in the call."""


def mark_choice(step: Step, switch: Switch) -> None:
    """Put a `PAST_SWITCH` behind the choice. It is a plain node, since the analysis must still run it.

    A choice that attention's scores read stays unmarked: those become part of an Op, which chooses for each token.
    """

    def like(value: ir.Value, name: str, *operands: ir.Value) -> ir.Value:
        return build.typed(build.op(name, value, *operands), dtype(value), dims(value))

    for choice in _named(step, switch.name):
        if _reaches_scores(step, choice):
            continue
        readers, choice.name = tuple(choice.uses()), None
        marked = like(choice, "Or", choice) if switch.when_long else like(choice, "Not")
        marked.name, same = PAST_SWITCH, marked if switch.when_long else like(marked, "Not")
        for reader, index in readers:
            reader.replace_input_with(index, same)


def marked_choice(step: Step) -> ir.Value | None:
    found = _named(step, PAST_SWITCH)
    return found[0] if len(found) == 1 else None


def _reaches_scores(step: Step, choice: ir.Value) -> bool:
    data = Dependence.of(step).token
    spread = reached(step.nodes(), [choice], lambda node: kind(node) not in PRODUCTS or node.outputs[0] not in data)
    return any(kind(value.producer()) == "Softmax" for value in spread)


def _named(step: Step, name: str) -> list[ir.Value]:
    return [node.outputs[0] for node in step.nodes() if node.outputs[0].name == name]
