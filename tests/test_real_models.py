"""SmolLM2-135M-Instruct and GPT-2, exported afresh and held to PyTorch's tokens (`make test-real`)."""

import json
import re
import shlex
from functools import cache, partial

import numpy as np
import pytest
from outside import SCRIPTS, TIMEOUT, chat, greedy, greedy_here, output_of
from peers import pretrained, python
from support import COMMAND, Driver, code_block, pack_with_onnxruntime, run

pytestmark = pytest.mark.real
SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPTS = (
    (504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575, 282, 4940),
    (6403, 1980, 253, 655, 28, 665, 436, 253, 1838, 8180, 3365, 14176),
    (1604, 3987, 46477, 24, 94, 727, 472, 585, 304, 10204, 216, 33),
)
RAGGED = (PROMPTS[0], PROMPTS[1][:4], PROMPTS[2][:7])


@cache
def pytorch(model, prompts):
    return greedy("torch", model, prompts)


export = partial(pretrained, timeout=TIMEOUT)


def fix(source, out, *flags):
    result = run(source, "-o", out, "--json", *flags)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["verified"]


@pytest.mark.parametrize("environment", ["tf4.52", "tf5.27"])
@pytest.mark.parametrize("flags", [[], ["--target", "onnxruntime"]], ids=["plain", "fused"])
def test_smollm_gives_pytorchs_tokens(environment, flags, out):
    source = export(SMOLLM, environment)
    fix(source, out, *flags)

    assert greedy_here(out, PROMPTS[:1]) == pytorch(SMOLLM, PROMPTS)[:1]
    assert greedy_here(out, PROMPTS) == pytorch(SMOLLM, PROMPTS)
    with np.load(source.with_name("reference.npz")) as stored:
        found, logits = Driver(out, 3, 96)(stored["tokens"], range(96)), stored["logits"]
    np.testing.assert_allclose(found[..., : logits.shape[-1]], logits, atol=2e-3 * logits.std())


def test_an_export_that_onnxruntime_packed_to_four_bits_verifies(out):
    fix(pack_with_onnxruntime(export(SMOLLM, "tf5.27"), out.with_name("packed.onnx")), out)


@pytest.mark.parametrize("target", ["genai", "optimum", "transformers-js"])
@pytest.mark.parametrize("flags", [[], ["--last-token-logits"]], ids=["all", "last"])
def test_the_runtimes_give_pytorchs_tokens(target, flags, tmp_path):
    fix(export(SMOLLM, "tf5.27"), tmp_path / "folder", "--target", target, "--config", SMOLLM, *flags)

    assert greedy(target, tmp_path / "folder", RAGGED[:1]) == pytorch(SMOLLM, RAGGED)[:1]
    assert greedy(target, tmp_path / "folder", RAGGED) == pytorch(SMOLLM, RAGGED)


def test_gpt2_generates_in_genai(tmp_path):
    fix(export(GPT2, "tf5.27"), tmp_path / "folder", "--target", "genai", "--config", GPT2)

    assert greedy("genai", tmp_path / "folder", RAGGED) == pytorch(GPT2, RAGGED)


def test_generate_answers_a_question(out):
    fix(export(SMOLLM, "tf5.27"), out, "--dtype", "float16")

    assert "Paris" in run("generate", out, "--tokenizer", SMOLLM, "--prompt", "What is the capital of France?").stdout


def test_a_chat_gives_pytorchs_tokens_in_each_turn(out):
    system, turns = "Answer in one sentence.", ["What is the capital of France?", "Which river runs through it?"]
    fix(export(SMOLLM, "tf5.27"), out)

    first, second = chat(turns, out, "--tokenizer", SMOLLM, "--system", system, "--max-new-tokens", 32)

    printed = output_of(python("tf5.27"), SCRIPTS / "run_chat.py", SMOLLM, 32, system, *turns)
    assert [[each["prompt_tokens"], each["tokens"]] for each in (first, second)] == json.loads(printed.splitlines()[-1])
    assert second["cached_tokens"] == len(first["prompt_tokens"] + first["tokens"])


def test_the_readme_leads_from_an_export_to_text(tmp_path):
    output_of(python("tf5.27"), "-c", code_block("docs/sources.md#a-frozen-cache", "python"), cwd=tmp_path)

    commands = map(shlex.split, code_block("README.md", "sh", 1).splitlines())
    printed = "".join(output_of(COMMAND, *arguments, cwd=tmp_path) for _, *arguments in commands)

    def without_measurements(text):
        return re.sub(r"\d\.\de[-+]\d\d|took .*", "", text)

    assert without_measurements(printed) == without_measurements(code_block("README.md", "text"))
