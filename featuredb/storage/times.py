"""Dates and spans of time, however they are spelled, as numbers in a column's unit."""

from __future__ import annotations

import datetime
import math
import numbers
import re
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import as_array
from ..errors import InvalidInputError
from .meanings import NANOSECONDS
from .records import TableRecord
from .values import as_times

_HIGHEST = np.iinfo(np.int64).max
_FINER_THAN_NANOSECONDS = ("ps", "fs", "as")
_ISO_DATE = re.compile(r"\d{4}-\d\d")


def now_as_text() -> str:
    """In UTC, as ISO 8601."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def is_dated(dtype: np.dtype) -> bool:
    return dtype.kind == "M"


def unit_for(dtype: np.dtype) -> str:
    """That of a new column of such dates. Later ones may be finer than the first, so it is never coarse."""
    return "ns" if np.datetime_data(dtype)[0] in ("ns", *_FINER_THAN_NANOSECONDS) else "us"


def _one_date(value: Any) -> np.datetime64:
    if hasattr(value, "to_datetime64"):  # pandas', which has nanoseconds and gives UTC
        return value.to_datetime64()
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    if isinstance(value, datetime.date | np.datetime64) or (isinstance(value, str) and _ISO_DATE.match(value)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy warns that it turns a zone into UTC
            return np.datetime64(value)
    raise ValueError(f"{value!r:.60} is no date")


def with_dates(given: Any, what: str) -> np.ndarray:
    """An array of numbers, or of datetime64 if it holds dates: Python's, pandas' or ISO 8601 text."""
    has_zone = getattr(getattr(given, "dtype", None), "tz", None)
    values = np.asarray(given, f"M8[{given.dtype.unit}]") if has_zone else as_array(given, what)
    if values.dtype.kind == "m":
        raise InvalidInputError(f"{what} holds spans of time, where dates or numbers are expected")
    if values.dtype.kind not in "OU":
        return values
    try:
        return np.array([_one_date(value) for value in values.reshape(-1).tolist()], "M8").reshape(values.shape)
    except ValueError as error:
        raise InvalidInputError(f"{what} must be all dates or all numbers, but {error}") from None


def _ticks(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Dates or spans as int64, and the nanoseconds in one of those."""
    unit = np.datetime_data(values.dtype)[0]
    if unit in _FINER_THAN_NANOSECONDS:
        unit = "ns"
    elif unit not in NANOSECONDS:
        unit = "s"
    return values.astype(f"{values.dtype.kind}8[{unit}]").view(np.int64), NANOSECONDS[unit]


def rescaled(values: np.ndarray, scale: int) -> np.ndarray:
    """In a unit that is `scale` times finer. What int64 cannot hold stops at its ends."""
    if scale == 1:
        return values
    if values.dtype != np.int64:
        return values * scale
    most = _HIGHEST // scale
    return np.where(np.abs(values) > most, np.sign(values) * _HIGHEST, values.clip(-most, most) * scale)


