"""Follow one axis of a value, or its elements, through the nodes that the table knows."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_cachefix.graph.nodes import RESHAPES, attribute, kind, operand, operands
from onnx_cachefix.graph.paths import behind
from onnx_cachefix.graph.values import Dims, constant, dims, is_static, size
from onnx_cachefix.operators.axes import named_axes
from onnx_cachefix.operators.table import TABLE, VIEWS, operator


class Place(NamedTuple):
    """Where an axis has gone. The axis there may hold more than it, `inner` elements for each of its own."""

    axis: int
    inner: int = 1

    def stride(self, shape: Dims) -> int:
        return self.inner * math.prod(shape[self.axis + 1 :])


def place_at(shape: Dims, stride: int, length: int) -> Place | None:
    """Return where `length` elements that are `stride` apart lie in a shape, if on one axis."""
    for axis, extent in enumerate(shape):
        inner, remainder = divmod(stride, math.prod(shape[axis + 1 :]))
        if inner and not remainder and extent % (inner * length) == 0:
            return Place(axis, inner)
    return None


def follow_axis(nodes: Iterable[ir.Node], start: ir.Value, axis: int) -> dict[ir.Value, Place]:
    """Return each value that still has the axis. This proposes and does not prove: a size of 1 can only be guessed."""
    places, length = {start: Place(axis)}, dims(start)[axis]
    for node in nodes:
        result = node.outputs[0]
        if kind(node) not in TABLE or not all(map(is_static, (*operands(node), result))) or 0 in dims(result):
            continue
        for index, value in enumerate(node.inputs):
            if value in places and (place := _through(node, index, places[value], length)) is not None:
                places.setdefault(result, place)
    return places


def _through(node: ir.Node, index: int, place: Place, length: int) -> Place | None:
    before, after, relation = dims(operand(node, index)), dims(node.outputs[0]), operator(node).axes(node)
    axes = relation.result_axes(index, place.axis)
    # A Reshape may split or merge the axis, but keeps its stride.
    if kind(node) in RESHAPES and index == 0 and not (before[place.axis] == 1 and axes):
        return place_at(after, place.stride(before), length)
    return Place(axes[0], place.inner) if axes else None


def picks_last(node: ir.Node, axis: int) -> bool:
    """Whether the node takes the last element along `axis` of its first input, and changes nothing else."""
    if kind(node) not in ("Gather", "Slice") or (index := constant(node.inputs[1])) is None or index.size != 1:
        return False
    source = dims(operand(node, 0))
    if kind(node) == "Gather":
        is_along = attribute(node, "axis", 0) % len(source) == axis
    else:
        is_along = (named_axes(node, 3, len(source)) or [axis])[0] == axis
    is_one = size(node.outputs[0]) * source[axis] == size(operand(node, 0))
    return bool(is_along and is_one and index.item() in (-1, source[axis] - 1))


def before_views(value: ir.Value) -> ir.Value:
    return behind(value, lambda node: kind(node) in VIEWS)[-1]
