"""Building a plan's layout from its trace."""

from __future__ import annotations

import bisect
import math
import numbers
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import one_of, whole_number
from .._sizes import Size, parse_size
from ..errors import InvalidInputError
from ..io import backend, fs
from ..io.backend import Device
from ..io.kernels import narrow, width_of
from ..io.native import PAGE_BYTES
from ..io.threads import Threads, made_ahead
from ..storage.records import Alternative, Forecast, LayoutTable, PlanOptions, PlanRecord, TraceRecord
from ..storage.rows import Rows
from ..storage.state import State
from ..storage.writing import Staging
from .accesses import Accesses
from .costs import Readership
from .forecast import dry_run
from .layouts import Layout, MinHash, Packed
from .packing import Packer, piece_offsets
from .search import LAYOUTS, assembly_seconds, candidates, unplanned_seconds
from .slots import Slots, marked_ranges
from .tiers import Tiers
from .trace import MAX_BATCHES, Trace

_BYTES_PER_ACCESS = 250  # of build_memory, for each thread: the ranges in hand take two fifths, and packing the rest
_THREAD_ACCESSES = 1 << 19  # with fewer for each thread, the many ranges would cost more than it saves
_TEMPORARY_BYTES_PER_ID = 48  # on disk, at most: the spools and the index


