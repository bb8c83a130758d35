"""`featuredb head`."""

from __future__ import annotations

import argparse
from collections.abc import Iterable

import numpy as np

import featuredb

from .display import add_command, counted, printable

_TEXT_ROLES = ("id map", "long ids", "names", "vocabulary")  # importers keep text as rows of UTF-8 bytes
_LONG_ID_MARK = 0xFF  # the next seven bytes number a row of the long ids


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    examples = ["featuredb head g.fdb x", "featuredb head g.fdb graph -n 3 --start 1000"]
    parser = add_command(subparsers, "head", "show the first rows of a table, or nodes of a graph", examples, run)
    parser.add_argument("db", metavar="DB", help="the store")
    parser.add_argument("names", metavar="NAME", nargs="*", default=[], help="tables and graphs (default: all)")
    parser.add_argument("-n", "--rows", type=_count, default=5, metavar="N", help="rows to show (default: 5)")
    parser.add_argument("--start", type=_count, default=0, metavar="N", help="the first row to show (default: 0)")
    parser.add_argument("--width", type=_count, default=10, metavar="N", help="values a row (default: 10; 0: all)")
    parser.add_argument("--tag", help="show this tag's version (default: the newest)")


def _values(values: np.ndarray, width: int) -> str:
    shown = " ".join(map(str, values[: width or None]))
    return f"{shown} ... ({len(values):,} in all)" if 0 < width < len(values) else shown


def _table_lines(table: featuredb.Table, meaning: featuredb.TableSchema, ids: range, width: int) -> Iterable[str]:
    is_text = meaning.role in _TEXT_ROLES and table.dtype == np.uint8
    for row in ids:
        values = table[row : row + 1].reshape(-1)
        if meaning.unit and values.dtype.kind == "i":
            values = values.astype(f"M8[{meaning.unit}]")
        text = values.tobytes().rstrip(b"\0").decode(errors="replace") if is_text else _values(values, width)
        if is_text and values[0] == _LONG_ID_MARK:
            text = f"see row {int.from_bytes(values[1:8].tobytes(), 'little')} of {table.name}_long"
        yield f"{row}: {printable(text)}"


def run(args: argparse.Namespace) -> int:
    with featuredb.open(args.db) as db:
        snapshot = db if args.names and args.tag is None else db.snapshot(args.tag)  # which pins every table
        graphs = snapshot.graphs()
        schema = snapshot.schema
        for index, name in enumerate(args.names or [*snapshot.tables(), *graphs]):
            if name in graphs:
                graph = snapshot.graph(name)
                count = graph.num_dst
                summary = f"{counted(graph.num_edges, 'edge')}, as destination <- sources"
                ids = range(count)[args.start : args.start + args.rows]
                lines: Iterable[str] = (f"{node} <- {_values(graph.neighbors([node])[1], args.width)}" for node in ids)
            else:
                table = snapshot.table(name)
                count = len(table)
                summary = f"{tuple(table.shape)} {table.dtype}"
                ids = range(count)[args.start : args.start + args.rows]
                lines = _table_lines(table, schema.tables[name], ids, args.width)
            if args.names and args.start and args.start >= count:
                raise featuredb.OutOfRangeError(f"--start {args.start} is past the end of {name}, which has {count:,}")
            if index:
                print()
            print(f"{printable(name)}: {summary}")
            for line in lines:
                print(f"  {line}".rstrip())
    return 0
