"""Native readers: making them, and keeping idle ones for the next caller."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import StorageError
from .native import ffi, lib

_KINDS = {"io_uring": lib.FDB_IO_URING, "pread": lib.FDB_IO_PREAD, "mmap": lib.FDB_IO_MMAP}
_IDLE_READERS = 8  # of each kind
_idle: dict[str, collections.deque] = {io: collections.deque(maxlen=_IDLE_READERS) for io in _KINDS}


def _drop_idle() -> None:
    for idle in _idle.values():
        idle.clear()


# A ring that two processes share gives one of them the other's completions.
os.register_at_fork(after_in_child=_drop_idle)


def ring_refusal(code: int) -> str:
    return f"io_uring is refused: {os.strerror(code)} ({errno.errorcode.get(code, code)})"


class Reader:
    """A native reader, for one thread at a time."""

    def __init__(self, io: str) -> None:
        created = ffi.new("fdb_reader **")
        status = lib.fdb_reader_create(_KINDS[io], created)
        if status == -errno.ENOMEM and io != "io_uring":
            raise MemoryError(f"cannot allocate the {io} reader")
        if status:
            raise StorageError(-status, f"cannot start the {io} reader: {os.strerror(-status)}")
        self.native = ffi.gc(created[0], lib.fdb_reader_destroy)
        self._io = io
        self._process = os.getpid()

    @classmethod
    def take(cls, io: str) -> Reader:
        try:
            return _idle[io].pop()
        except IndexError:
            return cls(io)

    def give_back(self) -> None:
        if self._process == os.getpid():
            _idle[self._io].append(self)


@dataclass
class Backend:
    """How some files are read. With `may_fall_back`, pread stands in for a ring that cannot be made."""

    io: str
    reason: str | None = None
    """Why io_uring or O_DIRECT was refused."""
    may_fall_back: bool = False

    def readers(self, count: int) -> list[Reader]:
        """At least one. Kernels up to 5.11 charge rings to the locked-memory limit, which may allow only a few."""
        found: list[Reader] = []
        try:
            while len(found) < count:
                found.append(Reader.take(self.io))
        except StorageError as error:
            if self.io == "io_uring" and self.may_fall_back:
                self.reason = f"{ring_refusal(error.errno or errno.EIO)} for further rings, so some reads use pread"
                found += [Reader.take("pread") for _ in range(count - len(found))]
            if not found:
                raise
        return found

    @contextlib.contextmanager
    def reader(self) -> Iterator[Any]:
        (reader,) = self.readers(1)
        yield reader.native
        reader.give_back()
