"""Times, weights, replacement and hidden targets, through the loaders."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from torch_geometric.loader import NodeLoader

import featuredb as fdb
from featuredb.adapters.pyg import FeatureStore, GraphStore, LinkNeighborLoader, NeighborLoader, NeighborSampler

WRITES = ("author", "writes", "paper")
WRITTEN = ("paper", "rev_writes", "author")
CITES = ("paper", "cites", "paper")


def put(db, tables):
    with db.write() as tx:
        for name, rows in tables.items():
            tx.put(name, rows)


def pairs_of(batch, key=None):
    src, edges, dst = (batch[key[0]], batch[key], batch[key[2]]) if key else [batch] * 3
    return set(zip(src.n_id[edges.edge_index[0]].tolist(), dst.n_id[edges.edge_index[1]].tolist(), strict=True))


@pytest.mark.parametrize(
    ("attr", "timed"), [("time", "nodes"), ("edge_time", "edges"), ("time", "both"), ("edge_time", "both")]
)
@pytest.mark.parametrize("strategy", ["uniform", "last"])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_no_seed_sees_its_future_or_loses_its_past(homogeneous, check_batch, attr, timed, strategy, is_indexed):
    db, data = homogeneous
    of_nodes = torch.randint(20, (200,))
    of_edges = torch.randint(20, (900,))
    put(db, {"time": of_nodes, "graph/time": of_edges})
    of_sources = of_nodes[data.edge_index[0]]
    edge_times = {"nodes": of_sources, "edges": of_edges, "both": torch.maximum(of_sources, of_edges)}[timed]
    given = None if attr == "time" else "time"
    with db.write() as tx:
        if timed != "both":
            tx.declare("graph" if timed == "nodes" else "nodes", time=False)
        tx.index_graph(time={"time": "time", "edge_time": "graph/time"}[attr] if is_indexed else None)
    loader = NeighborLoader(db, [3, 2], None, given, time_attr=attr, temporal_strategy=strategy, batch_size=50)
    assert ("index_graph" in str(loader.explain())) != is_indexed
    for batch in loader:
        check_batch(batch, data)
        seeds = batch.n_id[:50]
        assert (edge_times[batch.e_id] <= of_nodes[seeds][batch.batch[batch.edge_index[1]]]).all()
        assert torch.equal(batch.edge_time, of_edges[batch.e_id])
        for at, seed in enumerate(seeds):
            past = edge_times[(data.edge_index[1] == seed) & (edge_times <= of_nodes[seed])].sort().values[-3:]
            drawn = edge_times[batch.e_id[batch.edge_index[1] == at]].sort().values
            assert len(drawn) == len(past) and (strategy == "uniform" or torch.equal(drawn, past))


@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_typed_links_and_their_negatives_follow_node_times(heterogeneous, check_batch, mode):
    db, data = heterogeneous
    times = torch.arange(70)
    put(db, {"paper/time": times})
    options = {"edge_label_time": torch.full((160,), 9), "time_attr": "time", "neg_sampling": mode, "batch_size": 80}
    for batch in LinkNeighborLoader(db, [3, 3], WRITES, **options):
        check_batch(batch, data)
        assert times[batch["paper"].n_id[80:]].max() <= 9 and batch[WRITES].num_edges > 80


def test_weights_and_replacement(either, check_batch):
    db, data, seeds = either
    key = CITES if isinstance(seeds, tuple) else None
    put(db, {"paper/cites/paper/weight" if key else "graph/weight": torch.arange(200 if key else 900) % 2})
    (batch,) = NeighborLoader(db, [7], seeds, weight_attr="edge_weight", replace=True, batch_size=99)
    check_batch(batch, data)
    edges = batch[key] if key else batch
    assert edges.edge_weight.unique().tolist() == [1] and set(edges.edge_index[1].bincount().tolist()) == {0, 7}


@pytest.mark.parametrize("key", [None, WRITES])
@pytest.mark.parametrize("kind", ["directional", "induced", "bidirectional"])
def test_targets_and_their_reverses_can_be_left_out(db, key, kind):
    edges = torch.randint(40, (2, 300))
    with db.write() as tx:
        if key:
            tx.put_graph("/".join(WRITES), edges, (40, 40))
            tx.put_graph("/".join(WRITTEN), edges.flip(0), (40, 40))
        else:
            tx.put_graph("graph", torch.cat([edges, edges.flip(0)], 1), 40)
    targets = set(map(tuple, edges[:, :30].T.tolist()))
    found = []
    for excludes in (False, True):
        options = {"batch_size": 30, "subgraph_type": kind, "exclude_targets": excludes}
        (batch,) = LinkNeighborLoader(db, [-1], (key, edges[:, :30]), **options)
        found.append(pairs_of(batch, key) | {pair[::-1] for pair in pairs_of(batch, key and WRITTEN)})
    assert targets <= found[0]
    assert found[1] == found[0] - targets - (set() if key else {pair[::-1] for pair in targets})


def test_typed_bidirectional_edges_keep_their_features(db):
    writes = torch.randint(30, (2, 150))
    cites = torch.randint(30, (2, 90))
    graphs = {WRITES: writes, WRITTEN: writes.flip(0)[:, torch.randperm(150)], CITES: cites}
    with db.write() as tx:
        for key, edges in graphs.items():
            tx.put_graph("/".join(key), edges, (30, 30))
            tx.put("/".join(key) + "/edge_attr", edges.T.contiguous())
    features = FeatureStore(db)
    sampler = NeighborSampler(db, [2, 2], subgraph_type="bidirectional")
    remote = NodeLoader((features, GraphStore(db)), sampler, "paper", transform=features.add_edge_features)
    streamed = NeighborLoader(db, [2, 2], "paper", subgraph_type="bidirectional", batch_size=5)
    for batch in (remote(range(5)), next(iter(streamed))):
        assert pairs_of(batch, WRITES) == {pair[::-1] for pair in pairs_of(batch, WRITTEN)}
        for key in graphs:
            ends = torch.stack([batch[key[2 * at]].n_id[batch[key].edge_index[at]] for at in (0, 1)], 1)
            order = (lambda pairs: pairs.sort(1).values) if key == CITES else (lambda pairs: pairs)
            assert len(ends) > 5 and torch.equal(order(batch[key].edge_attr), order(ends))


def test_a_sampler_must_be_told_of_times_and_warns_of_weights(homogeneous):
    db, _ = homogeneous
    put(db, {"time": torch.arange(200), "graph/weight": torch.ones(900)})
    with pytest.raises(fdb.InvalidInputError, match="time_attr=None"):
        NeighborSampler(db, [2], weight_attr=None)
    with pytest.warns(UserWarning, match="'graph/weight'.*weight_attr"):
        NeighborSampler(db, [2], time_attr="time")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        NeighborLoader(db, [2], time_attr=None)
        sampler = pickle.loads(pickle.dumps(NeighborSampler(db, [-1], time_attr="time", weight_attr=None)))
    assert NodeLoader((FeatureStore(db), GraphStore(db)), sampler, torch.arange(100))(range(100)).time.max() == 99


def test_typed_nodes_without_edges(db):
    x = torch.randn(9, 2)
    put(db, {"paper/x": x})
    remote = NodeLoader((FeatureStore(db), GraphStore(db)), NeighborSampler(db, [2]), "paper", batch_size=9)
    for (batch,) in (remote, NeighborLoader(db, [2], "paper", batch_size=9)):
        assert torch.equal(batch["paper"].x, x)


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_removing_a_stored_view_keeps_the_graph(homogeneous, layout):
    db, _ = homogeneous
    graphs = GraphStore(db)
    getattr(graphs, layout)(store=True)
    assert graphs.remove_edge_index(None, layout) and not graphs.remove_edge_index(None, "csr")
    assert db.graphs() == ["graph"]
    assert graphs.remove_edge_index(None, "csc") and db.graphs() == []


def test_pyg_is_told_that_edges_are_sorted_only_if_they_are_by_time(homogeneous):
    db, data = homogeneous
    assert not GraphStore(db).get_all_edge_attrs()[0].is_sorted
    times = torch.randint(99, (200,))
    put(db, {"time": times})
    graphs = GraphStore(db)
    row, colptr, perm = graphs.csc()
    assert graphs.get_all_edge_attrs()[0].is_sorted and torch.equal(data.edge_index[0, perm], row)
    assert all((np.diff(times[part]) >= 0).all() for part in row.tensor_split(colptr[1:-1]))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (NeighborLoader, {"time_attr": "edge_time"}, "needs input_time"),
        (NeighborLoader, {"time_attr": "when"}, "names no node or edge table"),
        (NeighborLoader, {"weight_attr": "y"}, "names no edge table"),
        (NeighborLoader, {"weight_attr": "edge_attr"}, r"shape \(900, 3\)"),
        (NeighborLoader, {"time_attr": "time", "subgraph_type": "induced"}, "disjoint and induced"),
        (NeighborLoader, {"time_attr": "time", "input_time": [1, 2]}, "200 seeds"),
        (NeighborLoader, {"exclude_targets": True}, "for LinkNeighborLoader"),
        (LinkNeighborLoader, {"time_attr": "time"}, "needs edge_label_time"),
        (NeighborLoader, {"time_attr": "y"}, "leave 'graph' unlimited, though table 'graph/time'"),
        (LinkNeighborLoader, {"edge_label_time": "time", "time_attr": None}, "needs time_attr"),
        (LinkNeighborLoader, {}, 'time_attr="time".*time_attr=None'),
    ],
)
def test_rules_that_cannot_hold_are_refused(homogeneous, kind, options, message):
    put(homogeneous[0], {"graph/time": torch.arange(900)})
    with pytest.raises(fdb.Error, match=message):
        kind(homogeneous[0], [2], **options)


@pytest.mark.parametrize("memory", ["10%", "9MiB", None])
@pytest.mark.parametrize("links", [False, True])
def test_a_graph_on_disk_gives_the_same_batches(either, monkeypatch, memory, links):
    monkeypatch.setattr("featuredb.sampling.walk.POOL_BYTES", 0)
    db, _, seeds = either
    options = {"batch_size": 9, "shuffle": True, "seed": 1, "disjoint": True}
    kind, given = (
        (LinkNeighborLoader, WRITES if isinstance(seeds, tuple) else None) if links else (NeighborLoader, seeds)
    )
    options |= {"neg_sampling": "binary", "exclude_targets": True} if links else {}
    mapped = kind(db, [3, 2], given, **options)
    on_disk = kind(db, [3, 2], given, io="pread", memory=memory, **options)
    assert "sampled from disk" in str(on_disk.explain()) and "sampled from disk" not in str(mapped.explain())
    for one, other in zip([*mapped, *mapped], [*on_disk, *on_disk], strict=True):
        for expected, found in zip(one.stores, other.stores, strict=True):
            assert set(expected) == set(found)
            assert all(torch.equal(torch.as_tensor(expected[key]), torch.as_tensor(found[key])) for key in expected)


def test_a_graph_that_does_not_fit_shares_the_loaders_memory(db, monkeypatch):
    with db.write() as tx:
        tx.put("x", torch.zeros(50_000, 16))
        tx.put_graph("graph", torch.randint(50_000, (2, 400_000)))
    monkeypatch.setattr("featuredb.io.backend.memory_limit", lambda: 4 << 20)
    told = NeighborLoader(db, [2], memory="50%").explain()
    assert "sampled from disk" in str(told)
    assert told["memory_budget"] == pytest.approx(0.6 * 0.5 * (3.2e6 + 3.6e6), rel=0.01)
