"""Write the fixed model for a target."""

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_cachefix.analysis import Analysis, Opened, Understood, open_only
from onnx_cachefix.fusions.attention import fuse_attention, pack_projections
from onnx_cachefix.fusions.norm import join_residuals, recognise_norms
from onnx_cachefix.fusions.rotary import recognise_rotary
from onnx_cachefix.graph.nodes import Program, Unsupported, dims, operands
from onnx_cachefix.mixers.attention.cut import placeholders
from onnx_cachefix.options import Options, Precision, Target
from onnx_cachefix.targets.call import (
    Call,
    GrowingCall,
    LooseGrowingCall,
    PositionCall,
    RightPaddedCall,
)
from onnx_cachefix.targets.fused import FusedEmitter
from onnx_cachefix.targets.hints import note_norm_shapes
from onnx_cachefix.targets.model import Fixed, finish
from onnx_cachefix.targets.opened import emit_opened
from onnx_cachefix.targets.outputs import declare_outputs, last_token_nodes, output_bounds
from onnx_cachefix.targets.sizes import BATCH, CACHE, SEQUENCE, Bound, Sizes, decide
from onnx_cachefix.targets.standard import LLM_OPSET, StandardEmitter, has_bfloat16, suits_rotary_operator
from onnx_cachefix.targets.windows import choose_windows
from onnx_cachefix.tokens.mapping import map_over_tokens
from onnx_cachefix.weights.layout import plain_products
from onnx_cachefix.weights.precision import convert

# These changed their meaning between opset 18 and `LLM_OPSET`.
VERSION_BOUND = ("GridSample", "DFT", "GroupNormalization")


def emit(analysis: Analysis, options: Options, *, loose_past: bool = False) -> Fixed:
    """Consumes the analysis: its nodes become the fixed model's. For `loose_past`, see `LooseGrowingCall`."""
    if isinstance(analysis, Opened):
        return emit_opened(analysis, options)
    source, bounds = analysis.source, _bounds(analysis, options)
    notes = _prepare(analysis, options)

    def attempt(more: Mapping[str, Bound]) -> Fixed:
        call = _call(analysis.program, decide(options, {**bounds, **more}), options, loose_past)
        return _emit_mapped(analysis, options, call, notes)

    try:
        try:
            return attempt({})
        except Unsupported as problem:
            if (source.rows, source.tokens) != (1, 1):
                raise
            # The cache length lives only inside attention, so it stays free.
            return attempt(dict.fromkeys((BATCH, SEQUENCE), Bound(1, str(problem))))
    except Unsupported as problem:
        return emit_opened(open_only(source.model.path, str(problem)), options)


def _prepare(analysis: Understood, options: Options) -> list[str]:
    """Rewrite the one-token program for the target. Returns warnings."""
    program = analysis.program
    recognise_norms(program)
    recognise_rotary(program)
    if options.dtype is not None:
        convert(program, options.dtype)
    if not options.keeps_weights:
        plain_products(program.outputs)
    if not options.target.is_fused:
        if options.target is Target.ONNX and options.dtype is Precision.FLOAT16:  # the weights change in any case
            pack_projections(program)
        return []
    join_residuals(program)
    obstacles = Counter(fuse_attention(program, analysis.layers))
    return [f"{n} of {len(analysis.layers)} layers keep standard operators: each {why}" for why, n in obstacles.items()]


def _bounds(analysis: Understood, options: Options) -> dict[str, Bound]:
    program, limit = analysis.program, analysis.limit
    bounds = output_bounds(program)
    if not dims(program.position) and not options.target.is_folder and not options.per_row_positions:
        bounds[SEQUENCE] = Bound(1, f"the input '{program.position.name}' is a scalar")
    lengths = [Bound(layer.slots.count, layer.length_bound, True) for layer in analysis.layers if layer.length_bound]
    if limit is not None and limit.silent:
        lengths.append(Bound(limit.count, limit.reason, True))
    if lengths:
        bounds[CACHE] = min(lengths, key=lambda bound: bound.size)
    return bounds


def _call(program: Program, sizes: Sizes, options: Options, loose_past: bool) -> Call:
    if options.target is Target.GENAI:
        return RightPaddedCall(program, sizes)
    if options.target.grows_cache:
        return (LooseGrowingCall if loose_past else GrowingCall)(program, sizes)
    return PositionCall(program, sizes, per_row=options.per_row_positions)


def _opset(program: Program, options: Options) -> int:
    """The source's, unless later operators pay: Attention over half-precision caches, RotaryEmbedding in place of
    five nodes, and RMSNormalization beside bfloat16. Only the last is of use to a fused target."""
    is_float16 = any(operands(node)[1].dtype == ir.DataType.FLOAT16 for node in placeholders(program))
    unfused_pays = is_float16 or any(map(suits_rotary_operator, program.nodes()))
    pays = has_bfloat16(program) or (unfused_pays and not options.target.is_fused)
    can_move = not any(node.op_type in VERSION_BOUND for node in program.nodes())
    wanted = LLM_OPSET if pays and can_move and not options.target.grows_cache else 0
    return max(program.opsets[""], wanted)


def _emit_mapped(analysis: Understood, options: Options, call: Call, notes: Sequence[str]) -> Fixed:
    program, limit, sizes = analysis.program, analysis.limit, call.sizes
    opset = _opset(program, options)
    windows = choose_windows(analysis, sizes, options.target) if options.window_caches else {}
    emitter = (
        FusedEmitter(call, analysis, opset, windows)
        if options.target.is_fused
        else StandardEmitter(call, analysis, opset)
    )
    last_only = last_token_nodes(program) if options.last_token_logits else set()
    mapper = map_over_tokens(program, call.batch, emitter.rules(), last_only)
    note_norm_shapes(mapper, sizes)

    results = declare_outputs(program, mapper, sizes, last_token=options.last_token_logits)
    inputs = call.inputs
    if options.target.is_folder:
        next(iter(results)).name = "logits"
    else:
        own = {value.name: value for value in inputs}
        inputs = [own.get(value.name, value) for value in analysis.source.model.inputs]
    caches = [cache for index in sorted(call.caches) for cache in call.caches[index]]
    results |= {cache.declared: cache.present for cache in caches if cache.present is not None}

    warnings = [*sizes.warnings, *([f"positions must stay below {limit.count}: {limit.reason}"] if limit else [])]
    warnings += notes
    if options.window_caches and not windows:
        warnings.append("--window-caches changed nothing: no fused layer has a window shorter than its own cache")
    interface = [*inputs, *(cache.past for cache in caches)]
    opsets = {**program.opsets, "": opset}
    return finish(
        analysis.source,
        options,
        sizes,
        interface,
        results,
        opsets,
        warnings,
        limit.count if limit else None,
        emitter.min_onnxruntime(),
    )
