"""Account for what an export does to a buffer between its write and the output that returns it."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.frontends.frozen.tokens import TOLERANCE
from onnx_cachefix.frontends.paired.buffers import (
    Pairs,
    holders,
)
from onnx_cachefix.frontends.sizes import SEVERAL_TOKENS
from onnx_cachefix.graph.nodes import describe, kind, operand
from onnx_cachefix.graph.paths import behind
from onnx_cachefix.graph.values import constant, dims, sizes_of
from onnx_cachefix.operators.table import MOVES, SCATTERS, passed_on
from onnx_cachefix.step.function import Kind, Step
from onnx_cachefix.step.positions import FARTHEST, position_limits
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.step.stepper import Rollout, Stepper
from onnx_cachefix.step.uses import Uses, data_operands

WRITTEN_IN_PLACE = "Export it again with each buffer returned as it was written, or with a past that grows"


def account_for_presents(step: Step, stepper: Stepper, pairs: Pairs, uses: Uses) -> None:
    """Refuse unless the export hands on what the step does. Only a present that is more than a write is run."""
    held = {value.name for past in pairs for value in holders(past, uses)}
    written = {state.written.name for state in step.states_of(Kind.SLOTS)}
    doubtful = [present for present in pairs.values() if not any(each.name in written for each in _views(present))]
    for node in _after_writes(doubtful, written):
        if kind(node) not in MOVES or any(map(uses.sources, set(data_operands(node)) - set(passed_on(node)))):
            raise refusal(f"{describe(node)} changes a buffer after its write, for the next call", WRITTEN_IN_PLACE)
        if _takes_some_slots(node):
            raise refusal(f"{describe(node)} takes a buffer apart after its write, for the next call", WRITTEN_IN_PLACE)
    if doubtful and written <= held and not _agree(step, stepper, range(SEVERAL_TOKENS * step.count)):
        raise refusal(f"'{doubtful[0].name}' does not return the slots where they were written", WRITTEN_IN_PLACE)


def account_for_copies(step: Step, stepper: Stepper) -> None:
    """Refuse unless the export equals the step that writes directly, in its first calls and in its last ones."""
    scattered = (state for state in step.states_of(Kind.SLOTS) if kind(state.write) == "ScatterND")
    lengths = [dims(state.past)[dims(operand(state.write, 1))[-1] - 1] for state in scattered]
    end = min([*lengths, *(limit.count for limit in position_limits(step, 0))], default=0)
    span = SEVERAL_TOKENS * step.count
    if not _agree(step, stepper, [*range(span), *range(max(span, end - span), end)]):
        raise refusal("A buffer's filled part is copied back with other changes than the new slots", WRITTEN_IN_PLACE)


def _takes_some_slots(node: ir.Node) -> bool:
    """Whether the node may treat later slots otherwise than the first ones, which alone are run."""
    if kind(node) == "Gather":
        return sizes_of(operand(node, 1)) != []
    if kind(node) == "Slice":
        starts, ends = (constant(operand(node, index)) for index in (1, 2))
        return starts is None or ends is None or bool(starts.any() or (ends < FARTHEST).any())
    return kind(node) == "Split"


def _views(value: ir.Value) -> list[ir.Value]:
    return behind(value, lambda node: kind(node) in ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze"))


def _after_writes(presents: list[ir.Value], written: set[str | None]) -> Iterator[ir.Node]:
    pending, seen = list(presents), set()
    while pending:
        node = (value := pending.pop()).producer()
        if node is not None and node not in seen and value.name not in written:
            seen.add(node)
            yield node
            pending += passed_on(node)


def _agree(step: Step, stepper: Stepper, positions: Sequence[int]) -> bool:
    samples, rollout = Samples.draw(step, step.rows, unpadded=True), Rollout.of(step, positions)
    found, expected = (each.parts(samples, rollout) for each in (stepper, Stepper(step)))
    stepper.release()
    return all(np.allclose(found[at], x, 0, TOLERANCE * x.std(), equal_nan=True) for at, x in expected.items())


def writes_behind(present: ir.Value, live: set[str | None]) -> list[ir.Value]:
    """The scatters that a present is put together from, if the logits read them and not it. Otherwise none."""
    found, pending = [], [] if present.name in live else [present]
    while pending:
        node = (value := pending.pop()).producer()
        if kind(node) in SCATTERS and value.name in live:
            found.append(value)
        elif node is not None and kind(node) in MOVES:
            pending += passed_on(node)
        else:
            return []
    return found
