"""Reading tables and graphs by name: from the newest commit, or from one that is held still."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import ArrayLike

from ._sizes import Size
from .delivery.batch import Request
from .errors import CorruptionError, InvalidInputError
from .graph import Graph
from .passes.statistics import ColumnStatistics, column_statistics
from .schema import Schema
from .storage import blobs
from .storage.state import State
from .storage.store import Store
from .stream.handle import Stream
from .stream.options import check_options
from .table import Table

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Self = TypeVar("Self", bound="Names")


class Names(abc.ABC):
    """What a Database and a Snapshot have in common."""

    def __init__(self, store: Store) -> None:
        self._opened_store = store
        self._closed = False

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

    @property
    def schema(self) -> Schema:
        """What the tables and graphs mean: their node and edge types, and what each table has a row for."""
        return Schema(self._store, self._state)

    def tables(self) -> list[str]:
        """The names of the tables, sorted."""
        return sorted(self._state.tables)

    def graphs(self) -> list[str]:
        """The names of the graphs, sorted."""
        return sorted(self._state.graphs)

    def __contains__(self, name: object) -> bool:
        state = self._state
        return isinstance(name, str) and (name in state.tables or name in state.graphs)

    __iter__: Any = None  # or else Python would try db[0], db[1], ...

    def __getitem__(self, name: str) -> Table:
        return self.table(name)

    def table(self, name: str, io: str = "auto", cache: Size | None = None, *, threads: int | None = None) -> Table:
        """Open the table `name`, as `db[name]` does with the defaults. Keep the handle: it remembers its maps, checked
        pages, cache and buffers.

        `io` is "io_uring", "pread", "mmap", or "auto": mmap if no `cache` is given and the table, with all that is
        mapped already, takes at most half the memory that the process may use; or else io_uring, or pread where that
        is refused. `cache` is the size of a scan-resistant row cache. `threads` share a large gather.

        Raises:
            NotFoundError: there is no such table.
            StorageError: `io="io_uring"` is refused here.

        Example:
            x = db.table("x", cache="10%")
        """
        return self._with_state(lambda state: Table(self._store, name, state.find("table", name), io, cache, threads))

    def graph(self, name: str = "graph", io: str = "auto") -> Graph:
        """Open the graph `name`. `io` is as for a table, but "auto" always maps it, except in `sample_many` if it is
        too large. "io_uring" and "pread" leave the page cache alone.

        Raises:
            NotFoundError: there is no such graph.

        Example:
            g = db.graph("graph")
        """
        return self._with_state(lambda state: Graph(self._store, name, state, io))

    def statistics(self, table: str, until: Any = None) -> dict[str, ColumnStatistics]:
        """The count, nulls, mean, deviation and quantiles, or the categories, of each column of `table`: by heading, or
        else by its number. It takes one pass over the table, and leaves out erased nodes and removed edges.

        With `until`, a date or a number, only the rows up to that time count. Rows that have no time all do.

        Raises:
            InvalidInputError: `until` is given, but the store has no times.

        Example:
            mean = [column.mean for column in db.statistics("x").values()]
        """
        return self._with_state(lambda state: column_statistics(self._store.data, state, table, until))

    def stream(
        self,
        batches: Iterable[ArrayLike | Mapping[str, ArrayLike] | Request],
        table: str | None = None,
        *,
        memory: Size | None = None,
        disk: Size | None = None,
        hot: ArrayLike | Mapping[str, ArrayLike] | None = None,
        scratch: str | os.PathLike[str] | None = None,
        prefetch: int = 4,
        device: str | int | torch.device | None = None,
        device_memory: Size = 0,
        io: str = "auto",
        share: bool | None = None,
        threads: int | None = None,
    ) -> Stream:
        """Read the rows of fresh `batches`, which may be endless, and yield them as `Batch`es in the same order.

        `batches` gives id arrays or `Request`s; without `table`, ids are dicts by table name. It is pulled on the
        thread that iterates, and may be pulled thousands of batches ahead. A bad id, or an exception from it, is
        raised after the batches before it.

        `memory` caps all that the stream holds but for `prefetch + 2` batches, and `disk` its nameless files in
        `scratch`. None takes a safe share of each. `hot` is the ids to keep in memory, hottest first, or a dict of
        them by table; by default they are those of highest degree, and then those that are asked for most. With
        a torch `device`, features are tensors there, and `device_memory` more of hot rows live there. With `share`,
        the processes on this host hold one copy of the hot rows, as the ranks of torch.distributed do by default.

        `prefetch` batches are read ahead, on at most `threads` cores, and `io` is as for a table.

        Raises:
            OutOfRangeError: a batch has an id outside its table.
            StorageError: `scratch` has no room for `disk`.

        Example:
            with db.stream(batches, table="x", memory="10%", disk="1x") as stream:
                for batch in stream:
                    step(batch.features)
        """
        budgets: dict[str, Any] = {"memory": memory, "disk": disk, "device_memory": device_memory}
        reading: dict[str, Any] = {"hot": hot, "scratch": scratch, "prefetch": prefetch, "io": io, "share": share}

        def start(state: State) -> Stream:
            options = check_options(
                self._store.root, state, table, device=device, threads=threads, **budgets, **reading
            )
            if table is not None:
                state = State(state.version, {table: state.tables[table]}, state.graphs)
            return Stream(self._store.data, state, Snapshot(self._store, state), batches, options)

        return self._with_state(start)

    def close(self) -> None:
        """Tables, graphs, streams and plans that were opened from it go on working."""
        self._closed = True

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def reopened(store: Store, state: State) -> Snapshot:
    with store.reopening(f"the snapshot of commit {state.version}"):
        return Snapshot(store, state)


class Snapshot(Names):
    """The tables and graphs of one commit, kept from `gc` until this is closed or dropped."""

    def __init__(self, store: Store, state: State) -> None:
        super().__init__(store)
        self._held = state.data()
        self._pins = []
        for blob in state.data_blobs():
            try:
                self._pins.append(blobs.pin(store.data, blob))
            except CorruptionError:
                # A lost file that the newest commit still names is damage, which only its own table should report.
                if not store.root.exists() or blob.id not in store.catalog.read().blob_ids():
                    raise

    def __repr__(self) -> str:
        return f"<featuredb.Snapshot {str(self._opened_store.root)!r} commit={self._held.version}>"

    def __reduce__(self) -> tuple:
        return reopened, (self._store, self._held)

    def _with_state(self, opener: Callable[[State], T]) -> T:
        assert self._store  # which raises if this is closed
        return opener(self._held)

    def close(self) -> None:
        """Let `gc` have its files. What was opened from it goes on working."""
        super().close()
        self._pins.clear()
