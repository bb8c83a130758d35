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
from ..._arrays import among, as_array, as_tensor
from ...sampling.columns import Column
from ...sampling.relation import Relation
from ...sampling.timing import Owner, takes_last, time_tables
from ...sampling.walk import Route, Start, Subgraph, Walk
from ...storage import meanings, values
from ...storage.records import IndexedTable
from ...storage.times import Clock
from . import pairs
from .negatives import Negatives, NodeTimes
from .view import EdgeType, NodeType, PygView, ends

_SUBGRAPH_TYPES = ("directional", "bidirectional", "induced")
_NO_CLOCK = Clock("", has_one_unit=True, is_whole=True, example="")
_UNSAID: Any = type("Unsaid", (), {"__repr__": lambda self: "None"})()


def random_seed(generator: torch.Generator | None) -> int:
    """None is torch's own, which `torch.manual_seed` sets and which a DataLoader seeds apart in each worker."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


class _Pending(NamedTuple):
    """A sample that is yet to be drawn. `blank` is what PyG made of its seeds: it has no nodes, and its `batch` lists
    the trees."""

    start: Start
    blank: Any


def refuse_erased(view: PygView, node_type: NodeType, ids: np.ndarray, what: str) -> None:
    if len(erased := view.erased(node_type)) and len(found := ids[among(ids, erased)]):
        raise InvalidInputError(
            f"node {found[0]} is among {what}, but it was erased; db.schema.erased() lists such nodes"
        )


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
        time_window: Any = None,
        exclude_targets: bool = False,
    ) -> None:
        view = PygView(db, graph)
        if not view.graphs and not (view.num_nodes and graph == "graph"):
            raise NotFoundError(
                f"the store has no graph called {graph!r}, and none named like 'author/writes/paper'; "
                f"its graphs are {view.graph_names}"
            )
        self._view, self._snapshot, self._graphs, self._num_nodes = view, view.snapshot, view.graphs, view.num_nodes
        self._weights = _weight_tables(view, weight_attr)
        self._node_times, self._edge_times = _time_tables(view, time_attr)
        timed = [*self._node_times.values(), *self._edge_times.values()]
        self._is_temporal = bool(timed)
        self._takes_last = takes_last(temporal_strategy, time_window, self._is_temporal, "time_attr")
        self._clock = Clock.of({name: view.state.tables[name] for name in timed}) if timed else _NO_CLOCK
        self._window = self._clock.window(time_window)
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
        self._featured = {edge_type for edge_type in view.graphs if view.edge_tables(edge_type)}
        self._disk_io: str | None = None
        self._open()

    def _open(self) -> None:
        self._times = {key: self._times_of(key, name) for key, name in self._node_times.items()}
        routes = {}
        for key, graph in self._graphs.items():
            if self._disk_io:
                graph = self._snapshot.graph(graph.name, self._disk_io)
            weight = graph._weights(self._weights[key]) if key in self._weights else None
            timed = list(filter(None, (self._edge_times.get(key), self._node_times.get(ends(key)[0]))))
            timing = graph._timing(timed, self._clock, self._takes_last, self._window) if timed else None
            relation = Relation(graph._on_disk() if self._disk_io else graph._adjacency, weight, timing)
            routes[key] = Route(relation, *ends(key), self._fanouts[key])
        self._walk = Walk(self._num_nodes, routes, self._replace, self._disjoint, self._subgraph_type == "induced")

    def _read_from_disk(self, io: str) -> None:
        self._disk_io = io
        self._open()

    def _times_of(self, node_type: NodeType, name: str) -> NodeTimes:
        record, count = self._view.state.tables[name], self._num_nodes[node_type]
        if not record.is_scalar or record.rows < count:
            raise InvalidInputError(f"time_attr's table {name!r} has the shape {record.shape}, for {count:,} nodes")
        key = IndexedTable(name, record.lineage, of_nodes=True)
        column = Column(self._snapshot._store.data, key, record, self._disk_io or "auto")
        return NodeTimes(column, self._clock, count, self._view.erased(node_type))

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
        if index.time is not None:
            self._clock.allow_numbers("input_time")
        return self._drawn(self._pending_nodes(index, None))

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> SamplerOutput | HeteroSamplerOutput:
        if index.time is not None:
            self._clock.allow_numbers("edge_label_time")
        self._check_input(index, list(ends(index.input_type)))
        if neg_sampling is not None and any(len(self._view.erased(end)) for end in ends(index.input_type)):
            neg_sampling = Negatives(neg_sampling, self._view, index.input_type)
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
        return _Pending(starts[0]._replace(banned=pairs.banned(self._view, index.input_type, targets)), blank)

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
        ids = ids.astype(np.int64)
        refuse_erased(self._view, node_type, ids, "the seeds")
        return ids

    def _seed_times(self, node_type: NodeType, ids: np.ndarray, given: Any) -> np.ndarray:
        if given is not None:
            times = as_array(given, "the seeds' times")
            if times.shape not in (ids.shape, (len(ids), 1)):
                raise InvalidInputError(f"the seeds' times have the shape {times.shape}, for {len(ids):,} seeds")
            return values.as_times(times, None, "the seeds' times")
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


def _is_given(view: PygView, attr: Any, what: str, role: str) -> bool:
    """Warns if the argument was left out although the store has such tables."""
    if attr is _UNSAID:
        tables = [*view.node_tables.values(), *(n for key in view.graphs for n in view.edge_tables(key).values())]
        for name in [name for name in tables if view.state.tables[name].meaning.role == role][:1]:
            warnings.warn(
                f"the store has {name!r}, which this sampler will not follow, whatever a loader is told; give the "
                f"sampler its own {what}, or {what}=None if that is meant",
                stacklevel=4,
            )
    elif not isinstance(attr, str | None):
        raise InvalidInputError(f"{what} must be an attribute's name, not {attr!r:.60}")
    return isinstance(attr, str)


def _weight_tables(view: PygView, attr: Any) -> dict[EdgeType, str]:
    if not _is_given(view, attr, "weight_attr", meanings.WEIGHT):
        return {}
    if not (found := view.edges_with(attr)):
        raise view.not_found(attr, f"weight_attr={attr!r} names no edge table; the store has {view.snapshot.tables()}")
    return found


def _time_tables(view: PygView, attr: Any) -> tuple[dict[NodeType, str], dict[EdgeType, str]]:
    """The table that limits each node type and each edge type. "time" means each one's own, whatever it is called."""
    if not _is_given(view, attr, "time_attr", meanings.TIME):
        return {}, {}
    nodes = {key: Owner(meanings.NODE, view.stored_type(key)) for key in view.num_nodes}
    edges = {key: Owner(meanings.EDGE, graph.name) for key, graph in view.graphs.items()}
    named = {nodes[key]: name for key, name in view.nodes_with(attr).items()}
    named |= {edges[key]: name for key, name in view.edges_with(attr).items()}
    named = {owner: name for owner, name in named.items() if not view.state.tables[name].meaning.is_no_time}
    found = {}
    if named or attr in ("time", "edge_time"):
        found = time_tables(view.state, [*nodes.values(), *edges.values()], named, f"time_attr={attr!r}")
    node_times = {key: found[owner] for key, owner in nodes.items() if owner in found}
    edge_times = {key: found[owner] for key, owner in edges.items() if owner in found}
    if not (edge_times if attr == "edge_time" else found):
        message = f"time_attr={attr!r} names no node or edge table; the store has {view.snapshot.tables()}"
        raise view.not_found(attr, message)
    return node_times, edge_times
