"""What names mean by convention: `x` and `graph`, or `paper/x` and `author/writes/paper`; and `graph/weight`."""

from __future__ import annotations

SPLITS = ("train_idx", "val_idx", "test_idx")
IDS = "original_id"  # int64, or UTF-8 as rows of uint8 padded with zeros
ORDER = "original_id_order"  # the rows by rising id, without erased ones; absent where that is every row in order
CLASS_NAMES = "class_name"


def owner_of(table: str) -> str:
    """A graph's name, or a node type. Nodes without a type have the type ""."""
    return table.rpartition("/")[0]


def table_name(owner: str, leaf: str) -> str:
    return f"{owner}/{leaf}" if owner else leaf


def node_types(graph: str) -> tuple[str, str]:
    """Those of its sources and of its destinations."""
    parts = graph.split("/")
    return (parts[0], parts[2]) if len(parts) == 3 else ("", "")
