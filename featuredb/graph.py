"""Graph: degrees, neighbours and multi-hop samples from edges on disk."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import as_flat_ids, as_ids, check_range, whole_number
from ._sizes import Size, parse_size
from .errors import InvalidInputError
from .io.backend import check_io, fits_in_memory
from .io.sampling import Hidden, random_states
from .io.threads import Threads
from .sampling.columns import Column
from .sampling.relation import Frontier, Relation
from .sampling.timing import Owner, Timing, takes_last, time_tables
from .sampling.walk import Route, Start, Subgraph, Walk
from .storage import indexes
from .storage.adjacency import Adjacency
from .storage.meanings import EDGE, NODE
from .storage.records import IndexedTable, blobs_in
from .storage.state import State
from .storage.store import Store
from .storage.times import Clock

_END = object()


@dataclass(frozen=True, eq=False)
class Sample:
    """A sampled subgraph, in PyG's terms. Its arrays are int64."""

    n_id: np.ndarray
    """The seeds as given, then each new node in the order that it was found."""
    edge_index: np.ndarray
    """(2, E): source and destination, as positions in `n_id`; hop by hop, and ascending in destination."""
    e_id: np.ndarray
    """Each edge's id: its position in the input of `put_graph`, or what `add_edges` gave it."""
    num_sampled_nodes: list[int]
    """The seeds, then the new nodes of each hop."""
    num_sampled_edges: list[int]
    batch: np.ndarray | None = None
    """In a disjoint sample, the position of each node's seed."""


class _DrawOptions(NamedTuple):
    """Those of `Graph.sample`, as they were given."""

    replace: bool
    weight: str | None
    disjoint: bool
    time: str | None
    temporal_strategy: str
    time_window: Any


def _reopen(store: Store, name: str, *arguments: Any) -> Graph:
    with store.reopening(f"graph {name!r}"):
        return Graph(store, name, *arguments)


def _seed(seed: int | None) -> int:
    return secrets.randbits(64) if seed is None else whole_number(seed, "seed", None)


def _hops(fanout: Any) -> list[int]:
    hops = as_flat_ids(fanout, "fanout").tolist()
    if min(hops, default=0) < -1:
        raise InvalidInputError(f"a fanout must be a count, or -1 for all, not {min(hops)}")
    return hops


