"""--quantize and tied weights: what is stored, what it loses, and that verification still sees faults."""

import importlib
import json
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import synthetic
from onnx import numpy_helper
from support import FUSED, LLAMA, Case, Driver, assert_matches, code_block, run, save, save_external, wide_and_tied

import onnx_cachefix
from onnx_cachefix import VerificationError
from onnx_cachefix.graph import build, cores, tensors
from onnx_cachefix.graph.nodes import kind, upstream
from onnx_cachefix.options import Quantization
from onnx_cachefix.run import ram
from onnx_cachefix.run.bundle import open_fixed
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import WidenedEngine
from onnx_cachefix.verification.packed import packed_matrices
from onnx_cachefix.weights import calibrate, packing, quantise, rounding, texts
from onnx_cachefix.weights.rounding import Feedback, Grid, round_group

GPT2, UNOPTIMISED = Case("tf5.27-gpt2"), Case("tf5.27-llama-unoptimized")
FLOAT = ir.DataType.FLOAT


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """An int4 file with query, key and value side by side, and its report."""
    path = tmp_path_factory.mktemp("packed") / "fixed.onnx"
    flags = "--quantize", "int4", "--target", "onnxruntime", "--sequence-length", 1, "--json"
    return path, json.loads(run(LLAMA.model, "-o", path, *flags).stdout)


def matrices(path, dtype=onnx.TensorProto.FLOAT):
    return [tuple(t.dims) for t in onnx.load(path).graph.initializer if t.data_type == dtype and len(t.dims) > 1]


def error_against_pytorch(path, case):
    """In standard deviations of the logits. A frozen cache is off by about 1."""
    tokens, logits, _ = case.reference()
    driver = Driver(path, 3, 32)
    found = np.hstack([driver(tokens[:, n : n + 1], [n]) for n in range(32)])
    return np.sqrt(np.mean((found - logits[:, :32]) ** 2)) / logits.std()


def test_the_check_stays_strict_and_the_loss_is_reported(packed):
    path, report = packed

    strict, as_it_runs = report["verification"]["checks"]
    loss = report["verification"]["loss"]
    assert (strict["metric"], strict["tolerance"]) == ("max", 0.002) and not as_it_runs["streamed"]
    assert 0.01 < loss["kl_divergence"] < 0.1 and 0.5 < loss["top_token_agreement"] < 1 and loss["tokens"] == 512
    assert report["quantized_to"] == onnx_cachefix.inspect(path)["quantized_to"] == "int4"
    assert 0.05 < error_against_pytorch(path, LLAMA) < 0.35
    assert f"KL divergence {loss['kl_divergence']:.2g}" in run("verify", LLAMA.model, path).stdout


def products(model):
    return [node for node in model.graph.node if node.op_type == "MatMulNBits"]


def swap_gate_and_up(model):
    split = next(node for node in model.graph.node if node.op_type == "Split")
    split.output[:] = split.output[::-1]


def read_the_first_layers_projections(model):
    first, second = (node for node in products(model) if ".packed" in node.input[1])
    second.input[1:] = first.input[1:]


def nudge_the_scale_of_attention(model):
    node = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    next(each for each in node.attribute if each.name == "scale").f *= 1.01


def change(model, name, function):
    tensor = next(each for each in model.graph.initializer if each.name == name)
    tensor.CopyFrom(numpy_helper.from_array(function(numpy_helper.to_array(tensor).copy()), name))


def flip_one_level(model):
    def flip(levels):
        levels[-1, -1, -1] ^= 0x80
        return levels

    change(model, products(model)[1].input[1], flip)


def stored_part(model, ending):
    return products(model)[1].input[1].removesuffix("levels") + ending


def inflate_scales(model):
    change(model, stored_part(model, "units"), lambda units: units * np.float32(1.25))


def halve_one_scale(model):
    def halve(counts):
        counts[-1, -1] //= 2
        return counts

    change(model, stored_part(model, "scales"), halve)


