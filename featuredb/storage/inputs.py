"""What users give as a table's rows, as checked chunks."""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import as_array, chunks_of
from ..codecs.entries import Entries, entries_of, is_sparse
from ..errors import InvalidInputError
from .records import MAX_DIMENSIONS, MAX_ROWS
from .scratch import Spool, SpooledArray
from .times import with_dates

STEP_BYTES = 8 << 20

RowChunk = np.ndarray | Entries


@dataclass(frozen=True)
class Passes:
    """Chunks that `read` gives anew each time, so that a codec which reads them twice needs no scratch."""

    read: Callable[[], Iterable[RowChunk]]
    shape: tuple[int, ...]


def check_rows(chunk: RowChunk, dtype: np.dtype, row_shape: tuple[int, ...], what: str) -> None:
    if not chunk.shape or chunk.shape[1:] != row_shape:
        raise InvalidInputError(f"{what} has shape {chunk.shape}, but the table's rows have shape {row_shape}")
    if chunk.dtype.name != dtype.name:
        raise InvalidInputError(f"{what} has dtype {chunk.dtype}, but the table holds {dtype}; convert it first")


def check_shape(shape: tuple[int, ...], what: str) -> None:
    if not 1 <= len(shape) <= MAX_DIMENSIONS + 1 or shape[0] >= MAX_ROWS:
        raise InvalidInputError(
            f"{what} has shape {shape}; a table has 1 to {MAX_DIMENSIONS + 1} dimensions and fewer than 2^40 rows"
        )


def typed_like(rows: Any, dtype: np.dtype, what: str) -> Any:
    """Plain Python numbers have no dtype of their own, so they take the table's if it is of their kind."""
    if not isinstance(rows, list | tuple | int | float) or (isinstance(rows, list | tuple) and _holds_arrays(rows)):
        return rows
    array = as_array(rows, what)
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind not in "biu" or np.array_equal(converted, array):
            return converted
    return array


def _holds_arrays(rows: list | tuple) -> bool:
    return bool(rows) and getattr(rows[0], "ndim", 0) > 0


def as_chunk(rows: Any, what: str) -> RowChunk:
    if isinstance(rows, Entries):
        return rows
    if is_sparse(rows):
        return entries_of(rows, what)
    array = as_array(rows, what)
    holds_dates = array.dtype.kind == "O" and array.size and isinstance(array.flat[0], datetime.date)
    return with_dates(rows, what) if holds_dates else array


def is_elsewhere(rows: Any) -> bool:
    """An array that lives elsewhere (another table, HDF5, Zarr) is read a slice at a time, not converted whole."""
    is_lazy = not isinstance(rows, np.ndarray) and hasattr(rows, "__array__") and hasattr(rows, "__getitem__")
    return is_lazy and isinstance(getattr(rows, "dtype", None), np.dtype) and len(getattr(rows, "shape", ())) > 0


def can_be_read_again(rows: Any) -> bool:
    """Any other iterable may give other rows the second time, or none."""
    return isinstance(rows, list | tuple | Passes) or hasattr(rows, "__array__") or is_sparse(rows)


def row_chunks(rows: Any, what: str) -> Iterator[RowChunk]:
    if isinstance(rows, Passes):
        return iter(rows.read())
    if is_elsewhere(rows):
        step = max(1, STEP_BYTES // max(1, math.prod(rows.shape[1:]) * rows.dtype.itemsize))
        return (as_array(rows[at : at + step], what) for at in range(0, max(rows.shape[0], 1), step))
    return chunks_of([rows] if is_sparse(rows) else rows, what, convert=as_chunk)


class _SpooledChunk(NamedTuple):
    arrays: list[SpooledArray]
    sparse_row_shape: tuple[int, ...] | None = None


class Spooled:
    """Chunks that wait in scratch for a second pass."""

    def __init__(self, folder: Path) -> None:
        self._spool = Spool(folder)
        self._chunks: list[_SpooledChunk] = []

    def keeping(self, chunks: Iterable[RowChunk]) -> Iterator[RowChunk]:
        for chunk in chunks:
            if isinstance(chunk, Entries):
                arrays = [self._spool.keep(array) for array in (chunk.starts, chunk.columns, chunk.values)]
                self._chunks.append(_SpooledChunk(arrays, chunk.row_shape))
            else:
                self._chunks.append(_SpooledChunk([self._spool.keep(chunk)]))
            yield chunk

    def __iter__(self) -> Iterator[RowChunk]:
        for chunk in self._chunks:
            if chunk.sparse_row_shape is None:
                yield self._spool.fetch(chunk.arrays[0])
            else:
                starts, columns, values = map(self._spool.fetch, chunk.arrays)
                yield Entries(starts, columns, values, chunk.sparse_row_shape)
