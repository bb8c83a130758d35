"""Tables with columns, from text or Parquet, and how their cells become ids and numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidInputError
from ..base import limits
from ..base.lazy import CHUNK_BYTES, FLOAT32, INT64, LazyArray, Spill, cast, converted
from ..base.work import Work

Kind = Literal["int", "float", "text", "list", "empty"]

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?")
TEXT = np.dtype("S")
FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class Pick:
    """Columns to read as one (rows, width) array: of INT64 ids, of TEXT, or of floats."""

    columns: Sequence[int]
    dtype: np.dtype
    optional: bool = False  # a missing cell becomes NaN or the empty text


class Sheet(ABC):
    work: Work
    origin: str
    names: list[str] | None  # lower case with underscores; None without a header
    kinds: list[Kind]  # for text, as the first lines suggest
    decimal_mark: str | None = "."  # None while either mark may turn up

    @abstractmethod
    def batches(self, types: dict[int, np.dtype]) -> Iterator[dict[int, pa.Array]]:
        """The wanted columns, in the wanted types where that is quick and otherwise as they come."""

    @abstractmethod
    def where(self, row: int) -> str: ...

    def float_dtype(self, columns: Sequence[int]) -> np.dtype:
        return FLOAT32

    def require_width(self, width: int) -> Sheet:
        if len(self.kinds) != width:
            raise InvalidInputError(f"{self.origin} has {len(self.kinds)} columns, where {width} are expected")
        return self

    def row_count(self, up_to: int) -> int:
        count = 0
        for batch in self.batches({0: TEXT}):
            count += len(batch[0])
            if count >= up_to:
                return up_to
        return count

    def read(self, *picks: Pick) -> list[LazyArray]:
        """Parse the file once, into scratch space."""
        spills = [Spill(self.work) for _ in picks]
        start = 0
        for batch in self.batches({column: pick.dtype for pick in picks for column in pick.columns}):
            for pick, spill in zip(picks, spills, strict=True):
                for chunk in self._convert(pick, batch, start):
                    spill.append(chunk)
            start += len(next(iter(batch.values())))
        return [
            replace(spill.rows(self.origin, pick.dtype, (len(pick.columns),)), locate=self.where)
            for pick, spill in zip(picks, spills, strict=True)
        ]

    def numbers(self) -> LazyArray:
        """All columns: int64 where all are whole, else floats."""
        columns = [column for column, kind in enumerate(self.kinds) if kind != "empty"]
        if any(self.kinds[column] != "int" for column in columns):
            return self.read(Pick(columns, self.float_dtype(columns), optional=True))[0]
        (rows,) = self.read(Pick(columns, FLOAT64, optional=True))
        return converted(rows, INT64 if rows.all(is_whole) else FLOAT32)

    def _convert(self, pick: Pick, batch: dict[int, pa.Array], start: int) -> Iterator[np.ndarray]:
        if pick.dtype == TEXT:
            texts = [self._texts(batch[column], column, start, pick.optional) for column in pick.columns]
            step = CHUNK_BYTES // limits.ID_BYTES
            for first in range(0, len(texts[0]), step):
                yield np.stack([_fixed_width(text[first : first + step]) for text in texts], axis=1)
        elif pick.dtype == INT64:
            yield np.stack([self._ids(batch[column], column, start) for column in pick.columns], axis=1)
        else:
            chunk = np.column_stack([self._floats(batch[c], c, start, pick.optional) for c in pick.columns])
            yield cast(LazyArray(self.origin, chunk.shape, chunk.dtype, list, self.where), start, chunk, pick.dtype)

    def _refuse(self, cells: pa.Array, column: int, start: int, row: int, cause: str) -> NoReturn:
        name = f" ({self.names[column]})" if self.names and self.names[column] else ""
        value = cells[row].as_py()
        shown = "nothing" if value in (None, "") else repr(value)[:60]
        raise InvalidInputError(f"{self.where(start + row)}: column {column + 1}{name} holds {shown}, {cause}")

    def _require(self, good: pa.Array, cells: pa.Array, column: int, start: int, cause: str) -> None:
        if (row := pc.index(good.fill_null(False), False).as_py()) >= 0:
            self._refuse(cells, column, start, row, cause)

    def _cast(
        self, values: pa.Array, to: pa.DataType, cells: pa.Array, column: int, start: int, cause: str
    ) -> pa.Array:
        """Arrow does not say which value it could not cast, so find that by halving."""
        try:
            return values.cast(to)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            low, high = 0, len(values)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                values[low:middle].cast(to)
                low = middle
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                high = middle
        self._refuse(cells, column, start, low, cause)

    def _texts(self, cells: pa.Array, column: int, start: int, optional: bool) -> pa.Array:
        texts = pc.utf8_trim_whitespace(self._cast(cells, pa.string(), cells, column, start, "not text")).fill_null("")
        short = pc.less_equal(pc.binary_length(texts), limits.ID_BYTES)
        self._require(short, cells, column, start, f"which is over the limit of {limits.ID_BYTES:,} bytes")
        if optional:
            return pc.if_else(_is_missing(texts), "", texts)
        self._require(pc.not_equal(texts, ""), cells, column, start, "where an id is expected")
        return texts

    def _ids(self, cells: pa.Array, column: int, start: int) -> np.ndarray:
        cause = "not a whole number of up to 64 bits; if the ids are names, pass --text-ids"
        if cells.null_count:
            self._require(cells.is_valid(), cells, column, start, "where an id is expected")
        ids = cells
        if pa.types.is_string(cells.type):
            ids = pc.utf8_trim_whitespace(cells)
            self._require(pc.not_equal(ids, ""), cells, column, start, "where an id is expected")
            # Three zeros after a comma, or after a point where commas are decimal, may mark thousands.
            zeros = r"[.,](0{0,2}|0{4,})" if self.decimal_mark == "," else r"(\.0*|,0{1,2})"
            ids = pc.replace_substring_regex(ids, rf"^\+?(-?\d+){zeros}$", r"\1")
            if pc.any(pc.match_substring_regex(ids, r"^[-+\d.,]+[eE][-+]?\d+$")).as_py():
                ids = pa.array(self._floats(cells, column, start, optional=False))
                # A spreadsheet shortens long ids to 1.23457E+11, and the digits that it drops are gone.
                digits = pc.utf8_length(pc.replace_substring_regex(cells, r"[eE].*|\D", "")).to_numpy()
                complete = np.abs(ids.to_numpy()) < np.maximum(10.0 ** np.minimum(digits, 20), 1e6)
                self._require(pa.array(complete), cells, column, start, "an id that has lost digits")
        if pa.types.is_floating(ids.type):
            exact = np.abs(ids.to_numpy()) < 2.0 ** (np.finfo(ids.to_numpy().dtype).nmant + 1)
            self._require(pa.array(exact), cells, column, start, "which a float cannot hold exactly")
        return self._cast(ids, pa.int64(), cells, column, start, cause).to_numpy()

    def _floats(self, cells: pa.Array, column: int, start: int, optional: bool) -> np.ndarray:
        values = cells
        if pa.types.is_string(cells.type):
            values = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
            values = pc.if_else(pc.and_(_is_missing(values), pc.not_equal(values, "nan")), None, values)
            for mark in ".,":
                if self.decimal_mark is None and pc.any(pc.match_substring(values, mark)).as_py():
                    self.decimal_mark = mark
            if self.decimal_mark == ",":
                plain = pc.invert(pc.match_substring(values, ".")).fill_null(True)
                self._require(plain, cells, column, start, "but other numbers in this file have decimal commas")
                values = pc.replace_substring(values, ",", ".")
            values = pc.if_else(pc.equal(values, "true"), "1", pc.if_else(pc.equal(values, "false"), "0", values))
        if values.null_count and not optional:
            self._require(values.is_valid(), cells, column, start, "where a number is expected; write 0 or nan")
        if not pa.types.is_floating(values.type):
            values = self._cast(values, pa.float64(), cells, column, start, "which is not a number")
        return values.to_numpy(zero_copy_only=False)


def is_whole(values: np.ndarray) -> np.ndarray:
    return (values == np.floor(values)) & (np.abs(values.astype(np.float64)) <= 2.0**53)


def _is_missing(texts: pa.Array) -> pa.Array:
    return pc.is_in(pc.utf8_lower(texts), pa.array(MISSING))


def _fixed_width(texts: pa.Array) -> np.ndarray:
    """Arrow strings as NumPy byte strings, without a Python object for each."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts) + 1]
    lengths = np.diff(bounds)
    width = max(1, int(lengths.max()))
    padded = np.zeros((len(texts), width), np.uint8)
    padded[np.arange(width) < lengths[:, None]] = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]
    return padded.view(f"S{width}")[:, 0]
