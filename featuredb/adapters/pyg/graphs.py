"""PyG's GraphStore over a store's graphs."""

from __future__ import annotations

from functools import partialmethod
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_geometric.data as pyg
from torch_geometric.data.graph_store import EdgeLayout

from ... import Database, Graph, InvalidInputError, Snapshot
from ..._arrays import as_array, as_tensor, stable_order
from ...loader.view import StoreView
from ...schema import with_role
from ...storage.meanings import FEATURES, TIME


class _LaidOut(NamedTuple):
    """All of a graph's edges in one of PyG's layouts, by PyG's names."""

    row: np.ndarray
    col: np.ndarray
    perm: np.ndarray | None
    """Their ids."""


def _expanded(pointers: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(pointers) - 1), np.diff(pointers))


def sorting_times(view: StoreView) -> dict[Any, str]:
    """The nodes' tables called "time", by which neighbours are ordered for PyG's own sampler. There are none if the
    store has any other time, which that sampler would not follow."""
    tables = view.state.tables
    found = {key: name for (key, attr), name in view.node_tables.items() if attr == "time"}
    others = [name for name, table in tables.items() if table.meaning.role == TIME and name not in found.values()]
    is_whole = all(tables[name].shape == (view.num_nodes.get(key),) for key, name in found.items())
    return found if is_whole and not others else {}


def _decompressed(pointers: np.ndarray, others: np.ndarray) -> np.ndarray:
    if not len(pointers) or pointers[0] != 0 or pointers[-1] != len(others) or (pointers[1:] < pointers[:-1]).any():
        raise InvalidInputError(f"the pointers of CSR or CSC edges must rise from 0 to their number, {len(others)}")
    return _expanded(pointers.astype(np.int64))


