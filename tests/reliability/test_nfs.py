"""Locks under the rules that flock(2) and nfs(5) give for NFS. A thread's name stands for its host."""

import errno
import fcntl
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from scenarios import CHANGES, assert_clean_after_gc, contents

import featuredb as fdb


@pytest.fixture
def nfs(monkeypatch):
    real = fcntl.flock

    def flock(fd, operation):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            return None if threading.current_thread().name.startswith("far") else real(fd, operation)
        if operation & fcntl.LOCK_EX and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return real(fd, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    with ThreadPoolExecutor(4, "far") as hosts:
        yield hosts


def commit(path, name="z", timeout=None):
    with fdb.open(path, "a").write(timeout) as tx:
        tx.put(name, [1])


@pytest.mark.parametrize("name", CHANGES)
def test_every_change_works(fresh, nfs, name):
    db = fdb.open(fresh(), "a")
    old = contents(db)
    freed = CHANGES[name](db)
    assert freed if name == "gc" else db.version == old["version"] + 1
    assert_clean_after_gc(db.path)


def test_a_writer_keeps_other_hosts_out(db, nfs):
    with db.write(), pytest.raises(fdb.LockedError):
        nfs.submit(commit, db.path, timeout=0.05).result()


def test_hosts_that_create_and_write_at_once_lose_nothing(tmp_path, nfs):
    for attempt in range(5):
        path = tmp_path / f"{attempt}.fdb"
        list(nfs.map(commit, [path] * 12, map(str, range(12))))
        assert len(fdb.open(path).tables()) == 12
        assert_clean_after_gc(path)


def test_a_commit_waits_for_another_hosts_reader(db, nfs):
    with open(db.path / "catalog.mdb") as catalog:
        fcntl.flock(catalog.fileno(), fcntl.LOCK_SH)
        waiting = nfs.submit(commit, db.path)
        assert not wait([waiting], 0.3).done
    waiting.result()
    assert db.tables() == ["z"]


def test_no_lock_service_gives_advice(fresh, monkeypatch):
    db = fdb.open(fresh(), "a")

    def flock(fd, operation):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", flock)
    for call in (lambda: db["x"], db.gc, db.verify, lambda: fdb.open(db.path.parent / "new", "a")):
        with pytest.raises(fdb.StorageError, match=r"cannot lock .*local_lock"):
            call()
