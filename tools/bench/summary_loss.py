"""What `last_hop=` costs in accuracy: PyG's GraphSAGE, trained on sampled batches and on summarised ones."""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from statistics import mean
from typing import Any

from tqdm import tqdm

import featuredb

from ..display import print_table
from .loss import dense_features, labelled_copy

_DEPTHS = (2, 3)
_FANOUT = 10
_HIDDEN = 128
_BATCH_SIZE = 512
_RATE = 0.01
_DROPOUT = 0.2
_EPOCHS = 30
"""The rate falls to zero over these, so training has settled by the last."""


def _micro_f1(scores: Any, y: Any) -> float:
    if y.ndim == 1:
        return float((scores.argmax(1) == y).float().mean())
    return float(2 * ((scores > 0) & (y > 0)).sum() / ((scores > 0).sum() + y.sum()))


def _test_score(db: featuredb.Database, layers: int, last_hop: str | None, seed: int) -> float:
    """As of the epoch with the best validation score. Scores are from whole neighbourhoods, however it was trained."""
    import torch
    from torch.nn import functional
    from torch_geometric.nn import GraphSAGE

    from featuredb.adapters.pyg import NeighborLoader, infer

    torch.manual_seed(seed)
    y = torch.from_numpy(db["y"][:]).squeeze(1) if db["y"].shape[1:] == (1,) else torch.from_numpy(db["y"][:])
    is_multilabel = y.ndim == 2
    y = y.float() if is_multilabel else y.long()
    loss_of = functional.binary_cross_entropy_with_logits if is_multilabel else functional.cross_entropy
    classes = y.shape[1] if is_multilabel else int(y.max()) + 1
    model = GraphSAGE(db["x"].shape[1], _HIDDEN, layers, classes, dropout=0.0 if is_multilabel else _DROPOUT)
    options: dict[str, Any] = {"batch_size": _BATCH_SIZE, "shuffle": True, "attrs": ["x"], "last_hop": last_hop}
    loader = NeighborLoader(db, [_FANOUT] * layers, "train_idx", **options)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, _EPOCHS * len(loader), pct_start=0.1)
    val_nodes = db["val_idx"][:]
    test_nodes = db["test_idx"][:]
    best_val = -math.inf
    test = math.nan
    for _ in range(_EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            hops = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes}
            scores = model(batch.x, batch.edge_index, num_sampled_edges_per_hop=batch.num_sampled_edges, **hops)
            loss_of(scores[: batch.batch_size], y[batch.n_id[: batch.batch_size]]).backward()
            optimizer.step()
            schedule.step()
        scores = torch.from_numpy(infer(model, db, "scores", memory="256MiB", replace=True, progress=False)[:])
        db.gc()
        val = _micro_f1(scores[val_nodes], y[val_nodes])
        if val > best_val:
            best_val = val
            test = _micro_f1(scores[test_nodes], y[test_nodes])
    return test


def run(path: str | None, dim: int, seeds: int, scratch: Path) -> dict[str, Any]:
    source, db = labelled_copy(path, scratch / "summary.fdb")
    with db.write() as tx:
        x = dense_features(source["x"], dim)
        tx.put("x", x / x.std())
    db.propagate("x", "x1", progress=False)
    rows: dict[int, dict[str, Any]] = {
        layers: {"layers": layers, "sampled": [], "summarised": []} for layers in _DEPTHS
    }
    runs = list(itertools.product(_DEPTHS, range(seeds), ("sampled", "summarised")))
    for layers, seed, kind in tqdm(runs, disable=None, leave=False):
        rows[layers][kind].append(_test_score(db, layers, "x1" if kind == "summarised" else None, seed))
    return {"shape": list(x.shape), "rows": list(rows.values())}


def print_result(result: dict[str, Any]) -> None:
    def cell(scores: list[float]) -> str:
        return f"{mean(scores):.4f}, {min(scores):.4f} to {max(scores):.4f}"

    lines = [["layers", "test micro-F1, sampled", "summarised", "difference"]]
    for row in result["rows"]:
        difference = mean(row["summarised"]) - mean(row["sampled"])
        lines.append([str(row["layers"]), cell(row["sampled"]), cell(row["summarised"]), f"{difference:+.4f}"])
    print_table(lines, "><<>")
