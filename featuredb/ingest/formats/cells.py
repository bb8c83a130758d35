"""How a table's cells become ids, numbers and times. A cell that cannot is refused by its line and column."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidInputError
from ..base import limits
from ..base.lazy import cast, is_whole, moved
from ..base.options import saying
from ..base.texts import laid_out
from . import dates
from .kinds import MISSING, SQL_NULL, THOUSANDS, WRAPPER, Kind
from .lines import BREAK, ENCODING_CURE, STRAY
from .sheet import Sheet

_FAILED = (pa.ArrowInvalid, pa.ArrowNotImplementedError)
_NULL_WORDS = ("NULL", "null", "NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "None")  # as programs write them
_NO_NUMBER = "which is not a number; mend it, or pass SKIP"
_STRAY_BYTE = f"with a byte that is not text; {ENCODING_CURE}"
_NULL_DOUBT = "which may mean no value; if it is a name, pass `null_words=False`"
_SHOWN_CHARS = 60  # of a cell, in a message
_TRIAL_CELLS = 16
_KEPT_DIGITS = 6  # spreadsheets and %g cut long numbers to so many


class Unfit(Exception):
    """The cells would change if they were read so: ids would lose leading zeros, or distinct integers become equal."""


class WordAmongNumbers(InvalidInputError):
    """Its message starts with where the cell is, and what it holds."""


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
        shown = shown.replace(repr(STRAY)[1:-1], "?")
        shown = shown if len(shown) <= _SHOWN_CHARS else f"{shown[: _SHOWN_CHARS - 3]}..."
        return f"{self.sheet.where(self.start + row)}: column {column + 1}{name} holds {shown}"

    def refuse(self, index: int, cause: str) -> NoReturn:
        """In `cause`, SKIP stands for the option that leaves the column out."""
        column = self.columns[index // self.repeat % len(self.columns)]
        skip = saying(skip=self.sheet.headings[column] or str(column + 1))
        is_word = cause == _NO_NUMBER and any(map(str.isalpha, str(self.values[index])))
        error = WordAmongNumbers if is_word else InvalidInputError
        raise error(f"{self._describe(index)}, {cause.replace('SKIP', skip)}")

    def _require(self, good: pa.Array, cause: str) -> None:
        index = pc.index(good.fill_null(False), False).as_py()
        if index >= 0:
            self.refuse(index, cause)

    def _forbid(self, bad: pa.Array, cause: str) -> None:
        self._require(pc.invert(bad.fill_null(False)), cause)

    def _changed(self, values: pa.Array, change: Callable[[pa.Array], pa.Array], cause: str) -> pa.Array:
        """Arrow does not say which value it could not convert, so find that by halving."""
        with contextlib.suppress(*_FAILED):
            return change(values)
        low = 0
        high = len(values)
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
            self.values[:_TRIAL_CELLS].cast(to)
            return self.values.cast(to)
        return None

    @property
    def _is_text(self) -> bool:
        return pa.types.is_string(self.values.type)

    @property
    def _kind(self) -> Kind:
        return self.sheet.kinds[self.columns[0]]

    def _texts(self) -> pa.Array:
        return self._changed(self.values, lambda v: v.cast(pa.string()), "not text").fill_null("")

    def _trimmed(self) -> pa.Array:
        return pc.utf8_trim_whitespace(self._texts())

    def _given(self, but: str | None = None) -> pa.Array:
        """Trimmed, with null for the words that mean no value, `but` for that one."""
        texts = self._trimmed()
        missing = pa.array([word for word in MISSING if word != but])
        return pc.if_else(pc.is_in(pc.utf8_lower(texts), missing), None, texts)

    def _checked(self, texts: pa.Array) -> pa.Array:
        bounds, data = laid_out(texts)
        lengths = np.diff(bounds)
        if lengths.max() > limits.ID_BYTES:
            self.refuse(int(lengths.argmax()), f"which is over the limit of {limits.ID_BYTES:,} bytes")
        if data.min(initial=255) <= ord(BREAK):
            self._forbid(pc.match_substring_regex(texts, rf"[{BREAK}\n\x00]"), "which spans lines or has a NUL")
        if data.max(initial=0) >= STRAY.encode()[0]:
            self._forbid(pc.match_substring(texts, STRAY), _STRAY_BYTE)
        return texts

    def names(self) -> pa.Array:
        """Of nodes or relations, which no row may lack."""
        texts = self._checked(self._trimmed())
        if pc.min(pc.binary_length(texts)).as_py() <= max(map(len, _NULL_WORDS)):
            self._forbid(self._are_null(texts, _NULL_DOUBT), "where an id or a name is expected")
        return texts

    def _are_null(self, texts: pa.Array, doubt: str) -> pa.Array:
        """Among names, where only the user knows what a word such as NA is."""
        null_words = self.sheet.work.null_words
        are_null = pc.is_in(texts, pa.array(["", SQL_NULL, *(_NULL_WORDS if null_words is not False else ())]))
        if null_words is None and pc.any(are_null).as_py():
            self._forbid(pc.is_in(texts, pa.array(_NULL_WORDS)), doubt)
        return are_null

    def classes(self) -> pa.Array:
        """Names, with the empty text for none. `none` is a usual class, and among codes such as EU, so is NA."""
        null_words = self.sheet.work.use("null_words")
        texts = self._trimmed()
        if null_words is False:
            return self._checked(pc.if_else(pc.equal(texts, SQL_NULL), "", texts))
        names = self._given(but=None if null_words else "none").fill_null("")
        if null_words is None and pc.any(pc.match_substring_regex(pc.unique(names), "^[A-Z]{2}$")).as_py():
            self._forbid(pc.equal(texts, "NA"), f"{_NULL_DOUBT}, or else `null_words=True`")
        self._remark(np.asarray(pc.not_equal(names, texts)), "read as none")
        return self._checked(names)

    def categories(self) -> pa.Array:
        """As `classes`, but 1.0 is 1 and True is true, as in another file of the same table."""
        names = self.classes()
        if self._kind not in ("int", "float"):
            return names
        return pc.replace_substring_regex(pc.utf8_lower(names), r"^(-?\d+)\.0+$", r"\1")

    def prose(self) -> pa.Array:
        """With the empty text for none."""
        texts = self._texts()
        self._forbid(pc.match_substring(texts, STRAY), _STRAY_BYTE)
        return pc.if_else(pc.equal(texts, SQL_NULL), "", pc.replace_substring(texts, BREAK, "\n"))

    def are_given(self) -> pa.Array:
        """Which of these foreign keys are not null."""
        if not self._is_text:
            return pc.invert(pc.is_null(self.values, nan_is_null=True))
        if self._kind != "text":
            return self._given().is_valid()
        return pc.invert(self._are_null(self._trimmed(), f"{_NULL_DOUBT}, or else `null_words=True`"))

    def with_zeros(self) -> Cells:
        """These foreign keys, with 0 in place of each null."""
        is_number = pa.types.is_integer(self.values.type) or pa.types.is_floating(self.values.type)
        values = self.values if is_number else self._trimmed()
        return replace(self, values=pc.if_else(self.are_given(), values, pa.scalar(0).cast(values.type)))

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
            plain = self._plainly(pa.int64())
            if plain is not None:
                bounds, data = laid_out(ids)
                if refuse_zeros and ((data[bounds[:-1]] == ord("0")) & (np.diff(bounds) > 1)).any():
                    raise Unfit
                return plain.to_numpy()
            ids = self._cleaned_ids(refuse_zeros)
        if pa.types.is_floating(ids.type):
            exact = np.abs(ids.to_numpy()) < 2.0 ** (np.finfo(ids.to_numpy().dtype).nmant + 1)
            self._require(pa.array(exact), "which a float cannot hold exactly")
        cause = "not a whole number of up to 64 bits; if the ids are names, pass `text_ids=True`"
        return self._changed(ids, lambda v: v.cast(pa.int64()), cause).to_numpy()

    def _cleaned_ids(self, refuse_zeros: bool) -> pa.Array:
        """Text such as +7, 7.0 or 7e3, as digits or floats."""
        ids = self._given()
        self._require(ids.is_valid(), "where an id is expected")
        if refuse_zeros and pc.any(pc.match_substring_regex(ids, r"^0\d+$")).as_py():
            raise Unfit
        # Three zeros after a comma, or after a point where commas are decimal, may mark thousands.
        zeros = r"[.,](0{0,2}|0{4,})" if self.sheet.decimal_mark == "," else r"(\.0*|,0{1,2})"
        ids = pc.replace_substring_regex(ids, rf"^\+?(-?\d+){zeros}$", r"\1")
        if not pc.any(pc.match_substring_regex(ids, r"^[-+\d.,]+[eE][-+]?\d+$")).as_py():
            return ids
        ids = pa.array(self.floats(optional=False))
        # 1.23457E+11 has been cut. R writes 1e+06 only where that is exact.
        digits = pc.utf8_length(pc.replace_substring_regex(self.values, r"[eE].*|\D", "")).to_numpy()
        is_from_r = np.asarray(pc.match_substring(self.values, "e+")) & (digits < _KEPT_DIGITS)
        complete = np.abs(ids.to_numpy()) < np.maximum(10.0 ** np.minimum(digits, 20), 10.0**_KEPT_DIGITS)
        self._require(pa.array(complete | is_from_r), "an id that has lost digits")
        return ids

    def numbers(self, optional: bool) -> np.ndarray:
        """int64 where these cells are all dates or written as whole numbers, so that none is rounded; else floats."""
        if self._kind == "time":
            return self._times(optional=False)
        if self._kind == "list":
            return self._vectors()
        may_be_whole = self._is_text or pa.types.is_integer(self.values.type)
        if may_be_whole and not self.values.null_count and self._kind == "int":
            whole = self._plainly(pa.int64())
            with contextlib.suppress(*_FAILED):
                if whole is None:
                    whole = pc.replace_substring_regex(self._trimmed(), r"\.0{0,2}$|\.0{4,}$", "").cast(pa.int64())
                return whole.to_numpy()
        return self.floats(optional)

    def floats(self, optional: bool) -> np.ndarray:
        values = self._cleaned_numbers() if self._is_text else self.values
        if values.null_count and not optional:
            self._require(values.is_valid(), "where a number is expected; write 0 or nan, or pass SKIP")
        if not pa.types.is_floating(values.type):
            values = self._changed(values, lambda v: v.cast(pa.float64(), safe=False), _NO_NUMBER)
        return values.to_numpy(zero_copy_only=False)

    def _cleaned_numbers(self) -> pa.Array:
        """Of text: float64, or else text that has points for decimal commas, and digits for true and false."""
        self.sheet.decimal_mark = self.sheet.decimal_mark or self._decimal_mark()
        has_commas = self.sheet.decimal_mark == "," and self.repeat == 1
        plain = None if has_commas else self._plainly(pa.float64())
        if plain is not None:
            return plain
        texts = pc.utf8_lower(self._given(but="nan"))
        if has_commas:
            self._forbid(pc.match_substring(texts, "."), "but other numbers in this file have decimal commas")
            texts = pc.replace_substring(texts, ",", ".")
        return pc.if_else(pc.equal(texts, "true"), "1", pc.if_else(pc.equal(texts, "false"), "0", texts))

    def _decimal_mark(self) -> str | None:
        data = laid_out(self.values)[1]
        if (data == ord(".")).any():
            return "."
        if not (data == ord(",")).any():
            return None
        is_grouped = pc.match_substring_regex(self._trimmed(), f"^{THOUSANDS.pattern}$")
        if pc.all(pc.equal(is_grouped, pc.match_substring(self.values, ","))).as_py():
            self._forbid(is_grouped, "whose comma could mark thousands or decimals; save the numbers without it")
        return ","

    def rounded(self, dtype: np.dtype, optional: bool, may_widen: bool = False) -> np.ndarray:
        """As floats of that dtype, with a note if that changes them by more than text to float32 always does. If they
        `may_widen`, it raises Unfit rather than round dates or integers."""
        if may_widen and self._kind == "time":
            raise Unfit
        values = self._times(optional) if self._kind == "time" else self.numbers(optional)
        per_cell = values.reshape(len(self.values), -1)
        if values.dtype != dtype:
            changed = moved(per_cell, dtype) if self._is_text else moved(per_cell, dtype, by=0)
            if may_widen and changed.any():
                is_integer = np.resize([self.sheet.kinds[column] == "int" for column in self.columns], len(changed))
                if (changed & is_whole(per_cell))[is_integer].any():
                    raise Unfit
            self._remark(np.asarray(changed.any(axis=1)), f"rounded to {dtype}")
        return cast(per_cell, dtype, lambda cell: self.sheet.where(self.start + cell // len(self.columns)))

    def features(self, dtype: np.dtype, optional: bool, may_widen: bool) -> np.ndarray:
        """As `rounded`, with a note of any gap."""
        values = self.rounded(dtype, optional, may_widen)
        self._remark(np.asarray(np.isnan(values).any(axis=1)), "stored as NaN")
        return values

    def mask(self) -> np.ndarray:
        values = self.floats(optional=True)
        self._require(pa.array(np.isin(values, (0, 1)) | np.isnan(values)), "which is not a mask's 0 or 1")
        return values == 1

    def _vectors(self) -> np.ndarray:
        vectors = self.values
        if self._is_text:
            self._forbid(pc.match_substring(vectors, "..."), "a vector that was shortened when it was saved")
            bare = pc.replace_substring(vectors, ",", " ")
            if pc.any(pc.match_substring_regex(bare, "[;)]")).as_py():
                bare = pc.replace_substring_regex(bare, f"{WRAPPER}|[;)]", " ")
            vectors = pc.utf8_split_whitespace(pc.utf8_trim(bare, f"[]({{}} \t\r\n{BREAK}"))
        lengths = pc.list_value_length(vectors)
        width = self.sheet.widths.setdefault(self.columns[0], lengths[0].as_py() or 0)
        self._require(pc.equal(lengths, width), f"but the first row has {width} values")
        values = Cells(self.sheet, vectors.flatten(), self.columns, self.start, max(1, width))
        return values.floats(optional=False).reshape(len(vectors), width)

    def _times(self, optional: bool) -> np.ndarray:
        """Microseconds since 1970. Gaps make them floats."""
        if self._is_text:
            texts = self._given()
            spelling = self.sheet.date_spelling(self.columns[0])
            cause = f"which is not a date in the form {spelling}; `date_format=` names another"
            if "%Z" in spelling:
                cause += ". Of zones, only UTC has a name; write the others as in +02:00, for %z"
            times = self._changed(texts, lambda v: dates.parse(v, spelling), cause)
            finer = np.asarray(pc.match_substring_regex(texts, r"\.\d{6}0*[1-9]").fill_null(False))
        elif not pa.types.is_temporal(self.values.type) and not pa.types.is_null(self.values.type):
            self.refuse(0, "a plain number, but other parts of this table have dates there")
        else:
            in_ns = getattr(self.values.type, "unit", None) == "ns"
            unit = pa.timestamp("us", getattr(self.values.type, "tz", None))
            times = self._changed(self.values, lambda v: v.cast(unit, safe=not in_ns), "too far off").cast(pa.int64())
            finer = np.asarray(self.values.cast(pa.int64()).fill_null(0)) % 1000 != 0 if in_ns else np.zeros(1, bool)
        if times.null_count and not optional:
            self._require(times.is_valid(), "where a time is expected; fill it in, or pass SKIP")
        self._remark(finer, "cut to microseconds")
        return times.to_numpy(zero_copy_only=False)

    def instants(self) -> np.ndarray:
        """The microseconds of dates since 1970, or of times of day since midnight."""
        if self._kind == "time":
            return self._times(optional=False)
        texts = pc.replace_substring_regex(self._given(), r"^(\d:)", r"0\1")
        self._require(texts.is_valid(), "where a time of day is expected; fill it in, or pass SKIP")
        spelling = "%Y-%m-%d" if pc.any(pc.ends_with(texts, "M", ignore_case=True)).as_py() else dates.ISO
        texts = pc.binary_join_element_wise("1970-01-01", texts, " ")
        return self._changed(texts, lambda v: dates.parse(v, spelling), "which is not a time of day").to_numpy()
