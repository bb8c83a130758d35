"""One type's nodes, or one graph's edges, as a Parquet file with the ids that they had before import."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import featuredb

from ...errors import InvalidInputError, NotFoundError
from ...storage.names import (
    CLASS_NAMES,
    IDS,
    NOT_BY_NODE,
    ORDER,
    RELATION_NAMES,
    SPLITS,
    node_types,
    owner_of,
    table_name,
)
from ..assemble.idtables import stored_ids
from ..base.bitmap import Bitmap
from ..base.lazy import CHUNK_BYTES, FLOAT32, INT64, in_memory
from ..base.regroup import place
from ..base.texts import as_strings
from ..base.work import Work
from ..idmap import IdMap
from .arrays import edges_by_id, finished

_STEP_ROWS = 1 << 18

Columns = dict[str, pa.Array]


def _column(rows: np.ndarray) -> pa.Array:
    column = pa.array((rows.astype(FLOAT32) if rows.dtype.name == "bfloat16" else rows).reshape(-1))
    for size in rows.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


class _Export:
    def __init__(self, work: Work, snapshot: featuredb.Snapshot, names: list[str]) -> None:
        self.work, self.snapshot = work, snapshot
        self.tables = {name: snapshot.table(name, io="pread") for name in names if name in snapshot.tables()}
        row_bytes = sum(table.nbytes // max(1, len(table)) for table in self.tables.values())
        self.step = max(1, min(_STEP_ROWS, 4 * CHUNK_BYTES // max(1, row_bytes)))
        self._maps: dict[str, IdMap | None] = {}
        self._names: dict[str, pa.Array] = {}

    def id_map(self, node_type: str) -> IdMap | None:
        if node_type not in self._maps:
            has_map = table_name(node_type, IDS) in self.snapshot
            self._maps[node_type] = IdMap(self.snapshot, node_type or None) if has_map else None
        return self._maps[node_type]

    def ids(self, node_type: str, rows: np.ndarray) -> pa.Array:
        if (known := self.id_map(node_type)) is None:
            return pa.array(rows)
        return stored_ids(known, rows).cast(pa.string() if known._is_text else pa.int64())

    def members(self, name: str, count: int) -> Bitmap:
        table = self.snapshot.table(name, io="pread")
        chunks = (table[at : at + _STEP_ROWS].astype(INT64).reshape(-1) for at in range(0, len(table), _STEP_ROWS))
        return Bitmap((chunk[(chunk >= 0) & (chunk < count)] for chunk in chunks), count)

    def add_values(self, columns: Columns, name: str, rows: np.ndarray) -> None:
        """A table's rows; and beside classes and relations, their names."""
        owner, _, leaf = name.rpartition("/")
        if leaf in columns:
            raise InvalidInputError(f"{name} would take the place of the column {leaf}; export it to a folder")
        columns[leaf] = _column(values := self.tables[name][rows])
        names = {"y": table_name(owner, CLASS_NAMES), "edge_type": RELATION_NAMES}.get(leaf, "")
        if names and names in self.snapshot and values.ndim == 1:
            if names not in self._names:
                self._names[names] = pa.array(as_strings(self.snapshot[names][:]), pa.binary()).cast(pa.string())
            columns[names.rpartition("/")[2]] = self._names[names].take(pa.array(values, mask=values < 0))

    def require_rows(self, names: list[str], count: int, what: str) -> None:
        for name in names:
            if len(self.tables[name]) != count:
                raise InvalidInputError(f"{name} has {len(self.tables[name]):,} rows for {count:,} {what}")

    def nodes(self, node_type: str) -> Iterator[Columns]:
        """Without the erased ones. A split becomes a mask."""
        names = [name for name in self.tables if name.rpartition("/")[2] not in NOT_BY_NODE]
        known = self.id_map(node_type)
        count = len(self.tables[names[0]]) if names and known is None else len(IdMap(self.snapshot, node_type or None))
        self.require_rows(names, count, "nodes")
        splits = {leaf: table_name(node_type, leaf) for leaf in SPLITS}
        masks = {leaf[:-3] + "mask": self.members(name, count) for leaf, name in splits.items() if name in self.tables}
        live = self.members(table_name(node_type, ORDER), count) if known and known._live < count else None
        for start in range(0, max(1, count), self.step):
            rows = np.arange(start, min(start + self.step, count))
            rows = rows if live is None else rows[live.ranks(rows) >= 0]
            columns = {"id": self.ids(node_type, rows)}
            for name in names:
                self.add_values(columns, name, rows)
            yield columns | {leaf: pa.array(mask.ranks(rows) >= 0) for leaf, mask in masks.items()}

    def edges(self, name: str) -> Iterator[Columns]:
        """By `e_id`, without the removed ones."""
        graph, first = self.snapshot.graph(name), 0
        self.require_rows(list(self.tables), graph.num_edge_ids, "edges")
        none = np.empty((0, 2), INT64)
        for pairs in (
            place(self.work, edges_by_id(graph), graph.num_edge_ids, in_memory(none, name), -1)
            if graph.num_edges
            else [none]
        ):
            live = np.flatnonzero(pairs[:, 0] >= 0)
            for start in range(0, max(1, len(live)), self.step):
                own = live[start : start + self.step]
                ends = zip(("src", "dst"), node_types(name), pairs[own].T, strict=True)
                columns = {end: self.ids(node_type, np.ascontiguousarray(rows)) for end, node_type, rows in ends}
                for table in self.tables:
                    self.add_values(columns, table, first + own)
                yield columns
            first += len(pairs)


def write_parquet(work: Work, snapshot: featuredb.Snapshot, path: Path, names: list[str] | None) -> None:
    """No names mean all tables of the one node type, and a graph's name alone all of its tables too."""
    graphs, tables = snapshot.graphs(), snapshot.tables()
    for name in names or ():
        if name not in snapshot:
            raise NotFoundError(f"{work.db.path} has no table or graph named {name!r}")
    if names is None:
        names = [name for name in tables if owner_of(name) not in graphs and name != RELATION_NAMES]
    owners = sorted({name if name in graphs else owner_of(name) for name in names})
    if len(owners) != 1:
        found = ", ".join(owner or "the untyped nodes" for owner in owners) or "none"
        raise InvalidInputError(f"a Parquet file holds one type of node or one graph, not {found}; name its tables")
    (owner,) = owners
    if names == [owner]:
        names = [name for name in tables if owner_of(name) == owner]
    export = _Export(work, snapshot, names)
    chunks = map(pa.table, export.edges(owner) if owner in graphs else export.nodes(owner))
    first = next(chunks)
    with (
        finished(path) as file,
        work.bar(path.name, None) as bar,
        pq.ParquetWriter(file, first.schema, write_page_checksum=True) as writer,
    ):
        for chunk in itertools.chain([first], chunks):
            writer.write_table(chunk)
            bar.update(chunk.nbytes)
