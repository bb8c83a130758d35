"""`infer` with node types, against PyG's own forward pass over the whole graph."""

import functools
import re
import typing

import numpy as np
import pytest
import torch
from cases import files_of
from torch.nn import functional
from torch_geometric import nn

import featuredb as fdb
from featuredb.adapters import _run
from featuredb.adapters import torch as plain
from featuredb.adapters.pyg import infer
from featuredb.ingest import import_data

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types", "ignore:Found function")

SIZES = {"user": (300, 10), "item": (120, 6), "tag": (7, 3)}
BUYS = ("user", "buys", "item")
BOUGHT = ("item", "rev_buys", "user")
FOLLOWS = ("user", "follows", "user")
LABELS = ("tag", "labels", "item")
TAGGED = ("item", "has", "tag")
HATES = ("user", "hates", "item")
EDGE_TYPES = [BUYS, BOUGHT, FOLLOWS, LABELS, TAGGED, HATES]
METADATA = list(SIZES), EDGE_TYPES
OUT = {key: f"{key}/emb" for key in SIZES}


@pytest.fixture(autouse=True)
def tracing(monkeypatch):
    """PyG 2.6's `to_hetero` takes these names from a module that no longer has them in torch 2.7."""
    for name in ("Any", "Dict", "List"):
        monkeypatch.setattr(torch.fx._symbolic_trace, name, getattr(typing, name), raising=False)


def name_of(edge_type):
    return "/".join(edge_type)


@pytest.fixture
def data(db, rng, edges):
    """Each relation has a hub and nodes without edges, and one has no edges at all."""
    torch.manual_seed(0)
    x = {key: torch.randn(size) for key, size in SIZES.items()}
    index = {}
    with db.write() as tx:
        for key in SIZES:
            tx.put(f"{key}/x", x[key])
        for key in EDGE_TYPES:
            counts = SIZES[key[0]][0], SIZES[key[2]][0]
            pairs = np.stack([rng.integers(0, count - 2, 0 if key == HATES else 900) for count in counts])
            pairs[1, :300] = 3
            index[key] = torch.from_numpy(edges if key == FOLLOWS else pairs)
            tx.put_graph(name_of(key), index[key], counts)
    return x, index


@pytest.fixture
def of_edges(db, data):
    """Weights and features for every relation."""
    weights = {key: torch.rand(index.shape[1]) for key, index in data[1].items()}
    features = {key: torch.randn(index.shape[1], 4) for key, index in data[1].items()}
    with db.write() as tx:
        for key in EDGE_TYPES:
            tx.put(f"{name_of(key)}/weight", weights[key])
            tx.put(f"{name_of(key)}/edge_attr", features[key])
    return weights, features


def assert_close(tables, expected):
    assert tables
    for key, table in tables.items():
        rows = expected[key].detach()
        torch.testing.assert_close(torch.from_numpy(table[:]), rows, rtol=1e-4, atol=1e-5 * float(rows.abs().max()))


class Net(torch.nn.Module):
    """`steps` is its forward pass."""

    def __init__(self, steps, **parts):
        super().__init__()
        self.steps = steps
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x, edge_index, edge_weight=None, edge_attr=None):
        return self.steps(self, x, edge_index, edge_weight, edge_attr)


def sage(width=8, **options):
    return nn.SAGEConv((-1, -1), width, **options)


def gat(width=4, **options):
    return nn.GATConv((-1, -1), width, add_self_loops=False, **options)


def residual(net, x, edges, *_):
    h = net.lin(x)
    h = net.first(x, edges).relu_() + h
    left, right = net.second(x=h, edge_index=edges).chunk(2, dim=1)
    return torch.cat([left * right, h.view(x.size(0), 2, -1).max(1)[0]], 1)


def with_edge_inputs(net, x, edges, weights, features):
    h = net.second(net.first(x, edges, features), edges, edge_weight=weights)
    return net.third(h, edges, net.encode(features).tanh() * weights.unsqueeze(1))


