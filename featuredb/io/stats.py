"""I/O counters."""

from __future__ import annotations

import collections
import os
import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """What one handle has done in this process, as of the moment it was asked."""

    io: str
    """The back end in use: "io_uring", "pread" or "mmap"."""
    io_reason: str | None = None
    """Why io_uring or O_DIRECT is not in use, if either was refused."""
    rows: int = 0
    cache_hits: int = 0
    bytes_read: int = 0
    """Bytes asked of the disk; with mmap, bytes copied from the map."""
    requests: int = 0


@dataclass(frozen=True)
class PlanStats(Stats):
    stall_seconds: float = 0.0
    """Time that the training loop spent waiting for batches."""
    warmup_bytes: int = 0
    """Bytes read to fill the hot cache, which `bytes_read` leaves out."""


@dataclass(frozen=True)
class StreamStats(PlanStats):
    bytes_written: int = 0
    """Bytes written to scratch."""
    scratch_bytes: int = 0
    """The most scratch that was held at once."""
    renewals: int = 0
    """How often the hot rows were replaced by those that are asked for more."""


_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


class Counters:
    """Named sums that many threads may add to."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = collections.defaultdict(int)

    def add(self, **amounts: float) -> None:
        with _lock:
            for name in amounts:
                self._sums[name] += amounts[name]

    def read(self) -> dict:
        with _lock:
            return dict(self._sums)
