"""Files that a release wrote open in every later one. fixtures/released/ gains a folder for each format version."""

import onnx
import pytest
from support import FIXTURES, HAS_BATCHED_CHUNKS, Case, assert_refused, run, save, write_configuration

import onnx_cachefix

SOURCE = Case("hand-where")
RELEASED = sorted((FIXTURES / "released").glob("*/*.onnx"))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_opens(path, tmp_path):
    report = onnx_cachefix.inspect(path)
    if report["min_onnxruntime"] == "1.32.0" and not HAS_BATCHED_CHUNKS:
        assert_refused(run("verify", SOURCE.model, path), 5, "needs onnxruntime 1.32.0")
        return

    assert report["target"] == path.stem
    assert onnx_cachefix.verify(SOURCE.model, path)["verified"]
    assert run("generate", path, "--tokenizer", write_configuration(tmp_path), "--prompt", "Hi").returncode == 0


def test_a_later_format_is_refused(out):
    model = onnx.load(RELEASED[0])
    next(entry for entry in model.metadata_props if entry.key.endswith("format_version")).value = "99"

    assert_refused(run("inspect", save(model, out)), 2, "format version 99", "Upgrade")
