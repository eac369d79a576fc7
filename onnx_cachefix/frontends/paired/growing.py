"""Give an export with a growing past a step whose caches are buffers."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError, refusal
from onnx_cachefix.frontends.paired.callers import fed_back, with_padded_masks
from onnx_cachefix.frontends.paired.continuation import require_continued
from onnx_cachefix.frontends.paired.pairs import (
    Past,
    find_pasts,
    find_recurrences,
    history,
    require_single_tokens,
    with_history_lengths,
    without_idle_pairs,
)
from onnx_cachefix.frontends.paired.prompts import require_prompts_like_steps
from onnx_cachefix.frontends.roles import PlacedBy, text_roles
from onnx_cachefix.frontends.sizes import SEVERAL_TOKENS, Extents, guesses, has_symbol
from onnx_cachefix.frontends.source import Hints, Source
from onnx_cachefix.frontends.whole.recover import require_no_buffers, rewrite_whole
from onnx_cachefix.frontends.whole.step import NOT_BY_TOKEN, Followed, Rewritten, first_valid
from onnx_cachefix.frontends.whole.study import LENGTHS, Folded
from onnx_cachefix.frontends.whole.witnesses import KEEP, own_past, shares_a_scale, text_stepper, whole_texts
from onnx_cachefix.graph import build
from onnx_cachefix.graph.fold import take_branch
from onnx_cachefix.graph.nodes import Unsupported, describe, kind, operand, upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.values import declared_shape, dims, is_static
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.step.function import Kind, State, Step, main_input
from onnx_cachefix.step.inputs import CACHE, CACHE_RANK, MASK_ROLES, Input, Role
from onnx_cachefix.step.positions import PositionLimit
from onnx_cachefix.step.stepper import Stepper
from onnx_cachefix.step.uses import Uses

WITHOUT_PAST = "Give the tool the export of the same model without a past"


def branches(model: Model) -> list[Model]:
    """The model as each branch of such an If makes it, without the input that chooses. Otherwise just the model."""
    return [model] if _choice(model) is None else [_taken(model, condition) for condition in (False, True)]


def _choice(model: Model) -> ir.Node | None:
    """The one If that an input decides, if that input does nothing else."""
    nodes = upstream(model.outputs)
    found = [node for node in nodes if kind(node) == "If" and before_views(operand(node, 0)) in model.inputs]
    return found[0] if len(found) == 1 and len(before_views(operand(found[0], 0)).uses()) == 1 else None


def _taken(model: Model, condition: bool) -> Model:
    copy = Step.without_roles(model).copy()
    model = replace(model, inputs=tuple(each.value for each in copy.inputs), outputs=copy.outputs)
    choice = _choice(model)
    assert choice is not None
    flag = before_views(operand(choice, 0))
    for node in take_branch(choice, condition):
        if kind(node) == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            build.replace(node.outputs[0], build.weight(tensor, node.outputs[0].name))
    return replace(model, inputs=tuple(value for value in model.inputs if value is not flag))


def recover_growing(model: Model, hints: Hints) -> Source | None:
    """Returns None if the export has no past that grows, or that is padded."""
    found = sorted(
        ((branch, find_pasts(branch)) for branch in map(with_history_lengths, branches(model))),
        key=lambda each: len(each[1]),
    )
    (first, own), (later, pasts) = found[0], found[-1]
    # A past that is cut back to its own size may be a buffer, which the front end for given state takes.
    may_be_buffers = all(past.cut and (past.axis is None or past.mask) for past in pasts)
    if may_be_buffers and not any(past.mask for past in pasts):
        return None
    if all(past.axis is None for past in pasts):
        raise _has_fixed_length(pasts[0])
    try:
        source = _from_past(model, later, pasts, hints) if own else _from_both(model, first, later, pasts, hints)
        # With no output left but the logits, each input that comes back is accounted for.
        require_no_buffers(model, hints, returned=len(model.inputs) if own and len(source.step.outputs) == 1 else 0)
    except (Unsupported, UnfixableError) as problem:
        if may_be_buffers:
            return None
        if isinstance(problem, UnfixableError):
            raise
        raise refusal(str(problem), KEEP) from problem
    return source


def _from_past(model: Model, later: Model, pairs: Sequence[Past], hints: Hints) -> Source:
    pasts = [past for past in pairs if past.axis is not None]
    export = _without_presents(without_idle_pairs(later), pairs, hints.roles)
    inputs = export.inputs[: -len(pasts)]
    extents = Extents(pasts=_axes(pasts), kept=_kept(pasts, inputs), unexplained=CACHE)
    padded_length = _padded_length(pasts)
    rewritten, takes_prompts = _rewrite_growing(export, extents, padded_length)
    require_continued(export, pasts, rewritten.extents, [padded_length] if padded_length else LENGTHS)
    outputs = tuple(export.outputs[index] for index in rewritten.kept)
    states = (*map(fed_back, pasts), *(State.fed_back(state.past, state.next) for state in export.states))
    shown = with_padded_masks(Step(inputs, outputs, later.opsets, states), pasts)
    return _source(model, text_stepper(shown, rewritten), rewritten, takes_prompts=takes_prompts)


def _from_both(model: Model, first: Model, later: Model, pasts: Sequence[Past], hints: Hints) -> Source:
    """The branch with no past is a whole export, and alone shows how a context's keys and values are made."""
    for past in (past for past in pasts if past.axis is None or past.mask or past.cut or past.is_kept_by_caller):
        raise refusal(f"'{past.present.name}' is more than a longer past, in a merged decoder", WITHOUT_PAST)
    uses, grown = (
        Uses(first.inputs, first.outputs),
        {later.inputs.index(p.value): later.outputs.index(p.present) for p in pasts},
    )
    kept_once = [
        index
        for index, value in enumerate(first.inputs)
        if index not in grown and len(value.shape or ()) >= CACHE_RANK and not uses.is_read(value)
    ]
    own = [value for index, value in enumerate(first.inputs) if index not in grown and index not in kept_once]
    inputs = text_roles(Uses(own, first.outputs), hints.roles, PlacedBy.TEXT)
    rewritten = rewrite_whole(Step(inputs, first.outputs, first.opsets))
    made_once = [index for index in range(len(first.outputs)) if index not in (*rewritten.kept, *grown.values())]
    if len(made_once) != len(kept_once) or not set(grown.values()).isdisjoint(rewritten.kept):
        raise Unsupported(None, "The branch with no past does not return the keys and values that the other one takes")
    pairs = grown | dict(zip(kept_once, made_once, strict=True))
    starting, going_on = (
        _stepped(
            branch,
            inputs,
            [branch.outputs[index] for index in rewritten.kept],
            {
                branch.inputs[i]: branch.inputs[i] if branch is later and i in kept_once else branch.outputs[o]
                for i, o in pairs.items()
            },
        )
        for branch in (first, later)
    )
    rewritten = replace(rewritten, extents=replace(rewritten.extents, pasts=_axes(pasts)))
    return _source(model, text_stepper(going_on, rewritten, first=starting), rewritten, takes_prompts=True)


