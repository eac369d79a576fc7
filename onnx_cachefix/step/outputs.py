"""Tell the logits from a model's other outputs, by how they are computed and never by their name or place."""

from collections.abc import Sequence
from enum import StrEnum

import onnx_ir as ir

from onnx_cachefix.graph.nodes import kind, operands, upstream
from onnx_cachefix.graph.paths import behind
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import PRODUCTS, VIEWS
from onnx_cachefix.step.uses import Uses


class OutputRole(StrEnum):
    # What the next token is chosen from, or the token itself where the model takes the argmax.
    LOGITS = "logits"
    OTHER = "other"


def logits_first(
    inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], named: str | None = None
) -> tuple[ir.Value, ...]:
    """The outputs as a step orders them: the logits, and then the others as they were. `named` overrules the search."""
    logits = next((value for value in outputs if value.name == named), None) or _find_logits(Uses(inputs, outputs))
    return logits, *(value for value in outputs if value is not logits)


def width(output: ir.Value) -> int:
    """The last dimension of an output, or of what it is the argmax of. It is 0 where it is not known."""
    picking = {*VIEWS, "ArgMax", "Cast"}
    output = behind(output, lambda node: node.outputs[0].dtype not in FLOATS and kind(node) in picking)[-1]
    return last if output.shape and isinstance(last := output.shape[-1], int) else 0


def _find_logits(uses: Uses) -> ir.Value:
    if len(uses.outputs) == 1:
        return uses.outputs[0]
    vocabularies = {rows for value in uses.inputs if value.dtype in INDEX_TYPES for rows in uses.table_rows(value)}
    # Hidden states, caches and attention's weights all go on into a product.
    inner = set(upstream(value for node in uses.nodes if kind(node) in PRODUCTS for value in operands(node)))

    def rank(output: ir.Value) -> tuple[bool, ...]:
        is_last = before_views(output).producer() not in inner
        return is_last, width(output) > 1, width(output) in vocabularies, output.dtype in FLOATS

    return max(uses.outputs, key=rank)
