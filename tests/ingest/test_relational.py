"""Foreign keys, categories, text and missing values, against pandas."""

import numpy as np
import pandas as pd
import pytest
import yaml
from cases import files_of
from featuredb_tools.cli import main

import featuredb as fdb
from featuredb.ingest import Edges, IdMap, Nodes, export_data, import_data

BOUGHT = "sale/customer_id/customer"
SOLD = "customer/rev_customer_id/sale"


def encode(texts):
    return np.array([[len(text), text.count("\n")] for text in texts], float)


def shop(as_text=False):
    rng = np.random.default_rng(0)
    ids = pd.Series(rng.permutation(90)[:30] + 1, dtype="Int64")
    ids = "c" + ids.astype("string") if as_text else ids
    customers = pd.DataFrame({"customer_id": ids, "age": rng.integers(18, 80, 30)})
    customers["age"] = customers["age"].mask(rng.random(30) < 0.2)
    customers["segment"] = rng.choice(np.array(["b2b", "b2c", "state", None]), 30)
    customers["tier"] = rng.choice([1, 2, 10, np.nan], 30)
    customers["bio"] = rng.choice(np.array(["Hello, you.", "Two\nlines", None]), 30)
    sales = pd.DataFrame({"sale_id": rng.permutation(500)[:200], "amount": rng.integers(0, 99, 200) / 4})
    sales["customer_id"] = ids.sample(200, replace=True, random_state=0).reset_index(drop=True)
    sales["customer_id"] = sales["customer_id"].mask(rng.random(200) < 0.2)
    sales["ts"] = pd.date_range("2025-01-01", periods=200, freq="h")
    return customers, sales


def specs(customers, sales, **more):
    return [
        Nodes(customers, type="customer", id="customer_id", categorical=["segment", "tier"], text={"bio": encode}),
        Nodes(sales, type="sale", id="sale_id", time="ts", links={"customer_id": "customer"}, **more),
    ]


def pairs_in(path, name):
    """The live edges, by original id."""
    with fdb.open(path) as db:
        graph = db.graph(name)
        bounds, src, _ = graph.neighbors(np.arange(graph.num_dst))
        dst = np.repeat(np.arange(graph.num_dst), np.diff(bounds))
        ends = [
            IdMap(db, node_type).to_ids(rows).tolist()
            for node_type, rows in zip(name.split("/")[::2], (src, dst), strict=True)
        ]
    return sorted(zip(*ends, strict=True))


def decoded(db, rows, column, heading):
    names = [bytes(row).rstrip(b"\0").decode() for row in db[f"customer/categories_{heading}"][:]]
    return [[*names, ""][code] for code in db["customer/categories"][rows][:, column]]


def assert_equals_pandas(path, customers, sales):
    joined = sales.dropna(subset="customer_id").merge(customers, on="customer_id")
    expected = sorted(zip(joined["sale_id"], joined["customer_id"], strict=True))
    assert pairs_in(path, BOUGHT) == expected
    assert pairs_in(path, SOLD) == sorted(pair[::-1] for pair in expected)
    db = fdb.open(path)
    assert db.schema.node_types == {"customer": len(customers), "sale": len(sales)}
    assert db.schema.graphs[BOUGHT].reverse == SOLD
    rows = IdMap(db, "customer").to_rows(customers["customer_id"].tolist())
    np.testing.assert_array_equal(db["customer/x"][rows], customers[["age"]].to_numpy(np.float32))
    assert db["customer/categories"].dtype == np.int64
    assert decoded(db, rows, 0, "segment") == customers["segment"].fillna("").tolist()
    assert decoded(db, rows, 1, "tier") == customers["tier"].astype("Int64").astype("string").fillna("").tolist()
    np.testing.assert_array_equal(db["customer/bio"][rows], encode(customers["bio"].fillna("")))
    rows = IdMap(db, "sale").to_rows(sales["sale_id"])
    np.testing.assert_array_equal(db["sale/x"][rows], sales[["amount"]])


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_a_shop(tmp_path, tiny_chunks, as_text, form):
    sources = frames = shop(as_text)
    if form != "frame":
        sources = [tmp_path / f"{name}.{form}" for name in "cs"]
        for frame, path in zip(frames, sources, strict=True):
            getattr(frame, f"to_{form}")(path, index=False)
    import_data(specs(*sources), tmp_path / "g.fdb")
    assert_equals_pandas(tmp_path / "g.fdb", *frames)


