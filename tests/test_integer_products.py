"""--quantize w8a8: what it loses, that verification sees its faults, and what it refuses."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import synthetic
from pairs import BART, T5, WHISPER
from support import LLAMA, Case, Driver, operators, run, save
from test_quantising import change, error_against_pytorch, swap_gate_and_up

import onnx_cachefix
from onnx_cachefix import UnfixableError, UsageError, VerificationError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.region import Region
from onnx_cachefix.options import Quantization
from onnx_cachefix.run.backends import CUDA
from onnx_cachefix.run.bundle import open_fixed
from onnx_cachefix.run.choice import MachineFault, require_support
from onnx_cachefix.weights import rotation
from onnx_cachefix.weights.quantise import Calibration, quantise

thorough = pytest.mark.thorough
PRODUCT = "MatMulIntegerToFloat"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A file with query, key and value side by side, and its report."""
    path = tmp_path_factory.mktemp("w8a8") / "fixed.onnx"
    return path, onnx_cachefix.fix(LLAMA.model, path, quantize="w8a8", target="onnxruntime", sequence_length=1)


def test_the_check_stays_strict_and_little_is_lost(written):
    path, report = written

    strict, as_it_runs = report["verification"]["checks"]
    assert (strict["metric"], strict["tolerance"]) == ("max", 0.002) and not as_it_runs["streamed"]
    assert 0 < report["verification"]["loss"]["kl_divergence"] < 0.005 and error_against_pytorch(path, LLAMA) < 0.06
    # The gate and its linear part are one product.
    assert (operators(path)[PRODUCT], operators(path)["QuantizeLinear"]) == (7, 7)
    assert "w8a8, for CPUs alone" in run("inspect", path).stdout


def test_no_row_affects_another(written):
    first, second = (Driver(written[0], 2, 8)([[5], [other]], [0])[0] for other in (6, 90))

    assert np.array_equal(first, second)


def products(model):
    return [node for node in model.graph.node if node.op_type == PRODUCT]


def factors_of(model):
    return products(model)[1].input[1].removesuffix("levels") + "factors"


def move_one_level(model):
    def move(levels):
        levels[-1, -1] += 2
        return levels

    change(model, products(model)[1].input[1], move)


def inflate_scales(model):
    change(model, products(model)[1].input[3], lambda scales: scales * np.float32(1.05))


def reverse_the_factors(model):
    change(model, factors_of(model), lambda factors: factors[::-1])


def go_past_the_largest_factor(model):
    """The product stays the same."""
    change(model, factors_of(model), lambda factors: factors * 64)
    change(model, products(model)[1].input[3], lambda scales: scales / 64)


def spoil_the_rotation(model):
    change(model, "hadamard", lambda signs: signs[::-1])


def clip_negative_inputs(model):
    next(node for node in model.graph.node if node.op_type == "Abs").op_type = "Relu"


def take_another_inputs_peaks(model):
    products(model)[1].input[2] = products(model)[0].input[2]


def shift_the_inputs(model):
    change(model, products(model)[0].input[4], lambda zero: np.array(zero - 1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (swap_gate_and_up, "limit is 0.002"),
        (move_one_level, "not within a rounding step"),
        pytest.param(spoil_the_rotation, "limit is 0.002", marks=thorough),
        pytest.param(clip_negative_inputs, "limit is 0.002", marks=thorough),
        pytest.param(take_another_inputs_peaks, "limit is 0.002", marks=thorough),
        pytest.param(shift_the_inputs, "limit is 0.002", marks=thorough),
        pytest.param(inflate_scales, "not within a rounding step", marks=thorough),
        pytest.param(reverse_the_factors, "not within a rounding step", marks=thorough),
        pytest.param(go_past_the_largest_factor, "not within a rounding step", marks=thorough),
    ],
)
def test_a_fault_is_caught(fault, message, written, out):
    model = onnx.load(written[0])
    fault(model)

    with pytest.raises(VerificationError, match=message):
        onnx_cachefix.verify(LLAMA.model, save(model, out))


def test_large_inputs_do_not_take_all_the_levels():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((200, 128), np.float32) * np.where(np.arange(128) % 50, 1, 60).astype(np.float32)
    weights = rng.standard_normal((128, 32), np.float32) / np.sqrt(np.mean(inputs**2, axis=0))[:, None]

    def error(calibration):
        x = build.variable(ir.DataType.FLOAT, [200, 128])
        y = build.op("Identity", build.op("MatMul", x, build.literal(weights, name="w")))
        quantise([y], Quantization.W8A8, calibration)
        return np.std(Region([x], [y], {"": 18})(inputs)[0] - inputs @ weights) / np.std(inputs @ weights)

    assert error(Calibration({"w": [inputs.T @ inputs]})) < min(0.03, error(Calibration({})) / 2)


