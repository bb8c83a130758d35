"""The format on disk: a store of each version, newer versions, and parsers fed well-sealed nonsense."""

import contextlib
import json
import shutil
from pathlib import Path
from random import Random

import lmdb
import numpy as np
import pandas as pd
import pytest
import xxhash
from cases import assert_replays, assert_same, files_of
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scenarios import BATCHES, CAMPAIGN, MORE, X, contents

import featuredb as fdb
from featuredb.adapters.pyg import NeighborLoader
from featuredb.ingest import import_data
from featuredb.plan.payload import parse_payload
from featuredb.storage.records import blobs_in

EXAMPLES = 3000 if CAMPAIGN else 70


def test_format_1_opens_whole(tmp_path):
    """tests/data/make_format_1.py wrote this store. It must never be written again."""
    shutil.copytree(Path(__file__).parents[1] / "data" / "format-1", tmp_path / "copy")
    db = fdb.open(tmp_path / "copy" / "g.fdb", "a")
    x = np.arange(3000, dtype=np.float32).reshape(120, 25)
    x[[3, 110]] = -1
    batches = [(np.arange(40) * (number + 1) + number) % 120 for number in range(12)]
    assert db.verify() == []
    assert_same(db["x"][:], x)
    assert_same(db["attached"][:], np.arange(10, dtype=np.int16))
    assert (str(db["paper/half"].dtype), db["paper/half"][:].astype(int).tolist()) == ("bfloat16", [0, 1, 2, 3])
    assert [part.tolist() for part in db.graph("graph").neighbors([0, 1, 2])] == [[0, 1, 3, 3], [2, 0, 2], [1, 0, 2]]
    assert_replays(db.plan("train"), x, batches, shuffle=True)
    assert [batch.payload["number"].tolist() for batch in db.plan("train").epoch(0)] == [[n] for n in range(12)]
    (both,) = db.plan("both").epoch(0)
    assert (both.features["attached"].tolist(), both.features["x"].tolist()) == ([9, 0], x[[110]].tolist())
    assert_replays(db.refresh_plan("train", disk=None), x, batches)


def test_format_2_opens_whole(tmp_path):
    """tests/data/make_format_2.py wrote this store, which has every feature. It must never be written again."""
    db = fdb.open(shutil.copytree(Path(__file__).parents[1] / "data" / "format-2", tmp_path / "g.fdb"), "a")
    for _ in range(2):
        assert db.verify() == []
        assert db["x"][:].tolist() == [10, 11, 12, 0, 14, 15] and db["train_idx"][:].tolist() == [0, 4]
        assert [part.tolist() for part in db.graph().neighbors([0, 1, 5])] == [[0, 2, 2, 3], [1, 4, 0], [0, 4, 5]]
        latest = db.graph().sample([0], [1], time="graph/time", seed_time=9, temporal_strategy="last")
        assert latest.e_id.tolist() == [0] and db.info()["graphs"]["graph"]["index"]["current"]
        assert db.snapshot("before").graph().neighbors([0, 1])[1].tolist() == [1, 2, 3, 0]
        assert [batch.features.tolist() for batch in db.plan("train").epoch(0)] == [[15, 10]]
        db.compact()
        db.gc()
    with db.write() as tx:
        assert tx.add_edges("graph", [[1], [2]]).tolist() == [6]
    assert db.info()["plans"]["train"]["outdated_by"] == ["graph"]


def copy_of(name, tmp_path):
    return fdb.open(shutil.copytree(Path(__file__).parents[1] / "data" / name, tmp_path / "g.fdb"), "a")


def test_an_import_of_format_2_gains_its_schema(tmp_path):
    """tests/data/make_format_2_imported.py wrote this store with that release. It must never be written again."""
    db = copy_of("format-2-imported", tmp_path)
    before = files_of(db.path)
    for version in (2, 3):
        schema = db.schema
        assert (db.info()["format"], db.verify()) == (version, [])
        assert (schema.node_types, schema.id_kinds, schema.erased().tolist()) == ({None: 5}, {None: "text"}, [1])
        assert {name: table.of for name, table in schema.tables.items() if table.of != "nothing"} == {
            **dict.fromkeys(["x", "y", "original_id", "score", "emb"], "nodes"),
            "graph/time": "graph",
            "pairs": None,
        }
        assert db.snapshot("first").schema.erased().tolist() == [] and db.info()["graphs"]["graph"]["index"]["current"]
        assert [batch.ids.tolist() for batch in db.plan("train").epoch(0)] == [[4, 0]]
        (batch,) = NeighborLoader(db, [-1], batch_size=9)
        assert batch.n_id.tolist() == [0, 2, 3, 4] and "score" in batch and "emb" not in batch
        if version == 2:
            assert files_of(db.path) == before
            db.tag("second"), db.compact(), db.gc()

    with pytest.raises(fdb.InvalidInputError, match="plain numbers for graph/time, which holds dates"):
        import_data(
            pd.DataFrame({"src": ["ana"], "dst": ["ed"], "time": [1735689600]}), db, append=True, undirected=True
        )
    new = pd.DataFrame({"src": ["ana"], "dst": ["ed"], "time": ["2025-01-01"]})
    with pytest.raises(fdb.InvalidInputError, match="each stored edge of graph has its reverse"):
        import_data(new, db, append=True)
    import_data(new, db, append=True, undirected=True)
    assert db.graph().sample([0], [-1], time="graph/time", seed_time="2024-12-31").n_id.tolist() == [0, 2]
    assert db.graph().sample([0], [-1], time="graph/time", seed_time="2025-01-01").n_id.tolist() == [0, 2, 4]


