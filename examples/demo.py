"""Generate a graph with learnable labels in a temporary store, and train BLS-GAN on it through a stream."""

import tempfile
from pathlib import Path

import numpy as np

import featuredb as fdb
import gnn

NODES = 20_000
FEATURES = 128
CLASSES = 8
EDGES = 80_000


def generate(db: fdb.Database) -> None:
    """A node's features hint at its class, and so do its neighbours: four edges in five stay within a class."""
    rng = np.random.default_rng(0)
    y = np.arange(NODES) % CLASSES
    x = 0.2 * rng.normal(size=(CLASSES, FEATURES))[y] + rng.normal(size=(NODES, FEATURES))
    src, dst = rng.integers(NODES, size=(2, EDGES))
    dst = np.where(rng.random(EDGES) < 0.8, dst - y[dst] + y[src], dst)
    train, val, test = np.split(rng.permutation(NODES), [NODES * 8 // 10, NODES * 9 // 10])

    with db.write() as tx:
        tx.put("x", x.astype(np.float32))
        tx.put("y", y)
        tx.put_graph("graph", np.concatenate([[src, dst], [dst, src]], axis=1), num_nodes=NODES)
        tx.put("train_idx", train)
        tx.put("val_idx", val)
        tx.put("test_idx", test)


def main() -> None:
    # /tmp is often in RAM, and the point is to read from a disk.
    with tempfile.TemporaryDirectory(prefix="demo-", dir=".") as folder, fdb.open(Path(folder) / "g.fdb", "a") as db:
        generate(db)
        print(f"Stored {NODES:,} nodes. Training BLS-GAN from disk, with memory for 10% of their features.")
        print(gnn.train(db, model="bls-gan", hidden=64, samples=500, epochs=5, memory="10%", disk="1x"))


if __name__ == "__main__":
    main()
