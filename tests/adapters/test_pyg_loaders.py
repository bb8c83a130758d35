import collections

import numpy as np
import pytest
import torch
from torch_geometric.loader import LinkLoader, LinkNeighborLoader, NeighborLoader, NodeLoader
from torch_geometric.sampler import NumNeighbors
from torch_geometric.utils import k_hop_subgraph, subgraph

import featuredb as fdb
from featuredb.adapters.pyg import FeatureStore, GraphStore, NeighborSampler

WRITES = ("author", "writes", "paper")
CITES = ("paper", "cites", "paper")


def node_loader(db, fanout, seeds, *, sampler=None, **options):
    features = FeatureStore(db)
    sampler = NeighborSampler(db, fanout, **(sampler or {}))
    return NodeLoader((features, GraphStore(db)), sampler, seeds, transform=features.add_edge_features, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 1, "filter_per_worker": False}],
    ids=["inline", "workers", "main"],
)
def test_batches_hold_the_right_rows_and_edges(either, check_batch, options):
    db, data, seeds = either
    features = FeatureStore(db)
    found = []
    loader = NeighborLoader(
        (features, GraphStore(db)),
        [3, 2],
        neighbor_sampler=NeighborSampler(db, [3, 2]),
        input_nodes=seeds,
        batch_size=8,
        transform=features.add_edge_features,
        **options,
    )
    for batch in loader:
        check_batch(batch, data)
        assert batch.num_edges > 0
        part = batch[seeds[0]] if isinstance(seeds, tuple) else batch
        found.append(part.n_id[: part.batch_size])
    assert torch.equal(torch.cat(found), seeds[1] if isinstance(seeds, tuple) else seeds)


def test_spawned_workers(heterogeneous, check_batch):
    db, data = heterogeneous
    batches = list(node_loader(db, [2], "author", batch_size=25, num_workers=1, multiprocessing_context="spawn"))
    assert [batch["author"].batch_size for batch in batches] == [25, 15]
    for batch in batches:
        check_batch(batch, data)


@pytest.mark.parametrize("disjoint", [False, True])
def test_each_hop_draws_its_fanout_for_each_new_node(heterogeneous, check_batch, disjoint):
    db, data = heterogeneous
    fanouts = collections.defaultdict(lambda: [1, 2, 1], {WRITES: [2, 0, -1]})
    given = NumNeighbors(dict(fanouts), default=[1, 2, 1])
    batch = node_loader(db, given, ("paper", torch.arange(70)), sampler={"disjoint": disjoint})([1, 5, 9, 30])
    check_batch(batch, data)
    for edge_type in data.edge_types:
        src = batch[edge_type[0]]
        edges = batch[edge_type]
        dst = batch[edge_type[2]]
        degree = data[edge_type].edge_index[1].bincount(minlength=data[edge_type[2]].num_nodes)[dst.n_id]
        hop_of_node = torch.arange(4).repeat_interleave(torch.tensor(dst.num_sampled_nodes))
        limit = torch.tensor([n if n >= 0 else 10**6 for n in (*fanouts[edge_type], 0)])[hop_of_node]
        assert torch.equal(edges.edge_index[1].bincount(minlength=len(degree)), torch.minimum(degree, limit))
        assert hop_of_node[edges.edge_index[1]].bincount(minlength=3).tolist() == edges.num_sampled_edges
        assert len(set(zip(edges.edge_index[1].tolist(), edges.e_id.tolist(), strict=True))) == len(edges.e_id)
        if disjoint:
            assert torch.equal(src.batch[edges.edge_index[0]], dst.batch[edges.edge_index[1]])
    for nodes in batch.node_stores:
        keys = nodes.n_id + 1000 * nodes.batch if disjoint else nodes.n_id
        assert len(keys.unique()) == len(keys) > 0


def test_all_neighbours_give_the_k_hop_subgraph(homogeneous):
    db, data = homogeneous
    seeds = torch.tensor([4, 80, 195])
    inner, nodes = (k_hop_subgraph(seeds, hops, data.edge_index, num_nodes=200)[0] for hops in (1, 2))
    edges = torch.isin(data.edge_index[1], inner)
    batch = node_loader(db, [-1, -1], seeds)([0, 1, 2])
    assert torch.equal(batch.n_id.sort().values, nodes)
    assert torch.equal(batch.e_id.sort().values, edges.nonzero().view(-1))

    trees = node_loader(db, [-1, -1], seeds, sampler={"disjoint": True})([0, 1, 2])
    for tree, seed in enumerate(seeds.tolist()):
        expected = k_hop_subgraph(seed, 2, data.edge_index, num_nodes=200)[0]
        assert torch.equal(trees.n_id[trees.batch == tree].sort().values, expected)


