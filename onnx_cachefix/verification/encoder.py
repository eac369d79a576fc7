"""Check the encoder that was written against its export."""

from dataclasses import replace

import numpy as np

from onnx_cachefix import progress
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import FLOAT16, HALF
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
    inputs = source.sample(2 if source.takes_tokens else 1, seed=2)
    if len(inputs) > 1:
        inputs[1][1:, inputs[1].shape[1] * 2 // 3 :] = 0
    oracle = read_encoder(source.model.path)
    round_like(replace(written.model, outputs=(written.states,)), oracle.model)

    def error_within(tolerance: Tolerance, encoder: Encoder, evaluate: Evaluate | None, where: str) -> float:
        found = encoder.encode(inputs, evaluate)
        error = tolerance.error(found, wanted) if found.shape == wanted.shape else np.inf
        if error > tolerance.limit:
            raise failure(
                f"{where} its encoder is off by {error:.2g} standard deviations (the limit is {tolerance.limit:.2g})"
            )
        return error

    halves, own = ({each.dtype for each in side.model.weights()}.intersection(HALF) for side in (written, source))
    tolerance = ROUNDED if FLOAT16 in halves - own else EXACT
    try:
        wanted = oracle.encode(inputs)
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
        error = error_within(tolerance, written, load_encoder(written, backend), f"on {backend.name}")
    except EvaluationError as problem:
        blame_machine(backend, str(problem))
        raise failure(f"its encoder does not run: {problem}") from problem
    return [f"the contexts came from the encoder, which is within {error:.1g} standard deviations of its export"]
