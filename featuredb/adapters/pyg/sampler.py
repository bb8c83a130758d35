"""A PyG neighbour sampler that reads the graph where it lies."""

from __future__ import annotations

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NumNeighbors, SamplerOutput
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from ... import Database, InvalidInputError, NotFoundError, OutOfRangeError, Snapshot
from ..._arrays import as_array, as_tensor
from ...sampling.relation import Column, Relation, Timing, takes_last
from ...sampling.walk import Route, Start, Subgraph, Walk
from ...storage import values
from ...storage.records import IndexedTable
from . import pairs
from .schema import EdgeType, NodeType, Schema, ends

_SUBGRAPH_TYPES = ("directional", "bidirectional", "induced")
_UNSAID: Any = type("Unsaid", (), {"__repr__": lambda self: "None"})()
_SCAN_ROWS = 1 << 20


def random_seed(generator: torch.Generator | None) -> int:
    """None is torch's own, which `torch.manual_seed` sets and which a DataLoader seeds apart in each worker."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


class _NodeTimes:
    """What PyG's negative sampling asks of a tensor of times, without loading them all."""

    def __init__(self, column: Column) -> None:
        self.column, self.of, self._earliest = column, column.times, -1

    def __getitem__(self, ids: torch.Tensor) -> torch.Tensor:
        return as_tensor(self.of(ids.reshape(-1).numpy().copy())).view(ids.shape)

    def argmin(self) -> int:
        if self._earliest < 0:
            count = self.column.count
            parts = (np.arange(at, min(at + _SCAN_ROWS, count)) for at in range(0, count, _SCAN_ROWS))
            firsts = np.array([ids[self.of(ids).argmin()] for ids in parts])
            self._earliest = int(firsts[self.of(firsts).argmin()])
        return self._earliest


class _Pending(NamedTuple):
    """A sample that is yet to be drawn. `blank` is what PyG made of its seeds: it has no nodes, and its `batch` lists
    the trees."""

    start: Start
    blank: Any


def _restored(cls: type, state: dict[str, Any]) -> NeighborSampler:
    sampler: Any = object.__new__(cls)
    vars(sampler).update(state)
    sampler._open()
    return sampler


