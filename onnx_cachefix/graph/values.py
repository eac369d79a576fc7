"""What is known of a value: its shape, its type, and the data of a constant."""

import math
from collections.abc import Iterable
from typing import cast

import onnx_ir as ir

from onnx_cachefix.graph.nodes import Unknown, Unsupported, optional
from onnx_cachefix.graph.tensors import Array, load, uniform_value

Dims = tuple[int, ...]


def declared_shape(value: ir.Value) -> list[int | str]:
    """Each dimension's size, or its symbol. Empty if the shape is not known."""
    return [dim if isinstance(dim, int) else str(dim) for dim in value.shape or ()]


def sizes_of(value: ir.Value) -> list[int | None] | None:
    """Each dimension's size, or None for a symbol. None if the shape is not known."""
    return None if value.shape is None else [dim if isinstance(dim, int) else None for dim in value.shape]


def is_static(value: ir.Value) -> bool:
    # The shape's own methods take several times as long, and every stage asks this of every value.
    return (shape := value.shape) is not None and ir.SymbolicDim not in map(type, shape.dims)


def dims(value: ir.Value) -> Dims:
    if value.shape is None or not is_static(value):
        raise Unknown(value.producer(), "the shape")
    return cast("Dims", value.shape.dims)


def require_static(node: ir.Node, values: Iterable[ir.Value]) -> None:
    """Raise `Unsupported` unless the shapes are known, for a stage that cannot work without them."""
    if not all(map(is_static, values)):
        raise Unsupported(node, "has a shape that cannot be known before it runs")


def size(value: ir.Value) -> int:
    return math.prod(dims(value))


def dtype(value: ir.Value) -> ir.DataType:
    if value.dtype is None:
        raise Unknown(value.producer(), "the type")
    return value.dtype


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else load(value.const_value)


def is_blank(value: ir.Value) -> bool:
    """Whether a value is a constant in the file whose elements are all equal."""
    return value.const_value is not None and uniform_value(value.const_value) is not None


def integers(node: ir.Node, index: int) -> list[int] | None:
    """An optional input that must be a constant, such as the axes of a Slice."""
    value = optional(node, index)
    if value is None:
        return None
    array = constant(value)
    if array is None:
        raise Unsupported(node, f"computes its input {index} at run time")
    return [int(item) for item in array.ravel()]
