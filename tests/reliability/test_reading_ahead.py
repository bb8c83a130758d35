"""Faults that meet a stream, or an epoch, while it reads ahead."""

import errno
import itertools
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
from cases import SSD, assert_same, files_of, force_method, nameless_files, random_rows, run_python, skewed_batches

import featuredb as fdb
from featuredb.io import fs
from featuredb.storage import scratch

BUDGETS = {"memory": "30%", "disk": "1x"}


@pytest.fixture
def job(db, rng, monkeypatch):
    force_method(monkeypatch, "spill")
    array = random_rows(rng, 20_000)
    batches = skewed_batches(rng, 20_000, 200, 300)
    with db.write() as tx:
        tx.put("x", array)
    return array, batches


def read_right(stream, array):
    count = 0
    for count, batch in enumerate(stream, 1):  # noqa: B007
        assert_same(batch.features, array[batch.ids])
    return count


@pytest.mark.parametrize("io", ["io_uring", "pread"], indirect=True)
@pytest.mark.parametrize("which", [0, 1], ids=["rows", "parcels"])
@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_damaged_scratch_gives_no_wrong_row(db, job, io, which, damage):
    stream = db.stream(job[1], "x", io=io, prefetch=0, **BUDGETS)
    assert read_right(itertools.islice(stream, 20), job[0]) == 20
    time.sleep(0.2)  # a write in flight would mend the damage
    with sorted(nameless_files(db.path), key=lambda path: -path.stat().st_size)[which].open("r+b") as file:
        data = np.fromfile(file, np.uint8)
        data[7::4096] ^= 1
        file.seek(0)
        file.write(data) if damage == "flip" else file.truncate(0)
    with pytest.raises(fdb.CorruptionError, match=f"scratch file in {db.path}"):
        read_right(stream, job[0])
    assert not nameless_files(db.path)


def test_a_damaged_table_stops_a_stream(db, job):
    stream = db.stream(job[1], "x", **BUDGETS)
    assert read_right(itertools.islice(stream, 20), job[0]) == 20
    (path,) = (db.path / "data").glob("*.seg")
    with path.open("r+b") as file:
        file.seek(1 << 20)
        file.write(bytes(1 << 20))
    with pytest.raises(fdb.CorruptionError, match=path.name):
        read_right(stream, job[0])


def test_a_full_scratch_disk_is_named(db, job, tmp_path, monkeypatch):
    def full(fd, nbytes):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(fs, "allocate", full)
    stream = db.stream(job[1], "x", scratch=tmp_path, **BUDGETS)
    assert_same(next(stream).ids, job[1][0])
    with pytest.raises(fdb.StorageError, match=f"scratch file .* in {tmp_path}.*No space") as raised:
        next(stream)
    assert raised.value.errno == errno.ENOSPC and not nameless_files(tmp_path)


FAILING_WRITES = """
import itertools, resource, signal, sys, numpy as np, cases, featuredb, pytest
cases.force_method(pytest.MonkeyPatch(), "packing")
batches = np.random.default_rng(0).integers(0, 20_000, (300, 300))
stream = featuredb.open(sys.argv[1]).stream(batches, "x", memory="30%", disk="1x", io=sys.argv[2])
list(itertools.islice(stream, 20))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    list(stream)
except featuredb.StorageError as error:
    print(error)
"""


@pytest.mark.parametrize("io", ["io_uring", "pread"], indirect=True)
def test_a_write_that_fails_midway_names_the_scratch(db, job, io):
    assert f"scratch file in {db.path}: File too large" in run_python(FAILING_WRITES, db.path, io)


def test_a_killed_stream_leaves_no_file(db, job):
    context = multiprocessing.get_context("fork")
    before = files_of(db.path)
    has_scratch = context.Event()

    def read():
        for _ in db.stream(itertools.cycle(job[1]), "x", **BUDGETS):
            if nameless_files(db.path):
                has_scratch.set()

    process = context.Process(target=read)
    process.start()
    assert has_scratch.wait(600)
    process.kill()
    process.join()
    assert (process.exitcode, files_of(db.path)) == (-signal.SIGKILL, before)


@pytest.mark.parametrize("source", ["db.plan('p').epoch(0, prefetch=16)", "db.stream(ids, 'x', memory=0, prefetch=16)"])
def test_the_interpreter_may_exit_meanwhile(db, source):
    with db.write() as tx:
        tx.put("x", np.ones((50_000, 128), np.float32))
    db.create_plan("p", np.random.default_rng(0).integers(0, 50_000, (20, 40_000)), "x", disk=0, window=1, **SSD)
    code = f"""
import sys, numpy as np, featuredb
db, ids = featuredb.open(sys.argv[1]), np.random.default_rng(0).integers(0, 50_000, (20, 40_000))
batches = {source}; next(batches); batch = next(batches); print(batch.features.sum())
"""
    assert {run_python(code, db.path) for _ in range(2)} == {"5.12e+06\n"}


@pytest.mark.parametrize("victim", ["copies", "scratch"])
def test_a_byte_flipped_while_a_plan_is_built_is_caught(db, job, monkeypatch, victim):
    read = fs.read
    flipped = []

    def flipping(fd, out, offset):
        read(fd, out, offset)
        name = os.readlink(f"/proc/self/fd/{fd}")
        if not flipped and name.endswith(".seg" if victim == "copies" else "(deleted)"):
            flipped.append(name)
            out[5] ^= 1

    monkeypatch.setattr(scratch, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(fs, "read", flipping)
    with pytest.raises(fdb.CorruptionError, match="does not hold what was written"):
        db.create_plan("p", job[1], "x", disk="3x", **SSD)
    assert flipped and not db.plans()


def test_ctrl_c_does_not_wait_for_a_gather(db):
    with db.write() as tx:
        tx.put("x", np.zeros((1 << 14, 1 << 12), np.uint8))
    code = """
import signal, sys, numpy as np, featuredb
table, ids = featuredb.open(sys.argv[1]).table("x", "pread", cache=0), np.arange(1 << 17) % (1 << 14)
out = np.ones((len(ids), 1 << 12), np.uint8)
table.gather(ids[:5000])
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.01)
try:
    table.gather(ids, out=out)
except KeyboardInterrupt:
    print(out[:, 0].any())
"""
    assert run_python(code, db.path) == "True\n"


def test_ranks_leave_nothing_in_the_temporary_folder(db, job, tmp_path):
    db.create_plan("p", job[1], "x", **SSD)
    (tmp_path / "tmp").mkdir()
    code = "import sys, featuredb; print(len(list(featuredb.open(sys.argv[1]).plan('p').epoch(0, world_size=2))))"
    assert run_python(code, db.path, TMPDIR=str(tmp_path / "tmp")) == "100\n"
    assert not os.listdir(tmp_path / "tmp")
