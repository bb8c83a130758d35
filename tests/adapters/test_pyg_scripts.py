"""A PyG script moves by its import alone, under Lightning too."""

import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data, HeteroData

import featuredb as fdb
from featuredb.adapters.pyg import FeatureStore, LinkNeighborLoader, NeighborLoader


def test_an_object_serves_as_a_store(either, check_batch, tmp_path):
    _, data, seeds = either
    data.title = "kept"
    folder = tmp_path / "scratch"
    folder.mkdir()
    loader = NeighborLoader(data, [3, 2], seeds, batch_size=8, filter_per_worker=True, scratch=folder)
    for batch in [*loader, *pickle.loads(pickle.dumps(loader))]:
        check_batch(batch, data)
        assert batch.title == "kept" and batch.num_edges
    assert loader.data is data and os.listdir(folder)
    next(iter(loader))
    again = NeighborLoader(data, [3, 2], seeds, batch_size=8)
    again.load_state_dict(loader.state_dict())
    assert len(list(again)) == 4
    del loader
    assert not os.listdir(folder)


def test_a_store_gives_its_counts_and_types(either):
    db, data, seeds = either
    found = NeighborLoader(db, [1], seeds).data
    for name in ("num_nodes", "num_edges", "num_node_features", "num_edge_features"):
        assert getattr(found, name) == getattr(data, name)
    assert isinstance(data, Data) or list(map(set, found.metadata())) == list(map(set, data.metadata()))


def test_one_batch_on_demand(either, check_batch):
    db, data, seeds = either
    loader = NeighborLoader(db, [3, 2], seeds, batch_size=8, memory="50%")
    for _ in loader:
        batch = loader([4, 2])
        check_batch(batch, data)
        part = batch["paper"] if isinstance(seeds, tuple) else batch
        assert (part.n_id[:2].tolist(), part.input_id.tolist(), part.batch_size) == ([69, 0], [4, 2], 2)
    with pytest.raises(fdb.OutOfRangeError):
        loader([36])


def test_one_batch_at_another_time():
    data = Data(time=torch.arange(4), edge_index=torch.tensor([[1, 2, 3], [0, 0, 0]]))
    loader = NeighborLoader(data, [-1], time_attr="time")
    assert [loader([0], time=time).n_id.tolist() for time in (None, 2)] == [[0], [0, 1, 2]]


def test_graphs_and_relations_without_edges(db):
    pairs = torch.tensor([[0, 1], [2, 3]])
    with db.write() as tx:
        tx.put("x", torch.eye(4))
    for data in (Data(num_nodes=4), Data(x=torch.eye(4)), db):
        (batch,) = LinkNeighborLoader(data, [], pairs, batch_size=2)
        assert torch.equal(batch.n_id[batch.edge_label_index], pairs) and batch.edge_index.shape == (2, 0)
    typed = HeteroData(a={"x": torch.eye(4)}, b={"num_nodes": 4}, a__to__a={"edge_index": pairs})
    typed["b", "to", "a"].update({"edge_index": pairs[:, :0], "edge_attr": torch.ones(0, 3)})
    (batch,) = LinkNeighborLoader(typed, [2], (("a", "likes", "b"), pairs), batch_size=2)
    assert batch["b"].n_id[batch["a", "likes", "b"].edge_label_index[1]].tolist() == [2, 3]
    assert batch["b", "to", "a"].edge_attr.shape == (0, 3) and batch["b", "to", "a"].num_sampled_edges == [0]


def test_stored_labels_are_not_taken_for_the_targets():
    data = Data(num_nodes=4, edge_label=torch.tensor([7, 8, 9]), edge_index=torch.tensor([[1, 2, 3], [0, 1, 2]]))
    assert "edge_label" not in LinkNeighborLoader(data, [-1], [[2], [1]])([0])
    assert LinkNeighborLoader(data, [-1], edge_label="edge_label")([1]).edge_label.tolist() == [8]


def test_mirrored_edges_that_are_not_stored_have_no_features():
    edges = {"edge_index": torch.tensor([[0], [1]]), "edge_attr": torch.ones(1, 2)}
    data = HeteroData(a={"num_nodes": 2}, b={"num_nodes": 2}, a__to__b=edges, b__rev_to__a=edges)
    batch = NeighborLoader(data, [1], ("b", [1]), subgraph_type="bidirectional")([0])
    assert batch["rev_to"].num_edges == 1 and "edge_attr" not in batch["rev_to"] and "edge_attr" in batch["to"]


def test_pygs_own_sampler_gets_no_other_time(homogeneous):
    db, _ = homogeneous
    with db.write() as tx:
        tx.put("time", torch.arange(200))
    store = FeatureStore(db)

    def whole(name):
        """As PyG's sampler reads its time_attr."""
        attrs = [copy.copy(attr) for attr in store.get_all_tensor_attrs() if attr.attr_name == name]
        attrs[0].index = None
        return store.get_tensor(attrs[0])

    assert whole("time").tolist() == list(range(200))
    with pytest.raises(fdb.InvalidInputError, match='only time_attr="time"'):
        whole("y")


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning_trains_validates_and_resumes(homogeneous, tmp_path, ranks):
    pytest.importorskip("pytorch_lightning")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    script = Path(__file__).with_name("lightning_run.py")
    command = [sys.executable, *launcher * (ranks > 1), script, homogeneous[0].path, str(ranks)]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    runs = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]
    for run in runs:
        whole = run["whole"]["train"]
        assert run["epoch"]["train"] == whole[12 // ranks :]
        for steps in (6 // ranks, 2 + 6 // ranks):
            assert run[str(steps)]["train"] == whole[steps:]
    for epoch in range(3):
        batches = [batch for run in runs for batch in run["whole"]["train"][epoch * 6 // ranks :][: 6 // ranks]]
        assert sorted(seed for batch in batches for seed in batch) == list(range(60))
    validated = [seed for run in runs for batch in run["whole"]["val"] for seed in batch]
    assert sorted(validated) == sorted([*range(60, 90)] * 3)


@pytest.mark.parametrize(
    "y", [[-1, 1, 1, -1], [-3, -2, 0, 1], [-100, 0, 1, 1], [0, torch.nan, 1, 2], [[0.5], [1], [2], [3]]]
)
def test_an_objects_values_reach_the_batch_unchanged(y):
    y = torch.tensor(y)
    overlapping = torch.ones(4, dtype=torch.bool)
    data = Data(y.reshape(4, 1).float(), torch.tensor([[0], [1]]), y=y, train_mask=overlapping, test_mask=overlapping)
    batch = NeighborLoader(data, [])([0, 1, 2, 3])
    for attr in ("x", "y", "train_mask", "test_mask"):
        torch.testing.assert_close(batch[attr], data[attr], rtol=0, atol=0, equal_nan=True)
