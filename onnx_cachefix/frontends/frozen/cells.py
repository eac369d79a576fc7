"""Give LSTM, GRU and RNN operators their memory back, and find the constants from which a state starts."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.errors import START_EMPTY, refusal, unless_constant
from onnx_cachefix.frontends.frozen.signature import Signature
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, describe, kind, operand, optional, upstream
from onnx_cachefix.graph.paths import largest_constant
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import uniform_value, zeros
from onnx_cachefix.graph.values import constant, dims, dtype, is_static
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import CELLS
from onnx_cachefix.step.function import Dependence, Kind, State, Step
from onnx_cachefix.step.moves import only_selects
from onnx_cachefix.step.uses import Uses

# Where these operators take the rows' lengths, and the first of their initial states.
LENGTHS, INITIAL = 4, 5


def has_frozen_cell(uses: Uses, signature: Signature | None) -> bool:
    starts = (_initial_states(node) for node in uses.nodes if kind(node) in CELLS)
    return _may_remember(signature) and any(each and not any(map(uses.sources, each)) for each in starts)


def with_cells(step: Step, signature: Signature | None, assumed: Collection[str]) -> Step:
    """Return the step with the states of each such operator that runs over the tokens. Rewires the nodes in place."""
    if not _may_remember(signature):
        return step
    cells = [node for node in step.nodes() if kind(node) in CELLS and _initial_states(node)]
    for node in cells:
        dependence, tokens, starts = Dependence.of(step), operand(node, 0), _initial_states(node)
        if tokens not in dependence.token or any(map(dependence.varies, starts)) or not is_static(tokens):
            continue
        # Over another axis, such as the bands of one frame, it starts afresh for each token. A signature shows that.
        may_carry_over = _is_over_time(node, step) or signature is None
        if may_carry_over and not any(largest_constant(each).name in assumed for each in starts):
            _require_steppable(node, step)
            step = _opened(node, step)
    return step


def later_layers(step: Step) -> list[State]:
    """Return the states of the operators that directly follow one of their kind. torch keeps those in one buffer."""
    cells = [state for state in step.states if state.is_cell]
    return [each for each in cells if kind(before_views(operand(each.write, 0)).producer()) == kind(each.write)]


def _may_remember(signature: Signature | None) -> bool:
    return signature is None or bool(signature.mutations or signature.attributes)


def _initial_states(node: ir.Node) -> Sequence[ir.Value]:
    """The initial states, if all are given."""
    count = 1 + (kind(node) == "LSTM")
    given = [value for index in range(count) if (value := optional(node, INITIAL + index)) is not None]
    return given if len(given) == count else []


def _is_over_time(node: ir.Node, step: Step) -> bool:
    """Whether the operator has a step for each token, or takes all of a row's tokens at another rate."""
    steps, rows, _ = dims(operand(node, 0))
    return steps == step.count or (step.count > 1 and rows == step.rows)


def _require_steppable(node: ir.Node, step: Step) -> None:
    if (direction := attribute(node, "direction", "forward")) != "forward" and _is_over_time(node, step):
        raise refusal(
            f"{describe(node)} has the direction '{direction}', so a token's result depends on later tokens",
            "Such a model cannot be run in steps: give the export the whole sequence in one call",
        )
    lengths, steps = optional(node, LENGTHS), dims(operand(node, 0))[0]
    runs_to_the_end = lengths is None or ((given := constant(lengths)) is not None and (given == steps).all())
    is_by_row = _is_over_time(node, step) and dims(operand(node, 0))[1] == step.rows
    if attribute(node, "layout", 0) or not runs_to_the_end or not is_by_row:
        raise refusal(
            f"{describe(node)} starts from a constant, and does not run once over all tokens of each row",
            unless_constant(largest_constant(_initial_states(node)[0]).name),
        )


def _initial(start: ir.Value, node: ir.Node) -> float:
    frozen = largest_constant(start)
    initial = None if frozen.const_value is None else uniform_value(frozen.const_value)
    if initial is None or any(not only_selects(each) for each in upstream([start])):
        raise refusal(
            f"{describe(node)} starts from '{frozen.name}', which holds data, perhaps from an example, or is changed",
            START_EMPTY,
        )
    return initial


def _opened(node: ir.Node, step: Step) -> Step:
    """The step with a copy of the operator that starts from pasts of [rows, hidden], and gives its final states."""
    starts, shapes = _initial_states(node), Shapes(step.opsets)
    pasts = [build.variable(dtype(start), dims(start)[1:]) for start in starts]
    opened = (build.reshape(past, dims(start)) for past, start in zip(pasts, starts, strict=True))
    inputs = [*node.inputs[:LENGTHS], None, *opened, *node.inputs[INITIAL + len(starts) :]]
    cell = ir.Node("", node.op_type, inputs, node.attributes.values(), num_outputs=1 + len(starts), name=node.name)
    shapes.infer(cell)
    copies = dict(zip(node.outputs, cell.outputs, strict=False))
    for old, new in copies.items():
        new.name = old.name or None
        build.replace(old, new)
    states = (
        State(
            Kind.RECURRENT,
            past,
            build.reshape(last, dims(past)),
            last,
            last,
            largest_constant(start),
            _initial(start, node),
        )
        for past, start, last in zip(pasts, starts, cell.outputs[1:], strict=True)
    )
    return replace(step.on(copies), states=(*step.states, *states))


def stored_histories(uses: Uses) -> Iterator[ir.Value]:
    """Yield each constant that is put before the tokens of a convolution."""
    for node in (node for node in uses.nodes if kind(node) == "Conv"):
        join = operand(node, 0).producer()
        if join and kind(join) == "Concat" and (first := before_views(operand(join, 0))).const_value is not None:
            yield first


def with_empty_starts(model: Model, uses: Uses) -> tuple[Model, list[str]]:
    """Return the model with zeros for each start that holds data, and a warning if one did.

    Tracing leaves its example there. A learned start looks the same, so a reference has to decide.
    """
    cells = (before_views(each) for node in uses.nodes if kind(node) in CELLS for each in _initial_states(node))
    starts = dict.fromkeys((*cells, *stored_histories(uses)))
    filled = [value for value in starts if value.const_value is not None and uniform_value(value.const_value) is None]
    if not filled:
        return model, []
    copies = build.clone(uses.nodes, {old: build.weight(zeros(dtype(old), dims(old)), old.name) for old in filled})
    warning = (
        f"{len(filled)} frozen states, such as '{filled[0].name}', held data, and the fixed file starts from zeros"
    )
    return replace(model, outputs=tuple(copies.get(value, value) for value in model.outputs)), [warning]
