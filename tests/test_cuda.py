"""What must hold of CUDA on a machine without a card. See also devices/."""

import onnx.parser
import onnx_ir as ir
import pytest
from support import LLAMA, Case, assert_refused, run

import onnx_cachefix
from onnx_cachefix.run import backends
from onnx_cachefix.run.backends import HOST
from onnx_cachefix.run.bundle import open_fixed
from onnx_cachefix.run.choice import choose_backend
from onnx_cachefix.run.engines import NativeEngine

CUDA = "CUDAExecutionProvider"
HAS_GPU = choose_backend("auto", None).backend.name == CUDA
without_gpu = pytest.mark.skipif(HAS_GPU, reason="CUDA works here")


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
