"""PyG's FeatureStore over a store's tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch_geometric.data as pyg

from ... import Database, InvalidInputError, OutOfRangeError, Snapshot, Table
from ..._arrays import as_array, as_tensor
from ...loader.view import EdgeType, NodeType, StoreView
from ...schema import UNTYPED
from ...storage.meanings import ID_MAP
from .._rows import are_host_ids, host_rows
from .graphs import sorting_times

_UNSET = pyg.TensorAttr().index


class _TensorAttr(pyg.TensorAttr):
    """PyG's own compares the index with `!=`, which fails for an ndarray and is slow for a tensor."""

    def is_set(self, key: str) -> bool:
        return getattr(self, key) is not _UNSET

    def __eq__(self, other: object) -> bool:
        return isinstance(other, pyg.TensorAttr) and vars(self) == vars(other)


class _UnsortedTimeError(InvalidInputError, RuntimeError):
    """pyg-lib raises RuntimeError where it notices such a time itself, so code that catches that catches this."""


class _ListedAttr(_TensorAttr):
    """One that `get_all_tensor_attrs` gave."""

    def __copy__(self) -> _CopiedAttr:
        return _CopiedAttr(self.group_name, self.attr_name, self.index)


class _CopiedAttr(_TensorAttr):
    """PyG's own sampler reads its `time_attr` whole, through a copy of the listed attribute."""


def _ids(index: Any, count: int) -> np.ndarray:
    """Any of PyG's kinds of index, as ids. The table checks their type and range."""
    if index is None or isinstance(index, slice):
        return np.arange(*(index or slice(None)).indices(count))
    ids = as_array(index, "the index")
    if ids.dtype != bool:
        return ids if ids.size else ids.astype(np.int64)
    if ids.shape != (count,):
        raise InvalidInputError(f"a mask of shape {ids.shape} does not fit a table of {count} rows")
    return np.flatnonzero(ids)


