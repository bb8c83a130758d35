import multiprocessing

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.loader import LinkLoader, NodeLoader, RandomNodeLoader
from torch_geometric.nn import GraphSAGE

import featuredb as fdb
from featuredb.adapters.pyg import FeatureStore, GraphStore, NeighborLoader, NeighborSampler, PlanLoader, record_plan


def assert_same(found, expected):
    assert [type(batch) for batch in found] == [type(batch) for batch in expected]
    for batch, original in zip(found, expected, strict=True):
        torch.testing.assert_close(batch.to_dict(), original.to_dict(), rtol=0, atol=0, equal_nan=True)


def loader_over(db, seeds, features=None, **options):
    stores = features or FeatureStore(db), GraphStore(db)
    return NodeLoader(stores, NeighborSampler(db, [3, 2]), seeds, **{"batch_size": 4, **options})


def seeded(loader):
    torch.manual_seed(1)
    return loader


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=["inline", "workers"])
@pytest.mark.parametrize("budget", [{"disk": 0, "memory": 0}, {"disk": "3x", "memory": "10%"}], ids=["none", "some"])
def test_a_replay_equals_the_loader(either, quick, check_batch, options, budget):
    db, data, seeds = either
    features = FeatureStore(db)
    others = set(multiprocessing.active_children())
    loader = loader_over(db, seeds, features, shuffle=True, transform=features.add_edge_features, **options)
    plan = record_plan(db, "train", seeded(loader), **budget, **quick)
    assert any(name.endswith("edge_attr") for name in plan.tables)
    assert all(table.stats.rows == 0 for table in features._tables.values())  # recording only sampled

    replayed = list(PlanLoader(db.plan("train")))
    assert set(multiprocessing.active_children()) <= others
    expected = list(seeded(loader))
    loader._iterator = None  # ends persistent workers now; the garbage collector takes 5 s for each
    for batch in replayed:
        check_batch(batch, data)
        for store in (*batch.node_stores, *expected[0].node_stores):
            assert store.num_nodes == len(store.n_id)
    assert_same(replayed, expected)


@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_a_link_loader_replays_with_its_negative_samples(heterogeneous, quick, mode):
    db, _ = heterogeneous
    stores = (FeatureStore(db), GraphStore(db))
    edge_type = ("author", "writes", "paper")
    loader = LinkLoader(stores, NeighborSampler(db, [2]), edge_type, neg_sampling=mode, batch_size=64)
    plan = record_plan(db, "links", seeded(loader), **quick)
    assert_same(list(PlanLoader(plan)), list(seeded(loader)))


def test_any_loader_in_ram_can_be_recorded(homogeneous, quick):
    db, data = homogeneous
    data.x[3, 1] = torch.nan
    with db.write() as tx:
        tx.put("x", data.x)
    data.n_id = torch.arange(200)
    data.e_id = torch.arange(900)
    data.train_mask = torch.arange(200) < 50
    batches = list(RandomNodeLoader(data, num_parts=3, shuffle=True))
    plan = record_plan(db, "parts", batches, **quick)
    assert sorted(plan.tables) == ["graph/edge_attr", "x", "y"]
    assert_same(list(PlanLoader(plan)), batches)


def test_an_edge_table_never_takes_a_node_tables_place(homogeneous, quick):
    db, _ = homogeneous
    with db.write() as tx:
        tx.put("time", torch.arange(200))
        tx.put("graph/time", -torch.arange(900))
    features = FeatureStore(db)
    sampler = NeighborSampler(db, [3], time_attr=None)
    remote = NodeLoader((features, GraphStore(db)), sampler, torch.arange(9), transform=features.add_edge_features)
    for loader in (remote, NeighborLoader(db, [3], range(9), time_attr=None)):
        plan = record_plan(db, "train", loader, replace=True, **quick)
        assert {"time", "graph/time"} <= set(plan.tables)
        for batch in [*loader, *PlanLoader(plan)]:
            assert torch.equal(batch.time, batch.n_id) and torch.equal(batch.edge_time, -batch.e_id)


