"""Where it runs: processes, threads, read-only stores, refusing kernels and large offsets."""

import errno
import multiprocessing
import os
import pickle
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cases import SSD, assert_replays, assert_same, random_rows, run_python
from scenarios import contents, replayed

import featuredb as fdb
from featuredb.storage.records import GraphRecord
from featuredb.storage.writing import Staging

WORKERS = """
import multiprocessing, sys, numpy as np, featuredb, scenarios
from operator import getitem
db, (method, io) = featuredb.open(sys.argv[1]), sys.argv[2:]
table, graph, plan, ids = db.table("x", io, cache="20%"), db.graph("graph"), db.plan("p", io), np.arange(400)
jobs = [(getitem, table, ids), (scenarios.edges_of, graph), (scenarios.replayed, plan)]
exact = lambda result: result if isinstance(result, list) else result.tobytes()
expected = [exact(job(*arguments)) for job, *arguments in jobs]
running = plan.epoch(0)

def inherited():
    assert all([exact(job(*arguments)) for job, *arguments in jobs] == expected for _ in range(10))

context = multiprocessing.get_context(method)
children = [context.Process(target=inherited) for _ in range(2 if method == "fork" else 0)]
for child in children:
    child.start()
with context.Pool(1) as pool:
    found = [exact(pool.apply(job, arguments)) for job, *arguments in jobs]
inherited()
for child in children:
    child.join()
print(found == expected, len(list(running)), {child.exitcode for child in children} <= {0})
"""


def test_forked_workers_read_what_the_parent_does(fresh, io):
    assert run_python(WORKERS, fresh(), "fork", io) == "True 12 True\n"


@pytest.mark.parametrize(("method", "back_end"), [("spawn", "auto"), ("forkserver", "mmap")])
def test_fresh_workers_read_what_the_parent_does(fresh, method, back_end):
    assert run_python(WORKERS, fresh(), method, back_end) == "True 12 True\n"


def test_pickled_handles_are_small(fresh):
    db = fdb.open(fresh())
    for handle in (db, db["x"], db.graph("graph"), db.plan("p"), db.snapshot()):
        assert len(pickle.dumps(handle)) < 4000


def test_an_epoch_does_not_cross_a_fork(fresh):
    epoch = fdb.open(fresh()).plan("p").epoch(0)

    def child():
        with pytest.raises(fdb.InvalidInputError, match="another process"):
            next(epoch)
        epoch.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert (process.exitcode, len(list(epoch))) == (0, 12)


@pytest.mark.parametrize("cache", [None, "10%"])
def test_many_threads_share_a_table_through_commits_compact_and_gc(db, rng, io, cache):
    array = random_rows(rng, 3000)
    stop = threading.Event()
    with db.write() as tx:
        tx.put("x", array)
        tx.put("n", [3000])
    table = db.table("x", io, cache)

    def read(seed):
        rounds = 0
        reader_rng = np.random.default_rng(seed)
        while not stop.is_set() or not rounds:
            ids = reader_rng.integers(0, 3000, 500)
            assert_same(table[ids], array[ids])
            with db.snapshot() as snapshot:
                assert len(snapshot["x"]) == snapshot["n"][0]
            rounds += 1
        return rounds

    with ThreadPoolExecutor(6) as pool:
        readers = pool.map(read, range(6))
        try:
            for step in range(4):
                with db.write() as tx:
                    tx.update("x", [step], array[:1])
                    tx.append("x", array[:1])
                    tx.put("n", [3001 + step])
                db.compact()
                db.gc()
        finally:
            stop.set()
        assert 500 * sum(readers) == table.stats.rows


