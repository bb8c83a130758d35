import numpy as np
import pytest
import torch
from torch.nn import functional
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

import gnn
from gnn.ops import Linear, dropout, propagate

SEEDS = np.array([*range(0, 60, 2), 295])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def one_layer(db, sampler):
    sample = sampler.sample(gnn.GraphView(db.graph("graph")), SEEDS, 1, np.random.default_rng(0))
    return sample.n_id, sample.blocks[0]


def assert_same_values_and_gradients(found, expected, inputs):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(found)
    gradients = [torch.autograd.grad(out, inputs, direction) for out in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gcn", "mean", "attention"])
def test_full_neighbourhoods_match_pyg(db, data, kind):
    if kind == "gcn":
        layer = gnn.GCNAggregator(8, 6)
        conv = GCNConv(8, 6)
        conv.lin.weight = layer.linear.weight
        conv.bias = layer.linear.bias
    elif kind == "mean":
        layer = gnn.MeanAggregator(8, 6)
        conv = SAGEConv(8, 6)
        conv.lin_l = layer.linear
        conv.lin_r = layer.root
    else:
        layer = gnn.AttentionAggregator(8, 6, heads=2, mode="neighbors")
        conv = GATConv(8, 3, heads=2)
        conv.lin.weight = layer.linear.weight
        conv.bias = layer.linear.bias
        vectors = torch.cat([conv.att_dst, conv.att_src])
        layer.score.weight.data = torch.einsum("khd,hdi->khi", vectors, conv.lin.weight.view(2, 3, 8)).flatten(0, 1)
    x = torch.tensor(data["x"], requires_grad=True)
    n_id, block = one_layer(db, gnn.FullSampler())
    assert_same_values_and_gradients(layer(x[n_id], block), conv(x, torch.tensor(data["graph"]))[SEEDS], [x])


def test_gcn_weights_follow_equation_3(db, data, adjacency):
    n_id, block = one_layer(db, gnn.BiDiffusionSampler(5))
    looped = adjacency + np.eye(300)
    normalised = looped / np.sqrt(np.outer(looped.sum(1), looped.sum(1)))
    p = adjacency / np.maximum(adjacency.sum(1, keepdims=True), 1)
    q = p[:, SEEDS].sum(1) * p[SEEDS].sum(0)
    q[SEEDS] = 0
    importance = np.concatenate([np.ones(len(SEEDS)), q.sum() / (5 * q[n_id[len(SEEDS) :]])])
    mixed = torch.tensor((normalised[np.ix_(SEEDS, n_id)] * importance) @ data["x"][n_id], dtype=torch.float32)
    layer = gnn.GCNAggregator(8, 6)
    torch.testing.assert_close(layer(torch.tensor(data["x"][n_id]), block), layer.linear(mixed))


@pytest.mark.parametrize(("scale", "root"), [(1, True), (30, False)])
@pytest.mark.parametrize("mode", ["paper", "neighbors", "biased"])
def test_attention_matches_dense_equations(db, data, adjacency, mode, scale, root):
    n_id, block = one_layer(db, gnn.BiDiffusionSampler(20))
    layer = gnn.AttentionAggregator(8, 6, heads=2, mode=mode, samples=15, root=root)
    parents = len(SEEDS)
    layer.score.weight.data *= scale
    x = torch.tensor(data["x"][n_id], requires_grad=True)
    is_self = torch.eye(parents, len(n_id)).bool()
    linked = torch.tensor(adjacency[np.ix_(SEEDS, n_id)] > 0)
    drawn = (torch.arange(len(n_id)) >= parents) & (torch.arange(len(n_id)) < parents + 15)
    seen = is_self | {"paper": drawn, "neighbors": linked, "biased": drawn | linked}[mode]
    if mode == "biased":
        layer.kind_bias.data.normal_()

    heads = []
    for head in range(2):
        as_dst = x[:parents] @ layer.score.weight[head]
        as_src = x @ layer.score.weight[2 + head]
        scores = functional.leaky_relu(as_dst[:, None] + as_src, 0.2)
        if mode == "biased":
            scores = scores + layer.kind_bias[head][torch.where(is_self, 0, torch.where(linked, 1, 2))]
        heads.append(scores.masked_fill(~seen, -torch.inf).softmax(1) @ layer.linear(x)[:, 3 * head : 3 * head + 3])
    of_root = x[:parents] @ layer.root.weight.T if root else 0
    assert_same_values_and_gradients(layer(x, block), torch.cat(heads, 1) + of_root, [x, *layer.parameters()])


@pytest.mark.parametrize("edges", [0, 12, 40])
def test_propagate_gradients_with_repeated_and_missing_edges(edges):
    src = torch.randint(4, (edges,))
    dst = torch.randint(2, (edges,)).sort().values
    x = torch.randn(5, 2, 3, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(2, edges, dtype=torch.float64, requires_grad=True)
    expected = x.new_zeros(3, 2, 3).index_add(0, dst, x[src] * weight.T[:, :, None])
    assert_same_values_and_gradients(propagate(x, src, dst, weight, 3), expected, [x, weight])


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.999])
def test_dropout_drops_its_share_everywhere_and_keeps_the_mean(rate):
    out = dropout(torch.ones(50_000, 8), rate)
    np.testing.assert_allclose((out == 0).float().mean(0), rate, atol=0.012)
    assert out.mean() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("rows", [1100, 1152])
def test_bfloat16_linear_matches_float32(rows):
    layer = Linear(8, 4)
    x = torch.randn(rows, 8, requires_grad=True)
    direction = torch.randn(rows, 4)
    in_bfloat16, in_float32 = (
        [out, *torch.autograd.grad(out, [x, *layer.parameters()], direction)]
        for out in (layer(x.bfloat16()).float(), functional.linear(x, layer.weight, layer.bias))
    )
    for rounded, exact in zip(in_bfloat16, in_float32, strict=True):
        assert (rounded - exact).norm() < 0.02 * exact.norm()
