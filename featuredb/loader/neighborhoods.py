"""The sample stage: a typed walk by PyG's rules, from nodes or from links."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import Graph, InvalidInputError, NotFoundError, schema
from .._arrays import one_of
from ..io.sampling import Hidden
from ..sampling.columns import Column, mask_source
from ..sampling.relation import Relation
from ..sampling.timing import Owner, Timing, takes_last, time_tables
from ..sampling.walk import Route, Start, Walk
from ..storage.adjacency import Adjacency
from ..storage.meanings import EDGE, NODE, TIME
from ..storage.records import IndexedTable
from ..storage.times import Clock
from .messages import Masks, message_masks
from .negatives import NegativeDraws, NegativePool, NegativeRule
from .summaries import refusal, summaries_of
from .view import EdgeType, NodeType, StoreView, ends

UNSAID: Any = ...
Marks = dict[str, Any]
"""What a batch says of its seeds, by attribute, in the order of PyG's metadata. A value may be None."""
_NO_CLOCK = Clock("", has_one_unit=True, is_whole=True, example="")


class NeighborRules(NamedTuple):
    num_neighbors: Any
    """A count for each hop, or a dict of such lists by edge type."""
    subgraph_type: str = "directional"
    disjoint: bool = False
    replace: bool = False
    weight_attr: str | None = None
    time_attr: str | None = UNSAID
    temporal_strategy: str = "uniform"
    time_window: Any = None
    exclude_targets: bool = True
    message_edges: Any = None
    last_hop: Any = None
    until: Any = None


class Targets(NamedTuple):
    """A link batch's own edges."""

    input_id: np.ndarray
    src: np.ndarray
    dst: np.ndarray
    labels: np.ndarray | None
    times: np.ndarray | None


