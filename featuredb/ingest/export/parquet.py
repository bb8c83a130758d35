"""One type's nodes, one graph's edges or one task's seeds, as a Parquet file with their original ids."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import featuredb

from ... import schema
from ..._arrays import among
from ...errors import InvalidInputError
from ...storage.meanings import CATEGORIES, EDGE, ID_MAP, ITEM, NODE, SUBSETS, TASK
from ...storage.names import CLASS_NAMES, RELATION_NAMES, leaf_of, prefix_of, table_name, vocabulary_of
from ...storage.records import NodeTypeRecord
from ...storage.state import State
from ..assemble.dataset import private_ends
from ..assemble.idtables import ids_or_nulls
from ..base.bitmap import Bitmap
from ..base.lazy import CHUNK_BYTES, CHUNK_ROWS, FLOAT32, INT64, converted, in_memory
from ..base.manifest import END_ROWS, ENDS, EXPORT_KEY, Roster
from ..base.texts import as_strings
from ..base.urlpath import UrlPath
from ..base.work import Work
from ..idmap import IdMap
from .output import edges_in_order, exported_rows, finished, manifest_of

Columns = dict[str, pa.Array]


def _column(rows: np.ndarray) -> pa.Array:
    column = pa.array((rows.astype(FLOAT32) if rows.dtype.name == "bfloat16" else rows).reshape(-1))
    for size in rows.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _with_nulls(column: pa.Array, count: int) -> pa.Array:
    """So many rows, of which the last are null. Parquet has no null among lists of a fixed size."""
    if pa.types.is_fixed_size_list(column.type):
        offsets = np.arange(len(column) + 1, dtype=np.int32) * column.type.list_size
        column = pa.ListArray.from_arrays(offsets, column.flatten())
    return pa.concat_arrays([column, pa.nulls(count - len(column), column.type)])


class _Export:
    """The columns of one file, a few rows at a time. `manifest` is complete once the first have been made."""

    def __init__(self, work: Work, snapshot: featuredb.Snapshot, names: list[str]) -> None:
        self.work = work
        self.snapshot = snapshot
        self.state = snapshot._state
        self.tables = {name: self.state.tables[name] for name in names if name in self.state.tables}
        row_bytes = sum(table.nbytes // max(1, table.rows) for table in self.tables.values())
        self.step = max(1, min(CHUNK_ROWS, 4 * CHUNK_BYTES // max(1, row_bytes)))
        self.manifest = manifest_of(work, self.state, names)

    def _add_values(self, columns: Columns, name: str, rows: np.ndarray) -> None:
        """A table's rows, which ascend; and beside classes and relations, their names."""
        meaning = self.tables[name].meaning
        leaf = schema.attribute_of(name, self.tables[name])
        if leaf in columns:
            raise InvalidInputError(f"{name} would take the place of the column {leaf}; export it to a folder")
        values = exported_rows(self.snapshot, name, in_memory(rows[rows < self.tables[name].rows], name)).load()
        if leaf in self.manifest.lagging:
            columns[leaf] = _with_nulls(_column(values), len(rows))
        else:
            self.manifest.columns[leaf] = name
            columns[leaf] = _column(values)
        for heading in meaning.headings if meaning.role == CATEGORIES else ():
            vocabulary = vocabulary_of(meaning.owner, heading)
            if vocabulary in self.snapshot:
                self._names_in(vocabulary)
        labelled = prefix_of(meaning.owner) if meaning.per == ITEM else meaning.owner  # a task's splits share names
        names = {"y": table_name(labelled, CLASS_NAMES), "edge_type": RELATION_NAMES}.get(leaf, "")
        if names and names in self.snapshot and values.ndim == 1:
            texts = pa.array(self._names_in(names), pa.string())
            columns[leaf_of(names)] = _with_nulls(texts.take(pa.array(values, mask=values < 0)), len(rows))

    def _names_in(self, table: str) -> tuple[str, ...]:
        """The manifest gets them too."""
        if table not in self.manifest.names:
            self.manifest.names[table] = tuple(text.decode() for text in as_strings(self.snapshot[table][:]))
        return self.manifest.names[table]

    def _check_rows(self, names: list[str], count: int, what: str) -> None:
        """A table may lag behind its nodes or edges."""
        for name in names:
            if self.tables[name].rows > count:
                raise InvalidInputError(f"{name} has {self.tables[name].rows:,} rows for {count:,} {what}")
            if self.tables[name].rows < count:
                self.manifest.lagging[schema.attribute_of(name, self.tables[name])] = name

    def _members(self, name: str, count: int) -> Bitmap:
        ids = converted(exported_rows(self.snapshot, name).flat(), INT64)
        return Bitmap([ids.keeping(lambda chunk: (chunk >= 0) & (chunk < count))], count)

    def nodes(self, node_type: str) -> Iterator[Columns]:
        """Without the erased ones. A split becomes a mask."""
        names = []
        splits = {}
        for name, table in self.tables.items():
            meaning = table.meaning
            if meaning.per == NODE and meaning.role != ID_MAP and not meaning.axis:
                names.append(name)
            if meaning.ids_of and meaning.role in SUBSETS:
                splits[meaning.role] = name
        known = IdMap(self.snapshot, node_type)
        self._check_rows(names, len(known), "nodes")
        masks = {role: self._members(splits[role], len(known)) for role in SUBSETS if role in splits}
        self.manifest.rosters[node_type] = Roster(known._mapped, tuple(known._erased.tolist()), tuple(masks))
        for start in range(0, max(1, len(known)), self.step):
            rows = np.arange(start, min(start + self.step, len(known)))
            rows = rows[~among(rows, known._erased)]
            columns = {"id": ids_or_nulls(known, rows)}
            for name in names:
                self._add_values(columns, name, rows)
            yield columns | {f"{role}_mask": pa.array(mask.has(rows)) for role, mask in masks.items()}

    def seeds(self, name: str) -> Iterator[Columns]:
        """Of one split of a task, in its order."""
        listed = self.snapshot[name]
        items = [table for table in self.tables if table != name]
        self._check_rows(items, len(listed), "seeds")
        known = IdMap(self.snapshot, self.tables[name].meaning.ids_of[0])
        for start in range(0, max(1, len(listed)), self.step):
            rows = np.arange(start, min(start + self.step, len(listed)))
            columns = {"id": ids_or_nulls(known, listed[rows])}
            for item in items:
                self._add_values(columns, item, rows)
            yield columns

    def edges(self, name: str) -> Iterator[Columns]:
        """By `e_id`, without the removed ones. Where some nodes have no id, the ends' rows stand beside their ids."""
        graph = self.state.graphs[name]
        self._check_rows(list(self.tables), graph.num_edge_ids, "edges")
        maps = [IdMap(self.snapshot, node_type) for node_type in graph.meaning.ends]
        if not maps:  # its ends are of no known type, so each has a count of its own
            sizes = zip(private_ends(name, graph.bipartite), (graph.num_src, graph.num_dst), strict=True)
            self.manifest.node_types.update({end: NodeTypeRecord(0, count) for end, count in sizes})
        needs_rows = any(known._live + len(known._erased) < len(known) for known in maps)
        no_edges = [(np.empty(0, INT64), np.empty((0, 2), INT64))]  # which still give the file its columns
        for e_id, pairs in edges_in_order(self.work, self.snapshot, name) if graph.num_edges else no_edges:
            for start in range(0, max(1, len(e_id)), self.step):
                ends = np.ascontiguousarray(pairs[start : start + self.step].T)
                ids = map(ids_or_nulls, maps, ends) if maps else map(pa.array, ends)
                columns = dict(zip(ENDS, ids, strict=True))
                if needs_rows:
                    columns |= zip(END_ROWS, map(pa.array, ends), strict=True)
                for table in self.tables:
                    self._add_values(columns, table, e_id[start : start + self.step])
                yield columns


