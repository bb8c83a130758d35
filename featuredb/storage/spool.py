"""Temporary space for work that does not fit in memory."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import as_bytes
from ..io import fs
from ..io.files import Descriptor

_IN_MEMORY_BYTES = 1 << 20


class Spool:
    """Bytes that are appended and read back. Beyond a little, they go to a nameless file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.nbytes = 0
        self._folder, self._held = folder, bytearray()
        self._file: Descriptor | None = None

    def append(self, array: np.ndarray) -> int:
        """Returns the offset of its first byte."""
        data, offset = as_bytes(array), self.nbytes
        self.nbytes += len(data)
        if self.nbytes <= _IN_MEMORY_BYTES:
            self._held += data.data
            return offset
        with fs.errors(f"write a temporary file in {self._folder}"):
            if self._file is None:
                self._file = Descriptor(fs.create_temporary(self._folder))
                fs.write(self._file.fd, self._held, 0)
                self._held = bytearray()
            fs.write(self._file.fd, data, offset)
        return offset

    def read_into(self, out: np.ndarray, offset: int) -> np.ndarray:
        if self._file is None:
            as_bytes(out)[:] = np.frombuffer(self._held, np.uint8, out.nbytes, offset)
        else:
            with fs.errors(f"read a temporary file in {self._folder}"):
                fs.read(self._file.fd, as_bytes(out), offset)
        return out


class Buckets:
    """Values dealt into buckets, a chunk at a time. A bucket reads back in the order that it was dealt."""

    def __init__(self, folder: Path, dtype: Any, count: int) -> None:
        self.count, self._dtype = count, np.dtype(dtype)
        self._spool = Spool(folder)
        self._chunks: list[tuple[int, np.ndarray]] = []

    def add(self, values: np.ndarray, cuts: np.ndarray) -> None:
        """Bucket b gets values[cuts[b] : cuts[b + 1]]."""
        assert len(cuts) == self.count + 1
        offset = self._spool.append(values.astype(self._dtype, copy=False))
        self._chunks.append((offset, cuts.astype(np.min_scalar_type(len(values)))))

    def cuts_of(self, bucket: int) -> np.ndarray:
        """Where each chunk's share begins in the bucket, and where the last ends."""
        return np.cumsum([0, *(int(cuts[bucket + 1]) - int(cuts[bucket]) for _, cuts in self._chunks)])

    def read(self, bucket: int) -> np.ndarray:
        bounds = self.cuts_of(bucket)
        out = np.empty(bounds[-1], self._dtype)
        for chunk in np.flatnonzero(np.diff(bounds)):
            offset, cuts = self._chunks[chunk]
            self._spool.read_into(out[bounds[chunk] : bounds[chunk + 1]], offset + int(cuts[bucket]) * out.itemsize)
        return out
