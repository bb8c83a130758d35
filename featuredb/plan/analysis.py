"""Describing a plan: what it holds and will read, and what other budgets would give."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import stable_order
from ..errors import StalePlanError
from ..io.backend import Device
from ..io.kernels import BATCH_BITS
from ..io.native import PAGE_BYTES
from ..io.threads import Threads
from ..storage.records import Origin, PlanRecord
from ..storage.state import State
from .accesses import Accesses, RowRange
from .build import Survey
from .costs import Readership, choose_hot
from .layouts import MinHash
from .search import UNLIMITED_BYTES, candidates

_MEMORY_SHARES = (0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1)
_DISK_POINTS = 12
_DISK_SLACK = 1.02  # the last of those points lies a little past what packing needs
_PICTURE_BATCHES = 32
_PICTURE_COLUMNS = 128


def stale_tables(state: State, plan: PlanRecord) -> list[str]:
    """The plan's tables that were replaced, updated or dropped since it was laid out."""
    pairs = zip(plan.trace.tables, plan.tables, strict=True)
    return [t.name for t, laid in pairs if t.name not in state.tables or state.tables[t.name].lineage != laid.lineage]


def changed_origins(state: State, origins: Iterable[Origin]) -> list[str]:
    return [origin.name for origin in origins if state.lineage_of(origin.name) != origin.lineage]


def require_origins(state: State, name: str, plan: PlanRecord) -> None:
    changed = changed_origins(state, plan.trace.origins)
    if changed:
        raise StalePlanError(
            f"plan {name!r} was sampled from {changed[0]!r}, which has changed since, so it must be sampled again: "
            "create it anew with replace=True. refresh_plan cannot mend it"
        )


def summary(state: State, plan: PlanRecord) -> dict[str, Any]:
    trace = plan.trace
    changed = changed_origins(state, plan.trace.origins)
    return {
        "tables": [table.name for table in trace.tables],
        "batches": trace.batches,
        "layout": plan.layout,
        "window": plan.window,
        "stale": bool(changed or stale_tables(state, plan)),
        "temporary": trace.is_temporary,
        "depends_on": [origin.name for origin in trace.origins],
        "outdated_by": changed,
        "copy_bytes": sum(table.copies.nbytes for table in plan.tables),
        "index_bytes": sum(table.index.nbytes for table in plan.tables)
        + sum(table.ids.nbytes for table in trace.tables)
        + trace.offsets.nbytes,
        "payload_bytes": trace.payloads.nbytes,
        "hot_bytes": sum(table.hot_rows * table.row_bytes for table in plan.tables),
    }


def explanation(state: State, plan: PlanRecord) -> dict[str, Any]:
    forecast = plan.forecast
    options = plan.options
    pairs = list(zip(plan.trace.tables, plan.tables, strict=True))
    requested_bytes = sum(traced.count * laid.row_bytes for traced, laid in pairs)
    saved = forecast.unplanned_seconds - forecast.seconds
    return summary(state, plan) | {
        "memory": options.memory,
        "disk": options.disk,
        "bandwidth": options.bandwidth,
        "iops": options.iops,
        "segment": plan.segment,
        "gap_bytes": plan.gap_bytes,
        "table_bytes": forecast.table_bytes,
        "window_bytes": sum(table.window_rows * table.row_bytes for table in plan.tables),
        "packed_bytes": forecast.packed_bytes,
        "requested_rows": sum(table.count for table in plan.trace.tables),
        "served_bytes": {
            "hot": requested_bytes - forecast.cold_bytes,
            "copies": forecast.cold_bytes - forecast.uncopied_bytes,
            "table": forecast.uncopied_bytes,
        },
        "cold_bytes": forecast.cold_bytes,
        "predicted_bytes": forecast.bytes_read,
        "predicted_requests": forecast.requests,
        "predicted_seconds": forecast.seconds,
        "unplanned_seconds": forecast.unplanned_seconds,
        "build_seconds": forecast.build_seconds,
        "payback_epochs": forecast.build_seconds / saved if saved > 0 else None,
        "alternatives": [dict(vars(other)) for other in forecast.alternatives],
    }


