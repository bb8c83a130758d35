"""Times, weights and replacement, against brute force on edges that are stored in random order."""

import collections
import dataclasses
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from cases import seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import featuredb as fdb
from featuredb.sampling import relation
from featuredb.storage import indexes, levels

NANOSECONDS = 1_700_000_000_000_000_000


def stored(db, edges, count, index=None, **tables):
    with db.write() as tx:
        tx.put_graph("graph", edges, count)
        for name, rows in tables.items():
            tx.put(name.replace("edge_", "graph/"), np.asarray(rows))
        tx.index_graph("graph", **index or {})
    return db.graph()


def star(db, degree, index=None, **tables):
    return stored(db, np.stack([np.arange(degree), np.zeros(degree, int)]), degree, index, **tables)


def check(sample, edges, start, fanout, allowed, replace=False, lateness=None):
    """`allowed(seed's position)` is a mask of the edges. With `lateness`, those with the largest keys must be drawn."""
    assert sample.n_id[: len(start)].tolist() == list(start)
    assert (sample.n_id[sample.edge_index] == edges[:, sample.e_id]).all()
    trees = np.zeros_like(sample.n_id) if sample.batch is None else sample.batch
    assert (trees[sample.edge_index[0]] == trees[sample.edge_index[1]]).all()
    found = set(zip(trees.tolist(), sample.n_id.tolist(), strict=True))
    assert len(found) == len(trees) - (0 if sample.batch is not None else len(start) - len(set(start)))
    hop_of = np.repeat(np.arange(len(fanout) + 1), sample.num_sampled_nodes)
    assert np.bincount(hop_of[sample.edge_index[1]], minlength=len(fanout)).tolist() == sample.num_sampled_edges
    for at, node in enumerate(sample.n_id):
        count = [*fanout, 0][hop_of[at]]
        drawn = sample.e_id[sample.edge_index[1] == at]
        may = np.flatnonzero((edges[1] == node) & allowed(trees[at])).tolist()
        if lateness and count > 0:
            may = sorted(may, key=lateness)[-count:]
        assert set(drawn) <= set(may)
        if replace and count >= 0:
            assert len(drawn) == count * bool(may)
        else:
            assert len(set(drawn)) == len(drawn) == (len(may) if count < 0 else min(count, len(may)))


@settings(max_examples=100)
@given(
    seeds,
    st.sampled_from([None, "time", "graph/time", "both"]),
    st.sampled_from([(NANOSECONDS, 1), (-20, 1), (-2.0, 0.25)]),
    st.tuples(*[st.booleans()] * 7),
    st.sampled_from(["auto", "pread"]),
    st.sampled_from([[3, 2], [-1, 1], [1, 0, 2], [70]]),
)
def test_a_sample_obeys_every_rule(db, monkeypatch, seed, time, scale, flags, io, fanout):
    monkeypatch.setattr(relation, "_CANDIDATES", 50)
    monkeypatch.setattr(levels, "CHUNK_EDGES", 60)
    monkeypatch.setattr(indexes, "BUCKET_IDS", 90)
    replace, has_weights, disjoint, last, has_window, excludes, is_indexed = flags
    rng = np.random.default_rng(seed)
    base, step = scale
    edges = np.stack([rng.integers(0, 60, 500), (rng.random(500) ** 3 * 55).astype(int)])
    times = base + step * rng.integers(0, 30, 500)
    weights = rng.integers(0, 3, 500).astype(np.float16)
    tables = {"time": {"time": times[:60]}, "graph/time": {"edge_time": times}}
    tables = tables["time"] | tables["graph/time"] if time == "both" else tables[time or "time"]
    edge_times = times[edges[0]] if time == "time" else times
    if time == "both":
        edge_times = np.maximum(times, times[edges[0]])
    time = ["time", "graph/time"][seed % 2] if time == "both" else time
    index = {"time": time or "time", "weight": "graph/weight"} if is_indexed else None
    with db.write() as tx:
        for name in db.tables():
            tx.drop(name)
    stored(db, edges, 60, index, edge_weight=weights, **tables)
    graph = db.graph(io=io)
    start = [0, 59, 1, 1, 20]
    seed_time = base + step * rng.integers(0, 30, 5)
    excluded = rng.integers(0, 500, 100 * excludes)
    options = {"replace": replace, "disjoint": disjoint, "weight": "graph/weight" if has_weights else None}
    if time:
        options |= {"time": time, "seed_time": seed_time, "temporal_strategy": "last" if last else "uniform"}
        options["time_window"] = 7 * step if has_window else None

    def allowed(tree):
        mask = ~np.isin(np.arange(500), excluded) & ((weights > 0) | (not has_weights))
        age = seed_time[tree] - edge_times
        return mask & (age >= 0) & ((age <= 7 * step) | (not has_window)) if time else mask

    sample = graph.sample(start, fanout, seed, excluded, **options)
    assert (sample.batch is not None) == bool(disjoint or time)
    check(sample, edges, start, fanout, allowed, replace, time and last and (lambda e: (edge_times[e], edges[0, e], e)))


