import json

from cases import SSD, random_rows, skewed_batches
from featuredb_tools.cli import main


def test_explain(db, rng, capsys):
    with db.write() as tx:
        tx.put("x", random_rows(rng, 20_000, (128,)))
    told = db.create_plan("p", skewed_batches(rng, 20_000, 40, 1500), "x", disk="1.5x", **SSD).explain()
    assert main(["explain", str(db.path), "p", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == told
    assert told["payback_epochs"] == told["build_seconds"] / (told["unplanned_seconds"] - told["predicted_seconds"])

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