MODELS = {
    "sage": lambda: nn.GraphSAGE(-1, 8, 2, 4, dropout=0.5, norm="batch_norm", jk="cat"),
    "sage, max": lambda: nn.GraphSAGE(-1, 8, 2, aggr="max"),
    "sage, no root": lambda: nn.GraphSAGE(-1, 8, 2, root_weight=False, norm="layer", norm_kwargs={"mode": "node"}),
    "gat": lambda: nn.GAT((-1, -1), 8, 1, heads=2, add_self_loops=False),
    "residual": lambda: Net(residual, lin=nn.Linear(-1, 8), first=sage(), second=nn.GINConv(torch.nn.Linear(8, 4))),
    "edge inputs": lambda: Net(
        with_edge_inputs,
        first=gat(edge_dim=4),
        second=nn.GraphConv(4, 4),
        third=nn.TransformerConv(4, 4, edge_dim=2),
        encode=torch.nn.Linear(4, 2),
    ),
}


@pytest.mark.parametrize(
    ("name", "aggr"), [*((name, "sum") for name in MODELS), *(("gat", aggr) for aggr in ("mean", "max", "min", "mul"))]
)
def test_to_hetero(db, data, of_edges, tight, name, aggr):
    model = nn.to_hetero(MODELS[name](), METADATA, aggr=aggr)
    model(*data, *of_edges)
    version = db.version
    found = infer(model, db, OUT, memory="10x")
    assert model.training and db.gc() == 0 and db.version == version + 1
    assert_close(found, model.eval()(*data, *of_edges))


@pytest.mark.parametrize("aggr", ["sum", "mean", "min", "max", "cat", None])
def test_a_hetero_conv(db, data, of_edges, tight, aggr):
    convs = {BUYS: sage(), LABELS: gat(heads=2), HATES: sage(aggr="max"), BOUGHT: gat(8, edge_dim=4)}
    model = nn.HeteroConv(convs | {FOLLOWS: nn.GCNConv(10, 8)}, aggr)
    weights, features = of_edges
    expected = model(*data, edge_weight_dict={FOLLOWS: weights[FOLLOWS]}, edge_attr_dict={BOUGHT: features[BOUGHT]})
    assert_close(infer(model, db, {"item": "items", "user": "user/emb"}, memory="4x"), expected)
    assert db.schema.tables["items"].of == "item"
    with pytest.raises(fdb.InvalidInputError, match="gives the 'tag' nodes no state"):
        infer(model, db, {"tag": "tag/emb"})


def test_a_list_with_row_wise_callables(db, data, tight):
    first, second = (nn.HeteroConv({key: sage() for key in EDGE_TYPES}) for _ in range(2))
    encode = nn.HeteroDictLinear({key: size[1] for key, size in SIZES.items()}, 5)
    head = torch.nn.Linear(8, 2)
    h = second({key: h.relu() for key, h in first(encode(data[0]), data[1]).items()}, data[1])
    layers = [encode, first, torch.nn.ReLU(inplace=True), second, torch.nn.Dropout(), {"user": head}]
    assert_close(infer(layers, db, OUT, memory="4x"), h | {"user": head(h["user"])})


def test_sums_take_any_hub_and_only_what_the_result_needs_is_read(db, data, tight, monkeypatch):
    monkeypatch.setattr(_run, "LEAST_HUB_BYTES", 1000)
    model = nn.HeteroConv({TAGGED: sage(), BUYS: sage(aggr="max")})
    expected = model(*data)
    assert_close(infer(model, db, {"tag": "tag/emb"}, memory=1000), expected)
    assert set(db.schema.tables["tag/emb"].derived_from) == {"item/x", "tag/x", "item/has/tag"}
    with pytest.raises(fdb.InvalidInputError, match="node 3 take over"):
        infer(model, db, {"item": "item/emb"}, memory=1000)


