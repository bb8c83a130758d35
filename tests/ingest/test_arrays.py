import bz2
import gzip
import json
import pickle
import shutil
import zipfile

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import scipy.sparse
import torch

import featuredb as fdb

pytestmark = pytest.mark.usefixtures("tiny_chunks")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2", "?"])
@pytest.mark.parametrize("shape", [(41,), (41, 5), (41, 3, 4), (1, 5), (0, 5)])
def test_npy_in_any_order_and_endianness(load, save, shape, dtype, order):
    array = np.asarray(np.random.default_rng(0).integers(0, 99, shape), dtype, order=order)
    load(save("a.npy", array)).holds({"x": array.astype(array.dtype.newbyteorder("="))})


def test_formats_are_told_by_content_not_by_name(load, save, sample):
    packed = gzip.compress(save("a.npy", np.asfortranarray(sample["x"])).read_bytes())
    load(save("a.csv", packed)).holds({"x": sample["x"]})


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", ["<i8", ">u4", "<f8"])
def test_edges_in_either_orientation(load, save, sample, dtype, transposed, order):
    edges = np.asarray(sample["graph"].T if transposed else sample["graph"], dtype, order=order)
    load({"edges": save("e.npy", edges)}).holds({"graph": sample["graph"]})


def test_two_edges_are_read_as_pyg_lays_them_out(load, save):
    store = load({"edges": save("e.npy", np.array([[0, 1], [2, 3]]))})
    store.holds({"graph": [[0, 1], [2, 3]]})
    assert "first row" in store.notes
    load({"src": [0, 1], "dst": [2, 3]}).holds({"graph": [[0, 1], [2, 3]]})


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz_with_the_usual_names(load, tmp_path, sample, write):
    weights = np.linspace(0, 1, 100)
    masks = {f"{name}_mask": np.isin(np.arange(30), sample[f"{name}_idx"]) for name in ("train", "test")}
    arrays = {"feats": sample["x"], "Labels": sample["y"], "edges": sample["graph"], "idx_valid": sample["val_idx"]}
    write(tmp_path / "g.npz", **arrays, **masks, edge_weight=weights, year=np.arange(30), names=np.array([{}, {}]))
    store = load(tmp_path / "g.npz")
    store.holds({**sample, "graph/weight": weights, "year": np.arange(30)})
    assert "skipped" in store.notes and "names" in store.notes


def test_other_names_are_mapped_on_request(load, refused, tmp_path, sample):
    np.savez(tmp_path / "g.npz", emb=sample["x"], cites=sample["graph"])
    load(tmp_path / "g.npz", keys={"x": "emb", "graph": "cites"}).holds({name: sample[name] for name in ("x", "graph")})
    assert "--key" in load(tmp_path / "g.npz").notes
    refused(tmp_path / "g.npz", "no array 'embs'; it has cites, emb", keys={"x": "embs"})
    np.savez(tmp_path / "two.npz", feat=sample["x"], attr=sample["x"])
    refused(tmp_path / "two.npz", "attr and feat could each be x")


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_scipy_matrices(load, tmp_path, layout):
    features = scipy.sparse.random(40, 9, 0.2, layout, np.float32, 0)
    adjacency = scipy.sparse.random(40, 40, 0.05, layout, np.float32, 1)
    scipy.sparse.save_npz(tmp_path / "f.npz", features)
    scipy.sparse.save_npz(tmp_path / "a.npz", adjacency)
    coo = adjacency.tocoo()
    expected = {"x": features.toarray(), "graph": [coo.row, coo.col], "graph/weight": coo.data}
    load({"features": tmp_path / "f.npz", "edges": tmp_path / "a.npz"}).holds(expected)
    load({"features": features, "edges": adjacency}).holds(expected)


@pytest.mark.parametrize(
    ("indptr", "indices", "message"),
    [
        ([0, 2, 1], [0, 1], "offset 1 does not rise"),
        ([1, 1, 2], [0, 1], "offset 1 does not rise"),
        ([0, 1, 1], [0, 1], "ends at 1"),
        ([0, 2], [0, 1], "2 offsets"),
        ([0, 1, 2], [0, 3], "index 3 is outside"),
        ([0, 1, 2], [0, -1], "index -1 is outside"),
    ],
)
def test_inconsistent_csr_parts(refused, tmp_path, indptr, indices, message):
    np.savez(tmp_path / "g.npz", attr_data=[1.0, 2.0], attr_indptr=indptr, attr_indices=indices, attr_shape=[2, 3])
    refused(tmp_path / "g.npz", message)


