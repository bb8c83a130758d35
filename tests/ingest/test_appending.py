import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import featuredb as fdb
from featuredb.ingest import Edges, IdMap, Nodes, export_data, import_data

SPELLINGS = {
    "text": lambda n: "u" * (1 + n % 7) + str(n),
    "gaps": lambda n: 7 * n,
    "large": lambda n: n << 40,
    "own": int,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(days=st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=30, unique=True), min_size=2, max_size=3))
def test_days_add_up_as_in_a_dictionary(load, tiny_chunks, spelling, days):
    rng = np.random.default_rng(0)
    rows = {}
    edges = []
    order = []
    path = None
    if spelling == "own":
        days = [list(range(len(days[0]))), *days[1:]]
    for day, numbers in enumerate(days):
        ids = list(map(SPELLINGS[spelling], numbers))
        nodes = pd.DataFrame(
            {"id": ids, "a": rng.integers(0, 99, len(ids)), "label": [f"c{-n % (day + 2)}" for n in numbers]}
        )
        nodes["split"] = rng.choice(["train", "test"], len(ids))
        order += sorted(set(ids) - rows.keys())
        rows |= {row.id: row for row in nodes.itertuples()}
        links = pd.DataFrame(rng.choice(order, (9, 2)), columns=["src", "dst"]).assign(time=day)
        edges += list(zip(links.src, links.dst, strict=True))
        store = load([Nodes(nodes), Edges(links, time="time")], path, append=day > 0, change_past=True)
        path = store.path
        ids = IdMap(fdb.open(store.path))

        assert ids.to_ids(np.arange(len(ids))).tolist() == order
        assert ids.to_rows(order).tolist() == list(range(len(order)))
        assert store.edges() == edges and store.num_nodes["graph"] == len(order)
        assert store["graph/time"].tolist() == np.repeat(range(day + 1), 9).tolist()
        assert store["x"].ravel().tolist() == [rows[node].a for node in order]
        assert [store.texts("class_name")[y] for y in store["y"]] == [rows[node].label for node in order]
        assert sorted(store["train_idx"]) == [at for at, node in enumerate(order) if rows[node].split == "train"]


def test_edges_alone_bring_their_nodes_and_grow_every_graph(load, save):
    store = load(save("a.csv", "user,item\nbo,tea\n"), node_types="user,buys,item")
    store = load(save("b.csv", "src,dst\nbo,bo\n"), store.path, node_types="user,follows,user")
    store = load(save("c.csv", "user,item\nana,tea\nbo,jam\n"), store.path, node_types="user,buys,item", append=True)
    assert store.edges("user/buys/item") == [("bo", "tea"), ("ana", "tea"), ("bo", "jam")]
    assert store.num_nodes == {"user/buys/item": (2, 2), "user/follows/user": 2}
    assert store.texts("user/original_id") == ["bo", "ana"] and "added 1 new user nodes" in store.notes


def test_a_schema_serves_the_next_days_files(load, save):
    first = {"features": save("1/n.csv", "id,a,b\nbo,1,2\n"), "edges": save("1/e.csv", "p,q\nbo,bo\n")}
    options = {"columns": {"src": "q", "dst": "p"}}
    path = first["edges"].with_name("g.fdb")
    schema = save("schema.yaml", import_data(first, path, **options).schema)
    second = {"features": save("2/more.csv", "b,id,a\n4,ana,3\n"), "edges": save("2/links.csv", "q,p\nana,bo\n")}
    store = load(second, path, schema=schema, append=True)
    assert store["x"].tolist() == [[1, 2], [3, 4]] and store.edges()[1] == ("ana", "bo")


def test_relations_keep_their_numbers(load, save):
    store = load(save("a.csv", "head,relation,tail\nant,nests_in,oak\n"))
    store = load(save("b.csv", "head,relation,tail\nant,eats,leaf\nwren,nests_in,oak\n"), store.path, append=True)
    assert store.texts("relation_name") == ["nests_in", "eats"] and store["graph/edge_type"].tolist() == [0, 1, 0]


