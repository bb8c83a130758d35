"""Writing a graph, by an external sort of its edges on their destination."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import as_ids, chunks_of, slices_of, stable_order, whole_number
from .._progress import tracked
from ..errors import InvalidInputError, OutOfRangeError
from .levels import Chunk, id_dtype, write_level
from .records import MAX_ROWS, OFFSET_BYTES, GraphRecord
from .scratch import Spool
from .writing import Staging

RUN_EDGES = 1 << 21
FENCE_EDGES = 1 << 10
NARROW_LIMIT = 1 << 32
"""Ids below this take four bytes."""
_ANY_NODES = MAX_ROWS - 1, MAX_ROWS - 1
_SRC, _E_ID, _DST = range(3)  # a run's columns
_LEAST_EDGE_BYTES = 20  # with narrow ids: three in a run, and two in the level


def width_for(largest: int) -> int:
    return 4 if largest < NARROW_LIMIT else 8


class _SpooledRun(NamedTuple):
    offset: int
    edge_count: int
    dtype: np.dtype


class Runs:
    """Sorted runs of (src, e_id, dst) in a spool. Every FENCE_EDGES-th dst of a run is its fence, kept in memory."""

    def __init__(self, folder: Path, first_id: int) -> None:
        self.edge_count = 0
        self.largest_node = -1
        self._first_id = first_id
        self._spool = Spool(folder)
        self._runs: list[_SpooledRun] = []
        self._fences: list[np.ndarray] = []

    def add(self, src: np.ndarray, dst: np.ndarray) -> None:
        order = stable_order(dst)
        first_id = self._first_id + self.edge_count
        self.largest_node = max(self.largest_node, int(src.max()), int(dst.max()))
        edges = np.empty((len(order), 3), id_dtype(width_for(max(self.largest_node, first_id + len(order)))))
        edges[:, _SRC] = src[order]
        edges[:, _E_ID] = order + first_id
        edges[:, _DST] = dst[order]
        self._runs.append(_SpooledRun(self._spool.append(edges), len(edges), edges.dtype))
        self._fences.append(edges[::FENCE_EDGES, _DST].astype(np.int64))
        self.edge_count += len(edges)

    def _read(self, run: _SpooledRun, start: int, stop: int) -> np.ndarray:
        offset = run.offset + start * 3 * run.dtype.itemsize
        return self._spool.read_into(np.empty((stop - start, 3), run.dtype), offset)

    def merged(self) -> Iterator[Chunk]:
        """All edges by (dst, e_id), about RUN_EDGES at a time, however many of them one node has."""
        if not self._runs:
            return
        fences = np.concatenate(self._fences)
        run_of = np.repeat(np.arange(len(self._runs)), [len(run) for run in self._fences])
        order = stable_order(fences)
        step = max(1, RUN_EDGES // FENCE_EDGES)
        lengths = np.array([run.edge_count for run in self._runs])
        done = np.zeros_like(lengths)  # for each run: the edges that were given out
        passed = np.zeros_like(lengths)  # and those that its fences so far stand for
        for start in range(0, len(order), step):
            passed += FENCE_EDGES * np.bincount(run_of[order[start : start + step]], minlength=len(lengths))
            ends = np.minimum(passed, lengths)
            parts = []
            for run in np.flatnonzero(ends > done):
                edges = self._read(self._runs[run], done[run], ends[run])
                if start + step < len(order):  # keep only what sorts before the next fence; earlier runs win ties
                    bound = order[start + step]
                    edges = edges[: np.searchsorted(edges[:, _DST], fences[bound] + (run <= run_of[bound]))]
                done[run] += len(edges)
                parts.append(edges)
            edges = np.concatenate(parts)
            del parts
            for part in slices_of(edges.take(stable_order(edges[:, _DST]), axis=0), RUN_EDGES // 4 + 1):
                yield Chunk(*(part[:, at].astype(np.int64) for at in (_DST, _SRC, _E_ID)))


def _edge_runs(edge_index: Any, what: str) -> Iterator[np.ndarray]:
    """The edges as (2, RUN_EDGES) int64, in a buffer that the next step reuses."""
    buffer = np.empty((2, RUN_EDGES), np.int64)
    filled = 0
    for chunk in chunks_of(edge_index, what, ndim=2):
        if chunk.ndim != 2 or len(chunk) != 2:
            hint = "; pass its transpose" if chunk.shape[1:] == (2,) else ""
            raise InvalidInputError(f"{what} must have shape (2, E), not {chunk.shape}{hint}")
        for pairs in slices_of(chunk.T, RUN_EDGES // 4 + 1):
            edges = as_ids(pairs.T, what)
            while edges.size:
                count = min(edges.shape[1], RUN_EDGES - filled)
                buffer[:, filled : filled + count] = edges[:, :count]
                edges = edges[:, count:]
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
    runs = Runs(staging.folder, first_id)
    what = f"the edges of graph {name!r}"
    shape: Any = getattr(edge_index, "shape", ())
    if len(shape) == 2 and shape[0] == 2:
        staging.require(_LEAST_EDGE_BYTES * shape[1], f"sorting and writing {what}")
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
            require_room(staging, name, runs.largest_node + 1)
    return runs


def require_room(staging: Staging, name: str, node_count: int, edge_count: int = 0, width: int = 0) -> None:
    and_edges = f" and {edge_count:,} edges" if edge_count else ""
    what = f"graph {name!r}, of {node_count:,} nodes{and_edges},"
    staging.require(OFFSET_BYTES * node_count + 2 * width * edge_count, what)


def put_graph(staging: Staging, name: str, edge_index: Any, num_nodes: Any) -> GraphRecord:
    limits = _ANY_NODES if num_nodes is None else node_counts(num_nodes)
    require_room(staging, name, 0 if num_nodes is None else limits[1])
    runs = sorted_runs(staging, name, edge_index, limits)
    num_src, num_dst = (runs.largest_node + 1,) * 2 if num_nodes is None else limits
    width = width_for(max(num_src, runs.edge_count))
    require_room(staging, name, num_dst, runs.edge_count, width)
    level, max_degree = write_level(staging, tracked(runs.merged(), f"writing {name}"), num_dst, width)
    bipartite = isinstance(num_nodes, tuple | list)
    return GraphRecord(num_src, num_dst, bipartite, runs.edge_count, max_degree, width, level.offsets, level.edges)
