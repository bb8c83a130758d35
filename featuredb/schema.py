"""What each table and graph of a commit means. Nothing above this reads meaning from a name or a row count."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .errors import NotFoundError
from .storage import meanings, names
from .storage.meanings import EDGE, ITEM, NODE, NOTHING, UNKNOWN, Derivation, Ingredient, Meaning, Propagation
from .storage.records import NodeTypeRecord, TableRecord
from .storage.rows import Rows
from .storage.state import State
from .storage.store import Store

UNTYPED = "nodes"
"""What `of=` calls the nodes that have no type."""
_LISTED_HEADINGS = 6


def tables_per(state: State, per: str, owner: str) -> dict[str, TableRecord]:
    """Those with a row for each node of a type, each edge of a graph, or each item of a list."""
    return {name: table for name, table in state.tables.items() if table.meaning.is_per(per, owner)}


def with_role(state: State, role: str, owner: str) -> str | None:
    """The table that has this role for a node type or a graph; the one with the shortest name, if several have."""
    found = [name for name, table in state.tables.items() if (table.meaning.role, table.meaning.owner) == (role, owner)]
    return min(found, key=lambda name: (len(name), name), default=None)


def task_lists(state: State) -> dict[str, dict[str, str]]:
    """For each task, the table of each split's seeds."""
    tasks: dict[str, dict[str, str]] = {}
    for name, table in sorted(state.tables.items()):
        if table.meaning.role == meanings.TASK:
            task, _, split = table.meaning.attribute.partition("/")
            tasks.setdefault(task, {})[split] = name
    return tasks


def attribute_of(name: str, table: TableRecord) -> str:
    """What a batch calls the table: its name, without its owner's in front."""
    return table.meaning.attribute or name.removeprefix(f"{table.meaning.owner}/").replace("/", "_")


def of_in_words(meaning: Meaning) -> str | None:
    """As `of=` would say it."""
    words = {NODE: meaning.owner or UNTYPED, EDGE: meaning.owner, ITEM: meaning.owner, NOTHING: "nothing"}
    return words.get(meaning.per)


def how_to_declare(name: str) -> str:
    return (
        f"say what it has a row for with tx.declare({name!r}, of=...), which takes a node type, a graph, "
        f'"{UNTYPED}" or "nothing"; or, if its values are node ids, ids_of=...'
    )


def find_node_type(state: State, node_type: Any) -> NodeTypeRecord:
    """None, like "", is the nodes without a type."""
    key = "" if node_type is None else node_type
    if not isinstance(key, str) or key not in state.node_types:
        known = [name or None for name in ranked_node_types(state)]
        raise NotFoundError(f"the store has no nodes of the type {node_type or None!r}; its node types are {known}")
    return state.node_types[key]


def ranked_node_types(state: State) -> list[str]:
    return sorted(state.node_types, key=lambda name: state.node_types[name].rank)


def erased_nodes(folder: Path, known: NodeTypeRecord) -> np.ndarray:
    """Ascending."""
    if known.erased:
        ids = np.empty(known.erased.rows, np.int64)
        Rows(folder, "of erased nodes", known.erased, "auto").read(0, len(ids), ids)
    elif known.survivors:
        is_erased = np.ones(known.survivors_among, bool)
        for data in Rows(folder, names.ORDER, known.survivors, "auto").scan():
            rows = data.view(known.survivors.numpy_dtype)
            is_erased[rows[(rows >= 0) & (rows < len(is_erased))]] = False
        ids = np.flatnonzero(is_erased)
    else:
        return np.empty(0, np.int64)
    return ids[ids < known.count]


def _ingredient(state: State, name: str) -> Ingredient | None:
    if name in state.tables:
        return Ingredient(name, state.tables[name].lineage, state.tables[name].rows)
    return Ingredient(name, state.graphs[name].lineage, 0) if name in state.graphs else None


def node_types_in(state: State, name: str) -> Iterable[str]:
    """Those whose data a table or a graph may hold."""
    if name in state.graphs:
        return state.graphs[name].meaning.ends or state.node_types
    meaning = state.tables[name].meaning
    if meaning.per in (EDGE, ITEM) and meaning.owner != name:
        return [*node_types_in(state, meaning.owner), *meaning.ids_of]
    if meaning.per == NODE:
        return [meaning.owner, *meaning.ids_of]
    return meaning.ids_of if meaning.per == NOTHING else state.node_types


