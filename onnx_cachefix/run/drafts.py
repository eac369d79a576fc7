"""Guess the next tokens from the text so far, so that one call can confirm several."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.nodes import kind, upstream
from onnx_cachefix.graph.tensors import FLOAT, HALF, Array
from onnx_cachefix.run.backends import MIXTURES
from onnx_cachefix.run.bundle import Bundle

PACKED = {ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT4, ir.DataType.UINT4}
# How many of the text's last tokens are looked up, how many places that they are found at vote, and a draft's limit.
LOOKED_UP, ORIGINS, LONGEST_DRAFT = 32, 16, 31
# What came before one token that differs still counts, this much for each token and at most as one.
ACROSS_AN_EDIT = 0.25
# After a match of this length, the text goes on in the same way about half the time.
EVEN_ODDS = 2.2
# The least chance at which a token is worth what it adds to a call: about a tenth of a step where reading the weights
# sets the pace, and about a third where they are quantised, or where each token reads its own experts.
CHEAP, DEAR = 0.12, 0.35


class Origin(NamedTuple):
    """A place in the text that the next token may be copied from, and how long a match leads up to it."""

    place: int
    match: float


class Guess(NamedTuple):
    token: int
    # That it comes true, if those before it do.
    chance: float


def origins(text: Array) -> list[Origin]:
    """Return the places whose past is most like the end of `text`. That may differ in one token, even the last."""
    is_origin = text[:-1] == text[-1:]
    is_origin[1:] |= text[:-2] == text[-2:-1]
    places, back = np.flatnonzero(is_origin) + 1, np.arange(1, min(LOOKED_UP, len(text)) + 1)
    before = places[:, None] - back
    is_equal = (text[before] == text[-back]) & (before >= 0)
    edits = np.cumsum(~is_equal, axis=1)
    matches = (edits == 0).sum(axis=1) + np.minimum(ACROSS_AN_EDIT * (is_equal & (edits == 1)).sum(axis=1), 1)
    best = np.argsort(matches, kind="stable")[::-1][:ORIGINS]  # of equals, the latest first
    return list(map(Origin, places[best].tolist(), matches[best].tolist()))


def guesses(text: Array) -> Iterator[Guess]:
    """Yield the tokens that may follow `text`, without end. The origins vote on each, and those that lose drop out."""
    left, guessed = origins(text), list[int]()
    while left:
        # An origin that reaches the text's end goes on into the guesses, as a text that repeats itself does.
        offers = [int(text[place]) if place < len(text) else guessed[place - len(text)] for place, _ in left]
        votes = dict.fromkeys(offers, 0.0)
        for token, origin in zip(offers, left, strict=True):
            votes[token] += origin.match**3
        guessed.append(winner := max(votes, key=votes.__getitem__))
        left = [origin for token, origin in zip(offers, left, strict=True) if token == winner]
        yield Guess(winner, votes[winner] / sum(votes.values()) * left[0].match / (left[0].match + EVEN_ODDS))
        left = [Origin(place + 1, match + 1) for place, match in left]


class Drafter:
    """Drafts for one answer. It grows cautious where fewer guesses come true than should, as under a penalty."""

    def __init__(self, least_chance: float, stops: Collection[int] = ()) -> None:
        self._least_chance, self._stops = least_chance, stops
        # How many guesses came true, and how many should have. They start level, so that one miss changes little.
        self._hits = self._expected = 4.0
        self._open: list[Guess] = []

    def draft(self, text: Array, most: int) -> list[int]:
        """Return up to `most` tokens that are likely enough to follow `text`."""
        draft, chance, self._open = list[int](), min(1.0, self._hits / self._expected), []
        for guess in islice(guesses(text), min(most, LONGEST_DRAFT)):
            # The one that is too unlikely is judged as well, or else caution could never end.
            self._open.append(guess)
            # Nothing follows a stop token, so it is never run.
            if (chance := chance * guess.chance) < self._least_chance or guess.token in self._stops:
                break
            draft.append(guess.token)
        return draft

    def observe(self, token: int) -> None:
        """Learn which token came next."""
        if self._open:
            guess = self._open.pop(0)
            self._expected += guess.chance
            if guess.token == token:
                self._hits += 1
            else:
                self._open = []


def least_chance(fixed: Bundle) -> float:
    """Return how likely a token must be to be drafted. No clock is read, so that equal runs make equal calls."""
    routes = any(kind(node) in ("TopK", *MIXTURES) for node in upstream(fixed.model.outputs))
    return DEAR if routes or _is_quantised(fixed) else CHEAP


def drafting_obstacle(fixed: Bundle, rows: int) -> str | None:
    """Return why a draft cannot be checked in one call and then taken back, if it cannot."""
    reasons = {
        "has state that cannot go back": not fixed.can_go_back,
        "takes a fixed number of tokens in each call": fixed.sequence_length is not None,
        "returns the last logits only": not fixed.has_each_token,
        "takes one token at a time for several rows": rows > 1 and not fixed.takes_batched_chunks,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def drafts_are_harmless(fixed: Bundle) -> bool:
    """Whether going back is free, and a longer call's logits are those of single steps but for float32's rounding."""
    is_wide = fixed.precision == FLOAT and not any(tensor.dtype in HALF for tensor in fixed.weights())
    return fixed.in_place and is_wide and not _is_quantised(fixed)


def _is_quantised(fixed: Bundle) -> bool:
    has_integers = any(tensor.dtype in PACKED for tensor in fixed.weights())
    return has_integers or any("Quantize" in kind(node) for node in upstream(fixed.model.outputs))


def require_drafting(fixed: Bundle, rows: int) -> None:
    if obstacle := drafting_obstacle(fixed, rows):
        raise UsageError(f"This file {obstacle}, so it cannot speculate. Leave that setting out.")