def test_a_column_widens_rather_than_round(load, save):
    store = load(save("a.csv", "src,dst,time\n0,1,5\n"))
    store = load(save("b.csv", "src,dst,time\n1,0,1700000001\n"), store.path, append=True)
    store.holds({"graph/time": np.array([5, 1700000001])}, only=False)
    store = load(save("c.csv", "src,dst,time\n1,0,1700000001.5\n"), store.path, append=True)
    store.holds({"graph/time": np.array([5, 1700000001, 1700000001.5])}, only=False)


def test_new_edges_are_sampled_by_their_time(load, save):
    store = load(save("a.csv", "src,dst,time\nana,bo,1\ncy,bo,9\n"))
    load(save("b.csv", "src,dst,time\ndi,bo,3\ned,bo,8\n"), store.path, append=True)
    db = fdb.open(store.path)
    ids = IdMap(db)
    sample = db.graph("graph").sample(ids.to_rows(["bo"]), [-1], time="graph/time", seed_time=[5])
    assert sorted(ids.to_ids(sample.n_id)) == ["ana", "bo", "di"]


def test_new_nodes_are_unlabelled_and_computed_tables_may_lag(load, save):
    store = load({"features": save("a.csv", "id,a,label\nbo,1,1\n")})
    with fdb.open(store.path, mode="a") as db, db.write() as tx:
        tx.put("emb", np.ones((1, 2), np.float32))
    store = load({"features": save("b.csv", "id,a\nana,2\n")}, store.path, append=True)
    assert store["y"].tolist() == [1, -1] and "emb has no rows for the 1 new nodes" in store.notes
    assert load({"labels": save("y.csv", "id,label\nana,0\n")}, store.path, append=True)["y"].tolist() == [1, 0]


def test_an_erased_id_comes_back_as_a_new_node(load, save):
    store = load({"features": save("a.csv", "id,a\nana,1\nbo,2\ncy,3\n")})
    with fdb.open(store.path, mode="a") as db, db.write() as tx:
        tx.erase_nodes([1])
    store = load({"features": save("b.csv", "id,a\nbo,4\nbeatrice,5\n")}, store.path, append=True)
    assert store["x"].ravel().tolist() == [1, 0, 3, 5, 4]
    assert IdMap(fdb.open(store.path)).to_rows(["ana", "beatrice", "bo", "cy"]).tolist() == [0, 3, 4, 2]


@pytest.mark.parametrize(
    ("role", "text", "options", "message"),
    [
        ("edges", "src,dst,weight\nana,zed,1\n", {}, "line 2: node 'zed'.*needs a row for x"),
        ("edges", "src,dst\nana,bo\n", {}, "graph/weight needs rows for the 1 new edges"),
        ("edges", "src,dst,weight,cost\nana,bo,1,2\n", {}, "cost, which the stored edges of graph lack"),
        ("edges", "src,dst,weight\nana,bo,1\n", {"replace": True}, "does not go with"),
        ("features", "id,a\nana,1\n", {}, "lacks the column 'b' of the stored x"),
        ("features", "id,a,c\nana,1,2\n", {}, "lacks the column 'b' of the stored x"),
        ("features", "id,b,c\nana,1,2\n", {"columns": {"features": "b,c"}}, "lacks the column 'a' of the stored x"),
        ("features", "id,a,b,c\nana,1,2,3\n", {}, "has the column 'c', which the stored x lacks"),
        ("features", "a,b\n1.5,2\n", {}, "no id column"),
        ("features", "id,a,b\nana,1,2\nana,3,4\n", {}, "line 3.*line 2"),
        ("features", "id,a,b,label\nana,1,2,7\n", {}, "imported from names, but the new rows have numbers"),
        ("features", "id,a,b\nana,1,2\n", {"dtype": "float16"}, "cannot change"),
    ],
)
def test_what_does_not_fit_changes_nothing(load, contents, save, role, text, options, message):
    nodes = save("n.csv", "id,a,b,label\nana,1,2,p\nbo,3,4,q\n")
    edges = save("e.csv", "src,dst,weight\nana,bo,1\n")
    store = load({"features": nodes, "edges": edges})
    with pytest.raises(fdb.InvalidInputError, match=message):
        import_data({role: save("new.csv", text)}, store.path, append=True, **options)
    contents(store.path).holds(store)