def derivation(state: State, name: str, sources: Iterable[str]) -> Derivation:
    """Of the table `name`, made just now of those tables and graphs. They may include its own earlier rows."""
    ingredients: dict[Ingredient, None] = {}
    reach: dict[str, int] = {}
    for source in sources:
        ingredient = _ingredient(state, source)
        if ingredient is None:
            raise NotFoundError(f"the store has no table or graph {source!r} for {name!r} to be derived from")
        earlier = state.tables[source].meaning.derivation if source in state.tables else None
        counts = [(node_type, state.node_types[node_type].count) for node_type in node_types_in(state, source)]
        if earlier:
            counts += earlier.reach.items()
        for node_type, count in counts:
            reach[node_type] = max(reach.get(node_type, 0), count)
        if source != name:
            ingredients[ingredient] = None
        elif earlier:
            ingredients |= dict.fromkeys(earlier.sources)
    return Derivation(tuple(ingredients), reach)


def outdated_by(state: State, name: str) -> list[str]:
    """The tables and graphs that have changed since the table was derived from them, however indirectly."""
    changed = []
    seen = {name}
    waiting = [name]
    while waiting:
        made = state.tables[waiting.pop()].meaning.derivation
        if made is None:
            continue
        for source in made.sources:
            if _ingredient(state, source.name) != source:
                changed.append(source.name)
            elif source.name in state.tables and source.name not in seen:
                seen.add(source.name)
                waiting.append(source.name)
    return list(dict.fromkeys(changed))


@dataclass(frozen=True)
class TableSchema:
    """What a table means, in the words that `tx.declare` takes."""

    of: str | None
    """What it has a row for: a node type, "nodes", a graph, a table of ids, or "nothing". None if that is unknown."""
    ids_of: tuple[str, ...]
    """The type of the nodes that its values name, or one for each end of a pair."""
    role: str | None
    """Such as "features", "labels", "time", "weight" or "train"."""
    unit: str | None
    """Its values are dates, in this unit since 1970."""
    headings: tuple[str, ...]
    derived_from: tuple[str, ...]
    outdated_by: tuple[str, ...]
    """What it was derived from that has changed since."""
    propagation: Propagation | None = None
    """The `table`, `graph`, `norm`, `hops`, `self_loops` and `weight` with which `db.propagate` made it, unless it has
    been written to since."""

    def __str__(self) -> str:
        words = [self.role] if self.role else []
        if self.ids_of:
            words.append(f"ids of {' and '.join(self.ids_of)}")
        if self.unit:
            words.append(f"dates in {self.unit}")
        if 1 < len(self.headings) <= _LISTED_HEADINGS:
            words.append(f"columns {' '.join(self.headings)}")
        if self.propagation:
            words.append(str(self.propagation))
        elif self.derived_from:
            words.append(f"derived from {' and '.join(self.derived_from)}")
        if self.outdated_by:
            words.append(f"outdated by {' and '.join(self.outdated_by)}")
        return ", ".join(words)


@dataclass(frozen=True)
class GraphSchema:
    """What a graph means."""

    ends: tuple[str, ...] | None
    """The types of its sources and destinations, where "nodes" are the untyped ones. None if they are unknown."""
    undirected: bool | None
    """Whether an import gave each edge its reverse. None if nobody has said."""
    reverse: str | None
    """The graph that has its edges the other way round."""
    split: dict[str, str]
    """The masks of its edges, by "train", "val" and "test"."""
    history: str | None = None
    """The name of the history that it holds. It is then no edge type."""

    def __str__(self) -> str:
        if self.history and self.ends:
            return f"a history of {self.ends[0]}"
        words = [" -> ".join(self.ends) if self.ends else "unknown ends"]
        if self.undirected:
            words.append("undirected")
        if self.reverse:
            words.append(f"the reverse of {self.reverse}")
        return ", ".join(words)


