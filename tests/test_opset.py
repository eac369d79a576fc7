"""--opset writes that opset, and spells out whatever came later."""

import numpy as np
import onnx
import pytest
from onnx import helper
from support import FIXTURES, LLAMA, Case, assert_matches, assert_refused, operators, run, save

import onnx_cachefix

thorough = pytest.mark.thorough


def assert_written_in(path, opset):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", opset)]
    assert model.ir_version == helper.find_min_ir_version_for(model.opset_import)


def with_last_node(path, opset, operator, *inputs, **attributes):
    """A Llama of that opset, whose logits go through one more operator."""
    model = onnx.load(LLAMA.model)
    model.opset_import[0].version, logits = opset, model.graph.output[0].name
    next(node for node in model.graph.node if logits in node.output).output[0] = "before"
    constants = [onnx.numpy_helper.from_array(array, f"given_{n}") for n, array in enumerate(inputs)]
    model.graph.initializer.extend(constants)
    model.graph.node.append(
        helper.make_node(operator, ["before", *(c.name for c in constants)], [logits], **attributes)
    )
    return save(model, path)


@pytest.mark.parametrize(
    ("name", "opset", "options"),
    [
        ("tf4.57-llama-opset23", 18, {}),
        ("tf5.27-gemma2-softcap", 19, {}),
        pytest.param("tf5.27-llama", 18, {"dtype": "float16"}, marks=thorough),
        pytest.param("tf5.27-gpt-oss", 18, {}, marks=thorough),
        pytest.param("tf5.27-gpt2", 23, {}, marks=thorough),
        pytest.param("../state/tf5.27-qwen3.5", 18, {}, marks=thorough),
        pytest.param("../state/forget-gate", 18, {}, marks=thorough),
    ],
)
def test_the_file_has_that_opset(name, opset, options, out):
    report = onnx_cachefix.fix(Case(name).model, out, provider="cpu", opset=opset, assume_complete=True, **options)

    assert report["verified"] and (report["min_onnxruntime"] is None) == (opset < 23)
    assert_written_in(out, opset)


@pytest.mark.parametrize(
    ("opset", "operator", "inputs", "attributes"),
    [
        (20, "Gelu", [], {}),
        (24, "Swish", [], {"alpha": 0.5}),
        (23, "RMSNormalization", [np.linspace(1, 2, 96, dtype=np.float32)[None]], {"axis": 1, "epsilon": 0.5}),
    ],
)
def test_later_operators_are_spelled_out(opset, operator, inputs, attributes, out):
    source = with_last_node(out.with_name("source.onnx"), opset, operator, *inputs, **attributes)

    assert onnx_cachefix.fix(source, out, provider="cpu", opset=18)["verified"]
    assert operator not in operators(out)
    assert_written_in(out, 18)


def test_what_the_opset_cannot_say_is_refused(out):
    source = with_last_node(out.with_name("source.onnx"), 20, "Pad", np.array([0, 0, 1, 0, 0, 1]), mode="wrap")

    assert_refused(run(source, "-o", out, "--opset", 18), 4, "--opset 18", "Pad node", "Use --opset 20")


@pytest.mark.parametrize(("opset", "words"), [(17, "from 18"), (999, "newer than onnxruntime")])
def test_an_unknown_opset_is_refused(opset, words, out):
    assert_refused(run(LLAMA.model, "-o", out, "--opset", opset), 2, "--opset", words)


@thorough
def test_an_encoder_has_that_opset_too(out):
    decoder, encoder = (FIXTURES / "pairs/pair-whisper" / name for name in ("model.onnx", "encoder.onnx"))

    assert onnx_cachefix.fix(decoder, out, provider="cpu", encoder=encoder, split_context=True, opset=18)["verified"]
    for name in ("fixed.onnx", "fixed.context.onnx", "fixed.encoder.onnx"):
        assert_written_in(out.with_name(name), 18)


def test_a_fixed_file_goes_to_an_older_opset_and_back(out):
    paths = [out.with_name(f"{name}.onnx") for name in ("later", "older", "back")]
    onnx_cachefix.fix(LLAMA.model, paths[0], verify=False)

    onnx_cachefix.fix(paths[0], paths[1], verify=False, opset=18)
    report = onnx_cachefix.fix(paths[1], paths[2], verify=False, tie_weights=True)

    assert_written_in(paths[1], 18)
    assert_matches(paths[1])
    assert "undoes the source's --opset 18" in report["warnings"][0]
