"""Completing the schema after a change: applying the naming rules, and counting the nodes."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from . import meanings, names, naming
from .meanings import EDGE, ITEM, NODE, NOTHING, UNKNOWN, Meaning
from .records import NodeTypeRecord, TableRecord
from .state import State

Rule = Callable[[str, TableRecord, State], Meaning | None]


@dataclass
class _Mentions:
    """What a state says of one node type."""

    counts: list[int] = field(default_factory=list)
    """Those of its graphs, `x` and id map."""
    tables: list[TableRecord] = field(default_factory=list)
    id_kind: str = "rows"


def _mentions(state: State) -> dict[str, _Mentions]:
    """In the order in which new types are to be listed."""
    found: dict[str, _Mentions] = defaultdict(_Mentions)
    for name, known in state.node_types.items():
        if known.is_given:
            found[name] = _Mentions()
    for table in state.tables.values():
        meaning = table.meaning
        if meaning.per == NODE:
            found[meaning.owner].tables.append(table)
        if meaning.role in (meanings.FEATURES, meanings.ID_MAP):
            found[meaning.owner].counts.append(table.rows)
        if meaning.role == meanings.ID_MAP:
            found[meaning.owner].id_kind = "text" if table.row_shape else "integer"
        for node_type in meaning.ids_of:
            found.setdefault(node_type, _Mentions())
    for graph in sorted(state.graphs.values(), key=lambda graph: graph.meaning.rank):
        for node_type, count in zip(graph.meaning.ends, (graph.num_src, graph.num_dst), strict=False):
            found[node_type].counts.append(count)
    return found


def _recounted(known: NodeTypeRecord, mentions: _Mentions) -> NodeTypeRecord:
    """Without a graph, `x` or id map, its other tables say how many nodes it has."""
    counts = mentions.counts or [table.length for table in mentions.tables]
    is_given = known.is_given and not mentions.counts
    count = max([*counts, known.count]) if is_given or not counts else max(counts)
    newer = dataclasses.replace(known, count=count, id_kind=mentions.id_kind, is_given=is_given)
    return known if newer == known else newer


def with_meanings(state: State, decided: Mapping[str, Meaning]) -> State:
    if not decided:
        return state
    tables = {name: dataclasses.replace(state.tables[name], meaning=meaning) for name, meaning in decided.items()}
    return dataclasses.replace(state, tables={**state.tables, **tables})


def is_list(state: State, name: str) -> bool:
    """Whether it is a table of nodes or pairs, whose items may be taken out."""
    table = state.tables.get(name)
    return table is not None and table.meaning.per == NOTHING and bool(table.meaning.ids_of)


def without_orphans(state: State) -> State:
    """A table whose graph or list is gone has rows for nobody knows what."""
    orphans = {}
    for name, table in state.tables.items():
        meaning = table.meaning
        lacks_graph = meaning.per == EDGE and meaning.owner not in state.graphs
        if lacks_graph or (meaning.per == ITEM and not is_list(state, meaning.owner)):
            orphans[name] = naming.owned(name, table, UNKNOWN, "", is_declared=False)
    return with_meanings(state, orphans)


class _Settler:
    def __init__(self, state: State, before: State, fresh: Collection[str]) -> None:
        self.state = without_orphans(state)
        self._before = before
        self._fresh = fresh
        self._known_types = dict(state.node_types)
        """A type whose tables were all just replaced is unspoken of for a moment, and then goes on as it was."""

    def count_nodes(self) -> None:
        node_types = {}
        for name, mentions in _mentions(self.state).items():
            if name not in self._known_types:
                rank = max((known.rank + 1 for known in self._known_types.values()), default=0)
                self._known_types[name] = NodeTypeRecord(rank, count=0)
            node_types[name] = _recounted(self._known_types[name], mentions)
        self.state = dataclasses.replace(self.state, node_types=node_types)

    def decide_tables(self, rule: Rule) -> None:
        state = self.state
        new_graphs = state.graphs.keys() - self._before.graphs.keys()
        new_types = state.node_types.keys() - self._before.node_types.keys()
        if not (self._fresh or new_graphs or new_types):
            return
        decided = {}
        for name, table in state.tables.items():
            is_open = table.meaning.per == UNKNOWN and not table.meaning.is_declared
            if not is_open or not (name in self._fresh or new_graphs or new_types):
                continue
            meaning = rule(name, table, state)
            if meaning and (name in self._fresh or meaning.owner in (new_graphs if meaning.per == EDGE else new_types)):
                decided[name] = meaning
        if decided:
            self.state = with_meanings(state, decided)
            self.count_nodes()

    def decide_graphs(self) -> None:
        """Typed ones first, then `graph`: any other is measured against the untyped nodes that there are by then."""
        graphs = self.state.graphs
        undecided = [name for name in graphs if name in self._fresh and not graphs[name].meaning.ends]
        for name in sorted(undecided, key=lambda name: (not all(names.ends_in_name(name)), name != names.GRAPH)):
            self.state = self.state.described("graph", name, ends=naming.ends_of(name, graphs[name], self.state))
            self.count_nodes()

    def pair_twins(self) -> None:
        graphs = self.state.graphs
        for name, graph in graphs.items():
            if graph.meaning.reverse and graph.meaning.reverse not in graphs:
                self.state = self.state.described("graph", name, reverse="")
        for name in graphs:
            twin = naming.twin_of(name)
            if twin and twin in graphs and (name in self._fresh or twin in self._fresh):
                self.state = self.state.described("graph", name, reverse=twin).described("graph", twin, reverse=name)


def settled(state: State, before: State, fresh: Collection[str]) -> State:
    """`fresh` names the tables and graphs that were put since `before`. The rules decide for those, and for a table of
    unknown meaning whose owner has only now appeared."""
    settler = _Settler(state, before, fresh)
    settler.count_nodes()
    settler.decide_tables(naming.usual_meaning)  # `x` and its like found their types
    settler.decide_graphs()
    settler.decide_tables(naming.usual_meaning)  # and now those that need a type to be there
    settler.decide_tables(naming.fitting_meaning)
    settler.pair_twins()
    return settler.state
