"""What the source would compute if it remembered: its own step function, at its exported sizes."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.errors import CannotVerifyError
from onnx_cachefix.frontends.witness import Expectation, Trial, Witness
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.run import ram
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.encoder import Encoder
from onnx_cachefix.step.function import Step, main_input
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.samples import Samples, is_setting
from onnx_cachefix.step.stepper import Parts, Rollout, Stepper, scores_behind
from onnx_cachefix.verification.plan import Plan, SourceFacts
from onnx_cachefix.verification.prompt import Prompted, run_prompt

STATE_NUDGE = 1.001
# Stepping rows side by side may take this much memory, or this share of what one row takes.
SPARE_BYTES, SPARE_SHARE = 128 << 20, 1 / 8
# Edits a model, to hold the weights that the fixed file has rounded.
Rounding = Callable[[Model], None]
CONTEXT_SIZES = (1, 1 / 3, 1 / 9, 1 / 27)
# A context that is too large saturates attention, and the model then magnifies every rounding error: up to 100 times
# in flan-t5-small at size 1, and less than once at 1/9, which is the size of its encoder's states.
CONTEXT_NUDGE, ORDINARY_GAIN = 1e-3, 2
CONTEXT_CALLS = 4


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
    # What the untouched source gave for a long prompt, if it takes one.
    prompted: Prompted | None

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


def run_oracle(facts: SourceFacts, plan: Plan, fixed: Bundle, rounding: Rounding | None) -> Expected:
    """Step the source through the plan.

    Tokens that give NaN are left out, as a padding token does once an optimiser drops a tiny epsilon. They cannot be
    where the fixed file's runtime builds masks and padding itself.
    """
    expected = _draw_and_step(facts, plan, fixed, rounding, [])
    suspects = _first_nan_tokens(expected, facts.step)
    if suspects and fixed.padding is None and 2 * len(suspects) < facts.vocabulary:
        expected = _draw_and_step(facts, plan, fixed, rounding, suspects)
        suspects = _first_nan_tokens(expected, facts.step)
    if any(np.isnan(part).any() for part in expected.parts.values()):
        where = f", as in a call with the token id {suspects[0]}" if suspects else ""
        raise CannotVerifyError(
            f"The source itself gives NaN{where}, so nothing can be compared. Export it again, or fix with --no-verify."
        )
    return expected


def _draw_and_step(
    facts: SourceFacts, plan: Plan, fixed: Bundle, rounding: Rounding | None, avoided: Sequence[int]
) -> Expected:
    witnesses, unpadded = facts.source.witnesses, fixed.padding is not None
    steppers = _rounded_steppers(facts, rounding)
    oracle, step = steppers[None], steppers[None].step
    scores = {index: len(step.outputs) + number for number, index in enumerate(scores_behind(step.outputs))}
    samples = Samples.draw(step, plan.rows, avoided=avoided, unpadded=unpadded)
    if unpadded and fixed.own_positions:  # a runtime that places the tokens gives these too
        samples = replace(samples, lag=Samples.draw(step, 1).lag)
    try:
        samples = fit_contexts(samples, step, plan, facts.encoder)
        if unpadded and facts.encoder and facts.encoder.mask is None:
            samples = without_context_padding(samples, step)
        trial = Trial(step, samples, plan.rows, plan.dense, plan.late_starts)
        seen, prompted = dict.fromkeys(witnesses, Parts()), None
        for own, stepper in steppers.items():
            for witness in (each for each in witnesses if each.stepper is own):
                observed = witness.observe(stepper, trial)
                seen[witness] = witness.comparable(observed, trial)
                prompted = prompted or run_prompt(facts, fixed, witness, stepper, trial, observed)
            if stepper is not oracle:
                stepper.release()  # one model is loaded at a time
        parts = oracle.parts(samples, *_rollouts(trial, plan))
        nudged = (
            oracle.parts(samples, Rollout.of(step, plan.dense)._replace(nudge=STATE_NUDGE))
            if facts.quantised_by
            else {}
        )
    except EvaluationError as error:
        raise CannotVerifyError(
            f"The source does not run in onnxruntime here: {error}. Export it again, or fix with --no-verify."
        ) from error
    return Expected(trial, avoided, scores, parts, seen, nudged, prompted)


def _rounded_steppers(facts: SourceFacts, rounding: Rounding | None) -> dict[Stepper | None, Stepper]:
    """Return each witness's stepper with rounded weights, and last, under None, the oracle's."""
    needed = ram.streamed_bytes(facts.weights, facts.state_bytes)
    spare = max(0, min(max(SPARE_BYTES, int(SPARE_SHARE * needed)), ram.available_bytes() - needed))
    own = dict.fromkeys(witness.stepper for witness in facts.source.witnesses if witness.stepper)
    steppers = {each: replace(each or Stepper(facts.step), spare_bytes=spare) for each in (*own, None)}
    if rounding is None:
        return steppers
    weights: dict[int, ir.Value] = {}
    copies = {each: stepper.copy(weights) for each, stepper in steppers.items()}
    steps = (step for stepper in copies.values() for step in stepper.steps)
    ends = (value for step in steps for value in (*step.outputs, *(state.next for state in step.states)))
    rounding(replace(facts.source.model, outputs=tuple(ends)))
    return copies


def _rollouts(trial: Trial, plan: Plan) -> list[Rollout]:
    """Return the oracle's rollout for each batch of rows. Only the first makes the jumps."""
    calls = {
        rows: [
            call
            for stretch in (plan.dense, *(() if rows.start else plan.jumps))
            for call in Rollout.of(trial.step, stretch).calls
        ]
        for rows in trial.batches
    }
    begun, total = itertools.count(), sum(map(len, calls.values()))

    def with_progress(own: Sequence[range]) -> Iterator[range]:
        for call in own:
            progress.advance("Stepping the source", next(begun) / total)
            yield call

    return [Rollout(rows, with_progress(own)) for rows, own in calls.items()]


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


