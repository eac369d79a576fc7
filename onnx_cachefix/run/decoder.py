"""The decode loop."""

import contextlib
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnx_cachefix.errors import CannotVerifyError, UsageError, brief
from onnx_cachefix.graph.ort import VERSION, version_tuple
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.run.arguments import (
    can_overwrite,
    checked_context,
    checked_positions,
    checked_size,
    checked_tokens,
    own_positions,
    padding_obstacle,
    require_drivable,
    token_list,
    token_shape,
    whole_number,
)
from onnx_cachefix.run.choice import Choice, blame_machine, choose_backend, require_support
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import Engine, NativeEngine, WidenedEngine
from onnx_cachefix.run.interface import open_fixed
from onnx_cachefix.run.sampling import Sampling
from onnx_cachefix.step.inputs import Placement, Role

DEFAULT_CACHE_LENGTH = 2048
# A prompt goes in this many tokens at a time, over all rows. Scores and logits take memory for each token of a call.
CHUNK_TOKENS = 128
# A free cache grows by whole pages of this many slots, and at least by this factor, since growing copies it.
PAGE_SLOTS, GROWTH = 128, 1.25
MAX_ROWS, MAX_THREADS = 2**31 - 1, 1024


@dataclass(frozen=True)
class _Passage:
    """Tokens that joined the conversation together, from the position `start`."""

    start: int
    tokens: Array
    own_positions: Array | None = None

    @property
    def end(self) -> int:
        return self.start + int(self.tokens.shape[1])


