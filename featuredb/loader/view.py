"""A store's schema as PyG's node types, edge types and attributes."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from .. import Database, Error, Graph, InvalidInputError, NotFoundError, Snapshot, schema
from .._arrays import among, check_range
from ..storage import meanings
from ..storage.meanings import EDGE, NODE

NodeType = str | None
EdgeType = tuple[str, str, str] | None
"""None is the one type of a homogeneous graph."""


def _part(text: Any) -> str:
    if not isinstance(text, str) or not text or "/" in text:
        raise InvalidInputError(f"{text!r} cannot name a type or an attribute: it must be text without a slash")
    return text


def type_name(key: Any) -> str:
    """`paper`, or `author/writes/paper`."""
    if not isinstance(key, tuple | list):
        return _part(key)
    if len(key) != 3:
        raise InvalidInputError(f"an edge type is (source, relation, destination), not {key!r}")
    return "/".join(map(_part, key))


def table_name(group: Any, attr: Any) -> str:
    return _part(attr) if group is None else f"{type_name(group)}/{_part(attr)}"


def ends(edge_type: EdgeType) -> tuple[NodeType, NodeType]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[2])


class StoreView:
    """The graphs of one commit: the one called `graph` if there is one, or else all whose ends have types."""

    def __init__(self, db: Database | Snapshot, graph: str) -> None:
        if not isinstance(db, Database | Snapshot):
            raise InvalidInputError(f"expected a store from featuredb.open(path), or its snapshot, not {db!r:.60}")
        self.db = db
        self.graph = graph
        self.snapshot = db.snapshot() if isinstance(db, Database) else db
        self.state = self.snapshot._state
        self._schema = self.snapshot.schema
        self.graph_names = [name for name in self.snapshot.graphs() if not self.state.graphs[name].meaning.history]
        has_only_nodes = not self.graph_names and list(self._schema.node_types) == [None]
        self.is_homogeneous = graph in self.graph_names or has_only_nodes
        end_types = self.state.graphs[graph].meaning.ends if graph in self.graph_names else ()
        self._sole_type = end_types[0] if len(set(end_types)) == 1 else ""
        """The schema's name for the nodes of a homogeneous graph."""
        self._erased: dict[NodeType, np.ndarray] = {}

    @property
    def writable(self) -> Database:
        if not isinstance(self.db, Database):
            raise InvalidInputError('a snapshot cannot be changed; pass featuredb.open(path, mode="a") in its place')
        return self.db

    def newest(self) -> StoreView:
        return StoreView(self.db, self.graph)

    def stored_type(self, node_type: NodeType) -> str:
        """The schema's name for it."""
        return self._sole_type if node_type is None else node_type

    def node_type(self, stored: str) -> NodeType:
        return None if stored == self._sole_type else stored

    def graph_name(self, edge_type: Any) -> str:
        if edge_type is None:
            return self.graph
        name = type_name(edge_type)
        return self._schema.edge_types.get(tuple(name.split("/")), name)

    @cached_property
    def graphs(self) -> dict[EdgeType, Graph]:
        if self.is_homogeneous:
            return {None: self.snapshot.graph(self.graph)} if self.graph_names else {}
        return {key: self.snapshot.graph(name) for key, name in self._schema.edge_types.items() if key and all(key)}

    @cached_property
    def num_nodes(self) -> dict[NodeType, int]:
        counts = self._schema.node_types
        if not self.is_homogeneous:
            return {node_type: count for node_type, count in counts.items() if node_type is not None}
        reached = [max(graph.num_src, graph.num_dst) for graph in self.graphs.values()]
        return {None: max([counts.get(self._sole_type or None, 0), *reached])}

    @cached_property
    def histories(self) -> dict[str, NodeType]:
        """The node type of each graph that holds a history of these nodes."""
        graphs = self.state.graphs.items()
        types = {name: self.node_type(graph.meaning.ends[0]) for name, graph in graphs if graph.meaning.history}
        return {name: node_type for name, node_type in types.items() if node_type in self.num_nodes}

    def erased(self, node_type: NodeType) -> np.ndarray:
        if node_type not in self._erased:
            stored = self.stored_type(node_type)
            self._erased[node_type] = self._schema.erased(stored) if stored in self.state.node_types else np.arange(0)
        return self._erased[node_type]

    def check_nodes(self, node_type: NodeType, ids: np.ndarray, what: str) -> None:
        check_range(ids, self.num_nodes[node_type], f"the graph's nodes, in {what}")
        found = ids[among(ids, self.erased(node_type))]
        if len(found):
            raise InvalidInputError(
                f"node {found[0]} is among {what}, but it was erased; db.schema.erased() lists such nodes"
            )

    def split(self, edge_type: EdgeType) -> dict[str, str]:
        return self._schema.graphs[self.graph_name(edge_type)].split

    def is_reverse(self, stored: EdgeType, other: EdgeType) -> bool:
        """Between two node types, every relation that runs the other way counts, twin or not."""
        if stored is None or other is None or ends(stored) != ends(other)[::-1]:
            return stored is None and other is None
        is_twin = self.state.graphs[self.graph_name(stored)].meaning.reverse == self.graph_name(other)
        return stored[0] != stored[2] or stored == other or is_twin

    def table_called(self, given: str, what: str, owner: str | None) -> str:
        """With or without its owner's name in front. "time" is the owner's own."""
        names = [name for name in (f"{owner}/{given}", given) if name in self.state.tables]
        if given == "time":
            own_time = schema.with_role(self.state, meanings.TIME, owner or self.stored_type(None))
            if own_time:
                names.append(own_time)
        if not names:
            raise NotFoundError(f"{what}={given!r} names no table; the store has {self.snapshot.tables()}")
        return names[0]

    @cached_property
    def _attributes(self) -> dict[tuple[str, str], dict[str, str]]:
        """For each owner, its tables by attribute. Of two that would share one, the later gets an underscore."""
        found: dict[tuple[str, str], dict[str, str]] = {}
        tables = self.state.tables
        for name in sorted(tables, key=lambda name: (not name.startswith(f"{tables[name].meaning.owner}/"), name)):
            meaning = tables[name].meaning
            if meaning.per in (NODE, EDGE) and not meaning.axis:
                attr = schema.attribute_of(name, tables[name])
                known = found.setdefault((meaning.per, meaning.owner), {})
                while attr in known:
                    attr += "_"
                known[attr] = name
        return found

    def edge_tables(self, edge_type: Any) -> dict[str, str]:
        """The names of the tables that have a row for each of these edges, by attribute."""
        return self._attributes.get((EDGE, self.graph_name(edge_type)), {})

    @cached_property
    def node_tables(self) -> dict[tuple[NodeType, str], str]:
        """The names of the tables that have a row for each node, by type and attribute."""
        found: dict[tuple[NodeType, str], str] = {}
        for (per, owner), tables in self._attributes.items():
            if per == NODE and (owner == self._sole_type or not self.is_homogeneous):
                found |= {(self.node_type(owner), attr): name for attr, name in tables.items()}
        return found

    def table_of(self, group: Any, attr: Any) -> str:
        """The table that holds this attribute of a node type or an edge type, or that would."""
        usual = table_name((self._sole_type or None) if group is None else group, attr)
        if usual in self.state.tables:
            return usual
        if isinstance(group, tuple | list) or group in self.graph_names:
            return self._attributes.get((EDGE, self.graph_name(group)), {}).get(attr, usual)
        return self.node_tables.get((group, attr), usual)

    def table_with(self, per: str, owner: str, attr: str) -> str | None:
        """The owner's table with this attribute, for edges with or without `edge_` in front; or else with this name;
        or else its times or weights, if they came from a column of this heading."""
        tables = self._attributes.get((per, owner), {})
        spellings = [attr, attr.removeprefix("edge_"), f"edge_{attr}"] if per == EDGE else [attr]
        found = [tables[spelling] for spelling in spellings if spelling in tables]
        found += [name for name in tables.values() if name == attr]
        for name in tables.values():
            meaning = self.state.tables[name].meaning
            if meaning.headings == (attr,) and meaning.role in (meanings.TIME, meanings.WEIGHT):
                found.append(name)
        return found[0] if found else None

    def not_found(self, name: str, message: str) -> Error:
        """The error for a name that matched no attribute, which may be that of a table of unknown meaning."""
        table = self.state.tables.get(name)
        if table is not None and table.meaning.per == meanings.UNKNOWN:
            return InvalidInputError(
                f"it is not known what the rows of {name!r} belong to; {schema.how_to_declare(name)}"
            )
        return NotFoundError(message)
