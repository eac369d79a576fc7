"""Conversations of several calls and turns, sampling, and where prompts come from."""

import codecs
import json
from itertools import islice

import numpy as np
import psutil
import pytest
from outside import chat
from support import FIXTURES, LLAMA, Case, assert_refused, run

import onnx_cachefix
from onnx_cachefix import Decoder, UsageError
from onnx_cachefix.run.engines import NativeEngine

PROMPT = [5, 6, 7]
RECURRENT = FIXTURES / "state" / "tf5.27-mamba" / "model.onnx"


def ended_by_its_length(decoder, _):
    return list(decoder.generate(PROMPT, 4))


def ended_at_once(decoder, _):
    return list(decoder.generate(PROMPT, 0))


def ended_by_a_stop(decoder, greedy):
    return list(decoder.generate(PROMPT, 9, stop=greedy[3]))


def abandoned(decoder, _):
    return list(islice(decoder.generate(PROMPT, 9), 2))


def never_started(decoder, _):
    decoder.generate(PROMPT, 9)
    return []


def interrupted(decoder, _):
    """Ctrl-C arrives when a call has changed the states, and has not yet returned."""
    tokens, original = decoder.generate(PROMPT, 9), NativeEngine.run
    yielded = [next(tokens), next(tokens)]

    def interrupt(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(NativeEngine, "run", interrupt)
        next(tokens)
    return yielded


def followed_by_a_refusal(decoder, _):
    yielded = list(decoder.generate(PROMPT, 2))
    with pytest.raises(UsageError, match="do not fit"):
        decoder.feed([[1] * 3000])
    return yielded


@pytest.mark.parametrize(
    ("source", "options"),
    [(LLAMA.model, {"sequence_length": 4}), (LLAMA.model, {"target": "optimum"}), (RECURRENT, {})],
    ids=["padded", "growing", "recurrent"],
)
def test_several_calls_equal_one_however_each_ended(source, options, out, config):
    onnx_cachefix.fix(source, out, verify=False, config=config if "target" in options else None, **options)
    decoder, whole = Decoder(out), Decoder(out)
    greedy = list(whole.generate(PROMPT, 12))
    endings = ended_by_its_length, ended_at_once, ended_by_a_stop, abandoned, never_started, interrupted

    for end in (*endings, followed_by_a_refusal):
        decoder.reset()
        tokens = end(decoder, greedy)
        assert decoder.position == len(PROMPT + tokens)
        tokens += decoder.generate([], 2)
        assert tokens == greedy[: len(tokens)]
        whole.reset()
        np.testing.assert_allclose(decoder.feed([[8, 9]]), whole.feed([[*PROMPT, *tokens, 8, 9]]), atol=1e-4)


@pytest.mark.parametrize(("top_k", "top_p"), [(3, None), (None, 0.2), (6, 0.5)])
def test_samples_come_from_the_top_tokens_in_proportion(top_k, top_p, fixed):
    decoder, temperature = Decoder(fixed), 0.8
    weights = np.exp(decoder.feed([PROMPT])[0].astype(float) / temperature)
    kept = np.argsort(-weights)[:top_k]
    while top_p and weights[kept[:-1]].sum() >= top_p * np.sort(weights)[::-1][:top_k].sum():
        kept = kept[:-1]

    def draw(seed):
        decoder.reset()
        return next(decoder.generate(PROMPT, 1, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed))

    counts = np.bincount([draw(seed) for seed in range(200)], minlength=len(weights))

    assert len(kept) > 1 and set(np.flatnonzero(counts)) == set(kept)
    np.testing.assert_allclose(counts[kept] / 200, weights[kept] / weights[kept].sum(), atol=0.12)


@pytest.mark.parametrize("name", ["tf5.27-llama", "tf4.57-qwen3-bf16"])
def test_the_number_of_threads(name, out):
    onnx_cachefix.fix(Case(name).model, out, verify=False)
    decoders, counts = [], []

    for threads in (1, 1, 6):
        decoders.append(Decoder(out, provider="cpu", threads=threads))
        decoders[-1].feed([PROMPT])
        counts.append(psutil.Process().num_threads())

    assert counts[1] <= counts[0] and counts[2] == counts[1] + 5  # the caller's thread is the sixth


def test_wrong_arguments_are_usage_errors(fixed):
    sizes = {"cache_length": [8.0, "8", 0], "batch_size": [True, 2**31 - 1, 10**30], "threads": [0, 1.5]}
    for name, values in sizes.items():
        for value in values:
            with pytest.raises(UsageError):
                Decoder(fixed, **{name: value})
    decoder = Decoder(fixed, batch_size=np.int64(2), cache_length=10**15)
    with pytest.raises(UsageError, match="rows of one length"):
        decoder.feed([[1, 2], [3]])
    wrong = {
        "prompt": [[], "Hi", [[1, 2]], [0.5]],
        "max_new_tokens": [2.0, -1, None],
        "stop": ["</s>", 2.5],
        "temperature": ["1", float("nan"), None],
        "top_k": [-1, 0.5],
        "top_p": [0, 1.5],
        "seed": [-1, 0.5],
    }
    for name, values in wrong.items():
        for value in values:
            with pytest.raises(UsageError):
                decoder.generate(**{"prompt": PROMPT, "max_new_tokens": 2, "temperature": 1, "top_k": 5, name: value})
    assert len(list(decoder.generate(np.array(PROMPT), np.int32(2), stop=None))) == 2 == decoder.position - 3


def test_each_source_of_a_prompt(fixed, config, tmp_path):
    def tokens(*flags, **options):
        result = run("generate", fixed, "--tokenizer", config, "--max-new-tokens", 1, "--json", *flags, **options)
        return json.loads(result.stdout)["prompt_tokens"]

    (tmp_path / "prompt.txt").write_bytes(codecs.BOM_UTF8 + b"Hi\r\n")

    assert tokens("--prompt-file", tmp_path / "prompt.txt") == [1, 43, 76, 29]
    assert tokens("--prompt", "-", input="Hi\n") == [1, 43, 76, 29]
    assert tokens("--system", "H", input="i") == [1, 43, 1, 76, 29]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prompt-file", "absent.txt"], "Cannot read 'absent.txt'"),
        (["--prompt", "Hi", "--prompt-file", "a"], "cannot go with"),
        (["--prompt", "Hi", "--system", "Be brief", "--no-chat"], "--system needs the chat template"),
        (["--prompt", "Hi", "--top-p", 0.9], "need a temperature"),
        (["--prompt", "Hi", "--threads", 0], "threads must be a whole number from 1"),
    ],
)
def test_flags_that_cannot_be_followed(flags, words, fixed, config):
    assert_refused(run("generate", fixed, "--tokenizer", config, *flags), 2, words)


