"""How a table's cells become ids, numbers and times. A cell that cannot is refused by its line and column."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidInputError
from ..base import limits
from ..base.lazy import is_float, moved
from ..base.texts import laid_out
from . import dates
from .kinds import MISSING
from .lines import BREAK

if TYPE_CHECKING:
    from .sheet import Sheet

_FAILED = (pa.ArrowInvalid, pa.ArrowNotImplementedError)


class ZeroPadded(Exception):
    """An id would lose its leading zeros as a number."""


@dataclass(frozen=True)
class Cells:
    """Some columns of the rows from `start` on, row after row. A vector is `repeat` cells of one column."""

    sheet: Sheet
    values: pa.Array
    columns: Sequence[int]
    start: int
    repeat: int = 1

    def _describe(self, index: int) -> str:
        row, at = divmod(index // self.repeat, len(self.columns))
        column = self.columns[at]
        name = f" ({self.sheet.names[column]})" if self.sheet.names[column] else ""
        value = self.values[index : index + 1]
        value = (value.cast(pa.string()) if pa.types.is_temporal(value.type) else value)[0].as_py()
        shown = "nothing" if value in (None, "") else repr(value)
        shown = shown if len(shown) <= 60 else f"{shown[:57]}..."
        return f"{self.sheet.where(self.start + row)}: column {column + 1}{name} holds {shown}"

    def refuse(self, index: int, cause: str) -> NoReturn:
        raise InvalidInputError(f"{self._describe(index)}, {cause}")

    def _require(self, good: pa.Array, cause: str) -> None:
        if (index := pc.index(good.fill_null(False), False).as_py()) >= 0:
            self.refuse(index, cause)

    def _changed(self, values: pa.Array, change: Callable[[pa.Array], pa.Array], cause: str) -> pa.Array:
        """Arrow does not say which value it could not convert, so find that by halving."""
        with contextlib.suppress(*_FAILED):
            return change(values)
        low, high = 0, len(values)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                change(values[low:middle])
                low = middle
            except _FAILED:
                high = middle
        self.refuse(low, cause)

    def _plainly(self, to: pa.DataType) -> pa.Array | None:
        """The cells as they are, if they need no cleaning. A cast that fails is slow, so a few go first."""
        with contextlib.suppress(*_FAILED):
            self.values[:16].cast(to)
            return self.values.cast(to)
        return None

    @property
    def _is_text(self) -> bool:
        return pa.types.is_string(self.values.type)

    def _trimmed(self) -> pa.Array:
        return pc.utf8_trim_whitespace(self._changed(self.values, lambda v: v.cast(pa.string()), "not text"))

    def _given(self, but: str) -> pa.Array:
        """Trimmed, with null for the words that mean no value."""
        texts = self._trimmed()
        missing = pa.array([word for word in MISSING if word != but])
        return pc.if_else(pc.is_in(pc.utf8_lower(texts), missing), None, texts)

    def names(self, optional: bool) -> pa.Array:
        """Ids, or where `optional` the names of classes, with the empty text for none."""
        texts = (self._given(but="none") if optional else self._trimmed()).fill_null("")
        bounds, data = laid_out(texts)
        lengths = np.diff(bounds)
        if lengths.max() > limits.ID_BYTES:
            self.refuse(int(lengths.argmax()), f"which is over the limit of {limits.ID_BYTES:,} bytes")
        if data.min(initial=255) <= ord(BREAK):
            self._require(
                pc.invert(pc.match_substring_regex(texts, rf"[{BREAK}\x00]")), "which spans lines or has a NUL"
            )
        if lengths.min() == 0 and not optional:
            self.refuse(int(lengths.argmin()), "where an id or a name is expected")
        if lengths.min() == 0:
            self._remark(
                (lengths == 0) & np.asarray(pc.not_equal(self._trimmed(), "").fill_null(False)), "read as none"
            )
        return texts

    def _remark(self, changed: np.ndarray, fate: str) -> None:
        """One example for each table."""
        if fate not in self.sheet.remarks and changed.any():
            self.sheet.remarks.add(fate)
            self.sheet.work.note(f"{self._describe(int(changed.argmax()))}: it and any like it were {fate}")

    def ids(self, refuse_zeros: bool = False) -> np.ndarray:
        ids = self.values
        if ids.null_count:
            self._require(ids.is_valid(), "where an id is expected")
        if self._is_text:
            if (plain := self._plainly(pa.int64())) is not None:
                bounds, data = laid_out(ids)
                if refuse_zeros and ((data[bounds[:-1]] == ord("0")) & (np.diff(bounds) > 1)).any():
                    raise ZeroPadded
                return plain.to_numpy()
            ids = self._trimmed()
            self._require(pc.not_equal(ids, ""), "where an id is expected")
            if refuse_zeros and pc.any(pc.match_substring_regex(ids, r"^0\d+$")).as_py():
                raise ZeroPadded
            # Three zeros after a comma, or after a point where commas are decimal, may mark thousands.
            zeros = r"[.,](0{0,2}|0{4,})" if self.sheet.decimal_mark == "," else r"(\.0*|,0{1,2})"
            ids = pc.replace_substring_regex(ids, rf"^\+?(-?\d+){zeros}$", r"\1")
            if pc.any(pc.match_substring_regex(ids, r"^[-+\d.,]+[eE][-+]?\d+$")).as_py():
                ids = pa.array(self.floats(optional=False))
                # A spreadsheet shortens long ids to 1.23457E+11, and the digits that it drops are gone.
                digits = pc.utf8_length(pc.replace_substring_regex(self.values, r"[eE].*|\D", "")).to_numpy()
                complete = np.abs(ids.to_numpy()) < np.maximum(10.0 ** np.minimum(digits, 20), 1e6)
                self._require(pa.array(complete), "an id that has lost digits")
        if pa.types.is_floating(ids.type):
            exact = np.abs(ids.to_numpy()) < 2.0 ** (np.finfo(ids.to_numpy().dtype).nmant + 1)
            self._require(pa.array(exact), "which a float cannot hold exactly")
        cause = "not a whole number of up to 64 bits; if the ids are names, pass --text-ids"
        return self._changed(ids, lambda v: v.cast(pa.int64()), cause).to_numpy()

    def numbers(self, optional: bool) -> np.ndarray:
        """int64 where these cells are all written as whole numbers, so that none is rounded; otherwise floats."""
        if self.sheet.kinds[self.columns[0]] == "list" and self.repeat == 1:
            return self._vectors()
        may_be_whole = self._is_text or pa.types.is_integer(self.values.type)
        if may_be_whole and not self.values.null_count and self.sheet.kinds[self.columns[0]] == "int":
            whole = self._plainly(pa.int64())
            with contextlib.suppress(*_FAILED):
                return (self._trimmed().cast(pa.int64()) if whole is None else whole).to_numpy()
        return self.floats(optional)

    def floats(self, optional: bool) -> np.ndarray:
        values, sheet = self.values, self.sheet
        if self._is_text:
            for mark in ".,":
                if sheet.decimal_mark is None and (laid_out(values)[1] == ord(mark)).any():
                    sheet.decimal_mark = mark
            has_commas = sheet.decimal_mark == "," and self.repeat == 1
            if has_commas or (values := self._plainly(pa.float64())) is None:
                values = pc.utf8_lower(self._given(but="nan"))
                if has_commas:
                    plain = pc.invert(pc.match_substring(values, ".")).fill_null(True)
                    self._require(plain, "but other numbers in this file have decimal commas")
                    values = pc.replace_substring(values, ",", ".")
                values = pc.if_else(pc.equal(values, "true"), "1", pc.if_else(pc.equal(values, "false"), "0", values))
        if values.null_count and not optional:
            self._require(values.is_valid(), "where a number is expected; write 0 or nan")
        if pa.types.is_floating(values.type):
            return values.to_numpy(zero_copy_only=False)
        floats = self._changed(values, lambda v: v.cast(pa.float64(), safe=False), "which is not a number")
        return floats.to_numpy(zero_copy_only=False)

    def rounded(self, dtype: np.dtype, optional: bool) -> np.ndarray:
        """As floats of that dtype, with a note if that changes them by more than text to float32 always does."""
        values = self.numbers(optional)
        if values.dtype != dtype and is_float(dtype):
            per_cell = values.reshape(len(self.values), -1)
            changed = moved(per_cell, dtype) if self._is_text else moved(per_cell, dtype, by=0)
            self._remark(np.asarray(changed.any(axis=1)), f"rounded to {dtype}")
        return values

    def _vectors(self) -> np.ndarray:
        vectors = self.values
        if self._is_text:
            bare = pc.utf8_trim(self._trimmed(), f"[](){{}}, \t\n{BREAK}")
            vectors = pc.utf8_split_whitespace(pc.replace_substring(pc.replace_substring(bare, ",", " "), ";", " "))
        lengths = pc.list_value_length(vectors)
        width = self.sheet.widths.setdefault(self.columns[0], lengths[0].as_py() or 0)
        self._require(pc.equal(lengths, width), f"but the first row has {width} values")
        values = Cells(self.sheet, vectors.flatten(), self.columns, self.start, max(1, width))
        return values.floats(optional=False).reshape(len(vectors), width)

    def times(self) -> np.ndarray:
        """Microseconds since 1970."""
        if self._is_text:
            texts, spelling = self._given(but="\0"), self.sheet.date_spelling(self.columns[0])
            cause = f"which is not a date in the form {spelling}; --date-format names another"
            times = self._changed(texts, lambda v: dates.parse(v, spelling), cause)
            finer = np.asarray(pc.match_substring_regex(texts, r"\.\d{6}0*[1-9]").fill_null(False))
        elif not pa.types.is_temporal(self.values.type) and not pa.types.is_null(self.values.type):
            self.refuse(0, "a plain number, but other parts of this table have dates there")
        else:
            in_ns = getattr(self.values.type, "unit", None) == "ns"
            unit = pa.timestamp("us", getattr(self.values.type, "tz", None))
            times = self._changed(self.values, lambda v: v.cast(unit, safe=not in_ns), "too far off").cast(pa.int64())
            finer = np.asarray(self.values.cast(pa.int64()).fill_null(0)) % 1000 != 0 if in_ns else np.zeros(1, bool)
        if times.null_count:
            self._require(times.is_valid(), "where a time is expected; fill it in, or skip the column")
        self._remark(finer, "cut to microseconds")
        return times.to_numpy()
