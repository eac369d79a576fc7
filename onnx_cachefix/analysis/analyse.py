"""Understand a step: find its mixers, cut them out, and shrink the rest to one token."""

from dataclasses import replace

from onnx_cachefix.analysis.attention.fallback import cache_layouts
from onnx_cachefix.analysis.attention.find import find_attention
from onnx_cachefix.analysis.attention.form import prefix_length, require_plain_writes, softmax_of, works_on_slots
from onnx_cachefix.analysis.attention.layers import cut, describe_layers, exported_length, wire
from onnx_cachefix.analysis.attention.probe import Probe, ScoreProbe
from onnx_cachefix.analysis.attention.proof import CountsByInput
from onnx_cachefix.analysis.attention.slot_work import take_out_slot_work, with_work_before_writes
from onnx_cachefix.analysis.attention.spellings import (
    mask_instead_of_slicing,
    scale_queries_last,
    sinks_as_logits,
    without_empty_row_guards,
    without_position_buffers,
)
from onnx_cachefix.analysis.attention.stored import slots_of_fallback, slots_of_layers
from onnx_cachefix.analysis.attention.view import View
from onnx_cachefix.analysis.calls import call_limits
from onnx_cachefix.analysis.cross import account_for_context_length, attended_inputs, cut_cross_attention
from onnx_cachefix.analysis.padding import count_instead_of_reading
from onnx_cachefix.analysis.program import Analysis, Bound, Fallback, Program
from onnx_cachefix.errors import UnfixableError, refusal
from onnx_cachefix.frontends.encoder_padding import unusual_masks
from onnx_cachefix.frontends.source import Source, no_cache
from onnx_cachefix.graph.nodes import Unsupported, operands
from onnx_cachefix.step.function import Dependence, Kind, Step
from onnx_cachefix.step.inputs import CACHE, MASK_ROLES, Role
from onnx_cachefix.step.ops.attention import Attend
from onnx_cachefix.step.ops.op import placed
from onnx_cachefix.step.ops.stages import show_stage
from onnx_cachefix.step.ops.switch import mark_choice, marked_choice
from onnx_cachefix.step.positions import PositionLimit, Switch, position_limits, replace_counting
from onnx_cachefix.step.shrink import shrink, shrink_context


def analyse(source: Source, cache_length: int | None = None) -> Analysis:
    """`cache_length` is for a fallback whose export sets none."""
    try:
        return _understand(source)
    except Unsupported as reason:
        if source.with_cache_length and cache_length:
            source = replace(source, step=source.with_cache_length(cache_length))
        elif source.with_cache_length and isinstance(reason, CountsByInput):
            raise UnfixableError(
                f"{reason}, so no size can stay free. Pass --cache-length N to get a file for one token in each call."
            ) from reason
        return fall_back(source, str(reason))


def fall_back(source: Source, reason: str) -> Fallback:
    """Refuses unless the step, written as it is, would work."""
    _refuse_guessed_context(source, reason)
    try:
        caches = cache_layouts(source.step)
    except (UnfixableError, Unsupported) as problem:
        if source.diagnosis is not None:
            raise source.diagnosis from problem
        if isinstance(problem, Unsupported):
            raise refusal(reason if str(problem) == reason else f"{reason}, and {problem}") from problem
        raise
    if not caches and not source.step.states_of(Kind.HISTORY, Kind.RECURRENT):
        raise no_cache(source.model.path)
    length = min((layer[0].shape[2] for layer in caches), default=None)
    stored = slots_of_fallback(source.cache_contents, source.step, caches)
    limit = min(_declared_limits(source), key=lambda limit: limit.count, default=None)
    return Fallback(source=source, length=length, limit=limit, caches=caches, reason=reason, stored_slots=stored)


def _declared_limits(source: Source) -> list[PositionLimit]:
    """Those that the step does not show: a front end's, and the one that a file of ours records."""
    recorded = source.inherited.max_positions
    inherited = (
        PositionLimit(recorded, "this file records that limit of its export", silent=False) if recorded else None
    )
    return [limit for limit in (source.limit, inherited) if limit]


def _understand(source: Source) -> Program:
    try:
        if source.with_long_context is not None:
            account_for_context_length(source.step, source.with_long_context)
        return _understand_step(source, frees_context=True)
    except Unsupported as reason:
        if not source.step.with_roles([Role.CONTEXT]):
            raise
        # Over a context of one length, cross-attention is work on each token like any other.
        _refuse_guessed_context(source, str(reason))
        source = replace(source, step=_with_odd_masks_as_contexts(source.step))
        return replace(_understand_step(source, frees_context=False), context_bound=str(reason))


def _with_odd_masks_as_contexts(step: Step) -> Step:
    """A context's mask may be left out and filled in for the caller, which is wrong if it means something else."""
    if not (odd := set(step.with_roles([Role.CONTEXT_MASK]))):
        return step
    contexts = [each for each in step.with_roles([Role.CONTEXT]) if each.rank == 3]
    odd = odd.intersection(*(unusual_masks(step, each) for each in contexts)) if contexts else set()
    return replace(step, inputs=tuple(replace(e, role=Role.CONTEXT) if e in odd else e for e in step.inputs))


