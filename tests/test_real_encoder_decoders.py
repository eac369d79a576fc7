"""The examples of docs/encoder-decoders.md, run as they stand and held to PyTorch's tokens (`make test-real`)."""

import functools
import json
import os
import re
import subprocess
import wave
from pathlib import Path

import pytest
from outside import output_of
from peers import WORK, python
from support import COMMAND, FUSED, ROOT

import onnx_cachefix

pytestmark = pytest.mark.real
# Each goes on from its example's variables. PyTorch has no cache here, and translates each sentence without padding.
GREEDY = """
import json, torch, transformers

def greedy(model, start, **source):
    ids = list(start)
    while ids[-1] != tokenizer.eos_token_id and len(ids) < 100:
        logits = model(decoder_input_ids=torch.tensor([ids]), use_cache=False, **source).logits
        ids.append(logits[0, -1].argmax().item())
    return ids[len(start) : -1]

torch.set_grad_enabled(False)
"""
OURS_AND_PYTORCHS = {
    "Whisper": """
model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
heard = model.get_encoder()(torch.tensor(features))
print(json.dumps([tokens, greedy(model, [start, language, *task], encoder_outputs=heard)]))
""",
    "T5": """
assert not batch.attention_mask.all(), "no row is padded"
model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
print(json.dumps([tokens, [greedy(model, [0], **tokenizer(each, return_tensors="pt")) for each in sentences]]))
decoder.reset(context={"states": states, "mask": batch.attention_mask})
logits = model(decoder_input_ids=torch.tensor(starts), **tokenizer(sentences, padding=True, return_tensors="pt")).logits
assert abs(decoder.feed(starts) - logits[:, -1].numpy()).max() < 2e-3 * logits.std(), "sampling would differ"
""",
}
# Goes on from the example for optimum.
LONG_FORM = """
from transformers import WhisperForConditionalGeneration
pytorch = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
assert pytorch.generate(**inputs, task="transcribe", return_timestamps=True).tolist() == tokens.tolist()
"""
SENTENCES = {
    "station": "The first train leaves the station early in the morning.",
    "hospital": "My brother works in a small hospital near the river.",
    "market": "We bought fresh bread and cheese at the market on Saturday morning.",
    "weekend": "The weather will be cold and windy this weekend.",
    "window": "Please remember to close the window before you leave.",
    "football": "The children are playing football in the garden behind the old church.",
    "book": "She reads a new book almost every week, and writes about it.",
    "teacher": "Our teacher explained the problem a second time, and then we understood it.",
    "music": "The last question is about the history of music.",
}
# Each has espeak-ng's voice, the text, and words that its transcript must have.
RECORDINGS = {
    "short": ("en", "The speech recognition system is working.", ["speech recognition system"]),
    "long": ("en", " ".join(SENTENCES.values()), SENTENCES),
    "German": ("de", "Guten Morgen. Ich wohne in Berlin und arbeite in einer Schule.", ["Guten Morgen", "Schule"]),
}


def record(name, folder):
    """Write `speech.wav`, and return the words to look for."""
    voice, text, words = RECORDINGS[name]
    output_of("espeak-ng", "-v", voice, "-s", 130, "-w", folder / "speech.wav", text)
    with wave.open(str(folder / "speech.wav")) as file:
        assert (file.getnframes() > 35 * file.getframerate()) == (name == "long")
    return words


def assert_transcribes_a_clip_and_refuses_more(script, folder):
    words = record("German", folder)
    printed = output_of(python("tf5.27"), "-c", script, cwd=folder)
    record("long", folder)
    refused = subprocess.run([python("tf5.27"), "-c", script], cwd=folder, capture_output=True, text=True)

    assert all(word in printed for word in words), printed
    assert refused.returncode == 1 and "more than 30 seconds" in refused.stderr


def blocks_about(model):
    """The code blocks of the page's section whose heading ends in the model's name."""
    sections = (ROOT / "docs" / "encoder-decoders.md").read_text(encoding="utf-8").split("\n## ")
    section = next(each for each in sections if each.splitlines()[0].endswith(model))
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives the folder in which a model's export script has run."""

    @functools.cache
    def export(model):
        output_of(python("tf5.27"), "-c", blocks_about(model)[0], cwd=(folder := tmp_path_factory.mktemp(model)))
        return folder

    return export


def shell(commands, folder):
    path = f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"
    output_of("sh", "-ec", commands, cwd=folder, env={**os.environ, "PATH": path})


@pytest.mark.parametrize("flags", ["", "--target onnxruntime"], ids=["plain", "fused"])
@pytest.mark.parametrize("model", OURS_AND_PYTORCHS)
def test_the_example_prints_its_text_from_pytorchs_tokens(model, flags, exported):
    folder, (commands, example, text) = exported(model), blocks_about(model)[-3:]
    record("short", folder)

    shell(f"{commands.strip()} {flags}", folder)
    script = example + GREEDY + OURS_AND_PYTORCHS[model]
    *printed, tokens = output_of(python("tf5.27"), "-c", script, cwd=folder).splitlines()

    ours, pytorchs = json.loads(tokens)
    assert ours == pytorchs
    assert printed == text.splitlines()
    assert (folder / "fixed.context.onnx").exists()


def test_whisper_transcribes_long_and_foreign_recordings_as_pytorch_does(exported):
    folder, (commands, example, text) = exported("Whisper"), blocks_about("Whisper")[1:4]
    shell(commands, folder)
    assert output_of(python("optimum"), "-c", example, cwd=folder) == text

    for name in ("long", "German"):
        words = record(name, folder)
        printed = output_of(python("optimum"), "-c", example + LONG_FORM, cwd=folder)
        assert all(word in printed for word in words), printed


def test_the_example_for_one_clip_keeps_its_language_and_its_limit(exported):
    folder, (commands, example, _) = exported("Whisper"), blocks_about("Whisper")[-3:]
    shell(commands, folder)

    assert_transcribes_a_clip_and_refuses_more(example, folder)


@pytest.fixture(scope="module")
def flan():
    """The manual's T5 recipe on a model whose encoder gives small states, and which magnifies errors in large ones."""
    folder = WORK / "flan-t5-small"
    if not (folder / ".done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        recipe = blocks_about("T5")[0].replace("google-t5/t5-small", "google/flan-t5-small")
        output_of(python("tf5.27"), "-c", recipe, cwd=folder)
        (folder / ".done").touch()
    return folder / "decoder.onnx"


@pytest.mark.parametrize("target", ["onnx", FUSED])
def test_flan_t5_is_verified_at_the_strict_limit(flan, target, out):
    (check,) = onnx_cachefix.fix(flan, out, target=target, provider="cpu")["verification"]["checks"]

    assert check["error"] < check["tolerance"] == 0.002


def test_flan_t5_in_int8_is_held_to_a_limit_that_a_frozen_cache_fails(flan, out):
    _, as_it_is = onnx_cachefix.fix(flan, out, quantize="int8", provider="cpu")["verification"]["checks"]

    assert as_it_is["tolerance"] < 0.4
