"""`db.propagate` against SciPy's products."""

import decimal
import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import scipy.sparse
from cases import DTYPES, assert_same, files_of, run_python
from featuredb_tools.cli import main
from scenarios import assert_clean_after_gc

import featuredb as fdb
from featuredb.io import fs
from featuredb.io.native import lib


def product(edges, x, shape=None, norm="mean", self_loops=False, weights=None):
    square = shape is None
    weights = np.ones(edges.shape[1]) if weights is None else weights.astype(float)
    matrix = scipy.sparse.csr_array((weights, (edges[1], edges[0])), shape or (len(x), len(x)))
    matrix = matrix + scipy.sparse.eye(len(x)) if self_loops else matrix

    def inverse(axis, power):
        degrees = np.ravel(matrix.sum(axis))
        return scipy.sparse.diags(np.where(degrees > 0, degrees, np.inf) ** -power)

    if norm != "sum":
        matrix = inverse(1, 1.0) @ matrix if norm == "mean" else inverse(1, 0.5) @ matrix @ inverse(int(square), 0.5)
    return (matrix @ x.astype(float).reshape(len(x), -1)).reshape(-1, *x.shape[1:])


def assert_close(table, expected):
    assert table.shape == expected.shape
    tolerance = 2e-6 if table.dtype == np.float32 else 1e-13
    np.testing.assert_allclose(table[:], expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())


@pytest.fixture
def x(db, rng, edges):
    with db.write() as tx:
        x = rng.standard_normal((300, 21), np.float32)
        tx.put("x", x)
        tx.put_graph("graph", edges, 300)
        tx.put("graph/weight", rng.integers(0, 5, edges.shape[1]) / 2)
    return x


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("norm", ["sum", "mean", "sym"])
def test_any_budget_gives_scipys_product(db, x, edges, tight, norm, self_loops, is_weighted):
    expected = product(edges, x, None, norm, self_loops, db["graph/weight"][:] if is_weighted else None)
    for memory in ("20%", "1x", "1GiB"):
        options = {"norm": norm, "self_loops": self_loops, "weight": "graph/weight" if is_weighted else None}
        assert_close(db.propagate("x", "out", memory=memory, replace=True, **options), expected)


@pytest.mark.parametrize("norm", ["sum", "mean", "sym"])
@pytest.mark.parametrize("count", [150, 300, 500])
def test_a_bipartite_graph(db, x, edges, tight, norm, count):
    edges = np.stack([edges[0], edges[1] % count])
    with db.write() as tx:
        tx.put_graph("user/buys/item", edges, (300, count))
    assert_close(
        db.propagate("x", "item/x", "user/buys/item", norm, memory="1x"), product(edges, x, (count, 300), norm)
    )


def exact_product(edges, x, weights, count, norm, self_loops, is_bipartite):
    """In decimals, which neither overflow nor underflow: the result, and the sum of its terms' magnitudes."""
    triples = [(u, v, decimal.Decimal(w)) for u, v, w in zip(*edges.tolist(), weights.tolist(), strict=True)]
    triples += [(v, v, decimal.Decimal(1)) for v in range(count) if self_loops]
    into = [0] * count
    out_of = [0] * len(x)
    for u, v, w in triples:
        into[v] += w
        out_of[u] += w
    rows = np.vectorize(decimal.Decimal, otypes=[object])(x.astype(float))
    sums, sizes = np.zeros((2, count, x.shape[1]), object)
    for u, v, w in triples:
        divisor = {"sum": 1, "mean": into[v]}.get(norm)
        if norm == "sym":
            divisor = (into[v] * (out_of if is_bipartite else into)[u]).sqrt()
        if divisor:
            sums[v] += w / divisor * rows[u]
            sizes[v] += abs(w / divisor * rows[u])
    return sums.astype(float), sizes.astype(float)


