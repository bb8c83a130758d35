"""Recording a PyG loader's epoch as a plan, and replaying it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader

from ... import Batch, Database, Graph, InvalidInputError, Plan, Request, Table
from ..._arrays import as_array
from ...delivery.device import DeviceTier
from ...loader.epochs import PlanEpochs
from ...loader.order import Place
from ...loader.rows import RowSource
from .features import FeatureStore
from .graphs import GraphStore
from .loaders import SamplingLoader
from .manifest import as_data, as_request
from .sampler import NeighborSampler

_HOOKS = ("collate_fn", "filter_fn", "__iter__")  # where a loader's subclass could change its batches


def _without_fetching(loader: Any, db: Database, graph: str) -> Any:
    """If the loader only samples and reads `db`: a copy that reads nothing."""
    if not isinstance(loader, NodeLoader | LinkLoader) or not isinstance(loader.data, tuple | list):
        return None
    kind = type(loader)
    store, graph_store = loader.data
    if type(store) is not FeatureStore or getattr(store._view.db, "path", None) != db.path:
        return None
    is_stock = all(getattr(kind, name) in (getattr(NodeLoader, name), getattr(LinkLoader, name)) for name in _HOOKS)
    if not is_stock or loader.transform not in (None, store.add_edge_features):
        return None
    sampling = copy.copy(loader)
    stores = FeatureStore(db, [], graph=graph), graph_store
    vars(sampling).update(data=stores, transform=None, persistent_workers=False, _iterator=None)
    vars(sampling)["collate_fn"] = kind.collate_fn.__get__(sampling)  # the copied one is bound to the original
    return sampling


def _request(batch: Any, what: str, features: FeatureStore, added: list[RowSource]) -> Request:
    """It plans the attributes that the batch has, and those `added`."""
    if not isinstance(batch, Data | HeteroData):
        raise InvalidInputError(f"{what} is a {type(batch).__name__}, not PyG's Data or HeteroData")
    planned = [(store, row) for store, row in features._reached(batch) if row.attr in store or row in added]
    if not planned:
        raise InvalidInputError(
            f"{what} reads nothing from the store: it needs an n_id, and a table such as 'x' or 'paper/x' "
            "for its nodes; if the loader gives no n_id, set data.n_id = torch.arange(data.num_nodes) first"
        )
    for store, row in planned:
        if row.by == "e_id":
            features._attributes.check_length(row)
        if row.attr in store:
            _check_rows(store[row.attr], features._table(row.table), store[row.by], f"{row.attr!r} of {what}")
    return as_request(batch, [row for _, row in planned], what)


def _check_rows(value: Any, table: Table, ids: Any, what: str) -> None:
    """By their bytes, so that a NaN equals itself."""
    rows = as_array(value, what)
    stored = table.gather(as_array(ids, f"the ids of {what}"))
    if (rows.dtype, rows.shape, rows.tobytes()) != (stored.dtype, stored.shape, stored.tobytes()):
        raise InvalidInputError(
            f"{what} ({rows.dtype} {rows.shape}) is not the rows of {table!r}, "
            "so a replay would differ. Give a transform that changes it to PlanLoader instead, "
            "or leave it out of attrs= to store it whole with each batch"
        )


def _origins(loader: Any, features: FeatureStore, db: Database) -> list[Graph | Table]:
    """What the loader samples from, as of its own commit. Any other loader is taken to hold the store's graphs."""
    if isinstance(loader, SamplingLoader):
        found = [loader._stages().neighborhoods]
    else:
        samplers = (getattr(loader, name, None) for name in ("node_sampler", "link_sampler"))
        found = [sampler._neighborhoods for sampler in samplers if isinstance(sampler, NeighborSampler)]
    for neighborhoods in found:
        view = neighborhoods.view
        if view.snapshot._store.root == db.path:
            tables = [view.snapshot.table(name) for name in neighborhoods.sources if isinstance(name, str)]
            return [*view.graphs.values(), *map(view.snapshot.graph, view.histories), *tables]
    data = getattr(loader, "data", None)
    graph_store = data[-1] if isinstance(data, tuple | list) else None
    if isinstance(graph_store, GraphStore) and graph_store._view.snapshot._store.root == db.path:
        return list(graph_store._view.graphs.values())
    return list(features._view.graphs.values())


def record_plan(
    db: Database,
    name: str,
    loader: Any,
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
    features = FeatureStore(db, attrs, graph=graph)
    options = {"depends_on": _origins(loader, features, db)} | options
    sampling = _without_fetching(loader, db, graph) if attrs is None else None
    if sampling is not None:
        features, _ = loader.data
        added = features._node_rows if loader.transform is None else features._attributes.rows
        loader = sampling
    elif attrs is None:
        added = [row for row in features._node_rows if row.attr == "x"]
    else:
        added = features._attributes.rows

    def requests() -> Iterator[Request]:  # starts the loader only once create_plan has checked its arguments
        for number, batch in enumerate(loader):
            yield _request(batch, f"batch {number}", features, added)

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
        if self._device is not None:
            self._reading["device"] = DeviceTier(self._device, sends_all=True)

    def _finish(self, batch: Batch, note: Any, place: Place) -> Any:
        data = as_data(batch)
        if self._share.world_size > 1:
            data.is_padding = batch.is_padding
        return data if self._transform is None else self._transform(data)
