"""`append=True` reads a table as the store's own were read: each column by its heading."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import schema
from ...errors import InvalidInputError
from ...storage.meanings import CATEGORIES, EDGE, ENCODED_TEXT, NODE, SUBSETS, Provenance
from ...storage.names import GRAPH, LIKE_A_TIME, leaf_of
from ..base.options import saying
from ..base.work import Work
from ..formats.sheet import Sheet
from ..schema.columns import Headings
from ..schema.spec import Edges, Nodes, column_fields, fields_by_leaf

LINK_OPTION = "link"  # in a graph's provenance: the heading of its keys
DANGLING_OPTION = "dangling"


def provenance_of(sheet: Sheet, given: Nodes | Edges, spec: Nodes | Edges) -> Provenance:
    """`given` is what the user said, and `spec` that with all else filled in."""
    headings, fields = Headings(sheet), column_fields(spec)
    keys = [headings.one(fields[field]) for field in ("id", "src", "dst") if field in fields]
    skipped, meant = headings.find(spec.skip or []), headings.find(given.skip or [])
    times = [
        column
        for column in skipped
        if sheet.kinds[column] == "time"
        or (sheet.kinds[column] in ("int", "float") and LIKE_A_TIME.fullmatch(sheet.names[column]))
        if column not in meant
    ]
    splits = spec.split if isinstance(spec.split, Mapping) else {} if spec.split is None else {"split": spec.split}
    options = {key: headings.name(headings.one(column)) for key, column in splits.items()}
    if "time" in fields and sheet.kinds[time := headings.find(spec.time)[0]] == "time":
        options["date_format"] = "".join(sheet.date_spellings(time)[:1])
    key_names, skipped_names, time_names = (tuple(map(headings.name, columns)) for columns in (keys, skipped, times))
    return Provenance(key_names, skipped_names, time_names, options)


def merged(first: Provenance, second: Provenance) -> Provenance:
    """Of two tables of one node type."""
    parts = ((*getattr(first, name), *getattr(second, name)) for name in ("keys", "skipped", "skipped_times"))
    keys, skipped, skipped_times = (tuple(dict.fromkeys(part)) for part in parts)
    return Provenance(keys, skipped, skipped_times, second.options | first.options)


def graph_by_headings(work: Work, sheet: Sheet) -> str | None:
    """The one stored graph whose ends came from columns that this table has."""
    keys = {name: graph.meaning.provenance.keys for name, graph in work.state.graphs.items()}
    found = [name for name, ends in keys.items() if len(Headings(sheet).present(ends)) == 2]
    return GRAPH if GRAPH in found else found[0] if len(found) == 1 and found[0].count("/") == 2 else None


def stored_links(work: Work, node_type: str) -> dict[str, str]:
    """The graphs that keys of these nodes gave, by the keys' headings."""
    return {
        graph.meaning.provenance.options[LINK_OPTION]: name
        for name, graph in work.state.graphs.items()
        if LINK_OPTION in graph.meaning.provenance.options and graph.meaning.ends[0] == node_type
    }


def type_by_headings(work: Work, sheet: Sheet) -> str | None:
    """The one stored node type with links whose id and keys came from columns that this table has."""
    found = []
    for name, record in work.state.node_types.items():
        keys = [*record.provenance.keys, *stored_links(work, name)]
        if 0 < len(record.provenance.keys) < len(keys) == len(Headings(sheet).present(keys)):
            found.append(name)
    return found[0] if len(found) == 1 else None


