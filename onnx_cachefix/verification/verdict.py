"""Verify a fixed file: against the oracle, and then against every witness that no state was left frozen."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnx_cachefix.analysis.program import Analysis
from onnx_cachefix.errors import CannotVerifyError, UsageError, VerificationError
from onnx_cachefix.frontends.witness import Observation
from onnx_cachefix.graph.tensors import BFLOAT16, FLOAT
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.options import Options, VerifyOptions, flag
from onnx_cachefix.run import ram
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.choice import Choice, choose_backend, require_runtime, require_support
from onnx_cachefix.run.metadata import NO_EVIDENCE
from onnx_cachefix.step.ops.op import PortKind
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.verification.compare import FROZEN_ERROR, Comparison, require_same_interface
from onnx_cachefix.verification.encoder import check_encoder
from onnx_cachefix.verification.evidence import is_fed_singly, strongest_evidence
from onnx_cachefix.verification.loss import add_loss
from onnx_cachefix.verification.oracle import Expected, run_oracle
from onnx_cachefix.verification.packed import packed_matrices
from onnx_cachefix.verification.plan import OTHER_ROWS, Plan, SourceFacts, facts_of, make_plan
from onnx_cachefix.verification.reference import check_reference, read_reference, reference_tolerance, replay
from onnx_cachefix.verification.rotated import rotated_matrices
from onnx_cachefix.verification.rounded import rounding_of
from onnx_cachefix.verification.schema import Check, Verification
from onnx_cachefix.verification.summary import BFLOAT16_NOTE
from onnx_cachefix.verification.tolerance import Disagreement, strictest
from onnx_cachefix.verification.vision_language import check_feeders
from onnx_cachefix.weights.calibrate import Replay
from onnx_cachefix.weights.texts import SampledCall

UNPROVEN = (
    "other frozen state cannot be ruled out, since the source neither lists the buffers that the model changes nor "
    "records a verification: save the model's own logits with numpy.savez(FILE, tokens=..., logits=...), and pass "
    "--reference FILE"
)
# The flags that change what the file computes, or how.
REWRITING = (
    "target",
    "dtype",
    "quantize",
    "tie_weights",
    "window_caches",
    "split_context",
    "per_row_positions",
    "last_token_logits",
    "prefill_length",
    "opset",
)
DECLARING = ("role", "assume_constant")


class Verifier:
    """Making one reads the reference and tries the provider, so that neither fails after the work is done."""

    def __init__(self, options: VerifyOptions) -> None:
        self._options = options
        self._reference = None if options.reference is None else read_reference(Path(options.reference))
        self._choice = choose_backend(options.provider, options.device)
        # The texts for the loss, where calibrating has sampled them.
        self.held_out: Sequence[SampledCall] = ()

    def require_machine(self, analysis: Analysis, fixed: Bundle) -> None:
        require_runtime(fixed, "The fixed file", "Upgrade it, or fix with --no-verify")
        facts = facts_of(analysis)
        pinned = sum(
            math.prod(dim for dim in declared_shape(port.past) if isinstance(dim, int)) for port in fixed.ports
        )
        # Unless its rows are pinned too, the file is run with several.
        state_bytes = max(facts.state_bytes, 4 * pinned * (1 if fixed.batch_size else len(OTHER_ROWS)))
        needed = max(ram.streamed_bytes(weights, state_bytes) for weights in (facts.weights, fixed.weights()))
        if needed > (available := ram.available_bytes()):
            raise CannotVerifyError(
                f"Verifying needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is free. "
                "Run `onnx-cachefix verify` on a larger machine. Fixing with --no-verify works on this one."
            )

    def replay(self, analysis: Analysis) -> Replay | None:
        """Return what runs a model on the reference's inputs, if there is a reference."""
        if self._reference is None:
            return None
        facts = facts_of(analysis)
        reference = replace(self._reference, by_row=Samples.draw(facts.step, facts.step.rows).by_row)
        return lambda model: (results for _, _, results in replay(reference, facts, model))

    def verify(self, analysis: Analysis, fixed: Bundle, unrounded: Callable[[], Bundle]) -> Verification:
        """What was checked. `unrounded` makes the model that stands in for a quantised one's weights."""
        choice = self._choice.attempt(partial(_supported, fixed))
        with advising(self._options, on_device=not choice.backend.is_host):
            return self._verify(analysis, fixed, unrounded, choice)

    def _verify(
        self, analysis: Analysis, fixed: Bundle, unrounded: Callable[[], Bundle], choice: Choice
    ) -> Verification:
        facts, reference = facts_of(analysis, fixed), self._reference
        require_same_interface(facts, fixed)
        plan = make_plan(facts, fixed)
        if facts.encoder and fixed.encoder is None and fixed.padding is not None:
            raise UsageError(f"'{fixed.model.path}' was written without an encoder. Drop --encoder.")
        every_file = replace(fixed.model, outputs=tuple(value for model in fixed.models for value in model.outputs))
        expected = run_oracle(facts, plan, fixed, rounding_of(every_file))
        tolerance = strictest(facts, fixed, expected)
        heard, singly = [], is_fed_singly(fixed)
        for witness, seen in expected.seen.items():
            error = tolerance.worst(seen, expected)
            heard.append(
                witness.judge(Observation(expected.trial, seen, expected.parts, error, tolerance.limit), singly)
            )
        lenient = reference_tolerance(facts, tolerance)
        # A reference is no evidence if a model with no memory would have passed it too.
        could_fail = reference and (not expected.frozen or lenient.worst(expected.frozen, expected) > lenient.limit)
        evidence = "reference" if could_fail else strongest_evidence(heard, facts.source, fixed, self._options)
        if tolerance.limit >= FROZEN_ERROR:
            raise CannotVerifyError(
                f"{facts.quantised_by} rounds so coarsely that the limit would be {tolerance.limit:.2g} standard "
                "deviations, which a frozen cache could pass too. Start from the model before it was quantised, and "
                "pass --quantize. Fixing with --no-verify writes the file unchecked."
            )

        comparison = Comparison(facts, plan, expected)
        choice, (checks, horizons) = choice.attempt(
            lambda tried: (tried, comparison.checks(fixed, tried.backend, tolerance))
        )
        # The first check has the strictest limit, which the frozen source was seen to fail.
        inconclusive = [check for check in checks[1:] if not comparison.could_tell(check)]
        is_quantised = fixed.metadata.quantized_to != facts.source.inherited.quantized_to and bool(
            packed_matrices(fixed.model) or rotated_matrices(fixed.model)
        )
        exact = unrounded() if is_quantised else fixed
        reached = reference and check_reference(
            replace(reference, by_row=expected.samples.by_row), facts, exact, lenient
        )
        found = Verification(
            provider=choice.backend.name,
            evidence=evidence,
            expanded=facts.source.expanded_because is not None,
            positions=_ranges([plan.dense, *plan.jumps]),
            prompt=expected.prompted.summary if expected.prompted else None,
            batch_sizes=sorted({len(scenario.calls[0].rows) for scenario in plan.scenarios}),
            sequence_lengths=sorted({call.rows.shape[1] for scenario in plan.scenarios for call in scenario.calls}),
            cache_lengths=_cache_lengths(fixed, plan),
            frozen_error=min(tolerance.worst(expected.frozen, expected), 1e30),
            checks=[check for check in checks if check not in inconclusive],
            inconclusive_checks=inconclusive,
            notes=[
                *check_encoder(facts.encoder, fixed.encoder, choice.backend),
                *check_feeders(analysis, fixed, choice.backend),
                *_machine_notes(fixed, choice, checks),
                *_source_notes(facts, fixed, expected, horizons, reached or 0),
                *_pair_notes(plan),
            ],
            loss=None,
        )
        if is_quantised:
            add_loss(found, exact, fixed, facts.vocabulary, self.held_out)
        return found


