"""Imports, declared tables, times, passes, plans, tags and erasure in any order, against plain Python.

Every value is random, so a search of the store's files tells whether an erased user's data is anywhere.
"""

import itertools
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import SSD, files_of, seeds
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from scenarios import CAMPAIGN, assert_clean_after_gc

import featuredb as fdb
from featuredb.adapters.pyg import NeighborLoader
from featuredb.ingest import Edges, IdMap, Nodes, import_data

GRAPH = "user/pays/user"
YEAR = 365 * 86400 * 10**6


@dataclass
class User:
    id: object
    x: list
    label: int
    time: int
    emb: float | None = None
    is_erased: bool = False


@dataclass
class Payment:
    src: int
    dst: int
    time: int
    amount: float
    is_live: bool = True


class Shop(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.db = fdb.open(self.folder / "g.fdb", "a")
        self.users = []
        self.payments = []
        self.pairs = None
        self.files = []
        self.secrets = {}  # every value that a user ever had, by row
        self.copies = {}  # the tags and derived tables, with how many users there were
        self.is_undeclared = False
        self.numbers = itertools.count()

    def teardown(self):
        try:
            assert_clean_after_gc(self.db.path)
        finally:
            shutil.rmtree(self.folder)

    @property
    def live(self):
        return [row for row, user in enumerate(self.users) if not user.is_erased]

    def keep_secret(self, rows, *values):
        for row in rows:
            self.secrets.setdefault(row, []).extend(np.array(value).tobytes() for value in values)

    def moment(self):
        return int(self.rng.integers(50 * YEAR, 55 * YEAR))

    def table(self, columns):
        """With its columns in any order, and its dates in either unit."""
        frame = pd.DataFrame(columns)
        frame["time"] = frame["time"].to_numpy().astype("M8[us]").astype(self.rng.choice(["M8[us]", "M8[ns]"]))
        return frame[self.rng.permutation(frame.columns)] if self.db.tables() else frame

    @initialize(seed=seeds, kind=st.sampled_from(["text", "gaps", "rows"]))
    def start(self, seed, kind):
        self.rng = np.random.default_rng(seed)
        self.kind = kind
        self.import_a_day(new=4, changed=0, edges=6)

    @rule(new=st.integers(0, 2), changed=st.integers(1, 2), edges=st.integers(1, 4))
    def import_a_day(self, new, changed, edges):
        spell = {"text": lambda n: f"{n:03}-{self.rng.integers(2**60)}", "gaps": lambda n: 7 * n + 3, "rows": int}
        rows = [*self.rng.permutation(self.live)[:changed].astype(int), *range(len(self.users), len(self.users) + new)]
        self.users += [User(spell[self.kind](next(self.numbers)), [], 0, 0) for _ in range(new)]
        for row in rows:
            user = self.users[row]
            user.x = self.rng.random(2).tolist()
            user.label = int(self.rng.integers(3))
            user.time = self.moment()
            self.keep_secret([row], *user.x, user.time, *[user.id.encode()] if self.kind == "text" else ())
        users = [self.users[row] for row in rows]
        nodes = {"id": [u.id for u in users], "a": [u.x[0] for u in users], "b": [u.x[1] for u in users]}
        nodes |= {"label": [u.label for u in users], "time": [u.time for u in users]}
        paid = [Payment(*self.rng.choice(self.live, 2), self.moment(), self.rng.random()) for _ in range(edges)]
        for one in paid:
            self.keep_secret([one.src, one.dst], one.time, one.amount)
        links = {"src": [self.users[p.src].id for p in paid], "dst": [self.users[p.dst].id for p in paid]}
        links |= {"time": [p.time for p in paid], "amount": [p.amount for p in paid]}
        self.files.append(Edges(self.table(links), type=GRAPH.split("/"), keep_precision=True))
        sources = [Nodes(self.table(nodes), type="user", keep_precision=True), self.files[-1]]
        import_data(sources, self.db, append=bool(self.payments), change_past=True)
        self.payments += paid

    @rule()
    def run_a_job_again(self):
        import_data([self.files[self.rng.integers(len(self.files))]], self.db, append=True)

    @rule()
    def cancel_a_payment(self):
        e_id = [at for at, one in enumerate(self.payments) if one.is_live]
        if e_id:
            with self.db.write() as tx:
                gone = self.rng.choice(e_id)
                tx.remove_edges(GRAPH, [gone])
            self.payments[gone].is_live = False

    @rule()
    def put_embeddings(self):
        for row in self.live:
            self.users[row].emb = self.rng.random()
            self.keep_secret([row], self.users[row].emb)
        with self.db.write() as tx:
            tx.put("emb/v1", [user.emb or 0.0 for user in self.users], of="user")

    @precondition(lambda self: self.pairs is None)
    @rule()
    def put_pairs_without_a_word(self):
        self.pairs = self.rng.choice(self.live, (5, 2)).tolist()
        self.is_undeclared = True
        with self.db.write() as tx:
            tx.put("pairs", self.pairs)

    @rule(kind=st.sampled_from(["tag", "mean"]))
    def make_a_copy(self, kind):
        if kind == "tag":
            self.db.tag("tag", replace=True)
        else:
            self.db.propagate("user/x", "mean", graph=GRAPH, replace=True)
        self.copies[kind] = len(self.users)

    @rule(table=st.sampled_from(["user/x", "user/y", f"{GRAPH}/amount"]), has_payload=st.booleans())
    def make_a_plan(self, table, has_payload):
        ids = self.rng.integers(len(self.db[table]), size=3)
        batches = [fdb.Request(ids, {"x": self.db["user/x"][:]} if has_payload else {})] * 2
        self.db.create_plan(table[-1], batches, table, memory=0, disk="9x", replace=True, **SSD)

    @rule(action=st.sampled_from(["compact", "gc"]))
    def upkeep(self, action):
        getattr(self.db, action)()

    def try_to_erase(self, row, refusal=None, **options):
        if refusal:
            with pytest.raises(fdb.InvalidInputError, match=refusal):
                self.try_to_erase(row, **options)
            return
        with self.db.write() as tx:
            tx.erase_nodes([row], "user", **options)

    @precondition(lambda self: len(self.live) > 2)
    @rule()
    def erase(self):
        row = self.rng.choice(self.live)
        if self.is_undeclared:
            self.try_to_erase(row, "'pairs' belong to")
            with self.db.write() as tx:
                tx.declare("pairs", of="nothing", ids_of="user")
            self.is_undeclared = False
        if any(row < count for count in self.copies.values()):
            self.try_to_erase(row, "copies=")
        self.try_to_erase(row, copies="drop")
        self.copies = {kind: count for kind, count in self.copies.items() if row >= count and kind in self.kept()}
        self.users[row] = User(self.users[row].id, [0, 0], -1, 0, is_erased=True)
        for one in self.payments:
            one.is_live &= row not in (one.src, one.dst)
        self.pairs = self.pairs and [pair for pair in self.pairs if row not in pair]
        self.db.compact()
        self.db.gc()
        files = files_of(self.db.path)
        for secret in self.secrets[row]:
            assert [name for name, data in files.items() if secret in data] == [], secret

    def kept(self):
        return [*self.db.tags(), *self.db.tables()]

    @invariant()
    def the_store_matches(self):
        db = self.db
        users = self.users
        live = self.live
        assert db.schema.node_types == {"user": len(users)}
        assert db.schema.erased("user").tolist() == [row for row in range(len(users)) if row not in live]
        assert IdMap(db, "user").to_rows([users[row].id for row in live]).tolist() == live
        for name, values in {"x": "x", "y": "label", "time": "time"}.items():
            assert db[f"user/{name}"][:].tolist() == [getattr(user, values) for user in users]
        if "emb/v1" in db:
            assert db["emb/v1"][:].tolist() == [user.emb or 0 for user in users[: len(db["emb/v1"])]]
        assert self.pairs is None or db["pairs"][:].tolist() == self.pairs
        assert set(self.copies) <= set(self.kept())

    @invariant()
    def no_seed_sees_the_future_or_the_erased(self):
        now = self.moment()
        when = np.datetime64(now, "us").astype(self.rng.choice(["M8[us]", "M8[ns]"]))
        with NeighborLoader(self.db, [-1], "user", when, time_attr="time", batch_size=99) as loader:
            (batch,) = loader
        visible = [
            (at, one.src, one.dst, one.amount)
            for at, one in enumerate(self.payments)
            if one.is_live and max(one.time, self.users[one.src].time) <= now
        ]
        edges = batch["pays"]
        n_id = batch["user"].n_id
        assert n_id[: batch["user"].batch_size].tolist() == self.live
        assert (
            sorted(zip(edges.e_id.tolist(), *n_id[edges.edge_index].tolist(), edges.amount.tolist(), strict=True))
            == visible
        )


TestShop = Shop.TestCase
TestShop.settings = settings(max_examples=100 if CAMPAIGN else 8, stateful_step_count=15)