def check_options(
    memory: Size, disk: Size | None, build_memory: Size | None, layout: str, window: int | None, *device: Any
) -> PlanOptions:
    """Checks all that can be before the batches are read. A device cost of 0 is yet to be measured."""

    def size(value: Size, what: str) -> str:
        nbytes = parse_size(value, what, 0)
        return value if isinstance(value, str) else str(nbytes)

    for name, value in zip(("bandwidth", "iops"), device, strict=True):
        if value is not None and not (isinstance(value, numbers.Real) and 1e-3 < float(value) < 1e18):
            raise InvalidInputError(f"{name} must be a positive number, for each second, not {value!r}")
    return PlanOptions(
        size(memory, "memory"),
        None if disk is None else size(disk, "disk"),
        size(min(1 << 30, backend.memory_limit() // 8) if build_memory is None else build_memory, "build_memory"),
        one_of(layout, LAYOUTS, "layout"),
        None if window is None else min(whole_number(window, "window", 1), MAX_BATCHES),
        *(float(value or 0) for value in device),
    )


class Survey:
    """A trace in row order, with the budgets in bytes. Temporary files go in `scratch`."""

    def __init__(
        self,
        folder: Path,
        scratch: Path,
        state: State,
        trace: TraceRecord,
        options: PlanOptions,
        threads: Threads,
        progress: bool | None,
    ) -> None:
        self.trace = Trace(folder, trace, "auto")
        self.rows = [Rows(folder, table.name, state.find("table", table.name), "auto") for table in trace.tables]
        self.table_bytes = sum(rows.record.nbytes for rows in self.rows)
        self.memory_bytes = parse_size(options.memory, "memory", self.table_bytes)
        self.build_bytes = parse_size(options.build_memory, "build_memory", self.table_bytes)
        accesses = self.build_bytes // _BYTES_PER_ACCESS
        count = min(threads.count, max(2, accesses // _THREAD_ACCESSES))
        step = min(max(accesses // max(count, 2), 256), 1 << 26)
        self.tables = [
            Accesses(scratch, self.trace, number, rows.record, step, count, progress)
            for number, rows in enumerate(self.rows)
        ]


def _device(folder: Path, rows: list[Rows], options: PlanOptions) -> Device:
    if options.bandwidth and options.iops:
        return Device(options.bandwidth, options.iops)
    own = (table.device() for table in rows if not any(file.attached for file in table.files))
    measured = next(filter(None, own), None) or backend.device_at(folder)
    return Device(options.bandwidth or measured.bandwidth, options.iops or measured.iops)


def _smallest_segment(demands: Sequence[Readership], packers: list[Packer], disk_bytes: int) -> int:
    """DiskGNN's search, on exact counts. The whole epoch if nothing fits."""

    def fits(segment: int) -> bool:
        left = disk_bytes
        for demand, packer in zip(demands, packers, strict=True):
            ranges = (rows.uses(hot, demand.window) for rows, hot in marked_ranges(demand, "fitting"))
            count = sum(int(MinHash.new_copies(uses, segment).sum()) for uses in ranges)
            left -= piece_offsets(packer.pieces(count, None, 0), demand.row_bytes)[-1]
        return left >= 0

    sizes = range(1, max((demand.reader_count for demand in demands), default=1))
    return 1 if fits(1) else 1 + bisect.bisect_left(sizes, True, key=fits)


def _write_table(
    staging: Staging, demand: Readership, layout: Layout | None, packer: Packer, disk_bytes: int, window_rows: int
) -> tuple[LayoutTable, int]:
    """Also returns how many copies have a single reader."""
    table = demand.table
    slots = Slots(demand, layout, packer.capacity(disk_bytes))
    pieces = packer.pieces(slots.copy_count, slots.chunk_rows, disk_bytes)
    width = width_of(slots.slot_count)
    nbytes = int(piece_offsets(pieces, demand.row_bytes)[-1]) + table.count * width
    fs.require_room(staging.folder, nbytes, "the plan", "give it a smaller disk=, or None for as much as fits")
    placed = made_ahead(slots.copies()) if table.threads > 1 else slots.copies()
    copies, index = packer.pack(staging.file(), pieces, placed), staging.stream()
    for part in slots.of_trace():
        index.write(narrow(part, width))
    for part in slots.hot_ids():
        index.write(narrow(part, table.trace.record.tables[table.table].width))
    index.write(pieces.astype(np.int64))
    counts = (demand.hot_rows, window_rows, slots.copy_count, len(pieces))
    record = LayoutTable(table.record.lineage, demand.row_bytes, *counts, width, index.finish(), copies)
    return record, slots.packed_count


def build_plan(
    staging: Staging, state: State, trace: TraceRecord, options: PlanOptions, threads: Threads, progress: bool | None
) -> PlanRecord:
    started, folder = time.perf_counter(), staging.folder
    survey = Survey(folder, folder, state, trace, options, threads, progress)
    with fs.errors(f"measure the device at {folder}"):
        device = _device(folder, survey.rows, options)
    if options.disk is None:
        spare_bytes = _TEMPORARY_BYTES_PER_ID * sum(table.count for table in trace.tables)
        disk_bytes = max(0, int(0.9 * fs.free_bytes(folder)) - spare_bytes)
    else:
        disk_bytes = min(parse_size(options.disk, "disk", survey.table_bytes), 1 << 62)
    ranked = candidates(survey.tables, survey.memory_bytes, disk_bytes, options.layout, options.window, device)
    choice = ranked[0]
    packers = [Packer(rows, survey.build_bytes // 5, progress) for rows in survey.rows]
    layouts, disk_bytes = choice.layouts, int(choice.limit_bytes)
    if options.layout == "minhash":
        size = _smallest_segment(choice.demands, packers, disk_bytes)
        layouts = [MinHash(d.reader_count, size) if size > 1 else Packed(d.reader_count) for d in choice.demands]

    # Small tables go first, and each leaves what it does not use to the larger ones.
    written: dict[int, tuple[LayoutTable, int]] = {}
    for at in sorted(range(len(layouts)), key=lambda at: choice.copy_bytes[at]):
        others = sum(nbytes for other, nbytes in enumerate(choice.copy_bytes) if other != at and other not in written)
        own = choice.copy_bytes[at] + PAGE_BYTES
        allowed = min(disk_bytes, max(disk_bytes - math.ceil(others), int(disk_bytes * own / (own + others))))
        written[at] = _write_table(
            staging, choice.demands[at], layouts[at], packers[at], allowed, choice.window_rows[at]
        )
        disk_bytes -= written[at][0].copies.nbytes
    tables = tuple(written[at][0] for at in range(len(layouts)))

    totals, buffered = np.zeros(4, np.int64), any(table.window_rows for table in tables)
    for at, (table, rows) in enumerate(zip(tables, survey.rows, strict=True)):
        tiers = Tiers(folder, survey.trace, at, table, rows.record, "auto", choice.gap_bytes)
        totals += dry_run(tiers, choice.window, buffered, survey.tables[at].step, survey.tables[at].threads, folder)
    cold_bytes, uncopied_bytes, bytes_read, requests = totals.tolist()
    forecast = Forecast(
        cold_bytes,
        uncopied_bytes,
        bytes_read,
        requests,
        packed_bytes=sum(count * table.row_bytes for table, count in written.values()),
        table_bytes=survey.table_bytes,
        seconds=device.seconds(bytes_read, requests) + assembly_seconds(survey.tables, choice.window_rows),
        unplanned_seconds=float(unplanned_seconds(survey.tables, survey.memory_bytes, device)),
        build_seconds=time.perf_counter() - started,
        alternatives=tuple(Alternative(other.name, other.window, float(other.seconds)) for other in ranked),
    )
    options = PlanOptions(**vars(options) | device._asdict())
    name = choice.name if options.layout != "auto" or any(table.copy_rows for table in tables) else "table"
    segment = next((layout.segment for layout in layouts if isinstance(layout, MinHash)), None)
    return PlanRecord(trace, options, name, segment, choice.window, choice.gap_bytes, tables, forecast)
