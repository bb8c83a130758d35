"""`featuredb report`: one self-contained HTML page about a plan."""

from __future__ import annotations

import argparse
from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from . import charts
from .display import add_command, counted, printable, size

_GENERATOR = '<meta name="generator" content="featuredb report">'
_CURVE_POINTS = 200

Facts = dict[str, Any]


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    examples = ["featuredb report g.fdb train -o train.html"]
    parser = add_command(subparsers, "report", "write an HTML page about a plan and other budgets", examples, run)
    parser.add_argument("db", metavar="DB", help="the store")
    parser.add_argument("plan", metavar="PLAN", help="the plan's name")
    parser.add_argument("-o", "--output", default="report.html", metavar="F", help="the page (default: report.html)")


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


def _section(title: str, text: str, *html: str) -> str:
    return f"<section><h2>{escape(title)}</h2><p>{escape(text)}</p>{''.join(html)}</section>"


def _hit_rate(plan: Facts) -> float:
    return _ratio(plan["served_bytes"]["hot"], sum(plan["served_bytes"].values()))


def _headlines(plan: Facts) -> str:
    read, cold = plan["predicted_bytes"], plan["cold_bytes"]
    figures = [
        (
            "Predicted epoch",
            _seconds(plan["predicted_seconds"]),
            f"{_seconds(plan['unplanned_seconds'])} without a plan",
        ),
        ("Served from memory", _percent(_hit_rate(plan)), f"by {size(plan['hot_bytes'])} of hot rows"),
        ("Read each epoch", size(read), f"in {counted(round(plan['predicted_requests']), 'request')}"),
        ("Read amplification", _times(read / cold) if cold else "none", f"of {size(cold)} wanted"),
        ("Row copies", size(plan["copy_bytes"]), f"{_times(_ratio(plan['copy_bytes'], plan['table_bytes']))} the data"),
    ]
    cards = (f"<div><dt>{name}</dt><dd>{value}<small>{remark}</small></dd></div>" for name, value, remark in figures)
    return f"<dl>{''.join(cards)}</dl>"


def _skew(skew: list[Facts]) -> str:
    groups = sorted(((group["batches"], group["rows"]) for group in skew), reverse=True)
    rows = np.cumsum([0, *(count for _, count in groups)])
    uses = np.cumsum([0, *(batches * count for batches, count in groups)])
    if uses[-1] == 0:
        return _section("Access skew", "The batches ask for no rows.")
    rows, uses = rows / rows[-1], uses / uses[-1]
    kept = np.unique(np.searchsorted(rows + uses, np.linspace(0, 2, _CURVE_POINTS)).clip(max=len(rows) - 1))
    unused = rows[-1] - rows[-2] if groups[-1][0] == 0 else 0.0
    return _section(
        "Access skew",
        f"The hottest tenth of the rows takes {_percent(float(np.interp(0.1, rows, uses)))} of the accesses, and "
        f"{_percent(unused)} of the rows are never asked for. The further above the diagonal, the more memory helps.",
        charts.line_chart(
            charts.Axis("rows, hottest first", _percent),
            charts.Axis("share of accesses", _percent),
            {"this trace": list(zip(rows[kept], uses[kept], strict=True)), "no skew": [(0, 0), (1, 1)]},
        ),
        charts.table(
            ["Hottest rows", "Accesses"],
            [(_percent(s), _percent(float(np.interp(s, rows, uses)))) for s in (0.001, 0.01, 0.05, 0.1, 0.25, 0.5)],
        ),
    )


def _memory(plan: Facts, points: list[Facts]) -> str:
    shares = [_ratio(point["memory_bytes"], plan["table_bytes"]) for point in points]
    window = f" This plan gives {size(plan['window_bytes'])} more to its window." if plan["window_bytes"] else ""
    return _section(
        "Hit rate against memory",
        f"The share of wanted bytes that hot rows would serve, for {size(plan['table_bytes'])} of data.{window}",
        charts.line_chart(
            charts.Axis("hot rows, as a share of the data", _percent),
            charts.Axis("hit rate", _percent),
            {"hottest rows in memory": [(s, point["hit_rate"]) for s, point in zip(shares, points, strict=True)]},
            ("this plan", (_ratio(plan["hot_bytes"], plan["table_bytes"]), _hit_rate(plan))),
        ),
        charts.table(
            ["Memory", "Of the data", "Hit rate"],
            [
                (size(p["memory_bytes"]), _percent(s), _percent(p["hit_rate"]))
                for s, p in zip(shares, points, strict=True)
            ],
        ),
    )


