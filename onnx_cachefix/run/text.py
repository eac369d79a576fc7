"""Text in and text out, for `generate`. Needs the `text` extra."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from onnx_cachefix.errors import UsageError
from onnx_cachefix.run.decoder import Decoder
from onnx_cachefix.run.interface import open_fixed
from onnx_cachefix.run.tokenizer import Tokenizer

__all__ = ["Sampling", "Tokenizer", "generate_text"]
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
        text = tokenizer.decode(tokens).rstrip("\ufffd")
        show(text[len(shown) :])
        shown = max(shown, text, key=len)
    text = tokenizer.decode(tokens)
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
