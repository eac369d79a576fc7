"""What each value of a step depends on."""

from dataclasses import dataclass

import onnx_ir as ir

from onnx_cachefix.graph.nodes import operands
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import CONTEXT_ROLES, CONTROL_ROLES, DATA_ROLES


@dataclass(frozen=True)
class Dependence:
    """Each value is in the first of these sets that applies to it. A value in none is constant."""

    token: frozenset[ir.Value]
    # Computed from a past state, before any token reaches it.
    state: frozenset[ir.Value]
    context: frozenset[ir.Value]
    # Computed from the positions and the masks alone.
    position: frozenset[ir.Value]

    @classmethod
    def of(cls, step: Step) -> "Dependence":
        sets = (
            {*(each.value for each in step.with_roles(DATA_ROLES)), *step.arguments},
            {state.past for state in step.states},
            {each.value for each in step.with_roles(CONTEXT_ROLES)},
            {each.value for each in step.with_roles(CONTROL_ROLES)},
        )
        for node in step.nodes():
            inputs = operands(node)
            for reached in sets:
                if not reached.isdisjoint(inputs):
                    reached.update(node.outputs)
                    break
        return cls(*map(frozenset, sets))

    def is_data(self, value: ir.Value) -> bool:
        """Whether the value depends on the tokens or on the context."""
        return value in self.token or value in self.context

    def varies(self, value: ir.Value) -> bool:
        return self.is_data(value) or value in self.state or value in self.position
