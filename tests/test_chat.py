"""The Chat class: its text, its limits, and what it refuses."""

import importlib
import json
import sys

import pytest
from support import FIXTURES, LLAMA, assert_refused, run
from words import finished, word_tokenizer

import onnx_cachefix
from onnx_cachefix import Chat, UsageError
from onnx_cachefix.run.answer import decoded
from onnx_cachefix.run.tokenizer import Tokenizer

YARN = {"factor": 4.0, "original_max_position_embeddings": 8}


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


def test_a_tokenizer_that_cannot_be_the_models_is_refused(fixed, tmp_path):
    def tokenizer(size, added=0):
        return word_tokenizer(tmp_path, size, tags=[f"<image{n}>" for n in range(added)])

    result = run("generate", fixed, "--tokenizer", tokenizer(960), "--prompt", "w7")

    assert_refused(result, 2, "it has 960 tokens, and this model has 96")
    with pytest.raises(UsageError, match="it has 60 tokens"):
        Chat(fixed, tokenizer(60))
    assert answer(Chat(fixed, tokenizer(94)), "w7", 3) and answer(Chat(fixed, tokenizer(96, added=2)), "w7", 3)


def test_a_continuation_keeps_its_space_and_an_answer_gets_none(fixed, tmp_path):
    chat = Chat(fixed, word_tokenizer(tmp_path))
    first, second = finished(chat.ask("w7 w8", 3)), finished(chat.ask(" w9", 1))

    assert first.text == "".join(f" w{n}" for n in first.tokens)
    assert second.prompt_tokens == [7, 8, *first.tokens, 9] and second.cached_tokens == 5
    assert answer(Chat(fixed, word_tokenizer(tmp_path, template="{{ messages[0].content }}")), "w7 w8", 3)[0] == "w"


def test_each_token_is_decoded_a_few_times_however_long_the_answer(fixed, tmp_path, monkeypatch):
    sizes, decode = [], Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda self, tokens: sizes.append(len(tokens)) or decode(self, tokens))

    found = finished(Chat(fixed, word_tokenizer(tmp_path)).ask("w7", 200, stop="w7 never", temperature=1, seed=0))

    assert len(found.tokens) == 200 and sum(sizes) < 4 * 200


def test_characters_span_tokens_and_stray_bytes_do_no_harm(tmp_path):
    steps = [{"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    words = {f"<0x{n:02X}>": n for n in range(256)} | {" a": 256}
    model = {"type": "BPE", "vocab": words, "merges": [], "byte_fallback": True}
    definition = {"version": "1.0", "added_tokens": [], "decoder": {"type": "Sequence", "decoders": steps}}
    (tmp_path / "tokenizer.json").write_text(json.dumps({**definition, "model": model}))
    decode, euro = Tokenizer(str(tmp_path)).decode, list("€".encode())

    assert list(decoded(decode, [], [256, *euro, *euro, 256])) == ["a", "€", "€", " a"]
    assert list(decoded(decode, [256], [256, *euro, 0xF0, 256, 0xF0])) == [" a", "€", "\ufffd a", "\ufffd"]


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({"max_position_embeddings": 16}, 16),
        ({"text_config": {"n_positions": 16}}, 16),
        ({"llm_config": {"block_size": 16}}, 16),
        ({"max_position_embeddings": 16, "rope_scaling": {"type": "linear", "factor": 2.0}}, 32),
        ({"max_position_embeddings": 16, "rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 16),
        ({"max_position_embeddings": 20, "rope_scaling": {"type": "yarn", **YARN}}, 32),
        ({"max_position_embeddings": 32, "rope_parameters": {"rope_type": "yarn", **YARN}}, 32),
    ],
)
def test_a_chat_ends_at_the_trained_length(settings, length, fixed, tmp_path):
    folder = word_tokenizer(tmp_path, config=settings)
    chat = Chat(fixed, folder)

    with pytest.raises(UsageError, match=f"the {length} positions that the model was trained for.*--cache-length"):
        chat.ask("w7" + " w7" * length)
    found = finished(chat.ask("w7 w8"))
    assert (found.stopped, len(found.tokens)) == ("cache_full", length - 1)
    assert len(finished(Chat(fixed, folder, cache_length=50).ask("w7 w8")).tokens) == 49


@pytest.mark.parametrize(
    ("messages", "template"),
    [((), True), ([{"role": "user", "content": None}], False), ([{"role": "user", "content": b"</s>"}], True)],
)
def test_messages_that_are_no_list_of_text_are_refused(messages, template, fixed, config):
    chat = Chat(fixed, config, template=template)
    chat.messages = messages

    with pytest.raises(UsageError, match=r"not (tuple|NoneType|bytes)"):
        chat.ask("Hi")


@pytest.mark.parametrize("library", ["jinja2", "tokenizers"])
def test_a_missing_library_of_the_text_extra_is_named(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    for name in ("jinja2.ext", "onnx_cachefix.run.template", "onnx_cachefix.run.tokenizer"):
        monkeypatch.delitem(sys.modules, name)

    with pytest.raises(onnx_cachefix.UsageError, match=rf"need {library}.*Install the extra"):
        importlib.import_module("onnx_cachefix.run.tokenizer")


def test_an_answer_has_what_the_command_reports(fixed, config):
    printed = run("generate", fixed, "--tokenizer", config, "--prompt", "Hi", "--max-new-tokens", 9, "--json").stdout
    pieces = Chat(fixed, config).ask("Hi", 9)

    assert (next(pieces), None) == (pieces.text, pieces.stopped)
    with pytest.raises(StopIteration) as end:
        while True:
            next(pieces)
    found = {key: getattr(pieces, key) for key in json.loads(printed)}
    assert found == end.value.value == pieces.report()
    assert found.pop("prompt_seconds") > 0 and found.pop("tokens_per_second") > 0
    assert found.items() <= json.loads(printed).items() and found["stopped"] == "max_new_tokens"


def test_a_list_of_messages_takes_the_place_of_the_conversation(fixed, config):
    chat, parts = Chat(fixed, config, "Be"), [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    first, messages = finished(chat.ask("Hi", 9)), [{"role": "user", "content": parts}]
    again = finished(chat.ask(messages, 9))

    assert (again.prompt_tokens, again.text, again.cached_tokens) == (first.prompt_tokens, first.text, 7)
    assert len(chat.messages) == 3 and messages == [{"role": "user", "content": parts}]
    finished(chat.ask([{"role": "system", "content": "Go"}, *messages], 9))
    for wrong in ([], None, ["Hi"], [{"role": "user"}], [{"role": "user", "content": [{"type": "image_url"}]}]):
        with pytest.raises(UsageError):
            chat.ask(wrong)
    assert [each["content"] for each in chat.messages[:-1]] == ["Go", "Hi"]
