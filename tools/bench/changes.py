"""Small commits: what they cost after many others, and what they cost a sampler."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from .measure import Meter, Row, add_ratio, drain, in_turn, summary
from .sampling import edges_of
from .workload import Workload

_ROWS = 10
_WIDTH = 128
_TABLE_ROWS = 100_000
_EDGE_SHARE = 0.001
_SAMPLES = 96
_TIMED_ONE_IN = 30


def _alternating(ours: Callable[[], Any], baseline: str, theirs: Callable[[], Any], count: int, repeats: int) -> Row:
    """A round is the mean of `count` calls, merges included. The ratio is of CPU time."""
    our_rounds = []
    their_rounds = []
    for _ in range(repeats):
        our_meter = Meter()
        their_meter = Meter()
        for _ in range(count):
            with our_meter.running():
                ours()
            with their_meter.running():
                theirs()
        our_rounds.append(our_meter.result(count))
        their_rounds.append(their_meter.result(count))
    return summary(our_rounds, {f"{baseline}'s CPU": their_rounds}, "cpu_seconds")


def _few(commits: int) -> int:
    """How many commits are timed."""
    return max(2, commits // _TIMED_ONE_IN)


def _change(db: featuredb.Database, kind: str, rng: np.random.Generator) -> None:
    rows = rng.random((_ROWS, _WIDTH), np.float32)
    with db.write() as tx:
        if kind == "append":
            tx.append("x", rows)
        else:
            tx.update("x", rng.integers(_TABLE_ROWS, size=_ROWS), rows)


def _descriptors(db: featuredb.Database) -> int:
    before = len(os.listdir("/proc/self/fd"))
    table = db["x"]
    table.gather([0])
    return len(os.listdir("/proc/self/fd")) - before


def piled_up(folder: Path, commits: int, repeats: int) -> list[Row]:
    rng = np.random.default_rng(0)
    early = _few(commits)
    rows = []
    for kind in ("append", "update"):
        old, young = [featuredb.open(folder / f"{kind} {age}.fdb", "a") for age in ("old", "young")]
        for db, count in ((old, commits), (young, early)):
            with db.write() as tx:
                tx.put("x", np.zeros((_TABLE_ROWS, _WIDTH), np.float32))
            for _ in range(count - early // 2):
                _change(db, kind, rng)
        ours, theirs = (functools.partial(_change, db, kind, rng) for db in (old, young))
        row = _alternating(ours, f"{kind} {early}", theirs, early, repeats)
        held = _descriptors(old)
        rows.append(row | {"case": f"{kind} {commits:,}", "contender": f"{held} descriptors", "descriptors": held})
    return rows


def among_tables(folder: Path, commits: int, repeats: int) -> Row:
    rng = np.random.default_rng(0)
    count = max(2, 2 * commits // 3)
    stores = [featuredb.open(folder / f"{size}.fdb", "a") for size in ("many", "few")]
    for db, tables in zip(stores, (count, 2), strict=True):
        with db.write() as tx:
            for name in ("x", *map(str, range(1, tables))):
                tx.put(name, np.zeros((1, _WIDTH), np.float32))
    ours, theirs = (functools.partial(_change, db, "append", rng) for db in stores)
    row = _alternating(ours, "2 tables", theirs, _few(commits), repeats)
    return row | {"case": f"a commit among {count:,} tables"}


def new_edges(workload: Workload, fanout: list[int], folder: Path, commits: int, repeats: int) -> list[Row]:
    """New edges join the ends of random old ones, so hubs get the most."""
    edges = edges_of(workload)
    nodes = featuredb.open(workload.store).graph().num_dst
    rng = np.random.default_rng(0)
    db = featuredb.open(folder / "edges.fdb", "a")
    commits = _few(commits)
    edges = edges[:, rng.permutation(edges.shape[1])]
    whole = Meter()
    first = Meter()
    later = Meter()
    with whole.running(), db.write() as tx:
        tx.put_graph("graph", edges, nodes)
    for number in range(commits):
        new = np.take_along_axis(edges, rng.integers(edges.shape[1], size=(2, int(_EDGE_SHARE * edges.shape[1]))), 1)
        with (later if number else first).running(), db.write() as tx:
            tx.add_edges("graph", new)
    rows = []
    base = whole.result()
    for name, result in (("the first", first.result()), (f"mean of {commits - 1} more", later.result(commits - 1))):
        row = summary([result], {"put_graph": [base]})
        add_ratio(row, "its bytes written", result["bytes_written"] / max(1, base["bytes_written"]))
        rows.append(row | {"case": f"add_edges of {_EDGE_SHARE:.1%}", "contender": name})
    changed = db.graph()
    levels = db.info()["graphs"]["graph"]["levels"]
    db.compact()

    def samples(graph: featuredb.Graph, seeds: np.ndarray = workload.seeds[:_SAMPLES]) -> Callable[[], None]:
        return lambda: drain(graph.sample_many(seeds, fanout, 0))

    (row,) = in_turn({f"sampling after {commits} of them": samples(changed)}, "compacted", samples(db.graph()), repeats)
    return [*rows, row | {"contender": f"{levels} levels"}]
