"""What a push and a pull move."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from cases import SSD, assert_replays, assert_same, files_of, random_rows, run_python
from featuredb_tools.bench import remote as benchmark
from featuredb_tools.bench.workload import Workload
from featuredb_tools.cli import main
from remotes import assert_pulls, change, data_of, holds

import featuredb as fdb
from featuredb.remote.bucket import Bucket


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of each piece that was read."""
    sizes = []
    read_into = Bucket.read_into
    monkeypatch.setattr(Bucket, "read_into", lambda *given: (sizes.append(given[2].nbytes), read_into(*given)))
    return sizes


@pytest.mark.parametrize("kind", ["s3", "file", "path"])
def test_everything_in_a_version_arrives(source, copy, remote, rng, kind, request):
    url = f"FILE://{remote}/" if kind == "file" else remote
    if kind == "s3":
        url = request.getfixturevalue("s3")
    with source.write() as tx:
        tx.put("big", random_rows(rng, 2200, (1024,)), of="nothing")  # two pieces
        tx.put("empty", np.zeros((0, 3)))
        tx.put("coded", rng.random((600, 8), np.float32), codec="int8")
        tx.put("sparse", scipy.sparse.random(600, 500, 0.02, "csr", np.float32, 0))
        tx.put("graph/time", np.arange(2000))
        tx.index_graph("graph", time="graph/time")
        tx.remove_edges("graph", [3])
    change(source)
    done = source.push(url)
    db = assert_pulls(url, copy, data_of(source))
    assert (done.version.version, done.version.is_newest, done.needs_prune) == (source.version, True, False)
    assert db.version == source.version and db.info()["graphs"]["graph"]["index"]["current"]
    assert files_of(copy / "data").items() <= files_of(source.path / "data").items()


def test_only_what_is_missing_moves(db, remote, copy, rng, fetched):
    with db.write() as tx:
        tx.put("x", random_rows(rng, 20_000))
        tx.put_graph("graph", rng.integers(20_000, size=(2, 200_000)), 20_000)
    first = db.push(remote).sent_bytes
    fdb.pull(remote, copy)
    with db.write() as tx:
        tx.append("x", random_rows(rng, 20))
        tx.add_edges("graph", rng.integers(20_020, size=(2, 200)), num_nodes=20_020)
    before = files_of(remote)
    fetched.clear()
    sent = db.push(remote).sent_bytes
    assert_pulls(remote, copy, data_of(db))
    assert before.items() <= files_of(remote).items()
    assert (
        0
        < sum(fetched)
        < sent
        < sum(map(len, files_of(remote).values())) - sum(map(len, before.values()))
        < first / 100
    )

    before = files_of(remote), files_of(copy)
    fetched.clear()
    assert db.push(remote).sent_bytes == 0 and fdb.pull(remote, copy).version == db.version
    assert (files_of(remote), files_of(copy)) == before and not fetched


def test_a_push_writes_nothing_to_its_store_and_waits_for_no_writer(source, remote, copy):
    expected = data_of(source)
    before = files_of(source.path)
    fdb.open(source.path).push(remote)
    assert files_of(source.path) == before
    with source.write() as tx:
        tx.drop("y")
        source.push(remote / ".." / "other")
    assert_pulls(remote.with_name("other"), copy, expected)


def test_an_attached_file_travels_as_its_rows_alone(db, remote, copy, tmp_path, rng, small_pieces):
    rows = random_rows(rng, 3333, (7,))
    (tmp_path / "private-name").write_bytes(b"private head" + rows.tobytes() + b"private tail")
    with db.write() as tx:
        tx.attach("x", tmp_path / "private-name", dtype=rows.dtype, shape=rows.shape, offset=12)
    db.push(remote)
    pulled = assert_pulls(remote, copy, data_of(db))
    assert not holds(remote, b"private") and pulled.info()["tables"]["x"]["attached"] is None
    assert_same(pulled["x"].view(), rows)
    assert db.push(remote).sent_bytes == 0
    with pulled.write() as tx:
        tx.append("x", rows[:2])
    pulled.push(remote)
    (tmp_path / "private-name").unlink()
    assert_pulls(remote, db.path, data_of(pulled))


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-2-imported", "format-3"])
def test_a_store_of_an_earlier_release(name, tmp_path, remote, copy):
    folder = shutil.copytree(Path(__file__).parents[1] / "data" / name, tmp_path / "old")
    path = folder / "g.fdb" if name == "format-1" else folder
    twin = fdb.open(shutil.copytree(path, folder.with_name("twin")), "a")
    db = fdb.open(path, "a")
    db.push(remote)
    assert_pulls(remote, copy, data_of(db))
    for tag in db.tags():
        assert db.push(remote, tag).version.holds_erased == (tag != "before" or name == "format-3")
        assert_pulls(remote, copy, data_of(db.snapshot(tag)), tag=tag, copies="keep")
    with db.write() as tx:
        tx.put("later", [1], of="nothing")
    db.push(remote)
    assert_pulls(remote, copy, data_of(db))
    assert_pulls(remote, twin.path, data_of(db))


