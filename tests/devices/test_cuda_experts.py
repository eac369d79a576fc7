"""Mixtures of experts on onnxruntime's CUDA provider. It runs over the stand-in, so no number is checked."""

import onnxruntime as ort
import pytest
from launches import trace_step
from mixtures import Spelling, llama_with
from support import Case, operators

import onnx_cachefix
from onnx_cachefix.run.bundle import open_fixed
from onnx_cachefix.run.choice import choose_backend
from onnx_cachefix.run.engines import NativeEngine

pytestmark = pytest.mark.devices


def assert_runs_on_the_device(path, downloads):
    assert NativeEngine(open_fixed(path), choose_backend("cuda", None).backend).arithmetic_on_cpu() == []
    assert len(trace_step(path).download) == downloads


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize(("name", "dtype"), [("tf5.27-gpt-oss", "float16"), ("tf5.27-qwen3-moe-bf16", None)])
def test_half_precision_experts_run(name, dtype, target, out):
    onnx_cachefix.fix(Case(name).model, out, verify=False, dtype=dtype, target=target)

    # Each Loop needs its number of turns on the host.
    assert_runs_on_the_device(out, Case(name).facts["layers"] if target == "onnx" else 0)


@pytest.mark.parametrize(("quantize", "block_size"), [("int4", 32), ("int8", 64)])
@pytest.mark.parametrize(("width", "inner", "loops"), [(64, 192, 0), (64, 32, 1)])
def test_quantised_experts_run(width, inner, loops, quantize, block_size, tmp_path, out):
    source = llama_with(Spelling(biases=True, width=width, inner=inner), tmp_path / "source.onnx")
    flags = {"quantize": quantize, "block_size": block_size, "dtype": "float16", "target": "onnxruntime"}

    onnx_cachefix.fix(source, out, verify=False, **flags)

    assert_runs_on_the_device(out, loops)


def test_per_head_norms_are_folded_into_attention(tmp_path, out):
    """onnxruntime does that to the spelling with Pow, on loading."""
    onnx_cachefix.fix(Case("tf5.27-qwen3-moe-bf16").model, out, verify=False, target="onnxruntime")
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")

    choose_backend("cuda", None).backend.open_session(str(out), options)

    counts = operators(tmp_path / "optimised.onnx")
    assert (counts["SimplifiedLayerNormalization"], counts["Pow"]) == (1, 0)  # the first norm has no residual
