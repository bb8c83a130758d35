"""How the store in format-2/ was made. Every later version must open that store as it is, so it is never remade."""

import sys

import numpy as np

import featuredb as fdb

db = fdb.open(sys.argv[1], "a")
with db.write() as tx:
    tx.put("x", np.arange(10, 15))
    tx.put("train_idx", [0, 3, 4])
    tx.put_graph("graph", [[1, 2, 3, 0], [0, 0, 0, 1]], 5)
    tx.put("graph/time", [7, 8, 9, 1])
    tx.index_graph("graph", time="graph/time")
db.tag("before")
with db.write() as tx:
    tx.append("x", [15])
    tx.add_edges("graph", [[4, 0], [0, 5]], num_nodes=6)
    tx.append("graph/time", [2, 3])
    tx.remove_edges("graph", [1, 3])
    tx.erase_nodes([3])
db.create_plan("train", [[5, 0]], "x", depends_on=["graph"], bandwidth=3e9, iops=2e5)
db.gc()
