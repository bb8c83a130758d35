"""A PyG neighbour sampler that reads the graph where it lies."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NumNeighbors, SamplerOutput
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from ... import Database, Graph, InvalidInputError, NotFoundError, OutOfRangeError, Snapshot
from ..._arrays import as_array, as_tensor
from .schema import EdgeType, NodeType, Schema, ends

_SUBGRAPH_TYPES = ("directional", "bidirectional", "induced")
_NO_IDS = np.empty(0, np.int64)


def random_seed(generator: torch.Generator | None) -> int:
    """None is torch's own, which `torch.manual_seed` sets and which a DataLoader seeds apart in each worker."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def _first_positions(keys: np.ndarray) -> np.ndarray:
    """For each key, the position at which it first occurs."""
    order = np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    first = np.empty_like(order)
    first[order] = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=len(keys)))
    return first


class _Nodes:
    """The sampled nodes of one type, in the order found. Each tree of a disjoint sample has its own copy of a node."""

    def __init__(self, count: int, seeds: np.ndarray, trees: np.ndarray) -> None:
        self._count, self.ids, self.trees = count, seeds, trees
        self.hop_ends = [0, len(seeds)]

    def add(self, ids: np.ndarray, trees: np.ndarray) -> np.ndarray:
        """Returns the position of each node, after adding those that are new."""
        if not len(ids):
            return _NO_IDS
        known, ids, trees = len(self.ids), np.concatenate([self.ids, ids]), np.concatenate([self.trees, trees])
        first = _first_positions(trees * self._count + ids)
        kept = first == np.arange(len(ids))
        kept[:known] = True  # repeated seeds stay
        self.ids, self.trees = ids[kept], trees[kept]
        return (np.cumsum(kept) - 1)[first[known:]]


def _edges_into(graph: Graph, nodes: _Nodes, first: int, last: int, fanout: int, seed: int) -> tuple[np.ndarray, ...]:
    """A draw of the edges into `nodes.ids[first:last]`: their sources' ids, destinations' positions and own ids."""
    positions = first + np.flatnonzero(nodes.ids[first:last] < graph.num_dst)  # a relation may omit the last nodes
    indptr, src, e_id = graph.neighbors(nodes.ids[positions], fanout, seed)
    return src, np.repeat(positions, np.diff(indptr)), e_id


def _induced(graph: Graph, sources: _Nodes, destinations: _Nodes) -> np.ndarray:
    """Every edge between sampled nodes, as rows of source position, destination position and id."""
    src, col, e_id = _edges_into(graph, destinations, 0, len(destinations.ids), -1, 0)
    if not len(src):
        return np.empty((3, 0), np.int64)
    row = _first_positions(np.concatenate([sources.ids, src]))[len(sources.ids) :]
    return np.stack([row, col, e_id])[:, row < len(sources.ids)]


