"""A conversation in text. Needs the `text` extra."""

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from numpy.typing import ArrayLike

from onnx_cachefix.errors import UsageError
from onnx_cachefix.options import PathLike
from onnx_cachefix.run.arguments import opened, whole_number
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.configuration import Configuration
from onnx_cachefix.run.decoder import Decoder
from onnx_cachefix.run.sampling import Sampling
from onnx_cachefix.run.turns import Turns

if TYPE_CHECKING:
    from onnx_cachefix.run.tokenizer import Message, Tokenizer

DEFAULT_NEW_TOKENS = 128
# A free cache takes memory only as it fills.
NO_LIMIT = 2**31 - 1


class _Limit(NamedTuple):
    positions: int
    # Completes "the N positions that ...".
    reason: str
    advice: str = "Shorten them"


class _StopStrings:
    """Ends a text before the first of some strings."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.was_met = stops, False

    def cut(self, pieces: Iterable[str]) -> Iterator[str]:
        """Yield the text up to a stop string. What may be the start of one is held back until that is known."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(stop) for stop in self._stops if stop in held]:
                held, self.was_met = held[: min(found)], True
                break
            begun = (size for stop in self._stops for size in range(1, len(stop)) if held.endswith(stop[:size]))
            if settled := len(held) - max(begun, default=0):
                yield held[:settled]
                held = held[settled:]
        if held:
            yield held


class Generation(TypedDict):
    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    # How many of those were in the cache already.
    cached_tokens: int
    # "end_of_text", "stop_string", "max_new_tokens" or "cache_full"
    stopped: str
    provider: str
    # Why `auto` went back to the CPU, if it did.
    note: str | None
    prompt_seconds: float
    tokens_per_second: float | None


