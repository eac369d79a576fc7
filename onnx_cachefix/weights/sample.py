"""Let a model write its own text, so that no data set is needed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnx_cachefix import progress
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.run import memory
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import WidenedEngine
from onnx_cachefix.run.interface import Interface
from onnx_cachefix.step.inputs import Role

# A file that takes few rows has several conversations, up to this many calls in all.
MAX_CALLS = 512
# Above this many bytes of weights, a call costs much whatever its rows, so there are more texts and shorter ones.
LARGE_BYTES = 2 << 30


@dataclass(frozen=True)
class Sampling:
    """`rows` texts of `length` tokens. Each starts from a random token, and goes on at temperature 1."""

    rows: int
    length: int
    seed: int


@dataclass(frozen=True)
class Step:
    position: int
    # One for each row.
    tokens: Array
    # [rows, vocabulary]
    logits: Array
    # The model's other results.
    others: list[Array]


def afford(sampling: Sampling, model: Interface) -> Sampling:
    """Return as much of `sampling` as the model's size allows."""
    is_large = sum(tensor.nbytes for tensor in model.model.weights()) > LARGE_BYTES
    return replace(sampling, rows=sampling.rows * 2, length=sampling.length // 4) if is_large else sampling


def sampling_obstacle(model: Interface, vocabulary: int, sampling: Sampling, extra_bytes: int) -> str | None:
    """Return why the model cannot sample here, if it cannot. `extra_bytes` is what the caller will keep."""
    logits = model.results[0]
    width = (logits.shape or [None])[-1]
    if logits.dtype not in FLOATS or not isinstance(width, int) or 2 * width <= vocabulary:
        return "the model gives no logits to sample tokens from"
    if not model.takes_tokens or model.with_roles([Role.CONTEXT]):
        return "the model takes more than token ids, so it cannot write its own text"
    if model.sequence_length not in (None, 1):
        return f"the model takes {model.sequence_length} tokens at a time, and cannot sample them"
    rows, length = model.batch_size or sampling.rows, model.cache_length or sampling.length
    slot = sum(math.prod(dim for dim in (past.shape or ())[1::2] if isinstance(dim, int)) for past in model.caches)
    needed = memory.streamed_bytes(model.model.weights(), 4 * rows * length * slot) + extra_bytes
    if needed > (available := memory.available_bytes()):
        return f"running the model needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is free"
    return None


def sample(model: Interface, vocabulary: int, sampling: Sampling, activity: str) -> Iterator[Step]:
    """Yield each call of each conversation. The model runs in float32 on the CPU."""
    rng, engine = np.random.default_rng(sampling.seed), WidenedEngine(model)
    rows = model.batch_size or sampling.rows
    length = min(filter(None, (sampling.length, model.cache_length, model.metadata.max_positions)))
    conversations = max(1, min(sampling.rows // rows, MAX_CALLS // length))
    for done in range(conversations):
        conversation = Conversation(model, engine, rows, length)
        tokens = rng.integers(vocabulary, size=rows)
        for position in range(length):
            progress.advance(activity, (done + position / length) / conversations)
            logits, *others = conversation.feed(tokens[:, None], np.full((rows, 1), position))
            yield Step(position, tokens, logits.reshape(rows, -1), others)
            logits = logits.reshape(rows, -1)[:, :vocabulary]
            # The largest logit after Gumbel noise is a sample from the softmax.
            tokens = np.argmax(logits + _gumbel(rng, logits.shape), axis=1)


def _gumbel(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Return what `rng.gumbel` does, but in float32, which is several times faster."""
    noise: Array = -np.log(rng.standard_exponential(shape, np.float32) + np.finfo(np.float32).tiny)
    return noise
