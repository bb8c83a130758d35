"""Columns' statistics, against pandas."""

import json

import numpy as np
import pandas as pd
import pytest
from featuredb_tools.cli import main

import featuredb as fdb
from featuredb.ingest import Nodes, import_data


def check(column, values):
    values = pd.Series(values, dtype=float).replace([np.inf, -np.inf], np.nan)
    assert (column.count, column.nulls) == (values.count(), values.isna().sum())
    wanted = [values.mean(), values.std(ddof=0), *values.quantile([0, 0.25, 0.5, 0.75, 1])]
    np.testing.assert_allclose([column.mean, column.std, *column.quantiles], wanted, rtol=1e-6)


@pytest.fixture
def sales(db, rng, monkeypatch):
    monkeypatch.setattr("featuredb.passes.statistics._STEP_VALUES", 64)
    rows = pd.DataFrame({"price": rng.choice([1.5, 2, 7, np.nan], 500), "serial": 1e9 + rng.random(500)})
    rows["shop"] = rng.choice(np.array(["north", "süd", None]), 500)
    rows["ts"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(rng.integers(0, 60, 500), "D")
    import_data([Nodes(rows, type="sale", id=False, time="ts", categorical="shop", keep_precision=True)], db)
    return rows


@pytest.mark.parametrize("until", [None, "2025-01-20", pd.Timestamp("2025-01-01"), "2024-01-01"])
def test_the_live_rows_up_to_a_time(db, sales, until):
    with db.write() as tx:
        tx.erase_nodes([3, 4, 499], "sale")
    rows = sales.drop([3, 4, 499])
    rows = rows if until is None else rows[rows["ts"] <= until]
    found = db.statistics("sale/x", until)
    assert list(found) == ["price", "serial"]
    for heading, column in found.items():
        check(column, rows[heading])
    shop = db.snapshot().statistics("sale/categories", until)["shop"]
    assert shop.categories == {name: (rows["shop"] == name).sum() for name in ("north", "süd")}
    assert shop.nulls == rows["shop"].isna().sum()


def test_arrays_labels_and_removed_edges(db, rng):
    x = rng.choice([0, 1, np.inf], (9, 2, 2)).astype(np.float16)
    weights = rng.random(20)
    with db.write() as tx:
        tx.put("x", x)
        tx.put("y", np.arange(-1, 8))
        tx.put_graph("graph", rng.integers(0, 9, (2, 20)), 9)
        tx.put("graph/weight", weights)
    with db.write() as tx:
        tx.remove_edges("graph", [0, 9, 17])
    check(db.statistics("x")["3"], x[:, 1, 1])
    check(db.statistics("y")["0"], [np.nan, *range(8)])
    check(db.statistics("graph/weight")["0"], np.delete(weights, [0, 9, 17]))
    with pytest.raises(fdb.InvalidInputError, match="until needs a store with times"):
        db.statistics("x", until=3)


def test_the_quartiles_of_a_long_table_come_from_all_of_it(db, monkeypatch):
    monkeypatch.setattr("featuredb.passes.statistics._SAMPLED_VALUES", 10_000)
    with db.write() as tx:
        tx.put("x", np.arange(1_000_001.0))
    quantiles = db.statistics("x")["0"].quantiles
    assert quantiles[::4] == (0, 1e6) and quantiles[1:4] == pytest.approx([2.5e5, 5e5, 7.5e5], abs=2e4)


def test_info_shows_them(db, sales, capsys):
    assert main(["info", str(db.path), "--columns", "--until", "2025-01-20", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["statistics"]
    rows = sales[sales["ts"] <= "2025-01-20"]
    assert found["sale/x"]["price"]["mean"] == pytest.approx(rows["price"].mean())
    assert found["sale/categories"]["shop"]["mean"] is None
    assert main(["info", str(db.path), "--columns", "sale/time", "sale/categories"]) == 0
    text = capsys.readouterr().out
    assert "2025-03-01" in text and f"süd ({(sales['shop'] == 'süd').sum()})" in text
    assert main(["info", str(db.path), "--until", "3"]) != 0
