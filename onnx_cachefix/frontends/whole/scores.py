"""The way from a product of queries and keys to its Softmax, where a node may work along the slots."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.whole.algebra import PositionAlgebra
from onnx_cachefix.frontends.whole.parts import ScoreStage, TokenParts
from onnx_cachefix.frontends.whole.picks import Index, along
from onnx_cachefix.frontends.whole.reader import MIXES, Reader
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, kind, operand, operands
from onnx_cachefix.graph.paths import behind
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import dims, dtype, integers, size
from onnx_cachefix.operators.axes import Use
from onnx_cachefix.operators.table import operator

# These do not notice a score of minus infinity.
NORMALISING = ("Softmax", "ReduceMax", "ReduceLogSumExp")


@dataclass(frozen=True)
class LayerScores:
    """One layer's scores in the step, after its own mask and before the unwritten slots are hidden."""

    softmax: ir.Node
    value: ir.Value
    # The axis of the slots.
    axis: int
    # How many learned keys come before the slots.
    prefix: int = 0

    def of_written_slots(self, algebra: PositionAlgebra) -> ir.Value:
        own = algebra.value_of(Index(algebra.position, self.prefix))
        is_written = algebra.along(
            algebra.op("LessOrEqual", algebra.slots_after(self.prefix), own), self.value, self.axis
        )
        return algebra.op("Where", is_written, self.value, build.literal(-np.inf, dtype(self.value)))


def before_normalising(softmax: ir.Node) -> ir.Value:
    """A Softmax's input before it is cast, lowered by its maximum, or joined by sinks."""

    def prepares(node: ir.Node) -> bool:
        lowers = kind(node) == "Sub" and kind(operand(node, 1).producer()) == "ReduceMax"
        return lowers or kind(node) in ("Cast", "Concat")

    return behind(operand(softmax, 0), prepares)[-1]


def note_stage(node: ir.Node, parts: TokenParts) -> None:
    """Scores begin where the slots meet the token's own data."""
    if parts.slots_in(node.outputs[0]) is None:
        return
    stages = [parts.stages[value] for value in operands(node) if value in parts.stages]
    if stages or any(value in parts.picks and parts.slots_in(value) is None for value in operands(node)):
        parts.stages.update(dict.fromkeys(node.outputs, stages[0] if stages else ScoreStage.SCORES))


def rebuild_along_slots(node: ir.Node, parts: TokenParts, reader: Reader) -> bool:
    """Rebuild the node if it normalises masked scores, or adds or drops sinks after them. Returns whether it did."""
    source, result, name = operand(node, 0), node.outputs[0], kind(node)
    slots, stage = parts.slots_in(source), parts.stages.get(source, ScoreStage.SCORES)
    if slots is None or stage is ScoreStage.SCORES:
        return False
    others, count, inputs = parts.picks[source] - {slots}, size(parts.algebra.slots), {0: parts.own_part(source)}
    if name in NORMALISING and stage is ScoreStage.MASKED:
        relation = operator(node).axes(node)
        if relation.axes_used(0, Use.MIXED) != [slots.axis]:
            raise Unsupported(node, MIXES)
        kept = frozenset(replace(pick, axis=relation.result_axes(0, pick.axis)[0]) for pick in others)
        picks = parts.picks[source] if name == "Softmax" else kept
    elif name in ("Concat", "Slice") and dims(result)[slots.axis] != slots.extent:
        if parts.algebra.prefix_of(slots.index):
            raise Unsupported(node, MIXES)
        sinks = dims(result)[slots.axis] - parts.study.length
        drops_sinks = name == "Slice" and not sinks and integers(node, 1) == [0]
        if parts.study.growth(result) != parts.study.growth(source) or (name == "Slice" and not drops_sinks):
            raise Unsupported(node, MIXES)
        if drops_sinks:
            inputs[2] = build.literal([count], operand(node, 2).dtype)
        columns = build.variable(INT64, (count + sinks,)) if sinks else parts.algebra.slots
        picks = others | {along(result, slots.axis, Index(columns))}
    else:
        return False
    parts.define(result, picks, reader.clone(node, picks, inputs)[0])
    if parts.slots_in(result) is not None:
        parts.stages[result] = ScoreStage.WEIGHTS if name == "Softmax" else stage
    return True