@pytest.mark.parametrize("as_text", [False, True])
def test_a_days_changes(tmp_path, as_text):
    path = tmp_path / "g.fdb"
    customers, sales = shop(as_text)
    old = sales[:150][sales[:150]["customer_id"].isin([*customers["customer_id"][:20], pd.NA])]
    import_data(specs(customers[:20], old), path)
    codes = fdb.open(path)["customer/categories_segment"][:].copy()
    customers.loc[15:25, "segment"] = "a new one"
    sales.loc[100:, "customer_id"] = sales["customer_id"][100:].to_numpy()[::-1]
    given = pd.concat([sales[:100].drop(old.index, errors="ignore"), sales[100:]])
    day = [Nodes(customers[10:].iloc[:, ::-1], type="customer", text={"bio": encode}), Nodes(given, type="sale")]
    counts = []
    for _ in range(2):
        import_data(day, path, append=True, change_past=True)
        assert_equals_pandas(path, customers, sales)
        counts.append(fdb.open(path)._state.graphs[BOUGHT].num_edge_ids)
    assert counts[0] == counts[1]
    np.testing.assert_array_equal(fdb.open(path)["customer/categories_segment"][: len(codes)][:, :5], codes)


def test_bad_keys_change_nothing(tmp_path, save, refused):
    customers, sales = shop()
    path = tmp_path / "store" / "g.fdb"
    path.parent.mkdir()
    import_data(specs(customers, sales), path)
    before = files_of(path / "data"), fdb.open(path).version
    top = "sale_id,customer_id,amount,ts\n900,,1,2025-02-01\n"
    for text, pattern in [
        (top + "901,777,1,2025-02-01\n", r"s\.csv, line 3: customer_id holds 777, which is no id of customer"),
        (top + "900,,2,2025-02-01\n", r"s\.csv, line 3: .*line 2; both have the id 900"),
    ]:
        refused(specs(customers, save("s.csv", text)), pattern)
        with pytest.raises(fdb.InvalidInputError, match=pattern):
            import_data(tmp_path / "s.csv", path, append=True)
    with pytest.raises(fdb.InvalidInputError, match="needs the column 'customer_id'"):
        import_data([Nodes(save("s.csv", "sale_id,amount,ts\n900,1,2025-02-01\n"), type="sale")], path, append=True)
    with pytest.raises(fdb.InvalidInputError, match="give its encoder again"):
        import_data([Nodes(customers, type="customer")], path, append=True)
    assert (files_of(path / "data"), fdb.open(path).version) == before


def test_skipped_keys_stay_skipped(tmp_path):
    customers, sales = shop()
    sales.loc[[3, 170], "customer_id"] = [-1, 777]
    imported = import_data(specs(customers, sales[:150], dangling="skip"), tmp_path / "g.fdb")
    assert any("holds -1" in note for note in imported.notes)
    import_data([Nodes(sales, type="sale")], tmp_path / "g.fdb", append=True)
    assert_equals_pandas(tmp_path / "g.fdb", customers, sales)


def test_tables_one_by_one_and_replaced(tmp_path):
    customers, sales = shop()
    for spec in specs(customers, sales):
        import_data([spec], tmp_path / "g.fdb")
    assert_equals_pandas(tmp_path / "g.fdb", customers, sales)
    customers["segment"] = "other"
    import_data(specs(customers, sales[50:]), tmp_path / "g.fdb", replace=True)
    assert_equals_pandas(tmp_path / "g.fdb", customers, sales[50:])


def test_a_link_adds_no_node(load, refused):
    kinds = pd.DataFrame({"id": [4, 6]})
    items = pd.DataFrame({"kind": [6, 5, 4]})
    tables = [Nodes(kinds, type="kind", id="id"), Nodes(items, type="item", id=False, links={"kind": "kind"})]
    refused(tables, "row 1: kind holds 5.*--dangling skip")
    refused(tables[1:], "no table has nodes of that type")
    refused(tables[:1], "--dangling is for tables with links", dangling="skip")
    assert load(tables, dangling="skip").edges("item/kind/kind") == [(0, 6), (2, 4)]


def test_a_table_that_links_to_itself(load, save):
    staff = save("staff.csv", "id,boss,mentor\nana,,\nbo,ana,\ncy,bo,\\N\n")
    store = load([Nodes(staff, type="p", links={"boss": "p", "mentor": "p"})], undirected=True)
    assert store.edges("p/boss/p") == [("bo", "ana"), ("cy", "bo")]
    assert store.edges("p/rev_boss/p") == [("ana", "bo"), ("bo", "cy")] and not store.edges("p/mentor/p")


