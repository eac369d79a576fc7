"""The stepper feeds states back within a rollout and never across two, and a witness judges what it saw."""

import itertools

import numpy as np
import pytest
from support import FIXTURES, LLAMA

from onnx_cachefix import CannotVerifyError, UnfixableError, VerificationError
from onnx_cachefix.frontends.source import Hints
from onnx_cachefix.frontends.table import recover
from onnx_cachefix.frontends.witness import Observation, Trial
from onnx_cachefix.graph import build
from onnx_cachefix.graph.read import read
from onnx_cachefix.graph.tensors import FLOAT, INT64
from onnx_cachefix.step.abreast import abreast
from onnx_cachefix.step.function import State, Step
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.step.stepper import Part, Rollout, Stepper

GROWING = FIXTURES / "forms" / "growing-bloom" / "model.onnx"
GIVEN = FIXTURES / "state" / "own-static-cache-inputs" / "model.onnx"


def source_of(path):
    return recover(read(path), Hints())


def test_a_rollout_remembers_its_own_calls_alone():
    step = source_of(LLAMA.model).step
    stepper, samples, last = Stepper(step), Samples.draw(step, 1), Part(0, 0, 3)
    rollout = Rollout.of(step, range(4))

    stepped = stepper.parts(samples, rollout)[last]

    assert np.array_equal(stepper.parts(samples, rollout)[last], stepped)
    assert np.abs(stepper.parts(samples, Rollout.of(step, [3]))[last] - stepped).max() > 0.1 * stepped.std()
    assert 0 < np.abs(stepper.parts(samples, rollout._replace(nudge=1.001))[last] - stepped).max() < 0.1 * stepped.std()


def test_rollouts_side_by_side_give_what_they_give_in_turn(monkeypatch):
    step = source_of(LLAMA.model).step
    samples = Samples.draw(step, 3 * step.rows)
    rollouts = [Rollout.of(step, range(9 - 3 * index), index * step.rows) for index in range(3)]
    each, widths = Stepper(step)._region(step).call_bytes, []
    monkeypatch.setattr("onnx_cachefix.step.stepper.abreast", lambda own, n: widths.append(n) or abreast(own, n))

    alone, *others = (Stepper(step, spare_bytes=n).parts(samples, *rollouts) for n in (each - 1, each, 9 * each))

    assert widths == [1, 2, 3]
    for found in others:
        assert list(found) == list(alone) and all(np.array_equal(found[part], alone[part]) for part in alone)


def test_a_failure_stops_the_iterators_beside_it():
    with pytest.raises(ZeroDivisionError):
        abreast([itertools.count(), (1 / n for n in (1, 0))], 2)


@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_state_is_overwritten_only_if_nothing_else_reads_it(is_read_later):
    past = build.variable(FLOAT, [2], "past")
    written = build.op("ScatterND", past, build.literal([[0]], INT64), build.literal([5], FLOAT))
    result = build.op("Sub", written, past if is_read_later else build.literal(1, FLOAT))
    step, given = Step((), (result,), {"": 18}, (State.fed_back(past, written),)), np.ones(2, np.float32)

    found, following = step.whole(step.outputs)(given)

    assert (found.tolist(), following.tolist(), following is given) == ([4, 0], [5, 1], not is_read_later)


def test_a_growing_source_gives_the_same_in_calls_of_any_size():
    source = source_of(GROWING)
    stepper, samples = source.witnesses[0].stepper, Samples.draw(source.step, 2)

    whole, chunks = (
        stepper.parts(samples, Rollout(range(1, 2), calls)) for calls in ([range(300)], [range(200), range(200, 300)])
    )

    assert len(whole) == 300 - len(samples.padding) and whole.keys() == chunks.keys()
    assert all(np.allclose(whole[part], chunks[part], 0, 2e-3 * whole[part].std()) for part in whole)


def judge(path, index, error):
    """What a witness of the source makes of seeing numbers that are off by `error`, where the limit is 0.5."""
    source, part = source_of(path), Part(0, 0, 1)
    trial = Trial(source.step, Samples.draw(source.step, 1), 1, range(4), [3])
    found = Observation(trial, {part: np.full(2, error)}, {part: np.zeros(2)}, error, 0.5)
    return source.witnesses[index].judge(found, is_fed_singly=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("path", "index", "error", "complaint", "words"),
    [
        (LLAMA.model, 0, 0.01, VerificationError, "does not give its own first step"),
        (LLAMA.model, 1, 0.01, CannotVerifyError, "The frozen source is within the tolerance too"),
        (GROWING, 0, 1.0, UnfixableError, "Stepped with its own past"),
        (GROWING, 1, 1.0, UnfixableError, "Given a whole text"),
        (GROWING, -1, 0.01, CannotVerifyError, "A model with no memory is within the tolerance too"),
    ],
)
def test_a_witness_complains_of_what_it_does_not_expect(path, index, error, complaint, words):
    with pytest.raises(complaint, match=words):
        judge(path, index, error)


def test_a_witness_with_no_complaint_only_withholds_its_evidence():
    assert [judge(GIVEN, 0, error) for error in (0.01, 1.0)] == ["source", None]
