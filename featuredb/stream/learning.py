"""Learning which rows to keep hot, from the requests that a stream sees.

Requests are counted in periods. At a period's end, a ranking by its counts is tried on requests from well before it,
so that it wins only if popularity lasts: a scan that lingers here and there does not replace the hot rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from ..io.buffers import aligned_bytes
from ..io.lanes import clear_requests
from ..io.native import PAGE_BYTES, page_ceil
from ..io.shared import shared_bytes
from ..storage.records import TableRecord
from .parcels import Parcel

_LEAST_ROW_BYTES = 32  # a count takes one
_MEMORY_SHARE = 1 / 8
_FIRST_REQUESTS_PER_HOT_ROW = 4
_LONGEST_PERIOD = 16  # times the first, so that a change of habit is noticed
_SAMPLED_BATCHES = 8  # at the start of each period, which is no shorter
_SAMPLED_IDS = 4096  # of each of those
_HEADER = np.dtype([("generation", np.int64), ("period", np.int64)])

AskedIds = Mapping[str, np.ndarray]
"""Some requested ids, by table."""


def counted_tables(tables: Mapping[str, TableRecord], memory_bytes: int) -> dict[str, int]:
    """The row counts of those that get counts: the widest, for as long as the counts take little of the memory."""
    counted = {}
    room = memory_bytes * _MEMORY_SHARE
    for name, table in sorted(tables.items(), key=lambda item: -item[1].row_bytes):
        if table.row_bytes >= _LEAST_ROW_BYTES and 0 < table.rows <= room:
            counted[name] = table.rows
            room -= table.rows
    return counted


class Learner:
    """With a `shared_name`, the processes that give the same one add to the same counts, and renew their hot rows
    when any one of them finds that worth while."""

    def __init__(self, row_counts: Mapping[str, int], batches_to_fill: float, shared_name: str | None) -> None:
        """`batches_to_fill` is how many ask for as many rows as can be hot."""
        starts = np.cumsum([PAGE_BYTES, *map(page_ceil, row_counts.values())]).tolist()
        memory = shared_bytes(shared_name, starts[-1], None) if shared_name else None
        memory = aligned_bytes(starts[-1]) if memory is None else memory
        self.requests = {name: memory[at:][:rows] for (name, rows), at in zip(row_counts.items(), starts, strict=False)}
        """For each row, how often it was asked for in this period. Native threads add to them."""
        self._shared = memory[: _HEADER.itemsize].view(_HEADER)[0]
        self.generation = int(self._shared["generation"])
        """How often the hot rows that this process holds have been renewed."""
        self._first_length = max(int(_FIRST_REQUESTS_PER_HOT_ROW * batches_to_fill), _SAMPLED_BATCHES)
        self._sample: dict[str, list[np.ndarray]] = {}
        self._earlier_sample: AskedIds = {}
        self._period = int(self._shared["period"])
        self._batches_seen = 0

    def _follow_period(self) -> None:
        if self._period != self._shared["period"]:
            self._earlier_sample = {name: np.concatenate(parts) for name, parts in self._sample.items()}
            self._period = int(self._shared["period"])
            self._batches_seen = 0
            self._sample = {}

    def begin_period(self) -> None:
        for counts in self.requests.values():
            clear_requests(counts)
        self._shared["period"] += 1

    def see(self, parcel: Parcel, is_renewal_worth_it: Callable[[AskedIds], bool]) -> bool:
        """Whether the hot rows are now to be renewed. The counts then stay until `begin_period`."""
        self._batches_seen += 1
        if self._batches_seen <= _SAMPLED_BATCHES:
            for name, ids in parcel.ids.items():
                if name in self.requests:
                    self._sample.setdefault(name, []).append(ids[:: len(ids) // _SAMPLED_IDS + 1].copy())
        if self._batches_seen % _SAMPLED_BATCHES:
            return False
        self._follow_period()
        doublings = min(max(self._period - 1, 0), _LONGEST_PERIOD.bit_length())
        length = self._first_length * min(2**doublings, _LONGEST_PERIOD)
        if self._batches_seen >= length and self.generation == self._shared["generation"]:
            if self._earlier_sample and is_renewal_worth_it(self._earlier_sample):
                self._shared["generation"] = self.generation + 1
            else:
                self.begin_period()
                self._follow_period()
        return bool(self.generation < self._shared["generation"])

    def begin_generation(self) -> None:
        self.generation = int(self._shared["generation"])

    def end_renewal(self) -> None:
        self._follow_period()
