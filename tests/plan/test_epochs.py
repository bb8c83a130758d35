import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import SSD, assert_replays, assert_same, files_of, random_rows, skewed_batches

import featuredb as fdb
from featuredb.io import fs


@pytest.fixture
def job(db, rng):
    array = random_rows(rng, 4000)
    batches = skewed_batches(rng, 4000, 23, 400)
    with db.write() as tx:
        tx.put("x", array)
    return array, batches


def planned(db, job, **options):
    return db.create_plan("p", job[1], "x", **SSD | options)


def indices(plan, number=0, **options):
    epoch = plan.epoch(number, **options)
    found = [(batch.index, batch.is_padding) for batch in epoch]
    assert len(found) == len(epoch)
    return found


def splitmix(value):
    z = (value + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@pytest.mark.parametrize("window", [1, 2, 5])
def test_the_order_follows_its_specification(db, job, window):
    assert splitmix(0) == 0xE220A8397B1DCDAF
    plan = planned(db, job, window=window, memory="50%")
    for seed, number in [(0, 0), (0, 1), (-7, 3)]:
        base = splitmix(splitmix(seed) + number)
        expected = sorted(range(23), key=lambda b: (splitmix(base + 2 * (b // window)), splitmix(base + 2 * b + 1)))
        assert [index for index, _ in indices(plan, number, shuffle=True, seed=seed)] == expected
    assert [index for index, _ in indices(plan, 5)] == list(range(23))


@pytest.mark.parametrize("world_size", [2, 4, 30])
def test_ranks_take_contiguous_shares(db, job, world_size):
    plan = planned(db, job, window=3, memory="50%", disk="1x")
    whole = indices(plan, shuffle=True)
    pad, drop, keep = (
        [indices(plan, shuffle=True, rank=rank, world_size=world_size, uneven=uneven) for rank in range(world_size)]
        for uneven in ("pad", "drop", "keep")
    )
    assert [pair for share in keep for pair in share] == whole
    assert [pair for share in pad for pair in share if not pair[1]] == whole
    assert [pair for share in drop for pair in share] == whole[: 23 - 23 % world_size]
    assert ({len(s) for s in pad}, {len(s) for s in drop}) == ({-(-23 // world_size)}, {23 // world_size})
    last = {"shuffle": True, "rank": world_size - 1, "world_size": world_size}
    assert indices(plan, start=1, **last) == pad[-1][1:]
    for batch in plan.epoch(0, **last):
        assert_same(batch.features, job[0][job[1][batch.index]])


def test_payloads_come_back(db, job, rng):
    payloads = [
        {"edges": rng.integers(0, 9, (2, 40_000))[:, ::2], "y": np.ones(3, ">f4"), "n": 7, "none": np.ones((0, 4))},
        None,
        {"表 \n": torch.ones(3, dtype=torch.bfloat16)},
    ]
    requests = (fdb.Request(torch.tensor([1, 2]), payload) for payload in payloads)
    first, second, third = (batch.payload for batch in db.create_plan("p", requests, "x", **SSD).epoch(0))
    assert (list(first), second) == (list(payloads[0]), {})
    for key, expected in (payloads[0] | {"y": np.ones(3, "f4")}).items():
        assert_same(first[key], expected)
    assert_same(third["表 \n"], np.ones(3, ml_dtypes.bfloat16))


def test_plans_that_read_nothing(db, job):
    assert list(db.create_plan("none", [], **SSD).epoch(0, shuffle=True, world_size=2)) == []
    plan = db.create_plan("payloads", [fdb.Request({}, {"a": [1]})], **SSD)
    assert [(batch.features, batch.payload["a"].tolist()) for batch in plan.epoch(0)] == [({}, [1])]
    assert plan.analyze()["pages"] is None


def test_kept_batches_are_never_overwritten(db, job):
    plan = planned(db, job, window=4, memory="60%")
    kept = [(batch.index, torch.from_numpy(batch.features[1:])) for number in (0, 1) for batch in plan.epoch(number)]
    for index, rows in kept:
        assert_same(rows.numpy(), job[0][job[1][index][1:]])


def test_leaving_early_frees_threads_and_files(db, job):
    def held():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    plan = planned(db, job)
    next(plan.epoch(0))
    gc.collect()
    before = held()
    for number in range(10):
        for _ in plan.epoch(number):
            break
    with plan.epoch(0) as epoch:
        next(epoch)
    assert next(epoch, None) is None
    assert held()[1] <= before[1]
    assert held()[0] <= before[0] + 4  # a joined thread can stay listed for a moment


def test_ctrl_c_ends_an_epoch(db, job):
    planned(db, job)
    code = """import featuredb, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits that it is ignored
plan = featuredb.open(sys.argv[1]).plan('p')
print(flush=True)
while True: list(plan.epoch())"""
    with subprocess.Popen(
        [sys.executable, "-c", code, db.path], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        try:
            child.stdout.readline()
            for _ in range(30):  # Python drops an interrupt that lands in a finalizer, so press again as a user would
                child.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(1)
            assert child.poll() == -signal.SIGINT
        finally:
            child.kill()


def test_appends_keep_a_plan_and_updates_make_it_stale(db, job):
    array, batches = job
    plan = planned(db, job, disk="0.5x")
    with db.write() as tx:
        tx.append("x", array[:5])
    db.compact()
    db.gc()
    assert_replays(plan, array, batches)
    running = plan.epoch(0, prefetch=0)
    with db.write() as tx:
        tx.update("x", np.arange(4000), array[::-1])
    with pytest.raises(fdb.StalePlanError, match="refresh_plan"):
        plan.epoch(1)
    assert db.info()["plans"]["p"]["stale"]
    db.refresh_plan("p", disk="2x")
    db.compact()
    db.gc()
    assert_replays(plan, array[::-1], batches)
    assert pickle.loads(pickle.dumps(plan)).explain()["disk"] == "2x"
    for batch, ids in zip(running, batches, strict=True):
        assert_same(batch.features, array[ids])
    with db.write() as tx:
        tx.put("x", array[:10])
    with pytest.raises(fdb.OutOfRangeError, match="below 10"):
        db.refresh_plan("p")


def test_replacing_or_dropping_a_plan_frees_it(db, job):
    before = files_of(db.path / "data")
    plan = planned(db, job)
    with pytest.raises(fdb.InvalidInputError, match="replace=True"):
        planned(db, job)
    assert_replays(db.create_plan("p", [[1]], "x", replace=True, **SSD), job[0], [[1]])
    with pytest.raises(fdb.NotFoundError, match="dropped or replaced"):
        plan.epoch(0)
    db.drop_plan("p")
    assert (db.plans(), files_of(db.path / "data")) == ([], before)


def test_gc_during_a_build_takes_none_of_its_files(db, job):
    def batches():
        for ids in job[1]:
            assert db.gc() == 0
            yield ids

    assert_replays(db.create_plan("p", batches(), "x", **SSD), *job)


@pytest.mark.parametrize(
    ("batches", "options", "named"),
    [
        ([[1], [4000]], {}, "id 4000 .* batch 1"),
        ([[1.5]], {}, "batch 0 .*1.5"),
        ([[[1], [2]]], {}, "one-dimensional"),
        ([[1]], {"table": "nope"}, "'nope'"),
        ([[1]], {"table": None}, "pass table="),
        ([{"x": [1]}], {}, "without table="),
        ([fdb.Request([1], {"text": "a"})], {}, "payload 'text'"),
        ([fdb.Request([1], [1])], {}, "must be a dict"),
        ([[1]], {"disk": "3 times"}, "disk='3 times'"),
        ([[1]], {"memory": 0.1}, "memory=0.1"),
        ([[1]], {"layout": "best"}, "'best'"),
        ([[1]], {"window": 0}, "window"),
        ([[1]], {"iops": -1}, "iops"),
        (5, {}, "iterable"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(db, job, batches, options, named):
    before = files_of(db.path)
    with pytest.raises(fdb.Error, match=named):
        db.create_plan("p", batches, **{"table": "x"} | options)
    assert files_of(db.path) == before


@pytest.mark.parametrize(
    "options", [{"rank": 1}, {"start": 24}, {"uneven": "x"}, {"prefetch": -1}, {"device_memory": 9}, {"device": "gpu"}]
)
def test_bad_epoch_arguments_are_named(db, job, options):
    with pytest.raises(fdb.InvalidInputError, match=next(iter(options))):
        planned(db, job).epoch(0, **options)


def test_a_plan_larger_than_the_free_disk(db, job, monkeypatch):
    monkeypatch.setattr(fs, "free_bytes", lambda folder: 1 << 20)
    before = files_of(db.path)
    with pytest.raises(fdb.StorageError, match=r"needs 2\.\d MiB .* only 1.0 MiB free"):
        planned(db, job, disk="5x")
    assert files_of(db.path) == before
    plan = planned(db, job, disk=None)
    assert plan.explain()["copy_bytes"] < 1 << 20
    assert_replays(plan, *job)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("dtype", "row_shape"), [(ml_dtypes.bfloat16, (7,)), ("f4", (8, 16)), ("?", ()), ("u2", (0,))])
@pytest.mark.parametrize("window", [1, 2, 4])
def test_the_device_tier(db, rng, device, dtype, row_shape, window):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    array = random_rows(rng, 3000, row_shape, dtype)
    batches = [*skewed_batches(rng, 3000, 11, 300), np.arange(0)]
    with db.write() as tx:
        tx.put("x", array)
    plan = db.create_plan("p", batches, "x", memory="60%", disk="0.5x", window=window, **SSD)
    for device_memory in (0, "5%", "100%"):
        replayed = list(plan.epoch(0, device=device, device_memory=device_memory, shuffle=True))
        assert len(replayed) == 12
        for batch in replayed:
            rows = batch.features
            expected = array[batches[batch.index]]
            assert (rows.device.type, rows.shape, str(rows.dtype)) == (device, expected.shape, f"torch.{array.dtype}")
            assert not expected.size or rows.cpu().view(torch.uint8).numpy().tobytes() == expected.tobytes()


def replay_as_rank(plan, rank, loaded, results):
    rows = [(batch.index, batch.features.copy()) for batch in plan.epoch(0, rank=rank, world_size=3)]
    maps = {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:featuredb" in line}
    loaded.wait(600)
    results.put((rows, plan.stats.warmup_bytes, maps))


def test_ranks_on_one_host_share_one_hot_cache(db, job):
    context = multiprocessing.get_context("fork")
    plan = planned(db, job, memory="30%")
    gc.collect()
    loaded = context.Barrier(3)
    results = context.Queue()
    ranks = [context.Process(target=replay_as_rank, args=(plan, rank, loaded, results)) for rank in range(3)]
    for process in ranks:
        process.start()
    replays, warmups, maps = zip(*(results.get(timeout=600) for _ in ranks), strict=True)
    assert sum(nbytes > 0 for nbytes in warmups) == 1
    assert maps[0] and maps[0] == maps[1] == maps[2]
    for index, rows in (pair for replay in replays for pair in replay):
        assert_same(rows, job[0][job[1][index]])


def test_gc_drops_a_temporary_plan_once_nobody_has_it_open(db):
    with db.write() as tx:
        tx.put("x", np.arange(9))
    plan = db.create_plan("p", [[3, 1]], "x", temporary=True, **SSD)
    db.create_plan("kept", [[2]], "x", **SSD)
    other = pickle.loads(pickle.dumps(plan))
    del plan
    db.refresh_plan("p", disk=0)
    assert db.gc() == 0 and [batch.features.tolist() for batch in other.epoch(0)] == [[3, 1]]
    assert db.info()["plans"]["p"]["temporary"]
    del other
    assert db.gc() > 0 and db.plans() == ["kept"]
