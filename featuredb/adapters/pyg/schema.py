"""How a store's names map to PyG's node types, edge types and attributes."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ... import Database, Graph, InvalidInputError, Snapshot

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


class Schema:
    """The graphs of one commit: the one called `graph` if there is one, or else all that are named by edge type."""

    def __init__(self, db: Database | Snapshot, graph: str) -> None:
        if not isinstance(db, Database | Snapshot):
            raise InvalidInputError(f"expected a store from featuredb.open(path), or its snapshot, not {db!r:.60}")
        self.db, self.graph = db, graph
        self.snapshot = db.snapshot() if isinstance(db, Database) else db
        self.graph_names = self.snapshot.graphs()
        self.is_homogeneous = graph in self.graph_names

    @property
    def writable(self) -> Database:
        if not isinstance(self.db, Database):
            raise InvalidInputError('a snapshot cannot be changed; pass featuredb.open(path, mode="a") in its place')
        return self.db

    def newest(self) -> Schema:
        return Schema(self.db, self.graph)

    def graph_name(self, edge_type: Any) -> str:
        return self.graph if edge_type is None else type_name(edge_type)

    @cached_property
    def graphs(self) -> dict[EdgeType, Graph]:
        if self.is_homogeneous:
            return {None: self.snapshot.graph(self.graph)}
        typed = (name.split("/") for name in self.graph_names if name.count("/") == 2)
        return {(src, relation, dst): self.snapshot.graph(f"{src}/{relation}/{dst}") for src, relation, dst in typed}

    @cached_property
    def linked_nodes(self) -> dict[NodeType, int]:
        """For each node type, the most that any of its graphs has."""
        counts: dict[NodeType, int] = {}
        for edge_type, graph in self.graphs.items():
            for node_type, count in zip(ends(edge_type), (graph.num_src, graph.num_dst), strict=True):
                counts[node_type] = max(counts.get(node_type, 0), count)
        return counts

    @cached_property
    def num_nodes(self) -> dict[NodeType, int]:
        """As in PyG, a row of `x` is a node, whether or not a graph reaches so far."""
        counts = dict(self.linked_nodes)
        for (node_type, attr), name in self.node_tables().items():
            if attr == "x" and self.is_homogeneous == (node_type is None):
                counts[node_type] = max(counts.get(node_type, 0), self.snapshot._state.tables[name].rows)
        return counts

    def edge_tables(self, edge_type: Any) -> dict[str, str]:
        """The names of the tables that are indexed by this graph's edge ids, by attribute."""
        owner = self.graph_name(edge_type)
        parts = (name.rpartition("/") for name in self.snapshot.tables())
        return {attr: f"{owner}/{attr}" for prefix, _, attr in parts if prefix == owner}

    def edges_with(self, attr: Any) -> dict[EdgeType, str]:
        """The table of each edge type that has this attribute. `edge_weight` finds one called `weight` too."""
        found: dict[EdgeType, str] = {}
        for edge_type in self.graphs:
            tables = self.edge_tables(edge_type)
            named = attr if attr in tables.values() else tables.get(attr) or tables.get(str(attr).removeprefix("edge_"))
            found |= {edge_type: named} if named else {}
        return found

    def nodes_with(self, attr: Any) -> dict[NodeType, str]:
        tables = self.node_tables().items()
        return {key[0]: name for key, name in tables if attr in (key[1], name) and key[0] in self.num_nodes}

    def node_tables(self) -> dict[tuple[NodeType, str], str]:
        """The names of the tables that belong to a node type, by type and attribute."""
        found: dict[tuple[NodeType, str], str] = {}
        for name in self.snapshot.tables():
            prefix, slash, attr = name.rpartition("/")
            if not slash:
                found[None, attr] = name
            elif not (self.is_homogeneous or "/" in prefix or prefix in (self.graph, *self.graph_names)):
                found[prefix, attr] = name
        return found
