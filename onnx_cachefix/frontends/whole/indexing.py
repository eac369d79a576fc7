"""How a pick moves up through the operators that index or sum along the text."""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.whole.layout import choose
from onnx_cachefix.frontends.whole.picks import Index, Picks, along, on_axis
from onnx_cachefix.frontends.whole.reader import MIXES, Reader, Rule
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand
from onnx_cachefix.graph.values import constant, dims, dtype, integers, size
from onnx_cachefix.operators.axes import Use
from onnx_cachefix.operators.table import operator

# What a reduction gives for no elements, as far as a mask needs it.
NEUTRAL = {"ReduceSum": 0, "ReduceProd": 1}


def gather(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value | None:
    """A read along the text becomes a pick of the data at the indices, and a read among the picked elements."""
    data, indices = operand(node, 0), operand(node, 1)
    indexed = operator(node).axes(node).axes_used(0, Use.INDEXED)
    if not any(reader.spans(data, axis) for axis in indexed):
        return None
    own, of_indices = reader.picks_of_inputs(node, picks)[:2]
    given = reader.part_for(node, indices, of_indices)
    has_tuples, known = kind(node) == "GatherND", constant(indices)
    columns = [reader.op("Gather", given, [n], axis=-1) for n in range(len(indexed))] if has_tuples else [given]
    for number, axis in enumerate(indexed):
        if reader.spans(data, axis):
            places = build.cast(columns[number], ir.DataType.INT64)
            if known is not None and (known[..., number] if has_tuples else known).min() < 0:
                extent = reader.algebra.from_line(*map(np.array, reader.extent(data, axis)))
                places = reader.op("Mod", places, extent)
            index, among_picked = reader.algebra.resolved(places)
            own, columns[number] = own | {along(data, axis, index)}, build.literal(among_picked)
    tuples = reader.op("Concat", *columns, axis=-1) if len(columns) > 1 else columns[0]
    return reader.clone(node, picks, {0: reader.part_for(node, data, own), 1: tuples})[0]


def scatter_nd(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value | None:
    """An assignment to a slice that takes in all tokens, as `angles[:, 0::2] = sines`, is one for the picked ones."""
    data, updates, indices = operand(node, 0), operand(node, 2), constant(node.inputs[1])
    if indices is None:
        return None
    depth = indices.shape[-1]
    grid = np.moveaxis(np.indices(indices.shape[:-1]), 0, -1)
    is_alike = reader.study.growth(updates) == reader.study.growth(data)
    is_all = is_alike and dims(updates) == dims(data) and np.array_equal(indices, grid)
    if is_all and attribute(node, "reduction", "none") == "none":
        return reader.part_for(node, updates, picks)
    indexed = [pick for pick in picks if pick.axis < depth]
    if not indexed:
        return None
    if indices.ndim != depth + 1 or not is_alike:
        raise Unsupported(node, MIXES)
    for pick in indexed:
        step, count = np.arange(depth) == pick.axis, size(pick.index.base)
        first, places = np.take(indices, [0], pick.axis), np.arange(max(count, pick.extent))
        spread = first * ~step + places.reshape(-1, *[1] * (depth - pick.axis)) * step
        if not pick.is_whole_axis_of(data) or not np.array_equal(
            indices, np.take(spread, range(pick.extent), pick.axis)
        ):
            raise Unsupported(node, MIXES)
        indices = np.take(spread, range(count), pick.axis)
    parts = reader.part_for(node, data, picks), build.literal(indices), reader.part_for(node, updates, picks)
    return reader.clone(node, picks, dict(enumerate(parts)))[0]


def cumulative(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value | None:
    """A running sum of one number is a product. Any other stays a sum over the slots, read at the picked places."""
    source, algebra = operand(node, 0), reader.algebra
    axis = (integers(node, 1) or [0])[0] % len(dims(source))
    if (pick := on_axis(picks, axis)) is None:
        if reader.spans(source, axis):
            raise Unsupported(node, MIXES)
        return None
    if reader.given.is_data(source) or attribute(node, "reverse") or not pick.is_whole_axis_of(source):
        raise Unsupported(node, MIXES)
    over_slots = picks - {pick} | {along(source, axis, Index(algebra.slots))}
    addends = reader.part_for(node, source, over_slots)
    places = algebra.value_of(pick.index)
    if not algebra.alone_decide(addends):
        sums = reader.clone(node, over_slots, {0: addends})[0]
        return sums if places is algebra.slots else reader.op("Gather", sums, places, axis=axis)
    first = algebra.at_start(addends)
    if first is None or not algebra.is_alike_along(addends, axis, each := np.take(first, [0], axis)):
        raise Unsupported(node, "sums numbers that change along the text, and that no mask holds")
    counts = algebra.value_of(pick.index + (0 if attribute(node, "exclusive") else 1))
    by_place = algebra.along(counts, source, axis)
    return reader.op("Mul", build.cast(by_place, dtype(source)), build.literal(each, dtype(source)))


def reduce(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value | None:
    """A reduction over the text is one over the slots up to the text's last."""
    source, algebra = operand(node, 0), reader.algebra
    over_text = [axis for axis in operator(node).axes(node).axes_used(0, Use.MIXED) if reader.spans(source, axis)]
    if len(over_text) != 1 or reader.given.is_data(source) or reader.extent(source, over_text[0]) != (1, 1):
        return None
    (axis,) = over_text
    own = reader.picks_of_inputs(node, picks)[0] | {along(source, axis, Index(algebra.slots))}
    part = reader.part_for(node, source, own)
    in_text = algebra.along(reader.op("LessOrEqual", algebra.slots, algebra.last), source, axis)
    # The first slot is in every text, so a largest or a smallest element is the same with more copies of it.
    filler = (
        build.literal(NEUTRAL[kind(node)], dtype(source))
        if kind(node) in NEUTRAL
        else reader.op("Gather", part, [0], axis=axis)
    )
    return reader.clone(node, picks, {0: choose(reader, in_text, part, filler)})[0]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Gather", "GatherND"), gather),
    **dict.fromkeys((*NEUTRAL, "ReduceMax", "ReduceMin"), reduce),
    "ScatterND": scatter_nd,
    "CumSum": cumulative,
}
