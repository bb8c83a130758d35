"""Taking one measurement, in a process of its own, so that its memory and I/O are its alone."""

from __future__ import annotations

import contextlib
import multiprocessing
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def _counter(file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


class Meter:
    """Sums what happens inside `running`."""

    def __init__(self) -> None:
        self._totals = [0.0, 0.0, 0.0]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        read, cpu, wall = _counter("io", "read_bytes"), time.process_time(), time.perf_counter()
        yield
        spent = (time.perf_counter() - wall, time.process_time() - cpu, _counter("io", "read_bytes") - read)
        self._totals = [total + more for total, more in zip(self._totals, spent, strict=True)]

    @property
    def seconds(self) -> float:
        return self._totals[0]

    def result(self, share: float = 1.0) -> dict[str, float]:
        """Scaled to the whole, if only that `share` of the work was done."""
        totals = dict(zip(("seconds", "cpu_seconds", "bytes_read"), (t / share for t in self._totals), strict=True))
        return totals | {"peak_rss_bytes": 1024 * _counter("status", "VmHWM"), "share_measured": share}


def apart(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
