"""Pair each input with the output that continues it, and say what a call does between the two."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, optional, read_by, upstream
from onnx_cachefix.graph.paths import behind, leaves, reached
from onnx_cachefix.graph.read import BASE_OPSET, Model
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import constant, declared_shape, sizes_of
from onnx_cachefix.operators.table import MOVES, PRODUCTS, passed_on
from onnx_cachefix.step.function import Kind, State
from onnx_cachefix.step.positions import FARTHEST
from onnx_cachefix.step.uses import Uses, data_operands


@dataclass(frozen=True)
class Past:
    """An input after which a call puts its own tokens."""

    value: ir.Value
    present: ir.Value
    # The first Concat that does so.
    join: ir.Node
    # The axis of its tokens, or None if no size of it is free.
    axis: int | None
    # A node that drops the oldest tokens from the present.
    cut: ir.Node | None = None
    # How many tokens that leaves, if the graph shows it.
    kept: int | None = None
    # Whether the present holds only the call's own tokens, which the caller adds to the past.
    is_kept_by_caller: bool = False
    # The mask that hides its padding, if it has a fixed length.
    mask: ir.Value | None = None


def find_pasts(model: Model) -> list[Past]:
    """The pasts, in the order of the inputs, if attention reads any."""
    uses = Uses(model.inputs, model.outputs)
    candidates = (value for value in model.inputs if value.dtype in FLOATS and len(value.shape or ()) > 2)
    # For each value that is only moved from a candidate: which, and by which Concat it was extended.
    moved: dict[ir.Value, tuple[ir.Value, ir.Node | None]] = {value: (value, None) for value in candidates}
    joins: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in uses.nodes:
        source = optional(node, 0) if kind(node) in MOVES else None
        if source is not None and source in moved:
            value, join = moved[source]
            if join is None and kind(node) == "Concat":
                joins[value].append(join := node)
            moved.update(dict.fromkeys(node.outputs, (value, join)))
    joined = {value for value, (_, join) in moved.items() if join}
    found = {
        value: _with_cut(Past(value, output, join, _axis(value, join)), joins[value], joined, model)
        for output, (value, join) in ((each, moved[each]) for each in model.outputs if each in moved)
        if join is not None
    }
    sides = [[uses.sources(side) for side in uses.keys_of(node)] for node in uses.attentions]
    if not any(past.axis is not None for past in found.values()):
        kept = _kept_by_caller({value: own[0] for value, own in joins.items() if value not in found}, model, moved)
        found |= kept if any(not (keys - queries).isdisjoint(kept) for keys, queries in sides) else {}
    if all(keys.isdisjoint(found) for keys, _ in sides):
        return []
    pasts = [found[value] for value in model.inputs if value in found]
    return pasts if any(past.axis is not None for past in pasts) else [_padded(past, uses) for past in pasts]


def _axis(past: ir.Value, join: ir.Node) -> int | None:
    free = [axis for axis, dim in enumerate(declared_shape(past)) if not isinstance(dim, int)]
    if join.inputs[0] is past:
        return axis if (axis := attribute(join, "axis") % len(declared_shape(past))) in free else None
    return max(free, default=0) or None


def _moved_into(output: ir.Value) -> list[ir.Value]:
    """`output`, and each value whose elements are only moved on their way into it, the nearest first."""
    found = [output]
    for value in found:
        if (node := value.producer()) is not None and kind(node) in MOVES:
            found += [each for each in passed_on(node) if each not in found]
    return found


def _with_cut(past: Past, joins: Sequence[ir.Node], joined: Collection[ir.Value], model: Model) -> Past:
    nodes = [node for value in _moved_into(past.present) if (node := value.producer())]
    slices = (node for node in nodes if kind(node) == "Slice" and operand(node, 0) in joined)
    cuts = [node for node in slices if _numbers(optional(node, 1), model) != [0] * _count(optional(node, 1))]
    if not cuts:
        return past
    tails = {_before_copies(operand(node, 0)).producer(): _tail(node, past, model) for node in cuts}
    is_even = len(tails) == len(cuts) and tails.keys() == set(joins) and len(set(tails.values())) == 1
    kept = tails[joins[0]] if is_even else None
    if kept == 1 and (past.axis is not None or declared_shape(past.value)[_joined_axis(past)] != 1):
        return replace(past, is_kept_by_caller=True)
    return replace(past, cut=cuts[0], kept=kept)


def _joined_axis(past: Past) -> int:
    """It is that of the past itself only if the join reads no view of it."""
    axis: int = attribute(past.join, "axis") % len(declared_shape(past.value))
    return axis


def _count(value: ir.Value | None) -> int:
    array = constant(value)
    return 1 if array is None else array.size


def _numbers(value: ir.Value | None, model: Model) -> list[int] | None:
    """Those of a value that no input decides."""
    if value is None or leaves(value):
        return None
    array = constant(value)
    return [int(each) for each in (Region([], [value], model.opsets)()[0] if array is None else array).ravel()]


def _tail(cut: ir.Node, past: Past, model: Model) -> int | None:
    """How many tokens a Slice leaves of a join, if they are the latest. A call is taken to add one."""
    join = _before_copies(operand(cut, 0)).producer()
    starts, ends, axes, steps = (_numbers(optional(cut, index), model) for index in range(1, 5))
    if join is None or kind(join) != "Concat" or not (starts and ends and axes) or len(starts) > 1:
        return None
    sizes, axis = sizes_of(past.value if operand(join, 0).shape is None else operand(join, 0)), attribute(join, "axis")
    if not sizes or (axes[0] - axis) % len(sizes) or (optional(cut, 4) is not None and steps != [1]):
        return None
    if (length := sizes[axis]) is None:
        return -starts[0] if starts[0] < 0 and ends[0] >= FARTHEST else None
    return {-1: 1, length: 1, 1: length, -length: length}.get(starts[0]) if ends[0] > length else None


def _before_copies(value: ir.Value) -> ir.Value:
    return behind(value, lambda node: kind(node) == "Identity")[-1]


def _kept_by_caller(joins: dict[ir.Value, ir.Node], model: Model, old: Collection[ir.Value]) -> dict[ir.Value, Past]:
    """The pasts whose new tokens alone come back. Keys and values may be cut from one tensor, so the nearest counts."""
    holding = {output: _moved_into(output) for output in model.outputs[1:] if joins and output not in old}
    found = {}
    for value, join in joins.items():
        alike = [output for output in holding if _are_alike(value, output, but_for=1)]
        for new in _moved_into(operands(join)[-1]):
            if outputs := [output for output in alike if new in holding[output]]:
                if len(outputs) == 1:
                    found[value] = Past(value, outputs[0], join, _axis(value, join), is_kept_by_caller=True)
                break
    return found if len({past.present for past in found.values()}) == len(found) else {}


def _are_alike(value: ir.Value, output: ir.Value, but_for: int = 0) -> bool:
    """Whether the two may have one type and, but for so many axes, one shape."""
    own, other = sizes_of(value) or [], sizes_of(output)
    if other is None or value.dtype != output.dtype or len(own) != len(other):
        return other is None and value.dtype == output.dtype
    return sum(a != b for a, b in zip(own, other, strict=True) if a and b) <= but_for


def _padded(past: Past, uses: Uses) -> Past:
    """The past with its mask and its axis, if a mask has a place for each of its slots and for one token."""
    shape = declared_shape(past.value)
    axes = [_joined_axis(past)] if past.join.inputs[0] is past.value else range(len(shape))
    for mask in uses.inputs:
        *rows, slots = declared_shape(mask) or [0]
        fitting = [axis for axis in axes if rows and isinstance(slots, int) and shape[axis] == slots - 1]
        if len(fitting) == 1 and uses.attentions_masked_by(mask):
            return replace(past, axis=fitting[0], mask=mask)
    return past


def history(past: Past) -> State | None:
    """The state for a past of a fixed length, if a call does nothing with it but shift its own tokens in."""
    readers = [node for node in past.value.consumers() if past.value in data_operands(node)]
    is_shifted = past.kept is not None and _before_copies(past.present).producer() is past.cut
    if not is_shifted or set(readers) != {past.join} or len(past.join.inputs) != 2:
        return None
    window = past.join.outputs[0]
    return State(Kind.HISTORY, past.value, past.present, window, operand(past.join, 1), past.value)


def is_tail(present: ir.Value) -> bool:
    """Whether a history's next value is the end of its join, however many tokens a call has."""
    cut = _before_copies(present).producer()
    assert cut is not None
    starts, ends = (Region([], [operand(cut, index)], {"": BASE_OPSET})()[0] for index in (1, 2))
    return bool(starts.item() < 0 and ends.item() >= FARTHEST)


