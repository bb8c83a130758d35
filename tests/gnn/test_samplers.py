import tracemalloc

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import connected_components

import featuredb as fdb
import gnn

PARENTS = np.array([5, 17, 8, 11, 200, 203, 14, 295])
DRAWS = 3000


@pytest.fixture
def view(db):
    return gnn.GraphView(db.graph("graph"))


@pytest.fixture(params=["bi-diffusion", "fastgcn", "adaptive", "node-wise", "full"])
def sampler(request, db):
    return {
        "bi-diffusion": gnn.BiDiffusionSampler(6),
        "fastgcn": gnn.FastGCNSampler(6),
        "adaptive": gnn.AdaptiveSampler(db["x"], 6),
        "node-wise": gnn.NodeWiseSampler(2),
        "full": gnn.FullSampler(),
    }[request.param]


def equation_6(adjacency, parents):
    p = adjacency / np.maximum(adjacency.sum(1, keepdims=True), 1)
    gamma = p[:, parents].sum(1)
    lambda_ = p[parents].sum(0) / len(parents)
    return gamma * lambda_ / (gamma * lambda_).sum()


def scores_by_node(sampler, view, parents):
    src, dst = view.edges(parents)
    nodes, src = view.number(parents, src)
    scores = np.zeros(view.num_nodes)
    scores[nodes] = sampler.scores(view, nodes, src, dst)
    return scores, nodes


def test_bi_diffusion_scores_match_dense_equations(view, adjacency):
    scores, _ = scores_by_node(gnn.BiDiffusionSampler(), view, PARENTS)
    np.testing.assert_allclose(scores / scores.sum(), equation_6(adjacency, PARENTS), atol=1e-12)


def test_fastgcn_scores_are_squared_column_norms(view, adjacency):
    looped = adjacency + np.eye(300)
    normalised = looped / np.sqrt(np.outer(looped.sum(1), looped.sum(1)))
    scores, nodes = scores_by_node(gnn.FastGCNSampler(), view, PARENTS)
    np.testing.assert_allclose(scores[nodes], (normalised**2).sum(0)[nodes], rtol=1e-5)


@pytest.mark.parametrize("held_bytes", [1, 100, 1 << 20])
def test_adaptive_scores_follow_the_learned_function(db, view, data, adjacency, held_bytes, monkeypatch):
    monkeypatch.setattr(gnn.samplers, "_SCORED_BYTES", held_bytes)
    sampler = gnn.AdaptiveSampler(db["x"])
    sampler.samples = 3
    rng = np.random.default_rng(0)
    sampler.sample(view, PARENTS, 2, rng)
    scores_by_node(sampler, view, PARENTS)
    sampler.weight.data = torch.arange(8.0)  # nothing from the older weights may be remembered
    scores, _ = scores_by_node(sampler, view, PARENTS)
    expected = adjacency[PARENTS].sum(0) * (np.abs(data["x"] @ np.arange(8) + 1) + 0.1)
    np.testing.assert_allclose(scores, expected, rtol=1e-4)


def test_an_adaptive_sample_equals_its_layers_chosen_one_by_one(db, view):
    sampler = gnn.AdaptiveSampler(db["x"], 5)
    sampler.weight.data = torch.arange(8.0)
    sample = sampler.sample(view, PARENTS, 3, np.random.default_rng(0))
    nodes = PARENTS
    rng = np.random.default_rng(0)
    for block in reversed(sample.blocks):
        nodes, _, _, importance = sampler.choose(view, nodes, rng)
        np.testing.assert_allclose(block.importance, importance, rtol=1e-4)
    np.testing.assert_array_equal(sample.n_id, nodes)


def test_adaptive_loss_is_least_where_scores_follow_the_messages(db):
    messages = torch.tensor([[0.0], [1.0], [2.0], [4.0]])
    block = gnn.Block(torch.arange(1, 4), torch.zeros(3, dtype=torch.int64), torch.ones(3), torch.ones(4), num_dst=1)
    x = torch.eye(4, 8)
    sampler = gnn.AdaptiveSampler(db["x"])
    optimizer = torch.optim.SGD(sampler.parameters(), lr=0.5)
    for _ in range(200):
        optimizer.zero_grad()
        sampler.loss(block, x, messages).backward()
        optimizer.step()
    gain = (sampler.weight[1:4] + sampler.bias).abs().detach() + 0.1
    np.testing.assert_allclose(gain / gain[0], [1, 2, 4], rtol=0.02)


