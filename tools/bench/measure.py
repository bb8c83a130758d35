"""Taking one measurement, in a process of its own, so that its memory and I/O are its alone."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Row = dict[str, Any]

_START_METHOD = "spawn"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _counter(file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def _readings() -> dict[str, float]:
    moved = {"bytes_read": _counter("io", "read_bytes"), "bytes_written": _counter("io", "write_bytes")}
    workers = os.times()  # they count once they have ended
    return moved | {"cpu_seconds": time.process_time() + workers.children_user + workers.children_system}


def resident_bytes() -> int:
    return 1024 * _counter("status", "VmRSS")


class Meter:
    """Sums what happens inside `running`."""

    def __init__(self) -> None:
        self.seconds, self._totals = 0.0, dict.fromkeys(_readings(), 0.0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before, started = _readings(), time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started
        self._totals = {key: self._totals[key] + now - before[key] for key, now in _readings().items()}

    def result(self, share: float = 1.0) -> dict[str, float]:
        """Scaled to the whole, if only that `share` of the work was done."""
        totals = {key: total / share for key, total in {"seconds": self.seconds, **self._totals}.items()}
        return totals | {"peak_rss_bytes": 1024 * _counter("status", "VmHWM"), "share_measured": share}


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the kernel, by thresholds that move with what was freed before. So, untuned,
    each batch and each of a model's temporaries may be faulted in anew."""
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


def apart(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context(_START_METHOD)) as pool:
        return pool.submit(function, *arguments).result()


def drain(items: Iterable[Any]) -> None:
    for _ in items:
        pass


def in_turn(cases: dict[str, Callable[[], Any]], baseline: str, bare: Callable[[], Any], rounds: int) -> list[Row]:
    """Each round runs all of them, in the opposite order to the round before. The first only warms."""
    contenders = [(baseline, bare), *cases.items()]
    seconds: dict[str, list[float]] = {name: [] for name, _ in contenders}
    for _ in range(1 + rounds):
        for name, work in contenders:
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)
        contenders.reverse()
    return [
        {
            "case": name,
            "seconds": statistics.median(seconds[name][1:]),
            "baseline": baseline,
            "ratio": statistics.median(np.divide(seconds[name], seconds[baseline])[1:].tolist()),
        }
        for name in cases
    ]
