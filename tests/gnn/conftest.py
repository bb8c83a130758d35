import itertools

import numpy as np
import pytest
import torch

import featuredb as fdb


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The models are tiny, and threads would only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def data():
    """300 nodes in 3 classes. Features hint at the class and most edges stay in it. The last 10 nodes have no edge."""
    rng = np.random.default_rng(0)
    y = np.arange(300) % 3
    src = rng.integers(290, size=900)
    dst = np.where(rng.random(900) < 0.9, (src + 3 * rng.integers(1, 20, size=900)), rng.integers(290, size=900))
    pairs = np.unique(np.sort([src, dst], axis=0)[:, (dst < 290) & (src != dst)], axis=1)
    order = rng.permutation(300)
    return {
        "x": (np.eye(8)[y] * 1.5 + rng.normal(size=(300, 8))).astype(np.float32),
        "y": y,
        "graph": np.concatenate([pairs, pairs[::-1]], axis=1),
        "train_idx": order[:180],
        "val_idx": order[180:240],
        "test_idx": order[240:],
    }


@pytest.fixture
def store(tmp_path):
    """Writes a dict such as `data` to a new store, and returns its path. `None` leaves an entry out."""
    numbers = itertools.count()

    def write(entries, num_nodes=300):
        path = tmp_path / f"{next(numbers)}.fdb"
        with fdb.open(path, mode="a") as db, db.write() as tx:
            for name, value in entries.items():
                if name == "graph" and value is not None:
                    tx.put_graph(name, value, num_nodes=num_nodes)
                elif value is not None:
                    tx.put(name, value)
        return path

    return write


@pytest.fixture
def db(store, data):
    with fdb.open(store(data), mode="a") as db:
        yield db


@pytest.fixture
def adjacency(data):
    matrix = np.zeros((300, 300))
    matrix[data["graph"][1], data["graph"][0]] = 1
    return matrix


@pytest.fixture
def small():
    return {"hidden": 16, "heads": 2, "batch_size": 40, "samples": 30, "fanout": 3, "epochs": 3, "lr": 0.02}
