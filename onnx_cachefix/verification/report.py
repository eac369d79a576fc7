"""Fill in a report from what the stages found."""

from typing import cast

import onnx_ir as ir

from onnx_cachefix.analysis.program import Analysis
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import type_name
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.purposes import DECODER, ENCODER
from onnx_cachefix.step.inputs import BATCH, CACHE, SEQUENCE, Role
from onnx_cachefix.step.ops.attention import Attend
from onnx_cachefix.verification.schema import AttentionLayer, Report, Tensor, Tensors


def make_report(analysis: Analysis | None, fixed: Bundle) -> Report:
    """The report before verification. Without an analysis, it says only what the fixed file offers."""
    source, metadata, interface = analysis.source if analysis else None, fixed.metadata, fixed.describe()
    report = Report(
        source=str(source.model.path) if source else None,
        passed_over=[],
        output=None,
        files={},
        is_folder=False,
        answers=_answers(fixed),
        form=source.form if source else None,
        target=metadata.target,
        caches=len(fixed.caches) // 2,
        other_states=len(fixed.ports) - len(fixed.caches),
        roles=interface["inputs"],
        output_roles=interface["outputs"],
        layers=[_layer(layer) for layer in analysis.layers] if analysis else [],
        before=_tensors(source.model) if source else None,
        after=_tensors(fixed.model),
        context=None,
        encoder=None,
        embeddings=None,
        vision=None,
        prefill=None,
        dimensions={BATCH: fixed.batch_size, SEQUENCE: fixed.sequence_length, CACHE: fixed.cache_length},
        max_positions=metadata.max_positions,
        min_onnxruntime=metadata.min_onnxruntime,
        quantized_to=metadata.quantized_to,
        inherited=source.inherited.lossy_flags if source else [],
        warnings=[*metadata.warnings, *_stuck(fixed)],
        verified=False,
        verification=None,
    )
    members = {purpose.name: _tensors(model) for purpose, model in fixed.files.items() if purpose is not DECODER}
    return cast("Report", {**report, **members})


def _answers(fixed: Bundle) -> str:
    if not fixed.accepts_text or _stuck(fixed) or len(fixed.with_roles([Role.BOOL_MASK, Role.ADDITIVE_MASK])) > 1:
        return "logits"
    encoder = fixed.encoder if ENCODER in fixed.files else None
    return "text" if (encoder.takes_tokens if encoder else not fixed.needed_context) else "tokens"


def _stuck(fixed: Bundle) -> list[str]:
    """Return a warning if the file's calls are longer than a token, and cannot be filled up."""
    if fixed.call_size == 1 or (obstacle := fixed.padding_obstacle) is None:
        return []
    return [
        f"this file cannot generate: it takes {fixed.call_size} tokens in each call and {obstacle}. "
        "It can read whole calls of a prompt. To generate too, pass --prefill-length in place of --sequence-length"
    ]


def _layer(layer: Attend) -> AttentionLayer:
    record, visibility = layer.record, layer.record.visibility
    return AttentionLayer(
        cache=layer.cache,
        heads=record.heads,
        kv_heads=record.kv_heads,
        key_dim=record.key_dim,
        value_dim=record.value_dim,
        scale=record.scale,
        softcap=record.softcap,
        window=visibility.window,
        chunk=visibility.chunk,
        distance_bias=visibility.slopes is not None or visibility.kept is not None,
        sinks=visibility.sinks is not None,
    )


def _tensors(model: Model) -> Tensors:
    return Tensors(inputs=list(map(_tensor, model.inputs)), outputs=list(map(_tensor, model.outputs)))


def _tensor(value: ir.Value) -> Tensor:
    shape = None if value.shape is None else [dim if isinstance(dim, int) else dim.value for dim in value.shape]
    return Tensor(name=str(value.name), dtype=type_name(value.dtype), shape=shape)
