"""`featuredb bench --suite frameworks`: what the adapters cost. docs/pyg.md gives the method."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from .measure import Row, drain, in_turn
from .streams import stock_sage
from .workload import power_law_graph, write_features, write_graph

# The standard workload's shape, small enough to train on for whole epochs. Packing would need far more than 3x.
_NODES = 250_000
_DEGREE = 16
_DIM = 128
_BATCHES = 96
_BATCH_SIZE = 64
_FANOUT = [10, 10, 10]


def _generate(path: Path) -> tuple[featuredb.Database, np.ndarray]:
    """The store, and the seeds of each batch."""
    rng = np.random.default_rng(0)
    graph = power_law_graph(_NODES, _DEGREE, rng)
    write_features(path, _NODES, _DIM)
    write_graph(path, graph.indptr, graph.sources)
    db = featuredb.open(path, "a")
    return db, rng.choice(_NODES, (_BATCHES, _BATCH_SIZE), replace=False)


def _gathering(db: featuredb.Database, batches: list[Any], repeats: int) -> list[Row]:
    """From a mapped table in the page cache, where a gather is fastest and an adapter's share is largest."""
    from featuredb.adapters.dgl import Feature
    from featuredb.adapters.pyg import FeatureStore

    table = db.table("x", io="mmap")
    store = FeatureStore(db, ["x"], io="mmap")
    feature = Feature(table)
    tensors = [batch.n_id for batch in batches]
    arrays = [ids.numpy() for ids in tensors]

    def as_a_loader_does(ids: Any) -> Any:
        (attr,) = store.get_all_tensor_attrs()
        attr.index = ids
        return store.multi_get_tensor([attr])

    cases = {
        "PyG FeatureStore": lambda: drain(map(as_a_loader_does, tensors)),
        "DGL Feature": lambda: drain(map(feature.read, tensors)),
    }
    return in_turn(cases, "Table.gather", lambda: drain(map(table.gather, arrays)), 7 * repeats)


def _replaying(plan: featuredb.Plan, repeats: int) -> list[Row]:
    from torch.utils.data import DataLoader

    from featuredb.adapters.pyg import PlanLoader
    from featuredb.adapters.torch import PlanDataset

    cases = {
        "PyG PlanLoader": lambda: drain(PlanLoader(plan)),
        "PlanDataset in a DataLoader": lambda: drain(DataLoader(PlanDataset(plan), batch_size=None)),
    }
    return in_turn(cases, "Plan.epoch", lambda: drain(plan.epoch()), 2 * repeats)


def _training(db: featuredb.Database, plan: featuredb.Plan, batches: list[Any], repeats: int) -> list[Row]:
    import torch

    from featuredb.adapters.pyg import PlanLoader

    step = stock_sage(_DIM, len(_FANOUT))
    x, y = (torch.from_numpy(db[name][:]) for name in ("x", "y"))
    out = x.new_ones((max(len(batch.n_id) for batch in batches), _DIM))

    def from_ram() -> Iterator[Any]:
        for batch in batches:
            batch.x = torch.index_select(x, 0, batch.n_id, out=out[: len(batch.n_id)])
            batch.y = y[batch.n_id]
            yield batch

    planned = PlanLoader(plan, shuffle=True)
    cases = {"PyG GraphSAGE from a plan": lambda: drain(map(step, planned))}
    return in_turn(cases, "everything in RAM", lambda: drain(map(step, from_ram())), repeats + 1)


def run(folder: Path, repeats: int) -> dict[str, Any]:
    """Works in `folder`, where it needs about 1 GB."""
    if not all(map(importlib.util.find_spec, ("torch", "torch_geometric"))):
        return {"rows": [], "skipped": ["the whole suite, which needs: pip install torch torch_geometric"]}
    import torch
    from torch_geometric.loader import NodeLoader

    from featuredb.adapters import pyg

    db, seeds = _generate(folder / "frameworks.fdb")
    torch.manual_seed(0)
    stores = (pyg.FeatureStore(db, []), pyg.GraphStore(db))
    sampler = pyg.NeighborSampler(db, _FANOUT)
    batches = list(NodeLoader(stores, sampler, torch.from_numpy(seeds).view(-1), batch_size=_BATCH_SIZE))
    plan = pyg.record_plan(db, "train", batches, ["x", "y"], memory="10%", disk="3x")

    rows = [*_gathering(db, batches, repeats), *_replaying(plan, repeats), *_training(db, plan, batches, repeats)]
    return {"rows": rows, "skipped": []}
