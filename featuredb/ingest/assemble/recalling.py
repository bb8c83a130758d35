"""`--append` reads a table as the store's own were read: each column by its heading."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ... import schema
from ...errors import InvalidInputError
from ...storage.meanings import EDGE, NODE, SUBSETS, Provenance
from ...storage.names import GRAPH, LIKE_A_TIME, leaf_of, plain_name
from ..base.work import Work
from ..formats.sheet import Sheet
from ..schema.columns import Headings
from ..schema.spec import Edges, Nodes, column_fields

_FIELDS = {
    NODE: {"x": "features", "y": "label", "time": "time"},
    EDGE: {"edge_attr": "features", "time": "time", "weight": "weight", "edge_type": "relation"},
}
"""The field of a `Nodes` or an `Edges` that fills each table. Any other is among its `tables`."""
_STORABLE_KINDS = ("int", "float", "list", "time")


def _columns_by_leaf(sheet: Sheet, spec: Nodes | Edges) -> dict[str, list[int]]:
    headings, given = Headings(sheet), column_fields(spec)
    fields = _FIELDS[NODE if isinstance(spec, Nodes) else EDGE]
    found = {leaf: headings.find(given[field]) for leaf, field in fields.items() if field in given}
    tables = spec.tables or {}
    if not isinstance(tables, Mapping):
        return found | {sheet.title(column).replace(" ", "_"): [column] for column in headings.find(tables)}
    return found | {leaf: headings.find(columns) for leaf, columns in tables.items()}


def headings_by_leaf(sheet: Sheet, spec: Nodes | Edges) -> dict[str, tuple[str, ...]]:
    """What the schema keeps of a complete `spec`, for each of its tables."""
    if spec.layout not in (None, "dense", "list"):
        return {}
    name = Headings(sheet).name
    return {leaf: tuple(map(name, columns)) for leaf, columns in _columns_by_leaf(sheet, spec).items()}


def provenance_of(sheet: Sheet, given: Nodes | Edges, spec: Nodes | Edges) -> Provenance:
    """`given` is what the user said, and `spec` that with all else filled in."""
    headings, fields = Headings(sheet), column_fields(spec)
    keys = [headings.one(fields[field]) for field in ("id", "src", "dst") if field in fields]
    skipped, meant = (headings.find(own.skip or []) for own in (spec, given))
    times = [
        column
        for column in skipped
        if sheet.kinds[column] == "time"
        or (sheet.kinds[column] in ("int", "float") and LIKE_A_TIME.fullmatch(sheet.names[column]))
        if column not in meant
    ]
    options: dict[str, str] = {}
    if isinstance(spec.split, Mapping):
        options |= {subset: headings.name(headings.one(column)) for subset, column in spec.split.items()}
    elif spec.split is not None:
        options["split"] = headings.name(headings.one(spec.split))
    if "time" in fields and sheet.kinds[headings.one(spec.time)] == "time":
        options["date_format"] = "".join(sheet.date_spellings(headings.one(spec.time))[:1])
    key_names, skipped_names, time_names = (tuple(map(headings.name, own)) for own in (keys, skipped, times))
    return Provenance(key_names, skipped_names, time_names, options)


def merged(first: Provenance, second: Provenance) -> Provenance:
    """Of two tables of one node type."""
    parts = ((*getattr(first, name), *getattr(second, name)) for name in ("keys", "skipped", "skipped_times"))
    keys, skipped, skipped_times = (tuple(dict.fromkeys(part)) for part in parts)
    return Provenance(keys, skipped, skipped_times, second.options | first.options)


def _places(sheet: Sheet) -> dict[str, int]:
    """Each column by its heading, as it is written and as a plain name."""
    names = list(map(Headings(sheet).name, range(len(sheet.kinds))))
    places = {plain_name(name): column for column, name in enumerate(names) if plain_name(name)}
    return places | {name: column for column, name in enumerate(names)}


def _place(places: dict[str, int], heading: str) -> int | None:
    return places.get(heading, places.get(plain_name(heading) or heading))


def graph_by_headings(work: Work, sheet: Sheet) -> str | None:
    """The one stored graph whose ends came from columns that this table has."""
    places = _places(sheet)
    keys = {name: graph.meaning.provenance.keys for name, graph in work.state.graphs.items()}
    found = [name for name, own in keys.items() if own and all(_place(places, key) is not None for key in own)]
    return GRAPH if GRAPH in found else found[0] if len(found) == 1 and found[0].count("/") == 2 else None


class Recall:
    """What the store knows of one node type or graph, applied to a new table of it. `given` is what the user said."""

    def __init__(self, sheet: Sheet, given: Any, owner: str) -> None:
        work, per = sheet.work, NODE if isinstance(given, Nodes) else EDGE
        self._sheet, self._fields, self._headings = sheet, _FIELDS[per], Headings(sheet)
        self._given = given
        records: Mapping[str, Any] = work.state.node_types if per == NODE else work.state.graphs
        self._applies = work.append and owner in records and given.layout in (None, "dense", "list")
        self._provenance, self._tables, self._places = Provenance(), dict[str, tuple[str, ...]](), dict[str, int]()
        self.may_add_time = True
        """Whether a column of numbers may be taken for the time by its heading."""
        if self._applies:
            self._provenance = (records[owner] if per == NODE else records[owner].meaning).provenance
            tables = schema.tables_per(work.state, per, owner)
            self._tables = {leaf_of(name): table.meaning.headings for name, table in tables.items()}
            self._places, self.may_add_time = _places(sheet), "time" in self._tables
            sheet.earlier_date_format = self._provenance.options.get("date_format")

    def _found(self, headings: tuple[str, ...]) -> list[int]:
        return [column for own in headings if (column := _place(self._places, own)) is not None]

    def _names(self, columns: list[int]) -> list[str]:
        return list(map(self._headings.name, columns))

    def _stored_roles(self, has_labels: bool) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Fields of the spec, and the headings that filled each before."""
        keys, options = self._provenance.keys, self._provenance.options
        if isinstance(self._given, Nodes):
            yield from (("id", (key,)) for key in keys)
        elif len(self._found(keys)) == 2 and self._given.src is None and self._given.dst is None:
            yield from (("src", keys[:1]), ("dst", keys[1:]))
        for leaf, field in self._fields.items():
            if field != "features" and not (field == "label" and has_labels):
                yield field, self._tables.get(leaf, ())
        if "split" in options:
            yield "split", (options["split"],)

    def before_inference(self, has_labels: bool = False) -> Any:
        """With the roles that the user left open, and that these headings had before."""
        given, options = self._given, self._provenance.options
        taken = {column for columns in column_fields(given).values() for column in self._headings.find(columns)}
        changes: dict[str, Any] = {}
        for field, headings in self._stored_roles(has_labels):
            columns = self._found(headings)
            is_open = getattr(given, field) is None and field not in changes
            if is_open and columns and len(columns) == len(headings) and taken.isdisjoint(columns):
                changes[field] = self._names(columns) if field == "label" else self._names(columns)[0]
                taken.update(columns)
        masks = {subset: options[subset] for subset in SUBSETS if self._found((options.get(subset, ""),))}
        if masks and given.split is None:
            changes["split"] = masks
        taken.update(self._found(tuple(masks.values())))
        taken.update(column for headings in self._tables.values() for column in self._found(headings))
        skipped = [column for column in self._found(self._provenance.skipped) if column not in taken]
        if skipped:
            self._sheet.work.note(f"{self._sheet.origin}: skipped {self._headings.listed(skipped)}, as before")
            changes["skip"] = self._names([*self._headings.find(given.skip or []), *skipped])
        return replace(given, **changes)

    def _in_stored_order(self, leaf: str, columns: list[int], is_given: bool) -> list[int]:
        """Columns that the user named under other headings go by their order."""
        stored, sheet = self._tables[leaf], self._sheet
        found = self._found(stored)
        if len(found) == len(stored) and (not is_given or sorted(found) == sorted(columns)):
            return found
        is_headed = sheet.has_header and not all(own == f"column {own[7:]}" for own in stored)
        is_moved = any(
            _place(self._places, own) in set(columns) - {at} for own, at in zip(stored, columns, strict=False)
        )
        if is_headed and (is_moved or not is_given):
            missing = [own for own in stored if _place(self._places, own) not in columns]
            raise InvalidInputError(
                f"{sheet.origin} lacks the column {missing[0]!r} of the stored {leaf}; if it has another heading now, "
                "name all of that table's columns, in their stored order, with --column or in a --schema"
            )
        return columns

    def after_inference(self, spec: Any) -> Any:
        """With each stored table's columns in their stored order."""
        if not self._applies or spec.layout not in (None, "dense", "list"):
            return spec
        proposed, given = (_columns_by_leaf(self._sheet, own) for own in (spec, self._given))
        is_closed = self._given.features is not None or self._given.tables is not None
        wanted = {}
        for leaf, stored in self._tables.items():
            is_there = bool(stored) and len(self._found(stored)) == len(stored)
            columns = proposed.get(leaf, [])
            if stored and columns and (leaf == "x" or len(stored) + len(columns) > 2):
                wanted[leaf] = self._in_stored_order(leaf, columns, leaf in given)
            elif is_there and not columns and not is_closed and self._fields.get(leaf, "features") == "features":
                wanted[leaf] = self._found(stored)
            if leaf == "x" and len(columns) > 1 and leaf not in given and not (is_there and self._sheet.has_header):
                listed = self._headings.listed(columns)
                self._sheet.work.note(f"{self._sheet.origin}: took {listed} for the features, in this order")
        return self._with(spec, proposed, wanted, given)

    def _with(self, spec: Any, proposed: dict, wanted: dict[str, list[int]], given: dict) -> Any:
        claimed = {column for columns in wanted.values() for column in columns}
        kept = {
            leaf: columns
            for leaf, columns in proposed.items()
            if leaf not in wanted and columns and (leaf in given or leaf in self._tables or not claimed >= set(columns))
        }
        used = claimed.union(*kept.values())
        for leaf in wanted:
            if extra := [
                c for c in proposed.get(leaf, ()) if c not in used and self._sheet.kinds[c] in _STORABLE_KINDS
            ]:
                heading = self._headings.name(extra[0])
                raise InvalidInputError(
                    f"{self._sheet.origin} has the column {heading!r}, which the stored {leaf} lacks; skip it with "
                    f"--column skip={heading}"
                )
        if all(proposed.get(leaf) == columns for leaf, columns in wanted.items()):
            return spec
        changes: dict[str, Any] = {"tables": {}}
        for leaf, columns in (kept | wanted).items():
            field = self._fields.get(leaf)
            if field in ("features", "label"):
                changes[field] = self._names(columns)
            elif field is None:
                changes["tables"][leaf] = self._names(columns)
        if isinstance(spec, Nodes):
            changes.setdefault("features", [])
        skip = [column for column in self._headings.find(spec.skip or []) if column not in used]
        return replace(spec, **changes, skip=self._names(skip) or None)
