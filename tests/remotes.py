"""What the tests of push and pull share."""

import contextlib

import numpy as np
import pytest

import featuredb as fdb
from featuredb.remote.bucket import Bucket


def data_of(db):
    graphs = {name: db.graph(name) for name in db.graphs()}
    return {
        "tables": {name: (db[name].shape, db[name][:].tobytes()) for name in db.tables()},
        "graphs": {name: [part.tobytes() for part in g.neighbors(np.arange(g.num_dst))] for name, g in graphs.items()},
        "schema": str(db.schema),
    }


def change(db, value=1):
    with db.write() as tx:
        tx.update("y", [0], [value])


def holds(folder, needle):
    return any(needle in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def assert_pulls(url, path, expected, **options):
    db = fdb.pull(url, path, **options)
    assert data_of(db) == expected
    assert db.verify() == []
    assert sorted(entry.name for entry in path.iterdir()) == ["FORMAT", "catalog.mdb", f"commit-{db.version}", "data"]
    return db


@contextlib.contextmanager
def before_request(nth, action):
    """Runs `action` before the nth request to any remote. It gives a list, which is empty if there was none."""
    count, reached = iter(range(10**9)), []

    def watching(request):
        def call(*arguments):
            if not reached and next(count) == nth:
                reached.append(request.__name__)
                action()
            return request(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("sizes", "read_record", "read_into", "write", "delete"):
            patch.setattr(Bucket, name, watching(getattr(Bucket, name)))
        yield reached