class Recall:
    """What the store knows of one node type or graph, applied to a new table of it. `given` is what the user said."""

    def __init__(self, sheet: Sheet, given: Any, owner: str) -> None:
        state, per = sheet.work.state, NODE if isinstance(given, Nodes) else EDGE
        self._sheet, self._given, self._headings = sheet, given, Headings(sheet)
        self._provenance = Provenance()
        self._tables: dict[str, tuple[str, ...]] = {}  # the stored headings, by leaf
        self._said_to_skip: list[int] = []
        self._by_role: dict[str, str] = {}  # the roles of the stored categories and texts, by leaf
        self._links: dict[str, str] = {}
        records: Mapping[str, Any] = state.node_types if per == NODE else state.graphs
        self._applies = sheet.work.append and owner in records and given.layout in (None, "dense", "list")
        if self._applies:
            self._provenance = (records[owner] if per == NODE else records[owner].meaning).provenance
            tables = schema.tables_per(state, per, owner)
            self._tables = {leaf_of(name): table.meaning.headings for name, table in tables.items()}
            roles = {leaf_of(name): table.meaning.role for name, table in tables.items()}
            self._by_role = {leaf: role for leaf, role in roles.items() if role in (CATEGORIES, ENCODED_TEXT)}
            self._links = stored_links(sheet.work, owner) if per == NODE else {}
            sheet.earlier_date_format = self._provenance.options.get("date_format")
        self.may_add_time = not self._applies or "time" in self._tables

    def _names(self, stored: Sequence[str]) -> list[str]:
        """What this table calls those columns, if it has them all."""
        columns = self._headings.present(stored)
        return list(map(self._headings.name, columns)) if len(columns) == len(stored) else []

    def _roles(self) -> Iterator[tuple[str, Any]]:
        """Fields of the spec, each with the columns that filled it before. It is empty where they are missing."""
        keys, options, fields = self._provenance.keys, self._provenance.options, fields_by_leaf(self._given)
        if isinstance(self._given, Nodes):
            yield "id", "".join(next(filter(None, (self._names([key]) for key in keys)), []))
        elif self._given.src is None and self._given.dst is None:
            yield from zip(("src", "dst"), self._names(keys), strict=False)
        for leaf, field in fields.items():
            names = self._names(self._tables.get(leaf, ()))
            yield field, names[0] if len(names) == 1 and field != "features" else names
        if self._by_role.get("categories") == CATEGORIES:
            yield "categorical", list(map(self._headings.name, self._headings.present(self._tables["categories"])))
        masks = {subset: options[subset] for subset in SUBSETS if self._names([options.get(subset, "")])}
        yield "split", masks or "".join(self._names([options.get("split", "")]))
        # A node table that no import wrote has no column, whatever it is called.
        others = {leaf: stored or [leaf] * isinstance(self._given, Edges) for leaf, stored in self._tables.items()}
        others = {leaf: self._names(stored) for leaf, stored in others.items() if leaf not in fields | self._by_role}
        yield "tables", {leaf: names for leaf, names in others.items() if names and not leaf.endswith("_mask")}

    def _with_links(self) -> Any:
        """What the user said, and the stored links whose columns that leaves free."""
        given, headings = self._given, self._headings
        skipped = headings.find(given.skip or [])
        for heading, name in self._links.items():
            meaning = self._sheet.work.state.graphs[name].meaning
            for column in set(headings.present([heading])).difference(skipped, headings.find(list(given.links or ()))):
                given = replace(given, links={**(given.links or {}), headings.name(column): meaning.ends[1]})
        return given

    def recalled(self, has_labels: bool = False) -> Any:
        """The spec, with the roles that the user left open and that these headings had before."""
        given, headings = self._with_links(), self._headings
        said = set(headings.find(column_fields(given)))
        for leaf in (leaf for leaf, role in self._by_role.items() if role == ENCODED_TEXT):
            if not said.issuperset(headings.present(self._tables[leaf])):
                raise InvalidInputError(
                    f"{self._sheet.origin}: the stored {leaf} was encoded from text; give its encoder again, as in "
                    f"Nodes(..., text={{{self._tables[leaf][0]!r}: encode}})"
                )
        unwanted = ["label"] * has_labels + ["features", "tables"] * (given.features is not None)
        changes = {
            field: names
            for field, names in self._roles()
            if names and getattr(given, field) is None and field not in unwanted
            if said.isdisjoint(headings.find(names))
        }
        taken = said.union(headings.find(changes), *map(headings.present, self._tables.values()))
        if skipped := [column for column in headings.present(self._provenance.skipped) if column not in taken]:
            self._sheet.work.note(f"{self._sheet.origin}: skipped {headings.listed(skipped)}, as before")
            changes["skip"] = list(map(headings.name, [*headings.find(given.skip or []), *skipped]))
        self._said_to_skip = headings.find(changes.get("skip", given.skip) or [])
        return replace(given, **changes)

    def _in_stored_order(self, leaf: str, field: str, columns: list[int]) -> list[int]:
        """Columns without headings, and those that the user named under new ones, go by their order."""
        sheet, stored, is_given = self._sheet, self._tables[leaf], getattr(self._given, field) is not None
        found = self._headings.present(stored)
        if sorted(found) == sorted(columns) and len(found) == len(stored):
            return found
        is_headed = sheet.has_header and not all(heading.startswith("column ") for heading in stored)
        places = [set(self._headings.present([heading])).intersection(columns) for heading in stored]
        is_moved = any(place - {column} for place, column in zip(places, columns, strict=False))
        missing = [heading for heading, place in zip(stored, places, strict=True) if not place]
        if is_headed and missing and (is_moved or not is_given):
            raise InvalidInputError(
                f"{sheet.origin} lacks the column {missing[0]!r} of the stored {leaf}; if it has another heading now, "
                "name all of that table's columns, in their stored order, with `columns=` or in a `schema=`"
            )
        if len(columns) > 1 and not is_given:
            sheet.work.note(f"{sheet.origin}: took {self._headings.listed(columns)} for the {field}, in this order")
        return columns

    def checked(self, spec: Any) -> Any:
        """The complete spec, with each stored table's columns in their stored order."""
        sheet, headings = self._sheet, self._headings
        if not self._applies or spec.layout not in (None, "dense", "list"):
            return spec
        for leaf, field in fields_by_leaf(spec).items():
            columns = headings.find(getattr(spec, field) or [])
            if (
                leaf in self._tables
                and columns
                and (leaf in ("x", "categories") or (field != "time" and len(columns) > 1))
            ):
                spec = replace(spec, **{field: list(map(headings.name, self._in_stored_order(leaf, field, columns)))})
        is_recalled = self._given.features is None and self._given.tables is None and (spec.features or spec.tables)
        for column in headings.find(spec.skip or []) if is_recalled else ():
            is_new = column not in self._said_to_skip and column not in headings.indexes()
            if is_new and sheet.kinds[column] in ("int", "float", "list"):
                raise InvalidInputError(
                    f"{sheet.origin} has the column {headings.name(column)!r}, which the stored "
                    f"{'x lacks' if isinstance(spec, Nodes) else 'edges lack'}; skip it with "
                    f"{saying(skip=headings.name(column))}"
                )
        return spec
