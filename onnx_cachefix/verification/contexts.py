"""Fit the sampled contexts to the source, by trying them: a file shows neither their size nor which have rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.interface.encoder import Encoder
from onnx_cachefix.interface.ports import Interface, Padding
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import CONTEXT_ROLES, Role
from onnx_cachefix.step.samples import Samples, is_setting
from onnx_cachefix.step.stepper import Rollout, Stepper, scores_behind
from onnx_cachefix.verification.plan import Plan

SIZES = (1, 1 / 3, 1 / 9, 1 / 27)
# A context that is too large saturates attention, and the model then magnifies every rounding error: up to 100 times
# in flan-t5-small at size 1, and less than once at 1/9, which is the size of its encoder's states.
NUDGE, ORDINARY_GAIN = 1e-3, 2
CALLS = 4


def fit_contexts(samples: Samples, step: Step, plan: Plan, encoder: Encoder | None = None) -> Samples:
    """Return the samples with contexts that the source takes as ordinary: its encoder's, where that is known."""
    if not (contexts := step.with_roles([Role.CONTEXT])):
        return samples
    trial = _Sensitivity(step, plan)
    shared = {each.name for each in contexts if each.name in samples.by_row and trial.crosses_rows(samples, each.name)}
    tables = samples.tables | {name: samples.tables[name][: step.rows] for name in shared}
    samples = replace(samples, tables=tables, by_row=samples.by_row - shared)
    scaled = [each.name for each in contexts if each.value.dtype in FLOATS and not is_setting(each, step)]
    if encoder and (encoded := encoder.context_among(contexts)):
        rows, length, _ = samples.tables[encoded.name].shape
        states = encoder.encode(encoder.sample(rows, seed=0))
        samples = _changed(samples, {encoded.name: states[:, np.arange(length) % states.shape[1]]})
        scaled.remove(encoded.name)
    tried = []
    for size in SIZES if scaled else ():
        sized = _changed(samples, {name: samples.tables[name] * np.float32(size) for name in scaled})
        if (gain := trial.gain(sized, scaled)) <= ORDINARY_GAIN:
            return sized
        tried.append((gain, sized))
    # The source is noisy for another reason, such as quantised activations.
    least = min((gain for gain, _ in tried), default=0)
    return next((sized for gain, sized in tried if gain <= 2 * least), samples)


def without_context_padding(samples: Samples, step: Step) -> Samples:
    masks = step.with_roles([Role.CONTEXT_MASK])
    return _changed(samples, {m.name: m.encode(np.ones(samples.tables[m.name].shape, bool)) for m in masks})


def as_fixed_context(arrays: Mapping[str, Array], step: Step, fixed: Interface) -> dict[str, Array]:
    """Return the source's context as the fixed file takes it. A runtime has one, and a mask, under its own names."""
    if fixed.padding is not Padding.NONE:
        return {each.name: arrays[each.name] for each in fixed.with_roles(CONTEXT_ROLES)}
    states = arrays[step.with_roles([Role.CONTEXT])[0].name]
    seen = np.ones(states.shape[:2], bool)
    for mask in step.with_roles([Role.CONTEXT_MASK]):
        seen &= ((arrays[mask.name] == 0) == mask.is_additive).reshape(len(seen), -1)
    return {each.name: states if each.role is Role.CONTEXT else seen for each in fixed.with_roles(CONTEXT_ROLES)}


def _changed(samples: Samples, tables: Mapping[str, Array]) -> Samples:
    return replace(samples, tables={**samples.tables, **tables})


class _Sensitivity:
    def __init__(self, step: Step, plan: Plan) -> None:
        self._step, self._stepper, self._first_rows = step, Stepper(step), range(0, plan.rows, step.rows)
        self._positions = plan.dense[: CALLS * step.count]
        # The scores behind an argmax come after the outputs.
        self._index = len(step.outputs) if 0 in scores_behind(step.outputs) else 0

    def _logits(self, samples: Samples, first_row: int, positions: Sequence[int]) -> Array:
        """Return them as [calls, ...], with zeros where they are not finite."""
        calls = self._stepper.outputs(samples, Rollout.of(self._step, positions, first_row))
        found = [outputs[self._index] for _, outputs in calls]
        finite: Array = np.nan_to_num(np.stack(found).astype(np.float64), posinf=0, neginf=0)
        return finite

    def crosses_rows(self, samples: Samples, name: str) -> bool:
        """Whether one index of the input's first axis reaches another row, so that this axis is not the rows'."""
        if self._step.rows == 1 or (before := self._logits(samples, 0, [0])[0]).shape[:1] != (self._step.rows,):
            return False
        for row in (0, 1):
            table = samples.tables[name].copy()
            table[row] = 1 - table[row] if table.dtype.kind != "f" else table[row] / 2
            after = self._logits(_changed(samples, {name: table}), 0, [0])[0]
            if not np.allclose(after[1 - row], before[1 - row], 0, 1e-5 * before.std()):
                return True
        return False

    def gain(self, samples: Samples, names: list[str]) -> float:
        """Return how many times the logits magnify a small relative error in the named contexts, at worst."""
        rng, tables = np.random.default_rng(0), samples.tables
        nudged = {name: tables[name] * (1 + NUDGE * rng.standard_normal(tables[name].shape)) for name in names}
        exact, moved = (
            np.stack([call.ravel() for row in self._first_rows for call in self._logits(each, row, self._positions)])
            for each in (samples, _changed(samples, nudged))
        )
        return float(np.max((moved - exact).std(axis=1) / np.maximum(exact.std(axis=1), 1e-30))) / NUDGE
