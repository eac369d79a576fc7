"""The stepper feeds states back within a rollout and never across two, and a witness judges what it saw."""

import numpy as np
import pytest
from support import FIXTURES, LLAMA

from onnx_cachefix import CannotVerifyError, UnfixableError, VerificationError
from onnx_cachefix.frontends.source import Hints
from onnx_cachefix.frontends.table import recover
from onnx_cachefix.frontends.witness import Observation, Trial
from onnx_cachefix.graph.read import read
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
