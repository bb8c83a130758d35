"""Numbering the copies, and finding the slot that serves each id of the trace, out of core.

Slots number the hot rows, hottest first, then the copies in the order of their keys, then the table's own rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._arrays import stable_order
from ..io.kernels import partition, partition_by
from ..io.threads import in_parallel
from ..storage.scratch import Buckets
from .accesses import RowRange, Uses
from .costs import Readership
from .layouts import NO_COPIES, Copies, Layout, Packed

_HOT_ROW = np.dtype([("slot", np.int64), ("id", np.int64)])
_MAX_INT32 = 2**31 - 1


class _Assigned(NamedTuple):
    rows: RowRange
    hot: np.ndarray
    uses: Uses
    copies: Copies
    """For the first rows of `uses`; the rest stay in the table."""
    bounds: np.ndarray
    """The keys at which this range's copies are cut into buckets."""


def marked_ranges(demand: Readership, doing: str) -> Iterator[tuple[RowRange, np.ndarray]]:
    """Each range, with its hot rows marked."""
    threshold = demand.hot.threshold
    ties = demand.hot.ties
    for rows in demand.table.ranges(doing):
        yield rows, rows.hot(threshold, ties)
        ties = max(0, ties - int(np.count_nonzero(rows.batch_counts == threshold)))


