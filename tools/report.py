"""`featuredb report`: one self-contained HTML page about a plan."""

from __future__ import annotations

import argparse
from pathlib import Path

import featuredb

from .display import add_command, printable

_SIGNATURE = b'<meta name="generator" content="featuredb report">'  # as in report.html
_SIGNED_BYTES = 256


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    examples = ["featuredb report g.fdb train -o train.html"]
    parser = add_command(subparsers, "report", "write an HTML page about a plan and other budgets", examples, run)
    parser.add_argument("db", metavar="DB", help="the store")
    parser.add_argument("plan", metavar="PLAN", help="the plan's name")
    parser.add_argument("-o", "--output", default="report.html", metavar="F", help="the page (default: report.html)")


def run(args: argparse.Namespace) -> int:
    from .report_page import render

    output = Path(args.output)
    if not output.parent.is_dir():
        raise featuredb.NotFoundError(f"{output.parent}: no such folder")
    if output.is_file() and output.stat().st_size:
        with output.open("rb") as file:
            if _SIGNATURE not in file.read(_SIGNED_BYTES):
                raise featuredb.InvalidInputError(f"{output} exists and is not a report; name another file with -o")
    with featuredb.open(args.db) as db:
        plan = db.plan(args.plan)
        output.write_text(render(Path(db.path).name, args.plan, plan.explain(), plan.analyze()), "utf-8")
    print(printable(str(output)))
    return 0
