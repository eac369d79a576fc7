"""Convert and quantise an encoder. It keeps its own nodes, and runs on whole texts, so it needs no analysis."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import kind, made_by, upstream
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import FLOAT, FLOATS
from onnx_cachefix.interface.encoder import Encoder
from onnx_cachefix.interface.purposes import ENCODER
from onnx_cachefix.operators.table import VIEWS
from onnx_cachefix.options import Options, Precision
from onnx_cachefix.step.function import Step
from onnx_cachefix.weights.calibrate import calibrate_encoder
from onnx_cachefix.weights.layout import as_matmuls
from onnx_cachefix.weights.precision import convert, keep_in_float32
from onnx_cachefix.weights.quantise import quantise_member
from onnx_cachefix.weights.ranges import NEAR_LIMIT

RANGE_ROWS = 2


def encoder_step(encoder: Encoder, options: Options) -> tuple[Step, list[str]]:
    """Return a copy of the encoder's nodes, with its weights as the options ask, and warnings."""
    step = Step((), (encoder.states,), encoder.model.opsets, arguments=encoder.model.inputs).copy()
    if (precision := options.precision) is not None:
        _infer_types(step)
        step = keep_in_float32(step, _large_values(encoder, step) if precision is Precision.FLOAT16 else ())
        convert(step, precision)
    if (quantization := options.quantization) is None:
        return step, []
    as_matmuls(step.outputs)
    seen = calibrate_encoder(encoder)
    return step, quantise_member(ENCODER, step.outputs, quantization.bits, seen, options.block_size, encoder.vocabulary)


def _infer_types(step: Step) -> None:
    """Older exporters state no types inside a graph."""
    shapes = Shapes(step.opsets)
    for node in step.nodes():
        if any(value.type is None for value in node.outputs):
            shapes.infer(node)


def _large_values(encoder: Encoder, step: Step) -> set[str]:
    """The names of the values that come near float16's limit, on a sample."""
    floats = {value.name for value in made_by(step.nodes()) if value.name and value.dtype in FLOATS}
    computing = (node for node in upstream([encoder.states]) if kind(node) not in VIEWS)
    values = [value for value in made_by(computing) if value.name in floats]
    peaks = encoder.widened([_peak(value) for value in values])
    rows = encoder.pinned(0) or (RANGE_ROWS if encoder.takes_tokens else 1)
    found: Sequence[np.ndarray] = peaks(*encoder.sample(rows, seed=0))
    return {str(value.name) for value, peak in zip(values, found, strict=True) if peak > NEAR_LIMIT}


def _peak(value: ir.Value) -> ir.Value:
    """The largest size among a value's finite numbers."""
    finite = op("Where", op("IsInf", value), build.literal(0, FLOAT), op("Abs", value))
    return op("ReduceMax", finite, keepdims=0)
