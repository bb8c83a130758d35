"""Reads, described in Python and done in one native call: at once, or ahead of time by a pipeline."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import out_of_range
from ..errors import StorageError
from .files import CheckedFile, native_error
from .native import ffi, lib, pointer
from .source import Source
from .stats import Counters

_KINDS = {"io_uring": lib.FDB_IO_URING, "pread": lib.FDB_IO_PREAD, "mmap": lib.FDB_IO_MMAP}
_POLL_MS = 50  # how long Ctrl-C may go unnoticed


class Range(NamedTuple):
    """Fill `out` from `offset`. With a `width`, the file holds integers that wide, and `out` is int64."""

    file: CheckedFile
    offset: int
    out: np.ndarray
    width: int = 0


class Take(NamedTuple):
    """Copy `rows` of the source to `out`, as fdb_take in csrc/fdb.h."""

    source: Source
    rows: np.ndarray
    out: np.ndarray | None
    window: np.ndarray | None = None


class Job:
    """Keeps alive everything that the native job points at."""

    def __init__(self, ranges: Sequence[Range] = (), takes: Sequence[Take] = (), fills_window: bool = False) -> None:
        self._ranges, self._takes = ranges, takes
        self._arrays = (
            ffi.new("fdb_range[]", [self._range_fields(*item) for item in ranges]),
            ffi.new("fdb_take[]", [self._take_fields(*item) for item in takes]),
        )
        self.struct = ffi.new("fdb_job *", (self._arrays[0], len(ranges), self._arrays[1], len(takes), fills_window))

    @staticmethod
    def _range_fields(file: CheckedFile, offset: int, out: np.ndarray, width: int) -> tuple:
        assert not width or out.dtype == np.int64
        return file.struct, offset, out.size * width if width else out.nbytes, width, pointer(out)

    @staticmethod
    def _take_fields(source: Source, rows: np.ndarray, out: np.ndarray | None, window: np.ndarray | None) -> tuple:
        assert out is None or out.nbytes == rows.size * source.row_bytes
        held = (ffi.NULL, 0) if window is None else (pointer(window), window.nbytes // max(source.row_bytes, 1))
        return source.struct, pointer(rows, "int64_t"), rows.size, ffi.NULL if out is None else pointer(out), *held

    def finish(self, counters: Counters | None) -> None:
        """Adds what the job did to `counters`, and raises if it failed."""
        status, fault, done = self.struct.status, self.struct.fault, self.struct.counters
        if counters is not None:
            counters.add(rows=done.rows, cache_hits=done.cache_hits, bytes_read=done.bytes_read, requests=done.requests)
        if status == lib.FDB_BAD_ID:
            source = next(take.source for take in self._takes if not 0 <= fault.value < take.source.row_count)
            raise out_of_range(fault.value, source.row_count, source.label)
        if status:
            files = [item.file for item in self._ranges] + [file for take in self._takes for file in take.source.files]
            raise native_error(status, fault, files)

    def run(self, io: str, counters: Counters | None = None) -> None:
        with borrowed_reader(io) as reader:
            lib.fdb_run(reader, self.struct)
        self.finish(counters)


_idle_readers: dict[str, collections.deque] = {io: collections.deque(maxlen=8) for io in _KINDS}


def drop_readers() -> None:
    for idle in _idle_readers.values():
        idle.clear()


# A ring that two processes share gives one of them the other's completions.
os.register_at_fork(after_in_child=drop_readers)


def _refused(io: str, status: int) -> StorageError:
    return StorageError(-status, f"cannot start the {io} reader: {os.strerror(-status)}")


def _create(io: str, call: Any, *arguments: Any) -> None:
    status = call(_KINDS[io], *arguments)
    if io == "io_uring" and status in (-errno.ENOMEM, -errno.EMFILE) and _idle_readers[io]:
        drop_readers()  # rings count against the locked-memory limit
        status = call(_KINDS[io], *arguments)
    if status:
        raise _refused(io, status)


@contextlib.contextmanager
def borrowed_reader(io: str) -> Iterator[Any]:
    """A native reader for this thread alone."""
    try:
        reader = _idle_readers[io].pop()
    except IndexError:
        created = ffi.new("fdb_reader **")
        _create(io, lib.fdb_reader_create, created)
        reader = ffi.gc(created[0], lib.fdb_reader_destroy)
    yield reader
    _idle_readers[io].append(reader)


def predict(source: Source, rows: np.ndarray) -> tuple[int, int]:
    """The (bytes, requests) that taking `rows` would read."""
    counters = ffi.new("fdb_counters *")
    with borrowed_reader("mmap") as reader:
        status = lib.fdb_predict(reader, source.struct, pointer(rows, "int64_t"), len(rows), counters)
    if status:
        raise native_error(status, None, ())
    return counters.bytes_read, counters.requests


def _stop(pipeline: Any, jobs: collections.deque[Job]) -> None:
    lib.fdb_pipeline_destroy(pipeline)
    jobs.clear()  # only now is nothing writing to their memory


class Pipeline:
    """Runs up to `capacity` jobs in the background. Dropping it stops them."""

    def __init__(self, io: str, threads: int, capacity: int) -> None:
        created = ffi.new("fdb_pipeline **")
        _create(io, lib.fdb_pipeline_create, threads, capacity, created)
        self._native = created[0]
        self._jobs: collections.deque[Job] = collections.deque()
        self.close = weakref.finalize(self, _stop, self._native, self._jobs)
        self.close.atexit = False  # a daemon thread may still be waiting on it

    def push(self, job: Job) -> None:
        assert self.close.alive
        self._jobs.append(job)
        status = lib.fdb_pipeline_push(self._native, job.struct)
        assert not status

    def pop(self, counters: Counters) -> None:
        """Waits for the oldest job, and raises if it failed."""
        assert self.close.alive
        while lib.fdb_pipeline_pop(self._native, _POLL_MS) == -errno.ETIMEDOUT:
            pass
        self._jobs.popleft().finish(counters)
