"""Database: a handle on a store."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from ._arrays import one_of
from .errors import InvalidInputError
from .snapshot import Names, Snapshot
from .storage import tables, verify
from .storage.catalog import State
from .storage.records import FORMAT, GraphRecord, TableRecord
from .storage.store import Store
from .storage.writing import Staging
from .transaction import Transaction, transaction

T = TypeVar("T")


def open(path: str | os.PathLike[str], mode: str = "r") -> Database:
    """Open the store in the folder `path`. Mode "r" writes nothing; "a" can write, and creates it if absent."""
    return Database(path, mode)


def _table_info(table: TableRecord) -> dict[str, Any]:
    return {
        "shape": list(table.shape),
        "dtype": table.dtype,
        "bytes": table.nbytes,
        "segments": len(table.segments),
        "patches": len(table.patches),
        "attached": table.segments[0].blob.path,
    }


def _graph_info(graph: GraphRecord) -> dict[str, Any]:
    return {
        "num_nodes": [graph.num_src, graph.num_dst] if graph.bipartite else graph.num_dst,
        "num_edges": graph.num_edges,
        "max_degree": graph.max_degree,
        "bytes": graph.offsets.nbytes + graph.edges.nbytes,
    }


class Database(Names):
    """A store, always seen at its newest commit. It holds no lock or open file between calls, so threads and
    processes may share it freely, and it can be pickled."""

    def __init__(self, path: str | os.PathLike[str], mode: str = "r") -> None:
        self._mode = one_of(mode, ("r", "a"), "mode")
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
            raise InvalidInputError(f"a store's path must name a folder, and {path!r} does not")
        super().__init__(Store(Path(os.path.realpath(os.path.expanduser(path)))))
        if mode == "a":
            self._store.create_if_absent()
        self._store.check()

    def __reduce__(self) -> tuple:
        return Database, (self.path, self._mode)

    def __repr__(self) -> str:
        return f"<featuredb.Database {str(self.path)!r} mode={self._mode!r}>"

    def _with_state(self, opener: Callable[[State], T]) -> T:
        return self._store.open_current(opener)

    @property
    def _writable_store(self) -> Store:
        if self._mode != "a":
            raise InvalidInputError(f'{self.path} is open read-only; open it with mode="a" to change it')
        return self._store

    @property
    def path(self) -> Path:
        return self._opened_store.root

    def snapshot(self) -> Snapshot:
        """Hold the newest commit still, to read several tables and graphs as of one moment."""
        return self._with_state(lambda state: Snapshot(self._store, state))

    def write(self, timeout: float | None = None) -> AbstractContextManager[Transaction]:
        """Start a transaction: `with db.write() as tx`. It commits durably on exit, or not at all on an error.

        There is one writer at a time. This waits for its turn, or raises LockedError after `timeout` seconds.
        """
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidInputError(f"timeout must be a number of seconds or None, not {timeout!r}")
        return transaction(self._writable_store, timeout)

    def plans(self) -> list[str]:
        return sorted(self._state.plans)

    # PLANS

    def info(self) -> dict[str, Any]:
        """What the store holds, from the catalog alone, in types that JSON takes."""
        state = self._state
        return {
            "path": str(self.path),
            "format": FORMAT,
            "version": state.version,
            "tables": {name: _table_info(table) for name, table in sorted(state.tables.items())},
            "graphs": {name: _graph_info(graph) for name, graph in sorted(state.graphs.items())},
            "plans": {},
        }

    def verify(self) -> list[str]:
        """Read and check every page. Returns a line for each damaged file, with its cure; none if all is sound."""
        return verify.verify(self._store)

    def compact(self) -> None:
        """Rewrite each table that was appended to or updated as one segment. `gc` then frees the old ones."""
        store = self._writable_store
        with store.writing() as state, Staging(store.data) as staging:
            for name, table in state.tables.items():
                if len(table.parts) > 1:
                    state = state.changed("table", name, tables.compact(staging, name, table))
            if staging:
                store.commit(state, staging)

    def gc(self) -> int:
        """Delete the files that neither the newest commit nor any live handle needs. Returns the bytes freed."""
        store = self._writable_store
        with store.writing() as state:
            return store.collect(state)
