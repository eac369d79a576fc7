"""What verification needs to know about a source. It says where to look, never what to expect."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.analysis import Analysis, Understood
from onnx_cachefix.graph.nodes import Dims, Program, attribute, dims, is_static, kind, operands
from onnx_cachefix.graph.operators import GATHERS
from onnx_cachefix.graph.tensors import INDEX_TYPES
from onnx_cachefix.mixers.attention.layers import Layer
from onnx_cachefix.mixers.attention.state import State

QUANTISE_ACTIVATIONS = ("DynamicQuantizeLinear", "QuantizeLinear", "com.microsoft.DynamicQuantizeMatMul")
INT8_ARITHMETIC = 4


@dataclass(frozen=True)
class Subject:
    path: Path
    weights: tuple[ir.TensorProtocol, ...]
    states: tuple[State, ...]
    rows: int
    tokens: int
    position_shape: Dims
    vocabulary: int
    # The number of positions that the source works for, if it has an end.
    length: int | None
    # Each position at which a layer starts to forget, in order, with the caches whose first slot matters until then.
    edges: Mapping[int, frozenset[int]]
    # Calls may be skipped up to this position. From here a cache rolls, and must see every one.
    still_until: int | None
    # The operator that rounds activations, if any: the smallest difference in its input can flip a level.
    quantised_by: str | None
    # onnxruntime may run a product with such a weight in 8-bit arithmetic.
    dequantises_weights: bool

    @property
    def state_bytes(self) -> int:
        return sum(4 * math.prod(state.shape) for state in self.states)


def subject_of(analysis: Analysis) -> Subject:
    source, layers, length = analysis.source, analysis.layers, analysis.length
    if isinstance(analysis, Understood) and analysis.limit is not None:
        length = min(length or analysis.limit.count, analysis.limit.count)
    quantisers = (node.op_type for node in source.program.nodes() if _rounds_activations(node))
    return Subject(
        source.model.path,
        tuple(source.model.weights()),
        analysis.states,
        source.rows,
        source.tokens,
        dims(source.program.position),
        _vocabulary(source.program),
        length,
        _edges(layers),
        min((still for layer in layers if (still := layer.slots.still_until) is not None), default=None),
        next(quantisers, None),
        any(node.op_type == "DequantizeLinear" for node in source.program.nodes()),
    )


def _edges(layers: Sequence[Layer]) -> dict[int, frozenset[int]]:
    sights = [(layer.cache, layer.record.visibility) for layer in layers]
    edges = {}
    for edge in sorted({sight.edge for _, sight in sights if sight.edge}):
        # A distance bias has silenced the first slot long before the edge.
        others = {cache for cache, sight in sights if sight.edge != edge or sight.slopes}
        edges[edge] = frozenset({cache for cache, _ in sights} - others)
    return edges


def _rounds_activations(node: ir.Node) -> bool:
    if kind(node) == "com.microsoft.MatMulNBits":
        return bool(attribute(node, "accuracy_level") == INT8_ARITHMETIC)
    return kind(node) in QUANTISE_ACTIVATIONS and operands(node)[0].const_value is None


def _vocabulary(program: Program) -> int:
    """The rows of the smallest table that the token ids index."""
    ids, tables = {program.tokens}, []
    for node in program.nodes():
        inputs = operands(node)
        if kind(node) in GATHERS and inputs[1] in ids and is_static(inputs[0]):
            tables.append(dims(inputs[0])[attribute(node, "axis", 0)])
        elif not ids.isdisjoint(inputs):
            ids.update(value for value in node.outputs if value.dtype in INDEX_TYPES)
    logits = program.outputs[0]
    return max(1, min(tables, default=dims(logits)[-1] if is_static(logits) and dims(logits) else 2))
