"""Tell what kind of attention an export has, once it could not be rewritten and whatever its inputs mean."""

import contextlib

import numpy as np
import onnx_ir as ir

from onnx_cachefix.files.read import Model
from onnx_cachefix.frontends.sizes import Extents
from onnx_cachefix.frontends.whole.causality import visible
from onnx_cachefix.frontends.whole.step import SLOTS
from onnx_cachefix.frontends.whole.study import LENGTHS, Folded
from onnx_cachefix.graph.nodes import Unknown, kind, operand, operands, upstream
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import Dims, dims, is_static
from onnx_cachefix.operators.table import PRODUCTS
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import CACHE
from onnx_cachefix.step.uses import Uses


def self_attention(model: Model) -> dict[ir.Node, bool] | None:
    """Each Softmax in which a call's tokens attend to each other and no more, with whether it is causal anywhere.

    The text is the longest that works, since a prefix may see both ways. Returns None if no length does.
    """
    export = Step.without_roles(model)
    declared = [each.shape[1] for each in export.inputs if each.rank in (2, 3)]
    fixed = [dim for dim in declared if isinstance(dim, int)]
    for length in fixed[:1] if fixed == declared else (SLOTS, SLOTS // 2, SLOTS // 4, *LENGTHS):
        with contextlib.suppress(InvalidNode, Unknown, EvaluationError):
            return _measure(Folded.at(export, Extents(unexplained=CACHE).of_text(length)).step) if length > 1 else {}
    return None


def _measure(step: Step) -> dict[ir.Node, bool]:
    uses = Uses.of(step)
    products = {node.outputs[0] for node in uses.nodes if kind(node) in PRODUCTS and uses.sources(node.outputs[0])}
    found = {}
    for node in (node for node in uses.attentions if kind(node) == "Softmax"):
        logits, (keys, queries) = operand(node, 0), map(uses.sources, uses.keys_of(node))
        *_, count, slots = (0, 0, *dims(logits)) if is_static(logits) else (0, 0)
        if count < 2 or slots not in (count, count + 1) or not keys <= queries:  # one more may be a sink
            continue
        read = dict.fromkeys([logits, *(value for each in upstream([logits], products) for value in operands(each))])
        given = [value for value in read if value in products or value in uses.inputs]
        region = Region(given, [logits], step.opsets)
        # Ones show every token in a mask, but as positions they would begin a new text each.
        runs = (
            region(*(np.zeros(dims(v)) if v in products else fill(dims(v)) for v in given))
            for fill in (np.ones, _counts)
        )
        found[node] = any(_hides_a_next_token(visible(run[0][..., :count])) for run in runs)
    return found


def _counts(shape: Dims) -> Array:
    return np.broadcast_to(np.arange(shape[-1]), shape) if shape else np.array(0)


def _hides_a_next_token(seen: Array) -> bool:
    back, ahead = (np.diagonal(seen, offset, -2, -1) for offset in (-1, 1))
    return bool((back & ~ahead).any())
