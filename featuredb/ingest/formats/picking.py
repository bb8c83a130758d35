"""Reads chosen columns of a sheet into scratch space, in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ..base.lazy import BOOL, FLOAT32, FLOAT64, INT64, LazyArray, cast, converted, is_whole, moved
from ..base.texts import Texts
from ..base.work import Work
from ..sources.files import File
from .cells import Cells, IntegersRounded, WordAmongNumbers, ZeroPadded
from .kinds import MISSING
from .sheet import Sheet, Slab
from .text import TextSheet

_FLOAT32_DIGITS = 7
_TEXTS = ("text", "digits", "category", "prose")


@dataclass(frozen=True)
class Pick:
    """Columns to read as one array of (rows, width), or one column to read as `Texts`.

    INT64 wants whole numbers, and a float dtype any. "id" gives INT64, or else "text", or "digits" for numbers with
    leading zeros. "exact" gives int64 where all are written as whole numbers or as dates, and otherwise float64.
    "clock" gives the microseconds since midnight. "given" says which foreign keys are not null; "category" and "prose"
    give `Texts`.
    """

    columns: Sequence[int]
    want: np.dtype | Literal["id", "text", "digits", "exact", "clock", "given", "category", "prose"]
    optional: bool = False  # a missing cell becomes NaN or the empty text
    may_widen: bool = False  # to float64, rather than round integers
    may_fail: bool = False  # nobody asked for it, so a word among its numbers only makes the result None
    is_foreign_key: bool = False  # so a null id is 0
    is_features: bool = False  # so a missing cell gets a note


class _Reading:
    def __init__(self, sheet: Sheet, pick: Pick) -> None:
        self._sheet, self._pick = sheet, pick
        self._texts = (
            Texts(sheet.work, sheet.origin, sheet.where) if isinstance(pick.want, str) and pick.want in _TEXTS else None
        )
        self._numbers = sheet.work.spill()
        self._has_floats = self._has_failed = False

    def add(self, slab: Slab, start: int, count: int) -> None:
        sheet, pick = self._sheet, self._pick
        if self._has_failed:
            return
        runs = [Cells(sheet, values, columns, start) for columns, values in slab(pick.columns)]
        if pick.is_foreign_key:
            runs = [runs[0].with_zeros()]
        if self._texts is not None:
            return self._texts.append(self._as_text(runs[0]))
        try:
            parts = [self._converted(cells).reshape(count, -1) for cells in runs]
        except WordAmongNumbers as error:
            if not pick.may_fail:
                raise
            sheet.work.note(f"{str(error).rpartition('; mend')[0]}: skipped that column, which nobody asked for")
            self._has_failed = True
            return
        for cells, part in zip(runs, parts, strict=True) if pick.is_features else ():
            cells.remark_gaps(part)
        chunk = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        if isinstance(pick.want, np.dtype):
            chunk = cast(LazyArray(sheet.origin, chunk.shape, chunk.dtype, list, sheet.where), start, chunk, pick.want)
        self._numbers.append(chunk)
        self._has_floats |= chunk.dtype != INT64

    def _as_text(self, cells: Cells) -> pa.Array:
        if self._pick.want == "category":
            return cells.categories()
        if self._pick.want == "prose":
            return cells.prose()
        return cells.classes() if self._pick.optional else cells.names()

    def _converted(self, cells: Cells) -> np.ndarray:
        pick = self._pick
        if pick.want == "given":
            return np.asarray(cells.are_given())
        if pick.want in ("id", INT64):
            return cells.ids(refuse_zeros=pick.want == "id")
        if pick.want == "clock":
            return cells.clocks()
        if self._sheet.kinds[cells.columns[0]] == "time":
            if pick.is_features and isinstance(pick.want, np.dtype):
                return cells.dates_as(pick.want, pick.optional, pick.may_widen)
            return cells.times()
        if isinstance(pick.want, np.dtype):
            return cells.rounded(pick.want, pick.optional, pick.may_widen)
        return cells.numbers(pick.optional)

    def result(self) -> LazyArray | Texts | None:
        sheet, pick = self._sheet, self._pick
        if self._texts is not None:
            self._texts.are_numbers = pick.want == "digits"
            return self._texts
        if self._has_failed:
            return None
        dtype = pick.want if isinstance(pick.want, np.dtype) else FLOAT64 if self._has_floats else INT64
        dtype = BOOL if pick.want == "given" else dtype
        rows = replace(self._numbers.rows(sheet.origin, dtype, (len(pick.columns),)), locate=sheet.where)
        has_whole = any(sheet.kinds[column] == "int" for column in pick.columns)
        if pick.want == "exact" and dtype == FLOAT64 and has_whole and not rows.all(lambda c: ~(np.abs(c) >= 2.0**53)):
            title = sheet.title(pick.columns[0])
            sheet.work.note(f"{sheet.origin}: float64 may have rounded the numbers from 2^53 on in {title}")
        return rows


def read_columns(sheet: Sheet, *picks: Pick) -> list[Any]:
    """The file is parsed again if a late row shows that ids are text, or that integers need float64."""

    def has_text_ids(pick: Pick) -> bool:
        if pick.want != "id":
            return False
        is_all_null = all(cell and cell.lower() in MISSING for cell in sheet.sample(pick.columns[0]) or [""])
        is_all_null &= not pick.is_foreign_key
        return sheet.work.text_ids or is_all_null or sheet.kinds[pick.columns[0]] in ("text", "time", "list")

    readings = [_Reading(sheet, replace(pick, want="text") if has_text_ids(pick) else pick) for pick in picks]
    if any(pick.want in ("id", "text", "digits", "category") for pick in picks):
        sheet.work.used |= {"null_words", "text_ids"}
    start = 0
    try:
        for count, slab in sheet.slabs(sorted({column for pick in picks for column in pick.columns})):
            for reading in readings:
                reading.add(slab, start, count)
            start += count
    except ZeroPadded as error:
        padded = [replace(p, want="digits") if p.want == "id" and p.columns[0] in error.args[0] else p for p in picks]
        return read_columns(sheet, *padded)
    except IntegersRounded:
        return read_columns(sheet, *(replace(p, want=FLOAT64, may_widen=False) if p.may_widen else p for p in picks))
    pa.default_memory_pool().release_unused()  # or the parser's memory would add to that of the later stages
    sheet.work.rows_read[sheet] = start
    return [reading.result() for reading in readings]


def read_id_columns(file: File, width: int) -> LazyArray:
    """Of a text file that a layout says has just so many, and no header."""
    return read_columns(TextSheet(file, bare=True).require_width(width), Pick(range(width), INT64))[0]


def read_numbers(sheet: Sheet) -> LazyArray:
    """All columns: int64 where all are whole, else floats."""
    columns = sheet.filled()
    if any(sheet.kinds[column] not in ("int", "time") for column in columns):
        return read_columns(sheet, Pick(columns, sheet.float_dtype(columns) or FLOAT32, optional=True))[0]
    (rows,) = read_columns(sheet, Pick(columns, "exact", optional=True))
    return converted(rows, INT64) if rows.dtype == INT64 or rows.all(is_whole) else narrowed(sheet.work, rows)


def narrowed(work: Work, values: LazyArray, dtype: np.dtype = FLOAT32, are_times: bool = False) -> LazyArray:
    """As those floats. Times, and numbers too large or too small for them, take int64 or float64 instead."""
    is_extreme = not values.all(lambda chunk: ~(np.abs(chunk) > 2**24) & ~vanishing(chunk))
    if is_extreme and (values.dtype == INT64 or values.all(is_whole)):
        return converted(values, INT64)
    if (is_extreme or are_times) and not values.all(lambda chunk: ~moved(chunk, dtype, by=0)):
        return converted(values, FLOAT64)
    return noting_rounding(work, values, dtype)


def vanishing(values: np.ndarray) -> np.ndarray:
    """Those that are too close to zero for float32."""
    return (values != 0) & (np.abs(values) < np.finfo(FLOAT32).tiny)


def noting_rounding(work: Work, values: LazyArray, dtype: np.dtype) -> LazyArray:
    """With a note unless `dtype` keeps every digit that the values were written with."""
    for start, chunk in values.numbered():
        changed = moved(chunk, dtype, by=0)
        inexact = chunk[changed].astype(FLOAT64)
        with np.errstate(all="ignore"):
            digits = inexact * 10.0 ** (_FLOAT32_DIGITS - 1 - np.floor(np.log10(np.abs(inexact))))
        changed[changed] = (np.abs(digits - np.rint(digits)) > 1e-7) | moved(inexact, dtype) | vanishing(inexact)
        if changed.any():
            where = values.where(start + int(np.nonzero(changed)[0][0]))
            work.note(f"{where}: {chunk[changed][0]} and any like it were rounded to {dtype}")
            break
    return converted(values, dtype)
