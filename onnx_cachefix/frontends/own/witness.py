"""A fixed file as a witness: called through its own interface, with its own states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from onnx_cachefix.frontends.witness import Testimony, Trial, Witness
from onnx_cachefix.interface.fixed import FixedModel
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import WidenedEngine
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import CONTEXT_ROLES, CONTROL_ROLES, DATA_ROLES
from onnx_cachefix.step.parts import Parts, by_token
from onnx_cachefix.step.refusals import refusal


@dataclass(frozen=True, eq=False)
class OwnInterface(Witness):
    # The file's graph, with a state for each port.
    untouched: Step
    fixed: FixedModel

    @property
    def steps(self) -> Sequence[Step]:
        return [self.untouched]

    def observe(self, trial: Trial) -> Parts:
        fixed, samples, seen = self._on(trial.runner(self.untouched).step), trial.samples, Parts()
        rows, count = np.arange(fixed.batch_size or trial.rows), len(trial.positions)
        # A prompt and then single tokens, which every interface takes.
        size = fixed.sequence_length
        ends = range(size, count + 1, size) if size else range(count // 2 or 1, count + 1)
        context = {each.name: samples.value(each, rows[:, None], rows, 0) for each in fixed.with_roles(CONTEXT_ROLES)}
        conversation = Conversation(fixed, WidenedEngine(fixed), len(rows), count, context=context)
        for start, end in pairwise([0, *ends]):
            grid, slots = np.broadcast_arrays(rows[:, None], np.arange(start, end))
            own = fixed.with_roles(DATA_ROLES if fixed.padding else DATA_ROLES | CONTROL_ROLES)
            given = {each.name: samples.value(each, grid, slots, conversation.length) for each in own}
            outputs = conversation.feed(given[str(fixed.tokens.name)], slots, given=given)
            seen.update(by_token(outputs, grid, slots, slots >= 0, trial.step.last_token_outputs))
        return {part: numbers for part, numbers in seen.items() if part.row < trial.rows}

    def _on(self, step: Step) -> FixedModel:
        """Return the file with the graph of a copy of `untouched`."""
        pairs = zip(self.fixed.ports, step.states, strict=True)
        ports = tuple(replace(port, past=state.past, present=state.next) for port, state in pairs)
        model = replace(
            self.fixed.model, inputs=(*(each.value for each in step.inputs), *(port.past for port in ports))
        )
        return replace(self.fixed, inputs=step.inputs, results=step.outputs, ports=ports, model=model)

    def judge(self, testimony: Testimony) -> str:
        if testimony.error > testimony.limit:
            raise refusal(
                f"Called as it is, the source is off by {testimony.error:.2g} standard deviations from what was read "
                "from it, so it was changed since it was written",
                "Start from the original export",
            )
        return "source"
