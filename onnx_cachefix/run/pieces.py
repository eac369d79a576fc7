"""Turn an answer's tokens into pieces of text as they come, at a cost that does not grow with the answer."""

from collections.abc import Callable, Iterable, Iterator, Sequence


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


class StopStrings:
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
