"""Store an emitted model's weights as the options ask: tied, and perhaps quantised."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.files.read import Model
from onnx_cachefix.graph import build
from onnx_cachefix.graph.assemble import assemble
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.ort import ir_version_needing, version_tuple
from onnx_cachefix.interface.fixed import FixedModel, as_fixed
from onnx_cachefix.interface.metadata import CONTEXT_DIGEST
from onnx_cachefix.options import Options
from onnx_cachefix.weights.layout import as_matmuls, declare_product_types, tie
from onnx_cachefix.weights.quantise import PACKED_VERSION, Calibration, needed_version, quantise


def store_weights(fixed: FixedModel, options: Options, calibration: Callable[[], Calibration]) -> FixedModel:
    """Return the model with its weights in their final form. Consumes `fixed`."""
    if options.keeps_weights:
        return fixed
    metadata, context, results = fixed.metadata, fixed.context, _followed(fixed.model)
    if (quantization := options.quantization) is not None:
        outputs, seen = list(results.values()), calibration()
        warnings = quantise(outputs, quantization.bits, seen, options.block_size)
        needs = max(metadata.min_onnxruntime or PACKED_VERSION, needed_version(outputs), key=version_tuple)
        if context is not None:
            context, more = _quantised_context(context, quantization.bits, seen, options.block_size)
            metadata, warnings = replace(metadata, context_digest=context.metadata[CONTEXT_DIGEST]), warnings + more
        metadata = replace(
            metadata, quantized_to=quantization, min_onnxruntime=needs, warnings=(*metadata.warnings, *warnings)
        )
    version = max(fixed.model.ir_version, ir_version_needing(metadata.min_onnxruntime))
    return as_fixed(replace(_stored(fixed.model, results, metadata.to_props()), ir_version=version), context)


def _followed(model: Model) -> dict[ir.Value, ir.Value]:
    """Make the products plain, and return for each output a value that follows it through rewrites."""
    results = {build.twin(value): op("Identity", value) for value in model.outputs}
    as_matmuls(list(results.values()))
    return results


def _stored(model: Model, results: Mapping[ir.Value, ir.Value], metadata: Mapping[str, str]) -> Model:
    tie(list(results.values()))
    model = replace(model, outputs=assemble(model.inputs, results), metadata={**model.metadata, **metadata})
    declare_product_types(model.outputs)
    return model


def _quantised_context(context: Model, bits: int, seen: Calibration, block_size: int | None) -> tuple[Model, list[str]]:
    """Return the context file, with a digest that no other rounding of it has, and warnings."""
    results = _followed(context)
    try:
        warnings = quantise(list(results.values()), bits, seen, block_size)
    except UnfixableError:
        warnings = ["no weight suits --quantize"]
    digest = hashlib.sha256(f"{context.metadata[CONTEXT_DIGEST]} {bits} {block_size}".encode()).hexdigest()
    return _stored(context, results, {CONTEXT_DIGEST: digest}), [f"in the context file, {each}" for each in warnings]
