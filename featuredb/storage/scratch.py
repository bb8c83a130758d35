"""Temporary space on disk. Every page is hashed before it is written, and checked when it is read."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import as_bytes
from .._sizes import format_size
from ..errors import CorruptionError, StorageError
from ..io import fs
from ..io.files import CheckedFile, Descriptor, first_mismatch, hash_pages
from ..io.native import PAGE_BYTES, page_ceil
from .blobs import SUM_BYTES
from .records import new_id

_IN_MEMORY_BYTES = 1 << 20
_STEP_BYTES = 256 << 10  # read, checked and copied while it is in the cache


class Scratch(CheckedFile):
    """A file with no name, which vanishes with its process. Its checksums, 8 bytes a page, stay in memory, so a write
    that the disk lost is caught too. It starts with `nbytes` reserved, for jobs to write to, or grows by `append`."""

    def __init__(self, folder: Path, nbytes: int = 0) -> None:
        self._label = f"the scratch file in {folder}"
        with fs.errors(f"create a scratch file of {format_size(nbytes)} in {folder}"):
            data = Descriptor(fs.create_temporary(folder))
            try:
                fs.allocate(data.fd, nbytes)
            except OSError:
                data.close()  # a traceback would keep what was allocated
                raise
        sums = np.zeros(nbytes // PAGE_BYTES * SUM_BYTES, np.uint8)
        super().__init__(new_id(), nbytes, folder, data, folder, sums, None)

    def append(self, pages: np.ndarray) -> None:
        """Not while a job uses the file."""
        first = self.nbytes // PAGE_BYTES
        last = (self.nbytes + pages.nbytes) // PAGE_BYTES
        if last > len(self.sums):
            self.set_sums(np.resize(self.sums, last + last // 4))
        self.sums[first:last] = hash_pages(pages, self.id + first)
        with fs.errors(f"write {self._label}"):
            fs.write(self.data.fd, pages, self.nbytes)
        self.nbytes = self.struct.nbytes = last * PAGE_BYTES

    def read(self, pages: np.ndarray, offset: int) -> None:
        with fs.errors(f"read {self._label}"):
            fs.read(self.data.fd, pages, offset)
        page = first_mismatch(pages, self.id, offset, self.sums[offset // PAGE_BYTES :])
        if page is not None:
            raise self.mismatch(page)

    def mismatch(self, page: int) -> CorruptionError:
        return self.damage(page, "does not hold what was written to it")

    def damage(self, page: int, symptom: str) -> CorruptionError:
        return CorruptionError(f"page {page} of {self._label} {symptom}", str(self.path), page)

    def failure(self, page: int, code: int) -> StorageError:
        cure = "; free some space, lower disk=, or name another folder" if code == errno.ENOSPC else ""
        return StorageError(code, f"cannot use page {page} of {self._label}: {os.strerror(code)}{cure}")


class SpooledArray(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Spool:
    """Bytes that are appended and read back. Beyond a little, whole pages go to scratch in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.nbytes = 0
        self._folder = folder
        self._tail = bytearray()
        self._file: Scratch | None = None

    def append(self, array: np.ndarray) -> int:
        """Returns the offset of its first byte."""
        data = as_bytes(array)
        offset = self.nbytes
        self.nbytes += len(data)
        head = -len(self._tail) % PAGE_BYTES  # what completes the tail's last page
        if self.nbytes > _IN_MEMORY_BYTES and len(data) >= head:
            self._file = self._file or Scratch(self._folder)
            whole = head + (len(data) - head) // PAGE_BYTES * PAGE_BYTES
            for pages in filter(len, (np.frombuffer(self._tail + data[:head].data, np.uint8), data[head:whole])):
                self._file.append(pages)
            self._tail = bytearray()
            data = data[whole:]
        self._tail += data.data
        return offset

    def keep(self, array: np.ndarray) -> SpooledArray:
        """As `append`, for an array that `fetch` is to give back whole."""
        return SpooledArray(self.append(array), array.shape, array.dtype)

    def fetch(self, kept: SpooledArray) -> np.ndarray:
        return self.read_into(np.empty(kept.shape, kept.dtype), kept.offset)

    def read_into(self, out: np.ndarray, offset: int) -> np.ndarray:
        rest = as_bytes(out)
        written = self.nbytes - len(self._tail)
        while self._file and len(rest) and offset < written:
            skew = offset % PAGE_BYTES
            count = min(len(rest), written - offset, _STEP_BYTES - skew)
            pages = np.empty(page_ceil(skew + count), np.uint8)
            self._file.read(pages, offset - skew)
            rest[:count] = pages[skew : skew + count]
            rest = rest[count:]
            offset += count
        if len(rest):
            rest[:] = np.frombuffer(self._tail, np.uint8, len(rest), offset - written)
        return out


class _BucketedChunk(NamedTuple):
    offset: int
    cuts: np.ndarray


class Buckets:
    """Values dealt into buckets, a chunk at a time. A bucket reads back in the order that it was dealt."""

    def __init__(self, folder: Path, dtype: Any, count: int) -> None:
        self.count = count
        self._dtype = np.dtype(dtype)
        self._spool = Spool(folder)
        self._chunks: list[_BucketedChunk] = []

    def add(self, values: np.ndarray, cuts: np.ndarray) -> None:
        """Bucket b gets values[cuts[b] : cuts[b + 1]]."""
        assert len(cuts) == self.count + 1
        offset = self._spool.append(values.astype(self._dtype, copy=False))
        self._chunks.append(_BucketedChunk(offset, cuts.astype(np.min_scalar_type(len(values)))))

    def cuts_of(self, bucket: int) -> np.ndarray:
        """Where each chunk's share begins in the bucket, and where the last ends."""
        return np.cumsum([0, *(int(chunk.cuts[bucket + 1]) - int(chunk.cuts[bucket]) for chunk in self._chunks)])

    def read(self, bucket: int) -> np.ndarray:
        bounds = self.cuts_of(bucket)
        out = np.empty(bounds[-1], self._dtype)
        for chunk in np.flatnonzero(np.diff(bounds)):
            offset, cuts = self._chunks[chunk]
            self._spool.read_into(out[bounds[chunk] : bounds[chunk + 1]], offset + int(cuts[bucket]) * out.itemsize)
        return out
