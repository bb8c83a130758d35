"""Choosing the window, the hot set and the layout that cost least within the budgets."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..io.backend import Device
from ..io.native import PAGE_BYTES
from .accesses import Accesses
from .costs import Readership, choose_hot
from .layouts import Chained, Layout, MinHash, Packed, minhash_values, stand_in_values

LAYOUTS = ("auto", "minhash")
UNLIMITED_BYTES = 1 << 62
DIRECT_WINDOW = 2
"""A window this small needs no buffer: it is read straight into its batches, which prefetch holds anyway."""
_INDEX_BYTES = 24  # for each id of a window: its slot, and two words to sort it
_BUFFER_GROWTH = 1.01  # beyond what a window's buffer needs, so that the search for its size ends soon
_ASSEMBLY_BYTES_PER_SECOND = 20e9  # the device idles while batches are copied out of a window
_SAMPLING_MARGIN = 0.01  # about four standard errors of the estimated number of copies
_PRICES = [*2.0 ** np.arange(-24, 12, 1 / 16), 1e12]  # in requests for each 4 KiB of copies
_RUNGS_PER_TABLE = 20
_CONTENDER = 1.1  # a candidate within this factor of the best is also tried on smaller budgets


def batches_per_read(window: int, buffered: bool) -> int:
    """How many batches one job of a replay reads. Out of a window's buffer they are taken singly."""
    return 1 if buffered else min(window, DIRECT_WINDOW)


@dataclass(frozen=True)
class Candidate:
    """A layout for each table, or None to read the table itself, with the estimates that ranked it."""

    demands: Sequence[Readership]
    window: int
    window_rows: Sequence[int]
    gap_bytes: int
    layouts: Sequence[Layout | None]
    copy_bytes: Sequence[float]
    limit_bytes: float
    """The part of the disk budget that it was made for."""
    seconds: float

    @property
    def name(self) -> str:
        return next((layout.name for layout in self.layouts if layout), "table")


