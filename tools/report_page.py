"""The figures and charts of a plan's report. Its words are in the template report.html, which escapes every value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from . import charts
from .charts import Axis, Bar, Point
from .display import counted, printable, size

_CHART_WIDTH_INCHES = 5
_CURVE_POINTS = 200
_LISTED_SHARES = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5)  # of the rows, hottest first
_WIDEST_LINEAR_RATIO = 30

Facts = dict[str, Any]


def _number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def _percent(share: float) -> str:
    return f"{_number(100 * share)}%"


def _seconds(seconds: float) -> str:
    return f"{_number(1000 * seconds)} ms" if 0 < seconds < 0.1 else f"{_number(seconds)} s"


def _times(ratio: float) -> str:
    return f"{_number(ratio)}x"


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _hit_rate(plan: Facts) -> float:
    return _ratio(plan["served_bytes"]["hot"], sum(plan["served_bytes"].values()))


def _line_chart(x: Axis, y: Axis, lines: Mapping[str, Sequence[Point]], this_plan: Point | None = None) -> Facts:
    with charts.canvas(_CHART_WIDTH_INCHES, 3.2) as figure:
        charts.draw_lines(figure.subplots(), x, y, lines, {"this plan": this_plan} if this_plan else None)
        return {"url": charts.data_url(figure), "description": f"{y.title} against {x.title}"}


def _skew(skew: list[Facts]) -> Facts | None:
    """None if the batches ask for no rows."""
    groups = sorted(skew, key=lambda group: group["batches"], reverse=True)
    rows = np.cumsum([0, *(group["rows"] for group in groups)])
    accesses = np.cumsum([0, *(group["batches"] * group["rows"] for group in groups)])
    if accesses[-1] == 0:
        return None
    rows = rows / rows[-1]
    accesses = accesses / accesses[-1]
    evenly_along = np.searchsorted(rows + accesses, np.linspace(0, 2, _CURVE_POINTS))
    kept = np.unique(evenly_along.clip(max=len(rows) - 1))
    lines = {"this trace": [Point(rows[at], accesses[at]) for at in kept], "no skew": [Point(0, 0), Point(1, 1)]}
    return {
        "accesses": {share: float(np.interp(share, rows, accesses)) for share in _LISTED_SHARES},
        "unused": rows[-1] - rows[-2] if groups[-1]["batches"] == 0 else 0.0,
        "chart": _line_chart(Axis("rows, hottest first", _percent), Axis("share of accesses", _percent), lines),
    }


def _memory_chart(plan: Facts, choices: list[Facts]) -> Facts:
    curve = [Point(_ratio(choice["memory_bytes"], plan["table_bytes"]), choice["hit_rate"]) for choice in choices]
    return _line_chart(
        Axis("hot rows, as a share of the data", _percent),
        Axis("hit rate", _percent),
        {"hottest rows in memory": curve},
        Point(_ratio(plan["hot_bytes"], plan["table_bytes"]), _hit_rate(plan)),
    )


def _disk_chart(plan: Facts, choices: list[Facts]) -> Facts | None:
    """None if an epoch reads nothing."""
    lines = {
        name: [Point(_ratio(choice["disk_bytes"], plan["table_bytes"]), choice[key]) for choice in choices]
        for name, key in [("the cheapest layout", "seconds"), ("DiskGNN's MinHash layout", "minhash_seconds")]
    }
    this_plan = Point(_ratio(plan["copy_bytes"], plan["table_bytes"]), plan["predicted_seconds"])
    times = [this_plan.y, *(point.y for line in lines.values() for point in line)]
    if max(times) == 0:
        return None
    is_wide = 0 < _WIDEST_LINEAR_RATIO * min(times) < max(times)
    epoch = Axis("an epoch (log scale)" if is_wide else "an epoch", _seconds, is_logarithmic=is_wide)
    return _line_chart(Axis("row copies, as a multiple of the data", _times), epoch, lines, this_plan)


def _tiers_chart(plan: Facts) -> Facts:
    served = plan["served_bytes"]
    groups = {
        "Served each epoch": {"Hot rows": served["hot"], "Row copies": served["copies"], "The tables": served["table"]},
        "Held in memory": {"Hot rows": plan["hot_bytes"], "Window": plan["window_bytes"]},
        "Held on disk": {
            "The tables": plan["table_bytes"],
            "Row copies": plan["copy_bytes"],
            "Index": plan["index_bytes"],
            "Payloads": plan["payload_bytes"],
        },
    }
    sentences = []
    with charts.canvas(_CHART_WIDTH_INCHES, 3.5) as figure:
        panels = figure.subplots(len(groups), height_ratios=[len(group) for group in groups.values()])
        for axes, (title, group) in zip(panels, groups.items(), strict=True):
            bars = [Bar(name, nbytes, size(nbytes)) for name, nbytes in group.items()]
            charts.draw_bars(axes, bars)
            axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
            sentences.append(f"{title}: {', '.join(f'{bar.name} {bar.text}' for bar in bars)}.")
        return {"url": charts.data_url(figure), "description": " ".join(sentences)}


def _pages_chart(shares: list[list[float]]) -> Facts:
    with charts.canvas(_CHART_WIDTH_INCHES, 2.4) as figure:
        charts.draw_shares(figure.subplots(), shares, "pages, first to last", "batches")
        return {"url": charts.data_url(figure), "description": "the pages that each batch reads"}


def render(store: str, name: str, plan: Facts, analysis: Facts) -> str:
    """`plan` is from `Plan.explain`, and `analysis` from `Plan.analyze`."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        counted=counted, over=_ratio, percent=_percent, printable=printable, seconds=_seconds, size=size, times=_times
    )
    return templates.get_template("report.html").render(
        store=store,
        name=name,
        plan=plan,
        analysis=analysis,
        hit_rate=_hit_rate(plan),
        skew=_skew(analysis["skew"]),
        memory_chart=_memory_chart(plan, analysis["by_memory"]),
        disk_chart=_disk_chart(plan, analysis["by_disk"]),
        tiers_chart=_tiers_chart(plan),
        pages_chart=_pages_chart,
    )
