"""Our own exports, which say what they hold. Nothing about them is guessed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._arrays import among, dtype_named
from ...errors import InvalidInputError
from ...storage.meanings import EDGE, Meaning
from ...storage.names import CLASS_NAMES, ERASED, RELATION_NAMES, leaf_of, prefix_of, table_name
from ..assemble.dataset import Dataset, EdgeList, edge_pairs, own_ends
from ..assemble.idtables import add_given_ids, ids_or_nulls
from ..assemble.joining import Parts, assemble
from ..assemble.parts import EdgePart, NodePart
from ..base import limits
from ..base.lazy import BOOL, INT64, LazyArray, converted, in_memory, integers, span, where_true
from ..base.manifest import END_ROWS, ENDS, MANIFEST_FILE, Manifest, name_of_file
from ..base.texts import Ids, Texts
from ..base.work import Work
from ..formats.arrow import ArrowSheet
from ..formats.npy import read_npy
from ..idmap import IdMap
from ..sources.files import Folder


def _is_redescribed(work: Work) -> bool:
    return bool(work.name or work.keys or work.columns or work.described or work.node_types is not None)


def _described(manifest: Manifest) -> Dataset:
    return Dataset(is_as_given=True, is_export=True, needs_source=True, indexes=manifest.indexes)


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

    dataset = _described(manifest)
    dataset.manifest, dataset.storage = manifest, manifest.storage
    for node_type, record in sorted(manifest.node_types.items(), key=lambda item: item[1].rank):
        dataset.counts[node_type] = record.count
        if table_name(node_type, ERASED) in arrays.keys() - manifest.tables.keys():
            dataset.erased[node_type] = integers(arrays.pop(table_name(node_type, ERASED)))
    for name, meaning in manifest.graphs.items():
        if not {f"{name}/edge_index", f"{name}/num_nodes"} <= arrays.keys():
            raise InvalidInputError(f"{folder.origin} is incomplete: it lacks the edge_index or num_nodes of {name}")
        sizes = integers(arrays.pop(f"{name}/num_nodes")).load().tolist()
        # A graph may lag behind its node types, or have none, so each end gets a count of its own.
        ends = own_ends(name, are_two=sizes[0] != sizes[-1] or meaning.ends[:1] != meaning.ends[1:])
        dataset.counts |= {ends[0]: sizes[0], ends[1]: sizes[-1]}
        dataset.graphs[name] = EdgeList(integers(edge_pairs(arrays.pop(f"{name}/edge_index"))), *ends)
    for name, rows in arrays.items():
        graph, _, leaf = name.rpartition("/")
        is_by_edge = name not in manifest.tables or manifest.tables[name].is_per(EDGE, graph)
        if graph in dataset.graphs and is_by_edge and len(rows) == len(dataset.graphs[graph].pairs):
            dataset.graphs[graph].features[leaf] = rows
        else:
            dataset.tables[name] = rows
    dataset.meanings = dict(manifest.tables)
    return dataset


def _batches(sheet: ArrowSheet, heading: str) -> Iterator[pa.Array]:
    column = sheet.headings.index(heading)
    return (batch[column] for batch in sheet.batches(sheet.step, [column]))


def _as_written(sheet: ArrowSheet, heading: str, count: int) -> LazyArray:
    """In the column's own dtype and shape."""
    datatype, shape = sheet.types[sheet.headings.index(heading)], []
    while pa.types.is_fixed_size_list(datatype):
        shape.append(datatype.list_size)
        datatype = datatype.value_type

    def read() -> Iterator[np.ndarray]:
        for cells in _batches(sheet, heading):
            for _ in shape:
                cells = cells.flatten()
            if cells.null_count:
                raise InvalidInputError(f"{sheet.origin}: {heading} has nulls, which no export has")
            yield cells.to_numpy(zero_copy_only=False).reshape(-1, *shape)

    dtype = pa.array([], datatype).to_numpy(zero_copy_only=False).dtype
    return LazyArray(sheet.origin, (count, *shape), dtype, read)


def _ids(sheet: ArrowSheet, heading: str, count: int) -> tuple[Ids, LazyArray]:
    """Those that are not null, and a mask of their rows."""
    is_given = LazyArray(
        sheet.origin, (count,), BOOL, lambda: (np.asarray(c.is_valid()) for c in _batches(sheet, heading))
    )
    if not pa.types.is_integer(sheet.types[sheet.headings.index(heading)]):
        return Texts(sheet.work, sheet.origin).extend(map(pc.drop_null, _batches(sheet, heading))), is_given

    def read() -> Iterator[np.ndarray]:
        return (cells.drop_null().cast(pa.int64()).to_numpy() for cells in _batches(sheet, heading))

    return LazyArray(sheet.origin, (is_given.count(),), INT64, read), is_given


def _meanings(manifest: Manifest) -> dict[str, Meaning]:
    """A file may join other nodes than its own, so no column names one or has sources."""
    return {leaf: replace(meaning, ids_of=(), derivation=None) for leaf, meaning in manifest.tables.items()}


def _values(dataset: Dataset, sheet: ArrowSheet, manifest: Manifest, owner: str, count: int) -> dict[str, Any]:
    """By leaf. Classes and relations come by their names, so that they also fit a store that has other numbers."""
    values: dict[str, Any] = {}
    for leaf in manifest.tables:
        values[leaf] = _as_written(sheet, leaf, count)
        if leaf in manifest.storage and manifest.storage[leaf].dtype == "bfloat16":
            values[leaf] = converted(values[leaf], dtype_named("bfloat16"))
    dataset.storage = {table_name(owner, leaf): storage for leaf, storage in manifest.storage.items()}
    for leaf, names in [("y", table_name(owner, CLASS_NAMES)), ("edge_type", RELATION_NAMES)]:
        if leaf in values and leaf_of(names) in sheet.headings:
            texts = (cells.fill_null("") for cells in _batches(sheet, leaf_of(names)))
            values[leaf] = Texts(sheet.work, sheet.origin).extend(texts)
            dataset.name_orders[names] = manifest.names.get(leaf, ())
    return values


