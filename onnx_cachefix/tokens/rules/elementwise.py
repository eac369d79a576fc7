"""Operators that broadcast their inputs and treat each element alone."""

import onnx_ir as ir

from onnx_cachefix.graph import build, operators
from onnx_cachefix.graph.nodes import Unsupported, kind, operand, operands, optional
from onnx_cachefix.graph.values import constant, dims, size
from onnx_cachefix.tokens.mapper import Core, Mapper, Rule


def elementwise(mapper: Mapper, node: ir.Node) -> None:
    result = node.outputs[0]
    if kind(node) in ("Clip", "PRelu"):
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


def dropout(mapper: Mapper, node: ir.Node) -> None:
    training = optional(node, 2)
    if training is not None and ((flag := constant(training)) is None or flag.any()):
        ratio = constant(optional(node, 1))
        if ratio is None or ratio.any():
            raise Unsupported(node, "is in training mode")
    mapper.alias(node, operand(node, 0))


RULES: dict[str, Rule] = {**dict.fromkeys(operators.ELEMENTWISE, elementwise), "Dropout": dropout}
