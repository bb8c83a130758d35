"""Moving many objects at once, with one buffer for each thread."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import numpy as np

from .._arrays import whole_number
from .._progress import tracked
from ..errors import InvalidInputError
from ..io.buffers import aligned_bytes
from ..io.native import PAGE_BYTES
from ..io.workers import PendingCall, Workers
from ..storage.blobs import SUM_BYTES
from .records import PIECE_BYTES, BlobPiece

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 256
_MEBIBYTE = 1 << 20


def check_threads(threads: object) -> int:
    count = whole_number(threads, "threads", minimum=1)
    if count > _MOST_THREADS:
        raise InvalidInputError(f"threads must be at most {_MOST_THREADS}, not {count}")
    return count


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """The results, as they come. `items` is pulled only a little ahead, and no thread outlives an error."""
    pool = Workers(threads)
    ended: queue.SimpleQueue[PendingCall[R]] = queue.SimpleQueue()
    running = 0
    try:
        for item in items:
            while running >= 2 * threads or not ended.empty():
                running -= 1
                yield ended.get().result()
            pool.submit(work, item, ended=ended)
            running += 1
        for _ in range(running):
            yield ended.get().result()
    finally:
        pool.stop()


def _mebibytes(piece: BlobPiece) -> int:
    return round(piece.data_bytes / _MEBIBYTE)


def move(
    work: Callable[[BlobPiece, np.ndarray], None],
    pieces: list[BlobPiece],
    label: str,
    threads: int,
    progress: bool | None,
) -> None:
    """Calls `work` with each piece, and with page-aligned room for its object."""
    if not pieces:
        return
    per_thread = threading.local()

    def with_buffer(piece: BlobPiece) -> BlobPiece:
        if not hasattr(per_thread, "buffer"):
            per_thread.buffer = aligned_bytes(PIECE_BYTES + PIECE_BYTES // PAGE_BYTES * SUM_BYTES)
        work(piece, per_thread.buffer[: piece.nbytes])
        return piece

    done = in_threads(with_buffer, pieces, threads)
    try:
        for _ in tracked(done, f"{label}, MiB", progress, sum(map(_mebibytes, pieces)), _mebibytes):
            pass
    finally:
        done.close()
