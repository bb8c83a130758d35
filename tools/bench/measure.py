"""Taking one measurement, in a process of its own, so that its memory and I/O are its alone."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")
Row = dict[str, Any]

_START_METHOD = "spawn"
_M_TRIM_THRESHOLD = -1  # these two are from malloc.h
_M_MMAP_MAX = -4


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
        self.seconds = 0.0
        self._totals = dict.fromkeys(_readings(), 0.0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before = _readings()
        started = time.perf_counter()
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


def summary(rounds: list[Row], baselines: dict[str, list[Row]], measure: str = "seconds") -> Row:
    """The medians of a contender's rounds, and of its `measure` over each baseline's in the same round.

    A mapping has no median, so it is the middle round's.
    """
    middle = sorted(rounds, key=lambda result: result[measure])[len(rounds) // 2]
    row = {
        key: value if isinstance(value, dict) else median(result[key] for result in rounds)
        for key, value in middle.items()
    }
    if "bytes_read" in row:
        row["bytes_read"] = max(rounds, key=lambda result: result["share_measured"])["bytes_read"]
    round_ratios = {
        name: [ours[measure] / theirs[measure] for ours, theirs in zip(rounds, others, strict=True)]
        for name, others in baselines.items()
    }
    ratios = {name: median(values) for name, values in round_ratios.items()}
    return row | {"ratios": ratios, "rounds": rounds, "round_ratios": round_ratios}


def add_ratio(row: Row, name: str, ratio: float) -> None:
    """One that was measured just once."""
    row["ratios"][name] = ratio
    row["round_ratios"][name] = [ratio]


def set_amplification(row: Row, cold_bytes: int) -> None:
    row["cold_bytes"] = cold_bytes
    row["amplification"] = row["bytes_read"] / cold_bytes if cold_bytes else None


def in_turn(cases: dict[str, Callable[[], Any]], baseline: str, bare: Callable[[], Any], rounds: int) -> list[Row]:
    """Each round runs all of them, in the opposite order to the round before. The first only warms."""
    contenders = [(baseline, bare), *cases.items()]
    results: dict[str, list[Row]] = {name: [] for name, _ in contenders}
    for number in range(1 + rounds):
        for name, work in contenders:
            started = time.perf_counter()
            work()
            if number:
                results[name].append({"seconds": time.perf_counter() - started})
        contenders.reverse()
    return [{"case": name, **summary(results[name], {baseline: results[baseline]})} for name in cases]
