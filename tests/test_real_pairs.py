"""flan-t5-small and whisper-tiny in the runtimes, by the manual's examples, against PyTorch (`make test-real`)."""

import json
import shlex

import pytest
from outside import output_of, with_scripts
from peers import python
from support import COMMAND, code_block, run
from test_real_encoder_decoders import assert_transcribes_a_clip_and_refuses_more, flan  # noqa: F401 - a fixture
from whisper_folders import export

pytestmark = pytest.mark.real
WHISPER = "docs/runtimes.md#transcribe-with-whisper"
TEXT = "translate English to German: The house is small."
TRANSLATE = f"""
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
name = "google/flan-t5-small"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)
tokens = model.generate(**tokenizer({TEXT!r}, return_tensors="pt"), max_new_tokens=64)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
"""
# Goes on from the page's example. PyTorch gets the features that the runtime made of the recording.
TRANSCRIBE = """
import json, torch, transformers
model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").requires_grad_(False)
inputs = processor(["<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"], audios=og.Audios.open("speech.wav"))
states = model.get_encoder()(torch.tensor(inputs["audio_features"].as_numpy()))
ids = inputs["input_ids"].as_numpy()[0].tolist()
while ids[-1] != model.config.eos_token_id and len(ids) < 100:
    logits = model(decoder_input_ids=torch.tensor([ids]), encoder_outputs=states, use_cache=False).logits
    ids.append(logits[0, -1].argmax().item())
print(json.dumps([[token for token in each if token != model.config.eos_token_id] for each in (tokens.tolist(), ids)]))
"""


def write_as_the_page_does(page, decoder, folder):
    """Run the section's command, on an export and the encoder beside it. Returns what it wrote."""
    command = next(line for line in code_block(page, "sh").splitlines() if line.startswith("onnx-cachefix"))
    files = {"decoder.onnx": decoder, "encoder.onnx": decoder.with_name("encoder.onnx")}
    arguments = [files.get(each, each) for each in shlex.split(command)[1:]]
    place = arguments.index("-o") + 1
    arguments[place] = folder / arguments[place]
    output_of(COMMAND, *arguments)
    return arguments[place]


@pytest.fixture(scope="module")
def translation():
    return output_of(python("tf5.27"), "-c", TRANSLATE).strip()


@pytest.mark.parametrize("target", ["optimum", "transformers-js"])
def test_flan_t5_translates_as_pytorch_does(target, flan, translation, tmp_path):  # noqa: F811
    page, is_node = f"docs/runtimes.md#translate-in-{target.replace('-js', 'js')}", target == "transformers-js"
    folder = write_as_the_page_does(page, flan, tmp_path)
    script = with_scripts(tmp_path) / ("translate.mjs" if is_node else "translate.py")
    script.write_text(code_block(page, "js" if is_node else "python"))

    assert output_of("node" if is_node else python(target), script, cwd=tmp_path).strip() == translation
    assert run("generate", folder, "--prompt", TEXT).stdout.strip() == translation


def test_whisper_transcribes_in_genai_as_pytorch_does(tmp_path):
    write_as_the_page_does(WHISPER, export(), tmp_path)
    output_of("espeak-ng", "-w", tmp_path / "speech.wav", "The speech recognition system is working.")

    script = code_block(WHISPER, "python") + TRANSCRIBE
    text, tokens = output_of(python("tf5.27"), "-c", script, cwd=tmp_path).splitlines()

    ours, pytorchs = json.loads(tokens)
    assert ours == pytorchs and "speech recognition system" in text
    assert_transcribes_a_clip_and_refuses_more(code_block(WHISPER, "python"), tmp_path)
