"""Render a chat template as transformers does, and keep what its messages hold as text."""

import contextlib
import json
import re
import secrets
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from onnx_cachefix.errors import UsageError, brief

# Digits pass unchanged through a template's filters, such as `tojson` and `upper`. No message can guess these.
MARK = f"9{secrets.randbelow(10**30):030}"
NOTHING = "(?!)"
# A `role`, a `content`, and whatever else the template reads.
Message = dict[str, Any]


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - the base class declares it so

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def render(template: str, messages: Sequence[Message], special_tokens: Mapping[str, str]) -> str:
    """Return the text of the conversation, up to where the assistant's next answer begins."""
    # A template is code from the model's author, so it runs in a sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_complain, strftime_now=time.strftime)
    # Templates test `tools is not none`, which holds for a name that is left undefined.
    given = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
    try:
        return environment.from_string(template).render({**special_tokens, **given})
    except Exception as error:  # its expressions can raise whatever Python's can
        line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise UsageError(
            f"The chat template fails{line}: {brief(error).rstrip('.')}. "
            "Change the messages or the template, or pass a plain prompt with --no-chat."
        ) from error


def own_text(template: str, special_tokens: Mapping[str, str]) -> str:
    """Return text that has each tag which the template reads or writes, also those that it builds from a role."""
    texts = [template]
    for roles in (["user"], ["system", "user"], ["user", "assistant", "user"], ["user", "assistant", "tool"]):
        with contextlib.suppress(UsageError):  # it may refuse a role
            texts.append(render(template, [{"role": role, "content": "a"} for role in roles], special_tokens))
    return "\n".join(texts)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Return plain JSON, where Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _complain(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def control_tokens(added: Iterable[Mapping[str, Any]], named: Collection[str], template_text: str) -> dict[str, int]:
    """Return the added tokens that steer the model, with their ids: the special ones, and the tags of its template.

    Other added tokens are ordinary text, such as words and runs of spaces.
    """

    def steers(token: Mapping[str, Any]) -> bool:
        text = token["content"].replace("▁", " ").strip()
        is_tag = re.search(r"\w", text) and re.search(r"[^\w\s]", text) and token["content"] in template_text
        return len(text) > 1 and bool(token.get("special") or token.get("control") or text in named or is_tag)

    return {token["content"]: token["id"] for token in added if steers(token)}


class Controls:
    """Keeps what a message holds as text, though it spells a token such as `<|im_start|>`.

    The template sees the messages with a mark before each such spelling, so the unmarked ones in its output are its
    own. Those are renamed, and the whole is read by a copy of the tokenizer that knows them only by the new names.
    Tokenising the parts one by one would differ, in the spaces that begin them and at their seams.
    """

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids, self._names = ids, {text: f"<{MARK[::-1]}:{number}>" for text, number in ids.items()}
        whole = _any_of(ids)
        # A template may join two strings, of which the first ends with the start of a control.
        begun = _any_of(text[:size] for text in ids if not text[0].isalnum() for size in range(1, len(text)))
        self._starts = re.compile(rf"(?=(?:{whole})|(?:{begun})\s*\Z)")
        self._spelling, self._unmarked = re.compile(whole), re.compile(f"(?<!{MARK})(?:{whole})")

    def marked(self, value: Any) -> Any:
        """Return a copy of messages, or of any part of them, with a mark wherever a control may begin."""
        if isinstance(value, str):
            return self._starts.sub(MARK, value)
        if isinstance(value, Mapping):
            return {
                self._unless_a_word(key): self._unless_a_word(each) if key == "role" else self.marked(each)
                for key, each in value.items()
            }
        if isinstance(value, list | tuple | set):
            return [self.marked(each) for each in value]
        if not isinstance(value, Number | None):  # a template would print it, unmarked
            raise UsageError(f"A message holds text, numbers, lists and dictionaries, not {type(value).__name__}.")
        return value

    def _unless_a_word(self, value: Any) -> Any:
        """A template looks up keys and compares roles, so `user` must stay even where it is a special token."""
        return value if isinstance(value, str) and value.isidentifier() else self.marked(value)

    def plain(self, rendered: str) -> str:
        """Return the text that the messages would have given without marks."""
        return rendered.replace(MARK, "")

    def renamed(self, rendered: str) -> str:
        """Return that text with the template's own controls under their new names."""
        return self.plain(self._unmarked.sub(lambda found: self._names[found[0]], rendered))

    def are_all_the_templates(self, rendered: str, tokens: Iterable[int]) -> bool:
        """Whether the plain text's tokens have no control from a message. A normaliser can make one of other text."""
        own, found = Counter(self._ids[text] for text in self._unmarked.findall(rendered)), Counter(tokens)
        is_spelt = self._spelling.search(self.renamed(rendered))
        return not is_spelt and all(found[number] <= own[number] for number in self._ids.values())

    def renamed_in(self, definition: Mapping[str, Any]) -> dict[str, Any]:
        """Return a tokenizer.json that has the controls' ids under their new names, and no other way to reach them."""
        names, model = self._names, dict(definition["model"])
        if isinstance(words := model["vocab"], dict):
            model["vocab"] = {names.get(word, word): number for word, number in words.items()}
        else:
            model["vocab"] = [[names.get(word, word), score] for word, score in words]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            pairs = ((each, each.split(" ") if isinstance(each, str) else each) for each in model["merges"])
            model["merges"] = [each for each, pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])]
        always = {"normalized": False, "single_word": False}
        added = [
            token | always | {"content": names[token["content"]]} if token["content"] in names else token
            for token in definition["added_tokens"]
        ]
        return {**definition, "model": model, "added_tokens": added, "post_processor": None}


def _any_of(texts: Iterable[str]) -> str:
    """Return a pattern that prefers the longest, as a tokenizer does."""
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or NOTHING
