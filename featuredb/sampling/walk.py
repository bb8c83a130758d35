"""Hop by hop from the seeds, over any number of node and edge types. Samples that go together share their reads."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidInputError
from ..io.sampling import POOL_BYTES, number, random_states
from .relation import CANDIDATE_BYTES, NO_IDS, Allowance, Drawn, DrawnEdges, Frontier, Relation

_EDGE_BYTES = 40  # once it is wide, with the node that it may have found
_SAMPLE_BYTES = 4096  # of Python's objects, for each route and node type
_GROWTH = 8
_MAX_WINDOW = 4096


class Route(NamedTuple):
    """A relation between two node types, and its fanout at each hop."""

    relation: Relation
    source: Any
    destination: Any
    fanout: Sequence[int]


class Start(NamedTuple):
    """One sample. Its arrays must not change until it is done."""

    seeds: Mapping[Any, np.ndarray]
    """By node type, and in range."""
    seed: int
    times: np.ndarray | None = None
    """One for each seed, type after type."""
    banned: Mapping[Any, np.ndarray] = {}
    """By route, as in `Frontier`."""


class FoundNodes:
    """The sampled nodes of one type, in the order found. Each tree of a disjoint sample has its own copy of a node."""

    def __init__(self, count: int, seeds: np.ndarray, trees: np.ndarray | None) -> None:
        self._count, self.ids, self.trees = count, seeds, trees
        self.hop_ends = [0, len(seeds)]

    def add(self, lists: list[np.ndarray], trees: list[np.ndarray]) -> None:
        """Replaces each id by its position, once the new ones are added. It uses up `trees`."""
        count = sum(map(len, lists))
        if self.trees is None:
            self.ids = number(self.ids, lists, min(count, self._count))
        elif count:
            shift = self._count.bit_length()
            for ids, own in zip(lists, trees, strict=True):
                ids |= np.left_shift(own, shift, out=own)
            keys = number(self.trees << shift | self.ids, lists, count)
            self.trees, self.ids = keys >> shift, np.bitwise_and(keys, (1 << shift) - 1, out=keys)
        self.hop_ends.append(len(self.ids))


class Links:
    """The sampled edges of one type, with their ends as positions among the sampled nodes."""

    def __init__(self) -> None:
        self.edge_index, self.e_id, self.hop_counts = np.empty((2, 0), np.int64), NO_IDS.copy(), list[int]()

    def extend(self, count: int) -> DrawnEdges:
        """Room for a hop's edges."""
        self.hop_counts.append(count)
        old = len(self.e_id)
        if count:
            edge_index, e_id = np.empty((2, old + count), np.int64), np.empty(old + count, np.int64)
            edge_index[:, :old], e_id[:old] = self.edge_index, self.e_id
            self.edge_index, self.e_id = edge_index, e_id
        return DrawnEdges(self.edge_index[0, old:], self.edge_index[1, old:], self.e_id[old:])


class Subgraph(NamedTuple):
    nodes: dict[Any, FoundNodes]
    links: dict[Any, Links]


