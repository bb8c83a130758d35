"""What a reader hands to the writer: named tables and graphs, none of them read yet."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ..errors import InvalidInputError
from ..storage.names import SPLITS, node_types, table_name
from .rows import INT64, Rows, in_memory, integers, marked


@dataclass
class Edges:
    pairs: Rows  # (edges, 2): source and destination
    src_type: str = ""
    dst_type: str = ""
    features: dict[str, Rows] = field(default_factory=dict)

    @classmethod
    def named(cls, name: str, pairs: Rows) -> Edges:
        """A name such as `author/writes/paper` gives the node types."""
        return cls(pairs, *node_types(name))


@dataclass
class Dataset:
    """The nodes of a graph without types have the type "". A type missing from `counts` is counted from the data."""

    tables: dict[str, Rows] = field(default_factory=dict)
    graphs: dict[str, Edges] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add_graph(self, name: str, pairs: Rows) -> Edges:
        self.graphs[name] = Edges.named(name, integers(pairs))
        return self.graphs[name]

    def add_splits(self, node_type: str, *splits: Rows | np.ndarray) -> None:
        for leaf, ids in zip(SPLITS, splits, strict=False):
            rows = ids if isinstance(ids, Rows) else in_memory(ids.astype(INT64), leaf)
            self.tables[table_name(node_type, leaf)] = rows

    def add_roles(self, node_type: str, roles: Rows, codes: tuple[int, int, int]) -> None:
        """Splits from one code for each node."""
        for leaf, code in zip(SPLITS, codes, strict=True):
            self.tables[table_name(node_type, leaf)] = _holding(roles, code)

    def all_tables(self) -> dict[str, Rows]:
        """Edge features included, under the names that they get in the store."""
        features = {f"{name}/{leaf}": rows for name, g in self.graphs.items() for leaf, rows in g.features.items()}
        return {**self.tables, **features}


def _holding(roles: Rows, code: int) -> Rows:
    return marked(roles.map(lambda _, chunk: chunk == code, np.dtype(bool)))


def edge_pairs(array: Rows) -> Rows:
    """(E, 2) from either orientation. Two edges fit both, and are read as (2, E)."""
    if len(array.shape) != 2 or 2 not in array.shape:
        raise InvalidInputError(f"{array.origin} has shape {array.shape}, but edges are (2, E) or (E, 2)")
    if len(array) != 2:
        return array
    return array.transpose() if array.transpose else in_memory(array.load().T, array.origin)


def edge_index(pairs: Rows) -> Rows:
    """(E, 2) rows in a form that `edge_pairs` gives back unchanged, even where E is 2."""
    return in_memory(pairs.load().T, pairs.origin) if len(pairs) == 2 else pairs
