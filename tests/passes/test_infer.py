"""`infer` against PyG's own forward pass over the whole graph."""

import functools

import numpy as np
import pytest
import torch
from cases import files_of
from torch_geometric import nn

import featuredb as fdb
from featuredb.adapters import _run
from featuredb.adapters import torch as plain
from featuredb.adapters.pyg import infer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


class Weighing(nn.models.basic_gnn.BasicGNN):
    supports_edge_weight = True
    supports_edge_attr = False

    def init_conv(self, in_channels, out_channels, **options):
        return nn.GraphConv(in_channels, out_channels, **options)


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
    "gat, mean": lambda: nn.GAT(10, 8, 2, aggr="mean"),
    "gcn, mean": lambda: nn.GCN(10, 8, 2, aggr="mean", improved=True),
    "decomposed": lambda: nn.GCN(10, 8, 2, decomposed_layers=2),
    "own layers": lambda: Weighing(10, 8, 2),
    "gin": lambda: nn.GIN(10, 8, 2, 3, eps=0.3, train_eps=True, norm="batch_norm"),
    "float64": lambda: nn.GCN(10, 8, 2).double(),
}


@pytest.fixture
def data(db, rng, edges):
    torch.manual_seed(0)
    with db.write() as tx:
        x = rng.standard_normal((300, 10), np.float32)
        tx.put("x", x)
        tx.put_graph("graph", edges, 300)
    return torch.from_numpy(x), torch.from_numpy(edges)


def assert_close(table, expected):
    torch.testing.assert_close(torch.from_numpy(table[:]), expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_a_stock_model(db, data, tight, name, device):
    model = MODELS[name]()
    x, edge_index = data
    x = x.double() if name == "float64" else x
    model(x, edge_index)  # moves the norms' statistics, and fills the cache
    found = infer(model, db, "emb", memory="4x", device=device)
    assert model.training and db.gc() == 0
    assert_close(found, model.eval()(x, edge_index).detach())


def test_a_list_of_layers_and_callables(db, data, tight):
    first = nn.GCNConv(10, 8)
    second = nn.GraphConv(8, 8)
    third = nn.TransformerConv(8, 8)
    head = torch.nn.Linear(8, 2)
    layers = [first, torch.relu, lambda x, edges: x + second(x, edges), torch.nn.Dropout(), third, head]
    h = first(*data).relu()
    assert_close(infer(layers, db.path, "emb", memory="1x"), head(third(h + second(h, data[1]), data[1])).detach())


def test_callables_get_the_nodes_and_need_no_pyg(db, data, tight):
    def neighbours_ids(x, edges, n_id, batch_size):
        return n_id.new_zeros(batch_size).index_add(0, edges[1], n_id[edges[0]])

    found = plain.infer([neighbours_ids], db, "sums")
    assert found[:].tolist() == np.bincount(data[1][1], data[1][0], 300).tolist() and found.dtype == np.int64


def test_a_callable_stands_in_for_the_table(db, data):
    model = nn.GCN(10, 8, 2)
    embedding = torch.nn.Embedding(300, 10)
    assert_close(infer(model, db, "emb", table=embedding), model(embedding.weight, data[1]).detach())


def test_rows_that_change_with_their_number_are_refused(db, data):
    with pytest.raises(fdb.InvalidInputError, match="changes the shape or dtype"):
        infer([lambda x: x.double() if len(x) > 100 else x], db, "emb")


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
        (lambda: nn.SAGEConv(10, 8, flow="target_to_source"), "SAGEConv has flow="),
        (lambda: Doubled(10, 8, 2), "Doubled has a forward pass of its own"),
        (lambda: nn.SAGEConv(10, 8, aggr="median").bfloat16(), "counts edges in 16 bits"),
        (lambda: nn.GINEConv(torch.nn.Linear(10, 8)), "GINEConv fails on rows"),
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


def hooked(model, path, kind):
    """The hook does nothing, as one may on any small graph."""
    getattr(model.get_submodule(path), f"register_{kind}_hook")(lambda *_: None)
    return model


def patched(model, path, name):
    part = model.get_submodule(path)
    original = getattr(part, name)
    setattr(part, name, functools.wraps(original)(lambda *given, **named: original(*given, **named).clamp(max=1e4)))
    return model


@pytest.mark.parametrize("form", [lambda model: model, lambda model: [model], wrapped], ids=["alone", "list", "lambda"])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: hooked(nn.GraphSAGE(10, 8, 1), "", "forward"), r"GraphSAGE has a hook \(forward hook"),
        (lambda: hooked(nn.GraphSAGE(10, 8, 1), "convs.0.lin_l", "forward_pre"), r"Linear has a hook \(forward pre"),
        (lambda: hooked(nn.GCN(10, 8, 2), "dropout", "forward"), "Dropout has a hook"),
        (lambda: hooked(nn.SAGEConv(10, 8), "aggr_module", "forward"), "MeanAggregation has a hook"),
        (lambda: hooked(nn.GIN(10, 8, 1), "convs.0", "message_forward"), r"hook \(message"),
        (lambda: hooked(nn.GCNConv(10, 8), "", "aggregate_forward_pre"), r"hook \(aggregate"),
        (lambda: hooked(nn.GraphConv(10, 8), "", "propagate_forward"), r"hook \(propagate"),
        (lambda: hooked(nn.GATConv(10, 8), "", "edge_update_forward"), r"hook \(edge update"),
        (lambda: patched(nn.GraphSAGE(10, 8, 1), "", "forward"), "GraphSAGE has its forward replaced"),
        (lambda: patched(nn.GIN(10, 8, 1), "convs.0", "message"), "GINConv has its message replaced"),
        (lambda: patched(nn.SAGEConv(10, 8), "", "propagate"), "SAGEConv has its propagate replaced"),
        (lambda: nn.GIN(10, 8, 2, flow="target_to_source"), "GINConv has flow="),
        (lambda: nn.GraphConv(10, 8, flow="target_to_source"), "GraphConv has flow="),
    ],
)
def test_what_a_trial_may_not_show_is_refused_wherever_it_is(db, data, form, make, words):
    with pytest.raises(fdb.InvalidInputError, match=words):
        infer(form(make().eval()), db, "emb")


