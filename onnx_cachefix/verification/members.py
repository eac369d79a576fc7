"""What is common to the checks of the graphs that come along with a decoder."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import FLOAT16, HALF, Array
from onnx_cachefix.run.backends import Backend
from onnx_cachefix.run.choice import blame_machine
from onnx_cachefix.run.purposes import Purpose
from onnx_cachefix.verification.arithmetic import imitate, round_activations, rounds_activations
from onnx_cachefix.verification.rotated import spell_integer_products
from onnx_cachefix.verification.tolerance import EXACT, NARROW_ARITHMETIC, NOISE_MARGIN, ROUNDED, Tolerance, failure

# Runs a model in float32 and returns its error, or fails past the tolerance. The text says how it was run.
Compare = Callable[[Tolerance, Model, str], float]


def check_widened(source: Model, written: Model, compare: Compare) -> Tolerance:
    """Check in float32 a graph whose own arithmetic rounds, and return the tolerance for it as it is. Edits it."""
    halves, own = ({each.dtype for each in side.weights()}.intersection(HALF) for side in (written, source))
    tolerance = ROUNDED if FLOAT16 in halves - own else EXACT
    is_packed = any("Quantize" in node.op_type or "NBits" in node.op_type for node in upstream(written.outputs))
    if not (halves or is_packed or written.outputs[0].dtype in HALF):
        return tolerance
    if tolerance is ROUNDED:
        imitate(written, FLOAT16)
    whole = _copy(written)
    spell_integer_products(whole, rounds_inputs=False)
    compare(tolerance, whole, "in float32")
    if not rounds_activations(written):
        return NARROW_ARITHMETIC
    spell_integer_products(written, rounds_inputs=True)
    round_activations(written)
    noise = compare(replace(NARROW_ARITHMETIC, limit=1.0), written, "with 8-bit activations")
    return replace(NARROW_ARITHMETIC, limit=max(NARROW_ARITHMETIC.limit, NOISE_MARGIN * noise))


def _copy(model: Model) -> Model:
    copies = build.clone(upstream(model.outputs), {})
    return replace(model, outputs=tuple(copies.get(value, value) for value in model.outputs))


def within(tolerance: Tolerance, found: Array, wanted: Array, who: str, when: str) -> float:
    """Return the error, unless it is past the limit. An export itself may leave its padding undefined."""
    defined = ~np.isnan(wanted)
    is_comparable = found.shape == wanted.shape and defined.any()
    error = tolerance.error(found[defined], wanted[defined]) if is_comparable else np.inf
    if error > tolerance.limit:
        raise failure(f"{who} is off by {error:.2g} standard deviations {when} (the limit is {tolerance.limit:.2g})")
    return error


@contextlib.contextmanager
def running(purpose: Purpose, backend: Backend) -> Iterator[None]:
    try:
        yield
    except EvaluationError as problem:
        blame_machine(backend, str(problem))
        raise failure(f"its {purpose.noun} does not run: {problem}") from problem
