"""`featuredb verify`, `compact` and `gc`."""

from __future__ import annotations

import argparse
import json

import featuredb

from .display import add_command, counted, printable, size, working


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    for name, summary, run in [
        ("verify", "check every page of a store; exit with 1 on a problem", verify),
        ("compact", "rewrite appended and updated tables as one segment each", compact),
        ("gc", "delete the files that no commit and no reader needs", gc),
    ]:
        parser = add_command(subparsers, name, summary, [f"featuredb {name} g.fdb"], run)
        parser.add_argument("db", metavar="DB", help="the store")
        if run is verify:
            parser.add_argument("--json", action="store_true", help='print {"ok": ..., "problems": [...]}')


def verify(args: argparse.Namespace) -> int:
    try:
        with featuredb.open(args.db) as db, working("verifying"):
            problems = db.verify()
    except featuredb.CorruptionError as error:  # a damaged catalog does not even open
        problems = [str(error)]
    if args.json:
        print(json.dumps({"ok": not problems, "problems": problems}, indent=2))
    else:
        for problem in problems:
            print(printable(problem))
        print(f"{printable(args.db)}: {counted(len(problems), 'problem') if problems else 'ok'}")
    return 1 if problems else 0


def _open_for_writing(path: str) -> featuredb.Database:
    featuredb.open(path).close()  # mode "a" alone would make a new store of a mistyped path
    return featuredb.open(path, mode="a")


def _piece_count(db: featuredb.Database) -> int:
    return sum(table["segments"] + table["patches"] for table in db.info()["tables"].values())


def compact(args: argparse.Namespace) -> int:
    with _open_for_writing(args.db) as db:
        before = _piece_count(db)
        with working("compacting"):
            db.compact()
        after = _piece_count(db)
    print(f"merged {before:,} segments and updates into {after:,}" if after != before else "nothing to merge")
    return 0


def gc(args: argparse.Namespace) -> int:
    with _open_for_writing(args.db) as db, working("collecting"):
        freed = db.gc()
    print(f"freed {size(freed)}")
    return 0
