"""Tables with columns. Every format gives Arrow batches, which are read in one way."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ...errors import InvalidInputError
from ..base import limits
from ..base.lazy import FLOAT32, FLOAT64, INT64, LazyArray, Spill, cast, converted, is_whole, moved
from ..base.texts import Texts
from ..base.words import plain_name
from ..base.work import Work
from . import dates
from .cells import Cells, ZeroPadded
from .kinds import MISSING, Kind, cell_kind

Slab = Callable[[Sequence[int]], list[tuple[Sequence[int], pa.Array]]]
"""Some rows. It gives the cells of the columns that are asked for, in runs of columns, each run row after row."""


def by_column(cells: Any, wanted: Sequence[int]) -> list[tuple[Sequence[int], pa.Array]]:
    """A slab, once it is given an array for each column."""
    return [([column], cells[column]) for column in wanted]


@dataclass(frozen=True)
class Pick:
    """Columns to read as one array of (rows, width), or one column to read as `Texts`.

    INT64 wants whole numbers, and a float dtype any. "id" gives INT64 unless the ids are text or have leading zeros.
    "exact" gives int64 where all are written as whole numbers or as dates, and otherwise float64.
    """

    columns: Sequence[int]
    want: np.dtype | Literal["id", "text", "exact"]
    optional: bool = False  # a missing cell becomes NaN or the empty text


@dataclass
class Declared:
    """What a file says of itself, beside its cells."""

    id_column: int | None = None
    is_undirected: bool = False
    is_bipartite: bool = False


@dataclass
class _Reading:
    pick: Pick
    into: Spill | Texts
    dtypes: set[np.dtype] = field(default_factory=set)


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
        self.is_file = os.path.exists(origin)  # so that a schema can name it
        self.widths: dict[int, int] = {}  # of the vectors in a column
        self.earlier_date_format: str | None = None  # that of the store's dates, which settles a doubt
        self.remarks: set[str] = set()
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
        flags = " or ".join(f"--date-format '{spelling}'" for spelling in found or ["%d/%m/%Y %H:%M"])
        doubt = "could have the day or the month first; pass" if found else "have no known form; give it, as in"
        raise InvalidInputError(
            f"{self.origin}: the dates in {self.title(column)}, such as {example!r}, {doubt} {flags}"
        )

    def read(self, *picks: Pick) -> list[Any]:
        """Parse the file into scratch space: once, or again if an id turns out to have leading zeros."""
        with contextlib.suppress(ZeroPadded):
            return self._read([self._settled(pick, has_zeros=False) for pick in picks])
        results = self._read([self._settled(pick, has_zeros=True) for pick in picks])
        for pick, result in zip(picks, results, strict=True):
            if pick.want == "id" and not self._has_text_ids(pick):
                result.are_numbers = True
        return results

    def _has_text_ids(self, pick: Pick) -> bool:
        return self.work.text_ids or self.kinds[pick.columns[0]] in ("text", "time", "list")

    def _settled(self, pick: Pick, has_zeros: bool) -> Pick:
        return replace(pick, want="text") if pick.want == "id" and (has_zeros or self._has_text_ids(pick)) else pick

    def _read(self, picks: list[Pick]) -> list[Any]:
        work, start = self.work, 0
        readings = [
            _Reading(p, Texts(work, self.origin, self.where) if p.want == "text" else Spill(work)) for p in picks
        ]
        for count, slab in self.slabs(sorted({column for pick in picks for column in pick.columns})):
            for reading in readings:
                runs = [Cells(self, values, columns, start) for columns, values in slab(reading.pick.columns)]
                if isinstance(reading.into, Texts):
                    reading.into.append(runs[0].names(reading.pick.optional))
                else:
                    reading.into.append(chunk := self._convert(reading.pick, runs, count))
                    reading.dtypes.add(chunk.dtype)
            start += count
        return [self._result(reading) for reading in readings]

    def _convert(self, pick: Pick, runs: list[Cells], count: int) -> np.ndarray:
        def convert(cells: Cells) -> np.ndarray:
            if pick.want == "id" or pick.want == INT64:
                return cells.ids(refuse_zeros=pick.want == "id")
            if self.kinds[cells.columns[0]] == "time":
                return cells.times()
            return cells.numbers(pick.optional) if pick.want == "exact" else cells.rounded(dtype, pick.optional)

        dtype = FLOAT64 if isinstance(pick.want, str) else pick.want
        parts = [convert(cells).reshape(count, -1) for cells in runs]
        chunk = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        if isinstance(pick.want, str):
            return chunk
        return cast(LazyArray(self.origin, chunk.shape, chunk.dtype, list, self.where), runs[0].start, chunk, dtype)

    def _result(self, reading: _Reading) -> LazyArray | Texts:
        pick, into = reading.pick, reading.into
        if isinstance(into, Texts):
            return into
        dtype = pick.want if isinstance(pick.want, np.dtype) else INT64 if reading.dtypes <= {INT64} else FLOAT64
        rows = replace(into.rows(self.origin, dtype, (len(pick.columns),)), locate=self.where)
        has_whole = any(self.kinds[column] == "int" for column in pick.columns)
        if pick.want == "exact" and dtype == FLOAT64 and has_whole and not rows.all(lambda c: ~(np.abs(c) >= 2.0**53)):
            self.work.note(
                f"{self.origin}: float64 may have rounded the numbers from 2^53 on in {self.title(pick.columns[0])}"
            )
        return rows

    def numbers(self) -> LazyArray:
        """All columns: int64 where all are whole, else floats."""
        columns = [column for column, kind in enumerate(self.kinds) if kind != "empty"]
        if any(self.kinds[column] not in ("int", "time") for column in columns):
            return self.read(Pick(columns, self.float_dtype(columns) or FLOAT32, optional=True))[0]
        (rows,) = self.read(Pick(columns, "exact", optional=True))
        return converted(rows, INT64) if rows.dtype == INT64 or rows.all(is_whole) else narrowed(self.work, rows)


def narrowed(work: Work, values: LazyArray, dtype: np.dtype = FLOAT32, are_times: bool = False) -> LazyArray:
    """As those floats. Times, and numbers from 2^24 on, take int64 or float64 rather than be rounded."""
    is_large = not values.all(lambda chunk: ~(np.abs(chunk) > 2**24))
    if is_large and (values.dtype == INT64 or values.all(is_whole)):
        return converted(values, INT64)
    if (is_large or are_times) and not values.all(lambda chunk: ~moved(chunk, dtype, by=0)):
        return converted(values, FLOAT64)
    return noting_rounding(work, values, dtype)


def noting_rounding(work: Work, values: LazyArray, dtype: np.dtype) -> LazyArray:
    for start, chunk in values.numbered():
        if (changed := moved(chunk, dtype)).any():
            where = values.where(start + int(np.nonzero(changed)[0][0]))
            work.note(f"{where}: {chunk[changed][0]} and any like it were rounded to {dtype}")
            break
    return converted(values, dtype)
