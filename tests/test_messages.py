"""What a new user is told: after a typing mistake, in the summary, under make, and when verification fails."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, FIXTURES, LLAMA, Case, assert_refused, code_block, run

import onnx_cachefix
from onnx_cachefix import VerificationError
from onnx_cachefix.run.engines import NativeEngine


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["inpsect", LLAMA.model], "no command 'inpsect'. Did you mean 'inspect'?"),
        (["repair", LLAMA.model, "-o", "x"], "no command 'repair'. Use one of: fix, inspect"),
        ([LLAMA.model], "Missing option '--output'"),
        ([LLAMA.model, "-o", "x", "--quantise", "int4"], "--quantize"),
        (["verify", LLAMA.model], "Usage: onnx-cachefix verify MODEL FIXED"),
        (["generate", "x", "--seed", "a"], "'a' is not a whole number"),
    ],
)
def test_a_line_that_does_not_parse(arguments, words):
    result = run(*arguments, "--json")

    assert_refused(result, 2, words)
    assert json.loads(result.stdout) == {"status": 2, "error": result.stderr.removeprefix("error: ").strip()}


def test_fix_is_a_command_word_too(out):
    assert run("fix", LLAMA.model, "-o", out, "--no-verify").returncode == 0 and out.exists()


@pytest.mark.thorough
def test_a_model_may_be_called_fix(out):
    shutil.copy(LLAMA.model, out.with_name("fix"))

    assert run("fix", "-o", out, "--no-verify", cwd=out.parent).returncode == 0


def test_the_summary_is_short_and_counts_as_the_report_does(out):
    arguments = FIXTURES / "inputs/tf5.27-whisper/model.onnx", "-o", out, "--split-context", "--no-verify"

    summary = run(*arguments).stdout

    assert f"found    {onnx_cachefix.inspect(out)['caches']} frozen caches" in summary
    assert summary.count("context_key_0 float32[batch_size, 4, context_length, 8] ... context_value_1\n") == 2
    assert max(map(len, summary.replace(str(out.parent), "").splitlines())) <= 120


@pytest.mark.thorough
def test_the_summary_of_a_source_whose_caches_are_inputs(out):
    onnx_cachefix.fix(LLAMA.model, out)

    summary = run(out, "-o", out.with_stem("pinned"), "--batch-size", 1).stdout

    assert summary.count("... value_cache_1\n") == 2 and "key_cache_1 " not in summary
    assert "for a model with no memory" in summary and "frozen" not in summary


@pytest.mark.thorough
def test_no_two_errors_have_one_label(out):
    summary = run(FIXTURES / "inputs/own-argmax/model.onnx", "-o", out, "--provider", "cpu").stdout

    labels = [line.split(" for the fixed file ")[1] for line in summary.splitlines() if " for the fixed file " in line]
    assert len(set(labels)) == len(labels) == 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    "target", ["transformers-js", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("genai", "optimum"))]
)
def test_the_manuals_rule_for_a_folder(target, tmp_path, config):
    source = Path(shutil.copy(LLAMA.model, tmp_path))
    (tmp_path / "Makefile").write_text(code_block("docs/reference.md", "make", 1))
    environment = {**os.environ, "PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}", "MAKEFLAGS": ""}

    def make(*flags):
        command = ["make", *flags, f"TARGET={target}", f"CONFIG={config}"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).returncode

    assert (make("--question"), make(), make("--question")) == (1, 0, 0)
    assert onnx_cachefix.inspect(tmp_path / "smollm")["target"] == target
    source.write_bytes(b"broken")
    assert (make(), make("--question")) == (2, 1)


def test_a_folder_that_is_named_as_its_graph_gets_a_warning(tmp_path, config):
    flags = "--target", "optimum", "--config", config, "--no-verify"

    result = run(LLAMA.model, "-o", tmp_path / "smollm/model.onnx", *flags)

    assert result.returncode == 0 and "is a folder called model.onnx" in result.stderr


def test_a_failed_verification_says_what_to_try(out, config, monkeypatch):
    onnx_cachefix.fix(Case("tf4.52-llama").model, out, verify=False)
    other = Case("tf4.52-mistral-window48").model
    assert_refused(
        run("verify", other, out, "--provider", "cpu"),
        1,
        "Do not use the fixed file. Try next: check that the file was made",
    )

    original = NativeEngine.run
    monkeypatch.setattr(NativeEngine, "run", lambda *arguments: [-each for each in original(*arguments)])
    with pytest.raises(
        VerificationError, match=r"Nothing was written\. Try next: leave out --target, --last-token-logits; pin"
    ):
        onnx_cachefix.fix(
            LLAMA.model,
            out.with_name("folder"),
            target="optimum",
            config=config,
            last_token_logits=True,
            provider="cpu",
        )