def fit_contexts(samples: Samples, step: Step, plan: Plan, encoder: Encoder | None = None) -> Samples:
    """Return the samples with contexts that the source takes as ordinary: its encoder's, where that is known.

    They are found by trying, since a file shows neither their size nor which have rows.
    """
    if not (contexts := step.with_roles([Role.CONTEXT])):
        return samples
    source = _Sensitivity(step, plan)
    shared = {each.name for each in contexts if each.name in samples.by_row and source.crosses_rows(samples, each.name)}
    tables = samples.tables | {name: samples.tables[name][: step.rows] for name in shared}
    samples = replace(samples, tables=tables, by_row=samples.by_row - shared)
    scaled = [each.name for each in contexts if each.value.dtype in FLOATS and not is_setting(each, step)]
    if encoder and (encoded := encoder.context_among(contexts)):
        rows, length, _ = samples.tables[encoded.name].shape
        states = encoder.encode(encoder.sample(rows, seed=0))
        samples = _changed(samples, {encoded.name: states[:, np.arange(length) % states.shape[1]]})
        scaled.remove(encoded.name)
    tried = []
    for size in CONTEXT_SIZES if scaled else ():
        sized = _changed(samples, {name: samples.tables[name] * np.float32(size) for name in scaled})
        if (gain := source.gain(sized, scaled)) <= ORDINARY_GAIN:
            return sized
        tried.append((gain, sized))
    # The source is noisy for another reason, such as quantised activations.
    least = min((gain for gain, _ in tried), default=0)
    return next((sized for gain, sized in tried if gain <= 2 * least), samples)


def without_context_padding(samples: Samples, step: Step) -> Samples:
    masks = step.with_roles([Role.CONTEXT_MASK])
    return _changed(samples, {m.name: m.encode(np.ones(samples.tables[m.name].shape, bool)) for m in masks})


def _changed(samples: Samples, tables: Mapping[str, Array]) -> Samples:
    return replace(samples, tables={**samples.tables, **tables})


class _Sensitivity:
    def __init__(self, step: Step, plan: Plan) -> None:
        self._step, self._stepper, self._first_rows = step, Stepper(step), range(0, plan.rows, step.rows)
        self._positions = plan.dense[: CONTEXT_CALLS * step.count]
        # The scores behind an argmax come after the outputs.
        self._index = len(step.outputs) if 0 in scores_behind(step.outputs) else 0

    def _logits(self, samples: Samples, first_row: int, positions: Sequence[int]) -> Array:
        """Return them as [calls, ...], with zeros where they are not finite."""
        calls = self._stepper.outputs(samples, Rollout.of(self._step, positions, first_row))
        found = [outputs[self._index] for _, outputs in calls]
        finite: Array = np.nan_to_num(np.stack(found).astype(np.float64), posinf=0, neginf=0)
        return finite

    def crosses_rows(self, samples: Samples, name: str) -> bool:
        """Whether one index of the input's first axis reaches another row, so that this axis is not the rows'."""
        if self._step.rows == 1 or (before := self._logits(samples, 0, [0])[0]).shape[:1] != (self._step.rows,):
            return False
        for row in (0, 1):
            table = samples.tables[name].copy()
            table[row] = 1 - table[row] if table.dtype.kind != "f" else table[row] / 2
            after = self._logits(_changed(samples, {name: table}), 0, [0])[0]
            if not np.allclose(after[1 - row], before[1 - row], 0, 1e-5 * before.std()):
                return True
        return False

    def gain(self, samples: Samples, names: list[str]) -> float:
        """Return how many times the logits magnify a small relative error in the named contexts, at worst."""
        rng, tables = np.random.default_rng(0), samples.tables
        nudged = {name: tables[name] * (1 + CONTEXT_NUDGE * rng.standard_normal(tables[name].shape)) for name in names}
        exact, moved = (
            np.stack([call.ravel() for row in self._first_rows for call in self._logits(each, row, self._positions)])
            for each in (samples, _changed(samples, nudged))
        )
        return float(np.max((moved - exact).std(axis=1) / np.maximum(exact.std(axis=1), 1e-30))) / CONTEXT_NUDGE
