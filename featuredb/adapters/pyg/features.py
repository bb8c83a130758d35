"""PyG's FeatureStore over a store's tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch_geometric.data as pyg

from ... import Database, InvalidInputError, OutOfRangeError, Snapshot, Table
from ..._arrays import as_array, as_tensor
from ...loader.rows import Attributes, RowSource
from ...loader.view import StoreView
from ...schema import UNTYPED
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
        self._io = io
        self._cache = cache
        self._tables: dict[str, Table] = {}
        self._follow(StoreView(db, graph), attrs)
        self._attributes.check_names()
        for row in self._node_rows:  # a bad `io` or `cache` fails here, not in a worker
            self._table(row.table)

    def _follow(self, view: StoreView, attrs: Iterable[str] | None) -> None:
        self._view = view
        self._attributes = Attributes(view, attrs, is_remote=True)
        self._node_rows = [row for row in self._attributes.rows if row.by == "n_id"]
        # PyG's sampler learns the node types from the attributes, so a type without any lists its own ids.
        featured = {row.owner for row in self._node_rows}
        self._bare_types = [node_type for node_type in view.num_nodes if node_type not in featured]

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
        self._follow(self._view.newest(), self._attributes.names)
        return True

    def refresh(self) -> None:
        """Move to the newest commit, to see what others have written."""
        self._tables = {}
        self._follow(self._view.newest(), self._attributes.names)

    def _reached(self, batch: Any) -> list[tuple[Any, RowSource]]:
        """Each attribute whose ids the batch has, after the part of it that has them. A bidirectional sample may have
        no `e_id`, and then as in PyG no edge features."""
        stores = {store._key: store for store in (*batch.node_stores, *batch.edge_stores)}
        return [(stores[row.owner], row) for row in self._attributes.rows if row.by in stores.get(row.owner, ())]

    def add_edge_features(self, batch: Any) -> Any:
        """Add the edge features to a batch, by its `e_id`. Give it to a loader as `transform=`."""
        for store, row in self._reached(batch):
            if row.by == "e_id":
                self._attributes.check_length(row)
                store[row.attr] = self._table(row.table).gather(store.e_id)
        return batch

    def get_all_tensor_attrs(self) -> list[pyg.TensorAttr]:
        """The node features. They are new objects each time, since loaders set their `index`."""
        own_ids = [_ListedAttr(node_type, "n_id") for node_type in self._bare_types]
        return [*(_ListedAttr(row.owner, row.attr) for row in self._node_rows), *own_ids]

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
        else:
            name = self._view.table_of(attr.group_name, attr.attr_name)
            if name not in self._view.state.tables:
                return None
            shape = self._table(name).shape
        return torch.Size(shape if attr.index is None else _ids(attr.index, shape[0]).shape + shape[1:])

    def _put_tensor(self, tensor: Any, attr: pyg.TensorAttr) -> bool:
        """Without an index, replace the table. With one, update those rows, and add those that follow its end."""
        db = self._view.writable
        name = self._view.table_of(attr.group_name, attr.attr_name)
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

    update_tensor = pyg.FeatureStore.put_tensor  # PyG's own would drop the table's other rows first

    def _remove_tensor(self, attr: pyg.TensorAttr) -> bool:
        db = self._view.writable
        name = self._view.table_of(attr.group_name, attr.attr_name)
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
        reach = index.stop
        if reach is None:
            reach = max(index.start or 0, 0) + (0 if count else len(rows))
        ids = _ids(index, max(count, reach))
    else:
        ids = _ids(index, count)
    if ids.dtype.kind not in "iu" or rows.shape[: ids.ndim] != ids.shape:
        raise InvalidInputError(f"cannot write rows {rows.shape} to {name!r} at a {ids.dtype} index {ids.shape}")
    rows = rows.reshape(ids.size, *rows.shape[ids.ndim :])
    ids = ids.reshape(-1)
    new = np.flatnonzero((ids >= count) | (stored is None))
    new = new[np.argsort(ids[new])]
    wrong = np.flatnonzero(ids[new] != np.arange(count, count + len(new)))
    if len(wrong):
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
