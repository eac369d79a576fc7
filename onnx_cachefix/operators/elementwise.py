"""Operators that broadcast their inputs and treat each element alone."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, kind, operand, operands, optional
from onnx_cachefix.graph.values import constant, dims, size
from onnx_cachefix.operators.axes import AxisMap, along
from onnx_cachefix.operators.mapper import Core, Mapper
from onnx_cachefix.operators.operator import Family, Narrowing, Operator, passing_on


def elementwise(
    family: Family = Family.NONE, *, half: Narrowing = Narrowing.WITH_ITS_DATA, data: Sequence[int] = ()
) -> Operator:
    return Operator(broadcast_axes, passing_on(*data), map_elementwise, half, Family.ELEMENTWISE | family)


def broadcast_axes(node: ir.Node) -> AxisMap:
    return along(node, {}, len(node.inputs))


def map_elementwise(mapper: Mapper, node: ir.Node) -> None:
    result = node.outputs[0]
    if kind(node) in ("Clip", "PRelu"):  # their other inputs do not broadcast over the first
        mapper.require_fixed(node, node.inputs[1:])
    broadcast = [value for value in operands(node) if mapper.varies(value) or size(value) > 1]
    stored = next(mapper.get(value).stored for value in broadcast if mapper.varies(value))
    if stored is not None and all(size(value) == size(result) for value in broadcast):
        shapes = dict.fromkeys(broadcast, stored)  # any shape will do, so keep the one that is there
    else:
        core = Core(dims(result))
        stored, shapes = core.of(result), {value: core.of(value) for value in broadcast}
    inputs = [
        value and (mapper.view(value, shapes[value]) if value in shapes else mapper.fixed(value, ()))
        for value in node.inputs
    ]
    mapper.define(node, build.like(node, *inputs)[0], stored)


def _drops(node: ir.Node) -> bool:
    """Whether a Dropout may be in training mode, with a ratio above 0."""
    training, ratio = optional(node, 2), constant(optional(node, 1))
    is_training = training is not None and ((flag := constant(training)) is None or flag.any())
    return bool(is_training and (ratio is None or ratio.any()))


def _map_dropout(mapper: Mapper, node: ir.Node) -> None:
    if _drops(node):
        raise Unsupported(node, "is in training mode")
    mapper.alias(node, operand(node, 0))


DROPOUT = Operator(broadcast_axes, lambda node: [] if _drops(node) else [0], _map_dropout, Narrowing.NEVER, Family.MOVE)
