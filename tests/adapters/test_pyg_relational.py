"""Histories, tasks and `until`, against pandas' merge_asof and brute force."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from featuredb_tools.cli import main

import featuredb as fdb
from featuredb.adapters.pyg import LinkNeighborLoader, NeighborLoader, PlanLoader, record_plan
from featuredb.ingest import History, IdMap, Nodes, Task, export_data, import_data

START = pd.Timestamp("2025-01-01")
BOUGHT = ("sale", "customer_id", "customer")


def days(numbers):
    return START + pd.to_timedelta(numbers, "D")


def tables(as_text=False):
    rng = np.random.default_rng(0)
    ids = np.sort(rng.permutation(90)[:30] + 1)
    ids = np.array([f"c{number:02}" for number in ids]) if as_text else ids
    customers = pd.DataFrame({"customer_id": ids, "age": rng.integers(18, 80, 30)})
    sales = pd.DataFrame({"sale_id": range(300), "customer_id": rng.choice(ids, 300), "amount": rng.random(300)})
    sales["ts"] = days(rng.integers(0, 40, 300))
    balances = pd.DataFrame({"customer_id": rng.choice(ids[:25], 400), "valid_from": days(rng.integers(5, 40, 400))})
    balances["cash"] = np.arange(400.0)
    balances["debt"] = rng.choice([1.5, np.nan], 400)
    balances["plan"] = rng.choice(np.array(["free", "paid", None]), 400)
    labels = pd.DataFrame({"customer_id": np.tile(ids, 4), "date": days(np.repeat([3, 10, 20, 30], 30))})
    labels["churned"] = rng.integers(0, 2, 120)
    labels["split"] = np.repeat(["train", "train", "val", "test"], 30)
    return customers, sales, balances, labels.sample(frac=1, random_state=0).reset_index(drop=True)


def history(rows, **more):
    given = {"name": "balance", "type": "customer", "id": "customer_id", "time": "valid_from", "categorical": "plan"}
    return History(rows, **given | more)


def task(rows, **more):
    return Task(rows, **{"name": "churn", "type": "customer", "id": "customer_id", "label": "churned"} | more)


def specs(customers, sales, balances, labels):
    return [
        Nodes(customers, type="customer", id="customer_id"),
        Nodes(sales, type="sale", id="sale_id", time="ts", links={"customer_id": "customer"}),
        history(balances),
        task(labels),
    ]


@pytest.fixture
def shop(db):
    import_data(specs(*tables()), db)
    return db


def as_dates(times):
    return times.numpy().astype("M8[us]")


def check_history(db, store, times, balances):
    """`times` has one for each of the store's nodes."""
    asked = pd.DataFrame({"customer_id": IdMap(db, "customer").to_ids(store.n_id.numpy()), "valid_from": times})
    known = balances.astype(dict(asked.dtypes)).sort_values("valid_from", kind="stable")
    asked = asked.reset_index().sort_values("valid_from")
    wanted = pd.merge_asof(asked, known, on="valid_from", by="customer_id").sort_values("index")
    np.testing.assert_array_equal(store.balance, wanted[["cash", "debt"]].to_numpy(np.float32))
    plans = [None, *(bytes(name).rstrip(b"\0").decode() for name in db["customer/balance/categories_plan"][:])]
    assert [plans[code + 1] for code in store.balance_categories[:, 0]] == [
        None if pd.isna(plan) else plan for plan in wanted["plan"]
    ]
    assert ((store.balance_id < 0).numpy() == wanted["cash"].isna()).all()


def check_loader(db, balances, **options):
    for split in ("train", "test"):
        for batch in NeighborLoader(db, [3, 3], task=("churn", split), batch_size=16, shuffle=True, **options):
            customers = batch["customer"]
            check_history(db, customers, as_dates(customers.seed_time[customers.batch]), balances)


@pytest.mark.parametrize("as_text", [False, True])
def test_each_node_gets_its_row_as_of_its_seeds_time(db, io, as_text):
    import_data(specs(*tables(as_text)), db)
    check_loader(db, tables(as_text)[2], io=io)
    assert "customer/balance" not in db.schema.edge_types.values()
    assert "a history of customer" in repr(db.schema)


