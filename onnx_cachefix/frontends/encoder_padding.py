"""Measure what an encoder's mask means, and find in its graph which of its states are padding."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.frontends.encoder_lengths import first_run
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import kind, made_by, read_by, upstream
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import FLOAT, FLOATS, INDEX_TYPES, INT64, Array
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.operators.table import TABLE
from onnx_cachefix.run.encoder import Encoder, Evaluate
from onnx_cachefix.run.encoder_mask import Marking
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.step.samples import Samples

# Padding keeps less than this share of its effect. Convolutions and norms over the length let some through.
LEAK = 0.25
# The share of a trial's input that is shown.
SHOWN = 1 / 4
# A length that is rounded down makes padding of the last states, even if the input has none.
NEARLY_ALL = 3 / 4
# Each trial: a factor on the length, the share left unchanged beside what is shown, and whether the padding is first.
# The later ones are for wide convolutions, for local attention, and for causal attention.
TRIALS = ((1, 1 / 8, False), (8, 1 / 4, False), (1, 0, False), (1, 0, True))


def readings(encoder: Encoder) -> list[Encoder]:
    """Return the encoder with each meaning that its mask's type and shape allow, the most usual first."""
    if encoder.mask is None:
        return [encoder]
    is_float, sizes = encoder.mask.dtype in FLOATS, declared_shape(encoder.mask)[1:]
    if sizes in ([], [1]):
        markings = [Marking.LENGTHS, *[Marking.SHARES] * is_float]
    else:
        markings = [Marking.ONES, Marking.ZEROS, *[Marking.ADDITIVE] * is_float]
    axes = encoder.free_axes or range(1, len(declared_shape(encoder.data)))
    axes = [axis for axis in axes if [encoder.pinned(axis)] == sizes[-1:]] or axes
    stated = [None if axis == [*encoder.free_axes, 1][0] else axis for axis in axes]
    return [encoder.with_traits(marking=marking, axis=axis) for axis in stated for marking in markings]


def with_measured_mask(encoder: Encoder) -> Encoder:
    """Return the encoder with what its mask means, and with an output for its states' padding if that differs."""
    if encoder.mask is None:
        return encoder
    evaluate = encoder.widened()
    for trial, reading in product(TRIALS, readings(encoder)):
        with contextlib.suppress(EvaluationError):
            if (hidden := _hidden_effect(reading, evaluate, *trial)) is not None:
                return _with_states_mask(reading, evaluate, is_tight=not hidden.any())
    raise refusal(
        f"The encoder's input '{encoder.mask.name}' is neither a padding mask nor lengths: no reading of it keeps "
        "padding from the other elements",
        "Export the encoder with a mask that is 1 for each element, or run it yourself and drop --encoder",
    )


def unusual_masks(step: Step, context: Input) -> list[Input]:
    """Return a decoder's masks if, as we fill them in, they do not hide the padding of the context."""
    feeds = dict(zip(step.inputs, Samples.draw(step, step.rows, unpadded=True).feeds(step, 0, 0), strict=True))
    states, length = feeds[context], feeds[context].shape[1]
    if not (masks := [each for each in step.with_roles([Role.CONTEXT_MASK]) if feeds[each].shape[-1] == length]):
        return []
    region, (kept,) = step.whole(step.outputs[:1]), _leading([max(SHOWN, 1 / length)], length)

    def effect(shown: Array) -> float:
        given = feeds | {each: each.encode(np.broadcast_to(shown, feeds[each].shape)) for each in masks}
        first, second = (
            region(*(given | {context: each}).values(), *(state.blank() for state in step.states))[0]
            for each in (states, np.where(kept[:, None], states, -states))
        )
        return float(np.abs(np.subtract(first, second, where=first != second, out=np.zeros(first.shape))).mean())

    return masks if effect(kept) > LEAK * effect(np.ones(length, bool)) else []


def _hidden_effect(encoder: Encoder, evaluate: Evaluate, factor: int, gap: float, is_mirrored: bool) -> Array | None:
    """Return how each state changes with the padding, or None unless the mask takes away that padding's effect."""
    if is_mirrored and encoder.traits.marking.counts:
        return None
    (data, _), axis = encoder.sample(2, 0, factor * encoder.traits.length), encoder.time_axis
    order = np.s_[:: -1 if is_mirrored else 1]
    kept = _leading([SHOWN + gap], data.shape[axis])[0, order]
    np.moveaxis(data[1], axis - 1, 0)[kept] = np.moveaxis(data[0], axis - 1, 0)[kept]
    data = np.concatenate([data, data])
    shown = _leading([1, 1, SHOWN, SHOWN], encoder.mask_length(data))[:, order]
    states = encoder.encode([data, encoder.mask_for(shown)], evaluate)
    free, hidden = (np.abs(pair[0] - pair[1]).mean(-1)[order] for pair in (states[:2], states[2:]))
    watched = np.s_[: max(1, int(len(free) * SHOWN))]
    return hidden if hidden[watched].mean() < LEAK * free[watched].mean() else None


