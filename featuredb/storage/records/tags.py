"""A tag's record: a copy of the records of one commit's data."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ..ancestry import Commit
from .graphs import GraphRecord
from .node_types import NodeTypeRecord
from .tables import TableRecord


@dataclass(frozen=True)
class TagRecord:
    """The tables and graphs of the commit `version`."""

    version: int
    tables: dict[str, TableRecord]
    graphs: dict[str, GraphRecord]
    created: str = ""
    """In UTC, as ISO 8601."""
    node_types: dict[str, NodeTypeRecord] = dataclasses.field(default_factory=dict)
    commit: Commit | None = None
    """None where an earlier release made it."""
    is_pulled: bool = False
