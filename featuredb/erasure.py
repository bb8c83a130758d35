"""Erasing nodes: from their tables, graphs, splits, id map and plans."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._arrays import among, as_flat_ids, check_range
from .errors import InvalidInputError, NotFoundError
from .plan.analysis import changed_origins
from .plan.trace import Trace
from .storage import edits, tables
from .storage.levels import Chunk
from .storage.names import IDS, LINKS, LONG_IDS, NOT_BY_NODE, ORDER, SPLITS, long_rows, node_types, owner_of, table_name
from .storage.records import IMPORTED, GraphRecord, PlanRecord, TableRecord, TagRecord
from .storage.rows import Rows
from .storage.state import State
from .storage.writing import Staging

_STEP_ROWS = 1 << 20


@dataclass(frozen=True)
class Erasure:
    """What `erase_nodes` did."""

    rows: dict[str, int] = field(default_factory=dict)
    """How many rows it zeroed in each table."""
    edges: dict[str, int] = field(default_factory=dict)
    """How many edges it removed from each graph."""
    lists: list[str] = field(default_factory=list)
    """The splits and the id map's order, where it took the nodes out."""
    plans: list[str] = field(default_factory=list)
    """Those that it dropped."""
    unreached: list[str] = field(default_factory=list)
    """A sentence for each place that may still hold their data."""
    guesses: list[str] = field(default_factory=list)
    """A sentence for each table that it zeroed rows in, though it has not just one for each node."""


def _node_count(state: State | TagRecord, node_type: str) -> int | None:
    """None if it has nothing of that type."""
    counts = [
        count
        for name, graph in state.graphs.items()
        for own, count in zip(node_types(name), (graph.num_src, graph.num_dst), strict=True)
        if own == node_type
    ]
    owned = {name: table.rows for name, table in state.tables.items() if owner_of(name) == node_type}
    counts += [owned[name] for leaf in ("x", IDS) if (name := table_name(node_type, leaf)) in owned]
    return max(counts or owned.values(), default=None)


