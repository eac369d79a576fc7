"""What the source would compute if it remembered: its own step function, at its exported sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.errors import CannotVerifyError
from onnx_cachefix.files.read import Model
from onnx_cachefix.frontends.witness import Expectation, Trial, Witness
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.step.function import Step, main_input
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.step.stepper import Parts, Rollout, Stepper, scores_behind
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
    parts: Parts
    # What each of the source's witnesses saw.
    seen: dict[Witness, Parts]
    # Where activations are quantised: the oracle again, with its states nudged just enough to flip some levels.
    nudged: Parts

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
        controls = (seen for witness, seen in self.seen.items() if witness.expects is Expectation.DIFFERS)
        return {at: each for seen in controls for at, each in seen.items()}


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
    witnesses = facts.source.witnesses
    steppers = _rounded_steppers(facts, rounding)
    oracle, step = steppers[None], steppers[None].step
    scores = {index: len(step.outputs) + number for number, index in enumerate(scores_behind(step.outputs))}
    samples = Samples.draw(step, plan.rows, avoided=avoided, unpadded=unpadded)
    try:
        samples = fit_contexts(samples, step, plan, facts.encoder)
        if unpadded and facts.encoder and facts.encoder.mask is None:
            samples = without_context_padding(samples, step)
        trial = Trial(step, samples, plan.rows, plan.dense, plan.late_starts)
        seen = dict.fromkeys(witnesses, Parts())
        for own, stepper in steppers.items():
            seen |= {each: each.observe(stepper, trial) for each in witnesses if each.stepper is own}
            if stepper is not oracle:
                stepper.release()  # one model is loaded at a time
        parts = {at: each for rollout in _rollouts(trial, plan) for at, each in oracle.parts(samples, rollout).items()}
        nudged = oracle.parts(samples, Rollout.of(step, plan.dense)._replace(nudge=NUDGE)) if facts.quantised_by else {}
    except EvaluationError as error:
        raise CannotVerifyError(
            f"The source does not run in onnxruntime here: {error}. Export it again, or fix with --no-verify."
        ) from error
    return Expected(trial, avoided, scores, parts, seen, nudged)


def _rounded_steppers(facts: SourceFacts, rounding: Rounding) -> dict[Stepper | None, Stepper]:
    """Return a copy of each witness's stepper with rounded weights, and last, under None, the oracle's."""
    weights: dict[int, ir.Value] = {}
    own = dict.fromkeys(witness.stepper for witness in facts.source.witnesses if witness.stepper)
    copies = {each: (each or Stepper(facts.step)).copy(weights) for each in (*own, None)}
    steps = (step for stepper in copies.values() for step in stepper.steps)
    ends = (value for step in steps for value in (*step.outputs, *(state.next for state in step.states)))
    rounding(replace(facts.source.model, outputs=tuple(ends)))
    return copies


def _rollouts(trial: Trial, plan: Plan) -> Iterator[Rollout]:
    """Yield the oracle's rollout for each batch of rows. Only the first makes the jumps."""

    def with_progress(rows: range, calls: Sequence[range]) -> Iterator[range]:
        for done, call in enumerate(calls):
            progress.advance("Stepping the source", (rows.start + len(rows) * done / len(calls)) / plan.rows)
            yield call

    for rows in trial.batches:
        stretches = (plan.dense, *(() if rows.start else plan.jumps))
        yield Rollout(
            rows, with_progress(rows, [call for each in stretches for call in Rollout.of(trial.step, each).calls])
        )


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
