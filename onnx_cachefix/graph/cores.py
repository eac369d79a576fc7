"""Spread numpy's work on the blocks of a weight over the cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# Each thread holds a block, and they take turns at the interpreter between numpy's calls.
THREADS = min(4, os.cpu_count() or 1)


def on_cores(function: Callable[[Item], Result], items: Iterable[Item], most: int | None = None) -> Iterator[Result]:
    """Yield the results in order, from `most` threads. Unlike an executor's `map`, this reads few items ahead."""
    threads = THREADS if most is None else max(1, min(THREADS, most))
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))  # numpy keeps its errstate there
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
