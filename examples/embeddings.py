"""All the way: import tables with text ids, propagate, train, infer every node, and export with those ids."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GraphSAGE

import featuredb as fdb
from featuredb.adapters.pyg import NeighborLoader, infer
from featuredb.ingest import Edges, Nodes, export_data, import_data


def generated(count: int = 4000, groups: int = 4) -> list[Nodes | Edges]:
    """Users whose own features say little of their group, and who mostly follow others of it."""
    rng = np.random.default_rng(0)
    names = np.char.add("user-", np.arange(count).astype(str))
    group = np.arange(count) % groups
    features = np.eye(16)[group] + rng.normal(0, 1.5, (count, 16))
    src = rng.integers(count, size=10 * count)
    strides = np.where(rng.random(len(src)) < 0.9, groups, 1)
    dst = (src + strides * rng.integers(count, size=len(src))).astype(np.int64) % count
    users = pa.table({"name": names, "vector": list(features), "group": group})
    follows = pa.table({"follower": names[src], "followed": names[dst]})
    return [Nodes(users, id="name", features=["vector"], label="group"), Edges(follows, src="follower", dst="followed")]


def main(folder: Path, out: Path) -> None:
    torch.manual_seed(0)
    db = fdb.open(folder / "g.fdb", "a")
    import_data(generated(), db, undirected=True, split=(0.6, 0.2, 0.2))
    smooth = db.propagate("x", out="smooth", norm="sym", self_loops=True)

    model = GraphSAGE(smooth.shape[1], 32, num_layers=2, out_channels=int(db["y"][:].max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = NeighborLoader(db, [5, 5], "train_idx", batch_size=128, shuffle=True, attrs=["smooth", "y"])
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            seeds = slice(batch.batch_size)
            cross_entropy(model(batch.smooth, batch.edge_index)[seeds], batch.y[seeds]).backward()
            optimizer.step()

    emb = infer(model, db, out="emb", table="smooth")
    test = db["test_idx"][:]
    export_data(db, out, ["emb", "y"])
    print(f"wrote {out}; test accuracy {np.mean(emb[test].argmax(1) == db['y'][test]):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "out", nargs="?", type=Path, default=Path("embeddings.parquet"), help="the Parquet file to write"
    )
    with tempfile.TemporaryDirectory(prefix="example-", dir=".") as temporary:
        main(Path(temporary), parser.parse_args().out)
