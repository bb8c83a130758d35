"""How the store in codecs/ was made. Every later version must open that store as it is, so it is never remade."""

import sys

import numpy as np

import featuredb as fdb

rows = np.zeros((7, 40), np.float32)
rows[:, 0], rows[2], rows[5], rows[6] = [-3, -2, 0, 0, 3, 0, 0], 1, 0, 1
db = fdb.open(sys.argv[1], "a")
with db.write() as tx:
    for codec in ("float16", "bfloat16", "int8", "int4", "bits", "sparse"):
        given = np.float32(rows != 0) if codec == "bits" else rows
        tx.put(codec, given[:6], codec)
        tx.append(codec, given[6:])
        tx.update(codec, [5], given[6:])
db.gc()
