"""The tables of `reproduce` and `compare`, and the former's plot."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from . import paper
from .config import LAYER_WISE, MODELS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Runs = Sequence[dict[str, Any]]

_NOT_RUN = "not run"
_CONTROLS = ("mlp", "constant")


def matching(runs: Runs, **wanted: Any) -> Runs:
    return [run for run in runs if wanted.items() <= run.items()]


def _values(key: str, runs: Runs, **wanted: Any) -> list[Any]:
    """Of the matching runs that have one."""
    return [run[key] for run in matching(runs, **wanted) if run.get(key) is not None]


def sampler_table(runs: Runs, folder: Path) -> str:
    """Write `tables.md` into `folder`, and return its text."""

    def cell(**wanted: Any) -> str:
        scores = _values("test_micro_f1", runs, **wanted)
        if not scores:
            return _NOT_RUN
        kept = f" ({mean(_values('edges_kept', runs, **wanted)):.0%})" if "samples" in wanted else ""
        return f"{mean(scores):.4f} ± {(max(scores) - min(scores)) / 2:.4f} [{len(scores)}]{kept}"

    rows = []
    scored = [run for run in runs if "samples" in run and run["test_micro_f1"] is not None]
    guesses = {(run["dataset"], run["samples"]): run["constant_micro_f1"] for run in scored}
    for (name, size), guess in sorted(guesses.items()):
        cells = [cell(dataset=name, samples=size, sampler=sampler) for sampler in LAYER_WISE]
        rows.append([name, str(size), *cells, cell(dataset=name, sampler="none"), f"{guess:.4f}"])
    table = tabulate(rows, ["Dataset", "Samples", *LAYER_WISE, *_CONTROLS], "github", disable_numparse=True)
    legend = "the mean test micro-F1 ± half its range [the number of seeds] (the seeds' edges that were kept)"
    text = f"# The samplers\n\nA cell is {legend}.\n\n{table}\n"
    (folder / "tables.md").write_text(text, "utf-8")
    return text


class _Results:
    """One dataset's runs, by model and depth."""

    def __init__(self, name: str, runs: Runs) -> None:
        self.name = name
        self.runs = matching(runs, dataset=name)
        self.depths = sorted(set(_values("layers", self.runs)) or paper.DEPTHS)

    def values(self, key: str, model: str, layers: int) -> list[Any]:
        return _values(key, self.runs, model=model, layers=layers)

    def published(self, table: Mapping[str, Mapping[str, Sequence[float | None]]], model: str, layers: int) -> Any:
        return dict(zip(paper.DEPTHS, table.get(self.name.lower(), {}).get(model, ()), strict=False)).get(layers)

    def score_cell(self, model: str, layers: int) -> str:
        if model == "constant":
            guesses = _values("constant_micro_f1", self.runs)
            return f"**{guesses[0]:.4f}**" if guesses else _NOT_RUN
        scores = self.values("test_micro_f1", model, layers)
        published = self.published(paper.MICRO_F1, model, layers)
        measured = f"**{mean(scores):.4f}** [{len(scores)}]" if scores else _NOT_RUN
        return measured if published is None else f"{measured} / {published:.4f}"

    def speed_cell(self, model: str, layers: int) -> str:
        steps = self.values("step_seconds", model, layers)
        gcn = self.values("step_seconds", "gcn", layers)
        published = self.published(paper.SPEED_UP, model, layers)
        measured = f"**{gcn[-1] / steps[-1]:.2f}**" if steps and gcn else _NOT_RUN
        return measured if published is None else f"{measured} / {published:.2f}"

    def step_cell(self, model: str, layers: int) -> str:
        steps = self.values("step_seconds", model, layers)
        sampling = self.values("sampling_seconds", model, layers)
        return f"{1000 * steps[-1]:.1f} ({sampling[-1] / steps[-1]:.0%})" if steps else _NOT_RUN

    def table(self, title: str, models: Sequence[str], cell: Callable[[str, int], str]) -> str:
        rows = [[str(layers), *(cell(model, layers) for model in models)] for layers in self.depths]
        return f"### {title}\n\n{tabulate(rows, ['Layers', *models], 'github', disable_numparse=True)}\n"


def paper_tables(runs: Runs, names: Sequence[str], folder: Path) -> str:
    """Write `tables.md` and `depth.png` into `folder`, and return the former's text."""
    datasets = [_Results(name, runs) for name in dict.fromkeys([*(run["dataset"] for run in runs), *names])]
    parts = ["# Ours beside the paper's\n", "A cell is **ours** [the number of seeds averaged] / the paper's.\n"]
    for data in datasets:
        parts.append(f"## {data.name}\n")
        parts.append(data.table("Table 2: test micro-F1", (*paper.TABLE_2_MODELS, *_CONTROLS), data.score_cell))
        title = "Table 4: test micro-F1 with one of BLS-GAN's two parts"
        parts.append(data.table(title, (*paper.TABLE_4_MODELS, *_CONTROLS), data.score_cell))
        if _values("step_seconds", data.runs):
            title = "Table 3: training speed, as a multiple of gcn's"
            parts.append(data.table(title, paper.TABLE_2_MODELS, data.speed_cell))
            parts.append(data.table("Milliseconds a step, and sampling's share of them", list(MODELS), data.step_cell))
        else:
            parts.append("Speed was not measured.\n")
    missing = [name for name in paper.MICRO_F1 if name not in {data.name.lower() for data in datasets}]
    if missing:
        parts.append(f"Not run: {', '.join(missing)}.\n")
    text = "\n".join(parts)
    (folder / "tables.md").write_text(text, "utf-8")
    scored = [data for data in datasets if _values("test_micro_f1", data.runs)]
    if scored:
        _plot(scored, folder / "depth.png")
    return text


def _draw_depths(data: _Results, our_axes: Axes, paper_axes: Axes) -> None:
    for number, (model, marker) in enumerate(zip(MODELS, "osv^<D>Px", strict=True)):
        style: dict[str, Any] = {"color": f"C{number}", "marker": marker, "linewidth": 2.5 if model == "bls-gan" else 1}
        scores = {layers: data.values("test_micro_f1", model, layers) for layers in data.depths}
        depths = [layers for layers in data.depths if scores[layers]]
        our_axes.plot(depths, [mean(scores[layers]) for layers in depths], label=model, **style)
        published = paper.MICRO_F1.get(data.name.lower(), {}).get(model)
        if published:
            paper_axes.plot(paper.DEPTHS, published, **style)
    for axes, whose in ((our_axes, "ours"), (paper_axes, "the paper")):
        axes.set(title=f"{data.name}: {whose}", xlabel="layers", xticks=data.depths)
        axes.grid()
    our_axes.set_ylabel("test micro-F1")


def _plot(datasets: Sequence[_Results], path: Path) -> None:
    from featuredb_tools import charts

    with charts.canvas(9, 3.6 * len(datasets)) as figure:
        panels = figure.subplots(len(datasets), 2, sharey="row", squeeze=False)
        for data, (our_axes, paper_axes) in zip(datasets, panels, strict=True):
            _draw_depths(data, our_axes, paper_axes)
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
        figure.savefig(path, dpi=100)
