"""From the names of columns to their places and back, and the columns that a schema has not yet spoken for."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from ...errors import InvalidInputError
from ..base import words
from ..formats.kinds import MISSING
from ..formats.sheet import Sheet
from .spec import Edges, Nodes, column_fields

Spec = TypeVar("Spec", Nodes, Edges)

_WHY_UNUSED = {
    "text": "text, not numbers",
    "empty": "empty",
    "time": "dates; --column time=NAME keeps one that has no gaps",
}
_RUN_COLUMNS = 8


class Headings:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._plain: dict[str, list[int]] = defaultdict(list)
        for column, (heading, name) in enumerate(zip(sheet.headings, sheet.names, strict=True)):
            self._exact[heading].append(column)
            self._plain[name].append(column)

    def _single(self, text: str) -> int | None:
        name = words.plain_name(text)
        if found := (text and self._exact.get(text)) or (name and ".." not in text and self._plain.get(name)):
            if len(found) > 1:
                places = " or ".join(f"'column {column + 1}'" for column in found)
                raise InvalidInputError(f"{self._sheet.origin}: several columns are headed {text!r}; say {places}")
            return found[0]
        place = re.fullmatch(r"(?:column )?([1-9]\d{0,8})", text)
        return int(place[1]) - 1 if place and int(place[1]) <= len(self._sheet.kinds) else None

    def lookup(self, given: Any) -> list[int] | None:
        """None unless the table has them all. Text that is no heading may be a list with commas, or a run."""
        if isinstance(given, str | int):
            if (column := self._single(text := str(given))) is not None:
                return [column]
            if "," not in text:
                first, last = (self._single(end.strip()) for end in text.partition("..")[::2])
                return None if first is None or last is None or last < first else list(range(first, last + 1))
            given = [part.strip() for part in text.split(",")]
        if not isinstance(given, Iterable):
            return None
        found = [self.lookup(part) for part in (given.values() if isinstance(given, Mapping) else given)]
        return None if None in found else [column for part in found for column in part or ()]

    def find(self, given: Any) -> list[int]:
        if (found := self.lookup(given)) is None:
            if isinstance(given, list | tuple):
                given = next(part for part in given if self.lookup(part) is None)
            raise InvalidInputError(f"{self._sheet.origin} has no column {given!r}; it has {self.listed()}")
        return found

    def one(self, given: Any) -> int:
        if len(found := self.find(given)) != 1:
            raise InvalidInputError(f"{self._sheet.origin}: {given!r} is {len(found)} columns, where one is needed")
        return found[0]

    def name(self, column: int) -> str:
        heading = self._sheet.headings[column]
        return heading if self._sheet.names[column] and len(self._exact[heading]) == 1 else f"column {column + 1}"

    def names(self, columns: list[int]) -> list[str]:
        names = []
        for _, group in itertools.groupby(enumerate(columns), lambda item: item[1] - item[0]):
            run = [self.name(column) for _, column in group]
            is_long = len(run) >= _RUN_COLUMNS and not re.search(r"[.,]", run[0] + run[-1])
            names += [f"{run[0]}..{run[-1]}"] if is_long else run
        return names

    def listed(self, columns: list[int] | None = None) -> str:
        return ", ".join(self.names(list(range(len(self._sheet.kinds))) if columns is None else columns))


class Draft(Generic[Spec]):
    """A schema on its way to being complete. `free` are the columns with data that it has no use for yet."""

    def __init__(self, sheet: Sheet, spec: Spec) -> None:
        self.sheet, self.headings = sheet, Headings(sheet)
        self.spec: Spec = spec
        self.is_closed = spec.features is not None or spec.tables is not None
        used = self._used()
        self.free = [
            column
            for column, (kind, name) in enumerate(zip(sheet.kinds, sheet.names, strict=True))
            if column not in used and (kind != "empty" or (isinstance(spec, Nodes) and words.LABEL.fullmatch(name)))
        ]
        # pandas and R save their index in a column without a heading.
        ends = [self.free[0], self.free[-1]] if sheet.has_header and len(self.free) > 1 else []
        self.index = next((column for column in ends if not sheet.names[column]), None)
        self.leave(self.index)

    def _used(self) -> set[int]:
        return {column for given in column_fields(self.spec).values() for column in self.headings.find(given)}

    def note(self, text: str) -> None:
        self.sheet.work.note(f"{self.sheet.origin}: {text}")

    def ask(self, question: str) -> InvalidInputError:
        return InvalidInputError(f"{self.sheet.origin}: {question}")

    def named(self, pattern: re.Pattern[str], *kinds: str) -> list[int]:
        return [column for column in self.of_kind(*kinds) if pattern.fullmatch(self.sheet.names[column])]

    def of_kind(self, *kinds: str) -> list[int]:
        return [column for column in self.free if not kinds or self.sheet.kinds[column] in kinds]

    def words_in(self, column: int) -> set[str]:
        return {cell.lower() for cell in self.sheet.sample(column)}.difference(MISSING)

    def is_binary(self, column: int) -> bool:
        return self.words_in(column) <= {"0", "1", "-1", "0.0", "1.0", "true", "false"}

    def leave(self, *columns: int | None) -> None:
        gone = set(columns)
        self.free = [column for column in self.free if column not in gone]

    def set(self, **fields: Any) -> None:
        self.spec = replace(self.spec, **fields)

    def take(self, role: str, columns: int | list[int] | dict[str, int]) -> None:
        if isinstance(columns, dict):
            self.set(**{role: {key: self.headings.name(column) for key, column in columns.items()}})
            self.leave(*columns.values())
        elif isinstance(columns, list):
            self.set(**{role: self.headings.names(columns)})
            self.leave(*columns)
        else:
            self.set(**{role: self.headings.name(columns)})
            self.leave(columns)

    def take_split(self) -> None:
        if self.spec.split is not None:
            return
        subset = re.compile("|".join(words.SUBSETS.values()))
        worded = [c for c in self.named(words.SPLIT, "text") if any(map(subset.fullmatch, self.words_in(c)))]
        found = {key: list(filter(self.is_binary, self.named(names, "int"))) for key, names in words.MASKS.items()}
        if worded:
            self.take("split", worded[0])
        elif isinstance(self.spec, Nodes) and found["train"] + [
            c for key in found for c in found[key] if "mask" in self.sheet.names[c]
        ]:
            self.take("split", {key: columns[0] for key, columns in found.items() if columns})
        if self.spec.split is not None:
            self.note(f"read {self.headings.listed(self.headings.find(self.spec.split))} as the split")

    def finish(self) -> Spec:
        """The schema, with each column that it has no use for in `skip`, and in a note."""
        sheet, used = self.sheet, self._used()
        unused: dict[str, list[int]] = defaultdict(list)
        for column, kind in enumerate(sheet.kinds):
            if column not in used and (kind != "empty" or sheet.names[column]):
                why = "not in the schema" if self.is_closed else _WHY_UNUSED.get(kind, "it has no role")
                unused["an index" if column == self.index else why].append(column)
        for why, columns in unused.items():
            self.note(f"skipped {', '.join(map(sheet.title, columns))}: {why}")
        skipped = sorted({*self.headings.find(self.spec.skip or []), *itertools.chain(*unused.values())})
        self.set(skip=self.headings.names(skipped) or None)
        return self.spec
