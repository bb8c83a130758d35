"""The cost model of a stream: how to spend its memory and disk. docs/streams.md describes the methods.

Costs are for one batch. A sweep's are arrays, with a row for each window and a column for each number of ranges.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..delivery.prefetch import MAX_CHORES
from ..io.backend import Device, scattered_reads
from ..io.lanes import WORKSPACE_BYTES_PER_ROW, HotIndex
from ..io.native import PAGE_BYTES, page_ceil
from .options import Budget
from .ranking import Curve
from .speeds import Speeds

MAX_WINDOW = 16384
WRITE_BYTES = 256 << 10
"""Parcels that are spilled go out together, once there are this many bytes of them."""

_UNKNOWN_BATCHES, _UNKNOWN_WINDOW, _EPOCHS = 10_000, 4096, 10
_SWEPT_ROW_SECONDS = 4e-8  # to deal, pack and find it, however narrow it is
_PYTHON_SECONDS = 1e-4  # for each table: to read a batch, to let it join a sweep, or to take a step
_GAIN = {"direct": 1.0, "scan": 1.1, "packing": 1.25}  # what each must win by: writes wear an SSD
_SWEEPS = (("scan", False), ("packing", False), ("packing", True))  # and whether parcels wait in scratch
_CLOSE_ENOUGH = 1.005
_HOT_SHARES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.96, 1)
_SMALL_SHARES = (0, 0.06, 0.25, 0.5, 0.9)
_BLOCKS_PER_RANGE, _BLOCK_BYTES = 32, 1 << 20
_RANGES = np.geomspace(4, 4096, 21).round()[None, :]
_SLACK = 1.1  # batches differ in size
_SUM_SHARE = 8 / PAGE_BYTES


@dataclass(frozen=True)
class Demand:
    """What a batch asks of one table."""

    rows: int
    row_bytes: int
    asked: float
    direct: tuple[float, float]
    """The bytes and requests that read them from the table, if none is hot."""
    hits: Curve
    sent_row_bytes: int
    """What a row takes on a device."""
    is_counted: bool = False
    """Whether each row has a byte that counts its requests."""

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def fixed_bytes(self) -> float:
        """The memory for its checksums and its counts."""
        return self.nbytes * _SUM_SHARE + self.rows * self.is_counted


@dataclass(frozen=True)
class Load:
    tables: Sequence[Demand]
    parcel_bytes: float
    object_bytes: int
    batches: int | None
    """How many there are, if they end."""
    epoch: int | None
    """Or how many make an epoch, if they go on."""
    device: Device
    speeds: Speeds

    @property
    def horizon(self) -> int:
        """The batches that share the cost of loading the hot rows."""
        return self.batches or (_EPOCHS * self.epoch if self.epoch else _UNKNOWN_BATCHES)


class Blocks(NamedTuple):
    """The room for one table's packed rows."""

    total: Any
    rows: Any
    nbytes: Any
    group_rows: Any


@dataclass(frozen=True)
class SweepShape:
    window: Any
    """About how many batches wait at once."""
    ranges: Any
    at_once: bool
    """The whole stream fits, so its batches need not be spread over the ranges."""
    blocks: Sequence[Blocks | None]
    places: Any
    waiting_bytes: Any
    """The memory for what waits."""
    spill_bytes: Any
    """The scratch for parcels, or 0 if they wait in memory."""


@dataclass(frozen=True)
class Choice:
    method: str
    hot_rows: Sequence[int]
    """With those on the device."""
    seconds: Any
    bytes_read: Any
    bytes_written: Any = 0
    memory_bytes: Any = 0
    scratch_bytes: Any = 0
    sweep: SweepShape | None = None


def reserved_blocks(ranges: Any) -> Any:
    """Each range's rows may leave the first and the last of their blocks partly unused."""
    return 2 * (ranges + 1)


def capacity_rows(blocks: Blocks, ranges: int) -> int:
    return (blocks.total - reserved_blocks(ranges)) * blocks.rows


