"""Make the step for one token, with its states, out of an export that reads a whole text or a growing past."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.frontends.sizes import LONG_CONTEXT, Extents, free_contexts
from onnx_cachefix.frontends.source import Source
from onnx_cachefix.frontends.whole.causality import ON_LENGTH, require_causal
from onnx_cachefix.frontends.whole.picks import ALL, Index, along
from onnx_cachefix.frontends.whole.reader import Rule
from onnx_cachefix.frontends.whole.study import Study
from onnx_cachefix.frontends.whole.tokens import Tokens
from onnx_cachefix.frontends.witness import FORGETFUL, Witness
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, kind, operand, read_by, upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.values import declared_shape, dims, dtype, is_static, size
from onnx_cachefix.operators.table import MOVES, passed_on
from onnx_cachefix.step.function import Kind, Step
from onnx_cachefix.step.inputs import CACHE_RANK, Role
from onnx_cachefix.step.ops.stages import show_stage
from onnx_cachefix.step.positions import PositionLimit
from onnx_cachefix.step.uses import Uses

# The length of the step's caches where the export sets none. No model has a dimension of this size.
SLOTS = 67
NOT_BY_TOKEN = "does not begin with an axis for the rows and one for the tokens"


@dataclass(frozen=True)
class Followed:
    """The export's outputs for one token, while its position, its text's last and the slots are still variables."""

    tokens: Tokens
    outputs: tuple[ir.Value, ...]
    # The export's outputs that they stand for, by their indices.
    kept: Mapping[int, ir.Value]


# Raises `Unsupported` for a rewrite that would be wrong, or returns the position from which it is.
Check = Callable[[Extents, Followed], PositionLimit | None]


@dataclass(frozen=True)
class Rewritten:
    # It gives what the export gives for the last token of a text, once it has been given the earlier ones.
    step: Step
    # The indices of the export's outputs that the step has. The others are keys and values.
    kept: Sequence[int]
    # The inputs of positions that a mask reads, where they are taken to count up by one.
    counting: Sequence[str]
    extents: Extents
    # The export's number of tokens, if it takes no other.
    fixed_length: int | None
    # The contexts that the export takes at any length, and the step for a long one.
    free_contexts: Sequence[str] = ()
    with_long_context: Step | None = None
    limit: PositionLimit | None = None
    with_cache_length: Callable[[int], Step] | None = None

    def source(self, form: str, model: Model, witnesses: Sequence[Witness]) -> Source:
        show_stage("step", self.step)
        return Source(
            form=form,
            model=model,
            step=self.step,
            witnesses=(*witnesses, FORGETFUL),
            free_contexts=self.free_contexts,
            with_long_context=self.with_long_context,
            limit=self.limit,
            with_cache_length=self.with_cache_length,
            warnings=tuple(
                f"the source's mask reads '{name}', which the fixed file's takes to count up by one: "
                "do not pack several texts into one row"
                for name in self.counting
            ),
        )


def first_valid(export: Step, sizes: Iterable[tuple[Extents, Sequence[int]]], check: Check | None = None) -> Rewritten:
    """Return the rewrite at the first extents and lengths at which the export is a valid graph."""
    problems: list[Exception] = []
    _refuse_data_for_each_token(export, axes=slice(1))
    for extents, lengths in sizes:
        try:
            return rewrite(export, extents, lengths, check)
        except InvalidNode as problem:
            problems.append(problem)
    _refuse_data_for_each_token(export, axes=slice(1, None))
    raise problems[0] if problems else Unsupported(None, "The export takes a single token")


def _refuse_data_for_each_token(export: Step, axes: slice) -> None:
    """Refuse a context that meets the tokens outside attention, and has their symbol for one of these axes."""
    uses, (rows, count, *_) = Uses.of(export), declared_shape(export.tokens)
    for each in export.with_roles([Role.CONTEXT]) if isinstance(count, str) and count != rows else ():
        if count in each.shape[axes] and not uses.is_only_attended(each.value, export.tokens):
            advice = (
                "Pass" if count in each.shape[1:2] and each.rank > 2 else "Export it as [rows, tokens, width], and pass"
            )
            raise refusal(
                f"The input '{each.name}' has a value for each token, but a context is one for all of them",
                f"{advice} --role {each.name}=embeds",
            )


def rewrite(export: Step, extents: Extents, lengths: Sequence[int], check: Check | None) -> Rewritten:
    """The export for one token, from a study at `lengths`. Raises `Unsupported` where no state would do."""

    def follow_at(sizes: Extents, slots: int = SLOTS) -> Followed:
        return follow_tokens(Study(export, [sizes.of_text(length) for length in lengths]), sizes, slots=slots)

    followed = follow_at(extents)
    limit = check(extents, followed) if check else None
    own = replace(_assemble(followed, extents), limit=limit)
    if not own.fixed_length and size(followed.tokens.algebra.slots) == SLOTS:
        own = replace(own, with_cache_length=lambda slots: _assemble(follow_at(extents, slots), extents).step)
    if not (free := [each.name for each in free_contexts(export)]):
        return own
    long = replace(extents, context=LONG_CONTEXT)
    return replace(own, free_contexts=free, with_long_context=_assemble(follow_at(long), long).step)


def follow_tokens(
    study: Study, extents: Extents, rules: Mapping[str, Rule] | None = None, slots: int = SLOTS
) -> Followed:
    """Return the study's outputs for one token. Raises `Unsupported` where they depend on later ones or the length."""
    tokens = Tokens(study, study.length if study.is_fixed else min(slots, study.end), extents, rules or {})
    if (stored := min(tokens.mask_reader.table_ends, default=0)) > slots:  # all of a stored mask must be looked at
        tokens = Tokens(study, stored, extents, rules or {})
    if not tokens.scores:
        raise Unsupported(None, "No attention runs over the tokens")
    for node in study.decided:
        if tokens.reader.steady(node, operand(node, 0))[0].any():
            raise Unsupported(node, ON_LENGTH)
    kept = {n: value for n, value in enumerate(study.step.outputs) if not (n and _is_present(value, tokens))}
    outputs = tuple(_output(value, tokens) for value in kept.values())
    require_causal(tokens, [*outputs, *_recurrences(tokens)])
    return Followed(tokens, outputs, kept)


