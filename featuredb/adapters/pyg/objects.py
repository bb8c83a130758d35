"""PyG's Data and HeteroData: made from a batch's fields, stored for a while, or standing in for a store."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from ..._arrays import as_tensor
from ...loader.rows import Attributes
from ...loader.view import StoreView


def assembled(stores: dict[Any, dict[str, Any]], is_typed: bool) -> Data | HeteroData:
    """`stores` has the attributes of each node type and edge type, and under None those of the whole."""
    data = HeteroData() if is_typed else Data()
    for key, fields in stores.items():
        if key is None:
            store = data._global_store if is_typed else data._store
        else:
            store = data.get_node_store(key) if isinstance(key, str) else data.get_edge_store(*key)
        store._mapping.update(fields)  # setting them one by one takes several times as long
    return data


def outline(view: StoreView, attributes: Attributes) -> Data | HeteroData:
    """The store's types, counts and shapes, in tensors that hold nothing."""
    stores: dict[Any, dict[str, Any]] = {key: {"num_nodes": count} for key, count in view.num_nodes.items()}
    for key, graph in view.graphs.items():
        stores.setdefault(key, {})["edge_index"] = torch.empty((2, graph.num_edges), dtype=torch.int64, device="meta")
    for row in attributes.rows + attributes.histories:
        table = view.state.tables[row.table]
        count = view.graphs[row.owner].num_edges if row.by == "e_id" else view.num_nodes[row.owner]
        dtype = as_tensor(np.empty(0, table.numpy_dtype)).dtype
        stores[row.owner][row.attr] = torch.empty((count, *table.row_shape), dtype=dtype, device="meta")
    return assembled(stores, not view.is_homogeneous)


def _remove(folder: str, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)


class StoredData:
    """A temporary store of the object's nodes and edges, which lasts as long as this does in its own process."""

    def __init__(self, data: Data | HeteroData, folder: Any) -> None:
        from ...ingest import import_data

        self.constants: dict[Any, dict[str, Any]] = {}
        """What has no row for each node or edge, which PyG gives to every batch."""
        stores: dict[Any, dict[str, Any]] = {}
        for store in data.stores:
            has_nodes = any(store is nodes for nodes in data.node_stores)
            has_edges = "edge_index" in store or "adj_t" in store
            kept = {"num_nodes": store.num_nodes} if has_nodes else {}
            stores[store._key] = kept
            for attr, value in store.items():
                is_graph = attr in ("edge_index", "adj_t")
                is_array = not is_graph and isinstance(value, torch.Tensor | np.ndarray)  # PyG 2.6 fails on adj_t
                is_rows = is_array and (
                    (has_nodes and store.is_node_attr(attr)) or (has_edges and store.is_edge_attr(attr))
                )
                if is_graph or (is_rows and attr != "edge_label_index"):
                    kept[attr] = value
                elif attr != "num_nodes":
                    self.constants.setdefault(store._key, {})[attr] = value
            if not has_edges and (isinstance(data, Data) or isinstance(store._key, tuple)):
                kept["edge_index"] = torch.empty((2, 0), dtype=torch.int64)
        made = tempfile.mkdtemp(prefix="featuredb-data-", dir=folder)
        weakref.finalize(self, _remove, made, os.getpid())
        self.path = os.path.join(made, "data.fdb")
        # A batch has the object's own values, as PyG's has, so nothing is reinterpreted or questioned.
        has_labels = any("y" in stores[store._key] and store.is_node_attr("y") for store in data.node_stores)
        import_data(
            assembled(stores, isinstance(data, HeteroData)),
            self.path,
            negative_labels="unchanged" if has_labels else None,
            allow_leaks=True,
            progress=False,
        )
