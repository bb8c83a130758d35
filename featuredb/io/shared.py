"""Memory that the processes of one user on one host share by name.

It is a sealed memfd: unlike a file in /dev/shm it has no size limit of its own, and it cannot outlive its users. A
process looks for one among the descriptors in /proc. A lock file, which exists only while it is held, makes the
others wait for the one that fills it.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from .files import Descriptor, map_file


@contextlib.contextmanager
def _locked(name: str) -> Iterator[None]:
    path = Path(tempfile.gettempdir()) / f"{name}-{os.getuid()}"
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
            if os.fstat(file.fileno()).st_uid != os.getuid():
                raise PermissionError(f"{path} is another user's")
            fcntl.lockf(file, fcntl.LOCK_EX)  # unlike flock, a forked child does not inherit it
            if not os.fstat(file.fileno()).st_nlink:  # its last holder removed it while we waited
                continue
            try:
                yield
                return
            finally:
                path.unlink(missing_ok=True)


def _descriptors() -> Iterator[str]:
    """Those of this user's processes."""
    for process in filter(str.isdigit, os.listdir("/proc")):
        folder = f"/proc/{process}/fd"
        with contextlib.suppress(OSError):  # it has ended
            if os.stat(folder).st_uid == os.getuid():
                yield from [f"{folder}/{fd}" for fd in os.listdir(folder)]


def _join(holder: str, name: str, nbytes: int, access: int) -> Descriptor | None:
    with contextlib.suppress(OSError):  # that process has ended, or let go
        label = f"/memfd:{name} (deleted)"
        if os.readlink(holder) == label:
            memory = Descriptor(os.open(holder, access))
            sealed = fcntl.fcntl(memory.fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SEAL
            if sealed and os.readlink(f"/proc/self/fd/{memory.fd}") == label and os.fstat(memory.fd).st_size == nbytes:
                return memory
    return None


def _create(name: str, nbytes: int, fill: Callable[[np.ndarray], None] | None) -> Descriptor:
    memory = Descriptor(os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
    os.ftruncate(memory.fd, nbytes)
    if fill:
        fill(np.frombuffer(mmap.mmap(memory.fd, nbytes), np.uint8))
    fcntl.fcntl(memory.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return memory


def shared_bytes(name: str, nbytes: int, fill: Callable[[np.ndarray], None] | None) -> np.ndarray | None:
    """The memory called `name`; the first process to ask fills it, and it is then read-only. Without `fill` it starts
    as zeros, and all may write to it. None where memory cannot be shared."""
    if not nbytes or not hasattr(os, "memfd_create") or not os.path.isdir("/proc/self/fd"):
        return None
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_locked(name))
        except OSError:
            return None
        joined = (_join(holder, name, nbytes, os.O_RDONLY if fill else os.O_RDWR) for holder in _descriptors())
        memory = next(filter(None, joined), None) or _create(name, nbytes, fill)
    if not fill:
        return np.frombuffer(mmap.mmap(memory.fd, nbytes), np.uint8)  # which keeps a descriptor of its own
    mapping = map_file(memory.fd, nbytes, resident=True)
    weakref.finalize(mapping, lambda: memory.close()).atexit = False
    return mapping
