"""Measure what each weight is multiplied by: on texts that the model samples, or else on a reference's."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.cores import on_cores
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.encoder import Encoder
from onnx_cachefix.step.ops.experts import WrittenExperts
from onnx_cachefix.weights.experts import Routed
from onnx_cachefix.weights.layout import products_in, source_name
from onnx_cachefix.weights.quantise import Calibration
from onnx_cachefix.weights.rounding import GROUP, group_moments, one_blas_thread, row_lengths, unit_rows
from onnx_cachefix.weights.texts import (
    HELD_OUT,
    SampledCall,
    Texts,
    afford,
    sample,
    sampled_context,
    sampling_obstacle,
    weight_bytes,
)

# A small model loses most and samples cheaply, so up to this many bytes of weights its groups are wider by one of
# these factors. That pays only with as many times the texts.
SMALL_BYTES, WIDENINGS = 1 << 30, (4, 2)
# The inputs of several calls are multiplied at once, which is faster, up to this many bytes of them.
POOLED_BYTES = 384 << 20

# Runs a model on inputs that the user gave, and yields the results of each call.
Replay = Callable[[Bundle], Iterable[Sequence[Array]]]


TEXTS = Texts(rows=32, length=64, seed=0)
# For wider groups. Many short texts take fewer calls than few long ones, and their tokens are less alike.
SHORT_TEXTS = Texts(rows=40, length=32, seed=0)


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
) -> tuple[Calibration, Sequence[SampledCall]]:
    """Return the second moments of each product's input, or why the model cannot be run.

    With them come the held-out texts, if the same calls could sample those.
    """
    taps = _Taps(model.model, mixtures)
    tapped = replace(model, results=(model.results[0], *taps.values))
    for texts, group in _efforts(model, taps.widest):
        kept = taps.kept_bytes(texts.rows * texts.length, group) + 4 * HELD_OUT.rows * HELD_OUT.length * vocabulary
        obstacle = sampling_obstacle(model, vocabulary, texts, kept)
        if obstacle is None:
            break
    else:
        return Calibration({}, obstacle) if replay is None else taps.measure(each[1:] for each in replay(tapped)), ()
    context, held_out = sampled_context(model, model.encoder, texts), list[SampledCall]()
    found = taps.measure(_tapped_calls(tapped, vocabulary, texts, context, held_out), group)
    for first in (each.model for each in model.linked):
        names = [str(value.name) for value in first.inputs]
        if context.keys() >= set(names):
            once = calibrate_on(first, [[context[name] for name in names]])
            found = replace(found, moments={**found.moments, **once.moments})
    return found, () if found.obstacle else held_out


def _tapped_calls(
    tapped: Bundle, vocabulary: int, texts: Texts, context: Mapping[str, Array], held_out: list[SampledCall]
) -> Iterator[Sequence[Array]]:
    """Yield what the taps hold in each call. Further rows cost little, so this also fills `held_out` if it can."""
    calls = partial(sample, tapped, vocabulary, texts, "Sampling tokens", context)
    unseen, done = afford(HELD_OUT, tapped), 0
    if unseen.length == texts.length and tapped.batch_size is None and not context:
        for call in calls(unseen):
            if any(len(array) != len(call.tokens) for array in call.others):  # so the two sets cannot be told apart
                break
            held_out.append(SampledCall(call.position, call.tokens[texts.rows :], call.logits[texts.rows :].copy(), []))
            yield [array[: texts.rows] for array in call.others]
        else:
            return
        done = len(held_out)
        held_out.clear()
    yield from (call.others for call in islice(calls(), done, None))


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
    if weight_bytes(model) <= SMALL_BYTES and model.batch_size is None and model.encoder is None:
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
