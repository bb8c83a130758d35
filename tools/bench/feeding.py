"""How busy each loader keeps a model on a device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from featuredb.adapters.pyg import NeighborLoader

from .measure import Meter, drain, keep_freed_memory
from .streams import in_ram, stock_sage
from .workload import Workload

_HIDDEN = 256
_BATCH_SIZE = 1024
_HELD_BATCHES = 8  # on the device, for the model alone


def _sampling(workload: Workload, fanout: list[int]) -> dict[str, Any]:
    seeds = torch.from_numpy(workload.seeds).view(-1)
    return {"num_neighbors": fanout, "input_nodes": seeds, "batch_size": _BATCH_SIZE, "shuffle": True}


def _step(workload: Workload, fanout: list[int], device: str) -> Callable[[Any], None]:
    keep_freed_memory()
    return stock_sage(workload.width, len(fanout), _HIDDEN, device)


def _second_epoch(epoch: Callable[[], Iterable[Any]], step: Callable[[Any], None], device: str) -> dict:
    """The first sets the loader up, and warms the device."""
    for meter in (Meter(), Meter()):
        with meter.running():
            drain(map(step, epoch()))
            torch.empty(1, device=device).cpu()  # waits for all that is queued
    return meter.result()


def alone(workload: Workload, fanout: list[int], device: str, store: Path, last_hop: str | None) -> dict:
    """As many steps as an epoch has, on a few whole batches that are on the device already."""
    sampling = _sampling(workload, fanout)
    with NeighborLoader(store, attrs=["x"], last_hop=last_hop, device=device, **sampling) as loader:
        held = list(itertools.islice(loader, _HELD_BATCHES))
    held = [batch for batch in held if batch.batch_size == held[0].batch_size]
    steps = len(sampling["input_nodes"]) / held[0].batch_size
    whole_steps = max(1, round(steps))
    result = _second_epoch(
        lambda: itertools.islice(itertools.cycle(held), whole_steps), _step(workload, fanout, device), device
    )
    return result | {"seconds": result["seconds"] * steps / whole_steps}


def fed(workload: Workload, fanout: list[int], device: str, store: Path, options: dict[str, Any]) -> dict:
    with NeighborLoader(store, attrs=["x"], device=device, **_sampling(workload, fanout), **options) as loader:
        return _second_epoch(lambda: loader, _step(workload, fanout, device), device)


def fed_by_pyg(workload: Workload, fanout: list[int], device: str) -> dict:
    train = _step(workload, fanout, device)

    def step(batch: Any) -> None:
        train(batch.to(device, non_blocking=True))

    pins = torch.device(device).type == "cuda"
    loader: Any = in_ram(workload, ["x"], step, pin_memory=pins, **_sampling(workload, fanout))
    return _second_epoch(lambda: loader, step, device) | {"workers": loader.num_workers}
