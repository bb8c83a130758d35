"""The main job, for a new environment that has only the wheel and its dependencies. It works in the current folder."""

import os
import sys

import numpy as np
from featuredb_tools.cli import main

import featuredb

assert featuredb.__file__.startswith(sys.prefix)
assert not os.environ.get("FEATUREDB_NO_SKIP") or featuredb.probe()["io_uring"] is None

rng = np.random.default_rng(0)
x, edges = rng.random((4000, 100), np.float32), rng.integers(0, 4000, (2, 30_000))
np.savez("data.npz", x=x, edge_index=edges)
assert main(["import", "data.npz", "g.fdb"]) == 0
db = featuredb.open("g.fdb", "a")
batches = [sample.n_id for sample in db.graph().sample_many(np.split(np.arange(400), 20), [5, 5], seed=0)]
for layout in ("auto", "minhash"):
    plan = db.create_plan(layout, batches, "x", disk="1.5x", layout=layout)
    assert all(np.array_equal(batch.features, x[ids]) for batch, ids in zip(plan.epoch(0), batches, strict=True))

with db.write() as tx:
    largest, _ = tx.convert("x", "int8")
stream = db.stream(batches, "x", memory="10%", disk="1x")
assert max(np.abs(batch.features - x[ids]).max() for batch, ids in zip(stream, batches, strict=True)) <= largest < 0.004
sums = np.zeros_like(x)
np.add.at(sums, edges[1], db["x"][edges[0]])
assert np.allclose(db.propagate("x", "x1", norm="sum")[:], sums, atol=1e-4)
assert main(["verify", "g.fdb"]) == 0
