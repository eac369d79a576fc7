"""What is read from a model's configuration and tokenizer files, and what a folder gets of them."""

import json

import pytest
from support import LLAMA

import onnx_cachefix
from onnx_cachefix.files.configuration import Configuration


def tokenizer(words, added=0):
    vocabulary = {str(number): number for number in range(words)}
    return json.dumps({"model": {"vocab": vocabulary}, "added_tokens": [{"id": words + n} for n in range(added)]})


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
