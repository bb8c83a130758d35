"""Before each request of a push, a pull or a prune, something else happens, or the process dies."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from cases import files_of
from powerloss import Disk, images, restore
from remotes import assert_pulls, before_request, change, data_of
from scenarios import CAMPAIGN

import featuredb as fdb
from featuredb.io import fs
from featuredb.remote import log
from featuredb.remote.bucket import Bucket
from featuredb.remote.records import IndexRecord


def die():
    raise KeyboardInterrupt


def replace_y(db, factor):
    with db.write() as tx:
        tx.put("y", np.arange(600) * factor)


@pytest.fixture
def trials(source, remote, copy, tmp_path):
    """The remote and `copy` have one version, and `source` the next. Each step puts the first two back."""
    source.push(remote)
    fdb.pull(remote, copy)
    with source.write() as tx:
        tx.put("y", np.arange(600) * 2)
        tx.put("z", np.arange(10_000), of="nothing")

    def numbers():
        saved = {folder: shutil.copytree(folder, tmp_path / "saved" / folder.name) for folder in (remote, copy)}
        for nth in itertools.count():
            for folder, original in saved.items():
                shutil.rmtree(folder)
                shutil.copytree(original, folder)
            yield nth

    return numbers()


def outcome(push):
    try:
        return push()
    except fdb.DivergedError:
        return None


def test_of_two_racing_pushes_exactly_one_lands(source, remote, copy, trials, tmp_path):
    winners = set()
    for nth in trials:
        rival = fdb.open(copy, "a")
        rival_outcomes = []
        replace_y(rival, 3)
        with before_request(nth, lambda: rival_outcomes.append(outcome(lambda: rival.push(remote)))) as reached:  # noqa: B023
            pushed = outcome(lambda: source.push(remote, threads=1))
        if not reached:
            break
        assert bool(pushed) != bool(rival_outcomes[0])
        winners.add(bool(pushed))
        assert_pulls(remote, tmp_path / f"{nth}.fdb", data_of(source if pushed else rival))
    assert winners == {True, False}


def test_a_push_that_dies_leaves_a_whole_version_and_resumes(source, remote, copy, trials):
    old = data_of(fdb.open(copy))
    new = data_of(source)
    resent = []
    for nth in trials:
        with before_request(nth, die) as reached, pytest.raises(KeyboardInterrupt):
            source.push(remote, threads=1)
            die()
        assert data_of(fdb.pull(remote, copy)) in ([old, new] if reached else [new])
        resent.append(source.push(remote).sent_bytes)
        assert_pulls(remote, copy, new)
        if not reached:
            break
    assert resent[0] == max(resent) and resent[-1] == 0 and any(0 < nbytes < 2000 for nbytes in resent)  # a manifest


def test_a_prune_during_a_push_costs_only_bytes(source, remote, copy, trials):
    for nth in trials:
        with before_request(nth, lambda: fdb.prune(remote)) as reached:
            source.push(remote, threads=1)
        assert_pulls(remote, copy, data_of(source))
        if not reached:
            break


def test_a_prune_that_stalls_deletes_nothing_that_is_pushed_meanwhile(source, remote, copy, trials):
    """The tag needs again the very blobs that the prune is about to delete."""
    source.push(remote)
    for nth in trials:
        old = fdb.open(copy, "a")
        old.tag("again")
        with before_request(nth, lambda old=old: old.push(remote, "again")) as reached:
            fdb.prune(remote, threads=1)
        if not reached:
            break
        assert_pulls(remote, copy.with_name(str(nth)), data_of(old), tag="again")
    assert nth > 8


def test_a_prune_that_dies_is_finished_by_the_next(source, remote, copy, trials):
    source.push(remote)
    for nth in trials:
        with before_request(nth, die) as reached, pytest.raises(KeyboardInterrupt):
            fdb.prune(remote, threads=1)
            die()
        assert_pulls(remote, copy, data_of(source))
        fdb.prune(remote)
        assert len(list(remote.glob("objects/*"))) == len(list(copy.glob("data/*.seg"))) + 1
        if not reached:
            break


def test_a_pull_whose_version_is_pruned_gets_the_next(source, remote, copy, trials):
    old = data_of(fdb.open(copy))
    new = data_of(source)
    found = []
    for nth in trials:
        shutil.rmtree(copy)
        with before_request(nth, lambda: (source.push(remote), fdb.prune(remote))) as reached:
            db = fdb.pull(remote, copy, threads=1)
        if not reached:
            break
        found.append([old, new].index(data_of(db)))
    assert found[:5] == [1] * 5  # later, it may have all that the prune deletes


def test_gc_and_compaction_take_nothing_from_a_push(source, remote, copy):
    change(source)
    expected = data_of(source)
    with before_request(3, lambda: (replace_y(source, 5), source.compact(), source.gc())) as reached:
        source.push(remote, threads=1)
    assert reached == ["write"]
    assert_pulls(remote, copy, expected)


def test_a_commit_during_a_pull_is_kept_and_gc_takes_nothing(source, remote, copy, trials):
    source.push(remote)
    db = fdb.open(copy, "a")
    with before_request(4, lambda: change(db, 9)) as reached, pytest.raises(fdb.DivergedError):
        fdb.pull(remote, copy, threads=1)
    assert reached == ["read_into"] and db["y"][0] == 9
    other = fdb.open(copy.with_name("other"), "a")
    with before_request(5, other.gc):
        assert_pulls(remote, other.path, data_of(source), threads=1)


class Scheduled:
    """A bucket in memory, whose requests go one at a time, in an order that a seed chooses."""

    url = "memory"

    def __init__(self, seed, count):
        self.objects = {}
        self._random = random.Random(seed)
        self._turn = threading.Condition()
        self._live = count
        self._waiting = set()
        self._chosen = None

    def _choose(self):
        if self._waiting and len(self._waiting) == self._live:
            self._chosen = self._random.choice(sorted(self._waiting))
            self._waiting.remove(self._chosen)
            self._turn.notify_all()

    def _await_turn(self):
        with self._turn:
            name = threading.current_thread().name
            self._waiting.add(name)
            self._choose()
            self._turn.wait_for(lambda: self._chosen == name)
            self._chosen = None
            if self._random.random() < 0.03:
                raise KeyboardInterrupt

    def leave(self):
        with self._turn:
            self._live -= 1
            self._choose()

    def write(self, name, data):
        self._await_turn()
        self.objects[name] = data

    def sizes(self, folder):
        self._await_turn()
        return {name.partition("/")[2]: 0 for name in self.objects}


def test_in_any_order_of_requests_one_index_is_chosen(monkeypatch):
    monkeypatch.setattr(log, "_PAUSE_SECONDS", 0)

    def propose(bucket, told):
        try:
            told.append(log.replace(bucket, log.Numbered(0, IndexRecord()), IndexRecord()))
        except KeyboardInterrupt:
            pass
        finally:
            bucket.leave()

    for seed in range(5000 if CAMPAIGN else 300):
        bucket = Scheduled(seed, 3)
        told = []
        threads = [threading.Thread(target=propose, args=(bucket, told), name=str(n)) for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        chosen = [name for name in bucket.objects if name.endswith(".chosen")]
        assert len(chosen) == 1 if told else len(chosen) <= 1
        assert sum(told) == 1 if len(told) == 3 else sum(told) <= 1


def test_racing_pushes_to_s3_lose_no_tag(source, s3):
    for number in range(4):
        source.tag(str(number))
    threads = [threading.Thread(target=source.push, args=(s3, tag)) for tag in source.tags()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(version.tag for version in fdb.prune(s3).kept) == source.tags()


def test_the_log_stays_short(source, remote, copy):
    for number in range(12):
        change(source, number)
        source.push(remote)
    assert len(list(remote.glob("log/*"))) == 4 * 8
    assert_pulls(remote, copy, data_of(source))


def test_a_killed_pull_resumes_within_a_file(db, remote, copy, monkeypatch):
    with db.write() as tx:
        tx.put("x", np.arange(3 << 20))
    db.push(remote)
    code = """
