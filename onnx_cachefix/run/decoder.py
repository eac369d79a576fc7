"""A conversation in token ids."""

import copy
import os
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnx_cachefix.errors import CannotVerifyError, UsageError
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run import hub
from onnx_cachefix.run.arguments import (
    checked_context,
    checked_positions,
    checked_prompts,
    checked_size,
    checked_tokens,
    opened,
    padded_count,
    require_drivable,
    require_generating,
    token_list,
    whole_number,
)
from onnx_cachefix.run.batches import answer_together, context_for, differs_by_row, grouped
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.choice import Choice, blame_machine, choose_backend, require_runtime, require_support
from onnx_cachefix.run.configuration import Configuration
from onnx_cachefix.run.drafts import Drafter, drafting_obstacle, drafts_are_harmless, least_chance, require_drafting
from onnx_cachefix.run.encoding import SharedEncoder, checked_inputs, context_from, is_for_encoder, shown_states
from onnx_cachefix.run.history import History
from onnx_cachefix.run.pair import open_engine
from onnx_cachefix.run.sampling import Sampling, Settings
from onnx_cachefix.run.turns import Turn, Turns

DEFAULT_CACHE_LENGTH = 2048
MAX_ROWS, MAX_THREADS = 2**31 - 1, 1024


class Decoder:
    """Runs a fixed file or folder, with its caches bound in place. A free cache grows as it fills.

    On a CPU a bfloat16 file is cast to float32 as it runs, which is slow: convert it with `dtype="float32"` instead.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Bundle,
        *,
        batch_size: int | None = None,
        cache_length: int | None = None,
        provider: str = "auto",
        device: int | None = None,
        threads: int | None = None,
        context: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        fixed = self._fixed = opened(path, "Decoder")
        self._path = fixed.model.path if isinstance(path, Bundle) else Path(path)
        self._turns = Turns("Decoder")
        self.batch_size: int = checked_size(batch_size, "batch size", fixed.batch_size, MAX_ROWS) or 1
        self._threads = checked_size(threads, "number of threads", None, MAX_THREADS)
        length = checked_size(cache_length, "cache length", fixed.cache_length) or DEFAULT_CACHE_LENGTH
        #: How many positions fit: the cache's length, or a limit that the file records.
        self.capacity: int = min(length, fixed.metadata.max_positions or length)
        require_drivable(fixed)
        require_runtime(fixed)
        # What goes through the encoder waits until the provider is known.
        is_missing = bool(fixed.needed_context) if context is None else is_for_encoder(fixed.encoder, context)
        self._context = None if is_missing else self._checked({} if context is None else context)
        #: Why `auto` went back to the CPU, if it did.
        self.note: str | None = choose_backend(provider, device).attempt(self._load).note
        if is_missing and context is not None:
            self.reset(context)

    def _checked(self, context: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Return the file's own context. Where it holds the encoder's inputs, they are encoded."""
        if (encoder := self._fixed.encoder) is not None and is_for_encoder(encoder, context):
            inputs, own = checked_inputs(encoder, context), {value.name for value in encoder.model.inputs}
            try:
                results = encoder.run(inputs, self._encode)
            except EvaluationError as error:
                blame_machine(self._backend, str(error))
                raise UsageError(f"The encoder does not run on these inputs: {error}") from error
            others = {name: array for name, array in context.items() if name not in own}
            seen = shown_states(encoder, inputs, results)
            context = {**context_from(encoder, self._fixed, results[0], seen), **others}
        return checked_context(self._fixed, context, self.batch_size)

    @property
    def provider(self) -> str:
        """The execution provider that runs the file."""
        return self._backend.name

    def _load(self, choice: Choice) -> Choice:
        fixed, backend = self._fixed, choice.backend
        self._backend = backend
        if fixed.encoder is not None:
            self._encode = SharedEncoder(fixed.encoder, backend, self._threads)
        try:
            if backend.is_host and fixed.precision in backend.missing_types:
                engine = open_engine(fixed, None, self._threads)
            else:
                require_support(backend, fixed)
                engine = open_engine(fixed, backend, self._threads, joins=True)
            self._history = History(fixed, engine, backend, self.capacity, self.batch_size, self._context)
            # A device loads some libraries only in its first call, and `auto` can still choose the CPU.
            if not backend.is_host and self._context is not None:
                self._history.warm_up()
        except EvaluationError as error:
            blame_machine(backend, str(error))
            advice = "Check it with `onnx-cachefix verify`" if backend.is_host else "Try --provider cpu"
            raise CannotVerifyError(
                f"'{fixed.model.path}' does not load on {backend.name}: {error}. {advice}."
            ) from error
        return choice

    @property
    def position(self) -> int:
        """The number of tokens in the conversation, each one that `generate` has yielded among them."""
        with self._turns.lock:
            return self._history.end

    @position.setter
    def position(self, position: int) -> None:
        self.rewind(position)

    @property
    def tokens(self) -> list[int]:
        """The token ids in the first row of the conversation."""
        with self._turns.lock:
            return self._history.tokens

    def fork(self) -> "Decoder":
        """Return a conversation that goes on from this one on the same weights. Another thread may use it."""
        with self._turns.lock:
            other = copy.copy(self)
            other._turns, other._history = Turns("Decoder"), self._history.fork()
            return other

    def reset(self, context: Mapping[str, ArrayLike] | None = None) -> None:
        """Forget the conversation. A `context` takes the place of the last one."""
        with self._turns.changing():
            if context is not None:
                self._context = self._checked(context)
            self._turns.end()
            self._history.clear(self._context)

    def rewind(self, position: int) -> None:
        """Forget all but the first `position` tokens. State that cannot go back is fed those again, when next used."""
        with self._turns.changing():
            position = whole_number(position, "The position to go back to", least=0, most=self.position)
            if not self._fixed.can_go_back and position % (size := self._fixed.call_size):
                raise UsageError(
                    f"This file takes {size} tokens in each call and has state that padding would change, "
                    f"so it rewinds only to a multiple of {size}."
                )
            self._turns.end()
            self._history.rewind(position)

    def feed(
        self, tokens: ArrayLike, *, positions: ArrayLike | None = None, all_logits: bool = False
    ) -> NDArray[np.float32]:
        """Append `tokens`, of shape [batch_size, n], and return the next logits: [batch_size, vocabulary].

        With `all_logits`, return those after each token: [batch_size, n, vocabulary].
        A file that takes embeddings is given those, or ids if its graph of embeddings came along.
        `positions` are for one that takes them apart from its slots.
        Codebooks and frames, and all their logits, have the file's own layout. The next logits lack the tokens' axis.
        """
        fixed = self._fixed
        if fixed.picks_its_token:
            raise UsageError("This file returns a token and no logits. Use Decoder.generate.")
        if all_logits and fixed.call_size > 1 and not fixed.has_each_token:
            raise UsageError(
                f"This file takes {fixed.sequence_length} tokens in each call and returns the last logits only, "
                "so it has no all_logits."
            )
        with self._turns.changing():
            logits = self._advance(tokens, positions, each_token=all_logits).astype(np.float32)
        return fixed.layout_of(fixed.results[0]).array_in_file(logits) if all_logits else logits

    def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        stop: int | Collection[int] = (),
        speculate: bool | None = None,
        **settings: Unpack[Settings],
    ) -> Generator[int, None, None]:
        """Append `prompt` at once, and return an iterator over the tokens that follow: by default the likeliest.

        Each token joins the conversation as it is yielded. One in `stop` ends the iterator, and does neither.
        The iterator cannot go on after another call has changed the conversation.
        """
        sampling = Sampling.of(settings, self._checkpoint)
        count, stops = self._checked_limits(max_new_tokens, stop, sampling)
        if speculate:
            require_drafting(self._fixed, self.batch_size)
        drafts = self._drafts_by_default and not sampling.temperature if speculate is None else speculate
        with self._turns.changing():
            if tokens := token_list(prompt, "The prompt"):
                by_row = np.broadcast_to(tokens, (self.batch_size, len(tokens)))
                self._advance(self._fixed.layout_of(self._fixed.tokens).array_in_file(by_row))
            if not self.position:
                raise UsageError("There is no token to go on from. Give a prompt that is not empty.")
            drafter = Drafter(self._least_chance, stops) if drafts else None
            steps = self._history.continuation(count, stops, sampling, drafter)
            return self._turns.begin(Turn(steps, self._turns.lock))

    def generate_batch(
        self,
        prompts: Iterable[Sequence[int]],
        max_new_tokens: int,
        *,
        stop: int | Collection[int] = (),
        **settings: Unpack[Settings],
    ) -> list[list[int]]:
        """Return, for each prompt, what `generate` yields from it alone. The prompts share calls where they can.

        The conversation takes no part, and stays as it is.
        """
        sampling = Sampling.of(settings, self._checkpoint)
        count, stops = self._checked_limits(max_new_tokens, stop, sampling)
        given = checked_prompts(self._fixed, prompts, self.capacity, min(count, 1) if stops else count)
        with self._turns.lock:
            return self._answer_each(given, count, stops, sampling)

    def _answer_each(self, given: list[list[int]], count: int, stops: set[int], sampling: Sampling) -> list[list[int]]:
        fixed, context = self._fixed, self._required_context()
        answers: list[list[int]] = [[] for _ in given]
        if not (given and count):
            return answers
        keeps_rows = differs_by_row(fixed, context)
        if keeps_rows and len(given) != self.batch_size:
            raise UsageError(f"The context has {self.batch_size} rows that differ, so give one prompt for each.")
        lengths = [len(prompt) for prompt in given]
        for group in [list(range(len(given)))] if keeps_rows else grouped(fixed, lengths, count, self.batch_size):
            rows = fixed.batch_size or len(group)
            feeder = self._history.take_over(rows, context if keeps_rows else context_for(fixed, context, rows))
            found = answer_together(feeder, [given[index] for index in group], count, stops, sampling)
            for index, answer in zip(group, found, strict=True):
                answers[index] = answer
        return answers

    def _checked_limits(self, max_new_tokens: object, stop: object, sampling: Sampling) -> tuple[int, set[int]]:
        """Return how many tokens to generate and which end an answer, if this file can generate so."""
        require_generating(self._fixed, needs_logits=sampling.needs_logits)
        return whole_number(max_new_tokens, "max_new_tokens", least=0), set(token_list(stop, "`stop`"))

    def _required_context(self) -> dict[str, Array]:
        if self._context is None:
            name = self._fixed.encoder.data.name if self._fixed.encoder else self._fixed.needed_context[0].name
            raise UsageError(f"This file needs a context. Pass context={{'{name}': ...}} to Decoder or to reset.")
        return self._context

    def _checkpoint(self) -> Configuration:
        if not (self._path.is_dir() and (files := hub.fetch(str(self._path), hub.CONFIG_FILES))):
            raise UsageError("Only a folder has its checkpoint's sampling settings. Pass them, or use a Chat.")
        return Configuration(files)

    @cached_property
    def _least_chance(self) -> float:
        return least_chance(self._fixed)

    @cached_property
    def _drafts_by_default(self) -> bool:
        return self.batch_size == 1 and not drafting_obstacle(self._fixed, 1) and drafts_are_harmless(self._fixed)

    def _advance(self, tokens: ArrayLike, positions: ArrayLike | None = None, *, each_token: bool = False) -> Array:
        """Append `tokens`, all or none of them, and return the first output for each row's last one, or for each."""
        fixed = self._fixed
        given = checked_tokens(fixed, tokens, self.batch_size).copy()
        own = None if positions is None else checked_positions(fixed, positions, given.shape[:2]).copy()
        self._required_context()
        padded_count(fixed, self.position, given.shape[1], self.capacity)
        self._turns.end()
        return self._history.extend(given, own, each_token=each_token)
