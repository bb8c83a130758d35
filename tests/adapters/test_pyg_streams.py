"""NeighborLoader and LinkNeighborLoader, against the same graph in RAM."""

import inspect
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
import torch_geometric.loader as pyg
from cases import force_method, nameless_files
from torch_geometric.data import Data
from torch_geometric.sampler import NegativeSampling
from torch_geometric.utils import k_hop_subgraph, to_torch_csr_tensor

import featuredb as fdb
from featuredb.adapters.pyg import LinkNeighborLoader, NeighborLoader
from featuredb.ingest import import_data

PRINTS = ("venue", "prints", "paper")


def assert_same_batches(found, expected):
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one.to_dict(), other.to_dict(), rtol=0, atol=0)


def seeds_of(batches, node_type=None):
    parts = (batch[node_type] if node_type else batch for batch in batches)
    return [seed for part in parts for seed in part.n_id[: part.batch_size].tolist()]


@pytest.fixture
def wide(db, rng):
    """(db, Data), with a table that is large enough for every method."""
    data = Data(x=torch.randn(3000, 256), y=torch.randint(4, (3000,)), edge_index=torch.randint(3000, (2, 20_000)))
    data.edge_attr = torch.randn(20_000, 3)
    with db.write() as tx:
        tx.put("x", data.x)
        tx.put("y", data.y)
        tx.put_graph("graph", data.edge_index, num_nodes=3000)
        tx.put("graph/edge_attr", data.edge_attr)
    return db, data


@pytest.mark.parametrize("options", [{}, {"memory": "50%"}, {"disjoint": True}, {"subgraph_type": "induced"}])
def test_batches_hold_the_right_rows_and_edges(either, check_batch, options):
    db, data, seeds = either
    node_type, ids = seeds if isinstance(seeds, tuple) else (None, seeds)
    loader = NeighborLoader(db, [3, 2], seeds, batch_size=8, **options)
    batches = list(loader)
    assert len(batches) == len(loader) == 5 and seeds_of(batches, node_type) == ids.tolist()
    for batch in batches:
        check_batch(batch, data)
        assert type(batch) is type(data) and batch.num_edges > 0 and batch.validate()
        part = batch[node_type] if node_type else batch
        assert torch.equal(ids[part.input_id], part.n_id[: part.batch_size]) and "train_idx" not in part


def test_all_neighbours_give_the_k_hop_subgraph(homogeneous):
    db, data = homogeneous
    (batch,) = NeighborLoader(db.path, [-1, -1], [4, 80, 195], batch_size=3)
    assert torch.equal(batch.n_id.sort().values, k_hop_subgraph([4, 80, 195], 2, data.edge_index, num_nodes=200)[0])


def test_every_form_of_seeds(homogeneous):
    db, _ = homogeneous
    mask = np.arange(200) % 50 == 7
    with db.write() as tx:
        tx.put("val_mask", mask)
        tx.put("val_idx", np.flatnonzero(mask).astype(np.int32))
    for given in ("val_mask", "val_idx", mask, torch.from_numpy(mask), [7, 57, 107, 157], np.flatnonzero(mask)):
        assert seeds_of(NeighborLoader(db.snapshot(), [1], given, batch_size=3)) == [7, 57, 107, 157]
    assert seeds_of(NeighborLoader(db, [1], batch_size=64)) == list(range(200))
    assert list(NeighborLoader(db, [1], [])) == []


def test_every_form_of_typed_seeds(heterogeneous):
    db, _ = heterogeneous
    for given in ("paper/train_idx", ("paper", "train_idx"), ("paper", torch.arange(70) < 10), ("paper", range(10))):
        assert seeds_of(NeighborLoader(db, [1], given, batch_size=4), "paper") == list(range(10))
    for given in ("venue", ("venue", None)):
        assert seeds_of(NeighborLoader(db, [1], given, batch_size=4), "venue") == list(range(5))
    with pytest.raises(fdb.InvalidInputError, match="must be of one of"):
        NeighborLoader(db, [1], torch.arange(3))
    with pytest.raises(fdb.InvalidInputError, match="edge_label_index has the type None"):
        LinkNeighborLoader(db, [1])


