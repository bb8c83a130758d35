"""One type's nodes, or one graph's edges, as a Parquet file with the ids that they had before import."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import featuredb

from ... import schema
from ..._arrays import among
from ...errors import InvalidInputError
from ...storage import meanings
from ...storage.meanings import EDGE, NODE, Meaning
from ...storage.names import CLASS_NAMES, RELATION_NAMES, leaf_of, table_name
from ...storage.records import NodeTypeRecord
from ...storage.state import State
from ..assemble.idtables import stored_ids
from ..base.bitmap import Bitmap
from ..base.lazy import CHUNK_BYTES, FLOAT32, INT64
from ..base.manifest import EXPORT_KEY, Manifest
from ..base.texts import as_strings
from ..base.work import Work
from ..idmap import IdMap
from .output import edges_in_order, exported_dtype, finished

_STEP_ROWS = 1 << 18

Columns = dict[str, pa.Array]


def _column(rows: np.ndarray) -> pa.Array:
    column = pa.array((rows.astype(FLOAT32) if rows.dtype.name == "bfloat16" else rows).reshape(-1))
    for size in rows.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


class _Export:
    def __init__(self, work: Work, snapshot: featuredb.Snapshot, names: list[str]) -> None:
        self.work, self.snapshot, self.state = work, snapshot, snapshot._state
        self.tables = {name: snapshot.table(name, io="pread") for name in names if name in snapshot.tables()}
        row_bytes = sum(table.nbytes // max(1, len(table)) for table in self.tables.values())
        self.step = max(1, min(_STEP_ROWS, 4 * CHUNK_BYTES // max(1, row_bytes)))
        self.meanings: dict[str, Meaning] = {}  # by column
        self._maps: dict[str, IdMap] = {}
        self._names: dict[str, pa.Array] = {}

    def ids(self, node_type: str | None, rows: np.ndarray) -> pa.Array:
        """Null for a node that was added by row. Without a known type, the rows themselves."""
        if node_type is None:
            return pa.array(rows)
        if node_type not in self._maps:
            self._maps[node_type] = IdMap._of(self.snapshot, node_type)
        known = self._maps[node_type]
        ids = stored_ids(known, rows).cast(pa.string() if known._is_text else pa.int64())
        has_id = known._has_id(rows)
        return ids if has_id.all() else pc.if_else(pa.array(has_id), ids, None)

    def members(self, name: str, count: int) -> Bitmap:
        table = self.snapshot.table(name, io="pread")
        chunks = (table[at : at + _STEP_ROWS].astype(INT64).reshape(-1) for at in range(0, len(table), _STEP_ROWS))
        return Bitmap((chunk[(chunk >= 0) & (chunk < count)] for chunk in chunks), count)

    def add_values(self, columns: Columns, name: str, rows: np.ndarray) -> None:
        """A table's rows; and beside classes and relations, their names."""
        owner, leaf = self.state.tables[name].meaning.owner, schema.attribute_of(name, self.state.tables[name])
        if leaf in columns:
            raise InvalidInputError(f"{name} would take the place of the column {leaf}; export it to a folder")
        self.meanings[leaf] = self.state.tables[name].meaning
        columns[leaf] = _column(values := self.tables[name][rows].view(exported_dtype(self.tables[name])))
        names = {"y": table_name(owner, CLASS_NAMES), "edge_type": RELATION_NAMES}.get(leaf, "")
        if names and names in self.snapshot and values.ndim == 1:
            if names not in self._names:
                self._names[names] = pa.array(as_strings(self.snapshot[names][:]), pa.binary()).cast(pa.string())
            columns[leaf_of(names)] = self._names[names].take(pa.array(values, mask=values < 0))

    def require_rows(self, names: list[str], count: int, what: str) -> None:
        for name in names:
            if len(self.tables[name]) != count:
                raise InvalidInputError(f"{name} has {len(self.tables[name]):,} rows for {count:,} {what}")

    def nodes(self, node_type: str) -> Iterator[Columns]:
        """Without the erased ones. A split becomes a mask."""
        known = {name: self.state.tables[name].meaning for name in self.tables}
        names = [
            name for name, own in known.items() if own.per == NODE and own.role != meanings.ID_MAP and not own.axis
        ]
        count, erased = self.state.node_types[node_type].count, self.snapshot.schema.erased(node_type)
        self.require_rows(names, count, "nodes")
        splits = {own.role: name for name, own in known.items() if own.ids_of and own.role in meanings.SUBSETS}
        masks = {f"{role}_mask": self.members(splits[role], count) for role in meanings.SUBSETS if role in splits}
        for start in range(0, max(1, count), self.step):
            rows = np.arange(start, min(start + self.step, count))
            rows = rows[~among(rows, erased)]
            columns = {"id": self.ids(node_type, rows)}
            for name in names:
                self.add_values(columns, name, rows)
            yield columns | {leaf: pa.array(mask.ranks(rows) >= 0) for leaf, mask in masks.items()}

    def edges(self, name: str) -> Iterator[Columns]:
        """By `e_id`, without the removed ones."""
        graph, none = self.state.graphs[name], np.empty((0, 2), INT64)
        self.require_rows(list(self.tables), graph.num_edge_ids, "edges")
        src_type, dst_type = graph.meaning.ends or (None, None)
        for e_id, pairs in edges_in_order(self.work, self.snapshot, name) if graph.num_edges else [(none[:, 0], none)]:
            for start in range(0, max(1, len(e_id)), self.step):
                src, dst = np.ascontiguousarray(pairs[start : start + self.step].T)
                columns = {"src": self.ids(src_type, src), "dst": self.ids(dst_type, dst)}
                for table in self.tables:
                    self.add_values(columns, table, e_id[start : start + self.step])
                yield columns


