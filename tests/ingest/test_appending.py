import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import featuredb as fdb
from featuredb.ingest import Edges, IdMap, Nodes, import_data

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
    rng, rows, edges, order, path = np.random.default_rng(0), {}, [], [], None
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
        store = load([Nodes(nodes), Edges(links, time="time")], path, append=day > 0)
        path, ids = store.path, IdMap(fdb.open(store.path))

        assert ids.to_ids(np.arange(len(ids))).tolist() == order
        assert ids.to_rows(order).tolist() == list(range(len(order)))
        assert store.edges() == edges and store.num_nodes["graph"] == len(order)
        assert store["graph/time"].tolist() == np.repeat(range(day + 1), 9).tolist()
        assert store["x"].ravel().tolist() == [rows[own].a for own in order]
        assert [store.texts("class_name")[y] for y in store["y"]] == [rows[own].label for own in order]
        assert sorted(store["train_idx"]) == [at for at, own in enumerate(order) if rows[own].split == "train"]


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
    schema = save("schema.yaml", import_data(first, path := first["edges"].with_name("g.fdb"), **options).schema)
    second = {"features": save("2/more.csv", "b,id,a\n4,ana,3\n"), "edges": save("2/links.csv", "q,p\nana,bo\n")}
    store = load(second, path, schema=schema, append=True)
    assert store["x"].tolist() == [[1, 2], [3, 4]] and store.edges()[1] == ("ana", "bo")
    assert (
        "took b, a for the features, in this order" in load({"features": second["features"]}, path, append=True).notes
    )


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
        ("features", "id,a\nana,1\n", {}, r"shape \(1,\), but x has \(2,\)"),
        ("features", "a,b\n1.5,2\n", {}, "no id column"),
        ("features", "id,a,b\nana,1,2\nana,3,4\n", {}, "line 3.*line 2"),
        ("features", "id,a,b,label\nana,1,2,7\n", {}, "imported from names, but the new rows have numbers"),
        ("features", "id,a,b\nana,1,2\n", {"dtype": "float16"}, "cannot change"),
    ],
)
def test_what_does_not_fit_changes_nothing(load, contents, save, role, text, options, message):
    nodes, edges = save("n.csv", "id,a,b,label\nana,1,2,p\nbo,3,4,q\n"), save("e.csv", "src,dst,weight\nana,bo,1\n")
    store = load({"features": nodes, "edges": edges})
    with pytest.raises(fdb.InvalidInputError, match=message):
        import_data({role: save("new.csv", text)}, store.path, append=True, **options)
    contents(store.path).holds(store)


def test_types_are_not_guessed_anew(load, save):
    store = load(path := save("r.csv", "userId,movieId\n1,1\n2,1\n"), node_types="user,rates,film")
    with pytest.raises(fdb.InvalidInputError, match="pass --node-types user,rates,film"):
        import_data(path, store.path, append=True)
    with pytest.raises(fdb.InvalidInputError, match="pass --node-types film or --node-types user"):
        import_data({"features": save("n.csv", "id,a\n1,5\n")}, store.path, append=True)


def test_arrays_of_edges_are_appended(load, sample):
    store = load({"edges": sample["graph"], "features": sample["x"]})
    store = load({"edges": sample["graph"][::-1]}, store.path, append=True)
    assert np.array_equal(store["graph"], np.hstack([sample["graph"], sample["graph"][::-1]]))
