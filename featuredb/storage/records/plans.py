"""A plan's record: its trace, its layout and its forecast."""

from __future__ import annotations

from dataclasses import dataclass

from ..encoding import require
from .blobs import Blob

_MAX_GAP_BYTES = 1 << 30


@dataclass(frozen=True)
class TraceTable:
    """The ids that every batch asks of one table, back to back, each `width` bytes."""

    name: str
    ids: Blob
    width: int

    def __post_init__(self) -> None:
        require(1 <= self.width <= 5 and self.ids.nbytes % self.width == 0, "a bad id width")

    @property
    def count(self) -> int:
        return self.ids.nbytes // self.width


@dataclass(frozen=True)
class Origin:
    """A graph or a table, as it was when batches were sampled from it."""

    name: str
    lineage: int


@dataclass(frozen=True)
class TraceRecord:
    """The batches as they were given. Repacking leaves it alone."""

    batches: int
    keyed: bool
    """Whether ids came as dicts of table names."""
    tables: tuple[TraceTable, ...]
    payloads: Blob
    offsets: Blob
    """An int64 matrix: where each batch starts in each table's ids and in the payloads, then where they end."""
    origins: tuple[Origin, ...] = ()
    is_temporary: bool = False
    """Whether gc drops the plan once nobody has `offsets` pinned."""

    def __post_init__(self) -> None:
        require(self.keyed or len(self.tables) == 1, "a plain trace needs one table")
        require(self.offsets.nbytes == 8 * (self.batches + 1) * (len(self.tables) + 1), "bad batch offsets")


@dataclass(frozen=True)
class LayoutTable:
    """Where a plan keeps one table's rows. Slots number the hot rows, then the copies, then the table itself."""

    lineage: int
    row_bytes: int
    hot_rows: int
    window_rows: int
    copy_rows: int
    piece_count: int
    slot_width: int
    index: Blob
    """A slot for each id of the trace, then the hot rows' ids, then the row count of each piece of `copies`."""
    copies: Blob

    def __post_init__(self) -> None:
        require(1 <= self.slot_width <= 6, "a bad slot width")
        require(self.copy_rows * self.row_bytes <= self.copies.nbytes, "the copies outgrow their file")


@dataclass(frozen=True)
class PlanOptions:
    """What create_plan was asked for, kept for refresh_plan."""

    memory: str
    disk: str | None
    build_memory: str
    layout: str
    window: int | None
    bandwidth: float
    iops: float


@dataclass(frozen=True)
class Alternative:
    """The cheapest candidate of one layout, as estimated from a sample."""

    layout: str
    window: int
    seconds: float


@dataclass(frozen=True)
class Forecast:
    """What one epoch will read, found by a dry run, and what the plan cost to build."""

    cold_bytes: int
    """The requested rows that are not hot."""
    uncopied_bytes: int
    """Those of them that are read from the table itself."""
    bytes_read: int
    requests: int
    packed_bytes: int
    """Copies with one reader; the rest are shared."""
    table_bytes: int
    seconds: float
    unplanned_seconds: float
    build_seconds: float
    alternatives: tuple[Alternative, ...]


@dataclass(frozen=True)
class PlanRecord:
    trace: TraceRecord
    options: PlanOptions
    layout: str
    segment: int | None
    """The readers in each of MinHash's segments."""
    window: int
    gap_bytes: int
    tables: tuple[LayoutTable, ...]
    forecast: Forecast

    def __post_init__(self) -> None:
        has_speeds = self.options.bandwidth > 0 and self.options.iops > 0
        require(has_speeds and self.gap_bytes <= _MAX_GAP_BYTES, "a bad device cost")
        require(self.window >= 1 and len(self.tables) == len(self.trace.tables), "a layout does not fit its trace")
        for traced, laid in zip(self.trace.tables, self.tables, strict=True):
            nbytes = traced.count * laid.slot_width + laid.hot_rows * traced.width + laid.piece_count * 8
            require(laid.index.nbytes == nbytes, "an index does not fit its trace")
            require(max(laid.window_rows, laid.copy_rows, laid.hot_rows) <= traced.count, "more rows than requests")