EXPONENTS = {
    "tiny": lambda rng, dst: rng.uniform(-320, -315, len(dst)),
    "huge": lambda rng, dst: rng.uniform(307, 308, len(dst)),
    "by node": lambda rng, dst: rng.uniform(-320, 307, 300)[dst] + rng.random(len(dst)),
    "mixed": lambda rng, dst: rng.uniform(-320, 308, len(dst)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("spread", EXPONENTS)
@pytest.mark.parametrize(
    ("norm", "shape"),
    [("sum", "plain"), *((norm, shape) for norm in ("mean", "sym") for shape in ("plain", "loops", "bipartite"))],
)
def test_weights_of_any_magnitude(db, rng, edges, tight, norm, shape, spread, dtype):
    """The second column spans the dtype's range, and the third is mostly 0, so that the lightest edges show."""
    limits = np.finfo(dtype)
    x = rng.standard_normal((300, 3))
    x[:, 1] *= 10 ** (rng.uniform(-1, 1, 300) * (np.log10(limits.max) - 2))
    x[:, 2] = x[:, 1] * (rng.random(300) < 0.2)
    weights = 10 ** EXPONENTS[spread](rng, edges[1]) * (rng.random(edges.shape[1]) < 0.95)
    weights *= rng.choice([-1, 1], len(weights)) if norm == "sum" else 1
    with db.write() as tx:
        x = x.astype(dtype)
        tx.put("x", x)
        tx.put_graph("g", edges, (300, 290) if shape == "bipartite" else 300)
        tx.put("g/weight", weights)
    found = db.propagate("x", "out", "g", norm, self_loops=shape == "loops", weight="g/weight", memory=20_000)[:]
    expected, sizes = exact_product(edges, x, weights, len(found), norm, shape == "loops", shape == "bipartite")
    fits = sizes < limits.max
    assert fits.all() or norm != "mean"
    bounds = 20 * float(limits.eps) * sizes[fits] + 1000 * float(limits.smallest_subnormal)
    assert (np.abs(found[fits] - expected[fits]) <= bounds).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_dtype_and_shape_with_vectors_or_without(db, rng, x, edges, dtype):
    for shape in ((), (3, 7)):
        with db.write() as tx:
            rows = rng.integers(-100, 100, (300, *shape)).astype(dtype)
            tx.put("x", rows)
        found = db.propagate("x", "out", replace=True)
        assert found.dtype == (np.float64 if dtype.itemsize >= 4 and dtype != np.float32 else np.float32)
        assert_close(found, product(edges, rows))
    lib.fdb_simd_limit(0)
    try:
        assert_same(db.propagate("x", "portable")[:], found[:])
    finally:
        lib.fdb_simd_limit(2)


@pytest.mark.parametrize(
    ("codec", "dtype"),
    [*((codec, "f4") for codec in ("float16", "bfloat16", "int4", "bits", "sparse")), ("int8", "f2"), ("int8", "f8")],
)
def test_an_encoded_table(db, rng, x, edges, tight, codec, dtype):
    with db.write() as tx:
        tx.put("x", (x > 3 * rng.random((300, 1)) - 1 if codec in ("bits", "sparse") else x).astype(dtype), codec)
    assert_close(db.propagate("x", "out", memory="1x"), product(edges, db["x"][:]))


def test_a_graph_and_a_table_that_have_changed(db, rng, x, edges, tight, tmp_path):
    (tmp_path / "x.bin").write_bytes(b"odd" + x.tobytes())
    more = rng.integers(0, 310, (2, 100))
    gone = rng.permutation(edges.shape[1] + 100)[:300]
    with db.write() as tx:
        tx.attach("x", tmp_path / "x.bin", dtype="float32", shape=x.shape, offset=3)
        tx.append("x", x[:20])  # ten more than the graph has
        tx.add_edges("graph", more, 310)
        tx.append("graph/weight", -np.ones(100))
        tx.remove_edges("graph", gone)
    edges = np.delete(np.concatenate([edges, more], axis=1), gone, axis=1)
    weights = np.delete(db["graph/weight"][:], gone)
    for _ in range(2):
        found = db.propagate("x", "out", norm="sum", self_loops=True, weight="graph/weight", memory="1x", replace=True)
        assert_close(found, product(edges, db["x"][:], None, "sum", True, weights))
        with db.write() as tx:
            tx.update("x", [17, 40], x[:2])


def test_hops_land_in_one_commit(db, x, edges, capsys):
    version = db.version
    assert main(["propagate", str(db.path), "--hops", "3", "--norm", "sym", "--self-loops"]) == 0
    assert db.version == version + 1 and "x3" in capsys.readouterr().out
    for name in ("x1", "x2", "x3"):
        x = product(edges, x, None, "sym", True)
        assert_close(db[name], x)
    assert main(["propagate", str(db.path), "--hops", "3", "--norm", "sym", "--self-loops", "--out", "last"]) == 0
    assert_same(db["last"][:], db["x3"][:])
    assert db.gc() == 0
    assert main(["propagate", str(db.path)]) == main(["propagate", str(db.path), "--hops", "0"]) == 1
    assert "exists" in capsys.readouterr().err
    assert_close(db.propagate("x1", "x1", norm="sym", self_loops=True, replace=True), db["x2"][:])


@pytest.mark.parametrize("count", [0, 5])
def test_a_graph_without_edges(db, count):
    with db.write() as tx:
        tx.put("x", np.ones((count, 2), np.float32))
        tx.put_graph("graph", np.empty((2, 0), int), count)
    assert_same(db.propagate("x", "out", norm="sym")[:], np.zeros((count, 2), np.float32))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"out": "x"}, "exists"),
        ({"out": "graph", "replace": True}, "is a graph"),
        ({"out": ["a", "a"]}, "different name"),
        ({"out": ["a", "b"], "hops": 3}, "each hop"),
        ({"table": "graph/weight"}, "300 sources"),
        ({"table": "nope"}, "no table"),
        ({"norm": "max"}, "norm must be"),
        ({"self_loops": "no"}, "True or False"),
        ({"weight": "x"}, "needs one for each"),
        ({"weight": "graph/bad"}, "row 5 of table 'graph/bad' is -1"),
        ({"weight": "graph/worse", "norm": "sum"}, "row 5 of table 'graph/worse' is nan"),
        ({"graph": "two", "self_loops": True}, "bipartite"),
        ({"graph": "two", "hops": 2}, "bipartite"),
        ({"memory": "lots"}, "not a size"),
    ],
)
def test_bad_arguments_change_nothing(db, x, edges, options, words):
    with db.write() as tx:
        tx.put_graph("two", edges, (300, 300))
        for name, value in (("graph/bad", -1), ("graph/worse", np.nan)):
            tx.put(name, np.where(np.arange(edges.shape[1]) == 5, value, 1))
    before = files_of(db.path)
    with pytest.raises(fdb.Error, match=words):
        db.propagate(**{"table": "x", "out": "out", **options})
    assert files_of(db.path) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_a_pass_that_is_cut_short_leaves_the_store_as_it_was(db, x, monkeypatch, error):
    before = files_of(db.path)
    write = fs.write
    left = iter(range(3))

    def failing(*arguments):
        if next(left, None) is None:
            raise error
        write(*arguments)

    monkeypatch.setattr(fs, "write", failing)
    with pytest.raises(type(error)):
        db.propagate("x", ["x1", "x2"])
    assert files_of(db.path) == before


