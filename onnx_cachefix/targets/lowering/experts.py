"""A mixture of experts: in standard operators, whose shapes depend on no data, or as onnxruntime's MoE and QMoE."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import body, op
from onnx_cachefix.graph.nodes import MICROSOFT, operands
from onnx_cachefix.graph.tensors import FLOAT, INT64, Array, Derived
from onnx_cachefix.graph.values import constant, dtype, size
from onnx_cachefix.operators.mapper import Mapper
from onnx_cachefix.step.ops.experts import (
    EXPERTS,
    PACKED_EXPERTS,
    TILE,
    Activation,
    Experts,
    Mixture,
    Pairing,
    Stack,
    WrittenExperts,
)
from onnx_cachefix.targets.lowering.emitter import Emitter
from onnx_cachefix.weights.quantise import INT8_ARITHMETIC

BOOL = ir.DataType.BOOL
# A tile holds this many times an expert's even share of the tokens, so that few experts need a second one.
TILE_SHARES = 2
# Up to 1.26 CUDA ignores the activation's attributes, and no IR version parts those releases from any before this.
MOE_VERSION = "1.32.0"
# float16 holds it, and it lies far below the logarithm of any share.
UNCHOSEN = -1e4


def mix_experts(emitter: Emitter, mapper: Mapper, node: ir.Node, experts: Experts) -> None:
    is_single = mapper.lead(per_row=True, last_only=mapper.last_only) == (1, 1)
    write = _for_one_token if is_single else _by_tiles
    _define_mixture(emitter, mapper, node, experts.name, _mapped_mixture(mapper, node, experts), write)


def fused_experts(emitter: Emitter, mapper: Mapper, node: ir.Node, experts: Experts) -> None:
    mixture = _as_the_kernels_read_it(_mapped_mixture(mapper, node, experts))
    _define_mixture(emitter, mapper, node, experts.name, mixture, _operator)
    emitter.needs.add(MOE_VERSION)


def _mapped_mixture(mapper: Mapper, node: ir.Node, experts: Experts) -> Mixture:
    """Return the node's operands, with the tokens of all rows along one axis."""

    def flat(value: ir.Value, element: ir.DataType) -> ir.Value:
        rows = op("Reshape", mapper.spread(node, value, (size(value),)), [-1, size(value)])
        return rows if value.dtype == element else op("Cast", rows, to=element.value)

    (x, chosen, shares, *_), stacks = operands(node), experts.stacks(node)
    element = dtype(stacks[0].weights)
    inputs = flat(x, element), flat(chosen, INT64), flat(shares, FLOAT)
    return Mixture(*inputs, stacks, experts.activation, size(chosen), element)


def _define_mixture(
    emitter: Emitter, mapper: Mapper, node: ir.Node, name: str, mixture: Mixture, write: Callable[[Mixture], ir.Value]
) -> None:
    """Define the node's output as what `write` makes of the mixture, and note that for the quantiser."""
    result, element = write(mixture), dtype(node.outputs[0])
    emitter.mixtures.append(WrittenExperts(name, mixture, result, write))
    mapper.define(node, result if element == FLOAT else op("Cast", result, to=element.value), None)