@pytest.mark.parametrize("make", [sage, gat, lambda: sage(aggr="max"), lambda: nn.GraphConv((-1, -1), 4)])
def test_a_bipartite_layer(db, data, tight, make):
    conv = make()
    x, index = data
    expected = {"item": conv((x["user"].tanh(), x["item"].tanh()), index[BUYS])}
    assert_close({"item": infer([torch.tanh, conv], db, "emb", graph=name_of(BUYS), memory="4x")}, expected)
    assert_close(infer([torch.tanh, conv], db, {"item": "item/emb"}, graph=name_of(BUYS)), expected)
    assert db.schema.tables["emb"].of == "item"


def test_a_bipartite_callable_gets_both_ends_numbers(db, data, tight):
    def sums(x, edges, n_id):
        return n_id[1].index_add(0, edges[1], n_id[0][edges[0]])

    src, dst = data[1][BUYS]
    found = plain.infer([sums], db, "sums", graph=name_of(BUYS))
    assert found[:].tolist() == (np.arange(120) + np.bincount(dst, src, 120)).tolist()


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_after_changes_and_with_a_type_that_has_no_features(db, data, tight, aggr):
    model = nn.to_hetero(nn.GraphSAGE(-1, 8, 2, aggr=aggr), METADATA)
    embedding = torch.nn.Embedding(7, 3)
    index = data[1]
    model(*data)
    with db.write() as tx:
        tx.drop("tag/x")
        tx.convert("item/x", "int8")
        tx.append("user/x", torch.randn(20, 10))
        tx.remove_edges(name_of(BUYS), np.arange(50))
        tx.erase_nodes([2], "tag")
    index[BUYS] = index[BUYS][:, 50:]
    index[LABELS] = index[LABELS][:, index[LABELS][0] != 2]
    index[TAGGED] = index[TAGGED][:, index[TAGGED][1] != 2]
    with pytest.raises(fdb.InvalidInputError, match="'tag' nodes, which have no features"):
        infer(model, db, OUT)
    x = {key: torch.from_numpy(db[f"{key}/x"][:]) for key in ("user", "item")}
    x["tag"] = embedding.weight * (torch.arange(7) != 2)[:, None]
    assert_close(infer(model, db, OUT, table={"tag": embedding}, memory="4x"), model(x, index))
    with db.write() as tx:
        tx.erase_nodes([5], "user", copies="drop")
    assert not any(name in db for name in OUT.values())


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_a_type_without_nodes(db, data, aggr):
    into = ("item", "in", "shop")
    out_of = ("shop", "sells", "item")
    x = data[0] | {"shop": torch.zeros(0, 2)}
    index = data[1] | dict.fromkeys((into, out_of), torch.zeros(2, 0).long())
    with db.write() as tx:
        tx.put("shop/x", x["shop"])
        tx.put_graph(name_of(into), index[into], (120, 0))
        tx.put_graph(name_of(out_of), index[out_of], (0, 120))
    model = nn.to_hetero(nn.GraphSAGE(-1, 8, 2, aggr=aggr), (list(x), list(index)))
    expected = model(x, index)
    assert_close(infer(model, db, OUT), expected)


