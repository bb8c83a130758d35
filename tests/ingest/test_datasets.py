"""Each published layout, generated small. Where PyG has a loader for one, that loader is the reference."""

import gzip
import hashlib
import http.server
import io
import json
import pickle
import shutil
import threading
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
import yaml
from torch_geometric import datasets
from torch_geometric.data import Data, HeteroData
from torch_geometric.io import read_planetoid_data

import featuredb as fdb
from featuredb.ingest import IdMap
from featuredb.ingest.sources.download import DATASETS

SPLITS = ("train_idx", "val_idx", "test_idx")


def arrays_of(data, has_masks=False):
    """What a PyG object should look like in a store."""
    arrays = {}
    for store in data.stores:
        prefix = "/".join(store._key) if isinstance(store._key, tuple) else store._key
        for key, value in store.items():
            if key == "edge_index":
                arrays[prefix or "graph"] = value.numpy()
            elif isinstance(value, torch.Tensor):
                owner = prefix or ("graph" if key.startswith("edge_") else None)
                name = (f"{owner}/{key}" if owner else key).replace("edge_weight", "weight")
                if has_masks or "mask" not in key:
                    arrays[name] = value.numpy()
                if "mask" in key:
                    arrays[name.replace("_mask", "_idx")] = value.nonzero()[:, 0].numpy()
    return arrays


def adjacency(sample):
    return scipy.sparse.coo_matrix((np.ones(100), tuple(sample["graph"])), shape=(30, 30))


def write_planetoid(save, folder, name, protocol=2):
    rng = np.random.default_rng(0)
    x = scipy.sparse.random(540, 6, 0.5, "csr", np.float32, 0)
    y = np.eye(3, dtype=np.int32)[rng.integers(0, 3, 540)]
    test = rng.permutation([node for node in range(530, 542) if node not in (533, 538)])
    graph = defaultdict(list, {node: rng.integers(0, 542, 4).tolist() for node in range(542)})
    parts = {"x": x[:9], "y": y[:9], "allx": x[:530], "ally": y[:530], "tx": x[530:], "ty": y[530:], "graph": graph}
    for part, value in parts.items():
        save(f"{folder}/ind.{name}.{part}", pickle.dumps(value, protocol))
    return save(f"{folder}/ind.{name}.test.index", "".join(f"{node}\n" for node in test)).parent


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_planetoid_with_the_gaps_of_citeseer(load, save, protocol):
    folder = write_planetoid(save, "p", "citeseer", protocol)
    expected = arrays_of(read_planetoid_data(folder, "citeseer"))
    expected["y"][[533, 538]] = -1  # PyG gives these unlabelled nodes class 0
    load(folder, split="public").holds(expected)
    load(folder).holds({**expected, "train_idx": [*range(9), *range(509, 530)]})


def test_planetoid_faults(load, refused, save):
    folder = write_planetoid(save, "p", "a")
    write_planetoid(save, "p", "b")
    refused(folder, r"several datasets \(ind.a.\*, ind.b.\*\)")
    refused(folder / "ind.a.graph", "no split 'time'; it has full, public", split="time")
    save("p/ind.a.allx", (folder / "ind.a.allx").read_bytes()[:500])
    refused(folder / "ind.a.graph", "ind.a.allx is truncated")
    (folder / "ind.a.ty").unlink()
    refused(folder / "ind.a.graph", "lacks ind.a.ty")
    assert load(folder / "ind.b.graph")["x"].shape == (542, 6)


def test_dgl_reddit(load, tmp_path, sample):
    (tmp_path / "r/raw").mkdir(parents=True)
    roles = np.repeat([1, 2, 3], [18, 6, 6])
    np.savez(tmp_path / "r/raw/reddit_data.npz", feature=sample["x"], label=sample["y"], node_types=roles)
    scipy.sparse.save_npz(tmp_path / "r/raw/reddit_graph.npz", adjacency(sample).tocsr().tocoo())
    archive = shutil.make_archive(tmp_path / "reddit", "zip", tmp_path / "r/raw")
    load(archive).holds(arrays_of(datasets.Reddit(tmp_path / "r")[0]))


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_graphsaint(load, save, tmp_path, sample, is_multi_label):
    y = np.eye(4, dtype=int)[sample["y"]] if is_multi_label else sample["y"]
    save("s/raw/feats.npy", sample["x"])
    save("s/raw/class_map.json", json.dumps({node: y[node].tolist() for node in reversed(range(30))}))
    save(
        "s/raw/role.json", json.dumps({k: sample[n].tolist() for k, n in zip(("tr", "va", "te"), SPLITS, strict=True)})
    )
    scipy.sparse.save_npz(tmp_path / "s/raw/adj_full.npz", adjacency(sample).tocsr())
    expected = arrays_of(datasets.Flickr(tmp_path / "s")[0])
    load(tmp_path / "s").holds({**expected, "y": expected["y"].tolist()})


