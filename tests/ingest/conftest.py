import itertools
import re

import numpy as np
import pytest
from featuredb_tools.flags import as_flags

import featuredb as fdb
from featuredb.ingest import IdMap, import_data


class Contents(dict):
    """A whole store in memory: each table as an array, and each graph as its (2, E) edges in e_id order."""

    def __init__(self, path, notes=()):
        self.path = path
        self.notes = as_flags("\n".join(notes))
        self.num_nodes = {}
        with fdb.open(path) as db:
            for name in db.tables():
                self[name] = db[name][0 : len(db[name])]
            for name in db.graphs():
                graph = db.graph(name)
                indptr, src, e_id = graph.neighbors(np.arange(graph.num_dst))
                self[name] = np.full((2, graph.num_edges), -1)
                self[name][:, e_id] = src, np.repeat(np.arange(graph.num_dst), np.diff(indptr))
                self.num_nodes[name] = graph.num_nodes

    def texts(self, name):
        return [bytes(row).rstrip(b"\0").decode() for row in self[name]]

    def edges(self, name="graph"):
        """As pairs of original ids."""
        types = name.split("/")[::2] if "/" in name else [None, None]
        with fdb.open(self.path) as db:
            ends = [
                IdMap(db, node_type).to_ids(rows).tolist() for node_type, rows in zip(types, self[name], strict=True)
            ]
        return list(zip(*ends, strict=True))

    def holds(self, expected, only=True):
        """Assert equal values, and equal dtypes where an array is given."""
        if only:
            assert sorted(self) == sorted(expected)
        for name, value in expected.items():
            assert self[name].shape == np.shape(value), name
            np.testing.assert_array_equal(self[name], value, err_msg=name)
            if isinstance(value, np.ndarray):
                assert self[name].dtype == value.dtype, name


@pytest.fixture
def contents():
    return Contents


@pytest.fixture
def load(tmp_path):
    """Import into a fresh store, or into `db`, and return what it holds."""
    numbers = itertools.count()

    def load(source, db=None, **options):
        db = db or tmp_path / f"store{next(numbers)}.fdb"
        imported = import_data(source, db, **options)
        store = Contents(db, imported.notes)
        store.rows = imported.rows_read, imported.rows_stored
        return store

    return load


@pytest.fixture
def refused(tmp_path):
    """Assert that an import fails with a message that matches as the command shows it, and leaves no store."""

    def refused(source, pattern, error=fdb.InvalidInputError, **options):
        with pytest.raises(error) as raised:
            import_data(source, tmp_path / "refused.fdb", **options)
        assert not re.search(r" --[a-z]", str(raised.value))
        message = as_flags(str(raised.value))
        assert re.search(pattern, message), message
        assert not (tmp_path / "refused.fdb").exists()

    return refused


@pytest.fixture
def save(tmp_path):
    """Write text, bytes or an array under the test's folder, and return the path."""

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            with path.open("wb") as file:
                np.save(file, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Make small inputs span many chunks, text blocks and buckets."""
    for module in (
        "base.lazy",
        "formats.npy",
        "formats.sparse",
        "formats.arrow",
        "base.texts",
        "assemble.idtables",
    ):
        monkeypatch.setattr(f"featuredb.ingest.{module}.CHUNK_BYTES", 128)
    monkeypatch.setattr("featuredb.ingest.base.regroup.BUCKET_BYTES", 200)
    monkeypatch.setattr("featuredb.ingest.assemble.undirected.BUCKET_EDGES", 16)
    monkeypatch.setattr("featuredb.ingest.assemble.dictionary.RANGE_BYTES", 2000)
    monkeypatch.setattr("featuredb.ingest.assemble.dictionary._SAMPLES", 3)
    monkeypatch.setattr("featuredb.ingest.idmap._SEARCH_IDS", 16)
    monkeypatch.setattr("featuredb.ingest.formats.lines.BLOCK_CHARS", 50)


@pytest.fixture
def sample():
    """A small graph under the store's names."""
    rng = np.random.default_rng(0)
    return {
        "x": rng.normal(size=(30, 5)).astype(np.float32),
        "y": rng.integers(0, 4, 30),
        "graph": np.stack(np.divmod(rng.choice(900, 100, replace=False), 30)),
        "train_idx": np.arange(18),
        "val_idx": np.arange(18, 24),
        "test_idx": np.arange(24, 30),
    }
