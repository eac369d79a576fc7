"""Find the whole numbers that only say how full the buffers are, and compute them from the position instead."""

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.frontends.roles import data_inputs, find_roles
from onnx_cachefix.frontends.source import Hints
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import kind, operand, operands, optional, upstream
from onnx_cachefix.graph.paths import before_reshapes
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import INDEX_TYPES, INT64
from onnx_cachefix.graph.values import declared_shape, dims, dtype, is_static, size
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import ADDED_INPUT, Role
from onnx_cachefix.step.uses import Uses


def find_counters(model: Model, uses: Uses, named: Collection[str]) -> dict[ir.Value, ir.Value]:
    """Return each whole number that comes back raised by what no input's contents decide, unless it is `named`."""
    counters = {}
    for output in model.outputs[1:]:
        node = before_reshapes(output).producer()
        if node is None or kind(node) != "Add" or len(read := uses.sources(output)) != 1:
            continue
        (value,) = read
        is_number = value.dtype in INDEX_TYPES and is_static(value) and size(value) == 1
        varying = [before_reshapes(each) for each in operands(node) if uses.sources(each)]
        if is_number and varying == [value] and value.name not in named and value.name not in model.defaults:
            counters[value] = output
    return counters


def require_counting(step: Step, counters: Collection[ir.Value]) -> None:
    """Refuse unless a call of the step's size raises each counter by its number of tokens."""
    names = {value.name for value in counters}
    for state in (state for state in step.states if state.past.name in names):
        if (Region([state.past], [state.next], step.opsets)(state.blank())[0] != step.count).any():
            raise refusal(
                f"The input '{state.past.name}' comes back raised by something else than the number of tokens",
                f"Pass --role {state.past.name}=start if it is the first token's position",
            )


def find_bounds(
    model: Model, uses: Uses, pasts: Collection[ir.Value], named: Collection[str]
) -> tuple[list[ir.Value], list[ir.Value]]:
    """Return the inputs that hold, for each row, a call's first slot and the slot after its last.

    ONNX itself gives them that meaning, as TensorScatter's write indices and as Attention's number of keys.
    """

    def given(operator: str, buffer: int, index: int) -> list[ir.Value]:
        nodes = (node for node in uses.nodes if kind(node) == operator and optional(node, index) is not None)
        found = {before_reshapes(operand(node, index)) for node in nodes if _holds(operand(node, buffer), pasts)}
        own = (each for each in model.inputs if each in found and len(declared_shape(each)) == 1)
        return [each for each in own if each.name not in named and each.name not in model.defaults]

    starts, ends = given("TensorScatter", 0, 2), given("Attention", 1, 6)
    # Several may count in different ways, as for a ring. A single number alone is an ordinary start.
    if len(starts) > 1 or len(ends) > 1 or (not ends and all(declared_shape(each) == [1] for each in starts)):
        return [], []
    return starts, ends


def _holds(value: ir.Value, pasts: Collection[ir.Value]) -> bool:
    node = (value := before_reshapes(value)).producer()
    return value in pasts or (node is not None and kind(node) == "TensorScatter" and _holds(operand(node, 0), pasts))


def driven_by_position(
    model: Model,
    hints: Hints,
    states: Collection[ir.Value],
    starts: Collection[ir.Value],
    ends: Collection[ir.Value] = (),
) -> tuple[Model, Hints]:
    """Return the model without those `starts` and `ends` as inputs. If no other has the position, one is added."""
    kept = [value for value in model.inputs if value not in starts and value not in ends]
    uses = Uses([value for value in kept if value not in states], model.outputs)
    tokens, inputs = data_inputs(uses, hints.roles)[0], find_roles(uses, hints.roles)
    position = next((each.value for each in inputs if each.role in (Role.POSITIONS, Role.START)), None)
    if position is None:
        kept = [value for value in kept if value.name != ADDED_INPUT or uses.is_read(value)]
        kept.append(position := build.variable(INT64, declared_shape(tokens)[1:2], ADDED_INPUT))
        hints = replace(hints, roles={**hints.roles, ADDED_INPUT: Role.POSITIONS})
    first = op("Gather", op("Reshape", position, [-1]) if len(declared_shape(position)) != 1 else position, 0)
    driven = {}
    for value in (*starts, *ends):
        number = op("Cast", first, to=INT64.value)
        number = op("Add", number, op("Gather", op("Shape", tokens), 1)) if value in ends else number
        number = op("Cast", number, to=dtype(value).value)
        shape = list(dims(value)) if is_static(value) else op("Shape", tokens, end=1)
        driven[value] = op("Expand", number, shape) if declared_shape(value) else number
    copies = build.clone(upstream(model.outputs), driven)
    return replace(model, inputs=tuple(kept), outputs=tuple(copies.get(each, each) for each in model.outputs)), hints