@pytest.mark.parametrize(
    "names", [list(range(30)), [f"t3_{node * 7 % 30}" for node in range(30)]], ids=["ppi", "reddit"]
)
def test_graphsage(load, refused, save, tmp_path, sample, names):
    listed = list(range(30)) if names[0] == 0 else list(reversed(range(30)))
    links = [(a, b) for a, b in sample["graph"].T.tolist() if a < b]
    graph = {
        "directed": False,
        "graph": {},
        "nodes": [{"id": names[row], "val": 18 <= row < 24, "test": row >= 24} for row in listed],
        "links": [{"source": listed.index(a), "target": listed.index(b)} for a, b in links],
    }
    save("g/toy-G.json", json.dumps(graph))
    save("g/toy-id_map.json", json.dumps({name: row for row, name in enumerate(names)}))
    save("g/toy-class_map.json", json.dumps(dict(zip(names, sample["y"].tolist(), strict=True))))
    save("g/toy-feats.npy", sample["x"])
    store = load(tmp_path / "g")
    store.holds({**sample, "graph": np.array(links + [link[::-1] for link in links]).T}, only=False)
    assert IdMap(fdb.open(store.path)).to_rows(names).tolist() == list(range(30))
    save("g/toy-G.json", json.dumps(graph)[:-200])
    refused(tmp_path / "g", "toy-G.json is truncated")


@pytest.mark.parametrize("name", ["ACM", "IMDB", "Freebase"])
def test_hgb(load, save, tmp_path, name):
    links = {"0": ("0", "1", "movie->actor"), "1": ("0", "0", "movie-cite-movie")}
    info = {
        "node.dat": {"node type": {"0": "movie", "1": "actor"}},
        "link.dat": {
            "link type": {k: dict(zip(("start", "end", "meaning"), v, strict=True)) for k, v in links.items()}
        },
        "label.dat": {"node type": {"0": {"0": "a", "1": "b"}}},
    }
    tables = "TYPE\tMEANING\n0\t\tBOOK\n1\t\tFILM\n\n"
    tables += "LINK\tSTART\tEND\tMEANING\n0\t0\t1\t\tBOOK-to-FILM\n1\t0\t0\t\tBOOK-and-BOOK\n\n"
    raw = f"h/{name.lower()}/raw/{name}"
    save(f"{raw}/info.dat", tables if name == "Freebase" else json.dumps(info))
    save(f"{raw}/node.dat", '0\t"Up, up\t0\t1,2\n1\t#2\t0\t3,4\n2\t\t0\t5,6.5\n3\tA\t1\n4\tB\t1\n')
    save(f"{raw}/link.dat", "0\t4\t0\t1.0\n2\t1\t1\t0.5\n1\t3\t0\t1.0\n")
    save(f"{raw}/label.dat", f"2\t\t0\t{'0,1' if name == 'IMDB' else '1'}\n0\tUp\t0\t0\n")
    save(f"{raw}/label.dat.test", "1\t#2\t0\t1\n")
    store = load(tmp_path / raw)
    expected = arrays_of(datasets.HGBDataset(tmp_path / "h", name)[0])
    store.holds({key: value.tolist() for key, value in expected.items()})
    assert sorted(store.num_nodes.values(), key=str) == [(3, 2), 3]


def csv_gz(array):
    text = io.StringIO()
    np.savetxt(text, array, "%.9g", ",")
    return gzip.compress(text.getvalue().encode())


def write_ogb(save, sample, split):
    files = {
        "edge": sample["graph"].T,
        "node-feat": sample["x"],
        "node-label": sample["y"],
        "node_year": sample["y"] + 2000,
    }
    files |= {"edge-feat": np.arange(200).reshape(100, 2) / 4, "num-node-list": [30], "num-edge-list": [100]}
    for name, array in files.items():
        folder = save(f"o/raw/{name}.csv.gz", csv_gz(array)).parents[1]
    for name, table in zip(("train", "valid", "test"), SPLITS, strict=True):
        save(f"o/split/{split}/{name}.csv.gz", csv_gz(sample[table]))
    return folder