def warnings_of(found: Verification) -> Iterator[str]:
    """Yield what the verification leaves open."""
    if found["evidence"] == NO_EVIDENCE:
        yield UNPROVEN
    for check in found["inconclusive_checks"]:
        yield (
            f"the check in {check['precision']} on {check['provider']} could not tell a right file from a frozen "
            f"cache, and is not counted: rounding moves the logits by {check['error']:.2g} standard deviations there, "
            "so try the file on your own inputs"
        )


def _supported(fixed: Bundle, choice: Choice) -> Choice:
    """Return the choice, unless its device is known to get the file wrong. What a CPU cannot run is widened."""
    if not choice.backend.is_host:
        require_support(choice.backend, fixed)
    return choice


def _cache_lengths(fixed: Bundle, plan: Plan) -> list[int]:
    if not any(port.in_place and port.kind is not PortKind.OTHER for port in fixed.ports):
        return []
    return sorted({fixed.cache_length or each.length for each in plan.scenarios})


def _machine_notes(fixed: Bundle, choice: Choice, checks: Sequence[Check]) -> Iterator[str]:
    if choice.note:
        yield choice.note
    if choice.backend.is_emulated:
        yield f"{choice.backend.name} found no such device, so it compiled for one and ran that in its emulator"
    if "GroupQueryAttention" in checks[-1]["arithmetic_on_cpu"] and fixed.precision == FLOAT:
        yield "GroupQueryAttention has no float32 kernel on this GPU: add --dtype float16"
    if checks[-1]["widened"] and fixed.precision == BFLOAT16:
        yield BFLOAT16_NOTE
        yield "it was cast to float32 for the check: `verify` on a CUDA card checks it in bfloat16"
    elif checks[-1]["streamed"]:
        yield "memory was too short to load the file in the ordinary way, so its weights were streamed"