class Chat:
    """Answers one message after another with a fixed file or folder, and remembers each turn.

    `tokenizer` is a folder or a Hugging Face id; a fixed folder has its own. Without a chat template, or with
    `template=False`, each text is appended as it is, and the model goes on from there. A model that has its encoder
    answers each text alone.
    """

    def __init__(
        self,
        path: PathLike,
        tokenizer: "PathLike | Tokenizer | None" = None,
        system: str | None = None,
        *,
        template: bool | None = None,
        cache_length: int | None = None,
        provider: str = "auto",
        device: int | None = None,
        threads: int | None = None,
        context: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        fixed = opened(path, "Chat")
        self._encoder = fixed.encoder if context is None else None
        if self._encoder and not self._encoder.takes_tokens:
            raise UsageError("This model's encoder takes features, such as a recording's, and no text. Use a Decoder.")
        if context is None and not self._encoder and (needed := fixed.needed_context):
            raise UsageError(
                f"This model needs a context, '{needed[0].name}'. Fix it again with --encoder FILE, or in Python pass "
                "context=."
            )
        words = self._tokenizer = _tokenizer_of(Path(path), tokenizer)
        self._is_templated = words.has_template if template is None else template
        if self._is_templated and not words.has_template:
            raise UsageError("The tokenizer has no chat template. Leave `template` out.")
        if system is not None and not self._is_templated:
            raise UsageError("A system message needs a chat template. Put that text in the first message.")
        #: The turns so far, each with a `role` and a `content`. The next answer follows whatever this list then holds.
        self.messages: list[Message] = [] if system is None else [_message("system", system)]
        if vocabulary := fixed.vocabulary:
            words.config.require_tokenizer_for(vocabulary)
        length = (fixed.cache_length or NO_LIMIT) if cache_length is None else cache_length
        self._decoder = Decoder(
            fixed, cache_length=length, provider=provider, device=device, threads=threads, context=context
        )
        self._limit = _conversation_limit(
            fixed, words.config, self._decoder.capacity, is_chosen=cache_length is not None
        )
        self._can_go_back, self._turns = fixed.can_go_back, Turns("Chat")
        # The decoder's conversation.
        self._held: list[int] = []

    def ask(
        self,
        text: str,
        max_new_tokens: int | None = None,
        *,
        stop: str | Iterable[str] = (),
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Generator[str, None, Generation]:
        """Return an iterator over the answer's text, in pieces. It ends before the first string in `stop`.

        What has been yielded is remembered as the answer, even if the iterator is dropped. The next `ask` ends it.
        """
        sampling, question = Sampling(temperature, top_k, top_p, seed), _message("user", text)
        wanted, stops = checked_limits(max_new_tokens, stop)
        with self._turns.changing():
            return self._turns.begin(self._start(question, wanted, max_new_tokens or 1, _StopStrings(stops), sampling))

    def _start(
        self, question: "Message", wanted: int, least: int, stops: _StopStrings, sampling: Sampling
    ) -> Generator[str, None, Generation]:
        """Feed the prompt, and return the steps of an answer. There must be room for `least` of its `wanted` tokens."""
        if not isinstance(self.messages, list):
            raise UsageError(f"`messages` must be a list, not {type(self.messages).__name__}.")
        prompt = self._tokenizer.answer_start if self._encoder else self._encode([*self.messages, question])
        room = self._room_after(prompt, least)
        self._turns.end(quietly=True)
        started, read = time.perf_counter(), self._give_to_encoder(question)
        cached = self._keep_start_of(prompt)
        ends = self._tokenizer.end_tokens
        tokens = self._decoder.generate(prompt[cached:], min(wanted, room), stop=ends, **asdict(sampling))
        self._held = list(prompt)
        self.messages += [question, answer := _message("assistant", "")]
        generation = Generation(
            text="",
            tokens=[],
            prompt_tokens=read or prompt,
            cached_tokens=cached,
            stopped="end_of_text",
            provider=self._decoder.provider,
            note=self._decoder.note,
            prompt_seconds=time.perf_counter() - started,
            tokens_per_second=None,
        )
        limits = {room: "cache_full", wanted: "max_new_tokens"}
        # A continuation keeps the space that joins it to the prompt.
        before = [] if self._is_templated or self._encoder else prompt
        return self._answer(tokens, before, stops, limits, answer, generation)

    def _answer(
        self,
        source: Generator[int, None, None],
        before: Sequence[int],
        stops: _StopStrings,
        limits: Mapping[int, str],
        answer: "Message",
        found: Generation,
    ) -> Generator[str, None, Generation]:
        """Yield the pieces, as they join `answer`, and complete `found`. `limits` names each length that ends it."""
        tokens, times = found["tokens"], []

        def recorded() -> Iterator[int]:
            for token in source:
                times.append(time.perf_counter())
                tokens.append(token)
                self._held.append(token)
                yield token

        with closing(source):
            for piece in stops.cut(decoded(self._tokenizer.decode, before, recorded())):
                answer["content"] += piece
                yield piece
        found["text"] = answer["content"]
        found["stopped"] = "stop_string" if stops.was_met else limits.get(len(tokens), "end_of_text")
        found["tokens_per_second"] = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
        return found

    def _encode(self, messages: "Sequence[Message]") -> list[int]:
        if not all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages):
            raise UsageError("Each of `messages` must be a dictionary with a 'role' and a 'content'.")
        if self._is_templated:
            tokens = self._tokenizer.encode_chat(messages)
        else:
            texts = (_message(each["role"], each["content"])["content"] for each in messages)
            tokens = self._tokenizer.encode("".join(texts))
        if not tokens:
            raise UsageError("The prompt has no tokens. Give it some text.")
        return tokens

    def _give_to_encoder(self, question: "Message") -> list[int]:
        """Start afresh with the question as the context, if there is an encoder. Returns the tokens that it read."""
        if self._encoder is None:
            return []
        tokens = self._encode([question])
        self._decoder.reset({str(self._encoder.data.name): [tokens] * self._decoder.batch_size})
        self._held = []
        return tokens

    def _keep_start_of(self, prompt: list[int]) -> int:
        """Rewind to what the conversation shares with `prompt`, and return how many tokens that keeps.

        A template may rewrite earlier turns, and an answer's text may split into other tokens than were generated.
        """
        pairs = enumerate(zip(prompt, self._held, strict=False))
        shared = next((index for index, (new, old) in pairs if new != old), min(len(prompt), len(self._held)))
        kept = shared if self._can_go_back or shared == len(self._held) else 0
        del self._held[kept:]
        self._decoder.rewind(kept)
        return kept

    def _room_after(self, prompt: list[int], least: int) -> int:
        """Return how many new tokens fit. The last of them needs no slot."""
        positions, reason, advice = self._limit
        if (room := positions - len(prompt) + 1) < least:
            raise UsageError(
                f"A prompt of {len(prompt)} tokens and {least} new ones do not fit the {positions} "
                f"positions that {reason}. {advice}."
            )
        return room


def _conversation_limit(fixed: Bundle, config: Configuration, capacity: int, *, is_chosen: bool) -> _Limit:
    """Return the tightest limit. A cache length that the user has chosen overrules the configuration."""
    if not is_chosen and (trained := config.trained_length) and trained < capacity:
        advice = f"Shorten them, or go past that with --cache-length {fixed.cache_length or 'N'}"
        return _Limit(trained, "the model was trained for", advice)
    return _Limit(capacity, "the model has" if capacity == fixed.metadata.max_positions else "the cache has")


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


def checked_limits(max_new_tokens: object, stop: object) -> tuple[int, list[str]]:
    """Return the most tokens of an answer, and its stop strings."""
    stops = [] if stop is None else list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(each, str) and each for each in stops):
        raise UsageError("Each stop string must be text that is not empty.")
    count = DEFAULT_NEW_TOKENS if max_new_tokens is None else max_new_tokens
    return whole_number(count, "--max-new-tokens", least=1), list(map(str, stops))


def _message(role: str, content: object) -> "Message":
    if not isinstance(content, str):
        raise UsageError(f"The {role}'s message must be text, not {type(content).__name__}.")
    return {"role": role, "content": content}


def _tokenizer_of(path: Path, source: "PathLike | Tokenizer | None") -> "Tokenizer":
    from onnx_cachefix.run.tokenizer import Tokenizer  # so that `from onnx_cachefix import *` needs no extra

    if source is None and not path.is_dir():
        raise UsageError("A fixed file has no tokenizer. Pass tokenizer=, the model's folder or its Hugging Face id.")
    if not isinstance(source, Tokenizer | str | os.PathLike | None):
        raise UsageError(f"The tokenizer must be a folder or a Hugging Face id, not {type(source).__name__}.")
    return source if isinstance(source, Tokenizer) else Tokenizer(os.fspath(source or path))
