"""Check the encoder that was written against its export."""

from dataclasses import replace

import numpy as np

from onnx_cachefix import progress
from onnx_cachefix.frontends.encoder_lengths import first_run, long_lengths
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.backends import Backend
from onnx_cachefix.run.encoder import Encoder, Evaluate, read_encoder
from onnx_cachefix.run.encoding import load_encoder
from onnx_cachefix.run.purposes import ENCODER
from onnx_cachefix.verification.members import check_widened, running, within
from onnx_cachefix.verification.rounded import round_like
from onnx_cachefix.verification.tolerance import Tolerance, failure


def check_encoder(source: Encoder | None, written: Encoder | None, backend: Backend) -> list[str]:
    """Return notes on what was compared. As with a decoder, one that rounds is checked widened and then as it is."""
    if source is None or written is None:
        return [] if written is None else ["the encoder was not checked: pass its export as --encoder"]
    progress.advance("Checking the encoder", 0)
    if source.mask is not None and replace(written.traits, length=0) != replace(source.traits, length=0):
        raise failure(f"its encoder does not record what '{source.mask.name}' means")
    oracle = Encoder(replace(read_encoder(source.model.path).model, metadata=source.model.metadata))
    round_like(replace(written.model, outputs=(written.states,)), oracle.model)

    def error_within(tolerance: Tolerance, model: Model, where: str, evaluate: Evaluate | None = None) -> float:
        encoder, errors = Encoder(model), []
        evaluate = evaluate or encoder.widened()
        for inputs, wanted in trials:
            found = encoder.encode(inputs, evaluate)
            errors.append(within(tolerance, found, wanted, f"{where} its encoder", f"at {wanted.shape[1]} states"))
        return max(errors)

    with running(ENCODER, backend):
        trials = _trials(oracle)
        tolerance = check_widened(source.model, read_encoder(written.model.path).model, error_within)
        evaluate, padded = load_encoder(written, backend), trials[0][0]
        error = error_within(tolerance, written.model, f"on {backend.name}", evaluate)
        has_own_mask = len(source.results) > 1
        if has_own_mask and not np.array_equal(source.run(padded)[1:], written.run(padded, evaluate)[1:]):
            raise failure("its encoder marks other states as padding than its export does")
    return [
        f"the contexts came from the encoder, which is within {error:.1g} standard deviations of its export at up to "
        f"{trials[-1][1].shape[1]:,} states"
    ]


def _trials(oracle: Encoder) -> list[tuple[list[Array], Array]]:
    """Return inputs with their states: short rows of which one is padded, and then a long row if it takes one."""
    inputs, evaluate = oracle.sample(2 if oracle.takes_tokens or oracle.mask else 1, seed=2), oracle.widened()
    if oracle.mask is not None:
        length = oracle.mask_length(inputs[0])
        inputs[1] = oracle.mask_for(np.arange(length) < np.array([[length], [length * 2 // 3]]))
    trials = [(inputs, oracle.encode(inputs, evaluate))]
    if lengths := long_lengths(oracle):
        _, inputs, (states,) = first_run(oracle, lengths, evaluate)
        trials.append((inputs, states))
    return trials
