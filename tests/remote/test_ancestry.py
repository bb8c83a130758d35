"""Nobody's commits are replaced by a version that does not descend from them."""

import shutil
import tempfile
from pathlib import Path

import pytest
from cases import SSD, files_of
from hypothesis import given, settings
from hypothesis import strategies as st
from remotes import assert_pulls, change, data_of
from scenarios import CAMPAIGN

import featuredb as fdb
from featuredb.storage import history


def refused(call, *folders, match=None):
    before = [files_of(folder) for folder in folders]
    with pytest.raises(fdb.DivergedError, match=match):
        call()
    assert [files_of(folder) for folder in folders] == before


def test_copies_with_equal_commit_numbers_are_told_apart(source, remote, copy):
    twin = fdb.open(shutil.copytree(source.path, copy), "a")
    change(source, 1)
    change(twin, 2)
    source.push(remote)
    for _ in range(2):
        refused(lambda: twin.push(remote), remote, copy, match="has a commit that .* lacks")
        refused(lambda: fdb.pull(remote, copy), remote, copy, match="commits of its own")
        change(twin, 3)


def test_a_store_that_was_restored_under_its_handle_has_diverged(source, remote, copy):
    shutil.copytree(source.path, copy)
    change(source, 1)
    source.push(remote)
    shutil.rmtree(source.path)
    shutil.copytree(copy, source.path)
    change(source, 2)
    change(source, 3)
    refused(lambda: source.push(remote), remote)


def test_another_store_is_refused_both_ways(source, remote, db, copy):
    source.push(remote)
    with db.write() as tx:
        tx.put("x", [1])
    db.tag("t")
    refused(lambda: db.push(remote), remote, match="another store")
    refused(lambda: db.push(remote, "t"), remote, match="another store")
    db.push(remote.with_name("other"))
    fdb.pull(remote.with_name("other"), copy)
    refused(lambda: fdb.pull(remote, copy), copy, match="another store")


def test_a_store_that_is_ahead_keeps_its_commits_and_says_so(source, remote, copy):
    source.tag("t")
    source.push(remote, "t")
    db = fdb.pull(remote, copy, "t")
    change(db, 7)
    with pytest.warns(UserWarning, match="keeps the commits"):
        assert fdb.pull(remote, copy, "t")["y"][0] == 7
    change(source, 8)
    source.push(remote)
    refused(lambda: fdb.pull(remote, source.path, "t"), source.path)


def test_a_host_moves_between_tags(source, remote, copy):
    expected = {}
    for number, tag in enumerate(["a", "b"]):
        with source.write() as tx:
            tx.append("y", [number])
        source.tag(tag)
        expected[tag] = data_of(source)
    change(source)
    source.push(remote)
    for tag in ("b", "a"):
        assert not source.push(remote, tag).version.is_newest
    db = assert_pulls(remote, copy, expected["b"], tag="b")
    db.create_plan("p", [[601]], "y", **SSD)
    with pytest.warns(UserWarning, match="dropped the plans 'p'"):
        assert_pulls(remote, copy, expected["a"], tag="a")
    assert_pulls(remote, copy, data_of(source))
    assert {tag: data_of(db.snapshot(tag)) for tag in db.tags()} == expected


def test_a_tag_moves_only_onwards(source, remote, copy):
    source.tag("t")
    source.push(remote, "t")
    behind = fdb.pull(remote, copy, "t")
    local = fdb.pull(remote, copy.with_name("mine"), "t")
    local.tag("t", replace=True)
    change(source)
    source.tag("t", replace=True)
    source.push(remote, "t")
    refused(lambda: behind.push(remote, "t"), remote, match="drop that tag")
    refused(lambda: fdb.pull(remote, local.path, "t"), local.path, match="a tag 't' of its own")
    assert data_of(assert_pulls(remote, copy, data_of(source), tag="t").snapshot("t")) == data_of(source)
    assert [str(version) for version in fdb.prune(remote, ["t"]).removed] == ["commit 1", "tag 't'"]
    local.push(remote, "t")


def test_ancestry_is_bounded_and_then_refuses(source, remote, monkeypatch):
    monkeypatch.setattr(history, "_RECORD_COMMITS", 2)
    monkeypatch.setattr(history, "_MOST_RECORDS", 2)
    source.push(remote)
    for number in range(10):
        change(source, number)
    assert not source._state.ancestors
    for number in range(3):
        change(fdb.open(source.path, "a"), number)
    source.push(remote)
    for number in range(5):
        change(fdb.open(source.path, "a"), number)
    assert len(source._state.ancestors) == 2
    refused(lambda: source.push(remote), remote)


steps = st.tuples(st.integers(0, 2), st.sampled_from(["commit", "reopen", "push", "push", "pull", "pull", "prune"]))


@settings(max_examples=200 if CAMPAIGN else 5)
@given(st.lists(steps, min_size=8, max_size=20))
def test_three_hosts_against_lists_of_commits(steps):
    """A store's one table lists its commits, so ancestry is being a prefix."""
    with tempfile.TemporaryDirectory() as folder:
        remote = Path(folder, "remote")
        hosts = [fdb.open(Path(folder, str(number)), "a") for number in range(3)]
        with hosts[0].write() as tx:
            tx.put("log", [-1])
        hosts[0].push(remote)
        for host in hosts:
            fdb.pull(remote, host.path)
        pushed = [-1]
        logs = [[-1], [-1], [-1]]
        for number, (which, step) in enumerate(steps):
            db = hosts[which]
            log = logs[which]
            is_ahead = log[: len(pushed)] == pushed
            is_behind = pushed[: len(log)] == log
            if step in ("commit", "reopen"):
                with (db if step == "commit" else fdb.open(db.path, "a")).write() as tx:
                    tx.append("log", [number])
                log.append(number)
            elif step == "prune":
                fdb.prune(remote)
            elif step == "push" and is_ahead:
                db.push(remote)
                pushed = list(log)
            elif step == "push":
                refused(lambda db=db: db.push(remote), remote)
            elif is_behind:
                fdb.pull(remote, db.path)
                log[:] = pushed
            elif is_ahead:
                with pytest.warns(UserWarning, match="keeps the commits"):
                    fdb.pull(remote, db.path)
            else:
                refused(lambda db=db: fdb.pull(remote, db.path), db.path)
            assert db["log"][:].tolist() == log
        assert fdb.pull(remote, Path(folder, "last"))["log"][:].tolist() == pushed
