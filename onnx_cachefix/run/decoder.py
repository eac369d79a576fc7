"""The decode loop."""

import contextlib
import math
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnx_cachefix.errors import CannotVerifyError, UsageError
from onnx_cachefix.graph.ort import VERSION, version_tuple
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.choice import Choice, blame_machine, choose_backend, require_support
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import Engine, NativeEngine, WidenedEngine
from onnx_cachefix.run.interface import open_fixed

DEFAULT_CACHE_LENGTH = 2048
# A prompt goes in this many tokens at a time, over all rows. Scores and logits take memory for each token of a call.
CHUNK_TOKENS = 256
# A free cache grows by whole pages of this many slots, and at least by this factor, since growing copies it.
PAGE_SLOTS, GROWTH = 128, 1.25


class Decoder:
    """Runs a fixed file or folder, with its caches bound in place. A free cache grows as it fills.

    On a CPU a bfloat16 file is widened as it runs, which is slow: convert it with `dtype="float32"` instead.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        batch_size: int | None = None,
        cache_length: int | None = None,
        provider: str = "auto",
        device: int | None = None,
    ) -> None:
        fixed = self._fixed = open_fixed(Path(path))
        for name, asked, pinned in (
            ("batch", batch_size, fixed.batch_size),
            ("cache", cache_length, fixed.cache_length),
        ):
            if asked is not None and (asked < 1 or (pinned is not None and asked != pinned)):
                raise UsageError(f"A {name} of {asked} does not suit this file. Use {pinned or 'a positive size'}.")
        self.batch_size: int = fixed.batch_size or batch_size or 1
        self._length = fixed.cache_length or cache_length or DEFAULT_CACHE_LENGTH
        #: How many positions fit: the cache's length, or a limit that the file records.
        self.capacity: int = min(self._length, fixed.metadata.max_positions or self._length)
        #: Why `auto` went back to the CPU, if it did.
        self.note: str | None = choose_backend(provider, device).attempt(self._load).note

    @property
    def provider(self) -> str:
        """The execution provider that runs the file."""
        return self._backend.name

    def _load(self, choice: Choice) -> Choice:
        fixed, backend = self._fixed, choice.backend
        self._backend = backend
        try:
            if backend.is_host and fixed.precision in backend.missing_types:
                self._engine: Engine = WidenedEngine(fixed)
            else:
                require_support(backend, fixed)
                self._engine = NativeEngine(fixed, backend)
            if not backend.is_host:
                self._warm_up()
        except EvaluationError as error:
            blame_machine(backend, str(error))
            advice = "Check it with `onnx-cachefix verify`" if backend.is_host else "Try --provider cpu"
            if (needs := fixed.metadata.min_onnxruntime) and version_tuple(needs) > VERSION:
                advice = f"It needs onnxruntime {needs} or later"
            raise CannotVerifyError(
                f"'{fixed.model.path}' does not load on {backend.name}: {error}. {advice}."
            ) from error
        self.reset()
        return choice

    def _warm_up(self) -> None:
        """Make one call. A device loads some libraries only then, and `auto` can still choose the CPU."""
        self.reset()
        tokens = np.zeros((self.batch_size, self._fixed.sequence_length or 1), np.int64)
        self._conversation.feed(tokens, tokens + np.arange(tokens.shape[1]))

    def reset(self) -> None:
        """Forget the conversation."""
        self.position = 0
        length = self._fixed.cache_length or self._room_for(self._fixed.sequence_length or 1)
        with self._running():
            self._conversation = Conversation(self._fixed, self._engine, self.batch_size, length)

    def _room_for(self, positions: float) -> int:
        return min(self.capacity, PAGE_SLOTS * math.ceil(positions / PAGE_SLOTS))

    def _chunk_size(self, count: int) -> int:
        """Return the most tokens of a row that one call takes, out of `count`."""
        fixed = self._fixed
        # The interface of onnxruntime-genai takes a batch's prompt in one call.
        if self.batch_size > 1 and fixed.mask is not None and not fixed.grows:
            return count
        return fixed.sequence_length or max(1, CHUNK_TOKENS // self.batch_size)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except EvaluationError as error:
            blame_machine(self._backend, str(error))
            raise UsageError(f"The model does not run on these tokens: {error}") from error

    def feed(self, tokens: ArrayLike) -> NDArray[np.float32]:
        """Append `tokens`, of shape [batch_size, n], and return the next logits: [batch_size, vocabulary]."""
        given = np.asarray(tokens)
        if given.ndim != 2 or len(given) != self.batch_size or not given.size or given.dtype.kind not in "iu":
            raise UsageError(f"Tokens must be integers of shape [{self.batch_size}, n], not {list(given.shape)}.")
        count, size = given.shape[1], self._fixed.sequence_length or 1
        # A file that takes a fixed number of tokens is fed padding, which the next call overwrites.
        padded = math.ceil(count / size) * size
        if self.position + padded > self.capacity:
            # CUDA would overwrite the last slot without an error.
            raise UsageError(f"{self.position + padded} positions do not fit: there is room for {self.capacity}.")
        if padded > count and self._fixed.metadata.last_token_logits:
            raise UsageError(
                f"This file takes {size} tokens a call and returns the last logits only, so it cannot take {count}."
            )
        vocabulary = (self._fixed.results[0].shape or [None])[-1]
        if given.min() < 0 or (isinstance(vocabulary, int) and given.max() >= vocabulary):
            raise UsageError(f"A token id lies outside the model's vocabulary of {vocabulary}. Is this its tokenizer?")
        given = np.pad(given, [(0, 0), (0, padded - count)])
        chunk = self._chunk_size(count)
        for start in range(0, padded, chunk):
            logits = self._call(given[:, start : start + chunk], self.position + start)
        self.position += count
        return logits.reshape(self.batch_size, -1, logits.shape[-1])[:, count - padded - 1].astype(np.float32)

    def _call(self, tokens: Array, start: int) -> Array:
        conversation, end = self._conversation, start + tokens.shape[1]
        with self._running():
            if end > conversation.length and not self._fixed.grows:
                conversation.lengthen(self._room_for(max(end, GROWTH * conversation.length)))
            return conversation.feed(tokens, np.tile(np.arange(start, end), (self.batch_size, 1)))[0]

    def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        stop: Collection[int] = (),
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Go on from `prompt`, greedily at `temperature` 0. A token in `stop` ends it, and is not yielded."""
        if not 0 <= temperature < math.inf or (seed or 0) < 0:
            raise UsageError("The temperature and the seed cannot be negative.")
        rng, pending = np.random.default_rng(seed), list(prompt)
        for _ in range(max_new_tokens):
            logits = self.feed([pending] * self.batch_size)[0].astype(np.float64)
            # The largest logit after Gumbel noise is a sample from the softmax.
            token = int(np.argmax(logits + temperature * rng.gumbel(size=logits.shape) if temperature else logits))
            if token in stop:
                return
            yield token
            pending = [token]