def test_a_token_of_zeros_gives_zeros_and_one_of_nans_gives_nans():
    x = build.variable(ir.DataType.FLOAT, [3, 32])
    y = build.op("Identity", build.op("MatMul", x, build.literal(np.eye(32, dtype=np.float32), name="w")))
    inputs = np.repeat(np.float32([[0], [np.nan], [2]]), 32, axis=1)

    quantise([y], Quantization.W8A8, Calibration({}))

    np.testing.assert_allclose(Region([x], [y], {"": 18})(inputs)[0], inputs, rtol=0.01)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tf5.27-gpt2", {"last_token_logits": True}),
        pytest.param("tf4.52-gemma-bf16", {"dtype": "float32"}, marks=thorough),
        pytest.param("tf5.27-llama-unoptimized", {"opset": 18}, marks=thorough),
        pytest.param("tf5.27-gpt2", {"batch_size": 1, "cache_length": 24, "prefill_length": 6}, marks=thorough),
    ],
)
def test_each_matrix_is_stored_once_in_integers(name, options, out):
    report = onnx_cachefix.fix(Case(name).model, out, quantize="w8a8", **options)

    assert report["verification"]["checks"][0]["tolerance"] == 0.002
    assert report["verification"]["loss"]["kl_divergence"] < 0.02
    tables = [each.data_type for each in onnx.load(out).graph.initializer if each.dims in ([96, 32], [32, 96])]
    assert set(tables) == {onnx.TensorProto.INT8}


@thorough
def test_a_matrix_of_several_groups_is_verified(out, monkeypatch):
    monkeypatch.setattr("synthetic.VOCABULARY", 600)
    source = save(synthetic.build(synthetic.Spec(width=576, dim=16, layers=1)), out.with_name("model.onnx"))

    assert onnx_cachefix.fix(source, out, quantize="w8a8", assume_complete=True)["verified"]
    levels = [each for each in onnx.load(out).graph.initializer if each.data_type == onnx.TensorProto.INT8]
    assert max(np.abs(onnx.numpy_helper.to_array(each)).max() for each in levels) == rotation.WEIGHT_GRID.half - 1


@thorough
@pytest.mark.parametrize(
    ("pair", "target", "flags"),
    [(T5, "onnx", {"split_context": True}), (BART, "optimum", {}), (WHISPER, "genai", {})],
    ids=["t5", "bart", "whisper"],
)
def test_an_encoder_gets_integer_products_too(pair, target, flags, tmp_path):
    _, report = pair.fix(tmp_path, target, quantize="w8a8", **flags)

    (encoder,) = tmp_path.rglob("*encoder*.onnx")
    assert operators(encoder)[PRODUCT] and not [warning for warning in report["warnings"] if "plainly" in warning]
    assert 0 < report["verification"]["loss"]["kl_divergence"] < 0.05


@thorough
def test_a_fault_in_an_encoder_is_caught(tmp_path):
    out, _ = T5.fix(tmp_path, "onnx", quantize="w8a8", verify=False)
    (path,) = tmp_path.rglob("*encoder*.onnx")
    model = onnx.load(path)
    change(model, "hadamard", lambda signs: signs * np.float32(1.01))
    save(model, path)

    with pytest.raises(VerificationError, match=r"its encoder is off .* limit is 0\.002"):
        onnx_cachefix.verify(T5.model, out, encoder=T5.encoder)


@pytest.mark.parametrize(
    "options",
    [{"provider": "cuda"}, {"provider": "webgpu"}, {"provider": "qnn"}, {"dtype": "float16"}, {"block_size": 64}],
)
def test_a_flag_that_cannot_go_with_it_is_named(options, out):
    with pytest.raises(UsageError, match=f"w8a8.*--{next(iter(options)).replace('_', '-')}"):
        onnx_cachefix.fix(LLAMA.model, out, quantize="w8a8", **options)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("tf4.52-qwen2-fp16", "--dtype float32"), pytest.param("tf5.27-gpt-oss", "experts.*int8", marks=thorough)],
)
def test_a_model_that_it_cannot_take_is_refused(name, advice, out):
    with pytest.raises(UnfixableError, match=f"w8a8.*{advice}"):
        onnx_cachefix.fix(Case(name).model, out, quantize="w8a8")


def test_its_file_is_kept_from_a_gpu_and_from_being_fixed_again(written, out):
    with pytest.raises(MachineFault, match=r"w8a8.*--provider cpu"):
        require_support(replace(CUDA, flaw=None), open_fixed(written[0]))
    with pytest.raises(UnfixableError, match=r"w8a8.*original export"):
        onnx_cachefix.fix(written[0], out, batch_size=1)