def test_a_hook_on_all_modules_is_refused(db, data):
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook, pytest.raises(fdb.InvalidInputError, match="for all modules"):
        plain.infer([torch.nn.Linear(10, 2)], db, "emb")


def test_a_lambdas_norm_in_training_mode_is_refused_before_it_learns(db, data):
    norm = torch.nn.BatchNorm1d(10)
    with pytest.raises(fdb.InvalidInputError, match="training mode"):
        plain.infer([lambda x: norm(x)], db, "emb")
    assert norm.num_batches_tracked == 0


class Clamped(nn.SAGEConv):
    """It differs from its parent only at a hub."""

    def aggregate(self, inputs, index, dim_size):
        return super().aggregate(inputs, index, dim_size=dim_size).clamp(-20, 20)


class Clipping(nn.Linear):
    def forward(self, x):
        return super().forward(x.clamp(-20, 20))


def with_part(model, name, part):
    setattr(model, name, part)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: [Clamped(10, 4, aggr="sum")],
        lambda: [with_part(nn.SAGEConv(10, 4, aggr="sum"), "lin_l", Clipping(10, 4))],
        lambda: [with_part(nn.SAGEConv(10, 4), "aggr_module", nn.MaxAggregation())],
        lambda: [with_part(nn.GCN(10, 8, 2), "dropout", torch.nn.Tanh())],
        lambda: [nn.GINConv(torch.nn.utils.spectral_norm(torch.nn.Linear(10, 4)))],
        lambda: [nn.GCN(10, 8, 2, jk="cat"), nn.GraphSAGE(8, 8, 2, jk="max")],
        lambda: [nn.Sequential("x, edge_index", [(nn.SAGEConv(10, n), "x, edge_index -> x")]) for n in (10, 4)],
    ],
    ids=["subclass", "linear map", "aggregation", "dropout", "spectral norm", "two that jump", "sequential"],
)
def test_changed_and_combined_layers_are_exact(db, data, tight, make):
    layers = make()
    h, edge_index = data
    for layer in layers:
        h = layer.eval()(h, edge_index).detach()
    assert_close(infer(layers, db, "emb", memory="10x"), h)
    assert db.gc() == 0


