import itertools

import numpy as np
import pytest
import torch
from cases import force_method, skewed_batches
from torch.utils.data import DataLoader

import featuredb as fdb
from featuredb.adapters.torch import GatherDataset, StreamDataset


@pytest.fixture
def x(db):
    rows = torch.randn(5000, 200).bfloat16()
    with db.write() as tx:
        tx.put("x", rows)
    return rows


def sampled(epoch):
    for ids in skewed_batches(np.random.default_rng(epoch), 5000, 40, 100):
        yield fdb.Request(ids, {"epoch": np.array([epoch])})


@pytest.mark.parametrize("method", ["direct", "scan", "packing"])
def test_each_pass_is_the_next_epoch(db, x, monkeypatch, method):
    force_method(monkeypatch, method)
    dataset = StreamDataset(db, sampled, "x", memory="70%", disk="1x")
    loader = DataLoader(dataset, batch_size=None)
    for epoch in range(3):
        for position, (batch, request) in enumerate(zip(loader, sampled(epoch), strict=True)):
            assert torch.equal(batch.features, x[request.ids])
            assert (batch.epoch, batch.position, batch.payload["epoch"].tolist()) == (epoch, position, [epoch])
    assert dataset.explain()["method"] == method


def test_an_iterable_is_begun_only_when_its_pass_is(db, x):
    batches = [{"x": [1, 2]}, {"x": [3]}]
    dataset = StreamDataset(db.path, batches)
    assert len(dataset) == dataset.explain()["batches"] == 2
    for _ in range(2):
        batches.reverse()
        assert [batch.ids["x"].tolist() for batch in dataset] == [batch["x"] for batch in batches]


def test_it_resumes_mid_epoch(db, x):
    first, second = (StreamDataset(db, sampled, "x", memory="10%") for _ in range(2))
    first.set_epoch(4)
    list(itertools.islice(first, 30))
    second.load_state_dict(first.state_dict())
    assert [batch.ids.tolist() for batch in second] == [request.ids.tolist() for request in sampled(4)][30:]


def test_an_error_comes_in_order_and_the_next_pass_works(db, x):
    dataset = StreamDataset(db, lambda epoch: [[1], [5000 if epoch == 1 else 2]], "x")
    assert len(list(dataset)) == 2
    batches = iter(dataset)
    assert next(batches).ids.tolist() == [1]
    with pytest.raises(fdb.OutOfRangeError, match="5000"):
        next(batches)
    assert [batch.epoch for batch in dataset] == [2, 2]


def test_what_would_give_no_batches_or_each_twice_is_refused(db, x):
    once = StreamDataset(db, sampled(0), "x")
    assert len(list(once)) == 40
    with pytest.raises(fdb.InvalidInputError, match="serves one pass"):
        list(once)
    with pytest.raises(fdb.InvalidInputError, match="num_workers=0"):
        list(DataLoader(StreamDataset(db, sampled, "x"), batch_size=None, num_workers=1))


def test_a_gather_dataset_draws_nothing_ahead_and_resumes(db, x):
    drawn = []

    def batches(epoch):
        for number in range(4):
            drawn.append(number)
            yield fdb.Request([epoch, number], {"anything": drawn})

    first = GatherDataset(db["x"], batches)
    second = GatherDataset(db["x"], batches)
    first.set_epoch(7)
    for number, batch in enumerate(itertools.islice(first, 3)):
        assert torch.equal(batch.features, x[[7, number]]) and batch.payload["anything"] is drawn
        assert len(drawn) == number + 1 and first.stats.rows == 2 * len(drawn)
    second.load_state_dict(first.state_dict())
    assert [batch.ids.tolist() for batch in second] == [[7, 3]] and second.epoch == 8
    assert second.explain()["method"] == "gather"
    with pytest.raises(fdb.InvalidInputError, match="num_workers=0"):
        list(DataLoader(second, batch_size=None, num_workers=1))
    with pytest.raises(fdb.InvalidInputError, match="expected a table"):
        GatherDataset(db, batches)
