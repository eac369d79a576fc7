"""Turn `step(inputs, frozen).outputs`, which is what an export holds, back into the step function."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_cachefix.errors import UsageError, VerificationError, refusal
from onnx_cachefix.frontends.frozen.buffers import account_for_buffers, lost_layers
from onnx_cachefix.frontends.frozen.cells import has_frozen_cell, stored_histories, with_cells, with_empty_starts
from onnx_cachefix.frontends.frozen.constants import account_for_constants, leftover_warnings
from onnx_cachefix.frontends.frozen.counters import (
    account_for_folded_counter,
    account_for_rotations,
    drive_counters,
    drive_folded_writes,
    position_folded_away,
)
from onnx_cachefix.frontends.frozen.recurrent import with_other_states
from onnx_cachefix.frontends.frozen.rows import join_row_writes
from onnx_cachefix.frontends.frozen.signature import Signature, read_signature
from onnx_cachefix.frontends.frozen.tokens import account_for_tokens
from onnx_cachefix.frontends.frozen.writes import BUFFER_RANK, cache_contents, find_writes, with_states
from onnx_cachefix.frontends.layouts import find_layouts, with_usual_layouts
from onnx_cachefix.frontends.roles import Undecided, data_inputs, find_roles, fits
from onnx_cachefix.frontends.sizes import (
    LONG_CONTEXT,
    SEVERAL_TOKENS,
    Extents,
    at_extents,
    exported_slots,
    free_contexts,
    guesses,
    has_symbol,
)
from onnx_cachefix.frontends.source import Hints, Source, no_cache
from onnx_cachefix.frontends.witness import PROMPT, Expectation, Prompts, Trial, Witness, control
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import describe, kind, operands
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.tensors import INT64, Array
from onnx_cachefix.graph.values import declared_shape, dims, is_static, size
from onnx_cachefix.operators.table import SCATTERS
from onnx_cachefix.step.function import Kind, State, Step
from onnx_cachefix.step.inputs import ADDED_INPUT, MASK_ROLES, POSITION_ROLES, Input, Role, TokenLayout
from onnx_cachefix.step.ops.stages import show_stage
from onnx_cachefix.step.stepper import Rollout, Stepper
from onnx_cachefix.step.uses import Uses

PROMPT_TOKENS = 8
# The first at which the export is a valid graph shows which nodes reach across tokens.
LONG_CALLS = (251, 61, 11)
# Finds, in any copy of a model, the states that were not frozen: they are inputs, and come back as outputs.
OpenStates = Callable[[Model], tuple[State, ...]]


def frozen_witnesses(untouched: Step, step: Step, *, takes_prompts: bool) -> Iterator[Witness]:
    """Yield the witnesses that the export is, as it is and with its declared shapes."""
    if untouched.states:  # their rows may be a symbol
        untouched, shapes = untouched.copy(), {state.past.name: state.past.shape for state in step.states}
        for state in untouched.states:
            state.past.shape = shapes[state.past.name]
    stepper = Stepper(untouched, exported=step)
    # Its first call needs no memory. One of several tokens is a prompt.
    yield Witness(
        stepper=stepper,
        rollouts=lambda _: [Rollout.of(step, [0])],
        expects=Expectation.EQUALS,
        evidence=PROMPT if step.count > 1 else None,
        needs_single_tokens=True,
        complaint=lambda _: VerificationError(
            "With empty caches the source does not give its own first step: its frozen caches hold data that it "
            "needs. Export it again with empty caches."
        ),
    )
    yield control("The frozen source", stepper)
    if takes_prompts:
        yield Witness(
            stepper=stepper,
            rollouts=_prompt,
            evidence=PROMPT,
            prompts=Prompts(fills_caches=True),
            complaint=lambda error: refusal(
                f"Given several tokens in one call, the source is off by {error:.2g} standard deviations "
                "from itself given them one by one, so they meet in a way that no state holds"
            ),
        )


def _prompt(trial: Trial) -> list[Rollout]:
    call = trial.positions[:PROMPT_TOKENS]
    return [Rollout(trial.batches[0], [call])] if len(call) > 1 else []


@dataclass(frozen=True)
class _Recovered:
    step: Step
    extents: Extents
    counters: list[str]
    had_folded_counter: bool
    contents: list[Array]


def recover_frozen(
    model: Model,
    hints: Hints,
    signature: Signature | None = None,
    slots: int = 0,
    open_states: OpenStates = lambda _: (),
) -> Source | None:
    """A `signature` takes the place of the model's own, and `slots` that of the length which its attention declares."""
    uses, signature = Uses(model.inputs, model.outputs), signature or read_signature(model)
    _check_assumed(model, signature, hints.constants)
    if not model.inputs or not _may_hold_state(uses, signature):
        return None
    emptied, lost = with_empty_starts(model, uses) if hints.has_reference and not signature else (model, [])
    untouched, layouts = _as_step(emptied, signature, hints, open_states)
    recovered = _at_exported_sizes(model, untouched, signature, hints, slots)
    step = recovered.step
    show_stage("step", step)

    if recovered.had_folded_counter:
        account_for_folded_counter(step, untouched)
    is_witness = signature is not None and account_for_buffers(step, signature, recovered.counters, hints.constants)
    if not is_witness and not hints.has_reference:
        _refuse_guessed_updates(step, untouched, signature)
    if step.states:
        account_for_constants(step, signature if is_witness else None, hints.constants)
        account_for_rotations(step, hints.constants)
    several = _for_several_tokens(untouched, recovered, signature, hints)
    longer = () if several is None else (several, *_for_a_prompt(untouched, recovered))
    if longer:
        step = replace(step, last_token_outputs=account_for_tokens(step, longer[0], longer[-1]))
    skipped = lost_layers(model, step, signature) if signature else []
    positions = {each.name for each in step.with_roles(POSITION_ROLES - {Role.START})} - hints.roles.keys()
    positions &= {each.name for each in untouched.inputs}
    return Source(
        form="frozen",
        model=model,
        step=step,
        witnesses=tuple(frozen_witnesses(untouched, step, takes_prompts=several is not None)),
        is_accounted=is_witness and not skipped,
        free_contexts=[each.name for each in free_contexts(untouched)],
        with_long_context=_for_long_context(untouched, recovered, signature, hints),
        with_more_tokens=longer,
        possible_starts=frozenset(positions if step.count == 1 and not several else ()),
        diagnosis=position_folded_away(untouched) if recovered.had_folded_counter else None,
        lost_layers=skipped,
        cache_contents=recovered.contents,
        warnings=(*lost, *leftover_warnings(step)),
        layouts=layouts,
    )


