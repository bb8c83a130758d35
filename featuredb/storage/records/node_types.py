"""A node type's record: how many nodes it has, and which were erased."""

from __future__ import annotations

from dataclasses import dataclass

from ..encoding import require
from ..meanings import Provenance
from .tables import MAX_ROWS, TableRecord

_NO_PROVENANCE = Provenance()


@dataclass(frozen=True)
class NodeTypeRecord:
    rank: int
    """Node types are listed in this order, which is the one in which they were given."""
    count: int
    id_kind: str = "rows"
    """"integer" or "text" where it has an id map."""
    is_given: bool = False
    """An import gave its count, and no graph, `x` or id map has one."""
    numbering: int = 0
    """A random number that changes when an import replaces the nodes by others."""
    erased: TableRecord | None = None
    """Their numbers, as ascending int64."""
    survivors: TableRecord | None = None
    survivors_among: int = 0
    """From format 2: of so many first nodes, those that `survivors` does not list were erased too."""
    provenance: Provenance = _NO_PROVENANCE

    def __post_init__(self) -> None:
        require(max(self.count, self.survivors_among) < MAX_ROWS, "a bad node count")
        require(not self.erased or (self.erased.dtype, self.erased.row_shape) == ("int64", ()), "bad erased nodes")

    @property
    def erased_count(self) -> int:
        if self.erased:
            return self.erased.rows
        return self.survivors_among - self.survivors.rows if self.survivors else 0
