"""Hot rows follow the requests, and the batches never show it."""

import itertools
import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
from cases import assert_same, force_method, nameless_files, random_rows

from featuredb.io.lanes import HotIndex
from featuredb.stream import ranking

ROWS = 40_000
FAVOURITES = 2000
SIZE = 400
BUDGETS = {"memory": "20%", "disk": "1x"}


@pytest.fixture
def array(db, rng):
    array = random_rows(rng, ROWS, (64,))
    with db.write() as tx:
        tx.put("x", array)
    return array


def habit(seed, count):
    """Nine requests in ten are for the same few rows."""
    rng = np.random.default_rng(seed)
    favourites = rng.permutation(ROWS)[:FAVOURITES]
    for _ in range(count):
        yield np.r_[rng.choice(favourites, SIZE * 9 // 10), rng.integers(ROWS, size=SIZE // 10)]


def read(stream, array, count):
    """The share of the next batches' rows that were hot."""
    before = stream.stats
    for batch in itertools.islice(stream, count):
        assert_same(batch.features, array[batch.ids])
    assert stream.stats.rows - before.rows == count * SIZE
    return (stream.stats.cache_hits - before.cache_hits) / (count * SIZE)


@pytest.mark.parametrize("options", [{}, {"device": "cpu", "device_memory": "2%"}], ids=["host", "device"])
def test_a_change_of_habit_is_followed(db, array, method, options):
    batches = [*habit(1, 100), *habit(2, 1900)]
    stream = db.stream(batches, "x", **BUDGETS, **options)
    assert read(stream, array, 100) > 0.8
    assert read(stream, array, 40) < 0.3
    read(stream, array, 1560)
    assert read(stream, array, 200) > 0.88
    told = stream.explain()
    assert told["tables"]["x"]["ranked_by"] == "requests" and told["memory_bytes"] <= told["memory_budget"]
    assert 1 <= stream.stats.renewals <= 3 and stream.stats.scratch_bytes <= array.nbytes
    assert [batch.index for batch in stream] == list(range(1900, 2000))
    assert not nameless_files(db.path)


def lingering():
    rng = np.random.default_rng(0)
    names = rng.permutation(ROWS)
    return [names[rng.integers(20 * number, 20 * number + 600, SIZE)] for number in range(1900)]


@pytest.mark.parametrize(
    ("batches", "options"),
    [
        (lambda: np.random.default_rng(0).integers(ROWS, size=(1000, SIZE)), {}),
        (lingering, {}),
        (lambda: list(habit(1, 1000)), {"hot": np.arange(ROWS)}),
        (lambda: [*habit(1, 100), *habit(2, 110)], {}),
    ],
    ids=["uniform", "a scan that lingers", "the caller's list", "too little is left"],
)
def test_hot_rows_stay_where_others_would_not_pay(db, array, monkeypatch, batches, options):
    force_method(monkeypatch, "direct")
    given = batches()
    stream = db.stream(given, "x", **BUDGETS, **options)
    read(stream, array, len(given))
    assert stream.stats.renewals == 0


def test_a_ranking_by_counts_is_numpys(rng):
    counts = rng.poisson(rng.pareto(2, 1000) * 3).clip(max=255).astype(np.uint8)
    held = HotIndex(1000, 1)
    held.mark(0, [rng.permutation(1000)], 100)
    asked = rng.choice(1000, 5000, p=counts / counts.sum())
    ranked = ranking.by_counts(counts, held, asked, 100)
    chosen = HotIndex(1000, 1)
    chosen.mark(0, ranked.first(100), 100)
    rows = chosen.rows_at(0, 100)
    assert counts[rows].sum() >= 0.99 * np.sort(counts)[-100:].sum()
    assert ranked.curve(100) == pytest.approx(np.isin(asked, rows).mean(), abs=0.01)
    assert_same(chosen.holds(np.arange(1000)), np.isin(np.arange(1000), rows))


def learn_as_rank(db, array, rank, together, results):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    stream = db.stream([*habit(1, 60), *habit(2, 2400)][rank::2], "x", **BUDGETS)
    for _ in range(120):
        hits = read(stream, array, 10)
        together.wait(600)
    maps = {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:featuredb" in line}
    together.wait(600)
    results.put((hits, stream.stats.renewals, maps))


def test_ranks_renew_their_one_copy_together(db, array, monkeypatch):
    force_method(monkeypatch, "packing")
    context = multiprocessing.get_context("fork")
    together = context.Barrier(2)
    results = context.Queue()
    for rank in range(2):
        context.Process(target=learn_as_rank, args=(db, array, rank, together, results), daemon=True).start()
    hits, renewals, maps = zip(*(results.get(timeout=120) for _ in range(2)), strict=True)
    assert min(hits) > 0.85 and renewals[0] == renewals[1] > 0
    assert maps[0] == maps[1] and len(maps[0]) == 3  # the counts, one index, and one copy of the rows
