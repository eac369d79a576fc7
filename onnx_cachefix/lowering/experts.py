"""A mixture of experts in standard operators, whose shapes depend on no data.

Each expert's tokens are cut into tiles of one size, and a Loop takes the tiles that hold any. So one expert's matrices
are copied at a time, and once for a tile, not for each token.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.bodies import body
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import MICROSOFT, operands
from onnx_cachefix.graph.tensors import FLOAT, INT64
from onnx_cachefix.graph.values import dtype, size
from onnx_cachefix.lowering.emitter import Emitter
from onnx_cachefix.operators.mapper import Mapper
from onnx_cachefix.ops.experts import TILE, Experts, Mixture, Stack, WrittenExperts

BOOL = ir.DataType.BOOL
# A tile holds this many times an expert's even share of the tokens, so that few experts need a second one.
TILE_SHARES = 2


def mix_experts(emitter: Emitter, mapper: Mapper, node: ir.Node, experts: Experts) -> None:
    is_single = mapper.lead(per_row=True, last_only=mapper.last_only) == (1, 1)
    write = _for_one_token if is_single else _by_tiles
    define_mixture(emitter, mapper, node, experts.name, mapped_mixture(mapper, node, experts), write)


def mapped_mixture(mapper: Mapper, node: ir.Node, experts: Experts) -> Mixture:
    """Return the node's operands, with the tokens of all rows along one axis."""

    def flat(value: ir.Value, element: ir.DataType) -> ir.Value:
        rows = op("Reshape", mapper.spread(node, value, (size(value),)), [-1, size(value)])
        return rows if value.dtype == element else op("Cast", rows, to=element.value)

    (x, chosen, shares, *_), stacks = operands(node), experts.stacks(node)
    element = dtype(stacks[0].weights)
    inputs = flat(x, element), flat(chosen, INT64), flat(shares, FLOAT)
    return Mixture(*inputs, stacks, experts.activation, size(chosen), element)


def define_mixture(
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
    hits, shares, rows = (
        op("Reshape", each, by_tile) for each in (hits, op("GatherElements", shares, rows, axis=1), rows)
    )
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
