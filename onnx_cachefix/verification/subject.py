"""What verification needs to know about a source. It says where to look, never what to expect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.analysis import Analysis, Understood
from onnx_cachefix.graph.nodes import kind, operands, size
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.mixers.attention.layers import Layer
from onnx_cachefix.step.function import Kind, Step, main_input
from onnx_cachefix.step.samples import vocabulary
from onnx_cachefix.step.source import Source

QUANTISE_ACTIVATIONS = ("DynamicQuantizeLinear", "QuantizeLinear", "com.microsoft.DynamicQuantizeMatMul")


@dataclass(frozen=True)
class Subject:
    source: Source
    weights: tuple[ir.TensorProtocol, ...]
    vocabulary: int
    # The number of positions that the source works for, if it has an end.
    length: int | None
    # The end of its shortest position table.
    max_positions: int | None
    # Each position at which a layer starts to forget, in order, with the caches whose first slot matters until then.
    edges: Mapping[int, frozenset[int]]
    # Calls may be skipped up to this position. From here a state must see every one.
    still_until: int | None
    # What rounds activations, if anything: the smallest difference in its input can flip a level.
    quantised_by: str | None
    # onnxruntime may run a product with such a weight in 8-bit arithmetic.
    dequantises_weights: bool

    @property
    def step(self) -> Step:
        return self.source.step

    @property
    def path(self) -> Path:
        return self.source.model.path

    @property
    def state_bytes(self) -> int:
        return sum(4 * size(state.past) for state in self.step.states)


def subject_of(analysis: Analysis) -> Subject:
    step, layers = analysis.source.step, analysis.layers
    nodes, caches = step.nodes(), step.states_of(Kind.SLOTS)
    rounding = [
        node.op_type for node in nodes if kind(node) in QUANTISE_ACTIVATIONS and operands(node)[0].const_value is None
    ]
    rounding += ["a cache of whole numbers" for state in caches if state.past.dtype not in FLOATS]
    stills = [still for layer in layers if (still := layer.slots.still_until) is not None]
    return Subject(
        source=analysis.source,
        weights=tuple(analysis.source.model.weights()),
        vocabulary=vocabulary(step, main_input(step.inputs)),
        length=analysis.length,
        max_positions=analysis.limit.count if isinstance(analysis, Understood) and analysis.limit else None,
        edges=_edges(layers),
        still_until=0 if len(caches) < len(step.states) else min(stills, default=None),
        quantised_by=next(iter(rounding), None),
        dequantises_weights=any(node.op_type == "DequantizeLinear" for node in nodes),
    )


def _edges(layers: Sequence[Layer]) -> dict[int, frozenset[int]]:
    sights = [(layer.cache, layer.record.visibility) for layer in layers]
    edges = {}
    for edge in sorted({sight.edge for _, sight in sights if sight.edge}):
        # A distance bias has silenced the first slot long before the edge.
        others = {cache for cache, sight in sights if sight.edge != edge or sight.slopes}
        edges[edge] = frozenset({cache for cache, _ in sights} - others)
    return edges
