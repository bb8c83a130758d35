import gc
import itertools
import json
import multiprocessing
import os
import pickle
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import assert_same, files_of, force_method, nameless_files, random_rows, skewed_batches

import featuredb as fdb
from featuredb.io import fs

BUDGETS = {"memory": "30%", "disk": "1x"}


def assert_streams(stream, array, batches):
    for index, (batch, ids) in enumerate(zip(stream, batches, strict=True)):
        assert (batch.index, batch.is_padding) == (index, False)
        assert_same(batch.ids, np.asarray(ids, np.int64))
        assert_same(batch.features, array[batch.ids])


@pytest.mark.parametrize("io", ["io_uring", "pread"], indirect=True)
def test_each_method_gives_the_rows_within_its_budgets(db, job, method, io):
    before = files_of(db.path)
    stream = fdb.open(db.path).stream(job[1], "x", io=io, **BUDGETS)
    assert_streams(stream, *job)
    stats = stream.stats
    told = json.loads(json.dumps(stream.explain()))
    assert (told["method"], stats.io, stats.rows) == (method, io, 120 * 300)
    assert told["memory_bytes"] <= told["memory_budget"] == job[0].nbytes * 3 // 10
    assert stats.scratch_bytes == told["scratch_bytes"] <= job[0].nbytes
    assert (stats.bytes_written > 0) == (stats.scratch_bytes > 0) == (method == "packing")
    assert 0.6 < stats.bytes_read / told["bytes_read"] < 1.5
    assert stats.bytes_written == pytest.approx(told["bytes_written"], rel=0.25)
    assert files_of(db.path) == before and not nameless_files(db.path)


def test_the_cost_model_takes_what_suits(db, rng):
    wide = random_rows(rng, 600, (16384,))
    narrow = random_rows(rng, 300_000, (32,))
    with db.write() as tx:
        tx.put("wide", wide)
        tx.put("narrow", narrow)

    def chosen(table, batches, **options):
        return db.stream(batches, table, **{"memory": "10%"} | options).explain()["method"]

    scattered = [rng.integers(0, len(narrow), 4000) for _ in range(400)]
    assert chosen("narrow", scattered) == "packing"
    assert chosen("narrow", scattered, disk=0, memory="30%") == "scan"
    assert chosen("narrow", scattered, memory=None) == chosen("narrow", scattered, memory="100%") == "mapped"
    assert chosen("narrow", np.arange(300_000).reshape(100, -1)) == "direct"
    assert chosen("narrow", [ids[:3] for ids in scattered]) == "direct"
    assert chosen("wide", [rng.integers(0, 600, 8) for _ in range(400)]) == "direct"


def test_explain_reads_well_and_loses_no_batch(db, job, monkeypatch):
    force_method(monkeypatch, "packing")
    stream = db.stream(iter(job[1]), "x", **BUDGETS)
    text = str(stream.explain())
    for part in ("rolling packing", "MiB read", "MiB written", "disk 0 B", str(db.path), "first 32 batches"):
        assert part in text
    assert max(map(len, text.splitlines())) < 200 and "{" not in text
    assert_streams(stream, *job)


def test_tables_that_fit_are_mapped(db, job, tmp_path):
    np.save(tmp_path / "outside.npy", job[0])
    with db.write() as tx:
        tx.attach("outside", tmp_path / "outside.npy")
    for name in ("x", "outside"):
        stream = db.stream(job[1], name)
        assert_streams(stream, *job)
        assert (stream.stats.io, stream.stats.bytes_written, stream.explain()["method"]) == ("mmap", 0, "mapped")
    assert_same(next(db.stream([{"outside": [7]}])).features["outside"], job[0][[7]])


def test_several_tables_and_payloads(db, job, rng, method):
    labels = rng.integers(0, 9, 20_000)
    late = random_rows(rng, 50, (3,))
    with db.write() as tx:
        tx.put("y", labels)
        tx.put("late", late)

    def requests():
        ids = np.empty(300, np.int64)  # this and the next are used again
        extra = np.empty((2, 500), np.int64)
        for number, given in enumerate(job[1]):
            ids[:] = given
            extra[:] = number
            tables = {"x": ids, "y": ids} | ({"late": torch.tensor([number % 50])} if number == 70 else {})
            yield fdb.Request(tables, {"extra": extra, "half": torch.ones(2, dtype=torch.bfloat16)})

    stream = db.stream(requests(), **BUDGETS)
    for number, (batch, ids) in enumerate(zip(list(stream), job[1], strict=True)):
        assert_same(batch.features["x"], job[0][ids])
        assert_same(batch.features["y"], labels[ids])
        assert_same(batch.payload["extra"], np.full((2, 500), number))
        assert_same(batch.payload["half"], np.ones(2, ml_dtypes.bfloat16))
        assert ("late" in batch.features) == (number >= 70)
        if number >= 70:
            assert_same(batch.features["late"], late[[20] * (number == 70)])
    assert stream.explain()["method"] == method


