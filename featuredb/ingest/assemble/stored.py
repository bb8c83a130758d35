"""What the store has already, which an import has to agree with."""

from __future__ import annotations

from ...storage.names import IDS, node_types, table_name
from ..base.lazy import LazyArray
from ..base.work import Work


def stored_table(work: Work, name: str) -> LazyArray:
    table = work.db.table(name, io="pread")
    rows = LazyArray(name, table.shape, table.dtype, list)
    starts = range(0, len(table), rows.chunk_rows)
    return LazyArray(name, table.shape, table.dtype, lambda: (table[at : at + rows.chunk_rows] for at in starts))


def stored_counts(work: Work, node_type: str) -> dict[str, int]:
    """What says which nodes of a type exist, each with its count of them: x and the graphs, or failing those y."""
    info = work.db.info()
    x, y, ids = (table_name(node_type, leaf) for leaf in ("x", "y", IDS))
    counts = {x: info["tables"][x]["shape"][0]} if x in info["tables"] else {}
    for name, graph in info["graphs"].items():
        sizes = graph["num_nodes"]
        if node_type in (types := node_types(name)) and (node_type or (name == "graph" and isinstance(sizes, int))):
            counts[name] = sizes if isinstance(sizes, int) else sizes[types.index(node_type)]
    lesser = [name for name in ([y] if work.replace else [y, ids]) if name in info["tables"]]
    return counts or {name: info["tables"][name]["shape"][0] for name in lesser[:1]}