def test_format_3_opens_whole(tmp_path):
    """tests/data/make_format_3.py wrote this store. It must never be written again."""
    db = copy_of("format-3", tmp_path)
    for _ in range(2):
        schema = db.schema
        assert db.verify() == [] and list(schema.node_types.items()) == [("user", 3), ("item", 2)]
        assert (schema.erased("user").tolist(), db.snapshot("before").schema.erased("user").tolist()) == ([1], [])
        assert schema.tables["user/x"].headings == ("age", "income") and schema.tables["user/time"].unit == "s"
        assert schema.tables["item/mean"].outdated_by == ("user/x", "user/buys/item")
        assert (db["pairs"][:].tolist(), db["stars"][:].tolist()) == ([[0, 1], [2, 0]], [3, 5])
        assert db.info()["graphs"]["user/buys/item"]["index"]["current"]
        (batch,) = NeighborLoader(db, [-1], ("item", [0]), "2024-06-01", time_attr="time")
        assert batch["user"].n_id.tolist() == [0] and batch["user"].x.tolist() == [[30, 5]]
        assert [batch.features.tolist() for batch in db.plan("train").epoch(0)] == [[[50, 7]]]
        db.compact(), db.gc()
    edges = pd.DataFrame({"u": ["ana", "bo", "cy"], "i": [7, 9, 7], "day": pd.to_datetime(["2024"] * 3)})
    assert "not added again" in import_data({"edges": edges}, db, append=True).notes[-1]


def rewrite_catalog(path, change):
    """Edits the records as JSON and seals them again, by docs/format.md alone."""

    def seal(key, value):
        body = json.dumps(value).encode()
        return xxhash.xxh3_64_digest(key + body) + body

    with (
        lmdb.open(str(path / "catalog.mdb"), subdir=False, lock=False, lib_version=0) as env,
        env.begin(write=True) as tx,
    ):
        records = {key: json.loads(value[8:]) for key, value in tx.cursor()}
        change(records)
        sealed = {key: seal(key, value) for key, value in sorted(records.items()) if key != b"head"}
        records[b"head"]["digest"] = xxhash.xxh3_64_hexdigest(b"".join(value[:8] for value in sealed.values()))
        for key, value in (sealed | {b"head": seal(b"head", records[b"head"])}).items():
            tx.put(key, value)


def test_a_newer_format_is_refused_by_name(fresh):
    for change in (
        lambda path: (path / "FORMAT").write_text("featuredb format 7\n"),
        lambda path: rewrite_catalog(path, lambda records: records[b"head"].update(format=7)),
    ):
        path = fresh()
        change(path)
        with pytest.raises(fdb.StorageError, match=r"format version 7.*upgrade"):
            fdb.open(path, "a")


def test_unknown_fields_and_kinds_are_ignored_and_kept(fresh):
    def add(records):
        records[b"table/x"]["comment"] = records[b"head"]["comment"] = records[b"note/first"] = {"by": "later"}

    path = fresh()
    expected = contents(fdb.open(path))
    seen = {}
    rewrite_catalog(path, add)
    db = fdb.open(path, "a")
    assert contents(db) == expected
    with db.write() as tx:
        tx.put("z", [1])
    assert fdb.open(path).verify() == []
    rewrite_catalog(path, seen.update)
    assert seen[b"table/x"]["comment"] == seen[b"note/first"] == {"by": "later"}


def test_a_missing_field_is_damage(fresh):
    path = fresh()
    rewrite_catalog(path, lambda records: records[b"table/x"].pop("segments"))
    with pytest.raises(fdb.CorruptionError, match="lacks segments"):
        fdb.open(path)


def places(value):
    if not isinstance(value, dict | list):
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places(item)


READS = {
    "info": lambda db: json.loads(json.dumps(db.info())),
    "verify": lambda db: db.verify(),
    "gather": lambda db: db["x"][[0, 399]],
    "pread": lambda db: db.table("x", "pread")[:400],
    "view": lambda db: db["y"].view()[:9].copy(),
    "sample": lambda db: db.graph("graph").sample(np.arange(500), [-1, 3], exclude_edges=[1]),
    "replay": lambda db: list(db.plan("p").epoch(0, shuffle=True)),
    "explain": lambda db: db.plan("p").explain(),
    "tag": lambda db: db.snapshot("first")["y"][:],
    "schema": lambda db: (str(db.schema), db.schema.edge_types, db.schema.erased()),
    "compact": lambda db: db.compact(),
}