class Neighborhoods:
    """With `disk_io`, the graphs are read that way, and not mapped. Where the seeds `bring_times`, as a task's do, the
    store's own times count unless `time_attr` says otherwise."""

    def __init__(
        self, view: StoreView, rules: NeighborRules, disk_io: str | None = None, bring_times: bool = False
    ) -> None:
        if not view.graphs and not (view.num_nodes and view.graph == "graph"):
            raise NotFoundError(
                f"the store has no graph called {view.graph!r}, and none named like 'author/writes/paper'; "
                f"its graphs are {view.graph_names}"
            )
        self.view = view
        self.rules = rules
        self._disk_io = disk_io
        self._weights = _weight_tables(view, rules.weight_attr)
        is_implied = rules.time_attr is UNSAID and (bring_times or rules.until is not None)
        times = _time_tables(view, "time" if is_implied else rules.time_attr, is_required=not is_implied)
        self._node_times = times.nodes
        self.edge_times = times.edges
        self._time_names = [*times.nodes.values(), *times.edges.values(), *times.histories.values()]
        self.is_temporal = bool(self._time_names)
        if rules.until is not None and not self.is_temporal:
            raise InvalidInputError("until needs a store with times, and a time_attr other than None")
        timed = {name: view.state.tables[name] for name in self._time_names}
        self.clock = Clock.of(timed) if timed else _NO_CLOCK
        self._takes_last = takes_last(rules.temporal_strategy, rules.time_window, self.is_temporal, "time_attr")
        self._window = self.clock.window(rules.time_window)
        self._until = None if rules.until is None else self.clock.seed_times(rules.until, 1, "until")
        self.disjoint = bool(rules.disjoint) or self.is_temporal
        induced = one_of(rules.subgraph_type, ("directional", "bidirectional", "induced"), "subgraph_type") == "induced"
        if self.disjoint and induced:
            raise InvalidInputError("a sample cannot be both disjoint and induced, and a time_attr makes it disjoint")
        self.masks = message_masks(view, rules.message_edges)
        self._fanouts = _fanouts(view, rules.num_neighbors)
        self.times_of = {key: self._time_reader(key, name) for key, name in self._node_times.items()}
        self.summaries = summaries_of(view, rules.last_hop)
        cause = self.against_summaries(self.summaries) if self.summaries else None
        if cause:
            raise refusal(cause)
        self._graphs = {} if disk_io else {graph.name: graph for graph in view.graphs.values()}
        routes = {key: self._route(key, graph.name) for key, graph in view.graphs.items()}
        self.walk = Walk(view.num_nodes, routes, bool(rules.replace), self.disjoint, induced)
        self._holders: dict[EdgeType, dict[EdgeType, tuple[bool, bool]]] = {}
        """By the targets' type: whether each other type may hold the targets, and whether their reverses."""

    def _route(self, key: EdgeType, graph: str) -> Route:
        src_type, dst_type = ends(key)
        tables = [name for name in (self.edge_times.get(key), self._node_times.get(src_type)) if name]
        timing = self._timing(graph, tables, self.clock, self._takes_last, self._window) if tables else None
        weight = self._graph(graph)._weights(self._weights[key]) if key in self._weights else None
        relation = Relation(self._adjacency(graph), weight, timing, self.hidden(self.masks[key]))
        return Route(relation, src_type, dst_type, self._fanouts[key], key in self.summaries)

    def _graph(self, name: str) -> Graph:
        if name not in self._graphs:
            self._graphs[name] = self.view.snapshot.graph(name, self._disk_io or "auto")
        return self._graphs[name]

    def _adjacency(self, name: str) -> Adjacency:
        return self._graph(name)._on_disk() if self._disk_io else self._graph(name)._adjacency

    def _timing(self, graph: str, tables: list[str], clock: Clock, last: bool, window: float | None) -> Timing:
        return dataclasses.replace(self._graph(graph)._timing(tables, clock, last, window), until=self._until)

    def history(self, graph: str) -> Relation:
        """Its loops, of which a node draws the latest that it may see. However old that is, it still holds."""
        table = str(schema.with_role(self.view.state, TIME, graph))
        clock = self.clock if self.is_temporal else Clock.of({table: self.view.state.tables[table]})
        return Relation(self._adjacency(graph), timing=self._timing(graph, [table], clock, True, None))

    def against_summaries(self, edge_types: Iterable[EdgeType]) -> str | None:
        """Why a summary of all the stored edges of these types would leak or mislead, if it would."""
        if self.is_temporal:
            return "with time_attr: a summary holds every seed's future"
        if self.rules.subgraph_type != "directional":
            return f"with subgraph_type={self.rules.subgraph_type!r}: a stand-in has only its one edge"
        for key in edge_types:
            name = self.view.graph_name(key)
            if self.masks[key]:
                return f"where only some edges of {name!r} carry messages: a summary holds the held-out ones too"
            if key in self._weights:
                return f"with weight_attr: a summary counts all edges of {name!r} alike"
            if not self._fanouts[key]:
                return "with no hop"
        return None

    def hidden(self, masks: Masks) -> Hidden:
        return Hidden(masks=[mask_source(self.view.snapshot._store.data, self.view.state, mask) for mask in masks])

    def _time_reader(self, node_type: NodeType, name: str) -> Callable[[np.ndarray], np.ndarray]:
        record = self.view.state.tables[name]
        count = self.view.num_nodes[node_type]
        if not record.is_scalar or record.rows < count:
            raise InvalidInputError(f"time_attr's table {name!r} has the shape {record.shape}, for {count:,} nodes")
        key = IndexedTable(name, record.lineage, of_nodes=True)
        column = Column(self.view.snapshot._store.data, key, record, self._disk_io or "auto")
        return functools.partial(column.times_by, self.clock)

    @property
    def sources(self) -> list[str | np.ndarray]:
        """The tables' names and the arrays that the samples depend on."""
        masks = [mask for masks in self.masks.values() for mask in masks]
        summaries = [name for summary in self.summaries.values() for name in summary]
        return [*self._weights.values(), *self._time_names, *masks, *summaries]

    def settings(self) -> dict[str, Any]:
        """Its rules but for the masks, in types that JSON takes."""
        settled: dict[str, Any] = {
            "num_neighbors": list(self._fanouts.values()),
            "time_window": self._window,
            "message_edges": None,
            "last_hop": [summary.table for summary in self.summaries.values()],
            "until": None if self._until is None else self._until.item(),
        }
        if self.rules.time_attr is UNSAID:
            settled["time_attr"] = "time" if self.is_temporal else None
        return self.rules._asdict() | settled

    def refuse_unsaid_times(self, node_types: Any, edge_types: Any = ()) -> None:
        """If nobody has said whether the times of seeds of these types count."""
        if self.rules.time_attr is not UNSAID or self.is_temporal:
            return
        owners = {(NODE, self.view.stored_type(key)) for key in node_types}
        owners |= {(EDGE, self.view.graph_name(key)) for key in edge_types}
        for name, table in self.view.state.tables.items():
            if table.meaning.role == TIME and (table.meaning.per, table.meaning.owner) in owners:
                raise InvalidInputError(
                    f'{name!r} gives the seeds times, so say time_attr="time" to sample only their past, or '
                    "time_attr=None to sample their future too"
                )

    def require_node_times(self, node_type: NodeType) -> None:
        """For seeds that are given none."""
        if self.is_temporal and node_type not in self.times_of and self._until is None:
            attr = self.rules.time_attr
            raise InvalidInputError(f"time_attr={attr!r} gives the seeds no times, so it needs input_time")

    def from_nodes(self, node_type: NodeType, ids: np.ndarray, times: np.ndarray | None, seed: int) -> Start:
        if times is None and node_type in self.times_of:
            times = self.times_of[node_type](ids)
        elif times is None and self._until is not None:
            times = self._until.repeat(len(ids))
        return Start({node_type: ids}, seed, times)

    def negative_draws(self, edge_type: EdgeType, rule: NegativeRule) -> NegativeDraws:
        src_type, dst_type = ends(edge_type)
        src = self._pool(src_type, rule.src_weight, "neg_sampling's src_weight")
        return NegativeDraws(rule, src, self._pool(dst_type, rule.dst_weight, "neg_sampling's dst_weight"))

    def _pool(self, key: NodeType, weight: Any, what: str) -> NegativePool:
        return NegativePool(self.view.num_nodes[key], self.view.erased(key), weight, self.times_of.get(key), what)

    def _banned(self, edge_type: EdgeType, targets: Targets) -> dict[EdgeType, np.ndarray]:
        """The targets and their reverses, for each type that may hold them."""
        if edge_type not in self._holders:
            ways = {key: (key == edge_type, self.view.is_reverse(key, edge_type)) for key in self.view.graphs}
            self._holders[edge_type] = {key: way for key, way in ways.items() if any(way)}
        pairs = np.array([targets.src, targets.dst])
        banned = {}
        for key, (is_same, is_reverse) in self._holders[edge_type].items():
            parts = [pairs] if is_same else []
            if is_reverse:
                parts += [pairs[::-1]]
            both = np.concatenate(parts, 1)
            banned[key] = both.take(np.lexsort(both), 1)
        return banned

    def from_links(
        self, edge_type: EdgeType, targets: Targets, draws: NegativeDraws | None, seed: int
    ) -> tuple[Start, Marks]:
        """Seeds and marks are laid out as PyG's are."""
        src = targets.src
        dst = targets.dst
        labels = targets.labels
        src_times = dst_times = targets.times
        count = len(src)
        if draws:
            rng = np.random.default_rng(seed)
            extra = math.ceil(count * draws.rule.amount)
            drawn_at = None if src_times is None else np.resize(src_times, extra)
            if drawn_at is not None and self._until is not None:
                drawn_at = np.minimum(drawn_at, self._until)
            dst = np.concatenate([dst, draws.dst.draw(extra, drawn_at, rng)])
            dst_times = None if src_times is None else np.resize(src_times, count + extra)
            if not draws.rule.is_triplet:
                src = np.concatenate([src, draws.src.draw(extra, drawn_at, rng)])
                src_times = dst_times
                labels = np.ones(count, np.float32) if labels is None else labels
                labels = np.concatenate([labels, np.zeros((extra, *labels.shape[1:]), labels.dtype)])
        src_type, dst_type = ends(edge_type)
        listed = {src_type: np.concatenate([src, dst])} if src_type == dst_type else {src_type: src, dst_type: dst}
        seeds = {}
        places = []
        for key, ids in listed.items():
            seeds[key], inverse = (ids, np.arange(len(ids))) if self.disjoint else np.unique(ids, return_inverse=True)
            places.append(inverse)
        index = np.concatenate(places)
        marks: Marks = {"input_id": targets.input_id}
        if draws and draws.rule.is_triplet:
            negatives = index[2 * count :]
            negatives = negatives.reshape(-1, count).T if self.disjoint else negatives.reshape(count, -1)
            marks |= {"src_index": index[:count], "dst_pos_index": index[count : 2 * count]}
            marks |= {"dst_neg_index": negatives[:, 0] if draws.rule.amount == 1 else negatives, "seed_time": src_times}
        else:
            marks |= {"edge_label_index": index.reshape(2, -1), "edge_label": labels, "edge_label_time": src_times}
        times = None if src_times is None or dst_times is None else np.concatenate([src_times, dst_times])
        banned = self._banned(edge_type, targets) if self.rules.exclude_targets else {}
        return Start(seeds, seed, times, banned, count), marks


