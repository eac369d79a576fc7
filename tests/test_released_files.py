"""Files that a release wrote open in every later one. fixtures/released/ gains a folder for each format version."""

import numpy as np
import onnx
import pytest
from support import FIXTURES, HAS_BATCHED_CHUNKS, Case, assert_refused, run, save, write_configuration

import onnx_cachefix

RELEASED = sorted(path for path in (FIXTURES / "released").glob("*/*.onnx") if ".context" not in path.suffixes)
# Any other file is `hand-where`, and is named for its target.
SOURCES = {
    "quantised": "cases/tf5.27-llama",
    "masked": "inputs/wrapper-tf4.52-mask2d",
    "recurrent": "state/tf5.27-lfm2-merged",
    "latent": "state/tf5.27-deepseek-v3",
    "context": "inputs/tf5.27-whisper",
    "embeddings": "inputs/tf5.27-qwen2-vl-mrope",
    "windows": "cases/tf5.27-gemma3-window12",
}


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_opens(path, tmp_path):
    report, source = onnx_cachefix.inspect(path), FIXTURES / SOURCES.get(path.stem, "cases/hand-where") / "model.onnx"
    if report["min_onnxruntime"] == "1.32.0" and not HAS_BATCHED_CHUNKS:
        assert_refused(run("verify", source, path), 5, "needs onnxruntime 1.32.0")
        return

    assert report["target"] == {**dict.fromkeys(SOURCES, "onnx"), "windows": "onnxruntime"}.get(path.stem, path.stem)
    assert onnx_cachefix.verify(source, path)["verified"]
    if path.stem not in ("context", "embeddings"):
        assert run("generate", path, "--tokenizer", write_configuration(tmp_path), "--prompt", "Hi").returncode == 0


@pytest.mark.parametrize("name", ["context", "embeddings", "windows", "latent"])
def test_a_released_file_gives_pytorchs_logits(name):
    if name == "windows" and not HAS_BATCHED_CHUNKS:
        pytest.skip("window caches need onnxruntime 1.32")
    arrays = dict(np.load(FIXTURES / SOURCES[name] / "reference.npz"))
    context = {"encoder_hidden_states": arrays["encoder_hidden_states"]} if name == "context" else None
    decoder = onnx_cachefix.Decoder(FIXTURES / f"released/format-2/{name}.onnx", batch_size=3, context=context)

    if name == "embeddings":
        found = decoder.feed(arrays["embeds"], positions=arrays["position_ids"])
    else:
        found = decoder.feed(arrays["tokens"])

    np.testing.assert_allclose(found, arrays["logits"][:, -1], atol=0.1 * arrays["logits"].std())  # they are float16


def test_the_stored_interface_is_read_and_no_name(out):
    onnx_cachefix.fix(Case("hand-where").model, out, verify=False)
    out.write_bytes(out.read_bytes().replace(b"present_", b"updated_").replace(b"_cache_", b"_store_"))

    assert onnx_cachefix.verify(Case("hand-where").model, out)["caches"] == 2


def test_a_later_format_is_refused(out):
    model = onnx.load(RELEASED[0])
    next(entry for entry in model.metadata_props if entry.key.endswith("format_version")).value = "99"

    assert_refused(run("inspect", save(model, out)), 2, "format version 99", "Upgrade")
