"""`featuredb import`."""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial
from typing import Any

import featuredb

from .display import add_command, printable
from .flags import as_flags
from .info import print_contents
from .upkeep import CODECS

_PARTS = {
    "edges": "an edge list, an array of shape (2, E) or (E, 2), or a sparse matrix",
    "features": "a row for each node, in order or with an id column; or (node, feature, value)",
    "labels": "a class or row of labels for each node, in order or with an id column",
    "edge_features": "a row for each edge, in the order of the edges",
}
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}  # None leaves it to the schema
_COMMAND_ARGUMENTS = ("run", "source", "db", "key", "column", *_PARTS)  # the others are keywords of `import_data`


def _pair(form: str, text: str) -> tuple[str, str]:
    left, _, right = text.partition("=")
    if not left or not right:
        raise argparse.ArgumentTypeError(f"{text!r} is not {form}")
    return left, right


def _repeated(form: str) -> dict[str, Any]:
    return {"type": partial(_pair, form), "action": "append", "metavar": form}


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(
        subparsers,
        "import",
        "bring files or a public dataset into a store",
        [
            "featuredb import pubmed pubmed.fdb",
            "featuredb import arxiv.zip arxiv.fdb --undirected --dtype float16",
            "featuredb import --edges edges.csv --features x.npy --labels y.csv --split 0.6,0.2,0.2 g.fdb",
            "featuredb import ratings.csv g.fdb --node-types user,rates,film --column time=timestamp",
            "featuredb import ratings.csv --dry-run > schema.yaml",
            "featuredb import tables/ shop.fdb",
            "featuredb import today.csv g.fdb --schema schema.yaml --append",
            "featuredb import features.bin g.fdb --dtype float32 --dim 128 --attach",
        ],
        run,
    )
    parser.usage = "%(prog)s [options] SOURCE DB\n       %(prog)s [options] --edges F --features F --labels F DB"
    parser.usage += "\n       %(prog)s [options] --schema FILE [SOURCE] DB"
    parser.add_argument(
        "source", metavar="SOURCE", help="a file, folder or archive, by path or URL; or a name such as cora"
    ).required = False
    # Unlike nargs="?", this lets flags stand between the two paths.
    parser.add_argument("db", metavar="DB", help="the store, which is created if absent").required = False

    parts = parser.add_argument_group("in place of SOURCE, any of")
    for name, text in _PARTS.items():
        parts.add_argument("--" + name.replace("_", "-"), metavar="F", help=text)

    either = argparse.BooleanOptionalAction
    add = parser.add_argument_group("which column is what").add_argument
    roles = "src, dst, time, weight, relation, edge_features; id, features, categorical, label, split, train, val, "
    roles += "test; skip"
    add("--column", **_repeated("ROLE=NAME"), help=f"by heading or number. Roles: {roles}")
    add("--node-types", metavar="A,B", help="of the sources and destinations, or user,buys,item; none for no types")
    add("--dry-run", **_SWITCH, help="write nothing, and print what was inferred as a schema; DB is optional")
    add("--schema", metavar="FILE", help="a schema as --dry-run prints it")

    add = parser.add_argument_group("what to store").add_argument
    add("--append", **_SWITCH, help="add new nodes and edges, and change rows, by their original ids")
    add("--change-past", **_SWITCH, help="let --append overwrite features and keys in a store with times")
    add("--replace", **_SWITCH, help="overwrite tables and graphs that have the same names")
    add("--attach", **_SWITCH, help="use the feature file in place, without copying it")
    add("--dtype", help="convert the features, as to float16 or bfloat16; for a raw file, what it holds")
    add("--codec", choices=CODECS, help="store the features in fewer bytes; only bits and sparse lose nothing")
    add(
        "--undirected", action=either, help="add the reverse of each edge that lacks one (default: if the file says so)"
    )
    add("--allow-leaks", **_SWITCH, help="accept splits that overlap, and a feature that equals the label")
    add("--split", help="fractions for train, val and test, as in 0.6,0.2,0.2, or the name of a published split")
    add("--seed", type=int, metavar="N", help="seed of a split that is drawn at random (default: 0)")
    add("--name", help="the name for a source of one array (default: x, y or graph)")
    add("--key", **_repeated("NAME=KEY"), help="store the array KEY as NAME; may be repeated")

    add = parser.add_argument_group("where a file does not say").add_argument
    add("--dim", type=int, metavar="N", help="values in a feature row, for raw and (node, feature, value) files")
    add("--num-nodes", type=int, metavar="N", help="ids are row numbers below N, so keep their gaps")
    add("--features-format", choices=["dense", "coo"], help="a row for each node, or (node, feature, value)")
    add("--header", action=either, help="whether a first line that could be either is a header")
    add("--comments", action=either, help="whether a line that starts with # or %% and could be a row is a comment")
    add("--null-words", action=either, help="whether NULL, NA and the like mean no value among ids and classes")
    add(
        "--negative-labels", choices=["unlabelled", "classes", "values", "unchanged"], help="what labels below zero are"
    )
    add("--dangling", choices=["error", "skip"], help="what a foreign key that names no row gives (default: error)")
    add("--id-column", action=either, help="whether features and labels start with the node's id")
    add("--text-ids", **_SWITCH, help="ids are names, even where they look like numbers")
    add("--edges-format", choices=["list", "matrix", "lines"], help="a row for each edge, or for each node, or (2, E)")
    add("--one-based", **_SWITCH, help="ids count the rows from 1")
    add("--encoding", metavar="NAME", help="of text files, if not UTF-8 or UTF-16; Excel on Windows saves cp1252")
    add("--date-format", metavar="FORMAT", help="as for strptime: %%d/%%m/%%Y")


def _columns(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """A role that is given again gets more columns."""
    return {role: ",".join(name for given, name in pairs if given == role) for role, _ in pairs}


def run(args: argparse.Namespace) -> int:
    parts = {name: getattr(args, name) for name in _PARTS if getattr(args, name) is not None}
    paths = [path for path in (args.source, args.db) if path is not None]
    has_source = bool(parts) or (args.schema is not None and len(paths) < 2)
    source = paths.pop(0) if paths and not has_source else parts or None
    if not (source or args.schema) or len(paths) > 1 or not (paths or args.dry_run):
        raise featuredb.InvalidInputError("give either SOURCE DB, or DB with --edges, --features, --labels or --schema")
    if args.append and not paths:
        raise featuredb.InvalidInputError("--append needs the store, even in a dry run")

    from featuredb.ingest import import_data

    db = paths[0] if paths else f"dry-run-{os.getpid()}.fdb"
    options = {name: value for name, value in vars(args).items() if name not in _COMMAND_ARGUMENTS}
    imported = import_data(
        source, db, keys=dict(args.key or []) or None, columns=_columns(args.column or []), **options
    )
    for note in imported.notes:
        print(f"note: {printable(as_flags(note))}", file=sys.stderr)
    if args.dry_run:
        print(f"# Would write {printable(', '.join(imported.graphs + imported.tables))}", flush=True)
        sys.stdout.buffer.write(imported.schema.encode())  # a schema is UTF-8 in any locale
        return 0
    with featuredb.open(db) as store:
        print_contents(store.info(), only={*imported.tables, *imported.graphs})
    if imported.rows_read:
        print(f"{imported.rows_read:,} rows read, {imported.rows_stored:,} stored")
    return 0
