"""Verify a fixed file: against the oracle, and then against every witness that no state was left frozen."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import onnx_ir as ir

from onnx_cachefix.errors import CannotVerifyError
from onnx_cachefix.graph.ort import VERSION, ort, version_tuple
from onnx_cachefix.report.schema import Check, Verification
from onnx_cachefix.report.text import BFLOAT16_NOTE
from onnx_cachefix.run import memory
from onnx_cachefix.run.choice import Choice, require_support
from onnx_cachefix.run.interface import Interface
from onnx_cachefix.step.accounting import refusal
from onnx_cachefix.verification.compare import Comparison, require_same_interface
from onnx_cachefix.verification.loss import add_loss
from onnx_cachefix.verification.oracle import Expected, run_oracle
from onnx_cachefix.verification.plan import Plan, make_plan
from onnx_cachefix.verification.reference import Reference, check_reference
from onnx_cachefix.verification.rounded import round_like
from onnx_cachefix.verification.subject import Subject
from onnx_cachefix.verification.tolerance import Tolerance, strictest
from onnx_cachefix.verification.unpacked import packed_matrices

NO_EVIDENCE = (
    "other frozen state cannot be ruled out, since the file has no complete list of the buffers that the model "
    "changes: save the model's own logits with numpy.savez(FILE, tokens=..., logits=...), and pass --reference FILE"
)


def require_memory(subject: Subject, fixed_weights: Sequence[ir.TensorProtocol]) -> None:
    needed = max(memory.streamed_bytes(weights, subject.state_bytes) for weights in (subject.weights, fixed_weights))
    if needed > (available := memory.available_bytes()):
        raise CannotVerifyError(
            f"Verifying needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is free. "
            "Run `onnx-cachefix verify` on a larger machine. Fixing with --no-verify works on this one."
        )


def require_runtime(minimum: str | None) -> None:
    if minimum is not None and version_tuple(minimum) > VERSION:
        raise CannotVerifyError(
            f"The fixed file needs onnxruntime {minimum}, and {ort.__version__} is installed. "
            "Upgrade it, or fix with --no-verify."
        )


def verify(
    subject: Subject, fixed: Interface, choice: Choice, reference: Reference | None, unrounded: Callable[[], Interface]
) -> Verification:
    """What was checked. `unrounded` makes the default target's model, which stands in for a quantised one's weights."""
    require_same_interface(subject, fixed)
    if not choice.backend.is_host:
        require_support(choice.backend, fixed)
    plan = make_plan(subject, fixed)
    expected = run_oracle(subject, plan, partial(round_like, fixed.model), is_plain=fixed.mask is not None)
    tolerance = strictest(subject, fixed, expected)
    frozen = tolerance.worst(expected.frozen, expected)
    if frozen <= tolerance.limit and len(plan.dense) > subject.step.count:
        raise CannotVerifyError(
            f"The frozen source is within the tolerance too (off by {frozen:.2g}), so the check would prove nothing. "
            "Fixing with --no-verify writes the file unchecked."
        )
    has_prompt_evidence = _prompt_witness(subject, fixed, expected, tolerance)

    comparison = Comparison(subject, plan, expected)
    choice, (checks, edges) = choice.attempt(lambda tried: (tried, comparison.checks(fixed, tried.backend, tolerance)))
    is_quantised = fixed.metadata.quantized_to is not None and bool(packed_matrices(fixed.model))
    reached = reference and check_reference(reference, subject, unrounded() if is_quantised else fixed, tolerance)
    witnesses = {
        "reference": reached,
        "signature": subject.source.has_signature_evidence,
        "prompt": has_prompt_evidence,
    }
    found = Verification(
        provider=choice.backend.name,
        evidence=next((name for name, holds in witnesses.items() if holds), "none"),
        positions=_ranges([plan.dense, *plan.jumps]),
        batch_sizes=sorted({len(scenario.calls[0].rows) for scenario in plan.scenarios}),
        sequence_lengths=sorted({call.rows.shape[1] for scenario in plan.scenarios for call in scenario.calls}),
        cache_lengths=_cache_lengths(fixed, plan),
        frozen_error=min(frozen, 1e30),
        checks=checks,
        notes=[*_machine_notes(fixed, choice, checks), *_source_notes(subject, fixed, expected, edges, reached or 0)],
        loss=None,
    )
    if is_quantised:
        add_loss(found, unrounded(), fixed, subject.vocabulary)
    return found


def _prompt_witness(subject: Subject, fixed: Interface, expected: Expected, tolerance: Tolerance) -> bool:
    """Whether the untouched source takes several tokens in one call, which the fixed file is then given one by one.

    Refuses if the two differ. With a fixed number of tokens, the source's first call is the oracle's.
    """
    if (error := tolerance.worst(expected.prompt, expected)) > tolerance.limit:
        raise refusal(
            f"Given several tokens in one call, the source is off by {error:.2g} standard deviations from itself given "
            "them one by one, so they meet in a way that no state holds"
        )
    return fixed.sequence_length in (None, 1) and (bool(expected.prompt) or subject.step.count > 1)


def _cache_lengths(fixed: Interface, plan: Plan) -> list[int]:
    if fixed.grows or not any(fixed.has_slots(past) for past, _ in fixed.states):
        return []
    return sorted({fixed.cache_length or each.length for each in plan.scenarios})


def _machine_notes(fixed: Interface, choice: Choice, checks: Sequence[Check]) -> Iterator[str]:
    if choice.note:
        yield choice.note
    if "GroupQueryAttention" in checks[-1]["arithmetic_on_cpu"] and fixed.precision == ir.DataType.FLOAT:
        yield "GroupQueryAttention has no float32 kernel on this GPU: add --dtype float16"
    if checks[-1]["widened"] and fixed.precision == ir.DataType.BFLOAT16:
        yield BFLOAT16_NOTE
        yield "it was cast to float32 for the check: `verify` on a CUDA card checks it in bfloat16"
    elif checks[-1]["streamed"]:
        yield "memory was too short to load the file in the ordinary way, so its weights were streamed"


def _source_notes(
    subject: Subject, fixed: Interface, expected: Expected, edges: Sequence[int], reached: int
) -> Iterator[str]:
    if subject.quantised_by:
        yield f"{subject.quantised_by} rounds activations, so agreement is approximate and has its own tolerance"
    if reached:
        yield f"positions 0-{reached - 1} were compared with the reference"
    if subject.length is not None and fixed.cache_length is None and reached <= subject.length:
        yield f"the source cannot go past position {subject.length - 1}, so later ones were not compared"
    if expected.avoided:
        yield f"the source gives NaN in calls with these token ids, so they were left out: {list(expected.avoided)}"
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
