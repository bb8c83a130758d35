"""A table's schema on its way to being complete, with the columns' places in place of their names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...errors import InvalidInputError
from ..base import words
from ..formats.dates import CLOCK
from ..formats.kinds import MISSING, SQL_NULL
from ..formats.sheet import Sheet
from .spec import Edges, column_fields

# The role that fills each table. Any other table is among `tables` or `texts`.
_NODE_LEAVES = {"x": "features", "y": "label", "time": "time", "categories": "categorical"}
_EDGE_LEAVES = {"edge_attr": "features", "time": "time", "weight": "weight", "edge_type": "relation"}
_LISTS = ("features", "categorical", "skip")  # which a schema writes so, however short
_SEVERAL = (*_LISTS, "label", "time")  # the other roles have one column
_WHY_UNUSED = {
    "text": "text, not numbers",
    "empty": "empty",
    "time": "dates; `columns={'time': 'NAME'}` keeps one that has no gaps",
}


class Roles(dict[str, list[int]]):
    """The columns of each role that is settled. A role is a field of the spec, or the mask of train, val or test."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec
        """What the user said, for its fields that name no columns."""
        sheet: Sheet = spec.source
        self.sheet = sheet
        self.is_edges = isinstance(spec, Edges)
        self.leaves = _EDGE_LEAVES if self.is_edges else _NODE_LEAVES
        given = column_fields(spec)
        self.is_closed = "features" in given or "tables" in given
        """The columns to keep are listed. Those with a role of their own are inferred all the same."""
        self.links = {sheet.one(name): spec.links[name] for name in given.pop("links", ())}
        self.texts = {sheet.one(name): spec.text[name] for name in given.pop("text", ())}
        tables = given.pop("tables", {})
        if not isinstance(tables, Mapping):
            tables = {sheet.leaf(column): sheet.name(column) for column in sheet.find(tables)}
        self.tables = {leaf: sheet.find(names) for leaf, names in tables.items()}
        if isinstance(given.get("split"), Mapping):
            given |= given.pop("split")
        for role, names in given.items():
            self[role] = sheet.find(names) if role in _SEVERAL else [sheet.one(names)]
        if getattr(spec, "id", None) is False:
            self["id"] = []
        self.free = [c for c, kind in enumerate(sheet.kinds) if kind != "empty" or self._is_label(c)]
        """The columns that have no use yet."""
        self.leave([*self.used(), *(column for column in self.indexes() if not sheet.names[column])])
        self.unused: list[int] = []  # those that were left over in the end

    def _is_label(self, column: int) -> bool:
        return not self.is_edges and bool(words.LABEL.fullmatch(self.sheet.names[column]))

    def used(self) -> set[int]:
        return {*self.links, *self.texts}.union(*self.values(), *self.tables.values())

    def indexes(self) -> list[int]:
        return sorted(set(self.sheet.indexes()) - self.used())

    def splits(self) -> dict[str, int]:
        """The column of words under "split", or those of the masks."""
        return {role: self[role][0] for role in ("split", *words.SUBSETS) if self.get(role)}

    def leave(self, columns: Iterable[int]) -> None:
        gone = set(columns)
        self.free = [column for column in self.free if column not in gone]

    def take(self, role: str, *columns: int) -> None:
        self[role] = list(columns)
        self.leave(columns)

    def set(self, **fields: Any) -> None:
        self.spec = replace(self.spec, **fields)

    def note(self, text: str) -> None:
        self.sheet.work.note(f"{self.sheet.origin}: {text}")

    def ask(self, question: str) -> InvalidInputError:
        return InvalidInputError(f"{self.sheet.origin}: {question}")

    def of_kind(self, *kinds: str) -> list[int]:
        return [column for column in self.free if not kinds or self.sheet.kinds[column] in kinds]

    def named(self, pattern: re.Pattern[str] | str, *kinds: str) -> list[int]:
        return [column for column in self.of_kind(*kinds) if re.fullmatch(pattern, self.sheet.names[column])]

    def numbers(self) -> list[int]:
        """The free columns of numbers and vectors that are worth keeping."""
        return [column for column in self.of_kind("int", "float", "list") if not self._is_mostly_null(column)]

    def words_in(self, column: int) -> frozenset[str]:
        return frozenset(map(str.lower, self.sheet.sample(column))).difference(MISSING)

    def is_binary(self, column: int) -> bool:
        return self.words_in(column) <= {"0", "1", "-1", "0.0", "1.0", "true", "false"}

    def has_plain_dates(self, column: int) -> bool:
        has_gaps = any(cell.lower() in MISSING for cell in self.sheet.sample(column))
        return len(self.sheet.date_spellings(column)) == 1 and not has_gaps

    def _is_mostly_null(self, column: int) -> bool:
        cells = self.sheet.sample(column)
        return 2 * cells.count(SQL_NULL) > len(cells)

    def take_dates(self, column: int) -> None:
        """As the time, with the column that has their time of day."""
        sheet = self.sheet
        clocks = self.named(f"time|{sheet.names[column].replace('date', 'time')}", "text")[:1]
        is_clock = [bool(CLOCK.fullmatch(cell)) for clock in clocks for cell in sheet.sample(clock)]
        if any(is_clock) and not any(":" in cell for cell in sheet.sample(column)):
            if all(is_clock):
                return self.take("time", column, *clocks)
            self.note(f"the time is {sheet.title(column)} alone, at midnight, since {sheet.title(clocks[0])} has gaps")
        return self.take("time", column)

    def take_split(self) -> None:
        if self.splits() or isinstance(self.spec.split, Mapping):
            return
        subset = re.compile("|".join(words.SUBSETS.values()))
        worded = [c for c in self.named(words.SPLIT, "text") if any(map(subset.fullmatch, self.words_in(c)))]
        masks = {key: list(filter(self.is_binary, self.named(names, "int"))) for key, names in words.MASKS.items()}
        headings = [self.sheet.names[column] for columns in masks.values() for column in columns]
        are_masks = masks["train"] or any("mask" in heading for heading in headings)
        found = masks if are_masks and not worded and not self.is_edges else {"split": worded}
        for role, columns in found.items():
            if columns:
                self.take(role, columns[0])
        if self.splits():
            self.note(f"read {self.sheet.listed(self.splits().values())} as the split")

    def finish(self) -> None:
        """Names each column that has no use in a note."""
        sheet = self.sheet
        used = self.used()
        indexes = self.indexes()
        self.unused = [c for c, kind in enumerate(sheet.kinds) if c not in used and (kind != "empty" or sheet.names[c])]
        by_cause = defaultdict(list)
        for column in self.unused:
            if column in indexes:
                why = "an index"
            elif self._is_mostly_null(column):
                why = "mostly null"
            else:
                why = "not in the schema" if self.is_closed else _WHY_UNUSED.get(sheet.kinds[column], "it has no role")
            by_cause[why].append(sheet.title(column))
        for why, titles in by_cause.items():
            self.note(f"skipped {', '.join(titles)}: {why}")

    def by_leaf(self) -> dict[str, list[int]]:
        """The columns of each table."""
        found = {leaf: self[role] for leaf, role in self.leaves.items() if self.get(role)}
        for leaf, columns in [*self.tables.items(), *((self.sheet.leaf(column), [column]) for column in self.texts)]:
            if leaf in found or (leaf in ("x", "y", "time") and self.texts.keys() & columns):
                raise self.ask(f"two columns would both be stored as {leaf}; the name is taken, so skip or rename one")
            found[leaf] = columns
        return {leaf: columns for leaf, columns in found.items() if columns}

    def skipped(self) -> list[int]:
        return sorted({*self.get("skip", ()), *self.unused})

    def completed(self, spec: Any) -> Any:
        """The spec with all this filled in, so that it leaves nothing to infer."""
        sheet = self.sheet

        def spelled(columns: list[int], is_list: bool = False) -> Any:
            return sheet.spelled(columns) if is_list or len(columns) != 1 else sheet.name(columns[0])

        fields = {role: spelled(columns, role in _LISTS) for role, columns in self.items()}
        masks = {subset: fields.pop(subset) for subset in words.SUBSETS if subset in fields}
        if masks:
            fields["split"] = masks
        fields["id"] = fields.get("id") or False
        fields["skip"] = sheet.spelled(self.skipped()) or None
        fields["links"] = {sheet.name(column): target for column, target in self.links.items()} or None
        if self.tables or self.is_edges:
            fields["tables"] = {leaf: spelled(columns) for leaf, columns in self.tables.items()}
        known = {name: value for name, value in fields.items() if hasattr(spec, name)}
        return replace(spec, source=sheet.address or sheet.origin, **known)
