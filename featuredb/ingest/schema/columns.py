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
from ..formats.dates import CLOCK
from ..formats.kinds import MISSING, SQL_NULL
from ..formats.sheet import Sheet
from .spec import Edges, Nodes, column_fields, fields_by_leaf

Spec = TypeVar("Spec", Nodes, Edges)

_WHY_UNUSED = {
    "text": "text, not numbers",
    "empty": "empty",
    "time": "dates; `columns={'time': 'NAME'}` keeps one that has no gaps",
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
            parts = given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else ()
            for part in parts:  # to name the one that is missing
                self.find(part)
            raise InvalidInputError(f"{self._sheet.origin} has no column {given!r}; it has {self.listed()}")
        return found

    def one(self, given: Any) -> int:
        if len(found := self.find(given)) != 1:
            raise InvalidInputError(f"{self._sheet.origin}: {given!r} is {len(found)} columns, where one is needed")
        return found[0]

    def present(self, headings: Iterable[str]) -> list[int]:
        """The columns for those of a stored table's headings that this one has."""
        found = []
        for heading in headings:
            columns = self._exact.get(heading) or self._plain.get(words.plain_name(heading) or "\0") or []
            if heading.startswith("column ") and not columns:
                columns = [column for column in self.lookup(heading) or () if self.name(column) == heading]
            found += columns[:1] if heading else []
        return found

    def indexes(self) -> list[int]:
        """The columns that only say which row it is. pandas and R save theirs without a heading."""
        sheet, filled = self._sheet, self._sheet.filled()
        ends = {filled[0], filled[-1]} if sheet.has_header and len(filled) > 1 else ()
        saved = [c for c in filled if words.INDEX.fullmatch(sheet.names[c]) or (c in ends and not sheet.names[c])]
        return sorted({*sheet.declared.index_columns, *saved})

    def by_leaf(self, spec: Nodes | Edges) -> dict[str, list[int]]:
        """The columns of each table that the spec names."""
        given, tables = column_fields(spec), spec.tables or {}
        found = {leaf: self.find(given[field]) for leaf, field in fields_by_leaf(spec).items() if field in given}
        if not isinstance(tables, Mapping):
            tables = {self.leaf(column): self.name(column) for column in self.find(tables)}
        if twice := [leaf for leaf in tables if found.get(leaf)]:
            raise InvalidInputError(f"{self._sheet.origin}: two columns would both be stored as {twice[0]}; skip one")
        found |= {leaf: self.find(columns) for leaf, columns in tables.items()}
        for column in map(self.one, given.get("text", ())):
            if found.get(self.leaf(column)) or self.leaf(column) in fields_by_leaf(spec):
                raise InvalidInputError(
                    f"{self._sheet.origin}: the name {self.leaf(column)} is taken; rename that text"
                )
            found[self.leaf(column)] = [column]
        return {leaf: columns for leaf, columns in found.items() if columns}

    def leaf(self, column: int) -> str:
        """Of the table that keeps a column under its heading."""
        return self._sheet.title(column).replace(" ", "_")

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
        """The user has listed the columns to keep. Those with a role of their own are inferred all the same."""
        used = self._used()
        self.free = [
            column
            for column, (kind, name) in enumerate(zip(sheet.kinds, sheet.names, strict=True))
            if column not in used and (kind != "empty" or (isinstance(spec, Nodes) and words.LABEL.fullmatch(name)))
        ]
        self.indexes = [column for column in self.headings.indexes() if column in self.free]
        self.leave(*(column for column in self.indexes if not sheet.names[column]))

    def _used(self) -> set[int]:
        return set(self.headings.find(column_fields(self.spec)))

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

    def has_plain_dates(self, column: int) -> bool:
        return len(self.sheet.date_spellings(column)) == 1 and set(MISSING).isdisjoint(
            map(str.lower, self.sheet.sample(column))
        )

    def is_mostly_null(self, column: int) -> bool:
        cells = self.sheet.sample(column)
        return 2 * cells.count(SQL_NULL) > len(cells)

    def take_dates(self, column: int) -> None:
        """As the time, with the column that has their time of day."""
        sheet = self.sheet
        clocks = [
            c for c in self.of_kind("text") if sheet.names[c] in ("time", sheet.names[column].replace("date", "time"))
        ]
        is_clock = [bool(CLOCK.fullmatch(cell)) for cell in sheet.sample(clocks[0])] if clocks else []
        if any(is_clock) and not any(":" in cell for cell in sheet.sample(column)):
            if all(is_clock):
                return self.take("time", [column, clocks[0]])
            self.note(f"the time is {sheet.title(column)} alone, at midnight, since {sheet.title(clocks[0])} has gaps")
        return self.take("time", column)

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
                why = "mostly null" if self.is_mostly_null(column) else why
                unused["an index" if column in self.indexes else why].append(column)
        for why, columns in unused.items():
            self.note(f"skipped {', '.join(map(sheet.title, columns))}: {why}")
        skipped = sorted({*self.headings.find(self.spec.skip or []), *itertools.chain(*unused.values())})
        self.set(skip=self.headings.names(skipped) or None)
        return self.spec
