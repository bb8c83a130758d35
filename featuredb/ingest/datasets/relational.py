"""A folder with a database's tables. Headings suggest its keys, and the values must bear them out."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import InvalidInputError
from ..assemble.dataset import Dataset
from ..assemble.links import as_link, link_picks, targets_of
from ..assemble.numbering import by_value
from ..assemble.parts import pick_nodes
from ..assemble.tables import add_described
from ..base.words import plain_name
from ..base.work import Work
from ..formats.picking import read_columns
from ..formats.sheet import Sheet
from ..schema.flags import listed
from ..schema.spec import History, Nodes, Task

ROLES = {"skip", "categorical", "time"}
"""Those that `columns=` may give, in each table that has the heading."""
_KEY = re.compile(r"(.*_)?(id|key)")
_STOPS = "which stops an import without this schema"
_PLURALS = [("s", ""), ("es", ""), ("ies", "y")]


@dataclass
class _KeyedTable:
    type: str
    sheet: Sheet
    key: int | None = None
    ids: Any = None  # in a dry run, which verifies them

    @property
    def key_names(self) -> set[str]:
        """What other tables would call its key: `customer_id` for `customers`."""
        name = plain_name(self.type)
        stems = {name, *(name.removesuffix(many) + one for many, one in _PLURALS if name.endswith(many))}
        return {stem + ending for stem in stems for ending in ("_id", "id", "_key")}

    def named_key(self) -> int | None:
        names = self.sheet.names
        return next((names.index(name) for name in ["id", *sorted(self.key_names)] if name in names), None)


def _suggested_links(table: _KeyedTable, tables: list[_KeyedTable]) -> dict[int, _KeyedTable]:
    """Columns headed as one table's key, with any words in front: `billing_address_id`. The longest match counts."""
    found = {}
    keyed = [(name, other) for other in tables for name in other.key_names]
    for column, heading in enumerate(table.sheet.names):
        matches = [(name, other) for name, other in keyed if heading == name or heading.endswith(f"_{name}")]
        longest = max((len(name) for name, _ in matches), default=0)
        targets = [other for name, other in matches if len(name) == longest]
        if len(targets) == 1 and not (targets[0] is table and column == (table.named_key() or 0)):
            found[column] = targets[0]
    return found


def _take_key(work: Work, table: _KeyedTable, suggested: dict[int, _KeyedTable]) -> None:
    """A key that is headed as the table's own must hold. Any other first column is one only if it does, and is no
    foreign key, which may be distinct by chance."""
    named = table.named_key()
    if named is not None and not work.dry_run:  # the import itself checks it
        table.key = named
        return
    if named is None and (0 in suggested or not _KEY.fullmatch(table.sheet.names[0])):
        return
    try:
        (table.ids,) = read_columns(table.sheet, pick_nodes(table.sheet, named or 0, table.type))
        by_value(work, [table.ids], [], "").refuse_repeats(table.ids)
    except InvalidInputError as error:
        if named is not None:
            work.note(f"{table.sheet.name(named)} is no key of {table.type}, {_STOPS}: {error}")
        return
    table.key = named or 0


def _holds(work: Work, table: _KeyedTable, column: int, target: _KeyedTable) -> bool:
    """Whether the link is to be made. Only a dry run finds out here; an import stops at a key that names no row."""
    said = f"{table.sheet.name(column)} of {table.type} is no link to {target.type}"
    if target.key is None:
        work.note(f"{said}, which has no key")
        return False
    if not work.dry_run:
        return True
    try:
        found = read_columns(table.sheet, *link_picks(table.sheet, column, target.type))
        link = as_link(table.sheet, column, (table.type, target.type), work.dangling, *found)
        if targets_of(work, link, by_value(work, [target.ids], [link.keys], "")).all(lambda chunk: np.less(chunk, 0)):
            work.note(f"{said}: none of its values names a row")
            return False
    except InvalidInputError as error:
        work.note(f"{said}, {_STOPS}: {error}")
        return False
    return True


def _with_said(work: Work, spec: Nodes) -> Nodes:
    """With the roles that `columns=` gives to its headings."""
    sheet = spec.source
    for role, given in work.columns.items():
        columns = sheet.present(listed(given))
        if columns:
            names: Any = list(map(sheet.name, sheet.find(getattr(spec, role) or []) + columns))
            spec = replace(spec, **{role: names})
    return spec


def _proposed(work: Work, table: _KeyedTable, suggested: dict[int, _KeyedTable]) -> Nodes:
    """A column that is headed like a key is never a feature."""
    sheet = table.sheet
    said = {column for given in work.columns.values() for column in sheet.present(listed(given))}
    suggested = {column: target for column, target in suggested.items() if column not in said}
    links = {column: target.type for column, target in suggested.items() if _holds(work, table, column, target)}
    like_keys = [column for column, name in enumerate(sheet.names) if _KEY.fullmatch(name) or column in suggested]
    idle = [table.sheet.name(column) for column in like_keys if column != table.key and column not in {*links, *said}]
    if idle:
        work.note(f"{sheet.origin}: skipped {', '.join(idle)}: headed like keys, but linked to no table")
    return Nodes(
        sheet,
        type=table.type,
        id=False if table.key is None else table.sheet.name(table.key),
        links={table.sheet.name(column): target for column, target in links.items()} or None,
        skip=idle or None,
        keep_precision=sheet.has_own_precision(),
    )


def _described_specs(work: Work, sheets: dict[str, Sheet]) -> list[Any] | None:
    """The schema's entries, if it has one for each table."""
    entries: dict[Any, Any] = {entry.type: entry for entry in work.described if isinstance(entry, Nodes)}
    entries |= {entry.name: entry for entry in work.described if isinstance(entry, History | Task)}
    if len(entries) < len(work.described) or not sheets.keys() <= entries.keys():
        return None
    work.described = []
    for name in sorted(entries.keys() - sheets.keys()):
        work.note(f"left out the schema's entry for {name}, since the folder has no such table")
    return [replace(entries[name], source=sheet) for name, sheet in sheets.items()]


def _specs(work: Work, sheets: dict[str, Sheet]) -> list[Any] | None:
    if work.described:
        return _described_specs(work, sheets)
    if work.append:
        if not sheets.keys() & work.state.node_types.keys():
            return None
        strangers = sheets.keys() - work.state.node_types.keys()
        if strangers:
            origin = sheets[min(strangers)].origin
            raise InvalidInputError(f"the store has no nodes for {origin}; describe it in a `schema=`")
        return [Nodes(sheet, type=name) for name, sheet in sheets.items()]
    tables = [_KeyedTable(name, sheet) for name, sheet in sheets.items()]
    suggested = [_suggested_links(table, tables) for table in tables]
    if len(tables) < 2 or not any(suggested):
        return None
    for table, links in zip(tables, suggested, strict=True):
        _take_key(work, table, links)
    return [_proposed(work, table, links) for table, links in zip(tables, suggested, strict=True)]


def read(work: Work, sheets: dict[str, Sheet]) -> Dataset | None:
    """Each table is a node type, named as its file. None unless headings, the schema or the store relate them."""
    specs = _specs(work, sheets) if sheets and all(sheet.has_header for sheet in sheets.values()) else None
    if specs is None:
        return None
    for given in work.use("columns").values():
        for heading in listed(given):
            if not any(sheet.present([heading]) for sheet in sheets.values()):
                raise InvalidInputError(f"none of {', '.join(sheets)} has the column {heading!r}")
    dataset = Dataset()
    add_described(work, dataset, [_with_said(work, spec) if isinstance(spec, Nodes) else spec for spec in specs])
    return dataset
