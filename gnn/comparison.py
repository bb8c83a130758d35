"""The paper's central claim, tested directly: the layer-wise samplers, with everything else held fixed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

from tabulate import tabulate

import featuredb as fdb

from .config import Config
from .records import Log
from .training import opened, train

LAYER_WISE = ("bi-diffusion", "fastgcn", "adaptive", "uniform")
_KEPT = ("test_micro_f1", "val_micro_f1", "constant_micro_f1", "edges_kept", "seeds_cut_off")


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
    if fixed := settings.keys() & {"sampler", "samples", "seed", "task", "patience", "sampling"}:
        raise fdb.InvalidInputError(f"compare sets {min(fixed)!r} itself")
    settings |= {"patience": Config.of(**settings).epochs, "sampling": "online"}
    choices: list[dict[str, Any]] = [{"sampler": name, "samples": size} for size, name in product(sizes, LAYER_WISE)]
    choices.append({"sampler": "none", "aggregator": "none"})
    for choice, seed in product(choices, seeds):
        Config.of(**settings | choice, seed=seed)  # a mistake should not cost hours
    for store in stores.values():
        with opened(store):
            pass
    log = Log(Path(out), stores, Config.of(**settings))
    for seed, (name, store), choice in product(seeds, stores.items(), choices):
        if (cell := {"dataset": name, **choice, "seed": seed}) not in log:
            summary = train(store, progress=progress, seed=seed, **settings | choice).summary()
            log.add(cell | {key: summary[key] for key in _KEPT})
    Path(out, "tables.md").write_text(text := render(log.runs))
    return text


def render(runs: Sequence[dict[str, Any]]) -> str:
    def cell(**wanted: Any) -> str:
        own = [run for run in runs if wanted.items() <= run.items() and run["test_micro_f1"] is not None]
        if not (scores := [run["test_micro_f1"] for run in own]):
            return "not run"
        kept = f" ({mean(run['edges_kept'] for run in own):.0%})" if "samples" in wanted else ""
        return f"{mean(scores):.4f} ± {(max(scores) - min(scores)) / 2:.4f} [{len(scores)}]{kept}"

    headings, rows = ["Dataset", "Samples", *LAYER_WISE, "mlp", "constant"], []
    scored = [run for run in runs if "samples" in run and run["test_micro_f1"] is not None]
    for (name, size), guess in sorted({(r["dataset"], r["samples"]): r["constant_micro_f1"] for r in scored}.items()):
        cells = [cell(dataset=name, samples=size, sampler=sampler) for sampler in LAYER_WISE]
        rows.append([name, str(size), *cells, cell(dataset=name, sampler="none"), f"{guess:.4f}"])
    legend = (
        "A cell is the mean test micro-F1 ± half its range [the number of seeds] (the seeds' edges that were kept)."
    )
    return f"# The samplers\n\n{legend}\n\n{tabulate(rows, headings, 'github', disable_numparse=True)}\n"
