"""What the naming rules decide, what can be declared, and that neither changes by itself."""

import json
import os
import pickle
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

import featuredb as fdb

EDGES = [[0, 1, 2], [1, 2, 3]]


def owners(db):
    return {name: table.of for name, table in db.schema.tables.items()}


def write(db, graphs=(), **tables):
    with db.write() as tx:
        for name, rows in tables.items():
            tx.put(name.replace("__", "/"), rows)
        for name, count in dict(graphs).items():
            tx.put_graph(name, EDGES, count)


def test_names_and_lengths_decide_once(db):
    lengths = {"x": 5, "y": 2, "emb": 5, "lagging": 4, "ts": 3, "graph__cost": 3, "graph__odd": 2, "emb__v1": 5}
    write(db, {"graph": 4}, train_idx=[0, 1, 2, 3, 4], **{name: np.zeros(n) for name, n in lengths.items()})
    expected = {
        **dict.fromkeys(["x", "y", "emb"], "nodes"),
        **dict.fromkeys(["ts", "graph/cost"], "graph"),
        **dict.fromkeys(["lagging", "graph/odd", "emb/v1"]),
        "train_idx": "nothing",
    }
    assert owners(db) == expected and db.schema.tables["train_idx"].ids_of == ("nodes",)
    assert (db.schema.node_types, db.schema.edge_types) == ({None: 5}, {None: "graph"})
    with db.write() as tx:  # now every length fits something else
        tx.add_edges("graph", [[0, 0], [1, 1]], 5)
        tx.append("ts", [0.0, 0.0])
        tx.append("lagging", [0.0])
        tx.append("x", [0.0])
    assert owners(fdb.open(db.path)) == expected and db.schema.node_types == {None: 6}


def test_a_length_that_fits_nodes_and_edges_decides_nothing(db):
    with db.write() as tx:
        tx.put_graph("graph", [[2, 1, 0], [1, 2, 0]])
        tx.put("ts", [5, 6, 7])
    with pytest.raises(fdb.InvalidInputError, match=r"tx.declare\('ts', of='graph'\).*of='nodes'"):
        db.graph().sample([1], [-1], time="ts", seed_time=5)
    for of, e_id in [("graph", [0]), ("nodes", [])]:
        with db.write() as tx:
            tx.declare("ts", of=of)
        assert db.graph().sample([1], [-1], time="ts", seed_time=5).e_id.tolist() == e_id


def test_a_table_may_come_before_its_owner(db):
    write(db, emb=np.zeros((4, 2)), graph__time=[1, 2, 3], user__emb=np.zeros(7))
    assert set(owners(db).values()) == {None} and db.schema.node_types == {}
    write(db, {"graph": 4, "user/buys/item": (7, 4)})
    assert owners(db) == {"emb": "nodes", "graph/time": "graph", "user/emb": "user"}


def test_types_keep_the_order_given(db):
    write(db, {"user/rates/movie": (6, 4), "movie/rev_rates/user": (4, 6)}, user__x=np.zeros(7), movie__x=np.zeros(4))
    write(db, {"actor/in/movie": (3, 4), "user/rates/movie": (6, 4), "buys": (6, 4)})
    db.tag("t")
    for schema in (db.schema, db.snapshot("t").schema, pickle.loads(pickle.dumps(db.snapshot())).schema):
        assert list(schema.node_types.items()) == [("user", 7), ("movie", 4), ("actor", 3)]
        assert list(schema.edge_types.values()) == ["user/rates/movie", "movie/rev_rates/user", "actor/in/movie"]
        assert schema.graphs["user/rates/movie"].reverse == "movie/rev_rates/user"
        assert schema.graphs["buys"].ends is None
    with db.write() as tx:
        tx.declare("buys", ends=("user", "movie"))
        tx.drop("actor/in/movie")
    assert db.schema.edge_types["user", "buys", "movie"] == "buys" and list(db.schema.node_types) == ["user", "movie"]
    assert str(db.schema).splitlines()[:2] == ["7 user nodes", "  user/x: features"]
    assert json.loads(json.dumps(db.info()))["schema"]["node_types"]["user"] == {"count": 7, "ids": "rows", "erased": 0}