def test_processes_that_create_and_write_at_once_lose_nothing(tmp_path):
    def write(number):
        for step in range(5):
            with fdb.open(tmp_path / "g.fdb", "a").write() as tx:
                tx.put(f"{number}/{step}", [number])

    writers = [multiprocessing.get_context("fork").Process(target=write, args=(number,)) for number in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(fdb.open(tmp_path / "g.fdb").tables()) == 20


def test_a_store_that_the_user_cannot_write_to(template):
    def as_nobody(path, expected):
        if os.getuid() == 0:
            os.setgid(65534)
            os.setuid(65534)
        db = fdb.open(path)
        assert (contents(db), db.verify()) == (expected, [])
        assert replayed(db.plan("p"), world_size=2) == expected["plans"]["p"][:6]
        assert_same(list(db.stream([[1], [7, 2]], "x", memory="10%"))[1].features, db["x"][[7, 2]])
        with pytest.raises(fdb.StorageError, match="Permission denied"), fdb.open(path, "a").write() as tx:
            tx.put("z", [1])

    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(template / "g.fdb", Path(folder, "g.fdb"))
        for entry in [Path(folder), *Path(folder).rglob("*")]:
            entry.chmod(0o555)
        user = multiprocessing.get_context("fork").Process(target=as_nobody, args=(path, contents(fdb.open(path))))
        user.start()
        user.join()
    assert user.exitcode == 0


REFUSED = """
import pathlib, pickle, sys, numpy as np, featuredb, scenarios
db = scenarios.build(pathlib.Path(sys.argv[1]))
assert scenarios.contents(db) == pickle.loads(open(sys.argv[2], "rb").read()) and not db.verify()
table, plan, found = db.table("x", cache=0), db.plan("p"), featuredb.probe(db.path)
assert table[np.arange(400)].tobytes() == db["x"][:].tobytes()
print(table.stats.io, plan.stats.io, bool(found["io_uring"] or found["o_direct"]), table.stats.io_reason)
for opener in (lambda: db.table("x", "io_uring"), lambda: db.plan("p", "io_uring").epoch(0)):
    try:
        opener()
    except featuredb.StorageError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def refuser(tmp_path_factory):
    library = tmp_path_factory.mktemp("refuser") / "refuse.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("refuse.c"), "-o", library, "-ldl"], check=True)
    return str(library)


@pytest.mark.parametrize(
    ("refuse", "reason"),
    [
        *((f"ring {getattr(errno, name)}", f"({name})") for name in ("EPERM", "ENOSYS", "ENOMEM")),
        ("flag", "O_DIRECT is refused"),
        ("use", "O_DIRECT reads are refused"),
    ],
)
def test_refusals_fall_back_and_say_why(fresh, tmp_path, ring, refuser, refuse, reason):
    (tmp_path / "expected").write_bytes(pickle.dumps(contents(fdb.open(fresh()))))
    lines = run_python(
        REFUSED, tmp_path / "g.fdb", tmp_path / "expected", LD_PRELOAD=refuser, REFUSE=refuse
    ).splitlines()
    assert lines[0].startswith("pread pread True")
    assert [reason in line for line in lines] == [True] * 3


AHEAD = """
import sys, numpy as np, cases, featuredb, pytest, scenarios
cases.force_method(pytest.MonkeyPatch(), "packing")
db, ids = featuredb.open(sys.argv[1], "a"), np.random.default_rng(0).integers(0, 20_000, (100, 300))
with db.write() as tx:
    tx.put("big", array := np.arange(2_000_000).reshape(20_000, -1))
plan, stream = db.plan("p"), db.stream(ids, "big", memory="30%", disk="1x")
epochs = [plan.epoch(0) for _ in range(3)]
assert all(np.array_equal(batch.features, array[batch.ids]) for batch in stream) and stream.stats.bytes_written
assert len({b"".join(batch.features.tobytes() for batch in epoch) for epoch in epochs}) == 1
print(plan.stats.io_reason, stream.stats.io_reason, sep="\\n")
"""


@pytest.mark.parametrize(
    ("refuse", "reason"),
    [(f"ring {errno.EPERM}", "(EPERM)"), ("more rings", "(ENOMEM)"), ("flag", "O_DIRECT"), ("use", "O_DIRECT")],
)
def test_streams_and_epochs_fall_back_too(fresh, ring, refuser, refuse, reason):
    lines = run_python(AHEAD, fresh(), LD_PRELOAD=refuser, REFUSE=refuse).splitlines()
    assert [reason in line for line in lines] == [True] * 2


def test_a_lack_of_memory_is_called_that(fresh, ring):
    code = """
import re, resource, sys, featuredb
db = featuredb.open(sys.argv[1])
size = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_AS, (size + (4 << 20),) * 2)
try:
    db.table("x", "io_uring")[[1]]
except MemoryError as error:
    print(error)
"""
    assert "could not allocate memory" in run_python(code, fresh())


def test_more_open_tables_than_the_soft_limit_on_open_files(tmp_path):
    code = """
import resource, sys, featuredb
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 400))
db = featuredb.open(sys.argv[1], "a")
with db.write() as tx:
    for number in range(100):
        tx.put(str(number), [number])
print(sum(table[0] for table in [db[name] for name in db.tables()]))
"""
    assert run_python(code, tmp_path / "g.fdb") == "4950\n"


def test_many_tables_and_changes_need_few_descriptors(tmp_path):
    """The table `old` has as many files as the first release would have left."""
    code = """
