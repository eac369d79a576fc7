"""Let a model write texts, on which its weights are calibrated and their loss is measured."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnx_cachefix import progress
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.run import ram
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.encoder import SAMPLE_LENGTH, Encoder
from onnx_cachefix.run.encoding import context_from
from onnx_cachefix.run.engines import WidenedEngine
from onnx_cachefix.step.inputs import Role

# A file that takes few rows has several conversations, up to this many calls in all.
MAX_CALLS = 512
# Above this many bytes of weights, a call costs much whatever its rows, so there are more texts and shorter ones.
LARGE_BYTES = 2 << 30
# The rows of a call have contexts of about this many elements in all, each with keys and values in every layer.
CONTEXT_ELEMENTS = 6000
# Each token reads all of those, so long contexts get fewer texts.
CONVERSATIONS_WITH_CONTEXT = 2
STRETCH = 1024


@dataclass(frozen=True)
class Texts:
    """`rows` texts of `length` tokens. Each starts from a random token, and goes on at temperature 1."""

    rows: int
    length: int
    seed: int


# The loss is measured on these. Their seed differs from that of the texts which choose the scales.
HELD_OUT = Texts(rows=8, length=64, seed=1)


@dataclass(frozen=True)
class SampledCall:
    position: int
    # One for each row.
    tokens: Array
    # [rows, vocabulary]
    logits: Array
    # The model's other results.
    others: list[Array]


def weight_bytes(model: Bundle) -> int:
    return sum(tensor.nbytes for tensor in model.model.weights())


def afford(texts: Texts, model: Bundle) -> Texts:
    """Return as much of `texts` as the model's size allows."""
    is_large = weight_bytes(model) > LARGE_BYTES
    return replace(texts, rows=texts.rows * 2, length=texts.length // 4) if is_large else texts


def sampled_context(model: Bundle, source: Encoder | None, texts: Texts) -> dict[str, Array]:
    """Return what the model's encoder makes of random inputs for the `source` of it, or nothing if it has none."""
    if source is None or model.encoder is None or (taker := source.context_among(model.inputs)) is None:
        return {}
    length = taker.shape[1] if isinstance(taker.shape[1], int) else declared_shape(source.states)[1]
    elements = length if isinstance(length, int) else SAMPLE_LENGTH
    inputs = source.sample(min(texts.rows, max(1, CONTEXT_ELEMENTS // elements)), texts.seed)
    states = model.encoder.encode(inputs)
    states = states[:, np.arange(elements) % states.shape[1]]
    return context_from(source, model, states, np.ones(states.shape[:2], bool))


def for_rows(context: Mapping[str, Array], rows: Array) -> dict[str, Array]:
    """Return a sampled context for these texts. They take its rows in turn."""
    return {name: array[rows % len(array)] for name, array in context.items()}


def sampling_obstacle(model: Bundle, vocabulary: int, texts: Texts, extra_bytes: int) -> str | None:
    """Return why the model cannot sample here, if it cannot. `extra_bytes` is what the caller will keep."""
    logits = model.results[0]
    width = [None, *model.usual_shape(logits)][-1]
    if logits.dtype not in FLOATS or not isinstance(width, int) or 2 * width <= vocabulary:
        return "the model gives no logits to sample tokens from"
    if not model.accepts_text or len(model.with_roles([Role.CONTEXT])) > (model.encoder is not None):
        remedy = "--encoder" if model.accepts_text and model.encoder is None else "--reference"
        remedy = remedy if model.takes_tokens or model.accepts_text else f"--embeddings or {remedy}"
        return f"the model takes more than token ids, so it cannot write its own text (see {remedy})"
    if model.sequence_length not in (None, 1):
        return f"the model takes {model.sequence_length} tokens at a time, and cannot sample them"
    rows, length = model.batch_size or texts.rows, model.cache_length or texts.length
    shapes = (declared_shape(port.past)[1::2] for port in model.caches)
    slot = sum(math.prod(dim for dim in shape if isinstance(dim, int)) for shape in shapes)
    needed = ram.streamed_bytes(model.model.weights(), 4 * rows * length * slot) + extra_bytes
    if needed > (available := ram.available_bytes()):
        return f"running the model needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is free"
    return None


def sample(
    model: Bundle, vocabulary: int, texts: Texts, activity: str, context: Mapping[str, Array], *further: Texts
) -> Iterator[SampledCall]:
    """Yield each call of each conversation. The model runs in float32 on the CPU.

    `further` texts are the last rows of the same calls, and come out as they would alone. The rows must be free.
    """
    engine = WidenedEngine(model, in_place=True)
    generators = [np.random.default_rng(texts.seed)] * (
        model.batch_size or min(map(len, context.values()), default=texts.rows)
    )
    for each in further:
        generators += [np.random.default_rng(each.seed)] * each.rows
    rows = len(generators)
    length = min(filter(None, (texts.length, model.cache_length, model.metadata.max_positions)))
    conversations = max(1, min(texts.rows // rows, CONVERSATIONS_WITH_CONTEXT if context else MAX_CALLS // length))
    for done in range(conversations):
        own = for_rows(context, done * rows + np.arange(rows))
        conversation = Conversation(model, engine, rows, length, context=own)
        tokens = np.array([rng.integers(vocabulary) for rng in generators])
        for position in range(length):
            progress.advance(activity, (done + position / length) / conversations)
            logits, *others = conversation.feed(tokens[:, None], np.full((rows, 1), position))
            logits = logits.reshape(rows, -1)
            yield SampledCall(position, tokens, logits, others)
            tokens = np.array(list(map(_drawn, logits[:, :vocabulary], generators)))


def _drawn(logits: Array, rng: np.random.Generator) -> int:
    """Return a sample from the softmax. Logits that are no numbers give some token too."""
    with np.errstate(invalid="ignore"):
        shares = np.exp(logits - logits.max())
    # A running sum is slow, so it goes over stretches of the vocabulary first, and then through one.
    totals = np.cumsum(np.add.reduceat(shares, range(0, len(shares), STRETCH)), dtype=np.float64)
    point = rng.random() * totals[-1]
    first = int(totals[:-1].searchsorted(point, "right"))
    inside = np.cumsum(shares[first * STRETCH :][:STRETCH], dtype=np.float64) + (totals[first - 1] if first else 0)
    return first * STRETCH + int(inside[:-1].searchsorted(point, "right"))
