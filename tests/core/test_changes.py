"""Added and removed edges, merged tables and tags, against NumPy."""

import itertools
import os
import pickle

import numpy as np
import pytest
from cases import SSD, assert_same, files_of, random_rows, seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import featuredb as fdb
from featuredb.ingest import export_data, import_data
from featuredb.storage import edits, graphs, levels
from featuredb.storage.records import blobs_in


def assert_holds(graph, edges, live):
    ids = np.flatnonzero(live)
    order = ids[np.argsort(edges[1, ids], kind="stable")]
    degrees = np.bincount(edges[1, ids], minlength=graph.num_dst)
    indptr, src, e_id = graph.neighbors(np.arange(graph.num_dst))
    assert_same([e_id, src], [order, edges[0, order]])
    assert_same([np.diff(indptr), graph.degree(np.arange(graph.num_dst))], [degrees, degrees])
    assert (graph.num_edges, graph.num_edge_ids, graph._record.max_degree) == (len(ids), len(live), degrees.max())


def assert_draws(graph, edges, live, times, weights, rng):
    for replace, is_weighted, strategy in itertools.product((False, True), (False, True), (None, "uniform", "last")):
        nodes = rng.permutation(graph.num_dst)[:6]
        fanout = int(rng.choice([1, 3, 70]))
        options = {"replace": replace, "weight": "graph/weight" if is_weighted else None}
        options |= {"time": "graph/time", "seed_time": 50, "temporal_strategy": strategy} if strategy else {}
        sample = graph.sample(nodes, [fanout], 1, **options)
        assert_same(sample.n_id[sample.edge_index], edges[:, sample.e_id])
        for at, node in enumerate(nodes):
            may = np.flatnonzero(
                live & (edges[1] == node) & (weights >= is_weighted) & ((times <= 50) | (not strategy))
            )
            may = may[np.lexsort((edges[0, may], times[may]))][-fanout:] if strategy == "last" else may
            drawn = sample.e_id[sample.edge_index[1] == at]
            assert set(drawn) <= set(may)
            assert len(drawn if replace else set(drawn)) == (
                fanout * bool(len(may)) if replace else min(fanout, len(may))
            )


@settings(max_examples=12)
@given(seeds, st.sampled_from(["auto", "pread"]), st.booleans(), st.sampled_from([300, 1 << 32]))
def test_changes_equal_a_list_of_edges(tmp_path_factory, seed, io, is_indexed, narrow_limit):
    db = fdb.open(tmp_path_factory.mktemp("store"), "a")
    rng = np.random.default_rng(seed)
    count = 20
    edges = np.empty((2, 0), np.int64)
    live = np.empty(0, bool)
    times = rng.integers(0, 100, 9000)
    weights = rng.integers(0, 4, 9000).astype(float)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edits, "SMALL_EDGES", 2)
        patch.setattr(levels, "CHUNK_EDGES", 150)
        patch.setattr(graphs, "NARROW_LIMIT", narrow_limit)
        for step in range(9):
            count += int(rng.choice([0, 0, 40]))
            new = (rng.random((2, rng.choice([0, 1, 9, 60, 400]))) ** [[1], [4]] * count).astype(np.int64)
            ids = len(live) + np.arange(new.shape[1])
            edges = np.c_[edges, new]
            live = np.r_[live, new[0] >= 0]
            gone = rng.permutation(np.flatnonzero(live))[: rng.choice([0, 1, 7, 90])]
            with db.write() as tx:
                if step:
                    assert_same(tx.add_edges("graph", iter(np.array_split(new, 2, axis=1)), count), ids)
                else:
                    tx.put_graph("graph", new, count)
                for name, rows in (("graph/time", times), ("graph/weight", weights)):
                    (tx.append if step else tx.put)(name, rows[ids])
                if is_indexed and not step:
                    tx.index_graph("graph", time="graph/time", weight="graph/weight")
                tx.remove_edges("graph", np.r_[gone, gone[:1]])
            live[gone] = False
            if rng.random() < 0.2:
                db.compact()
                assert db.info()["graphs"]["graph"]["levels"] == 1
            graph = db.graph("graph", io)
            assert_holds(graph, edges, live)
            assert not is_indexed or db.info()["graphs"]["graph"]["index"]["current"]
            if step % 4 == 0:
                assert_draws(graph, edges, live, times[: len(live)], weights[: len(live)], rng)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("degree", [12, 300])