class _Subject(NamedTuple):
    """What one file is about."""

    per: str  # NODE, EDGE or ITEM
    owner: str  # the node type, graph or list of seeds


def _subject(state: State, name: str) -> _Subject | None:
    """Of the file that would hold it."""
    if name in state.graphs:
        return _Subject(EDGE, name)
    meaning = state.tables[name].meaning
    if meaning.per in (NODE, EDGE):
        return _Subject(meaning.per, meaning.owner)
    listed = meaning.owner if meaning.per == ITEM else name
    if state.tables[listed].meaning.role == TASK:
        return _Subject(ITEM, listed)
    is_of_type = meaning.role and meaning.owner in state.node_types and name != RELATION_NAMES
    return _Subject(NODE, meaning.owner) if is_of_type else None


def write_parquet(work: Work, snapshot: featuredb.Snapshot, path: Path | UrlPath, names: list[str] | None) -> None:
    """No names mean all tables of the one node type, and a graph's or a split's name alone all of its tables too."""
    state = snapshot._state
    if names is None:
        known = {name: _subject(state, name) for name in snapshot.tables()}
        names = [name for name, subject in known.items() if subject and subject.per == NODE]
    subjects = set()
    for name in names:
        subject = _subject(state, name)
        if subject is None:
            raise InvalidInputError(
                f"{name} is not known to have a row for each node or edge; export it to a folder, or "
                f"{schema.how_to_declare(name)}"
            )
        subjects.add(subject)
    if len(subjects) != 1:
        owners = sorted(subject.owner for subject in subjects)
        found = ", ".join(owner or "the untyped nodes" for owner in owners) or "none"
        raise InvalidInputError(f"a Parquet file holds one type of node or one graph, not {found}; name its tables")
    per, owner = subjects.pop()
    if per != NODE:
        names = [owner, *(sorted(schema.tables_per(state, per, owner)) if names == [owner] else names)]
    export = _Export(work, snapshot, names)
    chunks = map(pa.table, {NODE: export.nodes, EDGE: export.edges, ITEM: export.seeds}[per](owner))
    first = next(chunks)
    # Seeds come back through `Task`, as any table of them does.
    described = first.schema if per == ITEM else first.schema.with_metadata({EXPORT_KEY: export.manifest.dumped()})
    with (
        finished(path) as file,
        work.bar(path.name, None) as bar,
        pq.ParquetWriter(file, described, write_page_checksum=True) as writer,
    ):
        for chunk in itertools.chain([first], chunks):
            writer.write_table(chunk)
            bar.update(chunk.nbytes)
