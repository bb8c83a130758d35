"""Folders for what a process derives from a store for a while. `gc` removes those whose process has died."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from ..io import fs
from ..io.files import Descriptor
from . import blobs, locks

_LOCK_ENDING = ".lock"  # of the file beside each folder, which its process keeps locked
_POLL_SECONDS = 0.02
_INCOMING = "tmp-pull"
INCOMING_NAMES = frozenset({_INCOMING, _INCOMING + _LOCK_ENDING})


def _homes(root: Path) -> list[tuple[Path, str]]:
    """Where they lie, and how their names begin: in the store, or apart for a user who may not write to it."""
    return [(root, "tmp-"), (Path(tempfile.gettempdir()), f"featuredb-{xxhash.xxh3_64_hexdigest(bytes(root))}-")]


def _remove(lock: Path) -> int:
    folder = lock.with_suffix("")
    nbytes = sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())
    if folder.exists():
        shutil.rmtree(folder)
    lock.unlink(missing_ok=True)
    return nbytes


@contextlib.contextmanager
def folder(root: Path) -> Iterator[Path]:
    inside, apart = _homes(root)
    home, prefix = inside if os.access(root, os.W_OK) else apart
    with fs.errors(f"make a temporary folder in {home}"):
        while True:
            fd, name = tempfile.mkstemp(_LOCK_ENDING, prefix, home)
            file = Descriptor(fd)
            lock = Path(name)
            if blobs.hold(fd):  # or else gc took it in the instant before the lock
                break
        made = lock.with_suffix("")
        made.mkdir(0o700)
    if home == root:  # so that whoever may run gc there can remove it
        fs.take_mode(lock, root)
        fs.take_mode(made, root, is_folder=True)
    process = os.getpid()
    try:
        yield made
    finally:
        if os.getpid() == process:
            with fs.errors(f"remove {made}"):
                _remove(lock)
            file.close()


@contextlib.contextmanager
def incoming(root: Path, make_root: Callable[[], None]) -> Iterator[Path]:
    """Waits until no other pull runs, and gives the path of the folder for its downloads. Whatever the caller leaves
    there stays for the next pull, or for gc."""
    made = root / _INCOMING
    lock = made.with_suffix(_LOCK_ENDING)

    def open_lock(path: Path) -> int:
        while True:
            try:
                return fs.open_to_lock(path, create=True)
            except FileNotFoundError:  # again if a first pull that failed has taken it away
                make_root()

    while True:
        with locks.opened(lock, open_lock) as fd:
            with fs.errors(f"lock {lock}"):
                fs.take_mode(fd, root)
                while not locks.try_exclusive(fd):
                    time.sleep(_POLL_SECONDS)
                if not os.fstat(fd).st_nlink:  # whoever had it before has removed it
                    continue
            try:
                yield made
            finally:
                with contextlib.suppress(OSError):
                    if not made.exists():
                        fs.remove(lock)
            return


def remove_abandoned(root: Path) -> int:
    """Returns the bytes freed. Apart from the store, only this user's own are touched."""
    freed = 0
    for home, prefix in _homes(root):
        for lock in home.glob(f"{prefix}*{_LOCK_ENDING}"):
            with fs.errors(f"remove {lock.with_suffix('')}"), contextlib.suppress(FileNotFoundError):
                if home != root and lock.lstat().st_uid != os.getuid():
                    continue
                file = Descriptor(fs.open_to_lock(lock))
                try:
                    if locks.try_exclusive(file.fd) and os.fstat(file.fd).st_nlink:  # or else the name is another's now
                        freed += _remove(lock)
                finally:
                    locks.unlock(file.fd)
                    file.close()
    return freed
