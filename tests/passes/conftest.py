import numpy as np
import pytest

from featuredb.adapters import _run
from featuredb.passes import sums
from featuredb.storage import levels


@pytest.fixture
def tight(monkeypatch):
    """Budgets of a few kilobytes give many blocks, strips and slices."""
    monkeypatch.setattr(sums, "LEAST_BYTES", 1)
    monkeypatch.setattr(sums, "SLICE_BYTES", 2048)
    monkeypatch.setattr("featuredb.passes.edges._DEGREE_STRIP", (64, 250))
    monkeypatch.setattr(levels, "CHUNK_EDGES", 700)
    monkeypatch.setattr(_run, "CHUNK_BYTES", 4096)


@pytest.fixture
def edges(rng):
    """300 nodes, directed, with self-loops, repeats, a hub each way, and some nodes that have no edge."""
    pairs = rng.integers(0, 280, (2, 2000))
    pairs[1, :600] = 17
    pairs[0, 600:800] = 40
    pairs[1, 800:860] = pairs[0, 800:860]
    pairs = np.concatenate([pairs, pairs[:, 820:900]], axis=1)
    return rng.permutation(pairs[:, (pairs[1] < 100) | (pairs[1] > 140)], axis=1)


@pytest.fixture(scope="session")
def crawl(real_data):
    """cnr-2000's edges."""
    return np.load(real_data / "cnr-2000" / "cnr-2000.npz")["edge_index"].astype(np.int64)
