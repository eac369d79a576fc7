"""Give the untouched source one long prompt, to compare the fixed file with where the oracle is too slow to go."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx_cachefix import progress
from onnx_cachefix.frontends.witness import Prompts, Trial, Witness
from onnx_cachefix.graph import values
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run import ram
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.step.function import Kind
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.step.stepper import Parts, Rollout, Stepper
from onnx_cachefix.verification.plan import Budget, Scenario, SourceFacts, budget_for, prompt_scenarios
from onnx_cachefix.verification.schema import LongPrompt

# The second row has this much padding, and its text then begins at this position. No usual chunk divides either one.
LEFT_PADDING, FIRST_POSITION = 13, 3
# How far a prompt goes past a window's edge, in both rows.
PAST_HORIZON = LEFT_PADDING + 32
# With a large vocabulary, only as many tokens' outputs are kept as fit in this.
KEPT_BYTES = 32 << 20
# A source with no fused attention holds about this many copies of a layer's scores, and of its outputs.
COPIES = 4
# Padding that moves a token's output by more than this many standard deviations is not hidden from it.
LEAK = 1e-4


@dataclass(frozen=True)
class Prompted:
    """What the source gave for the real tokens of the prompt, and the calls that give a fixed file the same tokens."""

    samples: Samples
    parts: Parts
    scenarios: Sequence[Scenario]
    summary: LongPrompt


def run_prompt(
    facts: SourceFacts, fixed: Bundle, witness: Witness, stepper: Stepper, trial: Trial, known: Parts
) -> Prompted | None:
    """Return None if the witness takes no prompt that shows more than the oracle does. `known` is what it has seen."""
    # Quantised activations round otherwise in a prompt than in steps, by an amount that nothing here has measured.
    if witness.prompts is None or facts.quantised_by:
        return None
    for length in _lengths(facts, fixed, witness.prompts, len(trial.positions)):
        samples = _placed(trial, length, counts=witness.needs_counting)
        if length <= len(trial.positions) and not (samples.padding or samples.lag):
            break
        # The analysis need not know of every table that ends, such as a stored mask.
        with contextlib.suppress(EvaluationError):
            return _Prompter(facts, fixed, stepper, samples, length, witness.prompts.length or length).run(known)
    return None


def _lengths(facts: SourceFacts, fixed: Bundle, prompts: Prompts, stepped: int) -> list[int]:
    """Return the numbers of tokens to try, the longest first."""
    budget, size = budget_for(facts), fixed.sequence_length
    limits = [_wanted(facts, budget, prompts), prompts.length, fixed.cache_length, facts.max_positions]
    limits += [facts.length, facts.rolls_from] if prompts.fills_caches else []
    if fixed.prefill and fixed.cache_length and fixed.own_positions:  # these too must lie within a pair's cache
        limits.append(max(1, fixed.cache_length - FIRST_POSITION))
    longest = min(filter(None, [*limits, size and (fixed.prefill_length or size) * budget.prompt_calls]))
    while not prompts.length and longest > stepped and _bytes_for(facts, longest) > ram.available_bytes():
        longest = longest * 3 // 4
    lengths = {min(longest, each) // (size or 1) * (size or 1) for each in (longest, facts.length or longest)}
    return sorted((each for each in lengths if each > 2), reverse=True)


def _wanted(facts: SourceFacts, budget: Budget, prompts: Prompts) -> int:
    # A source of one length costs the same however much of it is compared.
    if facts.has_unknown_mask or prompts.length:
        return budget.longest_prompt
    past = (horizon + PAST_HORIZON for horizon in (*facts.horizons, facts.switch_length or 0))
    return max([budget.prompt, *(each for each in past if each <= budget.longest_prompt)])


def _bytes_for(facts: SourceFacts, length: int) -> int:
    """Return the memory that the source needs for a prompt, beside that of its weights."""
    step = facts.step
    outputs = sum(values.size(each) for each in step.outputs if values.is_static(each)) // step.count
    return 4 * COPIES * length * (outputs + step.rows * facts.heads * length)


def _placed(trial: Trial, length: int, *, counts: bool) -> Samples:
    """Return the samples with left padding and shifted positions in the odd rows, as far as the source takes those."""
    samples = trial.samples
    padding = min(LEFT_PADDING, length // 3) if samples.padding else 0
    if not (samples.lag and trial.step.with_roles([Role.ROW_POSITIONS, Role.ROTARY_POSITIONS])):
        lag = 0
    elif padding:
        lag = max(1, padding - FIRST_POSITION)
    else:  # positions that lag stay within any table, but they begin with several zeros
        lag = -FIRST_POSITION if counts else FIRST_POSITION
    return replace(samples, padding=range(padding), lag=lag)


@dataclass(frozen=True)
class _Prompter:
    facts: SourceFacts
    fixed: Bundle
    stepper: Stepper
    samples: Samples
    # How many tokens are compared, and how many the source is given.
    length: int
    given: int

    def run(self, known: Parts) -> Prompted | None:
        samples, rows = self.samples, self.facts.step.rows
        is_known = any(part.row == 0 and part.position == self.given - 1 for part in known)
        first = self._kept(known if is_known else self._parts(samples, 0), (0,) if is_known or rows == 1 else (0, 1))
        parts = {part: numbers for part, numbers in first.items() if part.row == 0}
        if not self._reaches_the_end(parts):
            return None
        placed = self._placed_row({part: numbers for part, numbers in first.items() if part.row})
        summary = LongPrompt(
            tokens=self.length,
            left_padding=bool(placed and samples.padding),
            shifted_positions=bool(placed and samples.lag),
        )
        scenarios = prompt_scenarios(self.fixed, [1, 0] if placed else [0], self.length)
        return Prompted(samples, parts | placed, scenarios, summary)

    def _placed_row(self, found: Parts) -> Parts:
        """Return the parts of the second row, or none if the source has no meaning for its padding or its positions."""
        samples, step, limit = self.samples, self.facts.step, self.facts.max_positions
        if not (samples.padding or samples.lag) or (limit and self.given - samples.lag > limit):
            return {}
        with contextlib.suppress(EvaluationError):
            found = found or self._kept(self._parts(samples, 1), (1,))
            # What padding gives is arbitrary, and a state other than a cache may carry that on to the text.
            if samples.padding and len(step.states_of(Kind.SLOTS)) < len(step.states):
                other = self._parts(replace(samples, other_padding=True), 1)
                if not all(np.allclose(other[at], x, 0, LEAK * x[np.isfinite(x)].std()) for at, x in found.items()):
                    return {}
            return found if self._reaches_the_end(found) else {}
        return {}

    def _parts(self, samples: Samples, row: int) -> Parts:
        rows = self.facts.step.rows
        progress.advance("Giving the source a long prompt", row / 2)
        first = row // rows * rows
        return self.stepper.parts(samples, Rollout(range(first, first + rows), [range(self.given)]))

    def _kept(self, parts: Parts, rows: Sequence[int]) -> Parts:
        """Return copies of the parts to compare: those where the source gives numbers."""
        own = {at: numbers for at, numbers in parts.items() if at.row in rows and at.position < self.length}
        positions = set(self._positions(own.values()))
        return {
            at: numbers.copy()
            for at, numbers in own.items()
            if at.position in positions and not np.isnan(numbers).any()
        }

    def _positions(self, outputs: Iterable[Array]) -> Iterator[int]:
        stride = 1 + sum(each.nbytes for each in outputs) // KEPT_BYTES
        yield from range(self.length - 1, -1, -stride)
        for horizon in self.facts.horizons:
            yield from (horizon + start + step for start in (0, len(self.samples.padding)) for step in (-1, 0))

    def _reaches_the_end(self, parts: Parts) -> bool:
        """Whether the last token has logits, which every fixed file gives too."""
        return any(part.output == 0 and part.position == self.length - 1 for part in parts)
