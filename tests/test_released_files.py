"""Files that a release wrote open in every later one. fixtures/released/ gains a folder for each format version."""

import onnx
import pytest
from support import FIXTURES, HAS_BATCHED_CHUNKS, Case, assert_refused, run, save, write_configuration

import onnx_cachefix

RELEASED = sorted((FIXTURES / "released").glob("*/*.onnx"))
# Any other file is `hand-where`, and is named for its target.
SOURCES = {
    "quantised": Case("tf5.27-llama").model,
    "masked": FIXTURES / "inputs/wrapper-tf4.52-mask2d/model.onnx",
    "recurrent": FIXTURES / "state/tf5.27-lfm2-merged/model.onnx",
}


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_opens(path, tmp_path):
    report, source = onnx_cachefix.inspect(path), SOURCES.get(path.stem, Case("hand-where").model)
    if report["min_onnxruntime"] == "1.32.0" and not HAS_BATCHED_CHUNKS:
        assert_refused(run("verify", source, path), 5, "needs onnxruntime 1.32.0")
        return

    assert report["target"] == ("onnx" if path.stem in SOURCES else path.stem)
    assert onnx_cachefix.verify(source, path)["verified"]
    assert run("generate", path, "--tokenizer", write_configuration(tmp_path), "--prompt", "Hi").returncode == 0


def test_a_later_format_is_refused(out):
    model = onnx.load(RELEASED[0])
    next(entry for entry in model.metadata_props if entry.key.endswith("format_version")).value = "99"

    assert_refused(run("inspect", save(model, out)), 2, "format version 99", "Upgrade")
