"""Write the fixed model for a target."""

from collections.abc import Mapping

import onnx_ir as ir

from onnx_cachefix.analysis import Analysis, Fallback, Understood, fall_back
from onnx_cachefix.graph.nodes import Unsupported, operands
from onnx_cachefix.mixers.attention.cut import placeholders
from onnx_cachefix.options import Options, Target
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import BATCH, CACHE, SEQUENCE
from onnx_cachefix.targets.call import (
    Call,
    GrowingCall,
    LooseGrowingCall,
    PositionCall,
    RightPaddedCall,
)
from onnx_cachefix.targets.fallback import emit_fallback
from onnx_cachefix.targets.fused import FusedEmitter
from onnx_cachefix.targets.hints import note_norm_shapes
from onnx_cachefix.targets.model import LLM_OPSET, Draft, Fixed, finish
from onnx_cachefix.targets.outputs import declare_outputs, last_token_nodes, output_bounds
from onnx_cachefix.targets.prepare import Prepared, prepare
from onnx_cachefix.targets.sizes import Bound, Sizes, decide
from onnx_cachefix.targets.standard import StandardEmitter, has_bfloat16, suits_rotary_operator
from onnx_cachefix.targets.windows import choose_windows
from onnx_cachefix.tokens.mapping import map_over_tokens

# These changed their meaning between opset 18 and `LLM_OPSET`.
VERSION_BOUND = ("GridSample", "DFT", "GroupNormalization")


def emit(analysis: Analysis, options: Options, *, loose_past: bool = False) -> Fixed:
    """The fixed model. For `loose_past`, see `LooseGrowingCall`."""
    if isinstance(analysis, Fallback):
        return emit_fallback(analysis, options)
    try:
        return _emit_understood(analysis, options, loose_past)
    except Unsupported as problem:
        return emit_fallback(fall_back(analysis.source, str(problem)), options)


def _emit_understood(analysis: Understood, options: Options, loose_past: bool) -> Fixed:
    prepared = prepare(analysis, options)
    bounds = _bounds(prepared.analysis)

    def attempt(more: Mapping[str, Bound]) -> Fixed:
        call = _call(prepared.analysis, decide(options, {**bounds, **more}), options, loose_past)
        return _emit_mapped(prepared, options, call)

    try:
        return attempt({})
    except Unsupported as problem:
        if (analysis.source.step.rows, analysis.source.step.count) != (1, 1):
            raise
        # The cache length lives only inside attention, so it stays free.
        return attempt(dict.fromkeys((BATCH, SEQUENCE), Bound(1, str(problem))))


def _bounds(analysis: Understood) -> dict[str, Bound]:
    bounds = output_bounds(analysis.step)
    lengths = [Bound(layer.slots.count, layer.length_bound, True) for layer in analysis.layers if layer.length_bound]
    lengths += [Bound(limit.count, limit.reason, True) for limit in analysis.limits if limit.silent]
    if lengths:
        bounds[CACHE] = min(lengths, key=lambda bound: bound.size)
    return bounds


def _call(analysis: Understood, sizes: Sizes, options: Options, loose_past: bool) -> Call:
    if options.target is Target.GENAI:
        return RightPaddedCall(analysis.step, sizes)
    if options.target.grows_cache:
        return (LooseGrowingCall if loose_past else GrowingCall)(analysis.step, sizes)
    return PositionCall(analysis, sizes, per_row=options.per_row_positions)


def _opset(step: Step, options: Options) -> int:
    """The source's, unless later operators pay: Attention over half-precision caches, RotaryEmbedding in place of
    five nodes, and RMSNormalization beside bfloat16. Only the last is of use to a fused target."""
    is_float16 = any(operands(node)[1].dtype == ir.DataType.FLOAT16 for node in placeholders(step))
    unfused_pays = is_float16 or any(map(suits_rotary_operator, step.nodes()))
    pays = has_bfloat16(step) or (unfused_pays and not options.target.is_fused)
    can_move = not any(node.op_type in VERSION_BOUND for node in step.nodes())
    wanted = LLM_OPSET if pays and can_move and not options.target.grows_cache else 0
    return max(step.opsets[""], wanted)


def _emit_mapped(prepared: Prepared, options: Options, call: Call) -> Fixed:
    analysis, sizes = prepared.analysis, call.sizes
    step, limit = analysis.step, analysis.limit
    opset = _opset(step, options)
    windows = choose_windows(analysis, sizes, options.target) if options.window_caches else {}
    emitter = (
        FusedEmitter(call, analysis, opset, prepared.memories, windows)
        if options.target.is_fused
        else StandardEmitter(call, analysis, opset, prepared.memories)
    )
    mapper = map_over_tokens(step, call.batch, emitter.rules(), last_token_nodes(step))
    note_norm_shapes(mapper, sizes)
    states = [*call.caches, *call.states]
    results = declare_outputs(step, mapper, sizes) | {each.declared: each.present for each in states if each.present}
    context = emitter.context.split(mapper) if options.split_context else None

    warnings = [*sizes.warnings, *([f"positions must stay below {limit.count}: {limit.reason}"] if limit else [])]
    warnings += prepared.warnings
    if options.window_caches and not windows:
        warnings.append("--window-caches changed nothing: no fused layer has a window shorter than its own cache")
    draft = Draft(
        inputs=call.inputs,
        states=[each.past for each in states],
        results=results,
        sizes=sizes,
        opsets={**step.opsets, "": opset},
        warnings=warnings,
        max_positions=limit.count if limit else None,
        operators_need=emitter.min_onnxruntime(),
        context=context,
    )
    return finish(analysis.source, options, draft)
