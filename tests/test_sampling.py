"""How tokens are chosen: each setting, the checkpoint's own, and drafts, which must change no answer."""

import itertools
import json

import numpy as np
import pytest
from outside import SCRIPTS, output_of
from peers import python
from support import FIXTURES, FUSED, LLAMA, run, write_configuration
from words import finished

import onnx_cachefix
from onnx_cachefix import Chat, Decoder, UsageError
from onnx_cachefix.run.drafts import CHEAP, DEAR, Drafter, least_chance
from onnx_cachefix.run.engines import NativeEngine
from onnx_cachefix.run.sampling import Sampling
from onnx_cachefix.run.spans import Text

SETTINGS = {
    "repetition_penalty": (1.0, 0.7, 1.5),
    "no_repeat_ngram_size": (0, 1, 3),
    "temperature": (0.3, 1.7),
    "top_k": (0, 7),
    "top_p": (1.0, 0.1, 0.9),
    "min_p": (0.0, 0.2),
}
PROMPT = [5, 6, 7, 8, 9, 5, 6, 7]


@pytest.fixture
def calls(monkeypatch):
    """The number of tokens in each call."""
    sizes, run_call = [], NativeEngine.run
    monkeypatch.setattr(
        NativeEngine, "run", lambda self, feeds: sizes.append(feeds["input_ids"].shape[1]) or run_call(self, feeds)
    )
    return sizes


def answer(decoder, prompt=PROMPT, count=60, **settings):
    decoder.reset()
    return list(decoder.generate(prompt, count, **settings))


@pytest.mark.runtimes
def test_each_setting_means_what_it_does_in_transformers():
    rng = np.random.default_rng(0)
    chosen = (dict(zip(SETTINGS, values, strict=True)) for values in itertools.product(*SETTINGS.values()))
    cases = [
        (rng.normal(0, 2, 40).tolist(), rng.integers(4, size=30).tolist(), {k: v for k, v in each.items() if v})
        for each in chosen
    ]
    expected = json.loads(output_of(python("optimum"), SCRIPTS / "run_sampling.py", input=json.dumps(cases)))

    for (logits, text, settings), theirs in zip(cases, expected, strict=True):
        sampling, ours = Sampling(**settings), np.zeros(40)
        tokens, weights = sampling.candidates(sampling.penalised(np.float32(logits), np.array(text)))
        ours[tokens] = weights / weights.sum()
        np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=str(settings))


def test_tokens_are_drawn_as_often_as_they_are_likely():
    logits, rng = np.log([0.1, 0.5, 0.05, 0.35]), np.random.default_rng(0)
    drawn = [Sampling(temperature=1, top_p=0.9).choose(logits, np.array([0]), rng) for _ in range(4000)]

    np.testing.assert_allclose(np.bincount(drawn) / 4000, np.array([0.1, 0.5, 0, 0.35]) / 0.95, atol=0.02)
    assert 2 not in drawn


def test_penalties_pass_over_ids_that_have_no_logit():
    scores = Sampling(repetition_penalty=2, no_repeat_ngram_size=2).penalised(np.ones(3), np.array([0, 7, 0, 1, 0]))

    assert scores.tolist() == [0.5, -np.inf, 1]


def test_a_ban_on_every_token_is_not_blamed_on_the_model():
    with pytest.raises(UsageError, match="Every token would repeat"):
        Sampling(no_repeat_ngram_size=1).choose(np.ones(3), np.arange(3), np.random.default_rng(0))


@pytest.mark.filterwarnings("error")
def test_extreme_settings_are_followed_or_refused(fixed):
    decoder = Decoder(fixed)

    assert answer(decoder, temperature=1, top_k=np.uint8(1)) == answer(decoder)
    assert set(answer(decoder, temperature=1, repetition_penalty=1e-320, count=3)) <= set(PROMPT)
    with pytest.raises(UsageError, match="The temperature must be"):
        answer(decoder, temperature=10**400)


def test_a_penalty_counts_the_whole_conversation(fixed):
    decoder = Decoder(fixed)
    decoder.feed([PROMPT[:4]])
    penalised = list(decoder.generate(PROMPT[4:], 30, repetition_penalty=1000))

    assert len(set(penalised) - set(PROMPT)) == 30 > len(set(answer(decoder, count=30)))
    assert decoder.generate_batch([PROMPT, [3]], 30, repetition_penalty=1000)[0] == penalised


def test_settings_that_change_nothing_are_accepted(fixed):
    decoder = Decoder(fixed)
    neutral = {"top_k": 0, "top_p": 1.0, "min_p": 0, "repetition_penalty": 1, "seed": None}

    assert answer(decoder, **neutral) == answer(decoder, temperature=0, top_p=0.5) == answer(decoder)
    assert answer(decoder, temperature=1e-300) == answer(decoder, temperature=5, min_p=1) == answer(decoder)
    for wrong in ({"min_p": 0.1}, {"min_p": 2, "temperature": 1}, {"repetition_penalty": 0}, {"top": 1}):
        with pytest.raises(UsageError):
            decoder.generate(PROMPT, 1, **wrong)


def test_the_checkpoints_settings_are_taken_on_request(fixed, config):
    own = {"temperature": 3.0, "top_k": 9, "min_p": 0.1, "repetition_penalty": 1.2}
    (config / "generation_config.json").write_text(json.dumps({"do_sample": True, **own}))
    chat = Chat(fixed, config)

    def ask(**settings):
        return finished(chat.fork().ask("Hi", 20, seed=1, **settings)).tokens

    flags = "--tokenizer", config, "--prompt", "Hi", "--max-new-tokens", 20, "--seed", 1, "--json"
    assert ask(sample=True) == ask(**own) != ask() == ask(temperature=0)
    assert ask(sample=True, top_k=3) == ask(**own | {"top_k": 3})
    assert json.loads(run("generate", fixed, *flags, "--sample").stdout)["tokens"] == ask(**own)
    with pytest.raises(UsageError, match="Only a folder"):
        Decoder(fixed).generate(PROMPT, 1, sample=True)


