"""Write the fallback: the source at its exported sizes, with its caches as inputs and outputs."""

import onnx_ir as ir

from onnx_cachefix.analysis import Opened
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Program, dims, dtype, is_static
from onnx_cachefix.options import Options
from onnx_cachefix.targets.call import END, KINDS, cache_name
from onnx_cachefix.targets.model import Fixed, finish
from onnx_cachefix.targets.sizes import BATCH, CACHE, SEQUENCE, Bound, decide
from onnx_cachefix.weights.precision import convert


def emit_opened(opened: Opened, options: Options) -> Fixed:
    source, program = opened.source, opened.source.program
    exported = {BATCH: source.rows, SEQUENCE: source.tokens, CACHE: opened.length}
    sizes = decide(options, {name: Bound(size, opened.reason) for name, size in exported.items()})
    if options.per_row_positions and len(dims(program.position)) < 2:
        raise UnfixableError(f"Rows cannot have positions of their own: {opened.reason}. Drop --per-row-positions.")
    caches = {
        cache_name(index, kind): cache
        for index, pair in enumerate(opened.caches)
        for kind, cache in zip(KINDS, pair, strict=True)
    }
    outputs = list(program.outputs)
    leads_with_tokens = is_static(outputs[0]) and dims(outputs[0])[:-1][:2] == dims(program.tokens)
    if options.last_token_logits and source.tokens > 1 and leads_with_tokens:
        rows, _, *rest = dims(outputs[0])
        outputs[0] = build.typed(build.op("Slice", outputs[0], [-1], [END], [1]), dtype(outputs[0]), (rows, 1, *rest))
        outputs[0].name = program.outputs[0].name
    for name, cache in caches.items():
        cache.past.name = name
        outputs.append(build.typed(build.op("Identity", cache.present), dtype(cache.past), dims(cache.past)))
        outputs[-1].name = f"present_{name}"
    if options.dtype is not None:
        convert(Program(program.tokens, program.position, tuple(outputs), program.opsets), options.dtype)
    results = {
        ir.Value(name=value.name, type=ir.TensorType(dtype(value)), shape=value.shape): value for value in outputs
    }
    inputs = [*source.model.inputs, *(cache.past for cache in caches.values())]
    return finish(source, options, sizes, inputs, results, program.opsets, sizes.warnings, None, None)