def _disk(plan: Facts, points: list[Facts]) -> str:
    title = "Predicted epoch time against disk budget"
    times = [plan["predicted_seconds"], *(point[key] for point in points for key in ("seconds", "minhash_seconds"))]
    if max(times) == 0:
        return _section(title, "Every wanted row fits in memory, so an epoch reads nothing and needs no copies.")
    budgets = [_ratio(point["disk_bytes"], plan["table_bytes"]) for point in points]
    is_wide = 0 < 30 * min(times) < max(times)
    return _section(
        title,
        f"Time spent reading, with this plan's memory, on a disk of {size(plan['bandwidth'])}/s and "
        f"{plan['iops']:,.0f} requests/s. These are a model's figures, not measurements.",
        charts.line_chart(
            charts.Axis("row copies, as a multiple of the data", _times),
            charts.Axis("an epoch (log scale)" if is_wide else "an epoch", _seconds, logarithmic=is_wide),
            {
                name: [(budget, point[key]) for budget, point in zip(budgets, points, strict=True)]
                for name, key in [("the cheapest layout", "seconds"), ("DiskGNN's MinHash layout", "minhash_seconds")]
            },
            ("this plan", (_ratio(plan["copy_bytes"], plan["table_bytes"]), plan["predicted_seconds"])),
        ),
        charts.table(
            ["Disk", "Layout", "Window", "Cheapest", "MinHash"],
            [
                (
                    size(p["disk_bytes"]),
                    p["layout"],
                    str(p["window"]),
                    _seconds(p["seconds"]),
                    _seconds(p["minhash_seconds"]),
                )
                for p in points
            ],
        ),
    )


def _tiers(plan: Facts) -> str:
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
    return _section(
        "Bytes per tier",
        "Where the rows of an epoch come from, and what that takes. Each group has its own scale.",
        *(
            f"<h3>{title}</h3>{charts.bars([(name, count, size(count)) for name, count in group.items()])}"
            for title, group in groups.items()
        ),
    )


def _pages(pages: Facts | None) -> str:
    title = "The pages that each batch reads"
    if not pages or not pages["pages"]:
        return _section(title, "No two of the first batches share a row, so there is nothing for MinHash to order.")
    pictures = []
    for name, key in [("In order of id", "by_id"), ("In MinHash order", "minhash")]:
        caption = f"{name}: {counted(pages[key]['pages_read'], 'page')} read"
        grid = charts.shaded_grid(pages[key]["shares"], caption, "pages, first to last", "batches")
        pictures.append(f"<div><h3>{caption}</h3>{grid}</div>")
    return _section(
        title,
        f"An illustration from this trace, whatever layout the plan has. The first {len(pages['by_id']['shares'])} "
        f"batches share {counted(pages['rows'], 'row')} of {printable(pages['table'])}, stored here once each in "
        f"{counted(pages['pages'], 'page')}. Each line is a batch, and the stronger the colour, the more of those "
        "pages it reads. MinHash puts rows with the same readers together.",
        f'<div class="pair">{"".join(pictures)}</div>',
    )


def render(store: str, name: str, plan: Facts, analysis: Facts) -> str:
    """`plan` is from `Plan.explain`, and `analysis` from `Plan.analyze`."""
    title = escape(printable(f"Plan {name}"))
    summary = (
        f"{plan['batches']:,} batch{'es' * (plan['batches'] != 1)} over {', '.join(plan['tables']) or 'no table'} in "
        f"{store}. Layout {plan['layout']}, window {plan['window']}."
    )
    stale = '<p class="warning">A table has changed since this plan was built. Run <code>db.refresh_plan</code>.</p>'
    if plan["outdated_by"]:
        stale = '<p class="warning">What this plan was sampled from has changed. It must be sampled again.</p>'
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
{_GENERATOR}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{resources.files(__package__).joinpath("report.css").read_text("utf-8")}</style>
</head>
<body>
<main>
<h1>{title}</h1>
<p>{escape(printable(summary))}</p>
{stale if plan["stale"] else ""}
{_headlines(plan)}
<div class="pair">
{_skew(analysis["skew"])}
{_memory(plan, analysis["by_memory"])}
{_disk(plan, analysis["by_disk"])}
{_tiers(plan)}
</div>
{_pages(analysis["pages"])}
</main>
</body>
</html>
"""


def run(args: argparse.Namespace) -> int:
    output = Path(args.output)
    if not output.parent.is_dir():
        raise featuredb.NotFoundError(f"{output.parent}: no such folder")
    if output.is_file() and output.stat().st_size:
        with output.open("rb") as file:
            if _GENERATOR.encode() not in file.read(256):
                raise featuredb.InvalidInputError(f"{output} exists and is not a report; name another file with -o")
    with featuredb.open(args.db) as db:
        plan = db.plan(args.plan)
        output.write_text(render(Path(db.path).name, args.plan, plan.explain(), plan.analyze()), "utf-8")
    print(printable(str(output)))
    return 0