def flip_the_sign_of_a_scale(model):
    def flip(counts):
        counts[-1, -1] *= -1
        return counts

    change(model, stored_part(model, "scales"), flip)


def overflow_the_scales(model):
    change(model, stored_part(model, "units"), lambda units: np.full_like(units, 3e38))


def add_the_units(model):
    next(node for node in model.graph.node if node.output[0] == products(model)[1].input[2]).op_type = "Add"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (swap_gate_and_up, "limit is 0.002"),
        (read_the_first_layers_projections, "limit is 0.002"),
        (nudge_the_scale_of_attention, "limit is 0.002"),
        (flip_one_level, "not within a rounding step"),
        (inflate_scales, "not within a rounding step"),
        (halve_one_scale, "not within a rounding step"),
        (flip_the_sign_of_a_scale, "not within a rounding step"),
        pytest.param(overflow_the_scales, "not within a rounding step", marks=pytest.mark.filterwarnings("error")),
        (add_the_units, "limit is 0.002"),
    ],
)
def test_a_fault_in_a_quantised_file_is_caught(fault, message, packed, out):
    model = onnx.load(packed[0])
    fault(model)

    with pytest.raises(VerificationError, match=message):
        onnx_cachefix.verify(LLAMA.model, save(model, out))


def test_zero_points_are_verified_with_scales_of_either_type(tmp_path, out, monkeypatch):
    monkeypatch.setattr("synthetic.VOCABULARY", 96)
    monkeypatch.setattr("onnx_cachefix.targets.stored.quantise", partial(quantise.quantise, is_decoder=False))
    source = save(synthetic.build(synthetic.Spec(width=64, layers=1)), tmp_path / "source.onnx")
    onnx_cachefix.fix(source, out, quantize="int4", verify=False)
    unsigned, shifted, dropped = (onnx.load(out) for _ in range(3))
    change(unsigned, stored_part(unsigned, "scales"), lambda counts: counts.astype(np.uint8) * 2)
    change(unsigned, stored_part(unsigned, "units"), lambda units: units / 2)
    change(shifted, stored_part(shifted, "zero_points"), lambda zero_points: zero_points ^ 2)
    del products(dropped)[1].input[3]

    assert onnx_cachefix.verify(source, save(unsigned, out), assume_complete=True)["verified"]
    for faulty in (shifted, dropped):
        with pytest.raises(VerificationError, match="not within a rounding step"):
            onnx_cachefix.verify(source, save(faulty, out), assume_complete=True)


@pytest.mark.parametrize(
    ("spikes", "is_decoder", "in_8_bits"),
    [
        ({}, True, {"48", "49"}),
        ({"3": 500, "7": 5}, True, {"3", "49"}),
        ({"3": 500, "7": 40, "9": 90}, True, {"3", "9"}),
        ({"3": 500}, False, set()),
    ],
)
def test_a_decoder_has_8_bits_where_they_count_and_no_zero_points(spikes, is_decoder, in_8_bits):
    x, rng = build.variable(FLOAT, [1, 32]), np.random.default_rng(0)
    for number in range(50):
        x = build.op("MatMul", x, build.literal(rng.standard_normal((32, 32), np.float32), name=str(number)))
    outputs = [build.op("Identity", x)]

    quantise.quantise(outputs, Quantization.INT4, quantise.Calibration({}, spikes=spikes), is_decoder=is_decoder)

    nodes = [node for node in upstream(outputs) if kind(node) == quantise.PRODUCT]
    wide = {node.inputs[1].name.removesuffix(".levels") for node in nodes if node.attributes["bits"].value == 8}
    assert wide == in_8_bits and {len(node.inputs) for node in nodes} == {3 if is_decoder else 4}


