"""What is known about the values that depend on the tokens, as the rewrite goes from node to node."""

from dataclasses import dataclass, field
from enum import Enum, auto

import onnx_ir as ir

from onnx_cachefix.frontends.whole.numbers import PositionAlgebra
from onnx_cachefix.frontends.whole.picks import ALL, Pick, Picks
from onnx_cachefix.frontends.whole.study import Study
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

    def define(self, value: ir.Value, picks: Picks, part: ir.Value) -> None:
        self.picks[value], self.computed[value, picks] = picks, part

    def own_part(self, value: ir.Value) -> ir.Value:
        return self.computed[value, self.picks[value]]

    def is_query(self, pick: Pick) -> bool:
        return pick.index.base is self.algebra.position

    def slots_in(self, value: ir.Value) -> Pick | None:
        return next((pick for pick in self.picks.get(value, ALL) if not self.is_query(pick)), None)

    def is_in_step(self, value: ir.Value) -> bool:
        """Whether each token has its own place in the value, which is then neither padded nor cut."""
        return all(pick.extent == self.study.length for pick in self.picks[value] if self.is_query(pick))
