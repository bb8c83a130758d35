"""Many runs of `train` that answer one question, in a folder that keeps them, so that work is never done twice."""

from __future__ import annotations

import hashlib
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import count, islice, product
from pathlib import Path
from typing import Any

import numpy as np

import featuredb as fdb

from .checkpoints import LATER_SETTINGS
from .config import BUDGETS, LAYER_WISE, MODELS, Config, named_settings
from .features import opened
from .feeds import gathered
from .paper import DEPTHS
from .ranks import Ranks, open_device, private_torch_state
from .report import matching, paper_tables, sampler_table
from .trainer import Trainer
from .training import train

SET_BY = {
    "reproduce": ("model", "layers", "seed", "task"),
    "compare": ("sampler", "samples", "seed", "task", "patience", "sampling"),
}
"""The settings that each study sets itself."""
_UNPINNED = ("device", "keep_plan", "checkpoint_steps", *BUDGETS)
_SCORES = ("test_micro_f1", "val_micro_f1", "constant_micro_f1")
_KEPT = (*_SCORES, "epochs", "best_epoch", "max_layer_nodes", "edges_kept", "seeds_cut_off")
_TIMED_ROUNDS = 6
_ROUND_STEPS = 4


def _config(**settings: Any) -> Config:
    return Config(**named_settings(**settings))


class _Study:
    """A run for each store, seed and choice of settings. Each finished one is a line of `runs.jsonl`, and a last line
    that a kill cut short is dropped."""

    def __init__(
        self, name: str, out: str | Path, stores: Mapping, settings: dict, choices: list[dict], seeds: Sequence[int]
    ) -> None:
        for setting in SET_BY[name]:
            if setting in settings:
                raise fdb.InvalidInputError(f"{name} sets {setting!r} itself")
        for choice, seed in product(choices, seeds):
            _config(**settings | choice, seed=seed)  # a mistake should not cost hours
        self.folder = Path(out)
        self._stores = stores
        self._cells = [
            {"dataset": dataset, **choice, "seed": seed} for seed, dataset, choice in product(seeds, stores, choices)
        ]
        """Seed by seed, so that a study cut short leaves every cell of its tables with some result."""
        self.folder.mkdir(parents=True, exist_ok=True)
        shared = asdict(_config(**settings))
        self._pin({key: value for key, value in shared.items() if key not in (*_UNPINNED, *SET_BY[name])})
        self._path = self.folder / "runs.jsonl"
        with self._path.open("a+b") as file:
            file.seek(0)
            *lines, cut_short = file.read().split(b"\n")
            file.truncate(file.tell() - len(cut_short))
        try:
            self.runs: list[dict[str, Any]] = [json.loads(line) for line in lines]
        except ValueError as error:
            raise fdb.InvalidInputError(f"{self._path} has a line that is not JSON: {error}") from error

    def _pin(self, settings: dict[str, Any]) -> None:
        """Records each dataset's settings, and refuses to mix runs with other ones into its tables."""
        path = self.folder / "settings.json"
        pinned = json.loads(path.read_text()) if path.exists() else {}
        for dataset in self._stores:
            earlier = asdict(Config(**LATER_SETTINGS | pinned.setdefault(dataset, settings)))
            for name, value in settings.items():
                if value != earlier[name]:
                    raise fdb.InvalidInputError(
                        f"{self.folder} holds runs of {dataset} with {name}={earlier[name]!r}, not {value!r}; "
                        "repeat those settings, or choose another folder"
                    )
        path.write_text(json.dumps(pinned, indent=1) + "\n")

    def add(self, run: dict[str, Any]) -> None:
        self.runs.append(run)
        with self._path.open("a") as file:
            print(json.dumps(run), file=file)
        print(json.dumps(run), file=sys.stderr, flush=True)

    def score(self, settings: dict[str, Any], progress: bool | None) -> None:
        """Trains for each cell that has no run yet, from its last checkpoint."""
        for store in self._stores.values():
            opened(store)  # as a mistyped path should not cost hours either
        for cell in self._cells:
            if matching(self.runs, **cell):
                continue
            checkpoint = self.folder / f"{hashlib.sha256(repr(cell).encode()).hexdigest()[:10]}.pt"
            run = settings | cell
            store = self._stores[run.pop("dataset")]
            if _config(**run).sampler_name == "adaptive":
                run = {name: value for name, value in run.items() if name != "keep_plan"} | {"sampling": "online"}
            summary = train(store, checkpoint=checkpoint, resume=True, progress=progress, **run).summary()
            self.add(cell | {key: summary[key] for key in _KEPT})
            checkpoint.unlink()


def compare(
    stores: Mapping[str, fdb.Database | str | Path],
    out: str | Path,
    *,
    sizes: Sequence[int] = (25, 100),
    seeds: Sequence[int] = (0, 1, 2),
    progress: bool | None = None,
    **settings: Any,
) -> str:
    """Train with each layer-wise sampler at each of `sizes` samples a layer, and return a Markdown table of scores.

    For one seed, all get the same aggregator, first weights, batches and steps; none stops early. An MLP is a control.
    The folder `out` gets the runs and `tables.md`; calling again continues. `stores` maps a dataset's name to its
    store. Each run is repeated for each of `seeds`. `progress` and `settings` go to `train`.

    Raises:
        InvalidInputError: a setting is one that this sets itself, or differs from that of the runs in `out`.

    Example:
        print(gnn.compare({"mine": "p.fdb"}, "samplers", sizes=[32], seeds=[0], epochs=1))
    """
    choices = [{"sampler": name, "samples": size} for size, name in product(sizes, LAYER_WISE)]
    study = _Study("compare", out, stores, settings, [*choices, {"sampler": "none", "aggregator": "none"}], seeds)
    study.score(settings | {"patience": _config(**settings).epochs, "sampling": "online"}, progress)
    return sampler_table(study.runs, study.folder)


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
    sampling = _config(**settings).settled(settings).sampling
    defaults = {"keep_plan": False} if sampling == "offline" else {}
    settings = defaults | settings | {"sampling": sampling}
    choices = [{"model": model, "layers": layers} for layers, model in product(depths, models)]
    study = _Study("reproduce", out, stores, settings, choices, seeds)
    if only in (None, "scores"):
        study.score(settings, progress)
    if only in (None, "speed"):
        for (name, store), layers in product(stores.items(), depths):
            timed = [{"model": model, "layers": layers} for model in dict.fromkeys(("gcn", *models))]
            if not all(matching(study.runs, dataset=name, seed=None, **choice) for choice in timed):
                timings = _time_steps(opened(store), [_config(**settings | choice) for choice in timed])
                for choice, timing in zip(timed, timings, strict=True):
                    study.add({"dataset": name, **choice, "seed": None, **timing})
    return paper_tables(study.runs, list(stores), study.folder)


def _time_steps(store: fdb.Database, configs: Sequence[Config]) -> list[dict[str, float]]:
    """Each model's median seconds for an online training step, reading included, and for its sampling alone.

    The models take turns, so that a drift in the machine's speed cancels in their ratios.
    The first round and each turn's first step only warm up.
    """
    ranks = Ranks(open_device(configs[0].device))
    with private_torch_state(ranks.device), ExitStack() as stack:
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
