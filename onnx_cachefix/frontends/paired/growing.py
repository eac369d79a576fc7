"""Give an export with a growing past a step whose caches are buffers."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.frontends.paired.prompts import require_prompts_like_steps
from onnx_cachefix.frontends.roles import text_roles
from onnx_cachefix.frontends.sizes import SEVERAL_TOKENS, Extents, guesses, has_symbol
from onnx_cachefix.frontends.source import Hints, Source
from onnx_cachefix.frontends.whole.recover import require_no_buffers, rewrite_whole
from onnx_cachefix.frontends.whole.step import NOT_BY_TOKEN, Followed, Rewritten, first_valid
from onnx_cachefix.frontends.whole.study import LENGTHS, Folded
from onnx_cachefix.frontends.whole.witnesses import KEEP, own_past, shares_a_scale, text_stepper, whole_texts
from onnx_cachefix.graph import build
from onnx_cachefix.graph.fold import take_branch
from onnx_cachefix.graph.nodes import Unsupported, attribute, describe, kind, operand, optional, upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import constant, declared_shape, dims, is_static
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import MOVES
from onnx_cachefix.step.function import State, Step, main_input
from onnx_cachefix.step.inputs import CACHE, CACHE_RANK, Input, Role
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


@dataclass(frozen=True)
class Past:
    value: ir.Value
    present: ir.Value
    # The axis of its tokens, or None if no size of it is free.
    axis: int | None
    # A node that drops the oldest tokens from the present.
    cut: ir.Node | None


def find_pasts(model: Model) -> list[Past]:
    """The pasts that attention reads, in the order of the inputs."""
    uses = Uses(model.inputs, model.outputs)
    attended = {value for node in uses.attentions for value in uses.sources(uses.keys_of(node)[0])}
    candidates = {value for value in model.inputs if value.dtype in FLOATS and len(value.shape or ()) > 2}
    # For each value that is only moved from a candidate: which, by which Concat it was extended, and where it was cut.
    moved: dict[ir.Value, tuple[ir.Value, ir.Node | None, ir.Node | None]] = {v: (v, None, None) for v in candidates}
    for node in upstream(model.outputs):
        source = optional(node, 0) if kind(node) in MOVES else None
        if source is not None and source in moved:
            value, join, cut = moved[source]
            join = join or (node if kind(node) == "Concat" else None)
            drops = kind(node) == "Slice" and ((starts := constant(optional(node, 1))) is None or starts.any())
            moved.update(dict.fromkeys(node.outputs, (value, join, cut or (node if join and drops else None))))
    found = {
        value: Past(value, output, _axis(value, join), cut)
        for output, (value, join, cut) in ((each, moved[each]) for each in model.outputs if each in moved)
        if join is not None
    }
    return [] if attended.isdisjoint(found) else [found[value] for value in model.inputs if value in found]


def _axis(past: ir.Value, join: ir.Node) -> int | None:
    free = [axis for axis, dim in enumerate(declared_shape(past)) if not isinstance(dim, int)]
    if join.inputs[0] is past:
        return axis if (axis := attribute(join, "axis") % len(declared_shape(past))) in free else None
    return max(free, default=0) or None


def recover_growing(model: Model, hints: Hints) -> Source | None:
    """Returns None if the export has no past that grows."""
    found = sorted(((branch, find_pasts(branch)) for branch in branches(model)), key=lambda each: len(each[1]))
    (first, own), (later, pasts) = found[0], found[-1]
    # A past that is cut back to its own size is a buffer, which the front end for given state takes.
    if not pasts or all(past.axis is None and past.cut for past in pasts):
        return None
    _require_growing(pasts)
    require_no_buffers(model, hints)
    try:
        return _from_past(model, later, pasts, hints) if own else _from_both(model, first, later, pasts, hints)
    except Unsupported as problem:
        raise refusal(str(problem), KEEP) from problem


def _from_past(model: Model, later: Model, pasts: Sequence[Past], hints: Hints) -> Source:
    export = _without_presents(later, pasts, hints.roles)
    rewritten, takes_prompts = _rewrite_growing(export, _axes(pasts))
    inputs = export.inputs[: -len(pasts)]
    shown = _stepped(
        later, inputs, [export.outputs[index] for index in rewritten.kept], {p.value: p.present for p in pasts}
    )
    return _source(model, text_stepper(shown, rewritten), rewritten, takes_prompts=takes_prompts)


def _from_both(model: Model, first: Model, later: Model, pasts: Sequence[Past], hints: Hints) -> Source:
    """The branch with no past is a whole export, and alone shows how a context's keys and values are made."""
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
    inputs = text_roles(Uses(own, first.outputs), hints.roles)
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


