"""`featuredb verify`, `compact`, `convert`, `gc` and `tag`."""

from __future__ import annotations

import argparse
import json

import featuredb

from .display import add_command, counted, printable, size, working
from .info import print_contents

CODECS = ("float16", "bfloat16", "int8", "int4", "bits", "sparse")


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    for name, summary, run in [
        ("verify", "check every page of a store; exit with 1 on a problem", verify),
        ("compact", "rewrite each table and graph that has changes as one piece", compact),
        ("gc", "delete the files that no commit, tag or reader needs", gc),
    ]:
        parser = add_command(subparsers, name, summary, [f"featuredb {name} g.fdb"], run)
        parser.add_argument("db", metavar="DB", help="the store")
        if run is verify:
            parser.add_argument("--json", action="store_true", help='print {"ok": ..., "problems": [...]}')
    examples = ["featuredb convert g.fdb x int8", "featuredb convert g.fdb x none"]
    parser = add_command(subparsers, "convert", "store a table with another codec", examples, convert)
    parser.add_argument("db", metavar="DB", help="the store")
    parser.add_argument("table", metavar="TABLE", help="the table, which is replaced")
    choices = (*CODECS, "none")
    parser.add_argument("codec", type=str.lower, choices=choices, help="only bits, sparse and none lose nothing")
    examples = ["featuredb tag g.fdb week51", "featuredb tag g.fdb", "featuredb tag g.fdb week51 --drop"]
    parser = add_command(subparsers, "tag", "name the newest commit, so that it can be opened later", examples, tag)
    parser.add_argument("db", metavar="DB", help="the store")
    parser.add_argument("name", metavar="NAME", nargs="?", help="without one, list the tags")
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--replace", action="store_true", help="move a tag that exists")
    choice("--drop", action="store_true", help="remove the tag; gc then frees what only it held")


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


def open_for_writing(path: str) -> featuredb.Database:
    featuredb.open(path).close()  # mode "a" alone would make a new store of a mistyped path
    return featuredb.open(path, mode="a")


def _piece_counts(db: featuredb.Database) -> tuple[int, int]:
    info = db.info()
    levels = sum(graph["levels"] for graph in info["graphs"].values())
    return sum(table["segments"] + table["patches"] for table in info["tables"].values()), levels


def compact(args: argparse.Namespace) -> int:
    with open_for_writing(args.db) as db:
        before = _piece_counts(db)
        version = db.version
        with working("compacting"):
            db.compact()
        counts = zip(("segments and updates", "levels of edges"), before, _piece_counts(db), strict=True)
        lines = [f"merged {old:,} {what} into {new:,}" for what, old, new in counts if old != new]
        print("\n".join(lines) or ("nothing to merge" if db.version == version else "brought the graphs up to date"))
    return 0


def convert(args: argparse.Namespace) -> int:
    with open_for_writing(args.db) as db:
        version = db.version
        with db.write() as tx:
            tx.convert(args.table, None if args.codec == "none" else args.codec)
        info = db.info()
        print_contents(info, only={args.table})
        stale = [name for name, plan in info["plans"].items() if args.table in plan["tables"] and plan["stale"]]
        if stale:
            print(f"these plans need refresh_plan: {printable(', '.join(stale))}")
        print("it was so already" if db.version == version else "featuredb gc frees the old rows")
    return 0


def tag(args: argparse.Namespace) -> int:
    if args.name is None:
        if args.drop or args.replace:
            raise featuredb.InvalidInputError("--drop and --replace need the tag's name")
        info = featuredb.open(args.db).info()
        only_tags: dict = info | {"tables": {}, "graphs": {}, "plans": {}, "schema": {"node_types": {}}}
        if info["tags"]:
            print_contents(only_tags)
        else:
            print("no tags")
        return 0
    with open_for_writing(args.db) as db, working("tagging"):
        if args.drop:
            db.drop_tag(args.name)
            done = "was dropped"
        else:
            db.tag(args.name, replace=args.replace)
            done = f"names commit {db.info()['tags'][args.name]['version']}"
    print(f"{printable(args.name)} {done}")
    return 0


def gc(args: argparse.Namespace) -> int:
    with open_for_writing(args.db) as db, working("collecting"):
        freed = db.gc()
    print(f"freed {size(freed)}")
    return 0
