"""A mixture of experts as onnxruntime's MoE, or as QMoE once its stacks are packed.

The operator routes by itself, from logits. Any router fits: it gets the logarithm of each chosen share and a very low
number for the other experts, which its softmax turns into the shares over their sum.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.tensors import FLOAT, Array, Derived
from onnx_cachefix.graph.values import constant
from onnx_cachefix.lowering.emitter import Emitter
from onnx_cachefix.lowering.experts import define_mixture, mapped_mixture
from onnx_cachefix.operators.mapper import Mapper
from onnx_cachefix.ops.activation import Activation, Pairing
from onnx_cachefix.ops.experts import EXPERTS, PACKED_EXPERTS, Experts, Mixture, Stack
from onnx_cachefix.weights.quantise import INT8_ARITHMETIC

# Up to 1.26 CUDA ignores the activation's attributes, and no IR version parts those releases from any before this.
MOE_VERSION = "1.32.0"
# float16 holds it, and it lies far below the logarithm of any share.
UNCHOSEN = -1e4


def fused_experts(emitter: Emitter, mapper: Mapper, node: ir.Node, experts: Experts) -> None:
    mixture = _as_the_kernels_read_it(mapped_mixture(mapper, node, experts))
    define_mixture(emitter, mapper, node, experts.name, mixture, _operator)
    emitter.needs.add(MOE_VERSION)


def _operator(mixture: Mixture) -> ir.Value:
    (first, last), activation = mixture.stacks, mixture.activation
    logits = op("Log", op("Max", mixture.shares, build.literal(np.finfo(np.float32).tiny, FLOAT)))
    shape = op("Concat", op("Shape", mixture.chosen, end=1), [first.shape[0]], axis=0)
    logits = op("ScatterElements", op("Expand", build.literal(UNCHOSEN, FLOAT), shape), mixture.chosen, logits, axis=1)
    inputs = [mixture.x, logits if mixture.element == FLOAT else op("Cast", logits, to=mixture.element.value)]
    form = {
        "k": mixture.k,
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": activation.alpha,
        "activation_beta": activation.beta,
        "swiglu_limit": activation.limit,
    }
    if first.scales is None:
        result = op(EXPERTS, *inputs, first.weights, first.bias, last.weights, last.bias, **form)
    else:
        constants = (value for each in (first, last) for value in (each.weights, each.scales, each.bias))
        packing = {"expert_weight_bits": first.bits, "block_size": first.block, "weights_prepacked": 0}
        result = op(PACKED_EXPERTS, *inputs, *constants, **form, **packing, accuracy_level=INT8_ARITHMETIC)
    return op("Mul", mixture.widened(result), op("ReduceSum", mixture.shares, [1]))


def _as_the_kernels_read_it(mixture: Mixture) -> Mixture:
    """Return the mixture with two stacks [experts, outputs, inputs], and each gate just before its linear part."""
    *firsts, last = mixture.stacks
    width = sum(each.shape[2] for each in firsts)
    stacks = (
        _rearranged(firsts, _gates_first(mixture.activation, width), mixture.element),
        _rearranged([last], np.arange(last.shape[2]), mixture.element),
    )
    activation = replace(mixture.activation, pairing=Pairing.NEIGHBOURS, gate_first=True)
    return replace(mixture, stacks=stacks, activation=activation)


def _gates_first(activation: Activation, width: int) -> Array:
    """Return the outputs in the order gate 0, linear 0, gate 1, ..."""
    outputs = np.arange(width)
    pairs = outputs.reshape(2, -1).T if activation.pairing is Pairing.HALVES else outputs.reshape(-1, 2)
    return (pairs if activation.gate_first else pairs[:, ::-1]).ravel()


def _rearranged(stacks: Sequence[Stack], order: Array, element: ir.DataType) -> Stack:
    """Return one flipped stack with the outputs of all, in that order. It is computed as it is written."""
    if len(stacks) == 1 and stacks[0].is_flipped and (np.diff(order) == 1).all():
        return stacks[0]

    def make_blocks() -> Iterator[Array]:
        for matrices in zip(*(each.matrices() for each in stacks), strict=True):
            yield np.vstack([matrix.T for matrix in matrices])[order]

    (count, inputs, _), name, bias = stacks[0].shape, f"{stacks[0].weights.name}.rearranged", None
    if any(each.bias for each in stacks):
        biases = (np.zeros(each.shape[::2]) if (own := constant(each.bias)) is None else own for each in stacks)
        bias = build.literal(np.hstack([each.astype(np.float32) for each in biases])[:, order], element, f"{name}.bias")
    weights = build.weight(Derived(make_blocks, element, (count, len(order), inputs)), name)
    return Stack(weights, bias, is_flipped=True)