def _fanouts(view: StoreView, given: Any) -> dict[EdgeType, list[int]]:
    try:
        fanouts = {key: list(given[key] if isinstance(given, Mapping) else given) for key in view.graphs}
        if len({len(hops) for hops in fanouts.values()}) > 1:
            raise ValueError("all types need as many hops")
        if not all(isinstance(n, int | np.integer) and -1 <= n < 2**63 for hops in fanouts.values() for n in hops):
            raise ValueError("each hop needs a count, or -1 for all")
    except (ValueError, TypeError, KeyError) as error:
        raise InvalidInputError(
            f"num_neighbors={given!r:.80} does not suit the edge types {list(view.graphs)}: {error!r}"
        ) from error
    return {key: [int(count) for count in hops] for key, hops in fanouts.items()}


def _is_given(attr: Any, what: str) -> bool:
    if attr is not UNSAID and not isinstance(attr, str | None):
        raise InvalidInputError(f"{what} must be an attribute's name, not {attr!r:.60}")
    return isinstance(attr, str)


def _weight_tables(view: StoreView, attr: Any) -> dict[EdgeType, str]:
    if not _is_given(attr, "weight_attr"):
        return {}
    found = {key: view.table_with(EDGE, graph.name, attr) for key, graph in view.graphs.items()}
    if not any(found.values()):
        raise view.not_found(attr, f"weight_attr={attr!r} names no edge table; the store has {view.snapshot.tables()}")
    return {key: name for key, name in found.items() if name}


