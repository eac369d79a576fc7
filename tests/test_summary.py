"""What a run shows its user: the files, the next step, colour, progress in a log, and completion."""

import os
import pty
import shlex
import subprocess
import time

import pytest
from pairs import WHISPER
from support import COMMAND, FIXTURES, LLAMA, assert_refused, run

import onnx_cachefix
from onnx_cachefix import Decoder, UsageError, progress
from onnx_cachefix.cli import console


def row(summary, label):
    return next(line[9:] for line in summary.splitlines() if line.startswith(label))


@pytest.mark.parametrize("target", ["onnx", "genai"])
def test_it_leads_with_the_files_and_a_command_that_works(target, config, tmp_path):
    (config / "model.onnx").write_bytes(LLAMA.model.read_bytes())
    out = tmp_path / "my model"
    summary = run(config, "-o", out, "--target", target, "--no-verify").stdout
    graph = out if target == "onnx" else out / "model.onnx"

    assert summary.startswith(f"wrote    {graph} ({graph.stat().st_size / 1000:.1f} kB)\n")
    assert ("files of configuration and tokenizer" in summary) == (target == "genai")
    assert run(*shlex.split(row(summary, "next"))[1:]).returncode == 0


def test_the_report_says_whether_it_wrote_a_folder(config, tmp_path):
    folder = onnx_cachefix.fix(LLAMA.model, tmp_path / "folder", target="genai", config=config, verify=False)
    file = onnx_cachefix.fix(LLAMA.model, tmp_path / "fixed.onnx", verify=False)

    assert (folder["is_folder"], file["is_folder"]) == (True, False)


def test_the_report_lists_side_files(out):
    report = onnx_cachefix.fix(FIXTURES / "inputs/tf5.27-t5/model.onnx", out, split_context=True, verify=False)

    assert report["files"] == {str(each): each.stat().st_size for each in out.parent.iterdir()}
    assert (len(report["files"]), report["answers"]) == (2, "tokens")


@pytest.mark.parametrize("name", ["state/tf5.27-mamba", pytest.param("inputs/tf5.27-t5", marks=pytest.mark.thorough)])
def test_lines_are_short_and_count_nothing_that_is_not_there(name):
    summary = run("inspect", FIXTURES / name / "model.onnx").stdout

    assert not row(summary, "found").startswith("0") and max(map(len, summary.splitlines()[:-1])) <= 120


def test_flags_that_rule_out_generating_say_so(out):
    result = run(LLAMA.model, "-o", out, "--sequence-length", 4, "--last-token-logits", "--no-verify")

    assert "warning: this file cannot generate" in result.stderr and "feed" in row(result.stdout, "next")


def test_an_output_without_its_flag(out):
    assert_refused(run(LLAMA.model, out), 2, "-o")


@pytest.mark.thorough
def test_a_wrong_context_is_told_the_encoders_input(tmp_path):
    path, _ = WHISPER.fix(tmp_path, "genai", verify=False)

    with pytest.raises(UsageError, match="with 'audio_features'"):
        Decoder(path, context={"input_features": [[0.0]]})


@pytest.mark.parametrize(("environment", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_is_for_terminals(environment, is_coloured):
    screen, terminal = pty.openpty()
    subprocess.run([COMMAND], stderr=terminal, env={**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment})
    shown = os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)

    assert b"error:" in shown and (b"\x1b[31m" in shown) == is_coloured and "\x1b" not in run().stderr


def test_long_work_shows_in_a_log(monkeypatch, capsys):
    monkeypatch.setattr(console, "LOG_SECONDS", 0.01)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    logged, deadline = "", time.monotonic() + 60

    with console.running(as_json=False, quiet=False):
        progress.advance("Rounding", 0.25)
        while "Rounding" not in logged and time.monotonic() < deadline:
            time.sleep(0.01)
            logged += capsys.readouterr().err

    assert " s] Rounding, 25%\n" in logged


@pytest.mark.parametrize(
    ("line", "completions"),
    [("m.onnx --quant", ["--quantize"]), ("m.onnx --dtype float1", ["float16"]), ("generate f --min", ["--min-p"])],
)
def test_a_shell_completes_flags(line, completions):
    asking = {"COMP_WORDS": f"onnx-cachefix {line}", "COMP_CWORD": str(len(line.split()))}

    assert run(env={"_ONNX_CACHEFIX_COMPLETE": "complete_bash", **asking}).stdout.split() == completions