def test_held_out_edges_and_times_need_a_choice(db, data, rng):
    model = nn.HeteroConv({key: sage() for key in (BUYS, BOUGHT, FOLLOWS)})
    x, index = data
    model(x, index)
    is_train = rng.random(900) < 0.5
    with db.write() as tx:
        tx.put(f"{name_of(BUYS)}/train_mask", is_train)
    for out in ({"item": "item/emb"}, {"user": "user/emb"}):
        with pytest.raises(fdb.InvalidInputError, match="that 'user/buys/item' holds out"):
            infer(model, db, out)
    with pytest.raises(fdb.InvalidInputError, match="has no mask for 'train'"):
        infer(model, db, out, message_edges="train")
    out = {"item": "item/emb", "user": "user/emb"}
    masks = {BUYS: "train", BOUGHT: ~is_train}
    expected = model(x, index | {BUYS: index[BUYS][:, is_train], BOUGHT: index[BOUGHT][:, ~is_train]})
    assert_close(infer(model, db, out, message_edges=masks), expected)
    with db.write() as tx:
        tx.put("user/time", np.arange(300))
    with pytest.raises(fdb.InvalidInputError, match=r"'user/follows/user'.*times in 'user/time'"):
        infer(model, db, out, message_edges=masks, replace=True)
    assert_close(infer(model, db, out, message_edges="all", replace=True), model(x, index))
    with db.write() as tx:
        tx.put(f"{name_of(BOUGHT)}/train_mask", is_train)
    with pytest.raises(fdb.InvalidInputError, match="times in 'user/time'"):  # the split does not limit FOLLOWS
        infer(model, db, out, message_edges="train", replace=True)


def test_a_refusal_names_a_choice_that_works(db, data, rng):
    model = nn.HeteroConv({BOUGHT: sage()})
    x, index = data
    is_train = rng.random(900) < 0.5
    expected = model(x, {BOUGHT: index[BOUGHT][:, is_train]})
    with db.write() as tx:
        tx.put(f"{name_of(BUYS)}/train_mask", is_train)
    for options, advice, given in [
        ({}, f"{{{BOUGHT}: mask}}", {BOUGHT: is_train}),
        ({"graph": name_of(BOUGHT)}, "mask", is_train),
    ]:
        layer = model.convs[BOUGHT] if options else model
        with pytest.raises(fdb.InvalidInputError, match=re.escape(f"say message_edges={advice} for the training")):
            infer(layer, db, {"user": "emb"}, replace=True, **options)
        assert_close(infer(layer, db, {"user": "emb"}, message_edges=given, replace=True, **options), expected)


class Reordered(Net):
    def forward(self, h, edge_weight, edge_index):
        return self.conv(h, edge_index, edge_weight)


def test_a_type_that_no_edge_enters_and_arguments_in_another_order(db, data, of_edges):
    model = nn.to_hetero(Reordered(None, conv=nn.GraphConv((-1, -1), 4)), (list(SIZES), [BUYS, LABELS]))
    expected = model(data[0], of_edges[0], data[1])
    assert_close(infer(model, db, {"item": "item/emb"}), expected)
    with pytest.raises(fdb.InvalidInputError, match="gives the 'user' nodes no state"):
        infer(model, db, {"user": "user/emb"})


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_a_16_bit_model_of_embeddings_alone(db, data, aggr):
    rows = torch.nn.ModuleDict({key: torch.nn.Embedding(size[0], 4) for key, size in SIZES.items()}).bfloat16()
    model = nn.to_hetero(nn.GraphSAGE(4, 8, 2, aggr=aggr), METADATA).bfloat16()
    found = plain.as_tensor(infer(model, db, {"user": "user/emb"}, table=rows)["user"][:])
    expected = model.double()({key: layer.weight.double() for key, layer in rows.items()}, data[1])["user"].detach()
    assert (found - expected).abs().max() < 4 * torch.finfo(torch.bfloat16).eps * expected.abs().max()


class Renamed(Net):
    def forward(self, x, edge_index, edge_strength=None):
        return self.conv(self.lin(x), edge_index, edge_strength)


class Doubled(nn.HeteroConv):
    def forward(self, x, edge_index):
        return {key: 2 * h for key, h in super().forward(x, edge_index).items()}


def hetero(steps, kind=Net, **parts):
    parts = {"lin": nn.Linear(-1, 4), "conv": nn.GraphConv(4, 4)} | parts
    return nn.to_hetero(kind(steps, **parts), METADATA)


def after_conv(last, **parts):
    return hetero(lambda net, x, edges, *_: last(net, net.conv(net.lin(x), edges)), **parts)


