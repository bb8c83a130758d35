"""The tables and the plot of `reproduce`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from tabulate import tabulate

from . import paper
from .config import MODELS

_NOT_RUN = "not run"
_CONTROLS = ("mlp", "constant")


class _Results:
    """One dataset's runs, by model and depth."""

    def __init__(self, name: str, runs: Sequence[dict[str, Any]]) -> None:
        self.name = name
        self.scores: dict[tuple[str, int], list[float]] = defaultdict(list)
        self.timings: dict[tuple[str, int], dict[str, float]] = {}
        self.constant = next(
            (r["constant_micro_f1"] for r in runs if r["dataset"] == name and "constant_micro_f1" in r), None
        )
        for run in runs:
            if run["dataset"] == name and "step_seconds" in run:
                self.timings[run["model"], run["layers"]] = run
            elif run["dataset"] == name and run["test_micro_f1"] is not None:
                self.scores[run["model"], run["layers"]].append(run["test_micro_f1"])
        self.depths = sorted({layers for _, layers in [*self.scores, *self.timings]} or paper.DEPTHS)

    def published(self, table: Mapping[str, Mapping[str, Sequence[float | None]]], model: str, layers: int) -> Any:
        return dict(zip(paper.DEPTHS, table.get(self.name.lower(), {}).get(model, ()), strict=False)).get(layers)

    def score_cell(self, model: str, layers: int) -> str:
        if model == "constant":
            return _NOT_RUN if self.constant is None else f"**{self.constant:.4f}**"
        scores, theirs = self.scores.get((model, layers)), self.published(paper.MICRO_F1, model, layers)
        ours = f"**{mean(scores):.4f}** [{len(scores)}]" if scores else _NOT_RUN
        return ours if theirs is None else f"{ours} / {theirs:.4f}"

    def speed_cell(self, model: str, layers: int) -> str:
        timing, gcn = self.timings.get((model, layers)), self.timings.get(("gcn", layers))
        theirs = self.published(paper.SPEED_UP, model, layers)
        ours = f"**{gcn['step_seconds'] / timing['step_seconds']:.2f}**" if timing and gcn else _NOT_RUN
        return ours if theirs is None else f"{ours} / {theirs:.2f}"

    def step_cell(self, model: str, layers: int) -> str:
        timing = self.timings.get((model, layers))
        if timing is None:
            return _NOT_RUN
        return f"{1000 * timing['step_seconds']:.1f} ({timing['sampling_seconds'] / timing['step_seconds']:.0%})"

    def table(self, title: str, models: Sequence[str], cell: Callable[[str, int], str]) -> str:
        rows = [[str(layers), *(cell(model, layers) for model in models)] for layers in self.depths]
        return f"### {title}\n\n{tabulate(rows, ['Layers', *models], 'github', disable_numparse=True)}\n"


def render(runs: Sequence[dict[str, Any]], names: Sequence[str], folder: Path) -> str:
    """Write `tables.md` and `depth.png` into `folder`, and return the former's text."""
    datasets = [_Results(name, runs) for name in dict.fromkeys([*(run["dataset"] for run in runs), *names])]
    parts = ["# Ours beside the paper's\n", "A cell is **ours** [the number of seeds averaged] / the paper's.\n"]
    for data in datasets:
        parts += [
            f"## {data.name}\n",
            data.table("Table 2: test micro-F1", (*paper.TABLE_2_MODELS, *_CONTROLS), data.score_cell),
            data.table(
                "Table 4: test micro-F1 with one of BLS-GAN's two parts",
                (*paper.TABLE_4_MODELS, *_CONTROLS),
                data.score_cell,
            ),
        ]
        timed = [
            data.table("Table 3: training speed, as a multiple of gcn's", paper.TABLE_2_MODELS, data.speed_cell),
            data.table("Milliseconds a step, and sampling's share of them", list(MODELS), data.step_cell),
        ]
        parts += timed if data.timings else ["Speed was not measured.\n"]
    if missing := [name for name in paper.MICRO_F1 if name not in {data.name.lower() for data in datasets}]:
        parts.append(f"Not run: {', '.join(missing)}.\n")
    text = "\n".join(parts)
    (folder / "tables.md").write_text(text)
    if scored := [data for data in datasets if data.scores]:
        _plot(scored, folder / "depth.png")
    return text


def _plot(datasets: Sequence[_Results], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6 * len(datasets)), layout="constrained")
    for data, (ours, theirs) in zip(
        datasets, figure.subplots(len(datasets), 2, sharey="row", squeeze=False), strict=True
    ):
        for number, model in enumerate(MODELS):
            style = {
                "color": f"C{number}",
                "marker": "osv^<D>Px"[number],
                "linewidth": 2.5 if model == "bls-gan" else 1,
            }
            depths = [layers for layers in data.depths if (model, layers) in data.scores]
            ours.plot(depths, [mean(data.scores[model, layers]) for layers in depths], label=model, **style)
            if published := paper.MICRO_F1.get(data.name.lower(), {}).get(model):
                theirs.plot(paper.DEPTHS, published, **style)
        for axes, whose in ((ours, "ours"), (theirs, "the paper")):
            axes.set_title(f"{data.name}: {whose}", parse_math=False)
            axes.set(xlabel="layers", xticks=data.depths)
            axes.grid(alpha=0.3)
        ours.set_ylabel("test micro-F1")
    figure.legend(*ours.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)
