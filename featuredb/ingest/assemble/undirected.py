"""Makes a graph undirected on disk."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...errors import InvalidInputError
from ...storage import levels
from ..base.lazy import BOOL, INT64, LazyArray, Spill, chained, in_memory, together, where_true
from ..base.regroup import Records, place, regroup
from ..base.work import Work
from .dataset import EdgeList
from .numbering import refuse_negative

BUCKET_EDGES = 1 << 20


def _one_way(work: Work, pairs: LazyArray) -> Iterator[Records]:
    """(edge numbers, True) for the edges whose reverse is absent. An edge and its reverse meet in one bucket."""
    bucket_count = len(pairs) // BUCKET_EDGES + 1

    def dealt() -> Iterator[tuple[np.ndarray, Records]]:
        for start, chunk in pairs.numbered():
            refuse_negative(pairs, start, chunk)
            pairs.refuse(start, chunk, chunk >= 2**31, "the node id {} is over the limit of 2**31 for --undirected")
            src, dst = chunk.T
            pair = np.minimum(src, dst) << 31 | np.maximum(src, dst)
            mixed = (pair.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
            numbers = np.flatnonzero(src != dst)
            if len(numbers):
                yield (
                    mixed.view(np.int64)[numbers] % bucket_count,
                    ((pair << 1 | (src < dst))[numbers], numbers + start),
                )

    for bucket in regroup(work, dealt(), bucket_count):
        if pieces := list(bucket):
            keys, numbers = (np.concatenate(column) for column in zip(*pieces, strict=True))
            order = np.argsort(keys)
            keys = keys[order]
            reverse = keys[np.minimum(np.searchsorted(keys, keys ^ 1), len(keys) - 1)]
            lonely = numbers[order[reverse != keys ^ 1]]
            yield lonely, np.ones(len(lonely), bool)


def add_reverse_edges(work: Work, edges: EdgeList, only: LazyArray | None = None) -> None:
    """Append the reverse of each edge that lacks one, with the same features. The given edges keep their `e_id`."""
    spill, like = Spill(work), in_memory(np.empty(0, bool), "")
    for block in place(work, _one_way(work, edges.pairs), len(edges.pairs), like, False):
        spill.append(block)
    lonely = mask = spill.rows(edges.pairs.origin, BOOL)
    if only is not None:
        mask = replace(lonely, read=lambda: (ours & theirs for ours, theirs in together(lonely, only)))
    reverses = where_true(mask, edges.pairs).map(lambda _, chunk: chunk[:, ::-1], edges.pairs.dtype)
    if only is None or only.all(lambda chunk: chunk):
        edges.is_undirected = True
    edges.pairs = chained(edges.pairs, reverses)
    edges.features = {name: chained(rows, where_true(mask, rows)) for name, rows in edges.features.items()}


def _is_symmetric(work: Work, pairs: LazyArray) -> bool:
    return not any(len(lonely) for lonely, _ in _one_way(work, pairs))


def _stays_undirected(work: Work, name: str, edges: EdgeList) -> bool:
    """Whether edges that join a stored graph get their reverses, though nobody asked."""
    graph = work.state.graphs.get(name) if work.append else None
    if graph is None or graph.meaning.is_undirected is not None:
        return bool(graph and graph.meaning.is_undirected)
    edges.is_undirected = None
    if edges.undirected is not None or not graph.num_edges or _is_symmetric(work, edges.pairs):
        return False

    def read() -> Iterator[np.ndarray]:
        return (np.stack([own.src, own.dst], 1) for own in levels.live_edges(work.db._store.data, graph))

    if _is_symmetric(work, LazyArray(name, (graph.num_edges, 2), INT64, read)):
        raise InvalidInputError(
            f"each stored edge of {name} has its reverse, but not each of {edges.pairs.origin}; pass --undirected to "
            "add those, or --no-undirected. The store will remember"
        )
    edges.is_undirected = False
    return False


def settle_direction(work: Work, name: str, edges: EdgeList) -> None:
    """By the option, or else by the stored graph, or else by what the source says of itself."""
    if work.undirected is False:
        edges.is_undirected = bool(edges.is_undirected)
    elif edges.src_type != edges.dst_type:
        if work.undirected or edges.undirected is not None:
            work.note(f"{name} stays directed: it joins two node types")
    elif work.undirected or _stays_undirected(work, name, edges):
        add_reverse_edges(work, edges)
    elif edges.undirected is not None:
        add_reverse_edges(work, edges, edges.undirected)
