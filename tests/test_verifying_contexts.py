"""The verifier gives each context the shape and the size that the source means it to have."""

import numpy as np
import pytest
import synthetic
from onnx import TensorProto, helper
from support import FIXTURES, FUSED, save
from synthetic import Effect, Spec

import onnx_cachefix
from onnx_cachefix import UsageError, VerificationError
from onnx_cachefix.verification import oracle

WIDTH = Spec().width


def with_inputs(spec, **shapes):
    model = synthetic.build(spec)
    model.graph.input.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items())
    return model


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"target": "onnxruntime", "split_context": True}, marks=FUSED.marks)]
)
def test_a_row_that_starts_again_gets_its_own_context(options, out):
    source = FIXTURES / "inputs" / "tf5.27-whisper" / "model.onnx"

    assert onnx_cachefix.fix(source, out, per_row_positions=True, **options)["verified"]


@pytest.mark.parametrize(("rows", "rank"), [(1, 3), (1, 1), (2, 2)])
def test_an_adapters_matrices_and_its_factor_are_one_for_all_rows(rows, rank, out):
    rng = np.random.default_rng(0)
    given = {
        "down": rng.normal(0, 0.3, (WIDTH, rank)),
        "up": rng.normal(0, 0.3, (rank, WIDTH)),
        "factor": np.array(0.7),
    }
    adapter = Effect(
        "x",
        lambda g, x, _: g.Add(x, g.Mul(g.MatMul(g.MatMul(x, "down"), "up"), "factor")),
        lambda x: x + x @ given["down"] @ given["up"] * given["factor"],
    )
    spec = Spec(batch=rows, layers=1, effects=(adapter,))
    source = save(with_inputs(spec, **{name: each.shape for name, each in given.items()}), out.with_name("model.onnx"))
    tokens, logits, _ = synthetic.reference(spec, 12)

    def reference(**changed):
        np.savez(out.with_name("reference.npz"), tokens=tokens, logits=logits, **given | changed)
        return out.with_name("reference.npz")

    assert onnx_cachefix.fix(source, out, reference=reference())["verification"]["evidence"] == "reference"
    with pytest.raises(VerificationError, match="The fixed file is off by"):
        onnx_cachefix.verify(source, out, reference=reference(up=-given["up"]))
    with pytest.raises(UsageError, match="needs 'down'"):
        onnx_cachefix.verify(source, out, reference=reference(down=given["down"][0]))


def test_a_context_is_sampled_small_where_the_model_magnifies_its_rounding(out, monkeypatch):
    def waves(g, x, _):
        mixed = g.MatMul("style", np.random.default_rng(0).normal(0, 0.25, (WIDTH, WIDTH)))
        return g.Add(x, g.Sin(g.Mul(g.Pow(mixed, 3.0), 2e3)))

    spec = Spec(layers=1, effects=(Effect("x", waves, None),))
    source = save(with_inputs(spec, style=[1, WIDTH]), out.with_name("model.onnx"))

    assert onnx_cachefix.fix(source, out, dtype="float16", assume_complete=True)["verified"]

    monkeypatch.setattr(oracle, "CONTEXT_SIZES", (1,))
    with pytest.raises(VerificationError, match="is off by"):
        onnx_cachefix.verify(source, out)