def _assemble(followed: Followed, extents: Extents) -> Rewritten:
    tokens, outputs, kept, study = followed.tokens, followed.outputs, followed.kept, followed.tokens.parts.study
    inputs, position = tokens.inputs.of_step()
    build.replace(tokens.algebra.position, position)
    build.replace(tokens.algebra.last, position)
    build.replace(tokens.algebra.slots, build.literal(np.arange(size(tokens.algebra.slots))))
    order = {node: number for number, node in enumerate(upstream([*outputs, *_recurrences(tokens)]))}
    states = sorted((each for each in tokens.parts.states if each.write in order), key=lambda each: order[each.write])
    last_only = frozenset(number for number, value in enumerate(kept.values()) if value in tokens.last_only)
    step = Step(inputs, outputs, study.step.opsets, tuple(states), last_only).copy()
    step.fold()
    return Rewritten(step, list(kept), list(tokens.inputs.counting), extents, study.length if study.is_fixed else None)


def _recurrences(tokens: Tokens) -> list[ir.Value]:
    return [state.next for state in tokens.parts.states if state.kind is Kind.RECURRENT]


def _is_by_token(output: ir.Value, tokens: Tokens) -> bool:
    """Whether an output's second axis is the text's."""
    study = tokens.parts.study
    if not is_static(output) or len(dims(output)) < 2:
        return False
    is_text = tokens.reader.extent(output, 1) == ((0, study.length) if study.is_fixed else (1, 1))
    return is_text and tokens.parts.picks[output] == {along(output, 1, Index(tokens.algebra.position))}


def _output(value: ir.Value, tokens: Tokens) -> ir.Value:
    picks, node = tokens.parts.picks.get(value, ALL), value.producer()
    if node is None or (picks and not _is_by_token(value, tokens)):
        raise Unsupported(None, f"The output '{value.name}' {NOT_BY_TOKEN}")
    result = build.op("Identity", tokens.reader.part_for(node, value, picks))
    result.name = value.name
    return build.typed(result, dtype(value), None)


def _is_present(output: ir.Value, tokens: Tokens) -> bool:
    """Whether an output holds only keys and values for a later call, of the text or of the context."""
    step = tokens.parts.study.step
    if not is_static(output) or (len(dims(output)) < CACHE_RANK and output not in tokens.parts.picks):
        return False
    if output not in tokens.parts.picks:
        return bool(Uses([each.value for each in step.with_roles([Role.CONTEXT])], [output]).sources(output))
    origins = _moved_from([output]) - _moved_from(tokens.cached)
    if origins and not _is_by_token(output, tokens):  # hidden states are an output like any other
        kept = {*tokens.cached, *tokens.parts.convolved}
        origins -= _moved_from(tokens.parts.convolved) | _read_only_through(kept, step.outputs[0])
    return bool(tokens.parts.picks[output]) and not origins


def _read_only_through(kept: set[ir.Value], logits: ir.Value) -> set[ir.Value]:
    """The values that reach the logits by no other way, as a latent does through its keys and values."""
    return set(read_by(upstream(list(kept)))) - set(read_by(upstream([logits], kept)))


def _moved_from(values: Sequence[ir.Value]) -> set[ir.Value]:
    """The values that `values` are only rearranged from."""
    found, pending = set(), list(values)
    while pending:
        node = (value := pending.pop()).producer()
        if node is not None and kind(node) in MOVES:
            pending += passed_on(node)
        else:
            found.add(value)
    return found
