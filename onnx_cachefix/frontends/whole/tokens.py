"""Follow the tokens through an export, and rebuild each node on their way for one token."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.sizes import Extents
from onnx_cachefix.frontends.whole import guards, indexing, layout, states
from onnx_cachefix.frontends.whole.algebra import PositionAlgebra
from onnx_cachefix.frontends.whole.parts import ScoreStage, TokenParts, follow
from onnx_cachefix.frontends.whole.picks import ALL, Index, Picks, along, on_axis, picked_dims
from onnx_cachefix.frontends.whole.reader import LOOKS_AHEAD, MIXES, Reader, Rule
from onnx_cachefix.frontends.whole.scores import LayerScores, before_normalising, note_stage, rebuild_along_slots
from onnx_cachefix.frontends.whole.study import Study
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands, read_by, upstream
from onnx_cachefix.graph.paths import leaves
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import constant, dims, dtype, integers, is_static, require_static, size
from onnx_cachefix.operators.table import PRODUCTS, VIEWS, operator
from onnx_cachefix.step.function import Kind, State
from onnx_cachefix.step.inputs import ADDED_INPUT, CACHE, DATA_ROLES, MASK_ROLES, POSITION_ROLES, SEQUENCE, Input, Role


class Inputs:
    """`given` maps each input of the study to the step's, in which a text's axis is the token or the slots."""

    def __init__(self, study: Study, algebra: PositionAlgebra, own: list[Input]) -> None:
        self._study, self._algebra = study, algebra
        self.picks = {each.value: self._kept_part(each) for each in own}
        self.given = {
            each.value: Input(
                build.variable(dtype(each.value), picked_dims(each.value, self.picks[each.value]), each.name), each.role
            )
            for each in own
        }
        # The names of the inputs whose earlier positions a mask reads.
        self.counting: dict[str, None] = {}

    def _kept_part(self, given: Input) -> Picks:
        algebra, value = self._algebra, given.value
        axes = {given.axis(SEQUENCE): algebra.position, given.axis(CACHE): algebra.slots}
        if given.role is Role.UNUSED and given.rank and dims(value)[-1] == self._study.length:
            axes[given.rank - 1] = algebra.slots if given.rank > 1 else algebra.position
        return frozenset(
            along(value, axis, Index(base)) for axis, base in axes.items() if axis is not None and dims(value)[axis] > 1
        )

    def of_step(self) -> tuple[tuple[Input, ...], ir.Value]:
        """The step's inputs, with one for the slots if the export has none, and the token's position as int64 [1]."""
        inputs = list(self.given.values())
        slots = next((each for each in inputs if each.role in (Role.POSITIONS, Role.START)), None)
        if slots is None:
            slots = Input(build.variable(INT64, (1,), ADDED_INPUT), Role.POSITIONS)
            inputs.append(slots)
        return tuple(inputs), build.cast(build.reshape(slots.value, (1,)), INT64)

    def part(self, node: ir.Node, value: ir.Value, picks: Picks, *, in_mask: bool) -> ir.Value:
        """The picked part of an input, for the sake of `node`."""
        given, kept, algebra = self.given[value], self.picks[value], self._algebra
        if given.role in (Role.POSITIONS, Role.START) or (in_mask and given.role in POSITION_ROLES):
            return self._counted(node, value, picks)
        if picks == kept:
            return given.value
        # The mask of a padded past has its slots in another order than the step's.
        if given.role in MASK_ROLES and not (self._study.is_fixed and algebra.last is algebra.position):
            slots = len(dims(value)) - 1
            pick = on_axis(picks, slots)
            looks_back = pick is not None and pick.index.base is algebra.position and pick.index.offset <= 0
            if picks - {pick} == kept - {on_axis(kept, slots)} and (in_mask or looks_back):
                if pick is None:
                    return given.value
                if pick.is_whole_axis_of(value):
                    return algebra.op("Gather", given.value, algebra.value_of(pick.index), axis=slots)
        raise Unsupported(node, f"depends on what '{given.name}' holds for other tokens")

    def _counted(self, node: ir.Node, value: ir.Value, picks: Picks) -> ir.Value:
        """Return positions that count up with the slots. Those that are not the slots keep their lead over them."""
        given, algebra = self.given[value], self._algebra
        pick, shape = on_axis(picks, len(dims(value)) - 1), picked_dims(value, picks)
        if given.role is Role.START and algebra.last is not algebra.position:  # the call has the whole text
            return build.literal(np.zeros(shape), dtype(value))
        if pick is not None:
            places = algebra.value_of(pick.index)
        else:
            places = build.literal(np.arange(shape[-1])) if self.picks[value] else algebra.position
        places = build.cast(places, dtype(value))
        counted = (
            build.reshape(places, shape) if size(places) == np.prod(shape) else algebra.op("Expand", places, shape)
        )
        if given.role in (Role.POSITIONS, Role.START):
            return counted
        if any(each is not pick for each in picks):
            raise Unsupported(node, f"depends on what '{given.name}' holds for other rows")
        self.counting[given.name] = None
        return algebra.op("Add", counted, algebra.op("Sub", given.value, build.cast(algebra.position, dtype(value))))

    def decide_causality(self, scores: ir.Value) -> bool:
        """Whether the scores take a mask with a row for each token, which is honoured as it is given."""
        masks = {each.value for each in self.given.values() if each.role in (Role.BOOL_MASK, Role.ADDITIVE_MASK)}
        return bool(masks) and not masks.isdisjoint(leaves(scores))


class Tokens:
    """With `extents` that have pasts, the study has one token in a call. At a fixed length, they are padded.

    `outside_scores` are further rules, for all but what is added to the scores.
    """

    def __init__(self, study: Study, slot_count: int, extents: Extents, outside_scores: Mapping[str, Rule]) -> None:
        pasts, self.kept, self.is_padded = extents.pasts, extents.kept, bool(extents.pasts) and study.is_fixed
        self.algebra = PositionAlgebra(study.step.opsets, slot_count, study.end, is_last=bool(pasts))
        self.parts = TokenParts(study, self.algebra)
        self.inputs = Inputs(study, self.algebra, [each for each in study.step.inputs if each.name not in pasts])
        self.scores: list[LayerScores] = []
        # The export's values that have become caches, and those that belong to the text's last token alone.
        self.cached: list[ir.Value] = []
        self.last_only: set[ir.Value] = set()
        rules: dict[str, Rule] = {**layout.RULES, **indexing.RULES, "Conv": partial(states.convolve, self.parts)}
        self.mask_reader = Reader(study, self.algebra, _Answers(self, in_mask=True), rules)
        rules = {**rules, "Where": partial(guards.unguarded, self.mask_reader, self.inputs.given.values())}
        self.reader = Reader(study, self.algebra, _Answers(self, in_mask=False), {**rules, **outside_scores})
        self._old = {each.value for each in study.step.inputs if each.name in pasts}
        nodes = study.step.nodes()
        self._softmaxes = {before_normalising(node): node for node in nodes if kind(node) == "Softmax"}
        for value in (each.value for each in study.step.with_roles(DATA_ROLES)):
            self.parts.define(value, self.inputs.picks[value], self.inputs.given[value].value)
        joins = {state.write for state in study.step.states_of(Kind.HISTORY) if pasts}
        recurrent = study.step.states_of(Kind.RECURRENT) if pasts else []
        for state in recurrent:
            self.parts.define(state.past, ALL, build.twin(state.past))
        for node in nodes:
            self.node = node
            if node in joins:
                self.parts.define(node.outputs[0], ALL, states.shifted_in(self.parts, node))
            elif not self._old.isdisjoint(operands(node)):
                self._visit_past(node)
            elif any(value in self.parts.picks for value in operands(node)):
                self._visit(node)
        for state in recurrent:
            if self.parts.picks[state.next] or dims(state.next) != dims(state.past):
                raise Unsupported(None, f"The output '{state.next.name}' does not continue '{state.past.name}'")
            self.parts.states.append(State.fed_back(*map(self.parts.own_part, (state.past, state.next))))

    def _visit_past(self, node: ir.Node) -> None:
        """`Concat(past, new)` becomes a write into a cache."""
        parts, (old, *rest), result = self.parts, operands(node), node.outputs[0]
        if kind(node) == "Concat" and len(rest) == 1 and parts.picks.get(rest[0]) == ALL:
            axis = attribute(node, "axis") % len(dims(result))
            if self._text_axes(old, 1) == [axis] and axis in self._text_axes(result) and dims(rest[0])[axis] == 1:
                picks = frozenset([along(result, axis, Index(self.algebra.slots))])
                parts.define(result, picks, states.cache(parts, parts.own_part(rest[0]), axis))
                return
        cut = (integers(node, 3) or [0]) if kind(node) == "Slice" else []
        cut = [attribute(node, "axis", 0)] if kind(node) == "Gather" else cut
        is_cut = any(axis % len(dims(old)) in self._text_axes(old, 1) for axis in cut)
        if kind(node) not in {*VIEWS, "Cast"} or is_cut or len(self._text_axes(result, 1)) != 1:
            raise Unsupported(node, "does more with a past than put the new token after it")
        self._old.update(node.outputs)

    def _text_axes(self, value: ir.Value, lacking: int = 0) -> list[int]:
        """The axes with a place for each token of the text but its last `lacking`, if nothing else grows."""
        study = self.parts.study
        wanted = (0, study.length - lacking) if study.is_fixed else (1, 1 - lacking)
        axes = range(len(value.shape or ())) if sum(study.growth(value)) < 2 else ()
        return [axis for axis in axes if self.reader.extent(value, axis) == wanted]

    def _visit(self, node: ir.Node) -> None:
        parts, inputs, result = self.parts, operands(node), node.outputs[0]
        has_tokens = any(parts.picks.get(value) for value in inputs)
        if not self.last_only.isdisjoint(inputs):
            if has_tokens:
                raise Unsupported(node, LOOKS_AHEAD)
            self.last_only.update(node.outputs)
        if has_tokens:
            require_static(node, [*inputs, result])
            if self._takes_last(node):
                parts.define(result, ALL, build.reshape(parts.own_part(inputs[0]), dims(result)))
                self.last_only.add(result)
                return
            if rebuild_along_slots(node, parts, self.mask_reader):
                return
        picks = follow(node, parts)
        own = frozenset(pick for pick in picks if pick.axis >= 0)
        # A dynamic quantiser has one scale for all tokens, and in the step one for each.
        parts.picks.update({value: own if is_static(value) and dims(value) else ALL for value in node.outputs})
        note_stage(node, parts)
        if parts.is_in_step(result):  # any other value is computed where it is read
            reader = self.mask_reader if result in parts.stages else self.reader
            for value, part in zip(node.outputs, reader.rebuild(node, picks), strict=False):
                parts.define(value, parts.picks[value], self._masked(value, part))

    def _masked(self, value: ir.Value, part: ir.Value) -> ir.Value:
        """The part, with the slots that the export's text does not have yet hidden if a Softmax comes next."""
        slots = self.parts.slots_in(value)
        if value not in self._softmaxes or self.parts.stages.get(value) is not ScoreStage.SCORES or slots is None:
            return part
        prefix = self.algebra.prefix_of(slots.index)
        goes_on = self._old or self.parts.study.step.with_roles([Role.POSITIONS, Role.START])
        if prefix and goes_on:
            raise Unsupported(self._softmaxes[value], "weighs learned keys in a call that goes on from another")
        if self.is_padded:
            self._require_alike_slots(self._softmaxes[value], part)
        if self.kept is not None:
            op, algebra = self.algebra.op, self.algebra
            is_kept = op("GreaterOrEqual", algebra.slots, op("Sub", algebra.position, [self.kept]))
            part = op("Where", algebra.along(is_kept, part, slots.axis), part, build.literal(-np.inf, dtype(part)))
        self.scores.append(LayerScores(self._softmaxes[value], part, slots.axis, prefix))
        self.parts.stages[value] = ScoreStage.MASKED
        return part if self.inputs.decide_causality(part) else self.scores[-1].of_written_slots(self.algebra)

    def _require_alike_slots(self, softmax: ir.Node, scores: ir.Value) -> None:
        """A cache holds a padded past's tokens in other slots, so only a mask may tell one slot from another."""
        caches = {state.written for state in self.parts.states}
        products = {part for (value, _), part in self.parts.computed.items() if self._is_plain_product(value)}
        read = set(read_by(upstream([scores], caches | products)))
        if self.algebra.slots in read or not any(e.value in read for e in self.inputs.given.values() if e.axis(CACHE)):
            raise Unsupported(softmax, "does not tell the slots of a past of a fixed length apart by their mask alone")

    def _is_plain_product(self, value: ir.Value) -> bool:
        return kind(value.producer()) in PRODUCTS and self.parts.slots_in(value) is None

    def _takes_last(self, node: ir.Node) -> bool:
        """Whether the node takes the text's last token, which the step's one token is."""
        parts, source, result = self.parts, operand(node, 0), node.outputs[0]
        if kind(node) not in ("Gather", "GatherND", "Slice") or len(parts.picks.get(source, ALL)) != 1:
            return False
        (pick,), place = parts.picks[source], constant(node.inputs[1])
        is_along = not operator(node).axes(node).is_alike(0, pick.axis)
        is_one = place is not None and place.size == 1 and size(result) * parts.study.length == size(source)
        if not (is_along and is_one and parts.is_query(pick) and parts.is_in_step(source)):
            return False
        line = tuple(int(each.item()) for each in self.reader.steady(node, operand(node, 1)))
        slope, intercept = self.reader.extent(source, pick.axis)
        return pick.is_whole_axis_of(source) and line in ((0, -1), (slope, intercept - 1))

    def part(self, value: ir.Value, picks: Picks) -> ir.Value:
        """The picked part of a value that depends on the tokens."""
        if (value, picks) not in self.parts.computed:
            self.parts.computed[value, picks] = self._of_other_tokens(value, picks)
        return self.parts.computed[value, picks]

    def _of_other_tokens(self, value: ir.Value, picks: Picks) -> ir.Value:
        parts, node = self.parts, value.producer()
        if node is not None and not parts.is_in_step(value):
            return self.reader.rebuild(node, picks)[node.outputs.index(value)]
        if len(picks) != 1 or len(parts.picks[value]) != 1 or parts.slots_in(value) is not None:
            raise Unsupported(self.node, MIXES)
        (pick,), (own,), new = picks, parts.picks[value], parts.own_part(value)
        if replace(pick, index=own.index) != own or not own.is_whole_axis_of(value):
            raise Unsupported(self.node, MIXES)
        if pick.index == Index(self.algebra.slots) and kind(self.node) in PRODUCTS:
            if node is not None and states.only_lays_out(node, parts, self.reader):
                return self.reader.rebuild(node, picks)[0]
            self.cached.append(value)
            return states.cache(parts, new, pick.axis)
        if not parts.is_query(pick) or pick.index.offset > 0:
            raise Unsupported(self.node, LOOKS_AHEAD if parts.is_query(pick) else MIXES)
        latest = states.history(parts, new, parts.study.step.rows, -pick.index.offset)
        return build.reshape(self.algebra.op("Slice", latest, [0], [1], [2]), dims(new))


@dataclass(frozen=True)
class _Answers:
    tokens: Tokens
    # Whether the reader makes what is added to the scores, where positions only say which token came first.
    in_mask: bool

    def part(self, value: ir.Value, picks: Picks) -> ir.Value | None:
        if self.is_data(value):
            return self.tokens.part(value, picks)
        if value in self.tokens.inputs.given:
            return self.tokens.inputs.part(self.tokens.node, value, picks, in_mask=self.in_mask)
        return None

    def is_data(self, value: ir.Value) -> bool:
        return value in self.tokens.parts.picks

    def has_tokens_along(self, value: ir.Value, axis: int) -> bool:
        return on_axis(self.tokens.parts.picks.get(value, ALL), axis) is not None
