"""What each codec keeps, loses and refuses, against NumPy and SciPy."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import torch
from cases import assert_same, dtypes, random_rows, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

import featuredb as fdb
from featuredb._arrays import as_array
from featuredb.io.native import lib

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
floats = st.sampled_from([np.dtype("f2"), BFLOAT16, np.dtype("f4"), np.dtype("f8")])
shapes = st.sampled_from([(), (1,), (7,), (8,), (33,), (128,), (5, 13)])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return fdb.open(tmp_path_factory.mktemp("codecs") / "g.fdb", "a")


def stored(db, rows, codec):
    """What the table gives, which is the same with vectors, without them, and decoded by torch."""
    with db.write() as tx:
        tx.put("x", rows, codec=codec)
    table = db["x"]
    found = table[:]
    lib.fdb_simd_limit(0)
    try:
        assert_same(table[:], found)
    finally:
        lib.fdb_simd_limit(2)
    (batch,) = db.stream([np.arange(len(table))], "x", device="cpu")
    decoded = as_array(batch.features, "the batch")
    is_number = found == found
    assert_same(decoded[is_number], found[is_number])
    assert not (decoded == decoded)[~is_number].any() and batch.features.is_contiguous()
    assert (table.codec, table.nbytes) == (codec, found.nbytes)
    return found


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("half", [np.dtype("f2"), BFLOAT16], ids=str)
def test_every_half_comes_back(db, rng, half, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(half).astype(dtype).reshape(-1, 16)
    np.testing.assert_array_equal(stored(db, every, half.name), every)
    assert db.info()["tables"]["x"]["max_error"] == 0 and db["x"].stored_bytes == 2 << 16
    rows = (rng.standard_normal((300, 19)) * np.geomspace(1e-9, 1e3, 19)).astype(dtype)
    assert_same(stored(db, rows, half.name), rows.astype(half).astype(dtype))


@settings(max_examples=120)
@given(seeds, floats, shapes, st.sampled_from([("int8", 250), ("int4", 14)]))
def test_the_error_is_a_share_of_each_columns_range(shared, seed, dtype, shape, kind):
    """Columns differ in scale, and some are only a few of their dtype's own steps wide."""
    rng = np.random.default_rng(seed)
    codec, parts = kind
    info = ml_dtypes.finfo(dtype)
    sizes = 10 ** rng.uniform(np.log10(float(info.smallest_subnormal)), np.log10(float(info.max)) - 1, shape)
    widths = np.minimum(float(info.eps) * 2 ** rng.uniform(-2, rng.choice([10, 60]), shape), 4)
    rows = (sizes * (rng.choice([-1, 1], shape) + widths * rng.uniform(-1, 1, (400, *shape)))).astype(dtype)
    rows[rng.random(rows.shape) < rng.choice([0, 0.1], shape)] = 0
    found = stored(shared, rows, codec)
    exact = rows.astype(np.float64)
    errors = np.abs(found.astype(np.float64) - exact)
    assert found.dtype == dtype and (errors <= np.ptp(exact, axis=0) / parts).all() and not found[rows == 0].any()
    told = shared.info()["tables"]["x"]
    largest = errors.max() or 1
    assert told["max_error"] == pytest.approx(errors.max(), rel=1e-6, abs=0)
    assert told["rms_error"] == pytest.approx(largest * np.sqrt(((errors / largest) ** 2).mean()), rel=1e-4, abs=1e-320)


@pytest.mark.parametrize("codec", ["int8", "int4"])
def test_constant_and_two_valued_columns_are_exact(db, rng, codec):
    flags = rng.integers(0, 2, 500)
    for dtype in ("f4", "f8"):
        rows = np.stack([np.full(500, 0.1), np.zeros(500), np.full(500, -3e38), flags, 2 * flags - 1], 1).astype(dtype)
        assert_same(stored(db, rows, codec), rows)


@pytest.mark.filterwarnings("ignore:invalid value")
@settings(max_examples=60)
@given(seeds, dtypes, shapes | st.just((70_000,)), st.sampled_from(["bits", "sparse"]))
def test_bits_and_sparse_lose_nothing(shared, seed, dtype, shape, codec):
    rng = np.random.default_rng(seed)
    count = 5 if shape == (70_000,) else 200
    is_set = rng.random((count, *shape)) < (rng.random(count) ** 4).reshape(-1, *[1] * len(shape))
    rows = is_set.astype(dtype) if codec == "bits" else random_rows(rng, count, shape, dtype)
    rows[~is_set] = 0
    assert_same(stored(shared, rows, codec), rows)


