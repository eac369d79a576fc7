"""The commands of docs/sources.md, on the folders that three exporters write of real weights (`make test-real`)."""

import json
import shlex

import peers
import pytest
from outside import greedy, output_of
from support import COMMAND, code_block
from test_real_encoder_decoders import record
from test_real_models import PROMPTS, RAGGED, SMOLLM, pytorch
from test_real_pairs import WHISPER

pytestmark = pytest.mark.real
VERIFIED = ": verified.\n"
COMMANDS = [shlex.split(line)[1:] for line in code_block("docs/sources.md#a-folder-as-the-source", "sh").splitlines()]


def optimum_whisper():
    folder = peers.WORK / "whisper-tiny-optimum-merged"
    if not (folder / "decoder_model_merged.onnx").exists():
        command = peers.python("optimum").with_name("optimum-cli")
        output_of(command, "export", "onnx", "--model", "openai/whisper-tiny", folder)
    return folder


def run_on(folder, command, place, *more):
    """Run the page's command in `place`, where the name of its source leads to `folder`."""
    (source,) = (word for word in command if word.endswith("/"))
    (place / source).symlink_to(folder.absolute())
    return output_of(COMMAND, *command, *more, cwd=place)


def test_optimums_whisper_transcribes_in_genai(tmp_path):
    printed = run_on(optimum_whisper(), COMMANDS[0], tmp_path)
    (tmp_path / "out").rename(tmp_path / "whisper")
    words = record("short", tmp_path)

    text = output_of(peers.python("genai"), "-c", code_block(WHISPER, "python"), cwd=tmp_path)

    assert printed.endswith(VERIFIED) and all(word in text for word in words), text


def test_the_builders_int4_goes_on_in_transformers_js_as_in_genai(tmp_path):
    folder = peers.builder(precision="int4").parent

    assert run_on(folder, COMMANDS[1], tmp_path).endswith(VERIFIED)

    # Both round their activations to 8 bits, each in its own way, so in time they part.
    (ours,), (theirs,) = greedy("transformers-js", tmp_path / "out", PROMPTS[:1]), greedy("genai", folder, PROMPTS[:1])
    assert ours[:4] == theirs[:4]


def test_transformers_own_export_gives_pytorchs_tokens_in_genai(tmp_path):
    assert run_on(peers.exporters_folder(), COMMANDS[2], tmp_path).endswith(VERIFIED)

    assert greedy("genai", tmp_path / "out", RAGGED) == pytorch(SMOLLM, RAGGED)


def test_generate_answers_from_the_builders_folder(tmp_path):
    question = "--prompt", "What is the capital of France?", "--max-new-tokens", 16, "--json"

    printed = run_on(peers.builder(precision="int4").parent, COMMANDS[3], tmp_path, *question)

    assert "Paris" in json.loads(printed)["text"]
