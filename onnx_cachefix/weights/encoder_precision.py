"""Find what in an encoder must stay in float32, at any length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.encoder_lengths import first_run, long_lengths
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import kind, made_by, operand, read_by, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOAT, FLOATS, Array
from onnx_cachefix.operators.table import GATHERS, VIEWS, passed_on
from onnx_cachefix.run.encoder import Encoder
from onnx_cachefix.weights.ranges import NEAR_LIMIT

RANGE_ROWS = 2
# An angle or a position counts by its differences, and past this size float16 blurs those.
BLURRED = 64
# A value that grows by more than this share of the length's growth is a sum over the length, and has no bound.
GROWTH, LEAST_GROWTH = 1 / 4, 4
# Some values' peaks on a usual sample and on a long one, and how many times as long that is.
Peaks = tuple[Array, Array, float]


class Float32Needs(NamedTuple):
    # The names of the values that are too large for float16.
    large: set[str]
    # The nodes that make positions and angles, whose errors grow with the length.
    exact: list[ir.Node]


def float32_needs(encoder: Encoder) -> Float32Needs:
    """Return what float16 cannot hold. The encoder's values must have their types."""
    nodes, of_data = upstream([encoder.states]), encoder.computed_from([encoder.data])
    # What is counted from token ids, such as positions that skip padding, is no activation.
    lookups = [node for node in nodes if kind(node) in GATHERS and operand(node, 0) not in of_data]
    embedded = of_data.intersection(made_by(lookups))
    activations = encoder.computed_from(embedded) if encoder.takes_tokens else of_data
    return _needs(nodes, encoder.model.inputs, activations, partial(_peaks, encoder))


def float32_needs_on(model: Model, inputs: Sequence[Array]) -> Float32Needs:
    """Return what float16 cannot hold on these inputs, of which the first is the data."""

    def peaks(values: list[ir.Value]) -> Peaks:
        found = np.array(Region(model.inputs, list(map(_peak, values)), model.opsets, whole_model=True)(*inputs))
        return found, found, 1

    nodes = upstream(model.outputs)
    activations = reached(nodes, model.inputs[:1], lambda node: kind(node) not in ("Shape", "Size"))
    return _needs(nodes, model.inputs, activations, peaks)


def _needs(
    nodes: list[ir.Node],
    inputs: Sequence[ir.Value],
    activations: set[ir.Value],
    measure: Callable[[list[ir.Value]], Peaks],
) -> Float32Needs:
    varying = reached(nodes, inputs)
    values = [value for value in made_by(nodes) if value.name and value.dtype in FLOATS and value in varying]
    usual, long, growth = measure(values)
    peaks = dict(zip(values, np.maximum(usual, long), strict=True))
    grows = dict(zip(values, long > usual * max(GROWTH * growth, LEAST_GROWTH), strict=True))
    large = (v for v in values if peaks[v] > NEAR_LIMIT or (grows[v] and v in activations))
    positions = [v for v in values if v not in activations and (peaks[v] > BLURRED or not _is_passed_on(v))]
    angles = activations.intersection(read_by(node for node in nodes if kind(node) in ("Sin", "Cos")))
    exact = upstream(positions, activations) + upstream(v for v in angles if peaks.get(v, 0) > BLURRED)
    return Float32Needs({str(v.name) for v in large if kind(v.producer()) not in VIEWS}, exact)


def _is_passed_on(value: ir.Value) -> bool:
    return (node := value.producer()) is None or bool(passed_on(node))


def _peaks(encoder: Encoder, values: list[ir.Value]) -> Peaks:
    region = encoder.widened([_peak(value) for value in values])
    rows = encoder.pinned(0) or (RANGE_ROWS if encoder.takes_tokens else 1)
    usual = np.array(region(*encoder.sample(rows, seed=0)))
    if not (lengths := long_lengths(encoder)):
        return usual, usual, 1
    length, _, (long,) = first_run(encoder, lengths, lambda *inputs: [np.array([region(*inputs)])])
    return usual, long[0], length / encoder.traits.length


def _peak(value: ir.Value) -> ir.Value:
    """The largest size among a value's finite numbers."""
    value = op("Cast", value, to=FLOAT.value)
    finite = op("Where", op("IsInf", value), build.literal(0, FLOAT), op("Abs", value))
    return op("ReduceMax", finite, keepdims=0)