def _is_whole(work: Work, manifest: Manifest, node_type: str, count: int) -> bool:
    """Whether the file has all of the type's nodes, and the store keeps none."""
    roster, record = manifest.rosters[node_type], manifest.node_types[node_type]
    written = {table_name(node_type, leaf) for leaf in manifest.tables}
    is_new = node_type not in work.state.node_types or (
        work.replace and work.stored_counts(node_type).keys() <= written
    )
    return is_new and count + len(roster.erased) == record.count


def _add_nodes(work: Work, dataset: Dataset, sheet: ArrowSheet, manifest: Manifest, count: int) -> None:
    ((node_type, roster),) = manifest.rosters.items()
    record = manifest.node_types[node_type]
    ids, has_id = _ids(sheet, "id", count)
    values = _values(dataset, sheet, manifest, node_type, count)
    for subset in roster.lists:
        values[f"{subset}_idx"] = _as_written(sheet, f"{subset}_mask", count)
    if _is_whole(work, manifest, node_type, count):  # so that they keep their numbers
        erased = np.array(roster.erased, INT64)
        rows = span(0, record.count, sheet.origin).keeping(lambda chunk: ~among(chunk, erased))
        dataset.counts[node_type] = record.count
        dataset.erased |= {node_type: in_memory(erased, sheet.origin)} if len(erased) else {}
        if record.id_kind != "rows":
            named = where_true(has_id, rows)
            add_given_ids(work, dataset, node_type, ids, named, max(roster.mapped, named.max() + 1))
            ids = rows
    elif len(ids) < count:
        raise InvalidInputError(f"{sheet.origin} has nodes without an id, so it imports only whole, into a new store")
    assemble(work, dataset, Parts([NodePart(sheet.origin, node_type, ids, values, meanings=_meanings(manifest))]))


def _add_edges(work: Work, dataset: Dataset, sheet: ArrowSheet, manifest: Manifest, count: int) -> None:
    ((name, meaning),) = manifest.graphs.items()
    part = EdgePart(name, [_ids(sheet, end, count)[0] for end in ENDS], _values(dataset, sheet, manifest, name, count))
    part.meanings = _meanings(manifest)
    types = part.declared_types = meaning.ends or own_ends(name, f"{name}/destination" in manifest.node_types)
    for node_type, record in manifest.node_types.items():
        if record.id_kind == "rows" and node_type in types and node_type not in work.state.node_types:
            dataset.counts[node_type] = record.count  # so that nodes without edges keep their places
    if any(len(ids) < count for ids in part.ends):
        part.ends = [_checked_rows(sheet, *end, count) for end in zip(ENDS, END_ROWS, types, strict=True)]
        part.are_stored_rows = True
    assemble(work, dataset, Parts(edges=[part]))
    if name in dataset.graphs and not work.append:
        dataset.graphs[name].is_undirected = meaning.is_undirected
        dataset.graphs[name].is_declared = bool(meaning.ends) and meaning.is_declared


def _checked_rows(sheet: ArrowSheet, heading: str, row_heading: str, node_type: str, count: int) -> LazyArray:
    """Ends without an id go by their rows, which must be the same nodes in the store."""
    cure = f"{sheet.origin} has ends without an id; import the nodes' export first, into a new store"
    if row_heading not in sheet.headings or node_type not in sheet.work.state.node_types:
        raise InvalidInputError(cure)
    known = IdMap(sheet.work.db, node_type)
    for ids, rows in zip(_batches(sheet, heading), map(np.asarray, _batches(sheet, row_heading)), strict=True):
        if not 0 <= rows.min() <= rows.max() < len(known) or not ids.equals(ids_or_nulls(known, rows)):
            raise InvalidInputError(cure)
    return _as_written(sheet, row_heading, count)


def _restore_names(dataset: Dataset) -> None:
    """Of tables that were not named after their owners."""
    for usual, storage in list(dataset.storage.items()):
        if storage.name != usual:
            edges = dataset.graphs.get(prefix_of(usual))
            dataset.tables[storage.name] = edges.features.pop(leaf_of(usual)) if edges else dataset.tables.pop(usual)
            dataset.meanings[storage.name] = dataset.meanings.pop(usual)
            dataset.storage[storage.name] = dataset.storage.pop(usual)


def read_sheet(work: Work, sheet: object) -> Dataset | None:
    """None unless it is a Parquet export that still has just the columns that it was given."""
    if not isinstance(sheet, ArrowSheet) or sheet.declared.export is None or _is_redescribed(work):
        return None
    manifest = Manifest.parsed(sheet.declared.export, sheet.origin)
    masks = [f"{subset}_mask" for roster in manifest.rosters.values() for subset in roster.lists]
    needed = {*(ENDS if manifest.graphs else ["id"]), *manifest.tables, *masks}
    if set(sheet.headings) - {CLASS_NAMES, RELATION_NAMES, *END_ROWS} != needed or not (
        manifest.graphs or manifest.rosters
    ):
        return None
    dataset = _described(manifest)
    count = work.rows_read[sheet] = sum(map(len, _batches(sheet, sheet.headings[0])))
    (_add_edges if manifest.graphs else _add_nodes)(work, dataset, sheet, manifest, count)
    if not (work.append or work.undirected):  # which add rows to the tables under their usual names
        _restore_names(dataset)
    return dataset
