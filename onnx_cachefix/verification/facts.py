"""What verification needs to know about a source. It says where to look, never what to expect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.frontends.source import Source
from onnx_cachefix.graph.nodes import kind, operands
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import size
from onnx_cachefix.interface.encoder import Encoder
from onnx_cachefix.ops.attention import Attend
from onnx_cachefix.program import Analysis
from onnx_cachefix.step.function import Kind, Step

QUANTISE_ACTIVATIONS = ("DynamicQuantizeLinear", "QuantizeLinear", "com.microsoft.DynamicQuantizeMatMul")


@dataclass(frozen=True)
class SourceFacts:
    source: Source
    weights: tuple[ir.TensorProtocol, ...]
    vocabulary: int
    # The number of positions that the source works for, if it has an end.
    length: int | None
    # The end of its shortest position table.
    max_positions: int | None
    # Each position at which a layer starts to forget, in order, with the caches whose first slot matters until then.
    horizons: Mapping[int, frozenset[int]]
    # Calls may be skipped up to this position. From here a state must see every one.
    skippable_until: int | None
    # What rounds activations, if anything: the smallest difference in its input can flip a level.
    quantised_by: str | None
    # onnxruntime may run a product with such a weight in 8-bit arithmetic.
    dequantises_weights: bool
    encoder: Encoder | None = None

    @property
    def step(self) -> Step:
        return self.source.step

    @property
    def path(self) -> Path:
        return self.source.model.path

    @property
    def state_bytes(self) -> int:
        return sum(4 * size(state.past) for state in self.step.states)


def facts_of(analysis: Analysis) -> SourceFacts:
    step, layers = analysis.source.step, analysis.layers
    nodes, caches = step.nodes(), step.states_of(Kind.SLOTS)
    rounding = [
        node.op_type for node in nodes if kind(node) in QUANTISE_ACTIVATIONS and operands(node)[0].const_value is None
    ]
    rounding += ["a cache of whole numbers" for state in caches if state.past.dtype not in FLOATS]
    return SourceFacts(
        source=analysis.source,
        encoder=analysis.encoder,
        weights=tuple(analysis.source.model.weights()),
        vocabulary=analysis.source.vocabulary,
        length=analysis.length,
        max_positions=analysis.max_positions,
        horizons=_horizons(layers),
        skippable_until=0 if len(caches) < len(step.states) else analysis.skippable_until,
        quantised_by=next(iter(rounding), None),
        dequantises_weights=any(node.op_type == "DequantizeLinear" for node in nodes),
    )


def _horizons(layers: Sequence[Attend]) -> dict[int, frozenset[int]]:
    visibilities = [(layer.cache, layer.record.visibility) for layer in layers]
    horizons = {}
    for horizon in sorted({visibility.horizon for _, visibility in visibilities if visibility.horizon}):
        # A distance bias has silenced the first slot long before the edge.
        others = {cache for cache, visibility in visibilities if visibility.horizon != horizon or visibility.slopes}
        horizons[horizon] = frozenset({cache for cache, _ in visibilities} - others)
    return horizons
