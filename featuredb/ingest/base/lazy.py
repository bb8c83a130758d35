"""Arrays that are read a chunk at a time, which is what every reader returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import DTYPES
from ...codecs.entries import Entries
from ...errors import InvalidInputError
from ...storage.scratch import Spool
from ...table import Table

CHUNK_BYTES = 8 << 20
CHUNK_ROWS = 1 << 18  # ids pass through several steps, each of which holds a chunk
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
BOOL = np.dtype(bool)
DATES = np.dtype("M8[us]")
ROUNDING = 1e-4
"""float32 may move a number by this much unremarked. It holds all below 2,048 more closely."""


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_storable(dtype: np.dtype) -> bool:
    return dtype.name in DTYPES


def is_table(rows: LazyArray) -> bool:
    return bool(rows.row_bytes) and (is_storable(rows.dtype) or rows.dtype.kind == "M")


def is_whole(values: np.ndarray) -> np.ndarray:
    return (values == np.floor(values)) & (np.abs(values.astype(np.float64)) <= 2.0**53)


def moved(values: np.ndarray, dtype: np.dtype, by: float = ROUNDING) -> np.ndarray:
    """Which of these would change, as `dtype`, by more than that."""
    with np.errstate(all="ignore"):
        back = values.astype(dtype).astype(values.dtype)
        return np.abs(back - values) > by if is_float(values.dtype) and is_float(dtype) else back != values


Change = Callable[[np.ndarray], np.ndarray]
Locate = Callable[[int], str]


def refuse(chunk: np.ndarray, bad: np.ndarray, cause: str, where: Locate) -> None:
    """Raise for the first value that `bad` marks. The value takes the place of {} in `cause`."""
    if bad.any():
        index = np.unravel_index(np.argmax(bad), bad.shape)
        raise InvalidInputError(f"{where(int(index[0]))}: {cause.replace('{}', str(chunk[index]), 1)}")


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array of known shape. `read` may be called many times; consumers never write to its chunks."""

    origin: str
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Iterable[np.ndarray]]
    locate: Locate | None = None  # names a row better than its number does
    transpose: Callable[[], LazyArray] | None = None
    attachment: dict[str, Any] | None = None  # arguments of `tx.attach`, while the rows are a file's own bytes
    entries: Callable[[], Iterable[Entries]] | None = None  # the same rows, while they need not be made dense

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        """The values in a row."""
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def chunk_rows(self) -> int:
        return max(1, min(CHUNK_ROWS, CHUNK_BYTES // max(8, self.row_bytes)))

    def where(self, row: int) -> str:
        return self.locate(row) if self.locate else f"{self.origin}, row {row}"

    def rows_from(self, start: int) -> Locate:
        """Names the rows of the chunk that begins there."""
        return lambda row: self.where(start + row)

    def chunks(self, step: int | None = None) -> Iterator[np.ndarray]:
        """Chunks of exactly `step` rows, but for the last."""
        step = step or self.chunk_rows
        held: list[np.ndarray] = []
        wanted = step
        for chunk in self.read():
            while len(chunk) >= wanted:
                yield np.concatenate([*held, chunk[:wanted]]) if held else chunk[:wanted]
                chunk = chunk[wanted:]
                held = []
                wanted = step
            if len(chunk):
                held.append(chunk)
                wanted -= len(chunk)
        if held:
            yield np.concatenate(held)

    def numbered(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each chunk, after the number of its first row."""
        return ((index * self.chunk_rows, chunk) for index, chunk in enumerate(self.chunks()))

    def load(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        for start, chunk in self.numbered():
            array[start : start + len(chunk)] = chunk
        return array

    def map(self, change: Change, dtype: np.dtype, row_shape: tuple[int, ...] | None = None) -> LazyArray:
        shape = self.shape if row_shape is None else (len(self), *row_shape)
        return LazyArray(self.origin, shape, dtype, lambda: map(change, self.chunks()), self.locate)

    def refusing(self, is_bad: Change, cause: str) -> LazyArray:
        """The same rows, which raise as `refuse` does once a bad value is read."""

        def read() -> Iterator[np.ndarray]:
            for start, chunk in self.numbered():
                refuse(chunk, is_bad(chunk), cause, self.rows_from(start))
                yield chunk

        return LazyArray(self.origin, self.shape, self.dtype, read, self.locate)

    def keeping(self, test: Change) -> LazyArray:
        return where_true(self.map(test, BOOL, ()), self)

    def flat(self) -> LazyArray:
        """(n, 1) as (n,); any other shape as it is."""
        return self.column(0) if self.shape[1:] == (1,) else self

    def column(self, index: int) -> LazyArray:
        return self.map(lambda chunk: chunk[:, index], self.dtype, ())

    def transposed(self) -> LazyArray:
        return self.transpose() if self.transpose else in_memory(self.load().T, self.origin)

    def flipped(self) -> LazyArray:
        """Pairs, the other way round."""
        return self.map(np.fliplr, self.dtype)

    def all(self, test: Change) -> bool:
        return all(test(chunk).all() for chunk in self.read())

    def count(self, test: Change = np.asarray) -> int:
        return sum(int(np.count_nonzero(test(chunk))) for chunk in self.read())

    def max(self) -> int:
        """The largest of these integers, or -1."""
        return max((int(chunk.max()) for chunk in self.read() if chunk.size), default=-1)

    def first(self, test: Change = np.asarray) -> int | None:
        """The first row in which that holds for a value."""
        rows = (start + np.nonzero(test(chunk))[0] for start, chunk in self.numbered())
        return next((int(found[0]) for found in rows if len(found)), None)

    def are_whole(self) -> bool:
        return self.dtype == INT64 or self.all(is_whole)


def in_memory(array: np.ndarray, origin: str) -> LazyArray:
    array = np.atleast_1d(array)
    return LazyArray(origin, array.shape, array.dtype, lambda: [array], transpose=lambda: in_memory(array.T, origin))


def together(*tables: LazyArray) -> Iterator[tuple[np.ndarray, ...]]:
    """Chunks of the same rows from tables of one length."""
    for table in tables:
        if len(table) != len(tables[0]):
            raise InvalidInputError(
                f"{table.origin} has {len(table):,} rows, but {tables[0].origin} has {len(tables[0]):,}"
            )
    step = min(table.chunk_rows for table in tables)
    return zip(*(table.chunks(step) for table in tables), strict=True)


def are_equal(first: LazyArray, second: LazyArray) -> bool:
    return first.shape == second.shape and all(starmap(np.array_equal, together(first, second)))


def zipped(change: Callable[..., np.ndarray], *tables: LazyArray) -> LazyArray:
    """`change` gets the same rows of each table, and gives rows like those of the first."""
    like = tables[0]
    return LazyArray(like.origin, like.shape, like.dtype, lambda: starmap(change, together(*tables)), like.locate)


def stacked(*columns: LazyArray) -> LazyArray:
    """Flat ones of one dtype, side by side."""
    return replace(zipped(lambda *chunks: np.stack(chunks, 1), *columns), shape=(len(columns[0]), len(columns)))


def paired(first: LazyArray, second: LazyArray) -> LazyArray:
    """Two columns of ids as (n, 2)."""
    return stacked(integers(first), integers(second))


def chained(first: LazyArray, *others: LazyArray) -> LazyArray:
    parts = first, *others
    shape = sum(map(len, parts)), *first.shape[1:]
    return LazyArray(first.origin, shape, first.dtype, lambda: (c for part in parts for c in part.read()), first.locate)


def marked(mask: LazyArray) -> LazyArray:
    """The numbers of the rows that are true."""
    return where_true(mask.map(lambda chunk: chunk != 0, BOOL), span(0, len(mask), mask.origin))


def span(start: int, stop: int, origin: str) -> LazyArray:
    step = CHUNK_BYTES // INT64.itemsize
    firsts = range(start, stop, step)
    return LazyArray(origin, (stop - start,), INT64, lambda: (np.arange(i, min(i + step, stop)) for i in firsts))


def constant(value: float, shape: tuple[int, ...], dtype: np.dtype, origin: str = "") -> LazyArray:
    return in_memory(np.broadcast_to(np.array(value).astype(dtype), shape), origin)


def filled(count: int, like: LazyArray, value: float) -> LazyArray:
    """So many rows that hold only `value`."""
    return constant(value, (count, *like.shape[1:]), like.dtype, like.origin)


def where_true(mask: LazyArray, rows: LazyArray) -> LazyArray:
    shape = (mask.count(), *rows.shape[1:])
    return LazyArray(rows.origin, shape, rows.dtype, lambda: (chunk[keep] for keep, chunk in together(mask, rows)))


def integers(rows: LazyArray) -> LazyArray:
    """Ids as int64. Floats pass where they are whole and too small to have been rounded."""
    if rows.dtype == INT64:
        return rows
    if rows.dtype.kind not in "iuf":
        raise InvalidInputError(f"{rows.origin} holds {rows.dtype} where ids are expected")
    if rows.dtype.kind == "f":
        exact_below = 2.0 ** (np.finfo(rows.dtype).nmant + 1)
        rows = rows.refusing(lambda ids: ids != np.floor(ids), "the id {} is not a whole number")
        cause = f"the id {{}} is too large for {rows.dtype} to hold exactly"
        rows = rows.refusing(lambda ids: np.abs(ids) >= exact_below, cause)
    elif rows.dtype == np.uint64:
        rows = rows.refusing(lambda ids: ids >= 2**63, "the id {} is too large")
    return rows.map(lambda ids: ids.astype(INT64), INT64)


def cast(chunk: np.ndarray, dtype: np.dtype, where: Locate) -> np.ndarray:
    """Floats may round; nothing may overflow or lose its fraction."""
    with np.errstate(all="ignore"):
        result = chunk.astype(dtype)
        lost = np.isinf(result) & np.isfinite(chunk) if is_float(dtype) else result != chunk
    refuse(chunk, lost, f"the value {{}} does not fit {dtype}; choose a wider `dtype=`", where)
    return result


def converted(rows: LazyArray, dtype: np.dtype) -> LazyArray:
    if rows.dtype == dtype:
        return rows

    def entries() -> Iterator[Entries]:
        start = 0
        for chunk in rows.entries() if rows.entries else ():
            owners = chunk.rows
            values = cast(chunk.values, dtype, lambda at, ids=start + owners: rows.where(ids[at]))  # type: ignore[misc]
            yield Entries.at(owners * rows.width + chunk.columns, values, len(chunk), chunk.row_shape)
            start += len(chunk)

    def read() -> Iterator[np.ndarray]:
        return (cast(chunk, dtype, rows.rows_from(start)) for start, chunk in rows.numbered())

    return LazyArray(rows.origin, rows.shape, dtype, read, rows.locate, entries=rows.entries and entries)


def from_table(table: Table, name: str) -> LazyArray:
    rows = LazyArray(name, table.shape, table.dtype, list)
    step = rows.chunk_rows
    return replace(rows, read=lambda: (table[at : at + step] for at in range(0, len(table), step)))


def gathered(table: Table, ids: LazyArray) -> LazyArray:
    rows = from_table(table, ids.origin)
    return replace(
        rows, shape=(len(ids), *table.shape[1:]), read=lambda: map(table.gather, ids.chunks(rows.chunk_rows))
    )


class _SpilledChunk(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Spill:
    """Rows parked in scratch space, for sources whose length is known only once they have been parsed."""

    def __init__(self, scratch_folder: Path) -> None:
        self._spool = Spool(scratch_folder)
        self._chunks: list[_SpilledChunk] = []

    def append(self, chunk: np.ndarray) -> None:
        if chunk.dtype == INT64 and chunk.size and chunk.min() >= 0 and chunk.max() < 2**32:
            chunk = chunk.astype(np.uint32)  # halves the scratch space of an edge list
        self._chunks.append(_SpilledChunk(self._spool.append(chunk), chunk.shape, chunk.dtype))

    def chunks(self) -> Iterator[np.ndarray]:
        return (self._spool.read_into(np.empty(chunk.shape, chunk.dtype), chunk.offset) for chunk in self._chunks)

    def rows(self, origin: str, dtype: np.dtype, row_shape: tuple[int, ...] = ()) -> LazyArray:
        """What was appended, in `dtype` or a wider one if a chunk needs that. `row_shape` serves an empty spill."""
        dtype = np.result_type(dtype, *{chunk.dtype for chunk in self._chunks})
        if self._chunks:
            row_shape = self._chunks[0].shape[1:]
        shape = sum(chunk.shape[0] for chunk in self._chunks), *row_shape
        return LazyArray(origin, shape, dtype, lambda: (chunk.astype(dtype, copy=False) for chunk in self.chunks()))
