"""Pair each input with the output that continues it, and say what a call does between the two."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, optional, read_by, upstream
from onnx_cachefix.graph.paths import behind, leaves, reached
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS, INT64
from onnx_cachefix.graph.values import constant, declared_shape, sizes_of
from onnx_cachefix.operators.table import MOVES, PRODUCTS, passed_on
from onnx_cachefix.options import BASE_OPSET
from onnx_cachefix.step.function import Kind, State, Step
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


def find_pasts(model: Model, *, must_be_attended: bool = True) -> list[Past]:
    """The pasts, in the order of the inputs. By default none, unless attention reads some."""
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
        value: _past(value, output, join, model)
        for output, (value, join) in ((each, moved[each]) for each in model.outputs if each in moved)
        if join is not None
    }
    sides = [[uses.sources(side) for side in uses.keys_of(node)] for node in uses.attentions]
    if not any(past.axis is not None for past in found.values()):
        kept = _kept_by_caller({value: own[0] for value, own in joins.items() if value not in found}, model, moved)
        found |= kept if any(not (keys - queries).isdisjoint(kept) for keys, queries in sides) else {}
    if must_be_attended and all(keys.isdisjoint(found) for keys, _ in sides):
        return []
    pasts = [found[value] for value in model.inputs if value in found]
    pasts = pasts if any(past.axis is not None for past in pasts) else [_padded(past, uses) for past in pasts]
    return [_with_cut(past, joins[past.value], joined, model) for past in pasts]


def _past(value: ir.Value, present: ir.Value, join: ir.Node, model: Model) -> Past:
    """The past with the axis of its tokens. Behind a view that is a guess, which the study confirms or refuses."""
    shape, later = declared_shape(value), declared_shape(present)
    free = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
    if join.inputs[0] is value:
        return Past(value, present, join, axis if (axis := attribute(join, "axis") % len(shape)) in free else None)
    rows = {dims[0] for dims in map(declared_shape, model.inputs) if len(dims) == 2 and isinstance(dims[0], str)}
    free = [] if rows and free == [0] else [axis for axis in free if shape[axis] not in rows]
    return Past(value, present, join, max(free, key=lambda axis: (shape[axis] not in later, axis), default=None))


def _moved_into(output: ir.Value) -> list[ir.Value]:
    """`output`, and each value whose elements are only moved on their way into it, the nearest first."""
    found = [output]
    for value in found:
        if (node := value.producer()) is not None and kind(node) in MOVES:
            found += [each for each in passed_on(node) if each not in found]
    return found


def _with_cut(past: Past, joins: Sequence[ir.Node], joined: Collection[ir.Value], model: Model) -> Past:
    nodes = (node for value in _moved_into(past.present) if (node := value.producer()))
    cuts = [node for node in nodes if operand(node, 0) in joined and _may_drop_tokens(node, joins, model)]
    if not cuts:
        return past
    length = _length(past)
    tails = {_join_before(node): _tail(node, length, model) for node in cuts}
    is_even = len(tails) == len(cuts) and tails.keys() == set(joins) and len(set(tails.values())) == 1
    kept = tails[joins[0]] if is_even and length is not None else None
    if kept == 1 and length != 1:
        return replace(past, is_kept_by_caller=True)
    return replace(past, cut=cuts[0], kept=kept)


def _length(past: Past) -> int | str | None:
    """The size or the symbol of the axis along which a past is joined, if the graph shows which that is."""
    axis = attribute(past.join, "axis") if past.join.inputs[0] is past.value else past.axis
    return None if axis is None else declared_shape(past.value)[axis]


def _join_before(node: ir.Node) -> ir.Node | None:
    join = before_copies(operand(node, 0)).producer()
    return join if kind(join) == "Concat" else None


def _is_along(join: ir.Node | None, axis: int) -> bool:
    """Whether the join is known to be along that axis."""
    if join is None:
        return False
    rank = max(len(value.shape or ()) for value in (*operands(join), *join.outputs))
    return attribute(join, "axis") in (axis, axis - rank, axis + rank)


def _may_drop_tokens(node: ir.Node, joins: Collection[ir.Node], model: Model) -> bool:
    join = _join_before(node) if _join_before(node) in joins else None
    if kind(node) != "Slice":
        return kind(node) in ("Gather", "Split") and _is_along(join, attribute(node, "axis", 0))
    starts, ends, axes = (_numbers(optional(node, index), model) for index in range(1, 4))
    ends_early = (end < FARTHEST and _is_along(join, axis) for end, axis in zip(ends or (), axes or (), strict=False))
    return starts is None or any(starts) or any(ends_early)


def _numbers(value: ir.Value | None, model: Model) -> list[int] | None:
    """Those of a value that no input decides."""
    if value is None or leaves(value):
        return None
    array = constant(value)
    return [int(each) for each in (Region([], [value], model.opsets)()[0] if array is None else array).ravel()]


def _tail(cut: ir.Node, length: int | str | None, model: Model) -> int | None:
    """How many tokens a node leaves of a join, if they are the latest. A call is taken to add one to `length`."""
    starts, ends, axes, steps = (_numbers(optional(cut, index), model) for index in range(1, 5))
    if kind(cut) != "Slice" or not (starts and ends and axes) or len(starts) > 1:
        return None
    if not _is_along(_join_before(cut), axes[0]) or (optional(cut, 4) is not None and steps != [1]):
        return None
    if not isinstance(length, int):
        return -starts[0] if starts[0] < 0 and ends[0] >= FARTHEST else None
    return {-1: 1, length: 1, 1: length, -length: length}.get(starts[0]) if ends[0] > length else None


def before_copies(value: ir.Value) -> ir.Value:
    return behind(value, lambda node: kind(node) == "Identity")[-1]


def _kept_by_caller(joins: dict[ir.Value, ir.Node], model: Model, old: Collection[ir.Value]) -> dict[ir.Value, Past]:
    """The pasts whose new tokens alone come back. Keys and values may be cut from one tensor, so the nearest counts."""
    holding = {output: _moved_into(output) for output in model.outputs[1:] if joins and output not in old}
    found = {}
    for value, join in joins.items():
        alike = [output for output in holding if are_alike(value, output, but_for=1)]
        for new in _moved_into(operands(join)[-1]):
            if outputs := [output for output in alike if new in holding[output]]:
                if len(outputs) == 1:
                    found[value] = replace(_past(value, outputs[0], join, model), is_kept_by_caller=True)
                break
    return found if len({past.present for past in found.values()}) == len(found) else {}


def are_alike(value: ir.Value, output: ir.Value, but_for: int = 0) -> bool:
    """Whether the two may have one type and, but for so many axes, one shape."""
    own, other = sizes_of(value) or [], sizes_of(output)
    if other is None or value.dtype != output.dtype or len(own) != len(other):
        return other is None and value.dtype == output.dtype
    return sum(a != b for a, b in zip(own, other, strict=True) if a and b) <= but_for


def _padded(past: Past, uses: Uses) -> Past:
    """The past with its mask and its axis, if a mask has a place for each of its slots and for one token."""
    shape = declared_shape(past.value)
    axes = [attribute(past.join, "axis") % len(shape)] if past.join.inputs[0] is past.value else range(len(shape))
    for mask in uses.inputs:
        *rows, slots = declared_shape(mask) or [0]
        fitting = [axis for axis in axes if rows and isinstance(slots, int) and shape[axis] == slots - 1]
        if len(fitting) == 1 and uses.attentions_masked_by(mask):
            return replace(past, axis=fitting[0], mask=mask)
    return past


def with_history_lengths(model: Model) -> Model:
    """The model with a number for each symbolic length of a history: as far as its convolution looks back."""
    lengths: dict[object, int] = {}
    pasts = find_pasts(model, must_be_attended=False)
    for past in (past for past in pasts if past.cut and past.join.inputs[0] is past.value):
        views = reached(upstream(model.outputs), past.join.outputs, lambda node: kind(node) in ("Cast", "Identity"))
        for node in (node for view in views for node in view.consumers() if kind(node) == "Conv"):
            taps = (sizes_of(operand(node, 1)) or [None])[-1]
            if (
                past.axis == 2 == len(declared_shape(past.value)) - 1
                and taps
                and node.inputs[0] in views
                and not any(attribute(node, "pads", ()))
            ):
                symbol, reach = declared_shape(past.value)[2], (taps - 1) * attribute(node, "dilations", [1])[0]
                lengths[symbol] = max(reach, lengths.get(symbol, 1))
    if not lengths:
        return model
    copy = Step.without_roles(model).copy()
    for value in (each.value for each in copy.inputs if not lengths.keys().isdisjoint(each.shape)):
        value.shape = ir.Shape([lengths.get(dim, dim) for dim in declared_shape(value)])
        for node in (node for node in value.consumers() if kind(node) == "Shape"):
            sizes = declared_shape(value)[attribute(node, "start", 0) : attribute(node, "end")]
            if all(isinstance(each, int) for each in sizes):
                build.replace(node.outputs[0], build.literal(sizes, INT64))
    return replace(model, inputs=tuple(each.value for each in copy.inputs), outputs=copy.outputs)


def history(past: Past, uses: Uses) -> State | None:
    """The state for a past of a fixed length, if a call does nothing with it but shift its own tokens in."""
    readers = [node for node in uses.nodes if past.value in data_operands(node)]
    is_shifted = past.kept is not None and before_copies(past.present).producer() is past.cut
    if not is_shifted or set(readers) != {past.join} or len(past.join.inputs) != 2:
        return None
    window = past.join.outputs[0]
    return State(Kind.HISTORY, past.value, past.present, window, operand(past.join, 1), past.value)


def _is_tail(present: ir.Value) -> bool:
    """Whether a history's next value is the end of its join, however many tokens a call has."""
    cut = before_copies(present).producer()
    assert cut is not None
    starts, ends = (Region([], [operand(cut, index)], {"": BASE_OPSET})()[0] for index in (1, 2))
    return bool(starts.item() < 0 and ends.item() >= FARTHEST)


