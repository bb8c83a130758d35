"""A small store with one of everything, the changes that the fault tests interrupt, and what it should hold."""

import os

import numpy as np
from cases import SSD, random_rows, skewed_batches

import featuredb as fdb

CAMPAIGN = os.environ.get("FEATUREDB_CAMPAIGN") == "1"

_rng = np.random.default_rng(0)
X, MORE = random_rows(_rng, 400), random_rows(_rng, 30)
EDGES = _rng.integers(0, 600, (2, 1500))
BATCHES = skewed_batches(_rng, 400, 12, 120)


def requests(batches=BATCHES):
    return [fdb.Request(ids, {"label": np.repeat(ids, 2)}) for ids in batches]


def build(path):
    db = fdb.open(path, "a")
    with db.write() as tx:
        tx.put("y", np.arange(3))
        tx.put("z", np.arange(4))
    db.tag("first")
    with db.write() as tx:  # which leaves the first y to the tag
        tx.put("z", np.arange(5))
        tx.put("x", X[:300])
        tx.append("x", X[300:])
        tx.update("x", np.arange(0, 60, 2), MORE)
        tx.put("y", np.arange(2000))
        tx.put_graph("graph", EDGES[:, :1400], 600)
        tx.add_edges("graph", EDGES[:, 1400:])
        tx.remove_edges("graph", [3, 1450])
    db.create_plan("p", requests(), "x", disk="0.5x", window=2, **SSD)
    with db.write() as tx:  # which leaves the second z for gc
        tx.drop("z")
    return db


def commit(db):
    with db.write() as tx:
        tx.append("x", MORE)
        tx.update("y", [5], [-5])
        tx.attach("outside", db.path.parent / "outside.npy")
        tx.drop("graph")
        tx.put_graph("other", EDGES[:, :50])


def change_edges(db):
    with db.write() as tx:
        tx.add_edges("graph", EDGES[:, :20], num_nodes=610)
        tx.remove_edges("graph", [5])


def erase(db):
    with db.write() as tx:
        tx.erase_nodes(BATCHES[0][:2], copies="keep")


CHANGES = {
    "commit": commit,
    "edges": change_edges,
    "erase": erase,
    "tag": lambda db: db.tag("second"),
    "drop_tag": lambda db: db.drop_tag("first"),
    "create_plan": lambda db: db.create_plan("p", requests(BATCHES[:5]), "x", replace=True, disk="1x", window=1, **SSD),
    "refresh_plan": lambda db: db.refresh_plan("p", disk=None),
    "drop_plan": lambda db: db.drop_plan("p"),
    "compact": lambda db: db.compact(),
    "gc": lambda db: db.gc(),
}


def replayed(plan, **options):
    return [(b.ids.tobytes(), b.features.tobytes(), b.payload["label"].tobytes()) for b in plan.epoch(0, **options)]


def edges_of(graph):
    return [part.tobytes() for part in graph.neighbors(np.arange(graph.num_dst))]


def contents(db):
    return {
        "version": db.version,
        "tables": {name: db[name][:].tobytes() for name in db.tables()},
        "graphs": {name: edges_of(db.graph(name)) for name in db.graphs()},
        "plans": {name: replayed(db.plan(name)) for name in db.plans()},
        "tags": {name: db.snapshot(name)["y"][:].tobytes() for name in db.tags()},
    }


def assert_clean_after_gc(path):
    """gc leaves the files of the newest commit, all sound, and nothing else."""
    db = fdb.open(path, "a")
    db.gc()
    assert db.verify() == []
    assert sorted(os.listdir(path)) == ["FORMAT", "catalog.mdb", f"commit-{db.version}", "data"]
    needed = {f"{blob_id:016x}" for blob_id in db._state.blob_ids()}
    assert {file.stem for file in (path / "data").iterdir()} == needed
