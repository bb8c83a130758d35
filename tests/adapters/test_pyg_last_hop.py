"""`last_hop=`, against NumPy's means and against the same loader with whole last neighbourhoods."""

import json

import numpy as np
import pytest
import torch
from cases import force_method
from torch_geometric.nn import GIN, GraphSAGE, to_hetero

import featuredb as fdb
from featuredb.adapters.pyg import LinkNeighborLoader, NeighborLoader, PlanLoader, record_plan

NODES = 3000
SEEDS = np.r_[NODES - 1, np.arange(0, NODES, 7)]  # the first has no edges


@pytest.fixture
def edges(db, rng):
    edges = rng.integers([[NODES], [NODES - 300]], size=(2, 5 * NODES))
    with db.write() as tx:
        tx.put("x", rng.standard_normal((NODES, 64), np.float32))
        tx.put("y", rng.integers(5, size=NODES))
        tx.put_graph("graph", edges, NODES)
    db.propagate("x", "x1")
    return edges


def loader(db, fanout, **options):
    return NeighborLoader(db, fanout, **{"input_nodes": SEEDS, "batch_size": 16, "seed": 0} | options)


def means(x, edges):
    sums = np.zeros(x.shape)
    np.add.at(sums, edges[1], x[edges[0]])
    return sums / np.maximum(np.bincount(edges[1], minlength=len(x)), 1)[:, None]


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("way", ["mapped", "direct", "scan", "spill", "device"])
def test_stand_ins_follow_a_sample_of_one_hop_less(db, edges, monkeypatch, way, disjoint):
    options = {} if way == "mapped" else {"memory": "60%", "disk": "2x", "io": "pread"}
    options |= {"device": "cpu", "device_memory": "5%"} if way == "device" else {}
    force_method(monkeypatch, way.replace("device", "packing").replace("mapped", "direct"))
    x = db["x"][:]
    y = db["y"][:]
    expected = means(x, edges)
    has_edges = np.isin(np.arange(NODES), edges[1])
    summarised = loader(db, [3, 2, 9], last_hop="x1", disjoint=disjoint, **options)
    for batch, short in [*zip(summarised, loader(db, [3, 2], disjoint=disjoint), strict=True)]:
        real = short.num_nodes
        first = short.num_nodes - short.num_sampled_nodes[-1]
        owners = first + np.flatnonzero(has_edges[short.n_id[first:]])
        assert batch.n_id.tolist() == [*short.n_id.tolist(), *short.n_id[owners].tolist()]
        assert batch.is_summary.tolist() == [False] * real + [True] * len(owners)
        assert batch.num_sampled_nodes == [*short.num_sampled_nodes, len(owners)]
        assert batch.num_sampled_edges == [*short.num_sampled_edges, len(owners)]
        assert batch.e_id.tolist() == [*short.e_id.tolist(), *[-1] * len(owners)]
        assert np.array_equal(batch.edge_index, np.hstack([short.edge_index, [real + np.arange(len(owners)), owners]]))
        assert torch.equal(batch.x[:real], short.x) and np.array_equal(batch.y, y[batch.n_id])
        np.testing.assert_allclose(batch.x[real:], expected[batch.n_id[real:]], atol=1e-5)
        assert not disjoint or batch.batch.tolist() == [*short.batch.tolist(), *short.batch[owners].tolist()]
    assert way in ("mapped", "direct") or summarised.explain()["method"] in ("scan", "packing")


