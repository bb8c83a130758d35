"""Makes a graph undirected on disk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..._arrays import run_starts
from ...errors import InvalidInputError
from ...storage import levels
from ...storage.meanings import EDGE, TIME, Meaning
from ...storage.names import LIKE_A_TIME, ends_in_name
from ...storage.naming import twin_of
from ..base.lazy import BOOL, INT64, LazyArray, chained, constant, together, where_true, zipped
from ..base.regroup import Records, place, regroup
from ..base.work import Work
from .dataset import Dataset, EdgeList

BUCKET_EDGES = 1 << 20
_ID_BITS = 31  # so that an edge's two ends and its direction fit in one int64


def _mixed(words: np.ndarray) -> np.ndarray:
    """One to one on uint64, with every bit in the upper half depending on many."""
    return (words ^ (words >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)


def _fingerprints(chunks: Sequence[np.ndarray]) -> np.ndarray:
    """64 bits for each row of these tables. Those of a single column never collide."""
    prints = np.zeros(len(chunks[0]), np.uint64)
    for chunk in chunks:
        for column in chunk.reshape(len(chunk), -1).T:
            prints = _mixed(prints) ^ np.ascontiguousarray(column).view(f"u{column.itemsize}")
    return prints


def _one_way(work: Work, pairs: LazyArray, events: Sequence[LazyArray] = ()) -> Iterator[Records]:
    """(edge numbers, True) for the edges that no other reverses with the same `events`. Those meet in one bucket."""
    bucket_count = len(pairs) // BUCKET_EDGES + 1
    cause = f"the node id {{}} is negative, or over the limit of 2**{_ID_BITS} for `undirected=True`"
    pairs = pairs.refusing(lambda chunk: chunk >> _ID_BITS != 0, cause)

    def dealt() -> Iterator[tuple[np.ndarray, Records]]:
        start = 0
        for chunk, *values in together(pairs, *events):
            numbers = np.flatnonzero(chunk[:, 0] != chunk[:, 1])
            src, dst = chunk[numbers].T
            pair = np.minimum(src, dst) << _ID_BITS | np.maximum(src, dst)
            prints = [_fingerprints(values)[numbers]] if values else []
            mixed = _mixed(sum(prints, pair.view(np.uint64))) >> np.uint64(32)
            if len(numbers):
                yield mixed.view(np.int64) % bucket_count, (numbers + start, pair << 1 | (src < dst), *prints)
            start += len(chunk)

    for bucket in regroup(work, dealt(), bucket_count):
        pieces = list(bucket)
        if pieces:
            numbers, keys, *prints = (np.concatenate(column) for column in zip(*pieces, strict=True))
            order = np.lexsort((*prints, keys >> 1)) if prints else np.argsort(keys)
            keys = keys[order]
            is_first = np.logical_or.reduce([run_starts(keys >> 1), *(run_starts(column[order]) for column in prints)])
            firsts = np.flatnonzero(is_first)
            sizes = np.diff(firsts, append=len(keys))
            rising = np.add.reduceat(keys & 1, firsts)  # of each pair's edges, those that go to the higher id
            lonely = numbers[order[np.repeat((rising == 0) | (rising == sizes), sizes)]]
            yield lonely, np.ones(len(lonely), bool)


def _events(dataset: Dataset, name: str) -> list[LazyArray]:
    """The tables that tell one event between two nodes from another: times, relations, and columns without a heading,
    which may be either."""
    found = []
    for leaf, rows in dataset.graphs[name].features.items():
        meaning = dataset.meanings.get(f"{name}/{leaf}", Meaning())
        is_unheaded = any(heading.startswith("column ") for heading in meaning.headings)
        is_time = meaning.role == TIME or LIKE_A_TIME.fullmatch(leaf) or rows.dtype.kind == "M"
        if is_time or leaf == "edge_type" or is_unheaded:
            found.append(rows)
    return found


def add_reverse_edges(
    work: Work, edges: EdgeList, events: Sequence[LazyArray] = (), only: LazyArray | None = None
) -> None:
    """Append the reverse of each edge that lacks one, with the same features. The given edges keep their `e_id`."""
    marks = place(work, _one_way(work, edges.pairs, events), constant(False, (len(edges.pairs),), BOOL))
    mask = work.spilled(marks, edges.pairs.origin, BOOL)
    mask = mask if only is None else zipped(np.logical_and, mask, only)
    if only is None or only.all(lambda chunk: chunk):
        edges.is_undirected = True
    edges.pairs = chained(edges.pairs, where_true(mask, edges.pairs).flipped())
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
        return (np.stack([chunk.src, chunk.dst], 1) for chunk in levels.live_edges(work.db._store.data, graph))

    if _is_symmetric(work, LazyArray(name, (graph.num_edges, 2), INT64, read)):
        raise InvalidInputError(
            f"each stored edge of {name} has its reverse, but not each of {edges.pairs.origin}; pass "
            "`undirected=True` to add those, or `undirected=False`. The store will remember"
        )
    edges.is_undirected = False
    return False


def _add_twin(work: Work, dataset: Dataset, name: str) -> None:
    """The reverse of a graph between two node types is an edge type of its own, with the same `e_id` and features."""
    twin = str(twin_of(name))
    if twin in dataset.graphs or name in map(twin_of, [*dataset.graphs, *work.state.graphs]):
        return
    if work.append and name in work.state.graphs:
        raise InvalidInputError(
            f"{twin} would lack the stored edges of {name}; leave out `undirected=True`, or import all edges again "
            "with `replace=True`"
        )
    edges = dataset.graphs[name]
    features = dict(edges.features)
    dataset.graphs[twin] = EdgeList(
        edges.pairs.flipped(), edges.dst_type, edges.src_type, features, is_undirected=False
    )
    for leaf in features:
        dataset.meanings[f"{twin}/{leaf}"] = replace(
            dataset.meanings.get(f"{name}/{leaf}", Meaning()), per=EDGE, owner=twin
        )


def settle_direction(work: Work, dataset: Dataset, name: str) -> None:
    """By the option, or else by the stored graph, or else by what the source says of itself."""
    edges = dataset.graphs[name]
    if work.use("undirected") is False:
        edges.is_undirected = bool(edges.is_undirected)
    elif edges.src_type != edges.dst_type:
        is_asked = work.undirected or (edges.undirected is not None and edges.undirected.all(np.asarray))
        if is_asked and all(ends_in_name(name)):
            _add_twin(work, dataset, name)
        elif is_asked or edges.undirected is not None:
            work.note(f"{name} stays directed: it joins two node types")
    elif work.undirected or _stays_undirected(work, name, edges):
        add_reverse_edges(work, edges, _events(dataset, name))
    elif edges.undirected is not None:
        add_reverse_edges(work, edges, _events(dataset, name), edges.undirected)
