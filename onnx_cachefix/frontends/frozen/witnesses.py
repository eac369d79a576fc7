"""What a frozen export can show about its recovered step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx_cachefix.errors import VerificationError
from onnx_cachefix.frontends.witness import Testimony, Trial, Witness
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.parts import Parts
from onnx_cachefix.step.refusals import refusal

PROMPT_TOKENS = 8


class Accounted(Witness):
    """torch's list of changed buffers is there, and the step accounts for all of it."""

    def judge(self, testimony: Testimony) -> str:
        return "signature"


@dataclass(frozen=True, eq=False)
class Untouched(Witness):
    # The export as it is, with its declared shapes.
    untouched: Step

    @property
    def steps(self) -> Sequence[Step]:
        return [self.untouched]


class FirstCall(Untouched):
    """Its first call needs no memory, so it must be the oracle's. One of several tokens is a prompt."""

    def may_vouch(self, step: Step, is_fed_singly: bool) -> bool:
        return step.count > 1 and is_fed_singly

    def observe(self, trial: Trial) -> Parts:
        return trial.runner(self.untouched)(0, 0)[0]

    def judge(self, testimony: Testimony) -> str | None:
        if not all(
            np.allclose(testimony.oracle[at], seen, 1e-4, 1e-4, equal_nan=True) for at, seen in testimony.seen.items()
        ):
            raise VerificationError(
                "With empty caches the source does not give its own first step: its frozen caches hold data that it "
                "needs. Export it again with empty caches."
            )
        return "prompt" if self.may_vouch(testimony.trial.step, testimony.is_fed_singly) else None


class LaterCalls(Untouched):
    """It gets these wrong. A mask may hide all of the past at one position, but hardly at two."""

    is_control = True

    def observe(self, trial: Trial) -> Parts:
        run = trial.runner(self.untouched)
        return {at: seen for start in trial.late_starts for at, seen in run(0, start)[0].items()}

    def judge(self, testimony: Testimony) -> None:
        testimony.require_failure("The frozen source")


class WholePrompt(Untouched):
    """It takes any number of tokens in its first call, which must give what they give one by one."""

    def observe(self, trial: Trial) -> Parts:
        count = min(len(trial.positions), PROMPT_TOKENS)
        return trial.runner(self.untouched)(0, 0, count=count)[0] if count > 1 else {}

    def judge(self, testimony: Testimony) -> str | None:
        if testimony.error > testimony.limit:
            raise refusal(
                f"Given several tokens in one call, the source is off by {testimony.error:.2g} standard deviations "
                "from itself given them one by one, so they meet in a way that no state holds"
            )
        return "prompt" if testimony.seen else None
