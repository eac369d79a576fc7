"""What is read from a model's configuration and tokenizer files, and what a folder gets of them."""

import json
import math
from sys import float_info

import pytest
from support import LLAMA

import onnx_cachefix
from onnx_cachefix.run.configuration import Configuration


def tokenizer(words, added=0):
    vocabulary = {str(number): number for number in range(words)}
    return json.dumps(
        {"model": {"vocab": vocabulary}, "added_tokens": [{"id": words + n, "content": ""} for n in range(added)]}
    )


def configured(words, added, stated):
    files = {"tokenizer.json": tokenizer(words, added), "config.json": json.dumps({"vocab_size": stated})}
    return Configuration({name: text.encode() for name, text in files.items()})


# The tokenizer's words and added tokens, its config.json's vocab_size, and the model's logits.
SIZES = {
    "Gemma 3": (262144, 1, 262144, 262144, True),
    "Qwen2.5 0.5B's, for 7B": (151643, 22, 151936, 152064, True),
    "Phi-2, with no config.json": (50257, 38, None, 51200, True),
    "Phi-3": (32000, 11, 32064, 32064, True),
    "Whisper": (50258, 1607, 51865, 51865, True),
    "Llama 2's, for a model with a padding token": (32000, 0, 32000, 32001, True),
    "many spare rows, as config.json says": (1000, 0, 4096, 4096, True),
    "GPT-2's, for SmolLM2": (50257, 0, None, 49152, False),
    "SmolLM2's, for GPT-2": (49152, 0, None, 50257, False),
    "SmolLM2's, for Pythia": (49152, 0, 49152, 50304, False),
    "Llama 2's, for Llama 3": (32000, 0, None, 128256, False),
    "too many added tokens": (96, 96, 96, 96, False),
}


@pytest.mark.parametrize("name", SIZES)
def test_which_tokenizers_can_belong_to_a_model(name):
    *sizes, logits, belongs = SIZES[name]

    if belongs:
        assert configured(*sizes).require_tokenizer_for(logits) is None
    else:
        with pytest.raises(onnx_cachefix.UsageError, match=f"another model's: .* {logits} logits"):
            configured(*sizes).require_tokenizer_for(logits)


def test_another_models_tokenizer_goes_into_no_folder(tmp_path, config):
    (config / "tokenizer.json").write_text(tokenizer(960))

    with pytest.raises(onnx_cachefix.UsageError, match="it has 960 tokens"):
        onnx_cachefix.fix(LLAMA.model, tmp_path / "out", target="optimum", config=config)
    assert not (tmp_path / "out").exists()


def written(tmp_path, config, target, name):
    onnx_cachefix.fix(LLAMA.model, tmp_path / "out", target=target, config=config, verify=False)
    return json.loads((tmp_path / "out" / name).read_text(), parse_constant=pytest.fail)


def amend(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.mark.parametrize(("token", "ends"), [("<s>", [2, 1]), ({"content": "!"}, [2, 4]), ("</s>", 2), ("absent", 2)])
def test_genai_ends_at_the_tokenizers_own_end_token_too(token, ends, tmp_path, config):
    amend(config / "tokenizer_config.json", eos_token=token)

    assert written(tmp_path, config, "genai", "genai_config.json")["model"]["eos_token_id"] == ends


@pytest.mark.parametrize(("file", "top_k"), [("generation_config.json", 1000), ("config.json", 0), ("config.json", -1)])
def test_genai_gets_the_checkpoints_sampling_settings(file, top_k, tmp_path, config):
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    amend(config / file, **settings, top_k=top_k, no_repeat_ngram_size=None, max_length=20)

    search = written(tmp_path, config, "genai", "genai_config.json")["search"]

    assert search == {**settings, "top_k": 96, "max_length": 2048, "past_present_share_buffer": True}


@pytest.mark.parametrize("setting", [{"do_sample": "false"}, {"top_k": "20"}, {"temperature": math.nan}], ids=str)
def test_a_sampling_setting_of_another_type_is_refused(setting, tmp_path, config):
    amend(config / "generation_config.json", **setting)

    with pytest.raises(onnx_cachefix.UsageError, match=f"generation_config.json says {next(iter(setting))} is"):
        written(tmp_path, config, "genai", "genai_config.json")


@pytest.mark.parametrize("target", ["genai", "optimum", "transformers-js"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_folder_holds_strict_json(target, name, tmp_path, config):
    amend(config / name, limits=[-math.inf, math.inf, math.nan, "Infinity"])

    assert written(tmp_path, config, target, name)["limits"] == [-float_info.max, float_info.max, None, "Infinity"]


@pytest.mark.parametrize("template", ["{{ messages }}", None])
def test_an_empty_template_file_counts_as_absent(template, tmp_path, config):
    (config / "chat_template.jinja").write_text("\n")
    amend(config / "tokenizer_config.json", chat_template=template)

    assert written(tmp_path, config, "transformers-js", "tokenizer_config.json")["chat_template"] == template
    assert [path.read_text() for path in (tmp_path / "out").glob("*.jinja")] == [template] * bool(template)


def test_a_processors_feature_extractor_gets_its_old_name_too(tmp_path, config):
    amend(config / "processor_config.json", feature_extractor={"feature_size": 80})

    assert written(tmp_path, config, "optimum", "preprocessor_config.json") == {"feature_size": 80}
    assert (tmp_path / "out" / "processor_config.json").read_text() == (config / "processor_config.json").read_text()