def _source(model: Model, stepper: Stepper, rewritten: Rewritten, *, takes_prompts: bool) -> Source:
    # A source that quantises a call's tokens together rounds a prompt otherwise than it does its own steps.
    prompts = whole_texts(stepper, rewritten) if takes_prompts and not shares_a_scale(stepper) else []
    return rewritten.source("growing", model, [own_past(stepper, rewritten), *prompts])


def _axes(pasts: Sequence[Past]) -> dict[str, int]:
    return {str(past.value.name): past.axis or 0 for past in pasts}


def _stepped(
    branch: Model, inputs: Sequence[Input], outputs: Sequence[ir.Value], pairs: Mapping[ir.Value, ir.Value]
) -> Step:
    """A branch as a step that feeds each of `pairs` back."""
    named = {value.name: value for value in branch.inputs}
    states = tuple(State.fed_back(past, new) for past, new in pairs.items())
    return Step(tuple(replace(each, value=named[each.name]) for each in inputs), tuple(outputs), branch.opsets, states)


def _has_fixed_length(past: Past) -> UnfixableError:
    return refusal(
        f"The past '{past.value.name}' has a fixed length, and no mask for its slots and one token shows its padding",
        "Export it again with that length as a dynamic axis, or without a past",
    )


def _padded_length(pasts: Sequence[Past]) -> int | None:
    """The number of slots that the mask of padded pasts has."""
    lengths = {int(declared_shape(past.mask)[-1]) for past in pasts if past.mask}
    if len(lengths) > 1:
        raise Unsupported(None, "The padded pasts differ in their lengths")
    return min(lengths, default=None)


