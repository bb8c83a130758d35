"""Database: a handle on a store."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from ._arrays import one_of
from ._progress import bars
from ._sizes import Size
from .delivery.batch import Request
from .description import describe
from .errors import InvalidInputError, NotFoundError
from .graph import Graph
from .io.backend import check_io
from .io.threads import Threads
from .passes.propagation import check_out, propagate
from .passes.top import Scorer, TopK
from .plan import manage
from .plan.build import check_options
from .plan.handle import Plan
from .remote.pushing import Pushed, push
from .schema import UNTYPED
from .snapshot import Names, Snapshot
from .storage import edits, indexes, merging, temporary, times, verify
from .storage.meanings import Propagation
from .storage.records import Origin, TagRecord
from .storage.state import State
from .storage.store import Store, check_name
from .storage.writing import Staging
from .stream.options import scratch_folder
from .table import Table
from .transaction import Transaction, transaction

T = TypeVar("T")


def open(path: str | os.PathLike[str], mode: str = "r") -> Database:
    """Open the store in the folder `path`. With `mode="r"` it writes nothing; "a" can write, and creates the store if
    the folder is absent or empty.

    Raises:
        StorageError: the folder is not a store, or is of a newer format.
        CorruptionError: its catalog is damaged.

    Example:
        db = featuredb.open("g.fdb", mode="a")
    """
    return Database(path, mode)


def _compacted(staging: Staging, state: State, *, only_erased: bool) -> State:
    for name, table in state.tables.items():
        if not table.is_compact and (table.holds_erased or not only_erased):
            state = state.changed("table", name, merging.compact(staging, name, table))
    for name, graph in state.graphs.items():
        if graph.holds_erased or not only_erased:
            graph = indexes.rebuilt(staging, name, edits.folded(staging, name, graph), state.tables)
            state = state.changed("graph", name, graph)
    return state


def _origins(state: State, depends_on: Any) -> tuple[Origin, ...]:
    def origin(item: Any) -> Origin:
        if isinstance(item, Graph | Table):
            return Origin(item.name, item._record.lineage)
        if not isinstance(item, str):
            raise InvalidInputError(f"depends_on takes graphs and tables, or their names, not {item!r:.60}")
        lineage = state.lineage_of(item)
        if lineage is None:
            raise NotFoundError(f"depends_on names {item!r}, but the store has no such graph or table")
        return Origin(item, lineage)

    is_many = isinstance(depends_on, Iterable) and not isinstance(depends_on, str)
    return tuple(dict.fromkeys(map(origin, depends_on if is_many else [depends_on])))


class Database(Names):
    """A store, always seen at its newest commit; get one from `featuredb.open`. It holds no lock or open file between
    calls, so threads and processes may share it freely, and it can be pickled.
    """

    def __init__(self, path: str | os.PathLike[str], mode: str = "r") -> None:
        self._mode = one_of(mode, ("r", "a"), "mode")
        super().__init__(Store.at(path))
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

    def snapshot(self, tag: str | None = None) -> Snapshot:
        """Hold the newest commit still, or the one with that `tag`, to read its tables and graphs as of one moment.

        Raises:
            NotFoundError: there is no such tag.

        Example:
            with db.snapshot() as held:
                rows = held["x"][held.graph().sample([0], [5]).n_id]
        """
        return self._with_state(lambda state: Snapshot(self._store, state if tag is None else state.tagged(tag)))

    def tag(self, name: str, *, replace: bool = False) -> None:
        """Name the newest commit's tables and graphs, so that `db.snapshot(name)` opens them after any later change,
        `compact` and `gc`. It copies nothing, but first compacts what still has bytes of erased nodes.

        Raises:
            InvalidInputError: `name` is taken, and `replace` is not set to move it.

        Example:
            db.tag("week51")
        """
        store = self._writable_store
        check_name(name)
        with store.writing() as state, Staging(store.data) as staging:
            if name in state.tags and not replace:
                raise InvalidInputError(f"tag {name!r} exists; drop it, or replace it")
            state = _compacted(staging, state, only_erased=True)
            now = times.now_as_text()
            tag = TagRecord(state.version, dict(state.tables), dict(state.graphs), now, dict(state.node_types))
            store.commit(state.changed("tag", name, tag), staging)

    def tags(self) -> list[str]:
        """The names of the tags, sorted."""
        return sorted(self._state.tags)

    def drop_tag(self, name: str) -> None:
        """Remove the tag `name`. `gc` then frees what only it held.

        Raises:
            NotFoundError: there is no such tag.

        Example:
            db.drop_tag("week50")
        """
        store = self._writable_store
        with store.writing() as state:
            state.find("tag", name)
            store.commit(state.changed("tag", name, None))

    def push(
        self, url: str | os.PathLike[str], tag: str | None = None, *, threads: int = 8, progress: bool | None = None
    ) -> Pushed:
        """Send the newest commit, or that with the `tag`, to the folder `url` in object storage, for `featuredb.pull`.
        It sends only what is missing there, while others write. After a kill, call it again.

        `url` is one that pyarrow.fs takes, which also finds the credentials, or a local path. `threads` send at once,
        and `progress` shows a bar: always, never, or by default on a terminal.

        After an erasure it first compacts what still has the nodes' bytes, and its result lists the remote's versions
        that hold them, until `featuredb.prune`.

        Raises:
            DivergedError: it would replace a version that it does not descend from.
            StorageError: the bucket is missing, or the server refused.

        Example:
            print(db.push("backup"))  # or an s3:// or gs:// URL
        """
        return push(self._store, url, tag, self._compact_erased, threads, progress)

    def _compact_erased(self) -> None:
        if self._mode != "a":
            raise InvalidInputError(
                f'{self.path} still has bytes of erased nodes; compact it, or open it with mode="a"'
            )
        self._compact(only_erased=True)

    def _compact(self, *, only_erased: bool) -> None:
        store = self._writable_store
        with store.writing() as state, Staging(store.data) as staging:
            state = _compacted(staging, state, only_erased=only_erased)
            if state != store.catalog.last_read:
                store.commit(state, staging)

    def write(self, timeout: float | None = None) -> AbstractContextManager[Transaction]:
        """Start a transaction. It commits durably on exit, or not at all on an error. There is one writer at a time, so
        this waits for its turn.

        Raises:
            LockedError: `timeout` seconds have passed.
            InvalidInputError: the store is open read-only.

        Example:
            with db.write() as tx:
                tx.put("x", features)
                tx.put_graph("graph", edge_index, num_nodes=len(features))
        """
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidInputError(f"timeout must be a number of seconds or None, not {timeout!r}")
        return transaction(self._writable_store, timeout)

    def propagate(
        self,
        table: str,
        out: str | Sequence[str],
        graph: str = "graph",
        norm: str = "mean",
        self_loops: bool = False,
        weight: str | None = None,
        memory: Size = "10%",
        *,
        hops: int | None = None,
        replace: bool = False,
        threads: int | None = None,
        progress: bool | None = None,
    ) -> Table:
        """Write the table `out`, whose row v sums the rows of `table` over the edges of `graph` into v, and return it.

        `norm="mean"` divides by v's in-degree, "sym" each edge by the root of both ends' in-degrees, and "sum" by
        nothing. `weight` names a table of the edges' weights, and a degree is then a sum of those. `self_loops` adds
        an edge from each node to itself. With `hops`, it repeats that often. `out` names the last hop, or is a list
        with a name for each.

        It reads about `table` once for each `memory` of output, and holds the writer's lock until its one commit.
        It uses at most `threads` cores. `progress` shows bars: always, never, or by default on a terminal.

        Raises:
            InvalidInputError: `out` exists and `replace` is not set, or the table or the weights do not fit the
                graph.
            StorageError: the disk has no room for it.

        Example:
            db.propagate("x", out=["x1", "x2"], norm="sym", self_loops=True, memory="8GiB")
        """
        with bars(progress), self.write() as tx:
            made = propagate(
                tx._staging,
                tx._state,
                table,
                out,
                graph,
                norm,
                self_loops,
                weight,
                hops,
                memory,
                replace,
                Threads(threads),
            )
            tx._put_propagated(made, Propagation(table, graph, norm, int(hops or len(made)), bool(self_loops), weight))
        return self.table([*made][-1])

    def top_k(
        self,
        queries: str | ArrayLike,
        table: str,
        k: int,
        *,
        ids: ArrayLike | None = None,
        exclude: str | Sequence[str] | None = None,
        out: str | None = None,
        replace: bool = False,
        memory: Size = "10%",
        progress: bool | None = None,
    ) -> TopK:
        """For each query, the `k` rows of `table` whose inner product with it is highest: their `ids` and `scores`,
        best first. The search is exact, in float32, and a tie goes to the lower id.

        `queries` is a table's name, and `ids` picks its rows; or it is a matrix, and `ids` says which node each row is.
        `exclude` names graphs, or masks of their edges, whose pairs are left out. With `out`, the results are written
        as that table and as `out + "_score"`, which may exist only if `replace` is set, and their handles are returned.

        It reads `table` once for each `memory` of queries. `progress` is as for `propagate`.

        Raises:
            InvalidInputError: the columns differ, a value is not finite, or a graph joins other nodes.

        Example:
            ids, scores = db.top_k("x", "x", 5, ids=[3, 1], exclude="graph")
        """

        def scorer(state: State) -> Scorer:
            scratch = scratch_folder(self.path, None) or Path(tempfile.gettempdir())
            return Scorer(self._store.data, scratch, state, queries, table, k, ids, exclude)

        if out is None:
            if replace:
                raise InvalidInputError("replace is for the tables that out= names")
            with bars(progress), self.snapshot() as held:
                return scorer(held._state).arrays(memory)
        if ids is not None or not isinstance(queries, str):
            raise InvalidInputError("out= has a row for every row of a table, so it takes neither ids= nor a matrix")
        with bars(progress), self.write() as tx:
            names = [check_out(tx._state, out, replace), check_out(tx._state, f"{out}_score", replace)]
            search = scorer(tx._state)
            made = dict(zip(names, search.tables(tx._staging, memory), strict=True))
            tx._put_derived(made, search.sources, dict.fromkeys(names, search.query_type))
            if search.query_type is not None and search.item_type is not None:
                tx.declare(out, ids_of=search.item_type or UNTYPED)
        return TopK(*map(self.table, names))

    def temporary_folder(self) -> AbstractContextManager[Path]:
        """A folder for what you derive from the store and need only for a while. It is removed on exit; after a kill,
        `gc` removes it, so that no erased node lives on there. It lies in the store's folder if you may write to that,
        and otherwise in the system's temporary one.

        Example:
            with db.temporary_folder() as folder:
                np.save(folder / "scaled.npy", 2 * db["x"][:100])
        """
        return temporary.folder(self._store.root)

    def plans(self) -> list[str]:
        """The names of the plans, sorted."""
        return sorted(self._state.plans)

    def plan(self, name: str, io: str = "auto") -> Plan:
        """Open the plan `name`. With `io="auto"` it reads through io_uring, or pread where that is refused.

        Raises:
            NotFoundError: there is no such plan.

        Example:
            for batch in db.plan("stored").epoch(0, shuffle=True):
                step(batch.features)
        """
        return Plan(self._store, name, self._state.find("plan", name), io)

    def create_plan(
        self,
        name: str,
        batches: Iterable[ArrayLike | Mapping[str, ArrayLike] | Request],
        table: str | None = None,
        *,
        memory: Size = "10%",
        disk: Size | None = None,
        replace: bool = False,
        temporary: bool = False,
        depends_on: Iterable[str | Graph | Table] | None = None,
        build_memory: Size | None = None,
        window: int | None = None,
        layout: str = "auto",
        bandwidth: float | None = None,
        iops: float | None = None,
        io: str = "auto",
        threads: int | None = None,
        progress: bool | None = None,
    ) -> Plan:
        """Store `batches`, and lay their rows out so that an epoch reads little but long runs.

        `batches` is read once, and gives id arrays or `Request`s; without `table`, ids are dicts by table name.
        `memory` caps the rows that a process holds, `disk` the bytes of row copies (None: as much as helps and
        fits), and `build_memory` this call's own memory. `layout="auto"` takes the cheapest layout and `window` for
        a device with that `bandwidth` and `iops`, which are measured if not given; "minhash" is DiskGNN's.
        `progress` shows bars: always, never, or by default on a terminal. `gc` drops a `temporary` plan once no
        process has a handle on it.

        `depends_on` lists the graphs and tables that the batches were sampled from, as names or handles. Once one of
        them changes, the plan raises StalePlanError and must be sampled again. By default they are the graphs whose
        edge tables it reads.

        `io` is that of `db.plan`, for the handle that is returned. Planning uses at most `threads` cores.

        Raises:
            InvalidInputError: a plan has that `name`, and `replace` is not set.
            OutOfRangeError: a batch has an id outside its table.

        Example:
            plan = db.create_plan("train", batches, table="x", memory="10%", disk="3x")
        """
        store = self._writable_store
        io = check_io(io)
        options = check_options(memory, disk, build_memory, layout, window, bandwidth, iops)
        origins = None if depends_on is None else _origins(self._state, depends_on)
        return manage.create(
            store, name, batches, table, origins, options, replace, bool(temporary), io, Threads(threads), progress
        )

    def refresh_plan(
        self, name: str, *, io: str = "auto", threads: int | None = None, progress: bool | None = None, **changes: Any
    ) -> Plan:
        """Lay the plan `name` out again from its stored batches, after its table has changed or for other budgets.

        `changes` are any of create_plan's memory, disk, build_memory, layout, window, bandwidth and iops. `io`,
        `threads` and `progress` are as there.

        Raises:
            StalePlanError: what its batches were sampled from has changed.

        Example:
            plan = db.refresh_plan("stored", disk="1x")
        """
        store = self._writable_store
        io = check_io(io)
        earlier = vars(self._state.find("plan", name).options)
        unknown = changes.keys() - earlier.keys()
        if unknown:
            raise InvalidInputError(f"refresh_plan cannot change {min(unknown)!r}; it takes {', '.join(earlier)}")
        options = check_options(*(earlier | changes).values())
        return Plan(store, name, manage.refresh(store, name, options, Threads(threads), progress), io)

    def drop_plan(self, name: str) -> None:
        """Remove the plan `name` and free its space. An epoch that is running ends normally; `gc` then frees the rest.

        Raises:
            NotFoundError: there is no such plan.

        Example:
            db.drop_plan("stored")
        """
        manage.drop(self._writable_store, name)

    def info(self) -> dict[str, Any]:
        """What the store holds, from the catalog alone, in types that JSON takes.

        Example:
            print(db.info()["tables"]["x"]["shape"])
        """
        return describe(self._store, self._state)

    def verify(self) -> list[str]:
        """Read and check every page. Returns a line for each damaged file, with its cure; none if all is sound.

        Example:
            assert db.verify() == []
        """
        return verify.verify(self._store)

    def compact(self) -> None:
        """Rewrite each table and graph that has changes as one piece, and rebuild stale indexes. Ids, plans and tags
        stay as they are. `gc` then frees the old files.

        Raises:
            StorageError: the disk has no room for the new files.

        Example:
            db.compact()
            db.gc()
        """
        self._compact(only_erased=False)

    def gc(self) -> int:
        """Delete the files that the newest commit, tags and live handles do not need, and the temporary plans and
        folders that nobody has open. Returns the bytes freed.

        Raises:
            CorruptionError: the catalog is damaged, so nothing is deleted.

        Example:
            freed_bytes = db.gc()
        """
        store = self._writable_store
        with store.writing() as state:
            kept = manage.without_abandoned(store, state)
            if kept is not state:
                kept = store.commit(kept)
            freed_bytes = store.collect(kept)
        return freed_bytes + temporary.remove_abandoned(store.root)
