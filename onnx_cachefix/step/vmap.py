"""Map the one-token step over rows and tokens, as `jax.vmap` would: one small rule for each family of operators."""

from collections.abc import Collection

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, operands, subgraphs
from onnx_cachefix.graph.paths import is_reshape
from onnx_cachefix.graph.values import dims, is_static, require_static
from onnx_cachefix.operators.layout import map_reshape
from onnx_cachefix.operators.mapper import Axes, Mapper, Rule
from onnx_cachefix.operators.table import operator
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.op import op_of


def vmap(function: Step, axes: Axes, lower: Rule | None = None, last_only: Collection[ir.Node] = ()) -> Mapper:
    """`lower` is the rule for the Ops. The nodes in `last_only` compute each row's last token alone."""
    mapper = Mapper(axes)
    for node in function.nodes():
        varying = [mapper.mapped[value] for value in operands(node) if mapper.varies(value)]
        if not varying:
            continue
        mapper.last_only = node in last_only or all(found.last_only for found in varying)
        try:
            _apply(mapper, node, lower if op_of(node) else operator(node).vmap)
        except Unsupported:
            if (axes.rows, axes.count) != (1, 1) or subgraphs(node) or op_of(node):
                raise
            _keep(mapper, node)
    mapper.last_only = False
    return mapper


def _apply(mapper: Mapper, node: ir.Node, rule: Rule | None) -> None:
    if rule is None:
        raise Unsupported(node, "has no rule for more than one token")
    read = [value for value in node.outputs if value.name != "" and (value.uses() or value is node.outputs[0])]
    require_static(node, [*operands(node), *read])
    (map_reshape if is_reshape(node) else rule)(mapper, node)
    if any(value.uses() and not mapper.varies(value) for value in node.outputs):
        raise Unsupported(node, "has an output that is not mapped over tokens")


def _keep(mapper: Mapper, node: ir.Node) -> None:
    """With one token of one row, any operator can stay as it is."""

    def unmapped(value: ir.Value | None) -> ir.Value | None:
        if value is None or not mapper.varies(value):
            return value
        found = mapper.mapped[value].value
        return build.op("Reshape", found, dims(value), allowzero=1) if is_static(value) else found

    for index, result in enumerate(build.like(node, *map(unmapped, node.inputs))):
        mapper.define(node, result, None, index)
