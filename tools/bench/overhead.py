"""What a loader's batch costs in Python: the training thread's CPU time, and the calls on all threads."""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from .measure import Meter, drain
from .sampling import edges_of
from .workload import Workload

_TYPES = ("user", "sale", "item")
_TYPED_COLUMNS = 32
_DEMANDS = 2000
_LINK_BATCHES = 128


def _calls(work: Callable[[], Any]) -> int:
    """Of Python's functions and of built-in ones, on this thread and on those that start meanwhile."""
    counter = itertools.count()

    def count(frame: Any, event: str, argument: Any) -> None:
        if event in ("call", "c_call"):
            next(counter)

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return next(counter)


def _measured(batches: Callable[[], Iterable[Any]], count: int) -> dict[str, float]:
    """One pass warms, the next is timed, and the third is counted. Seconds are for one batch."""
    drain(batches())
    meter = Meter()
    began = time.thread_time()
    with meter.running():
        drain(batches())
    thread_seconds = time.thread_time() - began
    calls = _calls(lambda: drain(batches()))
    return meter.result(count) | {"thread_seconds": thread_seconds / count, "calls": calls / count}


def write_typed(workload: Workload, store: Path) -> None:
    """The workload's graph with its nodes dealt into three types, of which sales link the others, and random times."""
    rng = np.random.default_rng(0)
    src, dst = edges_of(workload)
    count = featuredb.open(workload.store).graph().num_dst // len(_TYPES) + 1
    with featuredb.open(store, "a").write() as tx:
        for name in _TYPES:
            tx.put(f"{name}/x", rng.random((count, _TYPED_COLUMNS), np.float32))
            tx.put(f"{name}/time", rng.integers(1000, size=count))
        for source, destination in ((0, 1), (1, 0), (1, 2), (2, 1)):
            kept = (src % len(_TYPES) == source) & (dst % len(_TYPES) == destination)
            name = f"{_TYPES[source]}/to/{_TYPES[destination]}"
            tx.put_graph(name, np.stack([src[kept], dst[kept]]) // len(_TYPES), (count, count))
            tx.index_graph(name, time=f"{_TYPES[source]}/time")


def per_batch(workload: Workload, fanout: list[int], options: dict[str, Any], typed: Path | None = None) -> dict:
    from featuredb.adapters.pyg import NeighborLoader

    seeds = workload.seeds
    nodes: Any = ("sale", seeds.ravel() // len(_TYPES)) if typed else seeds.ravel()
    options = options | {"batch_size": seeds.shape[1], "shuffle": True, "time_attr": "time" if typed else None}
    with NeighborLoader(typed or workload.store, fanout, nodes, **options) as loader:
        return _measured(lambda: loader, len(loader))


def on_demand(workload: Workload, fanout: list[int]) -> dict:
    from featuredb.adapters.pyg import NeighborLoader

    loader = NeighborLoader(workload.store, fanout, io="mmap", time_attr=None)
    positions = np.random.default_rng(0).integers(len(loader.dataset), size=min(_DEMANDS, len(loader.dataset))).tolist()
    return _measured(lambda: (loader([position]) for position in positions), len(positions))


def links(workload: Workload, fanout: list[int], excludes: bool) -> dict:
    """The targets are stored edges, so hubs are among their ends. A batch has as many ends as another has seeds."""
    from featuredb.adapters.pyg import LinkNeighborLoader

    seeds = workload.seeds
    edges = edges_of(workload)
    size = max(1, seeds.shape[1] // 2)
    pairs = edges[:, np.random.default_rng(0).integers(edges.shape[1], size=size * min(len(seeds), _LINK_BATCHES))]
    options: dict[str, Any] = {"batch_size": size, "exclude_targets": excludes, "time_attr": None, "seed": 0}
    loader = LinkNeighborLoader(workload.store, fanout, pairs, io="mmap", **options)
    meter = Meter()
    drain(loader)
    with meter.running():
        drain(loader)
    return meter.result()
