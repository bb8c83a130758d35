"""How the store in format-2-imported/ was made, by the release of format 2. It is never remade."""

import sys

import numpy as np
import pandas as pd

import featuredb as fdb
from featuredb.ingest import Edges, Nodes, import_data

names = ["ana", "bo", "cy", "di", "ed"]
nodes = pd.DataFrame({"id": names, "age": range(5), "label": list("pqpqp"), "score": 0.5, "split": "train"})
edges = pd.DataFrame({"src": ["ana", "bo", "di"], "dst": ["cy", "cy", "ed"], "time": pd.to_datetime(["2024"] * 3)})
db = fdb.open(sys.argv[1], "a")
import_data(
    [Nodes(nodes, features="age", label="label", split="split", tables="score"), Edges(edges)], db, undirected=True
)
db.tag("first")
with db.write() as tx:
    tx.put("emb", np.ones((5, 2)))
    tx.erase_nodes([1])
    tx.put("pairs", [[0, 2]])
db.create_plan("train", [[4, 0]], "x", depends_on=["graph"], bandwidth=3e9, iops=2e5)
db.gc()
