"""Make a step of a fixed file. Its interface names every state, so nothing has to be found or accounted for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError, refusal
from onnx_cachefix.frontends.frozen.writes import find_writes, with_states
from onnx_cachefix.frontends.layouts import with_usual_layouts
from onnx_cachefix.frontends.paired.runtimes import drop_kept_context, drop_padding, is_spare, with_position
from onnx_cachefix.frontends.paired.spell import (
    Speller,
    by_position,
    spell_experts,
    take_rotary_rows,
    take_tabled_rows,
    write_slots,
)
from onnx_cachefix.frontends.sizes import Extents, at_extents
from onnx_cachefix.frontends.source import Hints, Source
from onnx_cachefix.frontends.witness import FORGETFUL, SOURCE, Prompts, Trial, Witness
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands, read_by, upstream
from onnx_cachefix.graph.paths import before_reshapes, permutation, readers
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.tensors import INT64, Array, transposed, zeros
from onnx_cachefix.graph.values import Dims, constant, declared_shape, dims, dtype
from onnx_cachefix.run.bundle import Bundle, as_fixed
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import WidenedEngine
from onnx_cachefix.run.metadata import PREFIX, marks_fixed_file
from onnx_cachefix.run.ports import Padding
from onnx_cachefix.step.function import Kind, State, Step
from onnx_cachefix.step.inputs import (
    ADDED_INPUT,
    BATCH,
    CACHE,
    CONTEXT,
    CONTEXT_ROLES,
    CONTROL_ROLES,
    DATA_ROLES,
    POSITION_ROLES,
    SEQUENCE,
    Input,
    Role,
)
from onnx_cachefix.step.ops.guard import remove_guards
from onnx_cachefix.step.ops.op import PortKind
from onnx_cachefix.step.ops.stages import show_stage
from onnx_cachefix.step.ops.switch import PAST_SWITCH
from onnx_cachefix.step.positions import Switch
from onnx_cachefix.step.samples import Samples, grid
from onnx_cachefix.step.stepper import Rollout, Stepper
from onnx_cachefix.step.uses import logits_first

# Where the cache length is free, the file is studied at this one.
STUDIED_LENGTH = 67


def recover_own(model: Model, hints: Hints) -> Source | None:
    if not marks_fixed_file(model.metadata):
        return None
    given = as_fixed(model)
    fixed = _in_one_graph(_in_usual_layouts(given))
    if hints.logits:
        fixed = replace(fixed, results=logits_first(fixed.model.inputs, fixed.results, *hints.logits))
    states = (State(Kind.RECURRENT, p.past, p.present, p.present, p.present, None) for p in fixed.all_ports)
    untouched = Step(fixed.inputs, fixed.results, fixed.model.opsets, tuple(states))
    length = fixed.cache_length or min(STUDIED_LENGTH, fixed.metadata.max_positions or STUDIED_LENGTH)
    try:
        step = _studied(fixed, untouched, length)
    except (InvalidNode, Unsupported) as problem:
        raise UnfixableError(
            f"'{model.path}' cannot be read back: {problem}. Start from the original export."
        ) from problem
    show_stage("step", step)
    # A file that takes a start as well looks at how many positions it was given.
    counted = set(read_by(node for node in untouched.nodes() if kind(node) == "Shape"))
    positions = (each for each in fixed.with_roles(POSITION_ROLES - {Role.START}) if not fixed.padding)
    starts = {each.name for each in positions if each.value in counted or fixed.sequence_length == 1}
    switch = fixed.metadata.switch_length
    return Source(
        form="given",
        model=replace(fixed.model, metadata={k: v for k, v in model.metadata.items() if not k.startswith(PREFIX)}),
        step=step,
        witnesses=(_witness(fixed, untouched, step), FORGETFUL),
        free_contexts=[each.name for each in fixed.inputs if CONTEXT in each.shape],
        possible_starts=frozenset(starts - hints.roles.keys()),
        limit=Switch(switch, "a longer text changes all angles", False, PAST_SWITCH) if switch else None,
        inherited=fixed.metadata,
        inherited_doubt=fixed.metadata.doubt,
        layouts=given.layouts,
    )


def _in_usual_layouts(fixed: Bundle) -> Bundle:
    if not fixed.layouts:
        return fixed
    metadata = replace(fixed.metadata, interface=replace(fixed, layouts={}).describe())
    usual = with_usual_layouts(fixed.model, fixed.layouts)
    members = [
        replace(e, model=with_usual_layouts(e.model, fixed.layouts)) if e in fixed.linked else e for e in fixed.members
    ]
    return as_fixed(replace(usual, metadata={**usual.metadata, **metadata.to_props()}), members)


def _in_one_graph(fixed: Bundle) -> Bundle:
    """Return the file with its linked graphs' work back in it, and a tied table read by its rows again. Edits it."""
    model, linked = fixed.model, [each.model for each in fixed.linked]
    inputs = (*(each.value for each in fixed.inputs), *(port.past for port in fixed.all_ports))
    given = {value.name: value for value in (*inputs, *(value for each in linked for value in each.outputs))}
    for value in (value for each in fixed.models for value in each.inputs):
        build.replace(value, given[value.name])
    for rows, columns, indices in tied_lookups(model):
        assert columns.const_value is not None
        table = build.weight(transposed(columns.const_value), f"{columns.name}.table")
        build.replace(rows, op("Gather", table, indices))
    files = frozenset(path for each in fixed.models for path in (each.path, *each.data_files) if path != model.path)
    whole = replace(model, inputs=inputs, defaults=fixed.defaults, data_files=files)
    return replace(fixed, model=whole, members=())


