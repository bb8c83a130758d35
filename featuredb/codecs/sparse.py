"""Only the values that are not zero. Every row has a slot of one size, so caches, plans and streams move it as any
other; the few that outgrow it lie in cells apart."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..io.decoder import SPAN_BITS
from .base import Codec, Encoded
from .entries import Entries

_CELL_ENTRIES = 32
_MAX_COLUMNS = _CELL_ENTRIES << (SPAN_BITS - 1)
_COUNT_BYTES = 4  # which begin a slot or a cell
_LONG = 2**32 - 1  # in place of a count: the row lies in cells
_LEAST_SLOT_BYTES = _COUNT_BYTES + 8  # a long row's: that mark, and its number


class SparseCodec(Codec):
    name = "sparse"
    needs_fitting = True

    def __init__(self, dtype: np.dtype, columns: int) -> None:
        super().__init__(dtype, columns)
        self._entry = np.dtype([("column", "u4" if columns > 1 << 16 else "u2"), ("value", f"u{dtype.itemsize}")])
        self.row_bytes = _LEAST_SLOT_BYTES
        self.cell_bytes = _COUNT_BYTES + _CELL_ENTRIES * self._entry.itemsize

    def objection(self) -> str | None:
        return f"a row has over {_MAX_COLUMNS:,} values" if self.columns > _MAX_COLUMNS else super().objection()

    def takes_entries(self, are_given: bool) -> bool:
        return True

    def allows(self, row_bytes: int, parameter_bytes: int) -> bool:
        return not parameter_bytes and _LEAST_SLOT_BYTES <= row_bytes <= 16 + self.columns * self._entry.itemsize

    def _slot_bytes(self, rows: int, entries: int, longest: int) -> int:
        """A slot holds the longest row, or twice the mean if that is less. So most rows fit, and little is wasted."""
        slot_entries = min(longest, -(-2 * entries // max(rows, 1)))
        return max(_LEAST_SLOT_BYTES, _COUNT_BYTES + slot_entries * self._entry.itemsize)

    def fit(self, chunks: Iterable[Entries]) -> None:
        rows = entries = longest = 0
        for chunk in chunks:
            rows += len(chunk)
            entries += len(chunk.values)
            longest = max(longest, int(chunk.counts.max(initial=0)))
        self.row_bytes = self._slot_bytes(rows, entries, longest)

    def bytes_for(self, lengths: np.ndarray) -> int:
        """What a table takes that has lengths[n] rows of n entries."""
        counts = np.flatnonzero(lengths)
        rows = lengths[counts]
        slot_bytes = self._slot_bytes(int(rows.sum()), int(rows @ counts), int(counts.max(initial=0)))
        cells = -(-counts // _CELL_ENTRIES) * (_COUNT_BYTES + counts * self._entry.itemsize > slot_bytes)
        return int(rows.sum() * (slot_bytes + 8) + rows @ cells * self.cell_bytes)

    def _filled(self, nbytes: int, counts: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Slots or cells, each of which takes its count of the entries."""
        room = (nbytes - _COUNT_BYTES) // self._entry.itemsize
        layout = {"names": ["count", "entries"], "formats": ["u4", (entries.dtype, (room,))], "itemsize": nbytes}
        data = np.zeros((len(counts), nbytes), np.uint8)
        holders = data.reshape(-1).view(np.dtype(layout))  # type: ignore[call-overload]
        holders["count"] = counts
        holders["entries"][np.arange(room) < counts[:, None]] = entries
        return data

    def encode(self, rows: Entries, ids: np.ndarray) -> Encoded:
        entries = np.empty(len(rows.values), self._entry)
        entries["column"] = rows.columns
        entries["value"] = rows.values.view(self._entry["value"])
        opaque = entries.view(f"V{entries.itemsize}")
        counts = rows.counts.astype(np.int64)
        is_long = _COUNT_BYTES + counts * entries.itemsize > self.row_bytes
        in_cells = np.repeat(is_long, counts)
        slots = self._filled(self.row_bytes, counts * ~is_long, opaque[~in_cells])
        slots[is_long, :_COUNT_BYTES] = np.array([_LONG], np.uint32).view(np.uint8)
        slots[is_long, _COUNT_BYTES:_LEAST_SLOT_BYTES] = ids[is_long, None].astype(np.uint64).view(np.uint8)
        cell_counts = -(-counts // _CELL_ENTRIES) * is_long
        sizes = np.full(cell_counts.sum(), _CELL_ENTRIES)
        sizes[np.cumsum(cell_counts)[is_long] - 1] = (counts[is_long] - 1) % _CELL_ENTRIES + 1
        return Encoded(slots, cell_counts, self._filled(self.cell_bytes, sizes, opaque[in_cells]))
