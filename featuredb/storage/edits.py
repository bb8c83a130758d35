"""Changing a graph. Added and removed edges go into small levels beside the first, until `folded` makes them one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import among, as_flat_ids, check_range, run_starts
from .._progress import tracked
from ..errors import CorruptionError, InvalidInputError, NotFoundError
from ..io.backend import fits_in_memory
from . import graphs, levels
from .adjacency import Adjacency
from .levels import Chunk
from .records import OFFSET_BYTES, GraphRecord, Level, blobs_in, new_id
from .writing import Staging

_RATIO = 10  # a level is over this many times the next: a sampler looks for each node in each level
SMALL_EDGES = 1 << 12  # a level of fewer costs as much to write
_STEP_NODES = 1 << 20


def _max_degree(folder: Path, name: str, graph: GraphRecord, parts: Iterable[np.ndarray]) -> int:
    """Among the nodes in `parts`, which ascend."""
    graph = dataclasses.replace(graph, index=None)
    is_small = fits_in_memory(sum(blob.nbytes for blob in blobs_in(graph)))
    adjacency = Adjacency(folder, name, graph, "mmap" if is_small else "auto")
    return max((int(adjacency.degrees(nodes[run_starts(nodes)]).max()) for nodes in parts), default=0)


def _with_level(
    staging: Staging, name: str, graph: GraphRecord, chunks: Iterable[Chunk], count: int, *, removed: bool
) -> tuple[Level, ...]:
    """The added or the removed levels, and one of `count` more edges, which takes in those that are not much larger."""
    older = graph.removed if removed else graph.added
    kept = list(older)
    while kept and graph.edges_in(kept[-1]) <= max(_RATIO * count, SMALL_EDGES):
        count += graph.edges_in(kept.pop())
    edge_bytes = 3 * graph.width + 2 * OFFSET_BYTES  # its ends and its id, and up to two buckets
    staging.require(edge_bytes * count, f"the change to graph {name!r}")
    streams = [*(levels.scan(staging.folder, graph, level) for level in older[len(kept) :]), chunks]
    merged = levels.merged(streams, ids_interleave=removed)
    shift = (graph.num_dst // (2 * count)).bit_length()  # one or two buckets for each edge
    level, _ = levels.write_level(staging, merged, graph.num_dst, graph.width, shift)
    return (*kept, level)


def _changed(graph: GraphRecord, **changes: Any) -> GraphRecord:
    """The index keeps its parts for the levels that stay."""
    if graph.index:
        staying = {level.edges.id for level in changes.get("added", graph.added)}
        staying.add(changes.get("edges", graph.edges).id)
        kept = tuple(ordered for ordered in graph.index.levels if ordered.level in staying)
        changes["index"] = dataclasses.replace(graph.index, levels=kept)
    try:
        return dataclasses.replace(graph, **changes)
    except ValueError as error:
        raise CorruptionError(f"a graph's files contradict each other: {error}; put it again") from error


def folded(staging: Staging, name: str, graph: GraphRecord, width: int = 0) -> GraphRecord:
    """As one level, without the removed edges, and with ids of at least that width."""
    if not (graph.added or graph.removed or graph.added_nodes or width > graph.width):
        return graph
    width = max(width, graph.width)
    graphs.require_room(staging, name, graph.num_dst, graph.num_edges, width)
    edges = tracked(levels.live_edges(staging.folder, graph), f"compacting {name}")
    level, _ = levels.write_level(staging, edges, graph.num_dst, width)
    fresh: Any = {"added": (), "removed": (), "added_nodes": 0, "holds_erased": False, "last_change": graph.lineage}
    return _changed(graph, width=width, offsets=level.offsets, edges=level.edges, **fresh)


def _wide_enough(staging: Staging, name: str, graph: GraphRecord, new_ids: int) -> GraphRecord:
    width = graphs.width_for(max(graph.num_src, graph.num_dst, graph.num_edge_ids + new_ids))
    return folded(staging, name, graph, width) if width > graph.width else graph


def _grown(staging: Staging, name: str, graph: GraphRecord, num_nodes: Any) -> GraphRecord:
    num_src, num_dst = graphs.node_counts(num_nodes)
    if num_src < graph.num_src or num_dst < graph.num_dst or isinstance(num_nodes, tuple | list) != graph.bipartite:
        kind = "a pair" if graph.bipartite else "a count"
        raise InvalidInputError(
            f"graph {name!r} has {graph.num_nodes} nodes, so num_nodes must be {kind} of no fewer, not {num_nodes!r}"
        )
    if (num_src, num_dst) == (graph.num_src, graph.num_dst):
        return graph
    added = graph.added_nodes + num_dst - graph.num_dst
    staging.require(OFFSET_BYTES * added, f"graph {name!r}, of {num_dst:,} nodes,")  # or it could never be compacted
    return _changed(graph, num_src=num_src, num_dst=num_dst, added_nodes=added, last_change=new_id())


def add_edges(staging: Staging, name: str, graph: GraphRecord, edge_index: Any, num_nodes: Any) -> GraphRecord:
    if num_nodes is not None:
        graph = _grown(staging, name, graph, num_nodes)
    runs = graphs.sorted_runs(staging, name, edge_index, (graph.num_src, graph.num_dst), graph.num_edge_ids)
    graph = _wide_enough(staging, name, graph, runs.edge_count)
    if not runs.edge_count:
        return graph
    added = _with_level(staging, name, graph, runs.merged(), runs.edge_count, removed=False)
    graph = _changed(graph, added=added, num_edges=graph.num_edges + runs.edge_count, last_change=new_id())
    most = _max_degree(staging.folder, name, graph, (chunk.dst for chunk in runs.merged()))
    return _changed(graph, max_degree=max(graph.max_degree, most))


def _edges_with_ids(folder: Path, graph: GraphRecord, within: Sequence[Level], ids: np.ndarray) -> Chunk:
    """In no order; `ids` ascend. It reads the newest levels first, and stops once it has found them all."""
    found = []
    count = 0
    chunks = itertools.chain.from_iterable(levels.scan(folder, graph, level) for level in reversed(within))
    for chunk in tracked(chunks, "finding edges"):
        found.append(chunk.at(among(chunk.e_id, ids)))
        count += len(found[-1].dst)
        if count == len(ids):
            break
    return levels.joined(found)


def _all_nodes(graph: GraphRecord) -> Iterator[np.ndarray]:
    return (np.arange(at, min(at + _STEP_NODES, graph.num_dst)) for at in range(0, graph.num_dst, _STEP_NODES))


def without(
    staging: Staging, name: str, graph: GraphRecord, edges: Callable[[], Iterable[Chunk]], count: int
) -> GraphRecord:
    """`edges` gives `count` that the graph has, by destination and then by id."""
    if not count:
        return graph
    graph = _wide_enough(staging, name, graph, 0)
    had_max_degree = _max_degree(staging.folder, name, graph, (chunk.dst for chunk in edges())) == graph.max_degree
    removed = _with_level(staging, name, graph, edges(), count, removed=True)
    counts = {"num_edges": graph.num_edges - count, "removed_ids": graph.removed_ids + count}
    graph = _changed(graph, removed=removed, last_change=new_id(), **counts)
    if not had_max_degree:
        return graph
    return _changed(graph, max_degree=_max_degree(staging.folder, name, graph, _all_nodes(graph)))


def remove_edges(staging: Staging, name: str, graph: GraphRecord, e_id: Any) -> GraphRecord:
    ids = as_flat_ids(e_id, "e_id")
    check_range(ids, graph.num_edge_ids, f"the edges of graph {name!r}")
    ids = np.unique(ids)
    if not len(ids):
        return graph
    gone = _edges_with_ids(staging.folder, graph, graph.removed, ids)
    stored = _edges_with_ids(staging.folder, graph, graph.levels, ids)
    unknown = np.union1d(gone.e_id, ids[~among(ids, np.sort(stored.e_id))])
    if len(unknown):
        raise NotFoundError(f"graph {name!r} has no edge {unknown[0]}: it was removed earlier")
    ordered = stored.at(np.lexsort((stored.e_id, stored.dst)))
    return without(staging, name, graph, lambda: [ordered], len(ids))