def _require_growing(pasts: Sequence[Past]) -> None:
    for past in pasts:
        if past.axis is None:
            raise refusal(
                f"The past '{past.value.name}' has a fixed length, so the file shows the model at one position only",
                "Export it again with that length as a dynamic axis, or without a past",
            )
        if past.cut is not None:
            raise refusal(
                f"{describe(past.cut)} cuts the oldest tokens off '{past.present.name}', so its length is no position",
                WITHOUT_PAST,
            )


def _without_presents(model: Model, pasts: Sequence[Past], roles: Mapping[str, Role]) -> Step:
    """The export with a role for each input. Refuses one that holds other state, which would pass for a context."""
    taken = {value for past in pasts for value in (past.value, past.present)}
    outputs = tuple(value for value in model.outputs if value not in taken)
    uses = Uses([value for value in model.inputs if value not in taken], outputs)
    inputs = text_roles(uses, roles)
    for each in (each for each in inputs if each.role is Role.CONTEXT and each.name not in roles):
        comes_back = any(each.value in uses.sources(v) and len(v.shape or ()) == each.rank for v in outputs[1:])
        if comes_back or (each.rank >= CACHE_RANK and not uses.is_only_attended(each.value, main_input(inputs).value)):
            raise refusal(
                f"The input '{each.name}' looks like a state that does not grow",
                f"{WITHOUT_PAST}, or pass --role {each.name}=context if it is the same in every call",
            )
    return Step((*inputs, *(Input(past.value, Role.UNUSED) for past in pasts)), outputs, model.opsets)


def _for_several_tokens(export: Step, extents: Extents) -> Sequence[ir.Value] | None:
    """The outputs of a call with several tokens after a past, unless the export or its tracing has fixed one."""
    with contextlib.suppress(InvalidNode):
        if has_symbol(export.tokens, 1):
            return Folded.at(export, extents.of_text(LENGTHS[0], SEVERAL_TOKENS)).step.outputs
    return None


def _check_prompts(export: Step, extents: Extents, stepped: Followed) -> PositionLimit | None:
    try:
        return require_prompts_like_steps(export, extents, stepped)
    except InvalidNode as problem:
        if _for_several_tokens(export, extents) is None:
            return None
        raise Unsupported(None, f"The export takes several tokens after a past, but no prompt: {problem}") from problem


def _rewrite_growing(export: Step, axes: Mapping[str, int]) -> tuple[Rewritten, bool]:
    """The rewrite, and whether the export takes several tokens in a call."""
    tried = guesses(export, Extents(pasts=axes, unexplained=CACHE))
    rows, count = tried[0].rows, tried[0].tokens
    if count > 1:
        raise refusal(f"The export takes exactly {count} tokens in each call", "Export it again with a dynamic length")
    sizes = ((each, LENGTHS) for each in tried if (each.rows, each.tokens) == (rows, 1))
    rewritten = first_valid(export, sizes, partial(_check_prompts, export) if has_symbol(export.tokens, 1) else None)
    step, several = rewritten.step, _for_several_tokens(export, rewritten.extents)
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