def test_raw_rows_need_dtype_and_width(load, refused, save, sample):
    raw = save("x.npy", sample["x"].tobytes())
    refused(raw, "x.npy has no header.*--dtype and --dim")
    refused(raw, "--dtype and --dim", dtype="float32")
    refused(raw, "600 bytes, not a multiple of the 28", dtype="float32", dim=7)
    load(raw, dtype="float32", dim=5).holds({"x": sample["x"]})


@pytest.mark.parametrize("attach", [False, True])
def test_a_real_npy_given_as_raw_is_not_shifted(load, refused, save, attach):
    array = np.arange(96, dtype=np.float32).reshape(3, 32)  # its header is exactly one row long
    path = save("x.bin", array)
    load(path, dtype="float32", dim=32, attach=attach).holds({"x": array})
    refused(path, r"shape \(3, 32\), but --dim is 16", dtype="float32", dim=16, attach=attach)


def test_attach_uses_the_file_in_place(load, save, sample, tmp_path):
    safetensors.torch.save_file({"x": torch.from_numpy(sample["x"])}, tmp_path / "x.safetensors")
    for path, options in [
        (save("x.npy", sample["x"]), {}),
        (save("x.bin", sample["x"].tobytes()), {"dtype": "float32", "dim": 5}),
        (tmp_path / "x.safetensors", {}),
    ]:
        store = load(path, attach=True, **options)
        store.holds({"x": sample["x"]})
        assert fdb.open(store.path).info()["tables"]["x"]["attached"]


