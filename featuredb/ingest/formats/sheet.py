"""Tables with columns. Every format gives Arrow batches, which are read in one way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InvalidInputError
from ..base import limits, words
from ..base.lazy import FLOAT32
from ..base.work import Work
from . import dates
from .headings import Headings
from .kinds import MISSING, Kind, cell_kind

Slab = Callable[[Sequence[int]], list[pa.Array]]
"""Some rows. It gives the cells of the columns that are asked for, in runs of columns, each run row after row."""


def by_column(cells: Any, wanted: Sequence[int]) -> list[pa.Array]:
    """A slab, once it is given an array for each column."""
    return [cells[column] for column in wanted]


@dataclass
class Declared:
    """What a file says of itself, beside its cells."""

    index_columns: list[int] = field(default_factory=list)  # they say which row it is, and are no features
    vector_columns: Sequence[int] = ()  # that one heading stands for
    export: bytes | None = None  # the description in one of our own Parquet files
    is_undirected: bool = False
    is_bipartite: bool = False
    is_benchmark: bool = False  # in train, valid and test files, as knowledge graphs are published


class Sheet(Headings, ABC):
    decimal_mark: str | None = "."  # None while either mark may turn up

    def __init__(self, work: Work, origin: str, headings: list[str] | None, kinds: list[Kind]) -> None:
        """For text, `kinds` are as the first lines suggest."""
        if len(kinds) > limits.COLUMNS:
            raise InvalidInputError(f"{origin} has {len(kinds):,} columns; the limit is {limits.COLUMNS:,}")
        super().__init__(origin, headings or [""] * len(kinds))
        self.work = work
        self.kinds = kinds
        self.has_header = headings is not None
        self.declared = Declared()
        self.address = work.address_of(origin)  # by which a schema can name it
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

    def filled(self) -> list[int]:
        """The columns that are not empty."""
        return [column for column, kind in enumerate(self.kinds) if kind != "empty"]

    def indexes(self) -> list[int]:
        """The columns that only say which row it is. pandas and R save theirs without a heading."""
        filled = self.filled()
        ends = {filled[0], filled[-1]} if self.has_header and len(filled) > 1 else ()
        saved = [c for c in filled if words.INDEX.fullmatch(self.names[c]) or (c in ends and not self.names[c])]
        return sorted({*self.declared.index_columns, *saved})

    def has_own_precision(self) -> bool:
        """Whether its format says that a column holds other floats than float32."""
        return any((self.float_dtype([column]) or FLOAT32) != FLOAT32 for column in range(len(self.kinds)))

    def row_count(self, up_to: int) -> int:
        count = 0
        for rows, _ in self.slabs([0]):
            count += rows
            if count >= up_to:
                return up_to
        return count

    def date_spellings(self, column: int) -> list[str]:
        given = self.work.use("date_format")
        if given:
            return [given]
        if column not in self._spellings:
            self._spellings[column] = dates.spellings([c for c in self.sample(column) if cell_kind(c) == "time"])
        found = self._spellings[column]
        return [spelling for spelling in found if spelling == self.earlier_date_format] or found

    def date_spelling(self, column: int) -> str:
        found = self.date_spellings(column)
        if len(found) == 1:
            return found[0]
        example = next((cell for cell in self.sample(column) if cell.lower() not in MISSING), "")
        options = " or ".join(f"`date_format={spelling!r}`" for spelling in found or ["%d/%m/%Y %H:%M"])
        doubt = "could have the day or the month first; pass" if found else "have no known form; give it, as in"
        raise InvalidInputError(
            f"{self.origin}: the dates in {self.title(column)}, such as {example!r}, {doubt} {options}"
        )
