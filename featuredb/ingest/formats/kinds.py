"""What a column of text holds, judged from its first cells."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal

Kind = Literal["int", "float", "text", "list", "time", "empty"]

SQL_NULL = "\\N"
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "\\n", "<na>")
NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|inf|infinity)|true|false", re.IGNORECASE)
_VALUE = r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|nan|inf)"
WRAPPER = r"[A-Za-z][\w.]*\("
"""How `np.float32(0.5)` and `tensor([1, 2])` begin."""
_VECTOR = re.compile(
    rf"(?i)(?:array\(|tensor\()?[\[({{](?=.*\d)(?:[-+\d\s.,;e\[\]()]|nan|inf|np\.[a-z]+)*[\])}}]|{_VALUE}([,;\s]+{_VALUE})+",
    re.DOTALL,
)
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([, ]\d{3})+(\.\d+)?")
_DAY = r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(\d\d){1,2}|\d\d?[- ]MON[- ](\d\d){1,2}|MON \d\d?,? \d{4}"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(rf"(?i)(?:{_DAY.replace('MON', _MONTH)})([T ]\d\d?:\d\d.*|Z)?")
_SHORT_CHARS = 100  # only cells below this length are remembered
_REMEMBERED_CELLS = 1 << 12


@lru_cache(_REMEMBERED_CELLS)
def _short_kind(cell: str) -> Kind:
    if cell.lower() in MISSING:
        return "empty"
    if not NUMBER.fullmatch(cell):
        return _worded_kind(cell)
    return "int" if cell.lower() in ("true", "false") or float(cell.replace(",", ".")).is_integer() else "float"


def _worded_kind(cell: str) -> Kind:
    if _DATE.fullmatch(cell):
        return "time"
    return "list" if _VECTOR.fullmatch(cell) and not _GROUPED.fullmatch(cell) else "text"


def cell_kind(cell: str) -> Kind:
    if len(cell) < _SHORT_CHARS:
        return _short_kind(cell)
    return "int" if cell.isdecimal() else _worded_kind(cell)


def column_kind(cells: Sequence[str]) -> Kind:
    """A few words among numbers are faults to report, and do not make the column text."""
    counts = Counter(map(cell_kind, cells))
    worded: tuple[Kind, ...] = ("text", "list", "time")
    words = sum(counts[kind] for kind in worded)
    if words + min(words, counts["empty"]) > counts["int"] + counts["float"]:
        return max(worded, key=counts.__getitem__)
    if counts["float"]:
        return "float"
    return "int" if any(cells) else "empty"


def widest(kinds: Iterable[Kind]) -> Kind:
    return max(kinds, key=["empty", "int", "float", "list", "time", "text"].index)
