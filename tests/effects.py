"""Extra state and late position effects for the decoders of synthetic.py, each in the graph and as a numpy twin."""

import numpy as np
from onnx import TensorProto
from synthetic import Effect

# Past every exported cache of the tests, and inside what they then run.
LATE = 21


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def earlier(x, distance=1):
    return np.pad(x, [(0, 0), (distance, 0), (0, 0)])[:, :-distance]


def token_shift(g, x, spec):
    return g.Add(x, g.Mul(g.buffer("previous", np.zeros((spec.batch, 1, spec.width)), "slice_1"), noise(spec.width)))


def convolution(g, x, spec):
    history = g.buffer("history", np.zeros((spec.batch, spec.width, 2)), "slice_1")
    window = g.Concat(history, g.Transpose(x, perm=[0, 2, 1]), axis=2)
    return g.Transpose(g.Conv(window, noise(spec.width, 1, 3), group=spec.width), perm=[0, 2, 1])


def convolved(x):
    taps = noise(x.shape[-1], 1, 3)[:, 0].T
    return earlier(x, 2) * taps[0] + earlier(x) * taps[1] + x * taps[2]


def running_sum(g, x, spec):
    total = g.Add(g.buffer("total", np.zeros((spec.batch, 1, spec.width)), "add_7"), x, name="add_7")
    return g.Add(x, g.Mul(total, 0.2))


def fast_weights(g, x, spec):
    """The next value has lost its name to a copy, as in Mamba."""
    past = g.buffer("weights", np.ones((spec.batch, spec.width, spec.width)), "copy_3")
    unit = g.Tanh(x)
    weights = g.Add(g.Mul(past, g.Sigmoid(x)), g.MatMul(g.Transpose(unit, perm=[0, 2, 1]), unit))
    return g.Add(x, g.Tanh(g.Mul(g.MatMul(unit, weights), 0.1)))


def with_fast_weights(x):
    weights, results = np.ones((len(x), x.shape[-1], x.shape[-1])), []
    for token in np.split(x, x.shape[1], axis=1):
        unit = np.tanh(token)
        weights = weights / (1 + np.exp(-token)) + unit.swapaxes(1, 2) @ unit
        results.append(token + np.tanh(0.1 * unit @ weights))
    return np.hstack(results)


def delayed_sum(g, x, spec):
    """The output reads the old state, so the update is dead code."""
    return g.Add(x, g.Mul(g.buffer("total", np.zeros((spec.batch, 1, spec.width)), "add_7"), 0.2))


def folded_counter(g, x, spec):
    g.mutations.append(("count", "add_7"))
    return g.Add(x, np.cos(0 * noise(spec.width)))


def counted(x):
    return x + np.cos(np.arange(x.shape[1])[:, None] * noise(x.shape[-1]))


MEMORIES = {
    "token shift": Effect("x", token_shift, lambda x: x + earlier(x) * noise(x.shape[-1])),
    "convolution": Effect("x", convolution, convolved),
    "running sum": Effect("x", running_sum, lambda x: x + 0.2 * x.cumsum(axis=1)),
    "fast weights": Effect("x", fast_weights, with_fast_weights),
    "delayed sum": Effect("x", delayed_sum, lambda x: x + 0.2 * earlier(x).cumsum(axis=1)),
    "folded counter": Effect("x", folded_counter, counted),
}
ZERO_GATE = Effect("x", lambda g, x, spec: g.Add(x, g.Mul(g.Sin(x), np.zeros((1, 1, spec.width)))), lambda x: x)


def late_factor(where):
    """From position `LATE` on, a factor of 3. The queries' axis is the last but one."""

    def graph(g, value, _):
        is_late = g.Cast(g.GreaterOrEqual(g.Unsqueeze("position", [1]), LATE), to=TensorProto.FLOAT)
        return g.Mul(value, g.Add(g.Mul(is_late, 2.0), 1.0))

    return Effect(where, graph, lambda value: value * np.where(np.arange(value.shape[-2]) >= LATE, 3, 1)[:, None])


def by_distance(where, graph, twin):
    """An effect of the queries' and the slots' positions."""

    def on_graph(g, value, spec):
        return graph(g, value, g.Unsqueeze("position", [1]), g.constant(np.arange(spec.length)))

    return Effect(where, on_graph, lambda value: twin(value, *np.ogrid[: value.shape[-1], : value.shape[-1]]))


LATE_EFFECTS = {
    "factor on the queries": late_factor("queries"),
    "factor on the scores": late_factor("scores"),
    "factor on the weights": late_factor("weights"),
    "a choice of scores": by_distance(
        "scores",
        lambda g, scores, at, _: g.Where(g.Less(at, LATE), scores, g.Mul(scores, 3.0)),
        lambda scores, at, _: np.where(at < LATE, scores, 3 * scores),
    ),
    "no score for far slots": by_distance(
        "scores",
        lambda g, scores, at, slot: g.Where(g.Less(g.Sub(at, slot), LATE), scores, 0.0),
        lambda scores, at, slot: np.where(at - slot < LATE, scores, 0),
    ),
    "bias on far slots": by_distance(
        "scores",
        lambda g, scores, at, slot: g.Add(scores, g.Cast(g.Greater(g.Sub(at, slot), LATE), to=TensorProto.FLOAT)),
        lambda scores, at, slot: scores + (at - slot > LATE),
    ),
    "two blocks": by_distance(
        "seen",
        lambda g, seen, at, slot: g.And(seen, g.Less(g.Sub(g.Div(at, 10), g.Div(slot, 10)), 2)),
        lambda seen, at, slot: seen & (at // 10 - slot // 10 < 2),
    ),
    "first slots and a window": by_distance(
        "seen",
        lambda g, seen, at, slot: g.And(seen, g.Or(g.Less(slot, 2), g.Less(g.Sub(at, slot), LATE))),
        lambda seen, at, slot: seen & ((slot < 2) | (at - slot < LATE)),
    ),
    "a late slot that is skipped": by_distance(
        "seen",
        lambda g, seen, at, slot: g.And(seen, g.Or(g.Not(g.Equal(slot, LATE)), g.Equal(at, slot))),
        lambda seen, at, slot: seen & ((slot != LATE) | (at == slot)),
    ),
}
