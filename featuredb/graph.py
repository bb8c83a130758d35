"""Graph: degrees, neighbours and multi-hop samples from CSC on disk."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._arrays import as_flat_ids, as_ids, check_range, whole_number
from .errors import InvalidInputError
from .io.backend import choose_backend
from .io.sampling import Adjacency
from .storage.blobs import open_blob
from .storage.records import GraphRecord
from .storage.store import Store


@dataclass(frozen=True, eq=False)
class Sample:
    """A sampled subgraph, in PyG's terms. Its arrays are int64."""

    n_id: np.ndarray
    """The seeds as given, then each new node in the order that it was found."""
    edge_index: np.ndarray
    """(2, E): source and destination, as positions in `n_id`; hop by hop, and ascending in destination."""
    e_id: np.ndarray
    """Each edge's position in the input of `put_graph`."""
    num_sampled_nodes: list[int]
    """The seeds, then the new nodes of each hop."""
    num_sampled_edges: list[int]


def _reopen(store: Store, name: str, record: GraphRecord) -> Graph:
    with store.reopening(f"graph {name!r}"):
        return Graph(store, name, record)


class Graph:
    """A graph as of one commit; get one from `db.graph(name)`. Threads may share it, and it can be pickled."""

    def __init__(self, store: Store, name: str, record: GraphRecord) -> None:
        self._store, self._name, self._record = store, name, record
        offsets, edges = open_blob(store.data, record.offsets), open_blob(store.data, record.edges)
        choose_backend("mmap", [offsets, edges], may_map=True)
        self._adjacency = Adjacency(f"graph {name!r}", offsets, edges, record.num_dst, record.num_edges, record.width)

    def __reduce__(self) -> tuple:
        return _reopen, (self._store, self._name, self._record)

    def __repr__(self) -> str:
        return f"<featuredb.Graph {self._name!r} nodes={self.num_nodes} edges={self.num_edges}>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def num_nodes(self) -> Any:
        """As given to `put_graph`: a count, or (sources, destinations) for a bipartite graph."""
        return self._record.num_nodes

    @property
    def num_src(self) -> int:
        return self._record.num_src

    @property
    def num_dst(self) -> int:
        return self._record.num_dst

    @property
    def num_edges(self) -> int:
        return self._record.num_edges

    def degree(self, ids: Any) -> np.ndarray:
        """The number of edges into each node."""
        nodes = as_ids(ids)
        degrees = np.empty(nodes.size, np.int64)
        self._adjacency.call("degree", nodes.reshape(-1), degrees)
        return degrees.reshape(nodes.shape)

    def neighbors(
        self, ids: Any, fanout: int = -1, seed: int | None = None, exclude_edges: Any = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The edges into each node, as `(indptr, src, e_id)`: those of `ids[i]` are `indptr[i]:indptr[i + 1]`.

        All of them, in input order, or up to `fanout` drawn as in `sample`.
        """
        nodes = as_flat_ids(ids)
        indptr = np.empty(len(nodes) + 1, np.int64)
        _, src, _, e_id = self._adjacency.call("neighbors", nodes, indptr, *self._draw([fanout], seed, exclude_edges))
        return indptr, src, e_id

    def sample(self, seeds: Any, fanout: Sequence[int], seed: int | None = None, exclude_edges: Any = None) -> Sample:
        """Draw up to `fanout[h]` incoming edges, uniformly and without replacement, for each node new at hop h.

        A fanout of -1 takes all. The same `seed` gives the same sample. `exclude_edges` lists edge ids to leave out.
        """
        if self._record.bipartite and self.num_src != self.num_dst:
            raise InvalidInputError(f"graph {self._name!r} is bipartite; draw one hop with neighbors(ids, fanout=...)")
        nodes, (hops, *draw) = as_flat_ids(seeds, "seeds"), self._draw(fanout, seed, exclude_edges)
        counts = np.empty(2 * len(hops), np.int64)
        n_id, src, dst, e_id = self._adjacency.call("sample", nodes, counts, hops, *draw)
        return Sample(n_id, np.stack([src, dst]), e_id, [len(nodes), *counts[::2].tolist()], counts[1::2].tolist())

    def _draw(self, fanout: Any, seed: int | None, exclude_edges: Any) -> tuple[Any, ...]:
        hops = as_flat_ids(fanout, "fanout")
        if len(hops) and hops.min() < -1:
            raise InvalidInputError(f"a fanout must be a count, or -1 for all, not {hops.min()}")
        excluded = np.sort(as_flat_ids([] if exclude_edges is None else exclude_edges, "exclude_edges"))
        check_range(excluded, self.num_edges, f"the edges of graph {self._name!r}")
        return hops, secrets.randbits(64) if seed is None else whole_number(seed, "seed", None), excluded
