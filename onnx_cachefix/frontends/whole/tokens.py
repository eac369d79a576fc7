"""Follow the tokens through an export, and rebuild each node on their way for one token."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from onnx_cachefix.frontends.whole import indexing, layout, states
from onnx_cachefix.frontends.whole.controls import Inputs
from onnx_cachefix.frontends.whole.flow import Flow, ScoreStage
from onnx_cachefix.frontends.whole.follow import follow
from onnx_cachefix.frontends.whole.numbers import Numbers
from onnx_cachefix.frontends.whole.picks import ALL, Index, Picks, along, on_axis
from onnx_cachefix.frontends.whole.reader import LOOKS_AHEAD, MIXES, Reader, Rule
from onnx_cachefix.frontends.whole.scores import LayerScores, before_normalising, note_stage, rebuild_along_slots
from onnx_cachefix.frontends.whole.study import Study
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands
from onnx_cachefix.graph.values import constant, dims, integers, is_static, require_static, size
from onnx_cachefix.operators.table import PRODUCTS, VIEWS, operator
from onnx_cachefix.step.inputs import DATA_ROLES


class Tokens:
    """`pasts` names the inputs that hold earlier keys and values. With any, the study has one token in a call."""

    def __init__(self, study: Study, slot_count: int, pasts: Collection[str] = ()) -> None:
        self.numbers = Numbers(study.step.opsets, slot_count, study.end, is_last=bool(pasts))
        self.flow = Flow(study, self.numbers)
        self.inputs = Inputs(study, self.numbers, [each for each in study.step.inputs if each.name not in pasts])
        self.scores: list[LayerScores] = []
        # The export's values that have become caches, and those that belong to the text's last token alone.
        self.cached: list[ir.Value] = []
        self.last_only: set[ir.Value] = set()
        rules: dict[str, Rule] = {**layout.RULES, **indexing.RULES, "Conv": partial(states.convolve, self.flow)}
        self.reader = Reader(study, self.numbers, _Answers(self, in_mask=False), rules)
        self.mask_reader = Reader(study, self.numbers, _Answers(self, in_mask=True), rules)
        self._old = {each.value for each in study.step.inputs if each.name in pasts}
        nodes = study.step.nodes()
        self._softmaxes = {before_normalising(node): node for node in nodes if kind(node) == "Softmax"}
        for value in (each.value for each in study.step.with_roles(DATA_ROLES)):
            self.flow.define(value, self.inputs.picks[value], self.inputs.given[value].value)
        for node in nodes:
            self.node = node
            if not self._old.isdisjoint(operands(node)):
                self._visit_past(node)
            elif any(value in self.flow.picks for value in operands(node)):
                self._visit(node)

    def _visit_past(self, node: ir.Node) -> None:
        """`Concat(past, new)` becomes a write into a cache."""
        flow, (old, *rest), result = self.flow, operands(node), node.outputs[0]
        has_one_text = sum(flow.study.growth(result)) == 1
        if kind(node) == "Concat" and len(rest) == 1 and flow.picks.get(rest[0]) == ALL and has_one_text:
            axis = attribute(node, "axis") % len(dims(result))
            if self.reader.extent(result, axis) == (1, 1):
                picks = frozenset([along(result, axis, Index(self.numbers.slots))])
                flow.define(result, picks, states.cache(flow, flow.own_part(rest[0]), axis))
                return
        is_cut = kind(node) == "Slice" and any(flow.study.growth(old)[axis] for axis in integers(node, 3) or [0])
        if kind(node) not in {*VIEWS, "Cast"} or is_cut or not has_one_text:
            raise Unsupported(node, "does more with a past than put the new token after it")
        self._old.update(node.outputs)

    def _visit(self, node: ir.Node) -> None:
        flow, inputs, result = self.flow, operands(node), node.outputs[0]
        has_tokens = any(flow.picks.get(value) for value in inputs)
        if not self.last_only.isdisjoint(inputs):
            if has_tokens:
                raise Unsupported(node, LOOKS_AHEAD)
            self.last_only.update(node.outputs)
        if has_tokens:
            require_static(node, [*inputs, result])
            if self._takes_last(node):
                flow.define(result, ALL, build.reshape(flow.own_part(inputs[0]), dims(result)))
                self.last_only.add(result)
                return
            if rebuild_along_slots(node, flow, self.mask_reader):
                return
        picks = follow(node, flow)
        own = frozenset(pick for pick in picks if pick.axis >= 0)
        # A dynamic quantiser has one scale for all tokens, and in the step one for each.
        flow.picks.update({value: own if is_static(value) and dims(value) else ALL for value in node.outputs})
        note_stage(node, flow)
        if flow.is_in_step(result):  # any other value is computed where it is read
            reader = self.mask_reader if result in flow.stages else self.reader
            for value, part in zip(node.outputs, reader.rebuild(node, picks), strict=False):
                flow.define(value, flow.picks[value], self._masked(value, part))

    def _masked(self, value: ir.Value, part: ir.Value) -> ir.Value:
        """The part, with the slots that the export's text does not have yet hidden if a Softmax comes next."""
        slots = self.flow.slots_in(value)
        if value not in self._softmaxes or self.flow.stages.get(value) is not ScoreStage.SCORES or slots is None:
            return part
        self.scores.append(LayerScores(self._softmaxes[value], part, slots.axis))
        self.flow.stages[value] = ScoreStage.MASKED
        return part if self.inputs.decide_causality(part) else self.scores[-1].of_written_slots(self.numbers)

    def _takes_last(self, node: ir.Node) -> bool:
        """Whether the node takes the text's last token, which the step's one token is."""
        flow, source, result = self.flow, operand(node, 0), node.outputs[0]
        if kind(node) not in ("Gather", "GatherND", "Slice") or len(flow.picks.get(source, ALL)) != 1:
            return False
        (pick,), place = flow.picks[source], constant(node.inputs[1])
        is_along = not operator(node).axes(node).is_alike(0, pick.axis)
        is_one = place is not None and place.size == 1 and size(result) * flow.study.length == size(source)
        if not (is_along and is_one and flow.is_query(pick) and flow.is_in_step(source)):
            return False
        line = tuple(int(each.item()) for each in self.reader.steady(node, operand(node, 1)))
        slope, intercept = self.reader.extent(source, pick.axis)
        return pick.is_whole_axis_of(source) and line in ((0, -1), (slope, intercept - 1))

    def part(self, value: ir.Value, picks: Picks) -> ir.Value:
        """The picked part of a value that depends on the tokens."""
        if (value, picks) not in self.flow.parts:
            self.flow.parts[value, picks] = self._of_other_tokens(value, picks)
        return self.flow.parts[value, picks]

    def _of_other_tokens(self, value: ir.Value, picks: Picks) -> ir.Value:
        flow, node = self.flow, value.producer()
        if node is not None and not flow.is_in_step(value):
            return self.reader.rebuild(node, picks)[node.outputs.index(value)]
        if len(picks) != 1 or len(flow.picks[value]) != 1 or flow.slots_in(value) is not None:
            raise Unsupported(self.node, MIXES)
        (pick,), (own,), new = picks, flow.picks[value], flow.own_part(value)
        if replace(pick, index=own.index) != own or not own.is_whole_axis_of(value):
            raise Unsupported(self.node, MIXES)
        if pick.index == Index(self.numbers.slots) and kind(self.node) in PRODUCTS:
            if node is not None and states.only_lays_out(node, flow, self.reader):
                return self.reader.rebuild(node, picks)[0]
            self.cached.append(value)
            return states.cache(flow, new, pick.axis)
        if not flow.is_query(pick) or pick.index.offset > 0:
            raise Unsupported(self.node, LOOKS_AHEAD if flow.is_query(pick) else MIXES)
        latest = states.history(flow, new, flow.study.step.rows, -pick.index.offset)
        return build.reshape(self.numbers.op("Slice", latest, [0], [1], [2]), dims(new))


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
        return value in self.tokens.flow.picks

    def has_tokens_along(self, value: ir.Value, axis: int) -> bool:
        return on_axis(self.tokens.flow.picks.get(value, ALL), axis) is not None
