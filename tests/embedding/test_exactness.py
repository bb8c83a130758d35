"""The same bits under any budget, thread count and place of commit; and torch's values up to rounding."""

import itertools

import numpy as np
import pytest
import torch
from cases import assert_same, seeds, skewed_batches
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import CAMPAIGN
from training import OPTIMIZERS, current, loss_of, state_of, stored, train

import featuredb as fdb
from featuredb.adapters.torch import Embedding
from featuredb.io.native import lib

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")
SETTINGS = {
    "sgd": [{}],
    "adagrad": [{}, {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}],
    "adam": [{}, {"betas": (0.5, 0.8), "eps": 1e-3}],
}


def uneven_batches(rng, rows, count, size):
    return [ids[: rng.integers(size + 1)] for ids in skewed_batches(rng, rows, count, size)]


@pytest.fixture(scope="module")
def shared_db(tmp_path_factory):
    return fdb.open(tmp_path_factory.mktemp("exact") / "g.fdb", "a")


@settings(max_examples=300 if CAMPAIGN else 15)
@given(
    seed=seeds,
    optimizer=st.sampled_from(OPTIMIZERS),
    rows=st.sampled_from([1, 70, 900, 5000]),
    dim=st.sampled_from([1, 3, 16, 100, 1100]),
    size=st.sampled_from([1, 20, 300]),
    memory=st.sampled_from([0, "2%", "10%", "40%", "99%"]),
    is_disk_tight=st.booleans(),
    threads=st.integers(1, 4),
    io=st.sampled_from(["auto", "pread"]),
    events=st.dictionaries(st.integers(1, 30), st.sampled_from(["commit", "reopen", "look"]), max_size=3),
)
def test_nothing_but_the_batches_decides_the_bits(
    shared_db, seed, optimizer, rows, dim, size, memory, is_disk_tight, threads, io, events
):
    db = shared_db
    rng = np.random.default_rng(seed)
    rows = min(rows, 300_000 // dim)
    batches = uneven_batches(rng, rows, 30, size)
    start = rng.standard_normal((rows, dim), np.float32)
    with db.write() as tx:
        tx.put("held", start)
        tx.put("packed", start)
    seen = {}
    with Embedding(db, "held", optimizer=optimizer, lr=0.002, memory="100%") as held:
        train(held, batches, lambda step: step in events and seen.update({step: current(held)}))

    options = {"memory": memory, "threads": threads, "io": io}
    if is_disk_tight:
        with pytest.raises(fdb.InvalidInputError, match="too little") as refusal:
            Embedding(db, "packed", optimizer=optimizer, disk=0, **options)
        options["disk"] = str(refusal.value).split('"')[-2]
    emb = Embedding(db, "packed", optimizer=optimizer, lr=0.002, **options)
    assert emb.explain()["method"] == "packed"

    def after(step):
        if events.get(step) == "look":
            assert_same(current(emb), seen[step])
        elif step in events:
            emb.commit()
            assert_same(db["packed"][:], seen[step])

    for end in sorted({len(batches), *(step for step in events if events[step] == "reopen")}):
        train(emb, batches[:end], after)
        emb.commit()
        emb.close()
        emb = Embedding(db, "packed", **options)
    assert stored(db, "packed") == stored(db, "held")
    emb.close()
    db.gc()


@settings(max_examples=10)
@given(seed=seeds, optimizer=st.sampled_from(list(SETTINGS)), dim=st.sampled_from([1, 5, 64]), data=st.data())
def test_it_equals_torchs_sparse_optimisers(shared_db, seed, optimizer, dim, data):
    db = shared_db
    rng = np.random.default_rng(seed)
    given_settings = data.draw(st.sampled_from(SETTINGS[optimizer]))
    batches = skewed_batches(rng, 500, 25, 40)
    start = rng.standard_normal((500, dim), np.float32)
    with db.write() as tx:
        tx.put("emb", start)
    layer = torch.nn.Embedding.from_pretrained(torch.tensor(start), freeze=False, sparse=True)
    kind = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}[optimizer]
    torch_optimizer = kind(layer.parameters(), lr=0.05, **given_settings)
    schedule = torch.optim.lr_scheduler.ExponentialLR(torch_optimizer, 0.9)
    with Embedding(db, "emb", optimizer=optimizer, lr=0.05, memory="20%", **given_settings) as emb:
        for batch in emb.stream(batches):
            assert batch.features.is_leaf
            torch.testing.assert_close(batch.features, layer.weight[batch.ids], rtol=1e-4, atol=1e-5)
            for rows in (batch.features, layer(batch.ids)):
                loss_of(rows, batch.index).backward()
            for stepper in (emb, torch_optimizer, schedule):
                stepper.step()
            torch_optimizer.zero_grad()
            (emb.lr,) = schedule.get_last_lr()
    np.testing.assert_allclose(db["emb"][:], layer.weight.detach(), rtol=1e-4, atol=1e-5)
    assert np.abs(db["emb"][:] - start).max() > 0.05


