"""Text in and text out, for `generate`. Needs the `text` extra."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypedDict

from onnx_cachefix.errors import UsageError, brief
from onnx_cachefix.files import hub
from onnx_cachefix.run.decoder import Decoder
from onnx_cachefix.run.interface import open_fixed

try:
    import jinja2.sandbox
    import tokenizers
except ImportError as missing:
    raise UsageError(f"`generate` needs {missing.name}. {hub.TEXT_EXTRA}") from None

DEFAULT_NEW_TOKENS = 128


class Generation(TypedDict):
    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    # "end_of_text", "max_new_tokens" or "cache_full"
    stopped: str
    provider: str
    # Why `auto` went back to the CPU, if it did.
    note: str | None
    prompt_seconds: float
    tokens_per_second: float | None


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int | None
    temperature: float
    seed: int | None


class Tokenizer:
    def __init__(self, source: str) -> None:
        files = hub.fetch(source, (*hub.TOKENIZER_FILES, *hub.CONFIG_FILES))
        if "tokenizer.json" not in files:
            raise UsageError(f"'{source}' has no tokenizer.json. Give --tokenizer the folder or the id of the model.")
        definition = json.dumps({**hub.parse(files, "tokenizer.json"), "padding": None, "truncation": None})
        try:
            loaded = tokenizers.Tokenizer.from_str(definition)
            self.backend = loaded.compile() if hasattr(loaded, "compile") else loaded  # from tokenizers 1.0
        except Exception as error:  # tokenizers raises nothing more specific
            raise UsageError(f"Cannot read tokenizer.json in '{source}': {brief(error)}. Copy it again.") from error
        config = {**hub.parse(files, "special_tokens_map.json"), **hub.parse(files, "tokenizer_config.json")}
        self.special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.template = _template(files, config)
        named_end = self.backend.token_to_id(self.special.get("eos_token", ""))
        self.end_tokens = {*hub.end_tokens(files), *([] if named_end is None else [named_end])}

    def encode(self, prompt: str, *, chat: bool | None) -> list[int]:
        """`chat` wraps the prompt in the chat template. By default that is done where there is one."""
        if chat and self.template is None:
            raise UsageError("The tokenizer has no chat template. Drop --chat.")
        if chat is False or self.template is None:
            return list(self.backend.encode(prompt).ids)
        return list(self.backend.encode(self._render(self.template, prompt), add_special_tokens=False).ids)

    def _render(self, template: str, prompt: str) -> str:
        def complain(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        # A template is code from the model's author, so it runs in a sandbox.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals.update(raise_exception=complain, strftime_now=time.strftime)
        try:
            messages = [{"role": "user", "content": prompt}]
            return environment.from_string(template).render(
                messages=messages, add_generation_prompt=True, **self.special
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"The chat template fails: {brief(error)}. Pass --no-chat.") from error


def _template(files: Mapping[str, bytes], config: Mapping[str, Any]) -> str | None:
    if "chat_template.jinja" in files:
        return files["chat_template.jinja"].decode(errors="replace")
    found = config.get("chat_template")
    if isinstance(found, list):
        found = next((each.get("template") for each in found if each.get("name") == "default"), None)
    return found if isinstance(found, str) else None


def generate_text(
    path: Path,
    tokenizer: Tokenizer,
    prompt: list[int],
    sampling: Sampling,
    cache_length: int | None,
    show: Callable[[str], None],
    *,
    provider: str,
    device: int | None,
) -> Generation:
    if not prompt:
        raise UsageError("The prompt has no tokens. Give --prompt some text.")
    fixed = open_fixed(path)
    wanted, spare = sampling.max_new_tokens or DEFAULT_NEW_TOKENS, (fixed.sequence_length or 1) - 1
    length = cache_length or fixed.cache_length or len(prompt) + wanted + spare
    capacity = min(length, fixed.metadata.max_positions or length)
    room = capacity - spare - len(prompt) + 1  # the last token is never fed
    if room < (sampling.max_new_tokens or 1):
        raise UsageError(
            f"A prompt of {len(prompt)} tokens and {sampling.max_new_tokens or 1} new ones do not fit the {capacity} "
            f"positions that {'the cache' if capacity == length else 'the model'} has. Shorten them."
        )
    decoder = Decoder(path, cache_length=length, provider=provider, device=device)
    tokens: list[int] = []
    times, shown = [time.perf_counter()], ""
    options: dict[str, Any] = {"stop": tokenizer.end_tokens, "temperature": sampling.temperature, "seed": sampling.seed}
    for token in decoder.generate(prompt, min(wanted, room), **options):
        times.append(time.perf_counter())
        tokens.append(token)
        # A character may span several tokens, and is shown once it is whole.
        text = tokenizer.backend.decode(tokens).rstrip("\ufffd")
        show(text[len(shown) :])
        shown = max(shown, text, key=len)
    text = tokenizer.backend.decode(tokens)
    show(text[len(shown) :])
    return Generation(
        text=text,
        tokens=tokens,
        prompt_tokens=prompt,
        stopped="max_new_tokens" if len(tokens) == wanted else "cache_full" if len(tokens) == room else "end_of_text",
        provider=decoder.provider,
        note=decoder.note,
        prompt_seconds=(times[1] if tokens else time.perf_counter()) - times[0],
        tokens_per_second=(len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None,
    )
