"""Writing new blobs. They mean nothing until a commit names them."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import numpy as np

from .._arrays import as_bytes
from ..errors import CorruptionError
from ..io import fs
from ..io.buffers import aligned_bytes
from ..io.files import Descriptor, first_mismatch, hash_pages
from ..io.native import PAGE_BYTES, page_ceil
from ..io.workers import PendingCall, Workers
from . import blobs
from .records import Blob, new_id

_BUFFER_BYTES = 4 << 20
_FIRST_BUFFER_BYTES = 16 * PAGE_BYTES  # most blobs are small
_WRITERS = 4  # short writes, one at a time, would leave the device waiting
_SUMS, _DATA = range(2)  # the order of a blob's paths and files


class BlobFile:
    """A blob written in whole pages, at any offsets, past the page cache. An attached one has only checksums."""

    def __init__(self, folder: Path, *, attached: bool) -> None:
        self.id = new_id()
        self.paths = [blobs.sums_path(folder, self.id)]
        if not attached:
            self.paths.append(blobs.data_path(folder, self.id))
        self._root = folder.parent
        self._files: list[Descriptor] = []
        self._pin: object = None
        self._action = f"write {self.paths[-1]}"
        self._threads: Workers | None = None
        self._pending: list[PendingCall[None]] = []

    def create(self) -> None:
        with fs.errors(self._action):
            while len(self._files) < len(self.paths):
                which = len(self._files)
                file = Descriptor(fs.create(self.paths[which], self._root, direct=which == _DATA))
                if blobs.hold(file.fd):  # or else gc took it in the instant before the pin
                    self._files.append(file)

    def allocate(self, nbytes: int) -> None:
        with fs.errors(self._action):
            fs.allocate(self._files[_DATA].fd, nbytes)

    def write_sums(self, pages: np.ndarray, offset: int) -> None:
        page = offset // PAGE_BYTES
        with fs.errors(self._action):
            fs.write(self._files[_SUMS].fd, hash_pages(pages, self.id + page), blobs.SUM_BYTES * page)

    def read_back(self, pages: np.ndarray, offset: int) -> None:
        sums = np.empty(pages.nbytes // PAGE_BYTES, np.uint64)
        with fs.errors(self._action):
            fs.read(self._files[_SUMS].fd, sums.view(np.uint8), offset // PAGE_BYTES * blobs.SUM_BYTES)
            fs.read(self._files[_DATA].fd, pages, offset)
        page = first_mismatch(pages, self.id, offset, sums)
        if page is not None:
            path = str(self.paths[_DATA])
            raise CorruptionError(f"page {page} of {path} does not hold what was written to it", path, page)

    def write(self, pages: np.ndarray, offset: int) -> None:
        self.write_sums(pages, offset)
        self._write_all([(pages, offset)])

    def write_behind(self, writes: list[tuple[np.ndarray, int]]) -> None:
        """Writes (pages, offset) in the background. Leave them alone until the next write_behind or wait returns."""
        for pages, offset in writes:
            self.write_sums(pages, offset)
        self.wait()
        self._threads = self._threads or Workers(_WRITERS)
        shares = (writes[first::_WRITERS] for first in range(min(_WRITERS, len(writes))))
        self._pending = [self._threads.submit(self._write_all, share) for share in shares]

    def _write_all(self, writes: list[tuple[np.ndarray, int]]) -> None:
        with fs.errors(self._action):
            for pages, offset in writes:
                fs.write(self._files[_DATA].fd, pages, offset)

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().result()

    def finish(self, nbytes: int) -> Blob:
        """Makes the contents durable. The commit syncs the folder."""
        self.wait()
        self._stop_threads()
        with fs.errors(self._action):
            for file in self._files:
                fs.sync(file.fd)
            while len(self._files) > 1:  # one pin is enough
                self._files.pop().close()
            self._pin = blobs.as_pin(self._files.pop())
        return Blob(self.id, nbytes)

    def _stop_threads(self) -> None:
        if self._threads:
            self._threads.stop()

    def release(self) -> None:
        self._stop_threads()  # it must not write to a descriptor that has been reused
        for file in self._files:
            file.close()
        self._pin = None


class BlobStream:
    """A blob written from start to end."""

    def __init__(self, file: BlobFile) -> None:
        self.file = file
        self.nbytes = 0
        self._buffers = [aligned_bytes(_FIRST_BUFFER_BYTES)]
        """The first is being filled. A larger blob has a second, which is written meanwhile."""

    def write(self, array: np.ndarray) -> None:
        data = as_bytes(array)
        if len(self._buffers) == 1 and self.nbytes + len(data) >= _FIRST_BUFFER_BYTES:
            small = self._buffers[0]
            self._buffers = [aligned_bytes(_BUFFER_BYTES), aligned_bytes(_BUFFER_BYTES)]
            self._buffers[0][: len(small)] = small
        while len(data):
            at = self.nbytes % _BUFFER_BYTES
            count = min(len(data), _BUFFER_BYTES - at)
            self._buffers[0][at : at + count] = data[:count]
            data = data[count:]
            self.nbytes += count
            if at + count == _BUFFER_BYTES:
                self.file.write_behind([(self._buffers[0], self.nbytes - _BUFFER_BYTES)])
                self._buffers.reverse()

    def pad_to(self, multiple: int) -> None:
        self.write(np.zeros(-self.nbytes % multiple, np.uint8))

    def finish(self) -> Blob:
        self.file.wait()
        at = self.nbytes % _BUFFER_BYTES
        if at:
            tail = self._buffers[0][: page_ceil(at)]
            tail[at:] = 0
            self.file.write(tail, self.nbytes - at)
        self._buffers = []
        return self.file.finish(self.nbytes)


class Staging:
    """The blobs of one change, pinned against gc. On exit it deletes all but those in `kept`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.kept: set[int] = set()
        self._files: dict[int, BlobFile] = {}
        self._process = os.getpid()

    def file(self, *, attached: bool = False) -> BlobFile:
        file = BlobFile(self.folder, attached=attached)
        self._files[file.id] = file
        file.create()
        return file

    def discard(self, blob_ids: set[int]) -> None:
        """Deletes those of them that were staged here."""
        self._let_go([self._files.pop(blob_id) for blob_id in blob_ids if blob_id in self._files])

    def _let_go(self, files: list[BlobFile]) -> None:
        for file in files:
            file.release()
        for file in files:
            if file.id in self.kept:
                continue
            for path in file.paths:
                with contextlib.suppress(OSError):  # gc gets what is left
                    fs.remove(path)

    def require(self, nbytes: int, what: str) -> None:
        """Refuses at once what cannot fit."""
        fs.require_room(self.folder, nbytes, what)

    def stream(self) -> BlobStream:
        return BlobStream(self.file())

    def __bool__(self) -> bool:
        return bool(self._files)

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, *exception: object) -> None:
        if os.getpid() == self._process:
            self._let_go(list(self._files.values()))