def _shares(tables: Sequence[Demand], nbytes: float, held: Sequence[int], small_share: float) -> list[int]:
    """Adds rows of `nbytes` to those `held`. The smallest tables are taken whole, up to `small_share` of that, and the
    others share the rest by the bytes that are asked of them."""
    rows, open_tables = list(held), [i for i, table in enumerate(tables) if table.asked * table.row_bytes]

    def lacking(i: int) -> int:
        return (tables[i].rows - held[i]) * tables[i].row_bytes

    allowed = nbytes * small_share
    for i in sorted(open_tables, key=lacking):
        if (allowed := allowed - lacking(i)) >= 0:
            rows[i], nbytes = tables[i].rows, nbytes - lacking(i)
            open_tables.remove(i)
    weights = {i: tables[i].asked * tables[i].row_bytes for i in open_tables}
    for i in sorted(open_tables, key=lambda i: lacking(i) / weights[i]):
        more = min(lacking(i), nbytes * weights[i] / sum(weights.values())) // tables[i].row_bytes
        rows[i], nbytes = rows[i] + int(more), nbytes - more * tables[i].row_bytes
        del weights[i]
    return rows


def device_rows(load: Load, budget: Budget) -> list[int]:
    tables = [dataclasses.replace(table, row_bytes=table.sent_row_bytes) for table in load.tables]
    return _shares(tables, budget.device, [0] * len(tables), 0.25)


def index_bytes(rows: int, hot_rows: int, on_device: int) -> int:
    return HotIndex.bytes_for(rows, bool(hot_rows) + bool(on_device))


def _direct_reads(table: Demand, cold: float, gap_bytes: float) -> tuple[float, float]:
    """The model knows how reads thin out as rows turn hot; the first batches know how close together their rows lie."""
    if not cold * table.row_bytes:
        return 0, 0
    whole, part = (
        scattered_reads(min(rows, table.rows), min(rows, table.rows), 1, table.rows, table.row_bytes, gap_bytes)
        for rows in (table.asked, cold)
    )
    return table.direct[0] * part[0] / whole[0], min(table.direct[1] * part[1] / whole[1], max(cold, 1))


def _plain(load: Load, budget: Budget, hot_rows: Sequence[int]) -> tuple[Choice, list[float]]:
    """Direct reads, and the cold rows that a batch asks of each table."""
    device, colds, seconds, nbytes, memory = load.device, [], 0.0, 0.0, 0.0
    for table, hot, moved in zip(load.tables, hot_rows, device_rows(load, budget), strict=True):
        is_all_hot = hot == table.rows or not table.row_bytes
        colds.append(0 if is_all_hot else max(table.asked * (1 - table.hits(hot)), table.asked / 100))
        reads = _direct_reads(table, colds[-1], device.request_bytes)
        seconds += device.seconds(*reads) + table.asked * table.row_bytes / load.speeds.copying + _PYTHON_SECONDS
        if hot:
            loading = scattered_reads(hot, hot, 1, table.rows, table.row_bytes, device.request_bytes)
            seconds += device.seconds(*loading) / load.horizon
        nbytes += reads[0]
        memory += max(hot - moved, 0) * table.row_bytes + index_bytes(table.rows, hot, moved) + table.fixed_bytes
    return Choice("direct", hot_rows, seconds, nbytes, memory_bytes=memory), colds


def _cold_bytes(load: Load, colds: list[float]) -> float:
    return sum(cold * table.row_bytes for cold, table in zip(colds, load.tables, strict=True))


