"""The untouched source as a witness: given whole texts, or stepped with its own past."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_cachefix.frontends.sizes import Extents, token_symbols
from onnx_cachefix.frontends.witness import Testimony, Trial, Witness
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.step.parts import Parts, by_token
from onnx_cachefix.step.refusals import refusal

KEEP = "Keep the model as it is"


def shares_a_scale(step: Step) -> bool:
    """Whether activations are quantised with one scale for all tokens of a call, where the step has one for each."""
    return any(node.op_type.startswith("DynamicQuantize") for node in step.nodes())


@dataclass(frozen=True, eq=False, kw_only=True)
class TextWitness(Witness):
    # The export for a call with no tokens before it. Its states are its pasts, if it has any.
    first: Step
    extents: Extents
    # Whether to leave out the rows whose positions do not count up by one.
    needs_counting: bool

    @property
    def steps(self) -> Sequence[Step]:
        return [self.first]

    def calls(self, trial: Trial, first_row: int, plan: Sequence[tuple[Step, range]]) -> Parts:
        """What the export gives for some rows, with each range of tokens as one call to its step."""
        seen = Parts()
        pasts = [self._zeros(Input(state.past, Role.UNUSED), 1, 1) for state in self.first.states]
        for step, span in plan:
            rows, slots = np.broadcast_arrays(first_row + np.arange(trial.step.rows)[:, None], np.array(span))
            feeds = [self._fed(each, trial, rows, slots) for each in step.inputs]
            outputs = trial.runner(step).region(*feeds, *pasts)
            own, pasts = outputs[: len(outputs) - len(pasts)], outputs[len(outputs) - len(pasts) :]
            is_shown = (rows % 2 == 0) | (not self.needs_counting)
            seen.update(by_token(own, rows, slots, is_shown, trial.step.last_token_outputs))
        return {part: numbers for part, numbers in seen.items() if part.position in trial.positions}

    def _fed(self, given: Input, trial: Trial, rows: Array, slots: Array) -> Array:
        length = int(slots.max()) + 1
        if given.role is Role.UNUSED:  # its shape may still be read
            return self._zeros(given, length, slots.shape[1])
        return trial.samples.value(given, rows, slots, length)

    def _zeros(self, given: Input, length: int, count: int) -> Array:
        return np.zeros(self.extents.of_text(length, count).shape(given, token_symbols(self.first)))


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeTexts(TextWitness):
    """Each token must give in a whole text what it gives one by one, whatever comes after it."""

    # The export's one length, if it has no other.
    length: int | None = None
    # Whether each position is taken from a text that ends soon after it, and not from the longest.
    are_short: bool = False

    def least_positions(self, step: Step) -> int:
        return self.length if self.length and 0 in step.last_token_outputs else 0

    def observe(self, trial: Trial) -> Parts:
        seen = Parts()
        for first_row, length in self._texts(trial):
            seen |= self.calls(trial, first_row, [(self.first, range(length))])
        return seen

    def _texts(self, trial: Trial) -> Iterator[tuple[int, int]]:
        count = len(trial.positions)
        if self.are_short:
            yield from ((0, length) for length in sorted({count - 1, count // 2, 2, 1} - {0}, reverse=True))
        else:
            yield from ((row, self.length or count) for row in range(0, trial.rows, trial.step.rows))

    def judge(self, testimony: Testimony) -> str | None:
        if testimony.error > testimony.limit:
            is_quantised = shares_a_scale(self.first)
            raise refusal(
                f"Given a whole text in one call, the source is off by {testimony.error:.2g} standard deviations from "
                "the same tokens given one by one, so they meet in a way that no cache holds"
                + ", if only in the scale of its dynamic quantiser"
                * is_quantised,
                "Start from the model before it was quantised, and pass --quantize" if is_quantised else KEEP,
            )
        return "prompt" if any(part.position for part in testimony.seen) else None


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnPast(TextWitness):
    """One token in each call, with the presents fed back."""

    later: Step

    @property
    def steps(self) -> Sequence[Step]:
        return [self.first, self.later]

    def observe(self, trial: Trial) -> Parts:
        plan = [(self.later if at else self.first, range(at, at + 1)) for at in trial.positions]
        starts = range(0, min(trial.rows, 2), trial.step.rows)  # the second row has padding
        return {part: numbers for row in starts for part, numbers in self.calls(trial, row, plan).items()}

    def judge(self, testimony: Testimony) -> str:
        if testimony.error > testimony.limit:
            raise refusal(
                f"Stepped with its own past, the source is off by {testimony.error:.2g} standard deviations from the "
                "same model with a buffer, so its presents are more than a longer past",
                KEEP,
            )
        return "source"
