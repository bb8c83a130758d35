"""A graph's levels as streams of edges: reading, merging and writing them, a chunk at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._arrays import among, stable_order
from ..io.backend import choose_backend
from ..io.jobs import Job
from ..io.native import PAGE_BYTES
from ..io.ops import Read
from .blobs import open_blob
from .records import OFFSET_BYTES, Blob, GraphRecord, Level, blobs_in
from .writing import Staging

CHUNK_EDGES = 1 << 19
_STEP_BUCKETS = 1 << 19


class Chunk(NamedTuple):
    """Edges as int64. In a stream of them, they ascend by destination and then by id."""

    dst: np.ndarray
    src: np.ndarray
    e_id: np.ndarray

    def at(self, which: np.ndarray | slice) -> Chunk:
        return Chunk(*(column[which] for column in self))


def joined(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return Chunk(*(np.concatenate([np.empty(0, np.int64), *(chunk[at] for chunk in chunks)]) for at in range(3)))


def id_dtype(width: int) -> np.dtype:
    return np.dtype(np.uint32 if width == 4 else np.int64)


class _LevelScan:
    """It checks that the numbers are in range and in order, so that whoever gets the chunks can trust them."""

    def __init__(self, folder: Path, graph: GraphRecord, level: Level) -> None:
        self._graph = graph
        self._level = level
        self._edge_count = graph.edges_in(level)
        self._files = {blob: open_blob(folder, blob) for blob in blobs_in(level)}
        self._backend = choose_backend("auto", list(self._files.values()), may_map=False)
        self._last_edge = (-1, -1)  # its destination and its id

    def _read(self, blob: Blob, first: int, end: int, limits: Sequence[int], width: int) -> list[np.ndarray]:
        """Those rows of a file with a column for each of `limits`, which its numbers are below."""
        file = self._files[blob]
        rows = np.empty((end - first, len(limits)), id_dtype(width))
        offset = first * len(limits) * width
        Job([Read(file, offset, rows)]).run(self._backend)
        columns = [column.astype(np.int64) for column in rows.T]
        if any(column.view(np.uint64).max() >= limit for column, limit in zip(columns, limits, strict=True)):
            raise file.damage(offset // PAGE_BYTES, "or one soon after holds a number that is out of range")
        return columns

    def _chunk(self, dst: np.ndarray, first: int) -> Chunk:
        graph = self._graph
        edges = self._level.edges
        src, e_id = self._read(edges, first, first + len(dst), [graph.num_src, graph.num_edge_ids], graph.width)
        ascends = (dst[1:] > dst[:-1]) | (dst[1:] == dst[:-1]) & (e_id[1:] > e_id[:-1])
        if (dst[0], e_id[0]) <= self._last_edge or not ascends.all():
            raise self._files[edges].damage(2 * graph.width * first // PAGE_BYTES, "or one soon after is out of order")
        self._last_edge = dst[-1], e_id[-1]
        return Chunk(dst, src, e_id)

    def by_nodes(self, nodes: Blob) -> Iterator[Chunk]:
        for first in range(0, self._edge_count, CHUNK_EDGES):
            end = min(first + CHUNK_EDGES, self._edge_count)
            yield self._chunk(self._read(nodes, first, end, [self._graph.num_dst], self._graph.width)[0], first)

    def by_offsets(self) -> Iterator[Chunk]:
        level = self._level
        for node in range(0, level.bucket_count, _STEP_BUCKETS):
            end_node = min(node + _STEP_BUCKETS, level.bucket_count)
            (offsets,) = self._read(level.offsets, node, end_node + 1, [self._edge_count + 1], OFFSET_BYTES)
            if (offsets[1:] < offsets[:-1]).any():
                page = node * OFFSET_BYTES // PAGE_BYTES
                raise self._files[level.offsets].damage(page, "or one soon after holds edges that cannot exist")
            for first in range(int(offsets[0]), int(offsets[-1]), CHUNK_EDGES):
                end = min(first + CHUNK_EDGES, int(offsets[-1]))
                low = int(np.searchsorted(offsets, first, "right")) - 1
                high = int(np.searchsorted(offsets, end))
                degrees = np.diff(offsets[low : high + 1].clip(first, end))
                yield self._chunk(np.repeat(np.arange(node + low, node + high), degrees), first)


def scan(folder: Path, graph: GraphRecord, level: Level) -> Iterator[Chunk]:
    """All of the level's edges, removed or not."""
    reading = _LevelScan(folder, graph, level)
    yield from reading.by_nodes(level.nodes) if level.nodes else reading.by_offsets()


