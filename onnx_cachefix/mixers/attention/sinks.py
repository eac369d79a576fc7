"""Write sinks that are spelled with a log-sum-exp as one more logit, which is the form that a record has.

Before: `(softmax(scores) @ values) * sigmoid(logsumexp(scores) - sinks)`.
After: `softmax(concat(scores, sinks))[..., :-1] @ values`.
"""

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands
from onnx_cachefix.graph.paths import behind, is_reshape
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Step


def sinks_as_logits(step: Step) -> None:
    """Rewrites the nodes in place."""
    nodes = step.nodes()
    if not any(kind(node) == "ReduceLogSumExp" for node in nodes):
        return
    dependence, shapes = Dependence.of(step), Shapes(step.opsets)
    for node in (node for node in nodes if kind(node) == "Mul" and all(map(is_static, operands(node)))):
        for mixed, gate in (operands(node), operands(node)[::-1]):
            softmax = _behind(mixed, "MatMul", "Softmax")
            shifted, total = _behind(gate, "Sigmoid", "Sub"), _behind(gate, "Sigmoid", "Sub", "ReduceLogSumExp")
            if softmax is None or shifted is None or total is None or dependence.varies(sinks := operand(shifted, 1)):
                continue
            scores = operand(softmax, 0)
            column = (*dims(scores)[:-1], 1)
            is_one_for_each_row = dims(gate) == column == (*dims(mixed)[:-1], 1) and size(shifted.outputs[0]) == size(
                gate
            )
            is_their_total = is_one_for_each_row and _over_last_axis(total, softmax)
            if is_their_total and _unchanged(operand(total, 0)) is _unchanged(scores):
                logits = build.cast(shapes.op("Expand", sinks, dims(shifted.outputs[0])), dtype(scores))
                weights = shapes.op(
                    "Softmax", shapes.op("Concat", scores, build.reshape(logits, column), axis=-1), axis=-1
                )
                build.replace(softmax.outputs[0], shapes.op("Slice", weights, [0], [-1], [-1]))
                build.replace(node.outputs[0], build.cast(mixed, dtype(node.outputs[0])))


def _unchanged(value: ir.Value) -> ir.Value:
    return behind(value, lambda node: is_reshape(node) or kind(node) == "Cast")[-1]


def _behind(value: ir.Value, *operators: str) -> ir.Node | None:
    """The last of `operators`, if they lie one behind the other on the first inputs that lead to `value`."""
    node = None
    for name in operators:
        node = _unchanged(value).producer()
        if node is None or kind(node) != name:
            return None
        value = operand(node, 0)
    return node


def _over_last_axis(total: ir.Node, softmax: ir.Node) -> bool:
    axes, last = constant(total.inputs[1]) if len(total.inputs) > 1 else None, (-1, len(dims(operand(softmax, 0))) - 1)
    is_alike = dims(operand(total, 0)) == dims(operand(softmax, 0))
    is_last = axes is not None and axes.size == 1 and axes.item() in last
    return is_alike and is_last and attribute(softmax, "axis", -1) in last
