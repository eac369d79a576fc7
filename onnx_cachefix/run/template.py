"""Render a chat template as transformers does."""

import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn, TypedDict

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from onnx_cachefix.errors import UsageError, brief


class Message(TypedDict):
    role: str
    content: str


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
