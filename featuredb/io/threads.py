"""The `threads=` budget: how many cores some work may keep busy."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from .._arrays import whole_number
from . import cgroups
from .native import ffi, lib
from .workers import PendingCall, Workers

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 1024
_WAITING_READERS = 2  # beside those that compute, about so many wait for the disk


def _slurm_ranks() -> int:
    """The tasks of this step on this host, from a list such as "4(x2),3". Zero outside srun."""
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, hosts in listed for _ in range(int(hosts or 1))]
    host = os.environ.get("SLURM_NODEID", "")
    return counts[int(host)] if host.isdecimal() and int(host) < len(counts) else max(counts, default=0)


def local_ranks() -> int:
    """How many processes of one job may be on this host."""
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    if told.isdecimal() and int(told):
        return int(told)
    distributed = sys.modules.get("torch.distributed")
    is_distributed = distributed and distributed.is_available() and distributed.is_initialized()
    world_size = distributed.get_world_size() if distributed and is_distributed else 1
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    ranks_per_task = max(1, world_size // int(tasks)) if tasks.isdecimal() and int(tasks) else 1
    return _slurm_ranks() * ranks_per_task or world_size


def _allowed_cpus(process: int = 0) -> set[int]:
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or the process has ended
        return os.sched_getaffinity(process)
    return set(range(os.cpu_count() or 1))


def default_threads() -> int:
    """This rank's share of what affinity and the quota allow. A launcher may have given each rank cores of its own, so
    the cores that are shared out are the launcher's."""
    allowed = _allowed_cpus()
    ranks = local_ranks()
    shared = len(allowed | _allowed_cpus(os.getppid())) if ranks > 1 else len(allowed)
    return max(1, min(len(allowed), math.ceil(min(shared, cgroups.cpu_quota())) // ranks))


class Threads:
    """All pipelines that are given the same one share its cores."""

    def __init__(self, count: Any = None) -> None:
        self._given = count
        self.count = default_threads() if count is None else min(whole_number(count, "threads", 1), _MAX_THREADS)
        self._cores: Any = None
        self._cores_process = 0

    def __reduce__(self) -> tuple:
        return Threads, (self._given,)

    @staticmethod
    def of(given: Any) -> Threads:
        return given if isinstance(given, Threads) else Threads(given)

    @property
    def readers(self) -> int:
        """How many threads keep the cores busy if they also wait for the disk."""
        return self.count + _WAITING_READERS

    @property
    def cores(self) -> Any:
        """fdb_cores; or NULL where affinity is as strict. A forked child has its own, none of them in use."""
        if self.count >= len(_allowed_cpus()):
            return ffi.NULL
        process = os.getpid()
        if self._cores_process != process:
            created = lib.fdb_cores_create(self.count)
            if created == ffi.NULL:
                raise MemoryError("cannot allocate a limit on threads")
            self._cores = ffi.gc(created, lib.fdb_cores_destroy)
            self._cores_process = process
        return self._cores


def in_parallel(function: Callable[[T], R], items: Iterable[T], count: int) -> Iterator[R]:
    """`map`, with `count` items in hand at once. NumPy and the native loops release the interpreter's lock."""
    if count == 1:
        yield from map(function, items)
        return
    pool = Workers(count)
    try:
        pending: collections.deque[PendingCall[R]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.stop(must_wait=False)


def made_ahead(items: Iterator[T]) -> Iterator[T]:
    """`items`, with the next one made on another thread while this one is used."""
    end: Any = object()
    pool = Workers(1)
    try:
        pending = pool.submit(next, items, end)
        while True:
            item = pending.result()
            if item is end:
                return
            pending = pool.submit(next, items, end)
            yield item
    finally:
        pool.stop()
