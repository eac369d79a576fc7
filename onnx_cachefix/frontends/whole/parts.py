"""Where the tokens lie in each value, and which part of it the step computes, as the rewrite goes from node to node."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

import onnx_ir as ir

from onnx_cachefix.frontends.whole.algebra import PositionAlgebra
from onnx_cachefix.frontends.whole.picks import ALL, Index, Pick, Picks, along, in_order, lined_up, reshaped
from onnx_cachefix.frontends.whole.reader import MIXES
from onnx_cachefix.frontends.whole.study import Study
from onnx_cachefix.graph.nodes import RESHAPES, Unsupported, kind, operand, operands
from onnx_cachefix.graph.values import constant, dims
from onnx_cachefix.operators.axes import AxisMap, Use
from onnx_cachefix.operators.table import operator
from onnx_cachefix.step.function import State


class ScoreStage(Enum):
    """How far a value has come from a product of queries and keys."""

    SCORES = auto()
    # The slots that are not written yet are hidden.
    MASKED = auto()
    WEIGHTS = auto()


@dataclass
class TokenParts:
    """A value's picks say where its tokens lie, and which of them the step computes.

    That is the token at the position, or along the keys of attention every slot.
    """

    study: Study
    algebra: PositionAlgebra
    picks: dict[ir.Value, Picks] = field(default_factory=dict)
    # The step's value for a part of one of the export's.
    computed: dict[tuple[ir.Value, Picks], ir.Value] = field(default_factory=dict)
    stages: dict[ir.Value, ScoreStage] = field(default_factory=dict)
    states: list[State] = field(default_factory=list)
    # The export's values that convolutions look back on.
    convolved: list[ir.Value] = field(default_factory=list)
    # The convolutions whose own padding a token reads.
    padded: set[ir.Node] = field(default_factory=set)

    def define(self, value: ir.Value, picks: Picks, part: ir.Value) -> None:
        self.picks[value], self.computed[value, picks] = picks, part

    def own_part(self, value: ir.Value) -> ir.Value:
        return self.computed[value, self.picks[value]]

    def is_query(self, pick: Pick) -> bool:
        return pick.index.base is self.algebra.position

    def slots_in(self, value: ir.Value) -> Pick | None:
        return next((pick for pick in self.picks.get(value, ALL) if not self.is_query(pick)), None)

    def slots_among(self, extent: int) -> Index:
        """The places that attention reads among so many. Those that are no token's come first."""
        return Index(self.algebra.slots_after(max(0, extent - self.study.length)))

    def is_in_step(self, value: ir.Value) -> bool:
        """Whether each token has its own place in the value, which is then neither padded nor cut."""
        return all(pick.extent == self.study.length for pick in self.picks[value] if self.is_query(pick))


def follow(node: ir.Node, parts: TokenParts) -> Picks:
    """The picks of the node's result, and of a product's sum. Where two axes of tokens meet, the later is slots."""
    if not any(parts.picks.get(value) for value in operands(node)):
        return ALL
    if kind(node) in RESHAPES:
        return reshaped(node, parts.picks.get(operand(node, 0), ALL), operand(node, 0), node.outputs[0])
    relation, found = operator(node).axes(node), dict[tuple[int, int], Pick]()
    for index, value in enumerate(node.inputs):
        for pick in in_order(parts.picks.get(value, ALL) if value else ALL):
            moved = _moved(node, relation, index, pick, parts)
            if found.setdefault((moved.axis, moved.inner), moved).extent != moved.extent:
                raise Unsupported(node, MIXES)
    picks = in_order(frozenset(found.values()))
    queries = [pick for pick in picks if parts.is_query(pick)]
    if len(queries) == len(picks) == 2 and kind(node) in ("MatMul", "Einsum"):
        picks[-1] = replace(picks[-1], index=parts.slots_among(picks[-1].extent))
        is_sound = picks[0].extent == parts.study.length <= picks[1].extent
    else:
        is_sound = len(queries) < 2 and all(
            pick.axis >= 0 or _is_weighted(node, relation, pick.axis, parts) for pick in picks
        )
    if not is_sound:
        raise Unsupported(node, MIXES)
    return frozenset(picks)


def _moved(node: ir.Node, relation: AxisMap, index: int, pick: Pick, parts: TokenParts) -> Pick:
    """Return a pick of the input `index` as one of the result."""
    value, result, uses = operand(node, index), node.outputs[0], relation.uses(index, pick.axis)
    axis = lined_up(relation, index)[pick.axis]
    if Use.INDEXED in uses and kind(node) in ("Gather", "GatherND"):
        return _own_rows(node, relation, pick)
    if axis is None and kind(node) == "ScatterND" and len(dims(value)) == len(dims(result)):
        axis = pick.axis  # its rule checks that
    if axis is not None and axis < 0:
        return replace(pick, axis=axis, index=parts.slots_among(pick.extent))
    if axis is not None and dims(result)[axis] == dims(value)[pick.axis]:
        return replace(pick, axis=axis)
    if axis is None or Use.RESIZED not in uses or not pick.is_whole_axis_of(value):
        raise Unsupported(node, MIXES)
    if not parts.is_query(pick):
        raise Unsupported(node, "changes which tokens attention reads")
    return along(result, axis, pick.index)


def _own_rows(node: ir.Node, relation: AxisMap, pick: Pick) -> Pick:
    """The pick after a read along the tokens, if each repeats its own row, as experts are fed with [0, 0, 1, 1]."""
    indices, result = constant(node.inputs[1]), node.outputs[0]
    picked = [] if indices is None else lined_up(relation, 1)
    axes = [axis for axis in picked if axis is not None and dims(result)[axis] % pick.extent == 0]
    if not axes or pick.inner > 1:
        raise Unsupported(node, MIXES)
    return replace(pick, axis=axes[0], inner=dims(result)[axes[0]] // pick.extent)


def _is_weighted(node: ir.Node, relation: AxisMap, summed: int, parts: TokenParts) -> bool:
    """Whether a product's sum over the tokens takes its weights from a Softmax over the slots."""
    weights = {
        n: parts.slots_in(v) for n, v in enumerate(node.inputs) if v and parts.stages.get(v) is ScoreStage.WEIGHTS
    }
    return any(slots and lined_up(relation, index)[slots.axis] == summed for index, slots in weights.items())
