"""The manual's commands and short programs, as they are printed. Tiny models stand in under the real ones' names."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from outside import output_of
from peers import python
from support import FIXTURES, LLAMA, ROOT, code_block, needs_batched_chunks, run, sections, write_configuration
from test_manual import MODEL_ID, PAGES
from tiny_encoders import HIDE, write_encoder

import onnx_cachefix

T5 = FIXTURES / "pairs/pair-t5"
# The sections whose commands need a real export or a device, with the tests that run them.
RUN_ELSEWHERE = {
    "docs/encoder-decoders.md#transcribe-with-whisper": "test_real_encoder_decoders.py",
    "docs/encoder-decoders.md#one-clip-without-optimum": "test_real_encoder_decoders.py",
    "docs/encoder-decoders.md#translate-a-padded-batch-with-t5": "test_real_encoder_decoders.py",
    "docs/npus.md#qualcomms-npu": "devices/test_qnn.py",
    "docs/runtimes.md#transcribe-with-whisper": "test_real_pairs.py",
    "docs/runtimes.md#translate-in-optimum": "test_real_pairs.py",
    "docs/runtimes.md#translate-in-transformersjs": "test_real_pairs.py",
    "docs/sources.md#a-folder-as-the-source": "test_real_folders.py",
    "docs/vision-language.md#vision-language-models": "test_real_vision_language.py",
}
TINY_GPT2 = """
import transformers
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=4)).eval()
"""
EXPORT_WHOLE = """
free = {"input_ids": {1: torch.export.Dim.DYNAMIC}, "use_cache": None}
torch.onnx.export(model, (tokens[:1],), "model.onnx", kwargs={"use_cache": False}, dynamic_shapes=free)
"""


def commands_by_section():
    """Each section's lines of shell that call the tool."""
    for page in PAGES:
        for anchor, text in sections(page).items():
            blocks = re.findall(r"```sh\n(.*?)```", text.split("\n#")[0], re.DOTALL)
            if lines := re.findall(r"^onnx-cachefix .*", "".join(blocks), re.MULTILINE):
                yield f"{page.relative_to(ROOT).as_posix()}#{anchor}", lines


COMMANDS = dict(commands_by_section())


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder with each file that the manual takes to be there."""
    home = tmp_path_factory.mktemp("manual")
    for name in ("model.onnx", "slimmed.onnx"):
        shutil.copy(LLAMA.model, home / name)
    shutil.copy(T5 / "model.onnx", home / "decoder.onnx")
    shutil.copy(T5 / "encoder.onnx", home)
    for name in ("notes.txt", "long.txt"):
        (home / name).write_text("The sky is blue. " * 10)
    for name in (MODEL_ID, "LiquidAI/LFM2-350M"):
        write_configuration(home / name)
    shutil.copy(T5 / "config.json", write_configuration(home / "google/flan-t5-small"))
    onnx_cachefix.fix(LLAMA.model, home / "fixed.onnx", verify=False)
    onnx_cachefix.fix(LLAMA.model, home / "smollm", target="genai", config=home / MODEL_ID, verify=False)
    shutil.copytree(home / "smollm", home / "genai-folder")
    return home


@pytest.fixture
def shell(stand_ins, tmp_path, monkeypatch):
    """Runs a section's commands among the stand-ins, and gives what the last one printed. A CPU stands in for CUDA."""
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    monkeypatch.chdir(tmp_path)

    def run_section(link):
        for line in COMMANDS[link]:
            command, _, given = line.replace("--provider cuda", "--provider cpu").partition(" < ")
            result = run(*shlex.split(command, comments=True)[1:], input=Path(given).read_text() if given else "Hello")
            assert result.returncode == 0 and result.stdout, f"{line}\n{result.stderr}"
        return result.stdout

    return run_section


def without_errors(text):
    return re.sub(r"\d\.\de[-+]\d\d", "", text)


def test_the_commands_that_are_run_elsewhere_exist():
    assert RUN_ELSEWHERE.keys() <= COMMANDS.keys()
    assert all((ROOT / "tests" / name).exists() for name in RUN_ELSEWHERE.values())


@needs_batched_chunks
@pytest.mark.thorough
@pytest.mark.parametrize("link", [link for link in COMMANDS if link not in RUN_ELSEWHERE])
def test_the_commands(link, shell):
    printed = shell(link)

    if link in ("docs/inputs.md#inputs-and-outputs", "docs/verification.md#verification"):
        assert without_errors(code_block(link, "text")) in without_errors(printed)


@pytest.mark.thorough
def test_feeding_codebooks(shell):
    shell("docs/other-models.md#speech-and-music-models")

    exec(code_block("docs/other-models.md#running", "python"), names := {})

    assert names["logits"].shape == (1, 3, 24) and names["decoder"].position == 6


@pytest.mark.thorough
def test_given_keys_and_values(out, monkeypatch):
    case = FIXTURES / "given/whisper-sherpa"
    onnx_cachefix.fix(case / "model.onnx", out, verify=False)
    monkeypatch.chdir(out.parent)
    with np.load(case / "reference.npz") as stored:
        names = {kind: stored[f"cross_{kind}"][:, :1] for kind in ("keys", "values")}
        names["prompt"], expected = stored["tokens"][0, :4], stored["logits"][0, 3].argmax()

    exec(code_block("docs/sources.md#given-keys-and-values", "python"), names)

    assert names["tokens"][0] == expected and len(names["tokens"]) == 32


@pytest.mark.thorough
def test_an_encoder_that_takes_lengths(out, monkeypatch):
    front = "float[B, 8, L] features", "c = Conv(features, kernel) x = Transpose<perm=[0, 2, 1]>(c)"
    lengths = "int64[B] lengths", f"end = Unsqueeze(lengths, at1) keep = Less(at, end) {HIDE}"
    encoder = write_encoder(out.with_name("encoder.onnx"), front, lengths)
    onnx_cachefix.fix(FIXTURES / "inputs/tf5.27-t5-mask/model.onnx", out, encoder=encoder, verify=False)
    monkeypatch.chdir(out.parent)
    features, logits = np.random.default_rng(0).normal(size=(2, 8, 3000)).astype(np.float32), []

    for _ in range(2):
        names = {"Decoder": onnx_cachefix.Decoder, "features": features}
        exec(code_block("docs/encoder-decoders.md#its-mask", "python"), names)
        logits.append(names["decoder"].feed([[0], [0]]))
        features[:, :, 1800:] += 1

    assert np.isclose(*logits, atol=1e-5).all(axis=1).tolist() == [False, True]


@pytest.mark.real
def test_saving_a_reference(out):
    script = TINY_GPT2 + code_block("docs/verification.md#a-reference", "python") + EXPORT_WHOLE
    output_of(python("tf5.27"), "-c", script, cwd=out.parent)

    report = onnx_cachefix.fix(out.with_name("model.onnx"), out, reference=out.with_name("reference.npz"))

    assert report["verification"]["evidence"] == "reference"