def _check_assumed(model: Model, signature: Signature | None, assumed: Collection[str]) -> None:
    if not assumed:
        return
    known = {value.name for node in Uses([], model.outputs).nodes for value in (*operands(node), *node.outputs)}
    known |= {each.buffer for each in signature.mutations} if signature else set()
    if unknown := [name for name in assumed if name not in known]:
        raise UsageError(f"--assume-constant names '{unknown[0]}', which is no constant or buffer of '{model.path}'.")


def _may_hold_state(uses: Uses, signature: Signature | None) -> bool:
    """Whether the module changes a buffer, or the graph scatters, or holds a constant with a buffer's rank."""
    read = (value for node in uses.nodes for value in operands(node)[: 1 if kind(node) == "Conv" else None])
    has_buffer = any(
        value.const_value is not None and len(dims(value)) >= BUFFER_RANK and size(value) > 1 for value in read
    )
    return has_buffer or _shows_state(uses, signature)


def _shows_state(uses: Uses, signature: Signature | None) -> bool:
    scatters = any(kind(node) in SCATTERS and not uses.sources(node.inputs[0]) for node in uses.nodes)
    is_listed = bool(signature and signature.mutations)
    return scatters or is_listed or has_frozen_cell(uses, signature) or (not signature and any(stored_histories(uses)))


def _as_step(
    model: Model, signature: Signature | None, hints: Hints, open_states: OpenStates
) -> tuple[Step, dict[str, TokenLayout]]:
    """The model as a step, and its own layouts. The user is asked for a role only if there is something to repair."""
    own = _without(model, open_states(model))
    uses = Uses(own.inputs, own.outputs)
    try:
        layouts = find_layouts(own, data_inputs(uses, hints.roles))
        states = open_states(usual := with_usual_layouts(model, layouts))
        own = _without(usual, states)
        inputs = find_roles(Uses(own.inputs, own.outputs) if layouts else uses, hints.roles)
        return Step(inputs, own.outputs, own.opsets, states), layouts
    except Undecided:
        if _shows_state(uses, signature):
            raise
        raise no_cache(model.path) from None


def _without(model: Model, states: Collection[State]) -> Model:
    ports = {value for state in states for value in (state.past, state.next)}
    inputs, outputs = (tuple(each for each in side if each not in ports) for side in (model.inputs, model.outputs))
    return replace(model, inputs=inputs, outputs=outputs)


def _refuse_guessed_updates(step: Step, untouched: Step, signature: Signature | None) -> None:
    """A cell's update is no guess, unless a list of changed buffers is there and does not agree."""
    has_list = bool(signature and signature.mutations)
    shown = {each.past.name for each in untouched.states}
    found = (each for each in step.states if each.past.name not in shown)
    if guessed := [each for each in found if each.kind is not Kind.SLOTS and (has_list or not each.is_cell)]:
        raise refusal(
            f"{describe(guessed[0].write)} looks like the update of a state, which no signature confirms",
            "Pass --reference FILE.npz with the model's own logits, so that the repair can be tested",
        )


def _at_exported_sizes(
    model: Model, untouched: Step, signature: Signature | None, hints: Hints, slots: int
) -> _Recovered:
    problems = []
    for extents in guesses(untouched, Extents(slots=slots or exported_slots(untouched))):
        try:
            return _recover(untouched, signature, hints, extents)
        except InvalidNode as problem:
            problems.append(problem)
    raise UsageError(f"'{model.path}' is not a valid graph: {problems[0]}. Export it again.")


