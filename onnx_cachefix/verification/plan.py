"""Plan the calls of a verification: where the source says to look, within a budget of forward passes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, cycle, islice, pairwise, repeat
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis.program import Analysis, Program
from onnx_cachefix.errors import CannotVerifyError
from onnx_cachefix.frontends.source import Source
from onnx_cachefix.graph import values
from onnx_cachefix.graph.nodes import kind, operands
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.encoder import Encoder
from onnx_cachefix.run.ports import Padding
from onnx_cachefix.step.function import Kind, Step
from onnx_cachefix.step.inputs import CONTEXT
from onnx_cachefix.step.ops.attention import Attend

QUANTISE_ACTIVATIONS = ("DynamicQuantizeLinear", "QuantizeLinear", "com.microsoft.DynamicQuantizeMatMul")
ROUTING = ("TopK", "MoE", "QMoE")


@dataclass(frozen=True)
class SourceFacts:
    """What verification needs to know about a source. It says where to look, never what to expect."""

    source: Source
    weights: tuple[ir.TensorProtocol, ...]
    vocabulary: int
    # The number of positions that the source works for, if it has an end.
    length: int | None
    # The end of its shortest position table.
    max_positions: int | None
    # Each position at which a layer starts to forget, in order, with the caches whose first slot matters until then.
    horizons: Mapping[int, frozenset[int]]
    # Calls may be skipped up to this position. From here a state must see every one.
    skippable_until: int | None
    # What rounds activations, if anything: the smallest difference in its input can flip a level.
    quantised_by: str | None
    # onnxruntime may run a product with such a weight in 8-bit arithmetic.
    dequantises_weights: bool
    # The position from which a cache moves or overwrites earlier slots, if one does.
    rolls_from: int | None
    # Whether a layer's mask has no closed form, so that it may change anywhere.
    has_unknown_mask: bool
    # The most attention heads that a layer has.
    heads: int
    # Whether it picks among experts, where the last bit of a score can change a token's output.
    routes: bool
    encoder: Encoder | None = None
    # A call that ends a longer text than this differs from its tokens one by one.
    switch_length: int | None = None

    @property
    def step(self) -> Step:
        return self.source.step

    @property
    def path(self) -> Path:
        return self.source.model.path

    @property
    def state_bytes(self) -> int:
        return sum(4 * values.size(state.past) for state in self.step.states)


def facts_of(analysis: Analysis, fixed: Bundle | None = None) -> SourceFacts:
    if isinstance(analysis, Program) and fixed and fixed.metadata.switch_length:
        analysis = analysis.past_switch()
    step, layers = analysis.source.step, analysis.layers
    nodes, caches = step.nodes(), step.states_of(Kind.SLOTS)
    rounding = [
        node.op_type for node in nodes if kind(node) in QUANTISE_ACTIVATIONS and operands(node)[0].const_value is None
    ]
    rounding += ["a cache of whole numbers" for state in caches if state.past.dtype not in FLOATS]
    return SourceFacts(
        source=analysis.source,
        encoder=analysis.encoder,
        weights=tuple(analysis.source.model.weights()),
        vocabulary=analysis.vocabulary,
        length=analysis.length,
        switch_length=analysis.switch_length,
        max_positions=analysis.max_positions,
        horizons=_horizons(layers),
        skippable_until=0 if len(caches) < len(step.states) else analysis.skippable_until,
        quantised_by=next(iter(rounding), None),
        dequantises_weights=any(node.op_type == "DequantizeLinear" for node in nodes),
        rolls_from=analysis.skippable_until,
        has_unknown_mask=not layers or any(layer.record.visibility.kept for layer in layers),
        heads=max((layer.record.heads for layer in layers), default=1),
        routes=any(node.op_type in ROUTING for node in nodes),
    )


def _horizons(layers: Sequence[Attend]) -> dict[int, frozenset[int]]:
    visibilities = [(layer.cache, layer.record.visibility) for layer in layers]
    horizons = {}
    for horizon in sorted({visibility.horizon for _, visibility in visibilities if visibility.horizon}):
        # A distance bias has silenced the first slot long before the edge.
        others = {cache for cache, visibility in visibilities if visibility.horizon != horizon or visibility.slopes}
        horizons[horizon] = frozenset({cache for cache, _ in visibilities} - others)
    return horizons


@dataclass(frozen=True)
class Budget:
    """What a model with up to `weight_bytes` of weights can afford."""

    weight_bytes: float
    # The oracle steps this many positions in a row, for this many rows.
    positions: int
    rows: int
    # Whether the fixed file is also stepped token by token, and tried with a longer cache.
    thorough: bool
    # The tokens of the long prompt: as a rule, and at most, to pass a window's edge or where a mask may change.
    prompt: int
    longest_prompt: int
    # The most calls in which a file of a pinned sequence length is given it.
    prompt_calls: int


BUDGETS = (
    Budget(32 << 20, positions=64, rows=3, thorough=True, prompt=400, longest_prompt=1100, prompt_calls=400),
    Budget(1 << 30, positions=10, rows=3, thorough=True, prompt=400, longest_prompt=1100, prompt_calls=80),
    Budget(math.inf, positions=5, rows=2, thorough=False, prompt=200, longest_prompt=600, prompt_calls=20),
)
# A long prompt goes into the fixed file in chunks of this size, which no usual window or block divides.
PROMPT_CHUNK = 149
# How many single tokens go with one call of a prefill graph: two before it, and one after.
CROSSING_STEPS = 3
# Not the same when reversed or rotated, even with only two distinct rows.
OTHER_ROWS = (1, 0, 2)


@dataclass(frozen=True)
class Chunk:
    """One call's tokens. Each is [rows, tokens]: a token's row in the oracle, its position, and False for padding."""

    rows: Array
    positions: Array
    is_token: Array


@dataclass(frozen=True)
class Scenario:
    name: str
    length: int
    dirty: bool
    calls: Sequence[Chunk]
    # Attention gives the same over a context in which every element stands this many times.
    context_repeats: int = 1


@dataclass(frozen=True)
class Plan:
    # The oracle steps all its rows through `dense`, then its first rows through each of `jumps`.
    rows: int
    dense: range
    jumps: Sequence[range]
    # The last calls of `dense`, where a source with no memory is furthest off.
    late_starts: Sequence[int]
    scenarios: Sequence[Scenario]
    # Where a pair's calls go further than the source can, the steps of its one-token graph that stand in for it.
    further: Scenario | None = None
    # Those of the scenarios that call both graphs of a pair.
    crossings: Sequence[Scenario] = ()


def budget_for(facts: SourceFacts) -> Budget:
    weight_bytes = sum(tensor.nbytes for tensor in facts.weights)
    return next(each for each in BUDGETS if weight_bytes <= each.weight_bytes)


def make_plan(facts: SourceFacts, fixed: Bundle) -> Plan:
    unit = math.lcm(facts.step.count, fixed.sequence_length or 1)
    budget = budget_for(facts)
    wanted = max(2 * unit, budget.positions, *(each.least_positions for each in facts.source.witnesses))
    crossed = fixed.prefill_length + CROSSING_STEPS if fixed.prefill_length else 0
    wanted = max(wanted, math.ceil(crossed / unit) * unit)
    limits = [limit for limit in (facts.length, fixed.cache_length) if limit]
    span = min(limits, default=max(wanted, *facts.horizons, 0) + 2 * unit)
    dense = range(min(wanted, span, facts.switch_length or span) // unit * unit)
    if not dense:
        raise CannotVerifyError(
            f"The source works for {span} positions, fewer than one call of {unit} tokens, so there is nothing to "
            "compare with. Verify a file with a shorter --sequence-length, and write this one with --no-verify."
        )
    if len(dense) == fixed.sequence_length != fixed.cache_length:
        dense = _with_second_call(facts, fixed, span)
    jumps = list(_jumps(facts, dense.stop, span, unit))
    rows = math.ceil(budget.rows / facts.step.rows) * facts.step.rows
    # Only the oracle's first rows make the jumps.
    exported_rows = [row % facts.step.rows for row in range(fixed.batch_size or facts.step.rows)]
    other_size = fixed.batch_size or len(OTHER_ROWS) + (facts.step.rows == len(OTHER_ROWS))
    other_rows = [row % rows for row in islice(cycle(OTHER_ROWS), other_size)]

    def calls(chosen: Sequence[int], positions: range, sizes: Sequence[int]) -> list[Chunk]:
        parts = _split(positions, [fixed.sequence_length] if fixed.sequence_length else sizes)
        if size := fixed.sequence_length:  # a last call that would be short begins earlier
            parts = (range(part.stop - size, part.stop) for part in parts)
        return [_chunk(chosen, [part] * len(chosen)) for part in parts]

    stepwise = [1] if budget.thorough else [1, len(dense)]
    stepped = [call for positions in (dense, *jumps) for call in calls(exported_rows, positions, stepwise)]
    part = max(2, len(dense) * 2 // 5)
    short = len(dense) + 3 + (len(dense) + 3 == facts.length)
    scenarios = [
        Scenario("steps", span, False, stepped),
        Scenario("batched prompt", short, True, _batched(fixed, calls(other_rows, dense, [part, part, 1]), len(dense))),
    ]
    if budget.thorough and fixed.cache_length is None and fixed.in_place:
        scenarios.append(Scenario("longer cache", span + 7, True, calls(exported_rows, dense, [len(dense)])))
    if any(CONTEXT in each.shape for each in fixed.inputs):
        scenarios.append(
            Scenario("longer context", short, True, calls(other_rows, dense, [1, len(dense)]), context_repeats=2)
        )
    if fixed.per_row and len(other_rows) > 1 and len(dense) >= 2 * unit + 2:
        ragged = _padded if fixed.padding else _restarted
        scenarios.append(Scenario("ragged rows", short, True, ragged(fixed, other_rows, dense)))
    plan = Plan(rows, dense, jumps, dense[:: facts.step.count][-1 - budget.thorough :], scenarios)
    if not crossed:
        return plan
    reach = min(filter(None, [max(len(dense), crossed), fixed.cache_length, facts.max_positions]))
    crossings = list(_crossings(fixed, other_rows, reach))
    further = Scenario("steps", reach, False, calls(other_rows, range(reach), [1])) if reach > len(dense) else None
    return replace(plan, scenarios=[*scenarios, *crossings], further=further, crossings=crossings)


def _crossings(fixed: Bundle, rows: Sequence[int], reach: int) -> Iterator[Scenario]:
    """Yield the calls within `reach` positions in which each graph of a pair goes on from the other's states."""
    size = fixed.prefill_length or 1
    orders = {"prefill, then steps": [size, 1, 1, size, 1], "steps, then prefill": [1, 1, size, 1]}
    if reach == size + 1:
        orders["steps, then prefill"] = [1, size]
    for name, sizes in orders.items():
        parts = [range(*ends) for ends in pairwise(accumulate([0, *sizes])) if ends[1] <= reach]
        if len(parts[-1]) == size and fixed.can_go_back:  # nothing has read that call's states yet
            parts.append(parts[-1][-1:])
        yield Scenario(name, reach, True, [_chunk(rows, [part] * len(rows)) for part in parts])


