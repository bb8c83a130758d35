"""The store that an example trains on: the one named on its command line, or else the demo's generated graph."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator

from demo import generate

import featuredb as fdb


@contextlib.contextmanager
def example_store(description: str | None) -> Iterator[fdb.Database]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("db", nargs="?", help="a store with x, y, graph, train_idx and test_idx (default: generated)")
    path = parser.parse_args().db
    if path:
        fdb.open(path)  # mode "a" would make an empty store of a mistyped path
        yield fdb.open(path, "a")
        return
    with tempfile.TemporaryDirectory(prefix="example-", dir=".") as folder:
        db = fdb.open(f"{folder}/g.fdb", "a")
        generate(db)
        yield db
