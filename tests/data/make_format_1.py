"""How the store in format-1/ was made. Every later version must open that store as it is, so it is never remade."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import featuredb as fdb

folder = Path(sys.argv[1])
folder.mkdir()
np.save(folder / "attached.npy", np.arange(10, dtype=np.int16))
x = np.arange(3000, dtype=np.float32).reshape(120, 25)
db = fdb.open(folder / "g.fdb", "a")
with db.write() as tx:
    tx.put("x", x[:100])
    tx.append("x", x[100:])
    tx.update("x", [3, 110], np.full((2, 25), -1, np.float32))
    tx.attach("attached", folder / "attached.npy")
    tx.put("paper/half", np.arange(4).astype(ml_dtypes.bfloat16))
    tx.put_graph("graph", [[0, 2, 2], [1, 0, 1]])
requests = [fdb.Request((np.arange(40) * (n + 1) + n) % 120, {"number": [n]}) for n in range(12)]
device = {"bandwidth": 3e9, "iops": 2e5}
db.create_plan("train", requests, "x", memory="90%", disk="0.5x", layout="minhash", window=3, **device)
db.create_plan("both", [{"x": [110], "attached": [9, 0]}], memory=100, **device)