def test_types_are_not_guessed_anew(load, save):
    store = load(save("r.csv", "userId,movieId\n1,1\n2,1\n"), node_types="user,rates,film")
    store = load(save("s.csv", "movieId,userId\n7,2\n"), store.path, append=True)
    assert store.edges("user/rates/film") == [(1, 1), (2, 1), (2, 7)]
    with pytest.raises(fdb.InvalidInputError, match="pass `node_types='user,rates,film'`"):
        import_data(save("t.csv", "userId,itemId\n1,1\n2,1\n"), store.path, append=True)
    with pytest.raises(fdb.InvalidInputError, match="pass `node_types='film'` or `node_types='user'`"):
        import_data({"features": save("n.csv", "id,a\n1,5\n")}, store.path, append=True)


def test_arrays_of_edges_are_appended(load, sample):
    store = load({"edges": sample["graph"], "features": sample["x"]})
    store = load({"edges": sample["graph"][::-1]}, store.path, append=True)
    assert np.array_equal(store["graph"], np.hstack([sample["graph"], sample["graph"][::-1]]))


def change(path, action):
    with fdb.open(path, "a").write() as tx:
        action(tx)


def test_every_column_is_found_by_its_heading(load, save):
    nodes = save("n.csv", "key,Age,income,note,p,q\na,30,500,7,0,1\nb,40,600,7,1,0\n")
    edges = save("e.csv", "payer,payee,eur,fee,tax,when\na,b,1,2,3,4\n")
    columns = {"id": "key", "skip": "note", "label": "p,q", "src": "payee", "dst": "payer", "weight": "eur"}
    store = load({"features": nodes, "edges": edges}, columns=columns | {"edge_features": "fee,tax", "time": "when"})
    nodes = save("n2.csv", "q,income,note,AGE,p,key\n0,510,7,31,1,a\n1,700,7,25,1,c\n")
    edges = save("e2.csv", "when,tax,fee,eur,payee,payer\n8,7,6,5,c,a\n")
    store = load({"features": nodes, "edges": edges}, store.path, append=True, change_past=True)
    expected = {"x": [[31, 510], [40, 600], [25, 700]], "y": [[1, 0], [1, 0], [1, 1]], "graph/time": [4, 8]}
    store.holds(expected | {"graph/weight": [1, 5], "graph/edge_attr": [[2, 3], [6, 7]]}, only=False)
    assert store.edges() == [("b", "a"), ("c", "a")] and "skipped note, as before" in store.notes


def test_renamed_columns_go_by_the_order_that_the_user_gives(load, save):
    store = load({"features": save("a.csv", "id,a,b\nbo,1,2\n")})
    new = {"features": save("b.csv", "id,d,c\nana,4,3\n")}
    assert load(new, store.path, append=True, columns={"features": "c,d"})["x"].tolist() == [[1, 2], [3, 4]]


def test_the_kind_of_id_stays(load, save):
    store = load(save("a.csv", "src,dst\n1.0,1e3\n1,1000\n"), text_ids=True)
    store = load(save("b.csv", "src,dst\n1e3,1.0\n"), store.path, append=True)
    assert store.edges()[2] == ("1e3", "1.0") and store.num_nodes["graph"] == 4


def test_the_spelling_of_dates_stays(load, save):
    store = load(save("a.csv", "src,dst,date\n0,1,25/01/2024\n"))
    store = load(save("b.csv", "src,dst,date\n1,0,02/03/2024\n"), store.path, append=True)
    assert store["graph/time"].astype("M8[us]").astype("M8[D]").astype(str).tolist() == ["2024-01-25", "2024-03-02"]


@pytest.mark.parametrize("heading", ["time", "timestamp"])
@pytest.mark.parametrize("values", [("2024-01-01", "1735689600"), ("1735689600", "2024-01-01")])
def test_dates_and_plain_numbers_never_meet(load, save, contents, tmp_path, heading, values):
    paths = [save(f"parts/part-{at}.csv", f"src,dst,{heading}\n0,{at},{value}\n") for at, value in enumerate(values)]
    store = load(paths[0])
    with pytest.raises(fdb.InvalidInputError, match=r"plain numbers.*dates|dates.*plain numbers"):
        load(paths[1], store.path, append=True)
    contents(store.path).holds(store)
    (tmp_path / "typed").mkdir()
    for at, value in enumerate(values):
        time = int(value) if value.isdecimal() else pd.Timestamp(value)
        pd.DataFrame({"src": [0], "dst": [at], heading: [time]}).to_parquet(tmp_path / f"typed/part-{at}.parquet")
    for source in ({"edges": paths[0].parent}, {"edges": tmp_path / "typed"}, [Edges(path) for path in paths]):
        with pytest.raises(fdb.InvalidInputError, match=r"date|do not both have"):
            load(source)