class NeighborSampler(BaseSampler):
    """Draws incoming edges, for `NodeLoader`, `LinkLoader` and their subclasses.

    `num_neighbors` is a count for each hop (-1 takes all), or a dict of such lists by edge type. `subgraph_type`,
    `disjoint`, `replace`, `weight_attr`, `time_attr` and `temporal_strategy` are PyG's, and must be given here: a
    loader does not pass its own on. `time_window` limits how far back a seed sees. With `exclude_targets`, a link
    batch's edges and their reverses are not sampled. `graph` names the homogeneous graph. It samples the commit at
    which it was made.

    Example:
        stores = FeatureStore(db), GraphStore(db)
        loader = NodeLoader(stores, NeighborSampler(db, [10, 10]), torch.arange(100), batch_size=32)
    """

    def __init__(
        self,
        db: Database | Snapshot,
        num_neighbors: Any,
        *,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        graph: str = "graph",
        replace: bool = False,
        weight_attr: str | None = _UNSAID,
        time_attr: str | None = _UNSAID,
        temporal_strategy: str = "uniform",
        time_window: float | None = None,
        exclude_targets: bool = False,
    ) -> None:
        schema = Schema(db, graph)
        if not schema.graphs and not (schema.num_nodes and graph == "graph"):
            raise NotFoundError(
                f"the store has no graph called {graph!r}, and none named like 'author/writes/paper'; "
                f"its graphs are {schema.graph_names}"
            )
        self._snapshot, self._graphs, self._num_nodes = schema.snapshot, schema.graphs, schema.num_nodes
        self._weights = _tables(schema, weight_attr, "weight_attr", "weight")[1]
        self._node_times, self._edge_times = _tables(schema, time_attr, "time_attr", "time")
        self._is_temporal = bool(self._node_times or self._edge_times)
        last = takes_last(temporal_strategy, time_window, self._is_temporal, "time_attr")
        self._timing = last, values.checked_window(time_window)
        self._disjoint, self._replace = bool(disjoint) or self._is_temporal, bool(replace)
        self._subgraph_type = getattr(subgraph_type, "value", subgraph_type)
        if self._subgraph_type not in _SUBGRAPH_TYPES:
            raise InvalidInputError(f"subgraph_type must be one of {_SUBGRAPH_TYPES}, not {subgraph_type!r}")
        if self._disjoint and self._subgraph_type == "induced":
            raise InvalidInputError("a sample cannot be both disjoint and induced, and a time_attr makes it disjoint")
        if exclude_targets and self._edge_times:
            raise InvalidInputError(
                "exclude_targets would hide a pair's earlier edges too; give an edge_label_time before each target"
            )
        self._excludes, self._fanouts = bool(exclude_targets), self._checked_fanouts(num_neighbors)
        self._featured = {edge_type for edge_type in schema.graphs if schema.edge_tables(edge_type)}
        self._disk_io: str | None = None
        self._open()

    def _open(self) -> None:
        self._times = {key: _NodeTimes(self._node_column(name, key)) for key, name in self._node_times.items()}
        routes = {}
        for key, graph in self._graphs.items():
            if self._disk_io:
                graph = self._snapshot.graph(graph.name, self._disk_io)
            weight, timing = graph._column(self._weights[key], "weight_attr") if key in self._weights else None, None
            if key in self._edge_times:
                timing = Timing(graph._column(self._edge_times[key], "time_attr"), *self._timing)
            elif (source := ends(key)[0]) in self._times:
                timing = Timing(self._times[source].column, *self._timing)
            relation = Relation(graph._on_disk() if self._disk_io else graph._adjacency, weight, timing)
            routes[key] = Route(relation, *ends(key), self._fanouts[key])
        self._walk = Walk(self._num_nodes, routes, self._replace, self._disjoint, self._subgraph_type == "induced")

    def _read_from_disk(self, io: str) -> None:
        self._disk_io = io
        self._open()

    def _node_column(self, name: str, node_type: NodeType) -> Column:
        record, count = self._snapshot._state.tables[name], self._num_nodes[node_type]
        if record.shape not in ((count,), (count, 1)):
            raise InvalidInputError(f"time_attr's table {name!r} has the shape {record.shape}, for {count:,} nodes")
        key = IndexedTable(name, record.lineage, of_nodes=True)
        return Column(self._snapshot._store.data, key, record, self._disk_io or "auto")

    def __reduce__(self) -> tuple:
        state = {name: value for name, value in vars(self).items() if name not in ("_walk", "_times")}
        return _restored, (type(self), state)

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
        return {key: [int(count) for count in hops] for key, hops in fanouts.items()}

    def __repr__(self) -> str:
        return f"<NeighborSampler of {', '.join(repr(graph.name) for graph in self._graphs.values())}>"

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> SamplerOutput | HeteroSamplerOutput:
        return self._drawn(self._pending_nodes(index, None))

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> SamplerOutput | HeteroSamplerOutput:
        return self._drawn(self._pending_edges(index, None, neg_sampling))

    def _drawn(self, pending: _Pending) -> Any:
        return self._output(pending.blank, self._walk.one(pending.start))

    def _pending_nodes(self, index: Any, generator: torch.Generator | None) -> _Pending:
        self._check_input(index, [index.input_type])
        starts: list[Start] = []
        blank = node_sample(index, functools.partial(self._begin, starts, generator))
        return _Pending(starts[0], blank)

    def _pending_edges(self, index: Any, generator: torch.Generator | None, neg_sampling: Any) -> _Pending:
        self._check_input(index, list(ends(index.input_type)))
        if self._is_temporal and index.time is None:
            raise InvalidInputError("time_attr needs edge_label_time")
        starts: list[Start] = []
        counts, times = (by_type.get(None, by_type or None) for by_type in (self._num_nodes, self._times))
        begin = functools.partial(self._begin, starts, generator)
        blank = edge_sample(index, begin, counts, self._disjoint, times, neg_sampling)
        if not self._excludes:
            return _Pending(starts[0], blank)
        targets = np.stack([index.row.numpy(), index.col.numpy()]).astype(np.int64)
        return _Pending(starts[0]._replace(banned=pairs.banned(self._graphs, index.input_type, targets)), blank)

    def _check_input(self, index: Any, node_types: list[NodeType]) -> None:
        if index.time is not None and not self._is_temporal:
            raise InvalidInputError("the seeds have times, but for temporal sampling this sampler needs a time_attr")
        if not all(node_type in self._num_nodes for node_type in node_types):
            types = "no node types" if None in self._num_nodes else f"the node types {list(self._num_nodes)}"
            raise InvalidInputError(f"the seeds have the type {index.input_type!r}, but the graph has {types}")

    def _directed_as_asked(self, output: Any) -> Any:
        if self._subgraph_type != "bidirectional":
            return output
        both = output.to_bidirectional()
        for key in self._featured if isinstance(both, HeteroSamplerOutput) else ():
            if both.edge[key] is None:  # a stored edge with the same ends may lie in a seed's future
                pairs.restore_ids(both, output, key, None if self._edge_times else self._graphs[key])
        return both

    def _checked_seeds(self, node_type: NodeType, given: Any) -> np.ndarray:
        ids, count = as_array(given, "the seeds"), self._num_nodes[node_type]
        if ids.dtype.kind not in "iu" or ids.ndim != 1:
            raise InvalidInputError(f"the seeds must be a list of integers, not {ids.dtype} of shape {ids.shape}")
        if len(wrong := ids[(ids < 0) | (ids >= count)]):
            raise OutOfRangeError(f"seed {wrong[0]} is out of range for the {count} nodes of type {node_type!r}")
        return ids.astype(np.int64)

    def _seed_times(self, node_type: NodeType, ids: np.ndarray, given: Any) -> np.ndarray:
        if given is not None:
            return values.seed_times(given, len(ids), "the seeds' times")
        if node_type not in self._times:
            raise InvalidInputError("time_attr gives the seeds no times of their own, so it needs input_time")
        return self._times[node_type].of(ids)

    def _begin(self, starts: list[Start], generator: torch.Generator | None, given: Any, seed_time: Any = None) -> Any:
        """Stands in for the sampling function that PyG calls. It only notes the seeds, so that many batches can then be
        drawn together."""
        is_typed, times = isinstance(given, dict), None
        given, seed_time = (given, seed_time or {}) if is_typed else ({None: given}, {None: seed_time})
        seeds = {node_type: self._checked_seeds(node_type, ids) for node_type, ids in given.items()}
        if self._is_temporal:
            times = np.concatenate([self._seed_times(key, ids, seed_time.get(key)) for key, ids in seeds.items()])
        starts.append(Start(seeds, random_seed(generator), times))
        trees = torch.arange(sum(map(len, seeds.values())) if self._disjoint else 0)
        if is_typed:
            return HeteroSamplerOutput({}, {}, {}, {}, dict.fromkeys(self._num_nodes, trees))
        return SamplerOutput(trees[:0], trees[:0], trees[:0], None, trees)

    def _output(self, blank: Any, subgraph: Subgraph) -> Any:
        is_typed, (nodes, links) = isinstance(blank, HeteroSamplerOutput), subgraph
        fields: dict[str, dict[Any, Any]] = {
            "node": {key: as_tensor(found.ids) for key, found in nodes.items()},
            "row": {key: as_tensor(found.edge_index[0]) for key, found in links.items()},
            "col": {key: as_tensor(found.edge_index[1]) for key, found in links.items()},
            "edge": {key: as_tensor(found.e_id) for key, found in links.items()},
        }
        if self._disjoint:
            trees = blank.batch if is_typed else {None: blank.batch}
            fields["batch"] = {key: as_tensor(trees[key].numpy()[found.trees]) for key, found in nodes.items()}
        if self._subgraph_type != "induced":
            fields["num_sampled_nodes"] = {key: np.diff(found.hop_ends).tolist() for key, found in nodes.items()}
            fields["num_sampled_edges"] = {key: found.hop_counts for key, found in links.items()}
        own = fields if is_typed else {name: by_type[None] for name, by_type in fields.items()}
        return self._directed_as_asked(type(blank)(**own, metadata=blank.metadata))


def _tables(schema: Schema, attr: Any, what: str, usual: str) -> tuple[dict[NodeType, str], dict[EdgeType, str]]:
    """The node tables or the edge tables that an attribute's name means, by type."""
    if attr is _UNSAID:
        found = [*schema.edges_with(f"edge_{usual}").values()]
        found += schema.nodes_with(usual).values() if usual == "time" else ()
        for name in found[:1]:
            warnings.warn(
                f"the store has {name!r}, which this sampler will not follow, whatever a loader is told; give the "
                f"sampler its own {what}, or {what}=None if that is meant",
                stacklevel=3,
            )
    if attr is _UNSAID or attr is None:
        return {}, {}
    nodes, edges = schema.nodes_with(attr) if usual == "time" else {}, schema.edges_with(attr)
    if not nodes and not edges:
        kind = "node or edge" if usual == "time" else "edge"
        raise NotFoundError(f"{what}={attr!r} names no {kind} table; the store has {schema.snapshot.tables()}")
    if nodes and edges and not schema.is_homogeneous:
        raise InvalidInputError(f"both nodes and edges have {attr!r}; {what}='edge_{attr}' means the edges'")
    return (nodes, {}) if nodes else ({}, edges)