def _product(stack: Stack, x: ir.Value, number: ir.Value) -> ir.Value:
    weights, bias = (each and op("Gather", each, number) for each in (stack.weights, stack.bias))
    if stack.scales is None or stack.block is None:
        return op("Gemm", x, weights, *filter(None, [bias]), transB=int(stack.is_flipped))
    _, inputs, outputs = stack.shape
    levels, scales = op("Reshape", weights, [outputs, inputs // stack.block, -1]), op("Gather", stack.scales, number)
    form = {"K": inputs, "N": outputs, "bits": stack.bits, "block_size": stack.block}
    result = op(f"{MICROSOFT}.MatMulNBits", x, levels, scales, **form)
    return result if bias is None else op("Add", result, bias)


def _for_one_token(mixture: Mixture) -> ir.Value:
    """Float stacks then need no Loop, which CUDA graphs and some compilers cannot take."""
    return mixture.by_gathering() if mixture.stacks[0].scales is None else _by_tiles(mixture)


def _by_tiles(mixture: Mixture) -> ir.Value:
    """Each expert's tokens are cut into tiles of one size, and a Loop takes the tiles that hold any.

    So one expert's matrices are copied at a time, and once for a tile, not for each token.
    """
    count, tokens = mixture.stacks[0].shape[0], op("Shape", mixture.chosen, end=1)
    tile = op("Min", _divide_up(op("Mul", tokens, [TILE_SHARES * mixture.k]), build.literal([count], INT64)), tokens)
    tiles_each = _divide_up(tokens, tile)
    padded, by_tile = op("Mul", tiles_each, tile), op("Concat", [-1], tile, [1], axis=0)

    # [experts, padded]. Tokens that only pad choose no expert.
    blank, places = _zeros(op("Concat", [count], padded, axis=0)), op("Transpose", mixture.chosen)
    ones = op("Expand", build.literal(1, FLOAT), op("Shape", places))
    hits, shares = (op("ScatterElements", blank, places, each) for each in (ones, op("Transpose", mixture.shares)))
    # [tiles, tile, 1]. Each expert's own tokens come first, and others fill its last tile.
    hits, rows = build.multi_op("TopK", 2, hits, padded)
    shares = op("GatherElements", shares, rows, axis=1)
    hits, shares, rows = (op("Reshape", each, by_tile) for each in (hits, shares, rows))
    is_used = op("Reshape", op("Gather", hits, [0], axis=1), [-1])
    _, used_first = build.multi_op("TopK", 2, is_used, op("Shape", is_used))
    x = op("Pad", mixture.x, op("Concat", [0, 0], op("Sub", padded, tokens), [0], axis=0))

    turn, goes_on = build.variable(INT64, []), build.variable(BOOL, [])
    shape: list[int | str] = ["padded_tokens", mixture.stacks[-1].shape[2]]
    total = build.variable(FLOAT, shape)
    index = op("Gather", used_first, turn)
    own_hits, own_shares, own_rows = (op("Gather", each, index) for each in (hits, shares, rows))
    number = op("Div", index, op("Squeeze", tiles_each))
    result = mixture.expert(op("GatherND", x, own_rows), partial(_product, number=number))
    # A share of zero would not hide a filler's overflow.
    terms = op("Where", op("Cast", own_hits, to=BOOL.value), op("Mul", result, own_shares), np.zeros((), np.float32))
    # A tile's rows differ, so this needs no reduction, which TensorRT lacks.
    sums = op("Add", op("GatherND", total, own_rows), terms)
    following = build.typed(op("ScatterND", total, own_rows, sums), FLOAT, shape)
    # CUDA would wait for an Identity of `goes_on` in each turn, and OpenVINO refuses an input as an output.
    always = build.typed(op("Constant", value=ir.tensor(np.array(True))), BOOL, [])
    graph = body(TILE, [turn, goes_on, total], [always, following])

    turns = op("Cast", op("ReduceSum", is_used, keepdims=0), to=INT64.value)
    summed = op("Loop", turns, np.array(True), _zeros(op("Shape", x)), body=graph)
    return op("Slice", summed, [0], tokens, [0])


def _divide_up(dividend: ir.Value, divisor: ir.Value) -> ir.Value:
    return op("Div", op("Add", dividend, op("Sub", divisor, [1])), divisor)


def _zeros(shape: ir.Value) -> ir.Value:
    return op("Expand", build.literal(0, FLOAT), shape)


def _operator(mixture: Mixture) -> ir.Value:
    """MoE, or QMoE once the stacks are packed. It routes by itself, from logits.

    Any router fits: it gets the logarithm of each chosen share and a very low number for the other experts, which its
    softmax turns into the shares over their sum.
    """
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
