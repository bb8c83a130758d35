"""What a reader hands to the writer: named tables and graphs, none of them read yet."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...errors import InvalidInputError
from ...storage.meanings import NODE, Meaning, Provenance
from ...storage.names import SPLITS, ends_in_name, table_name
from ..base.lazy import BOOL, INT64, LazyArray, in_memory, integers, marked
from ..base.manifest import Manifest
from ..schema.roles import Roles


@dataclass
class EdgeList:
    pairs: LazyArray  # (edges, 2): source and destination
    src_type: str = ""
    dst_type: str = ""
    features: dict[str, LazyArray] = field(default_factory=dict)
    undirected: LazyArray | None = None  # marks the edges that the source says go both ways
    is_undirected: bool | None = None  # what the schema will say
    is_declared: bool = False  # its types are, whatever its name says
    history: str = ""
    digests: list[str] = field(default_factory=list)


class GivenRows(NamedTuple):
    """All that the source has for a stored table, whether or not they differ from the stored ones."""

    positions: LazyArray
    values: LazyArray


@dataclass
class Dataset:
    """The nodes of a graph without types have the type "". A type missing from `counts` is counted from the data."""

    tables: dict[str, LazyArray] = field(default_factory=dict)
    graphs: dict[str, EdgeList] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    masks: dict[str, LazyArray] = field(default_factory=dict)  # splits that wait for the count of their nodes
    fractions: tuple[float, ...] | None = None  # of a random split that the makers' own loader draws
    numbered: dict[str, bool] = field(default_factory=dict)  # for a type, whether rows without ids can be matched
    follows_store: bool = False  # some ids were looked up in it

    meanings: dict[str, Meaning] = field(default_factory=dict)  # of the tables that the source says more of than a name
    provenance: dict[tuple[str, str], Provenance] = field(default_factory=dict)  # by NODE or EDGE, and owner
    order: list[str] = field(default_factory=list)  # of the node types, where the source has one
    erased: dict[str, LazyArray] = field(default_factory=dict)  # by node type
    is_as_given: bool = False  # so labels keep their shape and dtype
    is_export: bool = False  # so nothing in it is doubted
    manifest: Manifest = field(default_factory=Manifest)  # what an export says of itself
    is_restored: bool = False  # by that alone, as an exported folder is
    links: set[str] = field(default_factory=set)  # the graphs of foreign keys, and their reverses
    tasks: set[str] = field(default_factory=set)
    has_repeats: bool = False  # edges that the store had been given, and that were left out

    tails: dict[str, LazyArray] = field(default_factory=dict)  # rows to append
    updates: dict[str, GivenRows] = field(default_factory=dict)
    extended: set[str] = field(default_factory=set)  # tables and graphs that go on from the stored ones
    removed_edges: dict[str, np.ndarray] = field(default_factory=dict)  # by graph
    dated: set[str] = field(default_factory=set)  # stored tables that turned out to hold dates in microseconds

    schema: list[Any] = field(default_factory=list)  # the `Nodes` and `Edges` that were carried out
    needs_source: bool = False  # since those do not cover it

    def add_graph(self, name: str, pairs: LazyArray) -> EdgeList:
        """A name such as `author/writes/paper` gives the node types."""
        self.graphs[name] = EdgeList(integers(pairs), *ends_in_name(name))
        return self.graphs[name]

    def add_splits(self, node_type: str, *splits: LazyArray | np.ndarray) -> None:
        for leaf, ids in zip(SPLITS, splits, strict=False):
            rows = ids if isinstance(ids, LazyArray) else in_memory(ids.astype(INT64), leaf)
            self.tables[table_name(node_type, leaf)] = rows

    def add_roles(self, node_type: str, roles: LazyArray, codes: tuple[int, int, int]) -> None:
        """Splits from one code for each node."""
        self.add_splits(node_type, *(marked(roles.map(partial(np.equal, code), BOOL)) for code in codes))

    def add_entry(self, roles: Roles, spec: Any) -> None:
        """To the schema, for a table that was read so."""
        self.needs_source |= roles.sheet.address is None
        self.schema.append(roles.completed(spec))

    def extend(self, name: str, rows: LazyArray) -> None:
        """Writes a stored table again, with the meaning that it has."""
        self.tables[name] = rows
        self.extended.add(name)

    def is_by_node(self, name: str) -> bool:
        """Whether that table may have a row for each node."""
        return name not in self.meanings or self.meanings[name].per == NODE

    def all_tables(self) -> dict[str, LazyArray]:
        """Edge features included, under the names that they get in the store."""
        tables = dict(self.tables)
        for name, edges in self.graphs.items():
            tables |= {f"{name}/{leaf}": rows for leaf, rows in edges.features.items()}
        return tables


def private_ends(graph: str, are_two: bool) -> tuple[str, str]:
    """Types that stand for the ends of this graph alone, and that no store gets."""
    return f"{graph}/source", f"{graph}/{'destination' if are_two else 'source'}"


def edge_pairs(array: LazyArray) -> LazyArray:
    """(E, 2) from either orientation. Two edges fit both, and are read as (2, E)."""
    if len(array.shape) != 2 or 2 not in array.shape:
        raise InvalidInputError(f"{array.origin} has shape {array.shape}, but edges are (2, E) or (E, 2)")
    return array.transposed() if len(array) == 2 else array


def edge_index(pairs: LazyArray) -> LazyArray:
    """(E, 2) rows in a form that `edge_pairs` gives back unchanged, even where E is 2."""
    return pairs.transposed() if len(pairs) == 2 else pairs
