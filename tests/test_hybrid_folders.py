"""Models with convolution or recurrent state, as folders for the runtimes that keep such state."""

import json
import subprocess

import numpy as np
import pytest
from outside import SCRIPTS, greedy, greedy_here
from peers import python
from support import FIXTURES, needs_batched_chunks, write_configuration

import onnx_cachefix
from onnx_cachefix import Decoder, VerificationError
from onnx_cachefix.targets.conventions.call import Call

GENAI = pytest.param("genai", marks=needs_batched_chunks)
PROMPTS = [[5, 9, 33, 70, 41, 8, 17, 64, 12], [44, 7], [90, 23, 51, 6, 30]]
RUNNABLE = [
    *((name, "transformers-js") for name in ("tf5.27-lfm2-merged", "tf5.27-qwen3.5")),
    *(pytest.param(f"tf5.27-{name}", "genai", marks=GENAI.marks) for name in ("lfm2-merged", "qwen3.5", "mamba")),
]


def write_folder(name, target, tmp_path, **flags):
    case, config = FIXTURES / "state" / name, write_configuration(tmp_path / "config")
    facts = json.loads((case / "case.json").read_text())
    (config / "config.json").write_text(json.dumps({"model_type": facts["architecture"], **facts["config"]}))
    report = onnx_cachefix.fix(case / "model.onnx", tmp_path / "folder", target=target, config=config, **flags)
    assert report["verified"] and report["other_states"]
    return tmp_path / "folder"


def assert_gives_pytorchs_logits(name, folder):
    with np.load(FIXTURES / "state" / name / "reference.npz") as stored:
        tokens, logits = stored["tokens"][:1], stored["logits"][:1]
    decoder = Decoder(folder)
    for start, end in ((0, 7), (7, 8), (8, 20), (20, 21)):
        np.testing.assert_allclose(decoder.feed(tokens[:, start:end]), logits[:, end - 1], atol=2e-3 * logits.std())


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "target"), RUNNABLE)
def test_a_hybrid_folder_gives_pytorchs_logits(name, target, tmp_path):
    assert_gives_pytorchs_logits(name, write_folder(name, target, tmp_path))


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "target"), RUNNABLE)
def test_a_hybrid_folder_is_read_back(name, target, tmp_path, out):
    report = onnx_cachefix.fix(write_folder(name, target, tmp_path), out, target="onnx", strict=True)

    assert report["verification"]["evidence"] == "source"
    assert_gives_pytorchs_logits(name, out)


@pytest.mark.thorough
@pytest.mark.parametrize("target", [GENAI, "transformers-js"])
def test_verification_sees_padding_that_enters_a_state(target, tmp_path, monkeypatch):
    monkeypatch.setattr(Call, "ignoring_padding", lambda _, by_token, filler: by_token)

    with pytest.raises(VerificationError, match="ragged rows"):
        write_folder("tf5.27-qwen3.5", target, tmp_path)


@pytest.mark.runtimes
@pytest.mark.parametrize(("name", "target"), RUNNABLE)
def test_the_runtime_carries_the_other_states(name, target, tmp_path):
    folder = write_folder(name, target, tmp_path)

    assert_gives_pytorchs_logits(name, folder)
    assert greedy(target, folder, PROMPTS) == [greedy_here(folder, [prompt])[0] for prompt in PROMPTS]


@pytest.mark.runtimes
@pytest.mark.parametrize("name", ["tf5.27-lfm2-merged", "tf5.27-qwen3.5", "tf5.27-mamba"])
def test_beam_search_fails_where_genai_would_mix_up_the_states(name, tmp_path):
    command = [python("genai"), SCRIPTS / "run_genai.py", write_folder(name, "genai", tmp_path), str(PROMPTS[:1]), "8"]

    alone, beams = (subprocess.run([*command, count], capture_output=True, text=True) for count in "13")

    assert alone.returncode == 0 and beams.returncode == 1 and "RuntimeError" in beams.stderr
