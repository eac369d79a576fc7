"""Quantised activations. Quantised weights are constants, and need no rule."""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Unsupported, attribute, operand, optional
from onnx_cachefix.graph.tensors import FLOAT
from onnx_cachefix.graph.values import dims, size
from onnx_cachefix.operators.axes import AxisMap, Use, along, relate
from onnx_cachefix.operators.contraction import map_on_last_axis
from onnx_cachefix.operators.mapper import LEAD, Core, Mapper


def static_axes(node: ir.Node) -> AxisMap:
    """Return the map of a QuantizeLinear or a DequantizeLinear, with a scale for all, for an axis or for blocks."""
    own, scale = range(len(dims(node.outputs[0]))), operand(node, 1)
    if size(scale) == 1:
        return along(node, {})
    axis = own[attribute(node, "axis", 1)]
    if attribute(node, "block_size"):
        return along(node, {axis: Use.MIXED}, len(node.inputs))
    return relate(node, [own, [axis], [axis]], [own])


def dynamic_axes(node: ir.Node) -> AxisMap:
    """Return the map of a DynamicQuantizeLinear. Its one scale is overlooked: it decides only how elements round."""
    return along(node, {})


def map_static(mapper: Mapper, node: ir.Node) -> None:
    source = operand(node, 0)
    mapper.require_fixed(node, node.inputs[1:])
    if attribute(node, "block_size"):
        raise Unsupported(node, "quantises activations in blocks")
    if size(operand(node, 1)) == 1:
        shape, changed = Core(dims(source)).of(source), {}
    else:
        shape, changed = dims(source), {"axis": attribute(node, "axis", 1) % len(dims(source)) + LEAD}
    mapper.define(node, build.like(node, mapper.view(source, shape), *node.inputs[1:], **changed)[0], shape)


def map_dynamic(mapper: Mapper, node: ir.Node) -> None:
    """DynamicQuantizeLinear takes one scale over all its input, which would let rows and tokens affect each other.

    Each token gets its own instead, as it did in the source.
    """
    source = operand(node, 0)
    if (mapper.axes.rows, mapper.axes.count) == (1, 1):
        raise Unsupported(node, "can stay as it is")
    zero, top, tiny = (build.literal(value, FLOAT) for value in (0, 255, np.finfo(np.float32).tiny))
    x = mapper.view(source, (size(source),))
    low = op("Min", op("ReduceMin", x, [-1]), zero)
    scale = op("Max", op("Div", op("Sub", op("Max", op("ReduceMax", x, [-1]), zero), low), top), tiny)
    zero_point = op("Round", op("Div", op("Neg", low), scale))
    levels = op("Clip", op("Add", op("Round", op("Div", x, scale)), zero_point), zero, top)
    mapper.define(node, build.cast(levels, ir.DataType.UINT8), (size(source),))
    mapper.define(node, scale, (1,), 1)
    mapper.define(node, build.cast(zero_point, ir.DataType.UINT8), (1,), 2)


def map_matmul_integer(mapper: Mapper, node: ir.Node) -> None:
    left, weight, zero_point = operand(node, 0), operand(node, 1), optional(node, 2)
    if len(dims(weight)) != 2:
        raise Unsupported(node, "is not a product of tokens with a weight")
    if zero_point is None or not mapper.varies(zero_point):
        map_on_last_axis(mapper, node)
        return
    mapper.require_fixed(node, [weight, optional(node, 3)])
    # onnxruntime takes one zero point for all rows: (x - z) @ w is x @ w - z * (ones @ w).
    core = Core(dims(left), [-1])
    product = op("MatMulInteger", mapper.view(left, core.of(left)), weight, None, optional(node, 3))
    sums = op("MatMulInteger", build.literal(np.ones((1, dims(left)[-1])), left.dtype), weight, None, optional(node, 3))
    offset = op("Mul", build.cast(mapper.view(zero_point, (1,) * len(core.axes)), ir.DataType.INT32), sums)
    mapper.define(node, op("Sub", product, offset), core.of(node.outputs[0]))
