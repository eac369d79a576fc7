"""The decode loop."""

import contextlib
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnx_cachefix.errors import CannotVerifyError, UsageError
from onnx_cachefix.graph.ort import VERSION, version_tuple
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.run.arguments import (
    checked_context,
    checked_positions,
    checked_tokens,
    own_positions,
    padding_obstacle,
    require_drivable,
    token_shape,
)
from onnx_cachefix.run.choice import Choice, blame_machine, choose_backend, require_support
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import Engine, NativeEngine, WidenedEngine
from onnx_cachefix.run.interface import open_fixed
from onnx_cachefix.step.inputs import Placement, Role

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
        context: Mapping[str, ArrayLike] | None = None,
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
        require_drivable(fixed)
        self._context = None if context is None else checked_context(fixed, context, self.batch_size)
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
        positions = np.tile(np.arange(self._fixed.sequence_length or 1), (self.batch_size, 1))
        if self._context is not None or not self._fixed.with_roles([Role.CONTEXT]):
            self._conversation.feed(np.zeros((*positions.shape, *token_shape(self._fixed))), positions)

    def reset(self, context: Mapping[str, ArrayLike] | None = None) -> None:
        """Forget the conversation. A `context` takes the place of the last one."""
        if context is not None:
            self._context = checked_context(self._fixed, context, self.batch_size)
        self.position = 0
        length = self._fixed.cache_length or self._room_for(self._fixed.sequence_length or 1)
        with self._running():
            self._conversation = Conversation(self._fixed, self._engine, self.batch_size, length, context=self._context)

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

    def feed(self, tokens: ArrayLike, *, positions: ArrayLike | None = None) -> NDArray[np.float32]:
        """Append `tokens`, of shape [batch_size, n], and return the next logits: [batch_size, vocabulary].

        A file that takes embeddings is given those. `positions` are for one that takes them apart from its slots.
        """
        if self._fixed.results[0].dtype not in FLOATS:
            raise UsageError("This file returns a token and no logits. Use Decoder.generate.")
        return self._advance(tokens, positions).astype(np.float32)

    def _advance(self, tokens: ArrayLike, positions: ArrayLike | None = None) -> Array:
        """Append `tokens`, and return the first output for each row's last one."""
        given = checked_tokens(self._fixed, tokens, self.batch_size)
        own = None if positions is None else checked_positions(self._fixed, positions, given.shape[:2])
        if self._context is None and (needed := self._fixed.with_roles([Role.CONTEXT])):
            raise UsageError(
                f"This file needs a context. Pass context={{'{needed[0].name}': ...}} to Decoder or to reset."
            )
        count, size = given.shape[1], self._fixed.sequence_length or 1
        # A file that takes a fixed number of tokens is fed padding, which the next call overwrites.
        padded = math.ceil(count / size) * size
        if self.position + padded > self.capacity:
            # CUDA would overwrite the last slot without an error.
            raise UsageError(f"{self.position + padded} positions do not fit: there is room for {self.capacity}.")
        if padded > count and (obstacle := padding_obstacle(self._fixed)):
            raise UsageError(f"This file takes {size} tokens a call and {obstacle}, so it cannot take {count}.")
        given = np.pad(given, [(0, padded - count if axis == 1 else 0) for axis in range(given.ndim)])
        own = None if own is None else np.pad(own, [(0, 0), (0, 0), (0, padded - count)])
        chunk = self._chunk_size(count)
        for start in range(0, padded, chunk):
            part = slice(start, start + chunk)
            output = self._call(given[:, part], self.position + start, None if own is None else own[..., part])
        self.position += count
        width = output.shape[-1] if output.dtype.kind not in "iu" else 1
        return output.reshape(self.batch_size, -1, width)[:, count - padded - 1]

    def _call(self, tokens: Array, start: int, positions: Array | None) -> Array:
        conversation, end = self._conversation, start + tokens.shape[1]
        slots = np.tile(np.arange(start, end), (self.batch_size, 1))
        with self._running():
            if end > conversation.length and not self._fixed.grows:
                conversation.lengthen(self._room_for(max(end, GROWTH * conversation.length)))
            given = {}
            if positions is not None:
                placement = replace(Placement.of(slots, 0), positions=positions)
                given = {each.name: each.control(placement) for each in own_positions(self._fixed)}
            return conversation.feed(tokens, slots, given=given)[0]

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
        if not self._fixed.takes_tokens:
            raise UsageError(
                "This file takes embeddings, and cannot look up the tokens that it yields. Use Decoder.feed."
            )
        picks_itself = self._fixed.results[0].dtype not in FLOATS
        if picks_itself and temperature:
            raise UsageError("This file picks its token itself, so the temperature must be 0.")
        rng, pending = np.random.default_rng(seed), list(prompt)
        for _ in range(max_new_tokens):
            logits = self._advance([pending] * self.batch_size)[0].astype(np.float64)
            # The largest logit after Gumbel noise is a sample from the softmax.
            noisy = logits + temperature * rng.gumbel(size=logits.shape) if temperature else logits
            token = int(logits[0] if picks_itself else np.argmax(noisy))
            if token in stop:
                return
            yield token
            pending = [token]