def test_calibration_finds_a_spike():
    x, inputs = build.variable(FLOAT, [9, 32]), np.ones((9, 32), np.float32)
    y = build.op("MatMul", x, build.literal(np.eye(32, dtype=np.float32), name="w"))
    inputs[:3] *= np.float32([[100], [0], [np.inf]])

    found = calibrate.calibrate_on(SimpleNamespace(inputs=[x], outputs=[y], opsets={"": 18}), [[inputs]])

    assert found.spikes == {"w": pytest.approx(100)}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (GPT2, {"batch_size": 2, "sequence_length": 4, "last_token_logits": True}),
        (Case("tf4.52-gemma-merged"), {"target": "transformers-js", "dtype": "float16"}),
        (Case("tf5.27-phi3-unoptimized"), {}),
    ],
)
def test_int8_loses_little_and_stores_the_token_table_once(case, options, tmp_path, out):
    (tmp_path / "config.json").write_text("{}")
    folder = {"config": tmp_path} if "target" in options else {}
    source = save_external(onnx.load(case.model), tmp_path / "model.onnx")

    report = onnx_cachefix.fix(source, out, quantize="int8", **options, **folder)

    path = out / "onnx" / "model.onnx" if folder else out
    assert report["verification"]["loss"]["kl_divergence"] < 0.02
    assert not [warning for warning in report["warnings"] if "plainly" in warning]
    assert not [tensor.name for tensor in onnx.load(path).graph.initializer if tensor.dims in ([96, 32], [32, 96])]
    assert Counter(node.op_type for node in onnx.load(path).graph.node)["GatherBlockQuantized"] == 1


@pytest.mark.parametrize(
    ("quantize", "width", "stated"),
    [("int8", 32, [[0x80], [96, 1]]), ("int4", 32, [[0x88], [96, 1]])],
)
def test_the_lookup_spells_out_its_zero_points(quantize, width, stated, tmp_path, out, monkeypatch):
    monkeypatch.setattr("synthetic.VOCABULARY", 96)
    source = save(synthetic.build(synthetic.Spec(width=width, layers=1)), tmp_path / "source.onnx")

    onnx_cachefix.fix(source, out, quantize=quantize, verify=False)

    graph = onnx.load(out).graph
    lookup = next(node for node in graph.node if node.op_type == "GatherBlockQuantized")
    expanded = [name for node in graph.node if node.output[0] in lookup.input[3:] for name in node.input]
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in graph.initializer}
    assert [constants[name] for name in expanded] == stated


def test_a_tied_table_with_bytes_for_scales_is_one_matrix_to_verification(tmp_path, out):
    assert onnx_cachefix.fix(wide_and_tied(tmp_path), out, quantize="int4")["verified"]

    first, *_, last = packed_matrices(open_fixed(out).model).items()
    assert (kind(first[0]), kind(last[0])) == (quantise.LOOKUP, quantise.PRODUCT) and first[1] is last[1]


@pytest.mark.parametrize(("width", "asked", "largest"), [(128, 128, 128), (192, 128, 64)])
def test_each_matrix_takes_the_largest_block_that_divides_it(width, asked, largest, tmp_path, out, monkeypatch):
    monkeypatch.setattr("synthetic.VOCABULARY", 96)
    source = save(synthetic.build(synthetic.Spec(width=width, layers=1)), tmp_path / "source.onnx")

    report = onnx_cachefix.fix(source, out, quantize="int4", block_size=asked, assume_complete=True)

    forms = [{each.name: each.i for each in node.attribute} for node in products(onnx.load(out))]
    assert {form["block_size"] for form in forms if form["K"] == width} == {largest}
    assert report["verification"]["loss"] is not None


@pytest.mark.parametrize("options", [{"block_size": 64}, {"block_size": 48, "quantize": "int4"}])
def test_a_block_size_that_cannot_apply_is_refused(options, out):
    with pytest.raises(onnx_cachefix.UsageError, match="--block-size"):
        onnx_cachefix.fix(LLAMA.model, out, **options)


