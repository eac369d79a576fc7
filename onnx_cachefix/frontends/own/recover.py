"""Make a step of a fixed file. Its interface names every state, so nothing has to be found or accounted for."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.files.read import Model
from onnx_cachefix.frontends.frozen.writes import find_writes, with_states
from onnx_cachefix.frontends.layouts import with_usual_layouts
from onnx_cachefix.frontends.own.experts import spell_experts
from onnx_cachefix.frontends.own.slots import by_position, write_slots
from onnx_cachefix.frontends.own.spell import Speller, take_rotary_rows
from onnx_cachefix.frontends.own.states import as_state, open_state
from onnx_cachefix.frontends.own.witness import own_interface
from onnx_cachefix.frontends.sizes import Extents, at_extents
from onnx_cachefix.frontends.source import Hints, Source
from onnx_cachefix.frontends.witness import FORGETFUL
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands, read_by, upstream
from onnx_cachefix.graph.paths import before_reshapes, permutation
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.tensors import INT64, zeros
from onnx_cachefix.graph.transposed import transposed
from onnx_cachefix.graph.values import Dims, declared_shape, dims, dtype
from onnx_cachefix.interface.fixed import Bundle, as_fixed
from onnx_cachefix.interface.metadata import PREFIX, Metadata, marks_fixed_file
from onnx_cachefix.interface.ports import Padding
from onnx_cachefix.ops.attention import GQA
from onnx_cachefix.ops.guard import remove_guards
from onnx_cachefix.ops.op import PortKind
from onnx_cachefix.ops.stages import show_stage
from onnx_cachefix.step.function import Kind, State, Step
from onnx_cachefix.step.inputs import BATCH, CACHE, CONTEXT, POSITION_ROLES, SEQUENCE, Role
from onnx_cachefix.step.outputs import logits_first

# Where the cache length is free, the file is studied at this one.
STUDIED_LENGTH = 67


def recover_own(model: Model, hints: Hints) -> Source | None:
    if not marks_fixed_file(model.metadata) and not _is_builders(model):
        return None
    given = as_fixed(model if marks_fixed_file(model.metadata) else _as_ours(model))
    if given.padding is Padding.NONE or (given.padding and given.has_other_state):
        what = "a hybrid model" if given.has_other_state else "an encoder-decoder"
        raise UnfixableError(f"The folder of {what} cannot be read back. Start from the original export.")
    fixed = _in_one_graph(_in_usual_layouts(given))
    if hints.logits:
        fixed = replace(fixed, results=logits_first(fixed.model.inputs, fixed.results, *hints.logits))
    untouched = _as_it_is(fixed)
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
    return Source(
        form="given",
        model=replace(fixed.model, metadata={k: v for k, v in model.metadata.items() if not k.startswith(PREFIX)}),
        step=step,
        witnesses=(own_interface(fixed, untouched, step), FORGETFUL),
        free_contexts=[each.name for each in fixed.inputs if CONTEXT in each.shape],
        possible_starts=frozenset(starts - hints.roles.keys()),
        inherited=fixed.metadata,
        inherited_doubt=fixed.metadata.doubt if marks_fixed_file(model.metadata) else None,
        layouts=given.layouts,
    )


def _is_builders(model: Model) -> bool:
    names = {value.name for value in model.inputs}
    has_interface = {"input_ids", "attention_mask", "past_key_values.0.key"} <= names
    return has_interface and any(kind(node) == GQA for node in upstream(model.outputs))


def _as_ours(model: Model) -> Model:
    """The builder's model with the interface of our own folder for that runtime. It may lack only the positions."""
    # It leaves the head size a symbol.
    for node in (node for node in upstream(model.outputs) if kind(node) == GQA):
        if isinstance(width := (declared_shape(node.outputs[0]) or [""])[-1], int):
            presents = (value for value in model.outputs if before_reshapes(value) in node.outputs[1:3])
            for value in (*filter(None, node.inputs[3:5]), *presents):
                value.shape = ir.Shape([*declared_shape(value)[:3], width // attribute(node, "num_heads")])
    positions = build.variable(INT64, [BATCH, SEQUENCE], "position_ids")
    added = () if any(value.name == positions.name for value in model.inputs) else (positions,)
    return replace(model, inputs=(*model.inputs, *added), metadata=Metadata(target="genai").to_props())


def _in_usual_layouts(fixed: Bundle) -> Bundle:
    if not fixed.layouts:
        return fixed
    metadata = replace(fixed.metadata, interface=replace(fixed, layouts={}).describe())
    usual = with_usual_layouts(fixed.model, fixed.layouts)
    return as_fixed(replace(usual, metadata={**usual.metadata, **metadata.to_props()}), fixed.members)


def _in_one_graph(fixed: Bundle) -> Bundle:
    """Return the file with its linked graphs' work back in it, and a tied table read by its rows again. Edits it."""
    model, linked = fixed.model, [each.model for each in fixed.linked]
    inputs = (*(each.value for each in fixed.inputs), *(port.past for port in fixed.ports))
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


def _as_it_is(fixed: Bundle) -> Step:
    states = (State(Kind.RECURRENT, p.past, p.present, p.present, p.present, None) for p in fixed.ports)
    return Step(fixed.inputs, fixed.results, fixed.model.opsets, tuple(states))


def _studied(fixed: Bundle, step: Step, length: int) -> Step:
    """Return the step at static sizes, in standard operators, with its caches in buffers."""
    rows, count = fixed.batch_size or 1, fixed.sequence_length or 1
    step = at_extents(step, Extents(rows, count, length), {name: name for name in (BATCH, SEQUENCE, CACHE)})
    ports = dict(zip(step.states, fixed.ports, strict=True))
    remove_guards(step)
    step = by_position(step, length, is_masked=fixed.padding is not None)
    for state, port in ports.items():
        if port.kind is not PortKind.OTHER:
            _, heads, _, width = declared_shape(port.present)
            if isinstance(heads, str) or isinstance(width, str):
                raise Unsupported(None, f"the heads of '{port.present.name}' have no declared size")
            _freeze(state, (rows, heads, length, width), step, grows=not port.in_place)
    others = {state: open_state(state.past) for state, port in ports.items() if port.kind is PortKind.OTHER}
    step = replace(step, states=tuple(others))
    take_rotary_rows(step)
    spell_experts(step)
    step.fold(spell=Speller(step, length))
    writes = find_writes(step, ())
    if len(writes) != len(ports) - len(others):
        raise Unsupported(None, f"it has {len(ports) - len(others)} caches, and {len(writes)} writes into them")
    states = [*with_states(step, writes).states, *(as_state(state, initial, step) for state, initial in others.items())]
    order = {node: index for index, node in enumerate(replace(step, states=tuple(states)).nodes())}
    last_only = (i for i, v in enumerate(step.outputs) if dims(v)[:1] == (rows,) and dims(v)[1:2] != (count,))
    return replace(
        step,
        states=tuple(sorted(states, key=lambda state: order[state.write])),
        last_token_outputs=frozenset(last_only),
    )


def _freeze(state: State, shape: Dims, step: Step, *, grows: bool) -> None:
    """Put zeros in place of a cache, so that its write is found as an export's is."""
    buffer = build.weight(zeros(dtype(state.past), shape), state.past.name)
    build.replace(state.past, buffer)
    if grows and (join := before_reshapes(state.next).producer()) is not None:
        build.replace(join.outputs[0], write_slots(buffer, operand(join, 1), step))
