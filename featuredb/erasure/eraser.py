"""One erasure, from its first check to its last plan."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import schema
from .._arrays import among, as_flat_ids, check_range
from ..errors import InvalidInputError
from ..plan.analysis import changed_origins
from ..plan.trace import Trace
from ..storage import edits, history, meanings, names, settling, tables
from ..storage.meanings import EDGE, ITEM, NODE, NOTHING, Meaning
from ..storage.records import GraphRecord, IndexedTable, PlanRecord, TableRecord
from ..storage.rows import Rows
from ..storage.state import State
from ..storage.writing import Staging
from . import edges, guards, rewriting

_STEP_ROWS = 1 << 20
MOST_PATCHED_ROWS = 1 << 18


@dataclass(frozen=True)
class Erasure:
    """What `erase_nodes` did."""

    rows: dict[str, int] = field(default_factory=dict)
    """How many rows it blanked in each table."""
    edges: dict[str, int] = field(default_factory=dict)
    """How many edges it removed from each graph."""
    lists: list[str] = field(default_factory=list)
    """The tables of node ids that it took them out of, and those whose rows go with these."""
    plans: list[str] = field(default_factory=list)
    """Those that it dropped."""
    unreached: list[str] = field(default_factory=list)
    """A sentence for each place that may still hold their data."""
    tables: list[str] = field(default_factory=list)
    """The derived tables that it dropped."""
    tags: list[str] = field(default_factory=list)
    """Those that it dropped."""


class _Eraser:
    def __init__(self, staging: Staging, state: State, node_type: str, ids: np.ndarray) -> None:
        self._staging = staging
        self._folder = staging.folder
        self._before = state
        self._type = node_type
        self._ids = ids
        self.state = state
        self.done = Erasure()
        self.beyond_reach: list[str] = []
        self._blanked: dict[str, np.ndarray] = {}
        """The rows that were theirs, by table, whether or not the table still reaches so far."""
        self._rewritten: set[str] = set()
        """The tables in which those were too many to list."""

    def _replace(self, name: str, table: TableRecord) -> None:
        path = self._before.tables[name].segments[0].blob.path
        if path:
            note = f"{path}, which is attached as table {name!r}, is never changed"
            if note not in self.beyond_reach:
                self.beyond_reach.append(note)
        self.state = self.state.changed("table", name, table)

    def _note_rows(self, name: str, ids: np.ndarray) -> None:
        earlier = self._blanked.get(name, ids[:0])
        self._blanked[name] = np.union1d(earlier, ids)
        count = np.count_nonzero(ids[~among(ids, earlier)] < self.state.tables[name].length)
        if count:
            self.done.rows[name] = self.done.rows.get(name, 0) + int(count)

    def _blank(self, name: str, ids: np.ndarray) -> None:
        table = self.state.tables[name]
        self._note_rows(name, ids)
        reached = ids[ids < table.length]
        if len(reached) and table.nbytes:
            self._replace(name, rewriting.blanked(self._staging, name, table, reached))

    def settle_copies(self, copies: str | None) -> None:
        """Raises unless it is known what to do with every table, graph and tag."""
        derived = guards.derived_holders(self.state, self._type, self._ids)
        tags = guards.tag_holders(self._folder, self.state, self._type, self._ids)
        if copies == "drop":
            for name in derived:
                self.state = self.state.changed("table", name, None)
            for name in tags:
                self.state = self.state.changed("tag", name, None)
            self.state = settling.without_orphans(self.state)
            self.done.tables.extend(derived)
            self.done.tags.extend(tags)
        guards.refuse_unknown(self.state)
        if copies == "keep":
            self.done.unreached.extend(f"table {name!r} keeps what its other rows took from them" for name in derived)
            self.done.unreached.extend(f"tag {name!r} keeps them as they were, until drop_tag and gc" for name in tags)
        elif copies is None and (derived or tags):
            holders = [f"the derived tables {guards.listed(derived)}"] if derived else []
            if tags:
                holders.append(f"the tags {guards.listed(tags)}")
            raise InvalidInputError(
                f"nothing was erased, since {' and '.join(holders)} hold the nodes too; pass "
                'copies="drop" to drop those, or copies="keep" to leave the nodes in them'
            )

    def from_id_map(self) -> None:
        """Before the map's own rows are blanked. Blank ids would break its order, so that is listed from now on."""
        name = schema.with_role(self.state, meanings.ID_MAP, self._type)
        if name is None:
            return
        id_map = self.state.tables[name]
        long_ids = schema.with_role(self.state, meanings.LONG_ID_MAP, self._type)
        if long_ids:
            rows = self._ids[self._ids < id_map.rows]
            cells = np.empty((len(rows), *id_map.row_shape), np.uint8)
            Rows(self._folder, name, id_map, "auto").gather(rows, cells)
            _, long_rows = names.long_rows(cells)
            self._blank(long_ids, np.sort(long_rows))
        if schema.with_role(self.state, meanings.ID_ORDER, self._type) is None and self._ids[0] < id_map.rows:
            every = (np.arange(at, min(at + _STEP_ROWS, id_map.rows)) for at in range(0, id_map.rows, _STEP_ROWS))
            order = names.table_name(self._type, names.ORDER)
            table = tables.put(self._staging, order, (rows[~among(rows, self._ids)] for rows in every))
            meaning = Meaning(NOTHING, self._type, ids_of=(self._type,), role=meanings.ID_ORDER, is_imported=True)
            self.state = self.state.changed("table", order, dataclasses.replace(table, meaning=meaning))
            self.done.lists.append(order)

    def from_node_tables(self) -> None:
        for name in sorted(schema.tables_per(self.state, NODE, self._type)):
            self._blank(name, self._ids)

    def from_ids(self, name: str) -> None:
        """A list loses the items that name the nodes. Where rows must stay in their places, those values become -1."""
        table = self.state.tables[name]
        if table.meaning.per in (NODE, EDGE) and self._type in table.meaning.ids_of:
            newer, rows = rewriting.without_names(self._staging, name, table, self._type, self._ids)
            if len(rows):
                self._replace(name, newer)
                self._note_rows(name, rows)
        elif table.meaning.per == NOTHING:
            self._from_list({name: table} | schema.tables_per(self.state, ITEM, name))

    def _from_list(self, group: dict[str, TableRecord]) -> None:
        found = [
            rewriting.items_naming(self._folder, name, table, self._type, self._ids)
            for name, table in group.items()
            if self._type in table.meaning.ids_of
        ]
        if any(map(len, found)):
            positions = np.unique(np.concatenate(found))
            for name, table in group.items():
                self._replace(name, rewriting.without_items(self._staging, name, table, positions))
                self.done.lists.append(name)

    def from_graph(self, name: str, graph: GraphRecord) -> None:
        if self._type not in graph.meaning.ends:
            return
        folder = self._folder
        marker = edges.touching(graph, {self._type: self._ids})
        live = edges.Parked(folder, edges.live_and_marked(folder, graph, graph.levels, marker))
        removed = (chunk for level in graph.removed for chunk in edges.marked_in(folder, graph, level, marker))
        ranges = edges.by_range(folder, graph.num_edge_ids, itertools.chain(live.as_edges(), removed))
        touching_ids = edges.Parked(folder, (first + np.flatnonzero(is_there) for first, is_there in ranges))
        if touching_ids.count:
            newer = edits.without(self._staging, name, graph, live.as_edges, live.count)
            self.state = self.state.changed("graph", name, dataclasses.replace(newer, holds_erased=True))
            self.done.edges[name] = live.count
        self._from_edge_tables(name, graph, touching_ids)

    def _from_edge_tables(self, graph_name: str, graph: GraphRecord, touching_ids: edges.Parked) -> None:
        folder = self._folder
        per_edge = schema.tables_per(self.state, EDGE, graph_name)
        edge_tables = {name: table for name, table in per_edge.items() if table.nbytes}
        # Nothing says which nodes these edges joined, and no sample reads their rows, so they are blanked too.
        untraceable = edges.Parked(folder, edges.compacted_away(folder, graph) if edge_tables else ())
        for name, table in sorted(edge_tables.items()):
            self._blank_edges(name, touching_ids)
            reached = (e_id[e_id < table.rows] for e_id in untraceable)
            self._blank_edges(name, (rewriting.not_blank(folder, name, table, e_id) for e_id in reached))

    def _blank_edges(self, name: str, e_id: Iterable[np.ndarray]) -> None:
        table = self.state.tables[name]
        reached = edges.Parked(self._folder, (part[part < table.rows] for part in e_id))
        if reached.count > MOST_PATCHED_ROWS:
            self._replace(name, rewriting.blanked_in_bulk(self._staging, name, table, reached))
            self._rewritten.add(name)
            self.done.rows[name] = self.done.rows.get(name, 0) + reached.count
        elif reached.count:
            self._blank(name, np.concatenate(list(reached)))

    def _lineage(self, name: str, known: int) -> int:
        """What an index or a plan that knew the table by the lineage `known` is to note now. It has none of the rows
        that were blanked, so it stays current if it was."""
        is_fresh = name in self.done.rows and self._before.tables[name].lineage == known
        return self.state.tables[name].lineage if is_fresh else known

    def keep_index(self, name: str, graph: GraphRecord) -> None:
        """An index stays current, since the rows that were blanked are those of edges that the graph no longer has."""

        def kept(column: IndexedTable | None) -> IndexedTable | None:
            if column is None or column.name not in self.state.tables:
                return column
            meaning = self.state.tables[column.name].meaning
            if meaning.ids_of or not (meaning.is_per(EDGE, name) or meaning.is_per(NODE, graph.meaning.ends[0])):
                return column
            return dataclasses.replace(column, lineage=self._lineage(column.name, column.lineage))

        index = graph.index
        if index:
            index = dataclasses.replace(
                index, time=kept(index.time), source_time=kept(index.source_time), weight=kept(index.weight)
            )
            graph = dataclasses.replace(graph, index=index)
            self.state = self.state.changed("graph", name, graph)

    def _may_hold_type(self, name: str) -> bool:
        """Whether a table or a graph that a plan was made from may have had their data."""
        if name not in self._before.tables and name not in self._before.graphs:
            return True
        return self._type in schema.node_types_in(self._before, name)

    def _plan_holds(self, plan: PlanRecord) -> bool:
        trace = plan.trace
        origins = [origin.name for origin in trace.origins]
        # A payload is opaque, so only what the plan says that it was made from can clear it.
        made_from = [*origins, *(table.name for table in trace.tables)]
        if trace.payloads.nbytes and (not origins or any(map(self._may_hold_type, made_from))):
            return True
        if any(map(self._may_hold_type, changed_origins(self.state, trace.origins))):
            return True  # its ids may tell who their neighbours were, and it can never be replayed
        opened = Trace(self._folder, trace, "auto")
        for number, (traced, laid) in enumerate(zip(trace.tables, plan.tables, strict=True)):
            table = self.state.tables.get(traced.name)
            if table is None or traced.name in self.done.lists or traced.name in self._rewritten:
                return True
            if table.meaning.axis and traced.name in self._blanked:
                return True
            if self._before.tables[traced.name].lineage != laid.lineage and self._may_hold_type(traced.name):
                return True  # its copies are of rows that the table no longer has
            rows = self._blanked.get(traced.name, self._ids[:0])
            if len(rows) and any(among(asked, rows).any() for asked in opened.every_id(number, _STEP_ROWS)):
                return True
        return False

    def from_plan(self, name: str, plan: PlanRecord) -> None:
        if self._plan_holds(plan):
            self.state = self.state.changed("plan", name, None)
            self.done.plans.append(name)
            return
        pairs = zip(plan.trace.tables, plan.tables, strict=True)
        layouts = tuple(
            dataclasses.replace(laid, lineage=self._lineage(traced.name, laid.lineage)) for traced, laid in pairs
        )
        self.state = self.state.changed("plan", name, dataclasses.replace(plan, tables=layouts))


