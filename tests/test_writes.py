"""Caches that share a buffer, and caches whose old slots are changed on their way to attention."""

from dataclasses import replace

import numpy as np
import pytest
import synthetic
from effects import LATE, MEMORIES, noise
from onnx import TensorProto
from support import FUSED, assert_follows, save
from synthetic import Effect, Spec

import onnx_cachefix
from onnx_cachefix import UnfixableError


def fix(spec, out, **options):
    return onnx_cachefix.fix(
        save(synthetic.build(spec), out.with_name("model.onnx")), out, assume_complete=True, **options
    )


class SharedBuffer:
    """Keys and values paired along `axis` of [batch, heads, length, dim], and written as torch exports it."""

    def __init__(self, axis, *, stacked, for_all_layers, change=lambda g, old, spec: old):
        self.axis, self.stacked, self.for_all_layers, self.change = axis, stacked, for_all_layers, change

    def __call__(self, g, spec, layer, keys, values):
        shape = [spec.batch, spec.kv_heads, spec.length, spec.dim]
        paired = [*shape[: self.axis], 2, *shape[self.axis :]]
        if not layer or not self.for_all_layers:
            self.name = f"kv_{layer}"
            self.buffer = g.buffer(self.name, np.zeros([spec.layers] * self.for_all_layers + paired))
        pair = g.Gather(self.buffer, layer) if self.for_all_layers else self.buffer
        pair = self.change(g, pair, spec) if layer else pair
        new = [g.Transpose(each, perm=[0, 2, 1, 3]) for each in (keys, values)]
        if self.stacked:
            both = g.Concat(*(g.Unsqueeze(each, [self.axis]) for each in new), axis=self.axis)
            pair = self.write(g, pair, both, 2 + (self.axis <= 2), rank=5)
        else:
            for index, each in enumerate(new):
                part = self.write(g, g.Gather(pair, index, axis=self.axis), each, 2, rank=4)
                pair = self.put(g, pair, part, index, self.axis, shape)
        self.buffer = self.put(g, self.buffer, pair, layer, 0, paired) if self.for_all_layers else pair
        if layer == spec.layers - 1 or not self.for_all_layers:
            g.mutations.append((self.name, self.buffer))
        pair = g.Gather(self.buffer, layer) if self.for_all_layers else pair
        return [g.Gather(pair, index, axis=self.axis) for index in (0, 1)]

    @staticmethod
    def write(g, cache, new, axis, rank):
        order = [axis, *(each for each in range(rank) if each != axis)]
        cache, new = (g.Transpose(each, perm=order) for each in (cache, new))
        return g.Transpose(g.ScatterND(cache, g.Unsqueeze("position", [1]), new), perm=np.argsort(order).tolist())

    @staticmethod
    def put(g, buffer, part, index, axis, shape):
        return g.ScatterElements(
            buffer, np.expand_dims(np.full(shape, index), axis), g.Unsqueeze(part, [axis]), axis=axis
        )


# Two rows, two layers and a pair have one size, so that any of them could be taken for another.
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("axis", "stacked", "for_all_layers", "batch"),
    [
        (0, False, True, 1),
        (0, False, False, 2),
        (1, True, True, 2),
        (2, False, True, 2),
        (3, True, False, 1),
        (4, True, True, 1),
    ],
)
@pytest.mark.parametrize("target", ["onnx", FUSED])
def test_keys_and_values_may_share_a_buffer(target, axis, stacked, for_all_layers, batch, out):
    store = SharedBuffer(axis, stacked=stacked, for_all_layers=for_all_layers)
    spec = Spec(batch=batch, store=store, signature=True)

    report = fix(spec, out, strict=True, target=target)

    assert report["verification"]["evidence"] == "signature"
    assert_follows(out, *synthetic.reference(spec, 20))


def test_layers_may_choose_their_part_of_one_buffer(out):
    buffers = [np.zeros((3, 1, 2, 12, 8))] * 2

    def store(g, spec, layer, *new):
        here = g.And(np.arange(3).reshape(3, 1, 1, 1, 1) == layer, g.Equal(np.arange(12)[:, None], "position"))
        buffers[:] = (
            g.Where(here, g.Transpose(each, perm=[0, 2, 1, 3]), old) for each, old in zip(new, buffers, strict=True)
        )
        return [g.Gather(buffer, layer) for buffer in buffers]

    spec = Spec(layers=3, store=store)
    fix(spec, out, strict=True)

    assert_follows(out, *synthetic.reference(spec, 20))


def is_late(g):
    return g.GreaterOrEqual("position", LATE)


def as_factor(g, flags):
    return g.Cast(flags, to=TensorProto.FLOAT)


def slots(spec):
    return np.arange(spec.length).reshape(-1, 1, 1, 1)


# What happens to the old values [length, batch, heads, dim], and what is then left of slot `k` at position `q`.
CHANGES = {
    "late decay": (
        lambda g, old, _: g.Mul(old, g.Where(is_late(g), 0.9, 1.0)),
        lambda q, k: 0.9 ** np.maximum(q - np.maximum(k, LATE - 1), 0),
    ),
    "slow decay": (lambda g, old, _: g.Mul(old, 0.9999), lambda q, k: 0.9999 ** (q - k)),
    "periodic reset": (
        lambda g, old, _: g.Mul(old, as_factor(g, g.Not(g.Equal(g.Mod("position", LATE), 0)))),
        lambda q, k: q // LATE == k // LATE,
    ),
    "reset by choice": (
        lambda g, old, _: g.Where(g.Equal("position", LATE), 0.0, old),
        lambda q, k: (q < LATE) | (k >= LATE),
    ),
    "reset by a table": (
        lambda g, old, _: g.Mul(old, g.Gather(1.0 * (np.arange(64) != LATE), "position")),
        lambda q, k: (q < LATE) | (k >= LATE),
    ),
    "far slots cleared": (
        lambda g, old, spec: g.Where(g.Equal(g.Sub("position", LATE), slots(spec)), 0.0, old),
        lambda q, k: q - k < LATE,
    ),
}


