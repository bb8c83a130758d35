"""Tables with columns. Every format gives Arrow batches, which are read in one way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InvalidInputError
from ..base import limits
from ..base.words import plain_name
from ..base.work import Work
from . import dates
from .kinds import MISSING, Kind, cell_kind

Slab = Callable[[Sequence[int]], list[tuple[Sequence[int], pa.Array]]]
"""Some rows. It gives the cells of the columns that are asked for, in runs of columns, each run row after row."""


def by_column(cells: Any, wanted: Sequence[int]) -> list[tuple[Sequence[int], pa.Array]]:
    """A slab, once it is given an array for each column."""
    return [([column], cells[column]) for column in wanted]


@dataclass
class Declared:
    """What a file says of itself, beside its cells."""

    index_columns: list[int] = field(default_factory=list)  # they say which row it is, and are no features
    vector_columns: Sequence[int] = ()  # that one heading stands for
    export: bytes | None = None  # the description in one of our own Parquet files
    is_undirected: bool = False
    is_bipartite: bool = False


class Sheet(ABC):
    decimal_mark: str | None = "."  # None while either mark may turn up

    def __init__(self, work: Work, origin: str, headings: list[str] | None, kinds: list[Kind]) -> None:
        """For text, `kinds` are as the first lines suggest."""
        if len(kinds) > limits.COLUMNS:
            raise InvalidInputError(f"{origin} has {len(kinds):,} columns; the limit is {limits.COLUMNS:,}")
        self.work, self.origin, self.kinds, self.has_header = work, origin, kinds, headings is not None
        self.headings = headings or [""] * len(kinds)
        self.names = list(map(plain_name, self.headings))
        self.declared = Declared()
        self.is_file = work.address_of(origin) is not None  # so that a schema can name it
        self.widths: dict[int, int] = {}  # of the vectors in a column
        self.earlier_date_format: str | None = None  # that of the store's dates, which settles a doubt
        self.remarks: set[str] = set()  # what has been noted of its cells
        self._spellings: dict[int, list[str]] = {}

    @abstractmethod
    def slabs(self, wanted: Sequence[int]) -> Iterator[tuple[int, Slab]]:
        """Each with its count of rows."""

    @abstractmethod
    def sample(self, column: int) -> list[str]:
        """The first cells, as trimmed text."""

    def where(self, row: int) -> str:
        return f"{self.origin}, row {row}"

    def float_dtype(self, columns: Sequence[int]) -> np.dtype | None:
        """The precision of these columns, if the format gives them one."""
        return None

    def title(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def filled(self) -> list[int]:
        """The columns that are not empty."""
        return [column for column, kind in enumerate(self.kinds) if kind != "empty"]

    def require_width(self, width: int) -> Sheet:
        if len(self.kinds) != width:
            raise InvalidInputError(f"{self.origin} has {len(self.kinds)} columns, where {width} are expected")
        return self

    def row_count(self, up_to: int) -> int:
        count = 0
        for rows, _ in self.slabs([0]):
            if (count := count + rows) >= up_to:
                return up_to
        return count

    def date_spellings(self, column: int) -> list[str]:
        if given := self.work.use("date_format"):
            return [given]
        if column not in self._spellings:
            self._spellings[column] = dates.spellings([c for c in self.sample(column) if cell_kind(c) == "time"])
        found = self._spellings[column]
        return [spelling for spelling in found if spelling == self.earlier_date_format] or found

    def date_spelling(self, column: int) -> str:
        if len(found := self.date_spellings(column)) == 1:
            return found[0]
        example = next((cell for cell in self.sample(column) if cell.lower() not in MISSING), "")
        options = " or ".join(f"`date_format={spelling!r}`" for spelling in found or ["%d/%m/%Y %H:%M"])
        doubt = "could have the day or the month first; pass" if found else "have no known form; give it, as in"
        raise InvalidInputError(
            f"{self.origin}: the dates in {self.title(column)}, such as {example!r}, {doubt} {options}"
        )
