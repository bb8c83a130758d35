"""`embeddings=` in the PyG loaders, against the same batches with nn.Embedding in RAM."""

import itertools

import numpy as np
import pytest
import torch
from cases import assert_same
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from training import current, loss_of, stored

import featuredb as fdb
from featuredb.adapters.pyg import LinkNeighborLoader, NeighborLoader, infer
from featuredb.adapters.torch import Embedding

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")
COUNTS = {"user": 900, "item": 1500}
LIKES = ("user", "likes", "item")


@pytest.fixture
def shop(db, rng):
    pairs = np.stack([rng.integers(count, size=3000) for count in COUNTS.values()])
    with db.write() as tx:
        tx.put_graph("user/likes/item", pairs, (900, 1500))
        tx.put_graph("item/rev_likes/user", pairs[::-1], (1500, 900))
        tx.put("item/x", rng.random((1500, 3), np.float32))
    return db


def embeddings_of(db, memory, leaf="emb"):
    return {kind: Embedding(db, f"{kind}/{leaf}", dim=8, of=kind, seed=0, lr=0.1, memory=memory) for kind in COUNTS}


def link_loader(db, **options):
    targets = LIKES, np.random.default_rng(1).integers(900, size=(2, 150))
    return LinkNeighborLoader(db, [2, 2], targets, neg_sampling="binary", batch_size=8, shuffle=True, seed=0, **options)


def node_loader(db, **options):
    return NeighborLoader(db, [2, 2], ("user", np.arange(150)), disjoint=True, batch_size=8, seed=0, **options)


def step(embeddings, batch, leaf="emb"):
    for kind, emb in embeddings.items():
        loss_of(batch[kind][leaf], emb.steps).backward()
        emb.step()


def commit(embeddings):
    Embedding.commit(*embeddings.values())


@pytest.mark.parametrize("make_loader", [node_loader, link_loader])
def test_two_epochs_equal_torchs_and_validation_sees_the_current_rows(shop, memory, make_loader):
    embeddings = embeddings_of(shop, memory)
    layers = {
        kind: torch.nn.Embedding.from_pretrained(torch.tensor(shop[f"{kind}/emb"][:]), freeze=False, sparse=True)
        for kind in COUNTS
    }
    optimizer = torch.optim.Adagrad([layer.weight for layer in layers.values()], 0.1)
    loader = make_loader(shop, embeddings=embeddings, memory="10%")
    plain = make_loader(shop)
    validation = NeighborLoader(shop, [3], "item", batch_size=100, embeddings=embeddings)

    def check(batch):
        assert_same(batch["item"].x, shop["item/x"][batch["item"].n_id])
        for kind, layer in layers.items():
            torch.testing.assert_close(batch[kind].emb, layer.weight[batch[kind].n_id], atol=1e-5, rtol=1e-4)

    for _ in range(2):
        for number, (batch, expected) in enumerate(zip(loader, plain, strict=True)):
            check(batch)
            for kind, layer in layers.items():
                assert batch[kind].emb.is_leaf and torch.equal(batch[kind].n_id, expected[kind].n_id)
                loss_of(layer(expected[kind].n_id), embeddings[kind].steps).backward()
            step(embeddings, batch)
            optimizer.step()
            optimizer.zero_grad()
            if number == 7:
                before = current(embeddings["item"])
                with torch.no_grad():
                    for other in (*validation, validation([3, 4])):
                        check(other)
                assert_same(current(embeddings["item"]), before)
    commit(embeddings)
    np.testing.assert_allclose(shop["user/emb"][:], layers["user"].weight.detach(), atol=1e-5)


