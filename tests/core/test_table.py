import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from cases import DTYPES, assert_same, dtypes, files_of, random_rows, row_shapes, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

import featuredb as fdb
from featuredb.io.files import hash_pages
from featuredb.io.native import lib
from featuredb.storage import inputs


@pytest.fixture
def array(db, rng):
    rows = random_rows(rng, 3000)
    with db.write() as tx:
        tx.put("x", rows)
    return rows


@pytest.mark.parametrize("simd", [0, 1, 2])
def test_page_checksums_equal_xxhash(rng, simd):
    pages = rng.integers(0, 256, (5, 4096), np.uint8)
    lib.fdb_simd_limit(simd)
    try:
        for seed in (0, 1, 2**61 + 12345):
            expected = [xxhash.xxh3_64_intdigest(page, seed + at) for at, page in enumerate(pages)]
            assert hash_pages(pages, seed).tolist() == expected
    finally:
        lib.fdb_simd_limit(2)


@settings(max_examples=60)
@given(seeds, dtypes, row_shapes, st.sampled_from([1, 7, 900]), st.sampled_from([None, "30%"]), st.slices(1000))
def test_reads_equal_numpy(io, seed, dtype, row_shape, rows, cache, window):
    rng = np.random.default_rng(seed)
    array = random_rows(rng, rows, row_shape, dtype)
    with tempfile.TemporaryDirectory() as folder:
        db = fdb.open(Path(folder, "g.fdb"), "a")
        with db.write() as tx:
            tx.put("x", iter(np.array_split(array, 3)))
        table = db.table("x", io, cache)
        assert (table.shape, table.dtype, len(table), table.stats.io) == (array.shape, dtype, rows, io)
        for count in (0, 1, 33, 1500):
            ids = rng.integers(0, rows, count)
            assert_same(table.gather(ids), array[ids])
        assert_same(table[window], array[window])
        assert_same(table[rows - 1], array[rows - 1])
        assert_same(table.view(), array)


