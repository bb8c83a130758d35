import tempfile
from pathlib import Path

import numpy as np
from cases import SSD, assert_replays, assert_same, dtypes, random_rows, row_shapes, seeds, skewed_batches
from hypothesis import given, settings
from hypothesis import strategies as st

import featuredb as fdb

budgets = st.fixed_dictionaries(
    {
        "memory": st.sampled_from([0, 0.02, 0.1, 0.5, 1]),
        "disk": st.sampled_from([0, 0.3, 1, 1.5, 2, 3, None]),
        "layout": st.sampled_from(["auto", "auto", "minhash"]),
        "window": st.sampled_from([None, None, 1, 2, 3, 7]),
        "build_memory": st.sampled_from(["256KiB", "2MiB", None]),
        "iops": st.sampled_from([2e4, 2e5, 1e7]),
    }
)


def create_within_budgets(db, batches, table, options, table_bytes):
    memory = int(options["memory"] * table_bytes)
    disk = None if options["disk"] is None else int(options["disk"] * table_bytes)
    before = set((db.path / "data").glob("*.seg"))
    plan = db.create_plan("p", iter(batches), table, **SSD | options | {"memory": memory, "disk": disk})
    told = plan.explain()
    assert told["hot_bytes"] + told["window_bytes"] <= memory
    assert disk is None or told["copy_bytes"] <= disk
    assert told["index_bytes"] <= 12 * told["requested_rows"] + 40 * (len(batches) + 2)
    added = [path.stat().st_size for path in set((db.path / "data").glob("*.seg")) - before]
    assert 0 <= sum(added) - told["copy_bytes"] - told["index_bytes"] - told["payload_bytes"] <= 4096 * len(added)
    return plan


@settings(max_examples=50)
@given(seeds, dtypes, row_shapes, st.sampled_from([1, 50, 700, 2500]), st.sampled_from([0, 1, 9, 40]), budgets)
def test_features_equal_indexing(io, seed, dtype, row_shape, rows, count, options):
    rng = np.random.default_rng(seed)
    array = random_rows(rng, rows, row_shape, dtype)
    batches = [ids[: rng.integers(0, 300)] for ids in skewed_batches(rng, rows, count, 200)]
    with tempfile.TemporaryDirectory() as folder:
        db = fdb.open(Path(folder, "g.fdb"), "a")
        with db.write() as tx:
            tx.put("x", array[: rows // 2])
            tx.append("x", array[rows // 2 :])
            if seed % 2:
                ids = rng.permutation(rows)[:20]
                newer = random_rows(rng, min(rows, 20), row_shape, dtype)
                tx.update("x", ids, newer)
                array[ids] = newer
        create_within_budgets(db, batches, "x", options, array.nbytes)
        plan = db.plan("p", io=io)
        assert_replays(plan, array, batches, shuffle=seed % 3 > 0, seed=seed, prefetch=seed % 6)
        assert (plan.stats.io, plan.stats.rows) == (io, sum(map(len, batches)))


@settings(max_examples=30)
@given(seeds, st.lists(st.tuples(dtypes, row_shapes), min_size=1, max_size=3), budgets)
def test_several_tables_share_the_budgets(seed, kinds, options):
    rng = np.random.default_rng(seed)
    arrays = {f"t{i}/x": random_rows(rng, 300 * (i + 1), shape, dtype) for i, (dtype, shape) in enumerate(kinds)}
    batches = [
        {name: rng.integers(0, len(array), 90) for name, array in arrays.items() if number == 19 or rng.random() < 0.7}
        for number in range(20)
    ]
    with tempfile.TemporaryDirectory() as folder:
        db = fdb.open(Path(folder, "g.fdb"), "a")
        with db.write() as tx:
            for name, array in arrays.items():
                tx.put(name, array)
        plan = create_within_budgets(db, batches, None, options, sum(array.nbytes for array in arrays.values()))
        replayed = list(plan.epoch(0))
        assert [batch.index for batch in replayed] == list(range(20))
        for batch, wanted in zip(replayed, batches, strict=True):
            for name, array in arrays.items():
                assert batch.ids[name].tolist() == list(wanted.get(name, []))
                assert_same(batch.features[name], array[batch.ids[name]])
