"""`featuredb doctor --gpu`: every path that touches a device, against what the CPU gives."""

from __future__ import annotations

import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import featuredb

from .upkeep import CODECS

_NODES = 6000
_CLASSES = 4
_BUDGETS: dict[str, Any] = {"memory": "20%", "device_memory": "2%", "io": "pread"}


def _generate(db: featuredb.Database) -> None:
    rng = np.random.default_rng(0)
    x = rng.random((_NODES, 64), np.float32)
    with db.write() as tx:
        tx.put("x", x)
        tx.put("y", x[:, :_CLASSES].argmax(1))
        tx.put_graph("graph", rng.integers(_NODES, size=(2, 4 * _NODES)), _NODES)
        for split, ids in zip(("train", "val"), np.split(np.arange(2000), 2), strict=True):
            tx.put(f"{split}_idx", ids)
        for codec in CODECS:
            tx.put(codec, np.float32(x < rng.random((_NODES, 1)) ** 4) if codec in ("bits", "sparse") else x, codec)
    db.propagate("x", "x1", progress=False)
    db.create_plan("p", _batches("x", *CODECS), memory="10%", disk="1x", progress=False)


def _batches(*tables: str) -> list[dict[str, Any]]:
    return [
        dict.fromkeys(tables, ids) for ids in (np.random.default_rng(0).random((24, 500)) ** 3 * _NODES).astype(int)
    ]


def _expect(found: torch.Tensor, device: torch.device, expected: Any) -> None:
    torch.testing.assert_close(found, torch.as_tensor(expected).to(device), rtol=0, atol=0)


def _gather(db: featuredb.Database, device: torch.device) -> None:
    _expect(db["x"].gather(torch.arange(0, _NODES, 3, device=device)), device, db["x"][::3])


def _rows(db: featuredb.Database, device: torch.device, batches: Any) -> None:
    """The rows are copied at once, behind other work, and compared once later batches have reused their memory."""
    busy = torch.ones(512, 512, device=device)
    copies = []
    for batch in batches:
        torch.mm(busy, busy)
        copies += [(name, batch.ids[name], rows.clone()) for name, rows in batch.features.items()]
    for name, ids, rows in copies:
        _expect(rows, device, db[name][torch.as_tensor(ids).cpu()])


def _stream(table: str, db: featuredb.Database, device: torch.device) -> None:
    _rows(db, device, db.stream(_batches(table), device=device, **_BUDGETS))


def _plan(db: featuredb.Database, device: torch.device) -> None:
    _rows(db, device, db.plan("p").epoch(0, shuffle=True, device=device, device_memory="2%"))


def _datasets(db: featuredb.Database, device: torch.device) -> None:
    from featuredb.adapters.torch import PlanDataset, StreamDataset

    _rows(db, device, PlanDataset(db.plan("p"), device=device))
    _rows(db, device, StreamDataset(db, lambda epoch: _batches("x"), device=device, **_BUDGETS))


def _loader(db: featuredb.Database, device: torch.device) -> None:
    from featuredb.adapters.pyg import NeighborLoader, PlanLoader, record_plan

    make = partial(NeighborLoader, db, [3, 3], "train_idx", batch_size=100, seed=0)
    plan = record_plan(db, "recorded", make(), progress=False)
    for loaders in (
        (make(device=device, **_BUDGETS), make()),
        (make(device=device, last_hop="x1", **_BUDGETS), make(last_hop="x1")),
        (PlanLoader(plan, device=device), PlanLoader(plan)),
    ):
        for there, here in zip(*loaders, strict=True):
            for key in ("x", "y", "edge_index", "n_id", "input_id"):
                _expect(there[key], device, here[key])


def _inference(db: featuredb.Database, device: torch.device) -> None:
    from torch_geometric.nn import GATConv, GCNConv, SAGEConv

    from featuredb.adapters.pyg import infer

    layers = [GCNConv(64, 16), torch.relu, GATConv(16, 8, 2), SAGEConv(16, 4, aggr="max")]
    there, here = (infer(layers, db, "out", device=place, replace=True, progress=False)[:] for place in (device, "cpu"))
    np.testing.assert_allclose(there, here, atol=1e-2 * np.abs(here).max())


def _training(db: featuredb.Database, device: torch.device) -> None:
    import gnn

    for model in ("bls-gan", "as-gcn"):
        train = partial(gnn.train, db, model=model, hidden=16, dropout=0.0, epochs=1, progress=False)
        losses = [train(device=str(place)).history[0]["loss"] for place in (device, "cpu")]
        np.testing.assert_allclose(losses[0], losses[1], rtol=0.02)


class _DeviceCheck(NamedTuple):
    subject: str
    run: Callable[[featuredb.Database, torch.device], None]
    needs: str = "torch"


_CHECKS = [
    _DeviceCheck("gather", _gather),
    _DeviceCheck("stream of float32", partial(_stream, "x")),
    *(_DeviceCheck(f"stream of {codec}", partial(_stream, codec)) for codec in CODECS),
    _DeviceCheck("plan", _plan),
    _DeviceCheck("torch datasets", _datasets),
    _DeviceCheck("PyG loader", _loader, needs="torch_geometric"),
    _DeviceCheck("inference", _inference, needs="torch_geometric"),
    _DeviceCheck("training", _training),
]


def checks(folder: str, name: str) -> Iterator[tuple[str, str]]:
    """Each path, and "ok", "skipped: ..." or "FAILED: ..."."""
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise featuredb.InvalidInputError(f"torch cannot use {name!r}: {str(error).splitlines()[0]}") from error
    with tempfile.TemporaryDirectory(prefix="featuredb-doctor-", dir=folder) as temporary:
        db = featuredb.open(f"{temporary}/g.fdb", "a")
        _generate(db)
        for subject, check, module in _CHECKS:
            if importlib.util.find_spec(module) is None:
                yield subject, f"skipped: it needs {module}"
                continue
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    check(db, device)
            except Exception as error:
                yield subject, f"FAILED: {type(error).__name__}: {' '.join(str(error).split())}"
            else:
                yield subject, "ok"
