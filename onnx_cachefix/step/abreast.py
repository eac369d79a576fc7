"""Advance several iterators side by side, each in one thread at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import TypeVar

Item = TypeVar("Item")


def abreast(iterators: Sequence[Iterator[Item]], width: int) -> list[list[Item]]:
    """Return the items of each iterator, none of which may be None. At most `width` iterators are under way at once.

    A task is one item, so a failure or an interrupt waits for no more than that.
    """
    if width < 2:
        return list(map(list, iterators))
    items: list[list[Item]] = [[] for _ in iterators]
    waiting = iter(range(width, len(iterators)))
    with ThreadPoolExecutor(width) as pool:

        def advance(index: int) -> Future[Item | None]:
            return pool.submit(copy_context().run, lambda: next(iterators[index], None))

        running = {advance(index): index for index in range(min(width, len(iterators)))}
        while running:
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                index = running.pop(done)
                if (item := done.result()) is not None:
                    items[index].append(item)
                elif (index := next(waiting, -1)) < 0:
                    continue
                running[advance(index)] = index
    return items