def test_attention_at_a_node_with_strips_of_nothing_but_self_loops(db, data, tight):
    edge_index = torch.cat([torch.full((2, 500), 17), data[1]], 1)
    model = nn.GATConv(10, 4)
    with db.write() as tx:
        tx.put_graph("graph", edge_index, 300)
    assert_close(infer(model, db, "emb", memory="4x"), model(data[0], edge_index).detach())


def test_attention_in_float64_keeps_its_digits(db, data):
    model = nn.GAT(10, 8, 2, heads=2).double()
    expected = model(data[0].double(), data[1]).detach()
    torch.testing.assert_close(torch.from_numpy(infer(model, db, "emb")[:]), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["sage, projected", "sage, max", "gcn, no loops", "gcn, mean", "gat", "gin"])
def test_a_16_bit_model_differs_only_by_rounding(db, data, name, dtype):
    model = MODELS[name]().to(dtype).eval()
    found = plain.as_tensor(infer(model, db, "emb")[:])
    expected = model.double()(data[0].to(dtype).double(), data[1]).detach()
    assert found.dtype == dtype
    assert (found - expected).abs().max() < 4 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_slight_dependence_is_refused_at_any_precision(db, data, dtype, monkeypatch):
    first = torch.nn.Linear(10, 10).to(dtype)
    conv = nn.GCNConv(10, 10).to(dtype)
    for layer, words in [
        (lambda x, edges: x + conv(x, edges) / 100, "degrees"),
        (lambda x, edges: torch.cat([1000 * x, conv(x, edges)], 1), "degrees"),
        (lambda x: x - x.mean(0) / 100, "other nodes"),
    ]:
        with pytest.raises(fdb.InvalidInputError, match=words):
            infer([first, layer], db, "emb")
    with pytest.raises(fdb.InvalidInputError, match=r"layer 1 \(Doubled\) has a forward pass of its own"):
        infer([Doubled(10, 8, 2).to(dtype)], db, "emb")
    monkeypatch.setattr(nn.GCNConv, "update", lambda self, inputs: inputs * 1.01)
    with pytest.raises(fdb.InvalidInputError, match="does not compute what its class does"):
        infer(conv, db, "emb")


@pytest.fixture
def weights(db, data, rng):
    """Some are 0, and the repeated self-loops' differ."""
    count = data[1].shape[1]
    with db.write() as tx:
        values = (rng.exponential(size=count) * (rng.random(count) < 0.9)).astype(np.float32)
        tx.put("graph/weight", values)
    return torch.from_numpy(values)


class Handing(nn.GraphConv):
    def forward(self, *given, **named):
        return super().forward(*given, **named).tanh()


WEIGHTED = {
    "gcn": lambda: nn.GCN(10, 16, 2, 4),
    "gcn, improved": lambda: nn.GCN(10, 16, 2, 4, improved=True),
    "gcn, no loops": lambda: nn.GCNConv(10, 4, add_self_loops=False),
    "gcn, mean": lambda: nn.GCNConv(10, 4, aggr="mean"),
    **{
        f"gcn, plain {aggr}": functools.partial(nn.GCN, 10, 8, 2, normalize=False, aggr=aggr)
        for aggr in ("add", "mean", "max", "min")
    },
    "graph": lambda: nn.GraphConv(10, 4, aggr="mean"),
    "le": lambda: nn.LEConv(10, 4),
    "own layers": lambda: Weighing(10, 8, 2, jk="cat"),
    "subclass": lambda: Handing(10, 4),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WEIGHTED)
def test_a_model_that_takes_weights_gets_the_stored_ones(db, data, weights, tight, name, device):
    model = WEIGHTED[name]()
    assert_close(infer(model, db, "emb", memory="4x", device=device), model(*data, weights).detach())
    assert_close(infer([model], db, "bare", weight=None, memory="4x", device=device), model(*data).detach())


