"""A GraphSAGE epoch, fed from a plan or from RAM.

A trace has ids but no edges, so each batch is wired at random in the shape of a three-hop sample. That costs the
model what real edges would. The wiring travels in the plan as its payload.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from .contenders import BUILD_MEMORY
from .measure import Meter, keep_freed_memory
from .workload import Workload

_HOPS = 3
_FANOUT = 10
_SEEDS = 128
_HIDDEN = 256
_CLASSES = 64
_WARM_UP_STEPS = 16
_STEPS = 192


def _wiring(number: int, nodes: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(number)
    sizes = np.geomspace(nodes, min(nodes, _SEEDS), _HOPS + 1).astype(int)
    pairs = enumerate(itertools.pairwise(sizes))
    wiring = {f"hop{hop}": rng.integers(0, below, (above, _FANOUT), np.int32) for hop, (below, above) in pairs}
    return wiring | {"y": rng.integers(0, _CLASSES, sizes[-1])}


def build(workload: Workload, store: Path, options: dict[str, Any]) -> None:
    batches = (ids for ids in workload.batches() if len(ids))
    requests = (featuredb.Request(ids, _wiring(number, len(ids))) for number, ids in enumerate(batches))
    featuredb.open(store, "a").create_plan("train", requests, "x", build_memory=BUILD_MEMORY, **options)


def train(workload: Workload, store: Path, from_plan: bool) -> dict:
    import torch
    from torch.nn import functional

    keep_freed_memory()
    plan = featuredb.open(store).plan("train")
    meter = Meter()
    widths = [int(np.prod(workload.info["shape"][1:])), *[_HIDDEN] * (_HOPS - 1), _CLASSES]
    layers = torch.nn.ModuleList(torch.nn.Linear(2 * narrow, wide) for narrow, wide in itertools.pairwise(widths))
    optimizer = torch.optim.Adam(layers.parameters())

    def fit(batches: Iterable[tuple[Any, dict]]) -> int:
        steps = 0
        for features, wiring in batches:
            hidden = features.flatten(1).float() if features.ndim > 1 else features[:, None].float()
            for hop, layer in enumerate(layers):
                mean = functional.embedding_bag(torch.from_numpy(wiring[f"hop{hop}"]), hidden, mode="mean")
                hidden = layer(torch.cat([hidden[: len(mean)], mean], 1))
                hidden = hidden.relu() if hop < _HOPS - 1 else hidden
            optimizer.zero_grad()
            functional.cross_entropy(hidden, torch.from_numpy(wiring["y"])).backward()
            optimizer.step()
            steps += 1
        return steps

    def planned(count: int) -> Iterator[featuredb.Batch]:
        return plan.epoch(0, shuffle=True, start=max(0, len(plan) - count), device="cpu")

    def from_disk(count: int) -> Iterator[tuple[Any, dict]]:
        for batch in planned(count):
            yield batch.features, batch.payload

    def from_ram(batches: list[tuple[Any, dict]]) -> Iterator[tuple[Any, dict]]:
        for ids, wiring in batches:
            yield torch.index_select(table, 0, ids, out=out[: len(ids)]), wiring

    if from_plan:
        warm_up = from_disk(_WARM_UP_STEPS)
        timed = from_disk(_STEPS)
    else:
        stored = featuredb.open(workload.store).table(workload.table, cache=0)
        table = stored.gather(torch.arange(len(stored)))
        held = [(torch.tensor(b.ids), {k: v.copy() for k, v in b.payload.items()}) for b in planned(_STEPS)]
        out = table.new_ones((max(len(ids) for ids, _ in held), *table.shape[1:]))
        warm_up = from_ram(held[-_WARM_UP_STEPS:])
        timed = from_ram(held)
    fit(warm_up)
    with meter.running():
        steps = fit(timed)
    return meter.result(steps / len(plan))
