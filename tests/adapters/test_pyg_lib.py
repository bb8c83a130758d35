"""PyG's own sampler over our stores, and ours against it."""

import json

import pytest
import torch
from featuredb_tools.cli import main
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

from featuredb.adapters import pyg as ours
from featuredb.adapters.pyg import FeatureStore, GraphStore, NeighborSampler, PlanLoader, record_plan

pytest.importorskip("pyg_lib", reason="pyg-lib is not on PyPI; `make test-pyg-lib` runs these")


@pytest.fixture
def either(either):
    """Without repeated seeds, after which pyg-lib misnumbers a batch's nodes."""
    db, data, seeds = either
    return db, data, (seeds[0], seeds[1].unique()) if isinstance(seeds, tuple) else seeds.unique()


@pytest.mark.parametrize(("workers", "replace"), [(0, False), (2, True)])
def test_the_sampler_of_pyg_runs_over_the_stores(either, check_batch, workers, replace):
    db, data, seeds = either
    features = FeatureStore(db)
    options = {"batch_size": 8, "num_workers": workers, "transform": features.add_edge_features}
    batches = list(NeighborLoader((features, GraphStore(db)), [3, 2], seeds, replace=replace, **options))
    assert len(batches) == 5
    for batch in batches:
        check_batch(batch, data)


def test_its_link_loader_runs_over_the_stores(either, check_batch):
    db, data, _ = either
    edge_type = None if isinstance(data, Data) else ("venue", "prints", "paper")
    edges = (data[edge_type] if edge_type else data).edge_index[:, :20]
    features = FeatureStore(db)
    options = {"batch_size": 20, "neg_sampling": "binary", "transform": features.add_edge_features}
    (batch,) = LinkNeighborLoader((features, GraphStore(db)), [3, 2], (edge_type, edges), **options)
    check_batch(batch, data)


def test_its_temporal_sampling_runs_over_the_stores(db):
    time, edge_index = torch.arange(50), torch.randint(50, (2, 400))
    with db.write() as tx:
        tx.put("time", time)
        tx.put_graph("graph", edge_index[:, edge_index[0].argsort()], num_nodes=50)
    loader = NeighborLoader((FeatureStore(db), GraphStore(db)), [-1], torch.tensor([25]), time_attr="time")
    (batch,) = loader
    assert set(batch.n_id.tolist()) == {25, *edge_index[0, (edge_index[1] == 25) & (edge_index[0] <= 25)].tolist()}


@pytest.mark.parametrize("disjoint", [False, True])
def test_with_all_neighbours_our_sampler_gives_the_same_batches(either, disjoint):
    db, data, seeds = either
    sampler, stores = NeighborSampler(db, [-1, -1], disjoint=disjoint), (FeatureStore(db), GraphStore(db))
    remote = NeighborLoader(stores, [-1, -1], seeds, batch_size=8, neighbor_sampler=sampler)
    streamed = list(ours.NeighborLoader(db, [-1, -1], seeds, batch_size=8, disjoint=disjoint))
    theirs = list(NeighborLoader(data, [-1, -1], seeds, batch_size=8, disjoint=disjoint))
    assert {"num_nodes", *streamed[0].keys()} == {"num_nodes", *theirs[0].keys()}
    for found, expected in zip([*remote, *streamed], theirs * 2, strict=True):
        for store in expected.stores:
            own = found[store._key] if store._key else found.stores[0]
            for key in {"num_sampled_nodes", "num_sampled_edges", "batch_size"} & set(store.keys()):
                assert own[key] == store[key]
            for key in {"n_id", "e_id", "batch", "input_id"} & set(store.keys()):
                assert torch.equal(own[key].sort().values, store[key].sort().values)


def test_a_stock_loader_in_ram_replays_exactly(either, quick):
    db, data, seeds = either
    batches = list(NeighborLoader(data, [3, 2], seeds, batch_size=8, shuffle=True))
    for found, expected in zip(PlanLoader(record_plan(db, "train", batches, **quick)), batches, strict=True):
        torch.testing.assert_close(found.to_dict(), expected.to_dict(), rtol=0, atol=0)


def test_the_benchmark_runs_both_loaders(tmp_path, capsys):
    shape = ["--nodes", "3000", "--batches", "4", "--batch-size", "8", "--repeats", "1"]
    assert main(["bench", *shape, "--cases", "sage", "--dir", str(tmp_path), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["contender"], row["bytes_read"] > 0) for row in rows][::2] == [("featuredb", True)] * 2
    assert all(row["ratios"]["PyG in RAM"] > 0 for row in rows[::2])
