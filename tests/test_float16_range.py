"""--dtype float16 keeps in float32 what would overflow, and verification sees a file that does not."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import synthetic
from effects import LATE_EFFECTS
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import FUSED, LLAMA, Case, operators, save, write_configuration
from synthetic import Effect, Spec

import onnx_cachefix
from onnx_cachefix import UnfixableError, VerificationError
from onnx_cachefix.frontends.source import Hints
from onnx_cachefix.frontends.table import recover
from onnx_cachefix.graph.read import read
from onnx_cachefix.options import Precision
from onnx_cachefix.weights import ranges

THERE_AND_BACK = Effect("x", lambda g, x, _: g.Div(g.Div(g.Mul(g.Mul(x, 400.0), 400.0), 400.0), 400.0), lambda x: x)
FALLBACK = Spec(layers=1, effects=(LATE_EFFECTS["factor on the scores"], THERE_AND_BACK), signature=True)


def with_large_residual(case):
    """Every weight fits float16, and the products that are added to the residual stream do not."""
    model = onnx.load(case.model)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    added = {name for node in model.graph.node if node.op_type == "Add" for name in node.input}
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights and node.output[0] in added:
            array = numpy_helper.to_array(weights[node.input[1]])
            scaled = array.astype("f") * (60000 / np.abs(array.astype("f")).max())
            weights[node.input[1]].CopyFrom(numpy_helper.from_array(scaled.astype(array.dtype), node.input[1]))
    return model


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("tf5.27-llama-seq4", "onnx"),
        pytest.param("tf4.57-qwen3-bf16", "onnxruntime", marks=FUSED.marks),
        ("fallback", "onnx"),
    ],
)
def test_an_overflow_is_prevented_and_would_be_seen(name, target, out, monkeypatch):
    model = synthetic.build(FALLBACK) if name == "fallback" else with_large_residual(Case(name))
    source = save(model, out.with_name("model.onnx"))

    assert onnx_cachefix.fix(source, out, dtype="float16", target=target)["verified"]

    monkeypatch.setattr(ranges, "NEAR_LIMIT", np.inf)
    with pytest.raises(VerificationError, match="overflowing where float16 does"):
        onnx_cachefix.fix(source, out, dtype="float16", target=target)


def test_the_file_is_right_in_true_float16(out):
    spec = Spec(layers=1, effects=(THERE_AND_BACK,))
    onnx_cachefix.fix(save(synthetic.build(spec), out.with_name("model.onnx")), out, dtype="float16", verify=False)
    tokens, logits, _ = synthetic.reference(spec, 8)
    caches = {f"{kind}_cache_0": np.zeros((3, spec.kv_heads, 8, spec.dim), np.float16) for kind in ("key", "value")}

    found = ReferenceEvaluator(str(out)).run(None, {"ids": tokens, "position": np.arange(8), **caches})[0]

    assert found.dtype == np.float16
    np.testing.assert_allclose(found, logits, atol=0.02 * logits.std())


def test_a_model_far_from_the_limit_is_left_alone(out, monkeypatch):
    source = save(synthetic.build(replace(FALLBACK, effects=FALLBACK.effects[:1])), out.with_name("model.onnx"))
    onnx_cachefix.fix(source, out, dtype="float16", verify=False)
    measured = out.read_bytes()

    monkeypatch.setattr(ranges, "NEAR_LIMIT", np.inf)
    onnx_cachefix.fix(source, out, dtype="float16", verify=False)

    assert out.read_bytes() == measured


@pytest.mark.parametrize("name", ["tf5.27-llama-unoptimized", "hand-stacked"])
def test_streaming_the_weights_finds_the_same_values(name, monkeypatch):
    step = recover(read(Case(name).model), Hints()).step
    monkeypatch.setattr(ranges, "NEAR_LIMIT", 3.0)
    whole = ranges.measure_ranges(step, 40, Precision.FLOAT16)

    monkeypatch.setattr(ranges, "STREAMED_ELEMENTS", 0)
    monkeypatch.setattr(ranges, "BLOCK_ELEMENTS", 500)

    assert whole.large and ranges.measure_ranges(step, 40, Precision.FLOAT16).large == whole.large


def test_large_scores_keep_their_layer_in_float32(out):
    source = save(synthetic.build(Spec(layers=1, scale=5e3)), out.with_name("model.onnx"))

    onnx_cachefix.fix(source, out, dtype="float16", verify=False)

    assert {each.type.tensor_type.elem_type for each in onnx.load(out).graph.input[2:]} == {TensorProto.FLOAT}
    config = write_configuration(out.with_name("config"), LLAMA, vocab_size=synthetic.VOCABULARY, head_dim=8)
    with pytest.raises(UnfixableError, match="all caches in one type"):
        onnx_cachefix.fix(source, out.with_name("folder"), dtype="float16", target="optimum", config=config)


def casts(path):
    return sum(node.op_type == "Cast" for node in onnx.load(path).graph.node)


def pretend_a_loud_end(source, monkeypatch):
    """The stream's last sum is said to pass the limit by as much as SmolLM2's does."""
    step = recover(read(source), Hints()).step
    measure = ranges.measure_ranges
    sums = {node.outputs[0].name for node in step.nodes() if node.op_type == "Add" and node.outputs[0].shape[-1] > 16}
    last = [name for name in measure(step, 40, Precision.FLOAT16).levels if name in sums][-1]

    def with_a_loud_end(*arguments):
        found = measure(*arguments)
        loud = found.levels[last]._replace(peak=1.7 * ranges.NEAR_LIMIT)
        return replace(found, large=frozenset([last]), levels={**found.levels, last: loud})

    monkeypatch.setattr("onnx_cachefix.targets.passes.measure_ranges", with_a_loud_end)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param("tf5.27-llama", "onnxruntime", marks=FUSED.marks),
        *(
            pytest.param(name, "onnx", marks=pytest.mark.thorough)
            for name in ("tf5.27-gpt2", "tf5.27-gemma3-window12", "tf4.57-qwen3-bf16", "tf5.27-llama-unoptimized")
        ),
    ],
)
def test_a_large_stream_is_scaled_and_stays_in_float16(name, target, out, monkeypatch):
    plain = onnx_cachefix.fix(Case(name).model, out, dtype="float16", target=target, batch_size=1)
    unscaled, count = out.read_bytes(), casts(out)
    pretend_a_loud_end(Case(name).model, monkeypatch)
    report = onnx_cachefix.fix(Case(name).model, out, dtype="float16", target=target, batch_size=1)

    assert out.read_bytes() != unscaled and casts(out) == count and out.stat().st_size < len(unscaled) + 2000
    assert report["verification"]["checks"][0]["error"] < 1.5 * plain["verification"]["checks"][0]["error"]
    assert (report["min_onnxruntime"] == "1.32.0") == (target == "onnxruntime") and plain["min_onnxruntime"] != "1.32.0"


@pytest.mark.parametrize("is_shown", [False, True])
def test_a_tied_table_takes_the_factor_unless_the_last_hidden_state_is_an_output(is_shown, out, monkeypatch):
    model, g = onnx.load(LLAMA.model), synthetic.Graph("tied_")
    head, table = model.graph.node[-1], next(node for node in model.graph.node if "input_ids" in node.input).input[0]
    head.input[1] = g.Transpose(table)
    if is_shown:
        model.graph.output.append(onnx.helper.make_tensor_value_info(head.input[0], onnx.TensorProto.FLOAT, [1, 1, 32]))
    source = save(g.insert(model, head), out.with_name("source.onnx"))
    onnx_cachefix.fix(source, out, dtype="float16", verify=False)
    products = operators(out)["Mul"]
    pretend_a_loud_end(source, monkeypatch)

    report = onnx_cachefix.fix(source, out, dtype="float16", assume_complete=True)

    assert report["verification"]["checks"][0]["error"] < 5e-3 and operators(out)["Mul"] == products + is_shown
