"""The folders for other runtimes, driven as those runtimes drive them. The runtimes themselves are in runtimes/."""

import codecs
import json

import numpy as np
import onnx
import pytest
from support import (
    LLAMA,
    Case,
    assert_refused,
    dimensions,
    open_session,
    run,
    save_external,
    snapshot,
    write_configuration,
)

import onnx_cachefix

TARGETS = ["genai", "optimum", "transformers-js"]
LENGTHS = [20, 3, 14]


@pytest.mark.parametrize("name", ["tf4.52-gemma3-hybrid", "tf5.27-gpt2", "hand-alibi", "hand-shared", "hand-sinks"])
@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("last", [False, True])
def test_a_padded_batch_equals_each_row_alone(name, target, last, tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 2, "model_type": "llama"}')
    onnx_cachefix.fix(
        Case(name).model, tmp_path / "out", target=target, config=tmp_path, last_token_logits=last, assume_complete=True
    )
    tokens, logits, tolerance = Case(name).reference()
    session, rows = open_session(tmp_path / "out" / "model.onnx"), np.arange(3)
    mask = (np.arange(20) < np.array(LENGTHS)[:, None]).astype(np.int64)[:, :: 1 if target == "genai" else -1]
    positions = (mask.cumsum(1) - 1) * mask
    ids = np.take_along_axis(tokens, positions, 1) * mask
    pasts = session.get_inputs()[3:]
    caches = [np.zeros((3, past.shape[1], 32 if target == "genai" else 0, past.shape[3]), "f") for past in pasts]

    for _ in range(4):
        feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        found, *caches = session.run(
            None, feeds | {past.name: cache for past, cache in zip(pasts, caches, strict=True)}
        )
        newest = found[:, 0] if last else found[rows, positions.argmax(1)]
        np.testing.assert_allclose(newest, logits[rows, positions.max(1)], atol=tolerance)
        positions = positions.max(1, keepdims=True) + 1
        ids, mask = np.take_along_axis(tokens, positions, 1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_runtime_without_bfloat16_is_refused(target, tmp_path, config):
    with pytest.raises(onnx_cachefix.UnfixableError, match=r"no bfloat16\. Add --dtype"):
        onnx_cachefix.fix(Case("tf4.57-qwen3-bf16").model, tmp_path / "out", target=target, config=config)
    assert not (tmp_path / "out").exists()


def genai_model(folder, config):
    onnx_cachefix.fix(LLAMA.model, folder / "out", target="genai", config=config, verify=False)
    return json.loads((folder / "out" / "genai_config.json").read_text())["model"]


def test_the_genai_configuration_comes_from_the_graph(tmp_path):
    gpt2 = Case("tf5.27-gpt2")
    config = write_configuration(tmp_path / "config", gpt2, n_positions=4096, pad_token_id=None)

    assert run(gpt2.model, "-o", tmp_path / "out", "--target", "genai", "--config", config).returncode == 0

    model = json.loads((tmp_path / "out" / "genai_config.json").read_text())["model"]
    assert [model[key] for key in ("context_length", "vocab_size", "eos_token_id", "pad_token_id")] == [128, 96, 2, 2]
    assert [model["decoder"][key] for key in ("head_size", "num_hidden_layers", "num_key_value_heads")] == [8, 2, 4]


def test_the_transformers_js_folder(tmp_path, config):
    source, out = save_external(onnx.load(LLAMA.model), tmp_path / "model.onnx"), tmp_path / "out"

    onnx_cachefix.fix(source, out, target="transformers-js", config=config)

    assert {"config.json", "tokenizer.json", "onnx/model.onnx", "onnx/model.onnx_data"} <= snapshot(out).keys()
    assert "add_generation_prompt" in json.loads((out / "tokenizer_config.json").read_text())["chat_template"]
    past = onnx.load(out / "onnx" / "model.onnx").graph.input[3]
    assert (past.name, dimensions(past)) == ("past_key_values.0.key", ["batch_size", 2, "past_sequence_length", 16])
    assert run("verify", source, out).returncode == run("inspect", out).returncode == 0


def test_transformers_js_is_told_of_a_llama(tmp_path):
    gpt2, out = Case("tf5.27-gpt2"), tmp_path / "out"
    config = write_configuration(tmp_path / "config", gpt2, architectures=["GPT2LMHeadModel"], multi_query=False)

    onnx_cachefix.fix(gpt2.model, out, target="transformers-js", config=config, verify=False)

    written = json.loads((out / "config.json").read_text())
    keys = "model_type", "architectures", "num_hidden_layers", "original_model_type", "n_embd", "multi_query"
    assert list(map(written.get, keys)) == ["llama", ["LlamaForCausalLM"], 2, "gpt2", 32, None]


@pytest.mark.parametrize(
    "key", ["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"]
)
def test_a_configuration_that_contradicts_the_graph(key, tmp_path):
    config = write_configuration(tmp_path / "config", **{key: 7})

    with pytest.raises(onnx_cachefix.UsageError, match=f"says {key} is 7"):
        onnx_cachefix.fix(LLAMA.model, tmp_path / "out", target="optimum", config=config)
    assert not (tmp_path / "out").exists()


def test_a_model_id_is_fetched_from_the_hub(tmp_path, config, monkeypatch):
    proposed = write_configuration(tmp_path / "proposed", eos_token_id=7)
    hub = {("someone/tiny", None): config, ("someone/tiny", "refs/pr/1"): proposed}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision, **_: hub[name, revision])

    assert genai_model(tmp_path, "someone/tiny")["eos_token_id"] == 2
    assert genai_model(tmp_path, "someone/tiny@refs/pr/1")["eos_token_id"] == [7, 2]
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == (config / "tokenizer.json").read_bytes()
    with pytest.raises(onnx_cachefix.UsageError, match="cannot be fetched"):
        onnx_cachefix.fix(LLAMA.model, tmp_path / "out", target="genai", config="someone/absent")


