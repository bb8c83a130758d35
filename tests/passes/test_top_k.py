"""top_k against a dense product in NumPy. The values are small integers, so every score is exact and ties abound."""

import numpy as np
import pytest
from cases import assert_same, files_of, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

import featuredb as fdb
from featuredb.passes import top


def expected(queries, items, k, pairs=((), ())):
    scores = np.pad(queries @ items.T, ((0, 0), (0, k)), constant_values=-np.inf)
    scores[tuple(np.asarray(pairs, np.int64))] = -np.inf
    ids = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, ids, 1)
    return np.where(best > -np.inf, ids, -1), best


def assert_found(found, wanted):
    assert_same(found.ids[:], wanted[0])
    np.testing.assert_array_equal(found.scores[:], wanted[1])


def fill(db, rng, users, items, edges):
    vectors = [rng.integers(-3, 4, (count, 5)).astype(np.float32) for count in (users, items)]
    pairs = np.stack([rng.integers(users, size=edges), rng.integers(items, size=edges)])
    with db.write() as tx:
        for name in (*db.tables(), *db.graphs()):
            tx.drop(name)
        tx.put_graph("user/likes/item", pairs, (users, items))
        tx.put_graph("item/rev_likes/user", pairs[::-1], (items, users))
        tx.put("user/likes/item/train_mask", np.arange(edges) % 2 == 0)
        tx.put("user/emb", vectors[0])
        tx.put("item/emb", vectors[1], "float16")
    return *vectors, pairs


@settings(max_examples=8)
@given(
    seed=seeds,
    users=st.sampled_from([1, 9, 40]),
    items=st.sampled_from([1, 33, 300]),
    k=st.sampled_from([1, 7, 50]),
    memory=st.sampled_from([0, "50%", "1GiB"]),
)
def test_it_equals_a_dense_product(tmp_path_factory, seed, users, items, k, memory):
    db = fdb.open(tmp_path_factory.mktemp("top"), "a")
    rng = np.random.default_rng(seed)
    queries, rows, pairs = fill(db, rng, users, items, 200)
    ids = rng.integers(users, size=25)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_TILE_QUERIES": 4, "_TILE_ITEMS": 40, "_SLICE_BYTES": 1600, "_STRIP": (50, 64)}.items():
            patch.setattr(top, name, value)
        for exclude, known in (
            (None, pairs[:, :0]),
            ("item/rev_likes/user", pairs),
            ("user/likes/item/train_mask", pairs[:, ::2]),
            (["user/likes/item/train_mask", "user/likes/item"], pairs),
        ):
            wanted = expected(queries, rows, k, known)
            assert_found(db.top_k("user/emb", "item/emb", k, exclude=exclude, memory=memory), wanted)
        for given_queries in ("user/emb", queries[ids]):
            found = db.top_k(given_queries, "item/emb", k, ids=ids, exclude=exclude, memory=memory)
            assert_found(found, [part[ids] for part in wanted])
        found = db.top_k("item/emb", "user/emb", k, exclude="user/likes/item", memory=memory)
        assert_found(found, expected(rows, queries, k, pairs[::-1]))


def test_no_budget_changes_a_bit(db, rng):
    with db.write() as tx:
        tx.put("a", rng.standard_normal((700, 33), np.float32))
        tx.put("b", rng.standard_normal((2500, 33), np.float32))
    small, large = (fdb.open(db.path).top_k("a", "b", 10, memory=memory) for memory in (0, "1GiB"))
    assert_found(small, large)
    np.testing.assert_allclose(small.scores, expected(db["a"][:], db["b"][:], 10)[1], rtol=1e-5)


def test_written_results_are_in_the_schema_and_erased_nodes_are_in_none(db, rng):
    queries, rows, pairs = fill(db, rng, 30, 50, 100)
    found = db.top_k("user/emb", "item/emb", 5, exclude="user/likes/item", out="user/top")
    assert_found(found, expected(queries, rows, 5, pairs))
    told = db.schema.tables["user/top"]
    assert (told.of, told.ids_of, found.scores.name) == ("user", ("item",), "user/top_score")
    assert set(told.derived_from) == {"user/emb", "item/emb", "user/likes/item"}
    with db.write() as tx:
        assert tx.erase_nodes([4], "item", copies="drop").tables == ["user/top", "user/top_score"]
        tx.erase_nodes([2], "user")
    left_out = np.c_[[np.arange(30), np.full(30, 4)], [np.full(50, 2), np.arange(50)]]
    assert_found(db.top_k("user/emb", "item/emb", 50), expected(queries, rows, 50, left_out))


@pytest.mark.parametrize(
    ("queries", "options", "message"),
    [
        ("user/emb", {"k": 0}, "k must"),
        ("user/emb", {"k": 10**9}, "at most"),
        ("user/emb", {"ids": [30]}, "out of range"),
        ("user/emb", {"exclude": "nothing"}, "no graph"),
        ("user/emb", {"exclude": "user/emb"}, "no mask"),
        ("item/emb", {"exclude": "user/likes/item"}, "do not join"),
        ("user/emb", {"out": "item/emb"}, "exists"),
        ("user/emb", {"out": "top", "ids": [1]}, "neither"),
        ("user/emb", {"replace": True}, "replace is for"),
        ("user/likes/item/train_mask", {}, "matrices of floats"),
        (np.ones((2, 4)), {}, "4 columns"),
        (np.full((2, 5), np.nan), {}, "not finite"),
        (np.full((2, 5), 1e30), {}, "too large"),
        (np.ones((2, 5)), {"exclude": "user/likes/item"}, "as ids="),
        (np.ones((2, 5)), {"ids": [1]}, "2 queries"),
        (np.ones((1, 5)), {"ids": [30], "exclude": "user/likes/item"}, "out of range"),
    ],
)
def test_bad_input_is_refused(db, rng, queries, options, message):
    fill(db, rng, 30, 50, 100)
    before = files_of(db.path)
    with pytest.raises(fdb.Error, match=message):
        db.top_k(queries, "item/emb", **{"k": 3} | options)
    assert files_of(db.path) == before
