"""What a frozen export can show about its recovered step."""

from collections.abc import Iterator

from onnx_cachefix.errors import VerificationError
from onnx_cachefix.frontends.witness import PROMPT, Expectation, Trial, Witness, control
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.refusals import refusal
from onnx_cachefix.step.stepper import Rollout, Stepper

PROMPT_TOKENS = 8


def frozen_witnesses(untouched: Step, step: Step, *, takes_prompts: bool) -> Iterator[Witness]:
    """Yield the witnesses that the export is, as it is and with its declared shapes."""
    stepper = Stepper(untouched, exported=step)
    # Its first call needs no memory. One of several tokens is a prompt.
    yield Witness(
        stepper=stepper,
        rollouts=lambda _: [Rollout.of(step, [0])],
        expects=Expectation.EQUALS,
        evidence=PROMPT if step.count > 1 else None,
        needs_single_tokens=True,
        complaint=lambda _: VerificationError(
            "With empty caches the source does not give its own first step: its frozen caches hold data that it "
            "needs. Export it again with empty caches."
        ),
    )
    yield control("The frozen source", stepper)
    if takes_prompts:
        yield Witness(
            stepper=stepper,
            rollouts=_prompt,
            evidence=PROMPT,
            complaint=lambda error: refusal(
                f"Given several tokens in one call, the source is off by {error:.2g} standard deviations "
                "from itself given them one by one, so they meet in a way that no state holds"
            ),
        )


def _prompt(trial: Trial) -> list[Rollout]:
    call = trial.positions[:PROMPT_TOKENS]
    return [Rollout(trial.batches[0], [call])] if len(call) > 1 else []