import os, sys, featuredb, remotes
with remotes.before_request(5, lambda: os.kill(os.getpid(), 9)):
    featuredb.pull(sys.argv[1], sys.argv[2], threads=1)"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", code, remote, copy], env=environment).returncode == -signal.SIGKILL
    with pytest.raises(fdb.StorageError, match="not a featuredb store"):
        fdb.open(copy)
    abandoned = fdb.open(shutil.copytree(copy, copy.with_name("abandoned")), "a")
    assert abandoned.gc() > 24 << 20 and not list(abandoned.path.glob("tmp-*"))
    with next(copy.glob("tmp-pull/*.seg")).open("r+b") as file:
        file.write(b"torn")
    names = []
    read_into = Bucket.read_into
    monkeypatch.setattr(Bucket, "read_into", lambda *given: (names.append(given[1][-1]), read_into(*given)))
    assert_pulls(remote, copy, data_of(db))
    assert sorted(names) == ["0", "2"]


def test_a_lost_connection_keeps_what_has_arrived(source, remote, copy):
    def fail():
        raise fdb.StorageError(errno.ECONNABORTED, "lost")

    source.push(remote)
    with before_request(5, fail), pytest.raises(fdb.StorageError, match="lost"):
        fdb.pull(remote, copy, threads=1)
    assert files_of(copy / "tmp-pull")
    assert_pulls(remote, copy, data_of(source))


