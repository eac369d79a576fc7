"""Store an emitted model's weights as the options ask: tied, and perhaps quantised."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.assemble import assemble
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.ort import ir_version_needing, version_tuple
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import FLOAT, type_name
from onnx_cachefix.options import Options, Quantization
from onnx_cachefix.run.bundle import Bundle, Member, as_fixed
from onnx_cachefix.targets.build import Built
from onnx_cachefix.targets.pair import with_prefill
from onnx_cachefix.weights.layout import as_matmuls, declare_product_types, tie
from onnx_cachefix.weights.quantise import PACKED_VERSION, Calibration, needed_version, quantise, quantise_member


def store_weights(built: Built, options: Options, calibration: Callable[[], Calibration]) -> Bundle:
    """Return the model with its weights in their final form. Consumes `built`."""
    fixed, prefill = (built.fixed, built.prefill) if options.keeps_weights else _rewritten(built, options, calibration)
    return fixed if prefill is None else with_prefill(fixed, prefill)


def _rewritten(built: Built, options: Options, calibration: Callable[[], Calibration]) -> tuple[Bundle, Model | None]:
    """The two graphs of a pair are rewritten as one, so that each matrix is laid out and rounded once."""
    fixed, prefill = built.fixed, built.prefill
    results, prefilled = _followed(fixed.model), _followed(prefill) if prefill else {}
    outputs = [*results.values(), *prefilled.values()]
    if (quantization := options.quantization) is not None:
        if quantization is Quantization.W8A8:
            _require_integer_products(built)
        seen, block_size = calibration(), options.block_size
        warnings = quantise(outputs, quantization, seen, block_size, mixtures=built.mixtures)
        needs = max(fixed.metadata.min_onnxruntime or PACKED_VERSION, needed_version(outputs), key=version_tuple)
        for member in fixed.members:
            purpose, own = member.purpose, _followed(member.model)
            warnings += quantise_member(purpose, list(own.values()), quantization, seen, block_size)
            # No other rounding of it has this digest.
            rounding = f"{fixed.metadata.digests[purpose]} {quantization} {block_size}".encode()
            fixed = fixed.with_member(Member(purpose, _stored(member.model, own)), hashlib.sha256(rounding).hexdigest())
        warnings = [*fixed.metadata.warnings, *warnings]
        metadata = replace(fixed.metadata, quantized_to=quantization, min_onnxruntime=needs, warnings=warnings)
        fixed = fixed.with_metadata(metadata)
    version = max(fixed.model.ir_version, ir_version_needing(fixed.metadata.min_onnxruntime))
    decoder = replace(_stored(fixed.model, results), ir_version=version)
    return as_fixed(decoder, fixed.members), prefill and _stored(prefill, prefilled)


def _require_integer_products(built: Built) -> None:
    if built.mixtures:
        raise UnfixableError("--quantize w8a8 has no product for a mixture of experts. Use --quantize int8.")
    if (precision := built.fixed.precision) != FLOAT:
        raise UnfixableError(
            f"--quantize w8a8 computes in float32, and the model in {type_name(precision)}. Add --dtype float32."
        )


def _followed(model: Model) -> dict[ir.Value, ir.Value]:
    """Make the products plain, and return for each output a value that follows it through rewrites."""
    results = {build.twin(value): op("Identity", value) for value in model.outputs}
    as_matmuls(list(results.values()))
    return results


def _stored(model: Model, results: Mapping[ir.Value, ir.Value]) -> Model:
    tie(list(results.values()))
    model = replace(model, outputs=assemble(model.inputs, results))
    declare_product_types(model.outputs)
    return model
