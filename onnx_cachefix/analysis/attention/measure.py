"""Fill in a layer's record by running it on chosen inputs. Nothing is trusted until `confirm` agrees on random ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis.attention.probe import Reading
from onnx_cachefix.analysis.attention.view import Policy, Slots, View
from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, size
from onnx_cachefix.step.ops.attention import Attention, Prefix

FIRST_HEAD = np.array([0])
TOLERANCE = 2e-3
CALLS = 4


def measure_slots(view: View) -> Slots:
    probe, count = view.probe, view.slot_count

    def keys(reading: Reading) -> Array:
        found: Array = view.caches(reading, FIRST_HEAD)[0][0, 0]
        return found

    def written(start: int) -> list[int]:
        reading = probe(view.filled(1), start, probe.caches())
        return [] if reading.overflows else np.flatnonzero(keys(reading).any(axis=1)).tolist()

    first = written(0)
    if count < max(2, view.tokens):
        raise Unsupported(probe.site.states[0].write, "writes a cache with room for one call only")
    if first != list(range(view.tokens)):
        if first == list(range(count - view.tokens, count)):
            return Slots(Policy.SHIFT_ALWAYS, count)
        raise Unsupported(probe.site.states[0].write, "does not write each token to a slot of its own")
    past_the_end = written(count)
    if not past_the_end:
        return Slots(Policy.PLAIN, count)
    if past_the_end == first:
        return Slots(Policy.RING, count)
    full = probe(view.filled(1), count - view.tokens, probe.caches(np.random.default_rng(0)))
    later = probe(view.filled(1), count, full.caches)
    shifts = np.array_equal(keys(full)[view.tokens :], keys(later)[: -view.tokens])
    return Slots(Policy.SHIFT_WHEN_FULL if shifts else Policy.CLAMPED, count)


@dataclass(frozen=True, eq=False)
class Wiring:
    """Where one token's heads lie in the source's tensors."""

    # For each head of the record, its row in the source's query and output.
    head_order: Array
    # [kv_heads, dim]: each cached element's index in the data that the source writes.
    key_index: Array
    value_index: Array


def measure_wiring(view: View, slots: Slots) -> Wiring:
    """Number the written elements, and read off which of them each head meets."""
    probe, site = view.probe, view.probe.site
    slot, heads = slots.slot_of(0, view.tokens - 1), np.arange(view.heads)
    numbered = [np.arange(1, size(value) + 1).reshape(dims(value)) for value in probe.data]
    gains, numbers = (view.caches(probe(data, 0, probe.caches()), heads) for data in (view.filled(1), numbered))
    indices = []
    for state, gain, number in zip(site.states, gains, numbers, strict=True):
        own = view.owned[state.update][0, 0]
        element = np.rint(number[0, :, slot].astype(np.float64) / gain[0, :, slot]) - 1
        if not np.isin(element, own).all():
            raise Unsupported(state.write, "writes data that is changed again before attention reads it")
        indices.append(np.searchsorted(own, element))
    _, leaders, group = np.unique(np.hstack(indices), axis=0, return_index=True, return_inverse=True)
    if len(set(np.bincount(group.ravel()).tolist())) != 1:
        raise Unsupported(site.product.node, "has groups of query heads that differ in size")
    return Wiring(np.argsort(group.ravel(), kind="stable"), indices[0][leaders], indices[1][leaders])


def measure_gains(view: View, slots: Slots) -> tuple[float, float]:
    """The factors on the query and on the keys before their product."""
    ones = view.probe(view.filled(1), 0, view.probe.caches())
    keys, _ = view.caches(ones, FIRST_HEAD)
    return float(ones.query.ravel()[0]), float(keys[0, 0, slots.slot_of(0, view.tokens - 1), 0])


def measure_prefix(view: View, slots: Slots, wiring: Wiring) -> Prefix | None:
    """The learned keys and values as the first row has them, without the factor that all keys get."""
    if not view.scores.prefix:
        return None
    leaders = wiring.head_order[:: view.heads // len(wiring.key_index)]
    keys, values = view.caches(view.probe(view.filled(1), 0, view.probe.caches()), leaders, learned=True)
    return Prefix(keys[0] / measure_gains(view, slots)[1], values[0])


def measure_scale(view: View, slots: Slots) -> tuple[float, float | None]:
    """The factor on a query-key product, and its soft cap if it has one."""
    node = view.scores.softmax
    own = slots.slot_of(0, view.tokens - 1)

    def logit(product: float) -> float:
        products = np.zeros(view.scores.shape, np.float32)
        products[..., own] = product
        return float(view.logits(0, products)[0, 0, 0, own])

    slope, cap = slope_and_cap(logit, node)
    gain = math.prod(measure_gains(view, slots))
    if not gain > 0:
        raise Unsupported(node, "takes scores with a scale that is not positive")
    return float(np.float32(slope * gain)), cap


def slope_and_cap(logit: Callable[[float], float], node: ir.Node) -> tuple[float, float | None]:
    """The slope at 0 of the function from a product to its score, and the soft cap if it has one."""
    rest = logit(0)
    large, huge = (logit(2.0**power) - rest for power in (20, 30))
    if not 0 < large <= huge < math.inf:
        raise Unsupported(node, "does not weigh a token by its own score")
    if huge > 1000 * large:
        cap, slope = None, huge / 2.0**30
    else:
        cap, product = huge, 2.0**20
        while (response := logit(product) - rest) > cap / 2 and product > 2.0**-20:
            product /= 2
        slope = cap * math.atanh(min(response / cap, 0.5)) / product
    for product in (-1000 / slope, -30 / slope, -1 / slope, 3 / slope, 30 / slope, 1000 / slope):
        expected = product * slope if cap is None else cap * math.tanh(product * slope / cap)
        if not math.isclose(logit(product) - rest, expected, rel_tol=1e-4, abs_tol=1e-4):
            raise Unsupported(node, "takes scores that are neither scaled nor soft-capped products")
    return slope, cap


def confirm(view: View, record: Attention, wiring: Wiring, slots: Slots, span: int) -> None:
    """Short runs at the start, around each edge and at the end, each from a cache full of noise."""
    rng = np.random.default_rng(0)
    calls = min(CALLS, span // view.tokens)
    last = span - calls * view.tokens
    limits = (record.visibility.window, record.visibility.chunk, slots.count, *view.probe.turning_points)
    for start in sorted({0, last, *(max(0, limit - 2 * view.tokens) for limit in limits if limit)}):
        if start <= last:
            _run(view, record, wiring, slots, range(start, start + calls * view.tokens, view.tokens), rng)


def _run(view: View, record: Attention, wiring: Wiring, slots: Slots, starts: range, rng: np.random.Generator) -> None:
    probe, site = view.probe, view.probe.site
    caches = probe.caches(rng)
    history = None
    for start in starts:
        data = [rng.standard_normal(dims(value), np.float32) for value in probe.data]
        # Scores of a few units, whatever the scale: neither flat nor one-hot.
        data[0] /= np.float32(2 * record.scale * record.key_dim**0.5)
        reading = probe(data, start, caches)
        caches = reading.caches
        if history is None:
            # What the noise means to this layer is read once. From then on the formula keeps its own history.
            held = slots.held(start + view.tokens - 1)
            leaders = wiring.head_order[:: record.heads // record.kv_heads]
            keys, values = (cache[:, :, held < start] for cache in view.caches(reading, leaders))
            history = held[held < start], keys / measure_gains(view, slots)[1], values
        new_keys = view.per_token(data, site.states[0].update)[..., wiring.key_index].swapaxes(1, 2)
        new_values = view.per_token(data, site.states[1].update)[..., wiring.value_index].swapaxes(1, 2)
        positions, keys, values = history = (
            np.concatenate([history[0], start + np.arange(view.tokens)]),
            np.concatenate([history[1], new_keys], axis=2),
            np.concatenate([history[2], new_values], axis=2),
        )
        queries = view.per_token(data, probe.query).reshape(view.rows, view.tokens, view.heads, -1)
        outputs = view.output(reading)
        for row, token in np.ndindex(view.rows, view.tokens):
            query = queries[row, token, wiring.head_order]
            expected = record.apply(query, keys[row], values[row], start + token, positions)
            if not np.abs(outputs[row, token, wiring.head_order] - expected).max() <= TOLERANCE:
                raise Unsupported(site.mix, f"does not compute plain attention (at position {start + token})")
