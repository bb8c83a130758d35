"""Real GraphBolt pipelines, against DGL's own features in RAM."""

import pytest
import torch

from featuredb.adapters.dgl import Feature, StreamLoader

gb = pytest.importorskip("dgl.graphbolt", reason="DGL needs an older torch; `make test-dgl` runs these")
dgl = pytest.importorskip("dgl")


def both_stores(db, tensors):
    with db.write() as tx:
        for number, rows in enumerate(tensors.values()):
            tx.put(str(number), rows)
    on_disk = gb.BasicFeatureStore({key: Feature(db[str(number)], db=db) for number, key in enumerate(tensors)})
    return on_disk, gb.BasicFeatureStore({key: gb.TorchBasedFeature(rows) for key, rows in tensors.items()})


def assert_same_batches(graph, items, stores, workers, streamed, **keys):
    def sampled():
        return gb.ItemSampler(items, batch_size=16).sample_neighbor(graph, [-1, -1])

    def batches(store):
        return list(gb.DataLoader(sampled().fetch_feature(store, **keys), workers, persistent_workers=False))

    gathered, in_ram = map(batches, stores)
    db, *features = streamed
    loader = StreamLoader(db, gb.DataLoader(sampled(), workers) if workers else sampled(), *features, memory="50%")
    assert len(gathered) == 4
    for found, expected in zip([*gathered, *loader, *loader], in_ram * 3, strict=True):
        torch.testing.assert_close((found.seeds, found.input_nodes), (expected.seeds, expected.input_nodes))
        assert [block.num_edges() for block in found.blocks] == [block.num_edges() for block in expected.blocks]
        assert expected.node_features and all(expected.edge_features)
        torch.testing.assert_close(found.node_features, expected.node_features, rtol=0, atol=0)
        torch.testing.assert_close(found.edge_features, expected.edge_features, rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_homogeneous_pipeline(db, workers):
    edges = dgl.graph(tuple(torch.randint(300, (2, 1200))), num_nodes=300)
    graph = gb.from_dglgraph(edges, is_homogeneous=True, include_original_edge_id=True)
    stores = both_stores(db, {("node", None, "x"): torch.randn(300, 8), ("edge", None, "w"): torch.randn(1200, 2)})
    items = gb.ItemSet(torch.arange(64), names="seeds")
    assert_same_batches(
        graph, items, stores, workers, (db, {"x": "0"}, {"w": "1"}), node_feature_keys=["x"], edge_feature_keys=["w"]
    )


def test_a_heterogeneous_pipeline(db):
    writes = torch.randint(50, (300,)), torch.randint(80, (300,))
    edges = dgl.heterograph({("a", "writes", "p"): writes, ("p", "by", "a"): writes[::-1]}, {"a": 50, "p": 80})
    graph = gb.from_dglgraph(edges, include_original_edge_id=True)
    tensors = {
        ("node", "a", "x"): torch.randn(50, 4).half(),
        ("node", "p", "x"): torch.randn(80, 6),
        ("edge", "a:writes:p", "w"): torch.randn(300, 1),
    }
    items = gb.ItemSetDict({"p": gb.ItemSet(torch.arange(64), names="seeds")})
    keys = {"node_feature_keys": {"a": ["x"], "p": ["x"]}, "edge_feature_keys": {"a:writes:p": ["w"]}}
    streamed = db, {("a", "x"): "0", ("p", "x"): "1"}, {("a:writes:p", "w"): "2"}
    assert_same_batches(graph, items, both_stores(db, tensors), 0, streamed, **keys)


def test_it_behaves_as_the_feature_of_dgl(db):
    key = ("node", None, "x")
    ids = torch.tensor([4, 1])
    on_disk, in_ram = both_stores(db, {key: torch.randn(9, 3)})
    assert isinstance(Feature(db["0"]), gb.Feature)
    for store in (on_disk, in_ram):
        store.update(*key, torch.ones(2, 3), ids)
    assert torch.equal(on_disk.read(*key), in_ram.read(*key))
    assert (on_disk.size(*key), on_disk.metadata(*key)) == (in_ram.size(*key), in_ram.metadata(*key))


def test_the_example_learns(run_example):
    assert float(run_example("dgl_sage.py").split()[-1]) > 0.8
