"""Writing a graph as CSC, by an external sort of its edges on their destination."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import as_ids, chunks_of, slices_of, stable_order, whole_number
from .._progress import tracked
from ..errors import InvalidInputError, OutOfRangeError
from .records import MAX_ROWS, Blob, GraphRecord
from .scratch import Spool
from .writing import Staging

RUN_EDGES = 1 << 21
FENCE_EDGES = 1 << 10
NARROW_LIMIT = 1 << 32
"""Ids below this take four bytes."""
_NODE_STEP = 1 << 20


def _id_dtype(largest: int) -> np.dtype:
    return np.dtype(np.uint32 if largest < NARROW_LIMIT else np.int64)


class _Runs:
    """Sorted runs of (src, e_id, dst) in a spool. Every FENCE_EDGES-th dst of a run is its fence, kept in memory."""

    def __init__(self, folder: Path) -> None:
        self.edge_count = 0
        self._spool = Spool(folder)
        self._runs: list[tuple[int, int, np.dtype]] = []
        self._fences: list[np.ndarray] = []

    def add(self, src: np.ndarray, dst: np.ndarray) -> None:
        order = stable_order(dst)
        edges = np.empty((len(order), 3), _id_dtype(max(src.max(), dst.max(), self.edge_count + len(order))))
        edges[:, 0], edges[:, 1], edges[:, 2] = src[order], order + self.edge_count, dst[order]
        self._runs.append((self._spool.append(edges), len(edges), edges.dtype))
        self._fences.append(edges[::FENCE_EDGES, 2].astype(np.int64))
        self.edge_count += len(edges)

    def _read(self, run: int, start: int, stop: int) -> np.ndarray:
        offset, _, dtype = self._runs[run]
        return self._spool.read_into(np.empty((stop - start, 3), dtype), offset + start * 3 * dtype.itemsize)

    def merged(self) -> Iterator[np.ndarray]:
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
            yield edges.take(stable_order(edges[:, 2]), axis=0)


class _Offsets:
    """Writes each node's first edge position, from destinations that arrive in order."""

    def __init__(self, staging: Staging) -> None:
        self.max_degree = 0
        self._stream = staging.stream()
        self._next_node = self._edge_count = self._last_offset = 0

    def add(self, dst: np.ndarray, last_node: int) -> None:
        for node in range(self._next_node, last_node + 1, _NODE_STEP):
            offsets = self._edge_count + np.searchsorted(dst, np.arange(node, min(node + _NODE_STEP, last_node + 1)))
            self.max_degree = max(self.max_degree, int(np.diff(offsets, prepend=self._last_offset).max()))
            self._last_offset = int(offsets[-1])
            self._stream.write(offsets)
        self._next_node = last_node + 1
        self._edge_count += len(dst)

    def finish(self, node_count: int) -> Blob:
        self.add(np.empty(0, np.int64), node_count)
        return self._stream.finish()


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


def _node_counts(num_nodes: Any) -> tuple[int, int]:
    pair = num_nodes if isinstance(num_nodes, tuple | list) else (num_nodes, num_nodes)
    counts = [whole_number(count, "num_nodes") for count in pair]
    if len(counts) != 2 or max(counts) >= MAX_ROWS:
        raise InvalidInputError(f"num_nodes must be a count below 2^40, or a pair of them, not {num_nodes!r}")
    return counts[0], counts[1]


def put_graph(staging: Staging, name: str, edge_index: Any, num_nodes: Any) -> GraphRecord:
    limits = (MAX_ROWS - 1, MAX_ROWS - 1) if num_nodes is None else _node_counts(num_nodes)
    runs, largest = _Runs(staging.folder), -1
    for edges in tracked(_edge_runs(edge_index, f"the edges of graph {name!r}"), f"sorting {name}"):
        for end, nodes, limit in zip(("starts", "ends"), edges, limits, strict=True):
            highest = int(nodes.view(np.uint64).max())
            if highest >= limit:
                at = int(np.argmax((nodes < 0) | (nodes >= limit)))
                raise OutOfRangeError(
                    f"edge {runs.edge_count + at} of graph {name!r} {end} at node {nodes[at]}, "
                    f"but node ids must be at least 0 and below {limit}"
                )
            largest = max(largest, highest)
        runs.add(edges[0], edges[1])
    num_src, num_dst = (largest + 1, largest + 1) if num_nodes is None else limits

    dtype = _id_dtype(max(num_src, runs.edge_count))
    offsets, stream = _Offsets(staging), staging.stream()
    for edges in tracked(runs.merged(), f"writing {name}", total=-(-runs.edge_count // RUN_EDGES)):
        if len(edges):
            stream.write(np.ascontiguousarray(edges[:, :2], dtype))
            offsets.add(edges[:, 2].astype(np.int64), int(edges[-1, 2]))
    bipartite, offsets_blob = isinstance(num_nodes, tuple | list), offsets.finish(num_dst)
    return GraphRecord(
        num_src, num_dst, bipartite, runs.edge_count, offsets.max_degree, dtype.itemsize, offsets_blob, stream.finish()
    )
