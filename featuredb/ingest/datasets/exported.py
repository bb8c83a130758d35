"""Our own exports, which say what they hold. Nothing about them is guessed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._arrays import among, dtype_named
from ...errors import InvalidInputError
from ...storage.meanings import CATEGORIES, EDGE, GraphMeaning, Meaning
from ...storage.names import CLASS_NAMES, ERASED, RELATION_NAMES, table_name, vocabulary_of
from ..assemble.dataset import Dataset, EdgeList, edge_pairs, private_ends
from ..assemble.idtables import add_given_ids, ids_or_nulls
from ..assemble.joining import Parts, assemble
from ..assemble.labels import coded_categories
from ..assemble.parts import EdgePart, NodePart
from ..base import limits
from ..base.lazy import BOOL, INT64, LazyArray, in_memory, integers, span, where_true
from ..base.manifest import END_ROWS, ENDS, MANIFEST_FILE, Manifest, Roster, Storage, name_of_file
from ..base.texts import Ids, Texts
from ..base.work import Work
from ..formats.arrow import ArrowSheet
from ..formats.npy import read_npy
from ..idmap import IdMap
from ..sources.files import Folder


def _is_redescribed(work: Work) -> bool:
    return bool(work.name or work.keys or work.columns or work.described or work.node_types is not None)


def read_folder(work: Work, folder: Folder) -> Dataset | None:
    """None where the arrays have to go by their names: to be renamed, or to fit what the store keeps."""
    if MANIFEST_FILE not in folder:
        return None
    manifest = Manifest.parsed(folder[MANIFEST_FILE].read_all(limits.HEADER_BYTES), folder[MANIFEST_FILE].origin)
    arrays = {name_of_file(found[1]): read_npy(folder[found[0]]) for found in folder.match(r"(?s)(.*)\.npy")}
    staying = {*work.state.tables, *work.state.graphs} - (manifest.lineages.keys() if work.replace else set())
    if _is_redescribed(work) or work.append or staying or len(folder.files) > len(arrays) + 1:
        work.note(f"{folder.origin}: went by the files' names, not by {MANIFEST_FILE}")
        del folder.files[MANIFEST_FILE]
        return None

    dataset = Dataset(manifest=manifest, is_restored=True, is_as_given=True, is_export=True, needs_source=True)
    for node_type, record in sorted(manifest.node_types.items(), key=lambda item: item[1].rank):
        dataset.counts[node_type] = record.count
        if table_name(node_type, ERASED) in arrays.keys() - manifest.tables.keys():
            dataset.erased[node_type] = integers(arrays.pop(table_name(node_type, ERASED)))
    for name, meaning in manifest.graphs.items():
        if not {f"{name}/edge_index", f"{name}/num_nodes"} <= arrays.keys():
            raise InvalidInputError(f"{folder.origin} is incomplete: it lacks the edge_index or num_nodes of {name}")
        sizes = integers(arrays.pop(f"{name}/num_nodes")).load().tolist()
        # A graph may lag behind its node types, or have none, so each end gets a count of its own.
        ends = private_ends(name, are_two=sizes[0] != sizes[-1] or meaning.ends[:1] != meaning.ends[1:])
        dataset.counts |= {ends[0]: sizes[0], ends[1]: sizes[-1]}
        dataset.graphs[name] = EdgeList(integers(edge_pairs(arrays.pop(f"{name}/edge_index"))), *ends)
        dataset.graphs[name].history = meaning.history
    for name, rows in arrays.items():
        graph, _, leaf = name.rpartition("/")
        is_by_edge = name not in manifest.tables or manifest.tables[name].is_per(EDGE, graph)
        if graph in dataset.graphs and is_by_edge and len(rows) == len(dataset.graphs[graph].pairs):
            dataset.graphs[graph].features[leaf] = rows
        else:
            dataset.tables[name] = rows
    dataset.meanings = dict(manifest.tables)
    return dataset


class _ParquetReader:
    def __init__(self, sheet: ArrowSheet, manifest: Manifest) -> None:
        self._work = sheet.work
        self._sheet = sheet
        self._manifest = manifest
        self._types = dict(zip(sheet.headings, sheet.types, strict=True))
        self._count = sheet.work.rows_read[sheet] = sum(map(len, self._batches(sheet.headings[0])))
        self.dataset = Dataset(manifest=manifest, is_as_given=True, is_export=True, needs_source=True)
        # A file may join other nodes than its own, so no column names one or has sources.
        described = {leaf: manifest.tables.get(name, Meaning()) for leaf, name in manifest.columns.items()}
        self._meanings = {leaf: replace(meaning, ids_of=(), derivation=None) for leaf, meaning in described.items()}

    def _batches(self, heading: str) -> Iterator[pa.Array]:
        column = self._sheet.headings.index(heading)
        return (batch[column] for batch in self._sheet.batches(self._sheet.step, [column]))

    def _column(self, heading: str, change: Callable[[pa.Array], Any], dtype: np.dtype, *row_shape: int) -> LazyArray:
        def read() -> Iterator[np.ndarray]:
            return (np.asarray(change(cells), dtype).reshape(-1, *row_shape) for cells in self._batches(heading))

        return LazyArray(self._sheet.origin, (self._count, *row_shape), dtype, read)

    def _as_written(self, heading: str) -> LazyArray:
        """In its table's own dtype and shape."""
        datatype = self._types[heading]
        shape = []
        while pa.types.is_fixed_size_list(datatype):
            shape.append(datatype.list_size)
            datatype = datatype.value_type

        def flattened(cells: pa.Array) -> pa.Array:
            for _ in shape:
                cells = cells.flatten()
            if cells.null_count:
                raise InvalidInputError(f"{self._sheet.origin}: {heading} has nulls, which no export has")
            return cells

        stored = self._manifest.storage.get(self._manifest.columns.get(heading, ""), Storage()).dtype
        dtype = dtype_named(stored) if stored == "bfloat16" else np.asarray(pa.array([], datatype)).dtype
        return self._column(heading, flattened, dtype, *shape)

    def _ids(self, heading: str) -> Ids:
        """Those that are not null."""
        if not pa.types.is_integer(self._types[heading]):
            return Texts(self._work, self._sheet.origin).extend(map(pc.drop_null, self._batches(heading)))
        ids = self._column(heading, lambda cells: cells.fill_null(0), INT64)
        return where_true(self._column(heading, pc.is_valid, BOOL), ids)

    def _values(self) -> dict[str, Any]:
        """By leaf. Classes and relations come by their names, so that they also fit a store with other numbers."""
        values: dict[str, Any] = {leaf: self._as_written(leaf) for leaf in self._manifest.columns}
        for leaf, names in [("y", CLASS_NAMES), ("edge_type", RELATION_NAMES)]:
            if leaf in values and names in self._types:
                texts = (cells.fill_null("") for cells in self._batches(names))
                values[leaf] = Texts(self._work, self._sheet.origin).extend(texts)
        for leaf, meaning in self._meanings.items():
            if meaning.role == CATEGORIES:
                values[leaf] = self._recoded(values[leaf], meaning)
        return values

    def _recoded(self, codes: LazyArray, meaning: Meaning) -> LazyArray:
        """By their names too, if the exported store had those."""
        columns = []
        for column, heading in enumerate(meaning.headings):
            known = self._manifest.names.get(vocabulary_of(meaning.owner, heading))
            if known is None:
                return codes
            names = pa.array(["", *known])
            texts = (names.take(chunk + 1) for chunk in codes.column(column).chunks())
            columns.append(Texts(self._work, codes.origin).extend(texts))
        return (
            coded_categories(self._work, self.dataset, meaning.owner, meaning.headings, columns) if columns else codes
        )

    def add_nodes(self, node_type: str, roster: Roster) -> None:
        """They keep their numbers if the file has them all, and the store keeps none."""
        work = self._work
        origin = self._sheet.origin
        record = self._manifest.node_types[node_type]
        masks = {f"{subset}_idx": self._as_written(f"{subset}_mask") for subset in roster.lists}
        ids = self._ids("id")
        part = NodePart(origin, node_type, ids, self._values() | masks, meanings=self._meanings)
        parts = Parts([part])
        is_replaced = work.replace and work.stored_counts(node_type).keys() <= self._manifest.tables.keys()
        erased = np.unique(np.array(roster.erased, INT64))
        is_whole = self._count + len(erased) == record.count and erased.max(initial=-1) < record.count
        if is_whole and (is_replaced or node_type not in work.state.node_types):
            parts.erased = erased
            self.dataset.counts[node_type] = record.count
            self.dataset.erased = {node_type: in_memory(erased, origin)} if len(erased) else {}
            if record.id_kind != "rows":
                part.ids = span(0, record.count, origin).keeping(lambda rows: ~among(rows, erased))
                named = where_true(self._column("id", pc.is_valid, BOOL), part.ids)
                add_given_ids(work, self.dataset, node_type, ids, named, max(roster.mapped, named.max() + 1))
        elif len(ids) < self._count:
            raise InvalidInputError(f"{origin} has nodes without an id, so it imports only whole, into a new store")
        assemble(work, self.dataset, parts)

    def add_edges(self, name: str, meaning: GraphMeaning) -> None:
        records = self._manifest.node_types
        types = meaning.ends or private_ends(name, are_two=f"{name}/destination" in records)
        part = EdgePart(name, list(map(self._ids, ENDS)), self._values(), meanings=self._meanings, declared_types=types)
        for node_type in types:
            if records[node_type].id_kind == "rows" and node_type not in self._work.state.node_types:
                self.dataset.counts[node_type] = records[node_type].count  # so nodes without edges keep their places
        if any(len(ids) < self._count for ids in part.ends):
            part.ends = list(map(self._checked_rows, ENDS, END_ROWS, types))
            part.are_stored_rows = True
        part.history = meaning.history
        assemble(self._work, self.dataset, Parts(edges=[part]))
        if name in self.dataset.graphs and not self._work.append:
            self.dataset.graphs[name].is_undirected = meaning.is_undirected
            self.dataset.graphs[name].is_declared = bool(meaning.ends) and meaning.is_declared

    def _checked_rows(self, heading: str, row_heading: str, node_type: str) -> LazyArray:
        """Ends without an id go by their rows, which must be the same nodes in the store."""
        cure = f"{self._sheet.origin} has ends without an id; import the nodes' export first, into a new store"
        if row_heading not in self._types or node_type not in self._work.state.node_types:
            raise InvalidInputError(cure)
        known = IdMap(self._work.db, node_type)
        stored_rows = self._as_written(row_heading)
        for ids, rows in zip(self._batches(heading), stored_rows.read(), strict=True):
            if not 0 <= rows.min() <= rows.max() < len(known) or not ids.equals(ids_or_nulls(known, rows)):
                raise InvalidInputError(cure)
        return stored_rows

    def restore_names(self) -> None:
        """Of tables that were not named after their owners."""
        dataset = self.dataset
        for leaf, name in self._manifest.columns.items():
            owner = self._meanings[leaf].owner
            usual = table_name(owner, leaf)
            if name != usual:
                rows = dataset.graphs[owner].features.pop(leaf) if dataset.graphs else dataset.tables.pop(usual)
                dataset.tables[name] = rows
                dataset.meanings[name] = dataset.meanings.pop(usual)


def read_sheet(work: Work, sheet: object) -> Dataset | None:
    """None unless it is a Parquet export that still has just the columns that it was given."""
    if not isinstance(sheet, ArrowSheet) or sheet.declared.export is None or _is_redescribed(work):
        return None
    manifest = Manifest.parsed(sheet.declared.export, sheet.origin)
    masks = [f"{subset}_mask" for roster in manifest.rosters.values() for subset in roster.lists]
    needed = {*(["id"] if manifest.rosters else ENDS), *manifest.columns, *manifest.lagging, *masks}
    if set(sheet.headings) - {CLASS_NAMES, RELATION_NAMES, *END_ROWS} != needed:
        return None
    if manifest.lagging:
        work.note(f"{sheet.origin}: skipped {', '.join(manifest.lagging)}: null for the last nodes or edges")
    reader = _ParquetReader(sheet, manifest)
    for node_type, roster in manifest.rosters.items():
        reader.add_nodes(node_type, roster)
    for name, meaning in manifest.graphs.items():
        reader.add_edges(name, meaning)
    if not (work.append or work.undirected):  # which add rows to the tables under their usual names
        reader.restore_names()
    return reader.dataset
