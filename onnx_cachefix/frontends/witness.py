"""A witness is evidence from outside the step that the step is what its source means. Verification hears each one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from onnx_cachefix.errors import CannotVerifyError
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.parts import Parts, Runner
from onnx_cachefix.step.samples import Samples


@dataclass(frozen=True)
class Trial:
    """What the oracle is about to do."""

    step: Step
    samples: Samples
    rows: int
    # The positions that it steps one after another, and the starts of its last calls among them.
    positions: range
    late_starts: Sequence[int]
    # Gives a runner for one of a witness's steps, whose weights are rounded as the fixed file's are.
    runner: Callable[[Step], Runner]


@dataclass(frozen=True)
class Testimony:
    trial: Trial
    seen: Parts
    oracle: Parts
    # The largest difference between the two, in standard deviations, and the most that a right file may have.
    error: float
    limit: float
    # Whether the fixed file is also given one token at a time.
    is_fed_singly: bool

    def require_failure(self, control: str) -> None:
        """Raise if what the `control` saw passes too, in a trial of more than one call."""
        if self.error <= self.limit and len(self.trial.positions) > self.trial.step.count:
            raise CannotVerifyError(
                f"{control} is within the tolerance too (off by {self.error:.2g}), so the check would "
                "prove nothing. Fixing with --no-verify writes the file unchecked."
            )


class Witness(ABC):
    # Whether it shows what a file with no memory would give, which each check must be able to fail.
    is_control: ClassVar[bool] = False

    @property
    def steps(self) -> Sequence[Step]:
        """What it runs."""
        return ()

    def least_positions(self, step: Step) -> int:
        """Return how many positions the oracle must step for it to see any of them."""
        return 0

    def may_vouch(self, step: Step, is_fed_singly: bool) -> bool:
        """Return False if it is known beforehand that `judge` names no evidence."""
        return not self.is_control

    def observe(self, trial: Trial) -> Parts:
        return {}

    @abstractmethod
    def judge(self, testimony: Testimony) -> str | None:
        """Return the name of the evidence that it gives, if any. Raises where it contradicts the step."""


class Forgetful(Witness):
    """The step with no memory, as the control for a source that never forgets."""

    is_control = True

    def observe(self, trial: Trial) -> Parts:
        run, blank = Runner(trial.step, trial.step, trial.samples), [state.blank() for state in trial.step.states]
        return {at: seen for start in trial.late_starts for at, seen in run(0, start, blank)[0].items()}

    def judge(self, testimony: Testimony) -> None:
        testimony.require_failure("A model with no memory")
