"""Compare a fixed file with the oracle. One model is loaded at a time."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.errors import CannotVerifyError, VerificationError
from onnx_cachefix.graph.ort import VERSION, ort, version_tuple
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.report.schema import Check, Verification, type_name
from onnx_cachefix.report.text import BFLOAT16_NOTE
from onnx_cachefix.run import memory
from onnx_cachefix.run.backends import HOST, Backend
from onnx_cachefix.run.choice import Choice, blame_machine, require_loading, require_support
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import Engine, LoadError, NativeEngine, WidenedEngine
from onnx_cachefix.run.interface import Interface, open_fixed
from onnx_cachefix.verification.activations import keep_activations, round_activations, rounding_products
from onnx_cachefix.verification.far_edges import far_edges, misplaced_edges
from onnx_cachefix.verification.oracle import Place, Reference, by_token, consult
from onnx_cachefix.verification.plan import Scenario, Script, write_script
from onnx_cachefix.verification.rounded import round_like
from onnx_cachefix.verification.subject import Subject


@dataclass(frozen=True)
class Tolerance:
    """Errors are shares of the standard deviation of the oracle's output. A frozen cache is off by about 1."""

    metric: str
    limit: float
    # The share of a scenario's tokens that must be within the limit.
    quantile: float = 1.0

    def error(self, found: Array, expected: Array) -> float:
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.where(found == expected, 0, np.abs(found - expected)).astype(np.float64)
            gap = gaps.max(initial=0) if self.metric == "max" else np.sqrt(np.mean(gaps**2))
        spread = expected[np.isfinite(expected)].astype(np.float64).std() if expected.size > 1 else 1.0
        return float(gap / (spread or 1.0)) if np.isfinite(gap) else np.inf

    def worst(self, found: Mapping[Place, Array], reference: Reference) -> float:
        return max((self.error(part, reference.expected[place]) for place, part in found.items()), default=0.0)


EXACT = Tolerance("max", 2e-3)
# Weights that were rounded by --dtype.
ROUNDED = Tolerance("rms", 0.05)
# One flipped level of a quantised activation spreads through the later layers, by an amount that depends on the model.
# So the limit is this many times what such flips do to the source itself.
NOISE_MARGIN = 2
# Half-precision or 8-bit arithmetic can send a token to another expert. The widened check has seen every token already.
NARROW_ARITHMETIC = Tolerance("rms", 0.1, quantile=0.75)
# A model that 8-bit activations move further than this is as wrong as a frozen one.
MAX_NOISE = 1.0


def require_memory(subject: Subject, fixed_weights: Sequence[ir.TensorProtocol]) -> None:
    needed = max(memory.streamed_bytes(weights, subject.state_bytes) for weights in (subject.weights, fixed_weights))
    if needed > (available := memory.available_bytes()):
        raise CannotVerifyError(
            f"Verifying needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is free. "
            "Pass --no-verify, and run `onnx-cachefix verify` on a larger machine."
        )


def require_runtime(minimum: str | None) -> None:
    if minimum is not None and version_tuple(minimum) > VERSION:
        raise CannotVerifyError(
            f"The fixed file needs onnxruntime {minimum}, and {ort.__version__} is installed. "
            "Upgrade it, or pass --no-verify."
        )


