"""Merging a table's files: the newest ones in tiers, as they pile up, or all of them into one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._progress import tracked
from ..errors import StorageError
from ..io.decoder import SPAN_BITS
from ..io.native import PAGE_BYTES
from .records import CodecRecord, Segment, TableRecord
from .rows import Rows, newest_rows
from .writing import Staging

_TIER = 4  # the fewest files that merge
_SMALL_BYTES = 16 << 10  # a smaller file costs as much
_LARGE_BYTES = 1 << 30  # a change never waits for a larger file to be rewritten
_OPEN_PATCHES = 32
_STEP_BYTES = 8 << 20


class Part:
    """A new segment of stored rows, or with `ids` a patch."""

    def __init__(self, staging: Staging, ids: np.ndarray | None = None) -> None:
        self.rows = 0
        self._staging = staging
        self._stream = staging.stream()
        self._is_patch = ids is not None
        if ids is not None:
            self._stream.write(ids)
            self._stream.pad_to(PAGE_BYTES)
        self._offset = self._stream.nbytes

    def write(self, rows: np.ndarray) -> None:
        self._stream.write(rows)
        self.rows += len(rows)

    def finish(self) -> Segment:
        return Segment(self._stream.finish(), self.rows, self._offset)

    def added_to(self, name: str, table: TableRecord, **changes: Any) -> TableRecord:
        if not self.rows:
            return table
        if self._is_patch:
            changes["patches"] = (*table.patches, self.finish())
        else:
            changes["segments"] = (*table.segments, self.finish()) if table.rows else (self.finish(),)
        return _tidied(self._staging, name, dataclasses.replace(table, **changes))


class LongRows:
    """The new spans and cells of a sparse table, to follow those of `earlier`. `ids` is as for a `Part`."""

    def __init__(
        self,
        staging: Staging,
        name: str,
        cell_bytes: int,
        earlier: CodecRecord | None = None,
        ids: np.ndarray | None = None,
    ) -> None:
        self.spans = Part(staging, ids)
        self.cells = Part(staging)
        self._name = name
        self._cell_bytes = cell_bytes
        self._earlier_spans = earlier.spans if earlier else None
        self._earlier_cells = earlier.cells if earlier else None
        self._next_cell = self._earlier_cells.rows if self._earlier_cells else 0

    def write(self, counts: np.ndarray, cells: np.ndarray | None) -> None:
        """The next rows have that many cells each. Without `cells`, the caller writes them."""
        firsts = (np.cumsum(counts) - counts + self._next_cell) * (counts > 0)
        self.spans.write(firsts.astype(np.uint64) << np.uint64(SPAN_BITS) | counts.astype(np.uint64))
        self._next_cell += int(counts.sum())
        if cells is not None:
            self.cells.write(cells)

    def added_to(self, codec: CodecRecord) -> CodecRecord:
        if self._earlier_spans and self._earlier_cells:
            spans = self.spans.added_to(self._name, self._earlier_spans)
            cells = self.cells.added_to(self._name, self._earlier_cells)
        else:
            spans = TableRecord("uint64", (), 0, (self.spans.finish(),))
            cells = TableRecord("uint8", (self._cell_bytes,), 0, (self.cells.finish(),))
        return dataclasses.replace(codec, spans=spans, cells=cells)


def _stored(table: TableRecord, segments: Sequence[Segment], patches: Sequence[Segment] = ()) -> TableRecord:
    """Some of a table's parts, as a table of their bytes."""
    return TableRecord("uint8", (table.row_bytes,), table.lineage, tuple(segments), tuple(patches))


def _alone(folder: Path, name: str, table: TableRecord, parts: Sequence[Segment]) -> Rows:
    """The rows of those parts, one after another."""
    return Rows(folder, name, _stored(table, parts), "auto")


class _Patches:
    """The updated `ids`, ascending, and their newest rows."""

    def __init__(self, folder: Path, name: str, table: TableRecord, patches: Sequence[Segment]) -> None:
        self._rows = _alone(folder, name, table, patches)
        self.ids, self._places = newest_rows(self._rows.files, patches, self._rows.backend)

    def rows(self, which: slice | np.ndarray) -> np.ndarray:
        places = self._places[which]
        out = np.empty((len(places), self._rows.source.row_bytes), np.uint8)
        self._rows.gather(places, out)
        return out


