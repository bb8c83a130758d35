"""The feature's own methods, which need no DGL. test_graphbolt.py runs it in a pipeline."""

import multiprocessing
import pickle
import threading

import pytest
import torch

import featuredb as fdb
from featuredb.adapters.dgl import Feature


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def x(db, request):
    rows = torch.randn(100, 2, 3).to(request.param)
    with db.write() as tx:
        tx.put("x", rows)
    return rows


def test_reading(db, x):
    feature = pickle.loads(pickle.dumps(Feature(db["x"], metadata={"classes": 3})))
    for ids in (torch.tensor([7, 7, 0]), torch.tensor([99], dtype=torch.int32), torch.tensor([], dtype=torch.long)):
        assert torch.equal(feature.read(ids), x[ids])
    assert torch.equal(feature.read(), x)
    assert (feature.size(), feature.count(), feature.metadata()) == (torch.Size([2, 3]), 100, {"classes": 3})


def last_stage(feature, ids):
    """Drives a read as GraphBolt 2.4's fetcher does."""
    stages = feature.read_async(ids)
    return [next(stages) for _ in range(feature.read_async_num_stages(ids.device))][-1]


def test_an_asynchronous_read_runs_beside_its_caller(db, x, monkeypatch):
    may_read = threading.Event()
    gather = fdb.Table.gather
    monkeypatch.setattr(fdb.Table, "gather", lambda table, ids: may_read.wait(60) and gather(table, ids))
    ids = torch.tensor([5, 1, 5])
    read = last_stage(Feature(db["x"]), ids)
    ids.zero_()
    may_read.set()
    assert torch.equal(read.wait(), x[[5, 1, 5]])


def test_an_asynchronous_error_comes_from_wait(db, x):
    read = last_stage(Feature(db["x"]), torch.tensor([100]))
    with pytest.raises(IndexError, match="100"):
        read.wait()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_asynchronous_reads_survive_a_fork(db, x):
    def read():
        assert torch.equal(last_stage(feature, torch.tensor([3])).wait(), x[[3]])

    feature = Feature(db["x"])
    read()
    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    child.join(300)
    assert child.exitcode == 0


def test_an_update_is_durable_and_keeps_the_other_rows(db, x, read_only):
    feature = Feature(db.table("x", io="pread"), db=db)
    ids = torch.tensor([8, 2])
    x[ids] += 1
    feature.update(x[ids], ids)
    assert torch.equal(feature.read(), x) and torch.equal(Feature(read_only()["x"]).read(), x)
    feature.update(x[:10])
    assert feature.count() == 10


def test_bad_use(db, x):
    with pytest.raises(fdb.InvalidInputError, match="db=db"):
        Feature(db["x"]).update(x)
    with pytest.raises(fdb.InvalidInputError, match="expected a table"):
        Feature(db)


def test_an_update_keeps_the_cache(db):
    with db.write() as tx:
        tx.put("cached", torch.zeros(100, 4))
    feature = Feature(db.table("cached", cache="1MiB"), db=db)
    ids = torch.tensor([3])
    feature.update(torch.ones(1, 4), ids)
    assert feature.read(ids).sum() == feature.read(ids).sum() == 4 and feature._table.stats.cache_hits == 1
