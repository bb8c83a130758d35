"""Transaction: changes that land together or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .erasure import Erasure, erase_nodes
from .errors import InvalidInputError
from .storage import edits, graphs, indexes, tables
from .storage.encoder import Loss
from .storage.records import IMPORTED, Record, TableRecord, blobs_in
from .storage.state import State
from .storage.store import Store, check_name
from .storage.writing import Staging


class Transaction:
    """The `tx` of `with db.write() as tx`. Each call sees the ones before it; one that raises changes nothing.

    It belongs to the thread that opened it.
    """

    def __init__(self, state: State, staging: Staging) -> None:
        self._state, self._staging, self._owner = state, staging, os.getpid()
        self._ended = self._is_import = False

    def _open_staging(self) -> Staging:
        if self._ended or os.getpid() != self._owner:
            raise InvalidInputError("this transaction has ended, or is another process's; start one with db.write()")
        return self._staging

    def _set(self, kind: str, name: str, record: Record | None) -> None:
        """Tables and graphs share one namespace. A table that an import wrote stays marked until it is dropped."""
        if isinstance(record, TableRecord):
            mark = IMPORTED if self._is_import else self._state.tables.get(name, record).lineage & IMPORTED
            record = dataclasses.replace(record, lineage=record.lineage | mark)
        state = self._state
        self._state = state.changed("table" if kind == "graph" else "graph", name, None).changed(kind, name, record)
        earlier = {blob.id for blob in blobs_in(state.tables.get(name) or state.graphs.get(name))}
        self._staging.discard(earlier - {blob.id for blob in blobs_in(record)})

    def put(self, name: str, rows: Any, codec: str | None = None) -> None:
        """Create or replace a table, from an array, memmap, tensor or sparse matrix, or an iterator of such chunks.

        `codec` stores the rows in fewer bytes; every read still gives their own dtype and shape. "float16", "bfloat16",
        "int8" and "int4" round. "bits" (for zeros and ones) and "sparse" lose nothing, and a sparse matrix is "sparse"
        by default. A value that the codec cannot hold raises InvalidInputError, which names its row and column.

            tx.put("x", features, codec="int8")
        """
        self._set("table", check_name(name), tables.put(self._open_staging(), name, rows, codec))

    def convert(self, name: str, codec: str | None) -> Loss:
        """Store a table with another codec, as for `put`, or with None as it reads. Plans over it become stale.

        Returns the largest and the root-mean-square change of a value. An attached file is copied, and left as it is.

            max_error, rms_error = tx.convert("x", "int8")
        """
        table = self._state.find("table", name)
        if (newer := tables.convert(self._open_staging(), name, table, codec)) is table:
            return Loss(0.0, 0.0)
        self._set("table", name, newer)
        return Loss(newer.codec.max_error, newer.codec.rms_error) if newer.codec else Loss(0.0, 0.0)

    def attach(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        dtype: Any = None,
        shape: tuple[int, ...] | None = None,
        offset: int | None = None,
    ) -> None:
        """Make a table of a .npy file where it lies: it is checksummed, and never copied, changed or deleted.

        A raw file needs `dtype` and `shape`, and `offset` if its rows do not start at byte 0.
        """
        self._set("table", check_name(name), tables.attach(self._open_staging(), Path(path), dtype, shape, offset))

    def append(self, name: str, rows: Any) -> None:
        """Add rows of the table's dtype and row shape to its end. Plans stay valid."""
        self._set("table", name, tables.append(self._open_staging(), name, self._state.find("table", name), rows))

    def update(self, name: str, ids: Any, rows: Any) -> None:
        """Do `array[ids] = rows`, writing only those rows. Plans over the table become stale."""
        self._set("table", name, tables.update(self._open_staging(), name, self._state.find("table", name), ids, rows))

    def put_graph(self, name: str, edge_index: Any, num_nodes: int | tuple[int, int] | None = None) -> None:
        """Create or replace a directed graph, from (2, E) sources and destinations or an iterator of such.

        `num_nodes` is a count, a pair for a bipartite graph, or None for the largest id plus one.
        """
        self._set("graph", check_name(name), graphs.put_graph(self._open_staging(), name, edge_index, num_nodes))

    def add_edges(self, name: str, edge_index: Any, num_nodes: int | tuple[int, int] | None = None) -> np.ndarray:
        """Add edges, given as to `put_graph`, and return their ids, which go on from the last that was ever given.

        An end past the last node raises OutOfRangeError, unless `num_nodes` grows the graph. Append the edges' rows to
        its tables, such as "graph/time", in the same transaction.

            e_id = tx.add_edges("graph", [[7, 8], [0, 7]], num_nodes=9)
        """
        graph = self._state.find("graph", name)
        newer = edits.add_edges(self._open_staging(), name, graph, edge_index, num_nodes)
        self._set("graph", name, newer)
        return np.arange(graph.num_edge_ids, newer.num_edge_ids)

    def remove_edges(self, name: str, e_id: Any) -> None:
        """Remove the edges with these ids. No id is renumbered or given again, so edge tables keep their rows.

        An id that was never given raises OutOfRangeError, and one that was removed earlier NotFoundError. Finding old
        edges takes a pass over the graph, so remove many in one call.
        """
        self._set("graph", name, edits.remove_edges(self._open_staging(), name, self._state.find("graph", name), e_id))

    def erase_nodes(self, ids: Any, node_type: str | None = None, *, tables: Iterable[str] | None = None) -> Erasure:
        """Zero the nodes' rows, remove their edges and zero those rows, take them out of the splits and the id map, and
        drop the plans that hold them. No node is renumbered. After `compact` and `gc`, no file has their bytes.

        `ids` are row numbers. `tables` names the tables that are indexed by these nodes; by default, those of the type
        with about a row for each. It warns of what it guessed, and of what it could not reach, such as a tag.

            print(tx.erase_nodes(IdMap(db).to_rows(["alice"])))
        """
        state, done = erase_nodes(self._open_staging(), self._state, ids, node_type, tables)
        for note in done.guesses + done.unreached:
            warnings.warn(f"erase_nodes: {note}", stacklevel=2)
        self._state = state
        return done

    def index_graph(self, name: str = "graph", time: str | None = None, weight: str | None = None) -> None:
        """Index a graph by these tables, so that a temporal or weighted draw does not read whole neighbourhoods.

        It replaces the graph's earlier index; with neither table, it only drops that. Edges that are added later are
        indexed as they commit. Once a table's rows are changed, draws are slow again until this or `compact` is called.
        """
        graph = self._state.find("graph", name)
        self._set("graph", name, indexes.build(self._open_staging(), name, graph, self._state.tables, time, weight))

    def _keep_indexes_up(self) -> None:
        for name, graph in self._state.graphs.items():
            if (newer := indexes.kept_up(self._staging, graph, self._state.tables)) is not graph:
                self._set("graph", name, newer)

    def drop(self, name: str) -> None:
        """Remove a table or a graph. `db.gc()` frees its space."""
        self._open_staging()
        if check_name(name) not in self._state.graphs:
            self._state.find("table", name)
        self._set("table", name, None)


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
            changes._keep_indexes_up()
            store.commit(changes._state, staging)