def test_draws_are_fair_across_levels(db, rng, monkeypatch, weighted, degree):
    monkeypatch.setattr(edits, "SMALL_EDGES", 0)
    monkeypatch.setattr(edits, "_RATIO", 1)
    weights = rng.integers(1, 5, degree).astype(float) if weighted else np.ones(degree)
    first, second, third = np.split(np.stack([np.arange(degree), np.zeros(degree, int)]), [degree // 2, degree - 1], 1)
    with db.write() as tx:
        tx.put_graph("graph", first, degree)
        tx.add_edges("graph", second), tx.add_edges("graph", third)
        tx.put("graph/weight", weights)
        tx.index_graph("graph", weight="graph/weight")
        gone = np.arange(0, degree, 3)
        tx.remove_edges("graph", gone)
    assert db.info()["graphs"]["graph"]["levels"] == 4
    options = {"weight": "graph/weight", "replace": True} if weighted else {}
    drawn = db.graph().sample(np.zeros(20_000, int), [3], 1, disjoint=True, **options).e_id
    counts = np.bincount(drawn, minlength=degree)
    weights = np.delete(weights, gone)
    assert not counts[gone].any()
    assert chisquare(np.delete(counts, gone), weights / weights.sum() * 60_000).pvalue > 1e-3


def test_a_bipartite_graph_grows_on_either_side(db):
    with db.write() as tx:
        tx.put_graph("a/to/b", [[0], [2]], (1, 3))
        tx.add_edges("a/to/b", [[4], [2]], (5, 3))
        tx.add_edges("a/to/b", np.empty((2, 0), int), (5, 9))
        tx.add_edges("a/to/b", [[1], [8]])
        with pytest.raises(fdb.InvalidInputError, match="must be a pair"):
            tx.add_edges("a/to/b", [[0], [0]], 9)
    assert db.graph("a/to/b").num_nodes == (5, 9)
    assert_holds(db.graph("a/to/b"), np.array([[0, 4, 1], [2, 2, 8]]), [True] * 3)


@pytest.mark.parametrize("compacts", [False, True])
def test_a_bad_change_names_its_cause_and_changes_nothing(db, compacts):
    with db.write() as tx:
        tx.put("x", np.arange(4))
        tx.put_graph("graph", [[0, 1, 2], [1, 2, 3]])
        tx.remove_edges("graph", [1])
    if compacts:
        db.compact()
    before = files_of(db.path)
    with db.write() as tx:
        for call, error, words in [
            (lambda: tx.add_edges("graph", [[0, 0], [1, 4]]), fdb.OutOfRangeError, "edge 1 .* node 4.*num_nodes="),
            (lambda: tx.add_edges("graph", [[-1], [1]]), fdb.OutOfRangeError, "node -1"),
            (lambda: tx.add_edges("graph", [[0], [1]], 3), fdb.InvalidInputError, "has 4 nodes"),
            (lambda: tx.add_edges("graph", [[0.5], [1]]), fdb.InvalidInputError, "integers"),
            (lambda: tx.add_edges("x", [[0], [1]]), fdb.NotFoundError, "that is a table"),
            (lambda: tx.remove_edges("graph", [0, 3]), fdb.OutOfRangeError, "id 3 "),
            (lambda: tx.remove_edges("graph", [0, 1]), fdb.NotFoundError, "no edge 1: it was removed"),
            (lambda: tx.erase_nodes([0, 4]), fdb.OutOfRangeError, "id 4 "),
            (lambda: tx.erase_nodes([0], "user"), fdb.NotFoundError, r"'user'.*\[None\]"),
            (lambda: tx.erase_nodes([0], copies="all"), fdb.InvalidInputError, "'all'"),
        ]:
            with pytest.raises(error, match=words):
                call()
    for call in (db.snapshot, db.drop_tag):
        with pytest.raises(fdb.NotFoundError, match="no tag 'week9'"):
            call("week9")
    assert files_of(db.path) == before


def test_what_cannot_fit_is_refused_at_once(db, tmp_path, monkeypatch):
    with db.write() as tx:
        tx.put("x", np.zeros((1, 1 << 18), np.uint8))
        tx.put_graph("graph", [[0], [1]])
        tx.append("x", np.zeros((1, 1 << 18), np.uint8))
    before = files_of(db.path)
    huge = np.broadcast_to(np.uint8(0), (1 << 32, 1 << 18))
    with db.write() as tx:
        calls = [
            lambda: tx.put_graph("g", [[0], [10**12]]),
            lambda: tx.put_graph("g", np.broadcast_to(0, (2, 10**13))),
            lambda: tx.add_edges("graph", [[0], [1]], 10**12),
            lambda: tx.put("z", huge),
            lambda: tx.put("z", iter([huge[:1], huge])),
            lambda: tx.append("x", huge),
        ]
        for call in calls:
            with pytest.raises(fdb.StorageError, match=r"needs .* on disk, but .* free"):
                call()
        monkeypatch.setattr(fdb.io.fs, "free_bytes", lambda _: 1000)
        with pytest.raises(fdb.StorageError, match="on disk"):
            tx.update("x", [0], huge[:1])
    for call in (db.compact, lambda: export_data(db, tmp_path / "out")):
        with pytest.raises(fdb.StorageError, match="on disk"):
            call()
    assert files_of(db.path) == before and not files_of(tmp_path / "out")


@pytest.mark.parametrize("row_shape", [(), (0,), (700,)])
def test_small_changes_merge_as_they_pile_up(db, rng, tmp_path, row_shape):
    array = random_rows(rng, 50, row_shape)
    np.save(tmp_path / "x.npy", array)
    with db.write() as tx:
        tx.attach("x", tmp_path / "x.npy")
    pickled = []
    for _ in range(6):
        with db.write() as tx:
            for _ in range(15):
                more = random_rows(rng, rng.integers(1, 9), row_shape)
                tx.append("x", more)
                array = np.concatenate([array, more])
                ids = rng.integers(0, len(array), 4)
                rows = random_rows(rng, 4, row_shape)
                tx.update("x", ids, rows)
                array[ids] = rows
        pickled.append((pickle.dumps(db["x"]), array.copy()))
        assert len(db._state.tables["x"].parts) <= 20 and db.info()["tables"]["x"]["attached"]
    assert len(os.listdir(db.path / "data")) < 6 * 2 * 20
    for handle, expected in pickled:  # nothing that was committed goes before gc
        assert_same(pickle.loads(handle)[:], expected)
    db.compact()
    assert_same(db["x"].view(), array)


def test_a_tag_keeps_its_version_and_says_what_that_costs(db, rng):
    with db.write() as tx:
        x = random_rows(rng, 64, (1024,))
        tx.put("x", x)
        tx.put_graph("graph", rng.integers(0, 64, (2, 900)), 64)
        tx.remove_edges("graph", [4])
    db.tag("one"), db.tag("two")
    expected = db.graph().sample([1, 2], [3, 3], 7).e_id
    assert db.info()["tags"]["one"]["held_bytes"] == 0
    with pytest.raises(fdb.InvalidInputError, match="'one' exists"):
        db.tag("one")
    with db.write() as tx:
        tx.update("x", [0], x[1:2])
        tx.add_edges("graph", [[5], [1]])
    db.compact(), db.gc()
    snapshot = pickle.loads(pickle.dumps(fdb.open(db.path).snapshot("one")))
    assert (db.tags(), snapshot.version, db.verify()) == (["one", "two"], 1, [])
    assert_same(snapshot["x"][:], x)
    assert_same(snapshot.graph().sample([1, 2], [3, 3], 7).e_id, expected)
    assert_same(next(iter(snapshot.stream([[0]], "x"))).features, x[:1])
    del snapshot
    assert db.info()["tags"]["one"]["own_bytes"] == 0
    db.tag("two", replace=True)
    told = db.info()["tags"]["one"]
    assert x.nbytes < told["own_bytes"] == told["held_bytes"] and db.gc() == 0
    db.drop_tag("one")
    assert 1 < db.gc() / told["own_bytes"] < 1.01  # with the checksums


def test_an_export_pairs_the_remaining_edges_with_their_rows(db, tmp_path):
    with db.write() as tx:
        tx.put_graph("graph", [[0, 1, 2], [1, 2, 0]])
        tx.add_edges("graph", [[3, 3], [0, 1]], 4)
        tx.put("graph/weight", np.arange(5.0) * 10)
        tx.remove_edges("graph", [0, 3])
    export_data(db, tmp_path / "out")
    import_data(tmp_path / "out", tmp_path / "again.fdb")
    again = fdb.open(tmp_path / "again.fdb")
    assert_holds(again.graph(), np.array([[1, 2, 3], [2, 0, 1]]), [True] * 3)
    assert (again["graph/weight"][:].tolist(), again["graph/e_id"][:].tolist()) == ([10, 20, 40], [1, 2, 4])


@pytest.mark.parametrize("name", ["x" * 255, "é" * 127, "%" * 255, "a" * 251 + "....", "x" * 250 + "%."])
def test_the_longest_names_are_exported(db, tmp_path, name):
    with db.write() as tx:
        tx.put(name, np.arange(3))
        tx.put_graph("graph", [[0], [2]])
    export_data(db, tmp_path / "out")
    import_data(tmp_path / "out", tmp_path / "again.fdb")
    assert fdb.open(tmp_path / "again.fdb")[name][:].tolist() == [0, 1, 2]


GRAPH_CHANGES = {
    "replaced": lambda tx: tx.put_graph("graph", [[1, 0], [0, 1]]),
    "added": lambda tx: tx.add_edges("graph", [[1], [1]]),
    "removed": lambda tx: tx.remove_edges("graph", [0]),
    "dropped": lambda tx: tx.drop("graph"),
}


@pytest.mark.parametrize("change", GRAPH_CHANGES)
def test_a_plan_knows_what_it_was_sampled_from(db, change):
    with db.write() as tx:
        tx.put("x", np.arange(2))
        tx.put_graph("graph", [[0], [1]])
        tx.add_edges("graph", [[1], [0]])
        tx.put("graph/weight", [0.5, 2.0])
    graph = db.graph()
    db.compact()
    db.create_plan("told", [[0, 1]], "x", depends_on=[graph, "graph/weight"], **SSD)
    db.create_plan("inferred", [{"graph/weight": [1]}], **SSD)
    db.create_plan("free", [[0, 1]], "x", **SSD)
    with db.write() as tx:
        tx.index_graph("graph", weight="graph/weight")
    assert db.refresh_plan("told").explain()["depends_on"] == ["graph", "graph/weight"]
    with db.write() as tx:
        GRAPH_CHANGES[change](tx)
    for name in ("told", "inferred"):
        assert db.info()["plans"][name]["stale"]
        for call in (db.plan(name).epoch, lambda name=name: db.refresh_plan(name)):
            with pytest.raises(fdb.StalePlanError, match=r"sampled from 'graph'.* must be sampled again"):
                call()
    assert len(list(db.plan("free").epoch())) == 1
    with pytest.raises(fdb.StalePlanError, match="'graph' has changed"):
        db.create_plan("late", [[0]], "x", depends_on=graph, **SSD)
    with pytest.raises(fdb.NotFoundError, match="'grpah'"):
        db.create_plan("typo", [[0]], "x", depends_on="grpah", **SSD)


def test_a_plan_whose_graph_changes_while_it_is_recorded_is_refused(db):
    def batches():
        yield [0]
        with db.write() as tx:
            tx.remove_edges("graph", [0])

    with db.write() as tx:
        tx.put("x", np.arange(2))
        tx.put_graph("graph", [[0], [1]])
    with pytest.raises(fdb.StalePlanError, match="was not made"):
        db.create_plan("p", batches(), "x", depends_on=["graph"], **SSD)
    assert db.plans() == []


@pytest.mark.parametrize("by_time", [False, True])
def test_an_index_is_the_same_however_its_hubs_are_cut(tmp_path, rng, monkeypatch, by_time):
    edges = np.stack(
        [rng.integers(0, 9, 3000), rng.choice(9, 3000, p=[0.3, 0.01, 0, 0.02, 0.3, 0.05, 0.01, 0.01, 0.3])]
    )
    times = rng.integers(-5, 5, 3000)
    weights = rng.random(3000)
    files = []
    for chunk_edges in (4000, 100, 7):
        monkeypatch.setattr(levels, "CHUNK_EDGES", chunk_edges)
        db = fdb.open(tmp_path / f"{chunk_edges}.fdb", "a")
        with db.write() as tx:
            tx.put_graph("graph", edges)
            tx.put("graph/time", times)
            tx.put("graph/weight", weights)
            tx.index_graph("graph", time="graph/time" if by_time else None, weight="graph/weight")
        blobs = blobs_in(db._state.graphs["graph"].index)
        files.append([(db.path / "data" / f"{blob.id:016x}.seg").read_bytes() for blob in blobs])
    assert files[0] == files[1] == files[2]
    if by_time:
        order = np.lexsort((edges[0], times, edges[1]))
        assert np.frombuffer(files[2][0], np.uint32)[1:6000:2].tolist() == order.tolist()
