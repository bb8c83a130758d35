"""Building a plan's layout from its trace."""

from __future__ import annotations

import bisect
import math
import numbers
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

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
from .forecast import EpochReads, dry_run
from .layouts import Layout, MinHash, Packed
from .packing import Packer, piece_offsets
from .search import LAYOUTS, UNLIMITED_BYTES, Candidate, assembly_seconds, candidates, unplanned_seconds
from .slots import Slots, marked_ranges
from .tiers import Tiers
from .trace import MAX_BATCHES, Trace

_BYTES_PER_ACCESS = 250  # of build_memory, for each thread: the ranges in hand take two fifths, and packing the rest
_THREAD_ACCESSES = 1 << 19  # with fewer for each thread, the many ranges would cost more than it saves
_TEMPORARY_BYTES_PER_ID = 48  # on disk, at most: the spools and the index
_USUAL_BUILD_BYTES = 1 << 30  # or an eighth of the memory, if that is less
_LEAST_STEP_ACCESSES = 256
_MOST_STEP_ACCESSES = 1 << 26
_FREE_DISK_SHARE = 0.9  # that a plan may take, where `disk` is not given


def check_options(
    memory: Size,
    disk: Size | None,
    build_memory: Size | None,
    layout: str,
    window: int | None,
    bandwidth: Any,
    iops: Any,
) -> PlanOptions:
    """Checks all that can be before the batches are read. A device cost of 0 is yet to be measured."""

    def size(value: Size, what: str) -> str:
        nbytes = parse_size(value, what, 0)
        return value if isinstance(value, str) else str(nbytes)

    for name, value in (("bandwidth", bandwidth), ("iops", iops)):
        if value is not None and not (isinstance(value, numbers.Real) and 1e-3 < float(value) < 1e18):
            raise InvalidInputError(f"{name} must be a positive number, for each second, not {value!r}")
    if build_memory is None:
        build_memory = min(_USUAL_BUILD_BYTES, backend.memory_limit() // 8)
    return PlanOptions(
        size(memory, "memory"),
        None if disk is None else size(disk, "disk"),
        size(build_memory, "build_memory"),
        one_of(layout, LAYOUTS, "layout"),
        None if window is None else min(whole_number(window, "window", 1), MAX_BATCHES),
        float(bandwidth or 0),
        float(iops or 0),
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
        thread_count = min(threads.count, max(2, accesses // _THREAD_ACCESSES))
        step = min(max(accesses // max(thread_count, 2), _LEAST_STEP_ACCESSES), _MOST_STEP_ACCESSES)
        self.tables = [
            Accesses(scratch, self.trace, number, rows.record, step, thread_count, progress)
            for number, rows in enumerate(self.rows)
        ]


def _device(folder: Path, rows: list[Rows], options: PlanOptions) -> Device:
    if options.bandwidth and options.iops:
        return Device(options.bandwidth, options.iops)
    devices = (table.device() for table in rows if not any(file.attached for file in table.files))
    measured = next(filter(None, devices), None) or backend.device_at(folder)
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


class _WrittenTable(NamedTuple):
    record: LayoutTable
    packed_count: int
    """Of the copies that have a single reader."""


def _write_table(
    staging: Staging, demand: Readership, layout: Layout | None, packer: Packer, disk_bytes: int, window_rows: int
) -> _WrittenTable:
    table = demand.table
    slots = Slots(demand, layout, packer.capacity(disk_bytes))
    pieces = packer.pieces(slots.copy_count, slots.chunk_rows, disk_bytes)
    width = width_of(slots.slot_count)
    nbytes = int(piece_offsets(pieces, demand.row_bytes)[-1]) + table.count * width
    fs.require_room(staging.folder, nbytes, "the plan", "give it a smaller disk=, or None for as much as fits")
    placed = made_ahead(slots.copies()) if table.threads > 1 else slots.copies()
    copies = packer.pack(staging.file(), pieces, placed)
    index = staging.stream()
    for part in slots.of_trace():
        index.write(narrow(part, width))
    for part in slots.hot_ids():
        index.write(narrow(part, table.trace.record.tables[table.table].width))
    index.write(pieces.astype(np.int64))
    counts = (demand.hot_rows, window_rows, slots.copy_count, len(pieces))
    record = LayoutTable(table.record.lineage, demand.row_bytes, *counts, width, index.finish(), copies)
    return _WrittenTable(record, slots.packed_count)


def _write_tables(
    staging: Staging, choice: Candidate, layouts: Sequence[Layout | None], packers: list[Packer]
) -> list[_WrittenTable]:
    """Small tables go first, and each leaves what it does not use to the larger ones."""
    left_bytes = int(choice.limit_bytes)
    written: dict[int, _WrittenTable] = {}
    for at in sorted(range(len(layouts)), key=lambda at: choice.copy_bytes[at]):
        others = sum(nbytes for other, nbytes in enumerate(choice.copy_bytes) if other != at and other not in written)
        wanted = choice.copy_bytes[at] + PAGE_BYTES
        allowed = min(left_bytes, max(left_bytes - math.ceil(others), int(left_bytes * wanted / (wanted + others))))
        written[at] = _write_table(
            staging, choice.demands[at], layouts[at], packers[at], allowed, choice.window_rows[at]
        )
        left_bytes -= written[at].record.copies.nbytes
    return [written[at] for at in range(len(layouts))]


def build_plan(
    staging: Staging, state: State, trace: TraceRecord, options: PlanOptions, threads: Threads, progress: bool | None
) -> PlanRecord:
    started = time.perf_counter()
    folder = staging.folder
    survey = Survey(folder, folder, state, trace, options, threads, progress)
    with fs.errors(f"measure the device at {folder}"):
        device = _device(folder, survey.rows, options)
    if options.disk is None:
        spare_bytes = _TEMPORARY_BYTES_PER_ID * sum(table.count for table in trace.tables)
        disk_bytes = max(0, int(_FREE_DISK_SHARE * fs.free_bytes(folder)) - spare_bytes)
    else:
        disk_bytes = min(parse_size(options.disk, "disk", survey.table_bytes), UNLIMITED_BYTES)
    ranked = candidates(survey.tables, survey.memory_bytes, disk_bytes, options.layout, options.window, device)
    choice = ranked[0]
    packers = [Packer(rows, survey.build_bytes // 5, progress) for rows in survey.rows]
    layouts = choice.layouts
    if options.layout == "minhash":
        size = _smallest_segment(choice.demands, packers, int(choice.limit_bytes))
        layouts = [MinHash(d.reader_count, size) if size > 1 else Packed(d.reader_count) for d in choice.demands]
    written = _write_tables(staging, choice, layouts, packers)
    tables = tuple(table.record for table in written)

    reads = EpochReads()
    buffered = any(table.window_rows for table in tables)
    for at, (table, rows) in enumerate(zip(tables, survey.rows, strict=True)):
        tiers = Tiers(folder, survey.trace, at, table, rows.record, "auto", choice.gap_bytes)
        reads += dry_run(tiers, choice.window, buffered, survey.tables[at].step, survey.tables[at].threads, folder)
    forecast = Forecast(
        reads.cold_bytes,
        reads.uncopied_bytes,
        reads.bytes_read,
        reads.requests,
        packed_bytes=sum(table.packed_count * table.record.row_bytes for table in written),
        table_bytes=survey.table_bytes,
        seconds=device.seconds(reads.bytes_read, reads.requests) + assembly_seconds(survey.tables, choice.window_rows),
        unplanned_seconds=float(unplanned_seconds(survey.tables, survey.memory_bytes, device)),
        build_seconds=time.perf_counter() - started,
        alternatives=tuple(Alternative(other.name, other.window, float(other.seconds)) for other in ranked),
    )
    options = PlanOptions(**vars(options) | device._asdict())
    name = choice.name if options.layout != "auto" or any(table.copy_rows for table in tables) else "table"
    segment = next((layout.segment for layout in layouts if isinstance(layout, MinHash)), None)
    return PlanRecord(trace, options, name, segment, choice.window, choice.gap_bytes, tables, forecast)