def tied_lookups(model: Model) -> Iterator[tuple[ir.Value, ir.Value, ir.Value]]:
    """Yield the result, the stored matrix and the indices of each lookup in a table that lies transposed."""
    for node in upstream(model.outputs):
        lookup = operand(node, 0).producer() if kind(node) == "Transpose" else None
        if lookup and kind(lookup) == "Gather" and attribute(lookup, "axis") == 1 and permutation(node)[-1] == 0:
            columns, indices = operands(lookup)
            if columns.const_value is not None and len(dims(columns)) == 2:
                yield node.outputs[0], columns, indices


def _studied(fixed: Bundle, step: Step, length: int) -> Step:
    """Return the step at static sizes, in standard operators, with its caches in buffers."""
    rows, count = fixed.batch_size or 1, fixed.sequence_length or 1
    step = at_extents(step, Extents(rows, count, length), {name: name for name in (BATCH, SEQUENCE, CACHE)})
    every = dict(zip(step.states, fixed.all_ports, strict=True))
    ports = {state: port for state, port in every.items() if port in fixed.ports and not is_spare(state)}
    remove_guards(step)
    if fixed.padding is Padding.NONE:
        drop_kept_context(step, [state.past for state, port in every.items() if port in fixed.context_ports])
        step = with_position(step, step.states[0].past, length)
    elif fixed.padding:
        drop_padding(step, (state for state, port in ports.items() if port.kind is PortKind.OTHER))
    if fixed.padding is not Padding.NONE and fixed.slots is None:  # its mask alone places the tokens
        unread = Input(build.variable(INT64, [rows, count], ADDED_INPUT), Role.ROW_POSITIONS)
        step = replace(step, inputs=(*step.inputs, unread))
    step = by_position(step, length, is_masked=fixed.padding in (Padding.LEFT, Padding.RIGHT))
    for state, port in ports.items():
        if port.kind is not PortKind.OTHER:
            _, heads, _, width = declared_shape(port.present)
            if isinstance(heads, str) or isinstance(width, str):
                raise Unsupported(None, f"the heads of '{port.present.name}' have no declared size")
            _freeze(state, (rows, heads, length, width), step, grows=not port.in_place)
    others = {state: _open_state(state.past) for state, port in ports.items() if port.kind is PortKind.OTHER}
    step = replace(step, states=tuple(others))
    take_rotary_rows(step)
    take_tabled_rows(step)
    spell_experts(step)
    step.fold(spell=Speller(step, length))
    writes = find_writes(step, ())
    if len(writes) != len(ports) - len(others):
        raise Unsupported(None, f"it has {len(ports) - len(others)} caches, and {len(writes)} writes into them")
    states = list(with_states(step, writes).states)
    states += [_as_state(state, initial, step) for state, initial in others.items()]
    order = {node: index for index, node in enumerate(replace(step, states=tuple(states)).nodes())}
    last_only = (i for i, v in enumerate(step.outputs) if dims(v)[:1] == (rows,) and dims(v)[1:2] != (count,))
    states.sort(key=lambda state: order[state.write])
    return replace(step, states=tuple(states), last_token_outputs=frozenset(last_only))


