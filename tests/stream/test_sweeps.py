"""Whatever shape the cost model gives a sweep, its batches are NumPy's."""

import numpy as np
import pytest
from cases import assert_same, dtypes, random_rows, row_shapes, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

import featuredb as fdb
from featuredb.stream import costs


def arbitrary_choice(rng, on_disk, spills, at_once):
    """Rooms so tight that every limit is met, and some batches never fit."""
    ranges = int(rng.integers(1, 12))
    hot_share = rng.choice([0, 0.3, 1])

    def choose(load, budget, hot_rows=None):
        every = []
        for table in load.tables:
            rows = int(rng.integers(1, 40))
            nbytes = -(-rows * table.row_bytes // 4096) * 4096 if on_disk else rows * table.row_bytes
            total = costs.reserved_blocks(ranges) + int(rng.integers(1, 600 // rows + 2))
            is_swept = table.row_bytes and rng.random() < 0.9
            every.append(costs.Blocks(total, rows, nbytes, rows * int(rng.integers(1, 30))) if is_swept else None)
        sizes = int(rng.integers(1, 20)), int(rng.integers(3000, 80_000)), 4096 * int(rng.integers(1, 12)) * spills
        hot_rows = hot_rows or [int(table.rows * hot_share) for table in load.tables]
        sweep = costs.SweepShape(1, ranges, at_once, every, *sizes)
        return costs.Choice("packing" if on_disk else "scan", hot_rows, 1, 1, sweep=sweep)

    return choose


def write_in_parts(db, name, array, rng):
    cut = int(rng.integers(1, len(array) + 1))
    ids = rng.integers(0, len(array), 5)
    with db.write() as tx:
        tx.put(name, array[:cut])
        tx.append(name, array[cut:])
        if rng.random() < 0.5:  # only a table with no patches has whole ranges read at once
            array[ids] = rows = random_rows(rng, 5, array.shape[1:], array.dtype)
            tx.update(name, ids, rows)


@settings(max_examples=60)
@given(
    seed=seeds,
    kinds=st.lists(st.tuples(dtypes, row_shapes), min_size=1, max_size=3),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    prefetch=st.sampled_from([0, 1, 4, 30]),
    io=st.sampled_from(["auto", "pread"]),
)
def test_any_sweep_gives_numpys_rows(tmp_path_factory, seed, kinds, flags, prefetch, io):
    rng = np.random.default_rng(seed)
    db = fdb.open(tmp_path_factory.mktemp("sweep") / "g.fdb", "a")
    arrays = {f"t{i}": random_rows(rng, int(rng.integers(1, 700)), *kind[::-1]) for i, kind in enumerate(kinds)}
    for name, array in arrays.items():
        write_in_parts(db, name, array, rng)
    requests = []
    for _ in range(int(rng.integers(2, 70))):
        sizes = rng.choice([0, 3, 40, 90, 700], len(arrays), p=[0.1, 0.2, 0.4, 0.27, 0.03])
        ids = {
            name: rng.integers(0, len(array), size) for (name, array), size in zip(arrays.items(), sizes, strict=True)
        }
        edges = rng.integers(rng.choice([-1, 0]), 2 ** rng.integers(1, 63), (2, rng.choice([0, 5, 300])))
        requests.append(fdb.Request(ids, {"edges": edges, "score": rng.random(rng.integers(0, 400)), "n": np.int8(3)}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "choose", arbitrary_choice(rng, *flags))
        patch.setattr(costs, "WRITE_BYTES", 1 << 13)
        batches = list(
            db.stream(iter(requests), memory="99%", disk="1GiB", prefetch=prefetch, io=io, threads=1 + seed % 5)
        )
    assert [batch.index for batch in batches] == list(range(len(requests)))
    for batch, request in zip(batches, requests, strict=True):
        assert list(batch.features) == list(arrays) and list(batch.payload) == list(request.payload)
        for name, array in arrays.items():
            assert_same(batch.ids[name], request.ids[name])
            assert_same(batch.features[name], array[request.ids[name]])
        for key, value in request.payload.items():
            assert_same(batch.payload[key], value)
