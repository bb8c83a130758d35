import json

import numpy as np
import pytest
from cases import SSD, random_rows, skewed_batches
from featuredb_tools.cli import main


def test_explain(db, rng, capsys):
    with db.write() as tx:
        tx.put("x", random_rows(rng, 20_000, (128,)))
    told = (plan := db.create_plan("p", skewed_batches(rng, 20_000, 40, 1500), "x", disk="1.5x", **SSD)).explain()
    assert main(["explain", str(db.path), "p", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == told
    ids = np.concatenate([batch.ids for batch in plan.epoch(0)])
    assert told["served_bytes"]["hot"] == 512 * plan.stats.cache_hits == 512 * len(ids) - told["cold_bytes"]
    reading = told["predicted_bytes"] / SSD["bandwidth"] + told["predicted_requests"] / SSD["iops"]
    assert reading <= told["predicted_seconds"] < 2 * reading
    assert 0 <= plan.stats.bytes_read - told["predicted_bytes"] < told["index_bytes"] + 40 * 4 * 4096
    saved = told["payback_epochs"] * (told["unplanned_seconds"] - told["predicted_seconds"])
    assert (
        0 < saved == pytest.approx(told["build_seconds"])
        and told["unplanned_seconds"] > told["cold_bytes"] / SSD["bandwidth"]
    )

    with db.write() as tx:
        tx.drop("x")
    assert main(["explain", str(db.path), "p"]) == 0
    printed = capsys.readouterr().out
    for part in (
        "60,000 rows of x",
        "stale",
        "chained:",
        f"in {told['predicted_requests']:,} requests",
        "0.10x",
        "after",
    ):
        assert part in printed
