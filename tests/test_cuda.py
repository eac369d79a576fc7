"""What must hold of CUDA on a machine without a card. See also devices/."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest
import synthetic
from support import FIXTURES, LLAMA, Case, assert_refused, dimensions, run, save, with_logits_far_from_zero
from test_rules import ONE_TOKEN

import onnx_cachefix
from onnx_cachefix.graph import build
from onnx_cachefix.graph.region import Region
from onnx_cachefix.run import backends
from onnx_cachefix.run.backends import HOST
from onnx_cachefix.run.bundle import open_fixed
from onnx_cachefix.run.choice import Choice, choose_backend
from onnx_cachefix.run.engines import NativeEngine, WidenedEngine
from onnx_cachefix.verification import compare, verdict
from onnx_cachefix.verification.arithmetic import EFFECTS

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
    ("past", "window", "sinks", "is_wrong"),
    [
        ("float16[1, 1, n, 512]", 4, "", True),
        ("float16[1, 1, n, 512]", -1, "", False),
        ("float16[1, 1, n, 256]", 4, "", False),
        ("bfloat16[1, 1, n, 64]", -1, "x", True),
        ("float[1, 1, n, 64]", -1, "x", False),
    ],
)
def test_sinks_and_a_window_over_a_large_head_are_kept_from_cuda(past, window, sinks, is_wrong):
    """No file is written so now, but an earlier release or another tool may have."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["com.microsoft": 1]>
        g ({past} past, float16[] x) => (float16[] y) {{
            y = com.microsoft.GroupQueryAttention<local_window_size = {window}>(x, x, x, past, past)
        }}""")
    model.graph.node[0].input.extend([*[""] * 6, sinks])

    assert bool(backends.on_cuda(ir.from_proto(model).graph[0])) == is_wrong


def test_one_side_of_each_product_has_all_of_its_matrices(tmp_path, out):
    """With three rows and three stored matrices, CUDA would give each row one matrix in place of all."""
    spec = synthetic.Spec(layers=1, extra=ONE_TOKEN["batched weights"])
    onnx_cachefix.fix(
        save(synthetic.build(spec), tmp_path / "source.onnx"),
        out,
        verify=False,
        batch_size=3,
        sequence_length=1,
        cache_length=12,
    )

    graph = onnx.shape_inference.infer_shapes(onnx.load(out), data_prop=True).graph
    shapes = {value.name: dimensions(value) for value in (*graph.value_info, *graph.output)}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    products = [[shapes[each][:-2] for each in (*n.input, *n.output)] for n in graph.node if n.op_type == "MatMul"]
    assert [3, 1, 3] in (result for *_, result in products) and all(result in sides for *sides, result in products)


def test_no_product_reads_the_cast_of_a_transpose(out):
    """CUDA would not load the file."""
    onnx_cachefix.fix(FIXTURES / "speech" / "gru-time-first" / "model.onnx", out, verify=False, dtype="float16")

    first = next(node for node in ir.load(out).graph if node.op_type == "MatMul").inputs[0].producer()
    assert (first.op_type, first.inputs[0].producer().op_type) == ("Transpose", "Cast")


def test_arithmetic_on_shapes_is_not_counted_as_fallen(out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)

    operators = NativeEngine(open_fixed(out), HOST).arithmetic_on_cpu()

    assert {"MatMul", "Softmax", "ScatterND"} <= set(operators) and not {"Shape", "Range"} & set(operators)


def test_the_spelled_out_rounding_is_bfloat16s():
    numbers = np.array([*np.random.default_rng(0).standard_normal(999) * 50, 0, -3e38, -np.inf], np.float32)
    given = build.variable(ir.DataType.FLOAT, [len(numbers)])

    (found,) = Region([given], [EFFECTS[ir.DataType.BFLOAT16](given)], {"": 18})(numbers)

    np.testing.assert_array_equal(found, [*numbers[:-2].astype(ir.DataType.BFLOAT16.numpy()), *numbers[-2:]])


@pytest.mark.parametrize("fault", [0, 1.5])
def test_a_card_may_be_off_by_bfloat16s_rounding_and_no_more(fault, out, monkeypatch):
    """This card is the CPU, with the logits rounded at the end."""

    class Card(WidenedEngine):
        def run(self, feeds):
            (logits,) = super().run(feeds)
            return [np.where(np.arange(96) % 2, logits + fault, logits).astype(ir.DataType.BFLOAT16.numpy())]

    card = replace(HOST, name="Card", missing_types=frozenset())
    monkeypatch.setattr(verdict, "choose_backend", lambda *_: Choice(card))
    monkeypatch.setattr(compare, "open_engine", lambda fixed, backend: (Card if backend else WidenedEngine)(fixed))
    source = with_logits_far_from_zero(out.with_name("source.onnx"))

    with pytest.raises(onnx_cachefix.VerificationError, match="on Card it is off") if fault else nullcontext():
        check = onnx_cachefix.fix(source, out, assume_complete=True)["verification"]["checks"][-1]

        assert check["provider"] == "Card" and 0.1 < check["error"] < check["tolerance"] < 2.5 * check["error"]