@pytest.mark.parametrize(("kind", "norm"), [(GraphSAGE, "mean"), (GIN, "sum")])
@pytest.mark.parametrize("layers", [1, 3])
def test_a_stock_model_sees_whole_neighbourhoods(db, edges, kind, norm, layers):
    db.propagate("x", "x1", norm=norm, replace=True)
    model = kind(64, 8, layers).eval()
    before = [3] * (layers - 1)
    summarised = loader(db, [*before, 1], last_hop="x1")
    for batch, whole in zip([*summarised, summarised([0])], [*loader(db, [*before, -1]), None], strict=True):
        hops = {
            "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
            "num_sampled_edges_per_hop": batch.num_sampled_edges,
        }
        found = model(batch.x, batch.edge_index, **hops)[: batch.batch_size]
        if whole is None:
            assert not batch.is_summary.any()
        else:
            torch.testing.assert_close(found, model(whole.x, whole.edge_index)[: whole.batch_size], atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    ("dtype", "codec", "given"),
    [("f4", "int8", "f4"), ("f4", "sparse", "f4"), ("f2", None, "f2"), ("u1", None, "f4"), ("f8", None, "f8")],
)
def test_codecs_and_dtypes(db, edges, rng, dtype, codec, given, device):
    with db.write() as tx:
        tx.put("x", (rng.random((NODES, 64)) * 4).astype(dtype), codec)
    db.propagate("x", "x1", replace=True)
    with db.write() as tx:
        tx.convert("x1", codec)
    batch = next(iter(loader(db, [3, 3], last_hop="x1", device=device)))
    rows = np.where(batch.is_summary[:, None], db["x1"][batch.n_id.numpy()], db["x"][batch.n_id.numpy()])
    assert batch.x.numpy().dtype == given and np.array_equal(batch.x, rows.astype(given))


@pytest.mark.parametrize("io", ["auto", "pread"])
def test_node_types(heterogeneous, io):
    db, data = heterogeneous
    with db.write() as tx:
        tx.put("paper/x", data["paper"].x.float())
        tx.drop("venue/prints/paper")
    keys = [key for key in data.edge_types if key[0] != "venue"]
    names = {key: f"{key[2]}/{key[1]}_mean" for key in keys}
    for key, name in names.items():
        db.propagate(f"{key[0]}/x", name, graph="/".join(key))
    model = to_hetero(GraphSAGE(-1, 8, 2), (["author", "paper"], keys)).eval()
    options = {"input_nodes": "paper", "attrs": ["x", "y"], "io": io}
    for last_hop in (names, {keys[2]: names[keys[2]]}):
        for batch, whole in zip(
            loader(db, [2, -1], last_hop=last_hop, **options), loader(db, [2, -1], **options), strict=True
        ):
            found, expected = (
                model(sample.x_dict, sample.edge_index_dict)["paper"][: sample["paper"].batch_size]
                for sample in (batch, whole)
            )
            torch.testing.assert_close(found, expected)
            papers = batch["paper"]
            assert papers.is_summary.any() and len(papers.y) == len(papers.x) == papers.num_nodes
            assert torch.equal(papers.y[~papers.is_summary], data["paper"].y[papers.n_id[~papers.is_summary]])
            owners_labels = data["paper"].y[papers.n_id[papers.is_summary]]
            assert torch.equal(papers.y[papers.is_summary], owners_labels * (len(last_hop) == 1))
    with pytest.raises(fdb.InvalidInputError, match="dict of tables by edge type"):
        loader(db, [2, 2], last_hop=names[keys[0]], **options)
    with pytest.raises(fdb.InvalidInputError, match="one hop over 'paper/cites/paper'"):
        loader(db, [2, 2], last_hop={keys[2]: names[keys[0]]}, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tx: tx.update("x", [3], np.ones((1, 64), np.float32)), "stale, since 'x'"),
        (lambda tx: tx.convert("x", "int8"), "stale, since 'x'"),
        (lambda tx: tx.add_edges("graph", [[1], [2]]), "stale, since 'graph'"),
        (lambda tx: tx.remove_edges("graph", [5]), "stale, since 'graph'"),
        (lambda tx: tx.erase_nodes([1], copies="keep"), "stale"),
        (lambda tx: tx.update("x1", [3], np.ones((1, 64), np.float32)), "not known to hold"),
        (lambda tx: tx.put("x1", np.ones((NODES, 64), np.float32)), "not known to hold"),
    ],
)
def test_a_stale_summary_is_refused_with_its_cure(db, edges, change, message):
    assert str(db.schema.tables["x1"]) == "the mean of x over graph"
    db.compact()
    assert next(iter(loader(db, [2], last_hop="x1"))).is_summary.any()
    with db.write() as tx:
        change(tx)
    with pytest.raises(fdb.InvalidInputError, match=message) as raised:
        loader(db, [2], last_hop="x1")
    eval(str(raised.value).partition("; run ")[2], {"db": db})
    assert next(iter(loader(db, [2], last_hop="x1"))).is_summary.any()


