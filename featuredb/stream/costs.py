"""The cost model of a stream: how to spend its memory and disk. docs/streams.md describes the methods.

Costs are for one batch. A sweep's are arrays, with a row for each window and a column for each number of ranges.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..delivery.prefetch import MAX_CHORES
from ..io.backend import Device, ReadCost, scattered_reads
from ..io.lanes import WORKSPACE_BYTES_PER_ROW, HotIndex
from ..io.native import PAGE_BYTES, page_ceil
from .options import Budget
from .ranking import Curve
from .speeds import Speeds

MAX_WINDOW = 16384
WRITE_BYTES = 256 << 10
"""Parcels that are spilled go out together, once there are this many bytes of them."""

_UNKNOWN_BATCHES = 10_000  # assumed of a stream whose end is not known
_UNKNOWN_WINDOW = 4096  # batches: the longest that such a stream waits for
_EPOCHS = 10  # assumed of a loader
_SWEPT_ROW_SECONDS = 4e-8  # to deal, pack and find it, however narrow it is
_PYTHON_SECONDS = 1e-4  # for each table: to read a batch, to let it join a sweep, or to take a step
_GAIN = {"direct": 1.0, "scan": 1.1, "packing": 1.25}  # what each must win by: writes wear an SSD
_SWEEPS = (("scan", False), ("packing", False), ("packing", True))  # and whether parcels wait in scratch
_CLOSE_ENOUGH = 1.005  # times the least cost, within which a shorter window is preferred
_HOT_SHARES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.96, 1)  # of the memory
_SMALL_SHARES = (0, 0.06, 0.25, 0.5, 0.9)  # of the hot bytes, for tables that are hot whole
_DEVICE_SMALL_SHARE = 0.25
_LEAST_COLD_PARTS = 100  # one request in so many is taken to miss, unless every row is hot
_LEAST_HOT_ROW_BYTES = (0, 17)  # a table of narrower rows that is hardly hot may not be worth its index
_BLOCKS_PER_RANGE = 32
_BLOCK_BYTES = 1 << 20
_RANGES = np.geomspace(4, 4096, 21).round()[None, :]
_WINDOW_COUNT = 96  # that are tried
_WINDOW_RATIO = 64  # of the longest of them to the shortest
_SLACK = 1.1  # batches differ in size
_CHECKSUM_SHARE = 8 / PAGE_BYTES
_GROUP_SLACK = 1.25  # ranges differ in how much is asked of them
_MINOR_SHARE = 1 / 4  # of the cold bytes, up to which a table is minor
_MINOR_SLACK = 1.3  # of room, so that a minor table never holds the rest up
_BOUND_BYTES = 12  # for each waiting batch and range: where its ids and its rows begin
_BLOCK_ENTRY_BYTES = 64
_DEALT_HEAD_BYTES = 8


@dataclass(frozen=True)
class Demand:
    """What a batch asks of one table."""

    rows: int
    row_bytes: int
    asked: float
    """Rows, on average."""
    direct: ReadCost
    """Of reading them from the table, if none is hot."""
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
        return self.nbytes * _CHECKSUM_SHARE + self.rows * self.is_counted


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
    def expected_batches(self) -> int:
        """Those that share the cost of loading the hot rows."""
        return self.batches or (_EPOCHS * self.epoch if self.epoch else _UNKNOWN_BATCHES)


class Blocks(NamedTuple):
    """The room for one table's packed rows."""

    total: Any
    """The number of blocks. `rows` and `nbytes` are those of one."""
    rows: Any
    nbytes: Any
    group_rows: Any
    """The most that are packed in one go."""


@dataclass(frozen=True)
class SweepShape:
    window: Any
    """About how many batches wait at once."""
    ranges: Any
    at_once: bool
    """The whole stream fits, so its batches need not be spread over the ranges."""
    blocks: Sequence[Blocks | None]
    places: Any
    """The most batches that can wait at once."""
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
    rows = list(held)
    open_tables = [i for i, table in enumerate(tables) if table.asked * table.row_bytes]

    def lacking(i: int) -> int:
        return (tables[i].rows - held[i]) * tables[i].row_bytes

    allowed = nbytes * small_share
    for i in sorted(open_tables, key=lacking):
        allowed -= lacking(i)
        if allowed >= 0:
            rows[i] = tables[i].rows
            nbytes -= lacking(i)
            open_tables.remove(i)
    weights = {i: tables[i].asked * tables[i].row_bytes for i in open_tables}
    for i in sorted(open_tables, key=lambda i: lacking(i) / weights[i]):
        more = min(lacking(i), nbytes * weights[i] / sum(weights.values())) // tables[i].row_bytes
        rows[i] += int(more)
        nbytes -= more * tables[i].row_bytes
        del weights[i]
    return rows


