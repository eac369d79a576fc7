"""Run a fixed file through the plan, and compare it with the oracle. One model is loaded at a time."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import BFLOAT16, FLOAT, FLOAT16, FLOATS, Array, type_name
from onnx_cachefix.run import ram
from onnx_cachefix.run.backends import HOST, Backend
from onnx_cachefix.run.bundle import Bundle, open_fixed
from onnx_cachefix.run.choice import blame_machine, require_loading
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import Engine, LoadError
from onnx_cachefix.run.pair import arithmetic_on_cpu, can_join, open_engine
from onnx_cachefix.run.ports import Interface, Padding
from onnx_cachefix.step.function import Step, main_input
from onnx_cachefix.step.inputs import CONTEXT, CONTEXT_ROLES, CONTROL_ROLES, DATA_ROLES, Role
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.step.stepper import Part, by_token, scores_behind
from onnx_cachefix.verification.arithmetic import (
    in_own_type,
    round_activations,
    rounds_activations,
    unpack_experts,
    with_integers_spelled,
)
from onnx_cachefix.verification.oracle import Expected
from onnx_cachefix.verification.plan import Chunk, Plan, Scenario, SourceFacts
from onnx_cachefix.verification.schema import Check
from onnx_cachefix.verification.summary import placement_of
from onnx_cachefix.verification.tolerance import (
    NARROW_ARITHMETIC,
    NOISE_MARGIN,
    ROUTED_QUANTILE,
    Disagreement,
    Tolerance,
    failure,
    is_narrowed,
)

# A frozen cache may be off by no more than this, whatever it is at the few positions where it is measured.
# So a model that 8-bit activations move further is as wrong as a frozen one.
FROZEN_ERROR = 1.0
# A difference between two equal rows, in standard deviations of the logits, that rounding cannot explain.
NOTICEABLE = 1e-4


def require_same_interface(facts: SourceFacts, fixed: Bundle) -> None:
    """The fixed file must have each output of the source, and each input that is no position or mask."""
    outputs, wanted = facts.step.outputs, [value.name for value in facts.step.outputs]
    found = [value.name for value in fixed.results]
    # Where a runtime places the tokens, they and the logits have the names that it wants.
    first = int(fixed.padding is not None)
    if len(found) != len(outputs) or found[first:] != wanted[first:]:
        raise failure(
            f"its outputs are {', '.join(map(str, found))}, and the source's are {', '.join(map(str, wanted))}"
        )
    if fixed.padding is None:
        own, given = (
            {each.name for each in side.with_roles(DATA_ROLES | CONTEXT_ROLES)} for side in (facts.step, fixed)
        )
        if own != given:
            raise failure(f"it takes {', '.join(sorted(given))}, and the source takes {', '.join(sorted(own))}")


@dataclass(frozen=True)
class Comparison:
    facts: SourceFacts
    plan: Plan
    expected: Expected

    def checks(self, fixed: Bundle, backend: Backend, tolerance: Tolerance) -> tuple[list[Check], list[int]]:
        """The checks that the file passed, and the far horizons among them.

        A file whose own arithmetic rounds is checked twice: strictly when widened, and then as it is.
        """
        if self.plan.further is not None:
            return self._stepped_further(fixed, self.plan.further).checks(fixed, backend, tolerance)
        facts = self.facts
        adds_rounding = rounds_activations(fixed.model)
        is_half = fixed.precision != FLOAT or is_narrowed(facts, fixed) or backend.arithmetic is not None
        rounds = is_half or facts.dequantises_weights or adds_rounding
        fits = len(fixed.graphs) * ram.loaded_bytes(fixed.weights(), facts.state_bytes) <= ram.available_bytes()
        runs_natively = (fits or not backend.is_host) and fixed.precision not in backend.missing_types
        # Only a widened run can look at the scores behind an argmax.
        results = []
        if rounds or not runs_natively or self.expected.scores:
            widened = (
                in_own_type(open_fixed(fixed.model.path), FLOAT16)
                if is_narrowed(facts, fixed)
                else with_integers_spelled(fixed, rounds_inputs=False)
            )
            results.append(self._check(widened.changed(unpack_experts), None, tolerance, is_strictest=True))
        if runs_natively and rounds:
            results.append(self._check_rounding(fixed, backend, tolerance.limit))
        elif runs_natively:
            results.append(self._check(fixed, backend, tolerance, is_strictest=True))
        return [check for check, _ in results], sorted({horizon for _, horizons in results for horizon in horizons})

    def could_tell(self, check: Check) -> bool:
        """Whether a frozen cache would have failed the check. In a single call of the source, none shows."""
        frozen = Tolerance(check["metric"], check["tolerance"]).worst(self.expected.frozen, self.expected)
        is_one_call = len(self.plan.dense) <= self.facts.step.count
        return check["tolerance"] < (FROZEN_ERROR if is_one_call else min(frozen, FROZEN_ERROR))

    def _stepped_further(self, fixed: Bundle, steps: Scenario) -> "Comparison":
        """Return the comparison with the one-token graph's outputs as the oracle's, where the source has none."""
        whole = with_integers_spelled(open_fixed(fixed.model.path), rounds_inputs=False)
        graph = self._with_scores(unpack_experts(replace(whole, prefill=None)))
        try:
            parts = dict(self._parts(graph, open_engine(graph, None), steps))
        except EvaluationError as error:
            blame_machine(HOST, str(error))
            raise failure(f"it does not run in float32 on {HOST.name}: {error}") from error
        if any(np.isnan(numbers).any() for numbers in parts.values()):
            raise failure(f"it gives NaN within {steps.length} positions")
        expected = replace(self.expected, parts=parts | self.expected.parts)
        return replace(self, plan=replace(self.plan, further=None), expected=expected)

    def _with_scores(self, graph: Bundle) -> Bundle:
        """Return the graph with the scores behind each argmax as further results, if it shows them."""
        behind, wanted = scores_behind(graph.results), self.expected.scores
        scores = [behind[index] for index in wanted] if behind.keys() >= wanted.keys() else []
        return replace(graph, results=(*graph.results, *scores))

    def _check_rounding(self, fixed: Bundle, backend: Backend, least: float) -> tuple[Check, list[int]]:
        """Check as it is a file that has passed the strict check, with room for what its own arithmetic adds."""
        noise = self._noise(fixed) if rounds_activations(fixed.model) else 0.0
        limit = max(NARROW_ARITHMETIC.limit, least, NOISE_MARGIN * noise)
        try:
            return self._check(fixed, backend, replace(NARROW_ARITHMETIC, limit=limit))
        except Disagreement:
            # Few models need this further run: those whose logits or activations lie far from zero.
            if fixed.precision != BFLOAT16 or (wider := NOISE_MARGIN * self._noise(fixed, BFLOAT16)) <= limit:
                raise
        return self._check(fixed, backend, replace(NARROW_ARITHMETIC, limit=wider))

    def _noise(self, fixed: Bundle, element: ir.DataType | None = None) -> float:
        """The error that 8-bit activations give the file, and with them the rounding to `element`, both spelled out."""
        rounding = with_integers_spelled(open_fixed(fixed.model.path), rounds_inputs=True)
        for graph in rounding.graphs if rounds_activations(fixed.model) else ():
            round_activations(graph.model)
        rounding = in_own_type(rounding, element) if element else rounding
        check, _ = self._check(rounding, None, replace(NARROW_ARITHMETIC, limit=FROZEN_ERROR))
        return check["error"]

    def _check(
        self, fixed: Bundle, backend: Backend | None, tolerance: Tolerance, *, is_strictest: bool = False
    ) -> tuple[Check, list[int]]:
        """One run through the plan, and the far horizons that it reached. Without a backend, the file runs widened."""
        gc.collect()  # the previous model's session
        facts, runner = self.facts, backend or HOST
        precision = "float32" if backend is None else type_name(backend.arithmetic or fixed.precision)
        where, worst = f"in {precision} on {runner.name}", 0.0
        if backend is None and is_narrowed(facts, fixed):
            where += ", overflowing where float16 does,"
        fixed = fixed.changed(self._with_scores) if backend is None else fixed
        try:
            engine = open_engine(fixed, backend)
            compared: set[int] = set()
            for done, scenario in enumerate(self.plan.scenarios):
                progress.advance(f"Checking {where}", done / len(self.plan.scenarios))
                errors = list(self._errors(fixed, engine, scenario, tolerance))
                compared.update(part.output for part, _ in errors)
                worst = max(worst, _within(tolerance, errors, f"{where} it", scenario.name))
            if is_strictest:
                worst = max([worst, *self._prompt_errors(fixed, engine, tolerance, where)])
            for index in sorted(set(range(len(facts.step.outputs))) - compared):
                raise failure(f"its output '{fixed.results[index].name}' does not have the source's shape")
            horizons = far_horizons(facts, fixed) if tolerance.quantile == 1 else []
            for horizon in misplaced_horizons(facts, fixed, engine, horizons, self.expected.samples):
                raise failure(f"{where} its window does not end at {horizon} positions, as the source's mask does")
            if can_join(fixed, backend):
                del engine
                engine = open_engine(fixed, backend, joins=True)
                for scenario in self.plan.crossings:
                    errors = list(self._errors(fixed, engine, scenario, tolerance))
                    worst = max(worst, _within(tolerance, errors, f"{where}, loaded as by Decoder, it", scenario.name))
        except EvaluationError as error:
            blame_machine(runner, str(error))
            if isinstance(error, LoadError) and not runner.is_host:
                require_loading(runner, facts.path)
            raise failure(f"it does not run {where}: {error}") from error
        on_cpu = [] if runner.is_host else arithmetic_on_cpu(engine)
        check = Check(
            provider=runner.name,
            precision=precision,
            widened=backend is None and fixed.precision != FLOAT,
            streamed=backend is None,
            metric=tolerance.metric,
            error=worst,
            tolerance=tolerance.limit,
            arithmetic_on_cpu=on_cpu,
        )
        return check, horizons

    def _prompt_errors(self, fixed: Bundle, engine: Engine, tolerance: Tolerance, where: str) -> Iterator[float]:
        """Yield the deciding error of each row of the long prompt, in which the untouched source is the oracle."""
        if (prompted := self.expected.prompted) is None:
            return
        trial = replace(self.expected.trial, samples=prompted.samples)
        comparison = replace(self, expected=replace(self.expected, trial=trial, parts=prompted.parts))
        tolerance = replace(tolerance, quantile=ROUTED_QUANTILE) if self.facts.routes else tolerance
        for done, scenario in enumerate(prompted.scenarios):
            progress.advance(f"Checking a long prompt {where}", done / len(prompted.scenarios))
            errors = list(comparison._errors(fixed, engine, scenario, tolerance))
            for row in sorted({part.row for part, _ in errors}):
                name = f"{scenario.name} with {placement_of(prompted.summary)}" if row else scenario.name
                yield _within(tolerance, [each for each in errors if each[0].row == row], f"{where} it", name)

    def _errors(
        self, fixed: Bundle, engine: Engine, scenario: Scenario, tolerance: Tolerance
    ) -> Iterator[tuple[Part, float]]:
        expected, has_logits = self.expected, False
        for part, numbers in self._parts(fixed, engine, scenario):
            if part not in expected.parts:
                continue
            if numbers.shape != expected.parts[part].shape:
                name = fixed.results[part.output].name
                raise failure(f"'{name}' has {numbers.size} values a token, the source's {expected.parts[part].size}")
            has_logits |= part.output == 0
            yield part, tolerance.error_of(part, numbers, expected)
        if not has_logits:
            rows = len(scenario.calls[0].rows)
            raise failure(f"its logits do not have one row for each of {rows} sequences ({scenario.name})")

    def _parts(self, fixed: Bundle, engine: Engine, scenario: Scenario) -> Iterator[tuple[Part, Array]]:
        """Yield what the file gives for each token of the scenario."""
        expected, first = self.expected, scenario.calls[0]
        noise = np.random.default_rng(1) if scenario.dirty else None
        conversation = Conversation(fixed, engine, len(first.rows), scenario.length, noise)
        contexts, rows = fixed.with_roles(CONTEXT_ROLES), None
        for call in scenario.calls:
            # A row that starts again is another conversation, with a context of its own.
            if contexts and rows != call.rows[:, 0].tolist():
                rows = call.rows[:, 0].tolist()
                engine.set_context(self._context(fixed, call, scenario.context_repeats))
            tokens = expected.samples.data(main_input(self.facts.step.inputs).name, call.rows, call.positions)
            given = self._given(fixed.taking(call.rows.shape[1]), call, conversation.length)
            outputs = conversation.feed(tokens, call.positions, call.is_token, given)
            parts = dict(
                by_token(outputs, call.rows, call.positions, call.is_token, self.facts.step.last_token_outputs)
            )
            yield from ((part, parts[part]) for part in sorted(parts))

    def _context(self, fixed: Bundle, call: Chunk, repeats: int) -> dict[str, Array]:
        step, samples = self.facts.step, self.expected.samples
        own = {e.name: samples.value(e, call.rows, call.positions, 0) for e in step.with_roles(CONTEXT_ROLES)}
        arrays = as_fixed_context(own, step, fixed)
        return {
            each.name: np.tile(arrays[each.name], [repeats if dim == CONTEXT else 1 for dim in each.shape])
            for each in fixed.with_roles(CONTEXT_ROLES)
        }

    def _given(self, fixed: Interface, call: Chunk, length: int) -> dict[str, Array]:
        """The source's own inputs beside the tokens and the slots. A runtime that pads builds most itself."""
        others = fixed.own_positions if fixed.padding else fixed.with_roles(DATA_ROLES | CONTROL_ROLES)
        samples, slots = self.expected.samples, fixed.slots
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


