"""What makes a fixed file fast, read from its graph. Speed itself is measured in benchmarks/."""

import importlib
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from contract import Export
from support import FUSED, LLAMA, Case, Driver, needs_batched_chunks, open_session, reached_by

import onnx_cachefix
from onnx_cachefix.targets.lowering.microsoft import CONSTANT_ROWS

NAMES = [
    "tf4.52-llama",
    "tf5.27-llama-unoptimized",
    "tf5.27-gpt2",
    "tf4.52-qwen2-fp16",
    "tf4.57-qwen3-bf16",
    "hand-moe",
]
RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten"}


def fixed_graph(name, out, **options):
    onnx_cachefix.fix(Case(name).model, out, verify=False, **options)
    return onnx.load(out).graph


def optimise(source, path, level="ORT_ENABLE_ALL"):
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(path)
    open_session(source, options)
    return path


def as_run(path):
    """The graph after onnxruntime's own optimiser."""
    return onnx.load(optimise(path, path.with_name("as_run.onnx"))).graph


@pytest.mark.parametrize("name", [*NAMES, "tf4.52-gemma3-hybrid", "tf4.57-llama-opset23", "hand-alibi"])
def test_a_step_neither_copies_nor_casts_nor_transposes_a_cache(name, out):
    fixed_graph(name, out)

    graph = as_run(out)
    for cache in (value.name for value in graph.input[2:]):
        assert [node.op_type for node in graph.node if cache in node.input and node.op_type != "Shape"] == ["ScatterND"]
        (reader,) = (node for node in graph.node if f"present_{cache}" in node.input)
        if reader.op_type in ("Reshape", "Unsqueeze"):  # shares its input's buffer
            (reader,) = (node for node in graph.node if reader.output[0] in node.input)
        assert reader.op_type in ("MatMul", "FusedMatMul", "Attention")


def test_a_context_is_transposed_into_heads_and_no_further(out):
    onnx_cachefix.fix(Export("inputs", "tf5.27-whisper").model, out, verify=False)

    graph = as_run(out)
    context = reached_by(graph, ["encoder_hidden_states"]) - reached_by(graph, ["decoder_input_ids"])
    transposes = [node for node in graph.node if node.op_type == "Transpose" and node.input[0] in context]
    assert {tuple(node.attribute[0].ints) for node in transposes} == {(0, 2, 1, 3)}


@pytest.mark.parametrize("name", NAMES)
def test_no_weight_is_transposed_and_no_reshapes_are_chained(name, out):
    graph = fixed_graph(name, out)

    data = reached_by(graph, ["input_ids"])
    reshaped = {node.output[0] for node in graph.node if node.op_type in RESHAPES}
    assert not [node.name for node in graph.node if node.op_type == "Transpose" and node.input[0] not in data]
    assert not [node.name for node in graph.node if node.op_type in RESHAPES and node.input[0] in reshaped & data]


def test_masks_and_indices_are_computed_once_and_no_shape_depends_on_values(out):
    graph = fixed_graph("tf4.52-llama", out)

    counts = Counter(node.op_type for node in graph.node)
    # A Where for the mask, and one past the cache's end. Three Expands for the writes' indices, and two for the angles.
    assert (counts["Where"], counts["Cos"], counts["Expand"]) == (2, 1, 5)
    values = reached_by(graph, ["input_ids", "cache_position"])
    for node in graph.node:
        shape_inputs = {
            "Range": node.input,
            "Expand": node.input[1:],
            "Reshape": node.input[1:],
            "Slice": node.input[1:],
        }
        assert values.isdisjoint(shape_inputs.get(node.op_type, ()))


@pytest.mark.parametrize(
    "name", ["tf4.52-llama", "tf5.27-llama-unoptimized", "tf4.52-qwen2-fp16", "tf4.57-llama-opset23"]
)
def test_the_fused_target_takes_in_rotary_projections_and_norms(name, out):
    graph = fixed_graph(name, out, target="onnxruntime")

    counts = Counter(node.op_type for node in graph.node)
    assert (counts["GroupQueryAttention"], counts["SkipSimplifiedLayerNormalization"]) == (2, 4)
    for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
        assert node.input[7] and node.input[8]
        assert node.input[1:3] == ["", ""]


@pytest.mark.parametrize(("dtype", "fused"), [("float32", 5), ("float16", 0)])
def test_the_fused_target_joins_float32_layer_norms_with_their_additions(dtype, fused, out):
    graph = fixed_graph("tf5.27-gpt2", out, target="onnxruntime", dtype=dtype)

    counts = Counter(node.op_type for node in graph.node)
    assert (counts["SkipLayerNormalization"], counts["LayerNormalization"]) == (fused, 5 - fused)


@pytest.mark.parametrize(
    ("name", "rotations", "moves"),
    [
        ("tf4.52-llama", 4, True),
        ("hand-interleaved", 4, True),
        ("tf5.27-gpt2", 0, False),
        ("tf4.57-qwen3-bf16", 4, True),
    ],
)
def test_the_opset_moves_only_for_an_operator_that_is_used(name, rotations, moves, out):
    graph = fixed_graph(name, out)

    before, after = (onnx.load(path).opset_import[0].version for path in (Case(name).model, out))
    assert Counter(node.op_type for node in graph.node)["RotaryEmbedding"] == rotations
    assert after == (23 if moves else before)


