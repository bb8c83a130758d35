"""Locks between threads and processes, all by flock, which the kernel releases when a process dies."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ..errors import LockedError
from ..io import fs

# Held across fork, so that a child never inherits an open LMDB environment or an unlisted lock.
fork_guard = threading.RLock()
_held: dict[int, tuple[int, int, int] | None] = {}  # descriptor -> (thread, device, inode) once a writer has it


def _after_fork_in_child() -> None:
    for fd in _held:  # the child's copies would keep a dead parent's locks alive
        os.close(fd)
    _held.clear()
    fork_guard.release()


os.register_at_fork(before=fork_guard.acquire, after_in_parent=fork_guard.release, after_in_child=_after_fork_in_child)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    owner = os.getpid()
    with fork_guard, fs.errors(f"lock {path}"):
        fd = fs.open_read(path)
        _held[fd] = None
    try:
        yield fd
    finally:
        if os.getpid() == owner:
            with fork_guard:
                del _held[fd]
                fcntl.flock(fd, fcntl.LOCK_UN)  # a subprocess may hold a copy until its exec
                os.close(fd)


@contextlib.contextmanager
def locked(path: Path, *, exclusive: bool) -> Iterator[None]:
    """For short waits."""
    with _opened(path) as fd:
        with fs.errors(f"lock {path}"):
            fcntl.flock(fd, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def try_exclusive(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def refuse_nested_writer(path: Path) -> tuple[int, int, int]:
    """Raises if this thread is already the writer, since waiting for itself would never end."""
    with fs.errors(f"lock {path}"):
        info = os.stat(path)
    identity = (threading.get_ident(), info.st_dev, info.st_ino)
    if identity in list(_held.values()):
        raise LockedError(f"this thread is already writing to {path.parent}; leave its `with db.write()` block first")
    return identity


@contextlib.contextmanager
def writer(path: Path, timeout: float | None = None) -> Iterator[None]:
    """Waits for the one writer's lock: up to `timeout` seconds, or for ever."""
    identity, start = refuse_nested_writer(path), time.monotonic()
    with _opened(path) as fd:
        with fs.errors(f"lock {path}"):
            while not try_exclusive(fd):
                if timeout is not None and time.monotonic() - start >= timeout:
                    raise LockedError(f"another writer holds {path.parent}; gave up after {timeout:g} s")
                time.sleep(0.01)
        _held[fd] = identity
        yield
