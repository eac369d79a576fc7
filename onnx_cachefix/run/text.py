"""A conversation in text. Needs the `text` extra."""

import copy
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack, cast

from numpy.typing import ArrayLike

from onnx_cachefix.errors import UsageError
from onnx_cachefix.options import PathLike
from onnx_cachefix.run.answer import Answer, Writer
from onnx_cachefix.run.arguments import opened, whole_number
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.configuration import Configuration
from onnx_cachefix.run.decoder import Decoder
from onnx_cachefix.run.sampling import Sampling, Settings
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
        self._opening = [] if system is None else [_with_text({"role": "system", "content": system})]
        #: The turns so far, each with a `role` and a `content`. The next answer follows whatever this list then holds.
        self.messages: list[Message] = copy.deepcopy(self._opening)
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
        self._switch_length, self._prompt_length = fixed.metadata.switch_length, 0

    def ask(
        self,
        text: "str | Sequence[Mapping[str, Any]]",
        max_new_tokens: int | None = None,
        *,
        stop: str | Iterable[str] | None = (),
        speculate: bool | None = None,
        **settings: Unpack[Settings],
    ) -> Answer:
        """Answer the next message, or a list of messages that takes the place of the conversation.

        The answer ends before the first string in `stop`. What it has yielded is remembered, even if it is dropped.
        The next `ask` ends it.
        """
        chosen = cast(Settings, asdict(Sampling.of(settings, lambda: self._tokenizer.config)))
        wanted, stops = checked_limits(max_new_tokens, stop)
        with self._turns.changing():
            messages, words, decoder = self._conversation_with(text), self._tokenizer, self._decoder
            prompt = words.answer_start if self._encoder else self._encode(messages)
            room = self._room_after(prompt, max_new_tokens or 1)
            self._turns.end(quietly=True)
            started, read = time.perf_counter(), self._give_to_encoder(messages[-1])
            cached, count = self._keep_start_of(prompt), min(wanted, room)
            tokens = decoder.generate(prompt[cached:], count, stop=words.end_tokens, speculate=speculate, **chosen)
            self.messages[:] = [*messages, reply := {"role": "assistant", "content": ""}]
            # A continuation keeps the space that joins it to the prompt.
            before = [] if self._is_templated or self._encoder else prompt
            writer = Writer(words.decode, before, stops, {room: "cache_full", wanted: "max_new_tokens"}, reply)
            answer = Answer(
                writer,
                tokens,
                self._turns.lock,
                prompt_tokens=read or prompt,
                cached_tokens=cached,
                provider=decoder.provider,
                note=decoder.note,
                prompt_seconds=time.perf_counter() - started,
            )
            return self._turns.begin(answer)

    def fork(self) -> "Chat":
        """Return a conversation that goes on from this one on the same weights. Another thread may use it."""
        with self._turns.lock:
            other = copy.copy(self)
            other.messages, other._decoder = copy.deepcopy(self.messages), self._decoder.fork()
            other._turns = Turns("Chat")
            return other

    def _conversation_with(self, asked: object) -> "list[Message]":
        """Return the messages to answer. A list without a system message gets the one that the chat began with."""
        if not isinstance(self.messages, list):
            raise UsageError(f"`messages` must be a list, not {type(self.messages).__name__}.")
        if isinstance(asked, str):
            return [*self.messages, {"role": "user", "content": asked}]
        if not (isinstance(asked, list | tuple) and asked):
            raise UsageError(f"Ask with text, or with a list of messages that is not empty, not {asked!r:.40}.")
        messages = [_with_text(each) for each in asked]
        has_system = any(each["role"] in ("system", "developer") for each in messages)
        return messages if has_system else [*copy.deepcopy(self._opening), *messages]

    def _encode(self, messages: "Sequence[Message]") -> list[int]:
        messages = [_with_text(each) for each in messages]
        if self._is_templated:
            tokens = self._tokenizer.encode_chat(messages)
        else:
            tokens = self._tokenizer.encode("".join(each["content"] or "" for each in messages))
        if not tokens:
            raise UsageError("The prompt has no tokens. Give it some text.")
        return tokens

    def _give_to_encoder(self, question: "Message") -> list[int]:
        """Start afresh with the question as the context, if there is an encoder. Returns the tokens that it read."""
        if self._encoder is None:
            return []
        tokens = self._encode([question])
        self._decoder.reset({str(self._encoder.data.name): [tokens] * self._decoder.batch_size})
        return tokens

    def _keep_start_of(self, prompt: list[int]) -> int:
        """Rewind to what the conversation shares with `prompt`, and return how many tokens that keeps.

        A template may rewrite earlier turns, and an answer's text may split into other tokens than were generated.
        """
        held = self._decoder.tokens
        pairs = enumerate(zip(prompt, held, strict=False))
        shared = next((index for index, (new, old) in pairs if new != old), min(len(prompt), len(held)))
        kept = shared if self._can_go_back or shared == len(held) else 0
        if (switch := self._switch_length) and len(prompt) > switch >= min(kept, self._prompt_length):
            kept = 0  # those tokens have a short text's angles
        self._prompt_length = len(prompt)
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


def checked_limits(max_new_tokens: object, stop: object) -> tuple[int, list[str]]:
    """Return the most tokens of an answer, and its stop strings."""
    stops = [] if stop is None else list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(each, str) and each for each in stops):
        raise UsageError("Each stop string must be text that is not empty.")
    count = DEFAULT_NEW_TOKENS if max_new_tokens is None else max_new_tokens
    return whole_number(count, "--max-new-tokens", least=1), list(map(str, stops))


def _with_text(message: object) -> "Message":
    """Return a copy of the message whose content is one text. An assistant that calls a tool may have none."""
    if not (isinstance(message, Mapping) and {"role", "content"} <= message.keys()):
        raise UsageError("Each of `messages` must be a dictionary with a 'role' and a 'content'.")
    role, content = message["role"], message["content"]
    if isinstance(content, list | tuple):
        for part in content:
            if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise UsageError(f"Each part of a message must be {{'type': 'text', 'text': ...}}, not {part!r:.40}.")
        content = "".join(part["text"] for part in content)
    if not (isinstance(content, str) or (content is None and role == "assistant")):
        raise UsageError(f"The {role}'s message must be text, not {type(content).__name__}.")
    return {**message, "content": content}


def _tokenizer_of(path: Path, source: "PathLike | Tokenizer | None") -> "Tokenizer":
    from onnx_cachefix.run.tokenizer import Tokenizer  # so that `from onnx_cachefix import *` needs no extra

    if source is None and not path.is_dir():
        raise UsageError("A fixed file has no tokenizer. Pass tokenizer=, the model's folder or its Hugging Face id.")
    if not isinstance(source, Tokenizer | str | os.PathLike | None):
        raise UsageError(f"The tokenizer must be a folder or a Hugging Face id, not {type(source).__name__}.")
    return source if isinstance(source, Tokenizer) else Tokenizer(os.fspath(source or path))
