"""Keep what a node needs of earlier tokens: all of them in a cache, or the latest in a history."""

import onnx_ir as ir

from onnx_cachefix.frontends.whole.parts import TokenParts
from onnx_cachefix.frontends.whole.picks import ALL, Picks, along, on_axis, picked_dims
from onnx_cachefix.frontends.whole.reader import LOOKS_AHEAD, MIXES, Reader
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import RESHAPES, Unsupported, attribute, kind, operand, optional
from onnx_cachefix.graph.paths import behind, leaves
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import constant, dims, dtype, size
from onnx_cachefix.step.function import Kind, State


def cache(parts: TokenParts, new: ir.Value, axis: int) -> ir.Value:
    """Every token's `new`, each in its slot along `axis`."""
    op, shape = parts.algebra.shapes.op, list(dims(new))
    shape[axis] = size(parts.algebra.slots)
    past, update = build.variable(dtype(new), shape), op("Identity", new)
    written = op("ScatterElements", past, op("Expand", parts.algebra.position, dims(new)), update, axis=axis)
    written.name = f"{new.name or 'data'}_cache"
    parts.states.append(State(Kind.SLOTS, past, written, written, update, frozen=past))
    return written


def history(parts: TokenParts, new: ir.Value, rows: int, length: int) -> ir.Value:
    """[rows, elements, length + 1]: the latest tokens' `new`, this one's last, with zeros before the first token."""
    op, channels = parts.algebra.shapes.op, size(new) // rows
    past = build.variable(dtype(new), (rows, channels, length))
    update = op("Identity", build.reshape(new, (rows, channels, 1)))
    written = op("Concat", past, update, axis=2)
    written.name = f"{new.name or 'data'}_history"
    following = op("Slice", written, [1], [length + 1], [2])
    parts.states.append(State(Kind.HISTORY, past, following, written, update, frozen=past))
    return written


def shifted_in(parts: TokenParts, join: ir.Node) -> ir.Value:
    """`Concat(earlier, new)`, where `earlier` holds the latest tokens' `new` and the call has one token."""
    new, shape, rows = operand(join, 1), dims(join.outputs[0]), parts.study.step.rows
    axis = attribute(join, "axis") % len(shape)
    if parts.picks.get(new) != ALL or dims(new)[axis] != 1 or shape[0] != rows or not axis:
        raise Unsupported(join, "adds more to a past of a fixed length than one token of each row")
    latest = history(parts, parts.own_part(new), rows, shape[axis] - 1)
    latest = build.reshape(latest, (*shape[:axis], *shape[axis + 1 :], shape[axis]))
    order = [*range(axis), len(shape) - 1, *range(axis, len(shape) - 1)]
    return latest if order == sorted(order) else parts.algebra.shapes.op("Transpose", latest, perm=order)


def only_lays_out(node: ir.Node, parts: TokenParts, reader: Reader) -> bool:
    """Whether the node just moves, repeats, widens or scales heads, so that what it reads is the thing to cache."""
    source, result, name = operand(node, 0), node.outputs[0], kind(node)
    picks = parts.picks.get(source, ALL)
    if not picks or not parts.is_in_step(source) or not all(pick.is_whole_axis_of(source) for pick in picks):
        return False
    if name in ("Mul", "Div"):
        factor = operand(node, 1)
        return size(factor) == 1 and factor not in parts.picks and not leaves(reader.read(factor))
    if name == "Cast":
        return source.dtype in FLOATS and dtype(source).itemsize <= dtype(result).itemsize
    if name == "Gather":
        return size(result) > size(source) and constant(node.inputs[1]) is not None
    return name in ("Transpose", "Expand", "Tile") or (name in RESHAPES and dims(source)[-1] == dims(result)[-1])


def convolve(parts: TokenParts, reader: Reader, node: ir.Node, picks: Picks) -> ir.Value | None:
    """A convolution along the tokens that looks only back is one over a history."""
    if all(pick.axis == 0 for pick in picks):
        return None
    source, pick = operand(node, 0), on_axis(picks, 2)
    is_plain = attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID") and len(dims(source)) == 3
    if (
        pick is None
        or len(picks) > 1
        or not parts.is_query(pick)
        or not is_plain
        or attribute(node, "strides", [1])[0] > 1
    ):
        raise Unsupported(node, MIXES)
    reach = (dims(operand(node, 1))[2] - 1) * attribute(node, "dilations", [1])[0]
    newest = pick.index + (reach - attribute(node, "pads", [0])[0])
    if not 0 <= newest.offset <= _leading_zeros(source, parts, reader):
        raise Unsupported(node, LOOKS_AHEAD if newest.offset > 0 and parts.is_in_step(source) else MIXES)
    new = reader.read(source, frozenset([along(source, 2, newest)]))
    parts.convolved.append(source)
    if newest.offset < reach:
        parts.padded.add(node)
    latest = history(parts, new, dims(new)[0], reach) if reach else new
    unpadded = {"auto_pad": "NOTSET"} if "auto_pad" in node.attributes else {}  # onnxruntime refuses both at once
    (result,) = build.like(
        node, latest, *(value and reader.read(value) for value in node.inputs[1:]), pads=[0, 0], **unpadded
    )
    return build.typed(result, dtype(node.outputs[0]), picked_dims(node.outputs[0], picks))


def _leading_zeros(value: ir.Value, parts: TokenParts, reader: Reader) -> int:
    """How many zeros were put before the first token, at most."""
    value = behind(value, lambda node: kind(node) in (*RESHAPES, "Transpose", "Cast"))[-1]
    if (node := value.producer()) is None or len(parts.picks.get(value, ALL)) != 1:
        return 0
    (pick,) = parts.picks[value]
    if kind(node) == "Pad" and attribute(node, "mode", "constant") == "constant":
        zeros, text = optional(node, 2), operand(node, 0)
    elif kind(node) == "Concat" and len(node.inputs) == 2:
        zeros, text = operand(node, 0), operand(node, 1)
    else:
        return 0
    if text not in parts.picks or not parts.is_in_step(text) or zeros in parts.picks:
        return 0
    if zeros is not None and (
        leaves(part := reader.read(zeros)) or Region([], [part], parts.study.step.opsets)()[0].any()
    ):
        return 0
    return pick.extent - parts.study.length