def _blocks(table: Demand, cold: float, held: Any, window: Any, ranges: Any, on_disk: bool) -> Blocks:
    needed = np.ceil(held * cold)
    nbytes = np.minimum(needed * table.row_bytes / (_BLOCKS_PER_RANGE * ranges), _BLOCK_BYTES)
    nbytes = page_ceil(np.maximum(nbytes, table.row_bytes)) if on_disk else nbytes
    rows = np.maximum(nbytes // table.row_bytes, 1)
    nbytes = page_ceil(rows * table.row_bytes) if on_disk else rows * table.row_bytes
    group_rows = np.ceil(1.25 * window * cold / ranges / rows) * rows
    return Blocks(np.ceil(needed / rows) + reserved_blocks(ranges), rows, nbytes, group_rows)


def _swept(
    load: Load, plain: Choice, colds: list[float], window: Any, at_once: bool, method: str, spills: bool
) -> Choice:
    device, ranges, on_disk = load.device, _RANGES, method == "packing"
    held = (
        window * _SLACK if at_once else window * (ranges + 3) / (2 * ranges) + 0.5
    )  # a batch is half packed, on average
    turns = 1 / window + (1 / load.batches if load.batches and not at_once else 0)
    waiting = np.ceil(window * _SLACK * (1 if at_once else (ranges + 2) / ranges)) + 1
    places = np.minimum(np.ceil(waiting * _SLACK), MAX_WINDOW)
    spill_bytes = page_ceil(waiting * page_ceil(load.parcel_bytes)) * spills
    waiting_bytes = waiting * (load.object_bytes + load.parcel_bytes * (not spills))
    memory = plain.memory_bytes + (MAX_CHORES * max(load.parcel_bytes, WRITE_BYTES) if spills else 0)
    seconds, scratch = plain.seconds, spill_bytes
    nbytes = written = page_ceil(load.parcel_bytes) * spills
    requests: Any = 2 * spills
    every = []
    total_bytes = _cold_bytes(load, colds)
    for table, hot, cold in zip(load.tables, plain.hot_rows, colds, strict=True):
        spare = 1 if cold * table.row_bytes > total_bytes / 4 else 1.3  # so that a minor table never holds the rest up
        every.append(blocks := _blocks(table, cold, held * spare, window, ranges, on_disk) if cold else None)
        if blocks is None:
            continue
        direct, others = _direct_reads(table, cold, device.request_bytes), table.rows - hot
        distinct = -others * np.expm1(-window * cold / others)
        turn = scattered_reads(distinct, distinct, ranges, table.rows / ranges, table.row_bytes, device.request_bytes)
        is_less = device.seconds(*turn) * turns < device.seconds(*direct)
        nbytes = nbytes + np.where(is_less, turn[0] * turns, direct[0])
        requests = requests + np.where(is_less, turn[1] * turns, direct[1])
        range_rows, cold_bytes, room = (
            np.ceil(table.rows / ranges),
            cold * table.row_bytes,
            blocks.total * blocks.nbytes,
        )
        seconds = (
            seconds
            - device.seconds(*direct)
            + 2 * cold_bytes / load.speeds.copying
            + cold * _SWEPT_ROW_SECONDS
            + (1 + ranges * turns) * _PYTHON_SECONDS
        )
        waiting_bytes = waiting_bytes + waiting * (cold * np.maximum(np.ceil(np.log2(range_rows) / 8), 1) + 8)
        memory = memory + np.minimum(blocks.group_rows, range_rows) * table.row_bytes + 12 * places * (ranges + 2)
        memory = memory + blocks.group_rows * WORKSPACE_BYTES_PER_ROW + 64 * blocks.total + (0 if on_disk else room)
        if on_disk:
            pieces, scratch = np.minimum(ranges, cold), scratch + room
            written = (
                written + cold_bytes * blocks.nbytes / (blocks.rows * table.row_bytes) + ranges * turns * PAGE_BYTES / 2
            )
            nbytes = nbytes + cold_bytes + pieces * PAGE_BYTES
            requests = requests + pieces + 2 * cold / blocks.rows + ranges * turns
    seconds = seconds + device.seconds(nbytes, requests) + written / load.speeds.writing
    sweep = SweepShape(window, ranges, at_once, every, places, waiting_bytes, spill_bytes)
    memory = memory + waiting_bytes + scratch * _SUM_SHARE
    return Choice(method, plain.hot_rows, seconds, nbytes, written, memory, scratch, sweep)


def _picked(choices: Choice, budget: Budget) -> Choice | None:
    """The shortest window that is about as good as any that fits."""
    sweep = choices.sweep
    assert sweep is not None
    fits = (choices.memory_bytes <= budget.memory) & (choices.scratch_bytes <= budget.disk)
    # With more ranges than this for each batch, packing would not keep ahead of a slow consumer.
    seconds = np.where(fits & (sweep.ranges <= MAX_CHORES / 2 * sweep.window), choices.seconds, np.inf)
    if not np.isfinite(seconds.min()):
        return None
    row = int(np.argmax(seconds.min(axis=1) <= seconds.min() * _CLOSE_ENOUGH))

    def at(values: Any, kind: type = int) -> Any:
        return kind(np.broadcast_to(values, seconds.shape)[row, seconds[row].argmin()])

    blocks = [each and Blocks(*map(at, each)) for each in sweep.blocks]
    sizes = map(at, (sweep.places, sweep.waiting_bytes, sweep.spill_bytes))
    figures = (choices.seconds, choices.bytes_read, choices.bytes_written, choices.memory_bytes, choices.scratch_bytes)
    picked = SweepShape(at(sweep.window), at(sweep.ranges), sweep.at_once, blocks, *sizes)
    return Choice(choices.method, choices.hot_rows, *(at(figure, float) for figure in figures), sweep=picked)  # type: ignore[misc]


def _methods(load: Load, budget: Budget, hot_rows: Sequence[int]) -> Iterator[Choice]:
    plain, colds = _plain(load, budget, hot_rows)
    yield plain
    cold_bytes, free = _cold_bytes(load, colds), budget.memory - plain.memory_bytes
    if not cold_bytes or free <= 0:
        return
    for method, spills in _SWEEPS:
        room, parcel_bytes = budget.disk if method == "packing" else free, load.parcel_bytes
        longest = min(
            load.batches or load.epoch or _UNKNOWN_WINDOW,
            MAX_WINDOW // 2,
            room / (cold_bytes / 2 + parcel_bytes * spills),
            free / (load.object_bytes + sum(colds) + parcel_bytes * (not spills)),
        )
        if longest < 2:
            continue
        grids = [(np.unique(np.geomspace(max(longest / 64, 2), longest, 96).round())[:, None], False)]
        if longest == load.batches:
            grids.append((np.array([[load.batches]]), True))
        for windows, at_once in grids:
            if choice := _picked(_swept(load, plain, colds, windows, at_once, method, spills), budget):
                yield choice


def _hot_sets(load: Load, budget: Budget) -> list[tuple[int, ...]]:
    tables, on_device = load.tables, device_rows(load, budget)
    sets = {tuple(on_device): None}
    for share in _HOT_SHARES:
        for small_share in _SMALL_SHARES:
            for indexed in (tables, [table for table in tables if table.row_bytes > 16]):
                fixed = sum(table.fixed_bytes for table in tables)
                fixed += sum(index_bytes(table.rows, 1, budget.device) for table in indexed)
                # A table of narrow rows that is hardly hot is not worth its index.
                open_tables = [t if any(t is i for i in indexed) else dataclasses.replace(t, asked=0) for t in tables]
                rows = _shares(open_tables, max(budget.memory - fixed, 0) * share, on_device, small_share)
                sets[tuple(rows)] = None
    return list(sets)


def choose(load: Load, budget: Budget, hot_rows: Sequence[int] | None = None) -> Choice:
    """The cheapest choice within the budget, with the hot rows left open or as given."""
    sets = _hot_sets(load, budget) if hot_rows is None else [hot_rows]
    choices = (choice for rows in sets for choice in _methods(load, budget, rows))
    return min(choices, key=lambda choice: choice.seconds * _GAIN[choice.method])


def mapped(load: Load) -> Choice:
    """Its time is that of the copies, once the pages are in memory."""
    seconds = sum(table.asked * table.row_bytes for table in load.tables) / load.speeds.copying
    return Choice("mapped", [0] * len(load.tables), seconds, 0, memory_bytes=sum(t.nbytes for t in load.tables))
