import gzip
import zipfile

import numpy as np
import pytest
import scipy.sparse
from torch_geometric.io import read_planetoid_data

import featuredb as fdb
from featuredb.ingest import IdMap, import_data

SPLITS = ("train_idx", "val_idx", "test_idx")


@pytest.mark.parametrize(
    ("name", "shape", "edge_count", "class_count", "train_count"),
    [("pubmed", (19_717, 500), 44_324, 3, 18_217), ("cora", (2_708, 1_433), 5_278, 7, 1_208)],
)
@pytest.mark.filterwarnings("ignore")
def test_planetoid_equals_pygs(load, real_data, name, shape, edge_count, class_count, train_count):
    store = load(real_data / name)
    data = read_planetoid_data(real_data / name, name)
    store.holds({"x": data.x.numpy(), "y": data.y.numpy(), "graph": data.edge_index.numpy()}, only=False)
    store.holds({"val_idx": np.flatnonzero(data.val_mask), "test_idx": np.flatnonzero(data.test_mask)}, only=False)
    assert (store["x"].shape, store["graph"].shape[1], store["y"].max() + 1) == (shape, 2 * edge_count, class_count)
    assert [len(store[split]) for split in SPLITS] == [train_count, 500, 1000]
    assert sorted(np.concatenate([store[split] for split in SPLITS])) == list(range(shape[0]))


def test_ppi(load, real_data):
    store = load(real_data / "ppi", undirected=True)
    store.holds(
        {key.replace("edge_index", "graph"): value for key, value in np.load(real_data / "ppi/ppi.npz").items()}
    )
    assert (store["x"].shape, store["y"].shape[1], store["graph"].shape[1]) == ((55_394, 50), 121, 2 * 773_408)


def test_coauthor_physics(real_data, tmp_path):
    imported = import_data(real_data / "coauthor-physics", tmp_path / "g.fdb", dtype="float16")
    assert imported.tables == ["x", "y"]
    db = fdb.open(tmp_path / "g.fdb")
    parts = np.load(real_data / "coauthor-physics/ms_academic_phy.npz")
    x = scipy.sparse.csr_matrix((parts["attr_data"], parts["attr_indices"], parts["attr_indptr"]), parts["attr_shape"])
    ids = np.arange(34_492, 0, -97)
    assert np.array_equal(db["x"][ids], x[ids].toarray())
    assert np.array_equal(db["y"][0:34_493], parts["labels"]) and parts["labels"].max() == 4
    assert (db["x"].shape, db.graph("graph").num_edges) == ((34_493, 8_415), 2 * 247_962)


def test_an_edge_list_with_gaps(load, real_data):
    store = load(real_data / "com-dblp")
    assert (store.num_nodes["graph"], store["graph"].shape[1]) == (317_080, 1_049_866)
    written = np.array(gzip.decompress((real_data / "com-dblp/dblp.csv.gz").read_bytes()).split(), np.int64)
    assert np.array_equal(IdMap(fdb.open(store.path)).to_ids(store["graph"].T).ravel(), written)


def test_hgb_dblp(load, real_data):
    store = load(real_data / "hgb/DBLP.zip")
    assert sum(store[name].shape[1] for name in store.num_nodes) == 239_566
    assert store.num_nodes["author/to/paper"] == (4_057, 14_328)
    assert store.num_nodes["paper/to/term"][1] + store.num_nodes["paper/to/venue"][1] == 26_128 - 4_057 - 14_328
    assert [store[f"{name}/x"].shape[1] for name in ("author", "paper", "term")] == [334, 4_231, 50]
    assert (len(store["author/train_idx"]), len(store["author/test_idx"])) == (1_217, 1_420)
    with zipfile.ZipFile(real_data / "hgb/DBLP.zip") as archive:
        last_term = archive.read("DBLP/node.dat").splitlines()[-21].split(b"\t")[3]
        lines = [line for name in ("label.dat", "label.dat.test") for line in archive.read(f"DBLP/{name}").splitlines()]
    labels = [line.split(b"\t") for line in lines]
    labelled = [*store["author/train_idx"], *store["author/test_idx"]]
    assert np.array_equal(store["term/x"][-1], np.array(last_term.split(b","), float).astype(np.float32))
    assert {node: store["author/y"][node] for node in labelled} == {int(c[0]): int(c[3]) for c in labels}


def test_a_folder_of_archives_names_them(refused, real_data):
    refused(real_data / "hgb", "DBLP.zip, IMDB.zip")


def test_a_partial_ogb_folder_names_what_it_lacks(refused, real_data):
    refused(real_data / "ogbn-arxiv-partial", "lacks raw/edge.csv.gz, and raw/node-feat.csv.gz")
