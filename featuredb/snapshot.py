"""Reading tables and graphs by name: from the newest commit, or from one that is held still."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, TypeVar

from ._sizes import Size
from .errors import CorruptionError, InvalidInputError
from .graph import Graph
from .storage import blobs
from .storage.catalog import State
from .storage.records import blobs_in
from .storage.store import Store
from .table import Table

T = TypeVar("T")
Self = TypeVar("Self", bound="Names")


class Names(abc.ABC):
    """What a Database and a Snapshot have in common."""

    def __init__(self, store: Store) -> None:
        self._opened_store, self._closed = store, False

    @abc.abstractmethod
    def _with_state(self, opener: Callable[[State], T]) -> T: ...

    @property
    def _store(self) -> Store:
        if self._closed:
            raise InvalidInputError(f"this handle on {self._opened_store.root} is closed")
        return self._opened_store

    @property
    def _state(self) -> State:
        return self._with_state(lambda state: state)

    @property
    def version(self) -> int:
        """The number of the commit."""
        return self._state.version

    def tables(self) -> list[str]:
        return sorted(self._state.tables)

    def graphs(self) -> list[str]:
        return sorted(self._state.graphs)

    def __contains__(self, name: object) -> bool:
        state = self._state
        return isinstance(name, str) and (name in state.tables or name in state.graphs)

    __iter__: Any = None  # or else Python would try db[0], db[1], ...

    def __getitem__(self, name: str) -> Table:
        return self.table(name)

    def table(self, name: str, io: str = "auto", cache: Size | None = None, *, threads: int | None = None) -> Table:
        """Open a table. Keep the handle: it remembers its maps, checked pages, cache and buffers.

        `io` is "io_uring", "pread", "mmap", or "auto": mmap if no `cache` is given and the table, with all that is
        mapped already, takes at most half the memory that the process may use; or else io_uring, or pread where that
        is refused. `cache` is the size of a scan-resistant row cache. `threads` copy the rows of a large gather
        from a mapped table.
        """
        return self._with_state(lambda state: Table(self._store, name, state.find("table", name), io, cache, threads))

    def graph(self, name: str = "graph") -> Graph:
        return self._with_state(lambda state: Graph(self._store, name, state.find("graph", name)))

    def close(self) -> None:
        """Tables, graphs and plans that were opened from it go on working."""
        self._closed = True

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _reopen(store: Store, state: State) -> Snapshot:
    with store.reopening(f"the snapshot of commit {state.version}"):
        return Snapshot(store, state)


class Snapshot(Names):
    """The tables and graphs of one commit, kept from `gc` until this is closed or dropped."""

    def __init__(self, store: Store, state: State) -> None:
        super().__init__(store)
        self._held, self._pins = State(state.version, state.tables, state.graphs), []
        for blob in blobs_in((*state.tables.values(), *state.graphs.values())):
            try:
                self._pins.append(blobs.pin(store.data, blob))
            except CorruptionError:
                # A lost file that the newest commit still names is damage, which only its own table should report.
                if not store.root.exists() or blob.id not in store.catalog.read().blob_ids():
                    raise

    def __reduce__(self) -> tuple:
        return _reopen, (self._store, self._held)

    def _with_state(self, opener: Callable[[State], T]) -> T:
        assert self._store
        return opener(self._held)

    def close(self) -> None:
        super().close()
        self._pins.clear()
