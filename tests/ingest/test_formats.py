"""Formats beside CSV and NumPy's, and the limits on what a file may ask for."""

import resource

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import torch
from torch_geometric.data import Data, HeteroData

import featuredb as fdb
from featuredb.ingest import IdMap, export_data


def as_matrix(store, name="graph"):
    return scipy.sparse.coo_matrix((store[f"{name}/weight"], store[name])).toarray()


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
def test_matrix_market(load, refused, save, tmp_path, symmetry):
    matrix = np.array([[0, 2.5, 0], [2.5, 1, 4], [0, 4, 0]])
    path = tmp_path / "g.mtx"
    scipy.io.mmwrite(path, scipy.sparse.coo_matrix(matrix), symmetry=symmetry)
    assert np.array_equal(as_matrix(load(path)), matrix)
    refused(save("cut.mtx", path.read_text().rsplit("\n", 2)[0] + "\n"), "truncated or damaged")
    refused(save("big.mtx", "%%MatrixMarket matrix coordinate real general\n9 9 9999999999\n"), "declares")
    refused(save("big.mtx", "%%MatrixMarket matrix array real general\n99999 99999\n"), "declares")


def test_matlab(load, refused, save, tmp_path, sample):
    matrix = scipy.sparse.csc_matrix((np.arange(1.0, 101), sample["graph"]), (30, 30))
    path = tmp_path / "g.mat"
    scipy.io.savemat(path, {"network": matrix, "Attributes": sample["x"], "gnd": sample["y"]})
    store = load(path)
    store.holds({"x": sample["x"], "y": sample["y"]}, only=False)
    assert np.array_equal(as_matrix(store), matrix.toarray())
    refused(save("cut.mat", path.read_bytes()[:900]), "truncated or damaged")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.graphml", '<?xml version="1.0"?>\n<graphml xmlns="x">\n</graphml>\n', "GraphML.*read_graphml"),
        ("g.gml", 'Creator "x"\ngraph [\n  node [\n    id 0\n  ]\n]\n', "GML.*read_gml"),
        ("g.net", "*Vertices 2\n1 a\n2 b\n*Edges\n1 2\n", "Pajek.*read_pajek"),
        ("g.adjlist", "1 2 3 4\n2 3 4\n", "adjacency list.*read_adjlist"),
        ("features.json", '{"0": [1, 4], "1": [0]}', "JSON.*read_json"),
    ],
)
def test_other_formats_are_named(refused, save, name, text, message):
    refused(save(name, text), message)


def test_text_as_other_tools_write_it(load, save):
    store = load(save("g.edgelist", "0 1 {'weight': 2.5}\n1 2 {'weight': 4}\n"))
    store.holds({"graph": [[0, 1], [1, 2]], "graph/weight": [2.5, 4]})
    store = load(
        {"edges": save("ratings.dat", "1::11::5::978300760\n1::66::3::978302109\n2::11::4::978302110\n")},
        node_types="user,film",
    )
    assert store.edges("user/to/film") == [(1, 11), (1, 66), (2, 11)]
    load({"features": save("v.emb", "2 2\n1 0.5 1.5\n0 2.5 3.5\n")}).holds({"x": [[2.5, 3.5], [0.5, 1.5]]})


def test_pyg_attributes_go_where_pyg_puts_them(load):
    data = Data(x=torch.ones(4, 2), edge_index=torch.tensor([[0, 1, 2], [1, 2, 3]]), time=torch.tensor([5, 6, 7]))
    assert data.is_edge_attr("time") and load(data)["graph/time"].tolist() == [5, 6, 7]


def test_pyg_link_splits_and_names(load):
    data = HeteroData(u={"num_nodes": 3}, m={"num_nodes": 3})
    edges = data["u", "r", "m"]
    edges.edge_index = torch.tensor([[0, 1, 2], [1, 2, 0]])
    edges.train_mask = torch.tensor([True, False, True])
    edges.edge_label_index = torch.tensor([[0], [2]])
    edges.edge_label = torch.ones(1)
    store = load(data)
    assert store["u/r/m/train_mask"].tolist() == [True, False, True] and store["u/r/m/edge_label"].tolist() == [1]
    data["u", "/shop/sells", "m"].edge_index = edges.edge_index
    assert load(data).num_nodes.keys() == {"u/r/m", "u/_shop_sells/m"}


