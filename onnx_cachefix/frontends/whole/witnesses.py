"""The untouched source as a witness: given whole texts, or stepped with its own past."""

from dataclasses import replace

from onnx_cachefix.errors import CacheFixError, refusal
from onnx_cachefix.frontends.sizes import token_symbols
from onnx_cachefix.frontends.whole.step import Rewritten
from onnx_cachefix.frontends.witness import PROMPT, SOURCE, Prompts, Trial, Witness
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.stepper import Rollout, Stepper

KEEP = "Keep the model as it is"
# A longer text costs seconds and gigabytes for each row.
CHEAP_TOKENS = 1024


def text_stepper(export: Step, rewritten: Rewritten, first: Step | None = None) -> Stepper:
    """Return the stepper for an export whose sizes follow the text. `first` is its branch with no past, if any."""
    extents, symbols = rewritten.extents, token_symbols(first or export)
    return Stepper(
        export,
        exported=rewritten.step,
        first=first,
        shape_in=lambda given, call: extents.of_text(call.stop, len(call)).shape(given, symbols),
    )


def whole_texts(stepper: Stepper, rewritten: Rewritten) -> list[Witness]:
    """Return the witnesses that each token gives in a whole text what it gives one by one, whatever comes after it."""
    length = rewritten.fixed_length
    longest = Witness(
        stepper=stepper,
        rollouts=lambda trial: _long_texts(trial, length or len(trial.positions)),
        evidence=PROMPT,
        complaint=lambda error: _tokens_meet(error, is_quantised=shares_a_scale(stepper)),
        needs_counting=bool(rewritten.counting),
        least_positions=length if length and 0 in rewritten.step.last_token_outputs else 0,
        prompts=Prompts(length),
    )
    return [longest] if length else [longest, replace(longest, rollouts=_short_texts, prompts=None)]


def own_past(stepper: Stepper, rewritten: Rewritten) -> Witness:
    """Return the witness that is given one token in each call, with its presents fed back."""
    return Witness(
        stepper=stepper,
        # The second row has padding.
        rollouts=lambda trial: [Rollout.of(trial.step, trial.positions, row) for row in range(0, 2, trial.step.rows)],
        evidence=SOURCE,
        complaint=lambda error: refusal(
            f"Stepped with its own past, the source is off by {error:.2g} standard deviations from the "
            "same model with a buffer, so its presents are more than a longer past",
            KEEP,
        ),
        needs_counting=bool(rewritten.counting),
    )


def shares_a_scale(stepper: Stepper) -> bool:
    """Whether activations are quantised with one scale for all tokens of a prompt, where the step has one for each."""
    return any(node.op_type.startswith("DynamicQuantize") for node in stepper.steps[0].nodes())


def _long_texts(trial: Trial, length: int) -> list[Rollout]:
    return [Rollout(rows, [range(length)]) for rows in trial.batches[: None if length <= CHEAP_TOKENS else 1]]


def _short_texts(trial: Trial) -> list[Rollout]:
    """Return the longest first, so that each position is taken from the text that ends soonest after it."""
    count = len(trial.positions)
    lengths = sorted({count - 1, count // 2, 2, 1} - {0}, reverse=True)
    return [Rollout(trial.batches[0], [range(length)]) for length in lengths]


def _tokens_meet(error: float, *, is_quantised: bool) -> CacheFixError:
    problem = (
        f"Given a whole text in one call, the source is off by {error:.2g} standard deviations from "
        "the same tokens given one by one, so they meet in a way that no cache holds"
    )
    if is_quantised:
        return refusal(
            f"{problem}, if only in the scale of its dynamic quantiser",
            "Start from the model before it was quantised, and pass --quantize",
        )
    return refusal(problem, KEEP)
