"""`db.info()`: what a store holds, from the catalog alone, in types that JSON takes."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

from .plan.analysis import summary
from .schema import Schema
from .storage import blobs, indexes
from .storage.records import GraphRecord, OptimizerRecord, TableRecord, blobs_in
from .storage.state import State
from .storage.store import Store


def _optimizer_info(optimizer: OptimizerRecord) -> dict[str, Any]:
    state_bytes = optimizer.state.nbytes if optimizer.state else 0
    return {
        "name": optimizer.name,
        "steps": optimizer.steps,
        "settings": dict(optimizer.settings),
        "bytes": state_bytes,
    }


def _table_info(folder: Path, table: TableRecord) -> dict[str, Any]:
    first = table.segments[0]
    is_one_array = len(table.parts) == 1 and not table.codec
    return {
        "shape": list(table.shape),
        "dtype": table.dtype,
        "bytes": table.nbytes,
        "codec": table.codec_name,
        "stored_bytes": table.stored_bytes,
        "max_error": table.codec.max_error if table.codec else 0.0,
        "rms_error": table.codec.rms_error if table.codec else 0.0,
        "segments": len(table.segments),
        "patches": len(table.patches),
        "holds_erased": table.holds_erased,
        "attached": first.blob.path,
        "file": (first.blob.path or str(blobs.data_path(folder, first.blob.id))) if is_one_array else None,
        "offset": first.offset if is_one_array else None,
        "optimizer": _optimizer_info(table.optimizer) if table.optimizer else None,
    }


def _graph_info(name: str, graph: GraphRecord, state: State) -> dict[str, Any]:
    index_bytes = sum(blob.nbytes for blob in blobs_in(graph.index))
    index_info = None
    if graph.index:
        time, weight = indexes.named_by(graph.index)
        is_current = indexes.is_current(name, graph, state.tables)
        index_info = {"time": time, "weight": weight, "bytes": index_bytes, "current": is_current}
    return {
        "num_nodes": [graph.num_src, graph.num_dst] if graph.bipartite else graph.num_dst,
        "num_edges": graph.num_edges,
        "num_edge_ids": graph.num_edge_ids,
        "max_degree": graph.max_degree,
        "bytes": sum(blob.nbytes for blob in blobs_in(graph)) - index_bytes,
        "levels": len(graph.levels) + len(graph.removed),
        "holds_erased": graph.holds_erased,
        "index": index_info,
    }


def _tags_info(state: State) -> dict[str, Any]:
    newest = set(state.data_blobs()) if state.tags else set()
    held = {name: {blob for blob in blobs_in(tag) if not blob.path} - newest for name, tag in state.tags.items()}
    holders = collections.Counter(blob for tag_blobs in held.values() for blob in tag_blobs)
    return {
        name: {
            "version": tag.version,
            "created": tag.created,
            "held_bytes": sum(blob.file_bytes for blob in held[name]),
            "own_bytes": sum(blob.file_bytes for blob in held[name] if holders[blob] == 1),
        }
        for name, tag in sorted(state.tags.items())
    }


def describe(store: Store, state: State) -> dict[str, Any]:
    return {
        "path": str(store.root),
        "format": state.format,
        "version": state.version,
        "schema": Schema(store, state)._as_json(),
        "tables": {name: _table_info(store.data, table) for name, table in sorted(state.tables.items())},
        "graphs": {name: _graph_info(name, graph, state) for name, graph in sorted(state.graphs.items())},
        "plans": {name: summary(state, plan) for name, plan in sorted(state.plans.items())},
        "tags": _tags_info(state),
    }