class Schema:
    """What the tables and graphs of one commit mean; get it from `db.schema`, and print it. See docs/schema.md."""

    def __init__(self, store: Store, state: State) -> None:
        self._store = store
        self._state = state.data()

    @cached_property
    def node_types(self) -> dict[str | None, int]:
        """How many nodes each type has, erased ones included, in the order given. None is the untyped nodes."""
        return {name or None: self._state.node_types[name].count for name in ranked_node_types(self._state)}

    @cached_property
    def id_kinds(self) -> dict[str | None, str]:
        """For each node type, "integer" or "text"; or "rows" where the ids are 0 to n - 1."""
        return {name: self._state.node_types[name or ""].id_kind for name in self.node_types}

    @cached_property
    def edge_types(self) -> dict[Any, str]:
        """Each edge type's graph, in the order given. The graph called "graph" has the type None, and another among
        untyped nodes (None, its name, None). Histories, and graphs whose ends are unknown, are left out."""
        found: dict[Any, str] = {}
        for name, graph in self.graphs.items():
            ends = self._state.graphs[name].meaning.ends
            if ends and not graph.history:
                relation = name.removeprefix(f"{ends[0]}/").removesuffix(f"/{ends[1]}")
                is_plain = name == names.GRAPH and not any(ends)
                found[None if is_plain else (ends[0] or None, relation, ends[1] or None)] = name
        return found

    @cached_property
    def graphs(self) -> dict[str, GraphSchema]:
        """By name, in the order given."""
        splits: dict[str, dict[str, str]] = {name: {} for name in self._state.graphs}
        for name, table in sorted(self._state.tables.items()):
            if table.meaning.per == EDGE and table.meaning.role in meanings.SUBSETS:
                splits[table.meaning.owner].setdefault(table.meaning.role, name)
        found = {}
        for name, graph in sorted(self._state.graphs.items(), key=lambda item: item[1].meaning.rank):
            said = graph.meaning
            ends = tuple(end or UNTYPED for end in said.ends) or None
            found[name] = GraphSchema(
                ends, said.is_undirected, said.reverse or None, splits[name], said.history or None
            )
        return found

    @cached_property
    def tasks(self) -> dict[str, dict[str, str]]:
        """For each task, the table of each split's seeds. A task without splits has the one called "all"."""
        return task_lists(self._state)

    @cached_property
    def tables(self) -> dict[str, TableSchema]:
        """By name, sorted."""
        return {name: self._table(name) for name in sorted(self._state.tables)}

    def _table(self, name: str) -> TableSchema:
        meaning = self._state.tables[name].meaning
        return TableSchema(
            of=of_in_words(meaning),
            ids_of=tuple(node_type or UNTYPED for node_type in meaning.ids_of),
            role=meaning.role or None,
            unit=meaning.unit or None,
            headings=meaning.headings,
            derived_from=tuple(source.name for source in meaning.derivation.sources) if meaning.derivation else (),
            outdated_by=tuple(outdated_by(self._state, name)),
            propagation=meaning.derivation.propagation if meaning.derivation else None,
        )

    def erased(self, node_type: str | None = None) -> np.ndarray:
        """The nodes of `node_type` that were erased, ascending.

        Raises:
            NotFoundError: the store has no nodes of that type.

        Example:
            live = np.setdiff1d(np.arange(db.schema.node_types[None]), db.schema.erased())
        """
        with self._store.reopening("the list of erased nodes"):
            return erased_nodes(self._store.data, find_node_type(self._state, node_type))

    def _as_json(self) -> dict[str, Any]:
        def plain(record: Any) -> dict[str, Any]:
            fields = dataclasses.asdict(record)
            return {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()}

        node_types = {}
        for name, count in self.node_types.items():
            known = self._state.node_types[name or ""]
            node_types[name or UNTYPED] = {"count": count, "ids": known.id_kind, "erased": known.erased_count}
        return {
            "node_types": node_types,
            "graphs": {name: plain(graph) for name, graph in self.graphs.items()},
            "tables": {name: plain(table) for name, table in self.tables.items()},
        }

    def _table_lines(self) -> dict[tuple[str, str], list[str]]:
        """By `per` and owner. Tables with rows for neither nodes nor edges have no owner here."""
        groups: dict[tuple[str, str], list[str]] = {}
        for name, table in self.tables.items():
            meaning = self._state.tables[name].meaning
            if meaning.per in (NODE, EDGE):
                key = meaning.per, meaning.owner
            else:
                key = (NOTHING if table.of else UNKNOWN), ""
            of_list = f"of {table.of}" if meaning.per == ITEM else ""
            remarks = ", ".join(filter(None, [of_list, str(table)]))
            groups.setdefault(key, []).append(f"  {name}: {remarks}" if remarks else f"  {name}")
        return groups

    def _lines(self) -> Iterator[str]:
        groups = self._table_lines()
        for node_type, count in self.node_types.items():
            known = self._state.node_types[node_type or ""]
            nodes = f"{node_type} nodes" if node_type else "nodes"
            ids = "" if known.id_kind == "rows" else f", with {known.id_kind} ids"
            erased = f", {known.erased_count:,} erased" if known.erased_count else ""
            yield f"{count:,} {nodes}{ids}{erased}"
            yield from groups.get((NODE, node_type or ""), ())
        for name, graph in self.graphs.items():
            yield f"{self._state.graphs[name].num_edges:,} edges in {name}: {graph}"
            yield from groups.get((EDGE, name), ())
        for per, title in ((NOTHING, "other tables"), (UNKNOWN, "tables of unknown meaning")):
            if (per, "") in groups:
                yield title
                yield from groups[per, ""]

    def __repr__(self) -> str:
        return "\n".join(self._lines()) or "an empty store"