def require_single_tokens(states: Sequence[State]) -> None:
    """Refuse a recurrence, or a history that is cut from its start, in an export that takes several tokens."""
    for state in states:
        if state.kind is Kind.RECURRENT or not _is_tail(state.next):
            name = state.past.name
            raise refusal(
                f"The graph does not show that several tokens change the state '{name}' as they do one by one",
                "Export it again for one token in each call",
            )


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
            choices[value] = {output for output in outputs if output in carried and are_alike(value, output)}
    found = {}
    # An output may depend on the states of earlier layers too, so the last layer's is the first to be certain.
    while certain := next((each for each, own in choices.items() if len(own) == 1), None):
        (found[certain],) = choices.pop(certain)
        choices = {value: own - {found[certain]} for value, own in choices.items()}
    return [State.fed_back(value, found[value]) for value in inputs if value in found]


def without_idle_pairs(model: Model) -> Model:
    """The model without the inputs that only come back, as they are or counted up, and without those outputs."""
    uses = Uses(model.inputs, model.outputs)

    def origin(output: ir.Value) -> ir.Value:
        counts = output.dtype not in FLOATS and len(uses.sources(output)) == 1
        return behind(output, lambda node: kind(node) == "Identity" or (counts and kind(node) == "Add"))[-1]

    copies = {output: origin(output) for output in model.outputs[1:]}
    others = [output for output in model.outputs if copies.get(output) not in model.inputs]
    idle = set(model.inputs).intersection(copies.values()).difference(read_by(upstream(others)))
    return replace(
        model,
        inputs=tuple(value for value in model.inputs if value not in idle),
        outputs=tuple(output for output in model.outputs if copies.get(output) not in idle),
    )
