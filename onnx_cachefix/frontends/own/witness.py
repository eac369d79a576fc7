"""A fixed file as a witness: called through its own interface, with its own states."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from onnx_cachefix.frontends.witness import SOURCE, Trial, Witness
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.interface.fixed import Bundle
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import WidenedEngine
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import CONTEXT_ROLES, CONTROL_ROLES, DATA_ROLES
from onnx_cachefix.step.refusals import refusal
from onnx_cachefix.step.samples import Samples, grid
from onnx_cachefix.step.stepper import Rollout, Stepper


def own_interface(fixed: Bundle, untouched: Step, step: Step) -> Witness:
    """Return the file's witness to the `step` read from it. `untouched` is its graph, with a state for each port."""

    def rollouts(trial: Trial) -> list[Rollout]:
        # A prompt and then single tokens, which every interface takes.
        count, size = len(trial.positions), fixed.sequence_length
        ends = range(size, count + 1, size) if size else range(count // 2 or 1, count + 1)
        return [Rollout(range(fixed.batch_size or trial.rows), [range(*call) for call in pairwise([0, *ends])])]

    return Witness(
        stepper=_InterfaceStepper(untouched, exported=step, fixed=fixed),
        rollouts=rollouts,
        evidence=SOURCE,
        complaint=lambda error: refusal(
            f"Called as it is, the source is off by {error:.2g} standard deviations from what was read "
            "from it, so it was changed since it was written",
            "Start from the original export",
        ),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _InterfaceStepper(Stepper):
    """Leaves the states and the padding to a `Conversation`, as a user of the file would."""

    fixed: Bundle

    def outputs(self, samples: Samples, rollout: Rollout) -> Iterator[tuple[range, list[Array]]]:
        fixed, calls = self._with_own_graph(), list(rollout.calls)
        context = {
            each.name: samples.value(each, *grid(rollout.rows, [0]), 0) for each in fixed.with_roles(CONTEXT_ROLES)
        }
        conversation = Conversation(fixed, WidenedEngine(fixed), len(rollout.rows), calls[-1].stop, context=context)
        own = fixed.with_roles(DATA_ROLES if fixed.padding else DATA_ROLES | CONTROL_ROLES)
        for call in calls:
            rows, slots = grid(rollout.rows, call)
            given = {each.name: samples.value(each, rows, slots, conversation.length) for each in own}
            yield call, conversation.feed(given[str(fixed.tokens.name)], slots, given=given)

    def _with_own_graph(self) -> Bundle:
        """Return the file with the graph of `step`, which may be a copy."""
        step = self.step
        pairs = zip(self.fixed.ports, step.states, strict=True)
        ports = tuple(replace(port, past=state.past, present=state.next) for port, state in pairs)
        model = replace(
            self.fixed.model, inputs=(*(each.value for each in step.inputs), *(port.past for port in ports))
        )
        return replace(self.fixed, inputs=step.inputs, results=step.outputs, ports=ports, model=model)
