"""A conversation's tokens, kept so that they can be fed again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_cachefix.graph.tensors import Array


@dataclass(frozen=True)
class Span:
    """Tokens that joined the conversation together, from the position `start`."""

    start: int
    tokens: Array
    own_positions: Array | None = None

    @property
    def end(self) -> int:
        return self.start + int(self.tokens.shape[1])

    def passes(self, switch: int | None) -> bool:
        """Whether it makes the text longer than `switch`."""
        return switch is not None and self.start <= switch < self.end

    @property
    def is_one_id(self) -> bool:
        """Whether it is one row's one token, whose position is its slot."""
        return self.own_positions is None and self.tokens.shape == (1, 1)

    def followed_by(self, tokens: Array) -> "Span":
        """Return the next span. Positions that differ from the slots count on from the last one's largest part."""
        if self.own_positions is None:
            return Span(self.end, tokens)
        last = self.own_positions[..., -1:].max(axis=0, keepdims=True)
        return Span(self.end, tokens, last + 1 + np.arange(tokens.shape[1]))

    def extended(self, tokens: Array) -> "Span":
        """Return this span and the next as one."""
        later, own = self.followed_by(tokens).own_positions, self.own_positions
        if own is not None and later is not None:
            own = np.concatenate([own, np.broadcast_to(later, (len(own), *later.shape[1:]))], axis=-1)
        return Span(self.start, np.concatenate([self.tokens, tokens], axis=1), own)

    def between(self, start: int, end: int) -> "Span":
        part, own = slice(max(0, start - self.start), end - self.start), self.own_positions
        return Span(max(start, self.start), self.tokens[:, part], None if own is None else own[..., part])


class Text:
    """One row's ids as an array, to which a token is appended without copying the rest."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = self._room = np.array(tokens, np.int64)

    def append(self, token: int) -> None:
        length = len(self.tokens)
        if length == len(self._room):
            self._room = np.pad(self._room, (0, length + 1))
        self._room[length] = token
        self.tokens = self._room[: length + 1]


def joined_from(spans: Sequence[Span], start: int, switch: int | None) -> Iterator[Span]:
    """Yield all from the position `start`, with neighbours joined, so that an answer goes in as a prompt does.

    What ended before a `switch` is not joined to what ends past it, since that would change its angles.
    """
    first = len(spans)
    while first and spans[first - 1].end > start:
        first -= 1
    runs: list[list[Span]] = []
    for span in spans[first:]:
        last = runs[-1][-1] if runs else None
        is_counted = last and last.own_positions is None and span.own_positions is None
        is_alike = last and last.tokens.ndim == span.tokens.ndim  # ids do not join embeddings
        if not (is_counted and is_alike) or span.passes(switch):
            runs.append([])
        runs[-1].append(span.between(start, span.end))
    for run in runs:
        yield Span(run[0].start, np.concatenate([span.tokens for span in run], axis=1), run[0].own_positions)
