"""PyG's objects come back as they were given, and loaders follow the schema's times and erased nodes."""

import datetime as dt
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData, TemporalData
from torch_geometric.data.storage import AttrType
from torch_geometric.loader import LinkLoader
from torch_geometric.transforms import RandomLinkSplit, ToSparseTensor, ToUndirected

import featuredb as fdb
from featuredb.adapters.pyg import FeatureStore, GraphStore, LinkNeighborLoader, NeighborLoader, NeighborSampler
from featuredb.ingest import Edges, Nodes, import_data


@pytest.fixture(params=["object", "file"])
def stored(request, tmp_path):
    def store(data, **options):
        if request.param == "file":
            torch.save(data, tmp_path / "data.pt")
            data = tmp_path / "data.pt"
        db = fdb.open(tmp_path / "pyg.fdb", "a")
        import_data(data, db, **options)
        return db

    return store


def ring(count, **attributes):
    nodes = torch.arange(count)
    return Data(edge_index=torch.stack([nodes, (nodes + 1) % count]), **attributes)


@pytest.mark.parametrize("edge_count", [6, 9])
def test_a_batch_has_the_datas_own_attributes(stored, edge_count):
    of_nodes = {
        "feat": torch.rand(6, 2).double(),
        "y": torch.rand(6, 1),
        "label": torch.arange(6.0),
        "src": torch.rand(6),
    }
    of_nodes |= {"weight": torch.rand(6), "train_mask": torch.rand(6, 3) < 0.5, "test_mask": torch.rand(6) < 0.5}
    of_edges = {"edge_feat": torch.rand(edge_count, 1).half(), "edge_weight": torch.rand(edge_count)}
    of_edges["edge_type"] = torch.arange(edge_count, dtype=torch.int8)
    data = Data(
        edge_index=torch.randint(4, (2, edge_count)), num_nodes=6, **of_nodes, **of_edges, classes=torch.ones(1)
    )
    db = stored(data, allow_leaks=True)
    (batch,) = NeighborLoader(db, [-1], batch_size=6)
    for attributes, index in [(of_nodes, batch.n_id), (of_edges, batch.e_id)]:
        for name, values in attributes.items():
            torch.testing.assert_close(batch[name], values[index], rtol=0, atol=0)
    assert db["train_idx"][:].tolist() == data.train_mask[:, 0].nonzero().flatten().tolist()
    assert db.schema.node_types == {None: 6} and db.schema.tables["classes"].of == "nothing"


def test_types_keep_their_order_and_counts(stored):
    data = HeteroData()
    data["paper"].x = torch.rand(3, 2)
    data["venue"].num_nodes = 7
    data["author"].age = torch.rand(4)
    data["paper", "cites", "paper"].edge_index = torch.tensor([[1], [0]])
    data["author", "writes", "paper"].update({"edge_index": torch.tensor([[0, 1], [0, 1]]), "weight": torch.rand(2)})
    data = ToUndirected()(data)
    db = stored(data)
    assert list(db.schema.node_types.items()) == [("paper", 3), ("venue", 7), ("author", 4)]
    assert db.schema.graphs["author/writes/paper"].reverse == "paper/rev_writes/author"
    (batch,) = NeighborLoader(db, [-1], "paper", batch_size=3)
    assert batch.metadata() == data.metadata()
    assert torch.equal(batch["writes"].weight, data["writes"].weight[batch["writes"].e_id])


def test_every_row_of_temporal_data_is_an_event(stored):
    src = torch.tensor([0, 1, 9])
    dst = torch.tensor([1, 2, 1])
    events = TemporalData(src=src, dst=dst, t=torch.arange(10, 13), msg=torch.rand(3, 2), y=torch.ones(3))
    db = stored(events)
    assert (db.schema.node_types, db.tables()) == ({None: 10}, ["graph/msg", "graph/t", "graph/y"])
    import_data(events[:1].apply(lambda values: values + 1), db, append=True)
    for attr in ("t", "time"):
        (batch,) = NeighborLoader(db, [-1], [1, 2], [11, 11], time_attr=attr, batch_size=2)
        assert sorted(batch.e_id.tolist()) == [0, 1, 3] and batch.msg.shape == (3, 2) and batch.t.max() == 11


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("change", "nodes", "edges"),
    [
        (ToUndirected(), 5, 10),
        (Data.sort, 5, 5),
        (ToSparseTensor(), 5, 5),
        (lambda d: Batch.from_data_list([d, d]), 10, 10),
    ],
)
def test_transformed_data_imports(stored, change, nodes, edges):
    graph = stored(change(ring(5, x=torch.eye(5)))).graph()
    assert (graph.num_nodes, graph.num_edges) == (nodes, edges) and 0 in graph.neighbors([1])[1]