def test_without_the_memory_to_run_it_rounds_plainly_and_says_so(packed, out, monkeypatch):
    options = {"quantize": "int4", "target": "onnxruntime", "sequence_length": 1, "verify": False}
    onnx_cachefix.fix(LLAMA.model, out, **options)
    assert packed[0].read_bytes().startswith(out.read_bytes())  # the evidence follows
    monkeypatch.setattr(ram, "available_bytes", lambda: 1 << 20)

    report = onnx_cachefix.fix(LLAMA.model, out, **options)

    assert "rounded plainly" in report["warnings"][0] and "GB of memory" in report["warnings"][0]
    assert error_against_pytorch(packed[0], LLAMA) < error_against_pytorch(out, LLAMA) < 0.5


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("small_bytes", "too_many_rows", "effort"), [(1 << 30, 999, 4), (1 << 30, 160, 2), (1 << 10, 999, 1)]
)
def test_a_small_model_is_calibrated_as_widely_as_memory_allows(small_bytes, too_many_rows, effort, out, monkeypatch):
    source = save(synthetic.build(synthetic.Spec(width=1088, dim=16, layers=1)), out.with_name("model.onnx"))
    rows, groups, sample = [], set(), calibrate.sample
    monkeypatch.setattr(calibrate, "SMALL_BYTES", small_bytes)
    monkeypatch.setattr(calibrate, "sampling_obstacle", lambda *a: "no memory" if a[2].rows >= too_many_rows else None)
    monkeypatch.setattr(calibrate, "sample", lambda *a: rows.append(a[2].rows) or sample(*a))
    monkeypatch.setattr(packing, "round_group", lambda *a: groups.add(len(a[0])) or round_group(*a))

    assert onnx_cachefix.fix(source, out, quantize="int4", assume_complete=True)["verified"]
    assert (rows, max(groups)) == ([{4: 160, 2: 80, 1: 32}[effort]], min(512 * effort, 1088))


@pytest.mark.parametrize("has_rows_first", [True, False])
def test_the_texts_of_the_loss_share_the_calibrations_calls_and_do_not_guide_it(has_rows_first, fixed):
    model = open_fixed(fixed)
    tap = calibrate._Taps(model.model).values[0]
    tapped = replace(model, results=(model.results[0], tap if has_rows_first else build.op("Transpose", tap)))
    held_out = []

    seen = list(calibrate._tapped_calls(tapped, 96, calibrate.TEXTS, {}, held_out))

    alone = [call.others for call in texts.sample(tapped, 96, calibrate.TEXTS, "", {})]
    unseen = list(texts.sample(model, 96, texts.HELD_OUT, "", {})) if has_rows_first else []
    np.testing.assert_allclose(seen, alone, atol=1e-5)
    assert [call.tokens.tolist() for call in held_out] == [call.tokens.tolist() for call in unseen]


def test_fixing_samples_once_and_reports_the_loss_that_verify_does(out, monkeypatch):
    with monkeypatch.context() as patched:
        patched.delattr("onnx_cachefix.verification.loss.sample")
        found = onnx_cachefix.fix(LLAMA.model, out, quantize="int4")["verification"]["loss"]

    assert found == pytest.approx(onnx_cachefix.verify(LLAMA.model, out)["verification"]["loss"], rel=1e-3)


def test_tokens_are_drawn_by_their_probabilities(monkeypatch):
    monkeypatch.setattr(texts, "STRETCH", 3)
    rng, shares = np.random.default_rng(0), np.array([0.1, 0.2, 1e-30, 0.3, 1e-30, 0.15, 0.25], np.float32)

    drawn = [texts._drawn(np.log(shares) + 200, rng) for _ in range(2000)]

    assert np.bincount(drawn) / len(drawn) == pytest.approx(shares, abs=0.03)


