"""Freeze the buffers that an export takes as inputs, so that they are understood and freed like any others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.frontends.frozen.recover import recover_frozen
from onnx_cachefix.frontends.frozen.signature import Mutation, Signature, read_signature
from onnx_cachefix.frontends.layouts import with_usual_layouts
from onnx_cachefix.frontends.paired.beside import pairs_beside, states_named
from onnx_cachefix.frontends.paired.buffers import (
    Pairs,
    Sizes,
    buffer_sizes,
    find_pairs,
    is_cache,
)
from onnx_cachefix.frontends.paired.copies import copies_back, with_direct_writes
from onnx_cachefix.frontends.paired.counters import driven_by_position, find_bounds, find_counters, require_counting
from onnx_cachefix.frontends.paired.lengths import account_for_length
from onnx_cachefix.frontends.paired.pairs import require_single_tokens, with_history_lengths
from onnx_cachefix.frontends.paired.presents import (
    WRITTEN_IN_PLACE,
    account_for_copies,
    account_for_presents,
    writes_behind,
)
from onnx_cachefix.frontends.roles import data_inputs, find_roles
from onnx_cachefix.frontends.sizes import SEVERAL_TOKENS, Extents, at_extents, guesses
from onnx_cachefix.frontends.source import Hints, Source
from onnx_cachefix.frontends.whole.step import SLOTS
from onnx_cachefix.frontends.witness import SOURCE, Witness
from onnx_cachefix.graph.nodes import made_by, upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.tensors import zeros
from onnx_cachefix.graph.values import declared_shape, dims, dtype, is_static
from onnx_cachefix.step.function import Kind, State, Step
from onnx_cachefix.step.inputs import BATCH, CACHE, Input, Role
from onnx_cachefix.step.stepper import Rollout, Stepper
from onnx_cachefix.step.uses import Uses


def recover_given(model: Model, hints: Hints) -> Source | None:
    """Returns None if no input is a cache."""
    model = with_history_lengths(model)
    uses = Uses(model.inputs, model.outputs)
    pairs = find_pairs(model, uses)
    beside = pairs_beside(model, uses, pairs, hints.roles)
    pairs = {past: present for past, present in pairs.items() if past not in beside}
    caches = [value for value in model.inputs if value not in beside and is_cache(value, uses, pairs)]
    if not caches:
        return None
    if lost := [value for value in caches if value not in pairs and value.name not in model.defaults]:
        raise refusal(f"The input '{lost[0].name}' is used as a cache, but no output returns it", WRITTEN_IN_PLACE)
    if any(bounds := find_bounds(model, uses, pairs, hints.roles)):
        states = {*pairs, *beside, *find_counters(model, uses, hints.roles)}
        return recover_given(*driven_by_position(model, hints, states, *bounds))
    stored = {name: model.defaults[name] for value in caches if (name := str(value.name)) in model.defaults}
    counters = find_counters(model, uses, hints.roles)
    export = _BufferedExport.of(model, hints, pairs, beside, counters, stored)
    sizes, extents = export.valid_sizes()
    source = export.recover(sizes, extents)
    if source is None:
        return None
    if source.step.count > 1 or source.with_more_tokens:
        require_single_tokens(export.states_beside(model))
    if any(CACHE in shape for shape in sizes.values()):
        account_for_length(lambda length: export.at(sizes, replace(extents, slots=length)), extents.slots)

        studied = source

        def with_cache_length(length: int) -> Step:
            return (export.recover(sizes, replace(extents, slots=length)) or studied).step

        source = replace(source, with_cache_length=with_cache_length)
    if not pairs:
        return replace(source, form="given")
    stepper = export.stepper(source, sizes, extents)
    if len(source.step.states_of(Kind.SLOTS)) + len(beside) == len(source.step.states):  # none was frozen
        account_for_presents(source.step, stepper, pairs, uses)
    if copies_back(model):
        account_for_copies(source.step, stepper)
    # A state that was frozen beside these has no memory in the file as it is, so a difference is no complaint.
    stepped = Witness(
        stepper=stepper, rollouts=lambda trial: [Rollout.of(trial.step, trial.positions)], evidence=SOURCE
    )
    return replace(source, form="given", witnesses=(stepped, *source.witnesses))


@dataclass(frozen=True)
class _BufferedExport:
    model: Model
    hints: Hints
    pairs: Pairs
    # The histories and the recurrent states, which stay inputs when the buffers are frozen.
    beside: Pairs
    counters: Pairs
    # The buffers that have a default in the file.
    stored: Mapping[str, ir.TensorProtocol]
    # The model without its buffers' presents, and with the position in the place of its counters.
    driven: Model

    @classmethod
    def of(
        cls,
        model: Model,
        hints: Hints,
        pairs: Pairs,
        beside: Pairs,
        counters: Pairs,
        stored: Mapping[str, ir.TensorProtocol],
    ) -> "_BufferedExport":
        driven, returned = model, {value.name for value in (*pairs.values(), *counters.values())}
        if pairs and copies_back(model):
            own = [value for value in model.inputs if value not in pairs and value not in beside]
            driven = with_direct_writes(model, data_inputs(Uses(own, model.outputs), hints.roles)[0])
        driven = replace(driven, outputs=tuple(value for value in driven.outputs if value.name not in returned))
        if counters:
            driven, hints = driven_by_position(driven, hints, {*pairs, *beside}, counters)
        return cls(model, hints, pairs, beside, counters, stored, driven)

    def states_beside(self, model: Model) -> tuple[State, ...]:
        """Return the histories and the recurrent states in a copy of the export."""
        return states_named({str(past.name): str(present.name) for past, present in self.beside.items()}, model)

    def valid_sizes(self) -> tuple[Sizes, Extents]:
        """Return what the buffers' symbols mean, and the extents at which to study the export."""
        if all(map(is_static, (*self.pairs, *self.beside))) and not self.counters:
            return {str(past.name): declared_shape(past) for past in self.pairs}, Extents(slots=0)
        states = {*self.stored, *(past.name for past in (*self.pairs, *self.beside))}
        own = [value for value in self.driven.inputs if value.name not in states]
        tokens = data_inputs(Uses(own, self.driven.outputs), self.hints.roles)[0]
        bare = Step((Input(tokens, Role.TOKENS),), self.driven.outputs, self.model.opsets)
        problems = []
        readings = list(buffer_sizes(self.pairs, declared_shape(tokens)[0]))
        # A length that was only relabelled is still fixed inside.
        uses = Uses(self.driven.inputs, self.driven.outputs)
        if traced := uses.slot_count(uses.attentions):
            readings += [{k: [traced if n == CACHE else n for n in v] for k, v in each.items()} for each in readings]
        for sizes in readings:
            is_free = any(CACHE in shape for shape in sizes.values())
            for extents in guesses(bare, Extents(slots=SLOTS if is_free else 0)):
                try:
                    self._require_valid(sizes, extents)
                    return sizes, extents
                except InvalidNode as problem:
                    problems.append(problem)
        raise refusal(f"No sizes of the buffers make a valid graph that returns them: {problems[0]}", WRITTEN_IN_PLACE)

    def recover(self, sizes: Sizes, extents: Extents) -> Source | None:
        return recover_frozen(
            self._frozen(sizes, extents), self.hints, self._signature(), extents.slots, self.states_beside
        )

    def at(self, sizes: Sizes, extents: Extents) -> Step:
        """Return the export with static shapes, and with its buffers and counters as states."""
        frozen = self._frozen(sizes, extents)
        states = {past.name for past in self.beside}
        own = [value for value in frozen.inputs if value.name not in states]
        roles = find_roles(Uses(own, frozen.outputs), self.hints.roles)
        step = self._fed_back(self.model, roles, sizes, extents)
        symbolic = (each for each in step.inputs if each.axis(CACHE) is not None and not each.extent(CACHE))
        if not extents.slots and any(symbolic):
            uses = Uses(frozen.inputs, frozen.outputs)
            extents = replace(extents, slots=uses.slot_count(uses.attentions) or 0)
        return at_extents(step, extents)

    def stepper(self, source: Source, sizes: Sizes, extents: Extents) -> Stepper:
        """Return the untouched export, stepped with its own buffers and counters."""
        step = self._fed_back(with_usual_layouts(self.model, source.layouts), source.step.inputs, sizes, extents)
        return Stepper(step, exported=source.step)

    def _fed_back(self, model: Model, roles: tuple[Input, ...], sizes: Sizes, extents: Extents) -> Step:
        inputs, outputs = ({value.name: value for value in side} for side in (model.inputs, model.outputs))
        returned = {inputs[x.name]: outputs[y.name] for x, y in {**self.pairs, **self.beside, **self.counters}.items()}
        step = Step(
            tuple(replace(each, value=inputs[each.name]) for each in roles if each.name in inputs),
            tuple(value for value in model.outputs if value not in returned.values()),
            model.opsets,
            tuple(State.fed_back(past, present) for past, present in returned.items()),
        ).copy()
        unpaired = {name: tensor for name, tensor in self.stored.items() if name not in sizes}
        for value in (value for node in step.nodes() for value in node.inputs if value and value.name in unpaired):
            value.const_value = unpaired[str(value.name)]
        for past in (state.past for state in step.states if state.past.name in sizes):
            past.shape = ir.Shape(_shape(sizes[str(past.name)], extents))
        for past in (state.past for state in step.states if any(state.past.name == x.name for x in self.beside)):
            past.shape = ir.Shape([n if isinstance(n, int) else extents.rows for n in declared_shape(past)])
        return step

    def _frozen(self, sizes: Sizes, extents: Extents) -> Model:
        blank = {name: zeros(dtype(v), _shape(sizes[name], extents)) for v in self.pairs if (name := str(v.name))}
        return self.driven.with_constants({**self.stored, **blank})

    def _require_valid(self, sizes: Sizes, extents: Extents) -> None:
        step = self.at(sizes, extents)
        step.fold()
        for state in step.states:
            if is_static(state.next) and dims(state.next) != dims(state.past):
                raise InvalidNode(f"'{state.past.name}' of shape {state.past.shape} comes back as {state.next.shape}")
        require_counting(step, self.counters)
        if self.counters and not isinstance(declared_shape(self.driven.inputs[-1])[0], int):
            try:
                several = self.at(sizes, replace(extents, tokens=SEVERAL_TOKENS))
                several.fold()
            except InvalidNode:
                return
            require_counting(several, self.counters)

    def _signature(self) -> Signature | None:
        """torch's list of changed buffers, with the pairs in the place of the inputs that it lists as returned."""
        if (signature := read_signature(self.model)) is None:
            return None
        pairs = {**self.pairs, **self.beside}
        returned = signature.returned if len(signature.returned) <= len(pairs) + len(self.counters) else ()
        others = (each for each in signature.mutations if each not in returned)
        live = set(made_by(upstream(self.driven.outputs)))
        named = {value.name for value in live}
        own = (
            Mutation(str(past.name), str(value.name))
            for past, present in pairs.items()
            for value in writes_behind(present, named) or [present]
        )
        return replace(signature, mutations=(*others, *own))


def _shape(sizes: list[int | str], extents: Extents) -> list[int]:
    return [n if isinstance(n, int) else {BATCH: extents.rows, CACHE: extents.slots}[n] for n in sizes]