def test_induced_and_bidirectional_subgraphs(homogeneous, check_batch):
    db, data = homogeneous
    batch = node_loader(db, [2, 2], torch.arange(20), sampler={"subgraph_type": "induced"})(range(20))
    check_batch(batch, data)
    mask = subgraph(batch.n_id, data.edge_index, num_nodes=200, return_edge_mask=True)[2]
    assert torch.equal(batch.e_id.sort().values, mask.nonzero().view(-1))
    batch = node_loader(db, [2, 2], torch.arange(20), sampler={"subgraph_type": "bidirectional"})(range(20))
    batch.edge_attr = None
    assert batch.num_edges > 40 and batch.is_undirected()


def test_the_seed_of_torch_decides_and_workers_differ(homogeneous):
    def epoch(seed, workers):
        torch.manual_seed(seed)
        loader = node_loader(homogeneous[0], [2, 2], torch.arange(20).repeat(4), batch_size=20, num_workers=workers)
        return [tuple(batch.e_id.tolist()) for batch in loader]

    assert epoch(1, 0) == epoch(1, 0) != epoch(2, 0)
    assert len(set(epoch(1, 2))) == 4


@pytest.mark.parametrize("edge_type", [None, WRITES, CITES])
@pytest.mark.parametrize("mode", [None, "binary", "triplet"])
@pytest.mark.parametrize("disjoint", [False, True])
def test_link_loader_with_negative_samples(request, check_batch, edge_type, mode, disjoint):
    db, data = request.getfixturevalue("heterogeneous" if edge_type else "homogeneous")
    edges = (data[edge_type] if edge_type else data).edge_index[:, :30]
    features = FeatureStore(db)
    loader = LinkLoader(
        (features, GraphStore(db)),
        NeighborSampler(db, [2, 2], disjoint=disjoint),
        edge_label_index=(edge_type, edges),
        neg_sampling=mode and {"mode": mode, "amount": 2},
        batch_size=10,
        transform=features.add_edge_features,
    )
    for batch, positive in zip(loader, edges.split(10, dim=1), strict=True):
        check_batch(batch, data)
        src, labels, dst = (batch[edge_type[0]], batch[edge_type], batch[edge_type[2]]) if edge_type else [batch] * 3
        if mode == "triplet":
            ends = src.src_index, dst.dst_pos_index
            assert dst.n_id[dst.dst_neg_index].shape == (10, 2)
        else:
            ends = labels.edge_label_index[:, :10]
            assert mode is None or labels.edge_label.tolist() == [1] * 10 + [0] * 20
        assert torch.equal(torch.stack([src.n_id[ends[0]], dst.n_id[ends[1]]]), positive)


def test_link_neighbor_loader_over_a_whole_edge_type(heterogeneous, check_batch):
    db, data = heterogeneous
    stores = (FeatureStore(db), GraphStore(db))
    sampler = NeighborSampler(db, [2])
    loader = LinkNeighborLoader(stores, [2], WRITES, neighbor_sampler=sampler, batch_size=160, num_workers=1)
    (batch,) = loader
    check_batch(batch, data, edge_features=False)
    row, col = batch[WRITES].edge_label_index
    assert torch.equal(torch.stack([batch["author"].n_id[row], batch["paper"].n_id[col]]), data[WRITES].edge_index)


def test_a_relation_may_omit_the_last_nodes(db):
    with db.write() as tx:
        tx.put_graph("a/near/b", np.array([[0], [1]]), num_nodes=(1, 2))
        tx.put_graph("a/far/b", np.array([[2], [4]]), num_nodes=(3, 5))
    batch = node_loader(db, [-1], "b")([4, 1])
    assert batch["a", "near", "b"].edge_index[1].tolist() == [1]
    assert batch["a"].n_id[batch["a", "far", "b"].edge_index[0]].tolist() == [2]


@pytest.mark.parametrize("fanout", [3, [-2], [1.5], {("no", "such", "type"): [1]}, {WRITES: [1]}, "12"])
def test_bad_fanouts(either, fanout):
    with pytest.raises(fdb.InvalidInputError, match="num_neighbors"):
        NeighborSampler(either[0], fanout)


def test_bad_seeds(heterogeneous):
    db, _ = heterogeneous
    with pytest.raises(fdb.InvalidInputError, match="'author'"):
        node_loader(db, [1], torch.arange(3))([0])
    with pytest.raises(fdb.OutOfRangeError, match="id 40"):
        node_loader(db, [1], ("author", torch.tensor([40])))([0])
    with pytest.raises(fdb.InvalidInputError, match="temporal"):
        node_loader(db, [1], "author", input_time=torch.arange(40))([0])


def test_a_store_without_the_graph(db):
    with pytest.raises(fdb.NotFoundError, match="no graph called 'follows'"):
        NeighborSampler(db, [1], graph="follows")
