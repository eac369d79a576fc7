"""Whatever goes wrong, the source is intact and the target is wholly old, wholly new or absent."""

import os
import resource
import shutil
import signal
import subprocess
from itertools import count

import onnx
import pytest
from support import (
    COMMAND,
    LLAMA,
    Case,
    assert_matches,
    assert_refused,
    run,
    save_external,
    snapshot,
    write_configuration,
)

import onnx_cachefix

# Python loads this at start-up. It strikes just before the command's n-th rename, or its first write of weights.
SABOTEUR = """
import errno, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits "ignore"
left = int(os.environ["STRIKE_AT"])
def strike(event, arguments):
    global left
    if event == "os.rename" if left >= 0 else event == "open" and str(arguments[0]).endswith(".onnx.data"):
        left -= 1
        if left in (0, -2):
            left = 10**9
            if os.environ["STRIKE_WITH"] == "ENOSPC":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.kill(os.getpid(), int(os.environ["STRIKE_WITH"]))
sys.addaudithook(strike)
"""
WHILE_WRITING = -1


class Scene:
    """An old target from one model, about to be replaced by one from another."""

    def __init__(self, tmp_path, flags=(), name="fixed.onnx"):
        (tmp_path / "sitecustomize.py").write_text(SABOTEUR)
        self.root, self.folder, self.flags = tmp_path, tmp_path / "out", ["--no-verify", *flags]
        self.source = save_external(onnx.load(LLAMA.model), tmp_path / "in" / "model.onnx")
        self.out, self.sources = self.folder / name, snapshot(tmp_path / "in")
        assert self.run().returncode == 0
        self.new = snapshot(self.folder)
        other = save_external(onnx.load(Case("tf4.52-llama").model), tmp_path / "other" / "model.onnx")
        assert run(other, "-o", self.out, *self.flags, "--dtype", "float16").returncode == 0
        self.old = snapshot(self.folder)
        shutil.copytree(self.folder, tmp_path / "old")

    def run(self, at=None, blow=None, **options):
        env = {
            "PYTHONPATH": os.pathsep.join(filter(None, (str(self.root), os.environ.get("PYTHONPATH")))),
            "STRIKE_AT": str(at),
            "STRIKE_WITH": str(blow),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        result = run(self.source, "-o", self.out, *self.flags, env=at and env, **options)
        assert snapshot(self.source.parent) == self.sources
        return result

    def restore(self):
        shutil.copytree(self.root / "old", self.folder, dirs_exist_ok=True)

    def visible(self):
        return {name: content for name, content in snapshot(self.folder).items() if not name.startswith(".")}


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.mark.thorough
def test_killed_at_every_step(scene):
    for at in (WHILE_WRITING, 1, 2, 3, 4):
        scene.restore()
        assert scene.run(at, int(signal.SIGKILL)).returncode == -signal.SIGKILL
        assert scene.visible() in (scene.old, scene.new) or not scene.out.exists()
        assert len(list(scene.folder.glob(".*"))) == 1  # each run has cleared what the one before left

    assert scene.run(5, int(signal.SIGKILL)).returncode == 0
    assert snapshot(scene.folder) == scene.new


@pytest.mark.thorough
def test_a_folder_killed_at_its_steps(tmp_path):
    scene = Scene(tmp_path, ["--target", "genai", "--config", write_configuration(tmp_path / "config")], "model")

    for at in count(1, 3):
        scene.restore()
        (scene.out / "notes.txt").write_text("mine")
        status = scene.run(at, int(signal.SIGKILL)).returncode
        found = scene.visible()
        assert found.pop("model/notes.txt") == b"mine"
        assert found in (scene.old, scene.new) or "model/model.onnx" not in found
        if status == 0:
            break
    assert at > 4 and found == scene.new and not list(scene.folder.glob(".*"))


@pytest.mark.thorough
def test_a_folder_of_another_target_killed_at_its_steps(tmp_path):
    """Its graph has another name, and must not outlive its weights or meet the new configuration."""
    config = write_configuration(tmp_path / "config")
    scene = Scene(tmp_path, ["--target", "genai", "--config", config], "model")
    scene.flags[2] = "transformers-js"

    for at in (2, 3):
        scene.restore()
        assert scene.run(at, int(signal.SIGKILL)).returncode == -signal.SIGKILL
        assert scene.visible() == scene.old or not list(scene.out.rglob("*.onnx"))

    scene.restore()
    assert scene.run(9, "ENOSPC").returncode == 2 and scene.visible() == scene.old


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted(scene, number):
    assert_refused(scene.run(WHILE_WRITING, int(number)), 128 + number, "Interrupted")
    assert snapshot(scene.folder) == scene.old

    # Once the files are being moved, the move is finished first.
    assert_refused(scene.run(2, int(number)), 128 + number, "Interrupted")
    assert snapshot(scene.folder) == scene.new


@pytest.mark.thorough
def test_a_full_disk(scene):
    times = scene.out.stat().st_mtime_ns

    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert_refused(scene.run(preexec_fn=small_files_only), 2, "Cannot write", "free space")
    for at in (WHILE_WRITING, 2, 4):
        assert_refused(scene.run(at, "ENOSPC"), 2, "No space left")
        assert snapshot(scene.folder) == scene.old
    assert scene.out.stat().st_mtime_ns == times


def test_a_failure_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("onnx_cachefix.targets.packager.write", lambda *_: os.close(-1))

    with pytest.raises(onnx_cachefix.UsageError):
        onnx_cachefix.fix(LLAMA.model, tmp_path / "a" / "b" / "fixed.onnx")
    assert snapshot(tmp_path) == {}


def test_a_closed_pipe(out):
    reader, writer = os.pipe()
    os.close(reader)

    result = subprocess.run(
        [COMMAND, LLAMA.model, "-o", out, "--provider", "cpu"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)

    assert (result.returncode, result.stderr) == (0, b"")
    assert list(out.parent.iterdir()) == [out]
    assert_matches(out)