@pytest.mark.parametrize("is_first", [True, False])
def test_a_failed_file_operation_leaves_the_store_old_or_new(source, remote, copy, trials, is_first):
    old = data_of(fdb.open(copy))
    new = data_of(source)
    source.push(remote)
    names = ["create", "write", "allocate", "sync", "sync_path", "make_folder", "rename", "remove", "commit"]

    def failing(operation, calls, nth):
        def call(*arguments, **options):
            if next(calls) == nth:
                raise KeyboardInterrupt if nth % 2 else OSError(errno.ENOSPC, "full")
            return operation(*arguments, **options)

        return call

    for nth in trials:
        if nth % (5 if is_first else 3) and not CAMPAIGN:
            continue
        if is_first:
            shutil.rmtree(copy)
        calls = itertools.count()
        with pytest.MonkeyPatch.context() as patch, pytest.raises((KeyboardInterrupt, fdb.StorageError)):
            for name in names:
                patch.setattr(fs, name, failing(getattr(fs, name), calls, nth))
            fdb.pull(remote, copy, threads=1)
            die()
        db = fdb.open(copy, "a")
        assert data_of(db) in (old, new) if db.version else is_first
        assert_pulls(remote, copy, new)
        if next(calls) <= nth:
            break
    assert nth > 20


def test_a_power_cut_leaves_the_store_old_or_new(source, remote, copy, trials, rng):
    old = data_of(fdb.open(copy))
    new = data_of(source)
    source.push(remote)
    with pytest.MonkeyPatch.context() as patch:
        disk = Disk(copy.parent, patch)
        fdb.pull(remote, copy, threads=1)
        disk.close()
    seen = set()
    for moment in reversed(disk.moments):
        for image in images(moment, rng) if moment.operation not in ("create", "allocate") else ():
            key = hash(frozenset(image.items()))
            if key not in seen:
                seen.add(key)
                folder = Path(copy.name, "tmp-pull")  # the model takes a folder that is gone for a file
                restore(image | ({folder: None} if folder in image else {}), disk.root)
                assert data_of(fdb.open(copy)) in ([new] if moment is disk.moments[-1] else [old, new])
                assert_pulls(remote, copy, new)
    assert len(seen) > 20