@pytest.mark.parametrize("index", [None, {"time": "graph/time"}])
def test_the_hubs_of_a_web_graph(db, rng, real_data, index):
    edges = np.load(real_data / "cnr-2000" / "cnr-2000.npz")["edge_index"].astype(np.int64)
    edges = edges[:, rng.permutation(edges.shape[1])]
    times = NANOSECONDS + rng.integers(0, 1000, edges.shape[1])
    start = np.argsort(np.bincount(edges[1]))[[-1, -2, 0]]
    graph = stored(db, edges, None, index, edge_time=times)
    limit = NANOSECONDS + 500
    sample = graph.sample(start, [5], time="graph/time", seed_time=limit, temporal_strategy="last")
    check(sample, edges, start, [5], lambda tree: times <= limit, lateness=lambda e: (times[e], edges[0, e], e))


@pytest.mark.parametrize(
    ("times", "limit", "window", "seen"),
    [
        (np.array([2**53, 2**53 + 1, 2**53 + 2]), float(2**53), None, [0]),
        (np.array([2.0**53 + 2, 2.0**53 + 4, 0]), 2**53 + 3, None, [0, 2]),
        (np.array([-(2**63), 0, 2**63 - 1]), np.inf, None, [0, 1, 2]),
        (np.array([-(2**63), -5, 0]), -5, 2**63, [0, 1]),
        (np.array([1, 2, 3], np.uint8), 2.5, 1.0, [1]),
    ],
)
@pytest.mark.parametrize("index", [None, {"time": "graph/time"}])
def test_times_of_different_types_are_compared_exactly(db, times, limit, window, seen, index):
    graph = star(db, 3, index, edge_time=times)
    assert sorted(graph.sample([0], [-1], time="graph/time", seed_time=limit, time_window=window).e_id) == seen


def test_node_times_serve_as_the_seeds_own(db):
    assert star(db, 4, time=[5, 1, 9, 5]).sample([0], [-1], time="time").e_id.tolist() == [0, 1, 3]


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("weights", [None, [1, 0, 2, 3, 0.5, 4], [1e308, 0, 1.5e308, 1e308, 5e307, 1e308]])
@pytest.mark.parametrize("is_temporal", [False, True])
@pytest.mark.parametrize("index", [None, {"time": "graph/time", "weight": "graph/weight"}])
def test_each_pair_has_its_chance(db, replace, weights, is_temporal, index):
    """With weights, 60 more edges of none make the node a hub, whose index is searched. One more is excluded."""
    more = [0] * 60 * bool(weights) + [2]
    times = [3, 1, 2, 9, 3, 0, *(np.arange(len(more)) % 4)]
    graph = star(db, len(times), index, edge_weight=[*(weights or np.ones(6)), *more], edge_time=times)
    options = {"exclude_edges": [len(times) - 1]} | ({"time": "graph/time", "seed_time": 3} if is_temporal else {})
    drawn = graph.sample(np.zeros(20_000, int), [2], 1, replace=replace, weight=weights and "graph/weight", **options)
    chance = np.array(weights or np.ones(6)) / max(weights or [1]) * [1, 1, 1, not is_temporal, 1, 1]
    chance = chance / chance.sum()
    expected = collections.Counter()
    for one, other in itertools.product(np.flatnonzero(chance).tolist(), repeat=2):
        if replace or one != other:
            expected[min(one, other), max(one, other)] += (
                chance[one] * chance[other] / (1 if replace else 1 - chance[one])
            )
    counts = collections.Counter(map(tuple, np.sort(drawn.e_id.reshape(-1, 2)).tolist()))
    assert set(counts) == set(expected)
    assert chisquare([counts[pair] for pair in expected], [20_000 * p for p in expected.values()]).pvalue > 0.001


@pytest.mark.parametrize("index", [None, {"weight": "graph/weight"}])
def test_small_weights_survive_beside_a_large_one(db, index):
    graph = star(db, 99, index, edge_weight=[1e30, 1e-30, 3e-30, *[0] * 96])
    counts = np.bincount(graph.sample(np.zeros(4000, int), [2], 1, weight="graph/weight").e_id)
    assert counts[0] == 4000 and chisquare(counts[1:], [1000, 3000]).pvalue > 0.001


