"""Choose the next token from its logits."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.arguments import whole_number


@dataclass(frozen=True)
class Sampling:
    """As in transformers, the temperature applies first, then `top_k`, and then `top_p` to what is left."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise UsageError(f"The temperature must be a number from 0, not {self.temperature!r}.")
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise UsageError(f"Top-p must be a number above 0 and at most 1, not {self.top_p!r}.")
        if self.top_k is not None:
            whole_number(self.top_k, "Top-k", least=1)
        if self.seed is not None:
            whole_number(self.seed, "The seed", least=0)
        if not self.temperature and (self.top_k or self.top_p):
            raise UsageError("Top-k and top-p need a temperature above 0: at 0 the likeliest token is always taken.")

    def choose(self, logits: Array, rng: np.random.Generator) -> int:
        if logits.dtype.kind in "iu":  # the file has picked it
            return int(logits[0])
        if not np.isfinite(logits[best := int(np.argmax(logits))]):  # a NaN counts as the largest
            raise UsageError(
                "The model's logits are not numbers, so no token can be chosen. If it overflows in half precision, "
                "fix the export with --dtype float32."
            )
        if not self.temperature:
            return best
        scores = logits.astype(np.float64)
        if self.top_k or self.top_p:
            scores[scores < self._least_kept(scores)] = -np.inf
        # The largest logit after Gumbel noise is a sample from the softmax.
        return int(np.argmax(scores + self.temperature * rng.gumbel(size=scores.shape)))

    def _least_kept(self, logits: Array) -> float:
        best = np.sort(logits)[::-1][: self.top_k]
        if self.top_p is None:
            return float(best[-1])
        mass = np.cumsum(np.exp((best - best[0]) / self.temperature))
        return float(best[np.searchsorted(mass, self.top_p * mass[-1])])
