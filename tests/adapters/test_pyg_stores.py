import pickle

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, TensorAttr, remote_backend_utils
from torch_geometric.data.feature_store import AttrView

import featuredb as fdb
from featuredb.adapters.pyg import FeatureStore, GraphStore

WRITES = ("author", "writes", "paper")
CITES = ("paper", "cites", "paper")
INDEXES = [
    torch.tensor([5, 0, 5, 199]),
    torch.tensor([7, 1], dtype=torch.int32),
    torch.arange(40)[::3],
    torch.empty(0, dtype=torch.long),
    torch.arange(200) % 3 == 0,
    np.array([9, 2, 9]),
    [4, 1],
    [],
    6,
    0,
    slice(None),
    slice(10, 50, 7),
    slice(-5, None),
]


def listed(store):
    return {(attr.group_name, attr.attr_name) for attr in store.get_all_tensor_attrs()}


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: type(index).__name__)
def test_every_kind_of_index_reads_and_writes_as_a_tensor_does(homogeneous, index):
    db, data = homogeneous
    store = FeatureStore(db)
    assert torch.equal(store.get_tensor(None, "x", index), data.x[index])
    assert store.get_tensor_size(None, "x", index) == data.x[index].shape

    rows = (data.x + 1)[index]
    assert store.update_tensor(rows, None, "x", index)
    data.x[index] = rows
    assert torch.equal(store.get_tensor(None, "x", None), data.x)
    assert np.array_equal(db["x"][:], data.x.numpy())


def test_pythonic_access(heterogeneous):
    db, data = heterogeneous
    store = FeatureStore(db)
    ids = torch.tensor([2, 2, 1])
    assert torch.equal(store["paper", "x", ids], data["paper"].x[ids])
    assert torch.equal(store["author"].x[ids], data["author"].x[ids])
    assert torch.equal(store["paper", "y"](), data["paper"].y)
    assert torch.equal(store[CITES, "edge_attr", ids], data[CITES].edge_attr[ids])
    assert store.view("paper", "x") == AttrView(store, TensorAttr("paper", "x"))
    assert isinstance(store.get_tensor("author", "x", ids.numpy(), convert_type=True), np.ndarray)
    x, y = store.multi_get_tensor([TensorAttr("author", "x", ids), TensorAttr("paper", "y", ids)])
    assert torch.equal(x, data["author"].x[ids]) and torch.equal(y, data["paper"].y[ids])

    store["venue", "rank", None] = torch.arange(5)
    assert store["venue", "rank", 3] == 3
    del store["venue", "rank"]
    assert "venue/rank" not in db


def test_only_node_features_are_listed(homogeneous):
    db, _ = homogeneous
    with db.write() as tx:
        tx.put("class_weight", np.ones(4))
        tx.put("user/x", np.ones((300, 2)))
    assert listed(FeatureStore(db)) == {(None, "x"), (None, "y")}
    assert listed(FeatureStore(db, ["x", "edge_attr"])) == {(None, "x")}
    with pytest.raises(fdb.NotFoundError, match="'z'"):
        FeatureStore(db, ["x", "z"])


def test_types_are_listed_with_their_sizes(heterogeneous):
    db, data = heterogeneous
    stores = FeatureStore(db), GraphStore(db)
    assert listed(stores[0]) == {("author", "x"), ("paper", "x"), ("paper", "y"), ("venue", "n_id")}
    assert listed(FeatureStore(db, ["paper/x"])) == {("author", "n_id"), ("paper", "x"), ("venue", "n_id")}
    assert {attr.edge_type for attr in stores[1].get_all_edge_attrs()} == set(data.edge_types)
    for node_type in data.node_types:
        assert remote_backend_utils.num_nodes(*stores, node_type) == data[node_type].num_nodes


