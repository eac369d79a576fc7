"""A witness is evidence from outside the step that the step is what its source means. Verification hears each one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from onnx_cachefix.errors import CacheFixError, CannotVerifyError
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.step.stepper import Parts, Rollout, Stepper

# The kinds of evidence that a source can give, the strongest first.
EVIDENCE = SOURCE, SIGNATURE, PROMPT = "source", "signature", "prompt"
# For two runs of the same nodes on the same numbers.
SAME = 1e-4


@dataclass(frozen=True)
class Trial:
    """What the oracle does."""

    step: Step
    samples: Samples
    rows: int
    # The positions that it steps one after another, and the starts of its last calls among them.
    positions: range
    late_starts: Sequence[int]

    @property
    def batches(self) -> list[range]:
        """Its rows, as many at a time as the step takes."""
        return [range(row, row + self.step.rows) for row in range(0, self.rows, self.step.rows)]


@dataclass(frozen=True)
class Observation:
    """What a witness saw, beside what the oracle did."""

    trial: Trial
    seen: Parts
    oracle: Parts
    # The largest difference between the two, in standard deviations, and the most that a right file may have.
    error: float
    limit: float


class Expectation(Enum):
    # It gives the oracle's very numbers.
    EQUALS = auto()
    # It is within the tolerance.
    AGREES = auto()
    # It is a control: it shows what a file with no memory would give, which each check must be able to fail.
    DIFFERS = auto()

    def is_met(self, found: Observation) -> bool:
        if self is Expectation.EQUALS:
            return all(np.allclose(found.oracle[at], x, SAME, SAME, equal_nan=True) for at, x in found.seen.items())
        if self is Expectation.AGREES:
            return found.error <= found.limit
        # A single call needs no memory.
        return found.error > found.limit or len(found.trial.positions) <= found.trial.step.count


@dataclass(frozen=True)
class Prompts:
    """The prompts that a source takes in one call."""

    # Their number of tokens, if it takes no other.
    length: int | None = None
    # Whether they must fit into the source's own caches.
    fills_caches: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Witness:
    # With none, it is the oracle's.
    stepper: Stepper | None
    rollouts: Callable[[Trial], Iterable[Rollout]]
    expects: Expectation = Expectation.AGREES
    # What it shows if the expectation is met.
    evidence: str | None = None
    # Makes the error to raise if not, from the size of the difference. With none, a difference proves nothing.
    complaint: Callable[[float], CacheFixError] | None = None
    # Whether it shows anything only if the fixed file is also given one token at a time.
    needs_single_tokens: bool = False
    # Whether to leave out the odd rows, whose positions do not count up by one.
    needs_counting: bool = False
    # How many positions the oracle must step for it to see any of them.
    least_positions: int = 0
    # Given if the fixed file can be compared with its stepper on a long prompt. One witness of a source says so.
    prompts: Prompts | None = None

    def may_vouch(self, is_fed_singly: bool) -> bool:
        """Return False if it is known beforehand that `judge` names no evidence."""
        return self.evidence is not None and (is_fed_singly or not self.needs_single_tokens)

    def observe(self, stepper: Stepper, trial: Trial) -> Parts:
        """Return what its rollouts give on `stepper`, which is its own with the weights that the oracle has."""
        return stepper.parts(trial.samples, *self.rollouts(trial))

    def comparable(self, seen: Parts, trial: Trial) -> Parts:
        """Return those of the parts that it observed which the oracle must match."""
        return {
            part: numbers
            for part, numbers in seen.items()
            if part.position in trial.positions and not (self.needs_counting and part.row % 2)
        }

    def judge(self, found: Observation, is_fed_singly: bool) -> str | None:
        """Return the evidence that it gives, if any. Raises where it contradicts the step."""
        if not self.expects.is_met(found):
            if self.complaint:
                raise self.complaint(found.error)
            return None
        # No token meets another in a prompt of one.
        is_empty = self.evidence == PROMPT and not any(part.position for part in found.seen)
        return self.evidence if self.may_vouch(is_fed_singly) and not is_empty else None


def control(name: str, stepper: Stepper | None) -> Witness:
    """Return the witness that makes the last calls with no memory of the earlier ones, and must get them wrong."""
    return Witness(
        stepper=stepper,
        rollouts=_late_calls,
        expects=Expectation.DIFFERS,
        complaint=lambda error: CannotVerifyError(
            f"{name} is within the tolerance too (off by {error:.2g}), so the check would prove nothing. "
            "Fixing with --no-verify writes the file unchecked."
        ),
    )


def _late_calls(trial: Trial) -> Iterator[Rollout]:
    """Yield a rollout for each. A mask may hide all of the past at one position, but hardly at two."""
    return (Rollout.of(trial.step, [start]) for start in trial.late_starts)


# The control for a source that never forgets.
FORGETFUL = control("A model with no memory", None)
