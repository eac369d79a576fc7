"""The examples of docs/encoder-decoders.md, run as they stand and held to PyTorch's tokens (`make test-real`)."""

import json
import os
import re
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
print(json.dumps([tokens, greedy(model, prompt, encoder_outputs=model.get_encoder()(torch.tensor(features)))]))
""",
    "T5": """
assert not batch.attention_mask.all(), "no row is padded"
model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
print(json.dumps([tokens, [greedy(model, [0], **tokenizer(each, return_tensors="pt")) for each in sentences]]))
""",
}


def blocks_about(model):
    """The code blocks of the page's section whose heading ends in the model's name."""
    sections = (ROOT / "docs" / "encoder-decoders.md").read_text(encoding="utf-8").split("\n## ")
    section = next(each for each in sections if each.splitlines()[0].endswith(model))
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


@pytest.fixture(scope="module", params=OURS_AND_PYTORCHS)
def exported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    output_of(python("tf5.27"), "-c", blocks_about(request.param)[0], cwd=folder)
    return request.param, folder


@pytest.mark.parametrize("flags", ["", "--target onnxruntime"], ids=["plain", "fused"])
def test_the_example_prints_its_text_from_pytorchs_tokens(exported, flags):
    model, folder = exported
    _, commands, example, text = blocks_about(model)
    path = f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": {**os.environ, "PATH": path}}
    for earlier in folder.glob("fixed.*"):
        earlier.unlink()

    output_of("sh", "-ec", f"{commands.strip()} {flags}", **options)
    *printed, tokens = output_of(
        python("tf5.27"), "-c", example + GREEDY + OURS_AND_PYTORCHS[model], **options
    ).splitlines()

    ours, pytorchs = json.loads(tokens)
    assert ours == pytorchs
    assert printed == text.splitlines()
    assert (folder / "fixed.context.onnx").exists()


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
