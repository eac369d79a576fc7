"""What the mapping rules work with.

Each value that depends on the token or its position gains two leading axes, rows and tokens. Behind them a value may
be stored in any shape with the same elements in the same order, so the source's Reshapes and size-1 axes cost nothing:
a Reshape is written only when a rule asks for another view.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Unsupported, operands
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import Dims, constant, dims, size

# A size that is known now, or a one-element int64 tensor that holds it.
Extent = int | ir.Value
LEAD = 2
RESHAPED_ELEMENTS = 1 << 16


def shape_tensor(*extents: Extent) -> ir.Value:
    if all(isinstance(extent, int) for extent in extents):
        return build.literal(extents, INT64)
    if len(extents) == 1 and not isinstance(extents[0], int):
        return extents[0]
    return op("Concat", *([extent] if isinstance(extent, int) else extent for extent in extents), axis=0)


@dataclass(frozen=True)
class Mapped:
    value: ir.Value
    # The shape behind the two leading axes, or None if the tensor has not split them off.
    stored: Dims | None
    # False for what is the same in every row, whose first axis is 1.
    per_row: bool
    # True for what holds each row's last token alone, or is the same for all tokens.
    last_only: bool = False


@dataclass(frozen=True)
class Axes:
    """The rows and the tokens that a function is mapped over."""

    rows: Extent
    count: Extent
    # What stands for each of the function's inputs that varies along them.
    inputs: Mapping[ir.Value, Mapped]
    # Each row's last token of a value, keeping the token axis.
    take_last: Callable[[Mapped], Mapped] = lambda found: found


class Mapper:
    def __init__(self, axes: Axes) -> None:
        self.axes, self.mapped = axes, dict(axes.inputs)
        # Whether the node being mapped is needed for the last token alone.
        self.last_only = False

    def varies(self, value: ir.Value | None) -> bool:
        return value in self.mapped

    def get(self, value: ir.Value) -> Mapped:
        found = self.mapped[value]
        return self.axes.take_last(found) if self.last_only and not found.last_only else found

    def lead(self, *, per_row: bool, last_only: bool) -> tuple[Extent, Extent]:
        return self.axes.rows if per_row else 1, 1 if last_only else self.axes.count

    def shaped(self, found: Mapped, shape: Sequence[int]) -> ir.Value:
        if found.stored == tuple(shape):
            return found.value
        if found.stored is not None:
            return op("Reshape", found.value, [0, 0, *shape])
        lead = self.lead(per_row=found.per_row, last_only=found.last_only)
        return op("Reshape", found.value, shape_tensor(*lead, *shape))

    def view(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """[rows or 1, tokens, *shape], or for a constant something that broadcasts as `shape` does."""
        if value in self.mapped:
            return self.shaped(self.get(value), shape)
        own = dims(value)
        if len(own) <= len(shape) + LEAD and _without_leading_ones(own) == _without_leading_ones(shape):
            return value
        return self.fixed(value, _without_leading_ones(shape))

    def fixed(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """A constant in exactly this shape."""
        if dims(value) != tuple(shape) and size(value) <= RESHAPED_ELEMENTS and (array := constant(value)) is not None:
            return build.literal(array.reshape(shape), name=value.name)
        return build.reshape(value, tuple(shape))

    def spread(self, node: ir.Node, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """`view`, with the leading axes of the node's result, for operators that do not broadcast."""
        found = self.get(value) if value in self.mapped else None
        if found is not None and (found.per_row, found.last_only) == (self.is_per_row(node), self.last_only):
            return self.view(value, shape)
        return op("Expand", self.view(value, shape), self.lead_shape(node, shape))

    def lead_shape(self, node: ir.Node, shape: Sequence[int]) -> ir.Value:
        return shape_tensor(*self.lead(per_row=self.is_per_row(node), last_only=self.last_only), *shape)

    def is_per_row(self, node: ir.Node) -> bool:
        return any(self.get(value).per_row for value in operands(node) if value in self.mapped)

    def define(self, node: ir.Node, value: ir.Value, stored: Sequence[int] | None, output: int = 0) -> None:
        shape = None if stored is None else tuple(stored)
        self.mapped[node.outputs[output]] = Mapped(value, shape, self.is_per_row(node), self.last_only)

    def alias(self, node: ir.Node, value: ir.Value) -> None:
        self.mapped[node.outputs[0]] = self.get(value)

    def require_fixed(self, node: ir.Node, values: Sequence[ir.Value | None]) -> None:
        if any(map(self.varies, values)):
            raise Unsupported(node, "has a parameter that depends on the token or its position")


def _without_leading_ones(shape: Sequence[int]) -> Dims:
    first = next((axis for axis, extent in enumerate(shape) if extent != 1), len(shape))
    return tuple(shape[first:])


class Core:
    """A shape without its size-1 axes, except those that an operator works on."""

    def __init__(self, shape: Dims, kept: Sequence[int] = ()) -> None:
        self.rank = len(shape)
        wanted = {axis % self.rank for axis in kept}
        self.axes = [axis for axis, extent in enumerate(shape) if extent != 1 or axis in wanted]

    def of(self, value: ir.Value) -> Dims:
        """The same axes of a value whose shape lines up with this one from the right."""
        padded = (1,) * (self.rank - len(dims(value))) + dims(value)
        return tuple(padded[axis] for axis in self.axes)

    def axis(self, axis: int) -> int:
        """Where an axis of the source lies in the mapped tensor."""
        return LEAD + self.axes.index(axis % self.rank)


Rule = Callable[[Mapper, ir.Node], None]
