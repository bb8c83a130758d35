import copy
import itertools
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import featuredb as fdb
from featuredb.adapters.torch import PlanDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def x(db):
    rows = torch.randn(500, 16).bfloat16()
    with db.write() as tx:
        tx.put("x", rows)
    return rows


@pytest.fixture
def plan(db, x, rng, quick):
    requests = [fdb.Request(rng.integers(500, size=30), {"number": np.array([at])}) for at in range(11)]
    return db.create_plan("train", requests, table="x", memory="20%", window=2, **quick)


def indexes(batches):
    return [batch.index for batch in batches]


def loader(dataset, workers, **options):
    return DataLoader(dataset, batch_size=None, num_workers=workers, **options)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_workers_yield_each_batch_once(plan, x, workers):
    batches = loader(PlanDataset(plan, shuffle=True), workers)
    found = list(batches)
    assert sorted(indexes(found)) == list(range(11)) and len(batches) == 11
    assert [batch.position for batch in found] == list(range(11))
    for batch in found:
        assert torch.equal(batch.features, x[batch.ids]) and batch.features.dtype == torch.bfloat16
        assert batch.payload["number"].tolist() == [batch.index]


@pytest.mark.parametrize("uneven", ["pad", "drop", "keep"])
@pytest.mark.parametrize(("world_size", "workers"), [(3, 0), (2, 2), (4, 4)])
def test_each_rank_gets_its_share_whatever_the_workers(plan, uneven, world_size, workers):
    for rank in {0, world_size - 1}:
        options = {"shuffle": True, "seed": 3, "rank": rank, "world_size": world_size, "uneven": uneven}
        dataset = PlanDataset(plan, **options)
        expected = sorted((batch.index, batch.is_padding) for batch in plan.epoch(0, **options))
        assert sorted((batch.index, batch.is_padding) for batch in loader(dataset, workers)) == expected
        assert len(dataset) == len(expected)


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}], ids=["fresh", "persistent"])
def test_workers_follow_set_epoch(plan, options):
    dataset = PlanDataset(plan, shuffle=True)
    batches = loader(dataset, 1, **options)
    for number in (0, 4, 4, 1):
        dataset.set_epoch(number)
        assert indexes(batches) == indexes(plan.epoch(number, shuffle=True))


@pytest.mark.parametrize("persistent", [False, True])
def test_every_pass_is_the_next_epoch(plan, persistent):
    dataset = PlanDataset(plan, shuffle=True)
    two = loader(dataset, 2, persistent_workers=persistent)
    for number, batches in enumerate([dataset, two, two, dataset, loader(dataset, 3), two]):
        assert {(batch.epoch) for batch in batches} == {number} and dataset.epoch == number + 1
    next(iter(dataset))
    assert indexes(dataset) == indexes(plan.epoch(7, shuffle=True))


def test_closing_keeps_the_epoch_that_workers_reached(plan):
    dataset = PlanDataset(plan)
    list(loader(dataset, 2))
    dataset.close()
    assert {batch.epoch for batch in dataset} == {1}


def test_spawned_persistent_workers_follow_set_epoch(plan):
    dataset = copy.deepcopy(PlanDataset(plan, shuffle=True))
    batches = loader(dataset, 1, persistent_workers=True, multiprocessing_context="spawn")
    for number in (2, 3):
        dataset.set_epoch(number)
        assert indexes(batches) == indexes(plan.epoch(number, shuffle=True))


@pytest.mark.parametrize(("workers", "world_size"), [(0, 1), (3, 1), (2, 2)])
def test_a_run_resumes_where_it_stopped_again_and_again(plan, workers, world_size):
    def fresh():
        return PlanDataset(plan, shuffle=True, rank=world_size - 1, world_size=world_size)

    dataset = fresh()
    found = []
    dataset.set_epoch(7)
    expected = indexes(loader(dataset, workers))
    following = indexes(loader(dataset, workers))
    dataset.set_epoch(7)
    for count in (1, 3, len(dataset) - 4):
        for batch in itertools.islice(loader(dataset, workers), count):
            found.append(batch.index)
        state = json.loads(json.dumps(dataset.state_dict(after=batch) if workers else dataset.state_dict()))
        dataset = fresh()
        dataset.load_state_dict(state)
        assert dataset.epoch == 7 + (len(found) == len(dataset))
        dataset.set_epoch(7)  # as a training loop does
        assert dataset.state_dict() == state
    assert found == expected
    assert indexes(loader(dataset, workers)) == []
    assert indexes(loader(dataset, workers)) == following != expected


