"""Database: a handle on a store."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from ._arrays import one_of
from ._sizes import Size
from .errors import InvalidInputError
from .io.backend import check_io
from .plan import manage
from .plan.analysis import summary
from .plan.build import check_options
from .plan.handle import Plan
from .snapshot import Names, Snapshot
from .storage import blobs, indexes, tables, verify
from .storage.records import GraphRecord, TableRecord, blobs_in
from .storage.state import State
from .storage.store import Store
from .storage.writing import Staging
from .transaction import Transaction, transaction

T = TypeVar("T")


def open(path: str | os.PathLike[str], mode: str = "r") -> Database:
    """Open the store in the folder `path`. Mode "r" writes nothing; "a" can write, and creates it if absent."""
    return Database(path, mode)


def _table_info(folder: Path, table: TableRecord) -> dict[str, Any]:
    first, whole = table.segments[0], len(table.parts) == 1
    return {
        "shape": list(table.shape),
        "dtype": table.dtype,
        "bytes": table.nbytes,
        "segments": len(table.segments),
        "patches": len(table.patches),
        "attached": first.blob.path,
        "file": (first.blob.path or str(blobs.data_path(folder, first.blob.id))) if whole else None,
        "offset": first.offset if whole else None,
    }


def _graph_info(graph: GraphRecord, state: State) -> dict[str, Any]:
    told, index_bytes = None, sum(blob.nbytes for blob in blobs_in(graph.index))
    if index := graph.index:
        told = {"time": index.time and index.time.name, "weight": index.weight and index.weight.name}
        told |= {"bytes": index_bytes, "current": indexes.is_current(graph, state.tables)}  # type: ignore[dict-item]
    return {
        "num_nodes": [graph.num_src, graph.num_dst] if graph.bipartite else graph.num_dst,
        "num_edges": graph.num_edges,
        "num_edge_ids": graph.num_edge_ids,
        "max_degree": graph.max_degree,
        "bytes": sum(blob.nbytes for blob in blobs_in(graph)) - index_bytes,
        "levels": len(graph.levels) + len(graph.removed),
        "index": told,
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

    def plan(self, name: str, io: str = "auto") -> Plan:
        """Open a plan. With "auto" it reads through io_uring, or pread where that is refused."""
        return Plan(self._store, name, self._state.find("plan", name), io)

    def create_plan(
        self,
        name: str,
        batches: Iterable[Any],
        table: str | None = None,
        *,
        memory: Size = "10%",
        disk: Size | None = None,
        replace: bool = False,
        build_memory: Size | None = None,
        window: int | None = None,
        layout: str = "auto",
        bandwidth: float | None = None,
        iops: float | None = None,
        io: str = "auto",
        progress: bool | None = None,
    ) -> Plan:
        """Store `batches`, and lay their rows out so that an epoch reads little but long runs.

        `batches` is read once, and gives id arrays or `Request`s; without `table`, ids are dicts by table name.
        `memory` caps the rows that a process holds, `disk` the bytes of row copies (None: as much as helps and
        fits), and `build_memory` this call's own memory. `layout="auto"` takes the cheapest layout and `window`
        for a device with that `bandwidth` and `iops`, which are measured if not given; "minhash" is DiskGNN's.
        `progress` shows bars: always, never, or by default on a terminal.
        """
        store, io = self._writable_store, check_io(io)
        options = check_options(memory, disk, build_memory, layout, window, bandwidth, iops)
        return Plan(store, name, manage.create(store, name, batches, table, options, replace, progress), io)

    def refresh_plan(self, name: str, *, io: str = "auto", progress: bool | None = None, **changes: Any) -> Plan:
        """Lay a plan out again from its stored batches, after its table has changed or for other budgets.

        `changes` are any of create_plan's memory, disk, build_memory, layout, window, bandwidth and iops.
        """
        store, io, earlier = self._writable_store, check_io(io), vars(self._state.find("plan", name).options)
        if unknown := changes.keys() - earlier.keys():
            raise InvalidInputError(f"refresh_plan cannot change {min(unknown)!r}; it takes {', '.join(earlier)}")
        return Plan(
            store, name, manage.refresh(store, name, check_options(*(earlier | changes).values()), progress), io
        )

    def drop_plan(self, name: str) -> None:
        """Remove a plan and free its space. An epoch that is running ends normally; `gc` then frees the rest."""
        manage.drop(self._writable_store, name)

    def info(self) -> dict[str, Any]:
        """What the store holds, from the catalog alone, in types that JSON takes."""
        state = self._state
        return {
            "path": str(self.path),
            "format": state.format,
            "requires": list(state.requires),
            "version": state.version,
            "tables": {name: _table_info(self._store.data, table) for name, table in sorted(state.tables.items())},
            "graphs": {name: _graph_info(graph, state) for name, graph in sorted(state.graphs.items())},
            "plans": {name: summary(state, plan) for name, plan in sorted(state.plans.items())},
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
            for name, graph in state.graphs.items():
                state = state.changed("graph", name, indexes.rebuilt(staging, name, graph, state.tables))
            if state != store.catalog.last_read:
                store.commit(state, staging)

    def gc(self) -> int:
        """Delete the files that neither the newest commit nor any live handle needs. Returns the bytes freed."""
        store = self._writable_store
        with store.writing() as state:
            return store.collect(state)
