"""Fail the Nth file operation, for every N."""

import errno
import itertools
import os
import shutil

import numpy as np
import pytest
from cases import SSD, assert_replays, files_of
from scenarios import BATCHES, CAMPAIGN, CHANGES, assert_clean_after_gc, contents

import featuredb as fdb
from featuredb.io import fs
from featuredb.storage import scratch, writing

CHANGING = ["create", "create_temporary", "write", "allocate", "sync", "sync_path", "make_folder", "rename", "remove"]
OPERATIONS = [*CHANGING, "commit", "read", "open_read", "open_to_lock"]
FAULTS = {
    "EIO": lambda: OSError(errno.EIO, os.strerror(errno.EIO)),
    "ENOSPC": lambda: OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
    "interrupt before": KeyboardInterrupt,
    "interrupt after": KeyboardInterrupt,
}


def run_failing(action, nth, fault):
    """Returns whether there was an Nth operation, and whether `action` returned."""
    calls = itertools.count()
    reached = []

    def failing(operation):
        def call(*arguments, **options):
            if next(calls) != nth:
                return operation(*arguments, **options)
            reached.append(True)
            fd = operation(*arguments, **options) if fault == "interrupt after" else None
            if fd is not None:
                os.close(fd)
            raise FAULTS[fault]()

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scratch, "_IN_MEMORY_BYTES", 0)  # so that temporary files are used
        for name in OPERATIONS:
            patch.setattr(fs, name, failing(getattr(fs, name)))
        try:
            action()
        except KeyboardInterrupt:
            return True, False
        except fdb.StorageError as error:
            assert error.errno == FAULTS[fault]().errno
            return True, False
    return bool(reached), True


def faults_at(nth):
    return FAULTS if CAMPAIGN else [list(FAULTS)[nth % len(FAULTS)]]


@pytest.mark.parametrize("name", CHANGES)
def test_the_store_is_old_or_new(fresh, name):
    db = fdb.open(fresh(), "a")
    old = contents(db)
    CHANGES[name](db)
    new = contents(db)
    is_short = name in ("commit", "tag", "drop_tag", "drop_plan", "gc")
    for nth in itertools.count(step=1 if CAMPAIGN or is_short else 3):
        for fault in faults_at(nth):
            db = fdb.open(fresh(), "a")
            reached, returned = run_failing(lambda db=db: CHANGES[name](db), nth, fault)
            assert contents(fdb.open(db.path)) in ([new] if returned else [old, new]), (nth, fault)
            assert_clean_after_gc(db.path)
        if not reached:
            break
    assert nth > 5
    print(f"\n{name}: {nth} operations failed")


@pytest.mark.parametrize("change", ["append", "update"])
def test_a_failed_merge_leaves_the_table_old_or_new(db, change):
    def write(number):
        with db.write() as tx:
            tx.append("x", [number]) if change == "append" else tx.update("x", [number], [number])

    with db.write() as tx:
        tx.put("x", np.zeros(5, int))
    for number in range(1, 3 + (change == "update")):
        write(number)
    old = db["x"][:].tolist()
    before = shutil.copytree(db.path, db.path.parent / "before")
    new = [*old, 4] if change == "append" else [*old[:4], 4]
    for nth in itertools.count():
        shutil.rmtree(db.path)
        shutil.copytree(before, db.path)
        reached, returned = run_failing(lambda: write(4), nth, list(FAULTS)[nth % len(FAULTS)])
        assert db["x"][:].tolist() in ([new] if returned else [old, new])
        assert_clean_after_gc(db.path)
        if not reached:
            break
    assert len(db._state.tables["x"].parts) == 1 + (change == "update")


def test_a_failed_creation_can_be_repeated(tmp_path):
    for nth in itertools.count():
        for fault in FAULTS:
            path = tmp_path / f"{nth} {fault}" / "g.fdb"
            reached, _ = run_failing(lambda path=path: fdb.open(path, "a"), nth, fault)
            assert_clean_after_gc(path)
        if not reached:
            break
    assert nth > 5


def test_a_failure_in_the_background_writer_is_raised(db, monkeypatch):
    monkeypatch.setattr(writing, "_BUFFER_BYTES", 1 << 16)
    array = np.arange(40_000)
    before = files_of(db.path)

    def put():
        with db.write() as tx:
            tx.put("x", array)

    for nth in range(6, 16):
        assert run_failing(put, nth, "ENOSPC") == (True, False)
        assert files_of(db.path) == before
    put()
    assert_replays(db.create_plan("p", BATCHES, "x", **SSD), array, BATCHES)
