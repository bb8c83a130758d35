"""Run by `make package-test`, in a new environment that has only the wheel and its dependencies."""

import sys

import numpy as np

import featuredb

assert featuredb.__file__.startswith(sys.prefix)
x = np.arange(400_000, dtype=np.float32).reshape(-1, 100)
db = featuredb.open("g.fdb", "a")
with db.write() as tx:
    tx.put("x", x)
batches = np.random.default_rng(0).integers(0, len(x), (20, 500))
for layout in ("auto", "minhash"):
    plan = db.create_plan(layout, batches, "x", disk="1.5x", layout=layout)
    assert all(np.array_equal(batch.features, x[ids]) for batch, ids in zip(plan.epoch(0), batches, strict=True))
