"""What the source would compute if it remembered: its own step function, at its exported sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.errors import CannotVerifyError
from onnx_cachefix.files.read import Model
from onnx_cachefix.frontends.witness import Trial, Witness
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.step.function import Step, main_input
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.parts import Parts, Runner, scores_behind
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.verification.contexts import fit_contexts, without_context_padding
from onnx_cachefix.verification.facts import SourceFacts
from onnx_cachefix.verification.plan import Plan

NUDGE = 1.001
# Edits a model, to hold the weights that the fixed file has rounded.
Rounding = Callable[[Model], None]


@dataclass(frozen=True)
class Expected:
    trial: Trial
    # The token ids that the samples leave out.
    avoided: Sequence[int]
    # For each output that is an argmax, the number under which `parts` has the scores that it picks among.
    scores: dict[int, int]
    parts: Parts = field(default_factory=dict)
    # What each of the source's witnesses saw.
    seen: dict[Witness, Parts] = field(default_factory=dict)
    # Where activations are quantised: the oracle again, with its states nudged just enough to flip some levels.
    nudged: Parts = field(default_factory=dict)

    @property
    def samples(self) -> Samples:
        return self.trial.samples

    @cached_property
    def first_output(self) -> Array:
        """All of its numbers, for every token."""
        return np.concatenate([numbers for part, numbers in self.parts.items() if part.output == 0])

    @property
    def frozen(self) -> Parts:
        """What a file with no memory would give."""
        return {at: each for witness, seen in self.seen.items() if witness.is_control for at, each in seen.items()}


def run_oracle(facts: SourceFacts, plan: Plan, rounding: Rounding, *, unpadded: bool) -> Expected:
    """Step the source through the plan. `unpadded` says that the fixed file's runtime builds masks and padding itself.

    Otherwise tokens that give NaN are left out, as a padding token does once an optimiser drops a tiny epsilon.
    """
    expected = _draw_and_step(facts, plan, rounding, [], unpadded)
    suspects = _first_nan_tokens(expected, facts.step)
    if suspects and not unpadded and 2 * len(suspects) < facts.vocabulary:
        expected = _draw_and_step(facts, plan, rounding, suspects, unpadded)
        suspects = _first_nan_tokens(expected, facts.step)
    if any(np.isnan(part).any() for part in expected.parts.values()):
        where = f", as in a call with the token id {suspects[0]}" if suspects else ""
        raise CannotVerifyError(
            f"The source itself gives NaN{where}, so nothing can be compared. Export it again, or fix with --no-verify."
        )
    return expected


def _draw_and_step(
    facts: SourceFacts, plan: Plan, rounding: Rounding, avoided: Sequence[int], unpadded: bool
) -> Expected:
    weights: dict[int, ir.Value] = {}
    witnesses, step = facts.source.witnesses, facts.step.copy(weights)
    copies = {id(each): each for witness in witnesses for each in witness.steps}
    copies = {key: each.copy(weights) for key, each in copies.items()}
    ends = (value for each in (*copies.values(), step) for value in (*each.outputs, *(s.next for s in each.states)))
    rounding(replace(facts.source.model, outputs=tuple(ends)))
    scores = {index: len(step.outputs) + number for number, index in enumerate(scores_behind(step.outputs))}
    samples = Samples.draw(step, plan.rows, avoided=avoided, unpadded=unpadded)
    try:
        samples = fit_contexts(samples, step, plan, facts.encoder)
        if unpadded and facts.encoder and facts.encoder.mask is None:
            samples = without_context_padding(samples, step)
        runners = {key: Runner(each, step, samples) for key, each in copies.items()}
        trial = Trial(step, samples, plan.rows, plan.dense, plan.late_starts, lambda each: runners[id(each)])
        expected = Expected(trial, avoided, scores, seen={witness: witness.observe(trial) for witness in witnesses})
        runners.clear()  # one model is loaded at a time
        _run_step(step, facts, plan, expected)
    except EvaluationError as error:
        raise CannotVerifyError(
            f"The source does not run in onnxruntime here: {error}. Export it again, or fix with --no-verify."
        ) from error
    return expected


def _first_nan_tokens(expected: Expected, step: Step) -> list[int]:
    """The tokens of each row's first call that gives NaN. The cache passes it on to all later ones."""
    main = main_input(step.inputs)
    starts: dict[int, int] = {}
    for part, output in expected.parts.items():
        if main.role is Role.TOKENS and np.isnan(output).any():
            starts.setdefault(part.row, part.position // step.count * step.count)
    calls = (
        expected.samples.data(main.name, np.array(row), start + np.arange(step.count)) for row, start in starts.items()
    )
    return sorted({int(token) for call in calls for token in call.flat})


def _run_step(step: Step, facts: SourceFacts, plan: Plan, expected: Expected) -> None:
    run = Runner(step, step, expected.samples)
    for first_row in range(0, plan.rows, step.rows):
        states = [state.blank() for state in step.states]
        starts = [start for part in (plan.dense, *(() if first_row else plan.jumps)) for start in part[:: step.count]]
        for done, start in enumerate(starts):
            progress.advance("Stepping the source", (first_row + step.rows * done / len(starts)) / plan.rows)
            found, states = run(first_row, start, states)
            expected.parts.update(found)
    states = [state.blank() for state in step.states]
    for start in plan.dense[:: step.count] if facts.quantised_by else ():
        found, states = run(0, start, states)
        states = [state * NUDGE if state.dtype.kind == "f" else state for state in states]
        expected.nudged.update(found)
    run.region.release()
