"""The part of a stored graph that a model may see."""

from __future__ import annotations

import copy
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

import featuredb as fdb

_SCAN_NODES = 1 << 20  # whose degrees are read at once
_SCAN_EDGES = 1 << 20  # in a piece, roughly

EdgeFilter = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _StoredEdges(NamedTuple):
    src: np.ndarray
    dst: np.ndarray
    """Each target's position among the nodes that were asked for."""
    e_id: np.ndarray


class GraphView:
    """A stored graph without its self-loops, and without the edges for which `keep(src, dst)` is false. With
    `masks`, tables by edge id, it has only the edges that one of them marks.

    Edges stay on disk. A view holds a few numbers for each node, and one more for each thread that samples.
    Unless it `is_counted`, it has no degrees until `count_edges` is given it.
    """

    def __init__(
        self, graph: fdb.Graph, keep: EdgeFilter | None = None, *, masks: list | None = None, is_counted: bool = True
    ) -> None:
        if not isinstance(graph.num_nodes, int):
            raise fdb.InvalidInputError(f"the graph is bipartite, {graph.num_nodes}; these models need one node type")
        self.num_nodes = graph.num_nodes
        self._graph = graph
        self._filters = [keep] if keep else []
        self._masks = masks
        self._local = threading.local()
        self.degree = np.empty(0, np.int32)
        self.checksum = 0
        if is_counted:
            count_edges([self])

    def hiding(self, keep: EdgeFilter) -> GraphView:
        """This view with one more filter, at no cost: degrees are not counted again."""
        view = copy.copy(self)
        view._filters = [*self._filters, keep]
        return view

    def edges(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The edges into `nodes`: each one's source id, and its target's position in `nodes`, ascending."""
        edges = self._stored(nodes)
        kept = self._kept(edges.src, nodes[edges.dst], edges.e_id)
        return edges.src[kept], edges.dst[kept]

    def _stored(self, nodes: np.ndarray) -> _StoredEdges:
        indptr, src, e_id = self._graph.neighbors(nodes)
        return _StoredEdges(src, np.repeat(np.arange(len(nodes)), np.diff(indptr)), e_id)

    def _kept(self, src: np.ndarray, dst: np.ndarray, e_id: np.ndarray) -> np.ndarray:
        kept = src != dst
        for keep in self._filters:
            kept &= keep(src, dst)
        if self._masks is not None:
            kept &= np.any([mask.gather(e_id) for mask in self._masks], 0)
        return kept

    def draw(self, nodes: np.ndarray, fanout: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Up to `fanout` of each node's `edges`, uniformly; and how many it had to choose from."""
        edges = self._stored(nodes)
        kept = self._kept(edges.src, nodes[edges.dst], edges.e_id)
        indptr, src, _ = self._graph.neighbors(nodes, fanout, seed, exclude_edges=edges.e_id[~kept])
        dst = np.repeat(np.arange(len(nodes)), np.diff(indptr))
        return src, dst, np.bincount(edges.dst[kept], minlength=len(nodes))

    def scan(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Every edge, in pieces of bounded size: `(nodes, *edges(nodes))`."""
        return ((nodes, *self.edges(nodes)) for nodes in self._pieces())

    def _pieces(self) -> Iterator[np.ndarray]:
        for start in range(0, self.num_nodes, _SCAN_NODES):
            ids = np.arange(start, min(start + _SCAN_NODES, self.num_nodes))
            piece = np.cumsum(self._graph.degree(ids)) // _SCAN_EDGES
            yield from np.split(ids, np.flatnonzero(np.diff(piece)) + 1)

    def number(self, parents: np.ndarray, src: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct `parents` followed by the other nodes of `src`, and each `src`'s position in that list.

        Linear in its arguments: it neither sorts, nor clears the table of slots.
        """
        if not hasattr(self._local, "slot"):
            self._local.slot = np.empty(self.num_nodes, np.int32)
        slot = self._local.slot
        order = np.arange(len(src))
        slot[src] = order
        slot[parents] = -1
        nodes = np.concatenate([parents, src[slot[src] == order]])
        slot[nodes] = np.arange(len(nodes))
        return nodes, slot[src].astype(np.int64)

    @cached_property
    def column_norms(self) -> np.ndarray:
        """The squared norm of each column of GCN's normalised adjacency matrix."""
        inverse = 1 / (self.degree + np.float32(1))
        total = inverse.copy()
        for nodes, src, dst in self.scan():
            np.add.at(total, src, inverse[nodes[dst]])
        return total * inverse

    @cached_property
    def components(self) -> np.ndarray:
        """Each node's weakly connected component."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        label = np.arange(self.num_nodes)
        for nodes, src, dst in self.scan():
            links = coo_array((np.ones(len(src), bool), (label[src], label[nodes[dst]])), shape=(self.num_nodes,) * 2)
            _, merged = connected_components(links, directed=False)
            label = merged[label]
        return label


def count_edges(views: Sequence[GraphView]) -> None:
    """Gives views of one graph their degrees and their checksums, in one scan."""
    for view in views:
        view.degree = np.zeros(view.num_nodes, np.int32)
    for nodes in views[0]._pieces():
        edges = views[0]._stored(nodes)
        pairs = np.stack([edges.src, nodes[edges.dst]], axis=1)
        for view in views:
            kept = view._kept(edges.src, pairs[:, 1], edges.e_id)
            view.degree[nodes] = np.bincount(edges.dst[kept], minlength=len(nodes))
            view.checksum = zlib.crc32(pairs[kept].tobytes(), view.checksum)