def test_a_missing_or_broken_configuration(tmp_path, config):
    def attempt(folder):
        return run(LLAMA.model, "-o", tmp_path / "out", "--target", "genai", "--config", folder)

    assert_refused(attempt(tmp_path / "absent"), 2, "neither a folder")
    assert_refused(attempt(tmp_path), 2, "has no config.json")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", b'{\n  "a": 1\n  "b": 2\n}', "config.json is not a JSON object: .* line 3, column 3"),
        ("config.json", b'{"eos_token_id": "2"}', 'says eos_token_id is "2"'),
        ("config.json", b'{"eos_token_id": 2, "n_positions": "8k"}', 'says n_positions is "8k"'),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "tokenizer.json' is a Git LFS pointer"),
        ("tokenizer.json", b'{"version": "1.', "tokenizer.json is not a JSON object"),
        ("chat_template.jinja", "é".encode("cp1252"), "chat_template.jinja is not UTF-8"),
    ],
)
def test_a_damaged_file_is_not_copied(name, content, words, tmp_path, config):
    (config / name).write_bytes(content)

    with pytest.raises(onnx_cachefix.UsageError, match=words):
        genai_model(tmp_path, config)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("nothing", [None, [], ""])
def test_an_empty_setting_hides_no_other(nothing, tmp_path):
    inner = {"eos_token_id": [5, 6], "bos_token_id": 4, "pad_token_id": None, "max_position_embeddings": None}
    changes = {"eos_token_id": nothing, "bos_token_id": nothing, "max_position_embeddings": 512.0}
    config = write_configuration(tmp_path / "config", text_config=inner, **changes)
    (config / "generation_config.json").write_text(json.dumps({"eos_token_id": nothing, "pad_token_id": nothing}))

    model = genai_model(tmp_path, config)

    assert [model[f"{name}_token_id"] for name in ("eos", "bos", "pad")] == [[5, 6, 2], 4, 0]
    assert model["context_length"] == 512


def test_the_context_length_is_the_one_that_rope_scaling_gives(tmp_path):
    scaling = {"type": "linear", "factor": 2.0}
    config = write_configuration(tmp_path / "config", max_position_embeddings=128, rope_scaling=scaling)

    assert genai_model(tmp_path, config)["context_length"] == 2 * 128


def test_a_guessed_context_length_is_announced(tmp_path):
    config = write_configuration(tmp_path / "config", max_position_embeddings=None)

    report = onnx_cachefix.fix(LLAMA.model, tmp_path / "out", target="genai", config=config, verify=False)

    assert any("no max_position_embeddings" in warning and "2048" in warning for warning in report["warnings"])


def test_the_copies_are_in_the_form_that_runtimes_read(tmp_path, config):
    expected = snapshot(config)
    template = (config / "chat_template.jinja").rename(config / "chat_template.json")
    template.write_text(json.dumps({"chat_template": template.read_text()}))
    for path in config.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())

    genai_model(tmp_path, config)

    assert expected.items() <= snapshot(tmp_path / "out").items()


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_else_in_the_folder_is_lost(target, tmp_path, config):
    out = tmp_path / "out"
    (out / "onnx").mkdir(parents=True)
    for name in ("README.md", "onnx/model_q4.onnx"):
        (out / name).write_text("mine")

    for _ in range(2):
        onnx_cachefix.fix(LLAMA.model, out, target=target, config=config)

    assert (out / "README.md").read_text() == (out / "onnx/model_q4.onnx").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config", "out"]


def test_neither_the_source_nor_its_configuration_is_overwritten(tmp_path, config):
    source = save_external(onnx.load(LLAMA.model), config / "model.onnx")
    before = snapshot(tmp_path)

    for target in ("genai", "transformers-js"):
        assert_refused(run(source, "-o", config, "--target", target, "--config", config), 2, "would overwrite")
    assert snapshot(tmp_path) == before
