"""Reading ahead. Native threads do the work; the caller's thread only describes it and collects the batches."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ..errors import InvalidInputError
from ..io.jobs import Job, Pipeline
from ..io.readers import Backend
from ..io.stats import Counters
from ..io.threads import Threads
from .batch import Batch
from .device import DeviceTier, Sending

MAX_CHORES = 8
"""The most steps without batches that are unfinished at once."""

Self = TypeVar("Self", bound="Batches")


@dataclass
class Step:
    """A job that reads `count` batches, or a chore that only prepares for later ones."""

    job: Job
    after: int = 0
    """It starts once every step up to this number has ended."""
    count: int = 0
    batches: Callable[[], Iterable[Batch]] = tuple
    """Called once the job has ended."""
    sending: Sending | None = None
    """Its batches, if they are on their way to a device already."""
    number: int = 0
    """From 1. It is known once the next step has been asked for."""


class _Prefetcher:
    def __init__(self, steps: Iterator[Step | None], pipeline: Pipeline, counters: Counters) -> None:
        self._steps = steps
        self._pipeline = pipeline
        self._counters = counters
        self.pending: collections.deque[Step] = collections.deque()
        self._chores: collections.deque[Step] = collections.deque()
        self._is_paused = False
        self.ahead = 0
        """The batches of the pending steps."""
        self.failure: Exception | None = None
        """It is raised after the batches that came before it."""

    def _retire_chores(self) -> None:
        while self._chores and self._pipeline.has_ended(self._chores[0].job):
            job = self._chores.popleft().job
            job.count(self._counters)
            try:
                if job.struct.status != -errno.ECANCELED:
                    job.check()
            except Exception as error:
                self._chores.clear()
                self.failure = error

    def read_ahead(self, count: int, may_wait: bool) -> None:
        """Starts steps until `count` batches are on their way. Unless it `may_wait`, it does only what is quick."""
        chores = 0
        while self.ahead < count and (may_wait or (chores < 2 * MAX_CHORES and not self._is_paused)):
            if len(self._chores) == MAX_CHORES:
                self._retire_chores()
            if self.failure:
                return
            if len(self._chores) == MAX_CHORES:
                if not may_wait:
                    return
                self._pipeline.wait(self._chores[0].job)
                continue
            try:
                step = next(self._steps)
            except StopIteration:
                return
            except Exception as error:
                self.failure = error
                return
            self._is_paused = step is None
            if step is None:
                continue
            queue = self.pending if step.count else self._chores
            queue.append(step)
            self._pipeline.push(step.job, step.after)
            step.number = step.job.struct.number
            self.ahead += step.count
            chores += not step.count

    def collect(self) -> Step:
        step = self.pending.popleft()
        self.ahead -= step.count
        self._pipeline.wait(step.job)
        self._retire_chores()
        step.job.count(self._counters)
        if step.job.struct.status == -errno.ECANCELED and self.failure:
            raise self.failure
        step.job.check()
        return step

    def send_next(self, device: DeviceTier) -> None:
        """Starts the copies of the next step, if it has been read. A failure is met again in that step's turn."""
        step = self.pending[0] if self.pending else None
        if step and not step.sending and self._pipeline.has_ended(step.job) and not step.job.struct.status:
            with contextlib.suppress(Exception):
                step.sending = device.send(step.batches)


def prefetched(
    steps: Iterator[Step | None],
    backend: Backend,
    threads: Threads,
    prefetch: int,
    device: DeviceTier | None,
    counters: Counters,
) -> Generator[Batch | None, None, None]:
    """Yields None once the reads have started, then the batches. `steps` gives None before something slow, which
    then waits until the batches so far have been handed out."""
    pipeline = Pipeline(backend, threads.readers, threads)
    prefetcher = _Prefetcher(steps, pipeline, counters)
    try:
        prefetcher.read_ahead(prefetch, may_wait=False)
        yield None
        while True:
            if not prefetcher.pending:
                prefetcher.read_ahead(1, may_wait=True)
            if not prefetcher.pending:
                break
            step = prefetcher.collect()
            if device:
                step.sending = step.sending or device.send(step.batches)
            batches = step.sending.received() if step.sending else step.batches()
            for left, batch in zip(range(step.count, 0, -1), batches, strict=True):
                # By now the caller has let go of the step before. Python is slow while its caches are cold, as they
                # are after every batch, so several steps are started together.
                if left == 1 and prefetcher.ahead <= prefetch // 2:
                    prefetcher.read_ahead(prefetch, may_wait=False)
                if left == 1 and device:
                    prefetcher.send_next(device)
                yield batch
            del step, batches  # they refer to hot rows, which the next step may replace
        if prefetcher.failure:
            raise prefetcher.failure
    finally:
        pipeline.close()


class Batches:
    """An iterator that reads ahead. Reading stops when it ends, or is closed or dropped.

    It belongs to one thread at a time, in the process that made it.
    """

    def __init__(self, batches: Generator, counters: Counters) -> None:
        self._batches = batches
        self._counters = counters
        self._owner = os.getpid()

    def __iter__(self: Self) -> Self:
        return self

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:
            kind = type(self).__name__.lower()
            raise InvalidInputError(f"this {kind} was started in another process; start a new one in this one")

    def __next__(self) -> Batch:
        self._check_owner()
        started = time.perf_counter()
        batch = next(self._batches)
        self._counters.add(stall_seconds=time.perf_counter() - started)
        return batch

    def close(self) -> None:
        """Stop reading ahead."""
        self._batches.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
