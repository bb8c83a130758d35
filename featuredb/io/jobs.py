"""Work that is described in Python and done in one native call: at once, or ahead of time by a pipeline."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._arrays import out_of_range
from ..errors import CorruptionError, InvalidInputError
from .files import native_error
from .native import ffi, lib, pointer
from .ops import Op, Take
from .readers import Backend, Reader
from .source import Source
from .stats import Counters
from .threads import Threads

_POLL_MS = 50  # how long Ctrl-C may go unnoticed
_THREAD_BYTES = 4 << 20  # starting a thread costs about as much as copying a tenth of this


class Job:
    """Operations that run in order. Adjacent reads are in flight together."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self._ops = list(ops)
        self._arrays = []
        kind: Any
        for kind, run in itertools.groupby(self._ops, type):
            items = list(map(kind.fields, run))
            self._arrays += [(kind.KIND, ffi.new(kind.CTYPE, items), len(items))]
        self._runs = ffi.new("fdb_ops[]", self._arrays)
        self.struct = ffi.new("fdb_job *", (self._runs, len(self._arrays)))

    def count(self, counters: Counters) -> None:
        done = self.struct.counters
        written = {"bytes_written": done.bytes_written} if done.bytes_written else {}
        counters.add(
            rows=done.rows, cache_hits=done.cache_hits, bytes_read=done.bytes_read, requests=done.requests, **written
        )

    def check(self) -> None:
        """Raises if the job failed."""
        status = self.struct.status
        fault = self.struct.fault
        if status == lib.FDB_BAD_ID:
            sources = (op.source for op in self._ops if isinstance(op, Take))
            source = next(source for source in sources if not 0 <= fault.value < source.row_count)
            raise out_of_range(fault.value, source.row_count, source.label)
        if status == lib.FDB_MALFORMED:
            labels = " or ".join(op.source.label for op in self._ops if isinstance(op, Take) and op.decoder)
            raise CorruptionError(f"{labels} has a row that cannot be decoded; put it again from its source")
        if status:
            for op in self._ops:
                op.explain(status, fault)
            raise native_error(status, fault, (file for op in self._ops for file in op.files()))

    def run(self, backend: Backend, counters: Counters | None = None, threads: Threads | None = None) -> None:
        workers = min(threads.count, 1 + sum(op.about_bytes() for op in self._ops) // _THREAD_BYTES) if threads else 1
        is_main = threading.current_thread() is threading.main_thread()
        if workers > 1 or (is_main and any(op.is_long() for op in self._ops)):
            # Python handles a signal only between native calls.
            with contextlib.closing(Pipeline(backend, workers, threads)) as pipeline:
                pipeline.push(self)
                pipeline.wait(self)
        else:
            with backend.reader() as reader:
                lib.fdb_run(reader, self.struct)
        if counters is not None:
            self.count(counters)
        self.check()


def predict(source: Source, rows: np.ndarray) -> tuple[int, int]:
    """The (bytes, requests) that taking `rows` would read."""
    counters = ffi.new("fdb_counters *")
    with Backend("mmap").reader() as reader:
        status = lib.fdb_predict(reader, source.struct, pointer(rows, "int64_t"), len(rows), counters)
    if status:
        raise native_error(status, None, ())
    return counters.bytes_read, counters.requests


def _stop(created: Any, readers: list[Reader], jobs: set[Job]) -> None:
    lib.fdb_pipeline_stop(created[0])
    jobs.clear()  # only now is nothing writing to their memory
    while readers:
        readers.pop().give_back()


class Pipeline:
    """Runs jobs in the background. They stop when it is closed or dropped, and before the interpreter, on its way
    out, frees the memory that they write to."""

    def __init__(self, backend: Backend, workers: int = 1, threads: Threads | None = None) -> None:
        """Of its `workers`, and those of other pipelines with the same `threads`, only so many compute at once."""
        readers = backend.readers(workers)
        cores = threads.cores if threads else ffi.NULL
        self._jobs: set[Job] = set()
        # Ctrl-C can come between any two statements, or cut a finalizer short. So the threads have an owner before
        # they start, which stops them without running any Python, and holds all that they use until then.
        destroy = functools.partial(lib.fdb_pipeline_destroy)
        vars(destroy)["used"] = readers, self._jobs, cores
        created = ffi.gc(ffi.new("fdb_pipeline **"), destroy)
        self._parts = created, readers, self._jobs
        self._finalizer = weakref.finalize(self, _stop, *self._parts)
        status = lib.fdb_pipeline_create([reader.native for reader in readers], len(readers), cores, created)
        if status:
            raise native_error(status, None, ())
        self._native = created[0]

    def close(self) -> None:
        _stop(*self._parts)  # directly, since a finalizer does nothing once the interpreter is shutting down
        self._finalizer.detach()

    def push(self, job: Job, after: int = 0) -> None:
        """Jobs are numbered from 1 as they are pushed. This one waits for all of those up to `after`."""
        self._jobs.add(job)
        job.struct.after = after
        lib.fdb_pipeline_push(self._native, job.struct)

    def has_ended(self, job: Job, timeout_ms: int = 0) -> bool:
        status = lib.fdb_pipeline_wait(self._native, job.struct, timeout_ms)
        if status == -errno.ECANCELED:
            raise InvalidInputError("reading has stopped, because the interpreter is shutting down")
        if not status:
            self._jobs.discard(job)
        return not status

    def wait(self, job: Job) -> None:
        while not self.has_ended(job, _POLL_MS):
            pass