@pytest.mark.parametrize(
    ("seeds", "message"),
    [([200], "200"), ([-1], "-1"), ([0.5], "integer"), (np.ones(3, bool), "mask of shape"), ("nope", "names no table")],
)
def test_bad_seeds_are_refused_at_once(homogeneous, seeds, message):
    with pytest.raises(fdb.Error, match=message):
        NeighborLoader(homogeneous[0], [1], seeds)


@pytest.mark.parametrize("method", ["direct", "scan", "packing", "spill"])
@pytest.mark.parametrize("kind", [NeighborLoader, LinkNeighborLoader])
def test_a_seed_gives_the_same_batches_under_any_budget(wide, check_batch, monkeypatch, kind, method):
    db, data = wide
    seeds = (
        (torch.arange(600), {}) if kind is NeighborLoader else (data.edge_index[:, :600], {"neg_sampling": "binary"})
    )

    def epochs(**options):
        with kind(db, [3, 2], seeds[0], batch_size=8, shuffle=True, seed=5, **seeds[1], **options) as loader:
            return [*loader, *loader], loader.explain()["method"], loader.stats

    expected, mapped, _ = epochs()
    forced = force_method(monkeypatch, method)
    found, taken, stats = epochs(memory="60%", disk="1x", num_workers=3)
    assert (mapped, taken, stats.bytes_written > 0) == ("mapped", forced, forced == "packing")
    assert_same_batches(found, expected)
    for batch in found[::10]:
        check_batch(batch, data)
    assert seeds_of_epoch(found[:75]) == seeds_of_epoch(found[75:]) == list(range(600))
    assert not torch.equal(found[0].input_id, found[75].input_id)
    assert not nameless_files(db.path)


def seeds_of_epoch(batches):
    return sorted(torch.cat([batch.input_id for batch in batches]).tolist())


def test_samples_are_fresh_and_follow_the_seed_of_torch(homogeneous):
    def two_epochs(of_torch, **options):
        torch.manual_seed(of_torch)
        loader = NeighborLoader(homogeneous[0], [2, 2], batch_size=200, **options)
        return [next(iter(loader)).e_id.tolist() for _ in range(2)]

    first, second = two_epochs(1)
    assert first != second and two_epochs(1) == [first, second] != two_epochs(2)
    assert two_epochs(1, seed=3) == two_epochs(2, seed=3)
    assert two_epochs(7, generator=torch.Generator().manual_seed(1)) == [first, second]


@pytest.mark.parametrize("stop", [0, 7, 25])
def test_a_run_resumes_mid_epoch(wide, monkeypatch, stop):
    force_method(monkeypatch, "packing")

    def loader(batch_size=8):
        return NeighborLoader(wide[0], [3], range(200), batch_size=batch_size, shuffle=True, memory="50%")

    first = loader()
    list(first)
    batches = iter(first)
    list(itertools.islice(batches, stop))
    state = json.loads(json.dumps(first.state_dict()))
    expected = [*batches, *first]
    second = loader()
    second.load_state_dict(state)
    second.set_epoch(1)
    assert_same_batches([*second, *second], expected)
    assert len(expected) == 50 - stop
    if 0 < stop < 25:
        with pytest.raises(fdb.InvalidInputError, match="saved with batches=25"):
            loader(10).load_state_dict(state)


def test_passes_that_are_cut_short_set_or_copied(homogeneous):
    def loader():
        return NeighborLoader(homogeneous[0], [3], batch_size=50, shuffle=True, seed=1)

    whole = loader()
    interrupted = loader()
    epochs = [list(whole) for _ in range(3)]
    cut = iter(interrupted)
    next(cut)
    assert_same_batches(interrupted, epochs[1])
    with pytest.raises(fdb.InvalidInputError, match="two loaders"):
        next(cut)
    assert_same_batches(pickle.loads(pickle.dumps(interrupted)), epochs[2])
    interrupted.set_epoch(0)
    interrupted.close()
    assert_same_batches(interrupted, epochs[0])


def test_a_long_ranks_position_serves_a_short_one(homogeneous):
    long, short = (NeighborLoader(homogeneous[0], [2], range(5), rank=rank, world_size=2) for rank in (0, 1))
    next(iter(long))
    short.load_state_dict(long.state_dict())
    assert seeds_of(short) == [4]


