"""The usual names: `x` and `graph`, or `paper/x` and `author/writes/paper`; and `graph/weight`.

Importers write them and `naming.py` reads them. Everything else asks the schema.
"""

from __future__ import annotations

import re

import numpy as np

GRAPH = "graph"
SPLITS = ("train_idx", "val_idx", "test_idx")
MASKS = ("train_mask", "val_mask", "test_mask")
ALL_MASKS = ("train_masks", "val_masks", "test_masks")  # for each of several published splits
IDS = "original_id"  # int64, or UTF-8 as rows of uint8 padded with zeros
ORDER = "original_id_order"  # the rows that have an id, by rising id; absent where that is every row in order
LONG_IDS = "original_id_long"  # the few text ids that are far longer than the rest; see `long_rows`
ERASED = "erased_idx"  # in an export: the nodes whose rows only keep the others in their places
CLASS_NAMES = "class_name"
RELATION_NAMES = "relation_name"
LINKS = "link"  # the prefix of a dataset's published pairs of nodes, such as `link/test_edge`
LONG_MARK = 0xFF  # which no UTF-8 holds

LIKE_A_TIME = re.compile(r"(.*_)?(time|timestamp|ts|date|datetime|year|at)|t|(time|date|timestamp)_.*")
"""Matches a whole plain name."""


def plain_name(text: str) -> str:
    """`FromNodeId`, `from node id` and `FROM-NODE-ID` all become `from_node_id`."""
    name = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text)).strip("_").lower()
    return "" if name in ("unnamed_0", "index_level_0") else name  # what pandas calls an index without a name


def long_rows(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of these rows of IDS stand for a row of LONG_IDS, and for which: seven bytes after the mark, low first."""
    marked = np.flatnonzero(cells[:, 0] == LONG_MARK)
    return marked, (cells[marked, :8].reshape(-1).view("<u8") >> np.uint64(8)).astype(np.int64)


def prefix_of(table: str) -> str:
    return table.rpartition("/")[0]


def leaf_of(table: str) -> str:
    return table.rpartition("/")[2]


def table_name(owner: str, leaf: str) -> str:
    return f"{owner}/{leaf}" if owner else leaf


def ends_in_name(graph: str) -> tuple[str, str]:
    """The types of its sources and of its destinations. Nodes without a type have the type ""."""
    parts = graph.split("/")
    return (parts[0], parts[2]) if len(parts) == 3 else ("", "")


def vocabulary_of(owner: str, heading: str) -> str:
    """The table that names the codes of a categorical column."""
    return table_name(owner, f"categories_{plain_name(heading)}")