def test_dates_join_numbers_whose_unit_was_declared(load, save):
    store = load(save("a.csv", "src,dst,timestamp\n0,1,1700000000\n"))
    change(store.path, lambda tx: tx.declare("graph/timestamp", time="s"))
    store = load(save("b.csv", "src,dst,timestamp\n1,0,2025-01-01\n"), store.path, append=True)
    assert store["graph/timestamp"].tolist() == [1700000000, 1735689600]


def test_an_undirected_graph_stays_so(load, save):
    store = load(save("a.csv", "src,dst\na,b\n"), undirected=True)
    new = save("b.csv", "src,dst\nc,a\n")
    store = load(new, store.path, append=True)
    assert store.edges() == [("a", "b"), ("b", "a"), ("c", "a"), ("a", "c")]
    with pytest.raises(fdb.InvalidInputError, match="graph is undirected"):
        load(new, store.path, append=True, undirected=False)


def test_it_asks_once_about_a_graph_that_only_looks_undirected(load, save):
    store = load({"edges": np.array([[0, 1, 1, 2], [1, 0, 2, 1]])})
    new = save("b.csv", "src,dst\n0,2\n")
    with pytest.raises(fdb.InvalidInputError, match="each stored edge of graph has its reverse"):
        load(new, store.path, append=True)
    load(new, store.path, append=True, undirected=True)
    assert load(save("c.csv", "src,dst\n3,0\n"), store.path, append=True).edges()[4:] == [
        (0, 2),
        (2, 0),
        (3, 0),
        (0, 3),
    ]


def test_a_reverse_twin_follows(load, save):
    first = save("a.csv", "u,i,weight\nbo,tea,1\n")
    both = [("user", "buys", "item"), "u", "i"], [("item", "rev_buys", "user"), "i", "u"]
    store = load([Edges(first, type=kind, src=src, dst=dst) for kind, src, dst in both])
    for kind, src, dst in both:
        store = load(
            [Edges(save("b.csv", "u,i,weight\nana,tea,2\n"), type=kind, src=src, dst=dst)], store.path, append=True
        )
        assert store.edges("item/rev_buys/user") == [("tea", "bo"), ("tea", "ana")]
        assert store["user/buys/item/weight"].tolist() == store["item/rev_buys/user/weight"].tolist() == [1, 2]


def test_the_same_edges_are_never_added_twice(load, save):
    first = save("a.csv", "src,dst,time\na,b,1\n")
    store = load(first)
    second = save("b.csv", "src,dst,time\nb,c,2\n")
    store = load(second, store.path, append=True)
    change(store.path, lambda tx: tx.erase_nodes([2]))
    version = fdb.open(store.path).version
    for again in (first, second, pd.DataFrame({"time": [2], "dst": ["c"], "src": ["b"]})):
        assert "not added again" in import_data({"edges": again}, store.path, append=True).notes[-1]
    assert fdb.open(store.path).version == version
    import_data(save("c.csv", "src,dst,time\na,b,3\n"), store.path, append=True)
    assert fdb.open(store.path)["graph/time"][:].tolist() == [1, 0, 3]


@pytest.mark.parametrize("ids", [["ana", "bo", "al"], [10, 20, 5], [0, 1, 7]])
def test_nodes_that_were_added_by_row_keep_their_rows(load, save, tmp_path, ids):
    store = load({"features": save("a.csv", f"id,f\n{ids[0]},1\n{ids[1]},2\n")})
    change(store.path, lambda tx: tx.append("x", [[3.0]]))
    store = load({"features": save("b.csv", f"id,f\n{ids[2]},99\n{ids[0]},4\n")}, store.path, append=True)
    assert store["x"].ravel().tolist() == [4, 2, 3, 99]
    assert IdMap(fdb.open(store.path)).to_rows(ids).tolist() == [0, 1, 3]
    export_data(store.path, tmp_path / "out.parquet", ["x"])
    assert pq.read_table(tmp_path / "out.parquet")["id"].to_pylist() == [*ids[:2], None if ids[0] else 2, ids[2]]


