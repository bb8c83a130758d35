"""A folder with a database's tables. Headings suggest its keys, and the values must bear them out."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import InvalidInputError
from ..assemble.dataset import Dataset
from ..assemble.links import targets_of
from ..assemble.numbering import by_value, refuse_repeats
from ..assemble.parts import read_ids, read_link
from ..assemble.tables import add_described
from ..base.lazy import FLOAT32
from ..base.texts import Ids
from ..base.words import plain_name
from ..base.work import Work
from ..formats.sheet import Sheet
from ..schema.columns import Headings
from ..schema.spec import History, Nodes, Task

ROLES = {"skip", "categorical", "time"}
"""Those that `columns=` may give, in each table that has the heading."""
_KEY = re.compile(r"(.*_)?(id|key)")
_PLURALS = [("s", ""), ("es", ""), ("ies", "y")]


@dataclass
class _KeyedTable:
    type: str
    sheet: Sheet
    key: int | None = None
    ids: Ids | None = None  # once they are verified

    @property
    def key_names(self) -> set[str]:
        """What other tables would call its key: `customer_id` for `customers`."""
        name = plain_name(self.type)
        stems = {name, *(name.removesuffix(many) + one for many, one in _PLURALS if name.endswith(many))}
        return {stem + ending for stem in stems for ending in ("_id", "id", "_key")}

    def named_key(self) -> int | None:
        names = self.sheet.names
        return next((names.index(name) for name in ["id", *sorted(self.key_names)] if name in names), None)

    def heading(self, column: int) -> str:
        return Headings(self.sheet).name(column)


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


def _distinct_ids(work: Work, table: _KeyedTable, column: int) -> Ids:
    (ids,) = read_ids(table.sheet, {column: table.type})
    numbering = by_value(work, [ids], [], "")
    refuse_repeats(ids, numbering.rows[0], numbering.count)
    return ids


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
        table.ids = _distinct_ids(work, table, named or 0)
    except InvalidInputError as error:
        if named is not None:
            work.note(
                f"{table.heading(named)} is no key of {table.type}, which stops an import without this schema: {error}"
            )
        return
    table.key = named or 0


def _holds(work: Work, table: _KeyedTable, column: int, target: _KeyedTable) -> bool:
    """Whether the link is to be made. Only a dry run finds out here; an import stops at a key that names no row."""
    said = f"{table.heading(column)} of {table.type} is no link to {target.type}"
    if target.key is None:
        work.note(f"{said}, which has no key")
        return False
    if not work.dry_run:
        return True
    assert target.ids is not None
    try:
        link = read_link(table.sheet, table.type, column, target.type, work.dangling)
        rows = by_value(work, [target.ids], [link.keys], "").rows[1]
        if targets_of(work, link, rows).all(lambda chunk: np.less(chunk, 0)):
            work.note(f"{said}: none of its values names a row")
            return False
    except InvalidInputError as error:
        work.note(f"{said}, which stops an import without this schema: {error}")
        return False
    return True


def _said(work: Work, sheet: Sheet) -> dict[str, list[int]]:
    """The columns to which `columns=` gives each role."""
    return {role: Headings(sheet).present(_headings_in(given)) for role, given in work.columns.items()}


def _headings_in(given: Any) -> list[str]:
    return list(map(str, given if isinstance(given, list | tuple) else str(given).split(",")))


def _with_said(work: Work, spec: Nodes) -> Nodes:
    headings = Headings(spec.source)
    changes: dict[str, Any] = {}
    for role, columns in _said(work, spec.source).items():
        if columns:
            changes[role] = list(map(headings.name, [*headings.find(getattr(spec, role) or []), *columns]))
    return replace(spec, **changes)


def _proposed(work: Work, table: _KeyedTable, suggested: dict[int, _KeyedTable]) -> Nodes:
    """A column that is headed like a key is never a feature."""
    sheet = table.sheet
    said = {column for columns in _said(work, sheet).values() for column in columns}
    suggested = {column: target for column, target in suggested.items() if column not in said}
    links = {column: target.type for column, target in suggested.items() if _holds(work, table, column, target)}
    like_keys = [column for column, name in enumerate(sheet.names) if _KEY.fullmatch(name) or column in suggested]
    idle = [table.heading(column) for column in like_keys if column != table.key and column not in {*links, *said}]
    if idle:
        work.note(f"{sheet.origin}: skipped {', '.join(idle)}: headed like keys, but linked to no table")
    return Nodes(
        sheet,
        type=table.type,
        id=False if table.key is None else table.heading(table.key),
        links={table.heading(column): target for column, target in links.items()} or None,
        skip=idle or None,
        keep_precision=any((sheet.float_dtype([column]) or FLOAT32) != FLOAT32 for column in range(len(sheet.kinds))),
    )


def _specs(work: Work, sheets: dict[str, Sheet]) -> list[Any] | None:
    if work.described:
        entries: dict[Any, Any] = {entry.type: entry for entry in work.described if isinstance(entry, Nodes)}
        entries |= {entry.name: entry for entry in work.described if isinstance(entry, History | Task)}
        if len(entries) < len(work.described) or not sheets.keys() <= entries.keys():
            return None
        work.described = []
        for name in entries.keys() - sheets.keys():
            work.note(f"left out the schema's entry for {name}, since the folder has no such table")
        return [replace(entries[name], source=sheet) for name, sheet in sheets.items()]
    if work.append:
        if not sheets.keys() & work.state.node_types.keys():
            return None
        if strangers := sorted(sheets.keys() - work.state.node_types.keys()):
            raise InvalidInputError(
                f"the store has no nodes for {sheets[strangers[0]].origin}; describe it in a `schema=`"
            )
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
    for heading in (own for given in work.use("columns").values() for own in _headings_in(given)):
        if not any(Headings(sheet).present([heading]) for sheet in sheets.values()):
            raise InvalidInputError(f"none of {', '.join(sheets)} has the column {heading!r}")
    dataset = Dataset()
    add_described(work, dataset, [_with_said(work, spec) if isinstance(spec, Nodes) else spec for spec in specs])
    return dataset
