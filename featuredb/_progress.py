"""Progress bars for long steps."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_shown: ContextVar[bool | None] = ContextVar("shown", default=None)


@contextmanager
def bars(show: bool | None) -> Iterator[None]:
    """Sets the default of `tracked` in this thread, to reach steps behind calls that take no `progress`."""
    token = _shown.set(show)
    try:
        yield
    finally:
        _shown.reset(token)


def _weighed(items: Iterable[T], bar: Any, weight: Callable[[T], int]) -> Iterator[T]:
    with bar:
        for item in items:
            yield item
            bar.update(weight(item))


def tracked(
    items: Iterable[T],
    label: str,
    show: bool | None = None,
    total: int | None = None,
    weight: Callable[[T], int] | None = None,
) -> Iterable[T]:
    """`items`, with a bar on stderr that counts them, or their `weight`. With `show=None` it appears only on a
    terminal, and after a second."""
    show = _shown.get() if show is None else show
    if show is False or (show is None and not (sys.stderr and sys.stderr.isatty())):
        return items
    from tqdm import tqdm

    bar = tqdm(None if weight else items, desc=label, total=total, leave=False, delay=0 if show else 1, unit="")
    return _weighed(items, bar, weight) if weight else bar
