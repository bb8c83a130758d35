"""PyG's GraphStore over a store's graphs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch_geometric.data as pyg
from torch_geometric.data.graph_store import EdgeLayout

from ... import Database, Graph, InvalidInputError, Snapshot
from ..._arrays import as_array, as_tensor
from .schema import Schema, table_name


def _expanded(pointers: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(pointers) - 1), np.diff(pointers))


def in_layout(graph: Graph, layout: EdgeLayout) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """All edges as (row, col, perm), where `perm` holds their ids. COO is in id order, and has none."""
    colptr, src, e_id = graph.neighbors(np.arange(graph.num_dst))
    if layout == EdgeLayout.CSC:
        return src, colptr, e_id
    row, col = np.empty_like(src), np.empty_like(src)
    row[e_id], col[e_id] = src, _expanded(colptr)
    if layout == EdgeLayout.COO:
        return row, col, None
    perm = np.argsort(row, kind="stable")
    return np.r_[0, np.cumsum(np.bincount(row, minlength=graph.num_src))], col[perm], perm


def _decompressed(pointers: np.ndarray, others: np.ndarray) -> np.ndarray:
    if not len(pointers) or pointers[0] != 0 or pointers[-1] != len(others) or (pointers[1:] < pointers[:-1]).any():
        raise InvalidInputError(f"the pointers of CSR or CSC edges must rise from 0 to their number, {len(others)}")
    return _expanded(pointers.astype(np.int64))


class GraphStore(pyg.GraphStore):
    """A store's graphs: the one called `graph` has the edge type None; if there is none, `a/to/b` is ("a", "to", "b").

    A graph is stored once and can be read in every layout, which loads all its edges into memory; this package's
    `NeighborSampler` never does. It reads the commit at which it was made, and its own writes.
    """

    def __init__(self, db: Database | Snapshot, *, graph: str = "graph") -> None:
        super().__init__()
        self._schema = Schema(db, graph)

    def refresh(self) -> None:
        """Move to the newest commit, to see what others have written."""
        self._schema = self._schema.newest()

    def get_all_edge_attrs(self) -> list[pyg.EdgeAttr]:
        graphs = self._schema.graphs.items()
        return [pyg.EdgeAttr(edge_type, "csc", size=(graph.num_src, graph.num_dst)) for edge_type, graph in graphs]

    def _get_edge_index(self, edge_attr: pyg.EdgeAttr) -> tuple[torch.Tensor, torch.Tensor] | None:
        name = self._schema.graph_name(edge_attr.edge_type)
        if name not in self._schema.graph_names:
            return None
        graph = self._schema.snapshot.graph(name)
        if edge_attr.layout == EdgeLayout.COO and edge_attr.is_sorted:
            row, colptr, _ = in_layout(graph, EdgeLayout.CSC)
            return as_tensor(row), as_tensor(_expanded(colptr))
        row, col, _ = in_layout(graph, edge_attr.layout)
        return as_tensor(row), as_tensor(col)

    def _put_edge_index(self, edge_index: Any, edge_attr: pyg.EdgeAttr) -> bool:
        """Replace a graph. Edge ids become positions in `edge_index`, unless it is this graph's own CSR or CSC."""
        db, name, layout = self._schema.writable, self._schema.graph_name(edge_attr.edge_type), edge_attr.layout
        given = [as_array(part, "edge_index") for part in edge_index]
        if len(given) != 2 or any(part.ndim != 1 or part.dtype.kind not in "iu" for part in given):
            raise InvalidInputError("edge_index must be two one-dimensional arrays of integers")
        row, col = given
        src = _decompressed(row, col) if layout == EdgeLayout.CSR else row
        dst = _decompressed(col, row) if layout == EdgeLayout.CSC else col
        if len(src) != len(dst):
            raise InvalidInputError(f"edge_index has {len(src):,} sources but {len(dst):,} destinations")
        with db.write() as tx:
            size = edge_attr.size or self._inferred_size(db, edge_attr, row, col)
            if not (layout != EdgeLayout.COO and name in db.graphs() and _holds(db.graph(name), layout, given, size)):
                is_square = size[0] == size[1] and not _is_bipartite(edge_attr.edge_type)
                tx.put_graph(name, np.stack([src, dst]), int(size[0]) if is_square else (int(size[0]), int(size[1])))
        self.refresh()
        return True

    @staticmethod
    def _inferred_size(db: Database, edge_attr: pyg.EdgeAttr, row: np.ndarray, col: np.ndarray) -> tuple[int, int]:
        """Enough nodes for the edges, and for the rows of `x`."""
        edge_type = edge_attr.edge_type
        node_types = (edge_type[0], edge_type[2]) if isinstance(edge_type, tuple | list) else (None, None)
        counts = []
        for part, compressed, node_type in zip((row, col), (EdgeLayout.CSR, EdgeLayout.CSC), node_types, strict=True):
            count = len(part) - 1 if edge_attr.layout == compressed else int(part.max()) + 1 if len(part) else 0
            name = table_name(node_type, "x")
            counts.append(max(count, len(db[name]) if name in db.tables() else 0))
        return (counts[0], counts[1]) if _is_bipartite(edge_type) else (max(counts), max(counts))

    def _remove_edge_index(self, edge_attr: pyg.EdgeAttr) -> bool:
        db, name = self._schema.writable, self._schema.graph_name(edge_attr.edge_type)
        with db.write() as tx:
            if name not in db.graphs():
                return False
            tx.drop(name)
        self.refresh()
        return True

    # PyG's conversions would take the stored order for the edges' ids. `store` has nothing to add here.

    def coo(self, edge_types: list[Any] | None = None, store: bool = False) -> Any:
        return self._converted(EdgeLayout.COO, edge_types)

    def csr(self, edge_types: list[Any] | None = None, store: bool = False) -> Any:
        return self._converted(EdgeLayout.CSR, edge_types)

    def csc(self, edge_types: list[Any] | None = None, store: bool = False) -> Any:
        return self._converted(EdgeLayout.CSC, edge_types)

    def _converted(self, layout: EdgeLayout, edge_types: list[Any] | None) -> Any:
        graphs, (rows, cols, perms) = self._schema.graphs, (dict[Any, Any]() for _ in range(3))
        for edge_type in graphs if edge_types is None else edge_types:
            if edge_type not in graphs:
                raise InvalidInputError(f"the store has no edges of type {edge_type!r}, only {list(graphs)}")
            row, col, perm = in_layout(graphs[edge_type], layout)
            rows[edge_type], cols[edge_type] = as_tensor(row), as_tensor(col)
            perms[edge_type] = None if perm is None else as_tensor(perm)
        return (rows[None], cols[None], perms[None]) if None in rows else (rows, cols, perms)


def _is_bipartite(edge_type: Any) -> bool:
    return isinstance(edge_type, tuple | list) and edge_type[0] != edge_type[2]


def _holds(graph: Graph, layout: EdgeLayout, given: list[np.ndarray], size: tuple[int, int]) -> bool:
    """Whether these are the graph's own edges in another layout. Storing them would part them from their features."""
    if (graph.num_src, graph.num_dst) != tuple(size):
        return False
    row, col, _ = in_layout(graph, layout)
    return np.array_equal(row, given[0]) and np.array_equal(col, given[1])
