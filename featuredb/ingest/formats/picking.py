"""Reads chosen columns of a sheet into scratch space, in one pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InvalidInputError
from ..base.lazy import BOOL, FLOAT32, FLOAT64, INT64, LazyArray, converted, moved
from ..base.texts import Texts
from ..base.work import Work
from ..sources.files import File
from .cells import Cells, Unfit, WordAmongNumbers
from .kinds import MISSING
from .sheet import Sheet, Slab
from .text import TextSheet

_FLOAT32_DIGITS = 7
_DIGIT_NOISE = 1e-7  # how far from whole those digits may be, from float64's rounding alone


@dataclass(frozen=True, eq=False)
class Pick:
    """Columns to read as one array of (rows, width); or without a dtype, one column to read as `Texts`."""

    columns: Sequence[int]
    parse: Callable[[Cells], Any]
    dtype: np.dtype | None = None  # int64 becomes float64 if `parse` ever gives floats
    finish: Callable[[Any], Any] = lambda values: values
    fallback: Pick | None = None  # takes over if `parse` raises Unfit
    may_fail: bool = False  # nobody asked for it, so a word among its numbers only makes the result None

    def read(self, sheet: Sheet, slab: Slab, start: int, count: int) -> Any:
        """Of the `count` rows from `start` on."""
        columns = iter(self.columns)
        runs = [Cells(sheet, run, [*itertools.islice(columns, len(run) // count)], start) for run in slab(self.columns)]
        if self.dtype is None:
            return self.parse(runs[0])
        parts = [np.asarray(self.parse(cells)).reshape(count, -1) for cells in runs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def read_columns(sheet: Sheet, *picks: Pick) -> list[Any]:
    """The file is parsed again if a late row shows that ids are text, or that integers need float64."""
    work = sheet.work
    start = 0
    sinks: dict[Pick, Any] = {
        pick: Texts(work, sheet.origin, sheet.where) if pick.dtype is None else work.spill() for pick in picks
    }
    for count, slab in sheet.slabs(sorted({column for pick in picks for column in pick.columns})):
        for pick in list(sinks):
            try:
                sinks[pick].append(pick.read(sheet, slab, start, count))
            except Unfit:
                retried = ((pick.fallback or pick) if other is pick else other for other in picks)
                return read_columns(sheet, *retried)
            except WordAmongNumbers as error:
                if not pick.may_fail:
                    raise
                work.note(f"{str(error).rpartition('; mend')[0]}: skipped that column, which nobody asked for")
                del sinks[pick]
        start += count
    pa.default_memory_pool().release_unused()  # or the parser's memory would add to that of the later stages
    work.rows_read[sheet] = start
    for pick, spill in sinks.items():
        if pick.dtype is not None:
            sinks[pick] = replace(spill.rows(sheet.origin, pick.dtype, (len(pick.columns),)), locate=sheet.where)
    return [pick.finish(sinks[pick]) if pick in sinks else None for pick in picks]


def _as_digits(texts: Texts) -> Texts:
    texts.are_numbers = True
    return texts


def pick_ids(sheet: Sheet, column: int, are_text: bool = False, may_be_null: bool = False) -> Pick:
    """As flat int64, or else as text; numbers with leading zeros are text too. An id that `may_be_null` is then 0."""

    def parsing(parse: Callable[[Cells], Any]) -> Callable[[Cells], Any]:
        return (lambda cells: parse(cells.with_zeros())) if may_be_null else parse

    sheet.work.use("null_words")
    names = Pick([column], parsing(Cells.names))
    are_null_words = not may_be_null and all(cell and cell.lower() in MISSING for cell in sheet.sample(column) or [""])
    if sheet.work.use("text_ids") or are_text or are_null_words or sheet.kinds[column] in ("text", "time", "list"):
        return names
    numbers = parsing(partial(Cells.ids, refuse_zeros=True))
    return Pick([column], numbers, INT64, LazyArray.flat, fallback=replace(names, finish=_as_digits))


def pick_given(column: int) -> Pick:
    """Which ids are not null."""
    return Pick([column], Cells.are_given, BOOL, LazyArray.flat)


def pick_exact(sheet: Sheet, columns: Sequence[int], optional: bool = True, finish: Any = None) -> Pick:
    """int64 where all are written as whole numbers or as dates, and otherwise float64. If they are `optional`, a
    missing one is NaN."""

    def noted(rows: LazyArray) -> Any:
        has_whole = any(sheet.kinds[column] == "int" for column in columns)
        if rows.dtype == FLOAT64 and has_whole and rows.first(lambda chunk: np.abs(chunk) >= 2.0**53) is not None:
            title = sheet.title(columns[0])
            sheet.work.note(f"{sheet.origin}: float64 may have rounded the numbers from 2^53 on in {title}")
        return finish(rows) if finish else rows

    return Pick(columns, partial(Cells.numbers, optional=optional), INT64, noted)


def pick_floats(columns: Sequence[int], dtype: np.dtype = FLOAT32, optional: bool = False) -> Pick:
    return Pick(columns, partial(Cells.rounded, dtype=dtype, optional=optional), dtype)


def pick_features(columns: Sequence[int], dtype: np.dtype, optional: bool, may_widen: bool) -> Pick:
    """If they `may_widen`, float64 rather than round integers or dates."""
    wide = pick_features(columns, FLOAT64, optional, False) if may_widen and dtype != FLOAT64 else None
    parse = partial(Cells.features, dtype=dtype, optional=optional, may_widen=wide is not None)
    return Pick(columns, parse, dtype, fallback=wide)


def bare_table(file: File, width: int) -> Sheet:
    """A text file that a layout says has just so many columns, and no header."""
    sheet = TextSheet(file, bare=True)
    if len(sheet.kinds) != width:
        raise InvalidInputError(f"{sheet.origin} has {len(sheet.kinds)} columns, where {width} are expected")
    return sheet


def read_id_columns(file: File, width: int) -> LazyArray:
    return read_columns(bare_table(file, width), Pick(range(width), Cells.ids, INT64))[0]


def read_numbers(sheet: Sheet) -> LazyArray:
    """All columns: int64 where all are whole, else floats."""
    columns = sheet.filled()
    if any(sheet.kinds[column] not in ("int", "time") for column in columns):
        return read_columns(sheet, pick_floats(columns, sheet.float_dtype(columns) or FLOAT32, optional=True))[0]
    (rows,) = read_columns(sheet, pick_exact(sheet, columns))
    return converted(rows, INT64) if rows.are_whole() else narrowed(sheet.work, rows)


def narrowed(work: Work, values: LazyArray, dtype: np.dtype = FLOAT32, are_times: bool = False) -> LazyArray:
    """As those floats. Times, and numbers too large or too small for them, take int64 or float64 instead."""
    is_extreme = not values.all(lambda chunk: ~(np.abs(chunk) > 2**24) & ~vanishing(chunk))
    if is_extreme and values.are_whole():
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
        has_more_digits = np.abs(digits - np.rint(digits)) > _DIGIT_NOISE
        changed[changed] = has_more_digits | moved(inexact, dtype) | vanishing(inexact)
        if changed.any():
            where = values.where(start + int(np.nonzero(changed)[0][0]))
            work.note(f"{where}: {chunk[changed][0]} and any like it were rounded to {dtype}")
            break
    return converted(values, dtype)
