"""Recording a PyG loader's epoch as a plan, and replaying it.

A batch's payload has the key "pyg": UTF-8 JSON, `[is_hetero, [[type, {attribute: [kind, value]}], ...]]`, where the
type is null, a node type or an edge type. The kinds: "rows" and "ids" name a planned table, "tensor" and "array"
name another key of the payload, and "json" gives the value itself.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader

from .. import Database, InvalidInputError, Plan, Request, Table
from .._arrays import as_array
from ._pyg_features import FeatureStore
from .torch import PlanDataset, TensorBatch

_MANIFEST = "pyg"
_HOOKS = ("collate_fn", "filter_fn", "__iter__")  # where a loader's subclass could change its batches


def _same_bytes(left: np.ndarray, right: np.ndarray) -> bool:
    if left.dtype != right.dtype or left.shape != right.shape:
        return False
    return left.tobytes() == right.tobytes()  # so that a NaN equals itself


def _without_fetching(loader: Any, db: Database, graph: str) -> tuple[Any, FeatureStore, bool] | None:
    """If the loader only samples and reads `db`: a copy that reads nothing, its store, and whether it adds edges."""
    if not isinstance(loader, NodeLoader | LinkLoader) or not isinstance(loader.data, tuple | list):
        return None
    kind, (store, graph_store) = type(loader), loader.data
    if type(store) is not FeatureStore or getattr(store._schema.db, "path", None) != db.path:
        return None
    is_stock = all(getattr(kind, name) in (getattr(NodeLoader, name), getattr(LinkLoader, name)) for name in _HOOKS)
    if not is_stock or loader.transform not in (None, store.add_edge_features):
        return None
    sampling = copy.copy(loader)
    stores = FeatureStore(db, [], graph=graph), graph_store
    vars(sampling).update(data=stores, transform=None, persistent_workers=False, _iterator=None)
    vars(sampling)["collate_fn"] = kind.collate_fn.__get__(sampling)  # the copied one is bound to the original
    return sampling, store, loader.transform is not None


class _Recorder:
    """Splits batches into the ids of rows that the store holds, and a payload of all the rest."""

    def __init__(self, features: FeatureStore, adds: Callable[[str, bool], bool]) -> None:
        """`adds(attribute, is_edge)` says whether to plan a table that the batch itself lacks."""
        self._features, self._adds = features, adds

    def _tables(self, key: Any, store: Any, is_hetero: bool) -> Iterator[tuple[str, str, Table]]:
        """The attribute, the attribute that indexes it, and the table, for each that this store takes from one."""
        features = self._features
        if is_hetero and key is None:
            return
        for (node_type, attr), name in features._node_features.items():
            if node_type == key and "n_id" in store and (attr in store or self._adds(attr, False)):
                yield attr, "n_id", features._table(name)
        for attr, name in features._edge_features.get(key, {}).items():
            if "e_id" in store and (attr in store or self._adds(attr, True)):
                yield attr, "e_id", features._edge_table(key, name)

    def request(self, number: int, batch: Any) -> Request:
        if not isinstance(batch, Data | HeteroData):
            raise InvalidInputError(f"batch {number} is a {type(batch).__name__}, not PyG's Data or HeteroData")
        is_hetero, manifest = isinstance(batch, HeteroData), []
        ids: dict[str, np.ndarray] = {}
        payload: dict[str, np.ndarray] = {}
        for store in batch.stores:
            fields = {}
            for attr, index, table in self._tables(store._key, store, is_hetero):
                ids[table.name] = as_array(store[index], index)
                if attr in store:
                    _check_rows(store[attr], table, ids[table.name], f"{attr!r} of batch {number}")
                fields[attr] = ("rows", table.name)
                if isinstance(store[index], torch.Tensor) and store[index].dtype == torch.int64:
                    fields[index] = ("ids", table.name)
            for attr, value in store.items():
                if attr not in fields:
                    fields[attr] = _kept(value, payload, f"{attr!r} of batch {number}")
            manifest.append((store._key, fields))
        if not ids:
            raise InvalidInputError(
                f"batch {number} reads nothing from the store: it needs an n_id, and a table such as 'x' or 'paper/x' "
                "for its nodes; if the loader gives no n_id, set data.n_id = torch.arange(data.num_nodes) first"
            )
        payload[_MANIFEST] = np.frombuffer(json.dumps([is_hetero, manifest]).encode(), np.uint8)
        return Request(ids, payload)


def _check_rows(value: Any, table: Table, ids: np.ndarray, what: str) -> None:
    rows = as_array(value, what)
    if not _same_bytes(rows, table.gather(ids)):
        raise InvalidInputError(
            f"{what} ({rows.dtype} {rows.shape}) is not the rows of {table!r}, "
            "so a replay would differ. Give a transform that changes it to PlanLoader instead, "
            "or leave it out of attrs= to store it whole with each batch"
        )


def _kept(value: Any, payload: dict[str, np.ndarray], what: str) -> tuple[str, Any]:
    """A field of the manifest. An array goes into `payload`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        key = str(len(payload))
        payload[key] = as_array(value.as_tensor() if hasattr(value, "as_tensor") else value, what)  # an EdgeIndex
        return "tensor" if isinstance(value, torch.Tensor) else "array", key
    try:
        json.dumps(value := value.item() if isinstance(value, np.generic) else value)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"{what} is a {type(value).__name__}, but a plan holds only dense tensors, numbers, text and lists; "
            "make it in PlanLoader's transform instead"
        ) from error
    return "json", value