def test_a_resumed_loader_gives_the_bits_of_an_unbroken_one(shop):
    whole = embeddings_of(shop, "100%", "whole")
    for batch in link_loader(shop, embeddings=whole, device="cpu"):
        step(whole, batch, "whole")
    commit(whole)
    position = None
    for count in (5, None):
        embeddings = embeddings_of(shop, "10%")
        with link_loader(shop, embeddings=embeddings) as loader:
            if position:
                loader.load_state_dict(position)
            for batch in itertools.islice(loader, count):
                step(embeddings, batch)
            commit(embeddings)
            position = loader.state_dict()
    assert all(stored(shop, f"{kind}/emb") == stored(shop, f"{kind}/whole") for kind in COUNTS)


def test_a_trained_x_takes_the_stored_ones_place_and_is_inferred_from(db, rng, memory):
    edges = rng.integers(800, size=(2, 3000))
    x = rng.random((800, 8), np.float32)
    with db.write() as tx:
        tx.put_graph("graph", edges, 800)
        tx.put("x", x)
    model = GraphSAGE(8, 8, 2)
    with Embedding(db, "x", optimizer="adam", lr=0.1, memory=memory) as emb:
        for batch in NeighborLoader(db, [2], batch_size=50, embeddings=emb):
            model(batch.x, batch.edge_index).square().sum().backward()
            emb.step()
        batch = next(iter(NeighborLoader(Data(edge_index=torch.tensor(edges), num_nodes=800), [2], embeddings=emb)))
        assert_same(batch.x.detach(), current(emb)[batch.n_id])
    assert np.abs(db["x"][:] - x).max() > 0.1
    assert set(next(iter(NeighborLoader(db, [2]))).keys()) == set(batch.keys())  # PyG lists them in hash order
    expected = model(torch.tensor(db["x"][:]), torch.tensor(edges)).detach()
    np.testing.assert_allclose(infer(model, db, "out")[:], expected, atol=1e-5)


def test_an_error_in_sampling_comes_after_the_batches_before_it(shop, memory):
    embeddings = embeddings_of(shop, memory)
    seen = []
    loader = NeighborLoader(shop, [2], "user", batch_sampler=[[1], [2], [3], [10**6]], embeddings=embeddings)
    with pytest.raises(fdb.OutOfRangeError):
        seen.extend(batch["user"].n_id[0].item() for batch in loader)
    assert seen == [1, 2, 3]


def test_new_nodes_have_rows_in_the_next_loader(shop, memory):
    embeddings = embeddings_of(shop, memory)
    step(embeddings, next(iter(node_loader(shop, embeddings=embeddings))))
    with shop.write() as tx:
        tx.add_edges("user/likes/item", [[900], [0]], (901, 1500))
        tx.add_edges("item/rev_likes/user", [[0], [900]], (1500, 901))
    with pytest.raises(fdb.InvalidInputError, match="900 rows, for 901 nodes"):
        node_loader(shop, embeddings=embeddings)
    commit(embeddings)
    (batch,) = NeighborLoader(shop, [1], ("user", [900]), embeddings=embeddings)
    assert_same(batch["user"].emb.detach(), shop["user/emb"][[900]])


def test_what_cannot_be_served_is_refused(shop):
    user, item = embeddings_of(shop, None).values()
    clashing = Embedding(shop, "x", dim=2, of="item")
    for options, message in (
        ({"embeddings": user}, "dict by type"),
        ({"embeddings": {"user": "user/emb"}}, "must be an Embedding"),
        ({"embeddings": {"user": item}}, "does not belong"),
        ({"embeddings": {"user": item, "item": item}}, "two node types"),
        ({"embeddings": {"item": clashing}, "attrs": ["item/x"]}, "would both be"),
        ({"embeddings": {"user": user}, "world_size": 2, "rank": 0}, "one process"),
        ({"embeddings": {"user": user}, "last_hop": "x1"}, "with embeddings"),
        ({"embeddings": {"user": Embedding(shop, "user/emb", device="meta")}, "device": "cpu"}, "has another"),
    ):
        with pytest.raises(fdb.InvalidInputError, match=message):
            NeighborLoader(shop, [2], "user", **options)