def as_fixed_context(arrays: Mapping[str, Array], step: Step, fixed: Interface) -> dict[str, Array]:
    """Return the source's context as the fixed file takes it. A runtime has one, and a mask, under its own names."""
    if fixed.padding is not Padding.NONE:
        return {e.name: fixed.layout_of(e.value).array_in_file(arrays[e.name]) for e in fixed.with_roles(CONTEXT_ROLES)}
    states = arrays[step.with_roles([Role.CONTEXT])[0].name]
    seen = np.ones(states.shape[:2], bool)
    for mask in step.with_roles([Role.CONTEXT_MASK]):
        seen &= ((arrays[mask.name] == 0) == mask.is_additive).reshape(len(seen), -1)
    return {each.name: states if each.role is Role.CONTEXT else seen for each in fixed.with_roles(CONTEXT_ROLES)}


def far_horizons(facts: SourceFacts, fixed: Bundle) -> list[int]:
    """Return the windows' edges that `misplaced_horizons` can reach with the memory that is free now."""
    is_free = fixed.batch_size is None and fixed.cache_length is None and fixed.sequence_length in (None, 1)
    is_free &= fixed.takes_text and fixed.results[0].dtype in FLOATS
    is_free &= not (fixed.has_other_state or fixed.with_roles([Role.CONTEXT]))
    if facts.length is None or facts.quantised_by or fixed.padding or not is_free:
        return []
    # Two rows, before and after a call, and a copy to mark.
    affordable = ram.available_bytes() * facts.length // (8 * facts.state_bytes)
    limit = min(affordable, facts.max_positions or affordable)
    return [horizon for horizon, caches in facts.horizons.items() if facts.length <= horizon < limit and caches]