class GraphStore(pyg.GraphStore):
    """A store's graphs: the one called `graph` has the edge type None; if there is none, `a/to/b` is ("a", "to", "b").

    A graph is stored once and can be read in every layout, which loads all its edges into memory; this package's
    `NeighborSampler` never does. It reads the commit at which it was made, and its own writes.

    Example:
        src, dst, _ = GraphStore(db).coo()
    """

    def __init__(self, db: Database | Snapshot, *, graph: str = "graph") -> None:
        super().__init__()
        self._view = StoreView(db, graph)
        self._views: set[tuple[str, EdgeLayout]] = set()
        """The layouts that the caller believes are stored beside a graph."""
        self._put_as: dict[str, EdgeLayout] = {}

    def refresh(self) -> None:
        """Move to the newest commit, to see what others have written."""
        self._view = self._view.newest()

    def get_all_edge_attrs(self) -> list[pyg.EdgeAttr]:
        """PyG's temporal sampler takes `is_sorted` to mean sorted by time, and refuses to run without it."""
        graphs = self._view.graphs.items()
        attrs = [pyg.EdgeAttr(edge_type, "csc", size=self._size(edge_type, graph)) for edge_type, graph in graphs]
        for attr in attrs:
            attr.is_sorted = bool(sorting_times(self._view))
        return attrs

    def _size(self, edge_type: Any, graph: Graph) -> tuple[int, int]:
        """PyG counts a type's nodes by its first relation, which need not reach the last of them."""
        if not isinstance(edge_type, tuple):
            return graph.num_src, graph.num_dst
        counts = self._view.num_nodes
        return max(graph.num_src, counts.get(edge_type[0], 0)), max(graph.num_dst, counts.get(edge_type[2], 0))

    def _in_layout(self, edge_type: Any, graph: Graph, layout: EdgeLayout) -> _LaidOut:
        """COO is in id order, and has no `perm` unless edges were removed. In CSC, a node's neighbours are in the order
        of their `sorting_times`."""
        colptr, row, e_id = graph.neighbors(np.arange(graph.num_dst))
        col = _expanded(colptr)
        num_src, num_dst = self._size(edge_type, graph)
        if layout == EdgeLayout.CSC:
            name = sorting_times(self._view).get(edge_type[0] if edge_type else None)
            is_timed = name is not None and self._view.state.tables[name].rows >= graph.num_src
            order = np.lexsort((self._view.snapshot[str(name)][:][row], col)) if is_timed else slice(None)
            return _LaidOut(row[order], np.pad(colptr, (0, num_dst - graph.num_dst), "edge"), e_id[order])
        order = stable_order(e_id)
        if layout == EdgeLayout.COO:
            return _LaidOut(row[order], col[order], None if graph.num_edges == graph.num_edge_ids else e_id[order])
        order = order[stable_order(row[order])]
        return _LaidOut(np.r_[0, np.cumsum(np.bincount(row, minlength=num_src))], col[order], e_id[order])

    def _get_edge_index(self, edge_attr: pyg.EdgeAttr) -> tuple[torch.Tensor, torch.Tensor] | None:
        name = self._view.graph_name(edge_attr.edge_type)
        if name not in self._view.graph_names:
            return None
        graph = self._view.snapshot.graph(name)
        if edge_attr.layout == EdgeLayout.COO and edge_attr.is_sorted:
            csc = self._in_layout(edge_attr.edge_type, graph, EdgeLayout.CSC)
            return as_tensor(csc.row), as_tensor(_expanded(csc.col))
        edges = self._in_layout(edge_attr.edge_type, graph, edge_attr.layout)
        return as_tensor(edges.row), as_tensor(edges.col)

    def _put_edge_index(self, edge_index: Any, edge_attr: pyg.EdgeAttr) -> bool:
        """Replace a graph. Edge ids become positions in `edge_index`, unless it is this graph's own CSR or CSC."""
        db = self._view.writable
        name = self._view.graph_name(edge_attr.edge_type)
        layout = edge_attr.layout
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
            if layout != EdgeLayout.COO and name in db.graphs() and self._holds(edge_attr, db.graph(name), given, size):
                self._note_view(name, layout)
            else:
                self._put_as[name] = layout
                self._views -= {(name, other) for other in EdgeLayout}
                is_square = size[0] == size[1] and not _is_bipartite(edge_attr.edge_type)
                tx.put_graph(name, np.stack([src, dst]), int(size[0]) if is_square else (int(size[0]), int(size[1])))
        self.refresh()
        return True

    def _holds(self, edge_attr: pyg.EdgeAttr, graph: Graph, given: list[np.ndarray], size: tuple[int, int]) -> bool:
        """Whether these are the graph's own edges in another layout. Storing them would renumber them."""
        if self._size(edge_attr.edge_type, graph) != tuple(size):
            return False
        edges = self._in_layout(edge_attr.edge_type, graph, edge_attr.layout)
        return all(map(np.array_equal, (edges.row, edges.col), given))

    def _note_view(self, name: str, layout: EdgeLayout) -> None:
        if layout != self._put_as.get(name, EdgeLayout.CSC):
            self._views.add((name, layout))

    @staticmethod
    def _inferred_size(db: Database, edge_attr: pyg.EdgeAttr, row: np.ndarray, col: np.ndarray) -> tuple[int, int]:
        """Enough nodes for the edges, and for the rows of `x`."""
        edge_type = edge_attr.edge_type
        node_types = (edge_type[0], edge_type[2]) if isinstance(edge_type, tuple | list) else (None, None)
        counts = []
        for part, compressed, node_type in zip((row, col), (EdgeLayout.CSR, EdgeLayout.CSC), node_types, strict=True):
            if edge_attr.layout == compressed:
                count = len(part) - 1
            elif len(part):
                count = int(part.max()) + 1
            else:
                count = 0
            features = with_role(db._state, FEATURES, node_type or "")
            counts.append(max(count, len(db[features]) if features else 0))
        return (counts[0], counts[1]) if _is_bipartite(edge_type) else (max(counts), max(counts))

    def _remove_edge_index(self, edge_attr: pyg.EdgeAttr) -> bool:
        """Drops the graph, unless that layout is only a view of it."""
        name = self._view.graph_name(edge_attr.edge_type)
        layout = edge_attr.layout
        if (name, layout) in self._views:
            self._views.remove((name, layout))
            return True
        db = self._view.writable
        with db.write() as tx:
            if name not in db.graphs() or (layout == EdgeLayout.CSR and self._put_as.get(name) != layout):
                return False
            tx.drop(name)
        self.refresh()
        return True

    def _converted(self, layout: EdgeLayout, edge_types: list[Any] | None = None, store: bool = False) -> Any:
        """PyG's own conversions would take the stored order for the edges' ids. `store` writes nothing."""
        graphs = self._view.graphs
        rows = {}
        cols = {}
        perms = {}
        for edge_type in graphs if edge_types is None else edge_types:
            if edge_type not in graphs:
                raise InvalidInputError(f"the store has no edges of type {edge_type!r}, only {list(graphs)}")
            edges = self._in_layout(edge_type, graphs[edge_type], layout)
            if store:
                self._note_view(self._view.graph_name(edge_type), layout)
            rows[edge_type] = as_tensor(edges.row)
            cols[edge_type] = as_tensor(edges.col)
            perms[edge_type] = None if edges.perm is None else as_tensor(edges.perm)
        return (rows[None], cols[None], perms[None]) if None in rows else (rows, cols, perms)

    coo = partialmethod(_converted, EdgeLayout.COO)
    csr = partialmethod(_converted, EdgeLayout.CSR)
    csc = partialmethod(_converted, EdgeLayout.CSC)


def _is_bipartite(edge_type: Any) -> bool:
    return isinstance(edge_type, tuple | list) and edge_type[0] != edge_type[2]
