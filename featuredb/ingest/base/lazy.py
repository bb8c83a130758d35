"""Arrays that are read a chunk at a time, which is what every reader returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...codecs.entries import Entries
from ...errors import InvalidInputError
from .options import is_storable
from .work import Work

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


def is_table(rows: LazyArray) -> bool:
    return bool(rows.row_bytes) and (is_storable(rows.dtype) or rows.dtype.kind == "M")


def is_whole(values: np.ndarray) -> np.ndarray:
    return (values == np.floor(values)) & (np.abs(values.astype(np.float64)) <= 2.0**53)


def moved(values: np.ndarray, dtype: np.dtype, by: float = ROUNDING) -> np.ndarray:
    """Which of these would change, as `dtype`, by more than that."""
    with np.errstate(all="ignore"):
        back = values.astype(dtype).astype(values.dtype)
        return np.abs(back - values) > by if is_float(values.dtype) and is_float(dtype) else back != values


@dataclass(frozen=True)
class LazyArray:
    """An array of known shape. `read` may be called many times; consumers never write to its chunks."""

    origin: str
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Iterable[np.ndarray]]
    locate: Callable[[int], str] | None = None  # names a row better than its number does
    transpose: Callable[[], LazyArray] | None = None
    attachment: dict[str, Any] | None = None  # arguments of `tx.attach`, while the rows are a file's own bytes
    entries: Callable[[], Iterable[Entries]] | None = None  # the same rows, while they need not be made dense

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def chunk_rows(self) -> int:
        return max(1, min(CHUNK_ROWS, CHUNK_BYTES // max(8, self.row_bytes)))

    def where(self, row: int) -> str:
        return self.locate(row) if self.locate else f"{self.origin}, row {row}"

    def chunks(self, step: int | None = None) -> Iterator[np.ndarray]:
        """Chunks of exactly `step` rows, but for the last."""
        step = step or self.chunk_rows
        held: list[np.ndarray] = []
        wanted = step
        for chunk in self.read():
            while len(chunk) >= wanted:
                yield np.concatenate([*held, chunk[:wanted]]) if held else chunk[:wanted]
                chunk, held, wanted = chunk[wanted:], [], step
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

    def map(
        self,
        change: Callable[[int, np.ndarray], np.ndarray],
        dtype: np.dtype,
        row_shape: tuple[int, ...] | None = None,
    ) -> LazyArray:
        """Rows made by `change(first row's number, chunk)`."""
        shape = self.shape if row_shape is None else (len(self), *row_shape)
        return LazyArray(self.origin, shape, dtype, lambda: (change(*item) for item in self.numbered()), self.locate)

    def flat(self) -> LazyArray:
        """(n, 1) as (n,); any other shape as it is."""
        return self.column(0) if self.shape[1:] == (1,) else self

    def column(self, index: int) -> LazyArray:
        return self.map(lambda _, chunk: chunk[:, index], self.dtype, ())

    def all(self, test: Callable[[np.ndarray], np.ndarray]) -> bool:
        return all(test(chunk).all() for chunk in self.read())

    def max(self) -> int:
        """The largest of these integers, or -1."""
        return max((int(chunk.max()) for chunk in self.read() if chunk.size), default=-1)

    def refuse(self, start: int, chunk: np.ndarray, bad: np.ndarray, cause: str) -> None:
        """Raise for the first value that `bad` marks. The value takes the place of {} in `cause`."""
        if bad.any():
            index = np.unravel_index(np.argmax(bad), bad.shape)
            raise InvalidInputError(f"{self.where(start + int(index[0]))}: {cause.replace('{}', str(chunk[index]), 1)}")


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


def paired(first: LazyArray, second: LazyArray) -> LazyArray:
    """Two columns of ids as (n, 2)."""
    columns = integers(first), integers(second)
    return LazyArray(
        first.origin, (len(first), 2), INT64, lambda: (np.stack(c, 1) for c in together(*columns)), first.locate
    )


def chained(*parts: LazyArray) -> LazyArray:
    def read() -> Iterator[np.ndarray]:
        for part in parts:
            yield from part.read()

    return LazyArray(
        parts[0].origin, (sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype, read, parts[0].locate
    )


def marked(mask: LazyArray) -> LazyArray:
    """The numbers of the rows that are true."""
    return where_true(mask.map(lambda _, chunk: chunk != 0, BOOL), span(0, len(mask), mask.origin))


def span(start: int, stop: int, origin: str) -> LazyArray:
    step = CHUNK_BYTES // 8
    firsts = range(start, stop, step)
    return LazyArray(origin, (stop - start,), INT64, lambda: (np.arange(i, min(i + step, stop)) for i in firsts))


def filled(count: int, like: LazyArray, value: float) -> LazyArray:
    """So many rows that hold only `value`."""
    shape, step = like.shape[1:], like.chunk_rows
    sizes = [min(step, count - first) for first in range(0, count, step)]
    return LazyArray(
        like.origin, (count, *shape), like.dtype, lambda: (np.full((n, *shape), value, like.dtype) for n in sizes)
    )


def where_true(mask: LazyArray, rows: LazyArray) -> LazyArray:
    count = sum(int(np.count_nonzero(chunk)) for chunk in mask.read())
    shape = (count, *rows.shape[1:])
    return LazyArray(rows.origin, shape, rows.dtype, lambda: (chunk[keep] for keep, chunk in together(mask, rows)))


def integers(rows: LazyArray) -> LazyArray:
    """Ids as int64. Floats pass where they are whole and too small to have been rounded."""
    if rows.dtype == INT64:
        return rows
    if rows.dtype.kind not in "iuf":
        raise InvalidInputError(f"{rows.origin} holds {rows.dtype} where ids are expected")

    def change(start: int, chunk: np.ndarray) -> np.ndarray:
        if chunk.dtype.kind == "f":
            rows.refuse(start, chunk, chunk != np.floor(chunk), "the id {} is not a whole number")
            rounded = np.abs(chunk) >= 2.0 ** (np.finfo(chunk.dtype).nmant + 1)
            rows.refuse(start, chunk, rounded, f"the id {{}} is too large for {chunk.dtype} to hold exactly")
        elif chunk.dtype.kind == "u" and chunk.dtype.itemsize == 8:
            rows.refuse(start, chunk, chunk >= 2**63, "the id {} is too large")
        return chunk.astype(INT64)

    return rows.map(change, INT64)


def cast(rows: LazyArray, start: int, chunk: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A chunk of `rows` as `dtype`. Floats may round; nothing may overflow or lose its fraction."""
    with np.errstate(all="ignore"):
        result = chunk.astype(dtype)
        lost = np.isinf(result) & np.isfinite(chunk) if is_float(dtype) else result != chunk
    rows.refuse(start, chunk, lost, f"the value {{}} does not fit {dtype}; choose a wider `dtype=`")
    return result


