"""When a layer fits no record: keep the source's attention, and make its caches inputs at the exported sizes."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis.attention.find import find_attention
from onnx_cachefix.analysis.attention.probe import Probe, Reading
from onnx_cachefix.errors import EXPORT_UNOPTIMISED, refusal
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, describe, kind, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.graph.values import Dims, dims, dtype
from onnx_cachefix.step.function import Dependence, Kind, State, Step


@dataclass(frozen=True)
class CacheLayout:
    """How one of a step's states is a cache of [rows, heads, length, dim]."""

    state: int
    # The state's axes in the cache's order, before those of the rows and the heads are merged.
    order: Dims
    shape: Dims


def cache_layout(state: State, step: Step) -> CacheLayout:
    """Raises `Unsupported` unless the state's write fills whole slots, each at its token's position."""
    shape, axis = dims(state.past), _slot_axis(state, step)
    others = [index for index in range(len(shape)) if index != axis]
    length, width = shape[axis], shape[others[-1]]
    heads, remainder = divmod(math.prod(shape) // (length * width), step.rows)
    if remainder or not heads:
        raise Unsupported(state.write, "writes a cache with no row for each sequence of the batch")
    return CacheLayout(step.states.index(state), (*others[:-1], axis, others[-1]), (step.rows, heads, length, width))


def _slot_axis(state: State, step: Step) -> int:
    """The axis along which the write fills whole slots, each at its token's position."""
    odd = Unsupported(state.write, "does not write whole slots of a cache of its own, one for each position")
    if state.frozen is None:
        raise odd
    shape, count = dims(state.past), step.count
    region = step.region([state.next], state.update, state.past)

    def fills(axis: int, start: int) -> bool:
        (written,) = region(np.ones(dims(state.update)), np.zeros(shape), *step.controls_at(start))
        slots = np.arange(shape[axis])
        return bool((np.moveaxis(written != 0, axis, -1) == ((slots >= start) & (slots < start + count))).all())

    for axis, length in enumerate(shape):
        if length > count and fills(axis, 0) and fills(axis, length - count):
            return axis
    raise odd


def cache_layouts(source: Step) -> list[tuple[CacheLayout, ...]]:
    """The caches of each layer that has its own, keys and values first, once the source's attention is seen to work."""
    step = source.copy()
    if rings := step.states_of(Kind.POSITIONS):
        raise Unsupported(rings[0].write, "notes positions in a buffer that all rows share")
    sites, dependence = find_attention(step).layers, Dependence.of(step)
    layers = list(dict.fromkeys(site.states for site in sites))
    states = [state for layer in layers for state in layer]
    if len(set(states)) < len(states):
        raise Unsupported(states[0].write, "writes more than the keys or the values of one layer")
    for state in states:
        _refuse_lost_choice(state)
    layouts = {state: cache_layout(state, step) for state in states}
    for site in sites:
        _require_sound_mask(Probe(site, step, dependence), layouts[site.states[0]].shape[2])
    return [tuple(layouts[state] for state in layer) for layer in layers]


def as_cache(state: State, layout: CacheLayout) -> tuple[ir.Value, ir.Value]:
    """Make the state's write read a cache, in place. Returns that cache before and after the write."""
    element, ordered = dtype(state.past), tuple(dims(state.past)[axis] for axis in layout.order)
    past = build.variable(element, layout.shape)
    restored = build.op("Transpose", build.reshape(past, ordered), perm=np.argsort(layout.order).tolist())
    build.replace(state.past, build.typed(restored, element, dims(state.past)))
    present = build.typed(build.op("Transpose", state.next, perm=layout.order), element, ordered)
    return past, build.reshape(present, layout.shape)


def _refuse_lost_choice(state: State) -> None:
    """Refuse a choice between the past and itself: an optimiser has merged the empty cache with what replaces it."""
    nodes = upstream([state.next], {state.update})
    carried = reached(nodes, [state.past])
    for node in (node for node in nodes if kind(node) == "Where" and node.outputs[0] in carried):
        if node.inputs[1] is node.inputs[2]:
            raise refusal(f"{describe(node)} resets or moves a cache, and the export has lost how", EXPORT_UNOPTIMISED)


def _require_sound_mask(probe: Probe, length: int) -> None:
    """Unwritten slots must not matter, and what this call and earlier ones write must."""
    rng = np.random.default_rng(0)
    count = probe.step.count
    data, other = ([_noise(value, rng) for value in probe.data] for _ in range(2))
    clean, dirty = (probe(data, 0, caches) for caches in (probe.caches(), probe.caches(rng)))
    if not np.allclose(clean.output, dirty.output, atol=1e-4):
        raise refusal(f"The attention at {describe(probe.site.mix)} depends on slots that were never written")

    def second_call(first: list[Array], second: list[Array], start: int, distance: int) -> Reading:
        caches = probe(first, start - distance, probe.caches()).caches
        return probe([data[0], *second[1:]], start, caches)

    def sees(start: int, distance: int) -> bool:
        """The earlier keys must matter, and so must the earlier values, even if one write stores both."""
        before, changed = (second_call(first, data, start, distance) for first in (data, other))
        singles = ([*data[:index], other[index], *data[index + 1 :]] for index in range(1, len(data)))
        pairs = [(before.keys, changed.keys), (before.values, changed.values)]
        pairs += [(before.output, second_call(first, data, start, distance).output) for first in singles]
        return not any(np.array_equal(*pair) for pair in pairs)

    last = length - count
    if np.array_equal(second_call(data, data, last, last).output, second_call(data, other, last, last).output):
        raise refusal(f"The attention at {describe(probe.site.mix)} does not see the tokens of a later call")
    # A dilated mask may pass over a call or two. A frozen one may have its first slots marked, as tracing leaves them,
    # so what the first call shows must hold for the last.
    distances = range(count, min(last, 8 * count) + 1, count)
    nearest = next((distance for distance in distances if sees(distance, distance)), None)
    if distances and (nearest is None or not sees(last, nearest)):
        raise refusal(
            f"The attention at {describe(probe.site.mix)} does not see the tokens of an earlier call, "
            "as if its mask were a frozen buffer too"
        )


def _noise(value: ir.Value, rng: np.random.Generator) -> Array:
    return rng.standard_normal(dims(value), np.float32) if value.dtype in FLOATS else rng.integers(1, 9, dims(value))
