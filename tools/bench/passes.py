"""Passes over the whole graph from disk, beside torch and PyG with everything in RAM."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from .baselines import load_rows
from .measure import Meter, keep_freed_memory, resident_bytes
from .sampling import edges_of
from .workload import CLASSES, Workload

_HIDDEN = 128
_BATCH_NODES = 4096


def prepare(workload: Workload, store: Path, tiles: int) -> None:
    """A store that may be written to. The table of a tiled workload gets as many copies of the graph, interleaved."""
    edges = edges_of(workload)
    nodes = featuredb.open(workload.graph_store).graph().num_dst
    with featuredb.open(store, "a").write() as tx:
        workload.attach(tx)
        tx.put_graph("graph", (edges * tiles + tile for tile in range(tiles)), nodes * tiles)


def _ours(store: Path, work: Callable[[featuredb.Database], Any]) -> dict:
    db = featuredb.open(store, "a")
    meter = Meter()
    before = resident_bytes()
    with meter.running():
        work(db)
    with db.write() as tx:
        tx.drop("out")
    db.gc()
    return meter.result() | {"rss_before_bytes": before}


def hop(workload: Workload, store: Path, memory: str) -> dict:
    return _ours(store, lambda db: db.propagate("x", "out", memory=memory, progress=False))


def csr_product(workload: Workload) -> dict:
    """Only the product is timed: the second of two, into memory that the first has touched, with 32-bit indices."""
    import torch

    x = torch.from_numpy(load_rows(workload))
    src, dst = torch.from_numpy(edges_of(workload))
    meter = Meter()
    degrees = torch.bincount(dst, minlength=len(x))
    starts = torch.nn.functional.pad(degrees.cumsum(0), (1, 0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that CSR tensors are in beta
        matrix = torch.sparse_csr_tensor(starts.int(), src.int(), 1 / degrees[dst], (len(x), len(x)))
    out = torch.from_numpy(np.empty(tuple(x.shape), np.float32))
    for timing in (contextlib.nullcontext(), meter.running()):
        with timing:
            torch.addmm(out, matrix, x, beta=0, out=out)
    return meter.result()


def _model(workload: Workload) -> Any:
    from torch_geometric.nn import GraphSAGE

    return GraphSAGE(workload.info["shape"][1], _HIDDEN, 2, CLASSES).eval()


def infer(workload: Workload, store: Path, memory: str) -> dict:
    from featuredb.adapters.pyg import infer

    model = _model(workload)
    return _ours(store, lambda db: infer(model, db, "out", memory=memory, progress=False))


def pyg_inference(workload: Workload) -> dict:
    """With glibc's allocator tuned. Loading the data and making the loader are not timed."""
    import torch
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader

    keep_freed_memory()
    data = Data(torch.from_numpy(load_rows(workload)), torch.from_numpy(edges_of(workload)))
    # Without x, the loader's batches do not gather rows that `inference` gathers again.
    loader = NeighborLoader(data, [-1], batch_size=_BATCH_NODES, is_sorted=True)
    loader.filter_fn = _bare
    model = _model(workload)
    meter = Meter()
    with meter.running():
        model.inference(loader)
    return meter.result()


def _bare(sample: Any) -> Any:
    import torch
    from torch_geometric.data import Data

    edge_index = torch.stack([sample.row, sample.col])
    return Data(edge_index=edge_index, n_id=sample.node, batch_size=len(sample.metadata[0]))
