"""Recording a PyG loader's epoch as a plan, and replaying it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader

from ... import Batch, Database, Graph, InvalidInputError, Plan, Request, Table
from ..._arrays import as_array
from ...loader.epochs import PlanEpochs
from ...loader.order import Place
from .features import FeatureStore
from .graphs import GraphStore
from .loaders import SamplingLoader
from .manifest import as_data, as_request
from .sampler import NeighborSampler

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
    if type(store) is not FeatureStore or getattr(store._view.db, "path", None) != db.path:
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

        def checked(store: Any) -> Iterator[tuple[str, str, str]]:
            for attr, index, table in self._tables(store._key, store, isinstance(batch, HeteroData)):
                if attr in store:
                    _check_rows(store[attr], table, as_array(store[index], index), f"{attr!r} of batch {number}")
                yield attr, index, table.name

        request = as_request(batch, checked, f"batch {number}")
        if not request.ids:
            raise InvalidInputError(
                f"batch {number} reads nothing from the store: it needs an n_id, and a table such as 'x' or 'paper/x' "
                "for its nodes; if the loader gives no n_id, set data.n_id = torch.arange(data.num_nodes) first"
            )
        return request


def _check_rows(value: Any, table: Table, ids: np.ndarray, what: str) -> None:
    rows = as_array(value, what)
    if not _same_bytes(rows, table.gather(ids)):
        raise InvalidInputError(
            f"{what} ({rows.dtype} {rows.shape}) is not the rows of {table!r}, "
            "so a replay would differ. Give a transform that changes it to PlanLoader instead, "
            "or leave it out of attrs= to store it whole with each batch"
        )


def _origins(loader: Any, features: FeatureStore, db: Database) -> list[Graph | Table]:
    """What the loader samples from, as of its own commit. Any other loader is taken to hold the store's graphs."""
    samplers = (getattr(loader, name, None) for name in ("node_sampler", "link_sampler"))
    found = [sampler._neighborhoods for sampler in samplers if isinstance(sampler, NeighborSampler)]
    for each in [loader._stages().neighborhoods] if isinstance(loader, SamplingLoader) else found:
        if each.view.snapshot._store.root == db.path:
            return [*each.view.graphs.values(), *map(each.view.snapshot.table, each.tables)]
    view, data = features._view, getattr(loader, "data", None)
    if isinstance(data, tuple | list) and isinstance(data[-1], GraphStore):
        view = data[-1]._view if data[-1]._view.snapshot._store.root == db.path else view
    return list(view.graphs.values())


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

    A loader over this package's `FeatureStore` only samples. Rows that any other gives are checked against the
    table.

    The plan depends on the graphs that the loader samples, and on its times and weights, unless `depends_on` is
    given.

    `name` names the plan, and `graph` the homogeneous graph.

    Raises:
        InvalidInputError: a batch lacks `n_id`, or its rows differ from the table's.

    Example:
        plan = record_plan(db, "train", loader, memory="10%", disk="3x")
    """
    batches, features = loader, FeatureStore(db, attrs, graph=graph)
    recorder = _Recorder(features, lambda attr, is_edge: attrs is not None or (attr == "x" and not is_edge))
    options = {"depends_on": _origins(loader, features, db)} | options
    if attrs is None and (shortcut := _without_fetching(loader, db, graph)):
        batches, features, has_edges = shortcut
        recorder = _Recorder(features, lambda attr, is_edge: has_edges or not is_edge)

    def requests() -> Iterator[Request]:  # starts the loader only once create_plan has checked its arguments
        for number, batch in enumerate(batches):
            yield recorder.request(number, batch)

    return db.create_plan(name, requests(), **options)


class PlanLoader(PlanEpochs):
    """Replays a plan from `record_plan` as `Data` or `HeteroData`, in place of the loader that it recorded.

    Each pass is the next epoch. `transform` is applied to each batch, and with a `device` the batch arrives there.
    `options` are those of `PlanDataset`. Native threads read ahead, so it needs no workers.

    Example:
        for batch in PlanLoader(record_plan(db, "train", loader), shuffle=True):
            out = model(batch.x, batch.edge_index)
    """

    def __init__(self, plan: Plan, *, transform: Callable[[Any], Any] | None = None, **options: Any) -> None:
        super().__init__(plan, **options)
        self._transform = transform

    def _finish(self, batch: Batch, note: Any, place: Place) -> Any:
        data = as_data(batch)
        if self._options["world_size"] != 1:
            data.is_padding = batch.is_padding
        data = data if self._device is None else data.to(self._device)
        return data if self._transform is None else self._transform(data)