import resource, sys, numpy as np, featuredb
from featuredb.ingest import export_data
from featuredb.storage import merging
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
db, pile = featuredb.open(sys.argv[1], "a"), merging._count_to_merge
with db.write() as tx:
    for name, merging._count_to_merge in (("old", lambda *_: 0), ("new", pile)):
        tx.put(name, [0])
        for number in range(1, 100):
            tx.put(f"{name}{number}", [number])
            tx.append(name, [number])
            tx.update(name, [number // 2], [-number])
with db.snapshot() as snapshot:
    expected = snapshot["new"][:].tolist()
export_data(db, sys.argv[2], ["old7"])
db.compact()
print(db["old"][:].tolist() == expected, sum(expected), db.gc() > 0, db.verify())
"""
    expected = sum(range(50, 100)) - sum(range(1, 100, 2))
    assert run_python(code, tmp_path / "g.fdb", tmp_path / "out") == f"True {expected} True []\n"


def test_verify_never_takes_a_lack_of_descriptors_for_damage(fresh):
    code = """
import errno, os, resource, sys, featuredb
db = featuredb.open(sys.argv[1])
db.verify()
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
held = [os.dup(0) for _ in range(64 - len(os.listdir("/proc/self/fd")) + 1)]
for _ in range(8):
    db._store.catalog._cached = db._store.catalog._cached._replace(file_hash=b"", entries={})
    try:
        print(db.verify())
    except featuredb.StorageError as error:
        print(errno.errorcode[error.errno], "ulimit -n" in str(error))
    os.close(held.pop())
"""
    assert list(dict.fromkeys(run_python(code, fresh()).splitlines())) == ["EMFILE True", "[]"]


def test_rows_past_four_gibibytes(db, tmp_path, rng):
    rows = 2**32 + 9000
    ids = np.array([2**32 + 8999, 5, 2**32 - 1, 2**32, 2**31])
    with (tmp_path / "sparse").open("wb") as file:
        for value, at in enumerate(ids, 1):
            file.seek(at)
            file.write(bytes([value]))
    with db.write() as tx:
        tx.attach("x", tmp_path / "sparse", dtype="uint8", shape=(rows,))
        tx.append("x", [9])
        tx.update("x", [2**32], [7])
    for io in ("auto", "pread", "mmap"):
        table = db.table("x", io, cache=0)
        assert table[[*ids, rows]].tolist() == [1, 2, 3, 7, 5, 9]
        assert table[2**32 - 1 : 2**32 + 2].tolist() == [3, 7, 0]
    for disk in (0, None):
        (batch,) = db.create_plan("p", [ids], "x", disk=disk, memory=1, replace=True, **SSD).epoch(0)
        assert (batch.ids.tolist(), batch.features.tolist()) == (ids.tolist(), [1, 2, 3, 7, 5])


@pytest.mark.parametrize(("width", "skipped"), [(4, 2**31 + 2**20), (8, 2**32 + 2**20)])
def test_edge_offsets_past_two_billion(db, width, skipped):
    """Node 0's edges are a hole in the file, which is never read."""
    edges = np.zeros((4096 // (2 * width), 2), f"u{width}")
    edges[:3] = [[2, skipped + 1], [0, skipped + 2], [1, skipped]]
    with db._store.writing() as state, Staging(db._store.data) as staging:
        offsets = staging.stream()
        file = staging.file()
        offsets.write(np.array([0, skipped, skipped + 2, skipped + 3]))
        file.write_behind([(edges.reshape(-1).view(np.uint8), skipped * 2 * width)])
        blobs = offsets.finish(), file.finish((skipped + 3) * 2 * width)
        record = GraphRecord(3, 3, False, skipped + 3, skipped, width, *blobs)
        db._store.commit(state.changed("graph", "graph", record), staging)
    graph = db.graph("graph")
    assert graph.degree([0, 1, 2]).tolist() == [skipped, 2, 1]
    assert [part.tolist() for part in graph.neighbors([2, 1])[1:]] == [[1, 2, 0], [skipped, skipped + 1, skipped + 2]]
    assert graph.sample([1], [-1], exclude_edges=[skipped + 2]).n_id.tolist() == [1, 2]


def test_a_plan_reopens_in_another_process(db, rng):
    array = random_rows(rng, 50)
    with db.write() as tx:
        tx.put("x", array)
    assert_replays(db.create_plan("p", [[4, 4, 9]], "x"), array, [[4, 4, 9]])
    code = "import sys, featuredb; print(next(featuredb.open(sys.argv[1]).plan('p').epoch(0)).features.tobytes().hex())"
    assert run_python(code, db.path) == array[[4, 4, 9]].tobytes().hex() + "\n"