@pytest.mark.parametrize(
    ("codec", "value", "words"),
    [
        *((codec, value, "finite") for codec in ("int8", "int4") for value in (np.nan, np.inf, -np.inf)),
        ("float16", 70000.0, "too large"),
        ("bfloat16", 1e300, "too large"),
        *(("bits", value, "only 0 and 1") for value in (2.0, np.nan, -0.0)),
    ],
)
def test_what_a_codec_cannot_hold_is_refused_by_row_and_column(db, codec, value, words):
    rows = np.zeros((9000, 20))
    rows[8765, 13] = value
    for given_rows in (rows, iter(np.split(rows, 9))):
        with (
            pytest.raises(fdb.InvalidInputError, match=f"row 8765, column 13 of table 'x' is .*{words}"),
            db.write() as tx,
        ):
            tx.put("x", given_rows, codec)
    with db.write() as tx:
        tx.put("x", rows[:100], codec)
        with pytest.raises(fdb.InvalidInputError, match="row 165, column 13"):
            tx.append("x", rows[8700:])
        with pytest.raises(fdb.InvalidInputError, match="row 3, column 13"):
            tx.update("x", [7, 3], rows[8764:8766])
    assert_same(db["x"][:], rows[:100])


@pytest.mark.parametrize(("codec", "parts"), [("int8", 250), ("int4", 14)])
def test_later_rows_are_never_clipped(db, codec, parts):
    with db.write() as tx:
        tx.put("x", np.array([[10, 5], [20, 5]], np.float32), codec)
        later = [[9.5, 5], [20.5, 0], [0, 5], [13.37, 5]]
        tx.append("x", later)
        for row, column in (([25, 5], 0), ([1, 5], 0), ([15, 5.001], 1)):
            with pytest.raises(fdb.InvalidInputError, match=f"row 6, column {column} .* beyond the range"):
                tx.append("x", [row])
    errors = np.abs(db["x"][2:] - later)
    assert errors.max() <= 10 / parts and db.info()["tables"]["x"]["max_error"] == pytest.approx(errors.max(), 1e-3)


@pytest.mark.parametrize(
    ("rows", "codec", "words"),
    [
        (np.ones((2, 2)), "zip", "codec must be one of"),
        (np.ones((2, 2), int), "int8", "for floats"),
        (np.ones((2, 2), np.float16), "bfloat16", "two bytes already"),
        (np.ones((2, 0)), "sparse", "empty"),
        (scipy.sparse.csr_matrix([[1j]]), None, "complex"),
        (scipy.sparse.csr_matrix(([1.0], [5], [0, 1]), (1, 3)), None, "not a sound|outside"),
        (scipy.sparse.csr_matrix([[0, 2.0]]), "bits", "row 0, column 1"),
    ],
)
def test_a_codec_that_does_not_suit_is_refused(db, rows, codec, words):
    with pytest.raises(fdb.InvalidInputError, match=words), db.write() as tx:
        tx.put("x", rows, codec)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "chunks", "tensor", "csr tensor"])
def test_a_sparse_matrix_is_stored_sparse(db, rng, form):
    places = rng.integers(0, [[50], [40]], (2, 300))  # some twice, and some zero
    matrix = scipy.sparse.coo_array((rng.integers(0, 3, 300).astype(np.float32), tuple(places)), (60, 40))
    dense = matrix.toarray()
    tensor = torch.sparse_coo_tensor(places, matrix.data, matrix.shape)

    def given_rows():
        if "tensor" in form:
            return tensor.to_sparse_csr() if "csr" in form else tensor
        return iter([matrix.tocsr()[:7], dense[7:9], matrix.tocsr()[9:]]) if form == "chunks" else matrix.asformat(form)

    with db.write() as tx:
        tx.put("x", given_rows())
        tx.put("half", given_rows(), "float16")
        tx.put("dense", dense)
        for name in ("x", "half", "dense"):
            tx.append(name, given_rows())
            tx.update(name, [3, 1, 3], matrix.tocsr()[10:13])
    expected = np.concatenate([dense, dense])
    expected[[3, 1, 3]] = dense[10:13]
    assert [db[name].codec for name in db.tables()] == [None, "float16", "sparse"]
    for name in db.tables():
        assert_same(db[name][:], expected)


def test_sparse_rows_are_never_made_dense(db, rng):
    """Dense, these would be 4 TB; and one full row does not widen the others."""
    count = 1_000_000
    width = 1_000_000
    places = np.r_[np.arange(count), np.full(width, 9)], np.r_[rng.integers(0, width, count), np.arange(width)]
    matrix = scipy.sparse.csr_matrix((np.ones(count + width, np.float32), places))
    tracemalloc.start()
    with db.write() as tx:
        tx.put("x", matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20 and db["x"].stored_bytes < 64 << 20 and db["x"].nbytes == 4 * count * width
    assert_same(db["x"][[9, 0, count - 1]], matrix[[9, 0, count - 1]].toarray())
