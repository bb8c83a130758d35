"""`featuredb bench --suite frameworks`: what the adapters cost. docs/pyg.md gives the method."""

from __future__ import annotations

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from .streams import stock_sage
from .workload import _power_law_graph, _write_features, _write_graph

# The standard workload's shape, small enough to train on for whole epochs. Packing would need far more than 3x.
_NODES, _DEGREE, _DIM, _BATCHES, _BATCH_SIZE, _FANOUT = 250_000, 16, 128, 96, 64, [10, 10, 10]

Row = dict[str, Any]


def _drain(items: Iterable[Any]) -> None:
    for _ in items:
        pass


def _compare(cases: dict[str, Callable[[], Any]], baseline: str, bare: Callable[[], Any], rounds: int) -> list[Row]:
    """Each round runs all of them, in the opposite order to the round before. The first only warms."""
    contenders = [(baseline, bare), *cases.items()]
    seconds: dict[str, list[float]] = {name: [] for name, _ in contenders}
    for _ in range(1 + rounds):
        for name, work in contenders:
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)
        contenders.reverse()
    return [
        {
            "case": name,
            "seconds": statistics.median(seconds[name][1:]),
            "baseline": baseline,
            "ratio": statistics.median(np.divide(seconds[name], seconds[baseline])[1:].tolist()),
        }
        for name in cases
    ]


def _generate(path: Path) -> tuple[featuredb.Database, np.ndarray]:
    """The store, and the seeds of each batch."""
    rng = np.random.default_rng(0)
    indptr, sources = _power_law_graph(_NODES, _DEGREE, rng)
    _write_features(path, _NODES, _DIM)
    _write_graph(path, indptr, sources)
    db = featuredb.open(path, "a")
    return db, rng.choice(_NODES, (_BATCHES, _BATCH_SIZE), replace=False)


def _gathering(db: featuredb.Database, batches: list[Any], repeats: int) -> list[Row]:
    """From a mapped table in the page cache, where a gather is fastest and an adapter's share is largest."""
    from featuredb.adapters.dgl import Feature
    from featuredb.adapters.pyg import FeatureStore

    table, store = db.table("x", io="mmap"), FeatureStore(db, ["x"], io="mmap")
    feature, tensors = Feature(table), [batch.n_id for batch in batches]
    arrays = [ids.numpy() for ids in tensors]

    def as_a_loader_does(ids: Any) -> Any:
        (attr,) = store.get_all_tensor_attrs()
        attr.index = ids
        return store.multi_get_tensor([attr])

    cases = {
        "PyG FeatureStore": lambda: _drain(map(as_a_loader_does, tensors)),
        "DGL Feature": lambda: _drain(map(feature.read, tensors)),
    }
    return _compare(cases, "Table.gather", lambda: _drain(map(table.gather, arrays)), 7 * repeats)


def _replaying(plan: featuredb.Plan, repeats: int) -> list[Row]:
    from torch.utils.data import DataLoader

    from featuredb.adapters.pyg import PlanLoader
    from featuredb.adapters.torch import PlanDataset

    cases = {
        "PyG PlanLoader": lambda: _drain(PlanLoader(plan)),
        "PlanDataset in a DataLoader": lambda: _drain(DataLoader(PlanDataset(plan), batch_size=None)),
    }
    return _compare(cases, "Plan.epoch", lambda: _drain(plan.epoch()), 2 * repeats)


def _sampling(db: featuredb.Database, seeds: np.ndarray, repeats: int) -> list[Row]:
    """On one thread each. pyg-lib has the graph in RAM, in whichever integer type it is faster with."""
    import pyg_lib  # type: ignore[import-not-found]
    import torch

    graph, threads = db.graph(), torch.get_num_threads()
    indptr, sources, _ = graph.neighbors(np.arange(_NODES))
    cases = {"Graph.sample": lambda: _drain(graph.sample(batch, _FANOUT) for batch in seeds)}

    def against(dtype: torch.dtype) -> Row:
        colptr, row, batches = (torch.from_numpy(array).to(dtype) for array in (indptr, sources, seeds))
        sample = functools.partial(pyg_lib.sampler.neighbor_sample, colptr, row, num_neighbors=_FANOUT, csc=True)
        return _compare(cases, "pyg-lib", lambda: _drain(map(sample, batches)), repeats)[0]

    torch.set_num_threads(1)
    try:
        return [max(map(against, (torch.int32, torch.int64)), key=lambda row: row["ratio"])]
    finally:
        torch.set_num_threads(threads)


def _training(db: featuredb.Database, plan: featuredb.Plan, batches: list[Any], repeats: int) -> list[Row]:
    import torch

    from featuredb.adapters.pyg import PlanLoader

    step = stock_sage(_DIM, len(_FANOUT))
    x, y = (torch.from_numpy(db[name][:]) for name in ("x", "y"))
    out = x.new_ones((max(len(batch.n_id) for batch in batches), _DIM))

    def from_ram() -> Iterator[Any]:
        for batch in batches:
            batch.x, batch.y = torch.index_select(x, 0, batch.n_id, out=out[: len(batch.n_id)]), y[batch.n_id]
            yield batch

    planned = PlanLoader(plan, shuffle=True)
    cases = {"PyG GraphSAGE from a plan": lambda: _drain(map(step, planned))}
    return _compare(cases, "everything in RAM", lambda: _drain(map(step, from_ram())), repeats + 1)


def run(folder: Path, repeats: int) -> dict[str, Any]:
    """Works in `folder`, where it needs about 1 GB."""
    if not all(map(importlib.util.find_spec, ("torch", "torch_geometric"))):
        return {"rows": [], "skipped": ["the whole suite, which needs: pip install torch torch_geometric"]}
    import torch
    from torch_geometric.loader import NodeLoader

    from featuredb.adapters import pyg

    db, seeds = _generate(folder / "frameworks.fdb")
    torch.manual_seed(0)
    stores, sampler = (pyg.FeatureStore(db, []), pyg.GraphStore(db)), pyg.NeighborSampler(db, _FANOUT)
    batches = list(NodeLoader(stores, sampler, torch.from_numpy(seeds).view(-1), batch_size=_BATCH_SIZE))
    plan = pyg.record_plan(db, "train", batches, ["x", "y"], memory="10%", disk="3x")

    rows = [*_gathering(db, batches, repeats), *_replaying(plan, repeats), *_training(db, plan, batches, repeats)]
    if importlib.util.find_spec("pyg_lib"):
        return {"rows": [*rows, *_sampling(db, seeds, repeats)], "skipped": []}
    return {"rows": rows, "skipped": ["Graph.sample against pyg-lib, which is not installed"]}