def changing(name, **sizes):
    graph, left = CHANGES[name]

    def twin(weights):
        return weights * left(*np.ogrid[: weights.shape[-1], : weights.shape[-1]])

    effects = (Effect("old values", graph, None), Effect("weights", lambda g, weights, _: weights, twin))
    return Spec(layers=1, layout="LBHD", effects=effects, signature=True, **sizes)


@pytest.mark.parametrize(
    ("name", "length", "write"),
    [
        *((name, 40, "rows") for name in CHANGES),
        ("late decay", 12, "rows"),
        ("periodic reset", LATE, "rows"),
        ("periodic reset", 40, "where"),
    ],
)
def test_a_change_to_old_slots_is_kept(name, length, write, out):
    spec = changing(name, length=length, write=write)

    report = fix(spec, out)

    assert report["dimensions"]["cache_length"] == length
    assert "changes what a cache holds" in report["warnings"][0]
    assert_follows(out, *synthetic.reference(spec, length), batch=1, chunks=[1])


def test_a_reset_at_the_first_position_changes_nothing(out):
    reset = Effect("old values", lambda g, old, _: g.Where(g.Equal("position", 0), 0.0, old), None)
    spec = Spec(effects=(reset,))

    fix(spec, out, strict=True)

    assert_follows(out, *synthetic.reference(spec, 20))


def merged_with_its_reset(g, old, _):
    empty = g.constant(old)
    return g.Where(g.Equal("position", LATE), empty, empty)


def late_history(g, x, spec):
    history = CHANGES["late decay"][0](g, g.buffer("history", np.zeros((1, spec.width, 2))), spec)
    window = g.Concat(history, g.Transpose(x, perm=[0, 2, 1]), axis=2)
    return g.Transpose(g.Conv(window, noise(spec.width, 1, 3), group=spec.width), perm=[0, 2, 1])


def decayed_history(g, x, spec):
    result = MEMORIES["convolution"].graph(g, x, spec)
    join = next(node for node in g.nodes if "history" in node.input)
    join.input[0] = g.Mul("history", 0.9)
    g.nodes.insert(0, g.nodes.pop())
    return result


def with_effect(where, graph):
    return Spec(effects=(Effect(where, graph, None),), signature=True)


LOST = {
    "a decay in a shared buffer": (
        Spec(store=SharedBuffer(0, stacked=False, for_all_layers=True, change=CHANGES["late decay"][0])),
        "changes a cache before",
    ),
    "a decay by a table of the cache's size": (
        with_effect("old values", lambda g, old, _: g.Mul(old, 1 + 0.1 * noise(*old.shape))),
        "changes a cache before",
    ),
    "a decay in a cache that shifts": (replace(changing("late decay"), write="shift"), "changes what a cache holds"),
    "a reset that was merged": (with_effect("old values", merged_with_its_reset), "has lost how"),
    "a reset after the write": (with_effect("written values", CHANGES["reset by choice"][0]), "changes the buffer"),
    "a decayed history": (with_effect("x", decayed_history), "changes the history"),
    "a late decay of a history": (with_effect("x", late_history), "before the tokens of a Conv"),
}


@pytest.mark.parametrize("name", LOST)
def test_a_change_that_cannot_be_kept_is_refused(name, out):
    spec, words = LOST[name]

    with pytest.raises(UnfixableError, match=words) as refusal:
        fix(spec, out, verify=False)

    assert "'None'" not in str(refusal.value)


def test_a_late_factor_after_the_write_is_kept(out):
    factor = Effect("written values", lambda g, values, _: g.Mul(values, g.Where(is_late(g), 3.0, 1.0)), None)
    twin = Effect("weights", lambda g, weights, _: weights, lambda w: w * np.where(np.arange(40) < LATE, 1, 3)[:, None])
    spec = Spec(layers=1, length=40, effects=(factor, twin))

    fix(spec, out)

    assert_follows(out, *synthetic.reference(spec, 40), batch=1, chunks=[1])


def writing_at(place):
    def store(g, spec, _, *new):
        empty, at = np.zeros((spec.length, spec.batch, spec.kv_heads, spec.dim)), g.Unsqueeze(place(g), [1])
        caches = (g.ScatterND(empty, at, g.Transpose(each, perm=[1, 0, 2, 3])) for each in new)
        return [g.Transpose(cache, perm=[1, 2, 0, 3]) for cache in caches]

    return store


def test_a_write_that_turns_past_the_exported_cache_keeps_its_length(out):
    report = fix(Spec(store=writing_at(lambda g: g.Mod("position", LATE))), out)

    assert report["dimensions"] == {"batch_size": None, "sequence_length": None, "cache_length": 12}


def test_a_write_that_strays_inside_the_exported_cache_is_not_replaced(out):
    strays = writing_at(lambda g: g.Where(g.Equal("position", LATE), 0, "position"))

    report = onnx_cachefix.inspect(save(synthetic.build(Spec(length=40, store=strays)), out))

    assert f"does not compute plain attention (at position {LATE})" in report["warnings"][0]
