"""`featuredb import`."""

from __future__ import annotations

import argparse
import sys

import featuredb

from .display import add_command, printable
from .info import print_contents

_PARTS = {
    "edges": "an edge list, an array of shape (2, E) or (E, 2), or a sparse matrix",
    "features": "a row for each node, in order or with an id column; or (node, feature, value)",
    "labels": "a class or row of labels for each node, in order or with an id column",
    "edge_features": "a row for each edge, in the order of the edges",
}
_OPTIONS = (
    *("replace", "attach", "name", "dtype", "dim", "undirected", "split", "seed", "num_nodes"),
    *("features_format", "header", "id_column", "text_ids"),
)


def _key(text: str) -> tuple[str, str]:
    name, _, key = text.partition("=")
    if not name or not key:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=KEY, as in x=embeddings")
    return name, key


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(
        subparsers,
        "import",
        "bring files or a public dataset into a store",
        [
            "featuredb import pubmed pubmed.fdb",
            "featuredb import arxiv.zip arxiv.fdb --undirected --dtype float16",
            "featuredb import --edges edges.csv --features x.npy --labels y.csv --split 0.6,0.2,0.2 g.fdb",
            "featuredb import features.bin g.fdb --dtype float32 --dim 128 --attach",
        ],
        run,
    )
    parser.usage = "%(prog)s [options] SOURCE DB\n       %(prog)s [options] --edges F --features F --labels F DB"
    parser.add_argument("source", metavar="SOURCE", help="a file, folder or archive, or a name such as cora or reddit")
    # Unlike nargs="?", this lets flags stand between the two paths.
    parser.add_argument("db", metavar="DB", help="the store, which is created if absent").required = False

    parts = parser.add_argument_group("in place of SOURCE, any of")
    for name, text in _PARTS.items():
        parts.add_argument("--" + name.replace("_", "-"), metavar="F", help=text)

    add = parser.add_argument_group("what to store").add_argument
    add("--replace", action="store_true", help="overwrite tables and graphs that have the same names")
    add("--attach", action="store_true", help="use the feature file in place, without copying it")
    add("--dtype", help="convert the features, as to float16 or bfloat16; for a raw file, what it holds")
    add("--undirected", action="store_true", help="add the reverse of each edge that lacks one")
    add("--split", help="fractions for train, val and test, as in 0.6,0.2,0.2, or the name of a published split")
    add("--seed", type=int, default=0, metavar="N", help="seed of the random split (default: 0)")
    add("--name", help="the name for a source of one array (default: x, y or graph)")
    add("--key", type=_key, action="append", metavar="NAME=KEY", help="store the array KEY as NAME; may be repeated")

    add = parser.add_argument_group("where a file does not say").add_argument
    either = argparse.BooleanOptionalAction
    add("--dim", type=int, metavar="N", help="values in a feature row, for raw and (node, feature, value) files")
    add("--num-nodes", type=int, metavar="N", help="ids are row numbers below N, so keep their gaps")
    add("--features-format", choices=["dense", "coo"], help="a row for each node, or (node, feature, value)")
    add("--header", action=either, help="whether a first line that could be either is a header")
    add("--id-column", action=either, help="whether features and labels start with the node's id")
    add("--text-ids", action="store_true", help="ids are names, even where they look like numbers")


def run(args: argparse.Namespace) -> int:
    parts = {name: getattr(args, name) for name in _PARTS if getattr(args, name) is not None}
    if bool(parts) == (args.db is not None):
        raise featuredb.InvalidInputError("give either SOURCE DB, or DB with --edges, --features or --labels")
    source, db = (parts, args.source) if parts else (args.source, args.db)

    from featuredb.ingest import import_data

    imported = import_data(source, db, keys=dict(args.key or []), **{name: getattr(args, name) for name in _OPTIONS})
    for note in imported.notes:
        print(f"note: {printable(note)}", file=sys.stderr)
    with featuredb.open(db) as store:
        print_contents(store.info(), only={*imported.tables, *imported.graphs})
    return 0
