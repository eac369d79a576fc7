"""Convolutions and linear attention in onnxruntime's fused operators, and what must keep standard ones."""

from collections import Counter

import numpy as np
import onnx
import pytest
import synthetic
from contract import Caller, Export, assert_equals_pytorch
from effects import noise
from support import needs_batched_chunks, open_session, save
from synthetic import Effect, Spec

import onnx_cachefix

pytestmark = needs_batched_chunks
MEMORY_OPERATORS = ("CausalConvWithState", "LinearAttention", "Conv", "Scan")
DELTA = Export("state", "tf5.27-qwen3.5")
HEADS, KEY_DIM, VALUE_DIM = 2, 4, 8


def memory_operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node if node.op_type in MEMORY_OPERATORS)


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        (DELTA.name, {"CausalConvWithState": 1, "LinearAttention": 1}),
        ("tf5.27-qwen3.5-bf16", {"CausalConvWithState": 1, "LinearAttention": 1}),
        ("tf5.27-lfm2-merged", {"CausalConvWithState": 2}),
        ("tf5.27-mamba", {"CausalConvWithState": 2, "Scan": 2}),
        ("linear-attention.raw", {"LinearAttention": 2}),
    ],
)
def test_what_is_confirmed_is_fused(name, operators, out):
    export = Export("state", name)
    report = onnx_cachefix.fix(export.model, out, target="onnxruntime", batch_size=1, verify=False)

    assert memory_operators(out) == operators and report["min_onnxruntime"] == "1.32.0"
    assert_equals_pytorch(out, export, batch=1)


def test_one_row_starts_afresh_over_nan_while_another_goes_on(out):
    onnx_cachefix.fix(DELTA.model, out, target="onnxruntime", per_row_positions=True, verify=False)
    session, arrays = open_session(out), DELTA.arrays()
    states = Caller(out, DELTA, batch=2, length=16).states

    for positions in (np.tile(np.arange(4), (2, 1)), np.add.outer([4, 0], np.arange(4))):
        for name in ("state_0", "state_1"):
            states[name][1] = np.nan
        at = ([[0], [1]], positions)
        logits, *presents = session.run(
            None, {"input_ids": arrays["tokens"][at], "cache_position": positions, **states}
        )
        states = dict(zip(states, presents, strict=True))
        np.testing.assert_allclose(logits, arrays["logits"][at], rtol=0, atol=DELTA.tolerance())


def recurrence(*, decay=None, delta=False, transposed=False, reads_past=False, changed=lambda g, state: state):
    """Linear attention on the embedding. `decay` is (g, gates [1, heads, key_dim, 1]) -> the factor."""

    def graph(g, x, spec):
        def by_head(seed, *shape):
            matrix = np.random.default_rng(seed).normal(0, 0.1, (spec.width, HEADS * max(shape)))
            return g.Reshape(g.Tanh(g.MatMul(x, matrix)), [1, HEADS, *shape])

        def stored(value):
            return g.Transpose(value, perm=[0, 1, 3, 2]) if transposed else value

        def read(state, vector):
            return g.ReduceSum(g.Mul(state, stored(vector)), [3 if transposed else 2])

        query, key, gates = (by_head(seed, KEY_DIM, 1) for seed in range(3))
        shape = (VALUE_DIM, KEY_DIM) if transposed else (KEY_DIM, VALUE_DIM)
        past = g.buffer("memory", np.zeros((1, HEADS, *shape)), "add_7")
        kept, new = g.Mul(past, decay(g, gates)) if decay else past, stored(by_head(3, 1, VALUE_DIM))
        if delta:
            new = g.Mul(g.Sub(new, read(kept, key)), by_head(4, 1, 1))
        state = g.Add(changed(g, kept), g.Mul(stored(key), new), name="add_7")
        result = read(g.Sub(state, kept) if reads_past else state, query)
        return g.Add(x, g.Reshape(result, [1, 1, spec.width]))

    return Spec(layers=1, signature=True, effects=(Effect("x", graph, None),))


def by_key(g, gates):
    return g.Exp(g.Neg(g.Abs(gates)))


def by_head(g, gates):
    return by_key(g, g.ReduceMean(gates, [2]))


RECURRENCES = {
    "plain": (recurrence(), "linear"),
    "a constant decay": (recurrence(decay=lambda g, _: np.abs(np.tanh(noise(HEADS, 1, 1)))), "gated"),
    "the delta rule": (recurrence(delta=True), "delta"),
    "a decay for each key": (recurrence(decay=by_key, delta=True), "gated_delta"),
    "stored by value": (recurrence(decay=by_head, delta=True, transposed=True), "gated_delta"),
    "a decay of either sign": (recurrence(decay=lambda g, gates: gates), None),
    "a bound that samples miss": (recurrence(changed=lambda g, state: g.Clip(state, -100.0, 100.0)), None),
    "another result": (recurrence(decay=by_head, reads_past=True), None),
}


@pytest.mark.parametrize(("spec", "rule"), RECURRENCES.values(), ids=RECURRENCES)
def test_a_recurrence_is_fused_only_if_it_is_the_operators_formula(spec, rule, tmp_path, out):
    source = save(synthetic.build(spec), tmp_path / "model.onnx")
    assert onnx_cachefix.fix(source, out, target="onnxruntime", strict=True)["verified"]

    attributes = [each for node in onnx.load(out).graph.node for each in node.attribute]
    assert [each.s.decode() for each in attributes if each.name == "update_rule"] == ([rule] if rule else [])
    assert memory_operators(out) == {"LinearAttention" if rule else "Scan": 1}
