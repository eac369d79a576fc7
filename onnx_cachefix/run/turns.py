"""Let the callers of one conversation take turns, from whatever threads they come."""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from onnx_cachefix.errors import UsageError

Item = TypeVar("Item")
Begun = TypeVar("Begun", bound="Turn[Any]")


class Turn(Generator[Item, None, Any]):
    """An answer that is made as it is read. Each step holds the conversation's lock."""

    def __init__(self, steps: Generator[Item, None, None], lock: threading.RLock) -> None:
        self._steps, self._lock, self._complaint = steps, lock, ""
        self.reader = threading.current_thread()

    @property
    def is_open(self) -> bool:
        return inspect.getgeneratorstate(self._steps) != inspect.GEN_CLOSED

    def send(self, value: None) -> Item:
        with self._lock:
            if self._complaint:
                raise UsageError(self._complaint)
            self.reader = threading.current_thread()
            return self._steps.send(value)

    def throw(self, *error: Any) -> Item:
        with self._lock:
            return self._steps.throw(*error)

    def cut_off(self, complaint: str) -> None:
        """End the answer. Reading on then raises the complaint, so that a part is not taken for the whole."""
        self._complaint = complaint
        self._steps.close()


class Turns:
    """One call runs at a time, and only the latest answer goes on."""

    def __init__(self, owner: str) -> None:
        self.lock, self._owner = threading.RLock(), owner
        # Weak, so that an answer which was dropped holds nobody up.
        self._latest: weakref.ref[Turn[Any]] | None = None

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Wait for the call that is running. An answer that another thread reads may never end, so that is refused."""
        with self.lock:
            turn = self._open_turn()
            if turn and turn.reader is not threading.current_thread() and turn.reader.is_alive():
                raise UsageError(
                    f"This {self._owner} is answering another thread. Hold a lock until each answer has ended or been "
                    f"closed, or give each thread its own {self._owner}."
                )
            yield

    def begin(self, turn: Begun) -> Begun:
        self.end()
        self._latest = weakref.ref(turn)
        return turn

    def end(self, *, quietly: bool = False) -> None:
        """Cut off the answer that is open. It ends `quietly` only if its own reader has moved on."""
        if turn := self._open_turn():
            complaint = f"A later call has changed this {self._owner}'s conversation, so this answer cannot go on."
            turn.cut_off("" if quietly and turn.reader is threading.current_thread() else complaint)

    def _open_turn(self) -> Turn[Any] | None:
        turn = self._latest() if self._latest else None
        return turn if turn and turn.is_open else None
