"""`featuredb info`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

import featuredb

from .display import add_command, counted, print_table, printable, size

_ERASED = "erased bytes until compact"
_LISTED_CATEGORIES = 3


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(
        subparsers,
        "info",
        "list a store's nodes, tables, graphs, plans and tags",
        ["featuredb info g.fdb", "featuredb info shop.fdb --columns sale/x --until 2025-01-01"],
        run,
    )
    parser.add_argument("db", metavar="DB", help="the store")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--columns",
        nargs="*",
        metavar="TABLE",
        help="read these tables, or all that were imported from headed columns, for each column's statistics",
    )
    parser.add_argument("--until", type=_time, metavar="TIME", help="count only the rows up to this date or number")


def _time(text: str) -> int | float | str:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _encoding(table: dict[str, Any]) -> str:
    stored = table["stored_bytes"]
    saving = f"{size(stored)} as {table['codec']}" + (f" ({stored / table['bytes']:.1%})" if table["bytes"] else "")
    loss = f"error at most {table['max_error']:.3g}, RMS {table['rms_error']:.3g}" if table["max_error"] else "exact"
    return f"{saving}, {loss}"


def _table_row(name: str, table: dict[str, Any]) -> list[str]:
    remarks = []
    if table["ids_of"]:
        remarks.append(f"ids of {' and '.join(table['ids_of'])}")
    if table["role"] in ("time", "task"):
        remarks.append(table["role"])
    if table["unit"]:
        remarks.append(f"dates in {table['unit']}")
    if table["derived_from"]:
        remarks.append(f"derived from {' and '.join(table['derived_from'])}")
    if table["outdated_by"]:
        remarks.append(f"outdated by {' and '.join(table['outdated_by'])}")
    if table["attached"]:
        remarks.append("attached")
    optimizer = table["optimizer"]
    if optimizer:
        steps = counted(optimizer["steps"], "step")
        remarks.append(f"{steps} of {optimizer['name']}, state {size(optimizer['bytes'])}")
    if table["codec"]:
        remarks.append(_encoding(table))
    if table["segments"] > 1:
        remarks.append(counted(table["segments"], "segment"))
    if table["patches"]:
        remarks.append(counted(table["patches"], "update"))
    if table["holds_erased"]:
        remarks.append(_ERASED)
    shape = " x ".join(f"{length:,}" for length in table["shape"])
    return [name, shape, table["dtype"], size(table["bytes"]), table["of"] or "unknown", ", ".join(remarks)]


def _graph_row(name: str, graph: dict[str, Any]) -> list[str]:
    counts = [graph["num_nodes"]] if isinstance(graph["num_nodes"], int) else graph["num_nodes"]
    remarks = []
    if graph["undirected"]:
        remarks.append("undirected")
    if graph["history"]:
        remarks.append("a history")
    if not graph["ends"]:
        remarks.append("unknown ends")
    if graph["levels"] > 1:
        remarks.append(counted(graph["levels"], "level"))
    removed = graph["num_edge_ids"] - graph["num_edges"]
    if removed:
        remarks.append(f"{removed:,} removed")
    if graph["holds_erased"]:
        remarks.append(_ERASED)
    index = graph["index"]
    if index:
        tables = " and ".join(filter(None, (index["time"], index["weight"])))
        remarks.append(f"index of {tables} ({size(index['bytes']) if index['current'] else 'stale'})")
    return [
        name,
        " -> ".join(f"{count:,}" for count in counts),
        f"{graph['num_edges']:,}",
        f"{graph['num_edges'] / max(1, counts[-1]):,.1f}",
        f"{graph['max_degree']:,}",
        size(graph["bytes"]),
        ", ".join(remarks),
    ]


def _node_type_row(name: str, nodes: dict[str, Any]) -> list[str]:
    return [name, f"{nodes['count']:,}", nodes["ids"], f"{nodes['erased']:,} erased" if nodes["erased"] else ""]


def _plan_row(name: str, plan: dict[str, Any]) -> list[str]:
    sizes = [size(plan[f"{part}_bytes"]) for part in ("hot", "copy", "index", "payload")]
    described = [name, ", ".join(plan["tables"]), f"{plan['batches']:,}", str(plan["layout"]), str(plan["window"])]
    remark = "stale" if plan["stale"] else ""
    if plan["outdated_by"]:
        remark = "must be sampled again"
    return [*described, *sizes, remark]


def _tag_row(name: str, tag: dict[str, Any]) -> list[str]:
    return [name, str(tag["version"]), tag["created"], size(tag["held_bytes"]), size(tag["own_bytes"])]


class _InfoSection(NamedTuple):
    key: str
    describe: Callable[[str, dict[str, Any]], list[str]]
    headings: list[str]
    alignment: str


_DATA_SECTIONS = [
    _InfoSection("tables", _table_row, ["table", "shape", "dtype", "size", "of", ""], "<><><<"),
    _InfoSection(
        "graphs", _graph_row, ["graph", "nodes", "edges", "mean in-degree", "max in-degree", "size", ""], "<>>>>><"
    ),
]
_SECTIONS = [
    *_DATA_SECTIONS,
    _InfoSection("node_types", _node_type_row, ["node type", "count", "ids", ""], "<><<"),
    _InfoSection(
        "plans",
        _plan_row,
        ["plan", "tables", "batches", "layout", "window", "hot rows", "copies", "index", "payloads", ""],
        "<<><>>>>><",
    ),
    _InfoSection("tags", _tag_row, ["tag", "commit", "made", "holds", "alone"], "<><>>"),
]


def print_contents(info: dict[str, Any], only: Collection[str] | None = None) -> None:
    """`only` names the tables and graphs to list, and leaves the rest out."""
    gap = ""
    schema = info["schema"]
    entries = {section: sorted(info[section].items()) for section in ("plans", "tags")}
    entries["node_types"] = list(schema["node_types"].items())
    for section in ("tables", "graphs"):
        entries[section] = [(name, entry | schema[section][name]) for name, entry in sorted(info[section].items())]
    for shown in _SECTIONS if only is None else _DATA_SECTIONS:
        rows = [shown.describe(name, entry) for name, entry in entries[shown.key] if only is None or name in only]
        if rows:
            print(gap, end="")
            print_table([shown.headings, *rows], shown.alignment)
            gap = "\n"


def _statistics(db: featuredb.Database, names: list[str], until: Any) -> dict[str, dict[str, dict[str, Any]]]:
    """In types that JSON takes, which has no NaN."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(plain, value))
        return None if isinstance(value, float) and math.isnan(value) else value

    tables = db.schema.tables
    names = names or [name for name in tables if tables[name].headings and tables[name].role != "encoded text"]
    return {
        name: {
            heading: {key: plain(value) for key, value in dataclasses.asdict(column).items()}
            for heading, column in db.statistics(name, until).items()
        }
        for name in names
    }


