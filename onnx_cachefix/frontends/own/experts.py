"""Spell a lowered mixture of experts as exporters do, with each token gathering its experts' matrices."""

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands, optional, upstream
from onnx_cachefix.graph.tensors import FLOAT
from onnx_cachefix.graph.values import dtype
from onnx_cachefix.ops.activation import Activation, Curve, Pairing
from onnx_cachefix.ops.experts import EXPERTS, PACKED_EXPERTS, TILE, Mixture, Stack, pairs, weighted_sum
from onnx_cachefix.step.function import Step

ROUNDED = "holds quantised experts, which cannot be taken apart again"


def spell_experts(step: Step) -> None:
    """Rewrites the nodes in place."""
    for node in step.nodes():
        if kind(node) == PACKED_EXPERTS:
            raise Unsupported(node, ROUNDED)
        if kind(node) == EXPERTS:
            build.replace(node.outputs[0], _from_operator(node))
        loop = operand(node, 0).producer() if kind(node) == "Slice" else None
        if loop and kind(loop) == "Loop" and (body := attribute(loop, "body")).name == TILE:
            build.replace(node.outputs[0], _from_tiles(loop, body))


def _from_operator(node: ir.Node) -> ir.Value:
    form = (attribute(node, name) for name in ("activation_type", "swiglu_fusion", "normalize_routing_weights"))
    if tuple(form) != ("swiglu", 1, 1) or any(node.inputs[6:]):
        raise Unsupported(node, "has a form that this tool never writes")
    stacks = tuple(Stack(operand(node, index), optional(node, index + 1), is_flipped=True) for index in (2, 4))
    k, element, x = attribute(node, "k"), dtype(stacks[0].weights), operand(node, 0)
    logits, chosen = build.multi_op("TopK", 2, op("Cast", operand(node, 1), to=FLOAT.value), [k])
    activation = Activation(
        Curve.SWISH,
        Pairing.NEIGHBOURS,
        alpha=attribute(node, "activation_alpha", 1.0),
        beta=attribute(node, "activation_beta", 0.0),
        limit=attribute(node, "swiglu_limit"),
    )
    mixture = Mixture(
        op("Reshape", x, [-1, stacks[0].shape[1]]), chosen, op("Softmax", logits), stacks, activation, k, element
    )
    return op("Reshape", op("Cast", mixture.by_gathering(), to=element.value), op("Shape", x))


def _from_tiles(loop: ir.Node, body: ir.Graph) -> ir.Value:
    """The body reads a tile's rows, computes one expert on them, and weighs the result."""
    if any(node.domain for node in body):
        raise Unsupported(loop, ROUNDED)
    inside = list(body)
    reading = next(node for node in inside if kind(node) == "GatherND" and operand(node, 0) not in body.inputs)
    adding = _producer(operand(_producer(body.outputs[1]), 2))
    weighing = _producer(operand(_producer(operand(adding, 1)), 1))
    # The last scatter before the Loop lays out each token's shares by expert.
    shares_by_tile = upstream([operand(weighing, 1)])
    laying = _producer(operand(next(node for node in reversed(shares_by_tile) if kind(node) == "GatherElements"), 0))
    chosen, shares = (operand(_producer(value), 0) for value in operands(laying)[1:])
    nodes = [node for node in upstream([operand(weighing, 0)], reading.outputs) if node in inside]
    stacks = {node: _stack(node) for node in nodes if kind(node) == "Gemm"}
    rows, numbers = pairs(operand(_producer(operand(reading, 0)), 0), chosen, next(iter(stacks.values())).shape[1])
    copies = {reading.outputs[0]: rows}
    for node in (node for node in nodes if not copies.keys().isdisjoint(operands(node))):
        if node in stacks:
            copies[node.outputs[0]] = stacks[node].gathered_product(copies[operand(node, 0)], numbers)
        else:
            copies = build.clone([node], copies)
    return weighted_sum(copies[operand(weighing, 0)], shares)


def _stack(gemm: ir.Node) -> Stack:
    weights, *bias = (operand(_producer(value), 0) for value in operands(gemm)[1:])
    return Stack(weights, next(iter(bias), None), bool(attribute(gemm, "transB")))


def _producer(value: ir.Value) -> ir.Node:
    if (node := value.producer()) is None:
        raise Unsupported(None, f"its experts read '{value.name}' in a way that this tool never writes")
    return node
