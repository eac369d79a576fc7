"""Our own files and folders as sources."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
import synthetic
from contract import Export, assert_equals_pytorch
from support import FIXTURES, LLAMA, Case, assert_matches, assert_refused, needs_batched_chunks, run, save, snapshot

import onnx_cachefix
from onnx_cachefix import Decoder, UnfixableError

FUSED = {"target": "onnxruntime"}
thorough = pytest.mark.thorough


def operators(path):
    return sorted(node.op_type for node in onnx.load(path).graph.node if node.domain)


@pytest.mark.thorough
@needs_batched_chunks
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("tf5.27-gemma3-window12", {**FUSED, "window_caches": True, "per_row_positions": True}),
        ("tf5.27-llama", {"batch_size": 2, "sequence_length": 4, "cache_length": 30, "tie_weights": True}),
        ("tf5.27-llama", {"target": "optimum"}),
        pytest.param("tf5.27-llama", {"target": "genai"}, marks=thorough),
        pytest.param("tf5.27-gpt2", {"target": "transformers-js"}, marks=thorough),
        pytest.param("tf5.27-gpt2", FUSED, marks=thorough),
        pytest.param("tf5.27-gemma2-softcap", FUSED, marks=thorough),
        pytest.param("hand-sinks", FUSED, marks=thorough),
        pytest.param("hand-interleaved", FUSED, marks=thorough),
        pytest.param("hand-shared", FUSED, marks=thorough),
    ],
    ids=str,
)
def test_any_file_becomes_a_plain_one(name, flags, tmp_path, out):
    (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    folder = {"config": tmp_path} if flags.get("target", "onnxruntime") != "onnxruntime" else {}
    onnx_cachefix.fix(Case(name).model, tmp_path / "first", verify=False, **flags, **folder)

    report = onnx_cachefix.fix(
        tmp_path / "first", out, target="onnx", strict=True, **({} if "target" in flags else {"dtype": "float32"})
    )

    assert (report["form"], report["verification"]["evidence"], operators(out)) == ("given", "none", [])
    assert_matches(out, Case(name))


@needs_batched_chunks
@pytest.mark.parametrize(
    "export",
    [
        Export("state", "tf5.27-lfm2-merged"),
        pytest.param(Export("state", "tf5.27-qwen3.5"), marks=thorough),
        pytest.param(Export("state", "tf5.27-mamba"), marks=thorough),
        pytest.param(Export("state", "tf5.27-deepseek-v3"), marks=thorough),
        pytest.param(Export("inputs", "tf5.27-whisper"), marks=thorough),
        pytest.param(Export("inputs", "wrapper-tf4.52-mask2d"), marks=thorough),
        pytest.param(Export("inputs", "executorch-start"), marks=thorough),
    ],
    ids=str,
)
def test_there_and_back_loses_no_fusion(export, tmp_path):
    first, plain, again = (tmp_path / f"{name}.onnx" for name in ("first", "plain", "again"))
    onnx_cachefix.fix(export.model, first, verify=False, split_context=True, **FUSED)

    onnx_cachefix.fix(first, plain, target="onnx", strict=True, verify=False)
    onnx_cachefix.fix(plain, again, split_context=True, **FUSED)

    assert not operators(plain) and not Counter(operators(first)) - Counter(operators(again))
    assert_equals_pytorch(plain, export)


@needs_batched_chunks
@pytest.mark.parametrize("first", ["onnxruntime", pytest.param("onnx", marks=thorough)])
def test_experts_are_found_again_and_can_be_quantised(first, tmp_path, out):
    experts = next(FIXTURES.glob("*/tf5.27-qwen3-moe-bf16/model.onnx"))
    onnx_cachefix.fix(experts, tmp_path / "first.onnx", target=first, dtype="float32", verify=False)

    report = onnx_cachefix.fix(tmp_path / "first.onnx", out, quantize="int8", strict=True, **FUSED)

    assert report["verified"] and "QMoE" in operators(out)
    assert_refused(run(out, "-o", tmp_path / "x.onnx", "--batch-size", 1), 4, "quantised experts", "original export")


@pytest.mark.parametrize("name", ["format-1/genai", pytest.param("format-2/recurrent", marks=thorough)])
def test_a_released_file_is_a_source(name, out):
    report = onnx_cachefix.fix(FIXTURES / "released" / f"{name}.onnx", out, target="onnx", cache_length=64)

    assert report["verified"] and report["dimensions"] == {
        "batch_size": None,
        "sequence_length": None,
        "cache_length": 64,
    }


def test_what_was_cut_or_rounded_stays_so_and_pins_go(tmp_path, out):
    flags = {"quantize": "int8", "last_token_logits": True, "batch_size": 1, **FUSED}
    onnx_cachefix.fix(LLAMA.model, tmp_path / "first.onnx", verify=False, **flags)

    report = json.loads(run(tmp_path / "first.onnx", "-o", out, "--sequence-length", 1, "--json").stdout)

    assert report["inherited"] == ["--quantize int8", "--last-token-logits"] and report["verification"]["loss"] is None
    assert (report["target"], report["quantized_to"], report["dimensions"]["batch_size"]) == (
        "onnxruntime",
        "int8",
        None,
    )
    assert_refused(run(out, "-o", tmp_path / "x.onnx", "--quantize", "int4"), 4, "rounded to int8 already")


def test_quantising_later_equals_quantising_at_once(tmp_path, out):
    flags = {"verify": False, "batch_size": 1, **FUSED}
    onnx_cachefix.fix(LLAMA.model, tmp_path / "at-once.onnx", quantize="int8", **flags)
    onnx_cachefix.fix(LLAMA.model, tmp_path / "first.onnx", **flags)

    report = onnx_cachefix.fix(tmp_path / "first.onnx", out, quantize="int8", batch_size=1)

    assert (
        operators(out) == operators(tmp_path / "at-once.onnx")
        and report["verification"]["loss"]["kl_divergence"] < 1e-2
    )


def test_a_folder_brings_its_configuration_and_is_never_overwritten(config, tmp_path):
    onnx_cachefix.fix(LLAMA.model, first := tmp_path / "first", target="genai", config=config, verify=False)
    before = snapshot(first)
    assert_refused(run(first, "-o", tmp_path / "same", "--target", "genai"), 3, "inputs already")
    assert_refused(run(first, "-o", first, "--last-token-logits"), 2, "would overwrite")

    onnx_cachefix.fix(first, tmp_path / "second", last_token_logits=True, verify=False)

    assert snapshot(first) == before and snapshot(tmp_path / "second").keys() == before.keys()
    tokens, logits, tolerance = LLAMA.reference()
    np.testing.assert_allclose(Decoder(tmp_path / "second", batch_size=3).feed(tokens), logits[:, -1], atol=tolerance)


@pytest.mark.parametrize("pin", [None, 8])
def test_a_bound_on_the_cache_is_no_pin(pin, tmp_path, out):
    onnx_cachefix.fix(Case("hand-rolling").model, tmp_path / "first.onnx", verify=False, cache_length=pin)

    report = onnx_cachefix.fix(tmp_path / "first.onnx", out, batch_size=1, verify=False)

    assert report["dimensions"]["cache_length"] == 12 and "cache_length stays" in report["warnings"][0]


def test_a_file_that_was_changed_by_hand_is_refused(tmp_path, out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False, sequence_length=1, **FUSED)
    model = onnx.load(out)
    attention = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    # The newest slot stays at 0 or 1, so the layer forgets.
    g = synthetic.Graph("edited_")
    attention.input[5] = g.Min(attention.input[5], np.int32(1))
    g.insert(model, before=attention)

    with pytest.raises(UnfixableError, match="original export"):
        onnx_cachefix.fix(save(model, out), tmp_path / "again.onnx", target="onnx")


def test_what_a_second_run_undoes_is_named(tmp_path, out):
    flags = {"batch_size": 1, "cache_length": 64, "per_row_positions": True}
    onnx_cachefix.fix(LLAMA.model, first := tmp_path / "first.onnx", verify=False, **flags)

    (warning,) = onnx_cachefix.fix(first, out, batch_size=2, verify=False)["warnings"]

    assert "undoes the source's --cache-length 64, --per-row-positions:" in warning
    assert not onnx_cachefix.fix(first, out, sequence_length=1, verify=False, **flags)["warnings"]


def test_a_pin_of_format_2_may_hide_a_bound_and_stays(tmp_path, out):
    onnx_cachefix.fix(Case("hand-rolling").model, out, verify=False, cache_length=8)
    model = onnx.load(out)
    props = {each.key: each.value for each in model.metadata_props if not each.key.endswith("max_cache_length")}
    onnx.helper.set_model_props(model, props | {"onnx_cachefix.format_version": "2"})

    report = onnx_cachefix.fix(save(model, tmp_path / "old.onnx"), out, batch_size=1, verify=False)

    assert report["dimensions"]["cache_length"] == 8