@pytest.mark.parametrize("memory", [0, "200KiB", "1GiB"])
@pytest.mark.parametrize(("is_temporal", "index"), [(False, None), (True, None), (True, {"time": "graph/time"})])
def test_many_samples_equal_single_ones(db, rng, monkeypatch, io, memory, is_temporal, index):
    """The pool is too small for the hub, and the later batches are too large for the window that the first suggest."""
    monkeypatch.setattr("featuredb.io.sampling.POOL_BYTES", 4 * 4096)
    monkeypatch.setattr("featuredb.sampling.walk.POOL_BYTES", 0)
    monkeypatch.setattr("featuredb.sampling.walk.CANDIDATE_BYTES", 0)
    edges = np.stack([rng.integers(0, 3000, 40_000), (rng.random(40_000) ** 4 * 3000).astype(int)])
    graph = stored(db, edges, 3000, index, edge_time=rng.integers(0, 99, 40_000))
    batches = [rng.integers(0, 3000 - 2990 * (at % 2), rng.integers(9 if at < 20 else 200)) for at in range(40)]
    times = [rng.integers(0, 99, len(batch)) for batch in batches] if is_temporal else None
    options = {"time": "graph/time"} if is_temporal else {"exclude_edges": range(0, 40_000, 9)}
    unpickled = pickle.loads(pickle.dumps(db.graph(io=io)))
    many = unpickled.sample_many(
        iter([*batches, [3000]]), [4, 3], 7, memory=memory, seed_time=times and [*times, 0], **options
    )
    for at, batch in enumerate(batches):
        expected = graph.sample(batch, [4, 3], 7 + at, seed_time=times and times[at], **options)
        np.testing.assert_equal(dataclasses.asdict(next(many)), dataclasses.asdict(expected))
    with pytest.raises(fdb.OutOfRangeError, match="3000"):
        next(many)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "graph/negative"}, "row 1 of table 'graph/negative' is -1.0"),
        ({"weight": "graph/nan"}, "row 2 of table 'graph/nan' is nan"),
        ({"weight": "graph/short"}, r"'graph/short' has the shape \(2,\)"),
        ({"weight": "nope"}, "names no table"),
        ({"weight": np.ones(3)}, "must be a table's name"),
        ({"time": "graph/nan", "seed_time": 0}, "row 2 of table 'graph/nan' is nan"),
        ({"time": "graph/negative"}, "needs seed_time"),
        ({"time": "graph/negative", "seed_time": [1, 2]}, "there are 1 seeds"),
        ({"time": "graph/negative", "seed_time": [np.nan]}, "of seed_time is nan"),
        ({"time": "graph/negative", "seed_time": 0, "time_window": -1}, "time_window"),
        ({"time": "long"}, "3 edge ids or 3 nodes"),
        ({"seed_time": 0}, "seed_time needs time"),
        ({"temporal_strategy": "last"}, "temporal_strategy needs time"),
        ({"temporal_strategy": "first"}, "'first'"),
    ],
)
def test_bad_times_and_weights_are_named(db, options, message):
    graph = star(db, 3, edge_negative=[1, -1, 1], edge_nan=[1, 1, np.nan], edge_short=[1, 1], long=np.ones(4))
    with pytest.raises(fdb.Error, match=message):
        graph.sample([0], [2], **options)


def test_a_graph_reads_the_tables_of_its_own_commit(db):
    graph = star(db, 2, edge_weight=[1, 0])
    with db.write() as tx:
        tx.update("graph/weight", [0, 1], np.array([0, 1]))
    assert [handle.sample([0], [1], weight="graph/weight").e_id.tolist() for handle in (graph, db.graph())] == [
        [0],
        [1],
    ]


def test_an_index_follows_its_tables(db):
    def is_used():
        return db.info()["graphs"]["graph"]["index"]["current"]

    star(db, 3, {"time": "graph/time"}, edge_time=[1, 2, 3])
    assert is_used()
    with db.write() as tx:
        tx.update("graph/time", [0], [9])
    assert not is_used()
    assert db.graph().sample([0], [-1], time="graph/time", seed_time=5).e_id.tolist() == [1, 2]
    db.compact()
    assert is_used()
    assert db.graph().sample([0], [1], time="graph/time", seed_time=9, temporal_strategy="last").e_id.tolist() == [0]
    with db.write() as tx:
        tx.drop("graph/time")
    assert db.info()["graphs"]["graph"]["index"] is None


@pytest.mark.parametrize("index", [{"weight": "graph/negative"}, {"time": "graph/nan"}, {"time": "graph/short"}])
def test_a_bad_table_cannot_be_indexed(db, index):
    with pytest.raises(fdb.InvalidInputError, match=next(iter(index.values()))):
        star(db, 3, index, edge_negative=[1, -1, 1], edge_nan=[1, 1, np.nan], edge_short=[1, 1])
    assert db.graphs() == []


@pytest.mark.parametrize(
    "options",
    [
        {"weight": "graph/weight"},
        {"time": "graph/time", "seed_time": 0.7},
        {"time": "graph/time", "seed_time": 0.7, "temporal_strategy": "last"},
        {"time": "graph/time", "seed_time": 0.7, "time_window": 0.3, "weight": "graph/weight"},
    ],
)
def test_an_indexed_draw_reads_little_of_a_hub(db, rng, options):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    count = 1_000_000
    index = {"time": "graph/time", "weight": "graph/weight"}
    star(db, count, index, edge_time=rng.random(count), edge_weight=rng.pareto(0.7, count))
    graph = db.graph(io="pread")
    before = bytes_read()
    assert len(set(graph.sample([0], [5], 1, **options).e_id)) == 5
    assert 0 < bytes_read() - before < 8 * count / 10
