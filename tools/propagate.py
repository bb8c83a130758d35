"""`featuredb propagate`."""

from __future__ import annotations

import argparse

from .display import add_command
from .info import print_contents
from .upkeep import open_for_writing


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    examples = [
        "featuredb propagate g.fdb --hops 3                                   # x1, x2 and x3, as for SIGN",
        "featuredb propagate g.fdb --hops 2 --norm sym --self-loops --out sgc  # only the last hop",
    ]
    parser = add_command(
        subparsers, "propagate", "give each node the mean or sum of its neighbours' rows", examples, run
    )
    add = parser.add_argument
    add("db", metavar="DB", help="the store")
    add("table", metavar="TABLE", nargs="?", default="x", help="the rows to spread (default: x)")
    add("--hops", type=int, default=1, metavar="K", help="how many times (default: 1)")
    add("--out", metavar="NAME", help="keep only the last hop, under this name (default: all, as TABLE1 to TABLEK)")
    add("--graph", default="graph", metavar="NAME", help="default: graph")
    add("--norm", choices=("mean", "sum", "sym"), default="mean", help="default: mean; sym is GCN's")
    add("--self-loops", action="store_true", help="add an edge from each node to itself")
    add("--weight", metavar="TABLE", help="the edges' weights, such as graph/weight")
    add("--memory", default="10%", help="a size, or a share of TABLE (default: 10%%)")
    add("--threads", type=int, metavar="N", help="the most cores to use (default: all)")
    add("--replace", action="store_true", help="overwrite tables that exist")


def run(args: argparse.Namespace) -> int:
    names = [f"{args.table}{hop}" for hop in range(1, args.hops + 1)] if args.out is None else [args.out]
    options = {
        name: getattr(args, name)
        for name in ("graph", "norm", "self_loops", "weight", "hops", "memory", "threads", "replace")
    }
    with open_for_writing(args.db) as db:
        db.propagate(args.table, names if args.out is None else args.out, **options)
        print_contents(db.info(), only=names)
    return 0
