"""What the catalog says about each table, graph, node type, plan and tag.

Decoding checks types, and each record checks its own sizes, so that native code can trust them.
"""

from __future__ import annotations

import dataclasses
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import DTYPES, dtype_named
from ..codecs import CODECS
from ..io.native import page_ceil
from ..io.sampling import MAX_LEVELS
from .ancestry import AncestorRecord, Commit
from .encoding import require
from .meanings import GraphMeaning, Meaning, Provenance

MAX_ROWS = 1 << 40
MAX_DIMENSIONS = 31
_NO_MEANING, _NO_GRAPH_MEANING, _NO_PROVENANCE = Meaning(), GraphMeaning(), Provenance()


def new_id() -> int:
    """Random, so that a page from another file or store never passes for this one's."""
    return secrets.randbelow((1 << 62) - 1) + 1


@dataclass(frozen=True)
class Blob:
    """An immutable, checksummed file: the store's own, or an attached one at `path`."""

    id: int
    nbytes: int
    path: str | None = None
    relative_path: str | None = None
    """From the store's folder, for when the two were moved together."""
    modified_ns: int | None = None

    def __post_init__(self) -> None:
        require("\0" not in f"{self.path}{self.relative_path}", "a path holds a NUL")

    @property
    def file_bytes(self) -> int:
        """The store pads its own files to whole pages."""
        return self.nbytes if self.path else page_ceil(self.nbytes)


@dataclass(frozen=True)
class Segment:
    """Rows from `offset`. In a patch, their int64 ids come first, at 0."""

    blob: Blob
    rows: int
    offset: int = 0


@dataclass(frozen=True)
class CodecRecord:
    """How a table's rows are encoded. The errors are over all the `measured_rows` that were ever written with it."""

    name: str
    row_bytes: int
    parameters: Blob | None
    spans: TableRecord | None
    """For each row: where its cells are, if it has any."""
    cells: TableRecord | None
    max_error: float
    rms_error: float
    measured_rows: int

    @property
    def long_rows(self) -> tuple[TableRecord, ...]:
        return (self.spans, self.cells) if self.spans and self.cells else ()

    def check(self, table: TableRecord) -> None:
        require(self.name in CODECS, f"unknown codec {self.name!r}")
        codec = CODECS[self.name](table.numpy_dtype, math.prod(table.row_shape))
        fits = codec.allows(self.row_bytes, self.parameters.nbytes if self.parameters else 0)
        require(fits and not codec.objection(), "a codec does not fit its table")
        found = [(own.dtype, own.row_shape, own.codec) for own in self.long_rows]
        wanted = [("uint64", (), None), ("uint8", (codec.cell_bytes,), None)] if codec.cell_bytes else []
        require(found == wanted and (not self.spans or self.spans.rows == table.rows), "the long rows do not fit")


@dataclass(frozen=True)
class OptimizerRecord:
    """How a table was trained, as of its rows."""

    name: str
    steps: int
    settings: dict[str, float] = dataclasses.field(hash=False)
    state: TableRecord | None = None
    """Float32 for each of the table's first rows. Those of the rest are zeros."""