def test_ogb_csv(load, refused, save, sample):
    folder = write_ogb(save, sample, "time")
    edge_attr = np.arange(200, dtype=np.float32).reshape(100, 2) / 4
    load(folder).holds({**sample, "node_year": sample["y"] + 2000, "graph/edge_attr": edge_attr})
    save("o/raw/edge.csv.gz", csv_gz(sample["graph"].T[:70]))
    refused(folder, "has 70 edges, but .*num-edge-list.csv.gz says 100")
    save("o/raw/num-node-list.csv.gz", csv_gz([10, 20]))
    refused(folder, "lists 2 graphs")


def test_ogb_products_gets_its_reverse_edges(load, save, sample):
    store = load(write_ogb(save, sample, "sales_ranking"))
    assert np.array_equal(store["graph"][:, ::2], sample["graph"])
    assert np.array_equal(store["graph"][::-1, 1::2], sample["graph"])
    assert store["graph/edge_attr"][:4, 0].tolist() == [0, 0, 0.5, 0.5]


@pytest.mark.parametrize(
    ("split", "is_doubled"), [("throughput", True), ("target", True), ("time", True), ("time", False)]
)
def test_ogb_link_datasets(load, save, sample, split, is_doubled):
    folder = write_ogb(save, sample, split)
    shutil.rmtree(folder / "split")
    if split == "time" and is_doubled:  # ogbl-collab, where ogbl-citation2 has years of nodes
        save("o/raw/edge_year.csv.gz", csv_gz(np.arange(100)))
    pairs = sample["graph"].T
    for name, arrays in {
        "train": {"edge": pairs[:9]},
        "valid": {"edge": pairs[9:11]},
        "test": {"edge_neg": pairs},
    }.items():
        torch.save(arrays, save(f"o/split/{split}/{name}.pt", b""))
    store = load(folder)
    store.holds({"link/train_edge": pairs[:9], "link/val_edge": pairs[9:11], "link/test_edge_neg": pairs}, only=False)
    assert (
        store["graph"].T.tolist()
        == (np.hstack([pairs, pairs[:, ::-1]]).reshape(-1, 2) if is_doubled else pairs).tolist()
    )


def test_ogb_binary(load, save, tmp_path, sample):
    folder = write_ogb(save, sample, "time")
    shutil.rmtree(folder / "raw")
    (folder / "raw").mkdir()
    counts = {"num_nodes_list": [30], "num_edges_list": [100]}
    np.savez_compressed(folder / "raw/data.npz", edge_index=sample["graph"], node_feat=sample["x"], **counts)
    np.savez(folder / "raw/node-label.npz", node_label=np.where(sample["y"], sample["y"], np.nan)[:, None])
    archive = shutil.make_archive(tmp_path / "papers", "zip", tmp_path, "o")
    load(archive).holds({**sample, "y": np.where(sample["y"], sample["y"], -1)})


@pytest.mark.parametrize("is_binary", [False, True])
def test_ogb_with_node_types(load, save, tmp_path, sample, is_binary):
    relation = "author___writes___paper"
    raw = tmp_path / "o/raw"
    if is_binary:
        raw.mkdir(parents=True)
        np.savez(raw / "num_nodes_dict.npz", author=[40], paper=[30])
        np.savez(raw / "edge_index_dict.npz", **{relation: sample["graph"]})
        np.savez(raw / "node_feat_dict.npz", paper=sample["x"])
        np.savez(raw / "node-label.npz", paper=sample["y"][:, None])
        split = {key: {"paper": sample[name]} for key, name in zip(("train", "valid", "test"), SPLITS, strict=True)}
        torch.save(split, save("o/split/time/split_dict.pt", b""))
    else:
        save("o/raw/num-node-dict.csv.gz", gzip.compress(b"author,paper\n40,30\n"))
        save("o/raw/triplet-type-list.csv.gz", gzip.compress(b"author,writes,paper\n"))
        save(f"o/raw/relations/{relation}/edge.csv.gz", csv_gz(sample["graph"].T))
        save(f"o/raw/relations/{relation}/num-edge-list.csv.gz", csv_gz([100]))
        save("o/raw/node-feat/paper/node-feat.csv.gz", csv_gz(sample["x"]))
        save("o/raw/node-label/paper/node-label.csv.gz", csv_gz(sample["y"]))
        for key, name in zip(("train", "valid", "test"), SPLITS, strict=True):
            save(f"o/split/time/paper/{key}.csv.gz", csv_gz(sample[name]))
    store = load(tmp_path / "o")
    store.holds(as_papers(sample, "author/writes/paper"))
    assert store.num_nodes == {"author/writes/paper": (40, 30)}


