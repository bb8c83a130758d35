"""Choosing the window, the hot set and the layout that cost least within the budgets."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..io.backend import Device
from ..io.native import PAGE_BYTES
from .accesses import Accesses
from .costs import Demand, choose_hot
from .layouts import Chained, Layout, MinHash, Packed, stand_in_values

LAYOUTS = ("auto", "minhash")
DIRECT_WINDOW = 2
"""A window this small needs no buffer: it is read straight into its batches, which prefetch holds anyway."""
_INDEX_BYTES = 24  # for each id of a window: its slot, and two words to sort it
_ASSEMBLY_BYTES_PER_SECOND = 20e9  # the device idles while batches are copied out of a window
_SAMPLING_MARGIN = 0.01  # about four standard errors of the estimated number of copies
_PRICES = 2.0 ** np.arange(-24, 12, 1 / 16)  # in requests for each 4 KiB of copies
_SHARES = np.arange(1, 32) / 32


@dataclass(frozen=True)
class Choice:
    """A layout for each table, or None to read the table itself, with the estimates that ranked it."""

    demands: Sequence[Demand]
    window: int
    window_rows: Sequence[int]
    gap_bytes: int
    layouts: Sequence[Layout | None]
    copy_bytes: Sequence[float]
    seconds: float

    @property
    def name(self) -> str:
        return next((layout.name for layout in self.layouts if layout), "table")


class _Window:
    """The candidates for one window size."""

    def __init__(self, tables: list[Accesses], window: int, memory_bytes: int, device: Device, gap_bytes: int) -> None:
        self.window, self._device, self._gap_bytes = window, device, gap_bytes
        self.window_rows, held_bytes = [0] * len(tables), 0
        for _ in range(1 if window <= DIRECT_WINDOW else 4):  # a smaller hot set needs a larger window buffer
            hot_sets = choose_hot(tables, max(0, memory_bytes - held_bytes))
            self.demands = [Demand(table, hot, window) for table, hot in zip(tables, hot_sets, strict=True)]
            self._reserved_bytes = min(held_bytes, memory_bytes)
            if window > DIRECT_WINDOW:
                self.window_rows = [demand.window_rows() for demand in self.demands]
                held_bytes = self._buffer_bytes() + self._index_bytes()
        self.fits = held_bytes <= memory_bytes
        room_bytes = max(0, self._reserved_bytes - self._index_bytes())
        if self._buffer_bytes() > room_bytes:
            self.window_rows = [rows * room_bytes // self._buffer_bytes() for rows in self.window_rows]
        moved_bytes = sum(table.count * table.record.row_bytes for table in tables)
        self._assembly_seconds = moved_bytes / _ASSEMBLY_BYTES_PER_SECOND if window > DIRECT_WINDOW else 0

    def _buffer_bytes(self) -> int:
        return sum(rows * demand.row_bytes for rows, demand in zip(self.window_rows, self.demands, strict=True))

    def _index_bytes(self) -> int:
        return sum(_INDEX_BYTES * demand.table.count // demand.reader_count for demand in self.demands)

    def cost(self, make: Callable[[Demand], Layout | None], share: float = 1) -> Choice:
        layouts = [make(demand) for demand in self.demands]
        seconds, copy_bytes = self._assembly_seconds, []
        for demand, layout in zip(self.demands, layouts, strict=True):
            spent, rows = demand.seconds(layout, self._device, self._gap_bytes, share)
            seconds += spent
            copy_bytes.append(rows * demand.row_bytes)
        return Choice(self.demands, self.window, self.window_rows, self._gap_bytes, layouts, copy_bytes, seconds)

    def table(self) -> Choice:
        return self.cost(lambda demand: None)

    def packed(self) -> Choice:
        return self.cost(lambda demand: Packed(demand.reader_count))

    def _first_within(self, disk_bytes: float, options: Sequence, count: Callable[[Demand, float], int]) -> int:
        """The position of the first option whose copies fit; later options make fewer."""

        def fits(option: float) -> bool:
            return sum(count(d, option) * d.scale * d.row_bytes for d in self.demands) <= disk_bytes

        return bisect.bisect_left(options, True, key=fits)

    def chained(self, disk_bytes: float) -> Choice:
        def at(demand: Demand, price: float) -> Chained:
            return Chained(demand.chain_model, price * demand.row_bytes / PAGE_BYTES)

        prices = [*_PRICES, 1e12]
        found = self._first_within(disk_bytes, prices, lambda d, price: len(at(d, price).assign(d.uses).keys))
        if found < len(prices):
            return self.cost(lambda demand: at(demand, prices[found]))
        # Not even one copy of each row fits, so the later rows stay in the table, and only that part is scanned.
        shares = _SHARES[::-1].tolist()
        found = self._first_within(disk_bytes, shares, lambda demand, share: round(len(demand.uses.rows) * share))
        return self.cost(lambda demand: at(demand, prices[-1]), shares[found]) if found < len(shares) else self.table()

    def minhash(self, disk_bytes: float) -> Choice:
        sizes = range(1, max((demand.reader_count for demand in self.demands), default=1) + 1)
        found = self._first_within(disk_bytes, sizes, lambda d, size: int(MinHash.new_copies(d.uses, int(size)).sum()))
        needed = sum(len(demand.uses.rows) * demand.scale * demand.row_bytes for demand in self.demands)
        size, share = (sizes[found], 1.0) if found < len(sizes) else (sizes[-1], disk_bytes / needed)
        return self.cost(lambda demand: MinHash(demand.reader_count, size, stand_in_values), share)


def _windows(batches: int) -> Iterator[int]:
    """About four sizes to each doubling, up to where too few windows would be left to shuffle."""
    window = 1
    while window == 1 or window <= batches // 4:
        yield window
        window += 1 << max(0, window.bit_length() - 3)


def candidates(
    tables: list[Accesses], memory_bytes: int, disk_bytes: float, layout: str, window: int | None, device: Device
) -> list[Choice]:
    """The cheapest choice of each kind that fits, cheapest first."""
    usable_bytes = max(0, disk_bytes - PAGE_BYTES * len(tables))  # each table's copies end on a whole page
    sampled = any(len(table.sample.accesses) < table.count for table in tables)
    safe_bytes = usable_bytes * (1 - _SAMPLING_MARGIN * sampled)
    if layout == "minhash":
        return [_Window(tables, window or 1, memory_bytes, device, 0).minhash(usable_bytes)]

    best: dict[str, Choice] = {}
    for size in [window] if window else _windows(tables[0].trace.record.batches if tables else 0):
        options = _Window(tables, size, memory_bytes, device, int(device.request_bytes))
        if not window and not options.fits:
            break
        found, packed = [options.table()], options.packed()
        if sum(packed.copy_bytes) <= (usable_bytes if size == 1 else safe_bytes):
            found.append(packed)
        elif not best or packed.seconds < min(choice.seconds for choice in best.values()):  # nothing beats packing
            found += [options.chained(safe_bytes), options.minhash(safe_bytes)]
        for choice in found:
            if choice.name not in best or choice.seconds < best[choice.name].seconds:
                best[choice.name] = choice
    return sorted(best.values(), key=lambda choice: choice.seconds)


def unplanned_seconds(tables: list[Accesses], memory_bytes: int, device: Device) -> float:
    """An epoch of plain gathers, with the same rows cached."""
    return _Window(tables, 1, memory_bytes, device, int(device.request_bytes)).table().seconds
