"""Give an input the order of axes that the source has, without copying it where its readers have no need."""

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand
from onnx_cachefix.graph.paths import permutation
from onnx_cachefix.graph.values import constant, declared_shape, dtype
from onnx_cachefix.step.inputs import TokenLayout


def as_in_file(old: ir.Value, layout: TokenLayout) -> ir.Value:
    """Return the value as the file declares it, and give that to its readers."""
    shape = declared_shape(old)
    new, order = build.variable(dtype(old), layout.shape_in_file(shape), old.name), layout.to_step(len(shape))
    for node in tuple(old.consumers()):
        if operand(node, 0) is old and (direct := _read_directly(node, new, order)) is not None:
            build.replace(node.outputs[0], direct)
    build.replace(old, _transposed(new, order))
    return new


def _read_directly(node: ir.Node, new: ir.Value, order: list[int]) -> ir.Value | None:
    """Return what a node makes of `new` in that `order`, if it only takes a size, another order or one layer."""
    if kind(node) == "Shape" and (start := attribute(node, "start", 0)) == attribute(node, "end", 0) - 1 >= 0:
        return op("Shape", new, start=order[start], end=order[start] + 1)
    if kind(node) == "Transpose":
        return _transposed(new, [order[axis] for axis in permutation(node)])
    if kind(node) == "Gather" and (index := constant(node.inputs[1])) is not None and not index.ndim:
        picked = order[attribute(node, "axis", 0)]
        rest = [axis - (axis > picked) for axis in order if axis != picked]
        return _transposed(op("Gather", new, operand(node, 1), axis=picked), rest)
    return None


def _transposed(value: ir.Value, order: list[int]) -> ir.Value:
    return value if order == sorted(order) else op("Transpose", value, perm=order)
