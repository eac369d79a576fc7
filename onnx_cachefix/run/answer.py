"""An answer in text, which is written as it is read."""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from onnx_cachefix.run.turns import Turn

KEYS = (
    *("text", "tokens", "prompt_tokens", "cached_tokens", "stopped"),
    *("provider", "note", "prompt_seconds", "tokens_per_second"),
)


@dataclass
class Writer:
    """Turns tokens into the pieces of a message."""

    decode: Callable[[Sequence[int]], str]
    # The tokens that the text joins on to.
    before: Sequence[int]
    stops: Sequence[str]
    # Why an answer of each of these lengths has ended.
    limits: Mapping[int, str]
    message: MutableMapping[str, Any]
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    text: str = ""
    stopped: str | None = None

    def write(self, source: Generator[int, None, None]) -> Generator[str, None, None]:
        with closing(source):
            for piece in self._until_stop(decoded(self.decode, self.before, self._recorded(source))):
                self.message["content"] = self.text = self.text + piece
                yield piece
        self.stopped = self.stopped or self.limits.get(len(self.tokens), "end_of_text")

    def _recorded(self, source: Iterable[int]) -> Iterator[int]:
        for token in source:
            self.times.append(time.perf_counter())
            self.tokens.append(token)
            yield token

    def _until_stop(self, pieces: Iterable[str]) -> Iterator[str]:
        """Yield the text up to a stop string. What may be the start of one is held back until that is known."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(stop) for stop in self.stops if stop in held]:
                held, self.stopped = held[: min(found)], "stop_string"
                break
            begun = (size for stop in self.stops for size in range(1, len(stop)) if held.endswith(stop[:size]))
            if settled := len(held) - max(begun, default=0):
                yield held[:settled]
                held = held[settled:]
        if held:
            yield held


class Answer(Turn[str]):
    """An iterator over an answer's text, in pieces. Its attributes describe what has been read."""

    def __init__(
        self,
        writer: Writer,
        source: Generator[int, None, None],
        lock: threading.RLock,
        *,
        prompt_tokens: list[int],
        cached_tokens: int,
        provider: str,
        note: str | None,
        prompt_seconds: float,
    ) -> None:
        super().__init__(writer.write(source), lock)
        self._writer, self.tokens = writer, writer.tokens
        self.prompt_tokens, self.prompt_seconds = prompt_tokens, prompt_seconds
        #: How many of the prompt's tokens were in the cache already.
        self.cached_tokens = cached_tokens
        #: `note` says why `auto` went back to the CPU, if it did.
        self.provider, self.note = provider, note

    def send(self, value: None) -> str:
        try:
            return super().send(value)
        except StopIteration:
            raise StopIteration(self.report()) from None  # what `yield from` gives

    def report(self) -> dict[str, Any]:
        """Return the attributes, as `generate --json` prints them."""
        return {key: getattr(self, key) for key in KEYS}

    @property
    def text(self) -> str:
        return self._writer.text

    @property
    def stopped(self) -> str | None:
        """Why it ended: "end_of_text", "stop_string", "max_new_tokens" or "cache_full". None until it has."""
        return self._writer.stopped

    @property
    def tokens_per_second(self) -> float | None:
        times = self._writer.times
        return (len(times) - 1) / (times[-1] - times[0]) if times and times[-1] > times[0] else None


def decoded(decode: Callable[[Sequence[int]], str], before: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yield the text that `tokens` add to that of the tokens `before` them, in whole characters.

    Each piece is decoded after the last one's tokens, since a decoder drops the space that begins a text.
    tokenizers' DecodeStream does the same, but panics in 0.21.0, and raises on a stray byte after a good one.
    """
    known, shown, waiting = list(before), decode(before), list[int]()

    def added() -> str:
        text = decode(known + waiting)
        return text[len(shown) :] if text.startswith(shown) else decode(waiting)

    for token in tokens:
        waiting.append(token)
        if (piece := added()) and not piece.endswith("\ufffd"):
            yield piece
            known, shown, waiting = waiting, decode(waiting), []
    if piece := added():
        yield piece