def _understand_step(source: Source, *, frees_context: bool) -> Program:
    step = source.step.copy()
    if isinstance(source.limit, Switch):
        mark_choice(step, source.limit)
    scale_queries_last(step)
    mask_instead_of_slicing(step)
    sinks_as_logits(step)
    without_empty_row_guards(step)
    step = without_position_buffers(step)
    step, probes = _cut_attention(step, source)
    if frees_context:
        cut_cross_attention(step)
    show_stage("cut", step)
    replace_counting(step)
    step, owned = shrink(step, list(dict.fromkeys(value for probe, _ in probes for value in probe.data)))
    views = [View(probe, scores, owned) for probe, scores in probes]
    layers = describe_layers(views, takes_prompts=bool(source.with_more_tokens))
    stored = slots_of_layers(source.cache_contents, views, layers)
    wire(step, layers)
    if attended := attended_inputs(step):
        step = shrink_context(step, attended)
    else:
        _refuse_guessed_context(source, "no cross-attention reads it")
    show_stage("one-token", step)
    exported = exported_length([layer.slots for layer in layers])
    limits = [*position_limits(step, exported or 0), *_declared_limits(source)]
    counts, rolls = {each.slots.count for each in layers}, any(each.slots.rolls for each in layers)
    limits += call_limits(source.step, source.with_more_tokens, counts, rolls=rolls) if source.with_more_tokens else ()
    take_out_slot_work(step)
    lengths = [Bound(layer.slots.count, layer.length_bound, True) for layer in layers if layer.length_bound]
    lengths += [Bound(limit.count, limit.reason, True) for limit in limits if limit.silent]
    if inherited := source.inherited.cache_bound:
        lengths.append(Bound(inherited, "this file does not show that its export allowed more", True))
    length, limit = _ends(exported, limits)
    is_passable = isinstance(limit, Switch) and marked_choice(step) is not None
    return Program(
        source=source,
        step=step,
        layers=tuple(placed(step, Attend).values()),
        length=length,
        limit=limit,
        beyond=_ends(exported, [each for each in limits if each is not limit]) if is_passable else None,
        skippable_until=min((each.slots.skippable_until for each in layers if each.slots.rolls), default=None),
        bounds={CACHE: min(lengths, key=lambda bound: bound.size)} if lengths else {},
        stored_slots=stored,
        attended=frozenset(str(value.name) for value in attended),
    )


def _ends(exported: int | None, limits: list[PositionLimit]) -> tuple[int | None, PositionLimit | None]:
    """Return the number of positions that the source works for, and the first limit."""
    first = min(limits, key=lambda limit: limit.count, default=None)
    return min(filter(None, (exported, first.count if first else None)), default=None), first


def _cut_attention(step: Step, source: Source) -> tuple[Step, list[tuple[Probe, ScoreProbe]]]:
    """The step with an Op for each attention layer, and the probes that run those layers."""
    sites = find_attention(step)
    if not sites.layers and not step.states_of(Kind.HISTORY, Kind.RECURRENT):
        raise no_cache(source.model.path)
    dependence, probes = Dependence.of(step), []
    for site in sites.layers:
        require_plain_writes(site, step, dependence)
    if working := [site for site in sites.layers if works_on_slots(site, step, dependence)]:
        if len({site.states for site in working}) < len(working):
            raise Unsupported(working[0].mix, "works on each slot of a cache that another layer reads too")
        if source.cache_contents:
            raise Unsupported(working[0].mix, "works on each slot of a cache that holds stored data")
        for site in working:
            step = with_work_before_writes(step, site)
        sites, dependence = find_attention(step), Dependence.of(step)
    for site in sites.layers:
        softmax = softmax_of(site, dependence)
        if working and works_on_slots(site, step, dependence):
            raise Unsupported(site.mix, "works on its caches in a way that no record holds")
        scores = ScoreProbe(site.product.node.outputs[0], softmax, step, prefix_length(site, dependence))
        probes.append((Probe(site, step, dependence), scores))
    cut([probe for probe, _ in probes])
    step = replace(step, states=tuple(step.states_of(Kind.HISTORY, Kind.RECURRENT)))
    step = count_instead_of_reading(step)
    masks = {each.value for each in step.with_roles(MASK_ROLES)}
    for node in reversed(step.nodes()):
        if any(sites.has_slots(value) or value in masks for value in operands(node)):
            raise Unsupported(node, "reads cache slots, or their mask, outside attention")
    return step, probes


def _refuse_guessed_context(source: Source, reason: str) -> None:
    """Refuse to keep a context at a length that only we chose."""
    if source.free_contexts:
        raise refusal(
            f"The input '{source.free_contexts[0]}' has a free size, which cannot stay free: {reason}",
            "Export the model with that size fixed",
        )
