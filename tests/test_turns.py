"""Callers that share a Decoder or a Chat, from one thread or from several."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import LLAMA
from words import finished, word_tokenizer

import onnx_cachefix
from onnx_cachefix import Chat, Decoder, UsageError

CHANGES = {
    "reset": lambda decoder: decoder.reset(),
    "rewind": lambda decoder: decoder.rewind(2),
    "feed": lambda decoder: decoder.feed([[5]]),
    "generate": lambda decoder: decoder.generate([], 3),
}


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("turns") / "fixed.onnx"
    onnx_cachefix.fix(LLAMA.model, path, verify=False)
    return path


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
    assert len(chat.messages) == 2 and len(finished(pieces)["tokens"]) == 8 and elsewhere()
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

    assert len(finished(chat.ask(" w9", 2))["tokens"]) == 2
    with pytest.raises(UsageError, match="cannot go on"):
        next(pieces)
