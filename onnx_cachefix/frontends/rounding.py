"""Refuse a float32 source that rounds what its positions add to the scores.

Everything after this takes floats to be exact and runs half precision in float32, so nothing would see the rounding.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.frontends.paired.growing import branches
from onnx_cachefix.graph.nodes import attribute, describe, kind, operand
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import HALF
from onnx_cachefix.graph.values import constant
from onnx_cachefix.operators.table import COMPARISONS, MOVES, PRODUCTS, passed_on
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.inputs import DATA_ROLES, POSITION_ROLES
from onnx_cachefix.step.uses import Uses, data_operands, is_attention


def require_unrounded_positions(model: Model, step: Step) -> None:
    """`step` was recovered from `model`, which still has each Cast that folding has taken from the step."""
    data, positions = ({each.name for each in step.with_roles(roles)} for roles in (DATA_ROLES, POSITION_ROLES))
    if _computes_in_half(step):
        return
    for branch in branches(model):
        uses = Uses(branch.inputs, branch.outputs)
        from_data = {v for node in uses.nodes for v in node.outputs if any(x.name in data for x in uses.sources(v))}
        for node in (node for node in uses.nodes if _rounds(node) and node.outputs[0] not in from_data):
            if _reaches_scores(node.outputs[0], from_data, uses) and _takes_many_values(operand(node, 0), positions):
                raise refusal(
                    f"{describe(node)} rounds a mask or a bias to half precision in a float32 model, "
                    "so that distant positions are no longer told apart",
                    "Export it again without that cast",
                )


def _computes_in_half(step: Step) -> bool:
    results = (node.outputs[0] for node in step.nodes() if kind(node) in PRODUCTS or is_attention(node))
    return not Dependence.of(step).token.isdisjoint(each for each in results if each.dtype in HALF)


def _rounds(node: ir.Node) -> bool:
    if kind(node) == "CastLike":
        return operand(node, 1).dtype in HALF
    return kind(node) == "Cast" and attribute(node, "to") in HALF


def _reaches_scores(value: ir.Value, from_data: Collection[ir.Value], uses: Uses) -> bool:
    """It may pass products with constants on its way, as ALiBi's positions do with the slopes."""
    own = reached(uses.nodes, [value], lambda node: bool(data_operands(node)) and node.outputs[0] not in from_data)
    starts = (each for each in own if each is value or kind(each.producer()) in PRODUCTS)
    return any(map(uses.attentions_masked_by, starts))


def _takes_many_values(value: ir.Value, positions: Collection[str]) -> bool:
    """Whether a value follows from a count or a table, and not just from truth values, masks and single numbers."""
    pending, seen = [value], {value}
    while pending:
        node = (value := pending.pop()).producer()
        if (stored := constant(value)) is not None:
            if len(np.unique(stored.astype(np.float64))) > 2:
                return True
        elif value.name in positions or kind(node) in ("Range", "CumSum"):
            return True
        elif node is not None and kind(node) not in (*COMPARISONS, "ConstantOfShape"):
            sources = set(passed_on(node) if kind(node) in MOVES else data_operands(node)) - seen
            seen |= sources
            pending += sources
    return False