def one_conv(edge_type=BUYS):
    return nn.HeteroConv({edge_type: nn.SAGEConv((10, 6), 4)})


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (
            lambda: after_conv(lambda net, h: net.norm(h), norm=nn.GraphNorm(4)),
            {},
            r"norm.item \(GraphNorm.*other nodes",
        ),
        (lambda: after_conv(lambda net, h: h / h.size(0)), {}, "other nodes"),
        (lambda: after_conv(lambda net, h: functional.dropout(h, 1e-9, net.training)), {}, "fixed training=True"),
        (lambda: after_conv(lambda net, h: (h, h)), {}, "must return one tensor"),
        (lambda: after_conv(lambda net, h: h + h.relu_()), {}, "does not compute what its class does"),
        (lambda: after_conv(lambda net, h: h, conv=nn.GraphConv(4, 4, flow="target_to_source")), {}, "has flow="),
        (lambda: hetero(None, Renamed), {}, "edge_strength"),
        (lambda: Doubled({BUYS: nn.SAGEConv((10, 6), 4)}), {}, "forward pass of its own"),
        (lambda: nn.HGTConv(4, 4, METADATA), {}, "all edge types at once"),
        (lambda: one_conv(("user", "sells", "item")), {}, "needs the edge type"),
        (lambda: nn.SAGEConv((10, 6), 4), {}, "name that with graph="),
        (lambda: nn.GATConv((10, 6), 4), {"graph": name_of(BUYS)}, "adds self-loops"),
        (lambda: [lambda x, edges: x[0][: len(x[1])]], {"graph": name_of(BUYS)}, "more than the edges"),
        (lambda: [one_conv(), {"itme": torch.relu}], {}, "names the node type 'itme'"),
        (one_conv, {"graph": name_of(BUYS)}, "leave graph= out"),
        (one_conv, {"out": "emb"}, "give out by node type"),
        (one_conv, {"out": {"itme": "emb"}}, "names the node type 'itme'"),
        (one_conv, {"out": {"item": "emb", "user": "emb"}}, "a different name"),
        (one_conv, {"table": "user/x"}, "dict by node type"),
        (one_conv, {"table": {"item": "user/x"}}, "not one of the 'item' nodes"),
        (one_conv, {"weight": "user/buys/item/weight"}, "dict by edge type"),
        (one_conv, {"weight": {BUYS: "user/buys/item/weight"}}, "no effect"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_its_cause(db, data, make, options, words):
    model = make()
    before = files_of(db.path)
    for key, linear in (getattr(model, "lin", None) or {}).items():  # sizes the lazy layers
        linear(data[0][key])
    with pytest.raises(fdb.Error, match=words):
        infer(model, db, **{"out": {"item": "item/emb"}} | options)
    assert files_of(db.path) == before


def test_dblp(real_data, tmp_path):
    torch.manual_seed(0)
    import_data(real_data / "hgb/DBLP.zip", tmp_path / "dblp")
    db = fdb.open(tmp_path / "dblp", "a")
    venues = functools.partial(functional.one_hot, num_classes=20)
    x = {key: torch.from_numpy(db[f"{key}/x"][:]).float() for key in ("author", "paper", "term")}
    x["venue"] = venues(torch.arange(20)).float()
    index = {}
    for key, name in db.schema.edge_types.items():
        starts, src, _ = db.graph(name).neighbors(np.arange(len(x[key[2]])))
        index[key] = torch.from_numpy(np.stack([src, np.repeat(np.arange(len(starts) - 1), np.diff(starts))]))
    model = nn.to_hetero(nn.GAT((-1, -1), 8, 2, heads=2, add_self_loops=False), (list(x), list(index)))
    with torch.no_grad():
        expected = model(x, index)
    assert_close(infer(model, db, {key: f"{key}/emb" for key in x}, table={"venue": venues}), expected)