def _leading(shares: Sequence[float], length: int) -> Array:
    return np.asarray(np.arange(length) < np.rint(np.multiply(shares, length))[:, None])


def _with_states_mask(encoder: Encoder, evaluate: Evaluate, *, is_tight: bool) -> Encoder:
    """Return the encoder with the mask that it computes for its states, to return it or to attend at their rate."""
    mask, lengths = encoder.model.inputs[1], [usual := encoder.traits.length]
    with contextlib.suppress(EvaluationError):
        lengths += [first_run(encoder, [usual + 1, 2 * usual, usual - 1], evaluate)[0]] if encoder.free_axes else []
    of_mask = encoder.computed_from([mask]) - encoder.computed_from([encoder.data])
    inner = (v for v in made_by(n for n in upstream([encoder.states]) if kind(n) in TABLE) if v.name and v in of_mask)
    returned = [_as_mask(value, encoder) for value in encoder.dropped if value in of_mask]
    values = list(dict.fromkeys([mask, *inner, *returned]))
    trials = [_Paddings(encoder, values, length) for length in lengths]
    found = {value: mark for value, mark in trials[0].marks.items() if trials[-1].marks.get(value) == mark}
    # Of a chain of such values, the last is what the encoder goes by.
    earlier = set(read_by(upstream(found)))
    last = [value for value in returned if value in found] or [value for value in found if value not in earlier]

    def is_final(value: ir.Value) -> bool:
        return all(np.array_equal(trial.shown[value], trial.shown[other]) for trial in trials for other in last)

    is_usual = encoder.traits.marking is Marking.ONES and len(declared_shape(mask)) == 2
    if is_usual and mask in found and is_final(mask):
        return encoder
    encoder, sizes = encoder.with_traits(shares_mask=False), op("Shape", encoder.states)
    if last and is_final(last[0]):
        shown = op("Equal", op("Cast", last[0], to=FLOAT.value), build.literal(found[last[0]], FLOAT))
        shown = op("Reshape", shown, op("Concat", op("Slice", sizes, [0], [1]), [-1], axis=0))
    elif is_tight and _keeps_its_count(encoder, evaluate, trials[0].count):
        # A fixed number of queries has read the input, and none of them is padding.
        shown = op("Expand", np.array(True), op("Slice", sizes, [0], [2]))
    else:
        return encoder
    outputs = (encoder.states, build.typed(shown, ir.DataType.BOOL, None))
    return Encoder(replace(encoder.model, outputs=outputs))


def _keeps_its_count(encoder: Encoder, evaluate: Evaluate, count: int) -> bool:
    """Return whether an input of half the usual length gives as many states."""
    with contextlib.suppress(EvaluationError):
        states = encoder.encode(encoder.sample(1, 0, encoder.traits.length // 2), evaluate)
        return bool(encoder.free_axes) and states.shape[1] == count
    return False


def _as_mask(output: ir.Value, encoder: Encoder) -> ir.Value:
    """Return the mask that an output stands for, if it may be lengths, or else the output."""
    if len(declared_shape(output)) != 1 or output.dtype not in INDEX_TYPES:
        return output
    places = op("Range", 0, op("Gather", op("Shape", encoder.states), 1), 1)
    return op("Less", places, op("Reshape", build.cast(output, INT64), [-1, 1]))


class _Paddings:
    """Those of some values that have a number for each state, and follow ever more padding at the input's end."""

    def __init__(self, encoder: Encoder, values: Sequence[ir.Value], length: int) -> None:
        data = encoder.sample(1, 0, length)[0]
        size = encoder.mask_length(data)
        shares = [1, 1 - 1 / size, 1 - 2 / size, 1 - 3 / size, SHOWN]
        inputs = [data.repeat(len(shares), 0), encoder.mask_for(_leading(sorted(shares)[::-1], size))]
        rows = encoder.pinned(0) or 1
        states, *sizes = encoder.widened([encoder.states, *(op("Size", each) for each in values)])(
            *(each[[0] * rows] for each in inputs)
        )
        self.count: int = states.shape[1]
        # For each value: the number that marks a state as no padding, and which states have it.
        self.marks: dict[ir.Value, float] = {}
        self.shown: dict[ir.Value, Array] = {}
        fitting = [value for value, size in zip(values, sizes, strict=True) if size == rows * self.count]
        for value, numbers in self._rows(encoder, fitting, inputs):
            shown = numbers == numbers[0, 0]
            shrinks = shown[0].mean() > NEARLY_ALL and (shown[:-1] >= shown[1:]).all() and not shown[-1].all()
            if numbers.shape[1] == self.count and shown[:, 0].all() and shrinks:
                self.marks[value], self.shown[value] = float(numbers[0, 0]), shown

    @staticmethod
    def _rows(encoder: Encoder, values: list[ir.Value], inputs: list[Array]) -> Iterator[tuple[ir.Value, Array]]:
        region = encoder.widened(values)

        def by_row(*arrays: Array) -> list[Array]:
            return [np.resize(each, (len(arrays[0]), max(1, each.size // len(arrays[0])))) for each in region(*arrays)]

        return zip(values, encoder.run(inputs, by_row) if values else [], strict=True)
