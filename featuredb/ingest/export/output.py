"""What both kinds of export need: files that appear whole, edges in their order, and the manifest."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

import featuredb

from ... import schema
from ...io import fs
from ...storage import indexes, levels
from ...storage.records import NodeTypeRecord, TableRecord
from ...storage.rows import open_codec
from ...storage.state import State
from ..base.lazy import INT64, LazyArray, constant, from_table, gathered
from ..base.manifest import Manifest, Storage
from ..base.regroup import place
from ..base.urlpath import UrlPath
from ..base.work import Work


@contextmanager
def finished(path: Path | UrlPath) -> Iterator[IO[bytes]]:
    """A file that gets its name only when complete."""
    if isinstance(path, UrlPath):
        with path.finished() as stream:
            yield stream
        return
    with fs.errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".partial-{os.getpid()}")
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def exported_rows(snapshot: featuredb.Snapshot, name: str, ids: LazyArray | None = None) -> LazyArray:
    """All of the table's, or those. Dates go out as they came in; they have the bytes of the stored int64."""
    table = snapshot.table(name, io="pread")
    rows = from_table(table, name) if ids is None else gathered(table, ids)
    meaning = table._record.meaning
    dtype = np.dtype(f"M8[{meaning.unit}]") if meaning.from_dates else table.dtype
    return rows.map(lambda chunk: chunk.view(dtype), dtype)


def edges_in_order(work: Work, snapshot: featuredb.Snapshot, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of (e_id, pairs) by rising e_id, without the removed edges. A hub is read a chunk at a time too."""
    graph = snapshot._state.graphs[name]
    first = 0
    chunks = levels.live_edges(snapshot._store.data, graph)
    scanned = ((chunk.e_id, np.stack([chunk.src, chunk.dst], axis=1)) for chunk in chunks)
    for pairs in place(work, scanned, constant(-1, (graph.num_edge_ids, 2), INT64)):
        live = np.flatnonzero(pairs[:, 0] >= 0)
        yield first + live, pairs if len(live) == len(pairs) else pairs[live]
        first += len(pairs)


def _storage(folder: Path, table: TableRecord) -> Storage:
    codec = open_codec(folder, table)
    if codec is None or table.codec is None:
        return Storage(table.dtype)
    grid = codec.parameters.tobytes().hex() if codec.needs_fitting else ""
    return Storage(table.dtype, codec.name, grid, table.codec.max_error, table.codec.rms_error)


def manifest_of(work: Work, state: State, names: Iterable[str]) -> Manifest:
    """Of those tables and graphs, and the node types that they may speak of."""
    names = set(names)
    part = state.only(names)
    types = {node_type for name in names for node_type in schema.node_types_in(state, name)}
    is_whole = names == {*state.tables, *state.graphs}
    indexed = {name: indexes.named_by(graph.index) if graph.index else ("", "") for name, graph in part.graphs.items()}
    return Manifest(
        node_types={
            name: NodeTypeRecord(record.rank, record.count, id_kind=record.id_kind, provenance=record.provenance)
            for name, record in state.node_types.items()
            if name in types or is_whole
        },
        tables={name: table.meaning for name, table in part.tables.items()},
        graphs={name: graph.meaning for name, graph in part.graphs.items()},
        lineages={name: state.lineage_of(name) or 0 for name in sorted(names)},
        storage={name: _storage(work.db._store.data, table) for name, table in part.tables.items()},
        indexes={name: tuple(table or "" for table in tables) for name, tables in indexed.items()},
    )