def test_a_history_grows_by_heading_and_the_later_of_a_tie_wins(db):
    customers, sales, balances, labels = tables()
    import_data(specs(customers, sales, balances[:100], labels), db)
    for first in (100, 200, 300, 300):
        import_data([history(balances[first : first + 100].iloc[:, ::-1], categorical=None)], db, append=True)
    assert len(db["customer/balance/values"]) == 400
    check_loader(db, balances)
    db.compact()
    check_loader(db, balances, device="cpu")
    with pytest.raises(fdb.InvalidInputError, match="has no column 'debt'"):
        import_data([history(balances.drop(columns="debt"))], db, append=True)


def test_a_history_for_links_for_other_seeds_and_without_times(shop):
    balances = tables()[2]
    for batch in NeighborLoader(shop, [2], input_nodes="sale", time_attr="time", batch_size=100):
        check_history(shop, batch["customer"], as_dates(batch["sale"].time[batch["customer"].batch]), balances)
    pairs = torch.tensor([[0, 1, 2], [3, 4, 5]])
    times = days([10, 20, 30])
    (batch,) = LinkNeighborLoader(
        shop, [2], (BOUGHT, pairs), edge_label_time=times, time_attr="time", neg_sampling="binary", batch_size=3
    )
    check_history(shop, batch["customer"], times[batch["customer"].batch.numpy() % 3], balances)
    (batch,) = NeighborLoader(shop, [2], input_nodes="customer", batch_size=30)
    check_history(shop, batch["customer"], days([99] * 30), balances)
    (batch,) = NeighborLoader(shop, [2], input_nodes="customer", batch_size=30, attrs=["x"])
    assert "balance" not in batch["customer"]


def test_a_history_of_untyped_nodes_in_a_graph_without_times(db):
    import_data({"edges": np.array([[0, 1, 2], [1, 2, 0]]), "features": np.ones((3, 2), np.float32)}, db)
    rows = pd.DataFrame({"node": [0, 0, 2], "step": [1, 5, 3], "heat": [10.0, 50.0, 30.0]})
    import_data([History(rows, name="heat", id="node", time="step")], db)
    (batch,) = NeighborLoader(db, [1], [1, 1, 0], input_time=[4, 5, 2], time_attr="time", batch_size=3)
    assert batch.n_id.tolist() == [1, 1, 0, 0, 0, 2]
    np.testing.assert_array_equal(batch.heat[:, 0], [np.nan, np.nan, 10, 10, 50, np.nan])


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_a_split_has_just_its_own_seeds_and_labels(shop, split):
    labels = tables()[3]
    wanted = labels[labels["split"] == split].reset_index(drop=True)
    loader = NeighborLoader(shop, [-1], task=("churn", split), batch_size=7, shuffle=True)
    seen = []
    for batch in pickle.loads(pickle.dumps(loader)):
        seeds = batch["customer"]
        sales = batch["sale"]
        rows = wanted.iloc[seeds.input_id]
        assert IdMap(shop, "customer").to_ids(seeds.n_id[: seeds.batch_size].numpy()).tolist() == list(
            rows["customer_id"]
        )
        assert (as_dates(seeds.seed_time) == rows["date"]).all() and seeds.target.tolist() == list(rows["churned"])
        assert (sales.time <= seeds.seed_time[sales.batch]).all() and "y" not in seeds
        seen += seeds.input_id.tolist()
    assert sorted(seen) == list(range(len(wanted)))


@pytest.mark.parametrize("window", [None, 12])
def test_until_hides_all_later_rows(shop, io, window):
    _, sales, balances, _ = tables()
    until = days(25)
    span = window and pd.Timedelta(days=window)
    (batch,) = NeighborLoader(shop, [-1], task=("churn", "test"), until=until, time_window=span, batch_size=99, io=io)
    seeds = batch["customer"]
    assert (as_dates(seeds.seed_time) == days(30)).all()
    is_seen = sales["ts"].between(days(30 - (window or 99)), until)
    assert sorted(batch["sale"].n_id.tolist()) == list(sales["sale_id"][is_seen])
    check_history(shop, seeds, days([25] * 30), balances)
    (batch,) = NeighborLoader(shop, [-1], input_nodes="customer", until=str(until), batch_size=99)
    assert sorted(batch["sale"].n_id.tolist()) == list(sales["sale_id"][sales["ts"] <= until])


