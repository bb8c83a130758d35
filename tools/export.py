"""`featuredb export`."""

from __future__ import annotations

import argparse

from .display import add_command, printable


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    examples = ["featuredb export g.fdb out", "featuredb export g.fdb out x graph"]
    parser = add_command(subparsers, "export", "write tables and graphs out as .npy files", examples, run)
    parser.add_argument("db", metavar="DB", help="the store")
    parser.add_argument("folder", metavar="FOLDER", help="where the files go; created if absent")
    parser.add_argument("names", metavar="NAME", nargs="*", default=[], help="tables and graphs (default: all)")
    parser.add_argument("--replace", action="store_true", help="overwrite files that exist")


def run(args: argparse.Namespace) -> int:
    from featuredb.ingest import export_data

    for path in export_data(args.db, args.folder, args.names or None, replace=args.replace):
        print(printable(str(path)))
    return 0
