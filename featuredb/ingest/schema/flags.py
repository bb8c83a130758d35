"""What the options and a schema's entries say about tables that were given by their role."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..._urls import redacted
from ...errors import InvalidInputError
from ..base import words
from ..base.options import EDGE_ROLES, NODE_ROLES
from ..base.work import Work
from ..formats.sheet import Sheet
from .spec import Edges, Nodes, column_fields


def headings_in(given: Any) -> set[str]:
    """The plain names in these columns, lists and mappings of them. A line that has one is likely the header."""
    if isinstance(given, str):
        return {words.plain_name(part) for part in [given, *re.split(r",|\.\.", given)] if any(map(str.isalpha, part))}
    if isinstance(given, Mapping):
        given = list(given.values())
    return set().union(*map(headings_in, given)) if isinstance(given, list | tuple) else set()


def listed(columns: Any) -> list[str]:
    """Of one role in `columns=`."""
    return list(map(str, columns if isinstance(columns, list | tuple) else str(columns).split(",")))


def edge_type(work: Work) -> tuple[str, ...] | None:
    """From one node type, two, or two with their relation."""
    types = work.use("node_types")
    if not types:
        return None
    return types if len(types) == 3 else (types[0], "to", types[-1])


def node_type(work: Work, origin: str, names: list[str]) -> str | None:
    """Of the given ones, that which a heading or the file's name says."""
    types = list(dict.fromkeys((edge_type(work) or ())[::2]))
    if len(types) < 2:
        return next(iter(types), None)
    stem = words.plain_name(os.path.basename(origin)).split("_")
    for said in ([words.kind_of_node(name) for name in names[:1]], [*stem, *(word[:-1] for word in stem)]):
        found = [name for name in types if name.lower() in said]
        if len(found) == 1:
            work.note(f"{origin}: read its rows as nodes of the type {found[0]}")
            return found[0]
    raise InvalidInputError(
        f"cannot tell whether {origin} is about {' or '.join(types)}; import it on its own with `node_types=`, "
        "or give a `schema=`"
    )


def _tables_with(sheets: dict[str, Sheet], role: str, columns: Any) -> list[str]:
    """The keys of the tables in which these columns get that role."""
    if role in EDGE_ROLES:
        keys = ["edge_index"]
    elif role in ("features", "categorical"):
        keys = ["x"]
    else:
        keys = ["y", "x"] if role in NODE_ROLES else ["edge_index", "x", "y"]
    keys = [key for key in keys if key in sheets]
    if not keys:
        raise InvalidInputError(f"the role {role} is for a table of {'edges' if role in EDGE_ROLES else 'nodes'}")
    found = [key for key in keys if sheets[key].has(columns)]
    if not found:
        return keys[:1]  # reading it then names the missing column
    return found if role in ("id", "skip") else found[:1]


def _add_role(fields: dict[str, Any], role: str, columns: Any) -> None:
    if role == "skip":
        fields.setdefault(role, []).append(columns)
    elif role in words.SUBSETS and isinstance(fields.setdefault("split", {}), dict):
        fields["split"][role] = columns
    elif role in words.SUBSETS or role in fields:
        raise InvalidInputError("a split is one column of words, or a mask for each part, but not both")
    else:
        fields[role.removeprefix("edge_")] = columns


def from_options(work: Work, sheets: dict[str, Sheet]) -> dict[str, Any]:
    """An `Edges` or `Nodes` for each of the tables "edge_index", "x" and "y", with only what the options say."""
    if not sheets:
        return {}
    given: dict[str, dict[str, Any]] = {key: {} for key in sheets}
    for role, columns in work.use("columns").items():
        for part in listed(columns) if role == "skip" else [columns]:
            for key in _tables_with(sheets, role, part):
                _add_role(given[key], role, part)
    return {
        key: (Edges if key == "edge_index" else Nodes)(sheet, keep_precision=sheet.has_own_precision(), **given[key])
        for key, sheet in sheets.items()
    }


def with_option(work: Work, spec: Any, field: str, option: str) -> Any:
    """An option that holds for every table fills in what its own entry leaves open. One that the entry contradicts is
    not used."""
    said = getattr(spec, field)
    if said is None:
        return replace(spec, **{field: work.use(option)})
    if getattr(work, option) == (said is not False if field == "id" else said):
        work.use(option)
    return spec


def described(work: Work, sheets: dict[str, Sheet]) -> tuple[dict[str, Any], list[Any]]:
    """The schema's entry for each table that has one, and the entries for further files.

    If no entry is for one of these very files, the schema was made for others like them. It then applies by the
    files' names, or else in order.
    """
    if not sheets:
        return {}, []
    entries = work.described
    work.described = []
    found: dict[str, Any] = {}

    def match(key: str, able: list[Any]) -> None:
        if able and key not in found:
            entries.remove(able[0])
            found[key] = replace(able[0], source=sheets[key])

    for same in (os.path.abspath, os.path.basename):
        for key, sheet in sheets.items():
            match(key, [entry for entry in entries if same(redacted(str(entry.source))) == same(sheet.origin)])
        if found and same is os.path.abspath:
            return found, entries
    for key in [key for key in sheets if key not in found]:
        fitting = [entry for entry in entries if isinstance(entry, Edges) == (key == "edge_index") or len(sheets) == 1]
        able = [entry for entry in fitting if sheets[key].has(column_fields(entry))]
        if len(able) > 1:
            raise InvalidInputError(f"{sheets[key].origin} fits {len(able)} entries of the schema; put its path in one")
        match(key, able)
    missed = [sheet.origin for key, sheet in sheets.items() if key not in found]
    if entries and missed:
        raise InvalidInputError(f"{missed[0]} has the columns of no entry of the schema")
    for entry in entries:
        work.note(f"left out the schema's entry for {redacted(str(entry.source))}, since other files were given")
    return found, []
