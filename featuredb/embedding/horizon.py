"""A horizon: the batches that have been pulled ahead, cut into windows whose rows fit in memory."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..io.training import mark_distinct, row_bits
from ..storage.scratch import Spool
from .backlog import Backlog
from .budgets import PoolShape


class Asked(NamedTuple):
    """One batch as it was pulled. Its ids are in range, and nothing else refers to its arrays."""

    ids: np.ndarray
    payload: dict[str, np.ndarray]
    scratch_bytes: int = 0
    """What pulling it has made its source put in scratch."""


class WindowSpan(NamedTuple):
    first_id: int
    """Its position among the horizon's."""
    id_count: int
    row_count: int
    """How many of its ids are distinct."""


class Waiting(NamedTuple):
    """Where a batch's ids are."""

    window: int
    ids: slice
    payload: dict[str, Any]


class Horizon:
    """It holds next to nothing in memory. `failure` is what ended its batches early, if anything did."""

    def __init__(self, folder: Path, rows: int) -> None:
        self.windows: list[WindowSpan] = []
        self.batches = Backlog(folder)
        """A `Waiting` for each."""
        self.failure: Exception | None = None
        self._folder = folder
        self._rows = rows
        self._ids = Spool(folder)
        self._dtype = np.dtype(np.uint32 if rows <= 1 << 32 else np.int64)
        self._elsewhere_bytes = 0

    @property
    def nbytes(self) -> int:
        """Of scratch, with a byte for each id's next use."""
        id_count = self._ids.nbytes // self._dtype.itemsize
        return self._ids.nbytes + id_count + self.batches.nbytes + self._elsewhere_bytes

    def close(self) -> None:
        """Frees its scratch."""
        self.batches = Backlog(self._folder)
        self._ids = Spool(self._folder)
        self._elsewhere_bytes = 0

    def ids_of(self, window: int) -> np.ndarray:
        span = self.windows[window]
        narrow = self._ids.read_into(np.empty(span.id_count, self._dtype), span.first_id * self._dtype.itemsize)
        return narrow.astype(np.int64, copy=False)

    def pull(self, source: Iterator[Asked], shape: PoolShape, most_bytes: int) -> None:
        """Until the batches end, or it has all the windows or bytes that it may; but at least one batch."""
        bits = row_bits(self._rows)
        span = WindowSpan(0, 0, 0)
        while not self.batches or (len(self.windows) + 1 < shape.window_count and self.nbytes < most_bytes):
            try:
                asked = next(source)
            except Exception as error:
                self.failure = None if isinstance(error, StopIteration) else error
                break
            count = len(asked.ids)
            row_count = span.row_count + mark_distinct(asked.ids, bits)
            if span.id_count and (row_count > shape.window_rows or span.id_count + count > shape.window_ids):
                self.windows.append(span)
                span = WindowSpan(span.first_id + span.id_count, 0, 0)
                bits[:] = 0
                row_count = mark_distinct(asked.ids, bits)
            self._ids.append(asked.ids.astype(self._dtype, copy=False))
            self.batches.push(Waiting(len(self.windows), slice(span.id_count, span.id_count + count), asked.payload))
            self._elsewhere_bytes += asked.scratch_bytes
            span = WindowSpan(span.first_id, span.id_count + count, row_count)
        self.windows.append(span)
