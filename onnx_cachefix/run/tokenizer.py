"""Text to token ids and back. Needs the `text` extra."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from onnx_cachefix.errors import UsageError, brief
from onnx_cachefix.run import hub
from onnx_cachefix.run.configuration import GENAI_CONFIG, Configuration

try:
    import tokenizers

    from onnx_cachefix.run.template import Controls, Message, control_tokens, own_text, render
except ImportError as missing:
    raise UsageError(f"`generate` and Chat need {missing.name}. {hub.TEXT_EXTRA}") from None

__all__ = ["Message", "Tokenizer"]


class Tokenizer:
    def __init__(self, source: str) -> None:
        self._source = source
        files = hub.fetch(source, (*hub.TOKENIZER_FILES, *hub.CONFIG_FILES, GENAI_CONFIG))
        config = self.config = Configuration(files).without_genai()
        if "tokenizer.json" not in config.files:
            raise UsageError(f"'{source}' has no tokenizer.json. Name the folder or the id of a model that has one.")
        definition = config.parse("tokenizer.json")
        self._backend, self._added = self._load(definition), definition.get("added_tokens") or []
        self.end_tokens = set(config.end_tokens)

    def _load(self, definition: Mapping[str, Any]) -> Any:
        try:
            loaded = tokenizers.Tokenizer.from_str(json.dumps({**definition, "padding": None, "truncation": None}))
            return loaded.compile() if hasattr(loaded, "compile") else loaded  # from tokenizers 1.0
        except Exception as error:  # tokenizers raises nothing more specific
            raise UsageError(
                f"Cannot read tokenizer.json in '{self._source}': {brief(error)}. Copy it again."
            ) from error

    @cached_property
    def _controls(self) -> Controls:
        named = self.config.special_tokens
        return Controls(control_tokens(self._added, named.values(), own_text(self.config.chat_template or "", named)))

    @cached_property
    def _renamed_backend(self) -> Any:
        return self._load(self._controls.renamed_in(self.config.parse("tokenizer.json")))

    @property
    def answer_start(self) -> list[int]:
        """The tokens from which an encoder-decoder's answer goes on."""
        if not (start := self.config.token_ids("decoder_start_token_id")):
            raise UsageError("The tokenizer's folder names no decoder_start_token_id. Copy config.json into it.")
        return [start[0], *self.config.token_ids("forced_bos_token_id")[:1]]

    @property
    def has_template(self) -> bool:
        return self.config.chat_template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError("The prompt has bytes that are no text. Check the terminal's encoding.") from None
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Return the conversation's tokens. Only the template can write a control token: a message is text."""
        controls = self._controls
        rendered = render(self.config.chat_template or "", controls.marked(messages), self.config.special_tokens)
        tokens = self.encode(controls.plain(rendered), add_special_tokens=False)
        if controls.are_all_the_templates(rendered, tokens):
            return tokens
        return list(self._renamed_backend.encode(controls.renamed(rendered), add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens))
