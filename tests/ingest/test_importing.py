import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tqdm import tqdm

import featuredb as fdb
from featuredb.ingest import export_data, import_data

SPLITS = ("train_idx", "val_idx", "test_idx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((20, 2))}, "is not among the 20 nodes in x|y has 30 rows, but there are 20 nodes"),
        ({"y": np.zeros(29)}, "y has 29 rows, but there are 30 nodes"),
        ({"graph": np.array([[0, 1, 2], [1, -1, 0]])}, "row 1: the node id -1 is negative"),
        ({"graph": np.array([[0, 1, 2], [1, 2, 30]])}, "row 2: node 30 is not among the 30 nodes"),
        ({"graph": np.array([[0, 1, 2], [1, 2.5, 0]])}, "row 1: the id 2.5 is not a whole number"),
        ({"graph": np.zeros((3, 3), int)}, r"shape \(3, 3\), but edges are"),
        ({"val_idx": np.array([3, 30])}, "row 1: node 30 is not among"),
        ({"edge_features": np.zeros((99, 2))}, "99 rows for 100 edges"),
    ],
)
def test_parts_that_disagree(refused, sample, change, message):
    refused({**sample, **change}, message)


def test_fewer_feature_rows_than_nodes(refused, sample):
    refused({"edges": sample["graph"], "features": sample["x"][:29]}, "node 29 is not among the 29 nodes in features")
    refused({"features": sample["x"]}, "30 rows, but there are 31 nodes", num_nodes=31)


def test_an_id_that_would_make_billions_of_nodes(refused):
    refused({"edges": np.array([[0, 1, 2], [1, 10**12, 0]])}, "row 1: the node id 1000000000000 is too large")


@pytest.mark.parametrize("missing", [np.nan, -1])
def test_random_splits_cover_exactly_the_labelled_nodes(load, tiny_chunks, missing):
    y = np.where(np.arange(150) % 3, 2.0, missing)[:, None]
    store, again, other = (load({"labels": y}, split="0.6,0.2,0.2", seed=seed) for seed in (1, 1, 2))
    store.holds({"y": np.where(np.arange(150) % 3, 2, -1)}, only=False)
    assert [len(store[name]) for name in SPLITS] == [60, 20, 20]
    assert sorted(np.concatenate([store[name] for name in SPLITS])) == [node for node in range(150) if node % 3]
    again.holds(store)
    assert other["train_idx"].tolist() != store["train_idx"].tolist()


@pytest.mark.parametrize("split", ["60,20,20", "0.5,0.5", "0.9,-0.1,0.2", "time", (0.5, float("nan"), 0)])
def test_bad_splits(refused, sample, split):
    refused(sample, "0.6,0.2,0.2", split=split)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=3, max_size=80))
def test_undirected_appends_only_the_missing_reverses(load, tiny_chunks, edges):
    store = load({"edges": np.array(edges), "edge_features": np.arange(len(edges))}, undirected=True)
    lonely = [number for number, (a, b) in enumerate(edges) if (b, a) not in edges]
    pairs = edges + [edges[number][::-1] for number in lonely]
    store.holds({"graph": np.array(pairs).T, "graph/edge_attr": [*range(len(edges)), *lonely]})


def test_an_existing_table_is_replaced_only_on_request(load, contents, sample):
    db = load(sample).path
    with pytest.raises(fdb.InvalidInputError, match="already has x; pass `replace=True`"):
        import_data(sample["x"] + 1, db)
    contents(db).holds(sample)
    load(sample["x"] + 1, db, replace=True).holds({**sample, "x": sample["x"] + 1})
    load(np.ones((3, 2)), db, name="extra").holds({"extra": np.ones((3, 2)), "y": sample["y"]}, only=False)


def test_replacing_a_graph_drops_what_described_the_old_one(load, save):
    db = load(save("old.csv", "10,20,0.5\n20,30,1.5\n")).path
    store = load(save("new.csv", "0,1\n1,0\n"), db, replace=True)
    store.holds({"graph": [[0, 1], [1, 0]]})
    assert "dropped graph/weight" in store.notes and "dropped original_id" in store.notes


def test_a_failed_import_leaves_an_existing_store_as_it_was(load, contents, sample):
    db = load(sample).path
    with pytest.raises(fdb.InvalidInputError):
        import_data({**sample, "x": sample["x"] + 1, "test_idx": [99]}, db, replace=True)
    contents(db).holds(sample)
    assert fdb.open(db).verify() == []


KILLED_HALF_WAY = """
import os, signal, sys
from featuredb.ingest import import_data
from featuredb.ingest.assemble import write

def dying(job, name, rows, streamed=write._streamed):
    yield from streamed(job, name, rows)
    if name == "y":
        os.kill(os.getpid(), signal.SIGKILL)

write._streamed = dying
import_data(sys.argv[1], sys.argv[2])
"""


