"""Damage every kind of file. A read gives the right bytes or CorruptionError, and verify finds what is wrong."""

import collections
import functools
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from cases import files_of
from scenarios import CAMPAIGN, contents, edges_of, replayed

import featuredb as fdb

PAGE = 4096


def damaged(data, kind, rng, foreign):
    """The file's new bytes, or None to delete it."""
    pages = [data[at : at + PAGE] for at in range(0, len(data), PAGE)]
    here, there = rng.integers(0, len(pages), 2)
    if kind == "flip":
        flipped = bytearray(pages[here])
        flipped[rng.integers(min(len(flipped), rng.choice([160, PAGE])))] ^= 1 << rng.integers(8)  # headers matter most
        pages[here] = bytes(flipped)
    elif kind == "truncate":
        return data[: rng.choice([here * PAGE, rng.integers(len(data))])]
    elif kind == "zero":
        pages[here] = bytes(len(pages[here]))
    elif kind == "swap":
        pages[here], pages[there] = pages[there], pages[here]
    elif kind == "foreign page":
        pages[here] = foreign[here * PAGE :][: len(pages[here])].ljust(len(pages[here]), b"\1")
    elif kind == "cut page":
        del pages[here]
    else:
        return None
    return b"".join(pages)


def openers(io):
    return [
        (lambda db: db.table("x", io), lambda table: table[np.arange(400)[::-1]].tobytes()),
        (lambda db: db.table("y", io), lambda table: table[:].tobytes()),
        (lambda db: db.graph("graph"), edges_of),
        (lambda db: db.plan("p", io), replayed),
        (lambda db: db.snapshot("first"), lambda tag: [tag.table(name, io)[:].tobytes() for name in tag.tables()]),
    ]


def outcome(read, expected, path):
    try:
        found = read()
    except fdb.CorruptionError as error:
        assert path.stem in str(error)
        return "reported"
    assert found == expected
    return "right"


def test_no_damage_gives_a_wrong_row(fresh, rng, io):
    db = fdb.open(fresh(), "a")
    db.gc()
    expected = [read(opener(db)) for opener, read in openers(io)]
    originals = {db.path / name: data for name, data in files_of(db.path).items() if data and name != "FORMAT"}
    paths = sorted(originals, key=lambda path: (path.suffix, len(originals[path]))) + [db.path / "catalog.mdb"] * 6
    kinds = ["flip", "flip", "truncate", "zero", "swap", "foreign page", "cut page", "delete"]
    counts = collections.Counter()
    while counts["damages"] < (3400 if CAMPAIGN else 80):
        path = paths[rng.integers(len(paths))]
        kind = kinds[rng.integers(len(kinds))]
        data = damaged(originals[path], kind, rng, originals[paths[rng.integers(len(paths))]])
        if data == originals[path]:
            continue
        os.utime(path, (1, 1))  # so that the damage changes the time, however coarse the clock
        handles = [(opener(db), read) for opener, read in openers(io)]
        for handle, read in handles[:3] if rng.random() < 0.5 else ():
            read(handle)
        path.unlink() if data is None else path.write_bytes(data)

        reads = [functools.partial(read, handle) for handle, read in handles]
        reads += [lambda opener=opener, read=read: read(opener(fdb.open(db.path))) for opener, read in openers(io)]
        outcomes = [outcome(read, right, path) for read, right in zip(reads, expected * 2, strict=True)]
        problems = db.verify()
        if "reported" in outcomes or path.name != "catalog.mdb":  # the catalog has free space, where damage is harmless
            assert len(problems) == 1 and path.stem in problems[0], (path, kind)
        counts.update([*outcomes, "damages", "found by verify" if problems else "in unused space"])
        path.write_bytes(originals[path])
    print(f"\n{io}: {dict(counts)}")


def test_errors_name_the_file_and_page_and_verify_names_the_cure(fresh, io):
    db = fdb.open(fresh())
    plan = db._state.plans["p"]
    first = db._state.tables["x"].segments[0].blob
    for blob, page in ((first, 2), (plan.tables[0].copies, 0), (plan.trace.payloads, 0)):
        with (db.path / "data" / f"{blob.id:016x}.seg").open("r+b") as file:
            file.seek(page * PAGE)
            file.write(b"damage")
    with pytest.raises(fdb.CorruptionError, match=rf"page 2 of .*{first.id:016x}\.seg") as raised:
        db.table("x", io)[[21]]
    assert (raised.value.page, os.path.basename(raised.value.path)) == (2, f"{first.id:016x}.seg")
    cures = [problem.rpartition("; ")[2] for problem in db.verify()]
    assert cures == [
        "put it again from its source",
        "create the plan again",
        "refresh_plan('p') rebuilds it from the stored batches",
    ]


def test_refresh_mends_a_damaged_layout(fresh):
    db = fdb.open(fresh(), "a")
    expected = replayed(db.plan("p"))
    laid = db._state.plans["p"].tables[0]
    (db.path / "data" / f"{laid.index.id:016x}.seg").unlink()
    os.truncate(db.path / "data" / f"{laid.copies.id:016x}.seg", 1)
    assert len(db.verify()) == 2
    assert replayed(db.refresh_plan("p")) == expected
    assert db.verify() == []


def test_a_rolled_back_catalog_is_refused_and_gc_deletes_nothing(fresh, tmp_path):
    db = fdb.open(fresh(), "a")
    shutil.copy(db.path / "catalog.mdb", tmp_path / "older")
    with db.write() as tx:
        tx.put("precious", np.arange(9))
    shutil.copy(tmp_path / "older", db.path / "catalog.mdb")
    before = files_of(db.path)
    for call in (db.gc, db.tables, lambda: fdb.open(db.path, "a")):
        with pytest.raises(fdb.CorruptionError, match="shows commit 5, but the store has reached commit 6"):
            call()
    assert files_of(db.path) == before


@pytest.mark.parametrize("lost", ["FORMAT", "catalog.mdb"])
def test_a_store_that_lost_a_root_file_is_not_created_anew(fresh, lost):
    path = fresh()
    (path / lost).unlink()
    before = files_of(path)
    with pytest.raises(fdb.CorruptionError, match=lost):
        fdb.open(path, "a")
    assert files_of(path) == before


def test_a_lost_stamp_is_reported_and_rebuilt(fresh):
    db = fdb.open(fresh(), "a")
    expected = contents(db)
    (db.path / "commit-5").unlink()
    assert "gc rebuilds it" in db.verify()[0]
    db.gc()
    assert (db.verify(), contents(db)) == ([], expected)


@pytest.mark.parametrize(("then", "reports"), [("", 1), ("faulthandler.disable(); table[[1]]", 0)])
def test_a_bus_error_elsewhere_still_ends_the_process(fresh, tmp_path, then, reports):
    code = f"""
import faulthandler, mmap, sys, featuredb
table = featuredb.open(sys.argv[1])["x"]
table[[1]]; faulthandler.enable(); table[[1]]; {then}
file = open(sys.argv[2], "w+b"); file.truncate(4096); own = mmap.mmap(file.fileno(), 0); file.truncate(0); own[0]
"""
    ended = subprocess.run([sys.executable, "-c", code, fresh(), tmp_path / "own"], capture_output=True, timeout=900)
    assert ended.returncode == -signal.SIGBUS
    assert ended.stderr.count(b"Fatal Python error: Bus error") == reports
