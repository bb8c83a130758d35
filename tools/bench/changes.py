"""Small commits: what they cost after many others, and what they cost a sampler."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from .measure import Meter, Row, drain, in_turn
from .sampling import edges_of
from .workload import Workload

_ROWS, _WIDTH, _TABLE_ROWS = 10, 128, 100_000
_EDGE_SHARE = 0.001
_SAMPLES = 96


def _alternating(case: str, ours: Callable[[], Any], baseline: str, theirs: Callable[[], Any], count: int) -> Row:
    """The mean of `count` calls, merges included. The ratio is of CPU time."""
    meters = Meter(), Meter()
    for _ in range(count):
        for meter, work in zip(meters, (ours, theirs), strict=True):
            with meter.running():
                work()
    own, other = (meter.result(count) for meter in meters)
    return {"case": case, **own, "ratios": {f"{baseline}'s CPU": own["cpu_seconds"] / other["cpu_seconds"]}}


def _change(db: featuredb.Database, kind: str, rng: np.random.Generator) -> None:
    rows = rng.random((_ROWS, _WIDTH), np.float32)
    with db.write() as tx:
        tx.append("x", rows) if kind == "append" else tx.update("x", rng.integers(_TABLE_ROWS, size=_ROWS), rows)


def _descriptors(db: featuredb.Database) -> int:
    before, table = len(os.listdir("/proc/self/fd")), db["x"]
    table.gather([0])
    return len(os.listdir("/proc/self/fd")) - before


def piled_up(folder: Path, commits: int) -> list[Row]:
    rng, early, rows = np.random.default_rng(0), max(2, commits // 30), []
    for kind in ("append", "update"):
        old, young = stores = [featuredb.open(folder / f"{kind} {age}.fdb", "a") for age in ("old", "young")]
        for db, count in zip(stores, (commits, early), strict=True):
            with db.write() as tx:
                tx.put("x", np.zeros((_TABLE_ROWS, _WIDTH), np.float32))
            for _ in range(count - early // 2):
                _change(db, kind, rng)
        ours, theirs = (functools.partial(_change, db, kind, rng) for db in (old, young))
        rows.append(_alternating(f"{kind} {commits:,}", ours, f"{kind} {early}", theirs, early))
        rows[-1] |= {"contender": f"{(held := _descriptors(old))} descriptors", "descriptors": held}
    return rows


def among_tables(folder: Path, commits: int) -> Row:
    rng, count = np.random.default_rng(0), max(2, 2 * commits // 3)
    stores = [featuredb.open(folder / f"{size}.fdb", "a") for size in ("many", "few")]
    for db, tables in zip(stores, (count, 2), strict=True):
        with db.write() as tx:
            for name in ("x", *map(str, range(1, tables))):
                tx.put(name, np.zeros((1, _WIDTH), np.float32))
    ours, theirs = (functools.partial(_change, db, "append", rng) for db in stores)
    return _alternating(f"a commit among {count:,} tables", ours, "2 tables", theirs, max(2, commits // 30))


def new_edges(workload: Workload, fanout: list[int], folder: Path, commits: int, repeats: int) -> list[Row]:
    """New edges join the ends of random old ones, so hubs get the most."""
    assert workload.seeds is not None
    edges, nodes = edges_of(workload), featuredb.open(workload.store).graph().num_dst
    rng, db, commits = np.random.default_rng(0), featuredb.open(folder / "edges.fdb", "a"), max(2, commits // 30)
    edges, whole, first, every = edges[:, rng.permutation(edges.shape[1])], Meter(), Meter(), Meter()
    with whole.running(), db.write() as tx:
        tx.put_graph("graph", edges, nodes)
    for number in range(commits):
        new = np.take_along_axis(edges, rng.integers(edges.shape[1], size=(2, int(_EDGE_SHARE * edges.shape[1]))), 1)
        with (every if number else first).running(), db.write() as tx:
            tx.add_edges("graph", new)
    rows, base = [], whole.result()
    for name, own in (("the first", first.result()), (f"mean of {commits - 1} more", every.result(commits - 1))):
        ratios = {"put_graph": own["seconds"] / base["seconds"]}
        ratios["its bytes written"] = own["bytes_written"] / max(1, base["bytes_written"])
        rows.append({"case": f"add_edges of {_EDGE_SHARE:.1%}", "contender": name, **own, "ratios": ratios})
    changed, levels = db.graph(), db.info()["graphs"]["graph"]["levels"]
    db.compact()

    def samples(graph: featuredb.Graph, seeds: np.ndarray = workload.seeds[:_SAMPLES]) -> Callable[[], None]:
        return lambda: drain(graph.sample_many(seeds, fanout, 0))

    (row,) = in_turn({f"sampling after {commits} of them": samples(changed)}, "compacted", samples(db.graph()), repeats)
    return [*rows, row | {"contender": f"{levels} levels"}]