def test_other_values_come_back_and_x_is_added(homogeneous, quick):
    db, data = homogeneous
    extras = {"name": "naïve", "flag": True, "rate": 0.1, "sizes": [1, 2], "count": np.int64(3)}
    edge_index = EdgeIndex([[0], [1]])
    n_id = torch.tensor([7, 7], dtype=torch.int32)
    batch = Data(n_id=n_id, edge_index=edge_index, array=np.arange(3), scalar=torch.tensor(2.0), **extras)
    (found,) = PlanLoader(record_plan(db, "one", [batch], **quick))
    assert set(found.keys()) == {*batch.keys(), "x"}
    assert {key: found[key] for key in extras} == extras
    assert isinstance(found.array, np.ndarray) and found.scalar.shape == () and found.n_id.dtype == torch.int32
    assert torch.equal(found.x, data.x[[7, 7]]) and found.edge_index.tolist() == [[0], [1]]


def test_a_transform_that_changes_rows_is_never_lost_silently(homogeneous, quick):
    def doubled(batch):
        batch.y = 2 * batch.y
        return batch

    db, _ = homogeneous
    loader = loader_over(db, torch.arange(8), transform=doubled)
    with pytest.raises(fdb.InvalidInputError, match=r"'y' of batch 0 .* PlanLoader"):
        record_plan(db, "train", loader, **quick)
    assert db.plans() == []

    expected = list(seeded(loader))
    assert_same(list(PlanLoader(record_plan(db, "whole", seeded(loader), ["x"], **quick))), expected)
    plan = record_plan(db, "plain", seeded(loader_over(db, torch.arange(8))), **quick)
    assert_same(list(PlanLoader(plan, transform=doubled)), expected)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (torch.arange(3), "Tensor, not PyG's"),
        (Data(x=torch.ones(2, 12)), "n_id"),
        (Data(n_id=torch.tensor([1]), thing=object()), "'thing' of batch 0"),
        (Data(n_id=torch.tensor([1]), adj_t=torch.eye(1).to_sparse()), "'adj_t' of batch 0"),
        (Data(n_id=torch.tensor([200])), "id 200"),
    ],
)
def test_what_cannot_be_recorded(homogeneous, batch, message):
    with pytest.raises(fdb.Error, match=message):
        record_plan(homogeneous[0], "bad", [batch])


def test_a_plan_of_bare_ids_is_refused(homogeneous, quick):
    plan = homogeneous[0].create_plan("bare", [[1, 2]], table="x", **quick)
    with pytest.raises(fdb.InvalidInputError, match="record_plan"):
        next(iter(PlanLoader(plan)))


def test_changed_labels_make_the_plan_stale(homogeneous, quick, check_batch):
    db, data = homogeneous
    loader = PlanLoader(record_plan(db, "train", loader_over(db, torch.arange(8)), **quick), device="cpu")
    data.y += 1
    FeatureStore(db).put_tensor(data.y, None, "y", None)
    with pytest.raises(fdb.StalePlanError):
        next(iter(loader))
    db.refresh_plan("train")
    check_batch(next(iter(loader)), data, edge_features=False)


def test_each_pass_is_a_new_epoch_and_a_position_can_be_restored(homogeneous, quick):
    db, _ = homogeneous
    plan = record_plan(db, "train", loader_over(db, torch.arange(48)), window=1, **quick)

    def order(batches):
        return [int(batch.input_id[0]) // 4 for batch in batches]

    expected = [[batch.index for batch in plan.epoch(number, shuffle=True, seed=5)] for number in range(4)]
    loader = PlanLoader(plan, shuffle=True, seed=5)
    assert len(loader) == 12 and order(loader) == expected[0] != expected[1]
    between = loader.state_dict()
    running = iter(loader)
    assert order(next(running) for _ in range(5)) == expected[1][:5]
    within = loader.state_dict()
    assert order(loader) == expected[2]
    loader.set_epoch(0)
    assert order(loader) == expected[0]
    for state, rest in [(between, expected[1]), (within, expected[1][5:])]:
        loader.load_state_dict(state)
        assert order(loader) == rest and order(loader) == expected[2]


def test_a_stock_model_learns_the_same_weights_as_in_ram(homogeneous, quick):
    db, data = homogeneous
    batches = list(NodeLoader(data, NeighborSampler(db, [3, 2]), batch_size=40, shuffle=True))

    def trained(loader):
        torch.manual_seed(0)
        model = GraphSAGE(12, 16, 2, 4)
        optimizer = torch.optim.Adam(model.parameters())
        for batch in [*loader, *loader]:
            optimizer.zero_grad()
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            torch.nn.functional.cross_entropy(out, batch.y[: batch.batch_size]).backward()
            optimizer.step()
        return model.state_dict()

    plan = record_plan(db, "train", batches, disk="3x", **quick)
    torch.testing.assert_close(trained(PlanLoader(plan)), trained(batches))