def find_recurrences(inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], uses: Uses) -> list[State]:
    """Those of `inputs` that have one size and come back changed, each with the one output that can continue it.

    No weights lie between the two, and the second axis is no token's: a condition and a hidden state are no pair.
    """

    def keeps(node: ir.Node) -> bool:
        is_weighted = kind(node) in PRODUCTS and not all(map(uses.sources, operands(node)))
        return bool(data_operands(node)) and not is_weighted

    choices = {}
    for value in (each for each in inputs if each.dtype in FLOATS):
        if len(sizes := sizes_of(value) or []) > 2 and None not in sizes[1:] and sizes[1] != 1:
            carried = reached(uses.nodes, [value], keeps)
            choices[value] = {output for output in outputs if output in carried and _are_alike(value, output)}
    found = {}
    # An output may depend on the states of earlier layers too, so the last layer's is the first to be certain.
    while certain := next((each for each, own in choices.items() if len(own) == 1), None):
        (found[certain],) = choices.pop(certain)
        choices = {value: own - {found[certain]} for value, own in choices.items()}
    return [State.fed_back(value, found[value]) for value in inputs if value in found]


def without_idle_pairs(model: Model) -> Model:
    """The model without the inputs that only come back as they are, and without those outputs."""
    copies = {output: _before_copies(output) for output in model.outputs[1:]}
    others = [output for output in model.outputs if copies.get(output) not in model.inputs]
    idle = set(model.inputs).intersection(copies.values()).difference(read_by(upstream(others)))
    return replace(
        model,
        inputs=tuple(value for value in model.inputs if value not in idle),
        outputs=tuple(output for output in model.outputs if copies.get(output) not in idle),
    )