@pytest.mark.parametrize("changed", ["edge_weight", "edge_index", "adj_t"])
def test_a_position_is_refused_once_a_data_objects_graph_has_changed(changed):
    def loader(**changes):
        fields = {"edge_index": torch.tensor([[0, 1, 2], [1, 2, 3]]), "edge_weight": torch.ones(3)} | changes
        if changed == "adj_t":
            ends = fields.get("adj_t", fields["edge_index"])
            return NeighborLoader(Data(adj_t=to_torch_csr_tensor(ends, size=4), num_nodes=4), [1])
        return NeighborLoader(Data(**fields, num_nodes=4), [1], weight_attr="edge_weight")

    first = loader()
    next(iter(first))
    loader().load_state_dict(first.state_dict())
    other = torch.rand(3) if changed == "edge_weight" else torch.tensor([[0, 1, 2], [1, 2, 0]])
    with pytest.raises(fdb.InvalidInputError, match="saved with graph="):
        loader(**{changed: other}).load_state_dict(first.state_dict())


@pytest.mark.parametrize("kind", ["NeighborLoader", "LinkNeighborLoader"])
def test_every_argument_of_pyg_is_known(homogeneous, kind):
    loader_class = globals()[kind]
    of_pyg = inspect.signature(getattr(pyg, kind)).parameters
    named = [name for name in of_pyg if name != "kwargs"]
    assert list(inspect.signature(loader_class).parameters)[: len(named)] == named
    every = {**inspect.signature(torch.utils.data.DataLoader).parameters, **of_pyg}
    defaults = {name: taken.default for name, taken in every.items() if taken.default is not inspect.Parameter.empty}
    assert next(iter(loader_class(homogeneous[0], [2], **defaults))).num_nodes > 0