class NeighborSampler(BaseSampler):
    """Draws incoming edges uniformly, without replacement, for `NodeLoader`, `LinkLoader` and their subclasses.

    `num_neighbors` is a count for each hop (-1 takes all), or a dict of such lists by edge type. `subgraph_type` and
    `disjoint` are PyG's. `graph` names the homogeneous graph. It samples the commit at which it was made.
    """

    def __init__(
        self,
        db: Database | Snapshot,
        num_neighbors: Any,
        *,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        graph: str = "graph",
    ) -> None:
        schema = Schema(db, graph)
        if not schema.graphs:
            raise NotFoundError(
                f"the store has no graph called {graph!r}, and none named like 'author/writes/paper'; "
                f"its graphs are {schema.graph_names}"
            )
        self._graphs, self._num_nodes, self._disjoint = schema.graphs, schema.num_nodes, disjoint
        self._subgraph_type = getattr(subgraph_type, "value", subgraph_type)
        if self._subgraph_type not in _SUBGRAPH_TYPES:
            raise InvalidInputError(f"subgraph_type must be one of {_SUBGRAPH_TYPES}, not {subgraph_type!r}")
        if disjoint and self._subgraph_type == "induced":
            raise InvalidInputError("a sample cannot be both disjoint and induced")
        self._fanouts = self._checked_fanouts(num_neighbors)
        self._generator: torch.Generator | None = None

    def _drawing_from(self, generator: torch.Generator) -> NeighborSampler:
        own = copy.copy(self)
        own._generator = generator
        return own

    def _seed(self) -> int:
        return random_seed(self._generator)

    def _checked_fanouts(self, given: Any) -> dict[EdgeType, list[int]]:
        try:
            counts = (
                NumNeighbors(given.values, given.default) if isinstance(given, NumNeighbors) else NumNeighbors(given)
            )
            fanouts = {None: counts.get_values()} if None in self._graphs else counts.get_values(list(self._graphs))
            if not all(isinstance(n, int | np.integer) and n >= -1 for hops in fanouts.values() for n in hops):
                raise ValueError("each hop needs a count, or -1 for all")
        except (ValueError, TypeError, AssertionError) as error:
            raise InvalidInputError(
                f"num_neighbors={given!r:.80} does not suit the edge types {list(self._graphs)}: {error}"
            ) from error
        return fanouts

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> SamplerOutput | HeteroSamplerOutput:
        self._check_input(index, [index.input_type])
        return self._directed_as_asked(node_sample(index, self._sample))

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> SamplerOutput | HeteroSamplerOutput:
        self._check_input(index, list(ends(index.input_type)))
        num_nodes = self._num_nodes.get(None, self._num_nodes)
        return self._directed_as_asked(edge_sample(index, self._sample, num_nodes, self._disjoint, None, neg_sampling))

    def _check_input(self, index: Any, node_types: list[NodeType]) -> None:
        if index.time is not None:
            raise InvalidInputError("this sampler ignores time; for temporal sampling use PyG's own, with pyg-lib")
        if not all(node_type in self._num_nodes for node_type in node_types):
            types = "no node types" if None in self._num_nodes else f"the node types {list(self._num_nodes)}"
            raise InvalidInputError(f"the seeds have the type {index.input_type!r}, but the graph has {types}")

    def _directed_as_asked(self, output: Any) -> Any:
        return output.to_bidirectional() if self._subgraph_type == "bidirectional" else output

    def _sample(self, seeds: Any, seed_time: None = None) -> SamplerOutput | HeteroSamplerOutput:
        if isinstance(seeds, dict):
            return HeteroSamplerOutput(**self._hop_by_hop(seeds))
        is_past_graph = (
            self._num_nodes[None] > self._graphs[None].num_dst and (seeds >= self._graphs[None].num_dst).any()
        )
        if self._disjoint or self._subgraph_type == "induced" or is_past_graph:
            fields = self._hop_by_hop({None: seeds})
            return SamplerOutput(**{name: by_type[None] for name, by_type in fields.items()})
        sample = self._graphs[None].sample(seeds, self._fanouts[None], self._seed())
        return SamplerOutput(
            *map(as_tensor, (sample.n_id, *sample.edge_index, sample.e_id)),
            num_sampled_nodes=sample.num_sampled_nodes,
            num_sampled_edges=sample.num_sampled_edges,
        )

    def _seeded(self, seeds: dict[Any, Any]) -> dict[NodeType, _Nodes]:
        nodes = {node_type: _Nodes(count, _NO_IDS, _NO_IDS) for node_type, count in self._num_nodes.items()}
        tree_count = 0
        for node_type, given in seeds.items():
            ids, count = as_array(given, "the seeds"), self._num_nodes[node_type]
            if ids.dtype.kind not in "iu" or ids.ndim != 1:
                raise InvalidInputError(f"the seeds must be a list of integers, not {ids.dtype} of shape {ids.shape}")
            if len(wrong := ids[(ids < 0) | (ids >= count)]):
                raise OutOfRangeError(f"seed {wrong[0]} is out of range for the {count} nodes of type {node_type!r}")
            trees = (tree_count + np.arange(len(ids))) * self._disjoint
            nodes[node_type] = _Nodes(count, ids.astype(np.int64), trees)
            tree_count += len(ids)
        return nodes

    def _hop_by_hop(self, seeds: dict[Any, Any]) -> dict[str, dict[Any, Any]]:
        """The fields of a HeteroSamplerOutput."""
        nodes = self._seeded(seeds)
        hops: dict[EdgeType, list[np.ndarray]] = {edge_type: [] for edge_type in self._graphs}
        for fanouts in zip(*self._fanouts.values(), strict=True):
            for edge_type, fanout in zip(self._fanouts, fanouts, strict=True):
                sources, destinations = (nodes[node_type] for node_type in ends(edge_type))
                first, last = destinations.hop_ends[-2:]
                src, col, e_id = _edges_into(self._graphs[edge_type], destinations, first, last, fanout, self._seed())
                hops[edge_type].append(np.stack([sources.add(src, destinations.trees[col]), col, e_id]))
            for found in nodes.values():
                found.hop_ends.append(len(found.ids))

        fields: dict[str, dict[Any, Any]] = {"node": {key: as_tensor(found.ids) for key, found in nodes.items()}}
        if self._disjoint:
            fields["batch"] = {key: as_tensor(found.trees) for key, found in nodes.items()}
        if self._subgraph_type == "induced":
            edges = {key: _induced(graph, *(nodes[end] for end in ends(key))) for key, graph in self._graphs.items()}
        else:
            edges = {key: np.hstack([np.empty((3, 0), np.int64), *parts]) for key, parts in hops.items()}
            fields["num_sampled_nodes"] = {key: np.diff(found.hop_ends).tolist() for key, found in nodes.items()}
            fields["num_sampled_edges"] = {key: [part.shape[1] for part in parts] for key, parts in hops.items()}
        for at, name in enumerate(("row", "col", "edge")):
            fields[name] = {key: as_tensor(np.ascontiguousarray(found[at])) for key, found in edges.items()}
        return fields
