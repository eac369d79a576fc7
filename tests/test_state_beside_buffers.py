"""Histories and recurrent states that are inputs, beside buffers that are inputs too."""

import numpy as np
import pasts
import pytest
import synthetic
from pasts import END
from support import save
from synthetic import Effect, Spec
from test_forms import KERNEL, delayed

import onnx_cachefix
from onnx_cachefix import Decoder, UnfixableError

thorough = pytest.mark.thorough


def store(g, _, __, keys, values):
    indices = g.Unsqueeze("position", [1])
    news = {"keys": keys, "values": values}
    written = (
        g.ScatterND(name, indices, g.Transpose(new, perm=[1, 0, 2, 3]), name=f"next_{name}")
        for name, new in news.items()
    )
    return [g.Transpose(each, perm=[1, 2, 0, 3]) for each in written]


def with_state(shape, graph, twin, **sizes):
    spec = Spec(layers=1, store=store, effects=(Effect("x", graph, twin),), **sizes)
    model = synthetic.build(spec)
    for name in ("keys", "values"):
        pasts.declare(model, name, [spec.length, spec.batch, spec.kv_heads, spec.dim], f"next_{name}")
    return pasts.declare(model, "state", [spec.batch, *shape], "next_state"), spec


def with_history(start=-2, **sizes):
    def graph(g, x, spec):
        joined = g.Concat("state", g.Transpose(x, perm=[0, 2, 1]), axis=2)
        g.Slice(joined, [start], [END], [2], name="next_state")
        return g.Transpose(g.Conv(joined, KERNEL, group=spec.width), perm=[0, 2, 1])

    return with_state(
        [16, 2], graph, lambda x: sum(delayed(x, 2 - tap) * KERNEL[:, 0, tap] for tap in range(3)), **sizes
    )


def with_recurrence(**sizes):
    def graph(g, x, _):
        new = g.ReduceSum(g.Reshape(x, [0, 0, 4, 4]), [1], keepdims=0)
        return g.Add(x, g.Reshape(g.Add(g.Mul("state", 0.5), new, name="next_state"), [0, 1, -1]))

    return with_state([4, 4], graph, lambda x: x + sum(delayed(x, n) * 0.5**n for n in range(x.shape[1])), **sizes)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (with_history, {}),
        (with_recurrence, {}),
        pytest.param(with_history, {"symbolic": True}, marks=thorough),
        pytest.param(with_history, {"tokens": 3, "batch": 2}, marks=thorough),
        pytest.param(with_recurrence, {"batch": 2}, marks=thorough),
    ],
)
@pytest.mark.parametrize("verify", [False, pytest.param(True, marks=thorough)])
def test_the_state_is_kept(make, sizes, verify, out):
    model, spec = make(**sizes)
    report = onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=verify, strict=True)
    ids, logits, tolerance = synthetic.reference(spec, 20)

    assert (report["form"], report["other_states"]) == ("given", 1)
    np.testing.assert_allclose(Decoder(out, batch_size=3).feed(ids, all_logits=True), logits, atol=tolerance)


@pytest.mark.parametrize(
    "make",
    [lambda: with_history(1, symbolic=True), lambda: with_recurrence(symbolic=True), lambda: with_recurrence(tokens=3)],
    ids=["shift", "sum", "sum of three"],
)
def test_an_update_that_is_right_for_one_token_alone_is_refused(make, out):
    with pytest.raises(UnfixableError, match=r"several tokens change the state|tokens of one call meet"):
        onnx_cachefix.fix(save(make()[0], out.with_name("model.onnx")), out, verify=False)


def test_a_buffer_beside_a_state_is_still_held_to_its_write(out):
    (model, _), g = with_history(), synthetic.Graph("fade")
    model.graph.output[1].name = g.Mul("next_keys", 0.5)

    with pytest.raises(UnfixableError, match="changes a buffer after its write"):
        onnx_cachefix.fix(save(pasts.append(model, g), out.with_name("model.onnx")), out, verify=False)
