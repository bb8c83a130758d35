"""Reordering on disk: records are dealt into buckets that each fit in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from ...errors import InvalidInputError
from .lazy import LazyArray, together
from .work import Work

BUCKET_BYTES = 32 << 20

Records = tuple[np.ndarray, ...]


def dealing(buckets: np.ndarray, bucket_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The stable order by bucket, and where each bucket begins in it."""
    order = np.argsort(buckets.astype(np.min_scalar_type(bucket_count)), kind="stable")
    return order, np.concatenate([[0], np.cumsum(np.bincount(buckets, minlength=bucket_count))]).astype(np.int32)


def regroup(work: Work, chunks: Iterable[tuple[np.ndarray, Records]], bucket_count: int) -> Iterator[Iterator[Records]]:
    """Take (bucket numbers, parallel arrays) chunks and yield each bucket's pieces, in the order of the input."""
    spool, runs = work.spool(), []
    for buckets, arrays in chunks:
        order, cuts = dealing(buckets, bucket_count)
        columns = [
            (spool.append(np.take(array, order, axis=0)), array.nbytes // len(array), array.shape[1:], array.dtype)
            for array in arrays
        ]
        runs.append((cuts, columns))

    def pieces(bucket: int) -> Iterator[Records]:
        for cuts, columns in runs:
            first, last = int(cuts[bucket]), int(cuts[bucket + 1])
            if first < last:
                yield tuple(
                    spool.read_into(np.empty((last - first, *shape), dtype), offset + first * row_bytes)
                    for offset, row_bytes, shape, dtype in columns
                )

    for bucket in range(bucket_count):
        yield pieces(bucket)


def place(
    work: Work, chunks: Iterable[Records], count: int, like: LazyArray, fill: float | None = None
) -> Iterator[np.ndarray]:
    """Turn (row numbers, rows) chunks into `count` rows in order. Rows that nobody gave hold `fill`.

    A row given twice raises `RepeatedRow`. Without `fill`, a missing one raises `MissingRow`.
    """
    step = max(1, BUCKET_BYTES // max(8, like.row_bytes))
    dealt = ((chunk[0] // step, chunk) for chunk in chunks if len(chunk[0]))
    for bucket, pieces in enumerate(regroup(work, dealt, -(-count // step))):
        start = bucket * step
        block = np.full((min(step, count - start), *like.shape[1:]), fill or 0, like.dtype)
        uses = np.zeros(len(block), np.int32)
        for positions, rows in pieces:
            block[positions - start] = rows
            np.add.at(uses, positions - start, np.int32(1))
        if uses.max() > 1:
            raise RepeatedRow(start + int(uses.argmax()))
        if fill is None and uses.min() == 0:
            raise MissingRow(start + int(uses.argmin()))
        yield block


class RepeatedRow(Exception):
    pass


class MissingRow(Exception):
    pass


def repeated(positions: LazyArray, node: int) -> InvalidInputError:
    uses = np.concatenate([np.flatnonzero(chunk == node)[:2] + start for start, chunk in positions.numbered()])
    first, second = positions.where(int(uses[0])), positions.where(int(uses[1]))
    return InvalidInputError(f"{second}: this node already has a row, at {first}")


def arranged(work: Work, rows: LazyArray, positions: LazyArray, count: int, fill: float | None = None) -> LazyArray:
    """A table of `count` nodes in which `rows[i]` lies at `positions[i]`. The positions must be in range."""

    def read() -> Iterator[np.ndarray]:
        try:
            yield from place(work, together(positions, rows), count, rows, fill)
        except RepeatedRow as error:
            raise repeated(positions, error.args[0]) from None
        except MissingRow as error:
            raise InvalidInputError(
                f"{rows.origin} has {len(rows):,} rows for {count:,} nodes: node {error.args[0]} has none"
            ) from None

    return LazyArray(rows.origin, (count, *rows.shape[1:]), rows.dtype, read)
