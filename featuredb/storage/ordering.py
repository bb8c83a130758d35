"""Putting each node's edges in an index's order, with running sums of their weights. A hub is sorted in scratch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..io.sampling import EDGE, order_edges
from . import levels
from .scratch import Spool, SpooledArray

_KEY = np.dtype([("time", np.int64), ("src", np.int64), ("e_id", np.int64)])  # as the C's is_later compares
_SAMPLES_PER_CHUNK = 512


class NodeEdges(NamedTuple):
    """Whole nodes, or some of one hub."""

    nodes: np.ndarray
    edges: np.ndarray
    """As EDGE, one for each of `nodes`."""
    hub: int | None = None


def _parts(chunks: Iterable[NodeEdges]) -> Iterator[NodeEdges]:
    """The same edges, cut between nodes. Only a node with more than a chunk's worth is cut within."""
    nodes = np.empty(0, np.int64)
    edges = np.empty(0, EDGE)
    hub = None
    for chunk in chunks:
        nodes = np.concatenate([nodes, chunk.nodes])
        edges = np.concatenate([edges, chunk.edges])
        if nodes[0] == nodes[-1] and len(nodes) > levels.CHUNK_EDGES:
            hub = int(nodes[0])
        hub_end = 0 if hub is None else int(np.searchsorted(nodes, hub, "right"))
        whole_end = max(int(np.searchsorted(nodes, nodes[-1])), hub_end)
        if hub_end:
            yield NodeEdges(nodes[:hub_end], edges[:hub_end], hub)
        if whole_end > hub_end:
            yield NodeEdges(nodes[hub_end:whole_end], edges[hub_end:whole_end])
        nodes = nodes[whole_end:]
        edges = edges[whole_end:]
    if len(nodes):
        yield NodeEdges(nodes, edges)


def _keys(edges: np.ndarray) -> np.ndarray:
    return edges[["time", "src", "e_id"]].astype(_KEY)


def _sorted(edges: np.ndarray) -> np.ndarray:
    order_edges(edges, np.zeros(len(edges), np.int64), True, False)
    return edges


def _sorted_hub(folder: Path, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Each piece becomes a sorted run. Even samples of the runs then cut them all into stretches that fit in memory."""
    spool = Spool(folder)
    runs = []
    samples = []
    for edges in map(_sorted, pieces):
        runs.append(spool.keep(edges))
        samples.append(_keys(edges[:: max(levels.CHUNK_EDGES // _SAMPLES_PER_CHUNK, 1)]))

    def read(run: SpooledArray, first: int, end: int) -> np.ndarray:
        return spool.read_into(np.empty(end - first, EDGE), run.offset + first * EDGE.itemsize)

    step = min(_SAMPLES_PER_CHUNK, levels.CHUNK_EDGES)
    bounds = np.sort(np.concatenate(samples))[step::step]
    cuts = [np.r_[0, np.searchsorted(_keys(spool.fetch(run)), bounds), run.shape[0]] for run in runs]
    for at in range(len(bounds) + 1):
        stretch = [read(run, int(cut[at]), int(cut[at + 1])) for run, cut in zip(runs, cuts, strict=True)]
        yield _sorted(np.concatenate(stretch))


def in_index_order(
    folder: Path, chunks: Iterable[NodeEdges], by_time: bool, has_weights: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The edges of chunks that ascend by node; and each one's (weight, sum before it), if they have weights."""
    for hub, parts in itertools.groupby(_parts(chunks), lambda part: part.hub):
        if hub is None:
            for part in parts:
                yield part.edges, order_edges(part.edges, part.nodes, by_time, has_weights)
            continue
        pieces = (part.edges for part in parts)
        sums = np.zeros(1)
        for edges in _sorted_hub(folder, pieces) if by_time else pieces:
            sums = np.cumsum(np.r_[sums[-1], edges["weight"]])
            yield edges, np.stack([edges["weight"], sums[:-1]], 1)
