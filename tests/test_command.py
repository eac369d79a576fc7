"""What the command prints, and the Python functions beside it."""

import json
import os
import pty
import re
import subprocess
import sys

import onnx
import pytest
from support import COMMAND, LLAMA, ROOT, Case, assert_matches, assert_refused, code_block, run, save, snapshot

import onnx_cachefix
from onnx_cachefix.cli import main
from onnx_cachefix.targets.table import TARGETS


def test_a_run_prints_a_summary_and_one_verdict(out):
    result = run(LLAMA.model, "-o", out.name, "--provider", "cpu", cwd=out.parent)

    assert (result.returncode, result.stderr) == (0, "")
    lines = result.stdout.splitlines()
    assert lines[-1] == f"Wrote {out.name}: verified."
    assert [line.split()[0] for line in lines if line[:1].islower()] == [
        "wrote",
        "took",
        "next",
        "found",
        "before",
        "after",
        "needs",
        "checked",
        "error",
        "evidence",
        "note",
    ]
    assert "2 layers with 4 attention heads, 2 key/value heads, head size 16" in result.stdout
    assert "if the cache were left frozen" in result.stdout


def test_json_is_the_report_that_the_function_returns(out):
    printed = json.loads(run(LLAMA.model, "-o", out, "--json", "--no-verify").stdout)

    assert printed == onnx_cachefix.fix(LLAMA.model, out, verify=False)
    assert (printed["caches"], printed["verified"], printed["verification"]) == (2, False, None)
    assert all(f"`{key}`" in (ROOT / "docs/reference.md").read_text() for key in printed)


def test_a_failure_is_json_too(out):
    result = run(out.with_name("missing.onnx"), "-o", out, "--json")

    assert json.loads(result.stdout)["status"] == result.returncode == 2


def test_quiet_prints_warnings_alone(out):
    result = run(Case("tf5.27-gpt2").model, "-o", out, "--quiet", "--provider", "cpu")

    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr.startswith("warning: positions must stay below 128")


def test_inspect_writes_nothing(tmp_path):
    source = save(onnx.load(LLAMA.model), tmp_path / "model.onnx")
    before = snapshot(tmp_path)

    result = run("inspect", source, cwd=tmp_path)

    assert "can be fixed, with batch_size, sequence_length, cache_length free" in result.stdout
    assert snapshot(tmp_path) == before
    onnx_cachefix.fix(source, tmp_path / "fixed.onnx", verify=False)
    assert "is a fixed file, written by --target onnx" in run("inspect", tmp_path / "fixed.onnx").stdout


def test_version_and_help_import_nothing_heavy():
    assert run("--version").stdout == f"onnx-cachefix {onnx_cachefix.__version__}\n"
    for arguments in (["--help"], ["generate", "--help"]):
        result = run(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "Usage:" in result.stdout and "typer" in imported
        assert not imported & {"onnx", "onnxruntime", "numpy"}


@pytest.mark.parametrize("arguments", [[], [LLAMA.model], [LLAMA.model, "-o", "x", "--target", "tensorflow"]])
def test_bad_usage_is_status_2(arguments):
    result = run(*arguments)

    assert result.returncode == 2 and "Traceback" not in result.stderr


def test_no_words_of_a_library_reach_the_user():
    calls = [["--help"], *([word, "--help"] for word in ("inspect", "verify", "generate"))]
    calls += [[LLAMA.model, "-o", "x", flag, "many"] for flag in ("--target", "--batch-size", "--provider")]
    calls += [["generate", LLAMA.model, "--top-p", "most"]]

    printed = [result.stdout + result.stderr for result in (run(*arguments) for arguments in calls)]

    assert not [text for text in printed if re.search(r"[<>{}]|Value error|Input should|Target\.", text)]
    assert all(re.search(rf"^ +{target} +a .*(file|folder)", printed[0], re.MULTILINE) for target in TARGETS)
    assert "'many' is not a whole number" in printed[5] and "'most' is not a number" in printed[7]


@pytest.mark.parametrize("flags", [[], ["--no-verify"]])
def test_a_flag_that_was_given_is_not_advised(flags, out, monkeypatch, capsys):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("onnx_cachefix.api.open_export", exhausted)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["onnx-cachefix", str(LLAMA.model), "-o", str(out), *flags])

    with pytest.raises(SystemExit, match="5"):
        main()

    assert ("--no-verify" in capsys.readouterr().err) == (not flags)


def test_each_status_has_its_exception(out):
    names = ["VerificationError", "UsageError", "NoCacheError", "UnfixableError", "CannotVerifyError"]
    assert [getattr(onnx_cachefix, name).status for name in names] == [1, 2, 3, 4, 5]
    with pytest.raises(onnx_cachefix.UsageError, match="onnxruntime, genai"):
        onnx_cachefix.fix(LLAMA.model, out, target="tensorflow")


@pytest.mark.thorough
@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_has_chosen(given, expected):
    # The import is stopped just before onnxruntime would start.
    script = """
import os, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "onnxruntime"
                 and (print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True), os._exit(0)))
from onnx_cachefix import fix
"""
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    environment |= {} if given is None else {"ORT_DISABLE_TELEMETRY": given}

    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == expected


def test_fixing_opens_no_socket_and_needs_no_torch(out):
    script = """
import sys
events = []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and events.append(event))
import onnx_cachefix
onnx_cachefix.fix(*sys.argv[1:])
print(events, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, LLAMA.model, out], text=True) == "[] False\n"


@pytest.mark.thorough
def test_progress_shows_on_a_terminal(out):
    screen, terminal = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [COMMAND, LLAMA.model, "-o", out], stdout=subprocess.DEVNULL, stderr=terminal, env=environment
    ):
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as stream, pytest.raises((OSError, EOFError)):
            while chunk := stream.read(4096):
                shown += chunk
            raise EOFError

    assert b"Checking in float32" in shown and b"\x1b[" in shown


def test_names_from_the_file_are_printed_as_text(out):
    model = onnx.load(LLAMA.model)
    name = "[bold red]x\x1b[2J\nWrote\u202e"
    model.graph.output[0].name = model.graph.node[-1].output[0] = name
    source = save(model, out.with_name("model.onnx"))
    escaped = r"[bold red]x\x1b[2J\nWrote\u202e"

    assert escaped in run("inspect", source).stdout
    model.graph.node[-1].input[0] = f"{name}!"
    assert_refused(run("inspect", save(model, source)), 2, escaped)


def test_the_manuals_decode_loop(out, monkeypatch):
    onnx_cachefix.fix(LLAMA.model, out)
    monkeypatch.chdir(out.parent)
    scope = {}

    exec(code_block("docs/generating.md", "python", 3), scope)

    prompt, generated = scope["tokens"][:3], scope["tokens"][3:]
    assert generated == list(onnx_cachefix.Decoder(out).generate(prompt, len(generated)))
    assert len(set(generated)) > 3


@pytest.mark.thorough
def test_the_manuals_makefile_rule(tmp_path):
    save(onnx.load(LLAMA.model), tmp_path / "model.onnx")
    (tmp_path / "Makefile").write_text(code_block("docs/reference.md", "make"))
    path = f"{os.path.dirname(COMMAND)}{os.pathsep}{os.environ['PATH']}"  # noqa: PTH120

    for arguments in ([], ["--question"]):  # the second asks whether the target is up to date
        subprocess.run(["make", *arguments], cwd=tmp_path, env={"PATH": path}, check=True)
    assert_matches(tmp_path / "fixed.onnx")
