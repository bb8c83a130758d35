"""Merging a table's files: the newest ones in tiers, as they pile up, or all of them into one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from .._arrays import slices_of
from .._progress import tracked
from ..errors import StorageError
from ..io.native import PAGE_BYTES
from .records import Segment, TableRecord
from .rows import Rows, newest_rows
from .writing import Staging

_TIER = 4
_SMALL_BYTES = 16 << 10  # a smaller file costs as much
_LARGE_BYTES = 1 << 30  # a change never waits for a larger file to be rewritten
_OPEN_PATCHES = 32
_STEP_BYTES = 8 << 20


def write_patch(staging: Staging, ids: np.ndarray, chunks: Iterable[np.ndarray]) -> Segment:
    stream = staging.stream()
    stream.write(ids)
    stream.pad_to(PAGE_BYTES)
    offset = stream.nbytes
    for rows in chunks:
        stream.write(rows)
    return Segment(stream.finish(), len(ids), offset)


def _alone(folder: Path, name: str, table: TableRecord, parts: Sequence[Segment]) -> Rows:
    """The rows of those parts, one after another."""
    return Rows(folder, name, dataclasses.replace(table, segments=tuple(parts), patches=()), "auto")


class _Patches:
    """The updated `ids`, ascending, and their newest rows."""

    def __init__(self, folder: Path, name: str, table: TableRecord, patches: Sequence[Segment]) -> None:
        self._rows = _alone(folder, name, table, patches)
        self.ids, self._places = newest_rows(self._rows.files, patches, self._rows.backend)

    def rows(self, which: slice | np.ndarray) -> np.ndarray:
        places = self._places[which]
        self._rows.gather(places, out := np.empty((len(places), self._rows.source.row_bytes), np.uint8))
        return out


def _fewer_patches(
    staging: Staging, name: str, table: TableRecord, patches: Sequence[Segment], most: int
) -> tuple[Segment, ...]:
    def merged(group: Sequence[Segment]) -> Segment:
        newest, step = _Patches(staging.folder, name, table, group), max(1, _STEP_BYTES // max(1, table.row_bytes))
        return write_patch(staging, newest.ids, map(newest.rows, slices_of(np.arange(len(newest.ids)), step)))

    while len(patches) > most:
        patches = [merged(patches[at : at + _OPEN_PATCHES]) for at in range(0, len(patches), _OPEN_PATCHES)]
    return tuple(patches)


def _bytes_of(folder: Path, name: str, table: TableRecord) -> Iterator[np.ndarray]:
    """With one segment open at a time."""
    newest, start = _Patches(folder, name, table, table.patches) if table.patches else None, 0
    for segment in table.segments if table.row_bytes else ():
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


def _pile(staging: Staging, parts: Sequence[Segment]) -> int:
    """How many of the newest parts to merge: back to the oldest that is no more than a quarter of them. So their count,
    and how often a row is written, grow as the logarithm of the table's size."""
    count = total = 0
    for number, part in enumerate(reversed(parts), 1):
        if part.blob.path or (nbytes := max(part.blob.nbytes, _SMALL_BYTES)) >= _LARGE_BYTES:
            break
        total += nbytes
        count = number if number >= _TIER and _TIER * nbytes <= total else count
    try:
        if count:
            staging.require(sum(part.blob.nbytes for part in parts[-count:]), "merging")
    except StorageError:  # the change itself has fitted
        return 0
    return count


def tidied(staging: Staging, name: str, table: TableRecord) -> TableRecord:
    segments, patches = table.segments, table.patches
    if count := _pile(staging, segments):
        pile = dataclasses.replace(table, segments=segments[-count:], patches=())
        segments = (*segments[:-count], _one_segment(staging, name, pile))
    if count := _pile(staging, patches):
        patches = patches[:-count] + _fewer_patches(staging, name, table, patches[-count:], 1)
    return dataclasses.replace(table, segments=segments, patches=patches)


def compact(staging: Staging, name: str, table: TableRecord) -> TableRecord:
    staging.require(table.nbytes, f"compacting table {name!r}")
    table = dataclasses.replace(table, patches=_fewer_patches(staging, name, table, table.patches, _OPEN_PATCHES))
    return dataclasses.replace(table, segments=(_one_segment(staging, name, table),), patches=(), holds_erased=False)
