"""The rows stage: which tables batches hold, and under what names."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .. import InvalidInputError, schema
from ..storage import meanings
from .view import EdgeType, StoreView

_PYG_NAMES = {
    "n_id": frozenset({"x", "y", "pos", "time", "train_mask", "val_mask", "test_mask"}),
    "e_id": frozenset({"edge_attr", "edge_weight", "edge_type", "edge_time", "time"}),
}


class RowSource(NamedTuple):
    """An attribute of a node type or an edge type, which is a table's rows at the ids in the attribute `by`."""

    owner: Any
    attr: str
    by: str
    table: str


class Attributes:
    """The tables that `attrs` names, or by default those that an import wrote and those with one of PyG's own names.

    A remote back end is written through, and read by attribute. So by default it has every table that is long enough,
    it leaves `weight` its name, and the checks are left to its caller.
    """

    def __init__(self, view: StoreView, attrs: Iterable[str] | None, is_remote: bool = False) -> None:
        self._view = view
        self._records = view.state.tables
        self._is_remote = is_remote
        self.names = None if attrs is None else frozenset([attrs] if isinstance(attrs, str) else attrs)
        self.left_out = [name for name, table in self._records.items() if table.meaning.per == meanings.UNKNOWN]
        nodes = [RowSource(node_type, attr, "n_id", name) for (node_type, attr), name in view.node_tables.items()]
        self.rows = [row for row in nodes if (is_remote or row.owner in view.num_nodes) and self._is_wanted(row)]
        for edge_type in view.graphs:
            self.rows += list(filter(self._is_wanted, self._of_edges(edge_type)))
        self.histories = [] if is_remote else list(self._of_histories())
        """Their ids are in `<history>_id`, which only this package's loaders give."""
        if not is_remote:
            self.check_names()
            for row in self.rows:
                self.check_length(row)

    @property
    def nbytes(self) -> int:
        return sum(self._records[row.table].nbytes for row in self.rows + self.histories)

    def _of_edges(self, edge_type: EdgeType) -> Iterator[RowSource]:
        tables = self._view.edge_tables(edge_type)
        renamed = {row.attr for row in self.rows if row.owner == edge_type}  # a Data has one namespace
        if not self._is_remote and tables.get("weight") == weight_table(self._view, edge_type):
            renamed.add("weight")
        return (
            RowSource(edge_type, f"edge_{attr}" if attr in renamed else attr, "e_id", tables[attr]) for attr in tables
        )

    def _of_histories(self) -> Iterator[RowSource]:
        for graph, node_type in self._view.histories.items():
            history = self._view.state.graphs[graph].meaning.history
            for name, table in sorted(schema.tables_per(self._view.state, meanings.EDGE, graph).items()):
                leaf = schema.attribute_of(name, table)
                row = RowSource(node_type, history if leaf == "values" else f"{history}_{leaf}", f"{history}_id", name)
                if leaf in ("values", "categories") and (self.names is None or self.names & {name, row.attr, graph}):
                    yield row

    def _count(self, row: RowSource) -> int:
        view = self._view
        return view.num_nodes.get(row.owner, 0) if row.by == "n_id" else view.graphs[row.owner].num_edge_ids

    def _sizes(self, row: RowSource) -> str:
        counted = "there are {:,} nodes" if row.by == "n_id" else "its graph has {:,} edge ids"
        return f"{row.table!r} has {self._records[row.table].rows:,} rows, but {counted.format(self._count(row))}"

    def _is_wanted(self, row: RowSource) -> bool:
        if self.names is not None:
            return bool(self.names & _spellings(row))
        record = self._records[row.table]
        if record.meaning.role == meanings.ID_MAP:
            return False
        is_essential = row.by == "e_id" or row.attr in ("x", "y")  # if too short, an error is better than its absence
        if self._is_remote:
            return is_essential or record.rows >= self._count(row)
        if row.attr in _PYG_NAMES[row.by] or record.meaning.is_imported:
            if is_essential or record.rows == self._count(row):
                return True
            warnings.warn(
                f"{self._sizes(row)}, so the batches will not hold it; attrs= says what they hold", stacklevel=7
            )
        self.left_out.append(row.table)
        return False

    def check_names(self) -> None:
        known = [*map(_spellings, self.rows + self.histories), self._view.histories if self.histories else ()]
        unknown = set(self.names or ()).difference(*known)
        if unknown:
            name = min(unknown)
            raise self._view.not_found(name, f"attrs names {name!r}, which is not a node or edge feature of this store")
        tables: dict[tuple[Any, str], str] = {}
        for row in self.rows + self.histories:
            other = tables.setdefault((row.owner, row.attr), row.table)
            if other != row.table:
                raise InvalidInputError(
                    f"{row.table!r} and {other!r} would both be batch.{row.attr}; choose one with attrs="
                )

    def check_length(self, row: RowSource) -> None:
        spare = self._records[row.table].rows - self._count(row)
        if spare < 0 or (spare and row.by == "e_id"):
            raise InvalidInputError(f"{self._sizes(row)}; give it a row for each, or leave it out with attrs=")


def _spellings(row: RowSource) -> set[str]:
    return {row.table, row.table.rpartition("/")[2], row.attr}


def weight_table(view: StoreView, edge_type: EdgeType) -> str | None:
    """The one that a loader's batches have as `edge_weight`. One that a `Data` called `weight` keeps that name."""
    tables = view.edge_tables(edge_type)
    is_renamed = "weight" in tables and not view.state.tables[tables["weight"]].meaning.attribute
    return tables.get("edge_weight", tables["weight"] if is_renamed else None)
