"""A table of times or weights, or a mask, as a sampler reads it."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..io.source import Source
from ..storage import values
from ..storage.records import IndexedTable, TableRecord
from ..storage.rows import Rows
from ..storage.state import State
from ..storage.times import Clock, rescaled


def mask_source(folder: Path, state: State, mask: str | np.ndarray) -> Source:
    """A table of one byte a row is mapped, unless it is encoded."""
    if isinstance(mask, str):
        rows = Rows(folder, mask, state.tables[mask], "mmap")
        if rows.codec is None:
            return rows.source
        mask = np.empty(rows.record.rows, np.uint8)
        rows.read(0, len(mask), mask)
    source = Source("the mask", 1, len(mask), [], hot_rows=len(mask))
    source.set_hot(mask)
    return source


class Column:
    def __init__(self, folder: Path, key: IndexedTable, record: TableRecord, io: str) -> None:
        self.key = key
        self.dtype = record.numpy_dtype
        self.count = record.rows
        self.unit = record.meaning.unit
        self._rows = Rows(folder, key.name, record, io, may_map=True)
        self._rows.copy_in_place()

    def _gather(self, ids: np.ndarray) -> np.ndarray:
        out = np.empty(len(ids), self.dtype)
        self._rows.gather(ids, out)
        return out

    def times(self, ids: np.ndarray) -> np.ndarray:
        return values.as_times(self._gather(ids), ids, self._rows.label)

    def times_by(self, clock: Clock, ids: np.ndarray) -> np.ndarray:
        return rescaled(self.times(ids), clock.scale_of(self.unit))

    def weights(self, ids: np.ndarray) -> np.ndarray:
        return values.as_weights(self._gather(ids), ids, self._rows.label)
