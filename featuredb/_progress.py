"""Progress bars for long steps."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def tracked(items: Iterable[T], label: str, show: bool | None = None, total: int | None = None) -> Iterable[T]:
    """`items`, with a bar on stderr. With `show=None` it appears only on a terminal, and after a second."""
    if show is False or (show is None and not (sys.stderr and sys.stderr.isatty())):
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, leave=False, delay=0 if show else 1, unit="")
