"""Opening, pinning and deleting blobs.

Whoever reads or writes a blob holds a shared flock on it, and it is deleted only under an exclusive one.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from ..errors import CorruptionError
from ..io import fs
from ..io.files import CheckedFile, Descriptor, map_file
from ..io.native import PAGE_BYTES, page_ceil
from . import locks
from .records import Blob

SUM_BYTES = 8  # of one page's checksum
_NAME = re.compile(r"([0-9a-f]{16})\.(seg|sum)")


class MissingFileError(CorruptionError):
    """Damage, unless a later commit let gc take the file."""


def data_path(folder: Path, blob_id: int) -> Path:
    return folder / f"{blob_id:016x}.seg"


def sums_path(folder: Path, blob_id: int) -> Path:
    return folder / f"{blob_id:016x}.sum"


def hold(fd: int) -> bool:
    """Pins an open file until its descriptor closes. False if it was deleted first."""
    try:
        fcntl.flock(fd, fcntl.LOCK_SH)
        return os.fstat(fd).st_nlink > 0
    except OSError as error:
        if error.errno == errno.ESTALE:  # by another host
            return False
        raise


def as_pin(file: Descriptor) -> object:
    """Keeps a held file pinned for as long as the result lives. On Linux a map does that, with no descriptor."""
    if sys.platform != "linux":
        return file
    mapping = map_file(file.fd, 1, resident=False)
    file.close()
    return mapping


def _open_held(path: Path) -> Descriptor:
    with fs.errors(f"open {path}"):
        try:
            file = Descriptor(fs.open_read(path))
            if hold(file.fd):
                return file
        except FileNotFoundError:
            pass
    raise MissingFileError(f"{path} is missing", str(path))


def pin(folder: Path, blob: Blob) -> object:
    path = sums_path(folder, blob.id)
    with fs.errors(f"map {path}"):
        return as_pin(_open_held(path))


def _open_attached(folder: Path, blob: Blob) -> tuple[Path, Descriptor]:
    path = Path(str(blob.path))
    moved = Path(os.path.normpath(folder.parent / (blob.relative_path or path)))
    with fs.errors(f"open the attached file {path}"):
        for candidate in (path, moved):
            if candidate.exists():
                return candidate, Descriptor(fs.open_read(candidate))
    raise CorruptionError(f"the attached file {path} is gone; put it back, or attach it where it is now", str(path))


def _check_size(path: Path, file: Descriptor, nbytes: int, cause: str = "") -> None:
    info = os.fstat(file.fd)
    if info.st_size != nbytes or not stat.S_ISREG(info.st_mode):
        page = min(info.st_size, nbytes) // PAGE_BYTES
        message = f"{path} has {info.st_size:,} bytes, not {nbytes:,}: it differs from page {page}{cause}"
        raise CorruptionError(message, str(path), page)


def open_blob(folder: Path, blob: Blob) -> CheckedFile:
    """The blob, pinned for as long as the result lives."""
    sums_at = sums_path(folder, blob.id)
    sums_bytes = page_ceil(blob.nbytes) // PAGE_BYTES * SUM_BYTES
    if blob.path:
        sums = _open_held(sums_at)
        path, data = _open_attached(folder, blob)
        _check_size(path, data, blob.nbytes, "; the file has changed since it was attached")
    else:
        path = data_path(folder, blob.id)
        data = _open_held(path)
        sums = _open_held(sums_at)
        _check_size(path, data, blob.file_bytes)
    _check_size(sums_at, sums, sums_bytes)
    with fs.errors(f"map {sums_at}"):
        mapped = map_file(sums.fd, sums_bytes, resident=True)
    return CheckedFile(blob.id, blob.file_bytes, path, data, sums_at, mapped, sums if blob.path else None)


def is_pinned(folder: Path, blob: Blob) -> bool:
    path = sums_path(folder, blob.id)
    with fs.errors(f"lock {path}"):
        try:
            file = Descriptor(fs.open_to_lock(path))
        except FileNotFoundError:
            return False
        try:
            return not locks.try_exclusive(file.fd)
        finally:
            locks.unlock(file.fd)
            file.close()


def ids_on_disk(folder: Path) -> set[int]:
    return {int(match[1], 16) for match in map(_NAME.fullmatch, os.listdir(folder)) if match}


def delete_unpinned(folder: Path, blob_ids: Iterable[int]) -> int:
    """Deletes those of the blobs that nobody holds, and returns the bytes freed."""
    freed = 0
    for blob_id in sorted(blob_ids):
        files = {}
        for path in (data_path(folder, blob_id), sums_path(folder, blob_id)):
            try:
                files[path] = Descriptor(fs.open_to_lock(path))
            except FileNotFoundError:
                continue
        try:
            if all(locks.try_exclusive(file.fd) for file in files.values()):
                for path, file in files.items():
                    freed += os.fstat(file.fd).st_size
                    fs.remove(path)
        finally:
            for file in files.values():
                locks.unlock(file.fd)
                file.close()
    return freed