def converted(rows: LazyArray, dtype: np.dtype) -> LazyArray:
    if rows.dtype == dtype:
        return rows

    def entries() -> Iterator[Entries]:
        start = 0
        for chunk in rows.entries() if rows.entries else ():
            owners = chunk.rows
            values = replace(rows, locate=lambda at, ids=start + owners: rows.where(int(ids[at])))  # type: ignore[misc]
            places = owners * math.prod(chunk.row_shape) + chunk.columns
            yield Entries.at(places, cast(values, 0, chunk.values, dtype), len(chunk), chunk.row_shape)
            start += len(chunk)

    return replace(
        rows.map(lambda start, chunk: cast(rows, start, chunk, dtype), dtype), entries=rows.entries and entries
    )


class Spill:
    """Rows parked in scratch space, for sources whose length is known only once they have been parsed."""

    def __init__(self, work: Work) -> None:
        self._spool = work.spool()
        self._chunks: list[tuple[int, tuple[int, ...], np.dtype]] = []

    def append(self, chunk: np.ndarray) -> None:
        if chunk.dtype == INT64 and chunk.size and chunk.min() >= 0 and chunk.max() < 2**32:
            chunk = chunk.astype(np.uint32)  # halves the scratch space of an edge list
        self._chunks.append((self._spool.append(chunk), chunk.shape, chunk.dtype))

    def rows(self, origin: str, dtype: np.dtype, row_shape: tuple[int, ...] = ()) -> LazyArray:
        """What was appended. `row_shape` serves an empty spill."""
        if self._chunks:
            row_shape = self._chunks[0][1][1:]

        def read() -> Iterator[np.ndarray]:
            for offset, shape, stored in self._chunks:
                yield self._spool.read_into(np.empty(shape, stored), offset).astype(dtype, copy=False)

        return LazyArray(origin, (sum(shape[0] for _, shape, _ in self._chunks), *row_shape), dtype, read)
