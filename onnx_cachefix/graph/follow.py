"""Follow one axis of a value through nodes whose shapes are known."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_cachefix.graph import operators
from onnx_cachefix.graph.axes import acts_along
from onnx_cachefix.graph.nodes import RESHAPES, attribute, kind, operands
from onnx_cachefix.graph.paths import permutation
from onnx_cachefix.graph.values import Dims, constant, dims, is_static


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
        if not all(map(is_static, (*operands(node), result))) or 0 in dims(result):
            continue
        for value in (value for value in operands(node) if value in places):
            place = _through(node, value, places[value], length)
            if place is None or place.axis not in range(len(dims(result))):
                continue
            # A history makes the axis longer, and a convolution makes it shorter.
            extent, before = dims(result)[place.axis], dims(value)[places[value].axis]
            if extent == before or extent % (place.inner * length) == 0 or kind(node) in ("Concat", "Conv"):
                places.setdefault(result, place)
    return places


def _through(node: ir.Node, value: ir.Value, place: Place, length: int) -> Place | None:
    name, before, after = kind(node), dims(value), dims(node.outputs[0])
    if name in RESHAPES and name not in ("Squeeze", "Unsqueeze"):
        same = [
            [n for n in range(len(s)) if s[n] == 1 and Place(n).stride(s) == place.stride(before)]
            for s in (before, after)
        ]
        if length == 1 and place.axis in same[0] and same[1]:
            return Place(same[1][min(same[0].index(place.axis), len(same[1]) - 1)])
        return place_at(after, place.stride(before), length)
    axis = _axis_after(node, value, place.axis)
    return None if axis is None else Place(axis, place.inner)


def _axis_after(node: ir.Node, value: ir.Value, axis: int) -> int | None:
    name, before, after = kind(node), len(dims(value)), len(dims(node.outputs[0]))
    if name == "Transpose":
        return permutation(node).index(axis)
    if name == "Unsqueeze":
        return [each for each in range(after) if each not in _named_axes(node, after)][axis]
    if name == "Squeeze" or name in operators.REDUCTIONS:
        gone = _named_axes(node, before)
        return None if axis in gone else axis - (before > after) * sum(each < axis for each in gone)
    if name in operators.CELLS:
        return {0: 0, 1: 2}.get(axis)
    if name in ("Conv", "Concat"):
        return None if (name, axis) == ("Conv", 1) else axis
    if name in operators.GATHERS and value is node.inputs[1]:
        return int(attribute(node, "axis", 0) % (after - before + 1) + axis)
    if acts_along(node, value, axis):
        return None
    return axis if name == "Gather" and axis < attribute(node, "axis", 0) % before else axis + after - before


def _named_axes(node: ir.Node, rank: int) -> list[int]:
    named = constant(node.inputs[1]) if len(node.inputs) > 1 else None
    if named is not None:
        return [int(axis) % rank for axis in named.flat]
    return [axis for axis, extent in enumerate(dims(operands(node)[0])) if extent == 1 or kind(node) != "Squeeze"]
