"""`featuredb push`, `pull` and `prune`."""

from __future__ import annotations

import argparse
import os
import sys
import warnings

import featuredb

from .display import add_command, counted, print_table, printable, size, working

_URL = "s3://, gs://, abfs:// or file://, or a folder; pyarrow finds the credentials"


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    examples = ["featuredb push g.fdb s3://bucket/g", "featuredb push g.fdb s3://bucket/g --tag week51"]
    pushing = add_command(subparsers, "push", "send the newest commit, or a tag, to object storage", examples, push)
    pushing.add_argument("db", metavar="DB", help="the store")
    pushing.add_argument("url", metavar="URL", help=_URL)
    pushing.add_argument("--tag", help="push this tag, and leave the remote's newest commit as it is")

    examples = ["featuredb pull s3://bucket/g g.fdb", "featuredb pull s3://bucket/g g.fdb --tag week51"]
    pulling = add_command(subparsers, "pull", "bring a store to a version that was pushed", examples, pull)
    pulling.add_argument("url", metavar="URL", help=_URL)
    pulling.add_argument("db", metavar="DB", help="the store, which is created if it is absent")
    pulling.add_argument("--tag", help="pull this tag instead of the newest commit")
    pulling.add_argument("--copies", choices=("drop", "keep"), help="what to do with versions that hold erased nodes")

    summary = "remove a remote's old versions, and those that hold erased nodes"
    examples = ["featuredb prune s3://bucket/g --dry-run", "featuredb prune s3://bucket/g --drop-tag week50"]
    pruning = add_command(subparsers, "prune", summary, examples, prune)
    pruning.add_argument("url", metavar="URL", help=_URL)
    pruning.add_argument("--drop-tag", action="append", default=[], metavar="TAG", help="remove this tag too")
    pruning.add_argument("--dry-run", action="store_true", help="only list the versions, and what would go")

    for parser in (pushing, pulling, pruning):
        parser.add_argument("--threads", type=int, default=8, help="requests at once (default: 8)")


def push(args: argparse.Namespace) -> int:
    path = featuredb.open(args.db).path  # mode "a" alone would make a new store of a mistyped path
    with featuredb.open(path, "a" if os.access(path, os.W_OK) else "r") as db:
        done = db.push(args.url, args.tag, threads=args.threads)
    print(printable(f"pushed {done.version}; sent {size(done.sent_bytes)}"))
    if done.needs_prune:
        holders = ", ".join(map(str, done.holding_erased)) or "the files of an unfinished push"
        print(printable(f"erased nodes are still in {holders}; featuredb prune removes them"))
    return 0


def pull(args: argparse.Namespace) -> int:
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        db = featuredb.pull(args.url, args.db, args.tag, copies=args.copies, threads=args.threads)
    for note in notes:
        print(f"featuredb: {printable(str(note.message))}", file=sys.stderr)
    contents = f"{counted(len(db.tables()), 'table')}, {counted(len(db.graphs()), 'graph')}"
    print(f"{printable(args.db)}: {contents}; commit {db.version}")
    return 0


def prune(args: argparse.Namespace) -> int:
    with working("pruning"):
        done = featuredb.prune(args.url, args.drop_tag, dry_run=args.dry_run, threads=args.threads)
    rows = []
    for fate, listed in (("would go" if args.dry_run else "removed", done.removed), ("kept", done.kept)):
        for version in listed:
            notes = []
            if version.is_newest:
                notes.append("the newest")
            if version.holds_erased:
                notes.append("holds erased nodes")
            rows.append([fate, str(version), f"pushed {version.pushed}", ", ".join(notes)])
    print_table(rows, "<<<<")
    print(f"{'would free' if args.dry_run else 'freed'} {size(done.freed_bytes)}")
    return 0