def misplaced_horizons(
    facts: SourceFacts, fixed: Bundle, engine: Engine, horizons: Sequence[int], samples: Samples
) -> Iterator[int]:
    """Yield each edge at which a window does not end. They lie past the exported cache, where the oracle cannot go.

    The fixed file is compared with itself: two equal rows, one of which has a mark in the windowed layers' first slot.
    """
    for horizon in horizons:
        conversation = Conversation(fixed, engine, 2, horizon + 1)
        caches = engine.get_states()
        for values in (values for index, values in enumerate(caches[1::2]) if index in facts.horizons[horizon]):
            # The slot gets one part in `horizon` of the attention, or less.
            values[1, :, 0] = 100 * horizon * np.random.default_rng(0).standard_normal(values[1, :, 0].shape)
        seen = []
        for position in (horizon - 1, horizon):
            engine.set_states(cache.copy() for cache in caches)
            logits = conversation.feed(
                np.full((2, 1), next(iter(samples.tables.values()))[0, 0]), np.full((2, 1), position)
            )[0]
            finite = logits.reshape(2, -1)[:, np.isfinite(logits[0]).ravel()]
            seen.append(bool(np.abs(finite[0] - finite[1]).max() > NOTICEABLE * finite[0].std()))
        if seen != [True, False]:
            yield horizon
