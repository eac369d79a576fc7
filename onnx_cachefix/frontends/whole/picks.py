"""A part of a tensor: some elements along some of its axes."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_cachefix.graph.follow import Place, place_at
from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.values import Dims, dims, size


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
