"""Let a model sample texts, and measure what each weight is multiplied by: on those, or else on a reference's."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.graph.cores import on_cores
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.graph.values import declared_shape, dims
from onnx_cachefix.run import ram
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.encoder import SAMPLE_LENGTH, Encoder
from onnx_cachefix.run.encoding import context_from
from onnx_cachefix.run.engines import WidenedEngine
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.ops.experts import WrittenExperts
from onnx_cachefix.weights.experts import Routed
from onnx_cachefix.weights.layout import products_in, source_name
from onnx_cachefix.weights.quantise import Calibration
from onnx_cachefix.weights.rounding import GROUP, group_moments, one_blas_thread, row_lengths, unit_rows

# A file that takes few rows has several conversations, up to this many calls in all.
MAX_CALLS = 512
# Above this many bytes of weights, a call costs much whatever its rows, so there are more texts and shorter ones.
LARGE_BYTES = 2 << 30
# The rows of a call have contexts of about this many elements in all, each with keys and values in every layer.
CONTEXT_ELEMENTS = 6000
# Each token reads all of those, so long contexts get fewer texts.
CONVERSATIONS_WITH_CONTEXT = 2
# A small model loses most and samples cheaply, so up to this many bytes of weights its groups are wider by one of
# these factors. That pays only with as many times the texts.
SMALL_BYTES, WIDENINGS = 1 << 30, (4, 2)
# The inputs of several calls are multiplied at once, which is faster, up to this many bytes of them.
POOLED_BYTES = 384 << 20
STRETCH = 1024

# Runs a model on inputs that the user gave, and yields the results of each call.
Replay = Callable[[Bundle], Iterable[Sequence[Array]]]


@dataclass(frozen=True)
class Texts:
    """`rows` texts of `length` tokens. Each starts from a random token, and goes on at temperature 1."""

    rows: int
    length: int
    seed: int


TEXTS = Texts(rows=32, length=64, seed=0)
# For wider groups. Many short texts take fewer calls than few long ones, and their tokens are less alike.
SHORT_TEXTS = Texts(rows=40, length=32, seed=0)


@dataclass(frozen=True)
class SampledCall:
    position: int
    # One for each row.
    tokens: Array
    # [rows, vocabulary]
    logits: Array
    # The model's other results.
    others: list[Array]


def _weight_bytes(model: Bundle) -> int:
    return sum(tensor.nbytes for tensor in model.model.weights())


def afford(texts: Texts, model: Bundle) -> Texts:
    """Return as much of `texts` as the model's size allows."""
    is_large = _weight_bytes(model) > LARGE_BYTES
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
    model: Bundle, vocabulary: int, texts: Texts, activity: str, context: Mapping[str, Array]
) -> Iterator[SampledCall]:
    """Yield each call of each conversation. The model runs in float32 on the CPU."""
    rng, engine = np.random.default_rng(texts.seed), WidenedEngine(model, in_place=True)
    rows = model.batch_size or min(map(len, context.values()), default=texts.rows)
    length = min(filter(None, (texts.length, model.cache_length, model.metadata.max_positions)))
    conversations = max(1, min(texts.rows // rows, CONVERSATIONS_WITH_CONTEXT if context else MAX_CALLS // length))
    for done in range(conversations):
        own = for_rows(context, done * rows + np.arange(rows))
        conversation = Conversation(model, engine, rows, length, context=own)
        tokens = rng.integers(vocabulary, size=rows)
        for position in range(length):
            progress.advance(activity, (done + position / length) / conversations)
            logits, *others = conversation.feed(tokens[:, None], np.full((rows, 1), position))
            yield SampledCall(position, tokens, logits.reshape(rows, -1), others)
            tokens = np.array([_drawn(row[:vocabulary], rng) for row in logits.reshape(rows, -1)])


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


class _Taps:
    """The inputs of a model's products, and the values that show which tokens go to which expert."""

    def __init__(self, model: Model, mixtures: Sequence[WrittenExperts] = ()) -> None:
        self._products = products_in(upstream(model.outputs))
        self._widths = {each.source: dims(each.weight)[1 if each.is_flipped else 0] for each in self._products}
        self._mixtures = {each.name: each.mixture for each in mixtures}
        self.values = [*self._widths, *(value for each in self._mixtures.values() for value in (each.x, each.chosen))]
        self.widest = max(self._widths.values(), default=0)

    def kept_bytes(self, tokens: int, group: int) -> int:
        routed = tokens * sum(each.stacks[0].shape[1] for each in self._mixtures.values())
        return min(POOLED_BYTES, 4 * tokens * sum(self._widths.values())) + 4 * (
            routed + sum(width * min(width, group) for width in self._widths.values())
        )

    def measure(self, calls: Iterable[Sequence[Array]], group: int = GROUP) -> Calibration:
        """Return the inputs' second moments and each mixture's tokens. `calls` yields what `values` hold."""
        sums, routing = {source: _zeros(width, group) for source, width in self._widths.items()}, []
        lengths: dict[ir.Value, list[Array]] = {source: [] for source in sums}

        def add(pool: Sequence[Sequence[Array]], number: int) -> None:
            source = self.values[number]
            seen = np.concatenate([call[number].reshape(-1, self._widths[source]) for call in pool])
            lengths[source].append(row_lengths(seen))
            for index, moment in enumerate(group_moments(unit_rows(seen), group)):
                sums[source][index] += moment

        try:
            with one_blas_thread():
                for pool in _pooled(calls):
                    routing += [call[len(sums) :] for call in pool]
                    list(on_cores(partial(add, pool), range(len(sums))))
                    pool.clear()  # before the next one fills
        except EvaluationError as error:
            return Calibration({}, f"the model does not run here: {error}")
        moments = {source_name(each.weight.name): sums[each.source] for each in self._products}
        spikes = {source_name(each.weight.name): _spike(lengths[each.source]) for each in self._products}
        joined = [np.concatenate(each) for each in zip(*routing, strict=True)]
        routed = dict(zip(self._mixtures, map(Routed, joined[::2], joined[1::2]), strict=False))
        return Calibration(moments, routed=routed, spikes=spikes)


def calibrate(
    model: Bundle, mixtures: Sequence[WrittenExperts], vocabulary: int, replay: Replay | None = None
) -> Calibration:
    """Return the second moments of each product's input, or why the model cannot be run."""
    taps = _Taps(model.model, mixtures)
    tapped = replace(model, results=(model.results[0], *taps.values))
    for texts, group in _efforts(model, taps.widest):
        obstacle = sampling_obstacle(model, vocabulary, texts, taps.kept_bytes(texts.rows * texts.length, group))
        if obstacle is None:
            break
    else:
        return Calibration({}, obstacle) if replay is None else taps.measure(each[1:] for each in replay(tapped))
    context = sampled_context(model, model.encoder, texts)
    found = taps.measure((each.others for each in sample(tapped, vocabulary, texts, "Sampling tokens", context)), group)
    for first in (each.model for each in model.linked):
        names = [str(value.name) for value in first.inputs]
        if context.keys() >= set(names):
            once = calibrate_on(first, [[context[name] for name in names]])
            found = replace(found, moments={**found.moments, **once.moments})
    return found


def calibrate_on(model: Model, samples: Iterable[Sequence[Array]]) -> Calibration:
    """Return the second moments of each product's input, in a graph without state. A sample has each of its inputs."""
    taps = _Taps(model)
    region = Region(model.inputs, taps.values, model.opsets, whole_model=True)
    return taps.measure(region(*inputs) for inputs in samples) if taps.values else Calibration({})


def calibrate_encoder(encoder: Encoder) -> Calibration:
    """Return the second moments of each product's input, on random tokens or features."""
    taps = _Taps(encoder.model)

    def calls() -> Iterator[Sequence[Array]]:
        region, seen = encoder.widened([encoder.states, *taps.values]), 0
        rows = encoder.pinned(0) or (TEXTS.rows // 4 if encoder.takes_tokens else 1)
        while seen < TEXTS.rows * TEXTS.length:
            states, *others = region(*encoder.sample(rows, seed=seen))
            seen += states[..., 0].size
            yield others

    return taps.measure(calls())


def _efforts(model: Bundle, widest: int) -> Iterator[tuple[Texts, int]]:
    """Yield the texts and the size of a group to try, the most thorough first."""
    # A pinned batch or a context bounds the number of texts.
    if _weight_bytes(model) <= SMALL_BYTES and model.batch_size is None and model.encoder is None:
        for factor in (factor for factor in WIDENINGS if factor * GROUP < 2 * widest):
            yield replace(SHORT_TEXTS, rows=factor * SHORT_TEXTS.rows), factor * GROUP
    yield afford(TEXTS, model), GROUP


def _pooled(calls: Iterable[Sequence[Array]]) -> Iterator[list[Sequence[Array]]]:
    pool, held = [], 0
    for call in calls:
        pool.append(call)
        size = sum(array.nbytes for array in call)
        if (held := held + size) + size > POOLED_BYTES:
            yield pool
            pool, held = [], 0
    if pool:
        yield pool


def _spike(lengths: Sequence[Array]) -> float:
    """Return the largest length over the median one, of those that are positive numbers."""
    every = np.concatenate([np.zeros(0), *lengths])
    usable = every[np.isfinite(every) & (every > 0)]
    return float(usable.max() / np.median(usable)) if usable.size else 1


def _zeros(width: int, group: int) -> list[Array]:
    return [np.zeros((min(group, width - start),) * 2, np.float32) for start in range(0, width, group)]
