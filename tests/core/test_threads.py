"""`threads=`: its default, that it is a limit, and that no result depends on it."""

import os
import time

import numpy as np
import pytest
from cases import SSD, assert_replays, assert_same, force_method, random_rows

import featuredb as fdb
from featuredb.io import cgroups, threads


@pytest.mark.parametrize(
    ("groups", "limits", "cores"),
    [
        ("0::/job/step\n", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("0::/job/step\n", {"job/cpu.max": "800000 100000", "job/step/cpu.max": "100000 50000"}, 2),
        ("3:cpu,cpuacct:/a\n", {"cpu,cpuacct/a/cpu.cfs_quota_us": "300", "cpu,cpuacct/a/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/a\n", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100"}, np.inf),
        ("4:memory:/a\n", {}, np.inf),
    ],
)
def test_a_cgroups_quota(tmp_path, groups, limits, cores):
    for name, text in {"groups": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.cpu_quota(tmp_path / "groups", tmp_path) == cores


@pytest.mark.parametrize(
    ("cores", "launchers", "quota", "ranks", "expected"),
    [
        (64, 64, np.inf, 1, 64),
        (64, 64, 2.5, 1, 3),
        (64, 64, np.inf, 4, 16),
        (16, 64, np.inf, 4, 16),
        (64, 64, 8, 4, 2),
        (2, 2, 9, 8, 1),
        (4, 64, np.inf, 1, 4),
    ],
)
def test_the_default_is_this_ranks_share(monkeypatch, cores, launchers, quota, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(launchers if process else cores)))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert threads.Threads().count == expected


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Large enough for idle threads to join each job."""
    rng = np.random.default_rng(0)
    db = fdb.open(tmp_path_factory.mktemp("threads") / "g.fdb", "a")
    x = random_rows(rng, 60_000, (128,))
    with db.write() as tx:
        tx.put("x", x)
        tx.put("floats", rng.random((60_000, 32), np.float32))
        tx.put_graph("graph", rng.integers(60_000, size=(2, 500_000)), 60_000)
    return db, x, list(rng.integers(60_000, size=(24, 12_000)))


@pytest.mark.parametrize("count", [1, 3, 16])
@pytest.mark.parametrize("method", ["mapped", "direct", "scan", "spill"])
def test_streams(store, monkeypatch, method, count):
    db, x, batches = store
    options = {} if method == "mapped" else {"memory": "90%", "disk": "2x", "device": "cpu", "device_memory": "5%"}
    method = method if method == "mapped" else force_method(monkeypatch, method)
    stream = db.stream(batches, "x", threads=count, **options)
    for batch, ids in zip(stream, batches, strict=True):
        assert_same(batch.features, x[ids])
    assert stream.explain()["method"] == method and stream.stats.rows == 24 * 12_000


@pytest.mark.parametrize("count", [1, 16])
def test_gathers_plans_samples_and_passes(store, count):
    db, x, batches = store
    for io in ("mmap", "pread"):
        assert_same(
            db.table("x", io, threads=count).gather(np.concatenate(batches[:4])), x[np.concatenate(batches[:4])]
        )
    options = {"disk": "1x", "replace": True, "build_memory": "8MiB", **SSD}
    assert_replays(db.create_plan("p", batches[:8], "x", threads=count, **options), x, batches[:8], threads=count)
    seeds = [ids[:200] for ids in batches]
    for io in ("mmap", "pread"):
        for number, sample in enumerate(db.graph(io=io).sample_many(seeds, [5, 5], 7, threads=count)):
            alone = db.graph().sample(seeds[number], [5, 5], 7 + number)
            assert_same(sample.n_id, alone.n_id)
            assert_same(sample.edge_index, alone.edge_index)
    sums = [db.propagate("floats", "out", replace=True, threads=threads)[:] for threads in (count, 2)]
    assert_same(*sums)


def test_one_thread_keeps_one_core_busy(store):
    """A limit cannot be passed however slow the machine is, so noise cannot fail this."""
    db, _, batches = store
    stream = db.stream(batches * 10, "x", threads=1)
    next(stream)
    wall = time.perf_counter()
    others = time.process_time() - time.thread_time()
    for _ in stream:
        pass
    assert time.process_time() - time.thread_time() - others < 1.15 * (time.perf_counter() - wall)


def test_a_damaged_page_is_reported_whichever_thread_meets_it(db, rng):
    with db.write() as tx:
        tx.put("x", random_rows(rng, 60_000, (128,)))
    (path,) = (db.path / "data").glob("*.seg")
    with path.open("r+b") as file:
        file.seek(5000 * 4096)
        file.write(b"damage")
    for io in ("mmap", "pread", "auto"):
        with pytest.raises(fdb.CorruptionError, match="page 5000 "):
            db.table("x", io, cache=0 if io == "auto" else None, threads=8).gather(np.arange(60_000))


@pytest.mark.parametrize("count", [0, -1, 1.5, "all"])
def test_a_bad_count_is_refused(store, count):
    db = store[0]
    for call in (
        lambda: db.stream([], "x", threads=count),
        lambda: db.propagate("x", "new", threads=count),
        lambda: db.create_plan("new", [[0]], "x", threads=count),
        lambda: db.graph().sample_many([[0]], [1], threads=count),
    ):
        with pytest.raises(fdb.InvalidInputError, match="threads"):
            call()