def verify(subject: Subject, fixed: Interface, choice: Choice) -> Verification:
    if not choice.backend.is_host:
        require_support(choice.backend, fixed)
    script = write_script(subject, fixed)
    # A runtime that pads would feed such a token itself.
    reference = consult(subject, script, partial(round_like, fixed.model), may_avoid=fixed.mask is None)
    tolerance = ROUNDED if fixed.metadata.converted_to == "float16" else EXACT
    if subject.quantised_by:
        tolerance = replace(
            ROUNDED, limit=max(ROUNDED.limit, NOISE_MARGIN * ROUNDED.worst(reference.nudged, reference))
        )
    frozen = tolerance.worst(reference.frozen, reference)
    if frozen <= tolerance.limit and len(script.dense) > subject.tokens:
        raise CannotVerifyError(
            f"The frozen source is within the tolerance too (off by {frozen:.2g}), so the check would prove nothing. "
            "Pass --no-verify to write the file unchecked."
        )

    choice, (checks, edges) = choice.attempt(
        lambda tried: (tried, _checks(subject, fixed, tried.backend, script, reference, tolerance))
    )
    return Verification(
        provider=choice.backend.name,
        positions=_ranges([script.dense, *script.jumps]),
        batch_sizes=sorted({len(scenario.calls[0].rows) for scenario in script.scenarios}),
        sequence_lengths=sorted({call.rows.shape[1] for scenario in script.scenarios for call in scenario.calls}),
        cache_lengths=[] if fixed.grows else sorted({fixed.cache_length or each.length for each in script.scenarios}),
        frozen_error=min(frozen, 1e30),
        checks=checks,
        notes=list(_notes(subject, fixed, choice, checks, edges, reference.avoided)),
        loss=None,
    )


def _checks(
    subject: Subject, fixed: Interface, backend: Backend, script: Script, reference: Reference, tolerance: Tolerance
) -> tuple[list[Check], list[int]]:
    """A file whose own arithmetic rounds is checked twice: strictly when widened, and then as it is."""
    rounds = fixed.precision != ir.DataType.FLOAT or subject.dequantises_weights
    adds_rounding = not subject.quantised_by and bool(rounding_products(fixed.model))
    if adds_rounding:
        keep_activations(fixed.model)
        rounds = True
    fits = memory.loaded_bytes(fixed.model.weights(), subject.state_bytes) <= memory.available_bytes()
    runs_natively = (fits or not backend.is_host) and fixed.precision not in backend.missing_types
    results = [_check(subject, fixed, None, script, reference, tolerance)] if rounds or not runs_natively else []
    if runs_natively:
        noise = _activation_noise(subject, fixed, script, reference) if adds_rounding else 0.0
        narrow = replace(NARROW_ARITHMETIC, limit=max(NARROW_ARITHMETIC.limit, tolerance.limit, NOISE_MARGIN * noise))
        results.append(_check(subject, fixed, backend, script, reference, narrow if rounds else tolerance))
    return [check for check, _ in results], [edge for _, edges in results for edge in edges]


def _activation_noise(subject: Subject, fixed: Interface, script: Script, reference: Reference) -> float:
    """Return the error that 8-bit activations alone give a file which has passed the strict check without them."""
    rounding = open_fixed(fixed.model.path)
    round_activations(rounding.model)
    check, _ = _check(subject, rounding, None, script, reference, replace(NARROW_ARITHMETIC, limit=MAX_NOISE))
    return check["error"]


def _notes(
    subject: Subject,
    fixed: Interface,
    choice: Choice,
    checks: Sequence[Check],
    edges: Sequence[int],
    avoided: Sequence[int],
) -> Iterator[str]:
    if choice.note:
        yield choice.note
    if "GroupQueryAttention" in checks[-1]["arithmetic_on_cpu"] and fixed.precision == ir.DataType.FLOAT:
        yield "GroupQueryAttention has no float32 kernel on this GPU: add --dtype float16"
    if subject.quantised_by:
        yield f"{subject.quantised_by} rounds activations, so agreement is approximate and has its own tolerance"
    if checks[-1]["widened"] and fixed.precision == ir.DataType.BFLOAT16:
        yield BFLOAT16_NOTE
        yield "it was checked widened to float32: use `verify --provider cuda` for the file as it is"
    elif checks[-1]["streamed"]:
        yield "memory was too short to load the file in the ordinary way, so its weights were streamed"
    if subject.length is not None and fixed.cache_length is None:
        yield f"the source cannot go past position {subject.length - 1}, so later ones were not compared"
    if avoided:
        yield f"the source itself gives NaN in calls with these token ids, so they were left out: {list(avoided)}"
    for edge in edges:
        yield f"the window's edge at {edge} was checked against the source's mask alone"


