"""Fill in a report from what the stages found."""

from onnx_cachefix.analysis import Analysis
from onnx_cachefix.report.schema import AttentionLayer, Report, describe_signature
from onnx_cachefix.run.interface import Interface
from onnx_cachefix.step.inputs import BATCH, CACHE, SEQUENCE


def make_report(analysis: Analysis | None, fixed: Interface) -> Report:
    """The report before verification. Without an analysis, it says only what the fixed file offers."""
    source, metadata = None if analysis is None else analysis.source.model, fixed.metadata
    return Report(
        source=None if source is None else str(source.path),
        output=None,
        target=str(metadata.target),
        caches=len(fixed.caches) // 2,
        other_states=len(fixed.states) - len(fixed.caches),
        roles={each.name: str(each.role) for each in fixed.inputs},
        layers=_layers(analysis),
        before=None if source is None else describe_signature(source.inputs, source.outputs),
        after=describe_signature(fixed.model.inputs, fixed.model.outputs),
        context=None if fixed.context is None else describe_signature(fixed.context.inputs, fixed.context.outputs),
        dimensions={BATCH: fixed.batch_size, SEQUENCE: fixed.sequence_length, CACHE: fixed.cache_length},
        max_positions=metadata.max_positions,
        min_onnxruntime=metadata.min_onnxruntime,
        quantized_to=metadata.quantized_to,
        warnings=list(metadata.warnings),
        verified=False,
        verification=None,
    )


def _layers(analysis: Analysis | None) -> list[AttentionLayer]:
    return [
        AttentionLayer(
            cache=layer.cache,
            heads=layer.record.heads,
            kv_heads=layer.record.kv_heads,
            key_dim=layer.record.key_dim,
            value_dim=layer.record.value_dim,
            scale=layer.record.scale,
            softcap=layer.record.softcap,
            window=layer.record.visibility.window,
            chunk=layer.record.visibility.chunk,
            distance_bias=layer.record.visibility.slopes is not None or layer.record.visibility.kept is not None,
            sinks=layer.record.visibility.sinks is not None,
        )
        for layer in (() if analysis is None else analysis.layers)
    ]
