"""Text to token ids and back. Needs the `text` extra."""

import json
from collections.abc import Sequence

from onnx_cachefix.errors import UsageError, brief
from onnx_cachefix.files import hub
from onnx_cachefix.files.configuration import Configuration

try:
    import tokenizers

    from onnx_cachefix.run.template import Message, render
except ImportError as missing:
    raise UsageError(f"`generate` needs {missing.name}. {hub.TEXT_EXTRA}") from None

__all__ = ["Message", "Tokenizer"]


class Tokenizer:
    def __init__(self, source: str) -> None:
        config = self._config = Configuration(hub.fetch(source, (*hub.TOKENIZER_FILES, *hub.CONFIG_FILES)))
        if "tokenizer.json" not in config.files:
            raise UsageError(f"'{source}' has no tokenizer.json. Name the folder or the id of a model that has one.")
        definition = json.dumps({**config.parse("tokenizer.json"), "padding": None, "truncation": None})
        try:
            loaded = tokenizers.Tokenizer.from_str(definition)
            self._backend = loaded.compile() if hasattr(loaded, "compile") else loaded  # from tokenizers 1.0
        except Exception as error:  # tokenizers raises nothing more specific
            raise UsageError(f"Cannot read tokenizer.json in '{source}': {brief(error)}. Copy it again.") from error
        named_end = self._backend.token_to_id(config.special_tokens.get("eos_token", ""))
        self.end_tokens = {*config.token_ids("eos_token_id"), *([] if named_end is None else [named_end])}

    @property
    def has_template(self) -> bool:
        return self._config.chat_template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError("The prompt has bytes that are no text. Check the terminal's encoding.") from None
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        text = render(self._config.chat_template or "", messages, self._config.special_tokens)
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens))