class _Candidates:
    """Makes them, for one window size."""

    def __init__(self, tables: list[Accesses], window: int, memory_bytes: int, device: Device, gap_bytes: int) -> None:
        self.window = window
        self._device = device
        self._gap_bytes = gap_bytes
        self.window_rows = [0] * len(tables)
        reserved_bytes = 0
        index_bytes = 0
        while True:  # the buffer comes out of the hot set, and a smaller hot set needs a larger buffer
            hot_sets = choose_hot(tables, memory_bytes - reserved_bytes)
            self.demands = [Readership(table, hot, window) for table, hot in zip(tables, hot_sets, strict=True)]
            if window > DIRECT_WINDOW:
                self.window_rows = [demand.window_rows() for demand in self.demands]
                index_bytes = sum(_INDEX_BYTES * demand.table.count // demand.reader_count for demand in self.demands)
            buffer_bytes = sum(rows * d.row_bytes for rows, d in zip(self.window_rows, self.demands, strict=True))
            self.fits = buffer_bytes + index_bytes <= reserved_bytes
            if self.fits or reserved_bytes == memory_bytes:
                break
            reserved_bytes = min(memory_bytes, math.ceil(_BUFFER_GROWTH * (buffer_bytes + index_bytes)))
        if not self.fits:
            room_bytes = max(0, memory_bytes - index_bytes)
            self.window_rows = [rows * room_bytes // max(buffer_bytes, 1) for rows in self.window_rows]
        self._assembly_seconds = assembly_seconds(tables, self.window_rows)
        self._exact = all(table.is_sampled_whole for table in tables)
        self._counted: dict[tuple[str, float], float] = {}

    def _cost(self, make: Callable[[Readership], Layout | None], limit_bytes: float, share: float = 1) -> Candidate:
        layouts = [make(demand) for demand in self.demands]
        seconds = self._assembly_seconds
        copy_bytes = []
        for demand, layout in zip(self.demands, layouts, strict=True):
            spent, rows = demand.seconds(layout, self._device, self._gap_bytes, share)
            seconds += spent
            copy_bytes.append(rows * demand.row_bytes)
        shape = (self.demands, self.window, self.window_rows, self._gap_bytes)
        return Candidate(*shape, layouts, copy_bytes, limit_bytes, seconds)

    def usable_bytes(self, limit_bytes: float, counted: bool = False) -> float:
        """What to aim for: each table's copies end on a whole page, and a sample may undercount them."""
        margin = 0 if counted or self._exact else _SAMPLING_MARGIN
        return max(0, limit_bytes - PAGE_BYTES * (len(self.demands) - 1)) * (1 - margin)

    def table(self) -> Candidate:
        return self._cost(lambda demand: None, 0)

    def packed(self, limit_bytes: float) -> Candidate:
        return self._cost(lambda demand: Packed(demand.reader_count), limit_bytes)

    def _first_within(
        self, limit_bytes: float, family: str, options: Sequence, count: Callable[[Readership, Any], int]
    ) -> tuple[Any, float]:
        """The first option whose copies fit; later options make fewer, and the last makes one for each row.

        If even that is too many, the later rows stay in the table, so that only that part of it is scanned. The
        share of the rows that get a copy is returned too.
        """

        def copy_bytes(option: float) -> float:
            if (family, option) not in self._counted:
                self._counted[family, option] = sum(count(d, option) * d.scale * d.row_bytes for d in self.demands)
            return self._counted[family, option]

        room_bytes = self.usable_bytes(limit_bytes)
        if copy_bytes(options[-1]) > room_bytes:
            return options[-1], room_bytes / copy_bytes(options[-1])
        return options[bisect.bisect_left(options, True, key=lambda option: copy_bytes(option) <= room_bytes)], 1

    def chained(self, limit_bytes: float) -> Candidate:
        def at(demand: Readership, price: float) -> Chained:
            return Chained(demand.chain_model, price * demand.row_bytes / PAGE_BYTES)

        price, share = self._first_within(
            limit_bytes, "chained", _PRICES, lambda d, p: len(at(d, p).assign(d.uses).keys)
        )
        return self._cost(lambda demand: at(demand, price), limit_bytes, share)

    def minhash(self, limit_bytes: float, hashes: Callable[[int], np.ndarray] = minhash_values) -> Candidate:
        sizes = range(1, max((demand.reader_count for demand in self.demands), default=1) + 1)
        size, share = self._first_within(
            limit_bytes, "minhash", sizes, lambda d, s: int(MinHash.new_copies(d.uses, s).sum())
        )
        return self._cost(lambda demand: MinHash(demand.reader_count, size, hashes), limit_bytes, share)


def assembly_seconds(tables: list[Accesses], window_rows: Sequence[int]) -> float:
    moved_bytes = sum(table.count * table.record.row_bytes for table in tables)
    return moved_bytes / _ASSEMBLY_BYTES_PER_SECOND if any(window_rows) else 0.0


def _windows(batches: int) -> Iterator[int]:
    """Eight sizes to each doubling, up to where too few windows would be left to shuffle."""
    window = 1
    while window == 1 or window <= batches // 4:
        yield window
        window += 1 << max(0, window.bit_length() - 4)


def _rungs(tables: list[Accesses], packed_bytes: float, disk_bytes: float) -> Iterator[int]:
    """Budgets from `disk_bytes` down, on a ladder that does not depend on it. Round budgets are rungs."""
    step = Fraction(max(sum(table.record.nbytes for table in tables), PAGE_BYTES * _RUNGS_PER_TABLE), _RUNGS_PER_TABLE)
    while step >= 2 * PAGE_BYTES and 2 * _RUNGS_PER_TABLE * step > packed_bytes:
        step /= 2
    for rung in range(int((min(disk_bytes, 2 * packed_bytes) + PAGE_BYTES) / step), 0, -1):
        nbytes = int(rung * step) // PAGE_BYTES * PAGE_BYTES
        if nbytes <= disk_bytes:
            yield nbytes


class _Contender(NamedTuple):
    """A layout for one window size, which lower rungs of budget may suit better."""

    seconds: float
    make: Callable[[int], Candidate]
    rungs: Iterator[int]


def candidates(
    tables: list[Accesses], memory_bytes: int, disk_bytes: float, layout: str, window: int | None, device: Device
) -> list[Candidate]:
    """The cheapest choice of each kind that fits, cheapest first.

    The candidates are made for fixed rungs of budget, and those for lower rungs compete too. So a larger budget
    only adds candidates, and never gives a costlier plan.
    """
    if layout == "minhash":
        return [_Candidates(tables, window or 1, memory_bytes, device, 0).minhash(disk_bytes, stand_in_values)]
    disk_bytes -= disk_bytes % PAGE_BYTES
    found: list[Candidate] = []
    contenders: list[_Contender] = []

    def least_seconds() -> float:
        return min(choice.seconds for choice in found)

    for size in [window] if window else _windows(tables[0].trace.record.batches if tables else 0):
        maker = _Candidates(tables, size, memory_bytes, device, int(device.request_bytes))
        if not window and not maker.fits:
            break
        found.append(maker.table())
        packed = maker.packed(disk_bytes)
        ladder = functools.partial(_rungs, tables, sum(packed.copy_bytes), disk_bytes)
        if sum(packed.copy_bytes) <= maker.usable_bytes(disk_bytes, counted=size == 1):
            found.append(packed)
            continue
        rungs = ladder()
        top = next(rungs, None) if packed.seconds < least_seconds() else None  # nothing beats packing
        if top:
            found.append(maker.chained(top))
            contenders.append(_Contender(found[-1].seconds, maker.chained, rungs))
            screened = maker.minhash(top, stand_in_values)
            contenders.append(_Contender(screened.seconds, maker.minhash, ladder()))
            if screened.seconds > _CONTENDER * least_seconds():
                found.append(screened)
    for seconds, make, rungs in sorted(contenders, key=lambda contender: contender.seconds):
        for rung in rungs:
            if not rung or seconds > _CONTENDER * least_seconds():
                break
            found.append(make(rung))
            seconds = found[-1].seconds
    best: dict[str, Candidate] = {}
    for choice in sorted(found, key=lambda choice: choice.seconds):
        best.setdefault(choice.name, choice)
    return list(best.values())


def unplanned_seconds(tables: list[Accesses], memory_bytes: int, device: Device) -> float:
    """An epoch of plain gathers, with the same rows cached."""
    return _Candidates(tables, 1, memory_bytes, device, int(device.request_bytes)).table().seconds