def test_a_partial_interleaved_rotation_is_fused_on_its_own(out):
    graph = fixed_graph("hand-interleaved", out, target="onnxruntime")

    assert Counter(node.op_type for node in graph.node)["RotaryEmbedding"] == 4


def test_a_layer_that_the_fused_operator_cannot_express_says_so(out):
    report = onnx_cachefix.fix(Case("hand-alibi").model, out, target="onnxruntime", assume_complete=True)

    assert report["warnings"][0] == "2 of 2 layers keep standard operators: each has a distance bias or a chunked mask"


@pytest.mark.parametrize(("pins", "version"), [({}, "1.32.0"), ({"batch_size": 1}, "1.24.4")])
def test_the_minimum_runtime_is_recorded(pins, version, out):
    report = onnx_cachefix.fix(LLAMA.model, out, target="onnxruntime", verify=False, **pins)

    assert report["min_onnxruntime"] == version == onnx_cachefix.inspect(out)["min_onnxruntime"]


@needs_batched_chunks
@pytest.mark.parametrize(("name", "refuser"), [(LLAMA.name, "ScatterND"), ("tf5.27-gpt2", "GroupQueryAttention")])
def test_the_fused_target_does_not_write_past_the_cache(name, refuser, out):
    onnx_cachefix.fix(Case(name).model, out, target="onnxruntime", verify=False)
    session = open_session(out)
    caches = {each.name: np.zeros((1, each.shape[1], 4, each.shape[3]), "f") for each in session.get_inputs()[2:]}

    with pytest.raises(Exception, match=refuser):
        session.run(None, {"input_ids": np.array([[1]]), "cache_position": np.array([4]), **caches})


@pytest.mark.parametrize("name", [LLAMA.name, "tf4.52-gemma3-hybrid"])
def test_half_precision_rotary_tables_go_on_past_their_constant_rows(name, out):
    """No source reaches that far, so the fused file is compared with the default target's."""
    tokens, logits, _ = Case(name).reference()
    found = []
    for target in ("onnx", "onnxruntime"):
        onnx_cachefix.fix(Case(name).model, out, target=target, dtype="float16", batch_size=1, verify=False)
        driver = Driver(out, 1, CONSTANT_ROWS + 8)
        found.append(driver(tokens[:1, :16], CONSTANT_ROWS - 8 + np.arange(16)))
        found.append(driver.caches["key_cache_0"][..., -16:, :].astype(np.float32))

    np.testing.assert_allclose(found[3], found[1], rtol=0, atol=0.01 * found[1].std())
    np.testing.assert_allclose(found[2], found[0], rtol=0, atol=0.1 * logits.std())


def quantise(source, output):
    module = importlib.import_module("onnxruntime.quantization.matmul_nbits_quantizer")
    config = module.DefaultWeightOnlyQuantConfig(block_size=32, is_symmetric=False, bits=8)
    quantiser = module.MatMulNBitsQuantizer(onnx.load(source), bits=8, block_size=32, algo_config=config)
    quantiser.process()
    quantiser.model.save_model_to_file(str(output))
    assert sum(node.op_type == "MatMulNBits" for node in onnx.load(output).graph.node) >= 11
    return output


def assert_decodes(path):
    tokens, logits, _ = LLAMA.reference()
    driver = Driver(path, 3, 30)
    found = np.hstack([driver(tokens[:, :9], range(9)), *(driver(tokens[:, n : n + 1], [n]) for n in range(9, 30))])
    # A frozen cache is off by about one standard deviation on this scale.
    assert np.sqrt(np.mean((found - logits[:, :30]) ** 2)) < 0.05 * logits.std()


@pytest.mark.parametrize("target", ["onnx", FUSED])
def test_the_result_can_be_quantised(target, out):
    onnx_cachefix.fix(LLAMA.model, out, target=target, verify=False)

    assert_decodes(quantise(out, out.with_name("quantised.onnx")))


def test_a_quantised_export_can_be_fixed(out):
    onnx_cachefix.fix(quantise(LLAMA.model, out.with_name("quantised.onnx")), out, strict=True)

    assert_decodes(out)


@pytest.mark.parametrize("level", ["ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED"])
def test_an_export_that_onnxruntime_has_optimised_can_be_fixed(level, out):
    onnx_cachefix.fix(
        optimise(LLAMA.model, out.with_name("optimised.onnx"), level), out, strict=True, assume_complete=True
    )

    assert_decodes(out)


def test_the_norms_of_queries_and_keys_are_one_operator_each(out):
    case = Case("tf5.27-gemma3-window12")
    onnx_cachefix.fix(case.model, out, target="onnxruntime", batch_size=1)

    assert [node.op_type for node in onnx.load(out).graph.node].count("RMSNormalization") == 2 * case.facts["layers"]


def test_a_float32_weight_does_not_keep_a_bfloat16_norm_from_its_residual(out):
    """Gemma's. The weights stay whole in the file, so the strict check holds as it does for any other."""
    report = onnx_cachefix.fix(Case("tf4.52-gemma-bf16").model, out, target="onnxruntime", batch_size=1, provider="cpu")

    assert sum(node.op_type == "SkipSimplifiedLayerNormalization" for node in onnx.load(out).graph.node) == 4
    assert report["verification"]["checks"][0]["error"] < 1e-4
