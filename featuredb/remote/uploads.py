"""Sending the pieces that a remote lacks. Every page is checked as it is read."""

from __future__ import annotations

import functools
import threading
from pathlib import Path

import numpy as np

from ..io.backend import choose_backend
from ..io.files import CheckedFile
from ..io.jobs import Job
from ..io.ops import Read
from ..io.readers import Backend
from ..storage.blobs import open_blob
from ..storage.records import Blob
from . import transfers
from .bucket import Bucket
from .records import IndexRecord, Piece


def upload(
    bucket: Bucket, index: IndexRecord, folder: Path, pieces: list[Piece], threads: int, progress: bool | None
) -> None:
    """The caller keeps their blobs pinned."""
    opening = threading.Lock()

    @functools.lru_cache(2 * threads)
    def opened(blob: Blob) -> tuple[CheckedFile, Backend]:
        file = open_blob(folder, blob)
        return file, choose_backend("auto", [file], may_map=False)

    def send(piece: Piece, buffer: np.ndarray) -> None:
        with opening:
            file, backend = opened(piece.blob)
        stored_bytes = min(piece.data_bytes, file.nbytes - piece.offset)
        Job([Read(file, piece.offset, buffer[:stored_bytes])]).run(backend)
        buffer[stored_bytes : piece.data_bytes] = 0  # an attached file ends within a page
        sums = buffer[piece.data_bytes :].view(np.uint64)
        sums[:] = file.sums[piece.first_page : piece.first_page + len(sums)]
        bucket.write(index.name_of(piece.blob.id, piece.number), buffer)

    try:
        transfers.move(send, pieces, "pushing", threads, progress)
    finally:
        opened.cache_clear()
