"""Dates and times, as microseconds since 1970 in UTC."""

from __future__ import annotations

import contextlib
import re

import pyarrow as pa
import pyarrow.compute as pc

ISO = "iso"
CLOCK = re.compile(r"(?i)\d\d?:\d\d(:\d\d(\.\d+)?)?( [AP]M|Z)?")
_YEAR_LAST = ["%d.%m.", "%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-", "%d %b ", "%d-%b-", "%b %d, ", "%b %d "]
_DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", *(day + year for day in _YEAR_LAST for year in ("%Y", "%y"))]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_ZONE = r":\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)$"


def _iso(texts: pa.Array) -> pa.Array:
    texts = pc.replace_substring_regex(texts, r"(\.\d{6})\d+", r"\1")
    texts = pc.replace_substring_regex(pc.replace_substring(texts, " UTC", "Z"), r" ([+-]\d)", r"\1")
    is_zoned = pc.match_substring_regex(texts, _ZONE)
    zoned = pc.if_else(is_zoned, texts, None).cast(pa.timestamp("us", "UTC"))
    plain = pc.if_else(is_zoned, None, texts).cast(pa.timestamp("us"))
    return pc.coalesce(zoned.cast(pa.int64()), plain.cast(pa.int64()))


def parse(texts: pa.Array, spelling: str) -> pa.Array:
    """`spelling` is ISO or a format of strptime, whose time of day may be left out. Raises ArrowInvalid."""
    if spelling == ISO:
        return _iso(texts)
    if "%Z" in spelling:  # strptime reads any name of a zone, and ignores it
        texts = pc.replace_substring(texts, "GMT", "UTC")
        spelling = spelling.replace("%Z", "UTC")
    times = pa.nulls(len(texts), pa.timestamp("us"))
    for clock in [""] if re.search("%[HIT]", spelling) else _CLOCKS:
        if times.null_count > texts.null_count:
            times = pc.coalesce(times, pc.strptime(texts, spelling + clock, "us", error_is_null=True).cast(times.type))
    wrong = pc.and_(texts.is_valid(), times.is_null())
    if "%z" not in spelling and re.search("%[YF]", spelling):  # strptime takes the 31st of February for a day in March
        late = pc.match_substring_regex(texts, r"^\D*(\d+[^\d:]+){0,2}(29|30|31)\b")
        wrong = pc.or_kleene(wrong, pc.and_(late, pc.less(pc.day(times), 4)))
    if "%Y" in spelling:  # and 24 for the year 24
        wrong = pc.or_kleene(wrong, pc.invert(pc.match_substring_regex(texts, r"\d{4}")))
    if pc.any(wrong).as_py():
        raise pa.ArrowInvalid(spelling)
    return times.cast(pa.int64())


def spellings(cells: list[str]) -> list[str]:
    """Those that read all of these cells."""
    texts = pa.array(cells, pa.string())
    found = []
    for spelling in (ISO, *_DAYS):
        with contextlib.suppress(pa.ArrowInvalid):
            parse(texts, spelling)
            found.append(spelling)
        if found == [ISO]:
            break
    return found
