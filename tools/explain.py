"""`featuredb explain`."""

from __future__ import annotations

import argparse
import json
from typing import Any

import featuredb

from .display import add_command, counted, print_table, printable, size

_LAYOUTS = {
    "packed": "each reader has a chunk of its own",
    "chained": "each copy serves a few successive readers of its row",
    "minhash": "packed chunks, and a disk cache in MinHash order for each segment",
    "table": "no copies; rows come from the table itself",
}


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    summary = "show a plan's layout, where its bytes go, and what an epoch will read"
    parser = add_command(subparsers, "explain", summary, ["featuredb explain g.fdb train"], run)
    parser.add_argument("db", metavar="DB", help="the store")
    parser.add_argument("plan", metavar="PLAN", help="the plan's name")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _choice(told: dict[str, Any]) -> list[list[str]]:
    rows = [
        ["layout", f"{told['layout']}: {_LAYOUTS[told['layout']]}"],
        ["window", f"{told['window']:,} (batches read together)"],
        ["gaps", f"read through up to {size(told['gap_bytes'])}"],
        ["budgets", f"memory {told['memory']}, disk {told['disk'] or 'as much as helps'}"],
        ["device", f"{size(told['bandwidth'])}/s, {told['iops']:,.0f} requests/s"],
    ]
    return rows + ([["segment", counted(told["segment"], "window")]] if told["segment"] else [])


def _space(told: dict[str, Any]) -> list[list[str]]:
    parts = [
        ("memory: hot rows", told["hot_bytes"]),
        ("memory: window", told["window_bytes"]),
        ("disk: copies with one reader", told["packed_bytes"]),
        ("disk: shared copies, and padding", told["copy_bytes"] - told["packed_bytes"]),
        ("disk: index", told["index_bytes"]),
        ("disk: payloads", told["payload_bytes"]),
    ]
    return [[label, size(nbytes), f"{nbytes / max(told['table_bytes'], 1):.2f}x"] for label, nbytes in parts]


def _epoch(told: dict[str, Any]) -> list[list[str]]:
    served = told["served_bytes"]
    payback = told["payback_epochs"]
    places = {"hot": "from memory", "copies": "from copies", "table": "from the table"}
    rows = [[places[at], f"{size(n)} ({n / max(sum(served.values()), 1):.0%})"] for at, n in served.items()]
    waste = f", {told['predicted_bytes'] / told['cold_bytes']:.2f} times the cold rows" if told["cold_bytes"] else ""
    repaid = "never: it reads no faster than gather" if payback is None else f"after {payback:,.2f} epochs"
    return [
        *rows,
        ["reads", f"{size(told['predicted_bytes'])} in {counted(told['predicted_requests'], 'request')}{waste}"],
        ["device time", f"{told['predicted_seconds']:.3g} s; without a plan, about {told['unplanned_seconds']:.3g} s"],
        ["pays for itself", f"{repaid} (it took {told['build_seconds']:.3g} s to build)"],
    ]


def run(args: argparse.Namespace) -> int:
    told = featuredb.open(args.db).plan(args.plan).explain()
    if args.json:
        print(json.dumps(told))
        return 0
    tables = ", ".join(told["tables"])
    print(printable(f"plan {args.plan}: {told['batches']:,} batches, {told['requested_rows']:,} rows of {tables}"))
    if told["outdated_by"]:
        print(f"It is stale: {printable(', '.join(told['outdated_by']))} changed, so it must be sampled again.")
    elif told["stale"]:
        print("It is stale: a table has changed, so it needs refresh_plan.")
    costed = [
        [other["layout"], f"window {other['window']}", f"{other['seconds']:.3g} s"] for other in told["alternatives"]
    ]
    for title, rows, alignment in (
        ("choice", _choice(told), "<<"),
        ("space, in bytes and in tables", _space(told), "<>>"),
        ("an epoch, predicted", _epoch(told), "<<"),
        ("the best of each layout that was costed, estimated from a sample", costed, "<<>"),
    ):
        print(f"\n{title}")
        print_table([["", *row] for row in rows], "<" + alignment)
    return 0
