"""Every way to read or change a table, under every codec."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import SSD, assert_replays, assert_same, files_of, force_method, skewed_batches
from scenarios import assert_clean_after_gc

import featuredb as fdb
from featuredb.adapters.pyg import NeighborLoader

ERRORS = {"float16": 2**-11, "bfloat16": 2**-8, "int8": 2 / 250, "int4": 2 / 14, "bits": 0, "sparse": 0}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def close_to(db, given, name="x"):
    """The table's rows, which are within its codec's error of those that it was given."""
    found = db[name][:]
    assert found.dtype == given.dtype and (np.abs(found - given) <= ERRORS[db[name].codec] * np.abs(given).max(0)).all()
    return found


@pytest.fixture
def rows(db, draw, codec):
    """Of a table with a second segment and a patch."""
    given = draw(6000)
    with db.write() as tx:
        tx.put("x", given[:5000], codec=codec)
        tx.append("x", given[5000:])
        given[100:5900:50] = draw(116)
        tx.update("x", np.arange(100, 5900, 50), given[100:5900:50])
    return close_to(db, given)


def test_gathers_slices_and_caches(db, rng, rows, io):
    ids = rng.integers(0, len(rows), (40, 500))
    for table in (db.table("x", io), pickle.loads(pickle.dumps(db.table("x", io, cache="5%")))):
        for _ in range(2):
            assert_same(table[ids], rows[ids])
        for key in (7, slice(4990, 5010), slice(None, None, -7), slice(3, 3)):
            assert_same(table[key], rows[key])
        assert table.stats.rows == 2 * ids.size + 1 + 20 + 858
        with pytest.raises(fdb.OutOfRangeError, match="6000"):
            table[[0, 6000]]
    with pytest.raises(fdb.InvalidInputError, match=f"stored as {table.codec}"):
        table.view()
    cached = db.table("x", io, cache="100%")
    cached.warm(np.arange(len(rows)))
    assert_same(cached.gather(torch.from_numpy(ids)), rows[ids])
    assert cached.stats.bytes_read == 0


def test_a_large_gather_bypasses_the_processors_cache(db, rng, draw, codec):
    with db.write() as tx:
        given = draw(100, 128)
        tx.put("x", given, codec)
    ids = rng.integers(0, 100, 20_000)
    assert_same(db["x"][ids], close_to(db, given)[ids])


@pytest.mark.parametrize("device", [None, *DEVICES])
def test_plans(db, rng, rows, device):
    batches = skewed_batches(rng, len(rows), 12, 500)
    for options in ({"disk": None}, {"disk": "5%", "window": 4}):
        plan = db.create_plan("p", [*batches, []], "x", memory="2%", replace=True, **options, **SSD)
        told = plan.explain()
        assert told["table_bytes"] == rows.nbytes and told["hot_bytes"] <= rows.nbytes // 50
        moved = {"device": device, "device_memory": "1%"} if device else {}
        for batch in plan.epoch(0, shuffle=True, **moved):
            assert_same(torch.as_tensor(batch.features).cpu(), rows[batch.ids])
    db.compact()
    db.gc()
    assert_replays(plan, rows, [*batches, []])


@pytest.mark.parametrize("device", [None, *DEVICES])
@pytest.mark.parametrize("method", ["direct", "scan", "packing"])
def test_streams(db, rng, rows, monkeypatch, method, device):
    force_method(monkeypatch, method)
    batches = skewed_batches(rng, len(rows), 40, 200)
    moved = {"device": device, "device_memory": "1%"} if device else {}
    with db.stream(batches, "x", memory="25%", disk="1x", io="pread", **moved) as stream:
        assert stream.explain()["memory_budget"] == rows.nbytes // 4
        for ids, batch in zip(batches, stream, strict=True):
            assert_same(torch.as_tensor(batch.features).cpu(), rows[ids])


def test_the_same_memory_holds_four_times_the_rows(db, rng):
    rows = rng.random((20_000, 128), np.float32)
    batches = [rng.permutation(20_000)] * 2
    with db.write() as tx:
        tx.put("x", rows)
        tx.put("small", rows, "int8")
    plans = [db.create_plan(name, batches, name, memory="10%", disk=0, window=1, **SSD) for name in ("x", "small")]
    assert [plan.explain()["hot_bytes"] for plan in plans] == [2000 * 512, 8000 * 128]
    methods = [db.stream(batches, name, memory="26%").explain()["method"] for name in ("x", "small")]
    assert methods[0] != "mapped" == methods[1]


def test_the_loader(db, rng, rows):
    with db.write() as tx:
        tx.put_graph("graph", rng.integers(0, len(rows), (2, 30_000)), len(rows))
    for batch in NeighborLoader(db, [3], input_nodes=range(300), batch_size=100, memory="10%"):
        assert_same(batch.x, rows[batch.n_id])


def test_many_changes_then_compaction(db, rng, draw, codec):
    given = draw(300)
    with db.write() as tx:
        tx.put("x", iter(np.array_split(given, 7)), codec)
        for _ in range(12):
            more = draw(9)
            tx.append("x", more)
            given = np.concatenate([given, more])
            ids = rng.integers(2, len(given), 40)
            given[ids] = more = draw(40)
            tx.update("x", ids, more)
    before = db["x"]
    rows = close_to(db, given)
    db.compact()
    db.gc()
    assert_same(before[:], rows)
    assert_same(db["x"][:], rows)
    assert db["x"].stored_bytes < before.stored_bytes or codec != "sparse"
    del before
    assert_clean_after_gc(db.path)
    assert 0 <= sum(f.stat().st_size for f in db.path.glob("data/*.seg")) - db["x"].stored_bytes < 3 * 4096


def test_convert_there_and_back(db, rng, draw, codec, tmp_path):
    given = draw(3000)
    np.save(tmp_path / "x.npy", given)
    with db.write() as tx:
        tx.attach("x", tmp_path / "x.npy")
    batches = skewed_batches(rng, 3000, 3, 100)
    plan = db.create_plan("p", batches, "x", **SSD)
    with db.write() as tx:
        largest, rms = tx.convert("x", codec)
        assert tx.convert("x", codec) == (0, 0)
    rows = close_to(db, given)
    errors = rows.astype(float) - given
    assert (largest, rms) == pytest.approx((np.abs(errors).max(), np.sqrt((errors**2).mean())), 1e-4)
    assert db["x"].stored_bytes <= 0.6 * given.nbytes
    with pytest.raises(fdb.StalePlanError):
        plan.epoch(0)
    assert_replays(db.refresh_plan("p"), rows, batches)
    with db.write() as tx:
        assert tx.convert("x", None) == (0, 0)
    assert_same(db["x"].view(), rows)
    assert db["x"].codec is None


def test_an_empty_table_takes_a_codec(db, codec):
    with db.write() as tx:
        tx.put("x", np.empty((0, 5), np.float32), codec)
        tx.convert("x", None)
        tx.convert("x", codec)
        rows = np.full((2, 5), not codec.startswith("int"), np.float32)
        tx.append("x", rows)
    assert_same(db["x"][:], rows)


def test_erased_rows_are_zero_and_their_cells_go(db, rng):
    rows = np.zeros((50, 400), np.float32)
    rows[[4, 5], :300] = rng.random((2, 300)) + 1
    rows[6, 0] = 1.2345
    with db.write() as tx:
        tx.put("x", rows, "sparse")
        tx.put("emb", rng.random((50, 8)) + 100, "int4")
        tx.erase_nodes([4, 6])
    db.compact()
    db.gc()
    held = b"".join(files_of(db.path).values())
    assert [rows[node, 0].tobytes() in held for node in (4, 5, 6)] == [False, True, False]
    rows[[4, 6]] = 0
    assert_same(db["x"][:], rows)
    assert db["emb"][[4, 5, 6]].any(axis=1).tolist() == [False, True, False]


def test_damage_to_any_file_is_reported(db, rows, io):
    db.gc()
    for path in filter(lambda path: path.stat().st_size, db.path.glob("data/*.seg")):
        data = path.read_bytes()
        path.write_bytes(bytes(byte ^ (at % 4096 == 0) for at, byte in enumerate(data[:8192])) + data[8192:])
        with pytest.raises(fdb.CorruptionError, match=path.stem):
            db.table("x", io)[:]
        assert len(db.verify()) == 1
        path.write_bytes(data)


def test_a_released_store_with_codecs_opens_whole(tmp_path):
    """tests/data/make_codecs.py wrote this store. It must never be written again."""
    db = fdb.open(shutil.copytree(Path(__file__).parents[1] / "data" / "codecs", tmp_path / "g.fdb"), "a")
    rows = np.zeros((7, 40), np.float32)
    rows[:, 0] = [-3, -2, 0, 0, 3, 0, 0]
    rows[2] = 1
    rows[5] = 1
    rows[6] = 1
    for _ in range(2):
        assert db.verify() == [] and [db[name].codec for name in db.tables()] == sorted(ERRORS)
        for name in db.tables():
            assert_same(db[name][:], np.float32(rows != 0) if name == "bits" else rows)
        db.compact()
