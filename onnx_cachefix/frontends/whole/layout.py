"""How a pick moves up through the operators that make, move or repeat elements."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.whole.picks import ALL, Index, Pick, Picks, along, on_axis, picked_dims, reshaped
from onnx_cachefix.frontends.whole.reader import MIXES, Reader, Rule
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import RESHAPES, Unsupported, attribute, operand, operands, optional
from onnx_cachefix.graph.paths import leaves
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import constant, dims, dtype, integers, size

# The size of an axis, as the slope and the intercept of a line in the text's last position.
Extent = tuple[int, int]
# A part of a join: its size along the joined axis, and how to read it there.
Piece = tuple[Extent, Callable[[Index], ir.Value]]


def shape(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value:
    source = operand(node, 0)
    extents = [reader.extent(source, axis) for axis in range(len(dims(source)))]
    slopes, intercepts = np.array(extents[attribute(node, "start", 0) : attribute(node, "end")]).reshape(-1, 2).T
    return reader.from_table(reader.algebra.from_line(slopes.copy(), intercepts.copy()), picks)


def size_(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value:
    source = operand(node, 0)
    extents = (_value_of(reader, reader.extent(source, axis)) for axis in range(len(dims(source))))
    return reader.op("ReduceProd", reader.op("Concat", *extents, axis=0), keepdims=0)


def reshape(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value:
    source, result = operand(node, 0), node.outputs[0]
    for target in operands(node)[1:]:
        reader.steady(node, target)
    part = reader.part_for(node, source, reshaped(node, picks, result, source))
    return reader.algebra.simplified(build.reshape(part, picked_dims(result, picks)))


def expand(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value:
    reader.steady(node, operand(node, 1))
    part = reader.part_for(node, operand(node, 0), reader.picks_of_inputs(node, picks)[0])
    return _expanded(reader, part, picked_dims(node.outputs[0], picks))


def tile(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value:
    source, own = operand(node, 0), reader.picks_of_inputs(node, picks)[0]
    reader.steady(node, operand(node, 1))
    if any(on_axis(own, pick.axis) is None and dims(source)[pick.axis] > 1 for pick in picks):
        raise Unsupported(node, MIXES)
    part = reader.part_for(node, source, own)
    return reader.op("Tile", part, np.floor_divide(picked_dims(node.outputs[0], picks), dims(part)))


def constant_of_shape(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value:
    reader.steady(node, operand(node, 0))
    return reader.clone(node, picks, {0: build.literal(picked_dims(node.outputs[0], picks), INT64)})[0]


def range_(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value:
    result = node.outputs[0]
    reader.steady(node, operand(node, 1))
    counts = build.cast(_places(reader, node, result, 0, picks), dtype(result))
    start, delta = (reader.read(operand(node, index)) for index in (0, 2))
    counts = counts if constant(delta) == 1 else reader.op("Mul", counts, delta)
    return counts if constant(start) == 0 else reader.op("Add", counts, start)


def trilu(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value:
    result, rank, diagonal = node.outputs[0], len(dims(node.outputs[0])), optional(node, 1)
    rows, columns = (_places(reader, node, result, axis, picks) for axis in (rank - 2, rank - 1))
    edge = build.reshape(rows, (size(rows), 1))
    edge = edge if diagonal is None else reader.op("Add", edge, reader.read(diagonal))
    kept = reader.op("GreaterOrEqual" if attribute(node, "upper", 1) else "LessOrEqual", columns, edge)
    return choose(reader, kept, reader.part_for(node, operand(node, 0), picks), build.literal(0, dtype(result)))


def slice_(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value | None:
    source, result = operand(node, 0), node.outputs[0]
    starts, ends = integers(node, 1) or [], integers(node, 2) or []
    axes = [axis % len(dims(source)) for axis in integers(node, 3) or range(len(starts))]
    own, kept = set(picks), []
    for number, (axis, step) in enumerate(zip(axes, integers(node, 4) or [1] * len(axes), strict=True)):
        pick = on_axis(picks, axis)
        bounds = [reader.op("Gather", build.cast(reader.read(operand(node, n)), INT64), [number]) for n in (1, 2)]
        if pick is None and not reader.spans(source, axis) and all(each.const_value for each in bounds):
            kept.append((starts[number], ends[number], axis, step))
            continue
        if step != 1:
            raise Unsupported(node, MIXES)
        start = _start(reader, node, axis, bounds)
        if constant(start) != 0 or dims(source)[axis] != dims(result)[axis]:
            if pick is not None and not pick.is_whole_axis_of(result):
                raise Unsupported(node, MIXES)
            index = Index(build.literal(np.arange(dims(result)[axis]))) if pick is None else pick.index
            own = {each for each in own if each.axis != axis} | {_moved(reader, source, axis, index, start)}
    part = reader.part_for(node, source, frozenset(own))
    return reader.op("Slice", part, *zip(*kept, strict=True)) if kept else part


def _start(reader: Reader, node: ir.Node, axis: int, bounds: Sequence[ir.Value]) -> ir.Value:
    """Where a slice begins, if it is as long at every length as the study shows. A table is taken to have no end."""
    op, source = reader.op, operand(node, 0)
    extent = _value_of(reader, reader.extent(source, axis))

    def place(bound: ir.Value) -> ir.Value:
        counted = op("Where", op("Less", bound, [0]), op("Add", bound, extent), bound)
        is_past_table = bound.const_value is None and not reader.study.growth(source)[axis]
        return counted if is_past_table else op("Max", op("Min", counted, extent), [0])

    start, end = map(place, bounds)
    line = reader.algebra.line(op("Sub", end, start), reader.study.length - 1)
    if line is None or tuple(int(each.item()) for each in line) != reader.extent(node.outputs[0], axis):
        raise Unsupported(node, "cuts the text short from some length on")
    return start


def _moved(reader: Reader, source: ir.Value, axis: int, index: Index, start: ir.Value) -> Pick:
    """The pick of `source` at `index + start`."""
    if (offset := constant(start)) is not None:
        return along(source, axis, index + int(offset.item()))
    places = reader.op("Add", reader.algebra.value_of(index), start)
    return along(source, axis, reader.algebra.resolved(places)[0] if size(places) == 1 else Index(places))


def _clamped(reader: Reader, source: ir.Value, axis: int, index: Index) -> Pick:
    return along(source, axis, Index(reader.algebra.clamped(index, dims(source)[axis])))


def concat(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value | None:
    axis = attribute(node, "axis") % len(dims(node.outputs[0]))
    if (pick := on_axis(picks, axis)) is None:
        return None
    parts = [value for value in operands(node) if size(value)]
    prefix, extents = reader.algebra.prefix_of(pick.index), [reader.extent(value, axis) for value in parts]
    if extents == [(0, prefix), (1, 1)] and len(picks) == 1 and not reader.given.is_data(parts[0]):
        slots = reader.part_for(node, parts[1], frozenset([along(parts[1], axis, Index(reader.algebra.slots))]))
        learned = reader.part_for(node, parts[0], ALL)
        if reader.given.is_data(parts[1]):
            _require_learned(reader, node, learned, axis)
        return reader.op("Concat", learned, slots, axis=axis)
    pieces = [(reader.extent(value, axis), partial(_piece, reader, node, value, picks, axis)) for value in parts]
    return _joined(reader, node, picks, axis, pieces)


def _require_learned(reader: Reader, join: ir.Node, keys: ir.Value, axis: int) -> None:
    """What is given, or blank, is rather a past, or a cache that the export has frozen."""
    if not leaves(keys):
        (array,) = Region([], [keys], reader.study.step.opsets)()
        if all(each.any() for each in np.moveaxis(array, axis, 0)):
            return
    raise Unsupported(join, "puts keys or values before the text's that may be a cache")


def pad(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value:
    source, rank = operand(node, 0), len(dims(node.outputs[0]))
    slopes, amounts = reader.steady(node, operand(node, 1))
    margins = np.zeros((2, 2, rank), np.int64)
    margins[:, :, integers(node, 3) or slice(None)] = np.reshape([slopes, amounts], (2, 2, -1))
    padded = [axis for axis in range(rank) if margins[..., axis].any()]
    picked = [axis for axis in padded if on_axis(picks, axis) is not None]
    if not picked and not slopes.any():
        return reader.clone(node, picks, {1: build.literal(amounts)})[0]
    if len(padded) > 1 or not picked or attribute(node, "mode", "constant") != "constant":
        raise Unsupported(node, MIXES)
    axis, given = picked[0], optional(node, 2)
    filler = build.literal(0, dtype(source)) if given is None else reader.read(given)
    before, after = ((int(slope), int(amount)) for slope, amount in margins[..., axis].T)
    # A negative margin cuts.
    inner = (reader.extent(source, axis), partial(_piece, reader, node, source, picks, axis))
    pieces: list[Piece] = [(before, lambda _: filler), inner, (after, lambda _: filler)]
    return _joined(reader, node, picks, axis, pieces if max(after) > 0 else pieces[:-1])


def _piece(reader: Reader, node: ir.Node, value: ir.Value, picks: Picks, axis: int, index: Index) -> ir.Value:
    """A part of a join. It is read at places that belong to other parts too, where a table must not fail."""
    is_table = not reader.spans(value, axis)
    pick = _clamped(reader, value, axis, index) if is_table else along(value, axis, index)
    return reader.part_for(node, value, frozenset({each for each in picks if each.axis != axis} | {pick}))


def _joined(reader: Reader, node: ir.Node, picks: Picks, axis: int, pieces: Sequence[Piece]) -> ir.Value:
    """For each picked place, the element of the piece in which it lies."""
    pick, result = on_axis(picks, axis), node.outputs[0]
    if pick is None or not pick.is_whole_axis_of(result):
        raise Unsupported(node, MIXES)
    start, options = (0, 0), []
    for number, (extent, read) in enumerate(pieces, start=1):
        end = (start[0] + extent[0], start[1] + extent[1])
        is_inside = True if number == len(pieces) else max(extent) > 0 and _is_before(reader, pick.index, end)
        if is_inside is not False:
            places = reader.algebra.value_of(pick.index)
            moved = Index(reader.op("Sub", places, _value_of(reader, start))) if start[0] else pick.index + -start[1]
            options.append((is_inside, read(moved)))
        if is_inside is True:
            break
        start = end
    joined = options.pop()[1]
    for is_inside, part in reversed(options):
        assert isinstance(is_inside, ir.Value)
        joined = choose(reader, reader.algebra.along(is_inside, result, axis), part, joined)
    return _expanded(reader, joined, picked_dims(result, picks))


def _is_before(reader: Reader, index: Index, end: Extent) -> ir.Value | bool:
    """Whether each of `index` lies before `end`, as one answer if that is known now."""
    algebra, (slope, intercept) = reader.algebra, end
    if index.base in (algebra.position, algebra.slots):  # these lie between 0 and the last position
        if (not slope and index.offset >= intercept) or (slope and index.offset < intercept):
            return bool(slope)
        if reader.study.is_fixed and reader.study.length + index.offset <= intercept:
            return True
    is_before = reader.op("Less", algebra.value_of(index), _value_of(reader, end))
    known = constant(is_before)
    return bool(known.all()) if known is not None and known.all() == known.any() else is_before


def _value_of(reader: Reader, extent: Extent) -> ir.Value:
    return reader.algebra.from_line(np.array([extent[0]], np.int64), np.array([extent[1]], np.int64))


def _places(reader: Reader, node: ir.Node, value: ir.Value, axis: int, picks: Picks) -> ir.Value:
    """The number of each element that is left along an axis."""
    own = [pick for pick in picks if pick.axis == axis]
    if not own:
        return build.literal(np.arange(dims(value)[axis]))
    if len(own) > 1 or own[0].outer(value) > 1:
        raise Unsupported(node, MIXES)
    places, inner = reader.algebra.value_of(own[0].index), own[0].inner
    if inner == 1:
        return places
    firsts = reader.op("Mul", build.reshape(places, (size(places), 1)), inner)
    return build.reshape(reader.op("Add", firsts, np.arange(inner)), (size(places) * inner,))


def _expanded(reader: Reader, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    return value if dims(value) == tuple(shape) else reader.op("Expand", value, shape)


def choose(reader: Reader, condition: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
    """A Where, for which onnxruntime has no kernel on truth values."""
    op = reader.op
    if if_true.dtype != ir.DataType.BOOL:
        return op("Where", condition, if_true, if_false)
    return op("Or", op("And", condition, if_true), op("And", op("Not", condition), if_false))


RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, reshape),
    "Shape": shape,
    "Size": size_,
    "Expand": expand,
    "Tile": tile,
    "ConstantOfShape": constant_of_shape,
    "Range": range_,
    "Trilu": trilu,
    "Slice": slice_,
    "Concat": concat,
    "Pad": pad,
}
