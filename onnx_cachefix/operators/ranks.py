"""Follow the number of axes through an emitted graph, which declares few shapes."""

from collections.abc import Iterable

import onnx_ir as ir

from onnx_cachefix.graph.nodes import kind, operand, operands
from onnx_cachefix.graph.values import constant
from onnx_cachefix.operators.fused import GROUPED
from onnx_cachefix.operators.table import ELEMENTWISE, NORMS, SKIP_NORMS

LIKE_THE_FIRST = NORMS | SKIP_NORMS | {"Cast", "Concat", "Identity", "Slice", "Softmax", "Split", "Transpose"}


def known_ranks(nodes: Iterable[ir.Node]) -> dict[ir.Value, int]:
    """Return the rank of each value of the ordered nodes for which it is declared, or plain from its operator."""
    ranks: dict[ir.Value, int] = {}
    for node in nodes:
        ranks |= {value: len(value.shape) for value in (*operands(node), *node.outputs) if value.shape is not None}
        if (rank := _result_rank(node, [ranks.get(value) for value in operands(node)])) is not None:
            results = node.outputs if kind(node) in LIKE_THE_FIRST else node.outputs[:1]
            ranks |= dict.fromkeys(results, rank)
    return ranks


def _result_rank(node: ir.Node, ranks: list[int | None]) -> int | None:
    if kind(node) == GROUPED:
        return 3
    if kind(node) == "Reshape":
        return None if (shape := constant(operand(node, 1))) is None else shape.size
    if kind(node) in LIKE_THE_FIRST or (kind(node) == "MatMul" and ranks[1] == 2):
        return ranks[0]
    known = [rank for rank in ranks if rank is not None]
    if len(known) < len(ranks):
        return None
    return max(known) if kind(node) in ELEMENTWISE else sum(known) - 1 if kind(node) == "Gather" else None
