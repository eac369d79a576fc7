"""Rewrite the other spellings of attention into the one form that a record has."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis.attention.probe import before_scaling
from onnx_cachefix.analysis.attention.view import Policy, Slots
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands, optional, upstream
from onnx_cachefix.graph.paths import behind, is_reshape, reached
from onnx_cachefix.graph.shapes import InvalidNode, Shapes
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.axes import Use
from onnx_cachefix.operators.table import ELEMENTWISE, operator
from onnx_cachefix.step.function import Dependence, Kind, State, Step
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.positions import telling_positions
from onnx_cachefix.step.uses import Uses

TURNS = 3


# Move a query's constant factor up to its product with the keys, where it becomes part of the layer's scale.
# before:  (x @ W + b) * c  ->  Reshape  ->  Transpose  ->  MatMul
# after:   x @ W + b  ->  Reshape  ->  Transpose  ->  * c  ->  MatMul
#
# The three projections of BART and Whisper are then alike, and can be packed.


def scale_queries_last(step: Step) -> None:
    """Works in place."""
    uses = Uses.of(step)
    for attention in uses.attentions:
        query = scaled = before_scaling(uses.keys_of(attention)[1])
        views: list[ir.Node] = []
        while (view := scaled.producer()) is not None and (is_reshape(view) or kind(view) == "Transpose"):
            views.insert(0, view)
            scaled = operand(view, 0)
        if not views or not is_static(query) or not is_static(scaled):
            continue
        source, scaling = before_scaling(scaled), scaled.producer()
        if scaling is None or source is scaled or source not in scaling.inputs:
            continue
        (factor,) = (value for value in operands(scaling) if value is not source)
        if dims(factor):
            continue
        moved = build.clone(views, {scaled: source})[query]
        result = build.op(kind(scaling), moved, factor)
        build.replace(query, build.typed(result, dtype(query), dims(query)))


# Turn attention over the filled part of a cache into attention over all of it, with a mask.
# Before: `softmax(query @ keys[begin:end].T) @ values[begin:end]`, whose shapes depend on the position.
# After: `softmax(where(begin <= slots < end, query @ keys.T, -inf)) @ values`.


def mask_instead_of_slicing(step: Step) -> None:
    """Rewrites the nodes in place. The shapes after one layer's slices may be unknown until those are gone."""
    while cuts := _cuts(step):
        nodes = step.nodes()
        softmaxes: dict[ir.Node, ir.Node] = {}
        for cut in cuts:
            after = reached(nodes, [cut.outputs[0]])
            readers = (node for node in nodes if kind(node) in ("Softmax", "MatMul") and node.outputs[0] in after)
            first = next(filter(_is_scored, readers), None)
            if first is None:
                raise Unsupported(cut, "cuts a cache at the position, outside attention")
            softmax = first if kind(first) == "Softmax" else _softmax_before(first)
            if _bounds(softmaxes.setdefault(softmax, cut), step) != _bounds(cut, step):
                raise Unsupported(cut, "cuts a cache at other slots than the rest of its layer")
        for softmax, cut in softmaxes.items():
            _count_all_slots(softmax, cut, step)
            _hide_outside(softmax, cut)
        for cut in cuts:
            build.replace(cut.outputs[0], operand(cut, 0))
        try:
            step.fold()
        except InvalidNode as problem:
            raise Unsupported(
                cuts[0], f"cuts a cache at the position, and more depends on that: {problem}"
            ) from problem


def _cuts(step: Step) -> list[ir.Node]:
    """The slices along one axis of a known shape whose length depends on the position."""
    position = Dependence.of(step).position
    moving = (node for node in step.nodes() if kind(node) == "Slice" and not position.isdisjoint(node.inputs[1:3]))
    return [n for n in moving if not is_static(n.outputs[0]) and is_static(operand(n, 0)) and _axis(n) is not None]


def _axis(cut: ir.Node) -> int | None:
    axes, steps = constant(optional(cut, 3)), constant(optional(cut, 4))
    has_unit_step = optional(cut, 4) is None or (steps is not None and steps.tolist() == [1])
    return int(axes[0]) if axes is not None and axes.size == 1 and has_unit_step else None


def _is_scored(node: ir.Node) -> bool:
    return kind(node) == "Softmax" or any(kind(each) == "Softmax" for each in _just_before(node))


def _just_before(product: ir.Node) -> list[ir.Node]:
    """The nodes between a product's left side and the products before it."""
    nodes = upstream([operand(product, 0)])
    return upstream([operand(product, 0)], {node.outputs[0] for node in nodes if kind(node) == "MatMul"})


def _softmax_before(product: ir.Node) -> ir.Node:
    return next(node for node in _just_before(product) if kind(node) == "Softmax")


def _bounds(cut: ir.Node, step: Step, others: Sequence[ir.Value] = ()) -> list[list[int]]:
    """The first slot and the end, or else two `others`, at each of the cache's positions."""
    region, count = step.region(others or [operand(cut, 1), operand(cut, 2)]), dims(operand(cut, 0))[_axis(cut) or 0]
    starts = np.unique(np.linspace(0, count - step.count, 64).astype(int)).tolist()
    return [[int(bound.item()) for bound in region(*step.controls_at(start))] for start in starts]


