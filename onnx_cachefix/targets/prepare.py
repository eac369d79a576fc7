"""Rewrite the one-token step for a target, before it is mapped over tokens."""

from collections import Counter
from dataclasses import dataclass, replace

from onnx_cachefix.analysis import Understood
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.fusions.attention import fuse_attention, pack_projections
from onnx_cachefix.fusions.linear_attention import fuse_recurrences
from onnx_cachefix.fusions.norm import join_residuals, recognise_norms
from onnx_cachefix.fusions.rotary import recognise_rotary
from onnx_cachefix.mixers.attention.layers import Layer
from onnx_cachefix.mixers.recurrence import Memory, cut_memories
from onnx_cachefix.options import Options, Precision, Target
from onnx_cachefix.stages import show_stage
from onnx_cachefix.targets.plain import with_tokens_and_positions
from onnx_cachefix.weights.layout import plain_products
from onnx_cachefix.weights.precision import convert


@dataclass(frozen=True)
class Prepared:
    # Its step has no states left: each history and each recurrence is a placeholder with one of `memories`.
    analysis: Understood
    memories: list[Memory]
    warnings: list[str]


def prepare(analysis: Understood, options: Options) -> Prepared:
    """Works on a copy."""
    warnings = _context_warnings(analysis, options)
    analysis = replace(
        analysis, step=analysis.step.copy(), layers=tuple(_converted(each, options) for each in analysis.layers)
    )
    if options.target.is_folder:
        analysis = with_tokens_and_positions(analysis, options.target)
    step = analysis.step
    if options.last_token_logits:
        step = replace(step, last_token_outputs=step.last_token_outputs | {0})
    recognise_norms(step)
    recognise_rotary(step)
    if options.dtype is not None:
        convert(step, options.dtype)
    if not options.keeps_weights:
        plain_products(step.outputs)
    step, memories = cut_memories(step)
    if options.target.is_fused:
        memories = fuse_recurrences(step, memories)
        join_residuals(step)
        obstacles = Counter(fuse_attention(step, analysis.layers))
        warnings += [
            f"{n} of {len(analysis.layers)} layers keep standard operators: each {why}" for why, n in obstacles.items()
        ]
    elif options.target is Target.ONNX and options.dtype is Precision.FLOAT16:  # the weights change in any case
        pack_projections(step)
    show_stage("fused", step)
    return Prepared(replace(analysis, step=step), memories, warnings)


def _converted(layer: Layer, options: Options) -> Layer:
    """The layer with its own copy of the work on its slots, in the target's type."""
    if layer.slot_work is None:
        return layer
    work = layer.slot_work.copy()
    if options.dtype is not None:
        convert(work, options.dtype)
    return replace(layer, slot_work=work)


def _context_warnings(analysis: Understood, options: Options) -> list[str]:
    if analysis.context_bound is None:
        return []
    warning = f"the context keeps its exported length: {analysis.context_bound}"
    if options.strict:
        raise UnfixableError(f"{warning[0].upper()}{warning[1:]}. Drop --strict.")
    return [warning]