def drafted(drafter, text, most=99):
    return bytes(drafter.draft(np.frombuffer(text.encode(), np.uint8), most)).decode()


@pytest.mark.parametrize(
    ("text", "cheap", "dear"),
    [
        pytest.param("", "", "", id="no ids"),
        pytest.param("abc", "", "", id="no match"),
        pytest.param("abcdefa", "bc", "", id="one token"),
        pytest.param("abcdefghijkl_abcde", "fghijkl_a", "fgh", id="more after a longer match"),
        pytest.param("abcXY_bcZ_abc", "XY_b", "X", id="the longest match"),
        pytest.param("abX1abX2abY3ab", "X", "", id="the most frequent"),
        pytest.param("abX1abY2ab", "Y2", "", id="the latest of equals"),
        pytest.param("abcdXefg_abcdY", "ef", "", id="past an edit"),
        pytest.param("abcdXeP_eQ_abcdYe", "P_e", "P", id="a match across an edit"),
        pytest.param("ab" * 20, "ab" * 15 + "a", "ab" * 9 + "a", id="past the end"),
    ],
)
def test_a_draft_goes_as_far_as_it_is_likely(text, cheap, dear):
    assert (drafted(Drafter(CHEAP), text), drafted(Drafter(DEAR), text)) == (cheap, dear)
    assert drafted(Drafter(CHEAP), text, most=1) == cheap[:1]


def test_a_draft_ends_before_a_stop_token():
    assert drafted(Drafter(CHEAP, stops=b"j"), "abcdefghijkl_abcde") == "fghi"


def test_drafts_stop_while_they_fail_and_start_again():
    drafter, drafts = Drafter(CHEAP), []
    for token in b"x" * 40 + b"b" * 10:
        drafts.append(drafted(drafter, "abcdefa"))
        drafter.observe(token)

    assert (drafts[0], drafts[39], drafts[-1][:1]) == ("bc", "", "b")


@pytest.mark.parametrize(
    ("case", "options", "chance"),
    [
        (LLAMA.model, {"dtype": "float16"}, CHEAP),
        (FIXTURES / "cases/hand-moe/model.onnx", {}, DEAR),
        pytest.param(LLAMA.model, {"quantize": "int8"}, DEAR, marks=pytest.mark.thorough),
    ],
    ids=["dense", "experts", "quantised"],
)
def test_drafts_must_be_likelier_where_a_token_costs_more(case, options, chance, out):
    onnx_cachefix.fix(case, out, verify=False, **options)

    assert least_chance(Decoder(out)._fixed) == chance


def test_a_text_is_seldom_copied_as_it_grows():
    text, copies = Text([]), 0
    for token in range(1000):
        before = text.tokens
        text.append(token)
        copies += not np.shares_memory(before, text.tokens)

    assert text.tokens.tolist() == list(range(1000)) and copies <= 10


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param({"target": each}, marks=pytest.mark.thorough) for each in ("genai", "optimum"))],
    ids=str,
)
@pytest.mark.parametrize("settings", [{}, {"temperature": 0.05, "seed": 3, "repetition_penalty": 0.5}], ids=str)
def test_drafts_save_calls_and_change_nothing(options, settings, out, tmp_path, calls):
    config = {"config": write_configuration(tmp_path / "config")} if options else {}
    onnx_cachefix.fix(LLAMA.model, out, verify=False, **options, **config)
    decoder = Decoder(out, cache_length=len(PROMPT) + 59)
    expected = answer(decoder, speculate=False, **settings)
    calls.clear()

    assert answer(decoder, speculate=True, **settings) == expected and len(calls) < 60
    for kept in range(1, 60, 3):  # left in the middle of a draft
        decoder.reset()
        list(itertools.islice(decoder.generate(PROMPT, 60, speculate=True, **settings), kept))
        assert decoder.tokens == PROMPT + expected[:kept]
        found = decoder.fork().feed([[3]]) if kept < 58 else None
        following = next(decoder.generate([], 1))
        decoder.reset()
        assert following == decoder.feed([PROMPT + expected[:kept]]).argmax()
        if found is not None:
            np.testing.assert_allclose(found, decoder.feed([[3]]), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "settings", "drafts"),
    [
        ({}, {}, True),
        pytest.param({"target": "onnxruntime"}, {}, True, marks=FUSED.marks),
        ({}, {"temperature": 0.01}, False),
        ({"dtype": "float16"}, {}, False),
        pytest.param({"quantize": "int8"}, {}, False, marks=pytest.mark.thorough),
        ({"last_token_logits": True}, {}, False),
    ],
    ids=str,
)
def test_drafts_are_made_unasked_only_where_they_are_harmless(options, settings, drafts, out, calls):
    onnx_cachefix.fix(LLAMA.model, out, verify=False, **options)
    answer(Decoder(out), **settings)

    assert (max(calls[calls.index(len(PROMPT)) + 1 :]) > 1) == drafts


def test_a_file_that_cannot_draft_says_why(out):
    onnx_cachefix.fix(FIXTURES / "state/tf5.27-mamba/model.onnx", out, verify=False)

    with pytest.raises(UsageError, match="cannot go back"):
        Decoder(out).generate(PROMPT, 5, speculate=True)
