"""Prompts in chunks, caches that grow as they fill, and caches that hold only their window."""

import json

import numpy as np
import onnx
import pytest
import synthetic
from support import FIXTURES, LLAMA, Case, Driver, assert_refused, dimensions, needs_batched_chunks, run, save

import onnx_cachefix
from onnx_cachefix import Decoder
from onnx_cachefix.run import feeder
from onnx_cachefix.run.backends import HOST
from onnx_cachefix.run.bundle import open_fixed
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import NativeEngine
from onnx_cachefix.run.pair import open_engine

HYBRID, ALL_WINDOWED = Case("tf5.27-gemma3-window12"), Case("tf4.52-mistral-window48")
WINDOWS = {"target": "onnxruntime", "window_caches": True}


@pytest.fixture
def calls(monkeypatch):
    """With small chunks and pages: the tokens of each row, and the last cache's length, in each call."""
    monkeypatch.setattr(feeder, "CHUNK_TOKENS", 21)
    monkeypatch.setattr(feeder, "PAGE_SLOTS", 8)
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
def test_positions_that_verification_skips_are_zero_whatever_a_window_held(out):
    """Given a buffer of its own for the present, the operator leaves the unfilled slots as it finds them."""
    onnx_cachefix.fix(ALL_WINDOWED.model, out, verify=False, **WINDOWS)
    fixed = open_fixed(out)

    def after_a_jump(noise):
        conversation = Conversation(fixed, open_engine(fixed, HOST), 1, 64, noise)
        conversation.feed(np.array([[5, 6]]), np.array([[0, 1]]))
        return conversation.feed(np.array([[7]]), np.array([[47]]))[0]

    np.testing.assert_array_equal(after_a_jump(np.random.default_rng(0)), after_a_jump(None))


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


@pytest.mark.parametrize("source", [LLAMA.model, FIXTURES / "state/tf5.27-mamba/model.onnx"], ids=["llama", "mamba"])
def test_a_model_without_windows_says_so(source, out):
    (warning,) = onnx_cachefix.fix(source, out, verify=False, cache_length=64, **WINDOWS)["warnings"]

    assert "--window-caches changed nothing" in warning


@needs_batched_chunks
def test_a_cache_that_another_layer_reads_keeps_its_length(out):
    model = synthetic.build(synthetic.Spec(window=4))
    written = [node.output[0] for node in model.graph.node if node.output[0].startswith("index_put")]
    for node in (node for node in model.graph.node if node.input[0] in written[2:]):
        node.input[0] = written[written.index(node.input[0]) - 2]

    report = onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, assume_complete=True, **WINDOWS)

    assert report["caches"] == 1 and report["after"]["inputs"][2]["shape"][2] == "cache_length"


def test_work_on_slots_may_pass_the_end_of_its_table(out):
    """The keys are rotated after the write, by a table of 40 positions that equals nothing computed."""
    model = onnx.load(FIXTURES / "state/rotary-after-cache/model.onnx")
    for table in (each for each in model.graph.initializer if each.name in ("cos", "sin")):
        table.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table) / 2, table.name))
    assert onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False)["max_positions"] == 40
    tokens = np.arange(30).reshape(1, 30)

    exact, roomy = (Driver(out, 1, length)(tokens, range(30)) for length in (40, 50))

    np.testing.assert_allclose(roomy, exact, atol=1e-5)


def test_a_pinned_length_takes_no_room_in_the_file(out):
    sizes = []
    for length in (1000, 1_000_000):
        onnx_cachefix.fix(LLAMA.model, out, cache_length=length, verify=False)
        sizes.append(out.stat().st_size)

    assert sizes[1] - sizes[0] < 100


def test_a_length_that_cannot_be_verified_here_is_refused_with_advice_that_works(out):
    assert_refused(run(LLAMA.model, "-o", out, "--cache-length", 5 * 10**8), 5, "GB is free", "--no-verify")
    assert run(LLAMA.model, "-o", out, "--cache-length", 5 * 10**8, "--no-verify").returncode == 0


def test_a_length_that_cannot_be_allocated_is_refused(out):
    assert_refused(run(LLAMA.model, "-o", out, "--cache-length", 2 * 10**9, "--no-verify"), 4, "Pin smaller sizes")


@pytest.mark.parametrize(
    ("flags", "word"), [([], "--target onnx."), (["--target", "onnxruntime", "--sequence-length", 4], "padding")]
)
def test_flags_that_contradict_window_caches(flags, word, out):
    assert_refused(run(HYBRID.model, "-o", out, "--window-caches", *flags), 2, "--window-caches", word)