def _kept(pasts: Sequence[Past], inputs: Sequence[Input]) -> int | None:
    """How many tokens the presents keep, if not all. Refuses where a past's length would have several meanings."""
    if (first := next((past for past in pasts if past.cut), None)) is None:
        return None
    assert first.cut is not None
    cuts = f"{describe(first.cut)} drops tokens from '{first.present.name}'"
    if first.kept is None or any(past.kept != first.kept for past in pasts):
        raise refusal(f"{cuts}, and not every present keeps the same number of the latest", WITHOUT_PAST)
    for each in (each for each in inputs if not first.mask and each.role in {*MASK_ROLES, Role.POSITIONS, Role.START}):
        raise refusal(f"{cuts}, so the graph does not show which slots '{each.name}' means", WITHOUT_PAST)
    return first.kept


def _without_presents(model: Model, pairs: Sequence[Past], roles: Mapping[str, Role]) -> Step:
    """The export with a role for each input, and the states beside its pasts. Refuses any other that may be one."""
    pasts = [past for past in pairs if past.axis is not None]
    whole = Uses(model.inputs, model.outputs)
    states = [state for past in pairs if past.axis is None and (state := history(past, whole))]
    taken = {value for past in pasts for value in (past.value, past.present)}
    taken |= {value for state in states for value in (state.past, state.next)}
    states += find_recurrences(
        [value for value in model.inputs if value not in taken and value.name not in roles],
        [value for value in model.outputs[1:] if value not in taken],
        whole,
    )
    taken |= {value for state in states for value in (state.past, state.next)}
    for past in (past for past in pairs if past.value not in taken):
        raise _has_fixed_length(past)
    outputs = tuple(value for value in model.outputs if value not in taken)
    uses = Uses([value for value in model.inputs if value not in taken], outputs)
    inputs = text_roles(uses, roles, PlacedBy.PAST)
    for each in (each for each in inputs if each.role is Role.CONTEXT and each.name not in roles):
        comes_back = any(each.value in uses.sources(v) and len(v.shape or ()) == each.rank for v in outputs[1:])
        if comes_back or (each.rank >= CACHE_RANK and not uses.is_only_attended(each.value, main_input(inputs).value)):
            raise refusal(
                f"The input '{each.name}' looks like a state that does not grow",
                f"{WITHOUT_PAST}, or pass --role {each.name}=context if it is the same in every call",
            )
    return Step((*inputs, *(Input(past.value, Role.UNUSED) for past in pasts)), outputs, model.opsets, tuple(states))


def _for_several_tokens(export: Step, extents: Extents) -> Sequence[ir.Value] | None:
    """The outputs of a call with several tokens after a past, unless the export or its tracing has fixed one."""
    with contextlib.suppress(InvalidNode):
        if has_symbol(export.tokens, 1):
            return Folded.at(export, extents.of_text(LENGTHS[0], SEVERAL_TOKENS)).step.outputs
    return None


def _check_prompts(export: Step, extents: Extents, stepped: Followed) -> PositionLimit | None:
    if export.states and _for_several_tokens(export, extents) is not None:
        require_single_tokens(export.states)
    if export.states_of(Kind.RECURRENT):
        return None
    try:
        return require_prompts_like_steps(export, extents, stepped)
    except InvalidNode as problem:
        if _for_several_tokens(export, extents) is None:
            return None
        raise Unsupported(None, f"The export takes several tokens after a past, but no prompt: {problem}") from problem


def _rewrite_growing(export: Step, extents: Extents, padded_length: int | None) -> tuple[Rewritten, bool]:
    """The rewrite, and whether the export takes several tokens in a call."""
    tried = guesses(export, extents)
    rows, count = tried[0].rows, tried[0].tokens
    if count > 1:
        raise refusal(f"The export takes exactly {count} tokens in each call", "Export it again with a dynamic length")
    sizes = (
        (each, [padded_length] if padded_length else LENGTHS) for each in tried if (each.rows, each.tokens) == (rows, 1)
    )
    may_take_prompts = has_symbol(export.tokens, 1) and not padded_length
    rewritten = first_valid(export, sizes, partial(_check_prompts, export) if may_take_prompts else None)
    step, several = rewritten.step, _for_several_tokens(export, rewritten.extents) if may_take_prompts else None
    last_only = set()
    for number, (index, one) in enumerate(zip(rewritten.kept, step.outputs, strict=True)):
        if not is_static(one) or (several is not None and not is_static(several[index])):
            continue
        shape = dims(one if several is None else several[index])
        if (shape[1:2] != (1,)) if several is None else shape == dims(one):
            last_only.add(number)
        elif several is not None and shape != (rows, SEVERAL_TOKENS, *dims(one)[2:]):
            raise Unsupported(None, f"The output '{one.name}' {NOT_BY_TOKEN}")
    return replace(rewritten, step=replace(step, last_token_outputs=frozenset(last_only))), several is not None
