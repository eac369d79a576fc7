"""Attention: the record of all that a target needs to know about one layer, its formula, and its Ops."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Protocol, Self

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.nodes import MICROSOFT, operands
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.operator import Narrowing
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.op import Op, PortKind, StateSpec

# A logit this far below the others has no weight at all. The mildest masks in use add -10,000.
HIDDEN = 1000.0
GQA = f"{MICROSOFT}.GroupQueryAttention"
# Where it takes its optional inputs.
COS, SIN, BIAS, HEAD_SINK, QUERY_SEQLENS = 7, 8, 10, 11, 16


class Bias(Protocol):
    """A mask or a bias that keeps the source's nodes. `step` computes it for each head, from a position and a slot."""

    step: Step

    def __call__(self, position: int, others: Array) -> Array: ...


@dataclass(frozen=True)
class Visibility:
    """Which earlier positions a query sees, and what is added to their scores."""

    # The number of positions seen, the query's own included.
    window: int | None = None
    # Positions see only their own block of this many.
    chunk: int | None = None
    # For each head, the penalty for each position of distance (ALiBi).
    slopes: tuple[float, ...] | None = None
    # For each head, a logit that takes part in the softmax and has no value.
    sinks: tuple[float, ...] | None = None
    # In place of all the above, where no closed form fits.
    kept: Bias | None = None
    # The names of the inputs that mask the scores too.
    masks: tuple[str, ...] = ()
    # False where only such an input keeps a query from the later slots.
    causal: bool = True
    # Whether the slots that the one mask hides add nothing to a distance, as in BLOOM.
    skips_padding: bool = False

    @property
    def horizon(self) -> int | None:
        """The first position that no longer sees position 0."""
        return self.window or self.chunk

    def sees(self, position: int, others: Array) -> Array:
        seen: Array = (others >= 0) & (others <= position)
        if self.window is not None:
            seen &= others > position - self.window
        if self.chunk is not None:
            seen &= others // self.chunk == position // self.chunk
        return seen

    def bias(self, position: int, others: Array) -> Array:
        """[heads or 1, others]"""
        if self.kept is not None:
            return self.kept(position, others)
        return np.outer(self.slopes or (0.0,), others - position)


@dataclass(frozen=True, eq=False)
class Prefix:
    """Learned slots that every query sees beside the cache. Each is [kv_heads, slots, dim]."""

    keys: Array
    values: Array


@dataclass(frozen=True)
class Attention:
    """Query head `h` reads cache head `h // (heads // kv_heads)`."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    softcap: float | None
    visibility: Visibility
    prefix: Prefix | None = None

    def capped(self, products: Array) -> Array:
        scores = products * self.scale
        return scores if self.softcap is None else self.softcap * np.tanh(scores / self.softcap)

    def apply(self, query: Array, keys: Array, values: Array, position: int, others: Array) -> Array:
        """The formula for one token. `query` is [heads, dim]; `keys` and `values` are [kv_heads, others, dim]."""
        seen = self.visibility.sees(position, others)
        keys, values, bias = keys[:, seen], values[:, seen], self.visibility.bias(position, others[seen])
        if self.prefix is not None:
            keys, values = np.hstack([self.prefix.keys, keys]), np.hstack([self.prefix.values, values])
            bias = np.pad(bias, [(0, 0), (self.prefix.keys.shape[1], 0)])
        grouped = query.astype(np.float64).reshape(self.kv_heads, -1, self.key_dim)
        products = (grouped @ keys.transpose(0, 2, 1)).reshape(self.heads, -1)
        scores = self.capped(products) + bias
        sinks = np.array(self.visibility.sinks or (-np.inf,))[:, None]
        top = np.maximum(scores.max(axis=1, keepdims=True), sinks)
        weights = np.exp(scores - top)
        weights /= weights.sum(axis=1, keepdims=True) + np.exp(sinks - top)
        mixed: Array = weights.reshape(self.kv_heads, -1, weights.shape[1]) @ values
        return mixed.reshape(self.heads, self.value_dim)


@dataclass(frozen=True)
class Attend(Op):
    """(query, new key, new value) -> output, each [heads, dim]. With `slot_work`, the query and what that reads."""

    narrowing, mixes_tokens = Narrowing.ALWAYS, True
    record: Attention
    # The number of the cache that the layer reads. The first layer to read a cache writes it.
    cache: int
    # From what the caches store to the keys and the values of one slot, if that is any work.
    slot_work: Step | None = None

    def states(self, node: ir.Node) -> Sequence[StateSpec]:
        stored = operands(node)[1:]
        kinds = chain((PortKind.KEYS, PortKind.VALUES) if len(stored) > 1 else (), repeat(PortKind.SLOTS))
        return [StateSpec(kind, dtype(new), dims(new)) for new, kind in zip(stored, kinds, strict=False)]

    def owner(self, node: ir.Node) -> Hashable:
        return self.cache

    def needed_for_each_token(self, node: ir.Node) -> Sequence[ir.Value]:
        return operands(node)[1:]

    def converted(self, convert: Callable[[Step], Step]) -> Self:
        return self if self.slot_work is None else replace(self, slot_work=convert(self.slot_work.copy()))

    def with_steps(self, change: Callable[[Step], Step]) -> Self:
        return self.converted(change)


@dataclass(frozen=True)
class FusedAttend(Attend):
    """(query, key, value, cos, sin) -> output, for one kernel. Given angles, it rotates the query and the key.

    With no key and value, the query holds all three.
    """

    interleaved: bool | None = None
    # Whether the cache holds only the layer's window.
    evicts: bool = False

    def states(self, node: ir.Node) -> Sequence[StateSpec]:
        record, element = self.record, dtype(node.outputs[0])
        shape, window = (record.kv_heads, record.key_dim), record.visibility.window if self.evicts else None
        return [StateSpec(kind, element, shape, window) for kind in (PortKind.KEYS, PortKind.VALUES)]

    def needed_for_each_token(self, node: ir.Node) -> Sequence[ir.Value]:
        return node.outputs


@dataclass(frozen=True)
class CrossAttend(Op):
    """(query, keys, values) -> output. For one token and one element of the context, each is [heads, dim]."""

    narrowing, mixes_tokens = Narrowing.ALWAYS, True
    record: Attention
