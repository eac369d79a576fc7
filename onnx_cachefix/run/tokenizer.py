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
    raise UsageError(f"`generate` and Chat need {missing.name}. {hub.TEXT_EXTRA}") from None

__all__ = ["Message", "Tokenizer"]

SPARE_TOKENS = 0.05


class Tokenizer:
    def __init__(self, source: str) -> None:
        config = self._config = Configuration(hub.fetch(source, (*hub.TOKENIZER_FILES, *hub.CONFIG_FILES)))
        if "tokenizer.json" not in config.files:
            raise UsageError(f"'{source}' has no tokenizer.json. Name the folder or the id of a model that has one.")
        definition = config.parse("tokenizer.json")
        unpadded = json.dumps({**definition, "padding": None, "truncation": None})
        try:
            loaded = tokenizers.Tokenizer.from_str(unpadded)
            self._backend = loaded.compile() if hasattr(loaded, "compile") else loaded  # from tokenizers 1.0
        except Exception as error:  # tokenizers raises nothing more specific
            raise UsageError(f"Cannot read tokenizer.json in '{source}': {brief(error)}. Copy it again.") from error
        added = (token["id"] + 1 for token in definition.get("added_tokens") or ())
        self._size = max(len(definition["model"].get("vocab", ())), *added, 0)
        named_end = self._backend.token_to_id(config.special_tokens.get("eos_token", ""))
        self.end_tokens = {*config.token_ids("eos_token_id"), *([] if named_end is None else [named_end])}

    @property
    def answer_start(self) -> list[int]:
        """The tokens from which an encoder-decoder's answer goes on."""
        if not (start := self._config.token_ids("decoder_start_token_id")):
            raise UsageError("The tokenizer's folder names no decoder_start_token_id. Copy config.json into it.")
        return [start[0], *self._config.token_ids("forced_bos_token_id")[:1]]

    @property
    def has_template(self) -> bool:
        return self._config.chat_template is not None

    def mismatch(self, vocabulary: int) -> str | None:
        """Return what shows that a model with this many logits has another tokenizer, if anything does."""
        size, stated = self._size, self._config.model.get("vocab_size")
        if isinstance(stated, int) and stated != vocabulary:
            return f"its config.json says that vocab_size is {stated}"
        # A model may round its vocabulary up, and a tokenizer may have a few tokens that the model lacks.
        is_explained = stated == vocabulary or size == vocabulary or (size < vocabulary and vocabulary % 8 == 0)
        is_near = abs(size - vocabulary) <= SPARE_TOKENS * vocabulary
        return None if is_explained and is_near else f"it has {size} tokens"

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
