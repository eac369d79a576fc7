"""Store an emitted model's weights as the options ask: tied, and perhaps quantised."""

from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.assemble import assemble
from onnx_cachefix.graph.ort import version_tuple
from onnx_cachefix.options import Options
from onnx_cachefix.targets.model import Fixed
from onnx_cachefix.weights.layout import declare_product_types, plain_products, tie
from onnx_cachefix.weights.quantise import PACKED_VERSION, Calibration, quantise


def store_weights(fixed: Fixed, options: Options, calibration: Calibration | None) -> Fixed:
    """Return the model with its weights in their final form. Consumes `fixed`. Only --quantize has a calibration."""
    if options.keeps_weights:
        return fixed
    model, metadata = fixed.model, fixed.metadata
    inputs, opsets = list(model.graph.inputs), dict(model.opset_imports)
    results = _take_apart(model.graph)
    outputs = list(results.values())
    plain_products(outputs)
    if options.quantize is not None and calibration is not None:
        warnings = quantise(outputs, options.quantize.bits, calibration)
        metadata = replace(
            metadata,
            quantized_to=options.quantize,
            min_onnxruntime=max(metadata.min_onnxruntime or PACKED_VERSION, PACKED_VERSION, key=version_tuple),
            warnings=(*metadata.warnings, *warnings),
        )
    tie(outputs)
    model.graph = assemble(inputs, results, opsets)
    declare_product_types(model.graph)
    model.metadata_props.update(metadata.to_props())
    return replace(fixed, metadata=metadata)


def _take_apart(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Free the nodes from the graph. Return each declared output with a value that follows it through rewrites."""
    results = {
        ir.Value(name=out.name, type=out.type, shape=out.shape): build.op("Identity", out) for out in graph.outputs
    }
    for values in (graph.outputs, graph.inputs, graph.initializers):
        values.clear()
    graph.remove(list(graph))
    return results