class Graph:
    """A graph as of one commit; get one from `db.graph(name)`. Threads may share it, and it can be pickled."""

    def __init__(self, store: Store, name: str, state: State, io: str = "auto") -> None:
        self._store = store
        self._name = name
        self._record = state.find("graph", name)
        self._io = check_io(io)
        self._state = state.data()
        self._columns: dict[IndexedTable, Column] = {}
        self._time_names: dict[str, list[str]] = {}
        self._adjacency = Adjacency(store.data, name, self._record, "mmap" if io == "auto" else io)

    def __reduce__(self) -> tuple:
        return _reopen, (self._store, self._name, self._state, self._io)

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
        """Without those that were removed."""
        return self._record.num_edges

    @property
    def num_edge_ids(self) -> int:
        """How many ids were ever given to edges. A table of the edges has a row for each."""
        return self._record.num_edge_ids

    @property
    def _nbytes(self) -> int:
        return sum(blob.nbytes for blob in blobs_in(self._record))

    def _on_disk(self) -> Adjacency:
        if not self._adjacency.is_mapped:
            return self._adjacency
        return Adjacency(self._store.data, self._name, self._record, "auto")

    def _nodes(self, ids: Any, what: str = "ids") -> np.ndarray:
        nodes = as_flat_ids(ids, what)
        check_range(nodes, self.num_dst, f"graph {self._name!r}")
        return nodes

    def degree(self, ids: ArrayLike) -> np.ndarray:
        """The number of edges into each of `ids`.

        Raises:
            OutOfRangeError: a node is outside the graph.

        Example:
            degrees = g.degree([0, 1, 2])
        """
        given = as_ids(ids)
        return self._adjacency.degrees(self._nodes(given.reshape(-1))).reshape(given.shape)

    def neighbors(
        self, ids: ArrayLike, fanout: int = -1, seed: int | None = None, exclude_edges: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The edges into each node, as `(indptr, src, e_id)`: those of `ids[i]` are `indptr[i]:indptr[i + 1]`.

        All of them, in input order, or up to `fanout` drawn with `seed` and `exclude_edges` as in `sample`.

        Raises:
            OutOfRangeError: a node is outside the graph.

        Example:
            indptr, src, e_id = g.neighbors([0, 1], fanout=5, seed=7)
        """
        relation = Relation(self._adjacency, hidden=self._excluded(exclude_edges))
        drawn = relation.draw([Frontier(self._nodes(ids))], _hops([fanout])[0], random_states([_seed(seed)]))
        src, _, e_id = drawn.edges(with_dst=False)
        return np.concatenate([[0], np.cumsum(drawn.counts(0))]), src, e_id

    def sample(
        self,
        seeds: ArrayLike,
        fanout: Sequence[int],
        seed: int | None = None,
        exclude_edges: ArrayLike | None = None,
        *,
        replace: bool = False,
        weight: str | None = None,
        disjoint: bool = False,
        time: str | None = None,
        seed_time: Any = None,
        temporal_strategy: str = "uniform",
        time_window: Any = None,
    ) -> Sample:
        """Draw up to `fanout[h]` incoming edges for each node that is new at hop h; -1 takes all.

        The same `seed` gives the same sample. `exclude_edges` lists edge ids to leave out. With `replace`, a node
        that has any edge draws exactly the fanout. `weight` names a table of the edges' weights; zero is never
        drawn. With `disjoint`, each seed has its own copies of the nodes that it finds.

        `time` names a table of the edges' times, such as "graph/time", or of the nodes'; where both have times, both
        apply. The sample is then disjoint, and at every hop holds nothing later than its `seed_time`, or over
        `time_window` earlier. Those are dates and a timedelta, or numbers in the table's unit. Named node times serve
        as the seeds' own by default. `temporal_strategy="last"` takes the latest.

        `seeds` come first in the result's `n_id`.

        Raises:
            OutOfRangeError: a node is outside the graph.
            InvalidInputError: the graph is bipartite, or the times or weights do not fit it.

        Example:
            sample = g.sample([3, 5], [10, 10], time="graph/time", seed_time=[1700, 1850], temporal_strategy="last")
        """
        options = _DrawOptions(replace, weight, disjoint, time, temporal_strategy, time_window)
        walk = self._walk(self._adjacency, fanout, exclude_edges, options)
        return _as_sample(walk.one(self._start(walk, seeds, _seed(seed), time, seed_time)))

    def sample_many(
        self,
        seed_batches: Iterable[ArrayLike],
        fanout: Sequence[int],
        seed: int | None = None,
        exclude_edges: ArrayLike | None = None,
        *,
        memory: Size = "256MiB",
        threads: int | None = None,
        replace: bool = False,
        weight: str | None = None,
        disjoint: bool = False,
        time: str | None = None,
        seed_time: Iterable[Any] | None = None,
        temporal_strategy: str = "uniform",
        time_window: Any = None,
    ) -> Iterator[Sample]:
        """The i-th is `sample(seed_batches[i], fanout, seed + i, ...)`; `seed_time` has an item for each batch.

        From disk, as many batches as `memory` holds go hop by hop together, and share their reads. With `io="auto"`
        it reads from disk if the graph is over half of the memory that the process may use. It uses at most
        `threads` cores.

        `exclude_edges`, `replace`, `weight`, `disjoint`, `time`, `temporal_strategy` and `time_window` are as for
        `sample`, and so are the errors.

        Example:
            for sample in g.sample_many([[0, 1], [2, 3]], [10, 10], seed=7):
                step(x[sample.n_id])
        """
        first_seed = _seed(seed)
        memory_bytes = parse_size(memory, "memory", self._nbytes)
        adjacency = self._on_disk() if self._io == "auto" and not fits_in_memory(self._nbytes) else self._adjacency
        options = _DrawOptions(replace, weight, disjoint, time, temporal_strategy, time_window)
        walk = self._walk(adjacency, fanout, exclude_edges, options)
        if not isinstance(seed_batches, Iterable) or not isinstance(seed_time, Iterable | None):
            raise InvalidInputError("seed_batches, and seed_time if it is given, must have an item for each batch")

        def starts() -> Iterator[Start]:
            times = itertools.repeat(None) if seed_time is None else iter(seed_time)
            for at, seeds in enumerate(seed_batches):
                batch_time = next(times, _END)
                if batch_time is _END:
                    raise InvalidInputError(f"seed_time has no item for batch {at}")
                yield self._start(walk, seeds, first_seed + at, time, batch_time)

        return map(_as_sample, walk.many(starts(), memory_bytes, Threads(threads)))

    def _excluded(self, exclude_edges: Any) -> Hidden:
        if exclude_edges is None:
            return Hidden()
        excluded = as_flat_ids(exclude_edges, "exclude_edges")
        check_range(excluded, self.num_edge_ids, f"the edges of graph {self._name!r}")
        return Hidden(np.sort(excluded))

    def _column(self, key: IndexedTable) -> Column:
        if key not in self._columns:
            with self._store.reopening(f"table {key.name!r}"):
                self._columns[key] = Column(self._store.data, key, self._state.tables[key.name], self._io)
        return self._columns[key]

    def _weights(self, name: Any) -> Column:
        return self._column(indexes.column_of(self._name, self._record, self._state.tables, name, "weight"))

    def _timing(self, names: Sequence[str], clock: Clock, last: bool, window: float | None) -> Timing:
        keys = indexes.time_columns(self._name, self._record, self._state.tables, names)
        return Timing(keys, tuple(map(self._column, keys)), clock, last, window)

    def _times_with(self, time: Any) -> list[str]:
        """The tables that limit a sample whose `time` is that one."""
        if not isinstance(time, str) or time not in self._time_names:
            key = indexes.column_of(self._name, self._record, self._state.tables, time, "time")
            edges = Owner(EDGE, self._name)
            sources = Owner(NODE, self._record.meaning.source_type)
            named = {sources if key.of_nodes else edges: time}
            self._time_names[time] = list(time_tables(self._state, [edges, sources], named, f"time={time!r}").values())
        return self._time_names[time]

    def _walk(self, adjacency: Adjacency, fanout: Any, exclude_edges: Any, options: _DrawOptions) -> Walk:
        if self._record.bipartite and self.num_src != self.num_dst:
            raise InvalidInputError(f"graph {self._name!r} is bipartite; draw one hop with neighbors(ids, fanout=...)")
        last = takes_last(options.temporal_strategy, options.time_window, options.time is not None, "time")
        timing = None
        if options.time is not None:
            names = self._times_with(options.time)
            clock = Clock.of({name: self._state.tables[name] for name in names})
            timing = self._timing(names, clock, last, clock.window(options.time_window))
        weights = None if options.weight is None else self._weights(options.weight)
        route = Route(Relation(adjacency, weights, timing, self._excluded(exclude_edges)), None, None, _hops(fanout))
        return Walk({None: self.num_dst}, {None: route}, bool(options.replace), bool(options.disjoint or timing))

    def _start(self, walk: Walk, seeds: Any, seed: int, time: str | None, seed_time: Any) -> Start:
        ids = self._nodes(seeds, "seeds")
        timing = walk.routes[None].relation.timing
        times = None
        if seed_time is not None:
            if timing is None:
                raise InvalidInputError("seed_time needs time, the name of a table of times")
            times = timing.clock.seed_times(seed_time, len(ids), "seed_time").copy()
        elif timing is not None:
            named = next(column for column in timing.columns if column.key.name == time)
            if not named.key.of_nodes:
                raise InvalidInputError(f"time={time!r} has the edges' times, so it needs seed_time")
            times = named.times_by(timing.clock, ids)
        return Start({None: ids.copy()}, seed, times)


def _as_sample(subgraph: Subgraph) -> Sample:
    arrays = {name: array for (_, name), array in subgraph.arrays().items()}
    counts = subgraph.node_counts[None], subgraph.edge_counts[None]
    return Sample(arrays["n_id"], arrays["edge_index"], arrays["e_id"], *counts, arrays.get("batch"))
