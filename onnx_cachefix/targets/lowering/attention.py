"""Attention and cross-attention in standard operators. No form copies keys or values for the heads that share them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import operand, operands
from onnx_cachefix.graph.tensors import END, FLOAT, Array
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.mapper import Axes, Extent, Mapped, Mapper, shape_tensor
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.attention import Attend, Attention, CrossAttend
from onnx_cachefix.step.vmap import vmap
from onnx_cachefix.targets.conventions.call import count_to, swap_tokens_and_heads
from onnx_cachefix.targets.conventions.encoded import KeptContextCall
from onnx_cachefix.targets.lowering.emitter import Emitter
from onnx_cachefix.targets.lowering.masks import Mask, attention_mask

SWAP_LAST = [0, 1, 3, 2]
# Those whose Attention has a CUDA kernel.
ATTENTION_OPSETS = (23, 24)


@dataclass(frozen=True)
class Scores:
    """Each form takes a query of [rows, tokens, *head_shape(), dim], and returns the output laid out alike."""

    record: Attention
    mask: Mask | None
    # The query's type, and that of the output.
    element: ir.DataType
    value_type: ir.DataType

    def head_shape(self) -> tuple[int, ...]:
        return (self.record.heads,)

    def over_heads(self, mask: Mask) -> ir.Value:
        """The mask, laid out to broadcast over the scores."""
        return build.cast(mask.value, self.element)

    def attend(self, query: ir.Value, keys: ir.Value, values: ir.Value) -> ir.Value:
        """For a GPU: the heads of a group become more rows of one product, so each cache is read once."""
        rows = self.grouped_query(self.scaled(query))
        # keys @ query.T needs no transposed cache, whatever the runtime fuses.
        products = op("Transpose", op("MatMul", keys, op("Transpose", rows, perm=SWAP_LAST)), perm=SWAP_LAST)
        return self.by_token(op("MatMul", self.grouped_weights(products), values))

    def grouped(self, by_head: ir.Value, width: int) -> ir.Value:
        """[rows, heads, tokens, width] as [rows, kv_heads, group * tokens, width]. A width of 0 is kept as it is."""
        return op("Reshape", by_head, [0, self.record.kv_heads, -1, width])

    def grouped_query(self, query: ir.Value) -> ir.Value:
        return self.grouped(swap_tokens_and_heads(query), self.record.key_dim)

    def grouped_weights(self, products: ir.Value) -> ir.Value:
        return self.grouped(self.weights(op("Reshape", products, [0, self.record.heads, -1, 0])), 0)

    def by_token(self, grouped: ir.Value) -> ir.Value:
        by_head = op("Reshape", grouped, [0, self.record.heads, -1, self.record.value_dim])
        return swap_tokens_and_heads(by_head)

    def scaled(self, query: ir.Value) -> ir.Value:
        return op("Mul", query, build.number(self.record.scale / (self.record.softcap or 1), self.element))

    def weights(self, scores: ir.Value) -> ir.Value:
        record = self.record
        if record.softcap is not None:
            scores = op("Mul", op("Tanh", scores), build.number(record.softcap, self.element))
        if self.mask is not None:
            scores = op("Add", scores, self.over_heads(self.mask))
        if record.visibility.sinks is None:
            weights = op("Softmax", scores, axis=-1)
        else:
            column = op("Concat", op("Shape", scores, end=-1), [1], axis=0)
            by_head = np.reshape(record.visibility.sinks, (*self.head_shape(), 1, 1))
            sinks = op("Expand", build.number(by_head, self.element), column)
            weights = op("Slice", op("Softmax", op("Concat", scores, sinks, axis=-1), axis=-1), [0], [-1], [-1])
        return build.cast(build.typed(weights, self.element, None), self.value_type)


class BroadcastScores(Scores):
    """For float32, which runs on CPUs: the heads of a group lie along an axis that the cache broadcasts over.

    Each head is then a product of its own, which the CPU kernels neither repack nor spread unevenly over threads, and
    the heads that read the same keys follow each other. onnxruntime folds the Transpose of the keys into the product.
    """

    def head_shape(self) -> tuple[int, ...]:
        return self.record.kv_heads, self.record.heads // self.record.kv_heads

    def over_heads(self, mask: Mask) -> ir.Value:
        if not mask.per_head:
            return op("Unsqueeze", mask.value, [2])
        shape = op("Concat", [0, *self.head_shape()], op("Shape", mask.value, start=2), axis=0)
        return op("Reshape", mask.value, shape)

    def attend(self, query: ir.Value, keys: ir.Value, values: ir.Value) -> ir.Value:
        # Scaled right before the product, it would become the product's alpha, which rules out the one-row kernel.
        by_head = op("Transpose", self.scaled(query), perm=[0, 2, 3, 1, 4])
        # Through an Unsqueeze, onnxruntime would merge the keys' Transpose with an earlier one into a slow copy.
        keys, values = op("Reshape", keys, [0, 0, 1, -1, self.record.key_dim]), op("Unsqueeze", values, [2])
        products = op("MatMul", by_head, op("Transpose", keys, perm=[0, 1, 2, 4, 3]))
        return op("Transpose", op("MatMul", self.weights(products), values), perm=[0, 3, 1, 2, 4])


class OperatorScores(Scores):
    """The Attention operator: few launches on a GPU, and on a CPU no cast of a float16 cache.

    A group's heads become more rows of the query. Given grouped heads and a mask, CUDA would copy the cache for each.
    """

    def attend(self, query: ir.Value, keys: ir.Value, values: ir.Value) -> ir.Value:
        record, mask = self.record, None
        if self.mask is not None:
            mask = self.over_heads(self.mask)
            if self.mask.per_head:
                mask = self.grouped(mask, 0)
            elif record.heads > record.kv_heads:
                mask = op("Tile", mask, [1, 1, record.heads // record.kv_heads, 1])
        return self.by_token(op("Attention", self.grouped_query(query), keys, values, mask, scale=record.scale))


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
    scores = _scores(node, layer.record, mask, has_operator=emitter.opset in ATTENTION_OPSETS)
    _weigh(mapper, node, scores, keys, values)


def cross_attend(emitter: Emitter, mapper: Mapper, node: ir.Node, layer: CrossAttend) -> None:
    keys, values = emitter.context.keys_and_values(node, layer.record)
    mask = emitter.context.mask(layer.record)
    # The operator wants a mask with a row for each query.
    scores = _scores(node, layer.record, mask, has_operator=emitter.opset in ATTENTION_OPSETS and not mask)
    _weigh(mapper, node, scores, keys, values)


def attend_to_kept_context(emitter: Emitter, mapper: Mapper, node: ir.Node, layer: CrossAttend) -> None:
    """Attend to the kept elements and to the new ones, each where they lie. One of the two parts is empty."""
    call, record, query = cast(KeptContextCall, emitter.call), layer.record, operand(node, 0)
    scores = Scores(record, emitter.context.mask(record), dtype(query), dtype(node.outputs[0]))
    news, parts = emitter.context.keys_and_values(node, record), []
    for port, new, width in zip(call.context_ports[node], news, (record.key_dim, record.value_dim), strict=True):
        emitter.presents[port] = new
        parts.append([build.typed(call.shaped(port.past, record.kv_heads, width), dtype(new), None), new])
    keys, values = parts
    rows = scores.grouped_query(scores.scaled(mapper.view(query, (record.heads, record.key_dim))))
    products = (op("MatMul", rows, op("Transpose", build.cast(each, dtype(query)), perm=SWAP_LAST)) for each in keys)
    weights = scores.grouped_weights(op("Concat", *products, axis=3))
    kept = op("Shape", keys[0], start=2, end=3)
    shares = op("Slice", weights, [0], kept, [3]), op("Slice", weights, kept, [END], [3])
    mixed = (
        op("MatMul", share, build.cast(each, scores.value_type)) for share, each in zip(shares, values, strict=True)
    )
    mapper.define(node, scores.by_token(op("Add", *mixed)), (record.heads, record.value_dim))


def _after(learned: Array, cache: ir.Value, rows: Extent) -> ir.Value:
    by_row = op("Expand", build.number(learned, dtype(cache)), shape_tensor(rows, 1, 1, 1))
    return build.typed(op("Concat", by_row, cache, axis=2), dtype(cache), None)


def _over_slots(emitter: Emitter, work: Step, caches: Sequence[ir.Value]) -> list[ir.Value]:
    """The keys and the values of all slots, from what the caches store. A slot is mapped as a token is."""
    call, inputs = emitter.call, {}
    for argument, cache in zip(work.arguments, caches, strict=True):
        by_slot = build.typed(swap_tokens_and_heads(cache), dtype(cache), None)
        inputs[argument] = Mapped(build.cast(by_slot, dtype(argument)), dims(argument)[2:], per_row=True)
    slots = emitter.within_table(op("Unsqueeze", count_to(call.cache_length), [0]))
    inputs[work.position] = Mapped(build.cast(slots, dtype(work.position)), (), per_row=False)
    mapper = vmap(work, Axes(call.axes.rows, call.cache_length, inputs), emitter.lower)
    return [
        build.typed(swap_tokens_and_heads(mapper.view(each, dims(each))), dtype(each), None) for each in work.outputs
    ]


def _scores(node: ir.Node, record: Attention, mask: Mask | None, *, has_operator: bool) -> Scores:
    """Return the form that suits the layer."""
    element, value_type = dtype(operand(node, 0)), dtype(node.outputs[0])
    is_simple = record.softcap is None and record.visibility.sinks is None and element == value_type
    # TensorRT builds no Attention of a single head.
    form = OperatorScores if has_operator and is_simple and record.kv_heads > 1 else Scores
    return (BroadcastScores if element == FLOAT else form)(record, mask, element, value_type)


def _weigh(mapper: Mapper, node: ir.Node, scores: Scores, keys: ir.Value, values: ir.Value) -> None:
    query = mapper.view(operand(node, 0), (*scores.head_shape(), scores.record.key_dim))
    # A source that computes in a wider type than it stores is followed in that.
    mixed = scores.attend(query, build.cast(keys, scores.element), build.cast(values, scores.value_type))
    mapper.define(node, mixed, (*scores.head_shape(), scores.record.value_dim))
