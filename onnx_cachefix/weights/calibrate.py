"""Measure what each weight is multiplied by, on tokens that the model samples itself."""

from dataclasses import replace

import numpy as np

from onnx_cachefix.graph.nodes import dims, upstream
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.interface import Interface
from onnx_cachefix.weights.layout import products_in, source_name
from onnx_cachefix.weights.quantise import Calibration
from onnx_cachefix.weights.rounding import GROUP, one_blas_thread
from onnx_cachefix.weights.sample import Sampling, afford, sample, sampling_obstacle

SAMPLING = Sampling(rows=32, length=64, seed=0)


def calibrate(model: Interface, vocabulary: int) -> Calibration:
    """Return the second moments of each product's input, or why the model cannot be run."""
    sampling = afford(SAMPLING, model)
    products = products_in(upstream(model.model.outputs))
    widths = {each.source: dims(each.weight)[1 if each.is_flipped else 0] for each in products}
    kept_bytes = sum(4 * width * min(width, GROUP) for width in widths.values())
    if obstacle := sampling_obstacle(model, vocabulary, sampling, kept_bytes):
        return Calibration({}, obstacle)

    sums = {source: _zeros(width) for source, width in widths.items()}
    tapped = replace(model, results=(model.results[0], *widths))
    try:
        with one_blas_thread():
            for step in sample(tapped, vocabulary, sampling, "Sampling tokens"):
                for (source, width), seen in zip(widths.items(), step.others, strict=True):
                    _accumulate(sums[source], seen.reshape(-1, width))
    except EvaluationError as error:
        return Calibration({}, f"the model does not run here: {error}")
    return Calibration({source_name(each.weight.name): sums[each.source] for each in products})


def _zeros(width: int) -> list[Array]:
    return [np.zeros((min(GROUP, width - start),) * 2, np.float32) for start in range(0, width, GROUP)]


def _accumulate(sums: list[Array], inputs: Array) -> None:
    """Add each token's x xᵀ, scaled to a trace of 1.

    A first token's activations can be a thousand times the others', and would be all that counts.
    """
    norms = np.linalg.norm(inputs, axis=1, keepdims=True)
    usable = (np.isfinite(norms) & (norms > 0))[:, 0]
    unit = inputs[usable] / norms[usable]
    for index, total in enumerate(sums):
        group = unit[:, index * GROUP : (index + 1) * GROUP]
        total += group.T.copy() @ group
