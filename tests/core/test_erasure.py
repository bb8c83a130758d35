"""erase_nodes, judged by searching every file of the store for the bytes."""

import numpy as np
import pytest
from cases import SSD, assert_replays, assert_same, files_of

import featuredb as fdb
from featuredb.ingest import IdMap, export_data, import_data

pytestmark = pytest.mark.filterwarnings("error")


def found_in(db, secrets):
    files = files_of(db.path).values()
    return [secret for secret in secrets if any(secret in data for data in files)]


def test_their_bytes_are_in_no_file(db, rng):
    x, edges, times = rng.random((200, 8)), rng.integers(0, 200, (2, 3000)), rng.integers(1 << 60, size=3000)
    gone, older = [7, 150], rng.random((2, 8))
    theirs = np.isin(edges, gone).any(axis=0)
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
        tx.remove_edges("graph", np.flatnonzero(theirs)[:3])
    others, options = [np.arange(20, 90)] * 3, {"disk": "3x", "memory": 0, **SSD}
    db.create_plan("nodes", [np.arange(100)] * 3, "x", **options)
    db.create_plan("edges", [np.flatnonzero(theirs)], "graph/time", depends_on=[], **options)
    db.create_plan("others", others, "x", **options)
    secrets = [row.tobytes() for row in (*x[gone], *older, *times[theirs])]
    assert found_in(db, secrets) == secrets

    with db.write() as tx:
        done = tx.erase_nodes([*gone, 7])
    count = int(theirs.sum())
    assert done == fdb.Erasure({"x": 2, "graph/time": count}, {"graph": count - 3}, ["train_idx"], ["edges", "nodes"])
    x[gone], times[theirs] = 0, 0
    for _ in range(2):
        assert_same(db["x"][:], x), assert_same(db["graph/time"][:], times)
        assert_same(db["train_idx"][:], np.delete(np.arange(0, 200, 7, dtype=np.int32), 1))
        assert_same(np.sort(db.graph().neighbors(np.arange(200))[2]), np.flatnonzero(~theirs))
        assert_replays(db.plan("others"), x, others)
        assert db.info()["graphs"]["graph"]["index"]["current"]
        db.compact(), db.gc()
    pairs = np.stack([edges[0], np.arange(3000)], axis=1).astype(np.uint32)[theirs & (edges[0] > 50)][5:]
    assert found_in(db, secrets + [pair.tobytes() for pair in pairs if pair[1] > 200 and pair[0] == 150]) == []
    assert db.verify() == []


def test_plans_that_were_made_from_older_data_go_too(db, rng):
    with db.write() as tx:
        tx.put("x", x := rng.random((900, 4)))
        tx.put_graph("graph", [[800, 1], [0, 2]], 900)
        tx.put("graph/weight", x[:2])
    db.create_plan("rows", [[800]], "x", **SSD), db.create_plan("edges", [[0]], "graph/weight", **SSD)
    with db.write() as tx:
        tx.put("x", x[:700])
        tx.put_graph("graph", [[1, 800], [2, 0]], 900)
        assert tx.erase_nodes([800]).plans == ["edges", "rows"]


def test_a_later_tag_holds_nothing_of_them(db, rng):
    with db.write() as tx:
        tx.put("x", x := rng.random((5, 4)))
        tx.erase_nodes([1])
    db.tag("after")
    db.gc()
    assert found_in(db, [x[1].tobytes(), x[2].tobytes()]) == [x[2].tobytes()]


def test_it_says_what_it_could_not_reach_and_what_it_guessed(db, tmp_path):
    np.save(tmp_path / "x.npy", x := np.arange(1.0, 11))
    with db.write() as tx:
        tx.attach("x", tmp_path / "x.npy")
        tx.put("emb", x[:8]), tx.put("class_weight", x[:3])
        tx.put_graph("graph", [[0, 1], [1, 2]], 10), tx.put("graph/weight", x[:2]), tx.remove_edges("graph", [0])
        tx.put_graph("buys", [[1], [1]], (10, 4))
    db.compact()
    db.tag("week51")
    with pytest.warns(UserWarning) as warned, db.write() as tx:
        done = tx.erase_nodes([1])
    assert [str(warning.message) for warning in warned] == [f"erase_nodes: {n}" for n in done.guesses + done.unreached]
    for note, words in zip(done.unreached, ["'class_weight'", "x.npy", "'buys'", "compacted", "week51"], strict=True):
        assert words in note
    assert "'emb' has 8 rows for 10 nodes" in done.guesses[0]
    assert [db[name][1] for name in ("x", "emb", "class_weight")] == [0, 0, 2] and np.load(tmp_path / "x.npy")[1] == 2
    assert db.snapshot("week51")["x"][1] == 2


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
    "names", [["adalbert", "bartholomew", "cassiopeia", "desdemona"], [0, 987654321012, 2**40, 2**41]]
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
    assert found_in(db, [n.encode() if isinstance(n, str) else n.to_bytes(8, "little") for n in names[1:2]]) == []
    export_data(db, tmp_path / "out")
    import_data(tmp_path / "out", tmp_path / "again.fdb")
    for ids in (IdMap(db), IdMap(fdb.open(tmp_path / "again.fdb").snapshot())):
        assert (ids.to_rows(names[::2]).tolist(), ids.to_ids([0, 2]).tolist()) == ([0, 2], names[::2])
        with pytest.raises(fdb.NotFoundError, match="no node has the id"):
            ids.to_rows(names[1:2])
        with pytest.raises(fdb.NotFoundError, match="node 3 was erased"):
            ids.to_ids([0, 3])