@pytest.mark.parametrize("samples", [1, 4, 18])
def test_nodes_are_drawn_as_often_as_equation_6_says(view, adjacency, samples):
    q = equation_6(adjacency, PARENTS)
    q[PARENTS] = 0
    expected = np.zeros(300)
    for _ in range(samples):  # a node cannot be more than certain, so its excess goes to the others
        free = expected < 1
        expected[free] = np.minimum(q[free] / q[free].sum() * (samples - (~free).sum()), 1)
    assert (expected == 1).any() == (samples == 18)

    rng = np.random.default_rng(0)
    sampler = gnn.BiDiffusionSampler(samples)
    counts = np.zeros(300)
    for _ in range(DRAWS):
        drawn = sampler.choose(view, PARENTS, rng)[0][len(PARENTS) :]
        assert len(drawn) == samples
        counts[drawn] += 1
    assert (np.abs(counts / DRAWS - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / DRAWS)).all()


def test_importance_makes_each_edge_count_once_on_average(view, adjacency, sampler):
    rng = np.random.default_rng(0)
    total = np.zeros((len(PARENTS), 300))
    for _ in range(DRAWS):
        nodes, src, dst, importance = sampler.choose(view, PARENTS, rng)
        total[dst, nodes[src]] += importance
    np.testing.assert_allclose(total / DRAWS, adjacency[PARENTS], atol=0.3)
    assert total.sum() / DRAWS == pytest.approx(adjacency[PARENTS].sum(), rel=0.02)


def test_layers_nest_and_hold_only_true_edges(view, adjacency, sampler):
    sample = sampler.sample(view, PARENTS, 3, np.random.default_rng(0))
    assert sample.n_id[: len(PARENTS)].tolist() == PARENTS.tolist()
    assert len(set(sample.n_id)) == len(sample.n_id)
    sizes = [len(sample.n_id)] + [block.num_dst for block in sample.blocks]
    assert sizes[-1] == len(PARENTS)
    for size, block in zip(sizes, sample.blocks, strict=False):
        src = block.src.numpy()
        dst = block.dst.numpy()
        assert src.max() < size and dst.max() < block.num_dst and (np.diff(dst) >= 0).all()
        assert adjacency[sample.n_id[dst], sample.n_id[src]].all()
        assert block.degree.tolist() == adjacency.sum(1)[sample.n_id[:size]].tolist()
        if isinstance(sampler, gnn.NodeWiseSampler):
            parents_degree = block.degree[: block.num_dst].numpy()
            assert np.bincount(dst, minlength=block.num_dst).tolist() == np.minimum(parents_degree, 2).tolist()


def test_isolated_seeds_give_empty_blocks(view, sampler):
    sample = sampler.sample(view, np.array([295, 291]), 2, np.random.default_rng(0))
    assert sample.n_id.tolist() == [295, 291]
    assert [len(block.src) for block in sample.blocks] == [0, 0]


@pytest.mark.parametrize("sampler", [gnn.BiDiffusionSampler(6), gnn.FastGCNSampler(6)])
def test_a_sample_allocates_nothing_as_large_as_the_graph(store, data, sampler):
    with fdb.open(store({"graph": data["graph"]}, num_nodes=1_000_000)) as db:
        view = gnn.GraphView(db.graph("graph"))
        rng = np.random.default_rng(0)
        sampler.sample(view, PARENTS, 3, rng)
        tracemalloc.start()
        sampler.sample(view, PARENTS, 3, rng)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 100_000


def test_induced_view_drops_outsiders_and_self_loops(store, data, adjacency, monkeypatch):
    monkeypatch.setattr("gnn.graphs._SCAN_EDGES", 50)
    monkeypatch.setattr("gnn.graphs._SCAN_NODES", 70)
    loops = np.tile(np.arange(300), (2, 1))
    inside = np.arange(300) % 4 == 0
    with fdb.open(store({"graph": np.concatenate([data["graph"], loops], axis=1)})) as db:
        view = gnn.GraphView(db.graph("graph"), lambda src, dst: (inside[src] * inside[dst]) > 0)
        expected = adjacency * np.outer(inside, inside)
        assert view.degree.tolist() == expected.sum(1).tolist()
        label = connected_components(expected)[1]
        assert ((view.components[:, None] == view.components) == (label[:, None] == label)).all()
