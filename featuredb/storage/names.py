"""What names mean by convention: `x` and `graph`, or `paper/x` and `author/writes/paper`; and `graph/weight`."""

from __future__ import annotations

import numpy as np

SPLITS = ("train_idx", "val_idx", "test_idx")
ALL_MASKS = ("train_masks", "val_masks", "test_masks")  # a row for each of several published splits
IDS = "original_id"  # int64, or UTF-8 as rows of uint8 padded with zeros
ORDER = "original_id_order"  # the rows by rising id, without erased ones; absent where that is every row in order
LONG_IDS = "original_id_long"  # the few text ids that are far longer than the rest; see `long_rows`
CLASS_NAMES = "class_name"
RELATION_NAMES = "relation_name"
NOT_BY_NODE = frozenset({*SPLITS, IDS, ORDER, LONG_IDS, CLASS_NAMES, RELATION_NAMES, *ALL_MASKS})
"""What an import writes beside the features. They are not indexed by node, or mean nothing to a model."""
LINKS = "link"  # the owner of a dataset's published pairs of nodes, such as `link/test_edge`
LONG_MARK = 0xFF  # which no UTF-8 holds


def long_rows(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of these rows of IDS stand for a row of LONG_IDS, and for which: seven bytes after the mark, low first."""
    marked = np.flatnonzero(cells[:, 0] == LONG_MARK)
    return marked, (cells[marked, :8].reshape(-1).view("<u8") >> np.uint64(8)).astype(np.int64)


def owner_of(table: str) -> str:
    """A graph's name, or a node type. Nodes without a type have the type ""."""
    return table.rpartition("/")[0]


def table_name(owner: str, leaf: str) -> str:
    return f"{owner}/{leaf}" if owner else leaf


def node_types(graph: str) -> tuple[str, str]:
    """Those of its sources and of its destinations."""
    parts = graph.split("/")
    return (parts[0], parts[2]) if len(parts) == 3 else ("", "")