def device_rows(load: Load, budget: Budget) -> list[int]:
    tables = [dataclasses.replace(table, row_bytes=table.sent_row_bytes) for table in load.tables]
    return _shares(tables, budget.device, [0] * len(tables), _DEVICE_SMALL_SHARE)


def index_bytes(rows: int, hot_rows: int, on_device: int) -> int:
    return HotIndex.bytes_for(rows, bool(hot_rows) + bool(on_device))


def _direct_reads(table: Demand, cold: float, gap_bytes: float) -> ReadCost:
    """The model knows how reads thin out as rows turn hot; the first batches know how close together their rows lie."""
    if not cold * table.row_bytes:
        return ReadCost(0, 0)
    whole, part = (
        scattered_reads(min(rows, table.rows), min(rows, table.rows), 1, table.rows, table.row_bytes, gap_bytes)
        for rows in (table.asked, cold)
    )
    requests = table.direct.requests * part.requests / whole.requests
    return ReadCost(table.direct.nbytes * part.nbytes / whole.nbytes, min(requests, max(cold, 1)))


def _plain(load: Load, budget: Budget, hot_rows: Sequence[int]) -> tuple[Choice, list[float]]:
    """Direct reads, and the cold rows that a batch asks of each table."""
    device = load.device
    colds = []
    seconds = nbytes = memory = 0.0
    for table, hot, on_device in zip(load.tables, hot_rows, device_rows(load, budget), strict=True):
        is_all_hot = hot == table.rows or not table.row_bytes
        colds.append(0 if is_all_hot else max(table.asked * (1 - table.hits(hot)), table.asked / _LEAST_COLD_PARTS))
        reads = _direct_reads(table, colds[-1], device.request_bytes)
        seconds += device.seconds(*reads) + table.asked * table.row_bytes / load.speeds.copying + _PYTHON_SECONDS
        if hot:
            loading = scattered_reads(hot, hot, 1, table.rows, table.row_bytes, device.request_bytes)
            seconds += device.seconds(*loading) / load.expected_batches
        nbytes += reads.nbytes
        hot_bytes = max(hot - on_device, 0) * table.row_bytes
        memory += hot_bytes + index_bytes(table.rows, hot, on_device) + table.fixed_bytes
    return Choice("direct", hot_rows, seconds, nbytes, memory_bytes=memory), colds


def _cold_bytes(load: Load, colds: list[float]) -> float:
    return sum(cold * table.row_bytes for cold, table in zip(colds, load.tables, strict=True))


