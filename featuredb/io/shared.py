"""Read-only memory that the processes of one user on one host share by name.

It is a sealed memfd: unlike a file in /dev/shm it has no size limit of its own, and it cannot outlive its users.
A small locked file lists the descriptors that hold it, and the next process opens one of those through /proc.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .files import Descriptor, map_file

_MAX_HOLDERS = 256


def _folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"featuredb-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    if (info := folder.lstat()).st_uid != os.getuid() or info.st_mode & 0o077:
        raise PermissionError(f"{folder} is not this user's alone")
    return folder


def _join(holder: str, name: str, nbytes: int) -> Descriptor | None:
    with contextlib.suppress(OSError):  # that process has ended, or let go
        label = f"/memfd:{name} (deleted)"
        if os.readlink(holder) == label:
            memory = Descriptor(os.open(holder, os.O_RDONLY))
            sealed = fcntl.fcntl(memory.fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SEAL
            if sealed and os.readlink(f"/proc/self/fd/{memory.fd}") == label and os.fstat(memory.fd).st_size == nbytes:
                return memory
    return None


def _create(name: str, nbytes: int, fill: Callable[[np.ndarray], None]) -> Descriptor:
    memory = Descriptor(os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
    os.ftruncate(memory.fd, nbytes)
    fill(np.frombuffer(mmap.mmap(memory.fd, nbytes), np.uint8))
    fcntl.fcntl(memory.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return memory


def shared_bytes(name: str, nbytes: int, fill: Callable[[np.ndarray], None]) -> np.ndarray | None:
    """The memory called `name`; the first process to ask fills it. None where memory cannot be shared."""
    if not nbytes or not hasattr(os, "memfd_create"):
        return None
    try:
        listing = (_folder() / name).open("a+")
    except OSError:
        return None
    with listing:
        fcntl.lockf(listing, fcntl.LOCK_EX)  # unlike flock, a forked child does not inherit it
        listing.seek(0)
        holders = listing.read().split()[-_MAX_HOLDERS:]
        joined = (_join(holder, name, nbytes) for holder in reversed(holders))
        memory = next(filter(None, joined), None) or _create(name, nbytes, fill)
        with contextlib.suppress(OSError):  # a full temporary folder only stops the sharing
            os.ftruncate(listing.fileno(), 0)
            os.write(listing.fileno(), " ".join([*holders, f"/proc/{os.getpid()}/fd/{memory.fd}"]).encode())
    mapping = map_file(memory.fd, nbytes, resident=True)
    weakref.finalize(mapping, lambda: memory.close()).atexit = False
    return mapping