@dataclass(frozen=True)
class Walk:
    node_counts: Mapping[Any, int]
    routes: Mapping[Any, Route]
    replace: bool = False
    disjoint: bool = False
    induced: bool = False

    def one(self, start: Start) -> Subgraph:
        return next(self._window([start], None))

    def many(self, starts: Iterable[Start], memory_bytes: int) -> Iterator[Subgraph]:
        """In order, each as `one` would give it. An error from `starts` comes in its turn."""
        relations = [route.relation for route in self.routes.values()]
        if all(relation.adjacency.is_mapped for relation in relations):
            yield from map(self.one, starts)
            return
        memory_bytes -= POOL_BYTES + CANDIDATE_BYTES * any(relation.lacks_index for relation in relations)
        starts, waiting, size, failure = iter(starts), collections.deque[Start](), 1, None
        while True:
            try:
                waiting.extend(itertools.islice(starts, 0 if failure else max(0, size - len(waiting))))
            except Exception as error:
                failure = error
            if not waiting:
                break
            window = list(itertools.islice(waiting, size))
            for subgraph in self._window(window, allowance := Allowance(memory_bytes, len(window))):
                waiting.popleft()
                yield subgraph
            fitting = int(0.95 * memory_bytes / allowance.used.mean())
            size = max(1, min(fitting, _GROWTH * size, _MAX_WINDOW))
        if failure:
            raise failure

    def _seeded(self, start: Start) -> Subgraph:
        nodes = {
            key: FoundNodes(count, NO_IDS, NO_IDS if self.disjoint else None) for key, count in self.node_counts.items()
        }
        trees = 0
        for key, ids in start.seeds.items():
            own = trees + np.arange(len(ids)) if self.disjoint else None
            nodes[key], trees = FoundNodes(self.node_counts[key], ids, own), trees + len(ids)
        if self.disjoint and trees.bit_length() + max(self.node_counts.values()).bit_length() > 63:
            raise InvalidInputError(f"{trees:,} seeds are too many for one disjoint sample of so large a graph")
        return Subgraph(nodes, {key: Links() for key in self.routes})

    def _window(self, starts: list[Start], allowance: Allowance | None) -> Iterator[Subgraph]:
        """The first of the samples, as many as the allowance keeps. The last hop stays narrow until a sample's turn."""
        if allowance:
            fixed = _SAMPLE_BYTES * (len(self.routes) + len(self.node_counts))
            sizes = [fixed + _EDGE_BYTES * sum(map(len, start.seeds.values())) for start in starts]
            starts = starts[: allowance.take(sizes)]
        subgraphs, randoms = [*map(self._seeded, starts)], random_states([start.seed for start in starts])
        drawn: dict[Any, Drawn] | None = None
        for fanouts in zip(*(route.fanout for route in self.routes.values()), strict=True):
            if drawn is not None:
                if allowance:
                    counts = [sum(own.counts(at).sum() for own in drawn.values()) for at in range(len(subgraphs))]
                    del subgraphs[allowance.take(_EDGE_BYTES * np.array(counts)) :]
                for at, subgraph in enumerate(subgraphs):
                    self._extend(subgraph, drawn, at)
            drawn = {}
            for (key, route), fanout in zip(self.routes.items(), fanouts, strict=True):
                pairs = zip(subgraphs, starts, strict=False)
                frontiers = [_frontier(own.nodes[route.destination], start, key) for own, start in pairs]
                if fanout and any(len(frontier.nodes) for frontier in frontiers):
                    drawn[key] = route.relation.draw(frontiers, fanout, randoms, self.replace, allowance)
                    del subgraphs[len(allowance.used) if allowance else 1 :]
        subgraphs.reverse()
        for at in range(len(subgraphs)):
            subgraph = subgraphs.pop()
            if drawn is not None:
                self._extend(subgraph, drawn, at)
            yield self._induce(subgraph, starts[at]) if self.induced else subgraph

    def _extend(self, subgraph: Subgraph, drawn: dict[Any, Drawn], at: int) -> None:
        found: dict[Any, tuple[list, list]] = {key: ([], []) for key in subgraph.nodes}
        for key, route in self.routes.items():
            edges = subgraph.links[key].extend(int(drawn[key].counts(at).sum()) if key in drawn else 0)
            if len(edges.src):
                parents, (lists, trees) = subgraph.nodes[route.destination], found[route.source]
                drawn[key].write(at, parents.hop_ends[-2], edges)
                lists.append(edges.src)
                trees += [] if parents.trees is None else [parents.trees[edges.dst]]
        for key, nodes in subgraph.nodes.items():
            nodes.add(*found[key])

    def _induce(self, subgraph: Subgraph, start: Start) -> Subgraph:
        """With every edge between its nodes that is neither excluded nor banned."""
        for key, route in self.routes.items():
            parts, frontier = [], Frontier(subgraph.nodes[route.destination].ids, None, start.banned.get(key))
            for edges in route.relation.whole(frontier):
                number(subgraph.nodes[route.source].ids, [edges.src], 0)
                parts.append([column[edges.src >= 0] for column in edges])
            subgraph.links[key] = links = Links()
            for at, out in enumerate(links.extend(sum(len(part[0]) for part in parts))):
                np.concatenate([NO_IDS, *(part[at] for part in parts)], out=out)
        return subgraph


def _frontier(nodes: FoundNodes, start: Start, key: Any) -> Frontier:
    first = nodes.hop_ends[-2]
    times = None if start.times is None or nodes.trees is None else start.times[nodes.trees[first:]]
    return Frontier(nodes.ids[first:], times, start.banned.get(key))