@pytest.mark.parametrize("workers", [0, 2])
def test_the_stateful_loader_of_torchdata(plan, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader", reason="needs `pip install torchdata`")
    datasets = [PlanDataset(plan, shuffle=True) for _ in range(2)]
    first, second = (stateful.StatefulDataLoader(dataset, batch_size=None, num_workers=workers) for dataset in datasets)
    datasets[0].set_epoch(2)
    expected = indexes(first)
    datasets[0].set_epoch(2)
    found = indexes(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert found + indexes(second) == expected


def test_a_position_is_never_guessed(plan):
    dataset = PlanDataset(plan, shuffle=True)
    batch = next(iter(loader(dataset, 2)))
    with pytest.raises(fdb.InvalidInputError, match="after=batch"):
        dataset.state_dict()
    state = dataset.state_dict(after=batch)
    with pytest.raises(fdb.InvalidInputError, match="seed=0, but now seed=1"):
        PlanDataset(plan, shuffle=True, seed=1).load_state_dict(state)
    with pytest.raises(fdb.InvalidInputError, match="did not come from state_dict"):
        dataset.load_state_dict({"epoch": 1})
    dataset.load_state_dict(state)
    with pytest.raises(fdb.InvalidInputError, match="2 workers, but there are 1"):
        iter(dataset)
    assert len(indexes(loader(dataset, 2))) == 10

    dataset.set_epoch(1)  # between epochs, anything may change
    assert dataset.state_dict(after=batch) == state
    other = PlanDataset(plan, shuffle=True, rank=0, world_size=2)
    other.load_state_dict(dataset.state_dict())
    assert indexes(other) == indexes(plan.epoch(1, shuffle=True, world_size=2))


def test_tensors_share_memory_with_the_batch(plan, monkeypatch):
    replayed = []
    epoch = type(plan.epoch())
    step = epoch.__next__
    monkeypatch.setattr(epoch, "__next__", lambda self: replayed.append(step(self)) or replayed[-1])
    for batch in PlanDataset(plan):
        arrays = replayed[-1]
        assert arrays.features.dtype == ml_dtypes.bfloat16
        assert batch.features.data_ptr() == arrays.features.ctypes.data
        assert batch.ids.data_ptr() == arrays.ids.ctypes.data
        assert batch.payload["number"].data_ptr() == arrays.payload["number"].ctypes.data
    assert len(replayed) == 11


def test_several_tables_on_a_device(db, x, quick):
    with db.write() as tx:
        tx.put("y", np.arange(500))
    plan = db.create_plan("two", [{"x": [4, 4, 9], "y": [7]}, {"x": [4]}], memory="50%", **quick)
    first, second = PlanDataset(plan, device="cpu", device_memory="10%")
    assert torch.equal(first.features["x"], x[[4, 4, 9]]) and first.features["y"].tolist() == [7]
    assert second.ids["y"].shape == (0,)
    moved = first.to("meta")
    assert moved.features["x"].is_meta and moved.ids["y"].is_meta and moved.position == 0


def test_a_tensor_of_ids_gives_a_tensor_of_rows(db, x):
    ids = torch.tensor([[3, 3], [499, 0]])
    assert torch.equal(db["x"][ids], x[ids])


def test_the_rank_comes_from_torch_distributed(plan, monkeypatch):
    for name, value in {"is_initialized": True, "get_rank": 2, "get_world_size": 3}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    with pytest.raises(fdb.InvalidInputError, match="world_size must be given"):
        PlanDataset(plan)
    assert indexes(PlanDataset(plan, world_size=3)) == indexes(plan.epoch(rank=2, world_size=3, uneven="keep"))
    assert len(PlanDataset(plan, world_size=1)) == 11


@pytest.mark.parametrize(
    "options", [{"rank": 1}, {"world_size": 2}, {"rank": 0, "world_size": 0}, {"uneven": "yes"}, {"seed": 0.5}]
)
def test_bad_options(plan, options):
    with pytest.raises(fdb.InvalidInputError, match=list(options)[-1]):
        PlanDataset(plan, **options)


def test_the_core_imports_no_framework():
    code = "import sys, featuredb.adapters; print(sorted({'dgl', 'torch', 'torch_geometric'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_device_is_refused_in_workers(plan):
    with pytest.raises(fdb.InvalidInputError, match="num_workers=0"):
        list(loader(PlanDataset(plan, device="meta"), 1))
