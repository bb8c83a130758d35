"""The names and files that the manual's examples take for granted."""

import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from cases import SSD
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import SAGEConv

import featuredb
import gnn
from featuredb import ingest
from featuredb.adapters import pyg
from featuredb.adapters import torch as datasets

NODES, EDGES = 300, 1500
NAMES = ["ana", "bo", *(f"user-{number}" for number in range(2, NODES))]
_rng = np.random.default_rng(0)
X, Y, PAIRS = _rng.random((NODES, 8), np.float32), np.arange(NODES) % 3, _rng.integers(NODES, size=(2, EDGES))
BATCHES = list(_rng.integers(NODES, size=(4, 50)))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = SAGEConv(8, 8), SAGEConv(8, 3)

    def forward(self, x, edge_index):
        return self.conv2(self.conv1(x, edge_index).relu(), edge_index)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder, (src, dst) = tmp_path_factory.mktemp("manual"), np.array(NAMES)[PAIRS]
    nodes = pd.DataFrame({"id": NAMES, "vector": list(X), "label": Y})
    edges = pd.DataFrame({"src": src, "dst": dst, "time": np.arange(EDGES)})
    db = featuredb.open(folder / "g.fdb", "a")
    ingest.import_data([ingest.Nodes(nodes), ingest.Edges(edges, time="time")], db, split=(0.6, 0.2, 0.2))
    with db.write() as tx:
        tx.put("emb", X)
    db.create_plan("stored", BATCHES, "x", **SSD)
    db.tag("week50")
    shutil.copytree(folder / "g.fdb", folder / "p.fdb")
    np.save(folder / "x.npy", X)
    np.savetxt(folder / "edges.csv", PAIRS.T, "%d", ",")
    np.savez(folder / "arxiv.npz", x=X, edge_index=PAIRS)
    pd.DataFrame({"user_id": NAMES, "age": Y + 20}).to_csv(folder / "users.csv", index=False)
    edges[["src", "dst"]].to_csv(folder / "follows.csv", index=False)
    pd.DataFrame({"sku": ["a", "b"], "price": [1.5, 2.5]}).to_parquet(folder / "items.parquet")
    (folder / "clicks").mkdir()
    pd.DataFrame({"user_id": src[:2], "sku": ["a", "b"], "ts": [1, 2]}).to_parquet(folder / "clicks" / "0.parquet")
    return folder


@pytest.fixture
def given(files, tmp_path, monkeypatch):
    """A namespace, in a folder of its own."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    db, names = featuredb.open("g.fdb", "a"), {}
    for module in (datasets, pyg, ingest):
        names |= {name: getattr(module, name) for name in module.__all__}
    users = {
        "user_id": NAMES,
        "age": Y + 20,
        "vector": list(X),
        "churned": Y % 2,
        "split": ["train", "val", "test"] * 100,
    }
    return names | {
        **{"np": np, "torch": torch, "featuredb": featuredb, "fdb": featuredb, "gnn": gnn, "NodeLoader": NodeLoader},
        **{"db": db, "x": db["x"], "g": db.graph(), "plan": db.plan("stored"), "batches": BATCHES, "model": Net()},
        **{"features": X, "y": Y, "edge_index": PAIRS, "scipy_matrix": scipy.sparse.csr_matrix(X), "rng": _rng},
        **{"train_idx": torch.arange(100), "seeds": [1, 2], "t": [700, 900], "users": pd.DataFrame(users)},
        **{"new_rows": X[:5], "new_labels": Y[:5], "new_edges": PAIRS[:, :3], "new_times": [1, 2, 3], "cancelled": [8]},
        "balances": pd.DataFrame({"user_id": NAMES[:2], "valid_from": [1, 2], "amount": [5.0, 6.0]}),
        "labels": pd.DataFrame({"user_id": NAMES[:2], "date": [3, 3], "label": [0, 1], "split": ["train", "test"]}),
        "data": Data(torch.from_numpy(X), torch.from_numpy(PAIRS)),
        "loader": pyg.NeighborLoader(db, [2, 2], range(40), batch_size=20),
        "sample_epoch": lambda epoch: BATCHES,
        **dict.fromkeys(("step", "train_step"), lambda *_: None),
    }