def test_an_erased_row_number_comes_back_as_a_new_node(load, save):
    store = load({"features": save("a.csv", "id,a\n0,1\n1,2\n2,3\n")})
    change(store.path, lambda tx: tx.erase_nodes([1]))
    store = load({"features": save("b.csv", "id,a\n3,4\n")}, store.path, append=True)
    assert "original_id" not in store
    store = load({"features": save("c.csv", "id,a\n1,5\n5,6\n")}, store.path, append=True)
    assert store["x"].ravel().tolist() == [1, 0, 3, 4, 5, 6]
    assert IdMap(fdb.open(store.path)).to_rows([0, 1, 2, 3, 5]).tolist() == [0, 4, 2, 3, 5]


@pytest.mark.parametrize("ids", ["abc", "012"])
def test_later_tables_leave_erased_nodes_blank(load, save, ids):
    def nodes(values):
        return save("n.csv", "id,f,label\n" + "".join(f"{ids[at]},{v},1\n" for at, v in values.items()))

    store = load({"features": nodes({0: 1, 1: 2, 2: 3}), "edges": save("e.csv", f"src,dst\n{ids[0]},{ids[2]}\n")})
    change(store.path, lambda tx: tx.erase_nodes([1]))
    given = {0: 4, 2: 6} if ids == "abc" else {0: 4, 1: 5, 2: 6}
    load({"features": nodes(given)}, store.path, replace=True).holds(
        {"x": [[4], [0], [6]], "y": [1, -1, 1]}, only=False
    )


@pytest.mark.parametrize("index", [{"time": "graph/paid"}, {}])
def test_the_users_index_stays(load, save, index):
    store = load(save("a.csv", "src,dst,time,paid,weight\n0,1,1,2,1\n"))
    change(store.path, lambda tx: tx.index_graph(**index))
    load(save("b.csv", "src,dst,time,paid,weight\n1,0,1.5,1700000001,1\n"), store.path, append=True)
    found = fdb.open(store.path).info()["graphs"]["graph"]["index"]
    assert (found and (found["time"], found["weight"], found["current"])) == (
        ("graph/paid", None, True) if index else None
    )


def test_replace_leaves_nothing_on_other_nodes(load, save, contents):
    labels = save("y.csv", "id,label\nb,0\nc,1\nd,2\n")
    store = load({"features": save("a.csv", "id,f\nb,1\nc,2\nd,3\n"), "labels": labels}, split=(1, 0, 0))
    store = load({"features": save("b.csv", "id,f\nd,6\nc,5\nb,4\n")}, store.path, replace=True)
    assert (store["x"].ravel().tolist(), store["y"].tolist()) == ([4, 5, 6], [0, 1, 2])
    change(store.path, lambda tx: (tx.put("emb", [1, 2, 3]), tx.declare("emb", derived_from=["x"])))
    store = contents(store.path)
    other = {"features": save("c.csv", "id,f\na,0\nb,1\nc,2\n")}
    with pytest.raises(fdb.InvalidInputError, match="test_idx, train_idx, val_idx, y would be left on other nodes"):
        load(other, store.path, replace=True)
    contents(store.path).holds(store)
    store = load(other | {"labels": save("y.csv", "id,label\nb,0\n")}, store.path, replace=True, split=(1, 0, 0))
    assert (store["y"].tolist(), store["train_idx"].tolist()) == ([-1, 0, -1], [1]) and "dropped emb" in store.notes


def test_dates_are_exported_as_dates(load, save, tmp_path):
    store = load(save("a.csv", "src,dst,time\n0,1,2024-01-01\n"))
    export_data(store.path, tmp_path / "out")
    export_data(store.path, tmp_path / "out.parquet", ["graph"])
    for source in (tmp_path / "out", {"edges": tmp_path / "out.parquet"}):
        again = load(source)
        again.holds(store)
        assert fdb.open(again.path).schema.tables["graph/time"].unit == "us"
