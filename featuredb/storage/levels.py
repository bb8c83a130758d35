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
from .records import GraphRecord, Level, blobs_in
from .writing import Staging

CHUNK_EDGES = 1 << 19
_BUCKET_STEP = 1 << 19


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


def scan(folder: Path, graph: GraphRecord, level: Level) -> Iterator[Chunk]:
    """All of the level's edges, removed or not."""
    files = {blob: open_blob(folder, blob) for blob in blobs_in(level)}
    backend, total = choose_backend("auto", list(files.values()), may_map=False), graph.edges_in(level)

    def read(blob: object, first: int, end: int, limits: Sequence[int], width: int = graph.width) -> list[np.ndarray]:
        file, rows = files[blob], np.empty((end - first, len(limits)), id_dtype(width))  # type: ignore[index]
        Job([Read(file, offset := first * len(limits) * width, rows)]).run(backend)
        columns = [column.astype(np.int64) for column in rows.T]
        if any(column.view(np.uint64).max() >= limit for column, limit in zip(columns, limits, strict=True)):
            raise file.damage(offset // PAGE_BYTES, "or one soon after holds a number that is out of range")
        return columns

    last = (-1, -1)

    def chunk(dst: np.ndarray, first: int) -> Chunk:
        nonlocal last
        src, e_id = read(level.edges, first, first + len(dst), [graph.num_src, graph.num_edge_ids])
        ascends = (dst[1:] > dst[:-1]) | (dst[1:] == dst[:-1]) & (e_id[1:] > e_id[:-1])
        if (dst[0], e_id[0]) <= last or not ascends.all():
            raise files[level.edges].damage(2 * graph.width * first // PAGE_BYTES, "or one soon after is out of order")
        last = dst[-1], e_id[-1]
        return Chunk(dst, src, e_id)

    if level.nodes:
        for first in range(0, total, CHUNK_EDGES):
            yield chunk(read(level.nodes, first, min(first + CHUNK_EDGES, total), [graph.num_dst])[0], first)
        return
    for node in range(0, level.bucket_count, _BUCKET_STEP):
        (offsets,) = read(level.offsets, node, min(node + _BUCKET_STEP, level.bucket_count) + 1, [total + 1], 8)
        if (offsets[1:] < offsets[:-1]).any():
            raise files[level.offsets].damage(node * 8 // PAGE_BYTES, "or one soon after holds edges that cannot exist")
        for first in range(int(offsets[0]), int(offsets[-1]), CHUNK_EDGES):
            end = min(first + CHUNK_EDGES, int(offsets[-1]))
            low, high = int(np.searchsorted(offsets, first, "right")) - 1, int(np.searchsorted(offsets, end))
            degrees = np.diff(offsets[low : high + 1].clip(first, end))
            yield chunk(np.repeat(np.arange(node + low, node + high), degrees), first)


def merged(
    streams: Sequence[Iterable[Chunk]], without: Sequence[Iterable[Chunk]] = (), *, ids_interleave: bool = False
) -> Iterator[Chunk]:
    """One stream, less the edges of `without`. Each stream's ids are above the one's before, unless they interleave."""
    rests = [(chunk for chunk in stream if len(chunk.dst)) for stream in (*streams, *without)]
    heads = [next(rest, None) for rest in rests]
    while any(heads):
        dst, e_id = min((int(head.dst[-1]), int(head.e_id[-1])) for head in heads if head)
        kept, dropped = list[Chunk](), list[Chunk]()
        for at, head in enumerate(heads):
            if head:
                low, high = np.searchsorted(head.dst, [dst, dst + 1])
                if cut := low + np.searchsorted(head.e_id[low:high], e_id, "right"):
                    (kept if at < len(streams) else dropped).append(head.at(slice(cut)))
                heads[at] = head.at(slice(cut, None)) if cut < len(head.dst) else next(rests[at], None)
        chunk = joined(kept)
        if len(kept) > 1:
            chunk = chunk.at(stable_order(chunk.e_id)) if ids_interleave else chunk
            chunk = chunk.at(stable_order(chunk.dst))
        if dropped:
            chunk = chunk.at(~among(chunk.e_id, np.sort(joined(dropped).e_id)))
        if len(chunk.dst):
            yield chunk


def live_edges(folder: Path, graph: GraphRecord) -> Iterator[Chunk]:
    return merged(*([scan(folder, graph, level) for level in levels] for levels in (graph.levels, graph.removed)))


def as_pairs(src: np.ndarray, e_id: np.ndarray, width: int) -> np.ndarray:
    pairs = np.empty((len(src), 2), id_dtype(width))
    pairs[:, 0], pairs[:, 1] = src, e_id
    return pairs


def write_level(
    staging: Staging, chunks: Iterable[Chunk], node_count: int, width: int, shift: int = 0
) -> tuple[Level, int]:
    """Also returns the most edges that one bucket has."""
    offsets, edges, nodes = staging.stream(), staging.stream(), staging.stream() if shift else None
    bucket_count, next_bucket, edge_count, last_offset, most = -(-node_count >> shift), 0, 0, 0, 0
    for chunk in itertools.chain((chunk for chunk in chunks if len(chunk.dst)), [joined([])]):
        buckets = chunk.dst >> shift
        last = int(buckets[-1]) if len(buckets) else bucket_count
        for first in range(next_bucket, last + 1, _BUCKET_STEP):
            count = min(_BUCKET_STEP, last + 1 - first)
            low, high = np.searchsorted(buckets, [first, first + count - 1])
            starts = edge_count + low + np.cumsum(np.bincount(buckets[low:high] - (first - 1), minlength=count))
            most, last_offset = max(most, int(np.diff(starts, prepend=last_offset).max())), int(starts[-1])
            offsets.write(starts)
        next_bucket, edge_count = last + 1, edge_count + len(buckets)
        edges.write(as_pairs(chunk.src, chunk.e_id, width))
        if nodes:
            nodes.write(chunk.dst.astype(id_dtype(width)))
    return Level(shift, offsets.finish(), edges.finish(), nodes.finish() if nodes else None), most
