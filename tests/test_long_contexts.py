"""Prompts in chunks, caches that grow as they fill, and caches that hold only their window."""

import json

import numpy as np
import onnx
import pytest
from support import LLAMA, Case, assert_refused, dimensions, needs_batched_chunks, run, save

import onnx_cachefix
from onnx_cachefix import Decoder
from onnx_cachefix.run import decoder as decoding
from onnx_cachefix.run.engines import NativeEngine

HYBRID, ALL_WINDOWED = Case("tf5.27-gemma3-window12"), Case("tf4.52-mistral-window48")
WINDOWS = {"target": "onnxruntime", "window_caches": True}


@pytest.fixture
def calls(monkeypatch):
    """With small chunks and pages: the tokens of each row, and the last cache's length, in each call."""
    monkeypatch.setattr(decoding, "CHUNK_TOKENS", 21)
    monkeypatch.setattr(decoding, "PAGE_SLOTS", 8)
    seen, original = [], NativeEngine.run

    def run_and_note(engine, feeds):
        seen.append((next(iter(feeds.values())).shape[1], engine.get_states()[-1].shape[2]))
        return original(engine, feeds)

    monkeypatch.setattr(NativeEngine, "run", run_and_note)
    return seen


def assert_decodes(decoder, case, ends):
    tokens, logits, tolerance = case.reference()
    for end in ends:
        found = decoder.feed(tokens[: decoder.batch_size, decoder.position : end])
        np.testing.assert_allclose(found, logits[: decoder.batch_size, end - 1], rtol=0, atol=tolerance)


def test_a_prompt_goes_in_chunks_and_the_cache_follows_it(calls, out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)
    decoder = Decoder(out, batch_size=3, cache_length=1000, provider="cpu")

    assert_decodes(decoder, LLAMA, [30, 31, 33])
    decoder.reset()
    assert_decodes(decoder, LLAMA, [2])

    assert calls == [(7, 8), (7, 16), (7, 24), (7, 32), (2, 32), (1, 32), (2, 40), (2, 8)]
    assert decoder.capacity == 1000


@pytest.mark.parametrize(("target", "rows", "longest"), [("genai", 1, 21), ("genai", 3, 50), ("optimum", 3, 7)])
def test_a_folder_takes_a_long_prompt(target, rows, longest, calls, out, config):
    onnx_cachefix.fix(LLAMA.model, out, verify=False, target=target, config=config, last_token_logits=True)

    assert_decodes(Decoder(out, batch_size=rows, cache_length=57, provider="cpu"), LLAMA, range(50, 58))

    assert max(count for count, _ in calls) == longest and max(length for _, length in calls) <= 57


@needs_batched_chunks
@pytest.mark.parametrize(
    ("case", "options", "lengths"),
    [
        (HYBRID, {"per_row_positions": True}, [12, "cache_length"]),
        (ALL_WINDOWED, {"batch_size": 1}, [48, 48]),
        (ALL_WINDOWED, {"cache_length": 70}, [70, 48]),
    ],
)
def test_window_caches_give_pytorchs_logits(case, options, lengths, calls, out):
    report = onnx_cachefix.fix(case.model, out, **WINDOWS, **options)

    assert [dimensions(value)[2] for value in onnx.load(out).graph.input[2::2]] == lengths
    assert report["dimensions"] == onnx_cachefix.inspect(out)["dimensions"]
    assert_decodes(
        Decoder(out, batch_size=options.get("batch_size", 3), provider="cpu"), case, [11, 12, 13, 55, 56, 64]
    )


@needs_batched_chunks
def test_genai_is_told_which_layers_slide(out, config):
    assert onnx_cachefix.fix(HYBRID.model, out, target="genai", config=config, window_caches=True)["verified"]

    sliding = json.loads((out / "genai_config.json").read_text())["model"]["decoder"]["sliding_window"]
    assert (sliding["window_size"], sliding["layers"]) == (12, [0])


@needs_batched_chunks
@pytest.mark.parametrize("case", [HYBRID, ALL_WINDOWED])
def test_a_window_that_is_one_short_is_caught(case, out):
    onnx_cachefix.fix(case.model, out, verify=False, **WINDOWS)
    model = onnx.load(out)
    for found in (each for node in model.graph.node for each in node.attribute if each.name == "local_window_size"):
        found.i -= 1

    with pytest.raises(onnx_cachefix.VerificationError, match=r"off by|window does not end"):
        onnx_cachefix.verify(case.model, save(model, out))


def test_a_model_without_windows_says_so(out):
    (warning,) = onnx_cachefix.fix(LLAMA.model, out, verify=False, **WINDOWS)["warnings"]

    assert "--window-caches changed nothing" in warning


@pytest.mark.parametrize(
    ("flags", "word"), [([], "--target onnx."), (["--target", "onnxruntime", "--sequence-length", 4], "padding")]
)
def test_flags_that_contradict_window_caches(flags, word, out):
    assert_refused(run(HYBRID.model, "-o", out, "--window-caches", *flags), 2, "--window-caches", word)