@pytest.mark.parametrize("row_bytes", [1, 400, 512, 4096, 5000, (9 << 20) + 1])
def test_large_gathers_of_every_width(db, rng, io, row_bytes):
    array = random_rows(rng, max(3, (10 << 20) // max(row_bytes, 64)), (row_bytes,), np.uint8)
    with db.write() as tx:
        tx.put("x", array)
    ids = rng.integers(0, len(array), len(array))
    assert_same(db.table("x", io)[ids], array[ids])


def test_ids_of_every_kind(db, array):
    table = db["x"]
    ids = np.arange(0, 120, 3)
    forms = [ids.astype(kind) for kind in ("i1", "u1", ">i4", "u8")] + [list(ids), ids.tolist(), range(0, 120, 3)]
    for form in [*forms, np.arange(120)[::3], [np.uint64(0), *ids[1:]]]:
        assert_same(table.gather(form), array[ids])
    assert_same(table[ids.reshape(4, 10)], array[ids.reshape(4, 10)])
    assert_same(table[[]], array[:0])
    assert_same(np.asarray(table), array)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_in_and_out(db, dtype):
    tensor = torch.arange(24).reshape(4, 6).to(getattr(torch, dtype.name)).T
    with db.write() as tx:
        tx.put("x", tensor)
    rows = db["x"][torch.arange(6)[::2]]
    assert (rows.dtype, rows.tolist(), db["x"].dtype) == (tensor.dtype, tensor[::2].tolist(), dtype)
    assert db["x"].gather([1, 1, 0], out=rows) is rows
    assert rows.tolist() == [tensor[at].tolist() for at in (1, 1, 0)]


def test_any_byte_order_strides_and_memmap(db, tmp_path):
    array = np.arange(6000, dtype=np.float32).reshape(100, 60)
    np.save(tmp_path / "x.npy", array)
    private = np.load(tmp_path / "x.npy", mmap_mode="c")
    private[0] = -1
    forms = [
        array.astype(">f4"),
        np.asfortranarray(array),
        array[::-2, ::3],
        np.load(tmp_path / "x.npy", mmap_mode="r"),
    ]
    for form in [*forms, private]:
        expected = np.array(form, np.float32)
        with db.write() as tx:
            tx.put("x", form)
        assert_same(db["x"][:], expected)
    assert private[0, 0] == -1


def test_a_table_is_copied_a_slice_at_a_time(db, array, monkeypatch):
    monkeypatch.setattr(inputs, "STEP_BYTES", 100_000)
    monkeypatch.setattr(fdb.Table, "__array__", lambda *_: pytest.fail("it was read whole"))
    with db.write() as tx:
        tx.put("copy", db["x"])
    assert_same(db["copy"][:], array)


def test_results_stay_valid_while_referred_to(db, array, rng):
    table = db["x"]
    ids = [rng.integers(0, 3000, 2000) for _ in range(8)]
    kept = [torch.from_numpy(table[part][5:])[1:] for part in ids]
    for part, rows in zip(ids, kept, strict=True):
        assert_same(rows.numpy(), array[part[6:]])
    assert len({table[part].ctypes.data for part in ids}) == 1  # and a dropped one is reused


@pytest.mark.parametrize("bad", [3000, -1, 2**40, 2**63 + 5, -(2**70)])
def test_an_id_out_of_range_is_named(db, array, io, bad):
    with pytest.raises(IndexError, match=f"id {bad} is out of range") as raised:
        db.table("x", io).gather([0, bad, 1])
    assert isinstance(raised.value, fdb.Error)


@pytest.mark.parametrize(
    ("ids", "named"),
    [
        ([1.0], "float64"),
        (np.array([True]), "bool"),
        (torch.ones(1), "float32"),
        ("a", "a"),
        ([[1], [1, 2]], "rectang"),
    ],
)
def test_ids_that_are_not_integers_are_refused(db, array, ids, named):
    with pytest.raises(fdb.InvalidInputError, match=named):
        db["x"][ids]


def test_a_wrong_out_is_refused(db, array):
    frozen = np.empty((2, 100), "f4")
    frozen.flags.writeable = False
    for out in (np.empty((3, 100), "f4"), np.empty((2, 100), "f8"), np.empty((2, 200), "f4")[:, ::2], frozen, [0]):
        with pytest.raises(fdb.InvalidInputError, match="out "):
            db["x"].gather([0, 1], out=out)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tx: tx.put("x", iter([np.ones((2, 3)), np.ones((2, 4))])), r"chunk 1 .*\(2, 4\)"),
        (lambda tx: tx.put("x", iter([np.ones(2), np.ones(2, "f4")])), "float32"),
        (lambda tx: tx.put("x", np.array([{}, {}])), "object"),
        (lambda tx: tx.put("x", np.ma.masked_all(3)), "masked"),
        (lambda tx: tx.put("x", iter([])), "no chunks"),
        (lambda tx: tx.put("x", 3), r"shape \(\)"),
        (lambda tx: tx.put("a\nb", np.ones(1)), "printable"),
        (lambda tx: tx.put("é" * 128, np.ones(1)), "255 bytes"),
        (lambda tx: tx.append("x", np.ones((1, 100))), "float64"),
        (lambda tx: tx.append("nope", np.ones(1)), "'nope'; its tables are 'fine', 'x'"),
        (lambda tx: tx.update("x", [3000], np.ones((1, 100), "f4")), "id 3000"),
        (lambda tx: tx.update("x", [1, 2], np.ones((1, 100), "f4")), r"\(1, 100\)"),
        (lambda tx: tx.update("fine", [1], [0.5]), "float64"),
        (lambda tx: tx.drop("nope"), "'nope'"),
        (lambda tx: tx.attach("x", "no-such.npy"), "no-such.npy"),
        (lambda tx: tx.put_graph("g", np.array([[0, 1], [1, 9]]), 5), "edge 1 .* ends at node 9"),
        (lambda tx: tx.put_graph("g", np.array([[-1], [0]])), "starts at node -1"),
        (lambda tx: tx.put_graph("g", np.zeros((5, 2), int), 5), "transpose"),
        (lambda tx: tx.put_graph("g", np.zeros((2, 5)), 5), "float64"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(db, array, change, named):
    before = files_of(db.path)
    with pytest.raises(fdb.Error, match=named), db.write() as tx:
        tx.put("fine", np.arange(3))
        change(tx)
    assert files_of(db.path) == before


def test_nearby_rows_share_a_request(db, array, ring):
    table = db.table("x", "io_uring")
    table.gather([25, 0, 2999, 1])  # pages 2, 0 and 292
    assert (table.stats.rows, table.stats.requests, table.stats.bytes_read) == (4, 2, 4 * 4096)


class Sieve:
    """The algorithm as its paper gives it, on a list from oldest to newest."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.queue = []
        self.visited = set()
        self.hand = 0

    def use(self, row):
        if row in self.queue:
            self.visited.add(row)
            return True
        if len(self.queue) == self.capacity:
            while self.queue[self.hand] in self.visited:
                self.visited.remove(self.queue[self.hand])
                self.hand = (self.hand + 1) % self.capacity
            del self.queue[self.hand]
            self.hand %= max(1, len(self.queue))
        self.queue.append(row)
        return False


@pytest.mark.parametrize("capacity", [1, 2, 20])
def test_the_cache_is_sieve(db, array, rng, capacity):
    table = db.table("x", cache=capacity * (400 + 25))
    model = Sieve(capacity)
    hits = 0
    for row in (rng.random(1500) ** 3 * 60).astype(int).tolist():
        assert_same(table[row], array[row])
        hits += model.use(row)
        assert table.stats.cache_hits == hits


def test_warmed_rows_outlast_a_scan(db, array):
    table = db.table("x", cache="10%")
    popular = np.arange(0, 3000, 20)
    table.warm(popular)
    for part in np.split(np.setdiff1d(np.arange(3000), popular), 30):
        table.gather(part)
    before = table.stats
    assert_same(table[popular], array[popular])
    assert (table.stats.cache_hits - before.cache_hits, table.stats.bytes_read) == (150, before.bytes_read)
    with pytest.raises(fdb.InvalidInputError, match="no cache"):
        db["x"].warm(popular)
