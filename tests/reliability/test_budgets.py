"""Peak resident memory, in a process of its own, against the budgets and the allowance in docs/streams.md."""

import weakref

import numpy as np
import pytest
from cases import run_python

import featuredb as fdb
from featuredb.io import backend, threads

ALLOWANCE_MIB = 80 + 3 * max(threads.default_threads() - 10, 0)
MEASURE = """
import collections, re, sys, numpy as np, cases, featuredb, pytest
mib = lambda key: int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
db, rng = featuredb.open(sys.argv[1], "a"), np.random.default_rng(0)
batches = lambda table, count, size: (rng.integers(0, len(db[table]), size) for _ in range(count))
drain = lambda batches: collections.deque(batches, 0)
force = lambda method: cases.force_method(pytest.MonkeyPatch(), method)
before = mib("VmRSS")
exec(sys.argv[2])
print(mib("VmHWM") - before)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    db = fdb.open(tmp_path_factory.mktemp("budgets") / "g.fdb", "a")
    with db.write() as tx:
        tx.put("narrow", np.arange(30_000_000, dtype=np.int32))
        tx.put("wide", np.ones((4000, 16384), np.float32))
    return db.path


def peak_mib(store, code):
    return float(run_python(MEASURE, store, code))


@pytest.mark.parametrize("method", ["direct", "scan", "packing"])
@pytest.mark.parametrize(("table", "size", "batch_mib"), [("narrow", 100_000, 2), ("wide", 16, 1)])
def test_a_stream(store, method, table, size, batch_mib):
    code = f"""
method = force({method!r})
drain(stream := db.stream(batches({table!r}, 150, {size}), {table!r}, memory="48MiB", disk="1x"))
assert stream.explain()["method"] == method
"""
    assert peak_mib(store, code) < 48 + 6 * batch_mib + ALLOWANCE_MIB


def test_a_stream_on_many_threads_that_renews_its_hot_rows(store):
    code = """
force("packing")
favourites = [rng.permutation(4000)[:1200] for _ in range(2)]
habits = (rng.choice(favourites[number > 40], 64) for number in range(2000))
drain(stream := db.stream(habits, "wide", memory="128MiB", disk="1x", threads=16))
assert stream.stats.renewals
"""
    assert peak_mib(store, code) < 128 + 6 * 4 + 80 + 3 * 6


@pytest.mark.parametrize(
    ("arguments", "hot_mib"),
    [
        ("batches('narrow', 60, 100_000), 'narrow', window=30, memory=0", 0),
        ("batches('narrow', 60, 100_000), 'narrow', memory='20MiB', window=1", 20),
        ("batches('wide', 300, 16), 'wide', memory='32MiB', disk='1x'", 32),
    ],
)
def test_a_plan(store, arguments, hot_mib):
    build = f"db.create_plan('p', {arguments}, build_memory='32MiB', replace=True, **cases.SSD)"
    assert peak_mib(store, build) < 32 + ALLOWANCE_MIB
    assert peak_mib(store, "drain(db.plan('p').epoch(0))") < hot_mib + 6 * 2 + ALLOWANCE_MIB


def test_tables_are_mapped_only_while_they_fit_together(db, monkeypatch, ring):
    with db.write() as tx:
        for name in "abcdef":
            tx.put(name, np.zeros(1 << 20))
    monkeypatch.setattr(backend, "_mapped", weakref.WeakValueDictionary())
    monkeypatch.setattr(backend, "memory_limit", lambda: 40 << 20)
    tables = [db[name] for name in "abcdef"]
    assert [table.stats.io for table in tables] == ["mmap"] * 2 + ["io_uring"] * 4
    del tables
    assert db.stream([dict.fromkeys("abcdef", (0,))]).explain()["method"] != "mapped"
    assert db.stream([dict.fromkeys("ab", (0,))]).explain()["method"] == "mapped"


def test_indexing_a_hub(tmp_path):
    count = 3_000_000
    with fdb.open(tmp_path / "g.fdb", "a").write() as tx:
        tx.put_graph("graph", np.stack([np.arange(count) % 1000, np.zeros(count, np.int64)]))
        tx.put("graph/time", np.arange(count) // 3)
    code = """
featuredb.storage.levels.CHUNK_EDGES = featuredb.storage.indexes.BUCKET_IDS = 1 << 16
with db.write() as tx: tx.index_graph("graph", time="graph/time")
"""
    assert peak_mib(tmp_path / "g.fdb", code) < ALLOWANCE_MIB  # held whole, its edges alone would take 92
