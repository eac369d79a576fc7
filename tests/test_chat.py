"""The Chat class, stop strings, and a tokenizer that does not fit."""

import json
import warnings

import pytest
from support import FIXTURES, LLAMA, assert_refused, run, write_configuration

import onnx_cachefix
from onnx_cachefix import Chat, UsageError


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "fixed.onnx"
    onnx_cachefix.fix(LLAMA.model, path, verify=False)
    return path


def answer(chat, *arguments, **options):
    return "".join(chat.ask(*arguments, **options))


def test_a_chat_says_what_the_command_does(fixed, config):
    flags = "--tokenizer", config, "--system", "Be", "--prompt", "Hi", "--max-new-tokens", 20
    chat = Chat(fixed, config, system="Be")

    pieces = list(chat.ask("Hi", max_new_tokens=20))
    text = "".join(pieces)
    stopped = json.loads(run("generate", fixed, *flags, "--stop", "never", "--stop", text[8:11], "--json").stdout)

    assert len(pieces) > 10 and run("generate", fixed, *flags).stdout == text + "\n"
    assert [each["content"] for each in chat.messages] == ["Be", "Hi", text]
    assert (stopped["text"], stopped["stopped"]) == (text[: text.index(text[8:11])], "stop_string")
    assert_refused(run("generate", fixed, *flags, "--stop", ""), 2, "stop string")


def test_stop_strings_span_tokens(fixed, config):
    chat = Chat(fixed, config)
    text = answer(chat, "Hi", 20)

    def until(stop):
        chat.messages.clear()
        return answer(chat, "Hi", 20, stop=stop)

    for start in range(len(text) - 2):  # each character is a token
        assert until(text[start : start + 3]) == text[: text.index(text[start : start + 3])]
    assert until([text[9:12], text[5:8]]) == text[: min(text.index(text[9:12]), text.index(text[5:8]))]
    assert until([text[3:6] + "~", text[-2:] + "~"]) == text


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (LLAMA.model, {}),
        pytest.param(FIXTURES / "state/tf5.27-mamba/model.onnx", {}, marks=pytest.mark.thorough),
        pytest.param(LLAMA.model, {"sequence_length": 4, "batch_size": 2}, marks=pytest.mark.thorough),
        pytest.param(LLAMA.model, {"target": "optimum"}, marks=pytest.mark.thorough),
        pytest.param(LLAMA.model, {"target": "genai"}, marks=pytest.mark.thorough),
    ],
)
def test_a_turn_is_remembered_as_it_was_shown(source, options, out, config):
    is_folder = "target" in options
    onnx_cachefix.fix(source, out, verify=False, config=config if is_folder else None, **options)
    chat, fresh = (Chat(out, None if is_folder else config, "Be") for _ in range(2))
    text = answer(chat, "Hi", 12)
    del chat.messages[1:]

    stopped, dropped = answer(chat, "Hi", 12, stop=text[5:8]), chat.ask("On", 12)
    begun = next(dropped) + next(dropped)
    last = answer(chat, "End", 12)

    assert [each["content"] for each in chat.messages] == ["Be", "Hi", stopped, "On", begun, "End", last]
    fresh.messages = chat.messages[:-2]
    assert list(dropped) == [] and answer(fresh, "End", 12) == last != ""


def test_without_a_template_the_text_goes_on(fixed, config):
    (config / "chat_template.jinja").unlink()
    chat = Chat(fixed, config)
    first = answer(chat, "Hi", 4)

    assert answer(chat, "yo", 4) == answer(Chat(fixed, config), f"Hi{first}yo", 4)
    for options in ({"system": "Be"}, {"template": True}):
        with pytest.raises(UsageError, match="chat template"):
            Chat(fixed, config, **options)


def test_wrong_arguments_leave_the_chat_as_it_was(fixed, config):
    for arguments in ((fixed,), (fixed, 3), (3, config), (fixed, config, 3)):
        with pytest.raises(UsageError):
            Chat(*arguments)
    chat = Chat(fixed, config, cache_length=16)

    for wrong in ({"text": [5]}, {"text": "a" * 20}, {"max_new_tokens": 0}, {"stop": 2}, {"stop": [""]}, {"top_k": 3}):
        with pytest.raises(UsageError):
            chat.ask(**{"text": "Hi", **wrong})
    assert chat.messages == []


def test_a_tokenizer_that_does_not_fit_gets_a_warning(fixed, tmp_path):
    def tokenizer(size, stated):
        folder = write_configuration(tmp_path / "tokenizer", vocab_size=stated)
        definition = json.loads((folder / "tokenizer.json").read_text())
        definition["model"]["vocab"] = dict(list(definition["model"]["vocab"].items())[:size])
        (folder / "tokenizer.json").write_text(json.dumps(definition))
        return folder

    result = run("generate", fixed, "--tokenizer", tokenizer(94, 94), "--prompt", "Hi", "--quiet")

    assert result.returncode == 0 and result.stderr.count("\n") == 1
    assert result.stderr.startswith("warning: the tokenizer may be another model's") and "is 94" in result.stderr
    with pytest.warns(UserWarning, match="it has 60 tokens, and this model has 96"):
        Chat(fixed, tokenizer(60, None))
    with warnings.catch_warnings(action="error"):
        Chat(fixed, tokenizer(94, 96))
        Chat(fixed, tokenizer(94, None))
