"""featuredb's side of the cases on plans, gathers and writes."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from .baselines import request_counts, timed_batches
from .measure import Meter, drain
from .sampling import edges_of
from .workload import Workload

BUILD_MEMORY = "256MiB"
_LEAST_WINDOWS = 4  # that are timed
_WARMING_BATCHES = 8
_WHOLE_EPOCH_FACTOR = 20


def scratch_store(workload: Workload, path: Path) -> None:
    """A store for plans, with the table attached, so that the workload's own store is only read."""
    with featuredb.open(path, "a").write() as tx:
        workload.attach(tx)


def encode(workload: Workload, path: Path, codec: str) -> Workload:
    """The same batches, from a store with the table encoded, and the graph that ranks its rows."""
    db = featuredb.open(workload.store)
    with featuredb.open(path, "a").write() as tx:
        tx.put("x", db.table(workload.table, cache=0), codec)
        if "graph" in db.graphs():
            tx.put_graph("graph", edges_of(workload), db.graph().num_nodes)
    return Workload(workload.folder, path, "x")


def build(workload: Workload, store: Path, name: str, options: dict[str, Any]) -> dict:
    db = featuredb.open(store, "a")
    meter = Meter()
    if name in db.plans():
        db.drop_plan(name)
    with meter.running():
        db.create_plan(name, workload.batches(), "x", build_memory=BUILD_MEMORY, progress=False, **options)
    return meter.result()


def first_batch(plan: featuredb.Plan, seconds: float) -> int:
    """Where to start so that the rest takes about `seconds`, in whole windows."""
    share = min(1.0, seconds / max(plan.explain()["predicted_seconds"], 1e-9))
    return max(0, len(plan) - plan.window * max(_LEAST_WINDOWS, round(share * len(plan) / plan.window)))


def replay(workload: Workload, store: Path, name: str, seconds: float, number: int) -> dict:
    """Shuffled epoch `number`, once the hot rows are loaded and the buffers have been used.

    The first may take several times as long as the rest, so that the bytes are counted over a whole epoch.
    """
    plan = featuredb.open(store).plan(name)
    meter = Meter()
    drain(plan.epoch(0, start=max(0, len(plan) - max(_WARMING_BATCHES, plan.window))))
    is_whole = number == 0 and first_batch(plan, _WHOLE_EPOCH_FACTOR * seconds) == 0
    start = 0 if is_whole else first_batch(plan, seconds)
    before = plan.stats
    with meter.running():
        drain(plan.epoch(number, shuffle=True, start=start))
    share = max(plan.stats.rows - before.rows, 1) / int(workload.offsets[-1])
    return meter.result(share) | {"requests": (plan.stats.requests - before.requests) / share}


def gather(workload: Workload, store: Path, name: str, seconds: float, threads: int | None) -> dict:
    """From memory with that many `threads`, or from disk if None."""
    db = featuredb.open(store)
    meter = Meter()
    table = db.table(name, "mmap", threads=threads) if threads else db.table(name, cache=0)
    out = np.ones((np.diff(workload.offsets).max(), *table.shape[1:]), table.dtype)
    if threads:  # faults every page in, and checks it, after evicting the small pages that the memmap left
        for path in store.glob("data/*.seg"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for ids in np.array_split(np.arange(len(table)), -(-len(table) // len(out))):
            table.gather(ids, out[: len(ids)])
    table.gather(next(workload.batches()))

    def serve(ids: np.ndarray) -> None:
        with meter.running():
            table.gather(ids, out[: len(ids)])

    return timed_batches(workload, meter, seconds, serve)


def pack_by_batch(workload: Workload, memory_bytes: int, scratch: Path, seconds: float) -> dict:
    """The plain way to pack: gather each batch's cold rows from disk, and write them out. Finding the hot rows,
    and syncing, are not timed."""
    table = featuredb.open(workload.store).table(workload.table, cache=0)
    meter = Meter()
    cold = np.ones(len(table), bool)
    cold[np.argsort(-request_counts(workload))[: memory_bytes // workload.row_bytes]] = False
    with (scratch / "chunks").open("wb", buffering=0) as file:
        os.unlink(file.name)

        def serve(ids: np.ndarray) -> None:
            with meter.running():
                file.write(table[ids[cold[ids]]].reshape(-1).view(np.uint8).data)

        return timed_batches(workload, meter, seconds, serve)


def load(workload: Workload, store: Path) -> dict:
    """`put` from a memmap, into a new store."""
    table = workload.info
    meter = Meter()
    shutil.rmtree(store, ignore_errors=True)
    dtype = featuredb.open(workload.store)[workload.table].dtype
    rows = np.memmap(table["file"], dtype, "r", table["offset"], tuple(table["shape"]))
    with meter.running(), featuredb.open(store, "a").write() as tx:
        tx.put("x", rows)
    return meter.result()


def update(store: Path, count: int, rows: int) -> int:
    """Commits `count` updates of `rows` random rows. Returns the most bytes that one of them added to the store."""
    db = featuredb.open(store, "a")
    rng = np.random.default_rng(0)
    most = 0
    table = db["x"]
    for _ in range(count):
        before = sum(file.stat().st_size for file in store.rglob("*.*"))
        with db.write() as tx:
            tx.update("x", rng.integers(0, len(table), rows), np.ones((rows, *table.shape[1:]), table.dtype))
        most = max(most, sum(file.stat().st_size for file in store.rglob("*.*")) - before)
    return most
