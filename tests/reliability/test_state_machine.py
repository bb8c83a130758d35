"""Tables, graphs, plans and tags against a dict of arrays. test_schema_machine.py goes on from here."""

import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from cases import SSD, assert_replays, assert_same, dtypes, random_rows, row_shapes, seeds
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from scenarios import CAMPAIGN, assert_clean_after_gc

import featuredb as fdb

names = st.sampled_from(["a", "b/x"])
backends = st.sampled_from(["auto", "pread", "mmap"])
edits = st.tuples(st.sampled_from(["put", "attach", "append", "append", "update", "update", "graph", "drop"]), names)
tags = st.sampled_from(["t", "u"])


class Abort(Exception):
    pass


class Store(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.db = fdb.open(self.folder / "g.fdb", "a")
        self.tables = {}
        self.graphs = {}
        self.plans = {}
        self.stale = set()
        self.held = []
        self.tags = {}
        self.edges = np.empty((2, 0), np.int64)  # those of the graph g, by id; a removed one is -1

    @initialize(seed=seeds)
    def start(self, seed):
        self.rng = np.random.default_rng(seed)
        self.write([("put", "a")], np.dtype("f4"), (100,), False)
        with self.db.write() as tx:
            tx.put_graph("g", self.edges, 9)

    @rule(added=st.integers(0, 30), removed=st.integers(0, 5))
    def change_edges(self, added, removed):
        new = self.rng.integers(0, 9, (2, added))
        edges = np.concatenate([self.edges, new], axis=1)
        gone = self.rng.permutation(np.flatnonzero(edges[0] >= 0))[:removed]
        with self.db.write() as tx:
            assert tx.add_edges("g", new).tolist() == list(range(self.edges.shape[1], edges.shape[1]))
            tx.remove_edges("g", gone)
        edges[:, gone] = -1
        self.edges = edges

    @rule(name=tags, drops=st.booleans())
    def tag(self, name, drops):
        if drops and self.tags.pop(name, None):
            return self.db.drop_tag(name)
        self.db.tag(name, replace=True)
        self.tags[name] = self.tables, self.edges

    def teardown(self):
        try:
            self.held.clear()
            assert_clean_after_gc(self.db.path)
        finally:
            shutil.rmtree(self.folder)

    def edit(self, tx, kind, name, tables, graphs, fresh_rows):
        old = tables.get(name)
        count = self.rng.integers(1, 40)
        if kind in ("append", "update") and old is not None:
            rows = random_rows(self.rng, count, old.shape[1:], old.dtype)
            ids = self.rng.integers(0, len(old), count)
            tables[name] = np.concatenate([old, rows]) if kind == "append" else old.copy()
            if kind == "append":
                return tx.append(name, rows)
            tables[name][ids] = rows
            return tx.update(name, ids, rows)
        if kind in ("append", "update") or (kind == "drop" and old is None and name not in graphs):
            with pytest.raises(KeyError):
                tx.drop(name) if kind == "drop" else tx.append(name, fresh_rows)
            return None
        tables.pop(name, None), graphs.pop(name, None)
        if kind == "drop":
            return tx.drop(name)
        if kind == "graph":
            graphs[name] = self.rng.integers(0, 9, (2, count))
            return tx.put_graph(name, graphs[name], 9)
        tables[name] = fresh_rows
        if kind == "put":
            return tx.put(name, fresh_rows)
        path = self.folder / f"{self.rng.integers(2**62)}.raw"
        path.write_bytes(b"seven b" + fresh_rows.tobytes())
        return tx.attach(name, path, dtype=fresh_rows.dtype, shape=fresh_rows.shape, offset=7)

    @rule(
        changes=st.lists(edits, min_size=1, max_size=3),
        dtype=dtypes,
        row_shape=row_shapes,
        aborts=st.sampled_from([0, 0, 1]),
    )
    def write(self, changes, dtype, row_shape, aborts):
        tables = dict(self.tables)
        graphs = dict(self.graphs)
        try:
            with self.db.write() as tx:
                for kind, name in changes:
                    rows = random_rows(self.rng, self.rng.integers(1, 90), row_shape, dtype)
                    self.edit(tx, kind, name, tables, graphs, rows)
                if aborts:
                    raise Abort
        except Abort:
            return
        self.tables = tables
        self.graphs = graphs
        self.stale |= {name for kind, name in changes if kind != "append"}

    @rule(name=names, disk=st.sampled_from([0, "1x", None]), memory=st.sampled_from([0, "50%"]))
    def create_plan(self, name, disk, memory):
        if name in self.tables:
            self.plans[name] = list(self.rng.integers(0, len(self.tables[name]), (6, 20)))
            self.db.create_plan(name, self.plans[name], name, disk=disk, memory=memory, replace=True, **SSD)
            self.stale.discard(name)

    @precondition(lambda self: self.plans)
    @rule(drops=st.sampled_from([0, 0, 1]))
    def refresh_or_drop_plan(self, drops):
        name = min(self.plans)
        if drops:
            self.db.drop_plan(name)
            del self.plans[name]
        elif name in self.tables and np.max(self.plans[name]) < len(self.tables[name]):
            self.db.refresh_plan(name)
            self.stale.discard(name)
        else:
            with pytest.raises((KeyError, IndexError)):
                self.db.refresh_plan(name)

    @rule(action=st.sampled_from(["compact", "gc", "reopen"]))
    def upkeep(self, action):
        if action == "reopen":
            self.db = pickle.loads(pickle.dumps(self.db))
        else:
            getattr(self.db, action)()
        for name, array in self.tables.items() if action == "compact" else ():
            assert_same(self.db[name].view(), array)

    @rule(io=backends)
    def hold_a_snapshot(self, io):
        self.held = [*self.held[-1:], (self.db.snapshot(), self.tables, self.edges, io)]

    @invariant()
    def everything_matches(self):
        db = self.db
        assert (db.tables(), db.graphs(), db.plans()) == (
            sorted(self.tables),
            sorted([*self.graphs, "g"]),
            sorted(self.plans),
        )
        tagged = [(db.snapshot(name), *held, "auto") for name, held in self.tags.items()]
        assert db.tags() == sorted(self.tags)
        for source, tables, edges, io in [(db, self.tables, self.edges, "auto"), *self.held, *tagged]:
            order = np.argsort(edges[1], kind="stable")[np.count_nonzero(edges[1] < 0) :]
            assert_same(source.graph("g", io).neighbors(range(9))[1:], [edges[0, order], order])
            for name, array in tables.items():
                table = source.table(name, io)
                ids = self.rng.integers(0, len(array), 50)
                assert_same(table[ids], array[ids])
                assert_same(table[1:], array[1:])
        for name, (src, dst) in self.graphs.items():
            assert db.graph(name).neighbors(range(9))[1].tolist() == src[np.argsort(dst, kind="stable")].tolist()
        for name, batches in self.plans.items():
            if name in self.stale:
                with pytest.raises(fdb.StalePlanError):
                    db.plan(name).epoch(0)
            else:
                assert_replays(db.plan(name), self.tables[name], batches)


TestStore = Store.TestCase
TestStore.settings = settings(max_examples=200 if CAMPAIGN else 20, stateful_step_count=20)