def test_the_last_self_loop_counts_though_a_hub_spans_strips(db, data, rng, tight):
    edge_index = torch.cat([torch.full((2, 2), 17), data[1][:, data[1][0] != 17]], 1)
    model = nn.GCNConv(10, 4)
    weights = torch.from_numpy(rng.random(edge_index.shape[1], np.float32))
    weights[:2] = torch.tensor([500, 50])
    with db.write() as tx:
        tx.put_graph("graph", edge_index, 300)
        tx.put("graph/edge_weight", weights[:, None])
    assert_close(infer(model, db, "emb", memory="4x"), model(data[0], edge_index, weights).detach())


def test_weights_go_only_where_the_model_sends_them(db, data, weights, tight):
    deaf = with_part(Weighing(10, 10, 1), "supports_edge_weight", False)
    sage = nn.SAGEConv(10, 10)
    gcn = nn.GCNConv(10, 4)
    x, edge_index = data
    expected = gcn(sage(deaf(x, edge_index, weights), edge_index), edge_index, weights)
    assert_close(infer([deaf, sage, gcn], db, "emb", memory="4x"), expected.detach())


def test_a_callable_gets_the_named_weights_of_the_edges_that_remain(db, data, weights, tight):
    def weighted_sum(x, edges, edge_weight):
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * edge_weight[:, None])

    signs = np.arange(len(weights)) % 5 - 2
    with db.write() as tx:
        tx.put("graph/sign", signs)
        tx.remove_edges("graph", np.arange(100))
    matrix = np.zeros((300, 300), np.float32)
    np.add.at(matrix, (data[1][1, 100:], data[1][0, 100:]), signs[100:])
    assert_close(plain.infer([weighted_sum], db, "emb", weight="graph/sign"), torch.from_numpy(matrix) @ data[0])


@pytest.mark.parametrize(
    ("make", "weight", "words"),
    [
        (lambda: nn.GraphSAGE(10, 8, 2), "graph/weight", "no layer takes"),
        (lambda: nn.GCN(10, 8, 2), "nope", "names no table"),
        (lambda: nn.GCN(10, 8, 2), "x", "needs one for each"),
        (lambda: nn.GCN(10, 8, 2), False, "a table's name"),
        (lambda: nn.GCN(10, 8, 2), "graph/negative", "not negative"),
        (lambda: [lambda x, edges, **rest: x], "auto", "cannot tell"),
        (lambda: nn.GAT(10, 8, 2, edge_dim=1), "auto", "edge_dim=1"),
        (lambda: [lambda x, e, edge_weight: x / edge_weight.max()], "auto", "more than the edges into a node"),
    ],
)
def test_weights_that_cannot_be_honoured_are_refused(db, weights, make, weight, words):
    with db.write() as tx:
        tx.put("graph/negative", -weights)
    with pytest.raises(fdb.Error, match=words):
        infer(make(), db, "emb", weight=weight)


FEATURED = {
    "gat": lambda: nn.GAT(10, 8, 2, edge_dim=10),
    "gat, deaf": lambda: nn.GAT(10, 8, 2),
    "gat, v2": lambda: nn.GATv2Conv(10, 8, heads=2, edge_dim=10),
    "transformer": lambda: nn.TransformerConv(10, 8, edge_dim=10),
    "gen": lambda: nn.GENConv(10, 10),
    "gine": lambda: nn.GINEConv(torch.nn.Linear(10, 8)),
}


@pytest.mark.parametrize("name", FEATURED)
def test_a_layer_gets_the_features_of_the_edges_that_remain(db, data, rng, tight, name):
    model = FEATURED[name]().eval()
    x, edge_index = data
    with db.write() as tx:
        tx.put("graph/edge_attr", rng.standard_normal((edge_index.shape[1], 10)), "int8")
        tx.remove_edges("graph", np.arange(100))
    features = torch.from_numpy(db["graph/edge_attr"][100:]).float()
    assert_close(infer(model, db, "emb", memory="4x"), model(x, edge_index[:, 100:], edge_attr=features).detach())
    assert db.schema.tables["emb"].derived_from == ("x", "graph", "graph/edge_attr")[: 2 if "deaf" in name else 3]


