import json
import os
import pickle
import shutil
import threading

import numpy as np
import pytest
from cases import SSD, assert_replays, assert_same, files_of, random_rows

import featuredb as fdb
from featuredb._sizes import parse_size
from featuredb.io import backend, cgroups


def put(db, name, rows):
    with db.write() as tx:
        tx.put(name, rows)


def test_what_is_not_a_store_is_left_alone(tmp_path):
    with pytest.raises(FileNotFoundError, match="no store at"):
        fdb.open(tmp_path / "absent")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "notes.txt").write_text("mine")
    before = files_of(tmp_path)
    for path in (tmp_path, tmp_path / "data" / "notes.txt"):
        for mode in "ra":
            with pytest.raises(fdb.StorageError, match="not a featuredb store"):
                fdb.open(path, mode)
    assert files_of(tmp_path) == before
    with pytest.raises(fdb.InvalidInputError, match="'w'"):
        fdb.open(tmp_path / "new", "w")


def test_read_mode_writes_nothing(db):
    put(db, "x", np.arange(9))
    db.create_plan("p", [[1, 2]], "x", **SSD)
    stamps = {path: path.stat().st_mtime_ns for path in [db.path, *db.path.rglob("*")]}
    with fdb.open(db.path) as reader:
        assert_replays(reader.plan("p"), np.arange(9), [[1, 2]])
        assert reader.verify() == []
        assert json.loads(json.dumps(reader.info()))["tables"]["x"]["shape"] == [9]
        for change in (reader.write, reader.gc, reader.compact, lambda: reader.drop_plan("p")):
            with pytest.raises(fdb.InvalidInputError, match="read-only"):
                change()
    assert {path: path.stat().st_mtime_ns for path in [db.path, *db.path.rglob("*")]} == stamps
    with pytest.raises(fdb.InvalidInputError, match="closed"):
        reader["x"]


def test_names_are_only_text(db):
    names = ["../up", "paper/x", "<b>'; é 表", "head", "FORMAT"]
    for number, name in enumerate(names):
        put(db, name, [number])
    assert [db[name][0] for name in names] == [0, 1, 2, 3, 4]
    assert os.listdir(db.path.parent) == ["g.fdb"]


def test_a_failed_call_leaves_the_transaction_usable(db):
    with db.write() as tx:
        tx.put("x", np.arange(3))
        with pytest.raises(fdb.InvalidInputError):
            tx.append("x", iter([np.arange(2), np.ones(2)]))
        tx.append("x", [7])
        assert "x" not in db
    assert (db["x"][:].tolist(), db.gc()) == ([0, 1, 2, 7], 0)
    with pytest.raises(fdb.InvalidInputError, match="ended"):
        tx.drop("x")


def test_a_second_writer_waits_or_is_told(db, tmp_path):
    (tmp_path / "link").symlink_to(db.path)
    other = fdb.open(tmp_path / "link", "a")
    refusals = []

    def second():
        with pytest.raises(fdb.LockedError) as raised, other.write(timeout=0.05):
            pass
        refusals.append(raised.value)
        gave_up.set()
        with other.write() as tx:
            tx.append("x", [2])

    gave_up = threading.Event()
    thread = threading.Thread(target=second)
    with db.write() as tx:
        thread.start()
        assert gave_up.wait(600)
        tx.put("x", [1])
        for nested in (other.gc, lambda: other.create_plan("p", [], "x")):
            with pytest.raises(fdb.LockedError, match="already writing"):
                nested()
    thread.join()
    assert (db["x"][:].tolist(), len(refusals)) == ([1, 2], 1)


def test_handles_keep_their_snapshot_through_commits_and_gc(db, rng, io):
    old = random_rows(rng, 500)
    with db.write() as tx:
        tx.put("x", old)
        tx.put("y", [1])
    table = db.table("x", io)
    snapshot = db.snapshot()
    pickled = pickle.dumps(table)
    with db.write() as tx:
        tx.update("x", [3], old[:1])
        tx.drop("y")
    with pytest.raises(fdb.InvalidInputError, match="compact"):
        db["x"].view()
    db.compact()
    db.gc()
    assert_same(db["x"].view()[3], old[0])
    assert not db["x"].view().flags.writeable
    for handle in (table, snapshot["x"], pickle.loads(pickled), pickle.loads(pickle.dumps(snapshot))["x"]):
        assert_same(handle[:], old)
    assert snapshot["y"][0] == 1
    del table, handle
    snapshot.close()
    assert db.gc() > old.nbytes
    with pytest.raises(fdb.StorageError, match="files of table 'x' are gone"):
        pickle.loads(pickled)


def test_an_update_writes_only_its_rows(db, rng):
    put(db, "x", np.zeros((40_000, 128), np.float32))
    before = files_of(db.path)
    with db.write() as tx:
        tx.update("x", rng.permutation(40_000)[:1000], np.ones((1000, 128), np.float32))
    assert sum(len(data) for name, data in files_of(db.path).items() if before.get(name) != data) < 600_000
    assert db["x"][:].sum() == 128_000


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_store_can_be_moved_or_copied(tmp_path, rng, carry):
    array = random_rows(rng, 200)
    db = fdb.open(tmp_path / "old" / "g.fdb", "a")
    np.save(tmp_path / "old" / "x.npy", array)
    with db.write() as tx:
        tx.put("x", array)
        tx.attach("beside", tmp_path / "old" / "x.npy")
    db.create_plan("p", [[5, 6], [7]], "x", **SSD)
    carry(tmp_path / "old", tmp_path / "new")
    shutil.rmtree(tmp_path / "old", ignore_errors=True)
    db = fdb.open(tmp_path / "new" / "g.fdb", "a")
    assert_same(db["beside"][:], array)
    assert_replays(db.plan("p"), array, [[5, 6], [7]])
    assert (db.verify(), db.gc()) == ([], 0)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [(7, 7), (1e3, 1000), ("8GiB", 8 << 30), ("1.5 kb", 1500), ("2M", 2 << 20), ("10%", 100), ("3x", 3000), ("0", 0)],
)
def test_sizes(text, nbytes):
    assert parse_size(text, "disk", 1000) == nbytes


@pytest.mark.parametrize("text", ["lots", "-1x", "0.5", 0.1, -5, True, float("nan"), "1,5GiB", "", [1]])
def test_a_size_that_cannot_be_parsed_is_named(text):
    with pytest.raises(fdb.InvalidInputError) as raised:
        parse_size(text, "disk", 1000)
    assert f"disk={text!r}" in str(raised.value)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/job/step\n", {"job/memory.max": "1000000", "job/step/memory.max": "max"}),
        ("0::/outside/the/container\n", {"memory.max": "1000000"}),
        ("3:cpu:/\n4:memory:/job\n", {"memory/job/memory.limit_in_bytes": "1000000"}),
    ],
)
def test_cgroup_limits_count(tmp_path, groups, limits):
    for name, text in {"groups": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(cgroups.memory_limits(tmp_path / "groups", tmp_path)) == 1_000_000


def test_auto_maps_only_what_fits(db, ring, monkeypatch):
    put(db, "x", np.zeros(1 << 20, np.int32))
    assert db["x"].stats.io == "mmap"
    monkeypatch.setattr(backend, "memory_limit", lambda: 6 << 20)
    assert db["x"].stats.io == "io_uring"


def test_a_url_is_not_taken_for_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fdb.InvalidInputError, match="s3:// begins a URL"):
        fdb.open("s3://bucket/g.fdb", "a")
    assert list(tmp_path.iterdir()) == []
