"""Run a step on samples, and take a call's outputs apart by token, so that calls of any size can be compared."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.nodes import RESHAPES, attribute, kind, operand
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.samples import Samples


class Part(NamedTuple):
    """One token's part of one output."""

    output: int
    row: int
    position: int


Parts = dict[Part, Array]


class Runner:
    """Runs the `exported` step, or another with the same outputs. After those come the scores behind each argmax."""

    def __init__(self, step: Step, exported: Step, samples: Samples) -> None:
        self.step, self._exported, self._samples = step, exported, samples
        behind = scores_behind(step.outputs)
        self._results = [
            *step.outputs,
            *(behind[index] for index in scores_behind(exported.outputs) if index in behind),
        ]
        self.region = step.whole(self._results)

    def __call__(
        self, first_row: int, start: int, states: Sequence[Array] = (), count: int = 0
    ) -> tuple[Parts, list[Array]]:
        exported = self._exported
        rows, slots = np.broadcast_arrays(
            first_row + np.arange(exported.rows)[:, None], start + np.arange(count or exported.count)
        )
        feeds = (self._samples.value(each, rows, slots, exported.mask_length) for each in self.step.inputs)
        outputs = self.region(*feeds, *states)
        own = outputs[: len(self._results)]
        return dict(by_token(own, rows, slots, slots >= 0, exported.last_token_outputs)), outputs[len(own) :]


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