def test_an_endless_stream_is_pulled_on_the_callers_thread_and_no_further_than_its_window(db, job, method):
    pulled = []

    def endless():
        for ids in itertools.cycle(job[1]):
            pulled.append(threading.get_ident())
            yield ids

    with db.stream(endless(), "x", **BUDGETS) as stream:
        assert not pulled
        assert_same(next(stream).ids, job[1][0])
        assert len(pulled) <= 2
        for number, batch in zip(range(1, 500), stream, strict=False):
            assert_same(batch.features, job[0][job[1][number % 120]])
            batch.ids[:] = -1  # it is the caller's
        assert bool(nameless_files(db.path)) == (method == "packing")
    assert set(pulled) == {threading.get_ident()}
    assert len(pulled) < 500 + 40 + 1.5 * (stream.explain()["window"] or 0)
    assert not nameless_files(db.path) and next(stream, None) is None


@pytest.mark.parametrize("at", [0, 1, 20, 100])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ([20_000], fdb.OutOfRangeError, "20000 .* batch"),
        ([0.5], fdb.InvalidInputError, "integers"),
        (None, KeyError, "own"),
    ],
)
def test_an_error_comes_after_the_batches_before_it(db, job, method, at, bad, error, message):
    def batches():
        yield from job[1][:at]
        if bad is None:
            raise KeyError("the caller's own")
        yield bad

    stream = db.stream(batches(), "x", **BUDGETS)
    assert_streams(itertools.islice(stream, at), job[0], job[1][:at])
    with pytest.raises(error, match=message):
        next(stream)
    assert not nameless_files(db.path)


@pytest.mark.parametrize("batches", [[], [[]], [[], [], []], [[5]], [[5], [6, 6]]])
@pytest.mark.parametrize("memory", [0, "10%", None])
def test_next_to_nothing(db, job, batches, memory):
    stream = db.stream(batches, "x", memory=memory)
    assert_streams(stream, job[0], batches)
    assert "method" in str(stream.explain())
    assert list(db.stream([], memory=memory)) == [] and next(db.stream([{}], memory=memory)).features == {}


def test_batches_far_larger_than_the_first(db, job, rng, method):
    batches = [*job[1][:50], rng.integers(0, 20_000, 90_000), *job[1][50:], np.full(30_000, 7)]
    assert_streams(db.stream(iter(batches), "x", **BUDGETS), job[0], batches)


def test_it_reads_one_commit(db, job, method):
    stream = db.stream(job[1], "x", **BUDGETS)
    with db.snapshot() as snapshot:
        keyed = snapshot.stream(({"x": ids} for ids in job[1]), **BUDGETS)
    with db.write() as tx:
        tx.put("x", np.zeros_like(job[0]))
    db.gc()
    assert_streams(stream, *job)
    assert_same(list(keyed)[-1].features["x"], job[0][job[1][-1]])
    assert db.gc() > job[0].nbytes


@pytest.mark.parametrize("ranked_by", ["hot=", "degree", "the first batches"])
def test_hot_rows_serve_what_explain_says(db, rng, monkeypatch, ranked_by):
    force_method(monkeypatch, "direct")
    array = random_rows(rng, 50_000)
    names = rng.permutation(50_000)

    def draw(count):
        return names[(rng.random(count) ** 4 * 50_000).astype(np.int64)]

    with db.write() as tx:
        tx.put("user/x", array)
        source = "user" if ranked_by == "degree" else "item"
        tx.put_graph(f"{source}/likes/tag", np.stack([draw(400_000), rng.integers(0, 9, 400_000)]), (50_000, 9))
    batches = [draw(300) for _ in range(200)]
    hot = torch.from_numpy(names) if ranked_by == "hot=" else None
    stream = db.stream(batches, "user/x", memory="10%", hot=hot)
    assert_streams(stream, array, batches)
    told = stream.explain()["tables"]["user/x"]
    served = stream.stats.cache_hits / stream.stats.rows
    assert told["ranked_by"] == ranked_by and told["hit_rate"] == pytest.approx(served, abs=0.08)
    assert served > (0.4 if ranked_by == "the first batches" else 0.53)  # a tenth of the rows get 56% of the draws


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("dtype", "row_shape"), [(ml_dtypes.bfloat16, (70,)), ("f4", (8, 16)), ("u2", (0,))])
def test_the_device_tier(db, rng, method, device, dtype, row_shape):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    array = random_rows(rng, 20_000, row_shape, dtype)
    batches = [*skewed_batches(rng, 20_000, 60, 200), np.arange(0)]
    with db.write() as tx:
        tx.put("x", array)
    hits = []
    for device_memory in (0, "20%", "100%"):
        stream = db.stream(batches, "x", device=device, device_memory=device_memory, **BUDGETS)
        for batch, ids in zip(list(stream), batches, strict=True):
            rows = batch.features
            expected = array[ids]
            assert (rows.device.type, rows.shape, str(rows.dtype)) == (device, expected.shape, f"torch.{array.dtype}")
            assert not expected.size or rows.cpu().view(torch.uint8).numpy().tobytes() == expected.tobytes()
        hits.append(stream.stats.cache_hits)
    assert not array.size or hits[0] < hits[1] < hits[2] == 59 * 200  # the first batch does not wait for hot rows