def _count_all_slots(softmax: ir.Node, cut: ir.Node, step: Step) -> None:
    """Give the layer's mask a count of all slots, in the place of one that ends where the cut does."""
    position = Dependence.of(step).position
    own = upstream([operand(softmax, 0)], {n.outputs[0] for n in step.nodes() if kind(n) == "MatMul"})
    for count in (n for n in own if kind(n) == "Range" and n.outputs[0] in position and not is_static(n.outputs[0])):
        counted = reached(own, count.outputs)
        after = [node for node in own if node.outputs[0] in counted and node is not count]
        is_by_slot = all(kind(node) in ELEMENTWISE | {"Cast", "Unsqueeze", "Identity"} for node in after)
        length = dims(operand(cut, 0))[_axis(cut) or 0]
        is_alike = _bounds(cut, step) == _bounds(cut, step, operands(count)[:2])
        if is_by_slot and is_alike and constant(count.inputs[2]) == 1:
            slots = build.literal(np.arange(length), dtype(count.outputs[0]))
            softmax.replace_input_with(0, build.clone(after, {count.outputs[0]: slots})[operand(softmax, 0)])


def _hide_outside(softmax: ir.Node, cut: ir.Node) -> None:
    scores, slots = operand(softmax, 0), build.literal(np.arange(dims(operand(cut, 0))[_axis(cut) or 0]))
    begin, end = (build.cast(operand(cut, index), INT64) for index in (1, 2))
    inside = op("And", op("GreaterOrEqual", slots, begin), op("Less", slots, end))
    softmax.replace_input_with(0, op("Where", inside, scores, build.literal(-np.inf, dtype(scores))))


# Drop the guard that blanks the result of a token for which a mask input shows no slot. Only padding is such a token.
# Before: `Where(ReduceSum(Cast(mask)) < 1, 0, attended)`. After: `attended`.


def without_empty_row_guards(step: Step) -> None:
    """Rewrites the nodes in place."""
    masks = {each.value for each in step.with_roles([Role.BOOL_MASK]) if each.value.dtype == ir.DataType.BOOL}
    for node in (node for node in step.nodes() if kind(node) == "Where" and masks):
        test, total, kept = (
            _behind(operand(node, 0), "Less"),
            _behind(operand(node, 0), "Less", "ReduceSum"),
            operand(node, 2),
        )
        if test is None or total is None or _unchanged(operand(total, 0)) not in masks or not is_static(kept):
            continue
        least, summed, mask = constant(test.inputs[1]), operand(total, 0), _unchanged(operand(total, 0))
        is_over_slots = operator(total).axes(total).axes_used(0, Use.MIXED) == [len(dims(summed)) - 1]
        is_guard = least is not None and (least <= 1).all() and is_over_slots and dims(summed)[-1] == dims(mask)[-1]
        if is_guard and kept.shape == node.outputs[0].shape and node.outputs[0] not in step.outputs:
            build.replace(node.outputs[0], kept)


# Write sinks that are spelled with a log-sum-exp as one more logit, which is the form that a record has.
# Before: `(softmax(scores) @ values) * sigmoid(logsumexp(scores) - sinks)`.
# After: `softmax(concat(scores, sinks))[..., :-1] @ values`.


def sinks_as_logits(step: Step) -> None:
    """Rewrites the nodes in place."""
    nodes = step.nodes()
    if not any(kind(node) == "ReduceLogSumExp" for node in nodes):
        return
    dependence, shapes = Dependence.of(step), Shapes(step.opsets)
    for node in (node for node in nodes if kind(node) == "Mul" and all(map(is_static, operands(node)))):
        for mixed, gate in (operands(node), operands(node)[::-1]):
            softmax = _behind(mixed, "MatMul", "Softmax")
            shifted, total = _behind(gate, "Sigmoid", "Sub"), _behind(gate, "Sigmoid", "Sub", "ReduceLogSumExp")
            if softmax is None or shifted is None or total is None or dependence.varies(sinks := operand(shifted, 1)):
                continue
            scores = operand(softmax, 0)
            column = (*dims(scores)[:-1], 1)
            is_one_for_each_row = dims(gate) == column == (*dims(mixed)[:-1], 1) and size(shifted.outputs[0]) == size(
                gate
            )
            is_their_total = is_one_for_each_row and _over_last_axis(total, softmax)
            if is_their_total and _unchanged(operand(total, 0)) is _unchanged(scores):
                logits = build.cast(shapes.op("Expand", sinks, dims(shifted.outputs[0])), dtype(scores))
                weights = shapes.op(
                    "Softmax", shapes.op("Concat", scores, build.reshape(logits, column), axis=-1), axis=-1
                )
                build.replace(softmax.outputs[0], shapes.op("Slice", weights, [0], [-1], [-1]))
                build.replace(node.outputs[0], build.cast(mixed, dtype(node.outputs[0])))


def _unchanged(value: ir.Value) -> ir.Value:
    return behind(value, lambda node: is_reshape(node) or kind(node) == "Cast")[-1]


def _behind(value: ir.Value, *operators: str) -> ir.Node | None:
    """The last of `operators`, if they lie one behind the other on the first inputs that lead to `value`."""
    node = None
    for name in operators:
        node = _unchanged(value).producer()
        if node is None or kind(node) != name:
            return None
        value = operand(node, 0)
    return node


def _over_last_axis(total: ir.Node, softmax: ir.Node) -> bool:
    axes, last = constant(total.inputs[1]) if len(total.inputs) > 1 else None, (-1, len(dims(operand(softmax, 0))) - 1)
    is_alike = dims(operand(total, 0)) == dims(operand(softmax, 0))
    is_last = axes is not None and axes.size == 1 and axes.item() in last
    return is_alike and is_last and attribute(softmax, "axis", -1) in last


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