def test_edge_features_are_chosen_or_refused(db, data, weights):
    model = nn.GATConv(10, 8, edge_dim=1)
    assert_close(infer(model, db, "emb", edge_attr="graph/weight"), model(*data, weights).detach())
    with db.write() as tx:
        tx.put("graph/edge_attr", weights[:, None])
    assert_close(infer(model, db, "bare", edge_attr=None, weight=None), model(*data).detach())
    for layers, options, words in [
        (model, {"edge_attr": "x"}, "is not one of the .* edge ids"),
        (nn.GAT(10, 8, 2), {"edge_attr": "graph/edge_attr"}, "no layer takes an argument edge_attr"),
        ([lambda x, edges, **rest: x], {"weight": None}, "whether it wants the features"),
        ([lambda x, edges, edge_attr: x + edge_attr.mean()], {}, "more than the edges into a node"),
    ]:
        with pytest.raises(fdb.InvalidInputError, match=words):
            infer(layers, db, "other", **options)


def test_a_callable_gets_none_for_the_edge_tables_that_the_store_lacks(db, data):
    def counted(x, edges, edge_weight, edge_attr):
        return x + (edge_weight is None) + (edge_attr is None)

    assert_close(plain.infer([counted], db, "emb"), data[0] + 2)


def test_held_out_edges_and_times_need_a_choice(db, data, weights, rng, tight):
    model = nn.GCN(10, 8, 2)
    x, edge_index = data
    parts = rng.integers(0, 3, len(weights))
    with db.write() as tx:
        tx.put("graph/time", parts)
    with pytest.raises(fdb.InvalidInputError, match=r"future, by the times in 'graph/time'.*message_edges=\"all\""):
        infer(model, db, "emb")
    with db.write() as tx:
        tx.put("graph/train_mask", parts == 0)
        tx.put("graph/val_mask", parts == 1)
    with pytest.raises(fdb.InvalidInputError, match=r'holds out; say message_edges="train"'):
        infer(model, db, "emb")
    choices = [("all", parts < 3), (parts == 2, parts == 2), (parts > 2, parts > 2), (("train", "val"), parts < 2)]
    for given, kept in [*choices, ("train", parts == 0)]:
        found = infer(model, db, "emb", message_edges=given, memory="4x", replace=True)
        assert_close(found, model(x, edge_index[:, kept], weights[kept]).detach())
    assert db.schema.tables["emb"].derived_from == ("x", "graph", "graph/weight", "graph/train_mask")


def test_nothing_is_overwritten_unasked_or_left_by_a_failure(db, data, tight, monkeypatch):
    model = nn.GraphSAGE(10, 8, 2, aggr="max")
    before = files_of(db.path)
    with pytest.raises(fdb.InvalidInputError, match="exists"):
        infer(model, db, "x")
    with pytest.raises(fdb.InvalidInputError, match="abacus"):
        infer(model, db, "emb", device="abacus")
    monkeypatch.setattr(_run, "LEAST_HUB_BYTES", 1000)
    with pytest.raises(fdb.InvalidInputError, match="node 17 take over"):
        infer([nn.SAGEConv(10, 10), model], db, "emb")
    assert files_of(db.path) == before
    assert_close(infer(model, db, "x", memory="10x", replace=True), model(*data).detach())


@pytest.mark.parametrize("kind", [nn.GCN, nn.GAT])
def test_a_web_crawl(db, crawl, kind):
    torch.manual_seed(0)
    x = torch.randn(crawl.max() + 1, 4)
    model = kind(4, 4, 2)
    with db.write() as tx:
        tx.put("x", x)
        tx.put_graph("graph", crawl)
    with torch.no_grad():
        assert_close(infer(model, db, "emb"), model.double()(x.double(), torch.from_numpy(crawl)).float())
