"""The rows stage: which tables a loader's batches hold, and under what names."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import InvalidInputError
from ..storage import meanings
from .view import NodeType, StoreView

_NODE_NAMES = frozenset({"x", "y", "pos", "time", "train_mask", "val_mask", "test_mask"})
_EDGE_NAMES = frozenset({"edge_attr", "edge_weight", "edge_type", "edge_time", "time"})


class RowSource(NamedTuple):
    """An attribute of a node type or an edge type, which is a table's rows at the ids in the attribute `by`."""

    owner: Any
    attr: str
    by: str
    table: str


class Attributes:
    """By default, the tables that an import wrote and those that have one of PyG's own names."""

    def __init__(self, view: StoreView, attrs: Iterable[str] | None) -> None:
        self._view, self._records = view, view.state.tables
        self._attrs = None if attrs is None else frozenset([attrs] if isinstance(attrs, str) else attrs)
        self._named: set[str] = set()
        self.left_out = [name for name, table in self._records.items() if table.meaning.per == meanings.UNKNOWN]
        self.num_nodes = view.num_nodes
        self._nodes: dict[Any, dict[str, str]] = {node_type: {} for node_type in self.num_nodes}
        self._edges: dict[Any, dict[str, str]] = {edge_type: {} for edge_type in view.graphs}
        for (node_type, attr), name in view.node_tables.items():
            if node_type in self._nodes and self._is_wanted(name, attr, _NODE_NAMES):
                self._add_node_table(node_type, attr, name)
        for edge_type in view.graphs:
            self._add_edge_tables(edge_type)
        if self._attrs and (unknown := self._attrs - self._named):
            name = min(unknown)
            raise view.not_found(name, f"attrs names {name!r}, which is not a node or edge feature of this store")
        self.rows = [
            RowSource(owner, attr, by, name)
            for by, owners in (("n_id", self._nodes), ("e_id", self._edges))
            for owner, tables in owners.items()
            for attr, name in tables.items()
        ]

    @property
    def nbytes(self) -> int:
        return sum(self._records[row.table].nbytes for row in self.rows)

    def _is_wanted(self, name: str, attr: str, usual: frozenset[str]) -> bool:
        if self._attrs is not None:
            self._named |= (found := self._attrs & {name, name.rpartition("/")[2], attr})
            return bool(found)
        meaning = self._records[name].meaning
        if meaning.role == meanings.ID_MAP:
            return False
        is_wanted = attr in usual or meaning.is_imported
        self.left_out += [] if is_wanted else [name]
        return is_wanted

    def _add_node_table(self, node_type: NodeType, attr: str, name: str) -> None:
        rows, count = self._records[name].rows, self.num_nodes[node_type]
        sizes = f"{name!r} has {rows:,} rows, but there are {count:,} nodes"
        if self._attrs is None and attr not in ("x", "y") and rows != count:
            self.left_out.append(name)
            warnings.warn(f"{sizes}, so the batches will not hold it; attrs= says what they hold", stacklevel=6)
        elif rows < count:
            raise InvalidInputError(f"{sizes}; give it a row for each, or leave it out with attrs=")
        else:
            self._nodes[node_type][attr] = name

    def _add_edge_tables(self, edge_type: Any) -> None:
        tables, count = self._view.edge_tables(edge_type), self._view.graphs[edge_type].num_edge_ids
        for leaf, name in tables.items():
            is_taken = edge_type is None and leaf in self._nodes[None]  # a Data has one namespace
            is_weight = leaf == "weight" and "edge_weight" not in tables and not self._records[name].meaning.attribute
            is_renamed = is_taken or is_weight
            if not self._is_wanted(name, attr := f"edge_{leaf}" if is_renamed else leaf, _EDGE_NAMES):
                continue
            if (rows := self._records[name].rows) != count:
                sizes = f"{name!r} has {rows:,} rows, but its graph has {count:,} edge ids"
                raise InvalidInputError(f"{sizes}; give it a row for each, or leave it out with attrs=")
            if other := self._edges[edge_type].get(attr):
                raise InvalidInputError(f"{name!r} and {other!r} would both be batch.{attr}; choose one with attrs=")
            self._edges[edge_type][attr] = name
