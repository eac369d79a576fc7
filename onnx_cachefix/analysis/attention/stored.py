"""Read what a source's caches hold before its first call, such as a stored prompt, in the fixed file's layout."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnx_cachefix.analysis.attention.fallback import CacheLayout
from onnx_cachefix.analysis.attention.layers import Layer
from onnx_cachefix.analysis.attention.view import Policy, View
from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.step.function import Kind, Step
from onnx_cachefix.step.ops.op import PortKind

SIDES = (PortKind.KEYS, PortKind.VALUES)


def slots_of_layers(contents: Sequence[Array], views: Sequence[View], layers: Sequence[Layer]) -> dict[str, Array]:
    """Return each cache's filled slots by position. `contents` has an array for each buffer of slots."""
    if not contents:
        return {}
    owners = {layer.op.cache: (view, layer) for view, layer in reversed(list(zip(views, layers, strict=True)))}
    read = {number: _as_attention_reads(contents, *owners[number]) for number in sorted(owners)}
    filled = {number: _filled(pair) for number, pair in read.items()}
    counts = {}
    for number, (view, layer) in owners.items():
        slots, used = layer.slots, filled[number]
        if slots.policy is Policy.SHIFT_ALWAYS:
            used = slots.count - 1 - used
        count = int(used.max(initial=-1)) + 1
        # A rolling cache that is full does not show how many tokens it has seen.
        if not slots.rolls or count < slots.count - view.tokens * (slots.policy is Policy.SHIFT_ALWAYS):
            counts[number] = count
    if not counts:
        raise Unsupported(views[0].probe.site.states[0].write, "writes a rolling cache that is full of stored data")
    length, found = max(counts.values()), {}
    for number, pair in read.items():
        positions = owners[number][1].slots.held(length - 1)
        is_kept = (positions >= 0) & (positions < length)
        for side, cache in zip(SIDES, pair, strict=True):
            found[f"{side}_cache_{number}"] = placed = np.zeros((*cache.shape[:2], length, cache.shape[3]), np.float32)
            placed[:, :, positions[is_kept]] = cache[:, :, is_kept]
    return _without_blanks(found, views[0].tokens)


def slots_of_fallback(
    contents: Sequence[Array], step: Step, caches: Sequence[Sequence[CacheLayout]]
) -> dict[str, Array]:
    """Return the filled slots of caches that keep the source's own order."""
    if not contents:
        return {}
    held = dict(zip(step.states_of(Kind.SLOTS), contents, strict=True))
    names = {
        layout.state: f"{side}_cache_{number}"
        for number, layer in enumerate(caches)
        for side, layout in zip(SIDES, layer, strict=False)
    }
    others = [index for index in range(len(step.states)) if index not in names]
    names |= {index: f"state_{number}" for number, index in enumerate(others)}
    found = {
        names[layout.state]: held[step.states[layout.state]].transpose(layout.order).reshape(layout.shape)
        for layer in caches
        for layout in layer
    }
    return _without_blanks(found, step.count)


def _as_attention_reads(contents: Sequence[Array], view: View, layer: Layer) -> list[Array]:
    """Return the keys and the values in the source's slots, each [rows, kv_heads, slots, dim]."""
    probe, slots, tokens = view.probe, layer.slots, view.tokens
    held = dict(zip(probe.step.states_of(Kind.SLOTS), contents, strict=True))
    before = [*probe.caches()[: -len(probe.states)], *(held[state] for state in probe.states)]
    leaders = layer.wiring.head_order[:: view.heads // len(layer.wiring.key_index)]
    # Each call writes some slots, which the other one shows.
    first, last = (view.caches(probe(view.filled(0), start, before), leaders) for start in (0, slots.count - tokens))
    if slots.policy is Policy.SHIFT_ALWAYS:
        pair = [np.roll(each, tokens, axis=2) for each in first]
    else:
        pair = [np.concatenate([a[:, :, :tokens], b[:, :, tokens:]], 2) for a, b in zip(last, first, strict=True)]
    gains, own = view.caches(probe(view.filled(1), 0, probe.caches()), leaders), slots.slot_of(0, tokens - 1)
    return [each / gain[:, :, own, None] for each, gain in zip(pair, gains, strict=True)]


def _filled(caches: Sequence[Array]) -> Array:
    """Return the numbers of the slots that hold anything in any of the caches."""
    return np.unique(np.concatenate([np.flatnonzero(cache.any(axis=(0, 1, 3))) for cache in caches]))


def _without_blanks(caches: Mapping[str, Array], call_length: int) -> dict[str, Array]:
    """Return the caches up to their last filled slot, or none if they hold no beginning of a text.

    The slots of one call with nothing before them are what tracing left of its example.
    """
    filled = _filled(list(caches.values()))
    if not filled.size or (filled[0] > 0 and filled[-1] - filled[0] < call_length):
        return {}
    return {name: cache[:, :, : filled[-1] + 1].copy() for name, cache in caches.items()}
