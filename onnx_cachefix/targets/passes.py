"""The rewrites of a program that targets choose among, before it is mapped over tokens."""

import math
from collections import Counter
from dataclasses import replace

from onnx_cachefix.analysis.fusions.attention import fuse_attention, pack_projections
from onnx_cachefix.analysis.fusions.experts import fuse_experts, recognise_experts
from onnx_cachefix.analysis.fusions.linear_attention import fuse_recurrences
from onnx_cachefix.analysis.fusions.norm import join_residuals, narrow_norms, recognise_norms
from onnx_cachefix.analysis.fusions.rotary import recognise_rotary
from onnx_cachefix.analysis.program import Program
from onnx_cachefix.analysis.recurrence import cut_states
from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.options import Options, Precision
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import CACHE
from onnx_cachefix.step.ops.attention import FusedAttend
from onnx_cachefix.step.ops.experts import Experts
from onnx_cachefix.step.ops.op import Op, placed
from onnx_cachefix.step.ops.switch import AnyInCall, marked_choice
from onnx_cachefix.weights.layout import as_matmuls
from onnx_cachefix.weights.precision import convert, keep_in_float32
from onnx_cachefix.weights.ranges import measure_ranges
from onnx_cachefix.weights.streams import mark_loud_norms, scale_streams


def _cut_to_last_token(program: Program, options: Options) -> Program:
    last = program.step.last_token_outputs | ({0} if options.last_token_logits else set())
    return replace(program, step=replace(program.step, last_token_outputs=last))


def _recognise(program: Program, options: Options) -> Program:
    obstacles = recognise_experts(program.step)
    recognise_norms(program.step)
    recognise_rotary(program.step)
    kept = f"{len(obstacles)} mixtures of experts keep the source's operators, which are slow and cannot be quantised"
    return replace(program, warnings=(*program.warnings, *(f"{kept}: {why}" for why in obstacles[:1])))


def _convert_types(program: Program, options: Options) -> Program:
    if (precision := options.precision) is None:
        return program
    ranges = measure_ranges(program.source.step, program.length, precision, program.likely_embeddings)
    mixtures = placed(program.step, Experts).items()
    mark_loud_norms(program.step, ranges)
    # Verification finds a quantised weight in the source by its numbers, so those must not be scaled.
    large = ranges.large if options.quantize else scale_streams(program.step, ranges)
    large |= {str(node.outputs[0].name) for node, held in mixtures if held.replaced & ranges.large}

    def converted(step: Step) -> Step:
        convert(step := keep_in_float32(step, large), precision)
        return step

    for node, held in placed(program.step, Op).items():
        held.converted(converted).put_into(node)
    return replace(program, step=converted(program.step), warnings=(*program.warnings, *ranges.warnings))


def _lay_out_weights(program: Program, options: Options) -> Program:
    if not options.keeps_weights:
        as_matmuls(program.step.outputs)
    return program


def _cut_out_states(program: Program, options: Options) -> Program:
    return replace(program, step=cut_states(program.step))


def _choose_by_call(program: Program, options: Options) -> Program:
    if program.switch_length:
        if (choice := marked_choice(program.step)) is None:
            raise Unsupported(None, "The choice by the text's length cannot be made once for each call")
        AnyInCall().substitute([choice], choice)
    return program


COMMON_PASSES = (_cut_to_last_token, _recognise, _convert_types, _lay_out_weights, _cut_out_states, _choose_by_call)


def pack_for_float16(program: Program, options: Options) -> Program:
    """Packing changes the weights' bytes, as this conversion does in any case."""
    if options.precision is Precision.FLOAT16:
        pack_projections(program.step)
    return program


def fuse(program: Program, options: Options) -> Program:
    fuse_recurrences(program.step)
    narrow_norms(program.step)
    join_residuals(program.step)
    obstacles, total = Counter(fuse_attention(program.step)), len(program.layers)
    warnings = [f"{count} of {total} layers keep standard operators: each {why}" for why, count in obstacles.items()]
    for why, count in Counter(fuse_experts(program.step, is_quantised=options.quantize is not None)).items():
        warnings.append(f"{count} mixtures of experts keep standard operators: each {why}")
    return replace(program, warnings=(*program.warnings, *warnings))


def shorten_windows(program: Program, options: Options) -> Program:
    """For --window-caches: each cache that one fused layer alone reads holds only that layer's window."""
    readers, bound = Counter(layer.cache for layer in program.layers), program.bounds.get(CACHE)
    length = options.cache_length or (bound and bound.size)
    fused = placed(program.step, FusedAttend) if options.window_caches else {}
    alone = {node: layer.record.visibility for node, layer in fused.items() if readers[layer.cache] == 1}
    # A mask has a column for every slot.
    windows = {node: visibility.window for node, visibility in alone.items() if not visibility.masks}
    chosen = [node for node, window in windows.items() if window and window < (length or math.inf)]
    if length and len(chosen) == len(readers):
        # One cache stays whole: nothing but its shape tells a caller of the length past which the file may be wrong.
        chosen = chosen[1:]
    for node in chosen:
        replace(fused[node], evicts=True).put_into(node)
    return program
