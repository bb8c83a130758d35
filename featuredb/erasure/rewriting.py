"""Taking nodes out of one table. Each function stages files and returns the table's next record."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from .._arrays import among
from ..storage import meanings, tables
from ..storage.records import TableRecord
from ..storage.rows import Rows
from ..storage.writing import Staging

_CODECS_OF_ANY_VALUE = (None, "float16", "bfloat16", "sparse")
_STEP_BYTES = 8 << 20


def blank_value(table: TableRecord) -> np.ndarray:
    """What stands for no label or no node, where the table can hold that; or else zero."""
    dtype = table.numpy_dtype
    has_codes = table.meaning.role in (meanings.LABELS, meanings.CATEGORIES) or table.meaning.ids_of
    if has_codes and table.codec_name in _CODECS_OF_ANY_VALUE:
        if dtype.kind == "i":
            return np.array(-1, dtype)
        if "float" in table.dtype:
            return np.array(np.nan, dtype)
    return np.zeros((), dtype)


def chunks(folder: Path, name: str, table: TableRecord) -> Iterator[tuple[int, np.ndarray]]:
    """Each chunk of rows after the number of its first, in a buffer that the next step reuses."""
    if not table.nbytes:
        return
    first = 0
    for data in Rows(folder, name, table, "auto").scan():
        rows = data.view(table.numpy_dtype).reshape(-1, *table.row_shape)
        yield first, rows
        first += len(rows)


def _put_like(staging: Staging, name: str, table: TableRecord, rows: Iterable[np.ndarray]) -> TableRecord:
    return dataclasses.replace(tables.put(staging, name, rows, table.codec_name), meaning=table.meaning)


def _patched(staging: Staging, name: str, table: TableRecord, ids: np.ndarray, rows: np.ndarray) -> TableRecord:
    """An optimiser's state tells of what the rows held, so it is blanked for them."""
    optimizer = table.optimizer
    if optimizer and optimizer.state:
        state = blanked(staging, name, optimizer.state, ids[ids < optimizer.state.rows])
        optimizer = dataclasses.replace(optimizer, state=state)
    return dataclasses.replace(tables.patched(staging, name, table, ids, rows), holds_erased=True, optimizer=optimizer)


def blanked(staging: Staging, name: str, table: TableRecord, ids: np.ndarray) -> TableRecord:
    """With nothing left for those nodes or edges, which the table reaches."""
    blank = blank_value(table)
    if not table.meaning.axis:
        return _patched(staging, name, table, ids, np.broadcast_to(blank, (len(ids), *table.row_shape)))

    def rewritten() -> Iterator[np.ndarray]:
        for _, rows in chunks(staging.folder, name, table):
            rows[:, ids] = blank
            yield rows

    return _put_like(staging, name, table, rewritten())


def blanked_in_bulk(staging: Staging, name: str, table: TableRecord, ids: Iterable[np.ndarray]) -> TableRecord:
    """As `blanked`, for ascending ids that are too many for a patch, which every handle would hold in memory."""
    if table.codec:  # writing it anew would round the other rows again
        for part in ids:
            table = blanked(staging, name, table, part)
        return table
    blank = blank_value(table)
    coming = iter(ids)

    def rewritten() -> Iterator[np.ndarray]:
        waiting = next(coming, None)
        for first, rows in chunks(staging.folder, name, table):
            while waiting is not None:
                due = int(np.searchsorted(waiting, first + len(rows)))
                rows[waiting[:due] - first] = blank
                if due < len(waiting):
                    waiting = waiting[due:]
                    break
                waiting = next(coming, None)
            yield rows

    return _put_like(staging, name, table, rewritten())


def not_blank(folder: Path, name: str, table: TableRecord, ids: np.ndarray) -> np.ndarray:
    source = Rows(folder, name, table, "auto")
    step = max(1, _STEP_BYTES // table.decoded_row_bytes)
    blank = np.full(table.row_shape, blank_value(table)).reshape(-1).view(np.uint8)
    found = [ids[:0]]
    for part in np.split(ids, range(step, len(ids), step)):
        rows = np.empty((len(part), len(blank)), np.uint8)
        source.gather(part, rows)
        found.append(part[(rows != blank).any(axis=1)])
    return np.concatenate(found)


def _naming(table: TableRecord, first: int, rows: np.ndarray, node_type: str, ids: np.ndarray) -> np.ndarray:
    """Marks the values that name those nodes."""
    marks = among(rows.reshape(-1).astype(np.int64), ids).reshape(rows.shape)
    if len(table.meaning.ids_of) == 2:
        is_their_end = np.array([end == node_type for end in table.meaning.ids_of])
        marks &= is_their_end[first : first + len(rows), None] if table.meaning.axis else is_their_end
    return marks


def items_naming(folder: Path, name: str, table: TableRecord, node_type: str, ids: np.ndarray) -> np.ndarray:
    """The positions, along the table's axis, of the items that name those nodes."""
    found = [np.empty(0, np.int64)]
    for first, rows in chunks(folder, name, table):
        places = np.nonzero(_naming(table, first, rows, node_type, ids))
        found.append(places[1] if table.meaning.axis else first + places[0])
    return np.unique(np.concatenate(found))


def without_items(staging: Staging, name: str, table: TableRecord, positions: np.ndarray) -> TableRecord:
    def kept() -> Iterator[np.ndarray]:
        for first, rows in chunks(staging.folder, name, table):
            if table.meaning.axis:
                yield np.delete(rows, positions, axis=1)
            else:
                yield rows[~among(np.arange(first, first + len(rows)), positions)]

    return _put_like(staging, name, table, kept())


def without_names(
    staging: Staging, name: str, table: TableRecord, node_type: str, ids: np.ndarray
) -> tuple[TableRecord, np.ndarray]:
    """With -1 for each value that names those nodes; and the rows that had one."""
    changed = [np.empty(0, np.int64)]
    newer = table
    for first, rows in chunks(staging.folder, name, table):
        marks = _naming(table, first, rows, node_type, ids)
        places = np.flatnonzero(marks.reshape(len(rows), -1).any(axis=1))
        if len(places):
            rows[marks] = blank_value(table)
            newer = _patched(staging, name, newer, first + places, rows[places])
            changed.append(first + places)
    return newer, np.concatenate(changed)
