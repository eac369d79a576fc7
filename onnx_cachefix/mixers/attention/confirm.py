"""Step the source's layer and the record's formula on random data, and demand the same output."""

import numpy as np

from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.values import dims
from onnx_cachefix.mixers.attention.measure import Wiring, measure_gains
from onnx_cachefix.mixers.attention.slots import Slots
from onnx_cachefix.mixers.attention.view import View
from onnx_cachefix.ops.attention import Attention

TOLERANCE = 2e-3
CALLS = 4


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
