"""What a service needs of a Decoder, on each kind of file: batches, all logits, and rewinding."""

import numpy as np
import pytest
from pairs import T5
from support import FIXTURES, HAS_BATCHED_CHUNKS, write_configuration

import onnx_cachefix
from onnx_cachefix import Decoder, UsageError
from onnx_cachefix.run.engines import NativeEngine

LLAMA, WINDOWED, MAMBA = "cases/tf5.27-llama", "cases/tf5.27-gemma3-window12", "state/tf5.27-mamba"
ROWS, FUSED = {"per_row_positions": True}, {"target": "onnxruntime"}
# Each kind by its source and flags. A path is a file that a release wrote.
KINDS = {
    "per-row": (LLAMA, ROWS),
    "recurrent": (MAMBA, {}),
    "plain": (LLAMA, {}),
    "fused": (LLAMA, FUSED | ROWS),
    "last-logits": (LLAMA, ROWS | {"last_token_logits": True}),
    "pinned": (LLAMA, ROWS | {"batch_size": 3, "sequence_length": 4, "cache_length": 100}),
    "pinned-fused": (LLAMA, FUSED | ROWS | {"sequence_length": 4}),
    "one-token": (LLAMA, {"batch_size": 1, "sequence_length": 1}),
    "genai": (LLAMA, {"target": "genai"}),
    "optimum": (LLAMA, {"target": "optimum"}),
    "transformers-js": (LLAMA, {"target": "transformers-js"}),
    "windows": (WINDOWED, FUSED | ROWS | {"window_caches": True}),
    "sliding": (WINDOWED, ROWS),
    "ring": ("cases/hand-ring", ROWS),
    "bfloat16": ("cases/tf4.57-qwen3-bf16", ROWS),
    "hybrid": ("state/tf5.27-lfm2-merged", ROWS),
    "latent": ("state/tf5.27-deepseek-v3", ROWS),
    "start": ("inputs/executorch-start", {}),
    "mask": ("inputs/wrapper-tf5.27-mask4d", ROWS),
    "slot-mask": ("inputs/wrapper-tf4.52-mask2d", ROWS),
    "whole": ("forms/whole-llama", ROWS),
    "growing": ("forms/growing-bloom", ROWS),
    "learned-keys": ("speech/prefix", ROWS),
    "hybrid-genai": ("state/tf5.27-lfm2-merged", {"target": "genai"}),
    "hybrid-js": ("state/tf5.27-lfm2-merged", {"target": "transformers-js"}),
    "torchtune": ("inputs/torchtune", {}),
    "own-rows": ("inputs/litgpt-rowpos-b2", {}),
    **{
        f"{path.parent.name}-{path.stem}": (path, {})
        for path in sorted((FIXTURES / "released").glob("*/*.onnx"))
        if not path.stem.startswith(("context", "embeddings", "codebooks", "paired"))
    },
}
each_kind = pytest.mark.parametrize(
    "kind", [pytest.param(name, marks=[pytest.mark.thorough] * (n > 1)) for n, name in enumerate(KINDS)]
)
TOKENS = np.random.default_rng(0).integers(3, 24, (3, 40))
PROMPTS = [TOKENS[n % 3, :length].tolist() for n, length in enumerate((17, 1, 26, 5, 5, 14, 2))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("service"), {}

    def fixed(source, options):
        if not isinstance(source, str):
            if onnx_cachefix.inspect(source)["min_onnxruntime"] == "1.32.0" and not HAS_BATCHED_CHUNKS:
                pytest.skip("the file needs onnxruntime 1.32")
            return source
        is_fused = options.get("target") == "onnxruntime" or (options.get("target") == "genai" and source != LLAMA)
        if is_fused and not HAS_BATCHED_CHUNKS:
            pytest.skip("the fused target needs onnxruntime 1.32")
        if (key := (source, *options.items())) not in made:
            made[key] = folder / f"{len(made)}.onnx"
            is_folder = options.get("target", "onnxruntime") != "onnxruntime"
            config = write_configuration(folder / "config") if is_folder else None
            if is_folder:
                (config / "config.json").write_text('{"model_type": "llama", "eos_token_id": 2}')
            onnx_cachefix.fix(FIXTURES / source / "model.onnx", made[key], verify=False, config=config, **options)
        return made[key]

    return fixed


@pytest.fixture
def calls(monkeypatch):
    made, original = [], NativeEngine.run
    monkeypatch.setattr(NativeEngine, "run", lambda self, feeds: made.append(feeds) or original(self, feeds))
    return made


def alone(decoder, prompt, count, **options):
    decoder.reset()
    return list(decoder.generate(prompt, count, **options))


def assert_close(found, expected):
    """A wrong token in the past moves the logits by about their own spread, and float16 by a hundredth of it."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.03 * expected.std())


def with_rows(path):
    return Decoder(path, batch_size=None if onnx_cachefix.inspect(path)["dimensions"]["batch_size"] else 3)


@each_kind
def test_a_batch_equals_its_runs_alone(kind, files):
    decoder = Decoder(files(*KINDS[kind]))
    stop = alone(decoder, PROMPTS[0], 4)[3]

    for options in ({"stop": stop}, {"temperature": 0.7, "top_k": 20, "seed": 1}):
        expected = [alone(decoder, prompt, 14, **options) for prompt in PROMPTS]
        assert decoder.generate_batch(PROMPTS, 14, **options) == expected


@each_kind
def test_all_logits_are_those_of_each_token(kind, files):
    decoder = with_rows(files(*KINDS[kind]))
    tokens = TOKENS[: decoder.batch_size]
    expected = np.stack([decoder.feed(tokens[:, [n]]) for n in range(19)], axis=1)
    decoder.reset()

    assert_close(decoder.feed(tokens[:, :5], all_logits=True), expected[:, :5])
    assert_close(decoder.feed(tokens[:, 5:19], all_logits=True), expected[:, 5:])
    assert next(decoder.generate([], 1)) == expected[0, -1].argmax()


@each_kind
def test_rewinding_forgets_what_came_after(kind, files):
    decoder, fresh = (with_rows(files(*KINDS[kind])) for _ in range(2))
    tokens = TOKENS[: decoder.batch_size]
    decoder.feed(tokens[:, :20])
    answer = list(decoder.generate([], 9))

    decoder.rewind(23)
    assert list(decoder.generate([], 6)) == answer[3:]
    for position in (18, 7, 0):
        decoder.position = position
        fresh.reset()
        expected = fresh.feed(np.hstack([tokens[:, :position], tokens[:, 30:]]))
        assert_close(decoder.feed(tokens[:, 30:]), expected)
        assert decoder.position == position + 10


def test_what_each_call_costs(files, calls):
    decoder, recurrent = Decoder(files(*KINDS["per-row"])), Decoder(files(*KINDS["recurrent"]))

    def cost(action):
        calls.clear()
        action()
        return [next(iter(feeds.values())).shape for feeds in calls]

    assert cost(lambda: decoder.generate_batch(PROMPTS[:4], 5)) == [(4, 25), *[(4, 1)] * 5]
    assert cost(lambda: recurrent.generate_batch(PROMPTS[3:5], 5)) == [(2, 5), *[(2, 1)] * 4]
    for each, again in ((decoder, []), (recurrent, [(1, 34)])):
        assert cost(lambda each=each: each.feed(TOKENS[:1, :30], all_logits=True)) == [(1, 30)]
        list(each.generate([], 9))
        each.rewind(34)
        assert cost(lambda each=each: each.feed([[5, 6]])) == [*again, (1, 2)]


def test_a_batch_of_any_size_leaves_the_conversation(files):
    decoder = Decoder(files(*KINDS["per-row"]))
    prompts = [[5 + n] * (1 + n % 4) for n in range(18)] + [[7, 8] * 90]
    expected, whole = [alone(decoder, prompt, 3) for prompt in prompts], alone(decoder, PROMPTS[0], 8)
    decoder.rewind(len(PROMPTS[0]) + 2)

    assert decoder.generate_batch(map(np.array, prompts), 3) == expected
    assert decoder.generate_batch([], 3) == [] and decoder.generate_batch(prompts[:2], 0) == [[], []]
    assert list(decoder.generate([], 6)) == whole[2:]


def test_a_row_that_has_ended_needs_no_room(files):
    decoder = Decoder(files(*KINDS["per-row"]), cache_length=26)
    stop = alone(decoder, PROMPTS[2], 1)

    assert decoder.generate_batch(PROMPTS[1:3], 6, stop=stop) == [alone(decoder, PROMPTS[1], 6, stop=stop), []]
    with pytest.raises(UsageError, match="room for 26"):
        decoder.generate_batch(PROMPTS[1:3], 6)


def test_a_prompt_without_room_wastes_no_other_answer(files, calls):
    decoder, prompts = Decoder(files(*KINDS["plain"]), cache_length=30, provider="cpu"), [[7] * 4] * 40

    with pytest.raises(UsageError, match="Prompt 40 has 28 tokens, which with 4 new ones"):
        decoder.generate_batch([*prompts, [7] * 28], 4)
    assert not calls
    with pytest.raises(UsageError, match="room for 30"):
        decoder.generate_batch([*prompts, [7] * 28], 4, stop=0)
    assert {len(feeds["input_ids"]) for feeds in calls} == {1}
    assert len(decoder.generate_batch([[7] * 27], 4)[0]) == 4


def test_the_position_cannot_go_ahead_into_what_was_forgotten(files):
    decoder = Decoder(files(*KINDS["recurrent"]))
    answer = alone(decoder, PROMPTS[3], 6)
    decoder.position = 7

    with pytest.raises(UsageError, match="from 0 to 7"):
        decoder.position = 8
    assert list(decoder.generate([], 4)) == answer[2:]


@pytest.mark.parametrize("options", [ROWS, pytest.param(FUSED, marks=pytest.mark.thorough)], ids=["rows", "fused"])
@pytest.mark.parametrize("pins", [{}, pytest.param({"cache_length": 30}, marks=pytest.mark.thorough)], ids=str)
def test_pinned_calls_fill_the_cache_to_its_last_slot(options, pins, files):
    decoder = Decoder(files(LLAMA, options | pins | {"sequence_length": 8}), batch_size=3, cache_length=30)
    free = Decoder(files(*KINDS["plain"]), batch_size=3)
    expected = free.feed(TOKENS[:, :30], all_logits=True)

    assert_close(decoder.feed(TOKENS[:, :27], all_logits=True), expected[:, :27])
    assert_close(decoder.feed(TOKENS[:, 27:28]), expected[:, 27])
    list(decoder.generate([], 3))
    decoder.rewind(25)
    assert_close(decoder.feed(TOKENS[:, 25:30], all_logits=True), expected[:, 25:])
    with pytest.raises(UsageError, match="31 positions do not fit"):
        decoder.feed(TOKENS[:, :1])
    assert decoder.generate_batch(PROMPTS, 5) == free.generate_batch(PROMPTS, 5)


def test_wrong_arguments_change_nothing(files):
    decoder = Decoder(files(*KINDS["per-row"]), cache_length=20)
    answer = alone(decoder, PROMPTS[3], 4)
    decoder.rewind(6)

    for position in (-1, 7, 1.0, None):
        with pytest.raises(UsageError, match="from 0 to 6"):
            decoder.rewind(position)
    for prompts in (None, [5, 6], "Hi", [[5], []], [[0.5]], [[96]], [[[5]]], [[5] * 21]):
        with pytest.raises(UsageError):
            decoder.generate_batch(prompts, 2)
    assert list(decoder.generate([], 3)) == answer[1:]


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, ROWS | {"split_context": True}, {"batch_size": 3}])
def test_a_context(options, files):
    path = files("inputs/tf5.27-t5", options)
    states = np.load(FIXTURES / "inputs/tf5.27-t5/reference.npz")["encoder_hidden_states"]
    prompts, rows = [PROMPTS[3], PROMPTS[6], PROMPTS[1]], options.get("batch_size", 1)
    decoder = Decoder(path, batch_size=3, context={"encoder_hidden_states": states})
    singles = [Decoder(path, context={"encoder_hidden_states": states[[row] * rows]}) for row in range(3)]

    assert decoder.generate_batch(prompts, 6) == [alone(*pair, 6) for pair in zip(singles, prompts, strict=True)]
    assert singles[1].generate_batch(prompts, 6) == [alone(singles[1], prompt, 6) for prompt in prompts]
    with pytest.raises(UsageError, match="one prompt for each"):
        decoder.generate_batch(prompts[:2], 6)
    with pytest.raises(UsageError, match="needs a context"):
        Decoder(path).generate_batch(prompts, 6)


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["onnx", "optimum"])
def test_a_model_with_its_encoder(target, tmp_path):
    (path, _), (inputs, tokens) = T5.fix(tmp_path, target, verify=False), T5.greedy()
    decoder, count = Decoder(path, batch_size=len(tokens), context=inputs), tokens.shape[1] - 3
    starts = [row[: 1 + n % 3].tolist() for n, row in enumerate(tokens)]
    single = Decoder(path, context={name: array[:1] for name, array in inputs.items()})

    answers = decoder.generate_batch(starts, count)

    assert answers == [row[len(start) :][:count].tolist() for start, row in zip(starts, tokens, strict=True)]
    assert single.generate_batch([starts[0]] * 2, count) == [answers[0]] * 2 == [alone(single, starts[0], count)] * 2
    single.rewind(2)
    assert list(single.generate([], count - 1)) == answers[0][1:]


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "shape"), [("books-first", (1, 3, 9)), ("frames", (1, 4, 9))])
def test_rewinding_tokens_that_lie_on_another_axis(name, shape, files):
    decoder, data = Decoder(files(f"speech/{name}", {})), np.random.default_rng(0).integers(8, size=shape)
    data = data.astype(np.float32) if name == "frames" else data
    expected = decoder.feed(data, all_logits=True)
    decoder.rewind(4)

    assert_close(decoder.feed(data[:, :, 4:], all_logits=True), expected[:, :, 4:])
    with pytest.raises(UsageError, match=r"se Decoder\.feed"):
        decoder.generate_batch(PROMPTS, 2)


@pytest.mark.thorough
def test_embeddings_with_their_own_positions(files):
    source = "inputs/tf5.27-qwen2-vl-mrope"
    decoder, arrays = Decoder(files(source, {}), batch_size=3), np.load(FIXTURES / source / "reference.npz")
    embeds, positions = arrays["embeds"], arrays["position_ids"]
    decoder.feed(embeds[:, :20], positions=positions[..., :20])
    decoder.rewind(9)

    assert_close(decoder.feed(embeds[:, 9:], positions=positions[..., 9:], all_logits=True), arrays["logits"][:, 9:])
    with pytest.raises(UsageError, match="takes embeddings"):
        decoder.generate_batch(PROMPTS, 2)


@pytest.mark.parametrize("options", [{}, pytest.param({"sequence_length": 8}, marks=pytest.mark.thorough)], ids=str)
def test_positions_count_on_from_the_last_that_were_given(options, files):
    """As after an image, whose tokens take fewer positions than slots."""
    source = "inputs/tf5.27-qwen2-vl-mrope"
    embeds = np.load(FIXTURES / source / "reference.npz")["embeds"][:1, :12]
    image = np.array([[0] * 9, np.arange(9) // 3, np.arange(9) % 3])[:, None]
    decoder, whole = Decoder(files(source, options), cache_length=12), Decoder(files(source, {}))
    expected = whole.feed(embeds, positions=np.dstack([image, np.tile([3, 4, 5], (3, 1, 1))]))

    decoder.feed(embeds[:, :9], positions=image)
    decoder.feed(embeds[:, 9:11])

    np.testing.assert_allclose(decoder.feed(embeds[:, 11:]), expected, atol=1e-4)


@pytest.mark.thorough
def test_a_file_that_picks_its_token(files):
    decoder = Decoder(files("inputs/own-argmax", ROWS))
    expected = [alone(decoder, prompt, 6) for prompt in PROMPTS]
    decoder.rewind(len(PROMPTS[-1]))

    assert list(decoder.generate([], 6)) == expected[-1] and decoder.generate_batch(PROMPTS, 6) == expected
    with pytest.raises(UsageError, match="no logits"):
        decoder.feed([[5]], all_logits=True)


@pytest.mark.thorough
def test_what_a_pinned_call_cannot_do(files):
    last_only = Decoder(files(LLAMA, {"sequence_length": 4, "last_token_logits": True}))
    recurrent = Decoder(files(MAMBA, {"sequence_length": 4}))
    first = recurrent.feed(TOKENS[:1, :4])
    recurrent.feed(TOKENS[:1, 4:12])

    with pytest.raises(UsageError, match="no all_logits"):
        last_only.feed(TOKENS[:1, :4], all_logits=True)
    with pytest.raises(UsageError, match="last logits only"):
        last_only.generate_batch([[5, 6, 7, 8]], 2)
    with pytest.raises(UsageError, match="multiple of 4"):
        recurrent.rewind(6)
    recurrent.rewind(4)
    assert next(recurrent.generate([], 1)) == first.argmax()