class Slots:
    """Makes at most `capacity` copies. The constructor orders them; then run `copies` to its end, then the rest."""

    def __init__(self, demand: Readership, layout: Layout | None, capacity: int) -> None:
        self._demand = demand
        self._table = demand.table
        self._layout = layout
        self._capacity = capacity
        self.copy_count = self.packed_count = 0
        self.chunk_rows = np.zeros(demand.reader_count, np.int64) if isinstance(layout, Packed) else None
        picks = layout.assign(demand.uses).keys if layout else np.empty(0, np.int64)
        count = int(len(picks) * demand.scale) // self._table.step + 1
        chosen = stable_order(picks)[np.arange(1, count) * len(picks) // count]
        self._bound_keys = picks[chosen]
        self._bound_places = chosen * demand.scale
        keys = self._collect()
        self.first_table_slot = demand.hot_rows + self.copy_count
        self.slot_count = self.first_table_slot + self._table.record.rows
        self._ranks = self._rank(keys)
        self._answers = Buckets(self._table.folder, np.min_scalar_type(self.slot_count), len(self._table.chunks))
        # For each count of batches, the slot of the next hot row that is in so many.
        self._next_hot = np.cumsum(self._table.histogram[::-1])[::-1] - self._table.histogram
        self._hot_bounds = np.arange(self._table.step, demand.hot_rows, self._table.step)
        self._hot = Buckets(self._table.folder, _HOT_ROW, len(self._hot_bounds) + 1)

    def _assigned(self, doing: str) -> Iterator[_Assigned]:
        """Both passes work the layout out afresh, which costs less than spooling it."""
        room = self._capacity

        def laid_out(marked: tuple[RowRange, np.ndarray]) -> tuple[RowRange, np.ndarray, Uses, Copies]:
            rows, hot = marked
            uses = rows.uses(hot, self._demand.window)
            return rows, hot, uses, self._layout.assign(uses) if self._layout and room else NO_COPIES

        threads = max(1, self._table.threads // 2)  # the others sort the ranges
        for rows, hot, uses, copies in in_parallel(laid_out, marked_ranges(self._demand, doing), threads):
            served = np.searchsorted(copies.copy_of, min(room, _MAX_INT32))
            copies = Copies(copies.copy_of[:served], copies.keys[:room]) if room else NO_COPIES
            # Any number of copies may share a key. The earlier ranges' go below its bound, and the later ones' above.
            bounds = self._bound_keys + (self._capacity - room < self._bound_places)
            room -= len(copies.keys)
            yield _Assigned(rows, hot, uses, copies, bounds)

    def _collect(self) -> Buckets:
        keys = Buckets(self._table.folder, np.int64, len(self._bound_keys) + 1)
        for *_, copies, bounds in self._assigned("laying out"):
            order, cuts = partition_by(copies.keys, bounds)
            keys.add(copies.keys[order], cuts)
            self.copy_count += len(order)
            self.packed_count += int(np.count_nonzero(np.bincount(copies.copy_of) == 1))
            if self.chunk_rows is not None:
                self.chunk_rows += np.bincount(copies.keys, minlength=len(self.chunk_rows))
        return keys

    def _rank(self, keys: Buckets) -> Buckets:
        """Each copy's position on disk, dealt back to the range that it came from."""
        ranks = Buckets(self._table.folder, np.min_scalar_type(self.copy_count), self._table.range_count)
        done = 0
        orders = in_parallel(lambda bucket: stable_order(keys.read(bucket)), range(keys.count), self._table.threads)
        for bucket, order in enumerate(orders):
            rank = np.empty_like(order)
            rank[order] = np.arange(done, done + len(order))
            ranks.add(rank, keys.cuts_of(bucket))
            done += len(order)
        return ranks

    def _number_hot(self, ids: np.ndarray, batch_counts: np.ndarray) -> np.ndarray:
        """The slots of the next hot rows."""
        order = stable_order(batch_counts)
        sizes = np.bincount(batch_counts, minlength=len(self._next_hot))
        slots = np.empty_like(order)
        slots[order] = np.arange(len(order)) + np.repeat(self._next_hot - np.cumsum(sizes) + sizes, sizes)
        self._next_hot += sizes
        order, cuts = partition_by(slots, self._hot_bounds)
        self._hot.add(np.rec.fromarrays([slots[order], ids[order]], _HOT_ROW), cuts)
        return slots

    def hot_ids(self) -> Iterator[np.ndarray]:
        """Hottest first, a step at a time."""
        for bucket in range(self._hot.count):
            pairs = self._hot.read(bucket)
            ids = np.empty(len(pairs), np.int64)
            ids[pairs["slot"] - bucket * self._table.step] = pairs["id"]
            yield ids

    def copies(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields (each copy's row, ascending; its position among the copies), a range at a time."""
        table = self._table
        chunk_of = np.repeat(
            np.arange(len(table.chunks), dtype=np.int32), [last - first for first, last in table.chunks]
        )
        for number, (rows, hot, uses, copies, bounds) in enumerate(self._assigned("packing")):
            positions = np.empty(len(copies.keys), np.int64)
            positions[partition_by(copies.keys, bounds)[0]] = self._ranks.read(number)
            use_rows = np.repeat(uses.rows, np.diff(uses.starts))
            served = len(copies.copy_of)
            copy_rows = np.empty_like(positions)
            copy_rows[copies.copy_of] = use_rows[:served]

            use_slots = np.append(use_rows + self.first_table_slot, 0)  # hot accesses index the last, and are set below
            use_slots[:served] = positions[copies.copy_of] + self._demand.hot_rows
            slots = use_slots[uses.use_of]
            hot_slots = self._number_hot(rows.rows[hot], rows.batch_counts[hot])
            slots[uses.use_of < 0] = np.repeat(hot_slots, np.diff(rows.starts)[hot])
            order, cuts = partition(chunk_of[rows.batches()], len(table.chunks))
            self._answers.add(slots[order], cuts)
            del rows, uses, copies, use_rows, use_slots, slots, order
            yield copy_rows, positions

    def of_trace(self) -> Iterator[np.ndarray]:
        """The slot of each id, in the trace's order, a chunk of batches at a time."""
        return in_parallel(self._of_chunk, range(len(self._table.chunks)), self._table.threads)

    def _of_chunk(self, number: int) -> np.ndarray:
        table = self._table
        order = stable_order(table.trace.ids(table.table, *table.chunks[number]))  # as the answers came
        slots = np.empty_like(order)
        slots[order] = self._answers.read(number)
        return slots
