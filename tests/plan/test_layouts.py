import itertools
import json

import numpy as np
import pytest
from cases import SSD, assert_replays, random_rows, skewed_batches
from datasketch import MinHash as Sketch

from featuredb.plan import accesses
from featuredb.plan.accesses import Uses
from featuredb.plan.layouts import MinHash, minhash_values

ROWS = 20_000


@pytest.fixture
def job(db, rng):
    array = random_rows(rng, ROWS, (128,))
    batches = [np.unique(ids) for ids in skewed_batches(rng, ROWS, 64, 1800)]
    with db.write() as tx:
        tx.put("x", array)
    return array, batches


def planned(db, job, **options):
    return db.create_plan("p", job[1], "x", replace=True, **SSD | options)


def test_minhashes_and_their_order_equal_datasketch(rng):
    sets = [np.sort(rng.permutation(50)[: rng.integers(2, 9)]) for _ in range(200)]
    expected = [tuple(s.hashvalues) for s in Sketch.bulk([s.tolist() for s in sets], num_perm=2, hashfunc=int)]
    assert [tuple(minhash_values(50)[:, members].min(axis=1)) for members in sets] == expected
    starts = np.cumsum([0, *map(len, sets)])
    keys = MinHash(50, 50).assign(Uses(np.arange(200), np.concatenate(sets).astype(np.int32), starts, starts)).keys
    assert np.argsort(keys, kind="stable").tolist() == sorted(range(200), key=expected.__getitem__)


def test_the_hottest_rows_are_cached(db, job):
    plan = planned(db, job, window=1)
    counts = np.bincount(np.concatenate(job[1]))
    assert_replays(plan, *job)
    assert plan.stats.cache_hits == np.sort(counts)[-ROWS // 10 :].sum()


def test_each_packed_chunk_starts_on_a_page(db, job):
    told = planned(db, job, memory=0, layout="minhash").explain()
    assert told["copy_bytes"] == told["predicted_bytes"] == sum(-(-len(ids) // 8) * 4096 for ids in job[1])
    assert told["predicted_requests"] == 64


@pytest.mark.parametrize("disk", [1.2, 2, 4])
def test_minhash_takes_the_smallest_segment_that_fits(db, job, disk):
    def copies(size):
        return sum(len(np.unique(np.concatenate(job[1][at : at + size]))) for at in range(0, 64, size))

    told = planned(db, job, memory=0, disk=f"{disk}x", layout="minhash").explain()
    assert copies(told["segment"]) <= disk * ROWS < copies(told["segment"] - 1)
    assert told["copy_bytes"] == -(-copies(told["segment"]) // 8) * 4096
    assert (told["window"], told["gap_bytes"]) == (1, 0)


@pytest.mark.parametrize("options", [{}, {"disk": "2x"}, {"disk": 0}, {"disk": "1x", "memory": "50%", "window": 6}])
def test_the_forecast_is_what_an_epoch_reads(db, job, options):
    plan = planned(db, job, **options)
    assert_replays(plan, *job)
    told = plan.explain()
    stats = plan.stats
    index_reads = 2 * 64
    assert stats.requests == told["predicted_requests"] + index_reads
    assert 0 < stats.bytes_read - told["predicted_bytes"] <= told["index_bytes"] + 2 * 4096 * index_reads
    assert stats.cache_hits * 512 == told["served_bytes"]["hot"]


@pytest.mark.parametrize("memory", ["10%", "50%"])
def test_a_larger_budget_never_costs_more(db, job, memory):
    budgets = [0, 0.3, 0.6, 0.9, 1, 1.1, 1.5, 1.6, 2, 2.5, 3, 3.5, 4, 6]
    seconds = [planned(db, job, disk=f"{disk}x", memory=memory).explain()["predicted_seconds"] for disk in budgets]
    assert all(later <= earlier for earlier, later in itertools.pairwise(seconds)), seconds
    assert seconds[-1] < seconds[0] / 2


def test_auto_beats_minhash_on_a_budget(db, job):
    """By what an epoch really asks of the disk, and not by the planner's own estimate."""
    seconds = {}
    for layout in ("auto", "minhash"):
        plan = planned(db, job, disk="2.5x", layout=layout)
        assert_replays(plan, *job)
        seconds[plan.explain()["layout"]] = plan.stats.bytes_read / SSD["bandwidth"] + plan.stats.requests / SSD["iops"]
    assert seconds["chained"] < seconds["minhash"] / 2


@pytest.mark.parametrize("disk", [0.5, 1, 2.5])
def test_a_small_sample_and_small_ranges_still_fit_the_budget(db, job, monkeypatch, disk):
    exact = planned(db, job, disk=f"{disk}x").explain()
    monkeypatch.setattr(accesses, "SAMPLE_ACCESSES", 10_000)
    plan = planned(db, job, disk=f"{disk}x", build_memory="2MiB")
    assert_replays(plan, *job)
    assert plan.explain()["copy_bytes"] <= disk * job[0].nbytes
    assert plan.explain()["predicted_seconds"] < 1.3 * exact["predicted_seconds"]


def test_the_analysis_agrees_with_numpy(db, job):
    found = planned(db, job, disk="2x").analyze()
    counts = np.bincount(np.concatenate(job[1]), minlength=ROWS)
    assert json.loads(json.dumps(found)) == found
    assert {point["batches"]: point["rows"] for point in found["skew"]} == dict(
        zip(*np.unique(counts, return_counts=True), strict=True)
    )
    for point in found["by_memory"]:
        assert point["hit_rate"] == pytest.approx(
            np.sort(counts)[::-1][: point["memory_bytes"] // 512].sum() / counts.sum()
        )
    shared = np.flatnonzero(np.bincount(np.concatenate(job[1][:32])) > 1)
    by_id = sum(len(np.unique(np.flatnonzero(np.isin(shared, ids)) // 8)) for ids in job[1][:32])
    assert found["pages"]["minhash"]["pages_read"] < found["pages"]["by_id"]["pages_read"] == by_id
    assert found["by_disk"][-1]["layout"] == "packed"
