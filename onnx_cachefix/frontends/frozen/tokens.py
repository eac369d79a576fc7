"""Account for what an export with a symbolic sequence does between the tokens of one call.

At one token a sum over tokens is no sum at all. So the step is also made for several tokens, and the two are compared.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.graph.nodes import describe, kind, made_by, operand, operands, read_by, upstream
from onnx_cachefix.graph.paths import before_casts, is_reshape
from onnx_cachefix.graph.values import Dims, dims, is_static, size
from onnx_cachefix.operators.axes import Use
from onnx_cachefix.operators.follow import picks_last
from onnx_cachefix.operators.table import GATHERS, SCATTERS, TABLE, operator
from onnx_cachefix.step.function import Dependence, Kind, Step
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.step.stepper import Rollout, Stepper

# In standard deviations of an output.
TOLERANCE = 2e-3


def account_for_tokens(one: Step, several: Step, prompt: Step) -> frozenset[int]:
    """Refuse a step whose tokens meet outside its states. Returns the outputs that hold the last token alone."""
    pairs = enumerate(zip(one.outputs, several.outputs, strict=True))
    last_only = frozenset(index for index, (single, many) in pairs if is_static(single) and single.shape == many.shape)
    mixer = _first_mixer(one, prompt)
    # Shapes show most other nodes to be harmless. Only if some are left must the whole model be run.
    if mixer is None and (suspect := _first_suspect(one, several)) and not _agree(one, several, last_only):
        mixer = suspect
    if mixer is not None:
        raise refusal(
            f"{describe(mixer)} lets the tokens of one call meet, and the model keeps no state for that between calls"
        )
    return last_only


def _first_mixer(one: Step, prompt: Step) -> ir.Node | None:
    """The first node whose axes show that it mixes tokens, however rarely a run would show it."""
    if one.states_of(Kind.RECURRENT):  # an update may be computed for a chunk at a time
        return None
    single, dependence, found = _shapes(one), Dependence.of(prompt), None
    written = {each.name for state in one.states for each in (state.written, state.next)}
    beside_writes = upstream(prompt.outputs, {each for each in made_by(prompt.nodes()) if each.name in written})
    for node in beside_writes:
        if kind(node) not in TABLE or not all(map(is_static, (*operands(node), node.outputs[0]))):
            continue
        data = {index: value for index, value in enumerate(node.inputs) if value in dependence.token}
        axes = {index: _token_axis(value, single, prompt.count) for index, value in data.items() if value}
        # An operand with no axis for the tokens is a state, or their scores.
        if None in axes.values() or any(
            each.name in {state.past.name for state in one.states} for each in operands(node)
        ):
            continue
        uses = {
            use
            for index, axis in axes.items()
            if axis is not None
            for use in operator(node).axes(node).uses(index, axis)
        }
        if uses <= {Use.ALIKE} or picks_last(node, axes.get(0) or 0) or _is_harmless(node, dependence):
            continue
        if kind(node) in ("TopK", "Slice") and dims(node.outputs[0]) == dims(operand(node, 0)):
            return None  # tokens that are sorted or reversed may be put back, as experts do
        found = found or node
    return found


def _is_harmless(node: ir.Node, dependence: Dependence) -> bool:
    """Whether it takes all tokens as they are, routes them, or only finds their range or an overflow."""
    if is_reshape(node) or kind(node) == "DynamicQuantizeLinear":
        return True
    if kind(node) in GATHERS | SCATTERS and operand(node, 1) in dependence.token:
        return True
    return kind(before_casts(operand(node, 0)).producer()) in ("IsInf", "IsNaN")


def _shapes(step: Step) -> dict[str, Dims]:
    return {v.name: dims(v) for v in (*read_by(step.nodes()), *made_by(step.nodes())) if v.name and is_static(v)}


def _first_suspect(one: Step, several: Step) -> ir.Node | None:
    """The first node that is not seen to do for several tokens what it does for each."""
    single, dependence = _shapes(one), Dependence.of(several)
    # Values with no token axis: the caches, the last token's, and the scale of a dynamic quantiser.
    shared = {value for state in several.states for value in (state.written, state.next)}
    for node in several.nodes():
        data = [value for value in operands(node) if value in dependence.token and value not in shared]
        if node.outputs[0] not in dependence.token or node.outputs[0] in shared:
            continue
        if not data:
            shared.update(node.outputs)
            continue
        for value in node.outputs:
            if value.name is None and kind(node) == "Identity" and is_static(value):
                single[str(id(value))] = single.get(_key(data[0]), ())
        axes = {value: _token_axis(value, single, several.count) for value in data}
        if None in axes.values():
            return node
        if any(axis is not None and picks_last(node, axis) for axis in axes.values()):
            shared.update(node.outputs)
            continue
        results = node.outputs[:1] if kind(node) == "DynamicQuantizeLinear" else node.outputs
        shared.update(node.outputs[len(results) :])
        grown = {value: _token_axis(value, single, several.count) for value in results}
        if any(value.uses() and axis is None for value, axis in grown.items()):
            return node
        if not _keeps_apart(node, axes, grown[node.outputs[0]]):
            return node
    return None


def _keeps_apart(node: ir.Node, axes: Mapping[ir.Value, int | None], result_axis: int | None) -> bool:
    """Whether the node treats the elements along these axes of its inputs alike, and gives them along `result_axis`."""
    if kind(node) not in TABLE or not all(map(is_static, (*operands(node), node.outputs[0]))):
        return False
    relation = operator(node).axes(node)
    places = (
        (index, axis) for index, value in enumerate(node.inputs) if value and (axis := axes.get(value)) is not None
    )
    return all(relation.is_alike(*place) and result_axis in (None, *relation.result_axes(*place)) for place in places)


def _key(value: ir.Value) -> str:
    return value.name or str(id(value))


def _token_axis(value: ir.Value, single: Mapping[str, Dims], count: int) -> int | None:
    """The one axis that has grown with the tokens."""
    before = single.get(_key(value))
    is_alike = before is not None and is_static(value) and len(before) == len(dims(value))
    if before is None or not is_alike or size(value) != count * np.prod(before):
        return None
    grown = [axis for axis, extent in enumerate(dims(value)) if extent != before[axis]]
    return grown[0] if len(grown) == 1 else None


def _agree(one: Step, several: Step, last_only: frozenset[int]) -> bool:
    samples = Samples.draw(one, one.rows)
    (together,), apart = (
        [outputs for _, outputs in Stepper(step).outputs(samples, Rollout.of(step, range(several.count)))]
        for step in (several, one)
    )
    for index, found in enumerate(together[: len(one.outputs)]):
        parts = [call[index] for call in apart]
        grown = [axis for axis, extent in enumerate(found.shape) if extent != parts[0].shape[axis]]
        expected = (parts[-1] if index in last_only or not grown else np.concatenate(parts, grown[0])).astype(
            np.float64
        )
        if found.shape != expected.shape or not np.allclose(
            found, expected, 0, TOLERANCE * expected.std(), equal_nan=True
        ):
            return False
    return True