def as_papers(sample, relation):
    return {relation if name == "graph" else f"paper/{name}": array for name, array in sample.items()}


def write_igb(save, sample, has_headers=True):
    x = np.tile(sample["x"][:, :4], 256)
    for name, array in [("node_feat", x), ("node_label_19", sample["y"].astype(np.float32))]:
        save(f"igb/tiny/processed/paper/{name}.npy", array if has_headers else array.tobytes())
    return save("igb/tiny/processed/paper__cites__paper/edge_index.npy", sample["graph"].T.copy()).parents[3], x


@pytest.mark.parametrize("has_headers", [True, False])
def test_igb(load, refused, save, sample, has_headers):
    folder, sample["x"] = write_igb(save, sample, has_headers)
    load(folder, attach=True, split="contiguous").holds(sample)
    drawn = [load(folder)[split].tolist() for split in SPLITS]
    assert [len(ids) for ids in drawn] == [18, 6, 6] and drawn[0] != list(range(18))
    assert sorted(node for ids in drawn for node in ids) == list(range(30))
    assert load(folder, seed=1)["train_idx"].tolist() != drawn[0]
    refused(folder, "--seed is for", split="contiguous", seed=1)
    save("igb/tiny/processed/paper__topic__fos/edge_index.npy", np.array([[29, 0], [3, 1], [4, 1]]))
    save("igb/tiny/processed/fos/node_feat.npy", np.ones((5, 2)))
    store = load(folder, split="contiguous")
    others = {"paper/topic/fos": [[29, 3, 4], [0, 1, 1]], "fos/x": np.ones((5, 2))}
    store.holds({**as_papers(sample, "paper/cites/paper"), **others})
    assert store.num_nodes["paper/topic/fos"] == (30, 5)


def test_mag240m(load, save, tmp_path, sample):
    save("m/processed/paper/node_feat.npy", sample["x"])
    save("m/processed/paper/node_label.npy", sample["y"].astype(np.float32))
    for relation in ("paper___cites___paper", "author___writes___paper"):
        save(f"m/processed/{relation}/edge_index.npy", sample["graph"])
    torch.save({"paper": 30, "author": 44, "institution": 3, "num_classes": 4}, tmp_path / "m/meta.pt")
    splits = {"train": sample["train_idx"], "valid": sample["val_idx"], "test-dev": sample["test_idx"]}
    torch.save(splits, tmp_path / "m/split_dict.pt")
    store = load(tmp_path / "m")
    sample["test_dev_idx"] = sample.pop("test_idx")
    store.holds({**as_papers(sample, "paper/cites/paper"), "author/writes/paper": sample["graph"]})
    assert store.num_nodes["author/writes/paper"] == (44, 30)


@pytest.mark.parametrize("is_typed", [False, True])
def test_graphbolt(load, refused, save, tmp_path, sample, is_typed):
    def entry(path, array, **fields):
        save(f"b/{path}.npy", array)
        return {"format": "numpy", "path": f"{path}.npy", **fields}

    node, edge = ({"type": "paper"}, {"type": "paper:cites:paper"}) if is_typed else ({}, {})
    task = {"name": "node_classification"}
    for key, name in zip(("train_set", "validation_set", "test_set"), SPLITS, strict=True):
        seeds = entry(name, sample[name], name="seeds")
        labels = entry(key, sample["y"][sample[name]], name="labels")
        task[key] = [{**node, "data": [seeds, labels]}]
    save("b/edges.csv", "".join(f"{a},{b}\n" for a, b in sample["graph"].T))
    edges = entry("edges", sample["graph"]) if is_typed else {"format": "csv", "path": "./edges.csv"}
    torch.save(torch.ones(100, 2), tmp_path / "b/e.pt")
    features = [
        entry("data/feat", sample["x"], domain="node", name="feat", **node),
        {"domain": "edge", "name": "feat", "format": "torch", "path": "e.pt", **edge},
    ]
    graph = {"nodes": [{"num": 30, **node}], "edges": [{**edges, **edge}]}
    metadata = {"dataset_name": "toy", "graph": graph, "feature_data": features, "tasks": [task]}
    save("b/metadata.yaml", yaml.safe_dump(metadata))
    save("b/preprocessed/metadata.yaml", "graph_topology: {}")
    name = "paper/cites/paper" if is_typed else "graph"
    load(tmp_path / "b").holds(
        {**(as_papers(sample, name) if is_typed else sample), f"{name}/edge_attr": [[1, 1]] * 100}
    )

    features[0]["path"] = str(save("outside.npy", sample["x"]))
    save("b/metadata.yaml", yaml.safe_dump(metadata))
    refused(tmp_path / "b", "lacks .*outside.npy")