def with_erased(staging: Staging, state: State, node_type: str, ids: np.ndarray) -> State:
    """The schema's own note of them."""
    known = state.node_types[node_type]
    erased = tables.put(staging, "of erased nodes", np.union1d(schema.erased_nodes(staging.folder, known), ids))
    known = dataclasses.replace(known, erased=erased, survivors=None, survivors_among=0)
    return state.changed("node_type", node_type, known)


def erase_nodes(staging: Staging, state: State, ids: Any, node_type: Any, copies: Any) -> tuple[State, Erasure]:
    if node_type is not None and (not isinstance(node_type, str) or not node_type):
        raise InvalidInputError(f"node_type must be a type's name or None, not {node_type!r}")
    if not (copies is None or (isinstance(copies, str) and copies in ("drop", "keep"))):
        raise InvalidInputError(f'copies must be "drop" or "keep", not {copies!r:.60}')
    count = schema.find_node_type(state, node_type).count
    nodes = as_flat_ids(ids)
    check_range(nodes, count, f"the nodes of the type {node_type!r}" if node_type else "the nodes")
    nodes = np.unique(nodes)
    if not len(nodes):
        return state, Erasure()
    eraser = _Eraser(staging, state, node_type or "", nodes)
    eraser.settle_copies(copies)
    eraser.from_id_map()
    eraser.from_node_tables()
    for name, graph in sorted(state.graphs.items()):
        eraser.from_graph(name, graph)
    for name in sorted(eraser.state.tables.keys() & state.tables.keys()):
        eraser.from_ids(name)
    for name, graph in eraser.state.graphs.items():
        eraser.keep_index(name, graph)
    for name, plan in sorted(state.plans.items()):
        eraser.from_plan(name, plan)
    for note in eraser.beyond_reach:
        warnings.warn(f"erase_nodes: {note}", stacklevel=3)
    eraser.done.unreached.extend(eraser.beyond_reach)
    state = with_erased(staging, eraser.state, node_type or "", nodes)
    return history.with_erasure(state, node_type or "", int(nodes[0])), eraser.done
