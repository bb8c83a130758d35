import os

import numpy as np
import pytest
from cases import SSD, assert_replays, assert_same, random_rows

import featuredb as fdb


@pytest.fixture
def source(db, rng, tmp_path):
    array = random_rows(rng, 333)
    path = tmp_path / "x.npy"
    np.save(path, array)
    with db.write() as tx:
        tx.attach("x", path)
    return array, path


def test_an_attached_file_is_never_copied_changed_or_deleted(db, source, io):
    array, path = source
    original = path.read_bytes()
    assert sum(file.stat().st_size for file in (db.path / "data").iterdir()) < 1000
    assert_same(db.table("x", io)[[332, 0, 10]], array[[332, 0, 10]])
    assert_same(db["x"].view(), array)
    assert_replays(db.create_plan("p", [[332, 1]], "x", disk=0, memory=0, io=io, **SSD), array, [[332, 1]])
    with db.write() as tx:
        tx.update("x", [0], array[1:2])
    db.compact()
    db.gc()
    assert_same(db["x"][1:], array[1:])
    assert path.read_bytes() == original


def test_a_changed_file_is_reported_even_to_an_open_handle(db, source, io):
    array, path = source
    table = db.table("x", io)
    times = path.stat()
    assert_same(table[[200]], array[[200]])
    writable = np.load(path, mmap_mode="r+")
    writable.view(np.int32)[200] ^= 1
    writable.flush()
    with pytest.raises(fdb.CorruptionError, match="changed since it was attached"):
        db["x"].view()
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    for handle in (table, db.table("x", io)):
        with pytest.raises(fdb.CorruptionError, match=r"page 19 of .*x\.npy.* changed since it was attached"):
            handle[[200]]
    assert "attach it again" in db.verify()[0]


def test_a_touched_file_still_reads(db, source):
    os.utime(source[1], (1, 1))
    assert_same(db["x"].view(), source[0])


def test_a_short_or_missing_file_is_reported(db, source, io):
    table = db.table("x", io)
    path = source[1]
    os.truncate(path, 5000)
    for read in (lambda: table[[300]], lambda: db["x"], table.view):
        with pytest.raises(fdb.CorruptionError, match=r"x\.npy"):
            read()
    path.unlink()
    with pytest.raises(fdb.CorruptionError, match="is gone"):
        db["x"]


def test_raw_files_and_refusals(db, tmp_path):
    array = np.arange(60, dtype=np.int32).reshape(20, 3)
    (tmp_path / "raw.npy").write_bytes(b"abc" + array.tobytes())
    for name, form in {"f": np.asfortranarray(array), "big": array.astype(">i4"), "ok": array, "obj": [{}]}.items():
        np.save(tmp_path / name, form)
    with db.write() as tx:
        tx.attach("x", tmp_path / "raw.npy", dtype="int32", shape=(20, 3), offset=3)
        for name, options, named in [
            ("raw.npy", {}, "give dtype= and shape="),
            ("raw.npy", {"dtype": "int32", "shape": (21, 3)}, "needs 252"),
            ("ok.npy", {"dtype": "int32", "shape": (20, 3), "offset": 0}, "is a .npy file"),
            ("f.npy", {}, "Fortran"),
            ("big.npy", {}, "big-endian"),
            ("obj.npy", {}, "object"),
            (".", {}, "regular file"),
        ]:
            with pytest.raises(fdb.InvalidInputError, match=named):
                tx.attach("bad", tmp_path / name, **options)
    assert db.tables() == ["x"]
    assert_same(db["x"][:], array)
