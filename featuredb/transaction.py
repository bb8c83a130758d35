"""Transaction: changes that land together or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import declarations, schema
from .erasure import Erasure, erase_nodes, refuse_edges_of_erased
from .errors import InvalidInputError
from .storage import attaching, edits, graphs, indexes, settling, tables
from .storage.encoder import Loss
from .storage.meanings import GraphMeaning, Propagation
from .storage.records import Record, TableRecord, blobs_in
from .storage.state import State
from .storage.store import Store, check_name
from .storage.writing import Staging

if TYPE_CHECKING:
    from scipy.sparse import sparray


class Transaction:
    """The `tx` of `with db.write() as tx`. Each call sees the ones before it; one that raises changes nothing.

    It belongs to the thread that opened it.
    """

    def __init__(self, state: State, staging: Staging) -> None:
        self._state = state
        self._before = state
        self._staging = staging
        self._process = os.getpid()
        self._ended = False
        self._fresh: set[str] = set()
        """The tables and graphs that were put, whose meaning the naming rules may decide."""
        self._said_of: dict[str, str] = {}
        """What `of=` said of each table."""

    def __repr__(self) -> str:
        ended = ", ended" if self._ended else ""
        return f"<featuredb.Transaction on commit {self._state.version}{ended}>"

    def _open_staging(self) -> Staging:
        if self._ended or os.getpid() != self._process:
            raise InvalidInputError("this transaction has ended, or is another process's; start one with db.write()")
        return self._staging

    def _set(self, kind: str, name: str, record: Record | None) -> None:
        """Tables and graphs share one namespace."""
        state = self._state
        other_kind = "table" if kind == "graph" else "graph"
        self._state = state.changed(other_kind, name, None).changed(kind, name, record)
        earlier = {blob.id for blob in blobs_in(state.tables.get(name) or state.graphs.get(name))}
        self._staging.discard(earlier - {blob.id for blob in blobs_in(record)})

    def _set_new_table(self, name: str, table: TableRecord, of: str | None = None) -> None:
        self._set("table", name, declarations.carried_over(self._state.tables.get(name), table))
        self._fresh.add(name)
        if of is not None:
            self._state = declarations.awaiting_owner(self._state, name)
            self._said_of[name] = of

    def _put_derived(
        self, made: Mapping[str, TableRecord], sources: list[str], types: Mapping[str, str | None]
    ) -> None:
        """The results of a pass over those tables and graphs. `types` has each one's node type."""
        state = self._state
        for name, result in made.items():
            self._set("table", name, declarations.as_result(state, name, result, sources, types[name]))

    def _put_propagated(self, made: Mapping[str, TableRecord], last: Propagation) -> None:
        """The last few hops, in order."""
        sources = [name for name in (last.table, last.graph, last.weight) if name]
        node_type = declarations.destination_type(self._state, last.table, last.graph)
        self._put_derived(made, sources, dict.fromkeys(made, node_type))
        for hops, name in enumerate(made, last.hops - len(made) + 1):
            how = dataclasses.replace(last, hops=hops)
            self._set("table", name, declarations.propagated(self._state.tables[name], how))

    def _settled(self, state: State, owners: Mapping[str, str], is_final: bool = False) -> State:
        """With all the meaning that is known by now."""
        state = settling.settled(state, self._before, self._fresh)
        owners = {name: of for name, of in owners.items() if name in state.tables}
        if owners:
            state = settling.settled(declarations.with_owners(state, owners, is_final), self._before, self._fresh)
        if is_final:
            for name in owners:
                declarations.check_length(state, name)
        return state

    def put(
        self,
        name: str,
        rows: ArrayLike | Iterable[ArrayLike] | sparray,
        codec: str | None = None,
        *,
        of: str | None = None,
    ) -> None:
        """Create or replace the table `name`. `rows` is an array, memmap, tensor or sparse matrix, or an iterator of
        such chunks. Dates are stored as int64, and the schema keeps their unit.

        `of` says what the table has a row for, as in `declare`. Without it, a table keeps what was declared of the one
        that it replaces, and otherwise its name and length decide at the commit.

        `codec` stores the rows in fewer bytes; every read still gives their own dtype and shape. "float16",
        "bfloat16", "int8" and "int4" round. "bits" (for zeros and ones) and "sparse" lose nothing, and a sparse
        matrix is "sparse" by default.

        Raises:
            InvalidInputError: the chunks differ in dtype or shape, or the codec cannot hold a value, whose row and
                column it names.
            StorageError: the disk has no room.

        Example:
            with db.write() as tx:
                tx.put("x", features, codec="int8")
        """
        of = None if of is None else declarations.check_of(of)
        self._set_new_table(check_name(name), tables.put(self._open_staging(), name, rows, codec), of)

    def declare(
        self,
        name: str,
        *,
        of: str | None = None,
        ids_of: str | Sequence[str] | None = None,
        time: bool | str | None = None,
        ends: Sequence[str] | None = None,
        derived_from: Sequence[str] | None = None,
    ) -> None:
        """Record in the schema what the table or graph `name` means.

        `of` is what a table has a row for: a node type, "nodes" (the untyped ones), a graph's edges, the items of a
        table of ids, or "nothing". `ids_of` is the type of the nodes that its values name, or two types for pairs.
        `derived_from` lists the tables and graphs that it was computed from, as they are now.

        `time=True` makes a table its nodes' or edges' time. "s", "ms", "us" or "ns" also says that it counts those
        since 1970, so that dates can be compared with it. False says that a table is no time, or that a node type or
        graph has none. `ends` gives the types of a graph's sources and destinations.

        Raises:
            NotFoundError: the store lacks something that is named.
            InvalidInputError: the table cannot mean that.

        Example:
            with db.write() as tx:
                tx.put("val_pairs", [[0, 1], [2, 3], [4, 5]])
                tx.declare("val_pairs", ids_of="nodes")
        """
        self._open_staging()
        if all(given is None for given in (of, ids_of, time, ends, derived_from)):
            raise InvalidInputError("declare needs one of of=, ids_of=, time=, ends= and derived_from=")
        owners = dict(self._said_of)
        state = self._settled(self._state, owners)
        check_name(name)
        if ends is not None:
            state = declarations.with_ends(state, name, ends)
        if ids_of is not None:
            state = declarations.with_ids(state, name, ids_of, has_owner=of is not None or name in owners)
            of = of or owners.get(name) or schema.of_in_words(state.tables[name].meaning) or "nothing"
        if of is not None:
            owners[name] = declarations.check_of(of)
            state = declarations.awaiting_owner(state, name)
        state = self._settled(state, owners)
        if time is not None:
            state = declarations.with_time(state, name, time)
        if derived_from is not None:
            state = declarations.with_sources(state, name, derived_from)
        self._state = state
        self._said_of = owners

    def convert(self, name: str, codec: str | None) -> Loss:
        """Store the table `name` with another `codec`, as for `put`, or with None as it reads. Plans over it become
        stale.

        Returns the largest and the root-mean-square change of a value. An attached file is copied, and left as it
        is.

        Raises:
            InvalidInputError: the codec cannot hold a value.

        Example:
            with db.write() as tx:
                max_error, rms_error = tx.convert("x", "int8")
        """
        table = self._state.find("table", name)
        newer = tables.convert(self._open_staging(), name, table, codec)
        if newer is table:
            return Loss(0.0, 0.0)
        self._set("table", name, newer)
        return Loss(newer.codec.max_error, newer.codec.rms_error) if newer.codec else Loss(0.0, 0.0)

    def attach(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        shape: tuple[int, ...] | None = None,
        offset: int | None = None,
        of: str | None = None,
    ) -> None:
        """Make the table `name` of the .npy file at `path`, where it lies: it is checksummed, and never copied, changed
        or deleted.

        A raw file needs `dtype` and `shape`, and `offset` if its rows do not start at byte 0. `of` is as for `put`.

        Raises:
            InvalidInputError: the file is too short, big-endian or in Fortran order.

        Example:
            with db.write() as tx:
                tx.attach("x", "x.npy")
        """
        of = None if of is None else declarations.check_of(of)
        check_name(name)
        self._set_new_table(name, attaching.attach(self._open_staging(), Path(path), dtype, shape, offset), of)

    def append(self, name: str, rows: ArrayLike | Iterable[ArrayLike] | sparray) -> None:
        """Add `rows`, given as to `put`, to the end of the table `name`. Plans stay valid.

        Raises:
            InvalidInputError: they lack the table's dtype or row shape, its codec cannot hold a value, or dates would
                meet plain numbers.

        Example:
            with db.write() as tx:
                tx.append("x", new_rows)
        """
        longer = tables.append(self._open_staging(), name, self._state.find("table", name), rows)
        self._set("table", name, declarations.propagated(longer, None))

    def update(self, name: str, ids: ArrayLike, rows: ArrayLike | sparray) -> None:
        """Do `array[ids] = rows` on the table `name`, writing only those rows. Plans over the table become stale.

        Raises:
            OutOfRangeError: an id is outside the table.
            InvalidInputError: as for `append`.

        Example:
            with db.write() as tx:
                tx.update("x", [4, 7], new_rows[:2])
        """
        updated = tables.update(self._open_staging(), name, self._state.find("table", name), ids, rows)
        self._set("table", name, declarations.propagated(updated, None))

    def put_graph(
        self, name: str, edge_index: ArrayLike | Iterable[ArrayLike], num_nodes: int | tuple[int, int] | None = None
    ) -> None:
        """Create or replace the directed graph `name`. `edge_index` is (2, E) sources and destinations, or an iterator
        of such.

        `num_nodes` is a count, a pair for a bipartite graph, or None for the largest id plus one.

        Raises:
            OutOfRangeError: an end is negative, or not below `num_nodes`.

        Example:
            with db.write() as tx:
                tx.put_graph("graph", [[0, 1, 2], [1, 2, 0]], num_nodes=4)
        """
        graph = graphs.put_graph(self._open_staging(), check_name(name), edge_index, num_nodes)
        earlier = self._state.graphs.get(name)
        if earlier:
            said = earlier.meaning
            meaning = GraphMeaning(said.ends if said.is_declared else (), said.rank, is_declared=said.is_declared)
        else:
            rank = max((other.meaning.rank + 1 for other in self._state.graphs.values()), default=0)
            meaning = GraphMeaning(rank=rank)
        self._set("graph", name, dataclasses.replace(graph, meaning=meaning))
        self._fresh.add(name)

    def add_edges(
        self, name: str, edge_index: ArrayLike | Iterable[ArrayLike], num_nodes: int | tuple[int, int] | None = None
    ) -> np.ndarray:
        """Add `edge_index`, given as to `put_graph`, to the graph `name`, and return the new ids, which go on from the
        last that was ever given. Append the edges' rows to its tables, such as "graph/time", in the same
        transaction.

        Raises:
            OutOfRangeError: an end is past the last node, and `num_nodes` does not grow the graph so far.

        Example:
            with db.write() as tx:
                e_id = tx.add_edges("graph", [[7, 8], [0, 7]])
                tx.append("graph/time", [1700, 1701])
        """
        graph = self._state.find("graph", name)
        newer = edits.add_edges(self._open_staging(), name, graph, edge_index, num_nodes)
        self._set("graph", name, newer)
        return np.arange(graph.num_edge_ids, newer.num_edge_ids)

    def remove_edges(self, name: str, e_id: ArrayLike) -> None:
        """Remove the edges `e_id` from the graph `name`. No id is renumbered or given again, so edge tables keep their
        rows. Finding old edges takes a pass over the graph, so remove many in one call.

        Raises:
            OutOfRangeError: an id was never given.
            NotFoundError: an edge was removed earlier.

        Example:
            with db.write() as tx:
                tx.remove_edges("graph", [3, 5])
        """
        self._set("graph", name, edits.remove_edges(self._open_staging(), name, self._state.find("graph", name), e_id))

    def erase_nodes(self, ids: ArrayLike, node_type: str | None = None, *, copies: str | None = None) -> Erasure:
        """Blank the nodes' rows, remove their edges and blank those rows, take them out of every table of ids, and drop
        the plans that may hold them. No node is renumbered. After `compact` and `gc`, no file has their bytes.

        `ids` are row numbers, and `node_type` is None for nodes without a type. Where a tag or a derived table holds
        the nodes, `copies` must say whether to "drop" or "keep" those. It warns of an attached file, which it cannot
        change.

        Raises:
            InvalidInputError: the meaning of a table or graph is unknown, or `copies` is needed.
            OutOfRangeError: an id is past the last node.
            NotFoundError: the store has no nodes of that type.

        Example:
            with db.write() as tx:
                print(tx.erase_nodes(IdMap(db).to_rows(["ana"]), copies="drop"))
        """
        state = self._settled(self._state, self._said_of, is_final=True)
        self._state, done = erase_nodes(self._open_staging(), state, ids, node_type, copies)
        return done

    def index_graph(self, name: str = "graph", time: str | None = None, weight: str | None = None) -> None:
        """Index the graph `name` by the tables `time` and `weight`, so that a temporal or weighted draw does not read
        whole neighbourhoods.

        It replaces the graph's earlier index; with neither table, it only drops that. Edges that are added later are
        indexed as they commit. Once a table's rows are changed, draws are slow again until this or `compact` is
        called.

        Raises:
            InvalidInputError: a table lacks a number for each edge, a time is NaN, or a weight is negative.

        Example:
            with db.write() as tx:
                tx.index_graph("graph", time="graph/time")
        """
        self._state = state = self._settled(self._state, self._said_of)
        graph = state.find("graph", name)
        self._set("graph", name, indexes.build(self._open_staging(), name, graph, state.tables, time, weight))

    def _finished(self) -> State:
        """What is to be committed."""
        self._state = self._settled(self._state, self._said_of, is_final=True)
        refuse_edges_of_erased(self._staging.folder, self._before, self._state)
        for name, graph in self._state.graphs.items():
            newer = indexes.kept_up(self._staging, graph, self._state.tables)
            if newer is not graph:
                self._set("graph", name, newer)
        return self._state

    def drop(self, name: str) -> None:
        """Remove the table or graph `name`. `db.gc()` frees its space.

        Raises:
            NotFoundError: there is neither.

        Example:
            with db.write() as tx:
                tx.drop("y")
        """
        self._open_staging()
        if check_name(name) not in self._state.graphs:
            self._state.find("table", name)
        self._set("table", name, None)
        self._said_of.pop(name, None)
        if any(known.erased_count for known in self._state.node_types.values()):
            self._state = self._settled(self._state, self._said_of)  # a type that is gone takes its erased nodes along


@contextlib.contextmanager
def transaction(store: Store, timeout: float | None) -> Iterator[Transaction]:
    with store.writing(timeout) as state, Staging(store.data) as staging:
        changes = Transaction(state, staging)
        try:
            yield changes
            changes._open_staging()  # a forked child must not commit its parent's work
        finally:
            changes._ended = True
        if changes._state != state:
            store.commit(changes._finished(), staging)