def prompt_scenarios(fixed: Bundle, rows: Sequence[int], length: int) -> list[Scenario]:
    """Return the calls that give the file a long prompt in each of `rows`: chunks, and then the last token alone."""
    size, batch = fixed.sequence_length, fixed.batch_size or len(rows)
    if fixed.metadata.switch_length:  # the source had each row in a call of its own, and chose its angles by that
        rows, parts = [row for row in rows for _ in range(fixed.batch_size or 1)], [range(length)]
        batch = fixed.batch_size or 1
    elif size:
        prefill = fixed.prefill_length or size
        parts = list(_split(range(length), [prefill] * (length // prefill) + [size]))
    else:
        chunk = PROMPT_CHUNK if batch == 1 or fixed.takes_batched_chunks else length
        parts = [*_split(range(length - 1), [chunk]), range(length - 1, length)]
    batches = (list(islice(cycle(rows), first, first + batch)) for first in range(0, len(rows), batch))
    name = f"prompt of {length} tokens"
    return [Scenario(name, length, False, [_chunk(each, [part] * batch) for part in parts]) for each in batches]


def _with_second_call(facts: SourceFacts, fixed: Bundle, span: int) -> range:
    """Return the positions of a first call and of one that overlaps it. A single call never reads an earlier one."""
    dense = range(span // facts.step.count * facts.step.count)
    if len(dense) == fixed.sequence_length or fixed.has_other_state:
        raise CannotVerifyError(
            f"The source works for {span} positions, fewer than two calls of {fixed.sequence_length} tokens, so a file "
            "with no memory would pass too. Export it with a longer cache, or write this one with --no-verify."
        )
    return dense


def _jumps(facts: SourceFacts, reached: int, span: int, unit: int) -> Iterator[range]:
    """Across each window's edge, and to the last position. Slots that are jumped over hold zeros on both sides."""
    edges = sorted(filter(None, {*facts.horizons, facts.switch_length}))
    for first, end in [*((edge - 1, edge + 1) for edge in edges), (span - 1, span)]:
        size = -(-(end - max(first, reached)) // unit) * unit
        start = max(reached, min(first, span - size))
        may_skip = facts.skippable_until is None or start <= facts.skippable_until or start == reached
        if size > 0 and start + size <= span and may_skip:
            yield range(start, start + size)
            reached = start + size


def _split(positions: range, sizes: Sequence[int]) -> Iterator[range]:
    """The last size repeats."""
    for size in chain(sizes, repeat(sizes[-1])):
        if not positions:
            return
        yield positions[:size]
        positions = positions[size:]


def _chunk(rows: Sequence[int], positions: Sequence[Sequence[int]]) -> Chunk:
    """A position of -1 is padding."""
    grid = np.array(positions)
    return Chunk(np.broadcast_to(np.array(rows)[:, None], grid.shape), np.maximum(grid, 0), grid >= 0)


def _batched(fixed: Bundle, calls: list[Chunk], count: int) -> list[Chunk]:
    """Some runtimes send a batch one prompt, and then single tokens."""
    if fixed.takes_batched_chunks:
        return calls
    rows = calls[0].rows[:, 0].tolist()
    return [_chunk(rows, [part] * len(rows)) for part in _split(range(count), [max(1, count - 2), 1])]


def _restarted(fixed: Bundle, rows: Sequence[int], dense: range) -> list[Chunk]:
    """After a prompt, every other row starts again with other tokens, while its neighbours go on."""
    size, step = fixed.sequence_length or len(dense) - 2, fixed.sequence_length or 1
    restarted = [(row + 1) % 2 if index % 2 else row for index, row in enumerate(rows)]
    starts = [0 if index % 2 else size for index in range(len(rows))]
    later = [_chunk(restarted, [range(s + n * step, s + (n + 1) * step) for s in starts]) for n in range(2)]
    return [_chunk(rows, [range(size)] * len(rows)), *(call for call in later if call.positions.max() < len(dense))]


def _padded(fixed: Bundle, rows: Sequence[int], dense: range) -> list[Chunk]:
    """Prompts of different lengths, padded as the interface says, and two more tokens for each."""
    size = len(dense) - 2
    lengths = [max(1, size >> index) for index in range(len(rows))]
    padding = [[-1] * (size - length) for length in lengths]
    prompts = [
        [*pad, *range(n)] if fixed.padding is Padding.LEFT else [*range(n), *pad]
        for pad, n in zip(padding, lengths, strict=True)
    ]
    return [_chunk(rows, prompts), *(_chunk(rows, [[length + step] for length in lengths]) for step in range(2))]