def test_a_batch_of_typed_graphs_imports(stored):
    data = HeteroData(a={"x": torch.eye(3)}, a__to__a={"edge_index": torch.tensor([[0], [1]])})
    assert stored(Batch.from_data_list([data, data])).graph("a/to/a").neighbors([4])[1].tolist() == [3]


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_split_of_links_keeps_its_pairs_apart_from_the_graph(stored, is_whole):
    parts = RandomLinkSplit(0.2, 0.2, add_negative_train_samples=False)(ring(20, x=torch.eye(20)))
    db = stored(parts if is_whole else parts[0])
    part, prefix = (parts[2], "test_") if is_whole else (parts[0], "")
    assert db.graph().num_edges == parts[0].num_edges
    gone = int(part.edge_label_index[0, 0])
    with db.write() as tx:
        tx.erase_nodes([gone])
    kept = (part.edge_label_index != gone).all(0)
    (batch,) = LinkNeighborLoader(db, [2], f"{prefix}edge_label_index", f"{prefix}edge_label", batch_size=99)
    assert torch.equal(batch.n_id[batch.edge_label_index], part.edge_label_index[:, kept])
    assert torch.equal(batch.edge_label, part.edge_label[kept])


def test_key_renames_and_masks_follow_the_split(stored):
    db = stored(
        ring(8, feat=torch.eye(8), train_mask=torch.ones(8, dtype=torch.bool), num_nodes=8),
        keys={"x": "feat"},
        split=(0.5, 0.25, 0.25),
    )
    assert np.flatnonzero(db["train_mask"][:]).tolist() == db["train_idx"][:].tolist() and len(db["train_idx"]) == 4
    rows = pd.DataFrame({"id": [db["train_idx"][0], 8, 9], "x": [np.ones(8)] * 3, "split": ["test", "train", "val"]})
    import_data({"features": rows}, db, append=True)
    assert np.flatnonzero(db["train_mask"][:]).tolist() == sorted(db["train_idx"][:]) and db["train_mask"][8]


def shop(db, heading):
    users = pd.DataFrame({"id": [0, 1, 2], "age": 30, "created_at": [0, 0, 9]})
    edges = pd.DataFrame({"src": [0, 1, 2], "dst": 0, "when": [1, 9, 1]})
    views = edges.rename(columns={"when": "time"})
    buys = edges.rename(columns={"when": heading})
    import_data(
        [Nodes(users, type="u"), Edges(views, type=("u", "views", "i")), Edges(buys, type=("u", "buys", "i"))], db
    )


@pytest.mark.parametrize("heading", ["time", "Timestamp", "ts", "paid_at", "year"])
def test_every_type_is_limited_by_its_own_time(db, heading):
    shop(db, heading)
    (batch,) = NeighborLoader(db, [-1], ("i", [0]), [5], time_attr="time")
    assert batch["views"].e_id.tolist() == batch["buys"].e_id.tolist() == [0] and batch["u"].x.shape == (1, 1)


def test_a_doubtful_column_is_asked_about(db):
    shop(db, "payment_time")
    with pytest.raises(fdb.InvalidInputError, match="leave 'u/buys/i' unlimited, though table 'u/buys/i/payment_time'"):
        NeighborLoader(db, [-1], ("i", [0]), [5], time_attr="time")
    with db.write() as tx:
        tx.declare("u/buys/i/payment_time", time=True)
    assert next(iter(NeighborLoader(db, [-1], ("i", [0]), [5], time_attr="time")))["buys"].e_id.tolist() == [0]


def test_dates_that_an_import_skipped_are_asked_about(db):
    dates = pd.to_datetime(["2020", "2030"])
    nodes = pd.DataFrame({"id": [0, 1], "age": 1, "created_at": dates, "updated_at": dates})
    import_data({"features": nodes, "edges": pd.DataFrame({"src": [1], "dst": [0], "time": dates[:1]})}, db)
    with pytest.raises(fdb.InvalidInputError, match="'created_at', which the import skipped"):
        NeighborLoader(db, [-1], [0], "2025-01-01", time_attr="time")
    with db.write() as tx:
        tx.declare("nodes", time=False)
    assert next(iter(NeighborLoader(db, [-1], [0], "2025-01-01", time_attr="time"))).n_id.tolist() == [0, 1]