def test_attach_refuses_what_needs_rewriting(refused, save, sample):
    refused(save("f.npy", np.asfortranarray(sample["x"])), "cannot attach", attach=True)
    refused(save("b.npy", sample["x"].astype(">f4")), "cannot attach", attach=True)
    refused(save("c.npy", sample["x"]), "cannot attach", attach=True, dtype="float16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_features_convert_on_the_way_in(load, sample, dtype):
    rounded = torch.from_numpy(sample["x"]).to(getattr(torch, dtype)).float().numpy()
    store = load({"features": sample["x"], "labels": sample["x"][:, 0]}, dtype=dtype, allow_leaks=True)
    store.holds({"x": rounded.astype(dtype), "y": sample["x"][:, 0]})


def test_conversion_never_overflows_or_truncates(refused, sample):
    sample["x"][17, 2] = 70000
    refused(sample["x"], "row 17: the value 70000.0 does not fit float16", dtype="float16")
    refused(sample["x"], "row 0: .* does not fit int32", dtype="int32")
    refused(sample["x"], "'text' is not a table's dtype", dtype="text")


@pytest.mark.parametrize("kind", ["safetensors", "zip", "legacy"])
def test_tensor_files(load, tmp_path, sample, kind):
    tensors = {name.replace("graph", "edge_index"): torch.from_numpy(array) for name, array in sample.items()}
    tensors["x"] = tensors["x"].bfloat16()
    if kind == "safetensors":
        safetensors.torch.save_file(tensors, tmp_path / "g", metadata={"about": "a graph"})
    else:
        torch.save(tensors, tmp_path / "g", _use_new_zipfile_serialization=kind == "zip")
    load(tmp_path / "g").holds({**sample, "x": sample["x"].astype(ml_dtypes.bfloat16)})


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_file_runs_code(refused, save, tmp_path):
    trap = Touch(tmp_path / "ran")
    torch.save({"x": trap}, tmp_path / "g.pt")
    refused(tmp_path / "g.pt", "could run code")
    refused(save("g.pkl", pickle.dumps(trap)), "could run code")
    refused(save("x.npy", np.array([trap])), "holds object")
    for part in ("allx", "tx", "y", "ally", "ty", "graph", "test.index"):
        save(f"planetoid/ind.g.{part}", pickle.dumps(trap))
    refused(tmp_path / "planetoid", r"asks for _?io.open, which is not allowed")
    save("graphbolt/metadata.yaml", f"graph: !!python/object/apply:open ['{trap.path}', w]")
    refused(tmp_path / "graphbolt", "not GraphBolt's metadata")
    assert not trap.path.exists()


def test_parquet(load, tmp_path, sample):
    order = np.random.default_rng(0).permutation(30)
    names = np.array([f"n{node:02}" for node in range(30)])
    edges = {"Target": names[sample["graph"][1]], "Source": pa.array(names[sample["graph"][0]]).dictionary_encode()}
    pq.write_table(pa.table(edges), tmp_path / "e")
    vectors = pa.FixedSizeListArray.from_arrays(sample["x"][order].ravel(), 5)
    nodes = {"embedding": vectors, "id": names[order], "label": sample["y"][order]}
    pq.write_table(pa.table(nodes), tmp_path / "n", row_group_size=7)
    store = load({"edges": tmp_path / "e", "features": tmp_path / "n"})
    store.holds({name: sample[name] for name in ("x", "y", "graph")}, only=False)

    pq.write_table(pa.table({f"f{i}": column.astype(float) for i, column in enumerate(sample["x"].T)}), tmp_path / "x")
    load(tmp_path / "x").holds({"x": sample["x"].astype(float)})


def test_parquet_with_ragged_or_missing_values(refused, tmp_path):
    pq.write_table(pa.table({"f": [[1.0, 2.0], [3.0]]}), tmp_path / "ragged")
    refused(tmp_path / "ragged", "row 1: .* the first row has 2 values")
    pq.write_table(pa.table({"src": [1, 2], "dst": [0, None]}), tmp_path / "null")
    refused(tmp_path / "null", r"row 1: column 2 \(dst\) holds nothing")


@pytest.mark.parametrize("kind", ["folder", "zip", "gztar"])
def test_a_folder_of_files_or_its_archive(load, save, tmp_path, sample, kind):
    save("in/g/git_features.npy", sample["x"])
    save("in/g/git_edges.csv", "".join(f"{a},{b}\n" for a, b in sample["graph"].T))
    save("in/g/train.txt", "".join(f"{node}\n" for node in sample["train_idx"]))
    save("in/g/README.txt", "About this graph")
    save("in/__MACOSX/g/._features.npy", b"\0")
    source = tmp_path / "in" if kind == "folder" else shutil.make_archive(tmp_path / "g", kind, tmp_path / "in")
    load(source).holds({name: sample[name] for name in ("x", "graph", "train_idx")})


@pytest.mark.parametrize("kind", ["npy", "npz", "safetensors", "pt", "parquet", "csv.gz", "tar.gz"])
@pytest.mark.parametrize("kept", [0.05, 0.5, 0.97])
def test_a_truncated_download(refused, save, tmp_path, kind, kept):
    x = np.random.default_rng(0).normal(size=(200, 4))
    path = tmp_path / f"x.{kind}"
    {
        "npy": lambda: np.save(path, x),
        "npz": lambda: np.savez_compressed(path, x=x),
        "safetensors": lambda: safetensors.torch.save_file({"x": torch.from_numpy(x)}, path),
        "pt": lambda: torch.save(torch.from_numpy(x), path),
        "parquet": lambda: pq.write_table(pa.table({"x": list(x)}), path),
        "csv.gz": lambda: np.savetxt(path, x),
        "tar.gz": lambda: shutil.make_archive(tmp_path / "x", "gztar", save("in/x.npy", x).parent),
    }[kind]()
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    refused(path, f"x.{kind}.* truncated")


def test_a_flipped_bit_in_an_archive(refused, tmp_path):
    np.savez(tmp_path / "g.npz", x=np.zeros((9000, 4)))
    data = bytearray((tmp_path / "g.npz").read_bytes())
    data[200_000] ^= 1
    (tmp_path / "g.npz").write_bytes(data)
    refused(tmp_path / "g.npz", "x.npy is truncated or damaged")


def test_damaged_bzip2_data(refused, save):
    packed = bz2.compress(b"0,1\n1,2\n")
    refused(save("e.csv.bz2", packed[:10] + bytes(4) + packed[14:]), "e.csv.bz2 is truncated or damaged")


def test_limits_on_headers(refused, save):
    refused(save("a.npy", b"\x93NUMPY\x02\x00" + (1 << 31).to_bytes(4, "little") + b"{"), "limit of 65,536")
    refused(save("a.safetensors", (1 << 32).to_bytes(8, "little") + b'{"x":'), "limit of 16,777,216")
    header = json.dumps({"x": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 8]}}).encode()
    refused(save("b.safetensors", len(header).to_bytes(8, "little") + header + bytes(16)), "do not fit shape")


def test_limit_on_expansion(refused, tmp_path, monkeypatch):
    monkeypatch.setattr("featuredb.ingest.base.limits.EXPANSION_FLOOR_BYTES", 1 << 20)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("edges.csv", bytes(4 << 20))
    refused(tmp_path / "bomb.zip", "expands to over 1,100 times")


def test_a_matrix_larger_than_the_disk_is_refused_at_once(refused, tmp_path):
    np.savez(tmp_path / "g.npz", x_data=[1.0], x_row=[0], x_col=[0], x_shape=[10**9, 10**6])
    refused(tmp_path / "g.npz", "needs 7.1 PiB on disk", fdb.StorageError)
    np.savez(tmp_path / "g.npz", x_data=[1.0], x_row=[0], x_col=[0], x_shape=[3, 10**9])
    refused(tmp_path / "g.npz", "a row of 8,000,000,000 bytes is over the limit")