def record_plan(
    db: Database,
    name: str,
    loader: Iterable[Any],
    attrs: Iterable[str] | None = None,
    *,
    graph: str = "graph",
    **options: Any,
) -> Plan:
    """Run `loader` for one epoch and store its batches as a plan. `options` are those of `db.create_plan`.

    An attribute that has a table in `db` is planned by `n_id` or `e_id`; all else is stored with the batch. `attrs`
    names the tables to plan, as for `FeatureStore`. Without it they are those that the batches have, and `x`.

    A loader over this package's `FeatureStore` only samples. Rows that any other gives are checked against the table.
    """
    batches, features = loader, FeatureStore(db, attrs, graph=graph)
    recorder = _Recorder(features, lambda attr, is_edge: attrs is not None or (attr == "x" and not is_edge))
    if attrs is None and (shortcut := _without_fetching(loader, db, graph)):
        batches, features, has_edges = shortcut
        recorder = _Recorder(features, lambda attr, is_edge: has_edges or not is_edge)

    def requests() -> Iterator[Request]:  # starts the loader only once create_plan has checked its arguments
        for number, batch in enumerate(batches):
            yield recorder.request(number, batch)

    return db.create_plan(name, requests(), **options)


def _as_data(batch: TensorBatch) -> Data | HeteroData:
    if _MANIFEST not in batch.payload:
        raise InvalidInputError("this plan was not made by record_plan; read it with plan.epoch or PlanDataset")
    is_hetero, manifest = json.loads(batch.payload[_MANIFEST].numpy().tobytes())
    sources = {"rows": batch.features, "ids": batch.ids, "tensor": batch.payload, "array": batch.payload}
    data = HeteroData() if is_hetero else Data()
    for key, fields in manifest:
        if key is None:
            store = data.stores[0]
        else:
            store = data.get_node_store(key) if isinstance(key, str) else data.get_edge_store(*key)
        for attr, (kind, value) in fields.items():
            found = value if kind == "json" else sources[kind][value]
            store[attr] = as_array(found, attr) if kind == "array" else found
    return data


class PlanLoader:
    """Replays a plan from `record_plan` as `Data` or `HeteroData`, in place of the loader that it recorded.

    Each pass is the next epoch. `transform` is applied to each batch, and with a `device` the batch arrives there.
    `options` are those of `PlanDataset`. Native threads read ahead, so it needs no workers.
    """

    def __init__(
        self, plan: Plan, *, transform: Callable[[Any], Any] | None = None, device: Any = None, **options: Any
    ) -> None:
        self._dataset = PlanDataset(plan, device=device, **options)
        self._transform, self._device, self._was_cut_short = transform, device, False

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        if self._was_cut_short:
            self.set_epoch(self.epoch + 1)
        self._was_cut_short, epoch = True, self.epoch
        for batch in self._dataset:
            data = _as_data(batch)
            data = data if self._device is None else data.to(self._device)
            yield data if self._transform is None else self._transform(data)
        self.set_epoch(epoch + 1)

    @property
    def epoch(self) -> int:
        """The number of the running epoch, or else of the next."""
        return self._dataset.epoch

    def set_epoch(self, epoch: int) -> None:
        self._dataset.set_epoch(epoch)
        self._was_cut_short = False

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its batches have been yielded."""
        return self._dataset.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from where `state` was taken."""
        self._dataset.load_state_dict(state)
        self._was_cut_short = False
