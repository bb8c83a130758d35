"""How the store in format-3/ was made. Every later version must open that store as it is, so it is never remade."""

import sys

import pandas as pd

import featuredb as fdb
from featuredb.ingest import Edges, Nodes, import_data

users = pd.DataFrame({"id": ["ana", "bo", "cy"], "age": [30, 40, 50], "income": [5, 6, 7], "ts": [0, 0, 1800000000]})
edges = pd.DataFrame({"u": ["ana", "bo", "cy"], "i": [7, 9, 7], "day": pd.to_datetime(["2024"] * 3)})
db = fdb.open(sys.argv[1], "a")
import_data([Nodes(users, type="user"), Edges(edges, type=("user", "buys", "item"), src="u", dst="i")], db)
with db.write() as tx:
    tx.declare("user/time", time="s")
    tx.index_graph("user/buys/item", time="user/buys/item/time")
    tx.put("pairs", [[0, 1], [1, 1], [2, 0]])
    tx.declare("pairs", of="nothing", ids_of=("user", "item"))
    tx.put("stars", [3, 4, 5], of="pairs")
db.propagate("user/x", "item/mean", graph="user/buys/item")
db.tag("before")
with db.write() as tx:
    tx.erase_nodes([1], "user", copies="keep")
db.create_plan("train", [[2]], "user/x", bandwidth=3e9, iops=2e5)
db.gc()
