"""Callers that share a Decoder or a Chat, from one thread or from several."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import FIXTURES, LLAMA
from words import finished, word_tokenizer

import onnx_cachefix
from onnx_cachefix import Chat, Decoder, UsageError

CHANGES = {
    "reset": lambda decoder: decoder.reset(),
    "rewind": lambda decoder: decoder.rewind(2),
    "feed": lambda decoder: decoder.feed([[5]]),
    "generate": lambda decoder: decoder.generate([], 3),
}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_old_iterator_cannot_write_into_what_came_after(change, fixed):
    decoder = Decoder(fixed)
    next(old := decoder.generate([7, 8, 9], 8))
    change(decoder)
    position = decoder.position

    with pytest.raises(UsageError, match="cannot go on"):
        next(old)
    assert decoder.position == position


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_another_thread_cannot_break_into_an_answer(change, fixed, pool):
    decoder = Decoder(fixed)
    expected = decoder.generate_batch([[7, 8, 9]], 8)
    first = next(tokens := decoder.generate([7, 8, 9], 8))

    with pytest.raises(UsageError, match="answering another thread"):
        pool.submit(change, decoder).result()
    with pytest.raises(UsageError, match="vocabulary"):
        decoder.feed([[96]])
    assert pool.submit(decoder.generate_batch, [[7, 8, 9]], 8).result() == [[first, *tokens]] == expected
    pool.submit(change, decoder).result()


def test_batches_and_the_readers_of_one_iterator_wait_their_turn(fixed, pool):
    decoder, prompts = Decoder(fixed, threads=1), [[[token, 30]] for token in range(7, 11)] * 3
    expected = [decoder.generate_batch(each, 20) for each in prompts]
    tokens = decoder.generate(prompts[0][0], 20)

    assert list(pool.map(decoder.generate_batch, prompts, [20] * len(prompts))) == expected
    assert sorted(pool.map(next, [tokens] * 20)) == sorted(expected[0][0])


def test_a_chat_is_free_once_its_answer_has_ended_or_been_closed_or_dropped(fixed, pool, tmp_path):
    chat = Chat(fixed, word_tokenizer(tmp_path))

    def elsewhere():
        return pool.submit(lambda: finished(chat.ask(" w9", 2))).result()

    next(pieces := chat.ask("w7", 8))
    with pytest.raises(UsageError, match="Chat is answering another thread"):
        elsewhere()
    assert len(chat.messages) == 2 and len(finished(pieces).tokens) == 8 and elsewhere()
    next(pieces := chat.ask(" w7", 8))
    pieces.close()
    assert elsewhere()
    next(chat.ask(" w7", 8))
    assert elsewhere()
    chat.ask(" w7", 8)
    assert elsewhere()


def test_an_answer_that_another_thread_cut_off_is_not_taken_for_whole(fixed, tmp_path):
    chat = Chat(fixed, word_tokenizer(tmp_path))
    with ThreadPoolExecutor(1) as gone:
        pieces = gone.submit(chat.ask, "w7", 8).result()

    assert len(finished(chat.ask(" w9", 2)).tokens) == 2
    with pytest.raises(UsageError, match="cannot go on"):
        next(pieces)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("cases/tf5.27-llama", {}),
        ("cases/tf4.57-qwen3-bf16", {}),
        pytest.param("state/tf5.27-lfm2-merged", {}, marks=pytest.mark.thorough),
        pytest.param("cases/tf5.27-llama", {"sequence_length": 4, "cache_length": 32}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_forks_go_their_own_ways_in_threads_and_load_nothing(source, options, out, monkeypatch):
    onnx_cachefix.fix(FIXTURES / source / "model.onnx", out, verify=False, **options)
    decoder, prompts = Decoder(out), [[n, n + 1] for n in range(10, 16)]
    start = [5, 6, 7, *decoder.generate([5, 6, 7], 4)]
    expected = Decoder(out).generate_batch([start + each for each in prompts], 20)
    monkeypatch.setattr("onnxruntime.InferenceSession", None)

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda prompt: list(decoder.fork().generate(prompt, 20)), prompts))

    assert found == expected and list(decoder.generate(prompts[0], 20)) == expected[0]


def test_a_forked_chat_keeps_the_turns_and_the_cache(out, config):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)
    chat = Chat(out, config)
    first = finished(chat.ask("Hi", 5))
    forked = finished(chat.fork().ask("And", 9))

    assert len(chat.messages) == 2 and forked.cached_tokens >= len(first.prompt_tokens) - 1
    assert forked.text == finished(chat.ask("And", 9)).text
