"""Our own exports, which say what they hold. Nothing about them is guessed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ...errors import InvalidInputError
from ...storage.meanings import EDGE, SUBSETS, TIME
from ...storage.names import CLASS_NAMES, ERASED, RELATION_NAMES, table_name
from ..assemble.dataset import Dataset, EdgeList, edge_pairs
from ..assemble.joining import Parts, assemble
from ..assemble.parts import EdgePart, NodePart, read_ids
from ..base import limits
from ..base.lazy import LazyArray, integers
from ..base.manifest import MANIFEST_FILE, Manifest, name_of_file
from ..base.work import Work
from ..formats.arrow import ArrowSheet
from ..formats.npy import read_npy
from ..formats.picking import Pick, read_columns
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

    dataset = Dataset(manifest=manifest, is_as_given=True, is_export=True, needs_source=True)
    for node_type, record in sorted(manifest.node_types.items(), key=lambda item: item[1].rank):
        dataset.counts[node_type] = record.count
        if table_name(node_type, ERASED) in arrays.keys() - manifest.tables.keys():
            dataset.erased[node_type] = integers(arrays.pop(table_name(node_type, ERASED)))
    for name, meaning in manifest.graphs.items():
        if not {f"{name}/edge_index", f"{name}/num_nodes"} <= arrays.keys():
            raise InvalidInputError(f"{folder.origin} is incomplete: it lacks the edge_index or num_nodes of {name}")
        sizes = integers(arrays.pop(f"{name}/num_nodes")).load().tolist()
        # A graph may lag behind its node types, or have none, so each end gets a count of its own.
        is_square = sizes[0] == sizes[-1] and meaning.ends[:1] == meaning.ends[1:]
        ends = f"{name}/source", f"{name}/{'source' if is_square else 'destination'}"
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


def _as_written(sheet: ArrowSheet, column: int, count: int) -> LazyArray:
    """In the column's own dtype and shape."""
    datatype, shape = sheet.types[column], []
    while pa.types.is_fixed_size_list(datatype):
        shape.append(datatype.list_size)
        datatype = datatype.value_type

    def read() -> Iterator[np.ndarray]:
        for batch in sheet.batches(sheet.step, [column]):
            cells = batch[column]
            for _ in shape:
                cells = cells.flatten()
            if cells.null_count:
                raise InvalidInputError(f"{sheet.origin}: {sheet.headings[column]} has nulls, which no export has")
            yield cells.to_numpy(zero_copy_only=False).reshape(-1, *shape)

    dtype = pa.array([], datatype).to_numpy(zero_copy_only=False).dtype
    return LazyArray(sheet.origin, (count, *shape), dtype, read)


def read_sheet(work: Work, sheet: object) -> Dataset | None:
    """None unless it is a Parquet export that still has just the columns that it was given."""
    if not isinstance(sheet, ArrowSheet) or sheet.declared.export is None or _is_redescribed(work):
        return None
    manifest = Manifest.parsed(sheet.declared.export, sheet.origin)  # its tables are keyed by their columns
    places = {heading: column for column, heading in enumerate(sheet.headings)}
    owner = next(iter(manifest.graphs or manifest.node_types), "")
    keys = ("src", "dst") if manifest.graphs else ("id",)
    masks = {f"{subset}_mask": f"{subset}_idx" for subset in SUBSETS if f"{subset}_mask" in places and keys == ("id",)}
    if places.keys() - {CLASS_NAMES, RELATION_NAMES} != {*keys, *manifest.tables, *masks}:
        return None

    work.null_words = bool(work.null_words)
    types = manifest.graphs[owner].ends or ("", "") if manifest.graphs else [owner]
    ids = read_ids(sheet, {places[key]: node_type for key, node_type in zip(keys, types, strict=True)})
    values: dict = {leaf: _as_written(sheet, places[leaf], len(ids[0])) for leaf in manifest.tables}
    values |= {listed: _as_written(sheet, places[mask], len(ids[0])) for mask, listed in masks.items()}
    for leaf, names in [("y", CLASS_NAMES), ("edge_type", RELATION_NAMES)]:
        if leaf in values and names in places:
            (values[leaf],) = read_columns(sheet, Pick([places[names]], "text", optional=True))
    time = next((leaf for leaf, meaning in manifest.tables.items() if meaning.role == TIME), "")

    dataset = Dataset(is_as_given=True, is_export=True, needs_source=True)
    if manifest.graphs:
        assemble(work, dataset, Parts(edges=[EdgePart(owner, ids, values, time_leaf=time)]))
        if owner in dataset.graphs and not work.append:
            dataset.graphs[owner].is_undirected = manifest.graphs[owner].is_undirected
    else:
        assemble(work, dataset, Parts([NodePart(sheet.origin, owner, ids[0], values, time_leaf=time)]))
    for leaf, meaning in manifest.tables.items():  # the rows may have moved, so none names a node or has sources
        dataset.meanings[table_name(owner, leaf)] = replace(meaning, ids_of=(), derivation=None)
    return dataset