def _freeze(state: State, shape: Dims, step: Step, *, grows: bool) -> None:
    """Put zeros in place of a cache, so that its write is found as an export's is."""
    buffer = build.weight(zeros(dtype(state.past), shape), state.past.name)
    build.replace(state.past, buffer)
    if grows and (join := before_reshapes(state.next).producer()) is not None and kind(join) == "Concat":
        build.replace(join.outputs[0], write_slots(buffer, operand(join, 1), step))


def _open_state(past: ir.Value) -> float:
    """Take out the choice by which a state starts afresh at position 0. Returns what it starts from."""
    for node, _ in tuple(past.uses()):
        if kind(node) == "Where" and node.inputs[2] is past and (initial := constant(node.inputs[1])) is not None:
            build.replace(node.outputs[0], past)
            return float(initial.item())
    raise Unsupported(None, f"the state '{past.name}' does not start afresh")


def _as_state(given: State, initial: float, step: Step) -> State:
    """Return the state, once the step is folded: a history if the tokens are only put after it."""
    past, result, reading = given.past, before_reshapes(given.next), readers(step.nodes())[given.past]
    join = reading[0]
    if len(reading) == 1 and kind(join) == "Concat" and join.inputs[0] is past and attribute(join, "axis") in (2, -1):
        new = build.handle(operand(join, 1))
        return State(Kind.HISTORY, past, given.next, join.outputs[0], new, past, initial)
    held = build.handle(result)
    return State(Kind.RECURRENT, past, given.next, result, held, past, initial)


def _witness(fixed: Bundle, untouched: Step, step: Step) -> Witness:
    """Return the file's witness to the `step` read from it. `untouched` is its graph, with a state for each port."""

    def rollouts(trial: Trial) -> list[Rollout]:
        # A prompt and then single tokens, which every interface takes.
        count, size = len(trial.positions), fixed.sequence_length
        ends = range(size, count + 1, size) if size else range(count // 2 or 1, count + 1)
        return [Rollout(range(fixed.batch_size or trial.rows), [range(*call) for call in pairwise([0, *ends])])]

    return Witness(
        stepper=_InterfaceStepper(untouched, exported=step, fixed=fixed),
        rollouts=rollouts,
        evidence=SOURCE,
        prompts=None if fixed.sequence_length else Prompts(fills_caches=bool(fixed.cache_length)),
        complaint=lambda error: refusal(
            f"Called as it is, the source is off by {error:.2g} standard deviations from what was read "
            "from it, so it was changed since it was written",
            "Start from the original export",
        ),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _InterfaceStepper(Stepper):
    """Leaves the states and the padding to a `Conversation`, as a user of the file would."""

    fixed: Bundle

    def outputs(self, samples: Samples, rollout: Rollout) -> Iterator[tuple[range, list[Array]]]:
        fixed, calls = self._with_own_graph(), list(rollout.calls)
        context = {
            each.name: samples.value(each, *grid(rollout.rows, [0]), 0) for each in fixed.with_roles(CONTEXT_ROLES)
        }
        conversation = Conversation(fixed, WidenedEngine(fixed), len(rollout.rows), calls[-1].stop, context=context)
        own = [*fixed.with_roles(DATA_ROLES if fixed.padding else DATA_ROLES | CONTROL_ROLES), *fixed.own_positions]
        for call in calls:
            rows, slots = grid(rollout.rows, call)
            given = {each.name: samples.value(each, rows, slots, conversation.length) for each in own}
            yield call, conversation.feed(given[str(fixed.tokens.name)], slots, given=given)

    def _with_own_graph(self) -> Bundle:
        """Return the file with the graph of `step`, which may be a copy."""
        step, fixed = self.step, self.fixed
        pairs = zip(fixed.all_ports, step.states, strict=True)
        own = {port: replace(port, past=state.past, present=state.next) for port, state in pairs}
        ports, kept = (tuple(own[port] for port in side) for side in (fixed.ports, fixed.context_ports))
        inputs = (*(each.value for each in step.inputs), *(port.past for port in own.values()))
        model = replace(fixed.model, inputs=inputs)
        return replace(fixed, inputs=step.inputs, results=step.outputs, ports=ports, context_ports=kept, model=model)