def _for_several_tokens(untouched: Step, one: _Recovered, signature: Signature | None, hints: Hints) -> Step | None:
    """The step for a longer call, if the export takes one. A relabelled input only claims to."""
    if not has_symbol(untouched.tokens, 1) or one.step.count > 1 or not one.step.states:
        return None
    try:
        return _recover(untouched, signature, hints, replace(one.extents, tokens=SEVERAL_TOKENS)).step
    except InvalidNode:
        return None


def _for_a_prompt(untouched: Step, one: _Recovered) -> list[Step]:
    """The export at a long call's shapes, if it has any. No reach across tokens comes out empty in that."""
    for count in LONG_CALLS:
        with contextlib.suppress(InvalidNode, EvaluationError):
            step = at_extents(_with_slot_input(untouched)[0], replace(one.extents, tokens=count))
            step.fold()
            return [step]
    return []


def _for_long_context(untouched: Step, short: _Recovered, signature: Signature | None, hints: Hints) -> Step | None:
    if not (free := free_contexts(untouched)):
        return None
    try:
        return _recover(untouched, signature, hints, replace(short.extents, context=LONG_CONTEXT)).step
    except InvalidNode as problem:
        raise refusal(
            f"The input '{free[0].name}' has a free size, but does not work with a size of {LONG_CONTEXT}: {problem}",
            "Export the model with that size fixed",
        ) from problem


def _recover(untouched: Step, signature: Signature | None, hints: Hints, extents: Extents) -> _Recovered:
    offered, spare = _with_slot_input(untouched)
    step = at_extents(offered, extents)
    counters = drive_counters(step, signature)
    step.fold({each.buffer for each in signature.mutations} if signature else ())
    logits = step.outputs[0]
    # Frames may come out at another rate, so only sizes that were guessed are put in doubt.
    shape = dims(logits) if is_static(logits) and not is_static(untouched.tokens) else ()
    if len(shape) == 3 and (shape[0] != extents.rows or shape[1] not in (1, extents.tokens)):
        raise InvalidNode(f"tokens of shape {step.tokens.shape} give logits of shape {logits.shape}")
    join_row_writes(step)
    writes = find_writes(step, hints.constants)
    # Without a sign of a counter, a scatter at a fixed place could be anything.
    may_count = bool(signature and signature.mutations) or bool(step.with_roles(MASK_ROLES))
    was_folded = not writes and may_count and drive_folded_writes(step)
    writes = find_writes(step, hints.constants) if was_folded else writes
    held = cache_contents(step, writes)
    step = replace(step, states=(*with_states(step, writes).states, *step.states))
    step = with_cells(step, signature, hints.constants)
    # Where there is no cache, histories are looked for in any case, so that the refusal can say what would help.
    if (signature and signature.mutations) or hints.has_reference or not (signature or step.states_of(Kind.SLOTS)):
        step = with_other_states(step, signature, hints.constants)
    if spare is not None and step.states and step.with_roles([Role.ROW_POSITIONS]):
        step = _without_unread(step, spare, is_added=spare == len(untouched.inputs))
    last_only = (index for index, value in enumerate(step.outputs) if is_static(value) and _has_rows_alone(value, step))
    contents = [held[state.written] for state in step.states_of(Kind.SLOTS) if held]
    return _Recovered(replace(step, last_token_outputs=frozenset(last_only)), extents, counters, was_folded, contents)


def _without_unread(step: Step, index: int, *, is_added: bool) -> Step:
    """The step without the input that was offered for the slots, if each row's own positions name them instead."""
    offered = step.inputs[index].value
    if reached(step.nodes(), [offered]) != {offered}:
        return step
    kept = () if is_added else (Input(offered, Role.UNUSED),)
    return replace(step, inputs=(*step.inputs[:index], *kept, *step.inputs[index + 1 :]))


def _has_rows_alone(output: ir.Value, step: Step) -> bool:
    return dims(output)[:1] == (step.rows,) and dims(output)[1:2] != (step.count,)


def _with_slot_input(step: Step) -> tuple[Step, int | None]:
    """The step with an input for the slots, and that input's index if the export does not read it."""
    if step.with_roles((Role.POSITIONS, Role.START)):
        return step, None
    count = declared_shape(step.tokens)[1]
    for index, each in enumerate(step.inputs):
        if each.role is Role.UNUSED and fits(each.value, Role.START):
            is_start = not each.rank or (isinstance(each.shape[0], int) and each.shape[0] != count)
            given = Input(each.value, Role.START if is_start else Role.POSITIONS)
            return replace(step, inputs=(*step.inputs[:index], given, *step.inputs[index + 1 :])), index
    added = Input(build.variable(INT64, ["sequence"], ADDED_INPUT), Role.POSITIONS)
    return replace(step, inputs=(*step.inputs, added)), len(step.inputs)
