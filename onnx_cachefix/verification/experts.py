"""Run 8-bit experts in float32 for the strict check. QMoE has no kernel for them that leaves the activations whole."""

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand, optional, upstream
from onnx_cachefix.graph.tensors import FLOAT
from onnx_cachefix.interface.fixed import FixedModel
from onnx_cachefix.ops.experts import EXPERTS, PACKED_EXPERTS

PACKING = ("expert_weight_bits", "block_size", "weights_prepacked", "accuracy_level")


def unpack_experts(fixed: FixedModel) -> FixedModel:
    """Put MoE in the place of each QMoE of 8 bits, in the model as it was read, and return the model."""
    for node in upstream(fixed.model.outputs):
        is_ours = attribute(node, "block_size") and not any(node.inputs[8:])
        if kind(node) == PACKED_EXPERTS and attribute(node, "expert_weight_bits") == 8 and is_ours:
            build.replace(node.outputs[0], _on_chosen_experts(node))
    return fixed


def _on_chosen_experts(node: ir.Node) -> ir.Value:
    """Only the experts that a call chooses are widened."""
    logits = operand(node, 1)
    _, chosen = build.multi_op("TopK", 2, logits, [attribute(node, "k")])
    used, inputs = op("Unique", chosen), []
    for first in (2, 5):
        levels, scales, bias = (
            each and op("Gather", each, used) for each in (optional(node, first + n) for n in range(3))
        )
        blocks = op("Reshape", op("Cast", levels, to=FLOAT.value), [0, 0, -1, attribute(node, "block_size")])
        weights = op("Mul", op("Sub", blocks, build.literal(128, FLOAT)), op("Unsqueeze", scales, [3]))
        inputs += [op("Reshape", weights, [0, 0, -1]), bias]
    form = {name: found.value for name, found in node.attributes.items() if name not in PACKING}
    return op(EXPERTS, operand(node, 0), op("Gather", logits, used, axis=1), *inputs, **form)