def _ranges(parts: Sequence[range]) -> list[list[int]]:
    merged: list[list[int]] = []
    for part in parts:
        if merged and merged[-1][1] + 1 == part.start:
            merged[-1][1] = part[-1]
        else:
            merged.append([part.start, part[-1]])
    return merged


def _check(
    subject: Subject,
    fixed: Interface,
    backend: Backend | None,
    script: Script,
    reference: Reference,
    tolerance: Tolerance,
) -> tuple[Check, list[int]]:
    """Without a backend, the file runs widened. Also returns the far edges that were checked."""
    gc.collect()  # the previous model's session
    precision = "float32" if backend is None else type_name(fixed.precision)
    runner = backend or HOST
    where, worst = f"in {precision} on {runner.name}", 0.0
    try:
        engine = WidenedEngine(fixed) if backend is None else NativeEngine(fixed, backend)
        for done, scenario in enumerate(script.scenarios):
            progress.advance(f"Checking {where}", done / len(script.scenarios))
            errors = sorted(_errors(fixed, engine, scenario, reference, tolerance))
            error, (_, _, position) = errors[
                -1 if errors[-1][0] == np.inf else round((len(errors) - 1) * tolerance.quantile)
            ]
            if error > tolerance.limit:
                size = "gives NaN or infinity" if error == np.inf else f"is off by {error:.2g} standard deviations"
                raise _failed(
                    f"{where} it {size} at position {position} ({scenario.name}; the limit is {tolerance.limit:.2g})"
                )
            worst = max(worst, error)
        edges = far_edges(subject, fixed) if tolerance.quantile == 1 else []
        for edge in misplaced_edges(subject, fixed, engine, edges, int(reference.token_table[0, 0])):
            raise _failed(f"{where} its window does not end at {edge} positions, as the source's mask does")
    except EvaluationError as error:
        blame_machine(runner, str(error))
        if isinstance(error, LoadError) and not runner.is_host:
            require_loading(runner, subject.path)
        raise _failed(f"it does not run {where}: {error}") from error
    check = Check(
        provider=runner.name,
        precision=precision,
        widened=backend is None and fixed.precision != ir.DataType.FLOAT,
        streamed=backend is None,
        metric=tolerance.metric,
        error=worst,
        tolerance=tolerance.limit,
        arithmetic_on_cpu=engine.arithmetic_on_cpu() if isinstance(engine, NativeEngine) and not runner.is_host else [],
    )
    return check, edges


def _errors(
    fixed: Interface, engine: Engine, scenario: Scenario, reference: Reference, tolerance: Tolerance
) -> Iterator[tuple[float, Place]]:
    noise = np.random.default_rng(1) if scenario.dirty else None
    conversation = Conversation(fixed, engine, len(scenario.calls[0].rows), scenario.length, noise)
    for call in scenario.calls:
        outputs = conversation.feed(reference.tokens(call.rows, call.positions), call.positions, call.is_token)
        found = list(by_token(outputs, call.rows, call.positions, call.is_token))
        compared = [(place, part) for place, part in found if place in reference.expected]
        if not any(place[0] == 0 for place, _ in compared):
            raise _failed(f"its logits do not have one row for each of {len(call.rows)} sequences ({scenario.name})")
        for place, part in compared:
            if part.shape != reference.expected[place].shape:
                name = fixed.results[place[0]].name
                raise _failed(
                    f"'{name}' has {part.size} values a token, and the source has {reference.expected[place].size}"
                )
            yield tolerance.error(part, reference.expected[place]), place


def _failed(detail: str) -> VerificationError:
    return VerificationError(
        f"Verification failed: {detail}. Do not use the fixed file. "
        "If onnx-cachefix made it from this source, please report that with the output of `onnx-cachefix inspect`."
    )
