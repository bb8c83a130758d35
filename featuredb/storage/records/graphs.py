"""A graph's record: its levels and its index."""

from __future__ import annotations

from dataclasses import dataclass

from ...io.sampling import MAX_LEVELS
from ..encoding import require
from ..meanings import GraphMeaning
from .blobs import Blob

OFFSET_BYTES = 8
_TIME_BYTES = 8
_WEIGHT_BYTES = 16  # an edge's weight, and the sum of those before it
_NO_MEANING = GraphMeaning()


def _size_of(blob: Blob | None) -> int | None:
    return blob.nbytes if blob else None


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
        return self.offsets.nbytes // OFFSET_BYTES - 1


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

    def file_sizes(self, edge_count: int, width: int) -> list[int | None]:
        """Those of the blobs of a level's `Ordered`, with None for one that it does not have."""
        return [
            2 * width * edge_count if self.time else None,
            _TIME_BYTES * edge_count if self.time else None,
            _WEIGHT_BYTES * edge_count if self.weight else None,
        ]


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
    meaning: GraphMeaning = _NO_MEANING

    def __post_init__(self) -> None:
        require(self.width in (4, 8), "a bad edge width")
        require(self.bipartite or self.num_src == self.num_dst, "a graph has two node counts")
        first_nodes = self.num_dst - self.added_nodes
        require(self.offsets.nbytes == OFFSET_BYTES * (first_nodes + 1), "the offsets do not fit the nodes")
        require(len(self.levels) + len(self.removed) <= MAX_LEVELS, "too many levels")
        for level in self.levels + self.removed:
            require(level.shift < 63 and 0 <= level.bucket_count <= self.num_dst, "a level's offsets do not fit")
            require(level.edges.nbytes % (2 * self.width) == 0, "a level ends within an edge")
            wanted_bytes = level.edges.nbytes // 2 if level.shift else None
            require(_size_of(level.nodes) == wanted_bytes, "a level's nodes do not fit its edges")
        stored = sum(map(self.edges_in, self.levels))
        removed = sum(map(self.edges_in, self.removed))
        adds_up = stored - removed == self.num_edges and removed <= self.removed_ids
        require(adds_up, "the edges do not match their count")
        if self.index:
            self._check_index(self.index)

    def _check_index(self, index: GraphIndex) -> None:
        counts = {level.edges.id: self.edges_in(level) for level in self.levels}
        for ordered in index.levels:
            count = counts.pop(ordered.level)
            sizes = [_size_of(blob) for blob in (ordered.edges, ordered.times, ordered.weights)]
            require(sizes == index.file_sizes(count, self.width), "an index does not fit its edges")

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
