"""Writing a graph, by an external sort of its edges on their destination."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import as_ids, chunks_of, slices_of, stable_order, whole_number
from .._progress import tracked
from ..errors import InvalidInputError, OutOfRangeError
from .levels import Chunk, id_dtype, write_level
from .records import MAX_ROWS, GraphRecord
from .scratch import Spool
from .writing import Staging

RUN_EDGES = 1 << 21
FENCE_EDGES = 1 << 10
NARROW_LIMIT = 1 << 32
"""Ids below this take four bytes."""
_ANY_NODES = MAX_ROWS - 1, MAX_ROWS - 1


def width_for(largest: int) -> int:
    return 4 if largest < NARROW_LIMIT else 8


class Runs:
    """Sorted runs of (src, e_id, dst) in a spool. Every FENCE_EDGES-th dst of a run is its fence, kept in memory."""

    def __init__(self, folder: Path, first_id: int) -> None:
        self.edge_count, self.largest_node, self._first_id = 0, -1, first_id
        self._spool = Spool(folder)
        self._runs: list[tuple[int, int, np.dtype]] = []
        self._fences: list[np.ndarray] = []

    def add(self, src: np.ndarray, dst: np.ndarray) -> None:
        order, first_id = stable_order(dst), self._first_id + self.edge_count
        self.largest_node = max(self.largest_node, int(src.max()), int(dst.max()))
        edges = np.empty((len(order), 3), id_dtype(width_for(max(self.largest_node, first_id + len(order)))))
        edges[:, 0], edges[:, 1], edges[:, 2] = src[order], order + first_id, dst[order]
        self._runs.append((self._spool.append(edges), len(edges), edges.dtype))
        self._fences.append(edges[::FENCE_EDGES, 2].astype(np.int64))
        self.edge_count += len(edges)

    def _read(self, run: int, start: int, stop: int) -> np.ndarray:
        offset, _, dtype = self._runs[run]
        return self._spool.read_into(np.empty((stop - start, 3), dtype), offset + start * 3 * dtype.itemsize)

    def merged(self) -> Iterator[Chunk]:
        """All edges by (dst, e_id), about RUN_EDGES at a time, however many of them one node has."""
        if not self._runs:
            return
        fences = np.concatenate(self._fences)
        run_of = np.repeat(np.arange(len(self._runs)), [len(run) for run in self._fences])
        order, step = stable_order(fences), max(1, RUN_EDGES // FENCE_EDGES)
        lengths = np.array([length for _, length, _ in self._runs])
        done, passed = np.zeros_like(lengths), np.zeros_like(lengths)
        for start in range(0, len(order), step):
            passed += FENCE_EDGES * np.bincount(run_of[order[start : start + step]], minlength=len(lengths))
            ends, parts = np.minimum(passed, lengths), []
            for run in np.flatnonzero(ends > done):
                edges = self._read(int(run), done[run], ends[run])
                if start + step < len(order):  # keep only what sorts before the next fence; earlier runs win ties
                    bound = order[start + step]
                    edges = edges[: np.searchsorted(edges[:, 2], fences[bound] + (run <= run_of[bound]))]
                done[run] += len(edges)
                parts.append(edges)
            edges = np.concatenate(parts)
            del parts
            for part in slices_of(edges.take(stable_order(edges[:, 2]), axis=0), RUN_EDGES // 4 + 1):
                yield Chunk(*(part[:, at].astype(np.int64) for at in (2, 0, 1)))


def _edge_runs(edge_index: Any, what: str) -> Iterator[np.ndarray]:
    """The edges as (2, RUN_EDGES) int64, in a buffer that the next step reuses."""
    buffer, filled = np.empty((2, RUN_EDGES), np.int64), 0
    for chunk in chunks_of(edge_index, what, ndim=2):
        if chunk.ndim != 2 or len(chunk) != 2:
            hint = "; pass its transpose" if chunk.shape[1:] == (2,) else ""
            raise InvalidInputError(f"{what} must have shape (2, E), not {chunk.shape}{hint}")
        for pairs in slices_of(chunk.T, RUN_EDGES // 4 + 1):
            edges = as_ids(pairs.T, what)
            while edges.size:
                count = min(edges.shape[1], RUN_EDGES - filled)
                buffer[:, filled : filled + count], edges = edges[:, :count], edges[:, count:]
                filled = (filled + count) % RUN_EDGES
                if not filled:
                    yield buffer
    if filled:
        yield buffer[:, :filled]


def node_counts(num_nodes: Any) -> tuple[int, int]:
    pair = num_nodes if isinstance(num_nodes, tuple | list) else (num_nodes, num_nodes)
    counts = [whole_number(count, "num_nodes") for count in pair]
    if len(counts) != 2 or max(counts) >= MAX_ROWS:
        raise InvalidInputError(f"num_nodes must be a count below 2^40, or a pair of them, not {num_nodes!r}")
    return counts[0], counts[1]


def sorted_runs(staging: Staging, name: str, edge_index: Any, limits: tuple[int, int], first_id: int = 0) -> Runs:
    """`limits` bound the sources and the destinations."""
    runs, what = Runs(staging.folder, first_id), f"the edges of graph {name!r}"
    shape: Any = getattr(edge_index, "shape", ())
    if len(shape) == 2 and shape[0] == 2:
        staging.require(20 * shape[1], f"sorting and writing {what}")
    for edges in tracked(_edge_runs(edge_index, what), f"sorting {name}"):
        for end, nodes, limit in zip(("starts", "ends"), edges, limits, strict=True):
            if int(nodes.view(np.uint64).max()) >= limit:
                at = int(np.argmax((nodes < 0) | (nodes >= limit)))
                cure = "; num_nodes= can raise that" if nodes[at] >= 0 and limits != _ANY_NODES else ""
                raise OutOfRangeError(
                    f"edge {runs.edge_count + at} of graph {name!r} {end} at node {nodes[at]}, "
                    f"but node ids must be at least 0 and below {limit}{cure}"
                )
        runs.add(edges[0], edges[1])
        if limits == _ANY_NODES:
            require_room(staging, name, runs.largest_node + 1, 0, 4)
    return runs


def require_room(staging: Staging, name: str, node_count: int, edge_count: int, width: int) -> None:
    what = f"graph {name!r}, of {node_count:,} nodes{f' and {edge_count:,} edges' if edge_count else ''},"
    staging.require(8 * node_count + 2 * width * edge_count, what)


def put_graph(staging: Staging, name: str, edge_index: Any, num_nodes: Any) -> GraphRecord:
    limits = _ANY_NODES if num_nodes is None else node_counts(num_nodes)
    require_room(staging, name, 0 if num_nodes is None else limits[1], 0, 4)
    runs = sorted_runs(staging, name, edge_index, limits)
    num_src, num_dst = (runs.largest_node + 1,) * 2 if num_nodes is None else limits
    require_room(staging, name, num_dst, runs.edge_count, width := width_for(max(num_src, runs.edge_count)))
    level, max_degree = write_level(staging, tracked(runs.merged(), f"writing {name}"), num_dst, width)
    bipartite = isinstance(num_nodes, tuple | list)
    return GraphRecord(num_src, num_dst, bipartite, runs.edge_count, max_degree, width, level.offsets, level.edges)
