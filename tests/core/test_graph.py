import collections
import itertools
import pickle

import numpy as np
import pytest
from cases import seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import featuredb as fdb
from featuredb.storage import graphs


def stored(db, edges, num_nodes=None):
    with db.write() as tx:
        tx.put_graph("graph", edges, num_nodes)
    return db.graph("graph")


@settings(max_examples=40)
@given(seeds, st.integers(0, 600), st.sampled_from(["random", "hub", "sorted"]), st.booleans())
def test_the_external_sort_equals_a_stable_argsort(db, monkeypatch, seed, count, shape, wide):
    monkeypatch.setattr(graphs, "RUN_EDGES", 64)
    monkeypatch.setattr(graphs, "FENCE_EDGES", 4)
    monkeypatch.setattr(graphs, "NARROW_LIMIT", 100 if wide else 2**32)
    rng = np.random.default_rng(seed)
    src = rng.integers(0, 70, count)
    dst = rng.integers(0, 40, count)
    dst = {"random": dst, "hub": np.where(rng.random(count) < 0.7, 9, dst), "sorted": np.sort(dst)}[shape]
    graph = stored(db, iter(np.array_split(np.stack([src, dst]), 5, axis=1)), (70, 45))
    indptr, found, e_id = graph.neighbors(np.arange(45))
    degrees = np.bincount(dst, minlength=45)
    assert (graph.num_nodes, graph.num_edges) == ((70, 45), count)
    assert e_id.tolist() == np.argsort(dst, kind="stable").tolist()
    assert found.tolist() == src[e_id].tolist()
    assert np.diff(indptr).tolist() == graph.degree(np.arange(45)).tolist() == degrees.tolist()
    assert db.info()["graphs"]["graph"]["max_degree"] == degrees.max()


@pytest.mark.parametrize("fanout", [[], [0], [3, 2], [-1, -1], [100, 1, 4]])
@pytest.mark.parametrize("excludes", [False, True])
def test_a_sample_follows_its_definition(db, rng, fanout, excludes):
    edges = np.stack([rng.integers(0, 500, 9000), (rng.random(9000) ** 3 * 490).astype(int)])
    graph = stored(db, edges, 500)
    start = [0, 499, 7, 7, 300]
    excluded = rng.integers(0, 9000, 3000 * excludes)
    sample = graph.sample(start, fanout, seed=3, exclude_edges=excluded)
    assert sample.n_id[:5].tolist() == start
    assert len(set(sample.n_id)) == len(sample.n_id) - 1
    assert (sample.n_id[sample.edge_index] == edges[:, sample.e_id]).all()
    assert not np.isin(sample.e_id, excluded).any()
    allowed = np.bincount(np.delete(edges[1], excluded), minlength=500)
    nodes = np.cumsum([0, *sample.num_sampled_nodes])
    ends = np.cumsum([0, *sample.num_sampled_edges])
    assert (nodes[-1], ends[-1]) == (len(sample.n_id), len(sample.e_id))
    for hop, count in enumerate(fanout):
        src, dst = sample.edge_index[:, ends[hop] : ends[hop + 1]]
        assert set(range(nodes[hop + 1], nodes[hop + 2])) <= set(src)
        for at in range(nodes[hop], nodes[hop + 1]):
            drawn = sample.e_id[ends[hop] : ends[hop + 1]][dst == at]
            degree = allowed[sample.n_id[at]]
            assert len(set(drawn)) == len(drawn) == (degree if count < 0 else min(count, degree))
    again = pickle.loads(pickle.dumps(graph)).sample(start, fanout, seed=3, exclude_edges=excluded)
    assert again.e_id.tolist() == sample.e_id.tolist()


@pytest.mark.parametrize(("degree", "fanout", "excluded"), [(6, 3, []), (7, 2, [1, 4]), (67, 66, [])])
def test_every_subset_is_equally_likely(db, degree, fanout, excluded):
    graph = stored(db, np.stack([np.arange(degree), np.zeros(degree, int)]))
    drawn = graph.neighbors(np.zeros(40_000 if fanout < 9 else 8000, int), fanout, seed=1, exclude_edges=excluded)[2]
    counts = collections.Counter(map(tuple, np.sort(drawn.reshape(-1, fanout)).tolist()))
    assert set(counts) == set(itertools.combinations(sorted(set(range(degree)) - set(excluded)), fanout))
    assert chisquare(list(counts.values())).pvalue > 0.001


def test_unseeded_samples_differ(db):
    graph = stored(db, np.stack([np.arange(1000), np.zeros(1000, int)]))
    assert graph.sample([0], [20]).e_id.tolist() != graph.sample([0], [20]).e_id.tolist()


def test_bad_arguments_are_named(db):
    graph = stored(db, [[0, 1], [1, 2]])
    for call, named in [
        (lambda: graph.degree([3]), "id 3 "),
        (lambda: graph.neighbors([-1]), "id -1 "),
        (lambda: graph.sample([5], []), "id 5 "),
        (lambda: graph.sample([0], [-2]), "-2"),
        (lambda: graph.sample([0], [1.5]), "1.5"),
        (lambda: graph.sample([0], [1], exclude_edges=[2]), "id 2 "),
        (lambda: db["graph"], "that is a graph"),
        (lambda: stored(db, [[0], [1]], (2, 3)).sample([0], [1]), "bipartite"),
    ]:
        with pytest.raises(fdb.Error, match=named):
            call()


def test_excluded_edges_have_no_effect_on_a_uniform_draw(db, rng, io):
    edges = rng.integers(0, 200, (2, 9000))
    kept = np.flatnonzero(rng.random(9000) < 0.7)
    with db.write() as tx:
        tx.put_graph("whole", edges, 200)
        tx.put_graph("part", edges[:, kept], 200)
    of_whole = db.graph("whole", io).sample(range(20), [3, 40, 2], 5, np.setdiff1d(np.arange(9000), kept))
    of_part = db.graph("part").sample(range(20), [3, 40, 2], 5)
    assert of_whole.e_id.tolist() == kept[of_part.e_id].tolist()