def test_what_was_said_outlasts_a_put_and_not_a_drop(db):
    with db.write() as tx:
        tx.put("cost", [1.0, 2.0], of="graph")
        tx.put("emb/v1", np.zeros(3), of="nodes")
        tx.put("sizes", np.zeros(4), of="nothing")
        tx.put_graph("graph", EDGES)
    expected = {"cost": "graph", "emb/v1": "nodes", "sizes": "nothing"}
    write(db, cost=np.zeros(3), emb__v1=np.zeros(4), sizes=np.zeros(4))
    with db.write() as tx:
        tx.convert("emb/v1", "float16")
    assert owners(db) == expected
    with db.write() as tx:
        tx.drop("graph")
        tx.drop("sizes")
        tx.put("sizes", np.zeros(9))
    assert owners(db) == {"cost": None, "emb/v1": "nodes", "sizes": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tx: tx.put("emb", np.zeros(4), of="usr"), r"of='usr', which is no node type.*\['user', "),
        (lambda tx: tx.put("emb", np.zeros(5), of="user"), "5 rows, but there are 4 user nodes"),
        (lambda tx: tx.put("w", np.zeros(4), of="user/to/user"), "4 rows, but there are 3 edge ids"),
        (lambda tx: tx.put("emb", np.zeros(4), of=3), "of must name"),
        (lambda tx: tx.declare("pairs"), "needs one of"),
        (lambda tx: tx.declare("nope", of="user"), "no table 'nope'"),
        (lambda tx: tx.declare("pairs", ids_of="usr"), "no nodes of the type 'usr'"),
        (lambda tx: tx.declare("user/x", ids_of="user"), "float64, so its values are no node ids"),
        (lambda tx: tx.declare("user/boss", ids_of="user"), "add of='user' if it has one for each"),
        (lambda tx: tx.declare("user/boss", of="user", ids_of=("user", "user")), "two for a table of pairs"),
        (lambda tx: tx.declare("pairs", time=True), "one number a row"),
        (lambda tx: tx.declare("user/boss", time="days"), "not 'days'"),
        (lambda tx: tx.declare("user/to/user", ends="user"), "two node types"),
        (lambda tx: tx.declare("pairs", derived_from=["nope"]), "no table or graph 'nope'"),
    ],
)
def test_a_bad_declaration_names_its_cause_and_changes_nothing(db, change, message):
    write(db, {"user/to/user": 4}, user__x=np.zeros(4), user__boss=[0, 0, 1, 1], pairs=np.zeros((3, 2), int))
    before = db.info()
    with pytest.raises(fdb.Error, match=message), db.write() as tx:
        change(tx)
    assert db.info() == before


def test_a_derived_table_is_marked_once_its_sources_change(db):
    def outdated():
        return {name: table.outdated_by for name, table in db.schema.tables.items() if table.derived_from}

    write(db, {"graph": 4}, x=np.ones((4, 2)))
    db.propagate("x", out="x1")
    db.propagate("x1", out="x2")
    db.compact()
    assert outdated() == {"x1": (), "x2": ()} and db.schema.tables["x2"].derived_from == ("x1", "graph")
    with db.write() as tx:
        tx.update("x", [0], np.zeros((1, 2)))
    assert outdated() == {"x1": ("x",), "x2": ("x",)}
    db.propagate("x", out="x1", replace=True)
    assert outdated() == {"x1": (), "x2": ("x1",)}
    with db.write() as tx:
        tx.add_edges("graph", [[0], [0]])
        tx.put("x2", np.zeros((4, 2)))
    assert outdated() == {"x1": ("graph",)}


def test_a_view_is_checked_unless_told_not_to(db):
    write(db, x=np.zeros(5000))
    with open(db.info()["tables"]["x"]["file"], "r+b") as file:
        file.seek(8 * 4999)
        file.write(np.float64(7).tobytes())
    with pytest.raises(fdb.CorruptionError, match="page 9"):
        db["x"].view()
    assert db["x"].view(check=False)[4999] == 7


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o700, 0o600), (0o750, 0o640), (0o2770, 0o660)])
def test_new_files_take_the_folders_mode(tmp_path, folder_mode, file_mode):
    path = tmp_path / "g.fdb"
    path.mkdir()
    path.chmod(folder_mode)
    db = fdb.open(path, "a")
    write(db, {"graph": 4}, x=np.ones(4))
    db.create_plan("p", [[0, 1]], "x", bandwidth=1e9, iops=1e5)
    modes = {(entry.is_dir(), stat.S_IMODE(entry.stat().st_mode)) for entry in path.rglob("*")}
    assert modes == {(True, folder_mode), (False, file_mode)}


@pytest.mark.parametrize("is_writable", [True, False])
def test_gc_removes_a_temporary_folder_only_once_its_process_is_dead(db, is_writable):
    code = (
        "import featuredb, os, sys\n"
        f"os.access = lambda *_: {is_writable}\n"
        "with featuredb.open(sys.argv[1]).temporary_folder() as folder:\n"
        "    (folder / 'rows').write_bytes(b'secret'); print(folder, flush=True); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", code, db.path], stdin=-1, stdout=-1, text=True) as child:
        folder = child.stdout.readline().strip()
        assert folder.startswith(str(db.path)) == is_writable
        assert db.gc() == 0 and os.path.exists(f"{folder}/rows")
        child.send_signal(signal.SIGKILL)
    assert db.gc() == 6 and not os.path.exists(folder) and not os.path.exists(f"{folder}.lock")
