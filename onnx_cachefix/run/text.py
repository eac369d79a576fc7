"""Text in and text out, for `generate`. Needs the `text` extra."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypedDict

from onnx_cachefix.errors import UsageError
from onnx_cachefix.run.arguments import whole_number
from onnx_cachefix.run.decoder import Decoder
from onnx_cachefix.run.interface import open_fixed
from onnx_cachefix.run.sampling import Sampling
from onnx_cachefix.run.tokenizer import Tokenizer

DEFAULT_NEW_TOKENS = 128
# A free cache takes memory only as it fills.
NO_LIMIT = 2**31 - 1


class Generation(TypedDict):
    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    # How many of those were in the cache already.
    cached_tokens: int
    # "end_of_text", "max_new_tokens" or "cache_full"
    stopped: str
    provider: str
    # Why `auto` went back to the CPU, if it did.
    note: str | None
    prompt_seconds: float
    tokens_per_second: float | None


class TextGenerator:
    """Answers one prompt after another, and keeps the cache where a prompt goes on from the last answer."""

    def __init__(
        self,
        path: Path,
        tokenizer: Tokenizer,
        sampling: Sampling,
        *,
        max_new_tokens: int | None,
        cache_length: int | None,
        provider: str,
        device: int | None,
        threads: int | None,
    ) -> None:
        if max_new_tokens is not None:
            whole_number(max_new_tokens, "--max-new-tokens", least=1)
        self._tokenizer, self._sampling, self._max_new_tokens = tokenizer, sampling, max_new_tokens
        fixed = open_fixed(path)
        length = (fixed.cache_length or NO_LIMIT) if cache_length is None else cache_length
        self._decoder = Decoder(path, cache_length=length, provider=provider, device=device, threads=threads)
        self._padding = (fixed.sequence_length or 1) - 1
        self._limited_by = "the cache" if self._decoder.capacity == length else "the model"
        self._held: list[int] = []

    def answer(self, prompt: list[int], show: Callable[[str], None]) -> Generation:
        """Generate from all the tokens of a conversation so far, and pass the text to `show` as it comes."""
        decoder, wanted, room = self._decoder, self._max_new_tokens or DEFAULT_NEW_TOKENS, self._room_after(prompt)
        # A template may rewrite earlier turns, and an answer's text may split into other tokens than were generated.
        if prompt[: len(self._held)] != self._held:
            decoder.reset()
        cached, stop = decoder.position, self._tokenizer.end_tokens
        tokens: list[int] = []
        times, shown = [time.perf_counter()], ""
        for token in decoder.generate(prompt[cached:], min(wanted, room), stop=stop, **asdict(self._sampling)):
            times.append(time.perf_counter())
            tokens.append(token)
            # A character may span several tokens, and is shown once it is whole.
            text = self._tokenizer.decode(tokens).rstrip("\ufffd")
            show(text[len(shown) :])
            shown = max(shown, text, key=len)
        text = self._tokenizer.decode(tokens)
        show(text[len(shown) :])
        self._held = prompt + tokens
        if self._sampling.seed is not None:  # or each answer would draw the same noise
            self._sampling = replace(self._sampling, seed=self._sampling.seed + 1)
        return Generation(
            text=text,
            tokens=tokens,
            prompt_tokens=prompt,
            cached_tokens=cached,
            stopped={room: "cache_full", wanted: "max_new_tokens"}.get(len(tokens), "end_of_text"),
            provider=decoder.provider,
            note=decoder.note,
            prompt_seconds=(times[1] if tokens else time.perf_counter()) - times[0],
            tokens_per_second=(len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None,
        )

    def _room_after(self, prompt: list[int]) -> int:
        """Return how many new tokens fit. The last of them needs no slot."""
        if not prompt:
            raise UsageError("The prompt has no tokens. Give it some text.")
        capacity, least = self._decoder.capacity, self._max_new_tokens or 1
        room = capacity - self._padding - len(prompt) + 1
        if room < least:
            raise UsageError(
                f"A prompt of {len(prompt)} tokens and {least} new ones do not fit the {capacity} "
                f"positions that {self._limited_by} has. Shorten them."
            )
        return room
