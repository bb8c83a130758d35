"""Sending the pieces that a remote lacks. Every page is checked as it is read."""

from __future__ import annotations

import dataclasses
import functools
import threading
from pathlib import Path

import numpy as np
import xxhash

from ..io.backend import choose_backend
from ..io.files import CheckedFile, hash_pages
from ..io.jobs import Job
from ..io.ops import Read
from ..io.readers import Backend
from ..storage.blobs import open_blob, pin
from ..storage.records import ID_BITS, Blob, Segment, TableRecord
from ..storage.state import State
from . import transfers
from .bucket import Bucket
from .records import BlobPiece, IndexRecord, ManifestRecord, blobs_of


class Outgoing:
    """A version's manifest and its blobs, which this keeps from gc until it is closed.

    An attached file may hold more than its table, and no other host has its path. So just the rows go, as a blob.
    """

    def __init__(self, folder: Path, state: State, created: str) -> None:
        self._folder = folder
        self._pins = [pin(folder, blob) for blob in blobs_of(state)]
        self._attached: dict[int, Segment] = {}
        """By the id of the blob that stands for each."""
        tables = {name: self._detached(table) for name, table in state.tables.items()}
        node_types = {
            name: dataclasses.replace(known, survivors=self._detached(known.survivors)) if known.survivors else known
            for name, known in state.node_types.items()
        }
        self.manifest = ManifestRecord(
            state.version, tables, dict(state.graphs), node_types, state.descent, dict(state.ancestors), created
        )
        self.blobs = blobs_of(self.manifest.state)

    def _detached(self, table: TableRecord) -> TableRecord:
        segments = list(table.segments)
        for number, segment in enumerate(table.segments):
            if segment.blob.path:
                # The same in every push, so that it is sent once.
                blob_id = xxhash.xxh3_64_intdigest(b"attached", seed=segment.blob.id) >> (64 - ID_BITS)
                self._attached[blob_id] = segment
                segments[number] = Segment(Blob(blob_id, segment.rows * table.row_bytes), segment.rows)
        return dataclasses.replace(table, segments=tuple(segments))

    def send(
        self, bucket: Bucket, index: IndexRecord, pieces: list[BlobPiece], threads: int, progress: bool | None
    ) -> None:
        opening = threading.Lock()

        @functools.lru_cache(2 * threads)
        def opened(blob: Blob) -> tuple[CheckedFile, Backend]:
            file = open_blob(self._folder, blob)
            return file, choose_backend("auto", [file], may_map=False)

        def send_one(piece: BlobPiece, buffer: np.ndarray) -> None:
            attached = self._attached.get(piece.blob.id)
            with opening:
                file, backend = opened(attached.blob if attached else piece.blob)
            pages = buffer[: piece.data_bytes]
            sums = buffer[piece.data_bytes :].view(np.uint64)
            if attached:
                rows_bytes = piece.blob.nbytes - piece.offset
                Job([Read(file, attached.offset + piece.offset, pages[:rows_bytes])]).run(backend)
                pages[rows_bytes:] = 0
                sums[:] = hash_pages(pages, piece.blob.id + piece.first_page)
            else:
                Job([Read(file, piece.offset, pages)]).run(backend)
                sums[:] = file.sums[piece.first_page : piece.first_page + len(sums)]
            bucket.write(index.name_of(piece.blob.id, piece.number), buffer)

        try:
            transfers.move(send_one, pieces, "pushing", threads, progress)
        finally:
            opened.cache_clear()

    def close(self) -> None:
        self._pins.clear()