def test_a_loader_that_changes_the_listed_attrs_changes_nothing(homogeneous):
    store = FeatureStore(homogeneous[0])
    store.get_all_tensor_attrs()[0].index = torch.tensor([1])
    assert not store.get_all_tensor_attrs()[0].is_set("index")


def test_what_is_missing(homogeneous):
    db, _ = homogeneous
    store = FeatureStore(db)
    graphs = GraphStore(db)
    with pytest.raises(KeyError, match="nothing"):
        store.get_tensor(None, "nothing", None)
    with pytest.raises(IndexError, match="200"):
        store.get_tensor(None, "x", torch.tensor([200]))
    with pytest.raises(KeyError):
        graphs.get_edge_index(WRITES, "coo")
    with pytest.raises(ValueError, match="writes"):
        graphs.csc([WRITES])
    assert store.get_tensor_size(None, "nothing") is None
    assert store.remove_tensor(None, "nothing", None) is False
    assert graphs.remove_edge_index(WRITES, "coo") is False


def test_a_table_can_be_put_in_chunks(db):
    store = FeatureStore(db)
    x = torch.randn(12, 3)
    store.put_tensor(x[[2, 0, 1]], "user", "x", torch.tensor([2, 0, 1]))
    store.put_tensor(x[3:7], "user", "x", slice(3, 7))
    x[1] = 5
    mixed = np.array([8, 1, 7, 11, 9, 10])
    store.put_tensor(x[mixed].numpy(), "user", "x", mixed)
    assert torch.equal(store["user", "x", None], x)
    store.put_tensor(x, "item", "x", slice(None))
    assert torch.equal(store["item", "x", None], x)
    assert store.remove_tensor("user", "x", torch.arange(12)) and listed(store) == {("item", "x")}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda s: s.put_tensor(torch.ones(2, 12), None, "x", torch.tensor([0, 201])), "row 201"),
        (lambda s: s.put_tensor(torch.ones(2, 12), None, "x", torch.tensor([200, -1])), "-1"),
        (lambda s: s.put_tensor(torch.ones(1, 12), None, "new", torch.tensor([-1])), "row -1"),
        (lambda s: s.put_tensor(torch.ones(3, 12), None, "x", torch.tensor([0, 1])), r"\(3, 12\)"),
        (lambda s: s.put_tensor(torch.ones(1, 5), None, "x", torch.tensor([0])), "shape"),
        (lambda s: s.put_tensor(torch.ones(1, 12), None, "x", torch.tensor([0.0])), "float32 index"),
        (lambda s: s.put_tensor(torch.ones(3), "a/b", "x", None), "slash"),
        (lambda s: s.remove_tensor(None, "x", torch.tensor([0])), "only some rows"),
    ],
)
def test_a_bad_write_changes_nothing(homogeneous, write, message):
    db, _ = homogeneous
    version = db.version
    with pytest.raises(fdb.Error, match=message):
        write(FeatureStore(db))
    assert db.version == version


def test_writes_need_a_writable_store(homogeneous, read_only):
    for source, message in [(read_only(), "read-only"), (homogeneous[0].snapshot(), "snapshot")]:
        with pytest.raises(fdb.InvalidInputError, match=message):
            FeatureStore(source).put_tensor(torch.ones(3), None, "z", None)
        with pytest.raises(fdb.InvalidInputError, match=message):
            GraphStore(source).remove_edge_index(None, "coo")


def test_it_holds_its_commit_until_refreshed(homogeneous):
    db, data = homogeneous
    store = FeatureStore(db, cache="50%", io="pread")
    with db.write() as tx:
        tx.put("x", data.x + 1)
    db.gc()
    assert torch.equal(pickle.loads(pickle.dumps(store))[None, "x", None], data.x)
    store.refresh()
    assert torch.equal(store[None, "x", None], data.x + 1)