class _Eraser:
    def __init__(self, staging: Staging, state: State, ids: Any, node_type: Any) -> None:
        if node_type is not None and (not isinstance(node_type, str) or not node_type):
            raise InvalidInputError(f"node_type must be a type's name or None, not {node_type!r}")
        self._staging, self._before, self._type = staging, state, node_type or ""
        self.state, self.done = state, Erasure()
        count = None if self._type in state.graphs else _node_count(state, self._type)
        if count is None:
            types = {*map(owner_of, state.tables), *(own for name in state.graphs for own in node_types(name))}
            known = [own or None for own in sorted(types - state.graphs.keys())]
            raise NotFoundError(f"the store has no nodes of the type {node_type!r}; node_type may be one of {known}")
        nodes = f"the nodes of the type {node_type!r}" if node_type else "the nodes"
        check_range(ids := as_flat_ids(ids), count, nodes)
        self.ids, self._count = np.unique(ids), count
        self._zeroed: dict[str, np.ndarray] = {}

    def _zero(self, name: str, ids: np.ndarray) -> None:
        table = self.state.tables[name]
        self._zeroed[name] = ids  # a stale plan may have copied rows that the table no longer has
        if len(ids := ids[ids < table.rows]):
            zeros = np.broadcast_to(np.zeros((), table.numpy_dtype), (len(ids), *table.row_shape))
            newer = dataclasses.replace(tables.update(self._staging, name, table, ids, zeros), holds_erased=True)
            self.state, self.done.rows[name] = self.state.changed("table", name, newer), len(ids)
            self._note_attached(name, table)

    def _note_attached(self, name: str, table: TableRecord) -> None:
        if path := table.segments[0].blob.path:
            self.done.unreached.append(f"{path}, which is attached as table {name!r}, is never changed")

    def _scan(self, name: str) -> Iterator[np.ndarray]:
        table = self._before.tables[name]
        return (data.view(table.numpy_dtype) for data in Rows(self._staging.folder, name, table, "auto").scan())

    def _holds(self, chunks: Iterable[np.ndarray]) -> bool:
        return any(among(chunk.astype(np.int64), self.ids).any() for chunk in chunks)

    def _list_without(self, name: str, chunks: Iterable[np.ndarray], like: TableRecord) -> None:
        kept = (chunk[~among(chunk.astype(np.int64), self.ids)].reshape(-1, *like.row_shape) for chunk in chunks)
        table = tables.put(self._staging, name, kept, like.codec_name)
        table = dataclasses.replace(table, lineage=table.lineage | like.lineage & IMPORTED)
        self.state = self.state.changed("table", name, table)
        self.done.lists.append(name)

    def from_tables(self, named: Any) -> None:
        owned = {name: table for name, table in self._before.tables.items() if owner_of(name) == self._type}
        chosen = None if named is None else {named} if isinstance(named, str) else set(named)
        for name in chosen or ():
            owned[name] = self._before.find("table", name)
        for name, table in sorted(owned.items()):
            leaf, is_list = name.rpartition("/")[2], table.numpy_dtype.kind in "iu" and table.row_shape in ((), (1,))
            if chosen and name in chosen:
                self._zero(name, self.ids)
            elif leaf in (*SPLITS, ORDER) and is_list:
                if self._holds(self._scan(name)):
                    self._list_without(name, self._scan(name), table)
                    self._note_attached(name, table)
            elif leaf == IDS or (chosen is None and self._is_by_node(name, leaf, table)):
                self._zero(name, self.ids)
        ids, order = (table_name(self._type, leaf) for leaf in (IDS, ORDER))
        if (long := table_name(self._type, LONG_IDS)) in owned and ids in owned:
            rows = self.ids[self.ids < owned[ids].rows]
            cells = np.empty((len(rows), *owned[ids].row_shape), np.uint8)
            Rows(self._staging.folder, ids, owned[ids], "auto").gather(rows, cells)
            self._zero(long, long_rows(cells)[1])
        for name in (name for name in self._before.tables if owner_of(name) == LINKS != self._type):
            self.done.unreached.append(f"table {name!r}, of a published split of links, may name them")
        if ids in self.done.rows and order not in owned:  # zeros would break the ids' own order
            count = owned[ids].rows
            every = (np.arange(at, min(at + _STEP_ROWS, count)) for at in range(0, count, _STEP_ROWS))
            self._list_without(order, every, dataclasses.replace(owned[ids], row_shape=()))

    def _is_by_node(self, name: str, leaf: str, table: TableRecord) -> bool:
        """In a graph that grows, a table such as the embeddings may lag behind the nodes."""
        if (leaf in NOT_BY_NODE and leaf not in SPLITS) or not table.nbytes:
            return False
        if leaf in ("x", "y") or table.rows == self._count:
            return True
        lags = self._count // 2 < table.rows < self._count
        sizes = f"table {name!r} has {table.rows:,} rows for {self._count:,} nodes"
        fate = "was taken to be theirs" if lags else "was left alone"
        notes = self.done.guesses if lags else self.done.unreached
        notes.append(f"{sizes}, and {fate}; tables= names those that are indexed by node")
        return lags

    def from_graph(self, name: str, graph: GraphRecord) -> None:
        ends = [at for at, own in zip(("src", "dst"), node_types(name), strict=True) if own == self._type]
        if len(ends) == 2 and graph.num_src != graph.num_dst:
            self.done.unreached.append(f"graph {name!r} is bipartite, and its name does not say which side they are on")
            return
        if not ends:
            return

        def touches(chunk: Chunk) -> np.ndarray:
            return np.logical_or.reduce([among(getattr(chunk, end), self.ids) for end in ends])

        staging = self._staging
        stored, gone = (edits.edges_where(staging.folder, graph, own, touches) for own in (graph.levels, graph.removed))
        owned = sorted(table for table in self._before.tables if owner_of(table) == name)
        if owned and graph.removed_ids > max(graph.erased_ids, sum(map(graph.edges_in, graph.removed))):
            self.done.unreached.append(
                f"edges that were removed from graph {name!r} and compacted away keep their rows in "
                f"{', '.join(map(repr, owned))}, though nothing says whose they were"
            )
        if not len(stored.e_id):
            return
        live = stored.at(~among(stored.e_id, np.sort(gone.e_id)))
        graph, self.done.edges[name] = edits.without(staging, name, graph, live), len(live.e_id)
        graph = dataclasses.replace(graph, erased_ids=graph.erased_ids + len(live.e_id), holds_erased=True)
        self.state = self.state.changed("graph", name, graph)
        for table in owned:
            self._zero(table, np.sort(stored.e_id))

    def _lineage(self, name: str, known: int) -> int:
        """For what was made from a table, and has none of the rows that were zeroed."""
        is_fresh = name in self.done.rows and self._before.tables[name].lineage == known
        return self.state.tables[name].lineage if is_fresh else known

    def keep_index(self, name: str, graph: GraphRecord) -> None:
        if (index := graph.index) is None:
            return
        columns: dict[str, Any] = {}
        for what, column in (("time", index.time), ("weight", index.weight)):
            of_own_edges = column and owner_of(column.name) == name
            if column and (of_own_edges or (column.of_nodes and self._is_source_of(name, graph, column.name))):
                columns[what] = dataclasses.replace(column, lineage=self._lineage(column.name, column.lineage))
        graph = dataclasses.replace(graph, index=dataclasses.replace(index, **columns))
        self.state = self.state.changed("graph", name, graph)

    def _is_source_of(self, name: str, graph: GraphRecord, table: str) -> bool:
        src, dst = node_types(name)
        return src == self._type == owner_of(table) and (src != dst or graph.num_src == graph.num_dst)

    def _plan_holds(self, plan: PlanRecord) -> bool:
        outdated = changed_origins(self._before, plan.trace.origins)
        if any(self._type in node_types(name) for name in outdated if name not in self._before.tables):
            return True  # its edge ids are another graph's, and it can never be replayed
        trace, is_by_node = Trace(self._staging.folder, plan.trace, "auto"), False
        for number, table in enumerate(plan.trace.tables):
            if table.name in self.done.lists:
                return True
            is_by_node |= (is_own := owner_of(table.name) == self._type)
            is_gone = table.name not in self._before.tables
            if is_gone and owner_of(table.name) in self.done.edges:
                return True
            ids = self._zeroed.get(table.name, self.ids if is_own and is_gone else self.ids[:0])
            if len(ids) and any(among(asked, ids).any() for asked in trace.every_id(number, _STEP_ROWS)):
                return True
        # Its payloads may name them, unless it would have asked for their rows.
        return not is_by_node and any(origin.name in self.done.edges for origin in plan.trace.origins)

    def from_plan(self, name: str, plan: PlanRecord) -> None:
        if self._plan_holds(plan):
            self.state = self.state.changed("plan", name, None)
            self.done.plans.append(name)
            return
        pairs = zip(plan.trace.tables, plan.tables, strict=True)
        laid = tuple(dataclasses.replace(own, lineage=self._lineage(table.name, own.lineage)) for table, own in pairs)
        self.state = self.state.changed("plan", name, dataclasses.replace(plan, tables=laid))

    def note_tag(self, name: str, tag: TagRecord) -> None:
        if (_node_count(tag, self._type) or 0) > self.ids[0]:
            self.done.unreached.append(f"tag {name!r} keeps them as they were, until drop_tag and gc")


def erase_nodes(staging: Staging, state: State, ids: Any, node_type: Any, named: Any) -> tuple[State, Erasure]:
    eraser = _Eraser(staging, state, ids, node_type)
    if len(eraser.ids):
        eraser.from_tables(named)
        for name, graph in sorted(state.graphs.items()):
            eraser.from_graph(name, graph)
        for name, graph in eraser.state.graphs.items():
            eraser.keep_index(name, graph)
        for name, plan in sorted(state.plans.items()):
            eraser.from_plan(name, plan)
        for name, tag in sorted(state.tags.items()):
            eraser.note_tag(name, tag)
    return eraser.state, eraser.done
