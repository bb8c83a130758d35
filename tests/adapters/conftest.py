"""Small graphs, each in a store and in RAM. DGL's environment has no PyG, so it is imported only where needed."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import featuredb as fdb

NODES = {"author": 40, "paper": 70, "venue": 5}
EDGES = {
    ("author", "writes", "paper"): 160,
    ("paper", "rev_writes", "author"): 160,
    ("paper", "cites", "paper"): 200,
    ("venue", "prints", "paper"): 70,
}


@pytest.fixture(autouse=True)
def _seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def quick():
    """Options of create_plan that skip measuring the device."""
    return {"bandwidth": 1e9, "iops": 5e4}


def _unsorted_edges(rng, sources, destinations, count):
    return torch.from_numpy(np.stack([rng.integers(sources, size=count), rng.integers(destinations, size=count)]))


@pytest.fixture
def homogeneous(db, rng):
    """(db, Data). The edges are unsorted, with repeats and loops."""
    from torch_geometric.data import Data

    data = Data(
        x=torch.randn(200, 12),
        y=torch.randint(4, (200,)),
        edge_index=_unsorted_edges(rng, 200, 190, 900),
        edge_attr=torch.randn(900, 3),
    )
    with db.write() as tx:
        tx.put("x", data.x)
        tx.put("y", data.y)
        tx.put("train_idx", np.arange(200)[::-1])  # as long as a feature, but not one
        tx.put_graph("graph", data.edge_index, num_nodes=200)
        tx.put("graph/edge_attr", data.edge_attr)
    return db, data


@pytest.fixture
def heterogeneous(db, rng):
    """(db, HeteroData). Venues have no features, and no edge leads to them."""
    from torch_geometric.data import HeteroData

    data = HeteroData()
    data["author"].x = torch.randn(40, 6)
    data["paper"].x = torch.randn(70, 9).bfloat16()
    data["paper"].y = torch.randint(3, (70,))
    data["venue"].num_nodes = 5
    with db.write() as tx:
        for edge_type, count in EDGES.items():
            size = NODES[edge_type[0]], NODES[edge_type[2]]
            data[edge_type].edge_index = _unsorted_edges(rng, *size, count)
            tx.put_graph("/".join(edge_type), data[edge_type].edge_index, num_nodes=size)
        data["paper", "cites", "paper"].edge_attr = torch.randn(200, 2)
        tx.put("paper/cites/paper/edge_attr", data["paper", "cites", "paper"].edge_attr)
        for name in ("author/x", "paper/x", "paper/y"):
            node_type, attr = name.split("/")
            tx.put(name, data[node_type][attr])
        tx.put("paper/train_idx", np.arange(10))
    return db, data


@pytest.fixture(params=["homogeneous", "heterogeneous"])
def either(request):
    """(db, data, seeds in the form that a node loader takes)."""
    db, data = request.getfixturevalue(request.param)
    seeds = torch.tensor([3, 3, 0, 17, 69, 3, *range(20, 50)])
    return db, data, seeds if request.param == "homogeneous" else ("paper", seeds)


@pytest.fixture
def check_batch():
    """Asserts that a batch's rows and edges are those of the whole graph at its n_id and e_id."""

    def check(batch, data, edge_features=True):
        hetero = hasattr(data, "node_types")
        for whole in data.node_stores:
            part = batch[whole._key] if hetero else batch
            for attr in {"x", "y"} & set(whole.keys()):
                assert part[attr].dtype == whole[attr].dtype
                assert torch.equal(part[attr], whole[attr][part.n_id])
        for whole in data.edge_stores:
            part = batch[whole._key] if hetero else batch
            src, dst = (batch[whole._key[end]].n_id if hetero else batch.n_id for end in (0, 2))
            found = torch.stack([src[part.edge_index[0]], dst[part.edge_index[1]]])
            assert torch.equal(found, whole.edge_index[:, part.e_id])
            if edge_features and "edge_attr" in whole:
                assert torch.equal(part.edge_attr, whole.edge_attr[part.e_id])

    return check


@pytest.fixture
def read_only(db):
    return lambda: fdb.open(db.path)


@pytest.fixture
def run_example(tmp_path):
    def run(script, *arguments):
        command = [sys.executable, Path(__file__).parents[2] / "examples" / script, *arguments]
        return subprocess.check_output(command, text=True, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"})

    return run
