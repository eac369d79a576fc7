"""Account for what an export with a symbolic context does with the context's length.

It is studied at one short length, where a cut after 512 elements is no cut and a division by the length is a constant.
So it is also made for a long context, and both must come down to the same work on one element.
"""

from collections.abc import Hashable
from itertools import zip_longest

import onnx_ir as ir

from onnx_cachefix.graph.nodes import Unsupported, kind, operands, subgraphs
from onnx_cachefix.graph.shapes import attributes_key
from onnx_cachefix.graph.tensors import raw_bytes
from onnx_cachefix.mixers.cross import attended_inputs, cut_cross_attention
from onnx_cachefix.operators.table import expand_compounds
from onnx_cachefix.step.function import Step
from onnx_cachefix.tokens.shrink import shrink_context


def account_for_context_length(short: Step, long: Step) -> None:
    """Raise `Unsupported` unless the length of the context matters to cross-attention alone."""
    steps = _for_one_element(short), _for_one_element(long)
    twins = {one.value: other.value for one, other in zip(*(step.inputs for step in steps), strict=True)}
    for one, other in zip_longest(*(step.nodes() for step in steps)):
        if one is None or other is None or not _is_same(one, other, twins):
            raise Unsupported(one or other, "depends on the context's length")
        twins.update(zip(one.outputs, other.outputs, strict=True))


def _for_one_element(step: Step) -> Step:
    step = step.copy()
    expand_compounds(step.nodes(), step.opsets)
    cut_cross_attention(step)
    attended = attended_inputs(step)
    return shrink_context(step, attended) if attended else step


def _is_same(one: ir.Node, other: ir.Node, twins: dict[ir.Value, ir.Value]) -> bool:
    return _operation(one) == _operation(other) and all(
        _holds_same(left, right, twins) for left, right in zip(operands(one), operands(other), strict=True)
    )


def _operation(node: ir.Node) -> Hashable:
    """What a node does with its operands. A subgraph is never folded, so the length can only reach it through them."""
    return kind(node), len(operands(node)), len(node.outputs), None if subgraphs(node) else attributes_key(node)


def _holds_same(left: ir.Value, right: ir.Value, twins: dict[ir.Value, ir.Value]) -> bool:
    if left.shape != right.shape:
        return False
    if left.const_value is None or right.const_value is None:
        # What has no twin and no producer is a state's past.
        return twins.setdefault(left, right) is right and left.const_value is right.const_value
    return left.const_value is right.const_value or raw_bytes(left.const_value) == raw_bytes(right.const_value)
