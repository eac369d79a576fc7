"""Map the one-token step over rows and tokens, as `jax.vmap` would: one small rule for each family of operators."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import (
    Unsupported,
    dims,
    is_reshape,
    is_static,
    kind,
    operands,
    require_static,
    subgraphs,
)
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import POSITION_ROLES
from onnx_cachefix.tokens.mapper import Batch, Mapped, Mapper, Rule
from onnx_cachefix.tokens.rules import RULES
from onnx_cachefix.tokens.rules.layout import reshape


def map_over_tokens(
    step: Step, batch: Batch, placeholders: Mapping[str, Rule], last_only: Collection[ir.Node]
) -> Mapper:
    """`placeholders` holds the target's rules. The nodes in `last_only` compute each row's last token alone."""
    mapper = Mapper(batch)
    for each in step.inputs:
        if each.name in batch.others:
            mapper.mapped[each.value] = batch.others[each.name]
        elif each.value is step.tokens:
            mapper.mapped[each.value] = Mapped(batch.tokens, dims(each.value)[2:], per_row=True)
        elif each.role in POSITION_ROLES:
            mapper.mapped[each.value] = batch.positions
    rules = {**RULES, **placeholders}
    for node in step.nodes():
        varying = [mapper.mapped[value] for value in operands(node) if mapper.varies(value)]
        if not varying:
            continue
        mapper.last_only = node in last_only or all(found.last_only for found in varying)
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
    read = [value for value in node.outputs if value.name != "" and (value.uses() or value is node.outputs[0])]
    require_static(node, [*operands(node), *read])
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