@pytest.mark.parametrize(
    "option",
    [
        {"collate_fn": list},
        {"neighbor_sampler": object()},
        {"worker_init_fn": print},
        {"threads": 0},
        {"timeout": 5},
        {"batch_sise": 5},
        {"batch_size": 0},
        {"subgraph_type": "round"},
        {"input_time": torch.arange(200)},
        {"temporal_strategy": "last"},
        {"memory": "lots"},
        {"sampler": [1], "shuffle": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_cannot_be_honoured_is_refused_by_name(homogeneous, option):
    with pytest.raises(fdb.InvalidInputError, match=next(iter(option))):
        NeighborLoader(homogeneous[0], [2], **option)


def test_the_arguments_of_a_data_loader_are_honoured(homogeneous):
    def seeds(**options):
        return [seeds_of([batch]) for batch in NeighborLoader(homogeneous[0], [2], range(10, 15), **options)]

    assert seeds(batch_size=2, drop_last=True) == [[10, 11], [12, 13]]
    assert seeds(batch_size=2, sampler=[4, 4, 0]) == [[14, 14], [10]]
    assert seeds(batch_sampler=[[1], [3, 2]]) == [[11], [13, 12]]
    assert list(NeighborLoader(homogeneous[0], [0], [3, 5], batch_size=2, transform=lambda b: b.n_id.sum())) == [8]
    (batch,) = NeighborLoader(homogeneous[0], [1], [3, 5], batch_size=2, input_id=[70, 80], device="meta")
    assert batch.x.is_meta and batch.edge_index.is_meta
    (batch,) = NeighborLoader(homogeneous[0], [1], [3, 5], batch_size=2, input_id=[70, 80])
    assert batch.input_id.tolist() == [70, 80]


@pytest.mark.parametrize(("uneven", "lengths"), [("pad", [3, 3]), ("keep", [3, 2]), ("drop", [2, 2])])
def test_ranks_share_the_batches_of_one_process(either, uneven, lengths):
    db, _, seeds = either
    options = {"batch_size": 8, "shuffle": True, "seed": 0}
    shares = [list(NeighborLoader(db, [2], seeds, rank=r, world_size=2, uneven=uneven, **options)) for r in (0, 1)]
    assert list(map(len, shares)) == lengths
    real = [batch for share in shares for batch in share if not batch.is_padding]
    for batch in real:
        del batch.is_padding
    assert_same_batches(real, list(NeighborLoader(db, [2], seeds, **options))[: 4 if uneven == "drop" else 5])


def test_batches_hold_what_was_imported_and_not_what_was_written_back(db):
    data = Data(x=torch.randn(30, 4), age=torch.rand(30), edge_index=torch.randint(30, (2, 99)))
    data.edge_weight = torch.rand(99)
    data.edge_attr = torch.randn(99, 2)
    import_data(data, db)
    with db.write() as tx:
        tx.put("emb", torch.randn(30, 8))
        tx.put("y", torch.arange(30))
        tx.update("age", [0], data.age[:1])
    db.compact()
    loader = NeighborLoader(db, [3], batch_size=30)
    (batch,) = loader
    assert "emb" not in batch and "emb" in str(loader.explain()) and torch.equal(batch.y, batch.n_id)
    assert torch.equal(batch.age, data.age[batch.n_id])
    assert torch.equal(batch.edge_weight, data.edge_weight[batch.e_id])
    assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])
    (batch,) = NeighborLoader(db, [3], batch_size=30, attrs=["emb", "edge_weight"])
    assert {"x", "y", "age", "emb", "edge_attr", "edge_weight"} & set(batch.keys()) == {"emb", "edge_weight"}
    with pytest.raises(fdb.NotFoundError, match="'embs'"):
        NeighborLoader(db, [3], attrs=["embs"])


@pytest.mark.parametrize("name", ["x", "y", "graph/edge_attr"])
def test_a_table_with_too_few_rows_is_an_error(homogeneous, name):
    db, _ = homogeneous
    with db.write() as tx:
        tx.put(name, db[name][:150])
    with pytest.raises(fdb.InvalidInputError, match=f"'{name}' has 150 rows"):
        NeighborLoader(db, [2])


@pytest.mark.parametrize("neg_sampling", [None, "binary", NegativeSampling("triplet", 2)], ids=str)
def test_link_batches_point_at_their_edges(either, check_batch, neg_sampling):
    db, data, _ = either
    key = None if isinstance(data, Data) else PRINTS
    edges = (data[key] if key else data).edge_index
    for batch in LinkNeighborLoader(db, [3, 2], key, batch_size=32, neg_sampling=neg_sampling, memory="50%"):
        check_batch(batch, data)
        src, part, dst = (batch["venue"], batch[key], batch["paper"]) if key else [batch] * 3
        count = len(part.input_id)
        if isinstance(neg_sampling, NegativeSampling):
            local = src.src_index, dst.dst_pos_index
            assert dst.dst_neg_index.shape == (count, 2)
        else:
            local = part.edge_label_index[:, :count]
        assert torch.equal(torch.stack([src.n_id[local[0]], dst.n_id[local[1]]]), edges[:, part.input_id])
        if neg_sampling == "binary":
            assert part.edge_label.tolist() == [1] * count + [0] * count


def test_link_labels_tables_and_weighted_negatives(homogeneous):
    db, _ = homogeneous
    with db.write() as tx:
        tx.put("pairs", np.array([[1, 2], [3, 4], [5, 6]]))
        tx.put("stars", np.array([4.0, 5.0, 1.0]))
    (batch,) = LinkNeighborLoader(db, [2], "pairs", "stars", batch_size=3)
    assert batch.n_id[batch.edge_label_index].T.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert batch.edge_label.tolist() == [4, 5, 1]
    weight = torch.zeros(200).index_fill(0, torch.tensor([0, 199]), 1)
    (batch,) = LinkNeighborLoader(
        db, [2], "pairs", batch_size=3, neg_sampling=NegativeSampling("triplet", 20, dst_weight=weight)
    )
    assert batch.n_id[batch.dst_neg_index].unique().tolist() == [0, 199]
    with pytest.raises(fdb.InvalidInputError, match="there are 3 seeds"):
        LinkNeighborLoader(db, [2], "pairs", [1, 0])


def test_explain_gives_the_cost_of_an_epoch_and_changes_no_batch(wide):
    def loader():
        return NeighborLoader(wide[0], [3, 2], batch_size=16, shuffle=True, seed=0, memory="30%", disk="1x")

    explained = loader()
    told = explained.explain()
    assert told["batches"] == len(explained) and told["bytes_read"] > 0 and told["alternatives"]
    assert "read" in str(told) and json.dumps(told)
    assert_same_batches(explained, loader())
