"""CUDA: what runs on a GPU (`make test-gpu`), and what must happen without one. See also devices/."""

import os

import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest
from support import FUSED, LLAMA, Case, assert_refused, run

import onnx_cachefix
from onnx_cachefix.run import backends
from onnx_cachefix.run.backends import HOST
from onnx_cachefix.run.bundle import open_fixed
from onnx_cachefix.run.choice import choose_backend
from onnx_cachefix.run.engines import NativeEngine

CUDA = "CUDAExecutionProvider"
HAS_GPU = choose_backend("auto", None).backend.name == CUDA
without_gpu = pytest.mark.skipif(HAS_GPU, reason="CUDA works here")
NAMES = [
    "tf5.27-llama",
    "tf4.52-qwen2-fp16",
    "tf4.57-qwen3-bf16",
    "tf4.52-gemma-bf16",
    "tf4.52-gemma3-hybrid",
    "tf5.27-gemma2-softcap",
]


def on_gpu(test):
    """`make test-gpu` sets the variable, so that a GPU which does not load fails instead of being skipped."""
    skipped = not HAS_GPU and not os.environ.get("ONNX_CACHEFIX_REQUIRE_GPU")
    return pytest.mark.gpu(pytest.mark.skipif(skipped, reason=f"{CUDA} does not load here")(test))


@on_gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("target", ["onnx", FUSED])
@pytest.mark.parametrize("flags", [{}, {"last_token_logits": True, "per_row_positions": True}])
def test_verifies_on_cuda_in_its_own_precision(name, target, flags, out):
    own = Case(name).facts["dtype"]
    dtype = "float16" if own == "float32" and target == "onnxruntime" else None

    report = onnx_cachefix.fix(Case(name).model, out, provider="cuda", target=target, dtype=dtype, **flags)

    check = report["verification"]["checks"][-1]
    assert (check["provider"], check["precision"], check["arithmetic_on_cpu"]) == (CUDA, dtype or own, [])


@on_gpu
def test_arithmetic_that_falls_to_the_cpu_is_named(out):
    report = onnx_cachefix.fix(LLAMA.model, out, provider="cuda", target="onnxruntime", batch_size=1)

    assert "GroupQueryAttention" in report["verification"]["checks"][-1]["arithmetic_on_cpu"]


@on_gpu
@pytest.mark.parametrize("name", NAMES[:3])
def test_the_decoder_runs_on_cuda(name, out):
    onnx_cachefix.fix(Case(name).model, out, verify=False)
    tokens, logits, _ = Case(name).reference()
    decoder = onnx_cachefix.Decoder(out, batch_size=3, cache_length=32)

    assert decoder.provider == CUDA
    for start, end in ((0, 9), (9, 10), (10, 32)):
        assert np.sqrt(np.mean((decoder.feed(tokens[:, start:end]) - logits[:, end - 1]) ** 2)) < 0.1 * logits.std()


@without_gpu
def test_asking_for_cuda_and_not_getting_it_is_status_5(out):
    assert_refused(run(LLAMA.model, "-o", out, "--provider", "cuda"), 5, CUDA, "--provider cpu")
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("flags", "words"),
    [(("--device", -1), "from 0"), (("--provider", "webgpu", "--device", 1), "no choice of card")],
)
def test_a_device_that_cannot_be_meant_is_bad_usage(flags, words, out):
    assert_refused(run(LLAMA.model, "-o", out, *flags), 2, words)


@pytest.mark.parametrize("flags", [("--provider", "cpu"), ("--no-verify",)])
def test_a_cpu_user_is_told_how_to_run_bfloat16(flags, out):
    assert "--dtype float32 makes the file run" in run(Case("tf4.52-gemma-bf16").model, "-o", out, *flags).stdout


def test_a_cpu_user_hears_nothing_of_cuda(out):
    result = run(LLAMA.model, "-o", out, "--target", "onnxruntime", "--batch-size", 1, "--provider", "cpu")

    assert (result.returncode, result.stderr) == (0, "") and "cuda" not in result.stdout.replace(str(out), "").lower()


@pytest.mark.parametrize(
    ("past", "window", "is_wrong"),
    [("float16[1, 1, n, 512]", 4, True), ("float16[1, 1, n, 512]", -1, False), ("float16[1, 1, n, 256]", 4, False)],
)
def test_a_window_over_a_large_head_is_kept_from_cuda(past, window, is_wrong):
    """No file is written so now, but an earlier release or another tool may have."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["com.microsoft": 1]>
        g ({past} past, float16[] x) => (float16[] y) {{
            y = com.microsoft.GroupQueryAttention<local_window_size = {window}>(x, x, x, past, past)
        }}""")

    assert bool(backends.on_cuda(ir.from_proto(model).graph[0], 0)) == is_wrong


def test_arithmetic_on_shapes_is_not_counted_as_fallen(out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)

    operators = NativeEngine(open_fixed(out), HOST).arithmetic_on_cpu()

    assert {"MatMul", "Softmax", "ScatterND"} <= set(operators) and not {"Shape", "Range"} & set(operators)