def read_everything(path):
    """What each of READS gave, and the errors of ours that the others raised, by name. Any other error escapes."""
    try:
        db = fdb.open(path, "a")
    except fdb.Error as error:
        return {}, {"open": error}
    results = {}
    errors = {}
    for name, read in READS.items():
        try:
            results[name] = read(db)
        except fdb.Error as error:
            errors[name] = error
    return results, errors


def test_every_read_of_the_sound_store_gives_its_rows(fresh):
    """The control: the errors that the tests below allow come from their nonsense."""
    results, errors = read_everything(fresh())
    assert errors == {} and results["verify"] == []
    x = X.copy()
    x[:60:2] = MORE
    assert_same(results["gather"], x[[0, 399]])
    assert_same(results["pread"], x)
    assert results["view"].tolist() == list(range(9)) and results["tag"].tolist() == [0, 1, 2]
    assert set(range(500)) <= set(results["sample"].n_id.tolist()) and len(results["replay"]) == len(BATCHES)
    for batch in results["replay"]:
        assert_same(batch.features, x[BATCHES[batch.index]])


def test_a_damaged_table_fails_only_the_reads_that_need_it(fresh):
    """The other control: damage is seen, and one read's error does not keep the later reads from running."""
    path = fresh()
    for blob in blobs_in(fdb.open(path)._state.tables["y"]):
        file = path / "data" / f"{blob.id:016x}.seg"
        file.write_bytes(b"\xff" * file.stat().st_size)
    results, errors = read_everything(path)
    assert "view" in errors and errors.keys() <= {"view", "compact"} and results["verify"]
    assert all(isinstance(error, fdb.CorruptionError) for error in errors.values())


nonsense = st.one_of(
    st.sampled_from([0, 1, 2, 5, 8, 4096, 2**31, 2**40, 2**62, 2**63, 2**64, -1, 1e308, "int64", "object"]),
    st.recursive(
        st.none() | st.booleans() | st.floats() | st.text(max_size=4), lambda inner: st.lists(inner, max_size=2)
    ),
)


@settings(max_examples=EXAMPLES)
@given(st.randoms(use_true_random=True), st.integers(0, 10**6), nonsense)
def test_any_record_gives_an_error_of_ours_or_rows(fresh, random, where, value):
    def change(records):
        options = [place for key in sorted(records) for place in places(records[key])]
        holder, key = options[(where + random.randrange(len(options))) % len(options)]
        nudges = type(holder[key]) is int and random.random() < 0.4
        holder[key] = holder[key] + random.choice([-1, 1]) if nudges else value

    path = fresh()
    rewrite_catalog(path, change)
    read_everything(path)


@settings(max_examples=EXAMPLES)
@given(st.randoms(use_true_random=True), st.binary(min_size=1, max_size=8))
@example(Random(4096), b"\x05")
def test_any_index_gives_an_error_of_ours_or_rows(fresh, random, noise):
    path = fresh()
    state = fdb.open(path)._state
    plan = state.plans["p"]
    graph = state.graphs["graph"]
    traced = [plan.trace.offsets, plan.trace.payloads, plan.trace.tables[0].ids, plan.tables[0].index]
    blob = random.choice([*traced, *blobs_in(graph), state.tables["x"].patches[0].blob])
    file = path / "data" / f"{blob.id:016x}.seg"
    data = bytearray(file.read_bytes())
    at = random.choice([random.randrange(64), random.randrange(max(1, blob.nbytes - 8)), max(0, blob.nbytes - 8)])
    data[at : at + len(noise)] = noise
    file.write_bytes(data)
    sums = [xxhash.xxh3_64_intdigest(data[at : at + 4096], blob.id + at // 4096) for at in range(0, len(data), 4096)]
    np.array(sums, "<u8").tofile(file.with_suffix(".sum"))
    results, _ = read_everything(path)
    assert results["verify"] == []
    assert results["view"].tolist() == list(range(9)) and results["tag"].tolist() == [0, 1, 2]  # y was spared


@settings(max_examples=EXAMPLES)
@given(st.lists(st.tuples(nonsense, nonsense, st.lists(nonsense, max_size=3) | nonsense), max_size=2) | nonsense)
def test_any_payload_header_parses_or_is_a_value_error(header):
    text = json.dumps(header).encode()
    data = np.frombuffer((len(text).to_bytes(4, "little") + text).ljust(4096, b"\0"), np.uint8)
    with contextlib.suppress(ValueError):
        assert sum(array.nbytes for array in parse_payload(data).values()) <= 4096
