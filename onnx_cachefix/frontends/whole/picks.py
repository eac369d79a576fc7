"""A part of a tensor: some elements along some of its axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.values import Dims, dims, size
from onnx_cachefix.operators.axes import AxisMap, Use
from onnx_cachefix.operators.follow import Place, place_at


@dataclass(frozen=True)
class Index:
    """The numbers `base + offset`. `base` is an int64 vector."""

    base: ir.Value
    offset: int = 0

    def __add__(self, offset: int) -> "Index":
        return Index(self.base, self.offset + offset)


@dataclass(frozen=True)
class Pick:
    """Takes `index` out of `extent` places along an axis. A merged axis is `[outer, extent, inner]`."""

    axis: int
    extent: int
    index: Index
    inner: int = 1

    def is_whole_axis_of(self, value: ir.Value) -> bool:
        return dims(value)[self.axis] == self.extent

    def outer(self, value: ir.Value) -> int:
        return dims(value)[self.axis] // (self.extent * self.inner)


Picks = frozenset[Pick]
ALL: Picks = frozenset()


def along(value: ir.Value, axis: int, index: Index) -> Pick:
    return Pick(axis, dims(value)[axis], index)


def on_axis(picks: Picks, axis: int) -> Pick | None:
    return next((pick for pick in picks if pick.axis == axis), None)


def lined_up(relation: AxisMap, index: int) -> list[int | None]:
    """Return, for each axis of an input, the axis that a pick on it has in the result, if it can have one.

    A product's sum counts as an axis of the result, with a number below 0.
    """

    def result_axis(axis: int, factors: Sequence[int]) -> int | None:
        if relation.uses(index, axis) == {Use.SUMMED}:
            return -1 - factors[0]
        return next(iter(relation.result_axes(index, axis)), None)

    return [result_axis(axis, factors) for axis, factors in enumerate(relation.inputs[index])]


def in_order(picks: Picks) -> list[Pick]:
    return sorted(picks, key=lambda pick: (pick.axis, -pick.inner))


def picked_dims(value: ir.Value, picks: Picks) -> Dims:
    shape = list(dims(value))
    for pick in picks:
        shape[pick.axis] = shape[pick.axis] // pick.extent * size(pick.index.base)
    return tuple(shape)


def reshaped(node: ir.Node, picks: Picks, old: ir.Value, new: ir.Value) -> Picks:
    """The picks of `old` as picks of `new`, which has the same elements in another shape."""

    def moved(pick: Pick) -> Pick:
        place = place_at(dims(new), Place(pick.axis, pick.inner).stride(dims(old)), pick.extent)
        if place is None:
            raise Unsupported(node, "splits the tokens into groups")
        return replace(pick, axis=place.axis, inner=place.inner)

    return frozenset(map(moved, picks))
