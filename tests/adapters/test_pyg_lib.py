"""PyG's own sampler over our stores, and ours against it."""

import json

import pytest
import torch
from cases import force_method
from featuredb_tools.cli import main
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.nn import GraphSAGE

from featuredb.adapters import pyg as fdb_pyg
from featuredb.adapters.pyg import FeatureStore, GraphStore, NeighborSampler, PlanLoader, record_plan
from featuredb.ingest import import_data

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
    time = torch.arange(50)
    edge_index = torch.randint(50, (2, 2000))
    with db.write() as tx:
        tx.put("year", time)
        tx.put_graph("graph", edge_index, num_nodes=50)
    with pytest.raises(ValueError, match="sorted"):
        NeighborLoader((FeatureStore(db), GraphStore(db)), [-1], torch.tensor([25]), time_attr="year")
    with db.write() as tx:
        tx.put("time", time)
    loader = NeighborLoader((FeatureStore(db), GraphStore(db)), [-1], torch.tensor([25]), time_attr="time")
    (batch,) = loader
    assert set(batch.n_id.tolist()) == {25, *edge_index[0, (edge_index[1] == 25) & (edge_index[0] <= 25)].tolist()}


@pytest.mark.parametrize("disjoint", [False, True])
def test_with_all_neighbours_our_sampler_gives_the_same_batches(either, disjoint):
    db, data, seeds = either
    sampler = NeighborSampler(db, [-1, -1], disjoint=disjoint)
    stores = (FeatureStore(db), GraphStore(db))
    remote = NeighborLoader(stores, [-1, -1], seeds, batch_size=8, neighbor_sampler=sampler)
    streamed = list(fdb_pyg.NeighborLoader(db, [-1, -1], seeds, batch_size=8, disjoint=disjoint))
    in_ram = list(NeighborLoader(data, [-1, -1], seeds, batch_size=8, disjoint=disjoint))
    assert {"num_nodes", *streamed[0].keys()} == {"num_nodes", *in_ram[0].keys()}
    for found, expected in zip([*remote, *streamed], in_ram * 2, strict=True):
        for store in expected.stores:
            found_store = found[store._key] if store._key else found.stores[0]
            for key in {"num_sampled_nodes", "num_sampled_edges", "batch_size"} & set(store.keys()):
                assert found_store[key] == store[key]
            for key in {"n_id", "e_id", "batch", "input_id"} & set(store.keys()):
                assert torch.equal(found_store[key].sort().values, store[key].sort().values)


@pytest.mark.parametrize("of_nodes", [False, True])
def test_whole_temporal_neighbourhoods_are_those_of_pyg_lib(either, of_nodes):
    db, data, seeds = either
    with db.write() as tx:
        for store in data.node_stores if of_nodes else data.edge_stores:
            key = store._key
            count = store.num_nodes if of_nodes else store.num_edges
            store["time" if of_nodes else "edge_time"] = torch.randint(10, (count,))
            node_owner = [key] if key else []
            owner = node_owner if of_nodes else key or ["graph"]
            tx.put("/".join([*owner, "time"]), store["time" if of_nodes else "edge_time"])
    count = len(seeds[1] if isinstance(seeds, tuple) else seeds)
    options = {"time_attr": "time" if of_nodes else "edge_time", "input_time": torch.randint(10, (count,))}
    (found,), (expected,) = (
        kind(source, [-1, -1], seeds, batch_size=count, **options)
        for kind, source in ((fdb_pyg.NeighborLoader, db), (NeighborLoader, data))
    )
    for store in expected.edge_stores:
        found_store = found[store._key] if store._key else found
        assert len(store.e_id) and torch.equal(found_store.e_id.sort().values, store.e_id.sort().values)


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


def test_pubmed_trains_from_disk_through_packing_as_well_as_in_ram(db, real_data, monkeypatch):
    import_data(real_data / "pubmed", db)
    method = force_method(monkeypatch, "packing")
    tables = {name: torch.from_numpy(db[name][:]) for name in db.tables()}
    data = Data(x=tables["x"], y=tables["y"], edge_index=torch.stack(GraphStore(db).coo()[:2]))

    def accuracy(loader):
        torch.manual_seed(0)
        model = GraphSAGE(500, 32, 2, 3)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for batch in (batch for _ in range(3) for batch in loader):
            optimizer.zero_grad()
            scores = model(batch.x, batch.edge_index)[: batch.batch_size]
            torch.nn.functional.cross_entropy(scores, batch.y[: batch.batch_size]).backward()
            optimizer.step()
        return float((model(data.x, data.edge_index).argmax(1) == data.y)[tables["test_idx"]].float().mean())

    options = {"num_neighbors": [10, 5], "input_nodes": tables["train_idx"], "batch_size": 256, "shuffle": True}
    from_disk = fdb_pyg.NeighborLoader(db, memory="10%", disk="1x", seed=0, **options)
    found = accuracy(from_disk)
    expected = accuracy(NeighborLoader(data, **options))
    print(found, expected)
    assert from_disk.explain()["method"] == method and from_disk.stats.bytes_written
    assert expected > 0.85 and abs(found - expected) < 0.02