def stream_as_rank(db, batches, loaded, results):
    os.environ["LOCAL_WORLD_SIZE"] = "3"
    stream = db.stream(batches, "x", memory="60%", disk="1x")
    rows = [batch.features.copy() for batch in itertools.islice(stream, len(batches) - 1)]
    maps = {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:featuredb" in line}
    loaded.wait(600)
    results.put((batches[:-1], rows, stream.stats, maps))


def test_ranks_on_one_host_share_their_hot_rows(db, job, monkeypatch):
    force_method(monkeypatch, "packing")
    context = multiprocessing.get_context("fork")
    gc.collect()
    loaded = context.Barrier(3)
    results = context.Queue()
    ranks = [context.Process(target=stream_as_rank, args=(db, job[1][r::3] * 3, loaded, results)) for r in range(3)]
    for process in ranks:
        process.start()
    batches, rows, stats, maps = zip(*(results.get(timeout=600) for _ in ranks), strict=True)
    assert sum(rank.warmup_bytes > 0 for rank in stats) == 1 and all(rank.cache_hits for rank in stats)
    assert len(maps[0]) == 3 and maps[0] == maps[1] == maps[2]
    for ids, found in zip(itertools.chain(*batches), itertools.chain(*rows), strict=True):
        assert_same(found, job[0][ids])


def test_scratch_goes_where_it_is_told_and_never_into_memory_unasked(db, job, tmp_path, monkeypatch):
    force_method(monkeypatch, "packing")
    other = tmp_path / "other"
    other.mkdir()
    with db.stream(job[1], "x", scratch=other, **BUDGETS) as stream:
        assert_streams(itertools.islice(stream, 9), job[0], job[1][:9])
        assert nameless_files(other) and not nameless_files(db.path) and not os.listdir(other)
    assert not fs.is_in_memory(db.path) and fs.is_in_memory(Path("/dev/shm"))
    monkeypatch.setattr(fs, "is_in_memory", lambda folder: True)
    with pytest.warns(UserWarning, match="name a folder with scratch="):
        stream = db.stream(job[1], "x", **BUDGETS)
        assert_streams(stream, *job)
    assert stream.stats.bytes_written == 0 and "scratch=" in str(stream.explain())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batches": 5}, fdb.InvalidInputError, "iterable"),
        ({"table": "z"}, fdb.NotFoundError, "no table 'z'"),
        ({"memory": "lots"}, fdb.InvalidInputError, "memory='lots'"),
        ({"disk": -1, "table": None}, fdb.InvalidInputError, "disk=-1"),
        ({"prefetch": -1}, fdb.InvalidInputError, "prefetch"),
        ({"io": "fast"}, fdb.InvalidInputError, "io must be"),
        ({"io": "mmap", "memory": "10%"}, fdb.InvalidInputError, "more than memory"),
        ({"io": "mmap", "device": "cpu", "device_memory": "1%"}, fdb.InvalidInputError, "device_memory"),
        ({"device_memory": "1%"}, fdb.InvalidInputError, "needs a device"),
        ({"device": "abacus"}, fdb.InvalidInputError, "abacus"),
        ({"hot": [3, 20_000]}, fdb.OutOfRangeError, "20000 .* in hot"),
        ({"hot": np.ones(4, bool)}, fdb.InvalidInputError, "flatnonzero"),
        ({"hot": [1], "table": None}, fdb.InvalidInputError, "dict of ids"),
        ({"hot": {"z": [1]}}, fdb.NotFoundError, "no table 'z'"),
        ({"scratch": "/no/such/folder"}, fdb.StorageError, "/no/such/folder"),
        ({"scratch": 3}, fdb.InvalidInputError, "scratch must name"),
        ({"share": "yes"}, fdb.InvalidInputError, "share"),
    ],
)
def test_bad_arguments_are_refused_at_once(db, job, options, error, message):
    with pytest.raises(error, match=message):
        db.stream(**{"batches": [[0]], "table": "x"} | options)


def test_a_stream_stays_in_its_process(db, job, method):
    stream = db.stream(job[1], "x", **BUDGETS)
    assert_streams(itertools.islice(stream, 30), job[0], job[1][:30])
    with pytest.raises(fdb.InvalidInputError, match="pickled"):
        pickle.dumps(stream)

    def child():
        with pytest.raises(fdb.InvalidInputError, match="another process"):
            next(stream)
        stream.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert_same(list(stream)[-1].features, job[0][job[1][-1]])