@pytest.mark.parametrize("how", [{"norm": "sym"}, {"self_loops": True}, {"hops": 2}, {"weight": "graph/w"}])
def test_another_kind_of_propagation_is_refused(db, edges, how):
    with db.write() as tx:
        tx.put("graph/w", np.ones(edges.shape[1]))
    db.propagate("x", "other", **how)
    recorded = db.schema.tables["other"].propagation
    assert all(getattr(recorded, name) == value for name, value in how.items()) and json.dumps(db.info())
    with pytest.raises(fdb.InvalidInputError, match="must be the plain mean or sum"):
        loader(db, [2], last_hop="other")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("graph/time", {"time_attr": "time", "input_time": SEEDS}, "future"),
        ("graph/train_mask", {}, "held-out"),
        (None, {"message_edges": np.ones(5 * NODES, bool)}, "held-out"),
        ("graph/edge_attr", {}, "edge features"),
        ("graph/weight", {"weight_attr": "weight", "attrs": ["x"]}, "weight_attr"),
        (None, {"subgraph_type": "induced"}, "subgraph_type"),
        (None, {"subgraph_type": "bidirectional"}, "subgraph_type"),
        (None, {"transform_sampler_output": print}, "transform_sampler_output"),
        (None, {"attrs": ["y"]}, "unless the batches hold 'x'"),
        (None, {"attrs": ["x", "x1"]}, "'x1' itself"),
    ],
)
def test_what_could_leak_or_mislead_is_refused(db, edges, table, options, message):
    if table:
        with db.write() as tx:
            tx.put(table, np.ones(edges.shape[1], bool if "mask" in table else np.int64))
    with pytest.raises(fdb.InvalidInputError, match=f"last_hop cannot be used .*{message}"):
        loader(db, [2, 2], last_hop="x1", **options)


def test_links_plans_and_positions(db, edges):
    with pytest.raises(fdb.InvalidInputError, match="for links"):
        LinkNeighborLoader(db, [2, 2], last_hop="x1")
    with pytest.raises(fdb.InvalidInputError, match="is not the rows of"):
        record_plan(db, "p", loader(db, [2, 2], last_hop="x1"))
    sampled = loader(db, [2, 2])
    next(iter(sampled))
    with pytest.raises(fdb.InvalidInputError, match="last_hop"):
        loader(db, [2, 2], last_hop="x1").load_state_dict(json.loads(json.dumps(sampled.state_dict())))


def test_explain_says_what_it_would_save(db, edges):
    sampled = loader(db, [4, 4])
    summarised = loader(db, [4, 4], last_hop="x1")
    told = sampled.explain()
    kept = summarised.explain()
    assert "is_summary" not in next(iter(sampled)) and "last_hop= would leave about" in str(told)
    rows = [sum(batch.num_nodes for batch in batches) for batches in (summarised, sampled)]
    assert told["summarised_share"] == pytest.approx(rows[0] / rows[1], abs=0.04)
    assert kept["summarised_share"] is None and "summarised by 'x1'" in str(kept)
    assert LinkNeighborLoader(db, [4, 4]).explain()["summarised_share"] is None


def test_a_whole_batch_reaches_a_device_without_the_host_reading_any_of_it(db, edges, quick):
    """A tensor on the meta device has no values, so whatever would wait for one fails."""
    options = {"device": "meta", "memory": "30%", "device_memory": "5%"}
    plan = record_plan(db, "p", loader(db, [3, 3]), **quick)
    for make in (
        lambda **given: loader(db, [3, 3], last_hop="x1", **given),
        lambda **given: LinkNeighborLoader(
            db, [3], edges[:, :200], batch_size=8, neg_sampling="binary", seed=0, **given
        ),
        lambda memory=None, **given: PlanLoader(plan, **given),
    ):
        for there, here in zip(make(**options), make(), strict=True):
            assert sorted(there.keys()) == sorted(here.keys())
            for key, tensor in here.items():
                if isinstance(tensor, torch.Tensor):
                    assert there[key].is_meta and (there[key].shape, there[key].dtype) == (tensor.shape, tensor.dtype)