def test_only_x_gets_the_cache_unless_told(homogeneous):
    for cache, cached in [("100%", "x"), ({"y": "1MiB"}, "y")]:
        store = FeatureStore(homogeneous[0], cache=cache)
        for attr in "xyxy":
            store.get_tensor(None, attr, [1, 2])
        assert {name for name, table in store._tables.items() if table.stats.cache_hits} == {cached}
    with pytest.raises(fdb.InvalidInputError, match="cache"):
        FeatureStore(homogeneous[0], cache="plenty")


def test_edge_features_of_another_graph_are_refused(homogeneous):
    db, data = homogeneous
    GraphStore(db).put_edge_index(data.edge_index[:, 5:], None, "coo")
    with pytest.raises(fdb.InvalidInputError, match=r"900 rows.*895 edge ids"):
        FeatureStore(db).add_edge_features(Data(edge_index=data.edge_index[:, :1], e_id=torch.tensor([0])))


def in_layout(edge_index, size, layout):
    """(row, col, perm), by torch."""
    row, col = edge_index
    if layout == "coo":
        return row, col, None
    key, count = (row, size[0]) if layout == "csr" else (col, size[1])
    perm = key.argsort(stable=True)
    pointers = torch.searchsorted(key[perm], torch.arange(count + 1))
    return (pointers, col[perm], perm) if layout == "csr" else (row[perm], pointers, perm)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_every_layout_keeps_the_edge_ids(heterogeneous, layout):
    db, data = heterogeneous
    store = GraphStore(db)
    version = db.version
    converted = getattr(store, layout)(store=True)
    for edge_type in data.edge_types:
        row, col, perm = in_layout(data[edge_type].edge_index, data[edge_type].size(), layout)
        found = [part[edge_type] for part in converted]
        assert torch.equal(found[0], row) and torch.equal(found[1], col)
        assert found[2] is None if perm is None else torch.equal(found[2], perm)
        assert all(map(torch.equal, store[edge_type, layout], (row, col)))
        if layout != "coo":  # adding a layout must not part the edges from their features
            store[edge_type, layout] = row, col
    assert db.version == version
    assert list(getattr(store, layout)([CITES])[0]) == [CITES]


def test_a_homogeneous_graph_converts_to_plain_tensors(homogeneous):
    db, data = homogeneous
    row, _, perm = GraphStore(db).csc()
    assert torch.equal(row, data.edge_index[0, perm])
    assert torch.equal(torch.stack(GraphStore(db).get_edge_index(None, "coo", True)), data.edge_index[:, perm])


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize("size", [(6, 9), None])
def test_a_graph_can_be_put_in_every_layout(db, layout, size):
    edge_index = torch.tensor([[4, 0, 2, 0], [1, 7, 1, 3]])
    store = GraphStore(db)
    row, col, perm = in_layout(edge_index, size or (5, 8), layout)
    assert store.put_edge_index((row, col), WRITES, layout, size=size)
    assert torch.equal(torch.stack(store[WRITES, "coo"]), edge_index if perm is None else edge_index[:, perm])
    assert [attr.size for attr in store.get_all_edge_attrs()] == [size or (5, 8)]
    del store[WRITES, layout]
    assert store.get_all_edge_attrs() == db.graphs() == []


def test_an_inferred_size_covers_the_rows_of_x(db):
    FeatureStore(db).put_tensor(torch.ones(9, 2), None, "x", None)
    GraphStore(db).put_edge_index(torch.tensor([[0], [1]]), None, "coo")
    assert db.graph().num_nodes == 9


@pytest.mark.parametrize(
    ("edges", "layout"),
    [
        (([0, 1], [1]), "coo"),
        (([0.5], [1]), "coo"),
        (([0, 2, 1], [1]), "csr"),
        (([1], [0, 3]), "csc"),
        (([9], [0]), "coo"),
    ],
)
def test_bad_edges_are_refused(db, edges, layout):
    with pytest.raises(fdb.Error):
        GraphStore(db).put_edge_index(tuple(map(torch.tensor, edges)), None, layout, size=(3, 3))
    assert db.graphs() == []
