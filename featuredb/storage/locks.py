"""Locks between threads and processes, all by flock, which the kernel releases when a process dies.

Each is on a regular file, since NFS carries no other to its hosts.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import LockedError
from ..io import fs

_POLL_SECONDS = 0.01


class _WriterIdentity(NamedTuple):
    """A thread, and the folder that it writes to."""

    thread: int
    device: int
    inode: int


# Held across fork, so that a child never inherits an open LMDB environment or an unlisted lock.
fork_guard = threading.RLock()
_held: dict[int, _WriterIdentity | None] = {}  # by descriptor; None unless a writer has it


def _after_fork_in_child() -> None:
    for fd in _held:  # the child's copies would keep a dead parent's locks alive
        os.close(fd)
    _held.clear()
    fork_guard.release()


os.register_at_fork(before=fork_guard.acquire, after_in_parent=fork_guard.release, after_in_child=_after_fork_in_child)


def unlock(fd: int) -> None:
    """Closing is not enough: a child may hold a copy of the descriptor."""
    with contextlib.suppress(OSError):  # where there are no locks, taking one has said so
        fcntl.flock(fd, fcntl.LOCK_UN)


@contextlib.contextmanager
def opened(path: Path, opener: Callable[[Path], int]) -> Iterator[int]:
    """A descriptor to lock, which no forked child keeps."""
    process = os.getpid()
    with fork_guard, fs.errors(f"lock {path}"):
        fd = opener(path)
        _held[fd] = None
    try:
        yield fd
    finally:
        if os.getpid() == process:
            with fork_guard:
                del _held[fd]
                unlock(fd)
                os.close(fd)


@contextlib.contextmanager
def locked(file: Path, *, exclusive: bool) -> Iterator[None]:
    """For short waits. A file that is not there has no readers."""
    if not os.path.exists(file):
        yield
        return
    with opened(file, fs.open_to_lock if exclusive else fs.open_read) as fd:
        with fs.errors(f"lock {file}"):
            fcntl.flock(fd, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def try_exclusive(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def refuse_nested_writer(path: Path) -> _WriterIdentity:
    """Raises if this thread is already the writer, since waiting for itself would never end."""
    with fs.errors(f"lock {path}"):
        info = os.stat(path)
    identity = _WriterIdentity(threading.get_ident(), info.st_dev, info.st_ino)
    if identity in list(_held.values()):
        raise LockedError(f"this thread is already writing to {path.parent}; leave its `with db.write()` block first")
    return identity


@contextlib.contextmanager
def writer(folder: Path, file: Path, timeout: float | None = None, *, create: bool = False) -> Iterator[int]:
    """Waits for the one writer's lock, up to `timeout` seconds or for ever, and gives the descriptor of `file`,
    which bears it. `folder` tells one store from another."""
    identity = refuse_nested_writer(folder)
    start = time.monotonic()
    with opened(file, lambda path: fs.open_to_lock(path, create)) as fd:
        with fs.errors(f"lock {folder.parent}"):
            while not try_exclusive(fd):
                if timeout is not None and time.monotonic() - start >= timeout:
                    raise LockedError(f"another writer holds {folder.parent}; gave up after {timeout:g} s")
                time.sleep(_POLL_SECONDS)
        _held[fd] = identity
        yield fd
