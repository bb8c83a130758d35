"""Fresh batches: a bare stream, and a loader that samples too, beside PyG's own with everything in RAM."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from .measure import Meter, drain, keep_freed_memory
from .sampling import edges_of
from .workload import CLASSES, Workload

_HIDDEN = 64
_TRIAL_BATCHES = 24


@dataclass(frozen=True)
class _SizedBatches:
    """The workload's batches, with their number, as a loader would give it."""

    workload: Workload

    def __len__(self) -> int:
        return len(self.workload.offsets) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.workload.batches()


def _timed(begin: Callable[[], Iterable[Any]], use: Callable[[Any], Any]) -> dict[str, float]:
    """One whole epoch, with all that it takes to begin."""
    meter = Meter()
    waits = []
    with meter.running():
        asked = time.perf_counter()
        for batch in begin():
            waits.append(time.perf_counter() - asked)
            use(batch)
            asked = time.perf_counter()
    return meter.result() | {"first_batch_seconds": waits[0], "longest_wait_seconds": max(waits)}


def _opened(workload: Workload, options: dict[str, Any]) -> featuredb.Stream:
    return featuredb.open(workload.store).stream(_SizedBatches(workload), workload.table, hot=workload.hot, **options)


def memory_budget(workload: Workload, options: dict[str, Any]) -> int:
    with _opened(workload, options) as batches:
        return batches.explain()["memory_budget"]


def explain_loader(workload: Workload, fanout: list[int], options: dict[str, Any]) -> dict[str, Any]:
    from featuredb.adapters.pyg import NeighborLoader

    with NeighborLoader(workload.store, **_arguments(workload, fanout), **options) as loader:
        return dict(loader.explain())


def device_problem(device: str) -> str | None:
    import torch

    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        return str(error).splitlines()[0]
    return None


def stream(workload: Workload, options: dict[str, Any]) -> dict:
    """With the timed stream's own explanation: another may measure the device otherwise, and choose otherwise."""
    batches = functools.cache(lambda: _opened(workload, options))  # opened once, while the clock runs
    return _timed(batches, id) | {"stream": dict(batches().explain())}


def stock_sage(width: int, layers: int, hidden: int = _HIDDEN, device: str = "cpu") -> Callable[[Any], None]:
    """A training step. The model skips the nodes that a layer no longer needs, which leaves least time to
    hide reads in."""
    import torch
    from torch_geometric.nn import GraphSAGE

    model = GraphSAGE(width, hidden, layers, CLASSES).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        hops = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes}
        x = batch.x.reshape(len(batch.x), -1).float()
        scores = model(x, batch.edge_index, num_sampled_edges_per_hop=batch.num_sampled_edges, **hops)
        seeds = batch.n_id[: batch.batch_size]
        torch.nn.functional.cross_entropy(scores[: batch.batch_size], seeds % CLASSES).backward()
        optimizer.step()

    return step


def in_ram(workload: Workload, attrs: list[str], use: Callable[[Any], Any], **sampling: Any) -> Iterable[Any]:
    """PyG's loader, with worker processes if a trial finds them faster."""
    import torch
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader

    db = featuredb.open(workload.store)
    tables = {name: db.table(name, cache=0).gather(torch.arange(db.graph().num_dst)) for name in attrs}
    data = Data(edge_index=torch.from_numpy(edges_of(workload)), **tables)

    def trial_seconds(loader: Iterable[Any]) -> float:
        count = max(_TRIAL_BATCHES, 3 * cores)  # all workers deliver their first batches together
        ends = []
        for batch in itertools.islice(loader, count):
            use(batch)
            ends.append(time.perf_counter())
        return ends[-1] - ends[len(ends) // 3]

    def with_workers(count: int) -> NeighborLoader:
        context = "fork" if count else None
        return NeighborLoader(data, is_sorted=True, num_workers=count, multiprocessing_context=context, **sampling)

    cores = len(os.sched_getaffinity(0))
    counts = sorted({0, max(cores // 2, 1), cores})
    return min(map(with_workers, counts), key=trial_seconds)


def _arguments(workload: Workload, fanout: list[int]) -> dict[str, Any]:
    import torch

    seeds = workload.seeds
    sampling = {"num_neighbors": fanout, "input_nodes": torch.from_numpy(seeds).view(-1), "batch_size": seeds.shape[1]}
    return sampling | {"attrs": [name for name in ("x", "y") if name in featuredb.open(workload.store)]}


def loader(
    workload: Workload, fanout: list[int], options: dict | None, *, trains: bool = False, is_tuned: bool = False
) -> dict:
    """Ours under those `options`, or PyG's if there are none. Loading PyG's data into RAM is not timed."""
    from featuredb.adapters.pyg import NeighborLoader

    if is_tuned:
        keep_freed_memory()
    use: Any = stock_sage(workload.width, len(fanout)) if trains else id
    arguments = _arguments(workload, fanout)
    if options is not None:
        return _timed(lambda: NeighborLoader(workload.store, **arguments, **options), use)
    theirs = in_ram(workload, use=use, **arguments)
    return _timed(lambda: theirs, use) | {"workers": theirs.num_workers}  # type: ignore[attr-defined]


def later_epoch(workload: Workload, fanout: list[int], options: dict[str, Any], store: Path) -> dict:
    """Our loader's second epoch. The first also sets up, and reads ahead into the second."""
    from featuredb.adapters.pyg import NeighborLoader

    with NeighborLoader(store, **_arguments(workload, fanout), **options) as batches:
        first = _timed(lambda: batches, id)
        began = time.thread_time()
        second = _timed(lambda: batches, id)
        share = (time.thread_time() - began) / second["cpu_seconds"]
    return second | {"first_epoch_seconds": first["seconds"], "training_thread_share": share}


def learning(workload: Workload, fanout: list[int], options: dict[str, Any], learns: bool) -> dict:
    """A loader's second epoch. Unless it `learns`, it is told to keep the rows of highest degree."""
    from featuredb.adapters.pyg import NeighborLoader

    db = featuredb.open(workload.store)
    seeds = workload.seeds
    meter = Meter()
    hot = None if learns else {"x": np.argsort(-np.bincount(edges_of(workload)[0]), kind="stable")}
    options = options | {"batch_size": seeds.shape[1], "shuffle": True, "seed": 0, "attrs": ["x"], "hot": hot}
    with NeighborLoader(db, fanout, seeds.ravel(), **options) as loader:
        drain(loader)
        first = loader.stats
        with meter.running():
            drain(loader)
        both = loader.stats
    missed = 1 - (both.cache_hits - first.cache_hits) / (both.rows - first.rows)
    return meter.result() | {"missed_share": missed, "renewals": both.renewals}
