"""Cut tokens into the calls that a file takes, and grow a free cache as they fill it."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from onnx_cachefix.errors import UsageError, brief
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.arguments import (
    padded_count,
)
from onnx_cachefix.run.backends import Backend
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.choice import blame_machine
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import Engine
from onnx_cachefix.run.pair import pair_calls
from onnx_cachefix.step.inputs import Placement

# A prompt goes in this many tokens at a time, over all rows. Scores and logits take memory for each token of a call.
CHUNK_TOKENS = 128
# A free cache grows by whole pages of this many slots, and at least by this factor, since growing copies it.
PAGE_SLOTS, GROWTH = 128, 1.25


class _Tail:
    """What was fed to the slots of the last call that fits. A call that would pass the end is made on those instead."""

    def __init__(self, fixed: Bundle, capacity: int, rows: int) -> None:
        size = fixed.call_size
        self._first = capacity - size
        self._tokens = np.zeros((rows, size, *fixed.token_shape), np.int64 if fixed.takes_tokens else np.float64)
        self._positions = np.zeros((max(fixed.position_parts), rows, size), np.int64)

    def keep(self, tokens: Array, slots: Array, own: Array | None) -> None:
        """Record the part of a call that lies in the tail."""
        places = slots - self._first
        rows, columns = np.nonzero((places >= 0) & (places < self._tokens.shape[1]))
        self._tokens[rows, places[rows, columns]] = tokens[rows, columns]
        self._positions[:, rows, places[rows, columns]] = _positions(slots, own)[:, rows, columns]

    def moved_back(self, tokens: Array, slots: Array, own: Array | None) -> tuple[Array, Array, Array]:
        """Return a call that was kept, with each row that passes the end begun so much earlier that it fits."""
        excess = np.maximum(slots[:, :1] - self._first, 0)
        fitting = excess[:, 0] == 0
        moved, positions = self._tokens.copy(), self._positions.copy()
        moved[fitting], positions[:, fitting] = tokens[fitting], _positions(slots, own)[:, fitting]
        return moved, slots - excess, positions


def _positions(slots: Array, own: Array | None) -> Array:
    return slots[None] if own is None else own


def _padded(array: Array, size: int, axis: int) -> Array:
    missing = size - array.shape[axis]
    return np.pad(array, [(0, missing * (each == axis)) for each in range(array.ndim)]) if missing else array


class Feeder:
    """Starts from empty states, which take the place of those that the engine held."""

    def __init__(
        self,
        fixed: Bundle,
        engine: Engine,
        backend: Backend,
        capacity: int,
        rows: int,
        context: Mapping[str, Array] | None,
    ) -> None:
        self.fixed, self.rows, self._backend, self._capacity = fixed, rows, backend, capacity
        length = fixed.cache_length or self._room_for(fixed.call_size)
        with self._running():
            self.conversation = Conversation(fixed, engine, rows, length, context=context)
            self._tail = _Tail(fixed, capacity, rows) if fixed.call_size > 1 else None

    def run(self, tokens: Array, start: int | Array, own: Array | None = None, *, each_token: bool = False) -> Array:
        """Return the first output for the last token, [rows, width], or for each token, [rows, tokens, width].

        `start` is the first slot, or each row's. `own` are positions that differ from the slots.
        """
        with self._running():
            tokens = self.conversation.as_data(tokens)
        count, starts = tokens.shape[1], np.broadcast_to(start, self.rows)[:, None]
        outputs, first = [], 0
        for given, size in self._calls(starts + np.arange(count), own, each_token):
            part, slots = slice(first, first + given), starts + first + np.arange(size)
            own_part = None if own is None else _padded(own[..., part], size, axis=2)
            output = self._fitted_call(_padded(tokens[:, part], size, axis=1), slots, own_part)
            outputs += [output[:, :given]] if each_token else []
            first += given
        return np.concatenate(outputs, axis=1) if each_token else output[:, given - size - 1].copy()

    def step(self, tokens: Array, slot: int) -> Array:
        """Return the first output for each of one row's few ids. Most files need none of `run`'s planning for that."""
        end = slot + tokens.shape[1]
        if self._tail is not None or end > min(self._capacity, self.conversation.length):
            return self.run(tokens, slot) if tokens.size == 1 else self.run(tokens, slot, each_token=True)[0]
        outputs: Array = self._call(tokens, np.arange(slot, end)[None], None)[0]
        return outputs

    def _calls(self, slots: Array, own: Array | None, each_token: bool) -> list[tuple[int, int]]:
        """Return for each call how many of the tokens it is given, and how many it takes with its padding."""
        fixed, start, count = self.fixed, int(slots[:, 0].max()), slots.shape[1]
        padded = padded_count(fixed, start, count, self._capacity)
        if fixed.prefill:
            return pair_calls(fixed, count, self._capacity - start, each_token=each_token)
        chunk, least = self._chunk_size(count, start > 0, each_token), self._inseparable(_positions(slots, own))
        if least > 1 and self._goes_token_by_token(start > 0, each_token):
            raise UsageError(
                f"These tokens pass position {fixed.metadata.switch_length}, which changes the angles of their "
                "whole call, and this file would take them one by one. Use one row, and no all_logits."
            )
        ends = pairwise([0, *range(max(chunk, least), padded, chunk), padded])
        return [(min(stop, count) - first, stop - first) for first, stop in ends]

    def fork(self) -> "Feeder":
        other = copy.copy(self)
        with self._running():
            other.conversation, other._tail = self.conversation.fork(), copy.deepcopy(self._tail)
        return other

    def go_back(self, position: int) -> None:
        with self._running():
            self.conversation.go_back(position)

    def _inseparable(self, positions: Array) -> int:
        """Return how many tokens the first call needs, to choose its angles as a call of them all would."""
        switch = self.fixed.metadata.switch_length
        return 1 + int((positions.max(axis=(0, 1)) >= switch).argmax()) if switch else 1

    def _goes_token_by_token(self, has_past: bool, each_token: bool) -> bool:
        fixed = self.fixed
        return (each_token and not fixed.has_each_token) or (
            has_past and self.rows > 1 and not fixed.takes_batched_chunks
        )

    def _chunk_size(self, count: int, has_past: bool, each_token: bool) -> int:
        """Return the most tokens of a row that one call takes, out of `count`."""
        fixed = self.fixed
        if self._goes_token_by_token(has_past, each_token):
            return 1
        if self.rows > 1 and not fixed.takes_batched_chunks:
            return count
        return fixed.sequence_length or max(1, CHUNK_TOKENS // self.rows)

    def _fitted_call(self, tokens: Array, slots: Array, own: Array | None) -> Array:
        """Make one call, whose padding may pass the cache's end."""
        if self._tail is not None:
            self._tail.keep(tokens, slots, own)
        if self._tail is None or slots.max() < self._capacity:
            return self._call(tokens, slots, own)
        tokens, earlier, own = self._tail.moved_back(tokens, slots, own)
        columns = np.minimum(slots - earlier[:, :1], slots.shape[1] - 1)
        output: Array = self._call(tokens, earlier, own)[np.arange(self.rows)[:, None], columns]
        return output

    def _call(self, tokens: Array, slots: Array, own: Array | None) -> Array:
        conversation, end = self.conversation, max(slots[:, -1].tolist()) + 1
        with self._running():
            if end > conversation.length and self.fixed.in_place:
                conversation.lengthen(self._room_for(max(end, GROWTH * conversation.length)))
            given = {}
            if own is not None:
                placement = replace(Placement.of(slots, 0), positions=own)
                given = {each.name: each.control(placement) for each in self.fixed.taking(slots.shape[1]).own_positions}
            output = conversation.feed(tokens, slots, given=given)[0]
        if output.ndim > 3 and math.prod(output.shape[2:-1]) > 1:  # logits for each codebook
            return output
        return output.reshape(self.rows, -1, 1 if self.fixed.picks_its_token else output.shape[-1])

    def _room_for(self, positions: float) -> int:
        return min(self._capacity, PAGE_SLOTS * math.ceil(positions / PAGE_SLOTS))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except EvaluationError as error:
            blame_machine(self._backend, str(error))
            raise UsageError(f"The model does not run on these tokens: {error}") from error
        except MemoryError as error:
            raise UsageError(f"Memory ran out ({brief(error)}). Use fewer rows or a shorter cache.") from error
