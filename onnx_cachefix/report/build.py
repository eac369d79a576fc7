"""Fill in a report from what the stages found."""

from collections.abc import Sequence

from onnx_cachefix.analysis import Analysis
from onnx_cachefix.metadata import Metadata
from onnx_cachefix.report.schema import AttentionLayer, Report, Signature, describe_signature
from onnx_cachefix.run.interface import Interface
from onnx_cachefix.targets.model import Fixed
from onnx_cachefix.targets.sizes import BATCH, CACHE, SEQUENCE


def report_emitted(analysis: Analysis, fixed: Fixed) -> Report:
    graph = fixed.model.graph
    caches = (len(graph.outputs) - len(analysis.source.model.outputs)) // 2
    sizes = [
        size if isinstance(size, int) else None for size in (fixed.sizes.batch, fixed.sizes.sequence, fixed.sizes.cache)
    ]
    return _report(analysis, describe_signature(graph.inputs, graph.outputs), caches, sizes, fixed.metadata)


def report_opened(analysis: Analysis | None, fixed: Interface) -> Report:
    after = describe_signature(fixed.model.inputs, fixed.model.outputs)
    sizes = [fixed.batch_size, fixed.sequence_length, fixed.cache_length]
    report = _report(analysis, after, len(fixed.caches) // 2, sizes, fixed.metadata)
    report["output"] = str(fixed.model.path)
    return report


def _report(
    analysis: Analysis | None, after: Signature, caches: int, sizes: Sequence[int | None], metadata: Metadata
) -> Report:
    return Report(
        source=None if analysis is None else str(analysis.source.model.path),
        output=None,
        target=str(metadata.target),
        caches=caches,
        layers=_layers(analysis),
        before=None if analysis is None else analysis.source.declared,
        after=after,
        dimensions=dict(zip((BATCH, SEQUENCE, CACHE), sizes, strict=True)),
        max_positions=metadata.max_positions,
        min_onnxruntime=metadata.min_onnxruntime,
        quantized_to=metadata.quantized_to and str(metadata.quantized_to),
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
            distance_bias=layer.record.visibility.slopes is not None,
            sinks=layer.record.visibility.sinks is not None,
        )
        for layer in (() if analysis is None else analysis.layers)
    ]
