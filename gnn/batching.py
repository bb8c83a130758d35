"""Ways to deal the training nodes into batches."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .graphs import GraphView

_ROUNDS = 8  # a grown batch gains this share of its size at a time
_NOISE = 0.2  # the deviation of the logarithm of the factor by which each candidate's share is blurred
_MOST_DOUBLINGS = 30  # of a round's new starts


def chunks(items: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (items[start : start + size] for start in range(0, len(items), size))


def by_component(graph: GraphView, shuffled: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Batches of at most `size` nodes, which cut a connected component only if it is larger than that."""
    # Name components by their first node in the shuffle, which depends on nothing outside the graph.
    _, first, inverse = np.unique(graph.components[shuffled], return_index=True, return_inverse=True)
    order = np.argsort(first[inverse], kind="stable")
    nodes = shuffled[order]
    groups = first[inverse][order]
    start = 0
    while start < len(nodes):
        stop = start + size
        if stop < len(nodes) and groups[stop] != groups[start]:
            stop = int(np.searchsorted(groups, groups[stop]))
        yield nodes[start:stop]
        start = stop


def _clusters(graph: GraphView, shuffled: np.ndarray, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Clusters of `size` nodes. Each starts from a random free node, and gains the free nodes that have the largest
    share of their edges in it. Only its own members' edges are read."""
    is_free = np.zeros(graph.num_nodes, bool)
    passed = 0
    is_free[shuffled] = True

    def any_free(count: int) -> np.ndarray:
        """The next in the shuffle."""
        nonlocal passed
        found = shuffled[:0]
        while len(found) < count:
            ahead = shuffled[passed : passed + size]
            places = np.flatnonzero(is_free[ahead])[: count - len(found)]
            found = np.concatenate([found, ahead[places]])
            passed += int(places[-1]) + 1 if len(found) == count else len(ahead)
        return found

    for start in range(0, len(shuffled), size):
        left = min(size, len(shuffled) - start)
        parts: list[np.ndarray] = []
        frontier = shuffled[:0]  # the cluster's free neighbours
        links = np.bincount(frontier)  # how many edges each has in it
        while left:
            count = min(left, -(-size // _ROUNDS))
            shares = links / np.maximum(graph.degree[frontier], 1) * rng.lognormal(0, _NOISE, len(links))
            neighbors = frontier[np.argsort(-shares)[:count]]
            is_free[neighbors] = False
            # A cluster that grows slowly, or cannot, takes ever more new starts, so that its rounds stay few.
            least_count = min(count, 2 ** min(len(parts) // 2, _MOST_DOUBLINGS))
            starts = any_free(least_count - len(neighbors))
            is_free[starts] = False
            added = np.concatenate([neighbors, starts])
            parts.append(added)
            left -= len(added)
            if left:
                frontier, places = graph.number(frontier, graph.edges(added)[0])
                links = np.bincount(places, minlength=len(frontier)) + np.pad(links, (0, len(frontier) - len(links)))
                links = links[is_free[frontier]]
                frontier = frontier[is_free[frontier]]
        yield np.concatenate(parts)


def grown(
    graph: GraphView, shuffled: np.ndarray, size: int, clusters: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Batches of `size` nodes, from about that many clusters. A cluster's nodes often share one class, so several give
    a steadier gradient."""
    parts = list(_clusters(graph, shuffled, -(-size // clusters), rng))
    whole = [parts[at] for at in rng.permutation(len(parts) - 1)]  # the later clusters are of leftovers
    return chunks(np.concatenate([*whole, parts[-1]]), size)
