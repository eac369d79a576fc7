"""Choose the arithmetic of a widened run, by editing the model as it was read. The file stays as it is.

A CPU computes half precision in float32, so it shows neither float16's overflow nor bfloat16's rounding. Packed
products may round their activations to 8 bits, which a widened run never does, and packed experts always do.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, optional, read_by, subgraphs, upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import BFLOAT16, FLOAT, FLOAT16
from onnx_cachefix.operators.table import COMPARISONS, NORMS, PRODUCTS, REDUCTIONS, SKIP_NORMS
from onnx_cachefix.run.bundle import Bundle, open_fixed
from onnx_cachefix.step.ops.experts import EXPERTS, PACKED_EXPERTS
from onnx_cachefix.verification.packed import unpack_products
from onnx_cachefix.verification.rotated import rotated_matrices, spell_integer_products
from onnx_cachefix.weights.quantise import PRODUCT

# float32 overflows at 2**128, and float16 at 2**16. Scaling by a power of two rounds nothing.
HEADROOM = 2.0**112
# A float32 times this, less its difference from that product, keeps bfloat16's 8 of its 24 bits (Veltkamp's splitting).
SPLITTER = 2.0**16 + 1
NO_FLOATS = COMPARISONS | {"Shape", "Size", "ArgMax", "ArgMin", "IsNaN", "IsInf", "NonZero", "QuantizeLinear"}
MAY_GROW = (
    PRODUCTS | NORMS | REDUCTIONS | {"Add", "Sub", "Mul", "Div", "Sum", "Pow", "Exp", "Reciprocal", "Cast", "CumSum"}
)
LARGEST_LEVEL = 127
PACKING = ("expert_weight_bits", "block_size", "weights_prepacked", "accuracy_level")


def in_own_type(fixed: Bundle, element: ir.DataType) -> Bundle:
    """Return the bundle, edited so that a widened run overflows where float16 does, or rounds as bfloat16 does."""
    for model in (*fixed.models, *(each.model for each in fixed.graphs[1:])):
        imitate(model, element)

    def output(value: ir.Value) -> ir.Value:
        if value.dtype != element:
            return value
        result = EFFECTS[element](value)
        result.name, result.type, result.shape = value.name, value.type, value.shape
        return result

    return fixed.changed(lambda graph: replace(graph, results=tuple(map(output, graph.results))))


def imitate(model: Model, element: ir.DataType) -> None:
    """Edit the model, to give that type's effect to each of its values that is the result of arithmetic."""
    nodes, effect = upstream(model.outputs), EFFECTS[element]
    halves = _values_in(nodes, element)
    for node in (node for node in nodes if node.outputs[0] in halves):
        if kind(node) in SKIP_NORMS:
            # The sum has that type inside the operator, whether or not it is an output.
            total = op("Add", operand(node, 0), operand(node, 1))
            node.replace_input_with(0, op("Add", operand(node, 0), op("Sub", effect(total), total)))
        if kind(node) in MAY_GROW | SKIP_NORMS:
            uses, result = tuple(node.outputs[0].uses()), effect(node.outputs[0])
            for reader, index in uses:
                reader.replace_input_with(index, result)


def _overflowed(value: ir.Value) -> ir.Value:
    return op("Mul", op("Mul", value, build.literal(HEADROOM, FLOAT)), build.literal(1 / HEADROOM, FLOAT))


def _rounded(value: ir.Value) -> ir.Value:
    large = op("Mul", value, build.literal(SPLITTER, FLOAT))
    # A mask's numbers are too large for that.
    return op("Where", op("IsInf", large), value, op("Sub", large, op("Sub", large, value)))


EFFECTS: dict[ir.DataType, Callable[[ir.Value], ir.Value]] = {FLOAT16: _overflowed, BFLOAT16: _rounded}


def _values_in(nodes: list[ir.Node], element: ir.DataType) -> set[ir.Value]:
    """A fixed file declares few types, and onnx cannot infer them past onnxruntime's own operators."""
    halves = {value for value in read_by(nodes) if value.dtype == element}
    for node in nodes:
        if kind(node) == "Cast":
            halves.update(node.outputs if attribute(node, "to") == element else ())
        elif kind(node) not in NO_FLOATS and not subgraphs(node) and not halves.isdisjoint(operands(node)):
            halves.update(node.outputs[:1] if kind(node) == "TopK" else node.outputs)
    return halves


def rounding_products(model: Model) -> list[ir.Node]:
    """Return the products that say in which arithmetic they may run."""
    nodes = upstream(model.outputs)
    return [node for node in nodes if kind(node) in (PRODUCT, PACKED_EXPERTS) and attribute(node, "accuracy_level")]


def rounds_activations(model: Model) -> bool:
    return bool(rounding_products(model) or rotated_matrices(model))


def with_integers_spelled(fixed: Bundle, *, rounds_inputs: bool) -> Bundle:
    """Return the file, read again if it has integer products, with those in float32."""
    if any(map(rotated_matrices, fixed.models)):
        fixed = open_fixed(fixed.model.path)
        for model in (*fixed.models, *(each.model for each in fixed.graphs[1:])):
            spell_integer_products(model, rounds_inputs=rounds_inputs)
    return fixed


def _divides(node: ir.Node) -> bool:
    block: int | None = attribute(node, "block_size")
    return block is not None and attribute(node, "K", block) % block == 0


def round_activations(model: Model) -> None:
    """Round each block of activations before its product, so that the effect is known without the runtime's kernel."""
    top, tiny = (build.literal(each, FLOAT) for each in (LARGEST_LEVEL, np.finfo(np.float32).tiny))
    # Of QMoE's two products, only the first can be reached.
    for node in (node for node in rounding_products(model) if _divides(node)):
        source = operand(node, 0)
        blocks = op("Reshape", source, [-1, attribute(node, "block_size")])
        scales = op("Max", op("Div", op("ReduceMax", op("Abs", blocks), [1]), top), tiny)
        rounded = op("Mul", op("Round", op("Div", blocks, scales)), scales)
        node.replace_input_with(0, op("Reshape", rounded, op("Shape", source), allowzero=1))
    unpack_products(model)


def unpack_experts(fixed: Bundle) -> Bundle:
    """Put MoE in the place of each QMoE of 8 bits, and return the model.

    QMoE has no kernel for them that leaves the activations whole.
    """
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
