"""A table of times or weights, as a sampler reads it."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..storage import values
from ..storage.records import IndexedTable, TableRecord
from ..storage.rows import Rows
from ..storage.times import Clock, rescaled


class Column:
    def __init__(self, folder: Path, key: IndexedTable, record: TableRecord, io: str) -> None:
        self.key, self.dtype, self.count, self.unit = key, record.numpy_dtype, record.rows, record.meaning.unit
        self._rows = Rows(folder, key.name, record, io, may_map=True)
        self._rows.copy_in_place(1)

    def _gather(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, str]:
        self._rows.gather(ids, out := np.empty(len(ids), self.dtype))
        return out, ids, self._rows.label

    def times(self, ids: np.ndarray) -> np.ndarray:
        return values.as_times(*self._gather(ids))

    def times_by(self, clock: Clock, ids: np.ndarray) -> np.ndarray:
        return rescaled(self.times(ids), clock.scale_of(self.unit))

    def weights(self, ids: np.ndarray) -> np.ndarray:
        return values.as_weights(*self._gather(ids))