def test_the_command_samples_as_the_decoder_does(fixed, config):
    flags = "--prompt", "Hi", "--max-new-tokens", 9, "--temperature", 2, "--top-k", 9, "--top-p", 0.6, "--seed", 3

    found = json.loads(run("generate", fixed, "--tokenizer", config, *flags, "--json").stdout)

    expected = Decoder(fixed).generate(found["prompt_tokens"], 9, temperature=2, top_k=9, top_p=0.6, seed=3)
    assert found["tokens"] == list(expected)


def test_a_chat_keeps_its_cache_up_to_where_the_template_rewrites_a_turn(fixed, config):
    (config / "chat_template.jinja").write_text(
        "{% for m in messages if m.role == 'user' or messages | length < 5 %}"
        "{{ m.content }}{{ ':' if m.role == 'user' else eos_token }}{% endfor %}"
    )

    answers = chat(["Hi", "", "Go on", "More"], fixed, "--tokenizer", config, "--max-new-tokens", 4)

    first, second, _ = answers
    assert second["prompt_tokens"][:8] == [43, 76, 29, *first["tokens"], 2]
    assert [answer["cached_tokens"] for answer in answers] == [0, 7, 3]
    for answer in answers:
        assert answer["tokens"] == list(Decoder(fixed).generate(answer["prompt_tokens"], 4, stop=2))
