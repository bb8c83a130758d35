"""Cut the power after every file operation."""

import lmdb
import numpy as np
import pytest
from powerloss import Disk, images, restore
from scenarios import CAMPAIGN, CHANGES, assert_clean_after_gc, contents

import featuredb as fdb
from featuredb.storage import catalog, writing


def recorded(root, action, **options):
    with pytest.MonkeyPatch.context() as patch:
        # In the foreground, so that the model sees one operation at a time.
        behind = writing.BlobFile.write_behind
        patch.setattr(writing.BlobFile, "write_behind", lambda file, *a, **k: (behind(file, *a, **k), file.wait()))
        disk = Disk(root, patch, **options)
        try:
            action(disk)
        finally:
            disk.close()
    return disk


def each_image(disk, stride=1):
    """Restores each distinct image, newest first, and yields whether the change had returned by then."""
    rng = np.random.default_rng(0)
    seen = set()
    for age, moment in enumerate(reversed(disk.moments)):
        if age % stride and moment.operation in ("create", "write", "sync"):
            continue
        for image in images(moment, rng):
            key = hash(frozenset(image.items()))
            if key not in seen:
                seen.add(key)
                restore(image, disk.root)
                yield age == 0


def check_change(fresh, name, skipped=None):
    db = fdb.open(fresh(), "a")
    old = contents(db)
    root = db.path.parent
    count = 0
    disk = recorded(root, lambda _: CHANGES[name](db), skipped=skipped, unsynced=[root / "outside.npy"])
    new = contents(db)
    for returned in each_image(disk, 1 if CAMPAIGN else 7):
        assert contents(fdb.open(db.path)) in ([new] if returned else [old, new])
        assert not returned or (db.path / f"commit-{new['version']}").exists()
        assert_clean_after_gc(db.path)
        count += 1
    return disk.syncs, count


def check_creation(root, skipped=None):
    restore({}, root)
    path = root / "deep" / "g.fdb"
    disk = recorded(root, lambda _: fdb.open(path, "a"), skipped=skipped)
    for returned in each_image(disk):
        assert fdb.open(path, "r" if returned else "a").version == 0
        assert_clean_after_gc(path)
    return disk.syncs


def check_gc_after_a_killed_writer(fresh, skipped=None):
    """The writer died with its commit visible but not yet synced. gc then deletes what the commit dropped."""
    db = fdb.open(fresh(), "a")
    old = contents(db)

    def action(disk):
        disk.commits_sync = False
        with pytest.MonkeyPatch.context() as patch, db.write() as tx:
            patch.setattr(catalog.Catalog, "_stamp", lambda *_: None)
            tx.drop("y")
        db.gc()

    disk = recorded(db.path.parent, action, skipped=skipped)
    new = contents(db)
    for _ in each_image(disk):
        assert contents(fdb.open(db.path)) in [old, new]
        stamp = next(db.path.glob("commit-*")).name
        assert stamp == f"commit-{new['version']}" or contents_of_y_remain(db.path)
    return disk.syncs


def contents_of_y_remain(path):
    return any(file.read_bytes().startswith(np.arange(2000).tobytes()) for file in path.glob("data/*.seg"))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_old_or_new_and_needs_every_sync(fresh, name):
    syncs, count = check_change(fresh, name)
    assert count > 2
    for skipped in range(syncs)[:: -1 if CAMPAIGN or name == "commit" else -3]:
        with pytest.raises((AssertionError, fdb.StorageError)):
            check_change(fresh, name, skipped)
    print(f"\n{name}: {count} images, {syncs} syncs")


def test_creation_survives_and_needs_every_sync(tmp_path):
    syncs = check_creation(tmp_path)
    assert syncs
    for skipped in range(syncs):
        with pytest.raises((AssertionError, fdb.StorageError)):
            check_creation(tmp_path, skipped)


def test_gc_settles_an_unsynced_commit_and_needs_every_sync(fresh):
    syncs = check_gc_after_a_killed_writer(fresh)
    assert syncs
    for skipped in range(syncs):
        with pytest.raises((AssertionError, fdb.StorageError)):
            check_gc_after_a_killed_writer(fresh, skipped)


def test_lmdb_is_told_to_sync(db, monkeypatch):
    """The model takes LMDB's own syncs on trust."""
    flags = []
    real_open = lmdb.open

    def watched_open(*arguments, **options):
        env = real_open(*arguments, **options)
        flags.append(env.flags())
        return env

    monkeypatch.setattr(lmdb, "open", watched_open)
    with db.write() as tx:
        tx.put("x", [1])
    assert (flags[-1]["readonly"], flags[-1]["sync"], flags[-1]["metasync"]) == (False, True, True)