def merged(
    streams: Sequence[Iterable[Chunk]], without: Sequence[Iterable[Chunk]] = (), *, ids_interleave: bool = False
) -> Iterator[Chunk]:
    """One stream, less the edges of `without`. Each stream's ids are above the one's before, unless they interleave."""
    rests = [(chunk for chunk in stream if len(chunk.dst)) for stream in (*streams, *without)]
    heads = [next(rest, None) for rest in rests]
    while any(heads):
        # No stream has anything still to come that sorts before the earliest end of a head.
        dst, e_id = min((int(head.dst[-1]), int(head.e_id[-1])) for head in heads if head)
        kept: list[Chunk] = []
        dropped: list[Chunk] = []
        for at, head in enumerate(heads):
            if head is None:
                continue
            low, high = np.searchsorted(head.dst, [dst, dst + 1])
            cut = low + np.searchsorted(head.e_id[low:high], e_id, "right")
            if cut and at < len(streams):
                kept.append(head.at(slice(cut)))
            elif cut:
                dropped.append(head.at(slice(cut)))
            heads[at] = head.at(slice(cut, None)) if cut < len(head.dst) else next(rests[at], None)
        chunk = joined(kept)
        if len(kept) > 1:
            if ids_interleave:
                chunk = chunk.at(stable_order(chunk.e_id))
            chunk = chunk.at(stable_order(chunk.dst))
        if dropped:
            chunk = chunk.at(~among(chunk.e_id, np.sort(joined(dropped).e_id)))
        if len(chunk.dst):
            yield chunk


def live_edges(folder: Path, graph: GraphRecord) -> Iterator[Chunk]:
    stored = [scan(folder, graph, level) for level in graph.levels]
    return merged(stored, without=[scan(folder, graph, level) for level in graph.removed])


def as_pairs(src: np.ndarray, e_id: np.ndarray, width: int) -> np.ndarray:
    pairs = np.empty((len(src), 2), id_dtype(width))
    pairs[:, 0] = src
    pairs[:, 1] = e_id
    return pairs


def write_level(
    staging: Staging, chunks: Iterable[Chunk], node_count: int, width: int, shift: int = 0
) -> tuple[Level, int]:
    """Also returns the most edges that one bucket has."""
    offsets = staging.stream()
    edges = staging.stream()
    nodes = staging.stream() if shift else None
    bucket_count = -(-node_count >> shift)  # rounded up
    next_bucket = edge_count = last_offset = most = 0
    # An empty chunk comes last, to write the offsets of the buckets that are left.
    for chunk in itertools.chain((chunk for chunk in chunks if len(chunk.dst)), [joined([])]):
        buckets = chunk.dst >> shift
        last = int(buckets[-1]) if len(buckets) else bucket_count
        for first in range(next_bucket, last + 1, _STEP_BUCKETS):
            count = min(_STEP_BUCKETS, last + 1 - first)
            low, high = np.searchsorted(buckets, [first, first + count - 1])
            starts = edge_count + low + np.cumsum(np.bincount(buckets[low:high] - (first - 1), minlength=count))
            most = max(most, int(np.diff(starts, prepend=last_offset).max()))
            last_offset = int(starts[-1])
            offsets.write(starts)
        next_bucket = last + 1
        edge_count += len(buckets)
        edges.write(as_pairs(chunk.src, chunk.e_id, width))
        if nodes:
            nodes.write(chunk.dst.astype(id_dtype(width)))
    return Level(shift, offsets.finish(), edges.finish(), nodes.finish() if nodes else None), most
