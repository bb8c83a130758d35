import warnings

import numpy as np
import pytest

import featuredb as fdb
import gnn
from gnn.batching import grown
from gnn.tasks import NodeTask


def view_of(store, edges, count):
    return gnn.GraphView(fdb.open(store({"graph": edges}, count)).graph())


def counting_reads(monkeypatch):
    asked = []
    neighbors = fdb.Graph.neighbors
    monkeypatch.setattr(fdb.Graph, "neighbors", lambda graph, ids: asked.append(len(ids)) or neighbors(graph, ids))
    return asked


def test_grown_batches_find_communities_and_read_only_their_own_edges(store, rng, monkeypatch):
    names = rng.permutation(4000)
    src = rng.integers(4000, size=40_000)
    edges = names[np.stack([src, src // 50 * 50 + rng.integers(50, size=len(src))])]
    view = view_of(store, np.concatenate([edges, edges[::-1]], axis=1), 4000)
    seeds = rng.permutation(4000)[:3900]
    asked = counting_reads(monkeypatch)
    batches = list(grown(view, seeds, 400, 1, rng))
    assert [len(batch) for batch in batches] == [400] * 9 + [300] and sum(asked) < len(seeds)
    assert sorted(np.concatenate(batches)) == sorted(seeds)
    owner = np.full(4000, -1)
    owner[np.concatenate(batches)] = np.arange(3900) // 400
    assert (owner[edges[0]] == owner[edges[1]]).mean() > 0.7  # at random, a tenth


@pytest.mark.parametrize("edges", [np.empty((2, 0), int), np.stack([np.arange(2999), np.arange(1, 3000)])])
def test_a_batch_takes_few_rounds_where_nothing_grows(store, rng, monkeypatch, edges):
    view = view_of(store, edges, 3000)
    asked = counting_reads(monkeypatch)
    assert sorted(np.concatenate(list(grown(view, rng.permutation(3000), 1000, 1, rng)))) == list(range(3000))
    assert len(asked) < 3 * 25


def test_a_run_starts_with_one_scan(db, adjacency, data, monkeypatch):
    asked = counting_reads(monkeypatch)
    task = NodeTask(db, gnn.Config())
    assert sum(asked) == 300
    inside = np.zeros(300)
    for split in ("train", "val", "test"):
        inside[data[f"{split}_idx"]] = 1
        assert task.graphs[split].degree.tolist() == (inside * (adjacency @ inside)).tolist()


def test_coverage_is_counted_and_a_low_one_is_said(db, data, adjacency, small):
    degrees = adjacency[np.ix_(data["train_idx"], data["train_idx"])].sum(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*neighbours")
        one = gnn.train(db, **small | {"model": "graphsage", "fanout": 1, "layers": 1, "batch_size": 180}).summary()
        gnn.train(db, model="mlp", **small)
    assert (one["max_layer_nodes"], one["seeds_cut_off"]) == (180, 0)
    assert one["edges_kept"] == pytest.approx((degrees > 0).sum() / degrees.sum())
    with pytest.warns(UserWarning, match="of the seeds get none of their neighbours"):
        few = gnn.train(db, **small | {"samples": 1, "batch_size": 10, "batching": "random"})
    assert few.coverage["max_layer_nodes"] == 12 and few.coverage["seeds_cut_off"] > 0.5
