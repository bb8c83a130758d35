"""A store's features and edges as a model's inputs."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import featuredb as fdb
from featuredb.adapters.torch import as_tensor

from .batching import chunks

_CHUNK_BYTES = 8 << 20


def opened(db: fdb.Database | str | Path, mode: str = "r") -> fdb.Database:
    """The caller's open store, or the existing one at a path: mode "a" alone would create a mistyped one."""
    return db if isinstance(db, fdb.Database) else fdb.open(fdb.open(db).path, mode)


def open_inputs(db: fdb.Database) -> tuple[fdb.Table, fdb.Graph]:
    """The features and the graph, checked against each other."""
    if "x" not in db.tables():
        raise fdb.NotFoundError(f"the store has no features: no table 'x' among {db.tables()}")
    if "graph" not in db.graphs():
        raise fdb.NotFoundError(f"the store has no edges: no graph 'graph' among {db.graphs()}")
    x = db.table("x")
    graph = db.graph("graph")
    if len(x) != graph.num_nodes:
        raise fdb.InvalidInputError(f"table 'x' has {len(x)} rows, but the graph has {graph.num_nodes} nodes")
    return x, graph


def to_tensor(rows: np.ndarray | Tensor) -> Tensor:
    """Rows of any shape as a matrix that shares their memory."""
    return (as_tensor(rows) if isinstance(rows, np.ndarray) else rows).reshape(len(rows), -1)


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """By way of pinned memory, from which a copy does not make the host wait."""
    return (tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor).to(device, non_blocking=True)


def chunk_rows(x: fdb.Table | Tensor) -> int:
    """How many of its rows to hold at a time."""
    return max(1, _CHUNK_BYTES * len(x) // max(x.nbytes, 1))


def check_features(x: fdb.Table | Tensor, n_id: np.ndarray | None = None) -> None:
    """Names the first feature that is not finite, of those nodes or of all."""
    for nodes in chunks(np.arange(len(x)) if n_id is None else n_id, chunk_rows(x)):
        rows = to_tensor(x[nodes])
        bad = torch.nonzero(~torch.isfinite(rows.float()))
        if len(bad):
            row, column = bad[0].tolist()
            raise fdb.InvalidInputError(
                f"feature {column} of node {nodes[row]} in table 'x' is {rows[row, column].item()}; "
                "replace such values first, for example with tx.update"
            )


def check_finite(result: Tensor, x: fdb.Table | Tensor, n_id: np.ndarray | None = None) -> None:
    """If `result`, computed from those nodes' rows of `x`, is not finite, raise an error that says why.

    NaN spreads to the result, so sound batches cost no pass over their features.
    """
    if not torch.isfinite(result).all():
        check_features(x, n_id)
        raise fdb.InvalidInputError("the model's output is not finite, though its input is: lower lr or scale x")
