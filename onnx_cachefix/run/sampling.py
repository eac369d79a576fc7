"""Choose the next token from its logits."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.arguments import whole_number
from onnx_cachefix.run.configuration import Configuration

# What transformers samples with where a checkpoint does not say.
USUAL_SAMPLING = {"temperature": 1.0, "top_k": 50}


class Settings(TypedDict, total=False):
    """The keywords that say how tokens are chosen. None is the same as leaving one out."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    seed: int | None
    # Whether the checkpoint's own settings fill in those that are left out.
    sample: bool


@dataclass(frozen=True)
class Sampling:
    """The settings apply as in transformers, in the order given here. Each default changes nothing."""

    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        _require(self.repetition_penalty, "The repetition penalty", "above 0", lambda value: value > 0)
        _require(self.temperature, "The temperature", "from 0", lambda value: value >= 0)
        _require(self.top_p, "Top-p", "above 0 and at most 1", lambda value: 0 < value <= 1)
        _require(self.min_p, "Min-p", "from 0 to 1", lambda value: 0 <= value <= 1)
        whole_number(self.no_repeat_ngram_size, "no_repeat_ngram_size", least=0)
        whole_number(self.top_k, "Top-k", least=0)
        if self.seed is not None:
            whole_number(self.seed, "The seed", least=0)

    @classmethod
    def of(cls, settings: Settings, checkpoint: Callable[[], Configuration]) -> "Sampling":
        """Return what a user's keywords ask for."""
        if unknown := settings.keys() - Settings.__annotations__.keys():
            raise UsageError(f"There is no setting '{min(unknown)}'. Use {', '.join(Settings.__annotations__)}.")
        given: dict[str, Any] = {name: _plain(value) for name, value in settings.items() if value is not None}
        if given.pop("sample", False):
            given = USUAL_SAMPLING | checkpoint().sampling | given
        found = cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})
        if "temperature" not in given and (found.top_k > 1 or found.top_p < 1 or found.min_p):
            raise UsageError("Top-k, top-p and min-p need a temperature: without one the likeliest token is taken.")
        return found

    @property
    def needs_logits(self) -> bool:
        return bool(self.temperature or self.repetition_penalty != 1 or self.no_repeat_ngram_size)

    def choose(self, logits: Array, text: Array, rng: np.random.Generator) -> int:
        """Return the token that follows `text`."""
        if logits.dtype.kind in "iu":  # the file has picked it
            return int(logits[0])
        scores = self.penalised(logits, text)
        if not math.isfinite(scores[best := int(scores.argmax())]):  # a NaN counts as the largest
            if math.isfinite(logits.max()) and self.no_repeat_ngram_size:
                raise UsageError("Every token would repeat an n-gram of the text. Raise no_repeat_ngram_size.")
            raise UsageError(
                "The model's logits are not numbers, so no token can be chosen. If it overflows in half precision, "
                "fix the export with --dtype float32."
            )
        if not self.temperature:
            return best
        tokens, weights = self.candidates(scores)
        mass = np.cumsum(weights)
        return int(tokens[np.searchsorted(mass[:-1], rng.random() * mass[-1], side="right")])

    def penalised(self, logits: Array, text: Array) -> Array:
        """Return the logits with those lowered that would repeat something in `text`."""
        if self.repetition_penalty == 1 and not self.no_repeat_ngram_size:
            return logits
        scores, size = logits.astype(np.float64), self.no_repeat_ngram_size
        penalty = min(max(self.repetition_penalty, 1e-30), 1e30)  # the scores must still fit float32
        # A table of embeddings may have ids that the model never writes, such as an image's.
        seen = text[text < len(scores)]
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        if 0 < size <= len(text):
            grams = np.lib.stride_tricks.sliding_window_view(text, size)
            banned = grams[(grams[:, :-1] == text[len(text) - size + 1 :]).all(axis=1), -1]
            scores[banned[banned < len(scores)]] = -np.inf
        return scores

    def candidates(self, scores: Array) -> tuple[Array, Array]:
        """Return the tokens that may be drawn, in the order of their ids, and their odds against the likeliest."""
        gaps = scores.astype(np.float32) - np.float32(scores.max())
        if 0 < self.top_k < len(gaps):
            gaps[gaps < np.partition(gaps, -self.top_k)[-self.top_k]] = -np.inf
        with np.errstate(over="ignore"):
            weights = np.exp(gaps / np.float32(np.clip(self.temperature, 1e-30, 1e30)))
        least = self.min_p
        if self.top_p < 1:
            total = float(weights.sum())
            # All the rest together weigh less than what top-p leaves out, so they need no sorting.
            plausible = np.sort(weights[weights >= (1 - self.top_p) * total / len(weights)])[::-1]
            mass = np.cumsum(plausible[:-1], dtype=np.float64)
            least = max(least, float(plausible[np.searchsorted(mass, self.top_p * total)]))
        tokens = np.flatnonzero(weights >= least if least else weights)
        return tokens, weights[tokens].astype(np.float64)


def _plain(value: object) -> object:
    """Return a numpy number as Python's, whose arithmetic does not wrap."""
    return value.item() if isinstance(value, np.generic) else value


def _require(value: object, what: str, limits: str, holds: Callable[[float], bool]) -> None:
    with contextlib.suppress(OverflowError):  # an int may be too large for a float
        if isinstance(value, Real) and math.isfinite(value) and holds(float(value)):
            return
    raise UsageError(f"{what} must be a number {limits}, not {value!r}.")
