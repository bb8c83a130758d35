"""Whatever is exported imports again, with its meaning."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import featuredb as fdb
from featuredb.ingest import export_data


@pytest.fixture
def odd_store(tmp_path):
    """With all that the usual names would get wrong."""
    with fdb.open(tmp_path / "odd.fdb", "a") as db:
        with db.write() as tx:
            tx.put("zebra/x", np.ones((4, 2), np.float16))
            tx.put("zebra/y", np.float32([[1], [-1], [1], [-1]]))
            tx.put("zebra/train_mask", np.array([True, True, False, False]))
            tx.put("zebra/test_mask", np.array([False, True, True, False]))
            tx.put("zebra/feat", np.arange(24, dtype=np.int16).reshape(4, 2, 3))
        with db.write() as tx:
            tx.put("ant/x", np.ones((3, 1)))
            tx.put_graph("herds", np.array([[0, 1, 3], [1, 2, 0]]), num_nodes=(4, 3))
            tx.declare("herds", ends=("zebra", "ant"))
            tx.put("seen", [5, 6, 7], of="herds")
            tx.declare("seen", time="s")
            tx.put("pairs", [[0, 1, 2], [2, 1, 0]], of="nothing")
            tx.declare("pairs", ids_of=("zebra", "ant"))
            tx.put("lagging", [1.5, 2.5], of="zebra")
            tx.put("mystery", [1, 2, 3, 4, 5])
        with db.write() as tx:
            tx.put("emb", np.ones((3, 2)), of="ant")
            tx.declare("emb", derived_from=["ant/x", "herds"])
            tx.put("old", np.ones((3, 2)), of="ant")
            tx.declare("old", derived_from=["lagging"])
        with db.write() as tx:
            tx.update("lagging", [0], [9.0])
    return tmp_path / "odd.fdb"


def described(path):
    schema = fdb.open(path).schema
    return list(schema.node_types.items()), list(schema.edge_types.items()), dict(schema.graphs), dict(schema.tables)


def test_a_folder_brings_the_schema_back(load, contents, odd_store, tmp_path):
    export_data(odd_store, tmp_path / "out")
    again = load(tmp_path / "out")
    again.holds(contents(odd_store))
    assert described(again.path) == described(odd_store)
    tables = fdb.open(again.path).schema.tables
    assert not tables["emb"].outdated_by and list(tables["old"].outdated_by) == ["lagging"]


def test_exports_to_one_folder_add_up(load, odd_store, tmp_path):
    export_data(odd_store, tmp_path / "out", ["herds", "seen"])
    export_data(odd_store, tmp_path / "out", ["zebra/y"])
    schema = fdb.open(load(tmp_path / "out").path).schema
    assert (schema.tables["seen"].unit, schema.tables["zebra/y"].of) == ("s", "zebra")


def test_a_graph_stays_undirected_and_is_appended_to_by_its_headings(load, save, tmp_path):
    store = load(save("a.csv", "p,q,sum\na,b,1\n"), undirected=True, columns={"src": "q", "dst": "p", "weight": "sum"})
    export_data(store.path, tmp_path / "out")
    again = load(save("b.csv", "sum,p,q\n2,c,a\n"), load(tmp_path / "out").path, append=True)
    assert again.edges()[2:] == [("a", "c"), ("c", "a")] and again["graph/weight"].tolist() == [1, 1, 2, 2]


def test_parquet_keeps_tables_apart_in_their_shapes(load, contents, odd_store, tmp_path):
    names = ["zebra/x", "zebra/y", "zebra/feat", "zebra/train_mask", "zebra/test_mask"]
    export_data(odd_store, tmp_path / "z.parquet", names)
    load(tmp_path / "z.parquet").holds({name: contents(odd_store)[name] for name in names})


@pytest.mark.parametrize("codec", ["int8", "int4", "float16", "bfloat16", "sparse"])
@pytest.mark.parametrize("target", ["out", "out.parquet"])
def test_a_codec_comes_back_with_the_same_values(load, contents, tmp_path, codec, target):
    x = np.random.default_rng(0).normal(size=(50, 5)).astype(np.float32)
    path = tmp_path / "g.fdb"
    with fdb.open(path, "a") as db, db.write() as tx:
        tx.put("x", x, codec)
        tx.append("x", x.max(axis=0, keepdims=True) * 1.1)  # so that a grid fitted anew would be another
    export_data(path, tmp_path / target)
    again = load(tmp_path / target)
    again.holds(contents(path))
    before, after = (fdb.open(store).info()["tables"]["x"] for store in (path, again.path))
    assert (after["codec"], after["max_error"]) == (codec, before["max_error"]) and "changed" not in again.notes
    assert fdb.open(again.path).verify() == []
    assert fdb.open(load(tmp_path / target, dtype="float64").path).info()["tables"]["x"]["codec"] is None


@pytest.mark.parametrize("index", [{}, {"time": "graph/seen"}, {"weight": "graph/seen", "time": "graph/time"}])
@pytest.mark.parametrize("target", ["out", "out.parquet"])
def test_an_index_comes_back(load, tmp_path, index, target):
    path = tmp_path / "g.fdb"
    with fdb.open(path, "a") as db, db.write() as tx:
        tx.put_graph("graph", [[0, 5, 2], [2, 0, 5]], num_nodes=8)
        for leaf in ("time", "weight", "seen"):
            tx.put(f"graph/{leaf}", [3, 1, 2])
        tx.index_graph("graph", **index)
    export_data(path, tmp_path / target, ["graph"] if "." in target else None)
    again = load(tmp_path / target)
    assert again["graph"].tolist() == [[0, 5, 2], [2, 0, 5]]
    assert fdb.open(again.path).info()["graphs"] == fdb.open(path).info()["graphs"]


@pytest.mark.parametrize("ids", [["m", "t", "zz", "a", "k"], [50, 70, 90, 10, 60], [0, 1, 2, 3, 4]], ids=str)
def test_parquet_keeps_the_numbers_of_nodes_and_names(load, refused, contents, tmp_path, tiny_chunks, ids):
    def day(nodes, labels, relation):
        features = pd.DataFrame({"id": nodes, "a": np.arange(len(nodes)) + 0.5, "label": labels, "split": "train"})
        return {"features": features, "edges": pd.DataFrame({"src": nodes, "dst": ids[0], "relation": relation})}

    path = load(day(ids[:3], ["q", "z", "r"], "sees"), dtype="bfloat16").path
    load(day(ids[3:], ["b", None], "asks"), path, append=True)
    with fdb.open(path, "a") as db, db.write() as tx:
        tx.append("x", db["x"][:1])  # a node without an id
        tx.append("y", [0])
        tx.add_edges("graph", [[5], [2]], num_nodes=6)
        tx.append("graph/edge_type", [1])
    for erased in ([], [1]):
        with fdb.open(path, "a") as db, db.write() as tx:
            tx.erase_nodes(np.array(erased, int))
        (nodes,) = export_data(path, tmp_path / "nodes.parquet", replace=True)
        (edges,) = export_data(path, tmp_path / "edges.parquet", ["graph"], replace=True)
        export_data(path, tmp_path / f"all{len(erased)}")
        again = load(edges, load(nodes).path)
        expected = load(tmp_path / f"all{len(erased)}")
        expected.pop("graph/e_id", None)
        again.holds(expected)
        assert fdb.open(again.path).schema.erased().tolist() == erased
    if ids[0]:
        refused(edges, "import the nodes' export first")


def test_parquet_keeps_names_and_ends_that_were_declared(load, contents, odd_store, tmp_path):
    with fdb.open(odd_store, "a") as db, db.write() as tx:
        tx.put_graph("loose", [[0, 6], [1, 1]], num_nodes=(8, 2))
    before = fdb.open(odd_store).schema
    for names in (["herds", "seen"], ["loose"], ["emb"]):
        again = load(*export_data(odd_store, tmp_path / "o.parquet", names, replace=True))
        again.holds({name: contents(odd_store)[name] for name in names})
        for name, graph in fdb.open(again.path).schema.graphs.items():
            assert (graph, again.num_nodes[name]) == (before.graphs[name], contents(odd_store).num_nodes[name])


def test_a_damaged_schema_is_named(refused, odd_store, tmp_path):
    export_data(odd_store, tmp_path / "out")
    (tmp_path / "out/_schema.json").write_text('{"tables": 5}')
    refused(tmp_path / "out", "_schema.json is a damaged schema")


PEAK_GROWTH = """
import re, sys
from featuredb.ingest import export_data
from featuredb.ingest.base import regroup
regroup.BUCKET_BYTES = 4 << 20
peak_mib = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak_mib()
export_data(sys.argv[1], sys.argv[2])
print(peak_mib() - before)
"""


def test_a_hub_is_exported_in_pieces(tmp_path):
    edges = np.stack([np.arange(6_000_000) % 1000, np.zeros(6_000_000, int)])
    with fdb.open(tmp_path / "g.fdb", "a") as db, db.write() as tx:
        tx.put_graph("graph", edges)
    command = [sys.executable, "-c", PEAK_GROWTH, tmp_path / "g.fdb", tmp_path / "out"]
    assert int(subprocess.run(command, check=True, capture_output=True).stdout) < 130
    assert np.array_equal(np.load(tmp_path / "out/graph/edge_index.npy"), edges)


def test_a_lagging_table_is_null(tmp_path, load):
    with fdb.open(tmp_path / "g.fdb", "a") as db:
        with db.write() as tx:
            tx.put("x", np.ones((2, 1)))
            tx.put("emb", np.array([[1, 2], [3, 4]]))
            tx.put("y", np.array([5, 6]))
        with db.write() as tx:
            tx.append("x", np.ones((1, 1)))
        export_data(db, tmp_path / "o.parquet")
    table = pq.read_table(tmp_path / "o.parquet").to_pydict()
    assert table == {"id": [0, 1, 2], "x": [[1]] * 3, "emb": [[1, 2], [3, 4], None], "y": [5, 6, None]}
    store = load(tmp_path / "o.parquet")
    assert list(store) == ["x"] and "skipped emb, y" in store.notes