def _hit_rate(tables: list[Accesses], memory_bytes: int) -> float:
    demands = [Readership(table, hot, 1) for table, hot in zip(tables, choose_hot(tables, memory_bytes), strict=True)]
    wanted = sum(int(table.histogram @ np.arange(len(table.histogram))) * table.record.row_bytes for table in tables)
    return 1 - sum(demand.use_count * demand.row_bytes for demand in demands) / wanted if wanted else 0.0


def _page_pictures(table: Accesses) -> dict[str, Any]:
    """One disk cache, for the rows that the first batches share: the pages that each reads, in two orders."""
    count = min(_PICTURE_BATCHES, len(table.offsets) - 1)
    row_bytes = table.record.row_bytes
    batches = np.repeat(np.arange(count), np.diff(table.offsets[: count + 1]))
    rows = RowRange(np.sort(table.trace.ids(table.table, 0, count) << BATCH_BITS | batches))
    uses = rows.uses(rows.batch_counts < 2, 1)
    copies = MinHash(max(count, 1), max(count, 1)).assign(uses)
    page_count = -(-len(uses.rows) * row_bytes // PAGE_BYTES)
    columns = np.unique(np.arange(_PICTURE_COLUMNS) * page_count // _PICTURE_COLUMNS)[:page_count]
    pictures: dict[str, Any] = {"table": table.name, "rows": len(uses.rows), "pages": page_count}
    for name, positions in (("by_id", np.arange(len(uses.rows))), ("minhash", stable_order(stable_order(copies.keys)))):
        starts = positions[copies.copy_of] * row_bytes
        edges = np.zeros((count, page_count + 1), np.int32)
        np.add.at(edges, (uses.readers, starts // PAGE_BYTES), 1)
        np.add.at(edges, (uses.readers, -(-(starts + row_bytes) // PAGE_BYTES)), -1)
        read = edges.cumsum(axis=1, dtype=np.int32)[:, :-1] > 0
        shares = (
            np.add.reduceat(read, columns, 1, np.int64) / np.diff(columns, append=page_count) if page_count else read
        )
        pictures[name] = {"pages_read": int(read.sum()), "shares": shares.astype(float).round(3).tolist()}
    return pictures


def analysis(folder: Path, state: State, plan: PlanRecord, progress: bool | None) -> dict[str, Any]:
    survey = Survey(folder, Path(tempfile.gettempdir()), state, plan.trace, plan.options, Threads(), progress)
    tables = survey.tables
    memory = survey.memory_bytes
    device = Device(plan.options.bandwidth, plan.options.iops)
    histogram = sum((table.histogram for table in tables), np.zeros(plan.trace.batches + 1, np.int64))
    histogram[0] = sum(table.record.rows for table in tables) - histogram.sum()
    packed_bytes = sum(candidates(tables, memory, UNLIMITED_BYTES, "minhash", 1, device)[0].copy_bytes)
    most = _DISK_SLACK * packed_bytes + PAGE_BYTES * len(tables)
    by_disk = []
    for disk in np.linspace(0, most, _DISK_POINTS).astype(np.int64).tolist():
        auto, minhash = (candidates(tables, memory, disk, layout, None, device)[0] for layout in ("auto", "minhash"))
        point = {
            "layout": auto.name,
            "window": auto.window,
            "seconds": auto.seconds,
            "minhash_seconds": minhash.seconds,
        }
        by_disk.append({"disk_bytes": disk, **point})
    budgets = sorted({min(memory, survey.table_bytes), *(int(share * survey.table_bytes) for share in _MEMORY_SHARES)})
    return {
        "skew": [{"batches": int(count), "rows": int(histogram[count])} for count in np.flatnonzero(histogram)],
        "by_memory": [{"memory_bytes": nbytes, "hit_rate": _hit_rate(tables, nbytes)} for nbytes in budgets],
        "by_disk": by_disk,
        "pages": _page_pictures(max(tables, key=lambda t: t.count * t.record.row_bytes)) if tables else None,
    }
