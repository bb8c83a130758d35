"""Writing a table's current rows and state, over whatever others have committed to it meanwhile."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from .. import declarations
from .._arrays import among
from .._progress import tracked
from ..errors import DivergedError
from ..io.stats import Counters
from ..io.training import FLOAT_BYTES
from ..storage.merging import Part
from ..storage.records import OptimizerRecord, TableRecord
from ..storage.rows import Rows
from ..storage.writing import Staging
from .residence import Residence

_STEP_BYTES = 4 << 20


def _rows_of(rows: Rows, first: int, end: int) -> Iterator[np.ndarray]:
    record = rows.record
    step = max(1, _STEP_BYTES // record.row_bytes)
    for start in range(first, end, step):
        out = np.empty((min(step, end - start), *record.row_shape), np.float32)
        rows.read(start, start + len(out), out)
        yield out


def _differ_only_at(older: Rows, newer: Rows, ids: np.ndarray) -> bool:
    first = 0
    count = older.record.rows
    for old, new in zip(_rows_of(older, 0, count), _rows_of(newer, 0, count), strict=True):
        changed = first + np.flatnonzero((old.view(np.uint32) != new.view(np.uint32)).any(axis=1))
        if not among(changed, ids).all():
            return False
        first += len(old)
    return True


def check_unchanged(staging: Staging, name: str, older: Rows, newest: TableRecord | None, erased: np.ndarray) -> None:
    """Rows may have been added, compacted or erased since `older`. Any other change would be lost in silence."""
    old = older.record
    if newest and (newest.dtype, newest.row_shape, newest.codec) == (old.dtype, old.row_shape, None):
        if newest.lineage == old.lineage:
            return
        if newest.rows >= old.rows and _differ_only_at(older, Rows(staging.folder, name, newest, "auto"), erased):
            return
    raise DivergedError(
        f"table {name!r} was {'changed' if newest else 'dropped'} by another writer since this embedding last read or "
        "committed it, so nothing was committed; commit(overwrite=True) puts this embedding's rows in its place"
    )


def written(
    staging: Staging,
    name: str,
    residence: Residence,
    newest: TableRecord,
    optimizer: OptimizerRecord,
    erased: np.ndarray,
    lineage: int,
    counters: Counters,
) -> TableRecord:
    """The table's next record. It keeps the rows of `newest` that `residence` lacks, and `erased` ones are blank."""
    columns = newest.row_shape[0]
    state_columns = residence.parameters.state.shape[1]
    nbytes = FLOAT_BYTES * (max(newest.rows, residence.row_count) * columns + residence.row_count * state_columns)
    staging.require(nbytes, f"a commit of {name!r}")
    weights_part = Part(staging)
    state_part = Part(staging) if state_columns else None
    with contextlib.closing(residence.ranges()) as ranges:
        shown = tracked(ranges, f"committing {name}", total=residence.row_count, weight=lambda rows: len(rows.weights))
        for weights, state in shown:
            first = weights_part.rows
            blank = erased[slice(*np.searchsorted(erased, [first, first + len(weights)]))] - first
            weights[blank] = 0
            state[blank] = 0
            weights_part.write(weights)
            if state_part:
                state_part.write(state)
    if newest.rows > residence.row_count:
        for rows in _rows_of(Rows(staging.folder, name, newest, "auto"), residence.row_count, newest.rows):
            weights_part.write(rows)
    if state_part:
        state_table = TableRecord("float32", (state_columns,), lineage, (state_part.finish(),))
        optimizer = dataclasses.replace(optimizer, state=state_table)
    table = TableRecord(
        "float32", (columns,), lineage, (weights_part.finish(),), meaning=newest.meaning, optimizer=optimizer
    )
    counters.add(bytes_written=nbytes)
    return declarations.propagated(table, None)