def test_a_killed_import_leaves_nothing_and_can_be_run_again(load, contents, sample, tmp_path):
    np.savez(tmp_path / "g.npz", **sample)
    command = [sys.executable, "-c", KILLED_HALF_WAY, tmp_path / "g.npz", tmp_path / "g.fdb"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    contents(tmp_path / "g.fdb").holds({})
    load(tmp_path / "g.npz", tmp_path / "g.fdb").holds(sample)


def test_export_writes_what_numpy_reads_and_import_takes_back(load, contents, sample, tmp_path, tiny_chunks):
    with fdb.open(tmp_path / "g.fdb", mode="a") as db:
        import_data({**sample, "edge_features": np.arange(100.0)}, db, dtype="bfloat16")
        with db.write() as tx:
            tx.put_graph("author/writes/paper", np.array([[0, 4], [1, 0]]), num_nodes=(7, 3))
            tx.put("paper/x", np.ones((3, 2), bool))
            tx.put("empty", np.ones((0, 2)))
            tx.put("../50%", np.arange(3))
            tx.put("/tmp//odd", np.arange(4))
    paths = export_data(tmp_path / "g.fdb", tmp_path / "out")
    assert sorted(paths) == sorted(path.resolve() for path in (tmp_path / "out").rglob("*.npy"))
    assert np.array_equal(np.load(tmp_path / "out/graph/edge_index.npy"), sample["graph"])
    assert np.array_equal(np.load(tmp_path / "out/y.npy"), sample["y"])
    assert np.load(tmp_path / "out/x.npy").tobytes() == sample["x"].astype(ml_dtypes.bfloat16).tobytes()

    original = contents(tmp_path / "g.fdb")
    again = load(tmp_path / "out")
    again.holds(original)
    assert again.num_nodes == original.num_nodes


def test_export_of_some_names_and_over_old_files(load, sample, tmp_path):
    db = load(sample).path
    out = tmp_path / "out"
    assert export_data(db, out, ["y"]) == [out / "y.npy"]
    with pytest.raises(fdb.InvalidInputError, match=r"y\.npy exists; pass `replace=True`"):
        export_data(db, out)
    with pytest.raises(fdb.NotFoundError, match="'z'"):
        export_data(db, out, ["x", "z"])
    assert sorted(path.name for path in out.iterdir()) == ["_schema.json", "y.npy"]
    assert len(export_data(db, out, replace=True)) == 7
    export_data(db, tmp_path / "one", ["graph"])
    load(tmp_path / "one").holds({"graph": sample["graph"]})


PEAK_GROWTH = """
import re, sys
from featuredb.ingest import import_data, reading
peak_mib = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak_mib()
import_data(sys.argv[1], sys.argv[2])
print(peak_mib() - before)
"""


def test_a_compressed_npz_is_streamed(tmp_path):
    np.savez_compressed(tmp_path / "g.npz", x=np.broadcast_to(np.float32(1), (100_000, 1024)))  # 390 MiB
    command = [sys.executable, "-c", PEAK_GROWTH, tmp_path / "g.npz", tmp_path / "g.fdb"]
    assert int(subprocess.run(command, check=True, capture_output=True).stdout) < 130
    assert fdb.open(tmp_path / "g.fdb")["x"][99_999].tolist() == [1] * 1024


def test_what_is_added_must_fit_what_stays(load, save, sample):
    db = load(sample).path
    with pytest.raises(fdb.InvalidInputError, match="99 rows for 100 edges"):
        import_data({"edge_features": np.zeros((99, 2))}, db)
    with pytest.raises(fdb.InvalidInputError, match="29 rows, but there are 30 nodes"):
        import_data(sample["x"][:29], db, replace=True)
    save("b/edges.csv", "0,1\n")
    metadata = save("b/metadata.yaml", "graph: {nodes: [{num: 2}], edges: [{format: csv, path: edges.csv}]}")
    with pytest.raises(fdb.InvalidInputError, match=r"has 2 nodes, but x in .* has 30"):
        import_data(metadata.parent, db, replace=True)
    load({"edge_features": np.ones((100, 2))}, db).holds({**sample, "graph/edge_attr": np.ones((100, 2))})


def test_a_failure_never_removes_a_store_that_was_there(contents, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fdb.open("~/empty.fdb", mode="a").close()
    with pytest.raises(fdb.NotFoundError):
        import_data(tmp_path / "absent", "~/empty.fdb")
    contents(tmp_path / "empty.fdb").holds({})


def test_a_lone_file_is_told_by_name_and_shape(load, refused, save, sample):
    load(save("test.npy", sample["x"])).holds({"x": sample["x"]})
    load(save("test.csv", "0,1\n1,2\n")).holds({"graph": [[0, 1], [1, 2]]})
    load(save("my_labels.npy", sample["y"])).holds({"y": sample["y"]})
    load(save("my_edges.npy", sample["graph"])).holds({"graph": sample["graph"]})
    refused(save("pairs.npy", sample["graph"]), "could hold edges or features")


@pytest.mark.parametrize("progress", [True, False])
def test_progress_rules_every_bar_of_an_import(tmp_path, monkeypatch, progress):
    labels = []

    def bar(items, desc, **options):
        labels.append(desc)
        return tqdm(items, disable=True)

    monkeypatch.setattr("tqdm.tqdm", bar)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: not progress)
    source = {"features": np.ones((3, 2), np.float32), "edges": np.array([[0, 1, 2], [1, 2, 0]])}
    import_data(source, tmp_path / "g.fdb", progress=progress)
    assert set(labels) == ({"sorting graph", "writing graph", "writing x"} if progress else set())


def test_times_and_weights_are_indexed(load, sample):
    def index_of(store):
        index = fdb.open(store.path).info()["graphs"]["graph"]["index"]
        return index and (index["time"], index["weight"], index["current"])

    assert index_of(load(sample)) is None
    assert index_of(load(sample | {"time": np.arange(30)})) == ("time", None, True)
    both = sample | {"graph/time": np.arange(100), "graph/weight": np.ones(100)}
    assert index_of(load(both)) == ("graph/time", "graph/weight", True)
    signed = load(both | {"graph/weight": -np.ones(100)})
    assert index_of(signed) == ("graph/time", None, True) and "'graph/weight' is -1.0" in signed.notes
