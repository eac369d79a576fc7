"""Attention over a written cache in standard operators. No form copies keys or values for the heads that share them."""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.conventions.call import SWAP_TOKENS_AND_HEADS
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.lowering.masks import Mask
from onnx_cachefix.ops.attention import Attention

SWAP_LAST = [0, 1, 3, 2]


class Scores:
    """Each form takes a query of [rows, tokens, *head_shape(), dim], and returns the output laid out alike."""

    def __init__(self, record: Attention, mask: Mask | None, element: ir.DataType, value_type: ir.DataType) -> None:
        self.record, self.mask, self.element, self.value_type = record, mask, element, value_type

    def head_shape(self) -> tuple[int, ...]:
        return (self.record.heads,)

    def per_head(self, numbers: tuple[float, ...]) -> Array:
        """One number for each head, laid out to broadcast over the scores."""
        return np.reshape(numbers, (*self.head_shape(), 1, 1))

    def over_heads(self, mask: Mask) -> ir.Value:
        """The mask, laid out to broadcast over the scores."""
        return build.cast(mask.value, self.element)

    def attend(self, query: ir.Value, keys: ir.Value, values: ir.Value) -> ir.Value:
        """For a GPU: the heads of a group become more rows of one product, so each cache is read once."""
        record = self.record
        by_head = op("Transpose", self.scaled(query), perm=SWAP_TOKENS_AND_HEADS)
        grouped = self.grouped(by_head, record.key_dim)
        # keys @ query.T needs no transposed cache, whatever the runtime fuses.
        products = op("Transpose", op("MatMul", keys, op("Transpose", grouped, perm=SWAP_LAST)), perm=SWAP_LAST)
        weights = self.weights(op("Reshape", products, [0, record.heads, -1, 0]))
        return self.by_token(op("MatMul", self.grouped(weights, 0), values))

    def grouped(self, by_head: ir.Value, width: int) -> ir.Value:
        """[rows, heads, tokens, width] as [rows, kv_heads, group * tokens, width]. A width of 0 is kept as it is."""
        return op("Reshape", by_head, [0, self.record.kv_heads, -1, width])

    def by_token(self, grouped: ir.Value) -> ir.Value:
        by_head = op("Reshape", grouped, [0, self.record.heads, -1, self.record.value_dim])
        return op("Transpose", by_head, perm=SWAP_TOKENS_AND_HEADS)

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
            sinks = op("Expand", build.number(self.per_head(record.visibility.sinks), self.element), column)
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
        return op(
            "Reshape", mask.value, op("Concat", [0, *self.head_shape()], op("Shape", mask.value, start=2), axis=0)
        )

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
        rows = self.grouped(op("Transpose", query, perm=SWAP_TOKENS_AND_HEADS), record.key_dim)
        return self.by_token(op("Attention", rows, keys, values, mask, scale=record.scale))
