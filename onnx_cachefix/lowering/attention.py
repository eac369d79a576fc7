"""Attention and cross-attention in standard operators."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.conventions.call import SWAP_TOKENS_AND_HEADS, count_to
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import operand, operands
from onnx_cachefix.graph.tensors import FLOAT, Array
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.lowering.emitter import Emitter
from onnx_cachefix.lowering.masks import Mask, attention_mask
from onnx_cachefix.lowering.scores import BroadcastScores, OperatorScores, Scores
from onnx_cachefix.operators.mapper import Axes, Extent, Mapped, Mapper, shape_tensor
from onnx_cachefix.ops.attention import Attend, Attention, CrossAttend
from onnx_cachefix.step.function import Step
from onnx_cachefix.tokens.vmap import vmap

# Those whose Attention has a CUDA kernel.
ATTENTION_OPSETS = (23, 24)


def attend(emitter: Emitter, mapper: Mapper, node: ir.Node, layer: Attend) -> None:
    call, ports = emitter.call, emitter.call.ports_of(node, layer)
    for port, new in zip(ports, operands(node)[1:], strict=True):
        if port not in emitter.presents:
            emitter.presents[port] = call.write(port.past, mapper.shaped(mapper.mapped[new], dims(new)), *dims(new))
    written = [build.typed(emitter.presents[port], dtype(port.past), None) for port in ports]
    keys, values = written if layer.slot_work is None else _over_slots(emitter, layer.slot_work, written)
    mask = attention_mask(layer.record.visibility, call, last_only=mapper.last_only)
    if (prefix := layer.record.prefix) is not None:
        keys, values = _after(prefix.keys, keys, call.axes.rows), _after(prefix.values, values, call.axes.rows)
        padded = op("Pad", mask.value, [prefix.keys.shape[1], 0], None, [-1])
        mask = replace(mask, value=build.typed(padded, FLOAT, None))
    _weigh(mapper, node, layer.record, keys, values, mask, has_operator=emitter.opset in ATTENTION_OPSETS)


def _after(learned: Array, cache: ir.Value, rows: Extent) -> ir.Value:
    by_row = op("Expand", build.number(learned, dtype(cache)), shape_tensor(rows, 1, 1, 1))
    return build.typed(op("Concat", by_row, cache, axis=2), dtype(cache), None)


def cross_attend(emitter: Emitter, mapper: Mapper, node: ir.Node, layer: CrossAttend) -> None:
    keys, values = emitter.context.keys_and_values(node, layer.record)
    mask = emitter.context.mask(layer.record)
    # The operator wants a mask with a row for each query.
    _weigh(mapper, node, layer.record, keys, values, mask, has_operator=emitter.opset in ATTENTION_OPSETS and not mask)


def _over_slots(emitter: Emitter, work: Step, caches: Sequence[ir.Value]) -> list[ir.Value]:
    """The keys and the values of all slots, from what the caches store. A slot is mapped as a token is."""
    call, limit, inputs = emitter.call, emitter.program.limit, {}
    for argument, cache in zip(work.arguments, caches, strict=True):
        by_slot = build.typed(op("Transpose", cache, perm=SWAP_TOKENS_AND_HEADS), dtype(cache), None)
        inputs[argument] = Mapped(build.cast(by_slot, dtype(argument)), dims(argument)[2:], per_row=True)
    slots = op("Unsqueeze", count_to(call.cache_length), [0])
    # A slot that no token uses may lie past the source's own table.
    slots = slots if limit is None else op("Min", slots, limit.count - 1)
    inputs[work.position] = Mapped(build.cast(slots, dtype(work.position)), (), per_row=False)
    mapper = vmap(work, Axes(call.axes.rows, call.cache_length, inputs), emitter.lower)
    return [
        build.typed(op("Transpose", mapper.view(each, dims(each)), perm=SWAP_TOKENS_AND_HEADS), dtype(each), None)
        for each in work.outputs
    ]


def _weigh(
    mapper: Mapper,
    node: ir.Node,
    record: Attention,
    keys: ir.Value,
    values: ir.Value,
    mask: Mask | None,
    *,
    has_operator: bool,
) -> None:
    query, element = operand(node, 0), dtype(node.outputs[0])
    is_simple = record.softcap is None and record.visibility.sinks is None and dtype(query) == element
    # TensorRT builds no Attention of a single head.
    form = OperatorScores if has_operator and is_simple and record.kv_heads > 1 else Scores
    scores = (BroadcastScores if dtype(query) == FLOAT else form)(record, mask, dtype(query), element)
    by_head = mapper.view(query, (*scores.head_shape(), record.key_dim))
    # A source that computes in a wider type than it stores is followed in that.
    mixed = scores.attend(by_head, build.cast(keys, dtype(query)), build.cast(values, element))
    mapper.define(node, mixed, (*scores.head_shape(), record.value_dim))
