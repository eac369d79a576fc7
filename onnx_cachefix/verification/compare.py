"""Run a fixed file through the plan, and compare it with the oracle. One model is loaded at a time."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.errors import VerificationError
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.report.schema import Check, type_name
from onnx_cachefix.run import memory
from onnx_cachefix.run.backends import HOST, Backend
from onnx_cachefix.run.choice import blame_machine, require_loading
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import Engine, LoadError, NativeEngine, WidenedEngine
from onnx_cachefix.run.interface import Interface, open_fixed
from onnx_cachefix.step.function import main_input, slot_input
from onnx_cachefix.step.inputs import CONTEXT, CONTEXT_ROLES, CONTROL_ROLES, DATA_ROLES, Input
from onnx_cachefix.verification.activations import round_activations, rounding_products
from onnx_cachefix.verification.far_edges import far_edges, misplaced_edges
from onnx_cachefix.verification.oracle import Expected
from onnx_cachefix.verification.outputs import Part, by_token, scores_behind
from onnx_cachefix.verification.plan import Chunk, Plan, Scenario
from onnx_cachefix.verification.subject import Subject
from onnx_cachefix.verification.tolerance import NARROW_ARITHMETIC, NOISE_MARGIN, Tolerance

# A model that 8-bit activations move further than this is as wrong as a frozen one.
MAX_NOISE = 1.0


def failure(detail: str) -> VerificationError:
    return VerificationError(
        f"Verification failed: {detail}. Do not use the fixed file. "
        "If onnx-cachefix made it from this source, please report that with the output of `onnx-cachefix inspect`."
    )


def require_same_interface(subject: Subject, fixed: Interface) -> None:
    """The fixed file must have each output of the source, and each input that is no position or mask."""
    outputs, wanted = subject.step.outputs, [value.name for value in subject.step.outputs]
    found = [value.name for value in fixed.results]
    # A folder's first output has the name that its runtime wants.
    first = int(fixed.mask is not None)
    if len(found) != len(outputs) or found[first:] != wanted[first:]:
        raise failure(
            f"its outputs are {', '.join(map(str, found))}, and the source's are {', '.join(map(str, wanted))}"
        )
    if fixed.mask is None:
        own, given = (
            {each.name for each in side.with_roles(DATA_ROLES | CONTEXT_ROLES)} for side in (subject.step, fixed)
        )
        if own != given:
            raise failure(f"it takes {', '.join(sorted(given))}, and the source takes {', '.join(sorted(own))}")


@dataclass(frozen=True)
class Comparison:
    subject: Subject
    plan: Plan
    expected: Expected

    def checks(self, fixed: Interface, backend: Backend, tolerance: Tolerance) -> tuple[list[Check], list[int]]:
        """The checks that the file passed, and the far edges among them.

        A file whose own arithmetic rounds is checked twice: strictly when widened, and then as it is.
        """
        subject = self.subject
        adds_rounding = bool(rounding_products(fixed.model))
        rounds = fixed.precision != ir.DataType.FLOAT or subject.dequantises_weights or adds_rounding
        fits = memory.loaded_bytes(fixed.weights(), subject.state_bytes) <= memory.available_bytes()
        runs_natively = (fits or not backend.is_host) and fixed.precision not in backend.missing_types
        # Only a widened run can look at the scores behind an argmax.
        results = [self._check(fixed, None, tolerance)] if rounds or not runs_natively or self.expected.scores else []
        if runs_natively:
            noise = self._activation_noise(fixed) if adds_rounding else 0.0
            narrow = replace(
                NARROW_ARITHMETIC, limit=max(NARROW_ARITHMETIC.limit, tolerance.limit, NOISE_MARGIN * noise)
            )
            results.append(self._check(fixed, backend, narrow if rounds else tolerance))
        return [check for check, _ in results], sorted({edge for _, edges in results for edge in edges})

    def _activation_noise(self, fixed: Interface) -> float:
        """The error that 8-bit activations alone give a file which has passed the strict check without them."""
        rounding = open_fixed(fixed.model.path)
        round_activations(rounding.model)
        check, _ = self._check(rounding, None, replace(NARROW_ARITHMETIC, limit=MAX_NOISE))
        return check["error"]

    def _check(self, fixed: Interface, backend: Backend | None, tolerance: Tolerance) -> tuple[Check, list[int]]:
        """One run through the plan, and the far edges that it reached. Without a backend, the file runs widened."""
        gc.collect()  # the previous model's session
        subject, runner = self.subject, backend or HOST
        precision = "float32" if backend is None else type_name(fixed.precision)
        where, worst = f"in {precision} on {runner.name}", 0.0
        behind = scores_behind(fixed.results)
        if backend is None and behind.keys() >= self.expected.scores.keys():
            fixed = replace(fixed, results=(*fixed.results, *(behind[index] for index in self.expected.scores)))
        try:
            engine = WidenedEngine(fixed) if backend is None else NativeEngine(fixed, backend)
            compared: set[int] = set()
            for done, scenario in enumerate(self.plan.scenarios):
                progress.advance(f"Checking {where}", done / len(self.plan.scenarios))
                errors = list(self._errors(fixed, engine, scenario, tolerance))
                compared.update(part.output for part, _ in errors)
                worst = max(worst, _within(tolerance, errors, f"{where} it", scenario.name))
            for index in sorted(set(range(len(subject.step.outputs))) - compared):
                raise failure(f"its output '{fixed.results[index].name}' does not have the source's shape")
            edges = far_edges(subject, fixed) if tolerance.quantile == 1 else []
            for edge in misplaced_edges(subject, fixed, engine, edges, self.expected.samples):
                raise failure(f"{where} its window does not end at {edge} positions, as the source's mask does")
        except EvaluationError as error:
            blame_machine(runner, str(error))
            if isinstance(error, LoadError) and not runner.is_host:
                require_loading(runner, subject.path)
            raise failure(f"it does not run {where}: {error}") from error
        check = Check(
            provider=runner.name,
            precision=precision,
            widened=backend is None and fixed.precision != ir.DataType.FLOAT,
            streamed=backend is None,
            metric=tolerance.metric,
            error=worst,
            tolerance=tolerance.limit,
            arithmetic_on_cpu=engine.arithmetic_on_cpu()
            if isinstance(engine, NativeEngine) and not runner.is_host
            else [],
        )
        return check, edges

    def _errors(
        self, fixed: Interface, engine: Engine, scenario: Scenario, tolerance: Tolerance
    ) -> Iterator[tuple[Part, float]]:
        expected, first = self.expected, scenario.calls[0]
        noise = np.random.default_rng(1) if scenario.dirty else None
        context = {
            each.name: self._context(each, first, scenario.context_repeats) for each in fixed.with_roles(CONTEXT_ROLES)
        }
        conversation = Conversation(fixed, engine, len(first.rows), scenario.length, noise, context)
        has_logits = False
        for call in scenario.calls:
            tokens = expected.samples.data(main_input(self.subject.step.inputs).name, call.rows, call.positions)
            outputs = conversation.feed(
                tokens, call.positions, call.is_token, self._given(fixed, call, conversation.length)
            )
            parts = dict(
                by_token(outputs, call.rows, call.positions, call.is_token, self.subject.step.last_token_outputs)
            )
            for part in sorted(parts.keys() & expected.parts.keys()):
                if parts[part].shape != expected.parts[part].shape:
                    name = fixed.results[part.output].name
                    raise failure(
                        f"'{name}' has {parts[part].size} values a token, the source's {expected.parts[part].size}"
                    )
                has_logits |= part.output == 0
                yield part, tolerance.error_of(part, parts[part], expected)
        if not has_logits:
            raise failure(f"its logits do not have one row for each of {len(first.rows)} sequences ({scenario.name})")

    def _context(self, given: Input, call: Chunk, repeats: int) -> Array:
        array = self.expected.samples.value(given, call.rows, call.positions, 0)
        return np.tile(array, [repeats if str(dim) == CONTEXT else 1 for dim in given.value.shape or ()])

    def _given(self, fixed: Interface, call: Chunk, length: int) -> dict[str, Array]:
        """The source's own inputs beside the tokens and the slots. A folder's runtime builds those itself."""
        others = [] if fixed.mask is not None else fixed.with_roles(DATA_ROLES | CONTROL_ROLES)
        samples, slots = self.expected.samples, slot_input(fixed.inputs)
        return {
            each.name: samples.value(each, call.rows, call.positions, length) for each in others if each is not slots
        }


def _within(tolerance: Tolerance, errors: list[tuple[Part, float]], who: str, scenario: str) -> float:
    """The error that decides, unless it is past the limit. Each output is judged alone."""
    by_output = (
        [(error, part.position) for part, error in errors if part.output == index]
        for index in {part.output for part, _ in errors}
    )
    error, position = max(map(tolerance.decisive, by_output))
    if error > tolerance.limit:
        size = "gives NaN or infinity" if error == np.inf else f"is off by {error:.2g} standard deviations"
        raise failure(f"{who} {size} at position {position} ({scenario}; the limit is {tolerance.limit:.2g})")
    return error
