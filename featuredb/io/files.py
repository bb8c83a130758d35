"""Open, checksummed files, and the errors that native code reports about them."""

from __future__ import annotations

import errno
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CorruptionError, StorageError
from .native import PAGE_BYTES, ffi, lib, page_ceil, pointer


def hash_pages(pages: np.ndarray, seed: int) -> np.ndarray:
    """The checksum of each page of `pages`, the first under `seed` and each next one under one more."""
    sums = np.empty(pages.nbytes // PAGE_BYTES, np.uint64)
    lib.fdb_hash_pages(pointer(pages), len(sums), seed, pointer(sums, "uint64_t"))
    return sums


def first_mismatch(pages: np.ndarray, file_id: int, offset: int, sums: np.ndarray) -> int | None:
    """The number of the first bad page of those read from `offset`, whose checksums begin `sums`."""
    found = hash_pages(pages, file_id + offset // PAGE_BYTES)
    if found.tobytes() == sums[: len(found)].tobytes():
        return None
    return offset // PAGE_BYTES + int(np.argmax(found != sums[: len(found)]))


def map_file(fd: int, nbytes: int, resident: bool) -> np.ndarray:
    """The file's bytes, read-only, mapped for as long as any view lives. It holds no descriptor."""
    if not nbytes:
        return np.frombuffer(b"", np.uint8)
    address = ffi.new("void **")
    status = lib.fdb_map(fd, nbytes, resident, address)
    if status:
        raise OSError(-status, os.strerror(-status))
    owner = ffi.gc(address[0], lambda start: lib.fdb_unmap(start, nbytes))
    return np.frombuffer(memoryview(ffi.buffer(owner, nbytes)).toreadonly(), np.uint8)


class Descriptor:
    """A file descriptor that closes when it is dropped."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.close = weakref.finalize(self, os.close, fd)
        self.close.atexit = False


class CheckedFile:
    """A file with its page checksums. `pin` is whatever must stay open to keep gc away from it."""

    def __init__(
        self, file_id: int, nbytes: int, path: Path, data: Descriptor, sums_path: Path, sums: np.ndarray, pin: object
    ) -> None:
        assert len(sums) == page_ceil(nbytes) // PAGE_BYTES * 8
        self.id = file_id
        self.nbytes = nbytes
        self.path = path
        self.data = data
        self.sums_path = sums_path
        self.attached = path.parent != sums_path.parent
        self._pin = pin
        self._checked = np.zeros(len(sums) // 8 // 64 + 1, np.uint64)
        self.mapping: np.ndarray | None = None
        self.struct = ffi.new("fdb_file *", {"fd": data.fd, "id": file_id, "nbytes": nbytes})
        self.struct.checked = pointer(self._checked, "uint64_t")
        self.set_sums(sums.view(np.uint64))

    def set_sums(self, sums: np.ndarray) -> None:
        native = ffi.cast("uint64_t *", pointer(sums))
        self.sums = sums
        self.struct.sums = native

    def map(self, resident: bool) -> None:
        """Call before the file is shared between threads."""
        self.mapping = map_file(self.data.fd, self.nbytes, resident)
        self.struct.map = pointer(self.mapping)

    def damage(self, page: int, symptom: str) -> CorruptionError:
        cause = "; the file has changed since it was attached" if self.attached else ""
        return CorruptionError(f"page {page} of {self.path} {symptom}{cause}", str(self.path), page)

    def mismatch(self, page: int) -> CorruptionError:
        return self.damage(page, f"does not match its checksum in {self.sums_path.name}")

    def failure(self, page: int, code: int) -> StorageError:
        return StorageError(code, f"cannot read page {page} of {self.path}: {os.strerror(code)}")

    def damage_at(self, address: int) -> CorruptionError | None:
        """The error for a fault at `address`, if that lies in one of this file's maps."""
        for path, mapping in ((self.path, self.mapping), (self.sums_path, self.sums)):
            if mapping is not None and 0 <= address - mapping.ctypes.data < page_ceil(mapping.nbytes):
                page = (address - mapping.ctypes.data) // PAGE_BYTES
                message = f"page {page} of {path} cannot be read: the file was cut short, or the disk failed"
                return CorruptionError(message, str(path), page)
        return None


def native_error(status: int, fault: Any, files: Iterable[CheckedFile]) -> Exception:
    """The exception for a status other than FDB_BAD_ID."""
    if status == -errno.ENOMEM:
        return MemoryError("featuredb could not allocate memory for a read")
    for file in files:
        if status == lib.FDB_UNMAPPED:
            error = file.damage_at(fault.value)
            if error:
                return error
        elif file.id == fault.file:
            if status == lib.FDB_CORRUPT:
                return file.mismatch(fault.page)
            if status == lib.FDB_TRUNCATED:
                return file.damage(fault.page, "is missing: the file was cut short")
            return file.failure(fault.page, -status)
    if status == lib.FDB_UNMAPPED:
        return StorageError(errno.EFAULT, "the memory of `ids` or `out` is mapped from a file that cannot be used")
    return StorageError(-status, f"cannot read: {os.strerror(-status)}")
