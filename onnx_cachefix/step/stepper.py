"""Step a model on samples, and take its outputs apart by token, so that calls of any size can be compared."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.nodes import RESHAPES, attribute, kind, operand
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.step.abreast import abreast
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.step.samples import Samples, grid


class Part(NamedTuple):
    """One token's part of one output."""

    output: int
    row: int
    position: int


Parts = dict[Part, Array]


class Rollout(NamedTuple):
    """Calls that follow each other from blank states, each with these rows of the samples and its own slots."""

    rows: range
    calls: Iterable[range]
    # What the states of floats are multiplied by between the calls.
    nudge: float | None = None

    @classmethod
    def of(cls, step: Step, positions: Sequence[int], first_row: int = 0) -> "Rollout":
        """Return the rollout through `positions` in calls of the step's own size."""
        calls = [range(start, start + step.count) for start in positions[:: step.count]]
        return cls(range(first_row, first_row + step.rows), calls)


@dataclass(frozen=True, eq=False)
class Stepper:
    """Runs a step on samples, and feeds its states back. It keeps the model loaded until `release`."""

    step: Step
    # The recovered step that it is compared with, whose outputs it has and whose masks it takes. By default, itself.
    exported: Step | None = None
    # What takes the place of `step` in a call with no tokens before it.
    first: Step | None = None
    # Where sizes follow the length of the text: an input's shape in a call. Masks then end where the call does.
    shape_in: Callable[[Input, range], Sequence[int]] | None = None
    # The memory that it may take beyond one rollout's, to run others beside it.
    spare_bytes: int = 0
    _regions: dict[int, Region] = field(default_factory=dict, init=False)

    @property
    def steps(self) -> list[Step]:
        return [each for each in (self.first, self.step) if each]

    def copy(self, weights: dict[int, ir.Value]) -> Self:
        """Return one that runs copies of the steps, as `Step.copy` makes them."""
        return replace(self, first=self.first and self.first.copy(weights), step=self.step.copy(weights))

    def release(self) -> None:
        self._regions.clear()

    def parts(self, samples: Samples, *rollouts: Rollout) -> Parts:
        """Return what `outputs` gives, by token. What padding gives means nothing, and is left out."""
        last_only, found = (self.exported or self.step).last_token_outputs, Parts()
        answers = abreast([self.outputs(samples, each) for each in rollouts], self._width(len(rollouts)))
        for rollout, calls in zip(rollouts, answers, strict=True):
            for call, outputs in calls:
                rows, slots = grid(rollout.rows, call)
                found.update(by_token(outputs, rows, slots, slots >= 0, last_only))
        return {at: each for at, each in found.items() if not (at.row % 2 and at.position in samples.padding)}

    def _width(self, rollouts: int) -> int:
        """Return how many rollouts to run at once. Much of one token's call, such as copying a cache, uses one core."""
        if rollouts < 2 or not self.spare_bytes or self.shape_in or self.first:
            return 1
        each = self._region(self.step).call_bytes
        return min(rollouts, 1 + self.spare_bytes // each) if each else 1

    def outputs(self, samples: Samples, rollout: Rollout) -> Iterator[tuple[range, list[Array]]]:
        """Yield each call with its outputs, and after those the scores behind each argmax."""
        states = self._blank_states()
        for call in rollout.calls:
            step = self.first if self.first and call.start == 0 else self.step
            results = self._region(step)(
                *(self._fed(each, samples, rollout.rows, call) for each in step.inputs), *states
            )
            count = len(results) - len(states)
            states = [
                each * rollout.nudge if rollout.nudge and each.dtype.kind == "f" else each for each in results[count:]
            ]
            yield call, results[:count]

    def _region(self, step: Step) -> Region:
        if id(step) not in self._regions:
            behind, wanted = scores_behind(step.outputs), scores_behind((self.exported or step).outputs)
            self._regions[id(step)] = step.whole([*step.outputs, *(behind[each] for each in wanted if each in behind)])
        return self._regions[id(step)]

    def _blank_states(self) -> list[Array]:
        states = self.steps[0].states
        if self.shape_in is None:
            return [state.blank() for state in states]
        return [np.zeros(self.shape_in(Input(state.past, Role.UNUSED), range(1))) for state in states]

    def _fed(self, given: Input, samples: Samples, rows: range, call: range) -> Array:
        if self.shape_in is None:
            return samples.value(given, *grid(rows, call), (self.exported or self.step).mask_length)
        if given.role is Role.UNUSED:  # its shape may still be read
            return np.zeros(self.shape_in(given, call))
        return samples.value(given, *grid(rows, call), call.stop)


def scores_behind(outputs: Sequence[ir.Value]) -> dict[int, ir.Value]:
    """For each output that is an argmax over the last axis, by its index: the numbers that it picks among."""
    found = {}
    for index, value in enumerate(outputs):
        while value.dtype not in FLOATS and (node := value.producer()) is not None:
            if kind(node) == "Where" and operand(node, 2).const_value is not None:  # a fixed file's guard
                value = operand(node, 1)
            elif kind(node) in (*RESHAPES, "Cast"):
                value = operand(node, 0)
            else:
                break
        if (node := value.producer()) is not None and kind(node) == "ArgMax":
            scores, axis = operand(node, 0), attribute(node, "axis", 0)
            if scores.shape is None or axis in (-1, len(scores.shape) - 1):
                found[index] = scores
    return found


def by_token(
    outputs: Sequence[Array], rows: Array, positions: Array, is_token: Array, last_only: Collection[int]
) -> Iterator[tuple[Part, Array]]:
    """Each token's part of each output. An output with no token axis belongs to each row's last token.

    One with no axis for the rows either is for the exported rows together, and belongs to the first of them.
    """
    for index, output in enumerate(outputs):
        has_rows = output.shape[:1] == rows.shape[:1]
        has_tokens = output.shape[:2] == rows.shape and (output.ndim > 2 or index not in last_only)
        if not has_rows and (rows[0, 0] % len(rows) or (np.diff(rows[:, 0]) != 1).any()):
            continue
        for row in range(len(rows) if has_rows else 1):
            columns = np.flatnonzero(is_token[row])
            for column in columns if has_tokens else columns[-1:]:
                part = output[row, column] if has_tokens else output[row] if has_rows else output
                numbers = np.asarray(part, np.int64 if output.dtype.kind in "iub" else np.float32).ravel()
                yield Part(index, int(rows[row, column]), int(positions[row, column])), numbers
