"""Every committed export, fixed and compared with PyTorch's own logits."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import FIXTURES, FUSED, Case, Driver, assert_matches, dimensions

import onnx_cachefix

NOT_FREED = {"hand-rolling", "hand-conv-state"}
FREED = [Case(path.name) for path in sorted((FIXTURES / "cases").iterdir()) if path.name not in NOT_FREED]


@pytest.mark.parametrize("case", FREED, ids=lambda case: case.name)
@pytest.mark.parametrize("target", ["onnx", pytest.param("onnxruntime", marks=[*FUSED.marks, pytest.mark.thorough])])
def test_matches_pytorch_at_other_sizes(case, target, out):
    report = onnx_cachefix.fix(case.model, out, target=target, strict=True, assume_complete=True)

    assert report["verified"]
    onnx.checker.check_model(out, full_check=True)
    assert_matches(out, case, batch=3, length=64)
    assert_matches(out, case, batch=1, length=13, chunks=[1])


@pytest.mark.parametrize("case", FREED, ids=lambda case: case.name)
def test_keeps_the_contract(case, out):
    onnx_cachefix.fix(case.model, out, verify=False)

    before, after = onnx.load(case.model).graph, onnx.load(out).graph
    layers = range(case.facts.get("cache_layers", case.facts["layers"]))
    caches = [f"{kind}_cache_{layer}" for layer in layers for kind in ("key", "value")]
    assert [value.name for value in after.input] == ["input_ids", "cache_position", *caches]
    assert [value.name for value in after.output] == [before.output[0].name, *(f"present_{name}" for name in caches)]
    assert [dimensions(value) for value in after.input[:2]] == [["batch_size", "sequence_length"], ["sequence_length"]]
    assert dimensions(after.output[0]) == ["batch_size", "sequence_length", 96]
    assert after.output[0].type.tensor_type.elem_type == before.output[0].type.tensor_type.elem_type
    for past, present in zip(after.input[2:], after.output[1:], strict=True):
        assert dimensions(past) == dimensions(present)
        assert dimensions(past)[::2] == ["batch_size", "cache_length"]
    assert {node.domain for node in after.node} == {""}
    matrices = {node.input[1] for node in before.node if node.op_type.startswith(("MatMul", "Gemm"))}
    kept = {numpy_helper.to_array(tensor).tobytes() for tensor in after.initializer}
    assert all(numpy_helper.to_array(t).tobytes() in kept for t in before.initializer if t.name in matrices)


@pytest.mark.parametrize(
    ("name", "field", "values"),
    [
        ("tf4.52-gemma3-hybrid", "window", [12, None]),
        ("tf4.52-mistral-window48", "window", [48, 48]),
        ("hand-ring", "window", [12, 12]),
        ("tf5.27-gemma2-softcap", "softcap", [5.0, 5.0]),
        ("tf4.52-gemma-merged", "kv_heads", [1, 1]),
        ("tf5.27-llama", "scale", [0.25, 0.25]),
        ("hand-alibi", "distance_bias", [True, True]),
        ("hand-sinks", "sinks", [True, True]),
        ("hand-shared", "cache", [0, 0]),
    ],
)
def test_measures_each_layer(name, field, values):
    assert [layer[field] for layer in onnx_cachefix.inspect(Case(name).model)["layers"]] == values


@pytest.mark.parametrize(("name", "limit"), [("tf5.27-gpt2", 128), ("hand-gptfast", 96), ("hand-slice", 96)])
def test_a_position_table_becomes_a_limit(name, limit, out):
    report = onnx_cachefix.fix(Case(name).model, out, verify=False)

    assert report["max_positions"] == limit
    assert any(f"below {limit}" in warning for warning in report["warnings"])
    metadata = {entry.key: entry.value for entry in onnx.load(out).metadata_props}
    assert metadata["onnx_cachefix.max_positions"] == str(limit)
    assert metadata["onnx_cachefix.format_version"] == "4"


def test_keys_are_keys_and_layers_are_in_order(out):
    onnx_cachefix.fix(Case("tf4.52-gemma-merged").model, out, verify=False)

    def second_step(changed):
        driver = Driver(out, 1, 8)
        driver([[5]], [0])
        if changed:
            driver.caches[changed][:, :, 0] += 1
        driver([[6]], [1])
        return {name: cache[:, :, 1] for name, cache in driver.caches.items()}

    plain = second_step(None)
    moved = [[not np.array_equal(new[name], plain[name]) for name in plain] for new in map(second_step, plain)]
    assert moved == [[False, False, True, True]] * 2 + [[False] * 4] * 2


def test_quantised_rows_do_not_affect_each_other(out):
    case = Case("post-int8")
    onnx_cachefix.fix(case.model, out, verify=False)
    tokens = case.reference()[0][:, :6]

    together, alone = Driver(out, 3, 8)(tokens, range(6)), Driver(out, 1, 8)(tokens[:1], range(6))

    np.testing.assert_allclose(together[:1], alone, atol=1e-4)
