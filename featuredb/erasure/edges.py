"""Finding the edges of erased nodes. A hub may have more than memory holds, so they wait in scratch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from .._arrays import among
from ..io.kernels import partition
from ..storage import levels
from ..storage.levels import Chunk
from ..storage.records import GraphRecord, Level
from ..storage.scratch import Buckets, Spool

RANGE_IDS = 1 << 20

Marker = Callable[[Chunk], np.ndarray]


def touching(graph: GraphRecord, nodes: dict[str, np.ndarray]) -> Marker:
    """Marks the edges that start or end at those nodes, which ascend, by type."""
    sources, destinations = (nodes.get(end, np.empty(0, np.int64)) for end in graph.meaning.ends)
    return lambda chunk: among(chunk.src, sources) | among(chunk.dst, destinations)


def marked_in(folder: Path, graph: GraphRecord, level: Level, marker: Marker) -> Iterator[Chunk]:
    return (chunk.at(marker(chunk)) for chunk in levels.scan(folder, graph, level))


def live_and_marked(folder: Path, graph: GraphRecord, within: Sequence[Level], marker: Marker) -> Iterator[Chunk]:
    """By destination and then by id."""
    stored = [marked_in(folder, graph, level, marker) for level in within]
    return levels.merged(stored, [marked_in(folder, graph, level, marker) for level in graph.removed])


class Parked:
    """Arrays of int64, or chunks of edges, that can be read again and again in the order that they came."""

    def __init__(self, folder: Path, arrays: Iterable[np.ndarray | Chunk]) -> None:
        self._spool = Spool(folder)
        self._kept = [self._spool.keep(array) for array in map(np.asarray, arrays) if array.size]
        self.count = sum(kept.shape[-1] for kept in self._kept)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self._spool.fetch, self._kept)

    def as_edges(self) -> Iterator[Chunk]:
        return (Chunk(*columns) for columns in self)


def by_range(folder: Path, id_count: int, chunks: Iterable[Chunk]) -> Iterator[tuple[int, np.ndarray]]:
    """For each range of edge ids: its first, and a mask of those that the chunks have."""
    firsts = range(0, id_count, RANGE_IDS)
    dealt = Buckets(folder, np.uint32, len(firsts))
    for chunk in chunks:
        if len(chunk.e_id):
            buckets, rests = np.divmod(chunk.e_id, RANGE_IDS)
            order, cuts = partition(buckets, len(firsts))
            dealt.add(rests[order], cuts)
    for bucket, first in enumerate(firsts):
        is_there = np.zeros(min(RANGE_IDS, id_count - first), bool)
        is_there[dealt.read(bucket)] = True
        yield first, is_there


def compacted_away(folder: Path, graph: GraphRecord) -> Iterator[np.ndarray]:
    """The ids of the edges that were removed and that no level holds any more, ascending."""
    if sum(map(graph.edges_in, graph.levels)) < graph.num_edge_ids:
        held = (chunk for level in graph.levels for chunk in levels.scan(folder, graph, level))
        for first, is_held in by_range(folder, graph.num_edge_ids, held):
            yield first + np.flatnonzero(~is_held)
