"""What the lossy codecs cost in accuracy: the same GraphSAGE, trained and tested on each one's rows."""

from __future__ import annotations

from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from tqdm import tqdm

import featuredb

from ..display import print_table
from .sampling import edges_in

_CODECS = (None, "float16", "bfloat16", "int8", "int4")
_CHUNK_ROWS = 1024
_SETTINGS: dict[str, Any] = {"model": "graphsage", "hidden": 128, "batch_size": 512, "eval_batch_size": 8192}


def dense_features(table: featuredb.Table, dim: int) -> np.ndarray:
    """Wider ones are reduced by a truncated SVD, which makes them dense."""
    from scipy import sparse
    from scipy.sparse.linalg import svds

    if np.prod(table.shape[1:]) <= dim:
        return table[:].astype(np.float32)
    chunks = (table[at : at + _CHUNK_ROWS] for at in range(0, len(table), _CHUNK_ROWS))
    matrix = sparse.vstack([sparse.csr_matrix(chunk.reshape(len(chunk), -1), dtype=np.float32) for chunk in chunks])
    left, values, _ = svds(matrix, dim, random_state=0)
    return np.ascontiguousarray(left * values, np.float32)


def _auc(db: featuredb.Database, model: Any) -> float:
    from scipy.stats import mannwhitneyu

    import gnn

    nodes = db["test_idx"][:]
    scores = db[gnn.predict(db, model, output="probabilities", replace=True)][nodes][:, 1]
    y = db["y"][nodes].ravel()
    return float(mannwhitneyu(scores[y == 1], scores[y == 0]).statistic / (y == 1).sum() / (y == 0).sum())


def labelled_copy(path: str | None, copy: Path) -> tuple[featuredb.Database, featuredb.Database]:
    """The store, and a new one that has all of it but the features."""
    if path is None:
        raise featuredb.InvalidInputError("this suite needs a store with x, y, graph and splits")
    source = featuredb.open(path)
    db = featuredb.open(copy, "a")
    with db.write() as tx:
        tx.put_graph("graph", edges_in(source.graph()), source.graph().num_nodes)
        for name in ("y", "train_idx", "val_idx", "test_idx"):
            tx.put(name, source[name])
    return source, db


def run(path: str | None, dim: int, seeds: int, scratch: Path) -> dict[str, Any]:
    source, db = labelled_copy(path, scratch / "loss.fdb")
    import gnn

    x = dense_features(source["x"], dim)
    rows = []
    for codec in tqdm(_CODECS, disable=None, leave=False):
        with db.write() as tx:
            tx.put("x", x, codec)
        results = [gnn.train(db, seed=seed, progress=False, **_SETTINGS) for seed in range(seeds)]
        is_binary = not results[0].model.multilabel and results[0].model.head.out_features == 2
        rows.append(
            {
                "codec": codec or "float32",
                "rms_error": db.info()["tables"]["x"]["rms_error"],
                "test_scores": [result.test_score for result in results],
                "test_aucs": [_auc(db, result.model) for result in results] if is_binary else [],
            }
        )
    return {"shape": list(x.shape), "rows": rows}


def print_result(result: dict[str, Any]) -> None:
    def cell(row: dict[str, Any], key: str) -> str:
        scores = row[key]
        plain = result["rows"][0][key]
        return (
            f"{mean(scores):.4f} ({mean(scores) - mean(plain):+.4f}), {min(scores):.4f} to {max(scores):.4f}"
            if scores
            else ""
        )

    lines = [
        [r["codec"], f"{r['rms_error']:.3g}", cell(r, "test_scores"), cell(r, "test_aucs")] for r in result["rows"]
    ]
    print_table([["codec", "RMS error", "test micro-F1", "test AUC"], *lines], "<><<")