def test_a_kill_leaves_only_what_gc_removes(db, x):
    before = db.info()
    count = len(os.listdir(db.path / "data"))
    code = "import featuredb, sys; featuredb.open(sys.argv[1], 'a').propagate('x', 'out', hops=10**6)"
    with subprocess.Popen([sys.executable, "-c", code, db.path]) as child:
        while len(os.listdir(db.path / "data")) == count and child.poll() is None:
            time.sleep(0.005)
        child.kill()
    assert child.returncode == -signal.SIGKILL and db.info() == before
    assert_clean_after_gc(db.path)


def test_damage_is_reported(db, x, tight):
    with open(db.info()["tables"]["x"]["file"], "r+b") as file:
        file.seek(9000)
        file.write(b"oops")
    with pytest.raises(fdb.CorruptionError, match="page 2"):
        db.propagate("x", "out")


def test_a_hub_is_summed_accurately_and_within_memory(db):
    """Added one by one in float32, this many would be off by a tenth."""
    with db.write() as tx:
        tx.put("x", np.full((1000, 4), 0.1, np.float32))
        tx.put_graph("graph", (np.stack([np.arange(10**6) % 1000, np.full(10**6, 3)]) for _ in range(12)), 1000)
    code = """import featuredb, re, sys
featuredb.open(sys.argv[1], 'a').propagate('x', 'out', memory='16MiB')
print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"""
    assert int(run_python(code, db.path)) << 10 < (16 + 150) << 20
    assert db["out"][3] == pytest.approx(0.1, rel=1e-5)


def test_a_web_crawl(db, rng, crawl):
    with db.write() as tx:
        x = rng.random((crawl.max() + 1, 24), np.float32)
        tx.put("x", x)
        tx.put_graph("graph", crawl)
    assert_close(db.propagate("x", "out", norm="sym", self_loops=True), product(crawl, x, None, "sym", True))