class FeatureStore(pyg.FeatureStore):
    """A store's tables as PyG attributes: `x`, `paper/x`, and by `e_id`, `graph/weight` or `a/to/b/weight`.

    Loaders fetch every table that has a row for each node, or only those named in `attrs` (`"x"` for every type, or
    `"paper/x"`). `graph` names the homogeneous graph. `io` is that of `db.table`, and `cache` is a size for each
    table called `x`, or a dict of sizes by table name.

    It reads the commit at which it was made, and its own writes. Each write is one durable transaction.

    Example:
        rows = FeatureStore(db).get_tensor(None, "x", torch.tensor([3, 1]))
    """

    def __init__(
        self,
        db: Database | Snapshot,
        attrs: Iterable[str] | None = None,
        *,
        graph: str = "graph",
        io: str = "auto",
        cache: int | str | Mapping[str, int | str] | None = None,
    ) -> None:
        super().__init__(_TensorAttr)
        self._attrs = None if attrs is None else frozenset([attrs] if isinstance(attrs, str) else attrs)
        self._io, self._cache = io, cache
        self._tables: dict[str, Table] = {}
        self._follow(StoreView(db, graph))
        names = [*self._node_features.values(), *(n for each in self._edge_features.values() for n in each.values())]
        known = {*names, *(attr for _, attr in self._node_features)}
        known |= {attr for tables in self._edge_features.values() for attr in tables}
        if self._attrs and (unknown := self._attrs - known):
            name = min(unknown)
            raise self._view.not_found(name, f"attrs names {name!r}, which is not a node or edge feature of this store")
        for name in self._node_features.values():  # a bad `io` or `cache` fails here, not in a worker
            self._table(name)

    def _follow(self, view: StoreView) -> None:
        self._view, self._names = view, frozenset(view.snapshot.tables())
        self._node_features: dict[tuple[NodeType, str], str] = {
            key: name for key, name in view.node_tables.items() if self._is_node_feature(name, *key)
        }
        self._edge_features: dict[EdgeType, dict[str, str]] = {
            edge_type: {attr: name for attr, name in view.edge_tables(edge_type).items() if self._wanted(name, attr)}
            for edge_type in view.graphs or [None]
        }
        # PyG's sampler learns the node types from the attributes, so a type without any lists its own ids.
        featured = {node_type for node_type, _ in self._node_features}
        self._bare_types = [node_type for node_type in view.num_nodes if node_type not in featured]

    def _wanted(self, name: str, attr: str) -> bool:
        return self._attrs is None or name in self._attrs or attr in self._attrs

    def _is_node_feature(self, name: str, node_type: NodeType, attr: str) -> bool:
        if self._attrs is not None or attr in ("x", "y"):  # if too short, an error is better than their absence
            return self._wanted(name, attr)
        table = self._view.state.tables[name]
        return table.meaning.role != ID_MAP and table.rows >= self._view.num_nodes.get(node_type, 0)

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            if isinstance(self._cache, Mapping):
                cache = self._cache.get(name)
            else:
                cache = self._cache if name.rpartition("/")[2] == "x" else None
            self._tables[name] = self._view.snapshot.table(name, self._io, cache)
        return self._tables[name]

    def _changed(self, name: str) -> bool:
        self._tables.pop(name, None)  # the others keep their caches
        self._follow(self._view.newest())
        return True

    def refresh(self) -> None:
        """Move to the newest commit, to see what others have written."""
        self._tables = {}
        self._follow(self._view.newest())

    def add_edge_features(self, batch: Any) -> Any:
        """Add the edge features to a batch, by its `e_id`. Give it to a loader as `transform=`."""
        for store in batch.edge_stores:
            edge_type = None if isinstance(batch, pyg.Data) else store._key
            for attr, name in self._edge_features.get(edge_type, {}).items():
                if "e_id" in store:  # a bidirectional sample may have none, and then as in PyG no edge features
                    store[attr] = self._edge_table(edge_type, name).gather(store.e_id)
        return batch

    def _edge_table(self, edge_type: EdgeType, name: str) -> Table:
        table, graph = self._table(name), self._view.graphs.get(edge_type)
        if graph is not None and len(table) != graph.num_edge_ids:
            sizes = f"{len(table):,} rows, but its graph has {graph.num_edge_ids:,} edge ids"
            raise InvalidInputError(f"{name!r} has {sizes}")
        return table

    def get_all_tensor_attrs(self) -> list[pyg.TensorAttr]:
        """The node features. They are new objects each time, since loaders set their `index`."""
        keys = [*self._node_features, *((node_type, "n_id") for node_type in self._bare_types)]
        return [_ListedAttr(*key) for key in keys]

    def _is_own_ids(self, attr: pyg.TensorAttr) -> bool:
        return attr.attr_name == "n_id" and attr.group_name in self._bare_types

    def _get_tensor(self, attr: pyg.TensorAttr) -> torch.Tensor:
        index = attr.index
        if index is None and type(attr) is _CopiedAttr and attr.attr_name != "time":
            self._refuse_other_time()
        if self._is_own_ids(attr):
            return as_tensor(_ids(index, self._view.num_nodes[attr.group_name]))
        table = self._table(self._view.table_of(attr.group_name, attr.attr_name))
        if are_host_ids(index):
            return host_rows(table, index)
        if index is None or isinstance(index, slice):
            return as_tensor(table[index or slice(None)])
        return as_tensor(table.gather(_ids(index, len(table))))

    def _multi_get_tensor(self, attrs: list[pyg.TensorAttr]) -> list[torch.Tensor]:
        if not attrs:  # a typed sampler's time_attr that no nodes have
            self._refuse_other_time()
        return [self._get_tensor(attr) for attr in attrs]

    def _refuse_other_time(self) -> None:
        """PyG's own sampler trusts that GraphStore's order is by its `time_attr`, whichever that is."""
        if sorting_times(self._view):
            raise _UnsortedTimeError(
                'PyG\'s own sampler can follow only time_attr="time" over these stores; for another, use this '
                "package's NeighborLoader or NeighborSampler. To read a whole table, call get_tensor(group, name, None)"
            )

    def _get_tensor_size(self, attr: pyg.TensorAttr) -> torch.Size | None:
        if self._is_own_ids(attr):
            shape: tuple[int, ...] = (self._view.num_nodes[attr.group_name],)
        elif (name := self._view.table_of(attr.group_name, attr.attr_name)) in self._names:
            shape = self._table(name).shape
        else:
            return None
        return torch.Size(shape if attr.index is None else _ids(attr.index, shape[0]).shape + shape[1:])

    def _put_tensor(self, tensor: Any, attr: pyg.TensorAttr) -> bool:
        """Without an index, replace the table. With one, update those rows, and add those that follow its end."""
        db, name = self._view.writable, self._view.table_of(attr.group_name, attr.attr_name)
        rows = as_array(tensor, f"the rows for {name!r}")
        with db.write() as tx:
            if attr.index is None:
                tx.put(name, rows)
            else:
                _write_rows(tx, name, len(db[name]) if name in db else None, attr.index, rows)
            if self._is_new_type(db, attr.group_name):
                tx.declare(name, of=attr.group_name or UNTYPED)
        return self._changed(name)

    def _is_new_type(self, db: Database, group: Any) -> bool:
        """In PyG a group's first tensor says how many nodes it has, whatever it is called."""
        if not isinstance(group, str | None) or group == self._view.graph or group in db.graphs():
            return False
        return (self._view.stored_type(group) or None) not in db.schema.node_types

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """The same as `put_tensor`. PyG's default would drop the table's other rows first."""
        return self.put_tensor(tensor, *args, **kwargs)

    def _remove_tensor(self, attr: pyg.TensorAttr) -> bool:
        db, name = self._view.writable, self._view.table_of(attr.group_name, attr.attr_name)
        with db.write() as tx:
            if name not in db.tables():
                return False
            count = len(db[name])
            if attr.index is not None and not np.array_equal(np.unique(_ids(attr.index, count)), np.arange(count)):
                raise InvalidInputError(f"cannot remove only some rows of {name!r}; index=None drops the whole table")
            tx.drop(name)
        return self._changed(name)


def _write_rows(tx: Any, name: str, stored: int | None, index: Any, rows: np.ndarray) -> None:
    count = stored or 0
    if isinstance(index, slice):  # unlike a read, it may reach past the end
        reach = index.stop if index.stop is not None else max(index.start or 0, 0) + len(rows) * (not count)
        ids = _ids(index, max(count, reach))
    else:
        ids = _ids(index, count)
    if ids.dtype.kind not in "iu" or rows.shape[: ids.ndim] != ids.shape:
        raise InvalidInputError(f"cannot write rows {rows.shape} to {name!r} at a {ids.dtype} index {ids.shape}")
    ids, rows = ids.reshape(-1), rows.reshape(ids.size, *rows.shape[ids.ndim :])
    new = np.flatnonzero((ids >= count) | (stored is None))
    new = new[np.argsort(ids[new])]
    if len(wrong := np.flatnonzero(ids[new] != np.arange(count, count + len(new)))):
        raise OutOfRangeError(
            f"cannot write row {ids[new[wrong[0]]]} of {name!r}: it has {count} rows, "
            "and new ones must follow them with no gap or repeat"
        )
    if stored is None:
        tx.put(name, rows[new])
    elif len(new):
        tx.append(name, rows[new])
    if len(new) < len(ids):
        tx.update(name, ids[ids < count], rows[ids < count])
