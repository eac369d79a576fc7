"""Pinned sizes, last-token logits, per-row positions and conversion."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from support import (
    FUSED,
    LLAMA,
    Case,
    Driver,
    assert_follows,
    assert_matches,
    assert_refused,
    dimensions,
    run,
    save,
    save_external,
)

import onnx_cachefix
from onnx_cachefix.graph import tensors
from onnx_cachefix.weights import precision

VARIED = [Case(n) for n in ("tf4.52-gemma3-hybrid", "tf5.27-gpt2", "hand-alibi", "hand-shared", "hand-interleaved")]
BFLOAT16 = Case("tf4.57-qwen3-bf16")
each_target = pytest.mark.parametrize("target", ["onnx", FUSED])
each_varied = pytest.mark.parametrize("case", VARIED, ids=lambda case: case.name)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize(("batch", "count"), [(1, 5), (2, 1), (1, 1)])
def test_pinned_sizes_are_static(target, batch, count, out):
    sizes = ["--batch-size", batch, "--sequence-length", count, "--cache-length", 50]
    assert run(LLAMA.model, "-o", out, "--target", target, *sizes).returncode == 0

    model = onnx.load(out)
    assert [dimensions(value) for value in model.graph.input[:3]] == [[batch, count], [count], [batch, 2, 50, 16]]
    assert "Shape" not in {node.op_type for node in model.graph.node}
    assert_matches(out, batch=batch, length=50, chunks=[count])


@each_target
def test_pins_apply_to_an_export_of_other_sizes(target, out):
    case = Case("hand-moe-dense-b2s3")
    onnx_cachefix.fix(
        case.model, out, target=target, batch_size=5, sequence_length=2, cache_length=20, assume_complete=True
    )

    assert_matches(out, case, batch=5, length=20, chunks=[2])


@each_target
@each_varied
def test_last_token_logits(case, target, out):
    onnx_cachefix.fix(case.model, out, target=target, last_token_logits=True, assume_complete=True)
    tokens, logits, tolerance = case.reference()
    driver = Driver(out, 3, 50)

    assert dimensions(onnx.load(out).graph.output[0]) == ["batch_size", 1, 96]
    for start, end in ((0, 20), (20, 21), (21, 30)):
        np.testing.assert_allclose(
            driver(tokens[:, start:end], range(start, end)), logits[:, end - 1 : end], atol=tolerance
        )


def test_last_token_logits_skip_the_last_layers_work(out):
    onnx_cachefix.fix(LLAMA.model, out, last_token_logits=True, batch_size=1, sequence_length=7, cache_length=9)

    graph = onnx.shape_inference.infer_shapes(onnx.load(out), data_prop=True).graph
    shapes = {value.name: dimensions(value) for value in (*graph.value_info, *graph.output)}
    weights = {tensor.name for tensor in graph.initializer}
    tokens = [shapes[node.output[0]][1] for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    # Seven products in the first layer and the last layer's keys and values. Its other five and the head are spared.
    assert (tokens.count(7), tokens.count(1)) == (9, 6)


@each_target
@each_varied
def test_rows_at_different_positions_equal_each_row_alone(case, target, out):
    onnx_cachefix.fix(case.model, out, target=target, per_row_positions=True, assume_complete=True)
    tokens, logits, tolerance = case.reference()
    driver = Driver(out, 3, 50)

    # Prompts of 20, 5 and 13 tokens share a call. Then the first row is reused for another conversation.
    calls = [
        ([0, 1, 2], [0, 0, 0], 20),
        ([0, 1, 2], [20, 5, 13], 1),
        ([2, 1, 2], [0, 6, 14], 4),
        ([2, 1, 2], [4, 10, 18], 1),
    ]
    for rows, starts, count in calls:
        where = np.array(rows)[:, None], np.add.outer(starts, range(count))
        np.testing.assert_allclose(driver(tokens[where], where[1]), logits[where], atol=tolerance)


def float_types(path):
    graph = onnx.load(path).graph
    floats = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16}
    weights = {tensor.data_type for tensor in graph.initializer if np.prod(tensor.dims) > 500}
    return floats & (weights | {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)})


@each_target
@pytest.mark.parametrize("case", [BFLOAT16, Case("tf4.52-qwen2-fp16"), LLAMA, Case("hand-moe")], ids=lambda c: c.name)
@pytest.mark.parametrize(("dtype", "element"), [("float32", TensorProto.FLOAT), ("float16", TensorProto.FLOAT16)])
def test_conversion(case, dtype, element, target, out):
    onnx_cachefix.fix(case.model, out, target=target, dtype=dtype, assume_complete=True)

    onnx.checker.check_model(out, full_check=True)
    assert float_types(out) == {element}
    tokens, logits, _ = case.reference()
    assert_follows(out, tokens, logits, 0.1 * logits.std(), length=20)


@pytest.mark.parametrize("case", [BFLOAT16, LLAMA], ids=lambda case: case.name)
def test_angles_and_norms_stay_in_float32(case, out):
    onnx_cachefix.fix(case.model, out, dtype="float16", verify=False)

    graph = onnx.shape_inference.infer_shapes(onnx.load(out)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    kept = {types[node.output[0]] for node in graph.node if node.op_type in ("Cos", "Sin", "Pow", "ReduceMean")}
    assert kept == {TensorProto.FLOAT}


@pytest.mark.thorough
@each_target
def test_large_weights_are_converted_and_packed_in_blocks(target, tmp_path, monkeypatch):
    source = save_external(onnx.load(BFLOAT16.model), tmp_path / "model.onnx")
    whole, pieces = tmp_path / "whole" / "fixed.onnx", tmp_path / "pieces" / "fixed.onnx"
    onnx_cachefix.fix(source, whole, target=target, dtype="float16")
    monkeypatch.setattr(precision, "EAGER_ELEMENTS", 100)
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 700)

    onnx_cachefix.fix(source, pieces, target=target, dtype="float16")

    assert whole.with_suffix(".onnx.data").read_bytes() == pieces.with_suffix(".onnx.data").read_bytes()


@pytest.mark.parametrize("case", [BFLOAT16, LLAMA], ids=lambda case: case.name)
@pytest.mark.parametrize("large", [1e6, -1e6])
def test_a_weight_that_overflows_is_named(case, large, out):
    model = onnx.load(case.model)
    tensor = next(tensor for tensor in model.graph.initializer if "embed_tokens" in tensor.name)
    values = numpy_helper.to_array(tensor).copy()
    values[3, 3] = large
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))

    assert_refused(run(save(model, out.with_name("model.onnx")), "-o", out, "--dtype", "float16"), 4, tensor.name)
    assert not out.exists()


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--batch-size", "0"], "--batch-size"),
        (["--sequence-length", "9", "--cache-length", "8"], "cannot exceed"),
        (["--target", "genai"], "needs --config"),
        (["--config", "."], "cannot go with"),
        (["--target", "optimum", "--config", ".", "--per-row-positions"], "no cache_position"),
        (["--target", "genai", "--config", ".", "--cache-length", "8"], "chooses the sizes"),
    ],
)
def test_flags_that_cannot_go_together(flags, word, out):
    assert_refused(run(LLAMA.model, "-o", out, *flags), 2, word)