def _fewer_patches(
    staging: Staging, name: str, table: TableRecord, patches: Sequence[Segment], most: int
) -> tuple[Segment, ...]:
    def merged(group: Sequence[Segment]) -> Segment:
        newest = _Patches(staging.folder, name, table, group)
        step = max(1, _STEP_BYTES // max(1, table.row_bytes))
        part = Part(staging, newest.ids)
        for at in range(0, len(newest.ids), step):
            part.write(newest.rows(slice(at, at + step)))
        return part.finish()

    while len(patches) > most:
        patches = [merged(patches[at : at + _OPEN_PATCHES]) for at in range(0, len(patches), _OPEN_PATCHES)]
    return tuple(patches)


def _bytes_of(folder: Path, name: str, table: TableRecord) -> Iterator[np.ndarray]:
    """With one segment open at a time."""
    newest = _Patches(folder, name, table, table.patches) if table.patches else None
    if not table.row_bytes:
        return
    start = 0
    for segment in table.segments:
        for data in _alone(folder, name, table, [segment]).scan():
            rows = data.reshape(-1, table.row_bytes)
            if newest:
                which = slice(*np.searchsorted(newest.ids, [start, start + len(rows)]))
                rows[newest.ids[which] - start] = newest.rows(which)
            start += len(rows)
            yield rows


def _one_segment(staging: Staging, name: str, table: TableRecord) -> Segment:
    stream = staging.stream()
    for rows in tracked(_bytes_of(staging.folder, name, table), f"merging {name}"):
        stream.write(rows)
    return Segment(stream.finish(), table.rows)


def _count_to_merge(staging: Staging, parts: Sequence[Segment]) -> int:
    """Of the newest parts, back to the oldest that is no more than a quarter of them. So their count, and how often a
    row is written, grow as the logarithm of the table's size."""
    count = total = 0
    for number, part in enumerate(reversed(parts), 1):
        nbytes = max(part.blob.nbytes, _SMALL_BYTES)
        if part.blob.path or nbytes >= _LARGE_BYTES:
            break
        total += nbytes
        if number >= _TIER and _TIER * nbytes <= total:
            count = number
    try:
        if count:
            staging.require(sum(part.blob.nbytes for part in parts[-count:]), "merging")
    except StorageError:  # the change itself has fitted
        return 0
    return count


def _tidied(staging: Staging, name: str, table: TableRecord) -> TableRecord:
    segments = table.segments
    count = _count_to_merge(staging, segments)
    if count:
        segments = (*segments[:-count], _one_segment(staging, name, _stored(table, segments[-count:])))
    patches = table.patches
    count = _count_to_merge(staging, patches)
    if count:
        patches = patches[:-count] + _fewer_patches(staging, name, table, patches[-count:], 1)
    return dataclasses.replace(table, segments=segments, patches=patches)


def _live_cells(staging: Staging, name: str, codec: CodecRecord) -> CodecRecord:
    """Only the cells that a row still has, in the order of the rows."""
    spans, cells = (Rows(staging.folder, name, table, "auto") for table in codec.long_rows)
    cell_bytes = cells.record.row_bytes
    step = _STEP_BYTES // cell_bytes
    newer = LongRows(staging, name, cell_bytes)
    for words in (data.view(np.uint64) for data in spans.scan()):
        firsts, counts = (half.astype(np.int64) for half in np.divmod(words, np.uint64(1 << SPAN_BITS)))
        newer.write(counts, None)
        ends = np.cumsum(counts)
        for at in range(0, ends[-1], step):
            places = np.arange(at, min(at + step, ends[-1]))
            row_of = np.searchsorted(ends, places, "right")
            out = np.empty((len(places), cell_bytes), np.uint8)
            cells.gather(places + firsts[row_of] - ends[row_of] + counts[row_of], out)
            newer.cells.write(out)
    return newer.added_to(codec)


def compact(staging: Staging, name: str, table: TableRecord) -> TableRecord:
    staging.require(table.stored_bytes, f"compacting table {name!r}")
    if table.codec and table.codec.long_rows:
        table = dataclasses.replace(table, codec=_live_cells(staging, name, table.codec))
    if table.optimizer and table.optimizer.state and not table.optimizer.state.is_compact:
        state = compact(staging, name, table.optimizer.state)
        table = dataclasses.replace(table, optimizer=dataclasses.replace(table.optimizer, state=state))
    table = dataclasses.replace(table, patches=_fewer_patches(staging, name, table, table.patches, _OPEN_PATCHES))
    return dataclasses.replace(table, segments=(_one_segment(staging, name, table),), patches=(), holds_erased=False)
