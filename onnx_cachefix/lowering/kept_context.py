"""Cross-attention for a runtime that keeps the context's keys and values from its first call."""

from typing import cast

import onnx_ir as ir

from onnx_cachefix.conventions.call import SWAP_TOKENS_AND_HEADS
from onnx_cachefix.conventions.encoded import KeptContextCall
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import operand
from onnx_cachefix.graph.tensors import END
from onnx_cachefix.graph.values import dtype
from onnx_cachefix.lowering.emitter import Emitter
from onnx_cachefix.lowering.scores import SWAP_LAST, Scores
from onnx_cachefix.operators.mapper import Mapper
from onnx_cachefix.ops.attention import CrossAttend


def attend_to_kept_context(emitter: Emitter, mapper: Mapper, node: ir.Node, layer: CrossAttend) -> None:
    """Attend to the kept elements and to the new ones, each where they lie. One of the two parts is empty."""
    call, record, query = cast(KeptContextCall, emitter.call), layer.record, operand(node, 0)
    scores = Scores(record, emitter.context.mask(record), dtype(query), dtype(node.outputs[0]))
    parts = []
    for port, new, width in zip(
        call.context_ports[node],
        emitter.context.keys_and_values(node, record),
        (record.key_dim, record.value_dim),
        strict=True,
    ):
        emitter.presents[port] = new
        parts.append([build.typed(call.shaped(port.past, record.kv_heads, width), dtype(new), None), new])
    keys, values = parts
    by_head = op(
        "Transpose", scores.scaled(mapper.view(query, (record.heads, record.key_dim))), perm=SWAP_TOKENS_AND_HEADS
    )
    grouped = scores.grouped(by_head, record.key_dim)
    products = (op("MatMul", grouped, op("Transpose", build.cast(each, dtype(query)), perm=SWAP_LAST)) for each in keys)
    weights = scores.grouped(
        scores.weights(op("Reshape", op("Concat", *products, axis=3), [0, record.heads, -1, 0])), 0
    )
    kept = op("Shape", keys[0], start=2, end=3)
    shares = op("Slice", weights, [0], kept, [3]), op("Slice", weights, kept, [END], [3])
    mixed = (
        op("MatMul", share, build.cast(each, scores.value_type)) for share, each in zip(shares, values, strict=True)
    )
    mapper.define(node, scores.by_token(op("Add", *mixed)), (record.heads, record.value_dim))