def _in_unit(values: np.ndarray, unit: str, is_whole: bool, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Rounded down where they must be whole; and which of them that leaves exact."""
    if np.isnat(values).any():
        raise InvalidInputError(f"{what} holds NaT, but a time must be known")
    ticks, tick_nanoseconds = _ticks(values)
    if tick_nanoseconds >= NANOSECONDS[unit]:
        counted = rescaled(ticks, tick_nanoseconds // NANOSECONDS[unit])
        return counted, np.abs(counted) < _HIGHEST
    ticks_in_unit = NANOSECONDS[unit] // tick_nanoseconds
    whole, rest = np.divmod(ticks, ticks_in_unit)
    if is_whole:
        return whole, rest == 0
    return whole + rest / ticks_in_unit, np.ones(ticks.shape, bool)


def _plain_numbers(name: str) -> str:
    return (
        f"{name!r} holds plain numbers; if they count from 1970, give their unit with "
        f'tx.declare({name!r}, time="s"), or "ms", "us" or "ns"'
    )


def new_rows(dates: np.ndarray, unit: str, dtype: np.dtype, what: str) -> np.ndarray:
    """Dates as a column of that unit and dtype holds them."""
    counted, is_exact = _in_unit(dates, unit, dtype.kind in "iu", what)
    rows = counted.astype(dtype)
    is_exact = is_exact & (rows == counted)
    if not is_exact.all():
        date = dates.reshape(-1)[np.argmin(is_exact)]
        raise InvalidInputError(f"{what} holds {date}, which {dtype} cannot hold exactly in the unit {unit!r}")
    return rows


def as_stored(rows: Any, name: str, table: TableRecord, what: str) -> Any:
    """Rows that are to join the table. Dates and plain numbers never meet in one."""
    if is_dated(rows.dtype):
        if not table.meaning.unit:
            raise InvalidInputError(f"{what} holds dates, but {_plain_numbers(name)}")
        return new_rows(rows, table.meaning.unit, table.numpy_dtype, what)
    if table.meaning.from_dates and len(rows):
        raise InvalidInputError(
            f"{what} holds plain numbers, but {name!r} holds dates; give dates, as "
            "numbers.astype('datetime64[s]') does for seconds since 1970"
        )
    return rows


@dataclass(frozen=True)
class Clock:
    """How the columns of one sample count time. `unit` is the finest of theirs, or empty for plain numbers."""

    unit: str
    has_one_unit: bool
    is_whole: bool
    example: str
    """The name of one of the columns."""

    @classmethod
    def of(cls, columns: Mapping[str, TableRecord]) -> Clock:
        units = {table.meaning.unit: name for name, table in columns.items()}
        if "" in units and len(units) > 1:
            dated = next(name for unit, name in units.items() if unit)
            raise InvalidInputError(
                f"one sample cannot follow both: {dated!r} holds dates, but {_plain_numbers(units[''])}"
            )
        unit = min(units, key=lambda unit: NANOSECONDS.get(unit, 0))
        return cls(unit, len(units) == 1, all(table.is_integer for table in columns.values()), units[unit])

    def scale_of(self, unit: str) -> int:
        """How many of its own units make one of those."""
        return NANOSECONDS[unit] // NANOSECONDS[self.unit] if unit else 1

    def _dates_as_numbers(self, values: np.ndarray, what: str) -> np.ndarray:
        if not self.unit:
            kind = "dates" if is_dated(values.dtype) else "a span of time"
            raise InvalidInputError(f"{what} is {kind}, but {_plain_numbers(self.example)}")
        return _in_unit(values, self.unit, self.is_whole, what)[0]

    def allow_numbers(self, what: str) -> None:
        if not self.has_one_unit:
            raise InvalidInputError(
                f"{what} needs a unit, as datetime64 and timedelta64 have: the store's times differ in theirs"
            )

    def seed_times(self, given: Any, count: int, what: str) -> np.ndarray:
        """One for each seed, from that or from one for all."""
        times = with_dates(given, what)
        if times.shape not in ((), (count,), (count, 1)):
            raise InvalidInputError(f"{what} has the shape {times.shape}, but there are {count:,} seeds")
        times = times.reshape(-1) if times.ndim else np.full(count, times)
        if is_dated(times.dtype):
            return self._dates_as_numbers(times, what)
        self.allow_numbers(what)
        return as_times(times, None, what)

    def window(self, given: Any) -> float | None:
        """None if it has no end."""
        if hasattr(given, "to_timedelta64"):  # pandas', which has nanoseconds
            given = given.to_timedelta64()
        if isinstance(given, datetime.timedelta | np.timedelta64):
            span = np.array([given], "m8")
            if np.datetime_data(span.dtype)[0] in ("Y", "M", "generic") or (span < np.timedelta64(0)).any():
                raise InvalidInputError(f"time_window must be at least 0, in weeks or a smaller unit, not {given!r}")
            return self._dates_as_numbers(span, "time_window").item()
        if given is None or given == math.inf:
            return None
        if not (isinstance(given, numbers.Real) and float(given) >= 0):
            raise InvalidInputError(f"time_window must be a timedelta or a number, at least 0, not {given!r}")
        self.allow_numbers("time_window")
        return int(given) if isinstance(given, numbers.Integral) else float(given)
