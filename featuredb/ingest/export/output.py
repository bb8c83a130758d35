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
from ...storage import levels
from ...storage.records import NodeTypeRecord
from ...storage.state import State
from ..base.lazy import INT64, in_memory
from ..base.manifest import Manifest
from ..base.regroup import place
from ..base.work import Work


@contextmanager
def finished(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name only when complete."""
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


def exported_dtype(table: featuredb.Table) -> np.dtype:
    """Dates go out as they came in. They have the bytes of the stored int64."""
    meaning = table._record.meaning
    return np.dtype(f"M8[{meaning.unit}]") if meaning.from_dates else table.dtype


def edges_in_order(work: Work, snapshot: featuredb.Snapshot, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of (e_id, pairs) by rising e_id, without the removed edges. A hub is read a chunk at a time too."""
    graph, first = snapshot._state.graphs[name], 0
    chunks = levels.live_edges(snapshot._store.data, graph)
    scanned = ((chunk.e_id, np.stack([chunk.src, chunk.dst], axis=1)) for chunk in chunks)
    for pairs in place(work, scanned, graph.num_edge_ids, in_memory(np.empty((0, 2), INT64), name), -1):
        live = np.flatnonzero(pairs[:, 0] >= 0)
        yield first + live, pairs if len(live) == len(pairs) else pairs[live]
        first += len(pairs)


def manifest_of(state: State, names: Iterable[str]) -> Manifest:
    """Of those tables and graphs, and the node types that they may speak of."""
    part = state.only(names := set(names))
    types = {node_type for name in names for node_type in schema.node_types_in(state, name)}
    is_whole = names == {*state.tables, *state.graphs}
    return Manifest(
        {
            name: NodeTypeRecord(record.rank, record.count, provenance=record.provenance)
            for name, record in state.node_types.items()
            if name in types or is_whole
        },
        {name: table.meaning for name, table in part.tables.items()},
        {name: graph.meaning for name, graph in part.graphs.items()},
        {name: state.lineage_of(name) or 0 for name in sorted(names)},
    )
