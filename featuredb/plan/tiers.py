"""One table of an open plan: its index, and the hot rows, copies and table that the slots point into."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..io.jobs import Job
from ..io.native import PAGE_BYTES
from ..io.ops import Read
from ..io.source import Pieces
from ..storage.blobs import open_blob
from ..storage.records import LayoutTable, TableRecord
from ..storage.rows import Rows
from .packing import piece_offsets
from .trace import Trace


class Tiers:
    def __init__(
        self, folder: Path, trace: Trace, table: int, record: LayoutTable, rows: TableRecord, io: str, gap_bytes: int
    ) -> None:
        self.trace = trace
        self.table = table
        self.record = record
        self._traced = trace.record.tables[table]
        self.name = self._traced.name
        self.index = open_blob(folder, record.index)
        copies = open_blob(folder, record.copies)
        self.rows = Rows(folder, self.name, rows, io, beside=[self.index, copies])

        pieces = np.empty(record.piece_count, np.int64)
        Job([Read(self.index, record.index.nbytes - pieces.nbytes, pieces)]).run(self.rows.backend)
        sound = record.row_bytes == rows.row_bytes and pieces.min(initial=1) > 0
        if not sound or sum(pieces.tolist()) != record.copy_rows:
            raise self.index.damage(record.index.nbytes // PAGE_BYTES, "lists pieces that do not fit the plan")
        offsets = piece_offsets(pieces, record.row_bytes)
        if offsets[-1] != record.copies.nbytes:
            raise self.index.damage(record.index.nbytes // PAGE_BYTES, "lists pieces that do not fit the copies")
        self.source = self.rows.source_after(record.hot_rows, [Pieces(copies, pieces, offsets[:-1])])
        self.source.set_gap(gap_bytes)

    def slot_read(self, batch: int, out: np.ndarray) -> Read:
        """The read of `len(out)` slots from the start of `batch`."""
        width = self.record.slot_width
        return Read(self.index, int(self.trace.id_offsets[self.table][batch]) * width, out, width)

    def slots(self, first: int, last: int) -> np.ndarray:
        slots = np.empty(self.trace.size(self.table, first, last), np.int64)
        Job([self.slot_read(first, slots)]).run(self.rows.backend)
        return slots

    def hot_ids(self, first: int, last: int) -> np.ndarray:
        """Those ranked `first` to `last`, hottest first."""
        ids = np.empty(last - first, np.int64)
        width = self._traced.width
        offset = self._traced.count * self.record.slot_width + first * width
        Job([Read(self.index, offset, ids, width)]).run(self.rows.backend)
        return ids