def test_sampling_in_place_gives_the_same_logits(out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)
    fixed, tokens = open_fixed(out), np.arange(8).reshape(2, 4)

    def logits(in_place):
        conversation = Conversation(fixed, WidenedEngine(fixed, in_place=in_place), 2, 4)
        return [conversation.feed(tokens[:, [at]], np.full((2, 1), at))[0] for at in range(4)]

    assert np.array_equal(logits(True), logits(False))


def test_what_cannot_be_quantised_is_refused(out, monkeypatch):
    monkeypatch.setattr(calibrate, "sample", lambda *_: ())
    model = onnx.load(LLAMA.model)
    name = next(tensor.name for tensor in model.graph.initializer if tensor.dims == [96, 32])
    change(model, name, lambda table: np.where(table == table.max(), np.float32("inf"), table))

    with pytest.raises(onnx_cachefix.UnfixableError, match="holds NaN or infinity"):
        onnx_cachefix.fix(save_external(model, out.with_name("model.onnx")), out, quantize="int4", verify=False)
    with pytest.raises(onnx_cachefix.UnfixableError, match="No weight can be quantised"):
        onnx_cachefix.fix(Case("post-int8").model, out, quantize="int4")
    with pytest.raises(onnx_cachefix.UsageError, match="int4, int8"):
        onnx_cachefix.fix(LLAMA.model, out, quantize="int3")
    assert not out.exists()


def test_a_router_stays_as_it_is_but_not_the_projection_before_an_argmax():
    def times(x, name):
        weights = np.random.default_rng(len(name)).standard_normal((64, 64), np.float32)
        return build.op("MatMul", x, build.literal(weights, name=name))

    x = times(build.variable(FLOAT, [1, 64]), "up")
    shares, _ = build.multi_op("TopK", 2, build.op("Softmax", times(x, "router")), [1])
    outputs = [build.op("ArgMax", times(build.op("Mul", x, shares), "head"), axis=1)]

    quantise.quantise(outputs, Quantization.INT4, quantise.Calibration({}))

    assert [node.inputs[1].name for node in upstream(outputs) if kind(node) == "MatMul"] == ["router"]