def _owner(state: State, name: str) -> tuple[str, str] | None:
    """NODE or EDGE, and the node type or graph whose file would hold it."""
    if name in state.graphs:
        return EDGE, name
    meaning = state.tables[name].meaning
    if meaning.per in (NODE, EDGE):
        return meaning.per, meaning.owner
    return (NODE, meaning.owner) if meaning.role and name != RELATION_NAMES else None


def write_parquet(work: Work, snapshot: featuredb.Snapshot, path: Path, names: list[str] | None) -> None:
    """No names mean all tables of the one node type, and a graph's name alone all of its tables too."""
    state = snapshot._state
    for name in names or ():
        if _owner(state, name) is None:
            raise InvalidInputError(
                f"{name} is not known to have a row for each node or edge; export it to a folder, or "
                f"{schema.how_to_declare(name)}"
            )
    if names is None:
        names = [name for name in snapshot.tables() if (_owner(state, name) or [""])[0] == NODE]
    owners = sorted({_owner(state, name) or ("", "") for name in names}, key=lambda own: own[1])
    if len(owners) != 1:
        found = ", ".join(owner or "the untyped nodes" for _, owner in owners) or "none"
        raise InvalidInputError(f"a Parquet file holds one type of node or one graph, not {found}; name its tables")
    ((per, owner),) = owners
    if names == [owner] and per == EDGE:
        names = sorted(schema.tables_per(state, EDGE, owner))
    export = _Export(work, snapshot, names)
    chunks = map(pa.table, export.edges(owner) if per == EDGE else export.nodes(owner))
    first = next(chunks)
    types = {owner: NodeTypeRecord(0, 0)} if per == NODE else {}
    manifest = Manifest(types, export.meanings, {owner: state.graphs[owner].meaning} if per == EDGE else {}, {})
    described = first.schema.with_metadata({EXPORT_KEY: manifest.dumped()})
    with (
        finished(path) as file,
        work.bar(path.name, None) as bar,
        pq.ParquetWriter(file, described, write_page_checksum=True) as writer,
    ):
        for chunk in itertools.chain([first], chunks):
            writer.write_table(chunk)
            bar.update(chunk.nbytes)
