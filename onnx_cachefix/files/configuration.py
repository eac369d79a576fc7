"""What a model's configuration and tokenizer files say, read as transformers reads them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx_cachefix.errors import UsageError
from onnx_cachefix.files.decoding import as_text


@dataclass(frozen=True)
class Configuration:
    """A missing file counts as empty, and a null as a setting that is not there."""

    files: Mapping[str, bytes]

    def text(self, name: str) -> str:
        return as_text(self.files[name], name)

    def parse(self, name: str) -> dict[str, Any]:
        where = ""
        try:
            parsed = json.loads(self.files.get(name, b"{}"))
        except json.JSONDecodeError as error:
            parsed, where = None, f": its syntax breaks at line {error.lineno}, column {error.colno}"
        except (ValueError, RecursionError):
            parsed = None
        if not isinstance(parsed, dict):
            raise UsageError(f"{name} is not a JSON object{where}. Mend it, or copy it from the model again.")
        return parsed

    @cached_property
    def model(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal configuration keeps under `text_config`."""
        settings = self.parse("config.json")
        sections = settings, _section(settings, "text_config")
        return {name: value for section in sections for name, value in section.items() if value is not None}

    def size(self, names: Sequence[str]) -> tuple[str, int] | None:
        """Return the first of `names` that has one value for the whole model, and that value."""
        for name in names:
            if name in self.model and not isinstance(self.model[name], list):
                return name, _whole_number(self.model[name], name, "config.json")
        return None

    def token_ids(self, name: str) -> list[int]:
        """Return the ids under `name`, such as `eos_token_id`, from the first place that has any."""
        for file in ("generation_config.json", "config.json"):
            settings = self.parse(file)
            for stated in (settings.get(name), _section(settings, "text_config").get(name)):
                listed = stated if isinstance(stated, list) else [stated]
                numbers = [_whole_number(each, name, file) for each in listed if each not in (None, "")]
                if ids := [number for number in numbers if number >= 0]:  # some models write -1 for none
                    return ids
        return []

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of each named token, such as `bos_token`."""
        settings = self.parse("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # a tokenizer saved with that key has no need of the older file
            settings |= self.parse("special_tokens_map.json")
        named = {name: token for name, token in settings.items() if name.endswith("_token")}
        named |= _section(settings, "extra_special_tokens")
        texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @cached_property
    def chat_template(self) -> str | None:
        """The tokenizer's template, or else the one that a processor saved."""
        if "chat_template.jinja" in self.files:
            return self.text("chat_template.jinja")
        for file in ("tokenizer_config.json", "chat_template.json"):
            found = self.parse(file).get("chat_template")
            if isinstance(found, list):
                found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
            if isinstance(found, dict):
                found = found.get("default")
            if found and isinstance(found, str):
                return found
        return None


def dump(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _section(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    found = settings.get(name)
    return found if isinstance(found, dict) else {}


def _whole_number(value: object, name: str, file: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 != 0:
        raise UsageError(f"{file} says {name} is {json.dumps(value)}. Write a whole number there, without quotes.")
    return int(value)
