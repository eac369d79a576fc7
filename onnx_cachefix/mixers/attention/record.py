"""All that a target needs to know about one attention layer, and what that means."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.step.function import Step

# A logit this far below the others has no weight at all. The mildest masks in use add -10,000.
HIDDEN = 1000.0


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

    @property
    def edge(self) -> int | None:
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

    def capped(self, products: Array) -> Array:
        scores = products * self.scale
        return scores if self.softcap is None else self.softcap * np.tanh(scores / self.softcap)

    def apply(self, query: Array, keys: Array, values: Array, position: int, others: Array) -> Array:
        """The formula for one token. `query` is [heads, dim]; `keys` and `values` are [kv_heads, others, dim]."""
        seen = self.visibility.sees(position, others)
        grouped = query.astype(np.float64).reshape(self.kv_heads, -1, self.key_dim)
        products = (grouped @ keys[:, seen].transpose(0, 2, 1)).reshape(self.heads, -1)
        scores = self.capped(products) + self.visibility.bias(position, others[seen])
        sinks = np.array(self.visibility.sinks or (-np.inf,))[:, None]
        top = np.maximum(scores.max(axis=1, keepdims=True), sinks)
        weights = np.exp(scores - top)
        weights /= weights.sum(axis=1, keepdims=True) + np.exp(sinks - top)
        mixed: Array = weights.reshape(self.kv_heads, -1, weights.shape[1]) @ values[:, seen]
        return mixed.reshape(self.heads, self.value_dim)


@dataclass(frozen=True, eq=False)
class Wiring:
    """Where one token's heads lie in the source's tensors."""

    # For each head of the record, its row in the source's query and output.
    head_order: Array
    # [kv_heads, dim]: each cached element's index in the data that the source writes.
    key_index: Array
    value_index: Array