def _pair_notes(plan: Plan) -> Iterator[str]:
    if plan.further is not None:
        positions = f"{plan.dense.stop}-{plan.further.length - 1}"
        yield f"at positions {positions} the prefill graph was compared with the one-token graph instead"


def _source_notes(
    facts: SourceFacts, fixed: Bundle, expected: Expected, horizons: Sequence[int], reached: int
) -> Iterator[str]:
    if reason := facts.source.expanded_because:
        yield f"the source was verified through its expansion into plain operators, since {reason}"
    if facts.quantised_by:
        yield f"{facts.quantised_by} rounds activations, so agreement is approximate and has its own tolerance"
    if reached:
        yield f"positions 0-{reached - 1} were compared with the reference"
    prompt = expected.prompted.summary["tokens"] if expected.prompted else 0
    end = max(prompt, 1 + max(part.position for part in expected.parts))
    if reached <= end < (fixed.cache_length or facts.max_positions or math.inf):
        reach = "cannot go past" if facts.source.form == "frozen" and end == facts.length else "was run up to"
        yield f"the source {reach} position {end - 1}, so later ones were not compared"
    if expected.avoided:
        yield f"the source gives NaN in calls with these token ids, so they were left out: {list(expected.avoided)}"
    for horizon in (each for each in horizons if each >= prompt):
        yield f"the window's edge at {horizon} was checked against the source's mask alone"


def _ranges(parts: Sequence[range]) -> list[list[int]]:
    merged: list[list[int]] = []
    for part in parts:
        if merged and merged[-1][1] + 1 == part.start:
            merged[-1][1] = part[-1]
        else:
            merged.append([part.start, part[-1]])
    return merged


@contextlib.contextmanager
def advising(options: VerifyOptions, *, on_device: bool) -> Iterator[None]:
    """Add to a disagreement what to try, given the `options` as the user wrote them."""
    try:
        yield
    except Disagreement as error:
        outcome = "Nothing was written." if isinstance(options, Options) else "Do not use the fixed file."
        steps = "; ".join(_next_steps(options, on_device))
        raise VerificationError(
            f"{error} {outcome} Try next: {steps}. If it still fails, please report it with the output of "
            "`onnx-cachefix inspect`."
        ) from error


def _next_steps(options: VerifyOptions, on_device: bool) -> Iterator[str]:
    if on_device:
        yield "pass --provider cpu, to see whether the device is at fault"
    if not isinstance(options, Options):
        yield "check that the file was made from this source, with the same --role and --assume-constant"
        yield "fix the source again"
        return
    if declared := [flag(name) for name in DECLARING if getattr(options, name)]:
        yield f"check what you gave as {' and '.join(declared)}"
    if used := [flag(name) for name in REWRITING if getattr(options, name) not in (None, False, "onnx")]:
        yield f"leave out {', '.join(used)}"
    if None in options.pins.values():
        yield "pin --batch-size, --sequence-length and --cache-length to the export's sizes"
    yield "export again, with optimize=False"