class _Times(NamedTuple):
    """The table that limits each node type, edge type and history."""

    nodes: dict[NodeType, str]
    edges: dict[EdgeType, str]
    histories: dict[str, str]


def _time_tables(view: StoreView, attr: Any, is_required: bool) -> _Times:
    """The attribute "time" means each one's own, whatever it is called."""
    if not _is_given(attr, "time_attr"):
        return _Times({}, {}, {})
    nodes = {key: Owner(NODE, view.stored_type(key)) for key in view.num_nodes}
    edges = {key: Owner(EDGE, graph.name) for key, graph in view.graphs.items()}
    histories = {name: Owner(EDGE, name) for name in view.histories}
    called = {owner: view.table_with(*owner, attr) for owner in (*nodes.values(), *edges.values(), *histories.values())}
    named = {owner: name for owner, name in called.items() if name and not view.state.tables[name].meaning.is_no_time}
    found = {}
    if named or attr in ("time", "edge_time"):
        found = time_tables(view.state, list(called), named, f"time_attr={attr!r}")

    def tables_of(owners: dict[Any, Owner]) -> dict[Any, str]:
        return {key: found[owner] for key, owner in owners.items() if owner in found}

    times = _Times(tables_of(nodes), tables_of(edges), tables_of(histories))
    if is_required and not (times.edges if attr == "edge_time" else found):
        message = f"time_attr={attr!r} names no node or edge table; the store has {view.snapshot.tables()}"
        raise view.not_found(attr, message)
    return times
