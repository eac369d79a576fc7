"""Check the encoder that was written against its export."""

from dataclasses import replace

import numpy as np

from onnx_cachefix import progress
from onnx_cachefix.frontends.encoder_lengths import first_run, long_lengths
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import FLOAT16, HALF, Array
from onnx_cachefix.run.backends import Backend
from onnx_cachefix.run.choice import blame_machine
from onnx_cachefix.run.encoder import Encoder, Evaluate, read_encoder
from onnx_cachefix.run.encoding import load_encoder
from onnx_cachefix.verification.arithmetic import overflow_inside, round_activations, rounding_products
from onnx_cachefix.verification.rounded import round_like
from onnx_cachefix.verification.tolerance import EXACT, NARROW_ARITHMETIC, NOISE_MARGIN, ROUNDED, Tolerance, failure


def check_encoder(source: Encoder | None, written: Encoder | None, backend: Backend) -> list[str]:
    """Return notes on what was compared. As with a decoder, one that rounds is checked widened and then as it is."""
    if source is None or written is None:
        return [] if written is None else ["the encoder was not checked: pass its export as --encoder"]
    progress.advance("Checking the encoder", 0)
    if source.mask is not None and replace(written.traits, length=0) != replace(source.traits, length=0):
        raise failure(f"its encoder does not record what '{source.mask.name}' means")
    oracle = Encoder(replace(read_encoder(source.model.path).model, metadata=source.model.metadata))
    round_like(replace(written.model, outputs=(written.states,)), oracle.model)

    def error_within(tolerance: Tolerance, encoder: Encoder, evaluate: Evaluate | None, where: str) -> float:
        evaluate, errors = evaluate or encoder.widened(), []
        for inputs, wanted in trials:
            # The export itself may leave its padding's states undefined.
            found, defined = encoder.encode(inputs, evaluate), ~np.isnan(wanted)
            is_comparable = found.shape == wanted.shape and defined.any()
            errors.append(error := tolerance.error(found[defined], wanted[defined]) if is_comparable else np.inf)
            if error > tolerance.limit:
                raise failure(
                    f"{where} its encoder is off by {error:.2g} standard deviations at {wanted.shape[1]} states "
                    f"(the limit is {tolerance.limit:.2g})"
                )
        return max(errors)

    halves, own = ({each.dtype for each in side.model.weights()}.intersection(HALF) for side in (written, source))
    tolerance = ROUNDED if FLOAT16 in halves - own else EXACT
    try:
        trials = _trials(oracle)
        if halves or any("Quantize" in n.op_type or "NBits" in n.op_type for n in upstream([written.states])):
            widened = read_encoder(written.model.path)
            if tolerance is ROUNDED:
                overflow_inside(widened.model)
            error_within(tolerance, widened, None, "in float32")
            tolerance = NARROW_ARITHMETIC
            if rounding_products(widened.model):
                round_activations(widened.model)
                noise = error_within(replace(tolerance, limit=1.0), widened, None, "with 8-bit activations")
                tolerance = replace(tolerance, limit=max(tolerance.limit, NOISE_MARGIN * noise))
        evaluate, padded = load_encoder(written, backend), trials[0][0]
        error = error_within(tolerance, written, evaluate, f"on {backend.name}")
        has_own_mask = len(source.results) > 1
        if has_own_mask and not np.array_equal(source.run(padded)[1:], written.run(padded, evaluate)[1:]):
            raise failure("its encoder marks other states as padding than its export does")
    except EvaluationError as problem:
        blame_machine(backend, str(problem))
        raise failure(f"its encoder does not run: {problem}") from problem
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
