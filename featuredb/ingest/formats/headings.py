"""From the names of a table's columns to their places, and back."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import InvalidInputError
from ...storage.names import plain_name

_RUN_COLUMNS = 8  # so many in a row are written as "first..last"


class MissingColumn(InvalidInputError):
    """The table has no such heading or number."""


class Headings:
    def __init__(self, origin: str, headings: list[str]) -> None:
        self.origin = origin
        self.headings = headings
        self.names = list(map(plain_name, headings))
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._plain: dict[str, list[int]] = defaultdict(list)
        for column, heading in enumerate(headings):
            self._exact[heading].append(column)
            self._plain[self.names[column]].append(column)

    def _headed(self, text: str) -> list[int]:
        if text and text in self._exact:
            return self._exact[text]
        name = "" if ".." in text else plain_name(text)
        return self._plain.get(name, []) if name else []

    def _single(self, text: str) -> int | None:
        found = self._headed(text)
        if len(found) > 1:
            places = " or ".join(f"'column {column + 1}'" for column in found)
            raise InvalidInputError(f"{self.origin}: several columns are headed {text!r}; say {places}")
        if found:
            return found[0]
        place = re.fullmatch(r"(?:column )?([1-9]\d{0,8})", text)
        return int(place[1]) - 1 if place and int(place[1]) <= len(self.names) else None

    def find(self, given: Any) -> list[int]:
        """Of headings, numbers, and lists and mappings of them. Text that is no heading may be a list with commas, or
        a run. Raises MissingColumn."""
        if isinstance(given, Iterable) and not isinstance(given, str):
            parts = given.values() if isinstance(given, Mapping) else given
            return [column for part in parts for column in self.find(part)]
        text = str(given)
        column = self._single(text)
        if column is not None:
            return [column]
        if "," in text:
            return self.find(part.strip() for part in text.split(","))
        first, last = (self._single(end.strip()) for end in text.partition("..")[::2])
        if first is None or last is None or last < first:
            raise MissingColumn(f"{self.origin} has no column {given!r}; it has {self.listed(range(len(self.names)))}")
        return list(range(first, last + 1))

    def has(self, given: Any) -> bool:
        try:
            self.find(given)
        except MissingColumn:
            return False
        return True

    def one(self, given: Any) -> int:
        found = self.find(given)
        if len(found) != 1:
            raise InvalidInputError(f"{self.origin}: {given!r} is {len(found)} columns, where one is needed")
        return found[0]

    def present(self, headings: Iterable[str]) -> list[int]:
        """The columns for those of a stored table's headings that this one has."""
        found = []
        for heading in headings:
            place = self._single(heading) if heading.startswith("column ") else None
            headed = self._headed(heading)
            if headed:
                found.append(headed[0])
            elif place is not None and self.name(place) == heading:
                found.append(place)
        return found

    def name(self, column: int) -> str:
        """As `find` takes it."""
        heading = self.headings[column]
        return heading if self.names[column] and len(self._exact[heading]) == 1 else f"column {column + 1}"

    def title(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def leaf(self, column: int) -> str:
        """Of the table that keeps a column under its heading."""
        return self.title(column).replace(" ", "_")

    def spelled(self, columns: Iterable[int]) -> list[str]:
        """Their names, with long runs cut short."""
        names = []
        for _, group in itertools.groupby(enumerate(columns), lambda item: item[1] - item[0]):
            run = [self.name(column) for _, column in group]
            is_long = len(run) >= _RUN_COLUMNS and not re.search(r"[.,]", run[0] + run[-1])
            names += [f"{run[0]}..{run[-1]}"] if is_long else run
        return names

    def listed(self, columns: Iterable[int]) -> str:
        return ", ".join(self.spelled(columns))
