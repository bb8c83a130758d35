"""Reordering on disk: records are dealt into buckets that each fit in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...errors import InvalidInputError
from .bitmap import Bitmap
from .lazy import BOOL, LazyArray, filled, marked, together
from .work import Work

BUCKET_BYTES = 32 << 20

Records = tuple[np.ndarray, ...]


def dealing(buckets: np.ndarray, bucket_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The stable order by bucket, and where each bucket begins in it."""
    order = np.argsort(buckets.astype(np.min_scalar_type(bucket_count)), kind="stable")
    return order, np.concatenate([[0], np.cumsum(np.bincount(buckets, minlength=bucket_count))]).astype(np.int32)


class _DealtColumn(NamedTuple):
    """One array of a chunk, in scratch, with its rows in the order of their buckets."""

    offset: int
    row_bytes: int
    row_shape: tuple[int, ...]
    dtype: np.dtype


def regroup(work: Work, chunks: Iterable[tuple[np.ndarray, Records]], bucket_count: int) -> Iterator[Iterator[Records]]:
    """Take (bucket numbers, parallel arrays) chunks and yield each bucket's pieces, in the order of the input."""
    spool = work.spool()
    runs = []
    for buckets, arrays in chunks:
        order, cuts = dealing(buckets, bucket_count)
        columns = []
        for array in arrays:
            offset = spool.append(np.take(array, order, axis=0))
            columns.append(_DealtColumn(offset, array.nbytes // len(array), array.shape[1:], array.dtype))
        runs.append((cuts, columns))

    def read(column: _DealtColumn, first: int, last: int) -> np.ndarray:
        rows = np.empty((last - first, *column.row_shape), column.dtype)
        return spool.read_into(rows, column.offset + first * column.row_bytes)

    def pieces(bucket: int) -> Iterator[Records]:
        for cuts, columns in runs:
            first, last = cuts[bucket : bucket + 2].tolist()
            if first < last:
                yield tuple(read(column, first, last) for column in columns)

    for bucket in range(bucket_count):
        yield pieces(bucket)


def place(work: Work, chunks: Iterable[Records], blank: LazyArray) -> Iterator[np.ndarray]:
    """The rows of `blank`, in order, with those of the (row numbers, rows) chunks in their places."""
    step = max(1, BUCKET_BYTES // max(8, blank.row_bytes))
    dealt = ((chunk[0] // step, chunk) for chunk in chunks if len(chunk[0]))
    buckets = regroup(work, dealt, -(-len(blank) // step))
    for bucket, (pieces, rows) in enumerate(zip(buckets, blank.chunks(step), strict=True)):
        block = np.array(rows, order="C")
        for positions, values in pieces:
            block[positions - bucket * step] = values
        yield block


def distinct(positions: LazyArray, count: int, id_at: Callable[[int], str] | None = None) -> Bitmap:
    """Which of `count` nodes these are. Raises if one comes twice, with the id that `id_at` gives for its row."""
    given = Bitmap([positions], count)
    if given.count == len(positions):
        return given
    uses = np.zeros(count, np.uint32)
    for chunk in positions.chunks():
        np.add.at(uses, chunk, np.uint32(1))
    node = uses.argmax()
    first, second = next(marked(positions.map(lambda chunk: chunk == node, BOOL)).chunks(2)).tolist()
    fault = f"{positions.where(second)}: this node already has a row, at {positions.where(first)}"
    raise InvalidInputError(f"{fault}; both have the id {id_at(first)}" if id_at else fault)


def arranged(work: Work, rows: LazyArray, positions: LazyArray, count: int, fill: float | None = None) -> LazyArray:
    """A table of `count` nodes in which `rows[i]` lies at `positions[i]`, which must be in range. The other nodes hold
    `fill`; without one, there may be none."""
    given = distinct(positions, count)
    if fill is None and given.count < count:
        node = given.mask(count).first(np.logical_not)
        raise InvalidInputError(f"{rows.origin} has {len(rows):,} rows for {count:,} nodes: node {node} has none")
    blank = filled(count, rows, fill or 0)
    return LazyArray(rows.origin, blank.shape, rows.dtype, lambda: place(work, together(positions, rows), blank))
