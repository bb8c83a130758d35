"""Rerun the paper's comparison. Each finished run is a line of `runs.jsonl`, so that work is never done twice."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import count, islice, product
from pathlib import Path
from typing import Any

import numpy as np

import featuredb as fdb

from .config import MODELS, Config
from .feeds import gathered
from .paper import DEPTHS
from .ranks import Ranks, open_device
from .records import Log
from .report import render
from .training import Trainer, opened, private_torch_state, train

_TIMED_ROUNDS, _ROUND_STEPS = 6, 4
_KEPT = ("test_micro_f1", "val_micro_f1", "constant_micro_f1", "epochs", "best_epoch", "max_layer_nodes", "edges_kept")


def reproduce(
    stores: Mapping[str, fdb.Database | str | Path],
    out: str | Path,
    *,
    models: Sequence[str] = tuple(MODELS),
    depths: Sequence[int] = DEPTHS,
    seeds: Sequence[int] = (0, 1, 2),
    only: str | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> str:
    """Run the paper's Tables 2, 3 and 4, and return them as Markdown, ours beside the paper's.

    `stores` maps a dataset's name to its store; "pubmed", "ppi" and "reddit" have figures in the paper.
    The folder `out` gets the runs, `tables.md` and `depth.png`. Calling again continues where work stopped.
    `only` is "scores" (Tables 2 and 4), "speed" (Table 3) or "report" (run nothing). There is a run for each of
    `models`, `depths` and `seeds`. `progress` and `settings` go to `train`.

    Raises:
        InvalidInputError: a setting is one that this sets itself, or differs from that of the runs in `out`.

    Example:
        print(gnn.reproduce({"mine": "p.fdb"}, "out", models=["mlp"], depths=[2], seeds=[0], only="scores", epochs=1))
    """
    if only not in (None, "scores", "speed", "report"):
        raise fdb.InvalidInputError(f"only must be scores, speed or report, not {only!r}")
    if fixed := settings.keys() & {"model", "layers", "seed", "task"}:
        raise fdb.InvalidInputError(f"reproduce sets {min(fixed)!r} itself")
    sampling = Config.of(**settings).settled(settings).sampling
    settings = {**({"keep_plan": False} if sampling == "offline" else {}), **settings, "sampling": sampling}
    for model, layers, seed in product(models, depths, seeds):
        Config.of(model=model, layers=layers, seed=seed, **settings)  # a mistake should not cost hours
    if only != "report":
        for store in stores.values():
            with opened(store):
                pass

    folder = Path(out)
    log = Log(folder, stores, Config.of(**settings), ("model", "layers"))

    if only in (None, "scores"):
        # Seed by seed, so that a run cut short leaves every cell with some result.
        for seed, (name, store), layers, model in product(seeds, stores.items(), depths, models):
            cell = {"dataset": name, "model": model, "layers": layers, "seed": seed}
            if cell in log:
                continue
            checkpoint = folder / f"{hashlib.sha256(repr(cell).encode()).hexdigest()[:10]}.pt"
            run = {**settings, "model": model, "layers": layers, "seed": seed}
            if Config.of(**run).sampler_name == "adaptive":
                run = {name: value for name, value in run.items() if name != "keep_plan"} | {"sampling": "online"}
            summary = train(store, checkpoint=checkpoint, resume=True, progress=progress, **run).summary()
            log.add(cell | {key: summary[key] for key in _KEPT})
            checkpoint.unlink()
    if only in (None, "speed"):
        for (name, store), layers in product(stores.items(), depths):
            shared: dict[str, object] = {"layers": layers, "seed": None}
            cells = {m: {"dataset": name, "model": m, **shared} for m in ("gcn", *models)}
            if not all(cell in log for cell in cells.values()):
                configs = [Config.of(model=model, layers=layers, **settings) for model in cells]
                for cell, timing in zip(cells.values(), _time_steps(store, configs), strict=True):
                    log.add({**cell, **timing})
    return render(log.runs, list(stores), folder)


def _time_steps(db: fdb.Database | str | Path, configs: Sequence[Config]) -> list[dict[str, float]]:
    """Each model's median seconds for an online training step, reading included, and for its sampling alone.

    The models take turns, so that a drift in the machine's speed cancels in their ratios.
    The first round and each turn's first step only warm up.
    """
    ranks = Ranks(open_device(configs[0].device))
    with opened(db) as store, private_torch_state(ranks.device), ExitStack() as stack:
        trainers = [stack.enter_context(closing(Trainer(store, config, ranks))) for config in configs]
        runs = [_timed_steps(trainer) for trainer in trainers]
        rounds = [[list(islice(run, _ROUND_STEPS)) for run in runs] for _ in range(_TIMED_ROUNDS)]
    medians = np.median(np.array(rounds)[1:, :, 1:], axis=(0, 2)).round(6).tolist()
    return [{"step_seconds": step, "sampling_seconds": sampling} for step, sampling in medians]


def _timed_steps(trainer: Trainer) -> Iterator[tuple[float, float]]:
    for epoch in count():
        requests = trainer.draws.requests(epoch)
        for _ in trainer.draws.numbers(epoch):
            start = time.perf_counter()
            request = next(requests)
            sampled = time.perf_counter()
            trainer.step(next(gathered(trainer.x, [request])), epoch)
            yield time.perf_counter() - start, sampled - start
