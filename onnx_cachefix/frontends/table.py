"""The front ends, in the order that they are asked."""

from collections.abc import Callable
from dataclasses import replace

from onnx_cachefix.errors import NoCacheError, UnfixableError, UsageError, refusal
from onnx_cachefix.frontends.contexts import with_usual_contexts
from onnx_cachefix.frontends.frozen.recover import recover_frozen
from onnx_cachefix.frontends.fused import UNFUSED, Expansion
from onnx_cachefix.frontends.paired.given import recover_given
from onnx_cachefix.frontends.paired.growing import recover_growing
from onnx_cachefix.frontends.paired.own import recover_own
from onnx_cachefix.frontends.paired.pairs import without_idle_pairs
from onnx_cachefix.frontends.rounding import require_unrounded_positions
from onnx_cachefix.frontends.sorted_experts import with_unsorted_experts
from onnx_cachefix.frontends.source import Hints, Source, no_cache
from onnx_cachefix.frontends.whole.recover import recover_whole
from onnx_cachefix.graph.nodes import MICROSOFT, kind, upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.operators.fused import is_fused_decoder
from onnx_cachefix.step.uses import is_attention, logits_first

# Each returns None for a model of another form.
FRONT_ENDS: list[Callable[[Model, Hints], Source | None]] = [
    recover_growing,
    recover_whole,
    recover_given,
    recover_frozen,
]


def recover(model: Model, hints: Hints) -> Source:
    """The model's step function, with everything that could be state accounted for."""
    names = [str(value.name) for value in model.outputs]
    if len(hints.logits) > 1 or not set(hints.logits) <= set(names):
        raise UsageError(f"--role NAME=logits takes one output. The outputs are: {', '.join(names)}.")
    ordered = replace(model, outputs=logits_first(model.inputs, model.outputs, *hints.logits))
    source = recover_own(ordered, hints) or _recover_export(ordered, hints)
    return replace(source, model=replace(source.model, inputs=model.inputs, outputs=model.outputs))


def _recover_export(model: Model, hints: Hints) -> Source:
    model, layouts = with_usual_contexts(model, hints)
    if is_fused_decoder(model.outputs):
        expansion = Expansion.of(model, hints)
        source = expansion.witnessed(_ask_front_ends(expansion.plain, hints))
    else:
        source = _without_sorts(model, hints) or _ask_front_ends(model, hints)
    require_unrounded_positions(model, source.step)
    return replace(source, layouts={**layouts, **source.layouts})


def _without_sorts(model: Model, hints: Hints) -> Source | None:
    """A frozen export keeps its sorts, since it could not be stepped as a witness against their removal."""
    plain = with_unsorted_experts(model)
    source = plain and (recover_growing(plain, hints) or recover_whole(plain, hints))
    return Expansion(without_idle_pairs(model), plain).witnessed(source) if plain and source else None


def _ask_front_ends(model: Model, hints: Hints) -> Source:
    try:
        for front_end in FRONT_ENDS:
            if source := front_end(model, hints):
                return source
        raise no_cache(model.path)
    except (NoCacheError, UnfixableError) as problem:
        for node in upstream(model.outputs):
            if is_attention(node) and node.domain not in ("", MICROSOFT):
                raise refusal(
                    f"Its attention is {kind(node)}, an operator that only another runtime knows", UNFUSED
                ) from problem
        raise
