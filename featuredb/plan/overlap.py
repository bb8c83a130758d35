"""Using a second core while planning. NumPy and the native loops release the interpreter's lock."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 2  # each holds a range's arrays, which build_memory must cover


def mapped(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map`, a few items at a time."""
    if len(items) <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(_THREADS, "featuredb-plan") as pool:
        pending: collections.deque[Future[R]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def ahead(items: Iterator[T]) -> Iterator[T]:
    """`items`, with the next one made while this one is used."""
    end: Any = object()
    with ThreadPoolExecutor(1, "featuredb-plan") as pool:
        pending = pool.submit(next, items, end)
        while (item := pending.result()) is not end:
            pending = pool.submit(next, items, end)
            yield item
