"""What the source would compute if it remembered: its own step function, at its exported sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.errors import CannotVerifyError, VerificationError
from onnx_cachefix.files.read import Model
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.step.function import Step, main_input
from onnx_cachefix.step.inputs import CACHE, Role
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.verification.outputs import Part, by_token, scores_behind
from onnx_cachefix.verification.plan import Plan
from onnx_cachefix.verification.subject import Subject

NUDGE = 1.001
PROMPT_TOKENS = 8
Parts = dict[Part, Array]
# Edits a model, to hold the weights that the fixed file has rounded.
Rounding = Callable[[Model], None]


@dataclass(frozen=True)
class Expected:
    samples: Samples
    # The token ids that the samples leave out.
    avoided: Sequence[int]
    # For each output that is an argmax, the number under which `parts` has the scores that it picks among.
    scores: dict[int, int]
    parts: Parts = field(default_factory=dict)
    # The untouched source's outputs for later calls, which it gets wrong.
    frozen: Parts = field(default_factory=dict)
    # Its outputs for several tokens in its first call, if it takes any number.
    prompt: Parts = field(default_factory=dict)
    # Where activations are quantised: the oracle again, with its states nudged just enough to flip some levels.
    nudged: Parts = field(default_factory=dict)


def run_oracle(subject: Subject, plan: Plan, rounding: Rounding, *, is_plain: bool) -> Expected:
    """Step the source through the plan. `is_plain` says that the fixed file's runtime builds masks and padding itself.

    Otherwise tokens that give NaN are left out, as a padding token does once an optimiser drops a tiny epsilon.
    """
    expected = _draw_and_step(subject, plan, rounding, [], is_plain)
    suspects = _first_nan_tokens(expected, subject.step)
    if suspects and not is_plain and 2 * len(suspects) < subject.vocabulary:
        expected = _draw_and_step(subject, plan, rounding, suspects, is_plain)
        suspects = _first_nan_tokens(expected, subject.step)
    if any(np.isnan(part).any() for part in expected.parts.values()):
        where = f", as in a call with the token id {suspects[0]}" if suspects else ""
        raise CannotVerifyError(
            f"The source itself gives NaN{where}, so nothing can be compared. Export it again, or fix with --no-verify."
        )
    return expected


def _draw_and_step(
    subject: Subject, plan: Plan, rounding: Rounding, avoided: Sequence[int], is_plain: bool
) -> Expected:
    weights: dict[int, ir.Value] = {}
    untouched, step = subject.source.untouched.copy(weights), subject.step.copy(weights)
    rounding(replace(subject.source.model, outputs=(*untouched.outputs, *step.outputs, *(s.next for s in step.states))))
    scores = {index: len(step.outputs) + number for number, index in enumerate(scores_behind(step.outputs))}
    expected = Expected(Samples.draw(step, plan.rows, avoided=avoided, plain=is_plain), avoided, scores)
    try:
        first = _run_untouched(untouched, subject, plan, expected)
        _run_step(step, subject, plan, expected)
    except EvaluationError as error:
        raise CannotVerifyError(
            f"The source does not run in onnxruntime here: {error}. Export it again, or fix with --no-verify."
        ) from error
    if not all(np.allclose(expected.parts[part], found, 1e-4, 1e-4, equal_nan=True) for part, found in first.items()):
        raise VerificationError(
            "With empty caches the source does not give its own first step: its frozen caches hold data that it needs. "
            "Export it again with empty caches."
        )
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
    return sorted({int(token) for call in calls for token in call})


class _Runner:
    """Runs a step, or the untouched source, on the samples."""

    def __init__(self, step: Step, exported: Step, expected: Expected) -> None:
        self._step, self._exported, self._samples = step, exported, expected.samples
        behind = scores_behind(step.outputs)
        self._results = [*step.outputs, *(behind[index] for index in expected.scores if index in behind)]
        inputs = [*(each.value for each in step.inputs), *(state.past for state in step.states)]
        self.region = Region(
            inputs, [*self._results, *(state.next for state in step.states)], step.opsets, whole_model=True
        )

    def __call__(
        self, first_row: int, start: int, states: Sequence[Array] = (), count: int = 0
    ) -> tuple[Parts, list[Array]]:
        exported = self._exported
        rows, slots = np.broadcast_arrays(
            first_row + np.arange(exported.rows)[:, None], start + np.arange(count or exported.count)
        )
        length = max(each.extent(CACHE) or 0 for each in exported.inputs)
        feeds = (self._samples.value(each, rows, slots, length) for each in self._step.inputs)
        outputs = self.region(*feeds, *states)
        own = outputs[: len(self._results)]
        return dict(by_token(own, rows, slots, slots >= 0, exported.last_token_outputs)), outputs[len(own) :]


def _run_untouched(untouched: Step, subject: Subject, plan: Plan, expected: Expected) -> Parts:
    """Fill in what the untouched source gives, and return its first call."""
    run = _Runner(untouched, subject.step, expected)
    first, _ = run(0, 0)
    for start in plan.frozen_starts:
        expected.frozen.update(run(0, start)[0])
    if subject.source.has_free_sequence and len(plan.dense) > 1:
        expected.prompt.update(run(0, 0, count=min(len(plan.dense), PROMPT_TOKENS))[0])
    run.region.release()
    return first


def _run_step(step: Step, subject: Subject, plan: Plan, expected: Expected) -> None:
    run = _Runner(step, step, expected)
    for first_row in range(0, plan.rows, step.rows):
        states = [state.blank() for state in step.states]
        starts = [start for part in (plan.dense, *(() if first_row else plan.jumps)) for start in part[:: step.count]]
        for done, start in enumerate(starts):
            progress.advance("Stepping the source", (first_row + step.rows * done / len(starts)) / plan.rows)
            found, states = run(first_row, start, states)
            expected.parts.update(found)
    states = [state.blank() for state in step.states]
    for start in plan.dense[:: step.count] if subject.quantised_by else ():
        found, states = run(0, start, states)
        states = [state * NUDGE if state.dtype.kind == "f" else state for state in states]
        expected.nudged.update(found)
    run.region.release()
