"""An erasure reaches the remote through push and prune, and the hosts through pull."""

import itertools
import shutil

import numpy as np
import pytest
from cases import SSD, files_of, random_rows
from remotes import assert_pulls, before_request, change, data_of, holds

import featuredb as fdb
from featuredb.storage import history


def erase(db, node, copies="drop"):
    """Returns the bytes of its row."""
    row = db["x"][node].tobytes()
    with db.write() as tx:
        tx.erase_nodes([node], copies=copies)
    return row


def names(versions):
    return [str(version) for version in versions]


def test_no_file_anywhere_keeps_the_row(source, remote, copy):
    source.tag("old")
    source.push(remote, "old")
    source.push(remote)
    host = fdb.pull(remote, copy, "old")
    host.create_plan("p", [[7, 8]], "x", memory=0, **SSD)
    row = erase(source, 7)
    with pytest.raises(fdb.InvalidInputError, match="still has bytes of erased nodes"):
        fdb.open(source.path).push(remote)
    for _ in range(2):
        done = source.push(remote)
        assert names(done.holding_erased) == ["tag 'old'", "commit 2"] and done.needs_prune
    assert holds(remote, row) and holds(copy, row)

    before = files_of(remote)
    foreseen = fdb.prune(remote, dry_run=True)
    assert files_of(remote) == before and foreseen == fdb.prune(remote)
    assert foreseen.removed == done.holding_erased and foreseen.kept == [done.version]
    assert foreseen.freed_bytes == sum(len(data) for name, data in before.items() if not (remote / name).exists())
    with pytest.warns(UserWarning) as told:
        assert_pulls(remote, copy, data_of(source))
    assert ["tags 'old'" in str(told[0].message), "plans 'p'" in str(told[1].message)] == [True, True]
    assert not holds(remote, row) and not holds(copy, row) and host.schema.erased().tolist() == [7]
    assert not source.push(remote).needs_prune


def test_a_version_from_before_the_node_came_is_kept(source, remote, copy, rng):
    source.tag("before")
    expected = data_of(source)
    source.push(remote, "before")
    with source.write() as tx:
        tx.append("x", random_rows(rng, 1))
    source.push(remote)
    row = erase(source, 600)
    assert names(source.push(remote).holding_erased) == ["commit 3"]
    fdb.prune(remote)
    assert not holds(remote, row)
    assert_pulls(remote, copy, expected, tag="before")


def test_an_erasure_is_remembered_after_its_nodes_are_replaced(source, remote):
    source.push(remote)
    erase(source, 7)
    with source.write() as tx:
        for name in ("x", "y", "graph"):
            tx.drop(name)
        tx.put("x", np.zeros((5, 2)))
    assert names(source.push(remote).holding_erased) == ["commit 1"]


def test_marks_are_bounded_and_lose_no_version(source, remote, monkeypatch):
    monkeypatch.setattr(history, "_MOST_MARKS", 3)
    source.push(remote)
    for node in range(6):
        erase(source, node)
        assert len(source.push(remote).holding_erased) == node + 1
    assert len(source._state.descent.erasures) == 3


def test_a_kept_tag_is_marked_and_pulled_only_on_request(source, remote, copy):
    source.tag("kept")
    erase(source, 7, "keep")
    source.tag("after")
    assert not source.push(remote, "after").needs_prune
    assert source.push(remote, "kept").version.holds_erased
    with pytest.raises(fdb.InvalidInputError, match="holds nodes that were erased"):
        fdb.pull(remote, copy, "kept")
    assert_pulls(remote, copy, data_of(source.snapshot("kept")), tag="kept", copies="keep")


def test_a_stale_mirror_does_not_bring_nodes_back(source, remote, copy):
    mirror = remote.with_name("mirror")
    source.push(mirror)
    erase(source, 7)
    source.push(remote)
    fdb.pull(remote, copy)
    with pytest.raises(fdb.InvalidInputError, match="holds nodes that were erased"):
        fdb.pull(mirror, copy)


@pytest.mark.parametrize("copies", ["drop", "keep"])
def test_a_hosts_own_tag_needs_a_decision(source, remote, copy, copies, recwarn):
    source.push(remote)
    host = fdb.pull(remote, copy)
    host.tag("mine")
    row = erase(source, 7)
    source.push(remote)
    before = files_of(copy)
    with pytest.raises(fdb.InvalidInputError, match="the tags 'mine'"):
        fdb.pull(remote, copy)
    assert files_of(copy) == before
    assert_pulls(remote, copy, data_of(source), copies=copies)
    assert holds(copy, row) == (host.tags() == ["mine"]) == (copies == "keep") == (not recwarn)


def test_a_tag_carries_the_news_and_a_stale_copy_cannot_undo_it(source, remote, copy):
    source.push(remote)
    stale = fdb.pull(remote, copy)
    row = erase(source, 7)
    source.tag("after")
    assert [version.is_newest for version in source.push(remote, "after").holding_erased] == [True]
    fdb.prune(remote)
    change(stale)
    with pytest.raises(fdb.DivergedError, match="erased in another copy"):
        stale.push(remote)
    stale.tag("stale")
    assert not holds(remote, row) and stale.push(remote, "stale").version.holds_erased
    assert not source.push(remote).version.holds_erased


def test_an_erasure_during_a_push_is_never_left_unsaid(source, tmp_path):
    for nth in itertools.count():
        db = fdb.open(shutil.copytree(source.path, tmp_path / f"{nth}.fdb"), "a")
        remote = tmp_path / str(nth)
        with before_request(nth, lambda db=db: (erase(db, 7), db.compact(), db.gc())) as reached:
            done = db.push(remote, threads=1)
        if not reached:
            break
        if done.version.version < db.version:  # it came too late for this push
            assert not list(remote.glob("log/*2-*.chosen")) and nth > 8
            done = db.push(remote)
        row = source["x"][7].tobytes()
        assert done.needs_prune == holds(remote, row)
        fdb.prune(remote)
        assert not holds(remote, row)
    assert nth > 10
