"""Files that a release wrote open in every later one. fixtures/released/ gains a folder for each format version."""

import numpy as np
import onnx
import pytest
from support import FIXTURES, HAS_BATCHED_CHUNKS, Case, assert_refused, run, save, write_configuration

import onnx_cachefix

# A side file has two suffixes, and a folder none.
RELEASED = sorted(path for path in (FIXTURES / "released").glob("*/*") if len(path.suffixes) < 2)
# Each file's source and target. Any other file is `hand-where`, and is named for its target.
SOURCES = {
    "quantised": ("cases/tf5.27-llama", "onnx"),
    "masked": ("inputs/wrapper-tf4.52-mask2d", "onnx"),
    "recurrent": ("state/tf5.27-lfm2-merged", "onnx"),
    "latent": ("state/tf5.27-deepseek-v3", "onnx"),
    "context": ("inputs/tf5.27-whisper", "onnx"),
    "embeddings": ("inputs/tf5.27-qwen2-vl-mrope", "onnx"),
    "windows": ("cases/tf5.27-gemma3-window12", "onnxruntime"),
    "whole": ("forms/whole-llama", "onnx"),
    "codebooks": ("speech/books-first", "onnx"),
    "experts": ("cases/tf5.27-gpt-oss", "onnxruntime"),
    "paired": ("pairs/pair-t5", "onnx"),
    "paired-folder": ("pairs/pair-bart", "optimum"),
}
TAKE_NO_TEXT = ("context", "embeddings", "codebooks")


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_opens(path, tmp_path):
    case, target = SOURCES.get(path.stem, ("cases/hand-where", path.stem))
    report, source = onnx_cachefix.inspect(path), FIXTURES / case / "model.onnx"
    if report["min_onnxruntime"] == "1.32.0" and not HAS_BATCHED_CHUNKS:
        assert_refused(run("verify", source, path), 5, "needs onnxruntime 1.32.0")
        return
    encoder = source.with_name("encoder.onnx") if report["encoder"] else None

    assert report["target"] == target
    assert onnx_cachefix.verify(source, path, encoder=encoder)["verified"]
    if path.stem not in TAKE_NO_TEXT:
        tokenizer = write_configuration(tmp_path, decoder_start_token_id=0)
        assert run("generate", path, "--tokenizer", tokenizer, "--prompt", "Hi", "--no-chat").returncode == 0


@pytest.mark.parametrize("name", ["context", "embeddings", "windows", "latent"])
def test_a_released_file_gives_pytorchs_logits(name):
    if name == "windows" and not HAS_BATCHED_CHUNKS:
        pytest.skip("window caches need onnxruntime 1.32")
    arrays = dict(np.load(FIXTURES / SOURCES[name][0] / "reference.npz"))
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

    assert onnx_cachefix.verify(Case("hand-where").model, out, assume_complete=True)["caches"] == 2


def test_a_later_format_is_refused(out):
    model = onnx.load(RELEASED[0])
    next(entry for entry in model.metadata_props if entry.key.endswith("format_version")).value = "99"

    assert_refused(run("inspect", save(model, out)), 2, "format version 99", "Upgrade")