def _column_row(name: str, heading: str, column: dict[str, Any], unit: str | None) -> list[str]:
    def shown(value: float | None, is_date: bool) -> str:
        if value is None:
            return ""
        return str(np.array(int(value), f"M8[{unit}]").astype("M8[D]")) if is_date else f"{value:.4g}"

    figures = [shown(column["mean"], bool(unit)), "" if unit else shown(column["std"], False)]
    figures += [shown(value, bool(unit)) for value in column["quantiles"]]
    seen = sorted(((count, name) for name, count in (column["categories"] or {}).items() if count), reverse=True)
    commonest = ", ".join(f"{category} ({count:,})" for count, category in seen[:_LISTED_CATEGORIES])
    remark = f"{len(seen):,} categories: {commonest}" if seen else ""
    return [name, heading, f"{column['count']:,}", f"{column['nulls']:,}", *figures, remark]


def _print_statistics(info: dict[str, Any]) -> None:
    rows = [["table", "column", "count", "nulls", "mean", "std", "least", "25%", "50%", "75%", "greatest", ""]]
    for name, columns in info["statistics"].items():
        unit = info["schema"]["tables"][name]["unit"]
        rows += [_column_row(name, heading, column, unit) for heading, column in columns.items()]
    print_table(rows, "<<>>>>>>>>><")


def run(args: argparse.Namespace) -> int:
    if args.until is not None and args.columns is None:
        raise featuredb.InvalidInputError("--until is for the statistics of --columns")
    with featuredb.open(args.db) as db:
        info = db.info()
        if args.columns is not None:
            info["statistics"] = _statistics(db, args.columns, args.until)
    if args.json:
        print(json.dumps(info, indent=2))
        return 0
    contents = ", ".join(counted(len(info[f"{noun}s"]), noun) for noun in ("table", "graph", "plan"))
    print(f"{printable(str(info['path']))}: {contents}; commit {info['version']}, format {info['format']}")
    if "statistics" in info:
        print()
        _print_statistics(info)
    elif any(info[section] for section in ("tables", "graphs", "plans", "tags")):
        print()
        print_contents(info)
    return 0