def test_readers_keep_their_version_through_a_pull(source, remote, copy):
    source.push(remote)
    old = data_of(source)
    db = fdb.pull(remote, copy)
    snapshot = db.snapshot()
    table = db.table("y", "pread")
    with source.write() as tx:
        tx.put("y", np.arange(600) * 2)
    source.push(remote)
    fdb.pull(remote, copy)
    assert data_of(snapshot) == old and table[[5]] == 5 and data_of(db) == data_of(source)
    count = len(files_of(copy))
    del snapshot, table
    fdb.pull(remote, copy)
    assert len(files_of(copy)) == count - 2


def test_a_hosts_plans_and_tags_are_no_obstacle_and_stay(source, remote, copy):
    source.push(remote)
    db = fdb.pull(remote, copy)
    old = data_of(source)
    batches = [[1, 2], [599]]
    db.create_plan("x", batches, "x", **SSD)
    db.create_plan("y", batches, "y", **SSD)
    db.tag("mine")
    change(source)
    source.push(remote)
    assert_pulls(remote, copy, data_of(source))
    assert data_of(db.snapshot("mine")) == old
    assert_replays(db.plan("x"), source["x"][:], batches)
    with pytest.raises(fdb.StalePlanError):
        list(db.plan("y").epoch(0))


def test_each_side_mends_the_other(source, remote, copy):
    source.push(remote)
    fdb.pull(remote, copy)
    first, second, *_ = sorted(remote.glob("objects/*-0"))
    first.unlink()
    second.write_bytes(b"short")
    next(remote.glob("objects/*-manifest")).write_bytes(b"")
    source.push(remote)
    for file in copy.glob("data/*.seg"):
        file.unlink()
    assert_pulls(remote, copy, data_of(source))


def test_of_a_hosts_ranks_one_fetches(source, remote, copy, fetched, small_pieces):
    source.push(remote)
    seen = []
    together = threading.Barrier(4)
    ranks = [
        threading.Thread(target=lambda: (together.wait(), seen.append(data_of(fdb.pull(remote, copy)))))
        for _ in range(4)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert seen == [data_of(source)] * 4 and fdb.open(copy).version == source.version
    assert len(fetched) == len(list(remote.glob("objects/*[0-9]"))) > 4


def test_memory_follows_the_threads(db, remote, copy):
    with db.write() as tx:
        tx.put("x", (np.zeros((4096, 1024), np.float32) for _ in range(12)))
    code = """
import featuredb, pyarrow.fs, re, sys
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak()
featuredb.open(sys.argv[1]).push(sys.argv[2], threads=2)
featuredb.pull(sys.argv[2], sys.argv[3], threads=2)
print(peak() - before)"""
    assert int(run_python(code, db.path, remote, copy)) < 80  # MiB, of 192


def test_progress_is_shown_when_asked(source, remote, copy, capsys):
    source.push(remote, progress=True)
    fdb.pull(remote, copy, progress=True)
    shown = capsys.readouterr().err
    assert "pushing" in shown and "pulling" in shown


def test_the_commands(source, remote, copy, capsys):
    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return "".join(capsys.readouterr())

    source.tag("week1")
    assert "pushed tag 'week1'; sent " in run("push", source.path, remote, "--tag", "week1")
    assert "no newest commit" in run("pull", remote, copy, status=1)
    assert "2 tables, 1 graph; commit 1" in run("pull", remote, copy, "--tag", "week1")
    with source.write() as tx:
        tx.erase_nodes([4], copies="drop")
    assert "erased nodes are still in tag 'week1'; featuredb prune" in run("push", source.path, remote)
    assert "pass --copies keep" in run("pull", remote, copy, "--tag", "week1", status=1)
    assert "dropped the tags 'week1'" in run("pull", remote, copy)
    assert "would go  tag 'week1'" in run("prune", remote, "--dry-run")
    assert "removed  tag 'week1'" in run("prune", remote)
    assert "there is no store" in run("push", copy / "mistyped", remote, status=1)


def test_the_benchmark(source, tmp_path):
    rows = benchmark.transfers(Workload(tmp_path, source.path, "x"), None, tmp_path / "bench", 1)
    by_case = {row["case"]: row for row in rows if row["contender"] == "featuredb"}
    assert list(by_case) == ["first push", "first pull", "push after 0.1% more", "pull after 0.1% more"]
    pulled_bytes = by_case["pull after 0.1% more"]["moved_bytes"]
    assert 0 < pulled_bytes < by_case["push after 0.1% more"]["moved_bytes"] < 30_000
    assert not files_of(tmp_path / "bench" / "remote")