def test_exported_bfloat16_can_be_attached(load, tmp_path, sample):
    export_data(load({"features": sample["x"]}, dtype="bfloat16").path, tmp_path / "out")
    load(tmp_path / "out/x.npy", attach=True).holds({"x": sample["x"].astype(ml_dtypes.bfloat16)})


@pytest.mark.parametrize("width", [199, 200, 1000])
def test_wide_tables(load, refused, save, width):
    x = np.random.default_rng(0).integers(0, 99, (9, width - 2)) / 4
    lines = [f'n{n},"a, b",' + ",".join(map(str, row)) for n, row in enumerate(x)]
    header = "id,bio," + ",".join(f"f{n}" for n in range(width - 2))
    assert np.array_equal(load(save("x.csv", "\n".join([header, *lines])))["x"], x)
    refused(
        save("x.csv", "\n".join([header, *lines[:3], lines[3] + ",1", lines[4].rpartition(",")[0], *lines[5:]])),
        "line 5",
    )


def test_a_row_has_a_limit(refused, tmp_path):
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_matrix(([1.0], ([0], [0])), (3, 10**9)))
    refused({"features": tmp_path / "x.npz"}, "over the limit")


def test_a_long_id_does_not_widen_the_others(load, save, monkeypatch, tmp_path):
    monkeypatch.setattr("featuredb.ingest.assemble.idtables.PADDING_BYTES", 0)
    names = [*(f"n{n}" for n in range(200)), "m" * 1000, "o" + "é" * 400]
    store = load({"edges": save("e.csv", "src,dst\n" + "".join(f"{name},n0\n" for name in names))})
    assert store["original_id"].shape == (202, 8) and store.edges() == [(name, "n0") for name in names]
    store = load(save("more.csv", f"src,dst\nn1x,{'a' * 50}\n"), store.path, append=True)
    ids = IdMap(fdb.open(store.path))
    names += ["n1x", "a" * 50]
    assert ids.to_ids(ids.to_rows(names)).tolist() == names
    export_data(store.path, tmp_path / "out")
    assert load(tmp_path / "out").edges() == store.edges()

    with fdb.open(store.path, mode="a") as db:
        with db.write() as tx:
            tx.erase_nodes(ids.to_rows(["m" * 1000]))
        del ids
        db.compact()
        db.gc()
        assert IdMap(db).to_ids(IdMap(db).to_rows(names[201:])).tolist() == names[201:]
    assert not any(b"m" * 100 in path.read_bytes() for path in store.path.rglob("*") if path.is_file())


def test_a_write_error_in_scratch_space(refused, save):
    path = save("edges.csv", "1,2\n" * 1_000_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        refused(path, "scratch.*File too large", fdb.StorageError)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_parquet_export_has_the_original_ids(load, save, tmp_path, tiny_chunks):
    nodes = save("n.csv", "id,a,b,label,split\ncy,5,6,q,test\nana,1,2,p,train\nbo,3,4,,train\n")
    edges = save("e.csv", "src,relation,dst,weight\ncy,likes,ana,1\nana,knows,bo,2\nana,likes,cy,3\n")
    store = load({"features": nodes, "edges": edges})
    out = tmp_path / "out.parquet"

    def exported(*names):
        assert export_data(store.path, out, names or None, replace=True) == [out]
        return pq.read_table(out).to_pydict()

    assert exported("y") == {"id": ["ana", "bo", "cy"], "y": [0, -1, 1], "class_name": ["p", None, "q"]}
    assert exported()["train_mask"] == [True, True, False]
    load({"features": out}).holds({name: store[name] for name in ("x", "y", "train_idx", "original_id")}, only=False)
    with fdb.open(store.path, mode="a") as db, db.write() as tx:
        tx.erase_nodes([1])
    assert exported("x") == {"id": ["ana", "cy"], "x": [[1, 2], [5, 6]]}
    expected = {"src": ["cy", "ana"], "dst": ["ana", "cy"], "weight": [1, 3], "relation_name": ["likes"] * 2}
    assert exported("graph") == {**expected, "edge_type": [1, 1]}
    with pytest.raises(fdb.InvalidInputError, match="one type of node or one graph"):
        exported("x", "graph")
    with pytest.raises(fdb.InvalidInputError, match="replace=True"):
        export_data(store.path, out, ["x"])