def test_the_reverse_of_a_bipartite_graph(load):
    clicks = pd.DataFrame({"src": [1, 2, 2], "dst": [5, 5, 6], "weight": [0.5, 1.5, 2.5]})
    kind = ("user", "clicks", "item")
    for store in (load([Edges(clicks, type=kind, undirected=True)]), load([Edges(clicks, type=kind)], undirected=True)):
        for more in (clicks, clicks[:1]):  # the first adds nothing
            store = load([Edges(more, type=kind)], store.path, append=True)
        assert store.edges("item/rev_clicks/user") == [(5, 1), (5, 2), (6, 2), (5, 1)]
        assert store["item/rev_clicks/user/weight"].tolist() == [0.5, 1.5, 2.5, 0.5]
    with pytest.raises(fdb.InvalidInputError, match="would lack the stored edges"):
        load([Edges(clicks[:1], type=kind)], load([Edges(clicks, type=kind)]).path, append=True, undirected=True)


def test_dates_among_features(load, save):
    people = pd.DataFrame({"age": [0.1, 2.0, 3.0], "dob": pd.to_datetime(["1985-01-07 10:11:12.131415", None, None])})
    expected = [[0.1, people["dob"][0].value // 1000], [2, np.nan], [3, np.nan]]
    for source in (people, save("p.csv", people.to_csv(index=False))):
        load([Nodes(source, id=False, features=["age", "dob"])]).holds({"x": np.array(expected)})


def test_bad_categories_and_encoders(refused):
    table = pd.DataFrame({"id": range(60), "kind": ["a", "b"] * 30, "label": ["a", "b"] * 30})
    refused([Nodes(table, categorical="kind")], "equals the label")
    refused([Nodes(table, text={"label": encode}, label="label")], "both a label and a feature")
    refused([Nodes(table, text={"kind": lambda texts: encode(texts)[1:]})], "a row of numbers for each")


def test_categories_come_back_from_an_export(tmp_path):
    customers, sales = shop()
    import_data(specs(customers, sales), tmp_path / "g.fdb")
    export_data(tmp_path / "g.fdb", tmp_path / "c.parquet", ["customer/categories"])
    export_data(tmp_path / "g.fdb", tmp_path / "out")
    for source in ("c.parquet", "out"):
        import_data(tmp_path / source, tmp_path / f"{source}.fdb")
        db = fdb.open(tmp_path / f"{source}.fdb")
        rows = IdMap(db, "customer").to_rows(customers["customer_id"].tolist())
        assert decoded(db, rows, 0, "segment") == customers["segment"].fillna("").tolist()


def test_a_folder_of_tables(tmp_path, capsys, refused):
    customers, sales = shop()
    folder = tmp_path / "db"
    day = tmp_path / "day"
    folder.mkdir()
    day.mkdir()
    sales["status_id"] = 3
    customers.to_csv(folder / "customers.csv", index=False)
    sales[:150].to_parquet(folder / "sales.parquet")
    sales[150:].to_csv(day / "sales.csv", index=False)
    assert main(["import", str(folder), str(tmp_path / "g.fdb"), "--column", "categorical=segment,status_id"]) == 0
    assert main(["import", str(day), str(tmp_path / "g.fdb"), "--append"]) == 0
    linked = sales.dropna(subset="customer_id")
    expected = sorted(zip(linked["sale_id"], linked["customer_id"], strict=True))
    assert pairs_in(tmp_path / "g.fdb", "sales/customer_id/customers") == expected
    assert fdb.open(tmp_path / "g.fdb").schema.tables["sales/x"].headings == ("amount",)
    assert fdb.open(tmp_path / "g.fdb")["sales/categories"][:].tolist() == [[0]] * 200
    refused(folder, "has the column 'colour'", columns={"skip": "colour"})

    (folder / "visits.csv").write_text("web_visit_id,customer_id,pages\n1,777,3\n2,,4\n")
    (folder / "stores.csv").write_text("store_id,area\n1,2.5\n1,3.5\n")
    refused(folder, r"stores\.csv, line 3: .*the id 1")
    capsys.readouterr()
    assert main(["import", str(folder), "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert "visits.csv, line 2: customer_id holds 777" in printed.err
    assert {entry["type"]: (entry["id"], entry.get("links")) for entry in yaml.safe_load(printed.out)["nodes"]} == {
        "customers": ("customer_id", None),
        "sales": ("sale_id", {"customer_id": "customers"}),
        "stores": (False, None),
        "visits": ("web_visit_id", None),
    }
    (tmp_path / "schema.yaml").write_text(printed.out)
    import_data(None, tmp_path / "b.fdb", schema=tmp_path / "schema.yaml")
    import_data(day, tmp_path / "b.fdb", schema=tmp_path / "schema.yaml", append=True)
    assert pairs_in(tmp_path / "b.fdb", "sales/customer_id/customers") == expected


def test_an_erased_nodes_categories_are_missing(tmp_path):
    import_data(specs(*shop()), tmp_path / "g.fdb")
    db = fdb.open(tmp_path / "g.fdb", "a")
    with db.write() as tx:
        tx.erase_nodes([3], "customer")
    assert db["customer/categories"][3].tolist() == [-1, -1]
