"""`infer` against PyG's own forward pass over the whole graph."""

import numpy as np
import pytest
import torch
from cases import files_of
from torch_geometric import nn

import featuredb as fdb
from featuredb.adapters import _inference
from featuredb.adapters import torch as plain
from featuredb.adapters.pyg import infer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
MODELS = {
    "sage": lambda: nn.GraphSAGE(10, 16, 3, 4, dropout=0.5),
    "sage, lazy": lambda: nn.GraphSAGE(-1, 6, 2, aggr="sum", project=False, normalize=True, root_weight=False),
    "sage, projected": lambda: nn.GraphSAGE(10, 8, 2, 12, project=True, norm="batch_norm", act="prelu", act_first=True),
    "sage, max": lambda: nn.GraphSAGE(10, 8, 2, aggr="max", jk="cat"),
    "gcn": lambda: nn.GCN(10, 16, 2, 4, cached=True),
    "gcn, no loops": lambda: nn.GCN(10, 16, 3, 4, add_self_loops=False, jk="lstm"),
    "gcn, plain": lambda: nn.GCN(10, 16, 2, normalize=False, add_self_loops=False, bias=False, jk="last"),
    "gat": lambda: nn.GAT(10, 12, 2, 5, heads=3, dropout=0.3),
    "gat, no loops": lambda: nn.GAT(10, 8, 2, heads=2, add_self_loops=False, residual=True, negative_slope=0.05),
    "gat, v2": lambda: nn.GAT(10, 8, 2, heads=2, v2=True),
    "gin": lambda: nn.GIN(10, 8, 2, 3, eps=0.3, train_eps=True, norm="batch_norm"),
    "float64": lambda: nn.GCN(10, 8, 2).double(),
}


@pytest.fixture
def data(db, rng, edges):
    torch.manual_seed(0)
    with db.write() as tx:
        tx.put("x", x := rng.standard_normal((300, 10), np.float32))
        tx.put_graph("graph", edges, 300)
    return torch.from_numpy(x), torch.from_numpy(edges)


def assert_close(table, expected):
    torch.testing.assert_close(torch.from_numpy(table[:]), expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_a_stock_model(db, data, tight, name, device):
    model, (x, edge_index) = MODELS[name](), data
    model(x := x.double() if name == "float64" else x, edge_index)  # moves the norms' statistics, and fills the cache
    found = infer(model, db, "emb", memory="4x", device=device)
    assert model.training and db.gc() == 0
    assert_close(found, model.eval()(x, edge_index).detach())


def test_a_list_of_layers_and_callables(db, data, tight):
    first, second, third, head = nn.GCNConv(10, 8), nn.GraphConv(8, 8), nn.TransformerConv(8, 8), torch.nn.Linear(8, 2)
    layers = [first, torch.relu, lambda x, edges: x + second(x, edges), torch.nn.Dropout(), third, head]
    h = first(*data).relu()
    assert_close(infer(layers, db.path, "emb", memory="1x"), head(third(h + second(h, data[1]), data[1])).detach())


def test_callables_get_the_nodes_and_need_no_pyg(db, data, tight):
    def neighbours_ids(x, edges, n_id, batch_size):
        return n_id.new_zeros(batch_size).index_add(0, edges[1], n_id[edges[0]])

    found = plain.infer([neighbours_ids], db, "sums")
    assert found[:].tolist() == np.bincount(data[1][1], data[1][0], 300).tolist() and found.dtype == np.int64


def test_an_encoded_table_of_another_dtype(db, data):
    with db.write() as tx:
        tx.put("half", data[0].half(), "int8")
    model = nn.GraphSAGE(10, 16, 2)
    assert_close(
        infer(model, db, "emb", table="half"), model(torch.from_numpy(db["half"][:]).float(), data[1]).detach()
    )


class Doubled(nn.GraphSAGE):
    def forward(self, x, edge_index):
        return 2 * super().forward(x, edge_index)


def wrapped(conv):
    return [torch.relu, lambda x, edges: conv(x, edges)]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.GCN(10, 8, 2, norm="graph_norm"), r"layer 1 \(GraphNorm\).*other nodes"),
        (lambda: nn.GCN(10, 8, 2, norm="layer_norm"), "LayerNorm.*other nodes"),
        (lambda: nn.GIN(10, 8, 2, norm="instance_norm"), "network of layer 1"),
        (lambda: wrapped(nn.GCNConv(10, 8)), "layer 2.*degrees"),
        (lambda: wrapped(nn.GCNConv(10, 8, cached=True)), "caches its graph"),
        (lambda: [nn.APPNP(2, 0.1)], "APPNP.*further hops"),
        (lambda: [lambda x: torch.nn.functional.dropout(x)], "chance"),
        (lambda: nn.SAGEConv(10, 8, flow="target_to_source"), "SAGEConv.*does not compute"),
        (lambda: Doubled(10, 8, 2), "Doubled has a forward pass of its own"),
        (lambda: nn.GraphSAGE(-1, 8, 2), "never initialised"),
        (lambda: nn.GraphSAGE(11, 8, 2), r"fails on rows of shape \(10,\)"),
        (lambda: torch.nn.Linear(10, 2), "list of callables"),
        (lambda: [lambda x: x.sum(0)], "a row for each node"),
        (lambda: [3], "not callable"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(db, data, make, words):
    before = files_of(db.path)
    with pytest.raises(fdb.InvalidInputError, match=words):
        infer(make(), db, "emb")
    assert files_of(db.path) == before


def test_nothing_is_overwritten_unasked_or_left_by_a_failure(db, data, tight, monkeypatch):
    model, before = nn.GraphSAGE(10, 8, 2, aggr="max"), files_of(db.path)
    with pytest.raises(fdb.InvalidInputError, match="exists"):
        infer(model, db, "x")
    with pytest.raises(fdb.InvalidInputError, match="abacus"):
        infer(model, db, "emb", device="abacus")
    monkeypatch.setattr(_inference, "LEAST_HUB_BYTES", 1000)
    with pytest.raises(fdb.InvalidInputError, match="node 17 take over"):
        infer([nn.SAGEConv(10, 10), model], db, "emb")
    assert files_of(db.path) == before
    assert_close(infer(model, db, "x", memory="10x", replace=True), model(*data).detach())


@pytest.mark.parametrize("kind", [nn.GCN, nn.GAT])
def test_a_web_crawl(db, crawl, kind):
    torch.manual_seed(0)
    x, model = torch.randn(crawl.max() + 1, 4), kind(4, 4, 2)
    with db.write() as tx:
        tx.put("x", x)
        tx.put_graph("graph", crawl)
    with torch.no_grad():
        assert_close(infer(model, db, "emb"), model.double()(x.double(), torch.from_numpy(crawl)).float())