@dataclass(frozen=True)
class TableRecord:
    """The dtype and shapes are those of the decoded rows, and the parts hold the stored ones."""

    dtype: str
    row_shape: tuple[int, ...]
    lineage: int
    """Changes whenever an existing row may have, which makes plans stale."""
    segments: tuple[Segment, ...]
    patches: tuple[Segment, ...] = ()
    holds_erased: bool = False
    """Whether its files still have bytes of erased nodes."""
    codec: CodecRecord | None = None
    meaning: Meaning = _NO_MEANING
    optimizer: OptimizerRecord | None = None

    def __post_init__(self) -> None:
        require(self.dtype in DTYPES, f"unknown dtype {self.dtype!r}")
        require(len(self.row_shape) <= MAX_DIMENSIONS, "too many dimensions")
        require(math.prod(filter(None, self.shape)) < 1 << 59, "the shape is too large")
        require(self.segments and sum(part.rows for part in self.parts) < MAX_ROWS, "a bad row count")
        if self.codec:
            self.codec.check(self)
        for part in self.parts:
            require(part.offset + part.rows * self.row_bytes <= part.blob.nbytes, "a segment outgrows its file")
        require(all(patch.offset >= 8 * patch.rows for patch in self.patches), "a patch has no room for its ids")
        require(self.meaning.axis <= len(self.row_shape), "a table lacks the dimension that its nodes lie along")

    @property
    def parts(self) -> tuple[Segment, ...]:
        return self.segments + self.patches

    @property
    def rows(self) -> int:
        return sum(segment.rows for segment in self.segments)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.row_shape)

    @property
    def numpy_dtype(self) -> np.dtype:
        return dtype_named(self.dtype)

    @property
    def is_scalar(self) -> bool:
        return self.row_shape in ((), (1,))

    @property
    def is_integer(self) -> bool:
        return "int" in self.dtype

    @property
    def codec_name(self) -> str | None:
        return self.codec.name if self.codec else None

    @property
    def decoded_row_bytes(self) -> int:
        return math.prod(self.row_shape) * (2 if self.dtype == "bfloat16" else self.numpy_dtype.itemsize)

    @property
    def row_bytes(self) -> int:
        """What a row takes in a segment, a copy or a cache."""
        return self.codec.row_bytes if self.codec else self.decoded_row_bytes

    @property
    def is_sent_encoded(self) -> bool:
        """To a device. Only the host can find a long row's cells."""
        return bool(self.codec and not self.codec.long_rows)

    @property
    def sent_row_bytes(self) -> int:
        """What a row takes on a device, or on its way there."""
        return self.row_bytes if self.is_sent_encoded else self.decoded_row_bytes

    @property
    def nbytes(self) -> int:
        """Decoded. Budgets such as "10%" are shares of this."""
        return self.rows * self.decoded_row_bytes

    @property
    def stored_bytes(self) -> int:
        """Without what updates have replaced or added."""
        beside = [*self.codec.long_rows, self.codec.parameters] if self.codec else []
        return self.rows * self.row_bytes + sum(own.nbytes for own in beside if own)

    @property
    def is_compact(self) -> bool:
        return all(len(own.parts) == 1 for own in (self, *(self.codec.long_rows if self.codec else ())))


@dataclass(frozen=True)
class Level:
    """Edges by destination and then by id. Those into the nodes with `node >> shift == b` start at `offsets[b]`."""

    shift: int
    offsets: Blob
    edges: Blob
    nodes: Blob | None
    """Each edge's destination, unless the shift is 0."""

    @property
    def bucket_count(self) -> int:
        return self.offsets.nbytes // 8 - 1


@dataclass(frozen=True)
class IndexedTable:
    name: str
    lineage: int
    of_nodes: bool
    """Whether it has a row for each source node, and not for each edge."""
    scale: int = 1
    """What brings its times to the unit of the index."""


@dataclass(frozen=True)
class Ordered:
    """The index of the level whose edges are the blob with the id `level`."""

    level: int
    edges: Blob | None
    times: Blob | None
    weights: Blob | None


@dataclass(frozen=True)
class GraphIndex:
    time: IndexedTable | None
    weight: IndexedTable | None
    levels: tuple[Ordered, ...]
    """It is of use only once each of the graph's levels has one."""
    source_time: IndexedTable | None = None
    """The nodes' times, where `time` has the edges'. An edge is then ordered by the later of the two."""

    @property
    def times(self) -> tuple[IndexedTable, ...]:
        return tuple(filter(None, (self.time, self.source_time)))

    @property
    def columns(self) -> tuple[IndexedTable, ...]:
        return tuple(filter(None, (*self.times, self.weight)))