def test_until_limits_negatives(shop):
    edges = ("customer", "rev_customer_id", "sale"), torch.zeros((2, 50), dtype=torch.int64)
    options = {"edge_label_time": days([39] * 50), "neg_sampling": "triplet", "batch_size": 50}
    (batch,) = LinkNeighborLoader(shop, [1], edges, until=days(5), **options)
    assert (as_dates(batch["sale"].time[batch["sale"].dst_neg_index]) <= days(5)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "churn"}, r"say task=\('churn', 'test'\) or"),
        ({"task": ("age", "train")}, r"its tasks are \['churn'\]"),
        ({"task": 3}, "a name and a split"),
        ({"task": ("churn", "val"), "input_time": 3}, "leave out input_time"),
        ({"task": ("churn", "val"), "until": START, "time_attr": None}, "until needs"),
    ],
)
def test_a_loader_refuses(shop, options, message):
    with pytest.raises(fdb.Error, match=message):
        NeighborLoader(shop, [2], **options)


@pytest.mark.parametrize("name", ["n", "batch", "target"])
def test_a_history_hides_nothing_of_a_batch(shop, name):
    import_data([history(tables()[2], name=name)], shop)
    with pytest.raises(fdb.InvalidInputError, match="would hide batch"):
        NeighborLoader(shop, [2], task=("churn", "val"))


def test_a_plan_replays_a_task_with_its_history(shop):
    loader = NeighborLoader(shop, [2, 2], task=("churn", "val"), batch_size=16, seed=0)
    for batch in PlanLoader(record_plan(shop, "p", loader)):
        customers = batch["customer"]
        check_history(shop, customers, as_dates(customers.seed_time[customers.batch]), tables()[2])
        assert len(customers.target) == customers.batch_size
    import_data([history(tables()[2][:3])], shop, append=True)
    with pytest.raises(fdb.StalePlanError, match="customer/balance"):
        list(PlanLoader(shop.plan("p")))


def with_cell(frame, row, column, value):
    frame = frame.copy()
    frame.loc[row, column] = value
    return frame


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (lambda b, t: task(with_cell(t, 4, "customer_id", 999), name="new"), r"row 4\b.*node 999 is not among"),
        (lambda b, t: history(with_cell(b, 7, "customer_id", 999), name="new"), r"row 7\b.*node 999 is not among"),
        (lambda b, t: history(with_cell(b, 7, "valid_from", pd.NaT), name="new"), r"row 7\b"),
        (lambda b, t: task(with_cell(t, 4, "split", "later"), name="new"), r"row 4\b.*in none of train"),
        (lambda b, t: task(pd.concat([t, t[t.split == "test"].assign(split="train")]), name="new"), "twice"),
        (lambda b, t: task(t.rename(columns={"date": "as_of_day"}), name="new"), "may hold the seeds' times"),
        (lambda b, t: task(t.rename(columns={"churned": "age"}), name="new", label="age"), "task's label and a column"),
        (lambda b, t: task(t, name="new", type="client"), "no table says which exist"),
        (lambda b, t: history(b, name="x"), "already has customer/x"),
        (lambda b, t: task(t[:0], name="new"), "has no seeds"),
        (lambda b, t: task(t), "already has tasks/churn"),
    ],
)
def test_an_import_refuses(shop, spec, message):
    version = shop.version
    with pytest.raises(fdb.InvalidInputError, match=message):
        import_data([spec(*tables()[2:])], shop)
    assert shop.version == version


def test_a_task_grows_and_is_replaced(db):
    customers, sales, balances, labels = tables()
    labels["churned"] = np.array(["stays", "goes"])[labels["churned"]]
    is_early = (labels["date"] == days(3)) & (labels["churned"] == "stays")
    import_data(specs(customers, sales, balances, labels[is_early]), db)
    import_data([task(labels[~is_early])], db, append=True)
    (batch,) = NeighborLoader(db, [1], task=("churn", "train"), batch_size=99)
    wanted = pd.concat([labels[is_early], labels[~is_early]]).query("split == 'train'")
    assert batch["customer"].target.tolist() == list(wanted["churned"] == "goes")
    with pytest.raises(fdb.InvalidInputError, match="in the stored train and in val"):
        import_data([task(labels[is_early].assign(split="val"))], db, append=True)
    with pytest.raises(fdb.InvalidInputError, match="do not both have time"):
        import_data([task(labels.drop(columns="date"))], db, append=True)
    import_data([task(labels[is_early].drop(columns=["split", "churned"]), label=None)], db, replace=True)
    assert [name for name in db.tables() if "churn" in name] == ["tasks/churn/all", "tasks/churn/all/time"]
    assert "target" not in NeighborLoader(db, [1], task="churn")([0])["customer"]


