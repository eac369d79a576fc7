"""What GroupQueryAttention must not be given, because some provider would get it wrong."""

import numpy as np
import onnx
import pytest
import synthetic
from onnx import TensorProto, helper
from support import Case, open_session, operators, save

import onnx_cachefix

LENGTH, WIDTH, HEADS = 12, 32, 2
FUSED = {"target": "onnxruntime", "batch_size": 1}


def rotary_model(head, *, own_positions):
    """One layer with a frozen cache. Its angles follow the input `position_ids`, or else the slot."""
    g, rng = synthetic.Graph(), np.random.default_rng(0)
    spec = synthetic.Spec(length=LENGTH, kv_heads=HEADS, dim=head)
    place = g.Cast("position_ids" if own_positions else "position", to=TensorProto.FLOAT)
    angles = g.Mul(place, np.tile(0.7 ** np.arange(head // 2), 2))

    def product(x, rows, columns):
        return g.MatMul(x, rng.standard_normal((rows, columns)) / rows**0.5)

    def turned(x):
        first, second = g.Split(x, outputs=2, axis=3, num_outputs=2)
        return g.Add(g.Mul(x, g.Cos(angles)), g.Mul(g.Concat(g.Neg(second), first, axis=3), g.Sin(angles)))

    x = g.Gather(rng.standard_normal((WIDTH, WIDTH)), "ids")
    q, k, v = (g.Reshape(product(x, WIDTH, HEADS * head), [1, 1, HEADS, head]) for _ in range(3))
    keys, values = (synthetic._write(g, spec, new, what) for new, what in ((turned(k), "keys"), (v, "values")))
    scores = g.MatMul(g.Transpose(turned(q), perm=[0, 2, 1, 3]), g.Transpose(keys, perm=[0, 1, 3, 2]))
    weights = g.Softmax(g.Where(g.LessOrEqual(np.arange(LENGTH), "position"), g.Mul(scores, 0.3), -1e30), axis=-1)
    g.Identity(product(g.Reshape(g.MatMul(weights, values), [1, 1, -1]), HEADS * head, WIDTH), name="logits")
    shapes = {"ids": [1, 1], "position": [1]} | ({"position_ids": [1, 1]} if own_positions else {})
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, shape) for name, shape in shapes.items()]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 1, WIDTH])
    graph = helper.make_graph(g.nodes, "rotary", inputs, [logits], g.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def test_a_rows_own_positions_keep_the_rotation_outside(tmp_path, out):
    """The operator finds its angles by slot. Positions with gaps show it, where a shift would cancel out."""
    plain, own = (save(rotary_model(16, own_positions=each), tmp_path / f"{each}.onnx") for each in (False, True))
    slots, empty = np.arange(6), np.zeros((1, HEADS, LENGTH, 16), "f")

    def logits(positions, **options):
        onnx_cachefix.fix(own, out, verify=False, **options)
        feeds = {"ids": slots[None], "position": slots, "position_ids": positions[None]}
        return open_session(out).run(["logits"], feeds | {"key_cache_0": empty, "value_cache_0": empty})[0]

    expected = logits(slots**2)
    np.testing.assert_allclose(logits(slots**2, **FUSED), expected, atol=1e-5)
    assert (operators(out)["GroupQueryAttention"], operators(out)["RotaryEmbedding"]) == (1, 2)
    assert np.abs(logits(slots, **FUSED) - expected).max() > 0.1
    onnx_cachefix.fix(plain, out, verify=False, **FUSED)
    assert (operators(out)["GroupQueryAttention"], operators(out)["RotaryEmbedding"]) == (1, 0)


def test_a_rotation_that_stays_outside_cannot_be_folded_in(tmp_path, out):
    """CUDA's optimiser looks for values that come straight from a product."""
    onnx_cachefix.fix(
        save(rotary_model(8, own_positions=False), tmp_path / "source.onnx"), out, assume_complete=True, **FUSED
    )

    producers = {name: node for node in onnx.load(out).graph.node for name in node.output}
    kinds = [producers[name].op_type for name in producers["present_key_cache_0"].input[:3]]
    assert kinds == ["RotaryEmbedding", "RotaryEmbedding", "Reshape"]


@pytest.mark.parametrize(
    ("head", "window", "dtype", "fused"),
    [
        (256, 5, "float16", 1),
        (264, 5, "float16", 0),
        (264, 5, None, 1),
        (512, None, "float16", 1),
        (520, None, "float16", 0),
    ],
)
def test_heads_that_cuda_gets_wrong_keep_standard_operators(head, window, dtype, fused, tmp_path, out):
    source = save(synthetic.build(synthetic.Spec(dim=head, window=window, layers=1)), tmp_path / "source.onnx")

    report = onnx_cachefix.fix(source, out, verify=False, dtype=dtype, **FUSED)

    assert operators(out)["GroupQueryAttention"] == fused
    assert sum("too large for CUDA" in warning for warning in report["warnings"]) == 1 - fused


@pytest.mark.parametrize(("dtype", "fused"), [("float16", 0), (None, 2)])
def test_sinks_in_half_precision_keep_standard_operators(dtype, fused, out):
    report = onnx_cachefix.fix(Case("hand-sinks").model, out, verify=False, dtype=dtype, **FUSED)

    assert operators(out)["GroupQueryAttention"] == fused
    assert any("has attention sinks" in warning for warning in report["warnings"]) == (not fused)
