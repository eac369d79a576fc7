"""Measure what each weight is multiplied by: on tokens that the model samples itself, or else on a reference's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnx_cachefix.files.read import Model
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims
from onnx_cachefix.interface.encoder import Encoder
from onnx_cachefix.interface.fixed import Bundle
from onnx_cachefix.ops.experts import WrittenExperts
from onnx_cachefix.weights.experts import Routing
from onnx_cachefix.weights.layout import products_in, source_name
from onnx_cachefix.weights.quantise import Calibration
from onnx_cachefix.weights.rounding import GROUP, one_blas_thread, unit_rows
from onnx_cachefix.weights.sample import Texts, afford, sample, sampled_context, sampling_obstacle, weight_bytes

TEXTS = Texts(rows=32, length=64, seed=0)
# A small model loses most and samples cheaply, so up to this many bytes of weights its groups are wider by one of
# these factors. That pays only with as many times the texts.
SMALL_BYTES, WIDENINGS = 1 << 30, (4, 2)
# Runs a model on inputs that the user gave, and yields the results of each call.
Replay = Callable[[Bundle], Iterable[Sequence[Array]]]


class _Taps:
    """The inputs of a model's products, and the sums of their second moments."""

    def __init__(self, model: Model, mixtures: Sequence[WrittenExperts] = ()) -> None:
        self._products = products_in(upstream(model.outputs))
        self._widths = {each.source: dims(each.weight)[1 if each.is_flipped else 0] for each in self._products}
        self._routing = Routing(mixtures)
        self.values = [*self._widths, *self._routing.values]
        self.widest = max(self._widths.values(), default=0)

    def kept_bytes(self, tokens: int, group: int) -> int:
        return tokens * self._routing.bytes_per_token + sum(4 * n * min(n, group) for n in self._widths.values())

    def measure(self, calls: Iterable[Sequence[Array]], group: int = GROUP) -> Calibration:
        """`calls` yields what `values` hold."""
        sums = {source: _zeros(width, group) for source, width in self._widths.items()}
        try:
            with one_blas_thread():
                for call in calls:
                    self._routing.add(call[len(sums) :])
                    for (source, width), seen in zip(self._widths.items(), call, strict=False):
                        _accumulate(sums[source], seen.reshape(-1, width))
        except EvaluationError as error:
            return Calibration({}, f"the model does not run here: {error}")
        moments = {source_name(each.weight.name): sums[each.source] for each in self._products}
        return Calibration(moments, routed=self._routing.routed())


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
        if context.keys() >= set(names) and (own := _Taps(first)).values:
            region = Region(first.inputs, own.values, first.opsets, whole_model=True)
            once = own.measure(region(*(feeds[name] for name in names)) for feeds in [context])
            found = replace(found, moments={**found.moments, **once.moments})
    return found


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
            yield replace(TEXTS, rows=factor * TEXTS.rows), factor * GROUP
    yield afford(TEXTS, model), GROUP


def _zeros(width: int, group: int) -> list[Array]:
    return [np.zeros((min(group, width - start),) * 2, np.float32) for start in range(0, width, group)]


def _accumulate(sums: list[Array], inputs: Array) -> None:
    """Add each token's x xᵀ, scaled to a trace of 1."""
    unit, size = unit_rows(inputs), len(sums[0])
    for index, total in enumerate(sums):
        group = unit[:, index * size : (index + 1) * size]
        total += group.T.copy() @ group
