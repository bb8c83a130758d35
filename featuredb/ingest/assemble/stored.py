"""What the store has already, which an import has to agree with."""

from __future__ import annotations

import numpy as np

from ... import schema
from ...storage import meanings
from ..base.lazy import LazyArray
from ..base.work import Work


def stored_table(work: Work, name: str) -> LazyArray:
    table = work.db.table(name, io="pread")
    rows = LazyArray(name, table.shape, table.dtype, list)
    starts = range(0, len(table), rows.chunk_rows)
    return LazyArray(name, table.shape, table.dtype, lambda: (table[at : at + rows.chunk_rows] for at in starts))


def stored_counts(work: Work, node_type: str) -> dict[str, int]:
    """What says which nodes of a type exist, each with its count of them: x and the graphs, or failing those any of
    its tables. Under `replace=True`, an id map alone does not."""
    state = work.state
    tables = schema.tables_per(state, meanings.NODE, node_type)
    counts = {name: table.rows for name, table in tables.items() if table.meaning.role == meanings.FEATURES}
    for name, graph in state.graphs.items():
        for end, count in zip(graph.meaning.ends, (graph.num_src, graph.num_dst), strict=False):
            if end == node_type:
                counts[name] = max(count, counts.get(name, 0))
    if counts or node_type not in state.node_types:
        return counts
    others = [name for name, table in tables.items() if not (work.replace and table.meaning.role == meanings.ID_MAP)]
    return dict.fromkeys(others, state.node_types[node_type].count)


def stored_erased(work: Work, node_type: str) -> np.ndarray:
    known = work.state.node_types.get(node_type)
    return schema.erased_nodes(work.db._store.data, known) if known else np.empty(0, np.int64)