def restored(levels, scales, *_):
    return levels * np.repeat(scales, len(levels) // len(scales), axis=0)


def test_threads_change_no_byte_and_tiles_hardly_the_loss(monkeypatch, tmp_path):
    def written(columns, threads):
        monkeypatch.setattr(packing, "COLUMNS", columns)
        monkeypatch.setattr(packing, "COLUMNS_PER_THREAD", 1)
        monkeypatch.setattr(cores, "THREADS", threads)
        onnx_cachefix.fix(LLAMA.model, out := tmp_path / f"{columns}-{threads}.onnx", quantize="int4", verify=False)
        return out

    tiled = written(40, 3)

    assert tiled.read_bytes() == written(40, 1).read_bytes()
    assert onnx_cachefix.verify(LLAMA.model, tiled)["verification"]["loss"]["kl_divergence"] == pytest.approx(
        onnx_cachefix.verify(LLAMA.model, written(8192, 1))["verification"]["loss"]["kl_divergence"], rel=0.05
    )


def test_correlated_inputs_lower_the_error_of_the_products():
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((16, 96)) * rng.lognormal(size=96)
    seen, unseen = rng.standard_normal((2, 500, 16)) @ mixing + rng.standard_normal((2, 500, 96))
    weights, moments = rng.standard_normal((96, 64), np.float32), seen.T @ seen

    plain, weighted, correlated = (
        np.mean((unseen @ (restored(*round_group(weights, each, Grid(4, FLOAT))) - weights)) ** 2)
        for each in (None, Feedback.of(np.diag(np.diag(moments)), 32), Feedback.of(moments, 32))
    )

    assert weighted < 0.8 * plain and correlated < 0.7 * weighted


@pytest.mark.parametrize(("bits", "block"), [(4, 32), (8, 32), (4, 64)])
@pytest.mark.parametrize("element", [FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
def test_no_weight_moves_by_more_than_a_step(bits, block, element):
    rng, grid = np.random.default_rng(0), Grid(bits, element, block)
    # Heavy tails, from subnormal sizes to the largest, then zeros, and equal peaks of both signs.
    columns = [rng.standard_t(2, (64, 400)).clip(-60, 60) * np.logspace(-9, 3, 400), np.zeros((64, 1))]
    weights = grid.storable(np.hstack([*columns, np.resize([1, -1], (64, 1))]))
    inputs = rng.standard_normal((20, 64)) * rng.lognormal(sigma=3, size=64)

    levels, scales, _ = round_group(weights, Feedback.of(inputs.T @ inputs, grid.block), grid)

    steps = grid.step(np.abs(weights).reshape(64 // block, block, -1).max(axis=1))
    assert (np.abs(restored(levels, scales) - weights) <= 1.001 * np.repeat(steps, block, axis=0)).all()
    assert np.array_equal(grid.storable(scales), scales) and levels.min() >= -grid.half and levels.max() < grid.half


@pytest.mark.parametrize("element", [FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_nor_does_it_with_bytes_for_scales_which_the_type_holds_exactly(element, has_zero_points):
    rng, grid = np.random.default_rng(0), Grid(4, element, has_zero_points=has_zero_points)
    # Blocks of both signs, of one, of zeros, and as small as a byte may follow.
    blocks = rng.uniform(-1, 1, (5, 32, 400))
    blocks[:, 0], blocks[:, 1] = 1, -1
    blocks[1], blocks[2], blocks[3] = np.abs(blocks[1]), 0, blocks[3] / rounding.MOST_UNITS
    weights = grid.storable(blocks.reshape(160, -1) * np.logspace(-9, 3, 400))
    inputs, units = rng.standard_normal((20, 160)), grid.units(np.abs(weights).max(axis=0))

    levels, scales, lowest = round_group(weights, Feedback.of(inputs.T @ inputs, grid.block), grid, units)

    steps = grid.step(np.abs(weights).reshape(5, 32, -1).max(axis=1))
    assert (np.abs(restored(levels, scales) - weights) <= 1.001 * np.repeat(steps, 32, axis=0)).all()
    assert np.array_equal(grid.storable(scales), scales) and np.isin(scales / units, range(-127, 128)).all()
    assert np.isin(-lowest, range(16)).all() and np.isin(levels - np.repeat(lowest, 32, axis=0), range(16)).all()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_block_that_no_byte_could_follow_keeps_its_matrix_on_floats(is_transposed):
    def compact(weights):
        tensor = tensors.transposed(ir.Tensor(weights.T.copy())) if is_transposed else ir.Tensor(weights)
        return packing.compact_matrix("w", tensor, None, Grid(4, FLOAT))

    weights = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    assert compact(weights) is not None
    weights[32:, 7] /= 1000
    assert compact(weights) is None


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_scales_are_bytes_in_the_file_and_constants_once_it_is_loaded(dtype, tmp_path, out, monkeypatch):
    monkeypatch.setattr("synthetic.VOCABULARY", 96)
    source = save(synthetic.build(synthetic.Spec(width=64, layers=1)), tmp_path / "source.onnx")
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC

    assert onnx_cachefix.fix(source, out, quantize="int4", dtype=dtype, assume_complete=True)["verified"]
    ort.InferenceSession(out, options)

    scales = [each for each in onnx.load(out).graph.initializer if each.name.endswith(".scales")]
    assert {each.data_type for each in scales} == {onnx.TensorProto.INT8}
    loaded = onnx.load(tmp_path / "loaded.onnx")
    readers = [node for node in loaded.graph.node if node.op_type in ("MatMulNBits", "GatherBlockQuantized")]
    assert {(node.op_type, len(node.input)) for node in readers} == {("MatMulNBits", 3), ("GatherBlockQuantized", 4)}
    assert {name for node in readers for name in node.input[2:]} <= {each.name for each in loaded.graph.initializer}


@pytest.mark.parametrize(
    ("first", "second", "limit"),
    [
        ({}, {"target": "onnxruntime", "batch_size": 1}, 0.002),
        pytest.param({"dtype": "float16"}, {"batch_size": 1}, 0.002, marks=pytest.mark.thorough),
        pytest.param({"dtype": "float16"}, {"dtype": "float32"}, 0.002, marks=pytest.mark.thorough),
        pytest.param({}, {"dtype": "float16"}, 0.05, marks=pytest.mark.thorough),
    ],
)
def test_a_file_with_bytes_for_scales_is_fixed_again(first, second, limit, tmp_path, out, monkeypatch):
    monkeypatch.setattr("synthetic.VOCABULARY", 96)
    source = save(synthetic.build(synthetic.Spec(width=64, layers=1)), tmp_path / "source.onnx")
    onnx_cachefix.fix(source, tmp_path / "first.onnx", quantize="int4", assume_complete=True, **first)

    report = onnx_cachefix.fix(tmp_path / "first.onnx", out, **second)

    assert report["verification"]["checks"][0]["tolerance"] == limit and report["quantized_to"] == "int4"
    assert (96, 2) in matrices(out, onnx.TensorProto.INT8)  # the table's scales


def test_a_matrix_is_transposed_in_stripes(monkeypatch):
    monkeypatch.setattr(tensors, "STRIPE_BYTES", 2000)
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 1000)
    matrix = np.arange(150 * 11, dtype=np.float32).reshape(150, 11)

    assert np.array_equal(tensors.transposed(ir.Tensor(matrix)).numpy(), matrix.T)


@pytest.mark.parametrize(
    ("case", "options", "copies"),
    [(GPT2, {}, 2), (GPT2, {"tie_weights": True}, 1), (UNOPTIMISED, {"tie_weights": True}, 2)],
)
def test_a_table_is_stored_once_if_it_is_tied(case, options, copies, out):
    onnx_cachefix.fix(case.model, out, verify=False, **options)

    # GPT-2's two packed projections have that shape too.
    assert sum(shape in ((96, 32), (32, 96)) for shape in matrices(out)) == copies + (case is GPT2) * 2
    assert_matches(out, case, length=40)


def quantise_dynamically(source, output):
    importlib.import_module("onnxruntime.quantization").quantize_dynamic(source, output, reduce_range=True)


def quantise_in_blocks(source, output):
    """The manual's recipe."""
    names = {"path": str(source), "smaller": str(output)}
    exec(code_block("docs/quantising.md", "python"), names)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:invalid value encountered in divide")  # theirs, on the padding token's zeros
@pytest.mark.parametrize("target", ["onnx", FUSED, "genai", "optimum", "transformers-js"])
def test_onnxruntimes_quantisers_shrink_all_of_it(target, out, config):
    options = {"onnx": {"tie_weights": True}, "onnxruntime": {}}.get(target, {"config": config})
    model = onnx.load(UNOPTIMISED.model)
    table, head = (tensor for tensor in model.graph.initializer if tensor.dims == [96, 32])
    head.raw_data = table.raw_data
    onnx_cachefix.fix(save(model, out.with_name("tied.onnx")), out, verify=False, target=target, **options)
    source, result = next(out.rglob("*.onnx")) if out.is_dir() else out, out.with_name("smaller.onnx")
    tokens = UNOPTIMISED.reference()[0][:, :20]
    logits = onnx_cachefix.Decoder(source, batch_size=3, provider="cpu").feed(tokens)
    assert (96, 32) not in matrices(source)

    for quantiser in (quantise_dynamically, quantise_in_blocks):
        quantiser(source, result)

        assert not [shape for shape in matrices(result) if min(shape) >= 32]
        found = onnx_cachefix.Decoder(result, batch_size=3, provider="cpu").feed(tokens)
        assert np.sqrt(np.mean((found - logits) ** 2)) < 0.5 * logits.std()