def test_rowwise_adagrad_keeps_the_mean_square_of_each_row(db, rng, batches, memory):
    with Embedding(db, "emb", dim=11, rows=2000, optimizer="rowwise_adagrad", lr=0.1, memory=memory) as emb:
        weights = db["emb"][:].astype(np.float64)
        sums = np.zeros((2000, 1))
        train(emb, batches)
    for number, ids in enumerate(batches):
        rows = torch.tensor(weights[ids], requires_grad=True)
        gradient = np.zeros_like(weights)
        loss_of(rows, number).backward()
        np.add.at(gradient, ids, rows.grad.numpy())
        sums += np.square(gradient).mean(1, keepdims=True)
        weights -= 0.1 * gradient / (np.sqrt(sums) + 1e-10)
    np.testing.assert_allclose(db["emb"][:], weights, atol=1e-5)
    np.testing.assert_allclose(state_of(db, "emb"), sums, rtol=1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_bits_are_the_same_without_simd(db, batches, optimizer):
    try:
        for level in (0, 2):
            lib.fdb_simd_limit(level)
            with Embedding(db, f"emb{level}", dim=37, rows=2000, seed=0, optimizer=optimizer, lr=0.1) as emb:
                train(emb, batches)
    finally:
        lib.fdb_simd_limit(2)
    assert stored(db, "emb0") == stored(db, "emb2")


@pytest.mark.filterwarnings("ignore:a stream of embedding")
@pytest.mark.parametrize("together", [3, 25])
def test_gradients_accumulate_over_batches_as_in_one(db, batches, memory, together):
    """Twenty-five are more than memory holds, so their rows have left it by the step."""
    groups = [batches[first : first + together] for first in range(0, len(batches), together)]
    with Embedding(db, "one", dim=8, rows=2000, seed=0, lr=0.1) as emb:
        for batch in emb.stream(map(np.concatenate, groups)):
            batch.features.pow(3).sum().backward()
            emb.step()
    with Embedding(db, "many", dim=8, rows=2000, seed=0, lr=0.1, memory=memory) as emb:
        stream = emb.stream(batches)
        for group in groups:
            for batch in list(itertools.islice(stream, len(group)))[::-1]:
                batch.features.pow(3).sum().backward()
            emb.step()
    assert stored(db, "many") == stored(db, "one")


def test_a_commit_or_a_look_may_come_between_a_batch_and_its_step(db, batches):
    with Embedding(db, "plain", dim=8, rows=2000, seed=0, lr=0.1) as emb:
        train(emb, batches)
    with Embedding(db, "busy", dim=8, rows=2000, seed=0, lr=0.1, memory="10%") as emb:
        for batch in emb.stream(batches):
            if batch.index == 5:
                emb.commit()
            loss_of(batch.features, batch.index).backward()
            if batch.index == 20:
                assert_same(current(emb)[batch.ids], batch.features.detach())
            emb.step()
    assert stored(db, "busy") == stored(db, "plain")


def test_an_endless_stream_goes_a_horizon_at_a_time_within_its_disk(db):
    pulled = itertools.count()

    def endless(counter):
        rng = np.random.default_rng(0)
        for number in counter:
            yield fdb.Request(rng.integers(3000, size=25), {"number": np.full(50, number)})

    for name, options, counter in (("held", {}, itertools.count()), ("packed", {"memory": "5%", "disk": "3x"}, pulled)):
        with Embedding(db, name, dim=64, rows=3000, seed=0, lr=0.1, **options) as emb:
            for batch in itertools.islice(emb.stream(endless(counter)), 600):
                assert batch.payload["number"].tolist() == [batch.index] * 50
                loss_of(batch.features, batch.index).backward()
                emb.step()
    assert stored(db, "packed") == stored(db, "held")
    assert 600 <= next(pulled) <= 850
    assert 3000 * 512 < emb.stats.scratch_bytes <= 3 * 3000 * 512 < emb.stats.bytes_written


def test_rows_that_every_window_uses_stay_in_memory(db, rng):
    batches = [np.r_[rng.integers(50, size=100), rng.integers(20_000, size=100)] for _ in range(100)]
    with Embedding(db, "emb", dim=64, rows=20_000, memory="10%") as emb:
        train(emb, batches)
        assert emb.stats.rows == 20_000 and emb.stats.cache_hits > 10_000


def test_two_streams_may_take_turns_and_are_told_what_that_costs(db, batches):
    def run(name, memory):
        with Embedding(db, name, dim=8, rows=2000, seed=0, lr=0.1, memory=memory) as emb:
            for first, second in zip(emb.stream(batches[:8]), emb.stream(batches[8:16]), strict=True):
                (first.features * second.features).sum().backward()
                emb.step()
        return stored(db, name)

    with pytest.warns(RuntimeWarning, match="every few batches"):
        assert run("packed", "10%") == run("held", "100%")
