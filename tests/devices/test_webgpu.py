"""The WebGPU provider, on whatever Vulkan device there is. These numbers are real."""

import json

import numpy as np
import pytest
from agreement import assert_agrees
from mixtures import Spelling, llama_with
from support import FIXTURES, LLAMA, WIDE, Case, operators, run, wide_and_tied

import onnx_cachefix

pytestmark = pytest.mark.devices
WEBGPU = "WebGpuExecutionProvider"
FILES = [
    (LLAMA.name, {}),
    (LLAMA.name, {"target": "transformers-js"}),
    ("tf5.27-gemma2-softcap", {"last_token_logits": True, "per_row_positions": True}),
    ("tf4.52-gemma-bf16", {"dtype": "float16"}),
    ("tf4.52-qwen2-fp16", {}),
    ("tf5.27-gpt-oss", {}),
    ("hand-moe", {"target": "transformers-js"}),
]


@pytest.mark.parametrize(("name", "options"), FILES)
def test_a_file_is_verified_and_gives_pytorchs_logits(name, options, out, config):
    folder = {"config": config} if "target" in options else {}
    report = onnx_cachefix.fix(Case(name).model, out, provider="webgpu", assume_complete=True, **options, **folder)
    tokens, logits, _ = Case(name).reference()
    decoder = onnx_cachefix.Decoder(out, batch_size=3, cache_length=64, provider="webgpu")

    check = report["verification"]["checks"][-1]
    assert check["provider"] == decoder.provider == WEBGPU and "MatMul" not in check["arithmetic_on_cpu"]
    for start, end in ((0, 40), (40, 41), (41, 42), (42, 64)):
        assert_agrees(decoder.feed(tokens[:, start:end]), logits[:, end - 1], half=check["precision"] != "float32")


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (LLAMA.model, {"quantize": "int8"}),
        (LLAMA.model, {"quantize": "int4", "dtype": "float16"}),
        (WIDE, {"quantize": "int4"}),
        (wide_and_tied, {"quantize": "int4"}),
    ],
)
def test_a_quantised_file_is_verified(source, options, tmp_path, out):
    source = source(tmp_path) if callable(source) else source

    check = onnx_cachefix.fix(source, out, provider="webgpu", **options)["verification"]["checks"][-1]

    assert check["provider"] == WEBGPU and "MatMulNBits" not in check["arithmetic_on_cpu"]


@pytest.mark.parametrize(
    ("source", "fused"),
    [("state/tf5.27-mamba", "CausalConvWithState"), ("cases/hand-alibi", "SkipSimplifiedLayerNormalization")],
)
def test_the_fused_forms_that_it_is_given_agree_with_the_cpu(source, fused, out):
    onnx_cachefix.fix(FIXTURES / source / "model.onnx", out, target="onnxruntime", verify=False)
    on_cpu, on_gpu = (onnx_cachefix.Decoder(out, batch_size=3, provider=each) for each in ("cpu", "webgpu"))
    rng = np.random.default_rng(0)

    assert operators(out)[fused]
    for count in (40, 1, 5):
        tokens = rng.integers(24, size=(3, count))
        assert_agrees(on_gpu.feed(tokens), on_cpu.feed(tokens), half=False)


def test_quantised_experts_are_verified(out):
    source = llama_with(Spelling(width=64, inner=32), out.with_name("source.onnx"))

    report = onnx_cachefix.fix(source, out, provider="webgpu", quantize="int4")

    assert report["verification"]["checks"][-1]["provider"] == WEBGPU


def test_verify_and_generate_take_the_provider(out, config):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)
    arguments = "generate", out, "--tokenizer", config, "--prompt", "Hello", "--max-new-tokens", 8, "--json"

    checked = json.loads(run("verify", LLAMA.model, out, "--provider", "webgpu", "--json").stdout)
    on_cpu, on_gpu = (json.loads(run(*arguments, "--provider", each).stdout) for each in ("cpu", "webgpu"))

    assert checked["verification"]["provider"] == on_gpu["provider"] == WEBGPU
    assert on_gpu["tokens"] == on_cpu["tokens"]


def test_auto_does_not_take_it(out):
    assert onnx_cachefix.fix(LLAMA.model, out)["verification"]["provider"] != WEBGPU


@pytest.mark.parametrize(
    ("name", "target", "advice"),
    [("tf4.52-gemma-bf16", "onnx", "--dtype float16"), ("tf5.27-gemma2-softcap", "onnxruntime", "--target onnx")],
)
def test_what_it_cannot_run_rightly_is_refused(name, target, advice, out):
    result = run(Case(name).model, "-o", out, "--target", target, "--provider", "webgpu")
    assert result.returncode == 5 and advice in result.stderr and not out.exists()

    onnx_cachefix.fix(Case(name).model, out, target=target, verify=False)
    with pytest.raises(onnx_cachefix.CannotVerifyError, match=advice):
        onnx_cachefix.Decoder(out, provider="webgpu")


def test_a_machine_without_a_driver_is_status_5(out):
    result = run(LLAMA.model, "-o", out, "--provider", "webgpu", env={"VK_ICD_FILENAMES": str(out)})

    assert result.returncode == 5 and f"{WEBGPU} is installed but cannot load" in result.stderr
