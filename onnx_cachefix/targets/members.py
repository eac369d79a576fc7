"""Convert and quantise an export that comes along with the decoder."""

from collections.abc import Callable
from dataclasses import replace

from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.options import Options, Precision
from onnx_cachefix.run.purposes import Purpose
from onnx_cachefix.step.function import Step
from onnx_cachefix.targets.opset import at_opset
from onnx_cachefix.weights.encoder_precision import Float32Needs
from onnx_cachefix.weights.layout import as_matmuls
from onnx_cachefix.weights.precision import STAYS_FLOAT32, convert, keep_in_float32
from onnx_cachefix.weights.quantise import Calibration, quantise_member


def member_step(
    purpose: Purpose,
    model: Model,
    options: Options,
    needs: Callable[[Model], Float32Needs],
    calibration: Callable[[], Calibration],
    vocabulary: int | None = None,
) -> tuple[Step, list[str]]:
    """Return a copy of the model's nodes, with its weights as the options ask, and warnings."""
    step = Step((), model.outputs, model.opsets, arguments=model.inputs).copy()
    if options.precision or options.opset:
        _infer_types(step)
    if (precision := options.precision) is not None:
        if precision is Precision.FLOAT16:
            large, exact = needs(replace(model, inputs=step.arguments, outputs=step.outputs))
            for node in exact:
                node.meta[STAYS_FLOAT32] = True
            step = keep_in_float32(step, large)
        convert(step, precision)
    step = at_opset(step, options.opset)
    if (quantization := options.quantization) is None:
        return step, []
    as_matmuls(step.outputs)
    return step, quantise_member(purpose, step.outputs, quantization, calibration(), options.block_size, vocabulary)


def _infer_types(step: Step) -> None:
    """Older exporters state no types inside a graph."""
    shapes = Shapes(step.opsets)
    for node in step.nodes():
        if any(value.type is None for value in node.outputs):
            shapes.infer(node)
