"""Map the one-token program over rows and tokens, as `jax.vmap` would: one small rule for each family of operators."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import (
    Program,
    Unsupported,
    dims,
    is_reshape,
    is_static,
    kind,
    operands,
    subgraphs,
)
from onnx_cachefix.tokens.mapper import Batch, Mapped, Mapper, Rule
from onnx_cachefix.tokens.rules import RULES
from onnx_cachefix.tokens.rules.layout import reshape


def map_over_tokens(
    program: Program, batch: Batch, placeholders: Mapping[str, Rule], last_only: Collection[ir.Node]
) -> Mapper:
    """`placeholders` holds the target's rules. The nodes in `last_only` compute each row's last token alone."""
    mapper = Mapper(batch)
    mapper.mapped[program.tokens] = Mapped(batch.tokens, (), per_row=True)
    mapper.mapped[program.position] = batch.positions
    rules = {**RULES, **placeholders}
    for node in program.nodes():
        if not any(map(mapper.varies, operands(node))):
            continue
        mapper.last_only = node in last_only
        try:
            _apply(mapper, node, rules)
        except Unsupported:
            if (batch.rows, batch.count) != (1, 1) or subgraphs(node) or kind(node) in placeholders:
                raise
            _keep(mapper, node)
    mapper.last_only = False
    return mapper


def _apply(mapper: Mapper, node: ir.Node, rules: Mapping[str, Rule]) -> None:
    if kind(node) not in rules:
        raise Unsupported(node, "has no rule for more than one token")
    for value in (*operands(node), *node.outputs):
        if value.name != "" and (value.uses() or value is node.outputs[0]):
            dims(value)
    rule = reshape if is_reshape(node) else rules[kind(node)]
    rule(mapper, node)
    if any(value.uses() and not mapper.varies(value) for value in node.outputs):
        raise Unsupported(node, "has an output that is not mapped over tokens")


def _keep(mapper: Mapper, node: ir.Node) -> None:
    """With one token of one row, any operator can stay as it is."""

    def plain(value: ir.Value | None) -> ir.Value | None:
        if value is None or not mapper.varies(value):
            return value
        found = mapper.mapped[value].value
        return build.op("Reshape", found, dims(value), allowzero=1) if is_static(value) else found

    for index, result in enumerate(build.like(node, *map(plain, node.inputs))):
        mapper.define(node, result, None, index)
