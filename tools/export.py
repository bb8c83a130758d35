"""`featuredb export`."""

from __future__ import annotations

import argparse

import featuredb

from .display import add_command, printable


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    examples = [
        "featuredb export g.fdb out",
        "featuredb export g.fdb out x graph",
        "featuredb export g.fdb out.parquet y emb",
        "featuredb export g.fdb s3://bucket/out",
    ]
    parser = add_command(subparsers, "export", "write tables and graphs out as .npy or Parquet files", examples, run)
    parser.add_argument("db", metavar="DB", help="the store")
    parser.add_argument(
        "folder", metavar="FOLDER", help="a path or URL for .npy files; or a .parquet file, with the original ids"
    )
    parser.add_argument("names", metavar="NAME", nargs="*", default=[], help="tables and graphs (default: all)")
    parser.add_argument("--replace", action="store_true", help="overwrite files that exist")
    parser.add_argument("--tag", help="export this tag's version (default: the newest)")


def run(args: argparse.Namespace) -> int:
    from featuredb.ingest import export_data

    source = args.db if args.tag is None else featuredb.open(args.db).snapshot(args.tag)
    for path in export_data(source, args.folder, args.names or None, replace=args.replace):
        print(printable(str(path)))
    return 0