@dataclass(frozen=True)
class GraphRecord:
    """`offsets` and `edges` are its first level. The counts are of the graph as it is now, without removed edges."""

    num_src: int
    num_dst: int
    bipartite: bool
    num_edges: int
    max_degree: int
    width: int
    offsets: Blob
    edges: Blob
    added: tuple[Level, ...] = ()
    removed: tuple[Level, ...] = ()
    """Edges that the levels hold, and the graph does not."""
    added_nodes: int = 0
    """Those that `offsets` does not reach."""
    removed_ids: int = 0
    """How many edges were ever removed. Their ids are never given again."""
    last_change: int = 0
    """A random number for the latest edges added or removed."""
    holds_erased: bool = False
    index: GraphIndex | None = None
    meaning: GraphMeaning = _NO_GRAPH_MEANING

    def __post_init__(self) -> None:
        require(self.width in (4, 8), "a bad edge width")
        require(self.bipartite or self.num_src == self.num_dst, "a graph has two node counts")
        require(self.offsets.nbytes == 8 * (self.num_dst - self.added_nodes + 1), "the offsets do not fit the nodes")
        require(len(self.levels) + len(self.removed) <= MAX_LEVELS, "too many levels")
        for level in self.levels + self.removed:
            require(level.shift < 63 and 0 <= level.bucket_count <= self.num_dst, "a level's offsets do not fit")
            require(level.edges.nbytes % (2 * self.width) == 0, "a level ends within an edge")
            nodes = level.nodes and level.nodes.nbytes
            require(nodes == (level.edges.nbytes // 2 if level.shift else None), "a level's nodes do not fit its edges")
        stored, removed = (sum(map(self.edges_in, levels)) for levels in (self.levels, self.removed))
        require(
            stored - removed == self.num_edges and removed <= self.removed_ids, "the edges do not match their count"
        )
        if index := self.index:
            counts = {level.edges.id: self.edges_in(level) for level in self.levels}
            for ordered in index.levels:
                count = counts.pop(ordered.level)
                sizes = [blob and blob.nbytes for blob in (ordered.edges, ordered.times, ordered.weights)]
                fitting = [index.time and 2 * self.width * count, index.time and 8 * count, index.weight and 16 * count]
                require(sizes == fitting, "an index does not fit its edges")

    @property
    def num_nodes(self) -> int | tuple[int, int]:
        return (self.num_src, self.num_dst) if self.bipartite else self.num_dst

    @property
    def lineage(self) -> int:
        """Changes with its edges and nodes, and not with compaction."""
        return self.last_change or self.edges.id

    @property
    def num_edge_ids(self) -> int:
        return self.num_edges + self.removed_ids

    @property
    def levels(self) -> tuple[Level, ...]:
        return (Level(0, self.offsets, self.edges, None), *self.added)

    def edges_in(self, level: Level) -> int:
        return level.edges.nbytes // (2 * self.width)


@dataclass(frozen=True)
class NodeTypeRecord:
    rank: int
    """Node types are listed in this order, which is the one in which they were given."""
    count: int
    id_kind: str = "rows"
    """"integer" or "text" where it has an id map."""
    is_given: bool = False
    """An import gave its count, and no graph, `x` or id map has one."""
    numbering: int = 0
    """A random number that changes when an import replaces the nodes by others."""
    erased: TableRecord | None = None
    """Their numbers, as ascending int64."""
    survivors: TableRecord | None = None
    survivors_among: int = 0
    """From format 2: of so many first nodes, those that `survivors` does not list were erased too."""
    provenance: Provenance = _NO_PROVENANCE

    def __post_init__(self) -> None:
        require(max(self.count, self.survivors_among) < MAX_ROWS, "a bad node count")
        require(not self.erased or (self.erased.dtype, self.erased.row_shape) == ("int64", ()), "bad erased nodes")

    @property
    def erased_count(self) -> int:
        if self.erased:
            return self.erased.rows
        return self.survivors_among - self.survivors.rows if self.survivors else 0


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
        require(self.options.bandwidth > 0 and self.options.iops > 0 and self.gap_bytes <= 1 << 30, "a bad device cost")
        require(self.window >= 1 and len(self.tables) == len(self.trace.tables), "a layout does not fit its trace")
        for traced, laid in zip(self.trace.tables, self.tables, strict=True):
            nbytes = traced.count * laid.slot_width + laid.hot_rows * traced.width + laid.piece_count * 8
            require(laid.index.nbytes == nbytes, "an index does not fit its trace")
            require(max(laid.window_rows, laid.copy_rows, laid.hot_rows) <= traced.count, "more rows than requests")


@dataclass(frozen=True)
class TagRecord:
    """The tables and graphs of the commit `version`."""

    version: int
    tables: dict[str, TableRecord]
    graphs: dict[str, GraphRecord]
    created: str = ""
    """In UTC, as ISO 8601."""
    node_types: dict[str, NodeTypeRecord] = dataclasses.field(default_factory=dict)
    commit: Commit | None = None
    """None where an earlier release made it."""
    is_pulled: bool = False


Record = TableRecord | GraphRecord | NodeTypeRecord | PlanRecord | TagRecord | AncestorRecord


def blobs_in(value: Any) -> Iterator[Blob]:
    """Every blob that a record, or a tuple of records, refers to."""
    if isinstance(value, Blob):
        yield value
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from blobs_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Meaning | GraphMeaning | Provenance):
        yield from blobs_in(vars(value))
