"""erase_nodes, judged by searching every file of the store for the bytes."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from cases import SSD, assert_replays, assert_same, files_of

import featuredb as fdb
from featuredb.erasure import eraser
from featuredb.ingest import IdMap, export_data, import_data

pytestmark = pytest.mark.filterwarnings("error")


def found_in(db, secrets):
    files = files_of(db.path).values()
    return [secret for secret in secrets if any(secret in data for data in files)]


@pytest.mark.parametrize("is_hub", [False, True])
def test_their_bytes_are_in_no_file(db, rng, monkeypatch, is_hub):
    if is_hub:
        monkeypatch.setattr(eraser, "MOST_PATCHED_ROWS", 5)
        monkeypatch.setattr("featuredb.erasure.edges.RANGE_IDS", 700)
        monkeypatch.setattr("featuredb.storage.rows._SCAN_BYTES", 4096)
    x = rng.random((200, 8))
    edges = rng.integers(0, 200, (2, 3000))
    times = rng.integers(1 << 60, size=3000)
    gone = [7, 150]
    older = rng.random((2, 8))
    touches_gone = np.isin(edges, gone).any(axis=0)
    with db.write() as tx:
        tx.put("x", x[:100])
        tx.append("x", x[100:])
        tx.update("x", gone, older)
        tx.put("train_idx", np.arange(0, 200, 7, dtype=np.int32))
        tx.put("val_idx", [1, 2])
        tx.put_graph("graph", edges[:, :2000], 200)
        tx.add_edges("graph", edges[:, 2000:])
        tx.put("graph/time", times)
        tx.index_graph("graph", time="graph/time")
    with db.write() as tx:
        tx.update("x", gone, x[gone])
        tx.remove_edges("graph", np.flatnonzero(touches_gone)[:3])
    others = [np.arange(20, 90)] * 3
    options = {"disk": "3x", "memory": 0, **SSD}
    db.create_plan("nodes", [np.arange(100)] * 3, "x", **options)
    db.create_plan("edges", [np.flatnonzero(touches_gone)], "graph/time", depends_on=[], **options)
    db.create_plan("others", others, "x", **options)
    secrets = [row.tobytes() for row in (*x[gone], *older, *times[touches_gone])]
    assert found_in(db, secrets) == secrets

    with db.write() as tx:
        done = tx.erase_nodes([*gone, 7])
    count = int(touches_gone.sum())
    assert done == fdb.Erasure({"x": 2, "graph/time": count}, {"graph": count - 3}, ["train_idx"], ["edges", "nodes"])
    x[gone] = 0
    times[touches_gone] = 0
    for _ in range(2):
        assert_same(db["x"][:], x), assert_same(db["graph/time"][:], times)
        assert_same(db["train_idx"][:], np.delete(np.arange(0, 200, 7, dtype=np.int32), 1))
        assert_same(np.sort(db.graph().neighbors(np.arange(200))[2]), np.flatnonzero(~touches_gone))
        assert_replays(db.plan("others"), x, others)
        assert db.info()["graphs"]["graph"]["index"]["current"]
        db.compact(), db.gc()
    pairs = np.stack([edges[0], np.arange(3000)], axis=1).astype(np.uint32)[touches_gone & (edges[0] > 50)][5:]
    assert found_in(db, secrets + [pair.tobytes() for pair in pairs if pair[1] > 200 and pair[0] == 150]) == []
    assert db.verify() == []


def test_plans_that_were_made_from_older_data_go_too(db, rng):
    with db.write() as tx:
        x = rng.random((900, 4))
        tx.put("x", x)
        tx.put_graph("graph", [[800, 1], [0, 2]], 900)
        tx.put("graph/weight", x[:2])
    db.create_plan("rows", [[800]], "x", **SSD), db.create_plan("edges", [[0]], "graph/weight", **SSD)
    with db.write() as tx:
        tx.put("x", x[:700])
        tx.put_graph("graph", [[1, 800], [2, 0]], 900)
        assert tx.erase_nodes([800]).plans == ["edges", "rows"]


def test_a_later_tag_holds_nothing_of_them(db, rng):
    with db.write() as tx:
        x = rng.random((5, 4))
        tx.put("x", x)
        tx.erase_nodes([1])
    db.tag("after")
    db.gc()
    assert found_in(db, [x[1].tobytes(), x[2].tobytes()]) == [x[2].tobytes()]


def erase(db, ids, *arguments, **options):
    with db.write() as tx:
        return tx.erase_nodes(ids, *arguments, **options)


def test_what_is_unknown_stops_it_until_it_is_declared(db):
    x = np.arange(1.0, 11)
    with db.write() as tx:
        tx.put("x", x), tx.put("emb", x[:8]), tx.put("class_weight", x[:3]), tx.put("emb/v1", x)
        tx.put_graph("buys", [[1, 2], [0, 1]], (10, 4))
    with pytest.raises(fdb.InvalidInputError, match=r"edges of 'buys' join.*tx.declare\('buys', ends="):
        erase(db, [1])
    with db.write() as tx:
        tx.declare("buys", ends=("nodes", "item"))
    with pytest.raises(fdb.InvalidInputError, match=r"'class_weight', 'emb', 'emb/v1' belong to.*tx.declare"):
        erase(db, [1])
    assert db["x"][1] == 2
    with db.write() as tx:
        tx.declare("emb", of="nodes"), tx.declare("emb/v1", of="nodes"), tx.declare("class_weight", of="nothing")
        assert tx.erase_nodes([1, 9]).rows == {"x": 2, "emb": 1, "emb/v1": 2}
    assert [db[name][1] for name in ("x", "emb", "emb/v1", "class_weight")] == [0, 0, 0, 2]
    assert db.graph("buys").neighbors(range(4))[1].tolist() == [2] and db.schema.erased().tolist() == [1, 9]


def test_it_warns_of_an_attached_file(db, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(1.0, 11))
    with db.write() as tx:
        tx.attach("x", tmp_path / "x.npy")
    with pytest.warns(UserWarning, match="x.npy"):
        assert "x.npy" in erase(db, [1]).unreached[0]
    assert (db["x"][1], np.load(tmp_path / "x.npy")[1]) == (0, 2)


@pytest.mark.parametrize("copies", ["drop", "keep"])
def test_tags_and_derived_tables_need_a_decision(db, rng, copies):
    with db.write() as tx:
        x = rng.random((3, 8))
        tx.put("x", x)
        tx.put_graph("graph", [[0], [1]], 3)
    db.propagate("x", out="early"), db.tag("early")
    with db.write() as tx:
        secret = rng.random((1, 8))
        tx.append("x", secret)
        tx.add_edges("graph", [[3], [2]], 4)
    db.propagate("x", out="x1"), db.propagate("x1", out="x2"), db.tag("late")
    with pytest.raises(fdb.InvalidInputError, match="derived tables 'x1', 'x2' and the tags 'late' hold"):
        erase(db, [3])
    done = erase(db, [3], copies=copies)
    db.compact(), db.gc()
    assert_same(db["early"][1], x[0])
    if copies == "drop":
        assert (done.tables, done.tags, done.unreached) == (["x1", "x2"], ["late"], [])
        assert (db.tables(), db.tags(), found_in(db, [secret.tobytes()])) == (["early", "x"], ["early"], [])
    else:
        assert len(done.unreached) == 3 and db.schema.tables["x1"].outdated_by == ("x", "graph")
        assert_same(db["x1"][2], secret[0]), assert_same(db.snapshot("late")["x"][3], secret[0])


def test_they_leave_every_table_of_ids_and_nobody_else_does(db):
    with db.write() as tx:
        tx.put("user/x", [1.0, 2, 3]), tx.put("item/x", [1.0, 2, 3]), tx.put("user/y", [2, 2, 2])
        tx.put("user/train_masks", np.ones((2, 3), bool)), tx.put("user/label", [0.5, 0.5, 0.5])
        tx.put("pairs", [[1, 0], [0, 1], [2, 2]]), tx.declare("pairs", ids_of=("user", "item"))
        tx.put("ratings", [5, 6, 7], of="pairs")
        tx.put("wide", [[0, 1, 2], [1, 0, 0]]), tx.declare("wide", ids_of=("item", "user"))
        tx.put("item/fans", [[0, 1], [1, 2], [2, 2]]), tx.declare("item/fans", of="item", ids_of="user")
    assert erase(db, [1], "user").lists == ["pairs", "ratings", "wide"]
    assert np.isnan(db["user/label"][:]).tolist() == [False, True, False]
    assert {name: db[name][:].tolist() for name in db.tables() if name != "user/label"} == {
        "user/x": [1, 0, 3],
        "item/x": [1, 2, 3],
        "user/y": [2, -1, 2],
        "user/train_masks": [[True, False, True]] * 2,
        "pairs": [[0, 1], [2, 2]],
        "ratings": [6, 7],
        "wide": [[1, 2], [0, 0]],
        "item/fans": [[0, -1], [-1, 2], [2, 2]],
    }
    erase(db, [2], "item")  # both are 2 by 2 now, and keep their directions
    assert (db["pairs"][:].tolist(), db["wide"][:].tolist()) == ([[0, 1]], [[1], [0]])


def test_published_links_lose_whole_items(db):
    tables = {
        "val_source_node": [0, 1, 2],
        "val_target_node": [3, 3, 1],
        "val_target_node_neg": [[2, 3], [0, 0], [0, 3]],
    }
    tables |= {"train_edge": [[0, 1], [2, 3]], "train_year": [2001, 2002], "test_edge_neg": [[0, 2], [3, 1]]}
    with db.write() as tx:
        tx.put_graph("graph", [[0], [3]])
        for key, rows in tables.items():
            tx.put(f"link/{key}", rows)
    erase(db, [1])
    left = [db[f"link/{key}"][:].tolist() for key in tables]
    assert left == [[0], [3], [[2, 3]], [[2, 3]], [2002], [[0, 2]]]


def test_the_rows_of_edges_that_were_compacted_away_go_too(db, rng):
    with db.write() as tx:
        weights = rng.random(3)
        tx.put_graph("graph", [[0, 1, 2], [1, 2, 3]])
        tx.put("graph/weight", weights)
        tx.remove_edges("graph", [0])
    db.compact()
    erase(db, [0])
    db.compact(), db.gc()
    assert found_in(db, [weight.tobytes() for weight in weights]) == [weight.tobytes() for weight in weights[1:]]


def test_a_payload_is_taken_to_hold_them_unless_its_sources_clear_it(db, rng):
    with db.write() as tx:
        x = rng.random((9, 4))
        tx.put("user/x", x)
        tx.put("user/y", np.arange(9))
        tx.put("item/x", np.arange(9))
    for name, table, sources in [("a", "user/y", ["user/y"]), ("b", "item/x", None), ("c", "item/x", ["item/x"])]:
        payload = {"x": x if name != "c" else x[:1]}
        db.create_plan(name, [fdb.Request([6], payload)], table, depends_on=sources, **SSD)
    assert erase(db, [5], "user").plans == ["a", "b"]
    db.compact(), db.gc()
    assert found_in(db, [x[5].tobytes()]) == [] and db.plans() == ["c"]


def test_no_new_edge_brings_them_back(db):
    with db.write() as tx:
        tx.put_graph("graph", [[0, 1], [1, 2]])
        tx.erase_nodes([1])
        tx.add_edges("graph", [[0], [2]])
    for change in ("add_edges", "put_graph"):
        with pytest.raises(fdb.InvalidInputError, match="end 1, a node that was erased"), db.write() as tx:
            getattr(tx, change)("graph", [[0, 2], [2, 1]])
    with db.write() as tx:
        tx.drop("graph")
        tx.put_graph("graph", [[0], [1]])
    assert db.schema.erased().tolist() == []


def test_only_their_type_is_touched(db):
    with db.write() as tx:
        for name in ("user/x", "item/x", "user/buys/item/price", "item/by/user/price", "item/like/item/price"):
            tx.put(name, [1, 2, 3])
        for name in ("user/buys/item", "item/by/user", "item/like/item"):
            tx.put_graph(name, [[0, 1, 2], [1, 2, 0]], (3, 3))
    db.create_plan("items", [[0]], "item/x", **SSD)
    db.create_plan("sampled", [[0]], "item/x", depends_on=["user/buys/item"], **SSD)
    with db.write() as tx:
        assert tx.erase_nodes([0], "user").plans == ["sampled"]
    assert {name: db[name][:].tolist() for name in db.tables()} == {
        "user/x": [0, 2, 3],
        "item/x": [1, 2, 3],
        "user/buys/item/price": [0, 2, 3],
        "item/by/user/price": [1, 2, 0],
        "item/like/item/price": [1, 2, 3],
    }
    assert [db.graph(name).num_edges for name in db.graphs()] == [2, 3, 2]


@pytest.mark.parametrize(
    "names", [["adalbert", "bartholomew", "cassiopeia", "desdemona"], [0, 987654321012, 2**40, 2**41], [0, 1, 2, 3]]
)
def test_they_leave_the_id_map(tmp_path, names):
    (tmp_path / "edges.txt").write_text(
        "".join(f"{a} {b}\n" for a, b in zip(names, names[1:] + names[:1], strict=True))
    )
    import_data(tmp_path / "edges.txt", tmp_path / "g.fdb", header=False)
    db = fdb.open(tmp_path / "g.fdb", "a")
    for name in (names[1], names[3]):
        with db.write() as tx:
            tx.erase_nodes(IdMap(db).to_rows([name]))
    db.compact(), db.gc()
    if names[1] != 1:
        assert found_in(db, [n.encode() if isinstance(n, str) else n.to_bytes(8, "little") for n in names[1:2]]) == []
    with db.write() as tx:
        tx.put("emb", np.arange(4.0), of="nodes")
    export_data(db, tmp_path / "out.parquet", ["emb"])
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {"id": names[::2], "emb": [0, 2]}
    export_data(db, tmp_path / "out")
    import_data(tmp_path / "out", tmp_path / "again.fdb")
    for ids in (IdMap(db), IdMap(fdb.open(tmp_path / "again.fdb").snapshot())):
        assert (ids.to_rows(names[::2]).tolist(), ids.to_ids([0, 2]).tolist()) == ([0, 2], names[::2])
        with pytest.raises(fdb.NotFoundError, match="no node has the id"):
            ids.to_rows(names[1:2])
        with pytest.raises(fdb.NotFoundError, match="node 3 was erased"):
            ids.to_ids([0, 3])