def _blocks(table: Demand, cold: float, held: Any, window: Any, ranges: Any, on_disk: bool) -> Blocks:
    needed = np.ceil(held * cold)
    nbytes = np.minimum(needed * table.row_bytes / (_BLOCKS_PER_RANGE * ranges), _BLOCK_BYTES)
    nbytes = page_ceil(np.maximum(nbytes, table.row_bytes)) if on_disk else nbytes
    rows = np.maximum(nbytes // table.row_bytes, 1)
    nbytes = page_ceil(rows * table.row_bytes) if on_disk else rows * table.row_bytes
    group_rows = np.ceil(_GROUP_SLACK * window * cold / ranges / rows) * rows
    return Blocks(np.ceil(needed / rows) + reserved_blocks(ranges), rows, nbytes, group_rows)


class _Flow(NamedTuple):
    """How batches pass through a sweep."""

    window: Any
    held: Any
    """How many whole batches' worth of rows are packed at once."""
    waiting: Any
    """The most batches that wait at once."""
    places: Any
    turns: Any
    """Round the tables, for each batch."""


def _flow(window: Any, batches: int | None, at_once: bool) -> _Flow:
    if at_once:
        held = window * _SLACK
        waiting = np.ceil(held) + 1
        turns = 1 / window
    else:
        held = window * (_RANGES + 3) / (2 * _RANGES) + 0.5  # a batch is half packed, on average
        waiting = np.ceil(window * _SLACK * ((_RANGES + 2) / _RANGES)) + 1
        turns = 1 / window + (1 / batches if batches else 0)  # the first turn serves none
    places = np.minimum(np.ceil(waiting * _SLACK), MAX_WINDOW)
    return _Flow(window, held, waiting, places, turns)


@dataclass(frozen=True)
class _Cost:
    """One part's share of a sweep. Times, reads and writes are for one batch."""

    cpu_seconds: Any = 0
    bytes_read: Any = 0
    bytes_written: Any = 0
    requests: Any = 0
    waiting_bytes: Any = 0
    """Of memory, which the waiting batches take."""
    fixed_bytes: Any = 0
    """Of memory, beside that."""
    scratch_bytes: Any = 0

    def __add__(self, other: _Cost) -> _Cost:
        return _Cost(**{name: value + getattr(other, name) for name, value in vars(self).items()})


def _parcels_cost(load: Load, flow: _Flow, spills: bool) -> _Cost:
    if not spills:
        return _Cost(waiting_bytes=flow.waiting * (load.object_bytes + load.parcel_bytes))
    spilled_bytes = page_ceil(load.parcel_bytes)
    return _Cost(
        bytes_read=spilled_bytes,
        bytes_written=spilled_bytes,
        requests=2,
        waiting_bytes=flow.waiting * load.object_bytes,
        fixed_bytes=MAX_CHORES * max(load.parcel_bytes, WRITE_BYTES),
        scratch_bytes=page_ceil(flow.waiting * spilled_bytes),
    )


def _table_cost(load: Load, table: Demand, hot: int, cold: float, flow: _Flow, blocks: Blocks) -> _Cost:
    """Reading the table's ranges, and dealing `cold` rows of them to each batch."""
    device = load.device
    direct_bytes, direct_requests = _direct_reads(table, cold, device.request_bytes)
    others = table.rows - hot
    distinct = -others * np.expm1(-flow.window * cold / others)  # that a window asks for
    turn_bytes, turn_requests = scattered_reads(
        distinct, distinct, _RANGES, table.rows / _RANGES, table.row_bytes, device.request_bytes
    )
    is_less = device.seconds(turn_bytes, turn_requests) * flow.turns < device.seconds(direct_bytes, direct_requests)
    range_rows = np.ceil(table.rows / _RANGES)
    id_bytes = np.maximum(np.ceil(np.log2(range_rows) / 8), 1)  # an id waits as its place in its range
    copy_seconds = 2 * cold * table.row_bytes / load.speeds.copying
    python_seconds = (1 + _RANGES * flow.turns) * _PYTHON_SECONDS
    buffer_bytes = np.minimum(blocks.group_rows, range_rows) * table.row_bytes
    workspace_bytes = blocks.group_rows * WORKSPACE_BYTES_PER_ROW
    ledger_bytes = _BOUND_BYTES * flow.places * (_RANGES + 2) + _BLOCK_ENTRY_BYTES * blocks.total
    return _Cost(
        cpu_seconds=copy_seconds + cold * _SWEPT_ROW_SECONDS + python_seconds,
        bytes_read=np.where(is_less, turn_bytes * flow.turns, direct_bytes),
        requests=np.where(is_less, turn_requests * flow.turns, direct_requests),
        waiting_bytes=flow.waiting * (cold * id_bytes + _DEALT_HEAD_BYTES),
        fixed_bytes=buffer_bytes + workspace_bytes + ledger_bytes,
    )


def _blocks_cost(table: Demand, cold: float, flow: _Flow, blocks: Blocks, on_disk: bool) -> _Cost:
    """Keeping the dealt rows until their batch's turn."""
    room_bytes = blocks.total * blocks.nbytes
    if not on_disk:
        return _Cost(fixed_bytes=room_bytes)
    pieces = np.minimum(_RANGES, cold)  # that a batch reads back
    filled_blocks = cold / blocks.rows
    steps = _RANGES * flow.turns  # each of which ends within a page
    return _Cost(
        bytes_read=cold * table.row_bytes + pieces * PAGE_BYTES,
        bytes_written=filled_blocks * blocks.nbytes + steps * PAGE_BYTES / 2,
        requests=pieces + 2 * filled_blocks + steps,
        scratch_bytes=room_bytes,
    )


def _swept(
    load: Load, plain: Choice, colds: list[float], window: Any, at_once: bool, method: str, spills: bool
) -> Choice:
    """What `plain` would cost with a sweep in place of its direct reads."""
    device = load.device
    on_disk = method == "packing"
    flow = _flow(window, load.batches, at_once)
    cost = parcels = _parcels_cost(load, flow, spills)
    saved_seconds = 0.0
    all_blocks: list[Blocks | None] = []
    for table, hot, cold in zip(load.tables, plain.hot_rows, colds, strict=True):
        if not cold:
            all_blocks.append(None)
            continue
        is_minor = cold * table.row_bytes <= _MINOR_SHARE * _cold_bytes(load, colds)
        blocks = _blocks(table, cold, flow.held * (_MINOR_SLACK if is_minor else 1), window, _RANGES, on_disk)
        all_blocks.append(blocks)
        cost += _table_cost(load, table, hot, cold, flow, blocks)
        cost += _blocks_cost(table, cold, flow, blocks, on_disk)
        saved_seconds += device.seconds(*_direct_reads(table, cold, device.request_bytes))
    disk_seconds = device.seconds(cost.bytes_read, cost.requests) + cost.bytes_written / load.speeds.writing
    return Choice(
        method,
        plain.hot_rows,
        seconds=plain.seconds - saved_seconds + cost.cpu_seconds + disk_seconds,
        bytes_read=cost.bytes_read,
        bytes_written=cost.bytes_written,
        memory_bytes=plain.memory_bytes + cost.fixed_bytes + cost.waiting_bytes + cost.scratch_bytes * _CHECKSUM_SHARE,
        scratch_bytes=cost.scratch_bytes,
        sweep=SweepShape(window, _RANGES, at_once, all_blocks, flow.places, cost.waiting_bytes, parcels.scratch_bytes),
    )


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

    picked = SweepShape(
        window=at(sweep.window),
        ranges=at(sweep.ranges),
        at_once=sweep.at_once,
        blocks=[Blocks(*map(at, blocks)) if blocks else None for blocks in sweep.blocks],
        places=at(sweep.places),
        waiting_bytes=at(sweep.waiting_bytes),
        spill_bytes=at(sweep.spill_bytes),
    )
    figures = ("seconds", "bytes_read", "bytes_written", "memory_bytes", "scratch_bytes")
    return dataclasses.replace(choices, sweep=picked, **{name: at(getattr(choices, name), float) for name in figures})


def _methods(load: Load, budget: Budget, hot_rows: Sequence[int]) -> Iterator[Choice]:
    plain, colds = _plain(load, budget, hot_rows)
    yield plain
    cold_bytes = _cold_bytes(load, colds)
    free = budget.memory - plain.memory_bytes
    if not cold_bytes or free <= 0:
        return
    for method, spills in _SWEEPS:
        room = budget.disk if method == "packing" else free
        longest = min(
            load.batches or load.epoch or _UNKNOWN_WINDOW,
            MAX_WINDOW // 2,
            room / (cold_bytes / 2 + load.parcel_bytes * spills),
            free / (load.object_bytes + sum(colds) + load.parcel_bytes * (not spills)),
        )
        if longest < 2:
            continue
        lengths = np.geomspace(max(longest / _WINDOW_RATIO, 2), longest, _WINDOW_COUNT)
        grids = [(np.unique(lengths.round())[:, None], False)]
        if longest == load.batches:
            grids.append((np.array([[load.batches]]), True))
        for windows, at_once in grids:
            choice = _picked(_swept(load, plain, colds, windows, at_once, method, spills), budget)
            if choice:
                yield choice


def _hot_sets(load: Load, budget: Budget) -> list[tuple[int, ...]]:
    on_device = device_rows(load, budget)
    sets = {tuple(on_device): None}
    for share, small_share, least_row_bytes in itertools.product(_HOT_SHARES, _SMALL_SHARES, _LEAST_HOT_ROW_BYTES):
        fixed = sum(table.fixed_bytes for table in load.tables)
        fixed += sum(index_bytes(t.rows, 1, budget.device) for t in load.tables if t.row_bytes >= least_row_bytes)
        tables = [t if t.row_bytes >= least_row_bytes else dataclasses.replace(t, asked=0) for t in load.tables]
        rows = _shares(tables, max(budget.memory - fixed, 0) * share, on_device, small_share)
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