def test_loaders_take_dates_and_spans(db):
    days = pd.to_datetime(["2024-01-01", "2024-02-01", "2024-03-01"])
    import_data({"edges": pd.DataFrame({"src": [1, 2, 3], "dst": 0, "time": days})}, db)
    when = pd.Series(pd.to_datetime(["2024-02-15"])).astype("M8[ns]")
    loader = NeighborLoader(db, [-1], [0], when, time_attr="time", time_window=dt.timedelta(20))
    assert [batch.e_id.tolist() for batch in loader] == [[1]] and json.dumps(loader.state_dict())
    for times in ("time", days, days.to_numpy().astype("M8[D]")):
        batches = LinkNeighborLoader(db, [-1], edge_label_time=times, time_attr="time")
        assert [len(batch.e_id) for batch in batches] == [0, 1, 2]


@pytest.fixture
def erased(db):
    with db.write() as tx:
        tx.put("x", np.ones((9, 2))), tx.put("time", np.arange(9) + 5), tx.put_graph("graph", [[1, 2], [2, 3]], 9)
        tx.erase_nodes([0, 4, 5, 8])
    return db


def test_erased_nodes_are_no_seeds(erased):
    for seeds in (None, torch.ones(9, dtype=torch.bool)):
        (batch,) = NeighborLoader(erased, [1], seeds, 10 * np.arange(9), time_attr="time", batch_size=9)
        assert batch.n_id[:5].tolist() == batch.input_id.tolist() == (batch.seed_time // 10).tolist() == [1, 2, 3, 6, 7]
    for kind, seeds in [(NeighborLoader, [1, 4]), (LinkNeighborLoader, [[1], [4]])]:
        with pytest.raises(fdb.InvalidInputError, match=r"node 4 .* was erased"):
            kind(erased, [1], seeds, time_attr=None)


@pytest.mark.parametrize("options", [{}, {"dst_weight": torch.ones(9)}, {"time": 7}, {"pyg": True}])
def test_erased_nodes_are_no_negatives(erased, options):
    sampling = {"mode": "triplet", "amount": 200, **{key: options[key] for key in options.keys() & {"dst_weight"}}}
    if "pyg" in options:
        stores = (FeatureStore(erased), GraphStore(erased))
        sampler = NeighborSampler(erased, [1], time_attr=None)
        loader = LinkLoader(stores, sampler, (None, torch.tensor([[1], [2]])), neg_sampling=sampling)
    else:
        timing = {"time_attr": "time", "edge_label_time": [7]} if "time" in options else {"time_attr": None}
        loader = LinkNeighborLoader(erased, [1], [[1], [2]], neg_sampling=sampling, **timing)
    (batch,) = loader
    assert set(batch.n_id[batch.dst_neg_index].flatten().tolist()) == ({1, 2} if "time" in options else {1, 2, 3, 6, 7})


def test_a_declared_table_arrives_with_its_owner(heterogeneous):
    db, _ = heterogeneous
    emb = torch.rand(70, 2)
    with db.write() as tx:
        tx.put("emb/v1", emb)
    with pytest.raises(fdb.InvalidInputError, match=r"tx.declare\('emb/v1', of="):
        NeighborLoader(db, [1], "paper", attrs=["emb/v1"])
    with db.write() as tx:
        tx.declare("emb/v1", of="paper")
    batch = next(iter(NeighborLoader(db, [1], "paper", attrs=["emb/v1"])))
    assert torch.equal(batch["paper"].emb_v1, emb[batch["paper"].n_id])


def test_a_file_may_name_enum_members_as_python_3_11_2_does(db, tmp_path, monkeypatch):
    data = ToUndirected()(ring(5, x=torch.eye(5)))
    monkeypatch.setattr(AttrType, "__reduce_ex__", lambda member, _: (getattr, (AttrType, member.name)))
    torch.save(data, tmp_path / "data.pt")
    assert b"getattr" in (tmp_path / "data.pt").read_bytes()
    import_data(tmp_path / "data.pt", db)
    assert db.graph().num_edges == 10
    monkeypatch.setattr(AttrType, "__reduce_ex__", lambda *_: (getattr, (AttrType, "__init__")))
    torch.save(data, tmp_path / "data.pt")
    with pytest.raises(fdb.InvalidInputError, match="could run code"):
        import_data(tmp_path / "data.pt", db, replace=True)