def test_predictions_leave_by_original_id(shop, tmp_path):
    with shop.write() as tx:
        tx.put("score", np.arange(30.0), of="tasks/churn/test")
    export_data(shop, tmp_path / "out.parquet", "tasks/churn/test")
    found = pd.read_parquet(tmp_path / "out.parquet")
    wanted = tables()[3].query("split == 'test'")
    assert found[["id", "time", "y"]].values.tolist() == wanted[["customer_id", "date", "churned"]].values.tolist()
    assert found["score"].tolist() == list(range(30))


def test_erasure_reaches_both(shop):
    customers, _, balances, _ = tables()
    with shop.write() as tx:
        tx.erase_nodes([0], "customer")
    is_theirs = balances["customer_id"] == customers["customer_id"][0]
    assert is_theirs.any() and not shop["customer/balance/values"][np.flatnonzero(is_theirs)].any()
    assert len(shop["tasks/churn/train/y"]) == 58 and 0 not in shop["tasks/churn/train"][:]
    check_loader(shop, balances)


def test_both_come_back_from_an_export_and_a_schema(shop, tmp_path, capsys):
    export_data(shop, tmp_path / "out")
    import_data(tmp_path / "out", tmp_path / "back.fdb")
    check_loader(fdb.open(tmp_path / "back.fdb"), tables()[2])
    export_data(shop, tmp_path / "balance.parquet", "customer/balance")
    import_data([spec for spec in specs(*tables()) if not isinstance(spec, History)], tmp_path / "other.fdb")
    import_data(tmp_path / "balance.parquet", tmp_path / "other.fdb")
    check_loader(fdb.open(tmp_path / "other.fdb"), tables()[2])

    paths = [tmp_path / f"{name}.csv" for name in ("customer", "sale", "balance", "churn")]
    for frame, path in zip(tables(), paths, strict=True):
        frame.to_csv(path, index=False, sep=";")
    (tmp_path / "schema.yaml").write_text(import_data(specs(*paths), tmp_path / "new.fdb", dry_run=True).schema)
    assert main(["import", "--schema", str(tmp_path / "schema.yaml"), str(tmp_path / "new.fdb")]) == 0
    check_loader(fdb.open(tmp_path / "new.fdb"), tables()[2])


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_append_does_not_change_the_past_unless_told(shop, dry_run):
    customers, sales, *_ = tables()
    other = int(customers["customer_id"][customers["customer_id"] != sales["customer_id"][3]].iloc[0])
    changes = [
        Nodes(with_cell(customers, 3, "age", 99), type="customer"),
        Nodes(with_cell(sales, 3, "customer_id", other), type="sale"),
    ]
    version = shop.version
    for change in changes:
        with pytest.raises(fdb.InvalidInputError, match=r"the past would change.*History.*change_past=True"):
            import_data([change], shop, append=True, dry_run=dry_run)
    assert shop.version == version
    import_data([Nodes(customers, type="customer")], shop, append=True, dry_run=dry_run)
    import_data(changes, shop, append=True, change_past=True)
    assert shop["customer/x"][3] == 99


def test_explain_counts_the_edges_that_are_read(db):
    rng = np.random.default_rng(0)
    owners = rng.integers(0, 1000, 300_000)
    sales = pd.DataFrame({"customer_id": owners, "amount": 1.0})
    customers = Nodes(np.ones((1000, 1), np.float32), type="customer")
    import_data([customers, Nodes(sales, type="sale", id=False, links={"customer_id": "customer"})], db)
    seeds = "sale", rng.integers(0, len(sales), 5000)
    loader = NeighborLoader(db, [1], seeds, batch_size=5000, io="pread", memory="8MiB")
    (batch,) = loader
    src, dst = batch["customer", "rev_customer_id", "sale"].edge_index
    assert (batch["customer"].n_id[src].numpy() == owners[batch["sale"].n_id[dst]]).all() and len(src) == 5000
    told = loader.explain()
    edge_bytes = 8 * len(sales)  # the offsets are as large again, but each sale has one edge
    assert (
        0.9 * edge_bytes < told["edge_bytes_read"] < 1.3 * edge_bytes and told["bytes_read"] >= told["edge_bytes_read"]
    )
