"""One table's share of a trace, turned from batch order into row order, a range of rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._arrays import check_range
from .._progress import tracked
from ..io import kernels
from ..io.kernels import BATCH_BITS
from ..io.threads import in_parallel
from ..storage.records import TableRecord
from ..storage.scratch import Buckets
from .order import mix
from .trace import Trace

SAMPLE_ACCESSES = 200_000
PICKS_PER_RANGE = 64


@dataclass(frozen=True)
class Uses:
    """Who reads each cold row: rows[i] is read by readers[starts[i] : starts[i + 1]], ascending and distinct.

    A reader is one window of adjacent batches.
    """

    rows: np.ndarray
    readers: np.ndarray
    starts: np.ndarray
    use_of: np.ndarray
    """For each access, its position in `readers`, or -1 if its row is hot."""


class RowRange:
    """Ascending accesses, each `row << BATCH_BITS | batch`, grouped by row."""

    def __init__(self, accesses: np.ndarray) -> None:
        self.accesses = accesses
        self.rows, self.starts, self.batch_counts = kernels.group_rows(accesses)

    def batches(self) -> np.ndarray:
        return self.accesses & ((1 << BATCH_BITS) - 1)

    def hot(self, threshold: int, ties: int) -> np.ndarray:
        """Marks the rows in more than `threshold` batches, and the first `ties` in exactly that many."""
        hot = self.batch_counts > threshold
        hot[np.flatnonzero(self.batch_counts == threshold)[:ties]] = True
        return hot

    def uses(self, hot: np.ndarray, window: int) -> Uses:
        cold = ~hot
        return Uses(self.rows[cold], *kernels.list_uses(self.accesses, self.starts, cold, window))


def cut_evenly(offsets: np.ndarray, most: int) -> list[int]:
    """Bounds that group the items between `offsets` into runs of at most `most`, or of one item if it is larger."""
    bounds = [0]
    while bounds[-1] < len(offsets) - 1:
        bounds.append(max(bounds[-1] + 1, int(np.searchsorted(offsets, offsets[bounds[-1]] + most, "right")) - 1))
    return bounds


def quantiles(picks: np.ndarray, count: int) -> np.ndarray:
    """Up to `count - 1` distinct values that cut `picks` into equal shares."""
    return np.unique(np.sort(picks)[np.arange(1, count) * len(picks) // count]) if len(picks) else picks


class Accesses:
    """Spools the accesses by row range, each of about `step` of them, and surveys them once.

    `histogram[c]` counts the rows that are in c batches. `sample` holds every access to a random share of the
    rows, or to all of them in a small trace.
    """

    def __init__(
        self,
        folder: Path,
        trace: Trace,
        table: int,
        record: TableRecord,
        step: int,
        threads: int,
        progress: bool | None,
    ) -> None:
        self.threads = threads
        self.folder = folder
        self.trace = trace
        self.table = table
        self.record = record
        self.step = step
        self.name = trace.record.tables[table].name
        self.progress = progress
        self.offsets = trace.id_offsets[table]
        self.count = int(self.offsets[-1])
        self.chunks = list(itertools.pairwise(cut_evenly(self.offsets, step)))
        self._ranges = self._deal()
        self.range_count = self._ranges.count
        self.histogram = np.zeros(trace.record.batches + 1, np.int64)
        self.sample = self._survey()
        self.is_sampled_whole = len(self.sample.accesses) == self.count

    def _deal(self) -> Buckets:
        random = np.random.default_rng(0)
        picks = [np.empty(0, np.int64)]
        for chunk in self.chunks if self.count > self.step else ():
            ids = self.trace.ids(self.table, *chunk)
            picks.append(random.choice(ids, -(-len(ids) * PICKS_PER_RANGE // self.step)))
        bounds = quantiles(np.concatenate(picks), -(-self.count // self.step)) << BATCH_BITS
        ranges = Buckets(self.folder, np.int64, len(bounds) + 1)
        for accesses in tracked(
            in_parallel(self._sorted_chunk, self.chunks, self.threads),
            f"sorting the ids of {self.name}",
            self.progress,
            len(self.chunks),
        ):
            ranges.add(accesses, np.r_[0, np.searchsorted(accesses, bounds), len(accesses)])
        return ranges

    def _sorted_chunk(self, chunk: tuple[int, int]) -> np.ndarray:
        first, last = chunk
        accesses = self.trace.ids(self.table, first, last)
        check_range(accesses, self.record.rows, f"table {self.name!r}, which the plan's batches read")
        accesses <<= BATCH_BITS
        accesses |= np.repeat(np.arange(first, last), np.diff(self.offsets[first : last + 1]))
        accesses.sort()
        return accesses

    def _survey(self) -> RowRange:
        share = max(SAMPLE_ACCESSES, PICKS_PER_RANGE * 8 * self.range_count) / max(self.count, 1)
        parts = []
        for rows in self.ranges("counting"):
            self.histogram += np.bincount(rows.batch_counts, minlength=len(self.histogram))
            chosen = mix(rows.rows) < np.uint64(share * 2**64) if share < 1 else np.ones(len(rows.rows), bool)
            parts.append(rows.accesses[np.repeat(chosen, np.diff(rows.starts))])
        return RowRange(np.concatenate(parts))

    def _range(self, number: int) -> RowRange:
        accesses = self._ranges.read(number)
        accesses.sort()
        return RowRange(accesses)

    def ranges(self, doing: str) -> Iterable[RowRange]:
        label = f"{doing} the rows of {self.name}"
        count = self.range_count
        return tracked(in_parallel(self._range, range(count), self.threads), label, self.progress, count)