def test_pyg_objects_and_their_files(load, tmp_path, sample):
    x, y, edges = (torch.from_numpy(sample[name]) for name in ("x", "y", "graph"))
    data = Data(x=x, y=y, edge_index=edges, edge_attr=torch.rand(100, 2), edge_weight=torch.rand(100), train_mask=y > 1)
    typed = HeteroData()
    typed["paper"].update({"x": x, "y": y, "test_mask": y < 2})
    typed["author"].num_nodes = 35
    typed["author", "writes", "paper"].update({"edge_index": edges, "edge_attr": torch.rand(100, 3)})
    for value in (data, typed):
        torch.save(value, tmp_path / "data.pt")
        torch.save((value.to_dict(), None, type(value)), tmp_path / "processed.pt")
        for source in (value, tmp_path / "data.pt", tmp_path / "processed.pt"):
            store = load(source)
            store.holds(arrays_of(value, has_masks=True))
            assert list(store.num_nodes.values()) == [30 if value is data else (35, 30)]


class Mirror(http.server.SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        self.server.requests.append(self.path)
        output.write(source.read(self.server.cut_at))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on the loopback address that stands in for every dataset's host."""
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(Mirror, directory=tmp_path / "www"))
    server.requests = []
    server.cut_at = None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("FEATUREDB_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("FEATUREDB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def publish(monkeypatch, name, **facts):
    monkeypatch.setitem(DATASETS, name, DATASETS[name]._replace(**facts))


def test_every_download_has_a_hash_or_counts():
    assert all(published.nodes or published.md5 for published in DATASETS.values())


def test_a_name_downloads_once(load, refused, save, mirror, monkeypatch):
    expected = load(write_planetoid(save, "www/pubmed", "pubmed"))
    refused("pubmed", "has 542 nodes, but the published dataset has 19,717", fdb.StorageError)
    publish(monkeypatch, "pubmed", nodes=542, edges=88_648)
    refused("pubmed", "edges, but the published dataset has 88,648", fdb.StorageError)
    publish(monkeypatch, "pubmed", nodes=542, edges=expected["graph"].shape[1])
    load("pubmed").holds(expected)
    load("PubMed").holds(expected)
    assert len(mirror.requests) == 7


def test_names_of_archives(load, refused, save, sample, tmp_path, mirror, monkeypatch):
    shutil.make_archive(tmp_path / "www/ogbn-arxiv/arxiv", "zip", tmp_path, write_ogb(save, sample, "time").name)
    publish(monkeypatch, "ogbn-arxiv", nodes=30, edges=100)
    publish(monkeypatch, "friendster", nodes=3, edges=2)
    load("ogbn-arxiv").holds(sample, only=False)
    folder, sample["x"] = write_igb(save, sample)
    archive = Path(shutil.make_archive(tmp_path / "www/igb-hom-tiny/igb_homogeneous_tiny", "gztar", folder))
    refused("igb-hom-tiny", "MD5 hash .* does not match", fdb.StorageError)
    assert list((tmp_path / "cache/igb-hom-tiny").iterdir()) == []
    publish(monkeypatch, "igb-hom-tiny", md5=hashlib.md5(archive.read_bytes()).hexdigest())
    load("igb-hom-tiny", split="contiguous").holds(sample)
    save("www/friendster/com-friendster.ungraph.txt.gz", gzip.compress(b"# FromNodeId\tToNodeId\n101\t102\n101\t104\n"))
    load("friendster").holds({"graph": [[0, 0], [1, 2]], "original_id": [101, 102, 104]})


def test_a_failed_download_is_not_kept(load, refused, save, tmp_path, mirror, monkeypatch):
    publish(monkeypatch, "cora", nodes=542, edges=None)
    refused("cora", "cannot download .*ind.cora.allx: 404", fdb.StorageError)
    write_planetoid(save, "www/cora", "cora")
    mirror.cut_at = 100
    refused("cora", r"IncompleteRead\(100 bytes read", fdb.StorageError)
    assert list((tmp_path / "cache/cora").iterdir()) == []
    mirror.cut_at = None
    assert load("cora")["x"].shape == (542, 6)
    refused("corra", "no such file or folder, nor one of cora, citeseer", fdb.NotFoundError)