class Decoder:
    """Runs a fixed file or folder, with its caches bound in place. A free cache grows as it fills.

    On a CPU a bfloat16 file is cast to float32 as it runs, which is slow: convert it with `dtype="float32"` instead.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        batch_size: int | None = None,
        cache_length: int | None = None,
        provider: str = "auto",
        device: int | None = None,
        threads: int | None = None,
        context: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"A Decoder takes the path of a fixed file or folder, not {type(path).__name__}.")
        fixed = self._fixed = open_fixed(Path(path))
        self.batch_size: int = checked_size(batch_size, "batch size", fixed.batch_size, MAX_ROWS) or 1
        self._threads = checked_size(threads, "number of threads", None, MAX_THREADS)
        length = checked_size(cache_length, "cache length", fixed.cache_length) or DEFAULT_CACHE_LENGTH
        #: How many positions fit: the cache's length, or a limit that the file records.
        self.capacity: int = min(length, fixed.metadata.max_positions or length)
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
                self._engine: Engine = WidenedEngine(fixed, self._threads)
            else:
                require_support(backend, fixed)
                self._engine = NativeEngine(fixed, backend, self._threads)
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
        #: The number of tokens in the conversation, each one that `generate` has yielded among them.
        self.position = 0
        self._passages: list[_Passage] = []
        self._start_again()

    def _start_again(self) -> None:
        # How many of the passages the model's states hold. None where that is not known.
        self._passages_run: int | None = None
        length = self._fixed.cache_length or self._room_for(self._fixed.sequence_length or 1)
        with self._running():
            self._conversation = Conversation(self._fixed, self._engine, self.batch_size, length, context=self._context)
        self._passages_run = 0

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
        except MemoryError as error:
            raise UsageError(f"Memory ran out ({brief(error)}). Use fewer rows or a shorter cache.") from error

    def feed(self, tokens: ArrayLike, *, positions: ArrayLike | None = None) -> NDArray[np.float32]:
        """Append `tokens`, of shape [batch_size, n], and return the next logits: [batch_size, vocabulary].

        A file that takes embeddings is given those. `positions` are for one that takes them apart from its slots.
        """
        if self._fixed.results[0].dtype not in FLOATS:
            raise UsageError("This file returns a token and no logits. Use Decoder.generate.")
        return self._advance(tokens, positions).astype(np.float32)

    def _advance(self, tokens: ArrayLike, positions: ArrayLike | None = None) -> Array:
        """Append `tokens`, all or none of them, and return the first output for each row's last one."""
        fixed = self._fixed
        given = checked_tokens(fixed, tokens, self.batch_size).copy()
        own = None if positions is None else checked_positions(fixed, positions, given.shape[:2]).copy()
        if self._context is None and (needed := fixed.with_roles([Role.CONTEXT])):
            raise UsageError(
                f"This file needs a context. Pass context={{'{needed[0].name}': ...}} to Decoder or to reset."
            )
        if self._passages and self.position < self._passages[-1].end and not can_overwrite(fixed):
            raise UsageError("This file cannot go back to an earlier position. Call reset, and feed the tokens again.")
        passage = _Passage(self.position, given, own)
        self._padded_count(passage)
        self._catch_up()
        self._passages_run = None
        output = self._run(passage)
        self._append(passage)
        self._output, self._passages_run = output, len(self._passages)
        return output

    def _append(self, passage: _Passage) -> None:
        self._passages.append(passage)
        self.position = passage.end

    def _catch_up(self) -> None:
        """Run the passages that the states lack: the last token yielded, or all after a call that broke off."""
        if self._passages_run is None:
            self._start_again()
        for index in range(self._passages_run or 0, len(self._passages)):
            self._passages_run = None
            self._output = self._run(self._passages[index])
            self._passages_run = index + 1

    def _padded_count(self, passage: _Passage) -> int:
        """Return how many slots the passage writes. A pinned call is filled up with what the next one overwrites."""
        count, size = passage.end - passage.start, self._fixed.sequence_length or 1
        padded = math.ceil(count / size) * size
        if passage.start + padded > self.capacity:
            # CUDA would overwrite the last slot without an error.
            raise UsageError(f"{passage.start + padded} positions do not fit: there is room for {self.capacity}.")
        if padded > count and (obstacle := padding_obstacle(self._fixed)):
            raise UsageError(f"This file takes {size} tokens in each call and {obstacle}, so it cannot take {count}.")
        return padded

    def _run(self, passage: _Passage) -> Array:
        count, padded, own = passage.end - passage.start, self._padded_count(passage), passage.own_positions
        given = np.pad(passage.tokens, [(0, padded - count if axis == 1 else 0) for axis in range(passage.tokens.ndim)])
        own = None if own is None else np.pad(own, [(0, 0), (0, 0), (0, padded - count)])
        chunk = self._chunk_size(count)
        for start in range(0, padded, chunk):
            part = slice(start, start + chunk)
            output = self._call(given[:, part], passage.start + start, None if own is None else own[..., part])
        width = output.shape[-1] if output.dtype.kind not in "iu" else 1
        return output.reshape(self.batch_size, -1, width)[:, count - padded - 1].copy()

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
        stop: int | Collection[int] = (),
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Append `prompt` at once, and return an iterator over the tokens that follow: greedy at `temperature` 0.

        Each token joins the conversation as it is yielded. One in `stop` ends the iterator, and does neither.
        """
        sampling, stops = Sampling(temperature, top_k, top_p, seed), set(token_list(stop, "`stop`"))
        count, tokens = whole_number(max_new_tokens, "max_new_tokens", least=0), token_list(prompt, "The prompt")
        if not self._fixed.takes_tokens:
            raise UsageError(
                "This file takes embeddings, and cannot look up the tokens that it yields. Use Decoder.feed."
            )
        if self._fixed.results[0].dtype not in FLOATS and temperature:
            raise UsageError("This file picks its token itself, so the temperature must be 0.")
        if tokens:
            self._advance(np.broadcast_to(tokens, (self.batch_size, len(tokens))))
        self._require_last_token()
        return self._continue(count, stops, sampling)

    def _require_last_token(self) -> None:
        if not self._passages or self._passages[-1].end != self.position:
            raise UsageError("There is no token to go on from. Give a prompt that is not empty.")

    def _continue(self, count: int, stops: Collection[int], sampling: Sampling) -> Iterator[int]:
        rng, picks_itself = np.random.default_rng(sampling.seed), self._fixed.results[0].dtype not in FLOATS
        for _ in range(count):
            self._require_last_token()
            self._catch_up()
            token = int(self._output[0, 0]) if picks_itself else sampling.choose(self._output[0], rng)
            if token in stops:
                return
            # It is run only when what follows it is wanted, so that the last token costs no call and no slot.
            self._append(_Passage(self.position, np.full((self.batch_size, 1), token)))
            yield token
