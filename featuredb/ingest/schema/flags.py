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
from ..base.lazy import FLOAT32
from ..base.options import EDGE_ROLES, NODE_ROLES
from ..base.work import Work
from ..formats.sheet import Sheet
from .columns import Headings
from .spec import Edges, Nodes, column_fields


def headings_in(given: Any) -> set[str]:
    """The plain names in these columns, lists and mappings of them. A line that has one is likely the header."""
    if isinstance(given, str):
        return {words.plain_name(part) for part in [given, *re.split(r",|\.\.", given)] if any(map(str.isalpha, part))}
    parts = given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else ()
    return {name for part in parts for name in headings_in(part)}


def edge_type(work: Work) -> tuple[str, ...] | None:
    """From one node type, two, or two with their relation."""
    types = work.use("node_types")
    return None if not types else types if len(types) == 3 else (types[0], "to", types[-1])


def node_type(work: Work, origin: str, names: list[str]) -> str | None:
    """Of the given ones, that which a heading or the file's name says."""
    types = list(dict.fromkeys((edge_type(work) or ())[::2]))
    if len(types) < 2:
        return next(iter(types), None)
    stem = words.plain_name(os.path.basename(origin)).split("_")
    for said in ([words.kind_of_node(name) for name in names[:1]], [*stem, *(word[:-1] for word in stem)]):
        if len(found := [own for own in types if own.lower() in said]) == 1:
            work.note(f"{origin}: read its rows as nodes of the type {found[0]}")
            return found[0]
    raise InvalidInputError(
        f"cannot tell whether {origin} is about {' or '.join(types)}; import it on its own with `node_types=`, "
        "or give a `schema=`"
    )


def from_options(work: Work, sheets: dict[str, Sheet]) -> dict[str, Any]:
    """An `Edges` or `Nodes` for each of the tables "edge_index", "x" and "y", with only what the options say."""
    given: dict[str, dict[str, Any]] = {key: {} for key in sheets}
    headings = {key: Headings(sheet) for key, sheet in sheets.items()}
    for role, columns in work.use("columns").items() if sheets else ():
        keys = ["edge_index"] if role in EDGE_ROLES else ["y", "x"] if role in NODE_ROLES else ["edge_index", "x", "y"]
        keys = [key for key in (["x"] if role in ("features", "categorical") else keys) if key in sheets]
        if not keys:
            raise InvalidInputError(f"the role {role} is for a table of {'edges' if role in EDGE_ROLES else 'nodes'}")
        if role == "skip":
            for column in columns.split(",") if isinstance(columns, str) else columns:
                for key in _having(headings, keys, column):
                    given[key].setdefault(role, []).append(column)
            continue
        for key in _having(headings, keys, columns)[: None if role == "id" else 1]:
            if role in words.SUBSETS:
                given[key]["split"] = {**dict(given[key].get("split") or {}), role: columns}
            else:
                given[key][role.removeprefix("edge_")] = columns
    specs: dict[str, Any] = {}
    for key, sheet in sheets.items():
        keeps = any((sheet.float_dtype([column]) or FLOAT32) != FLOAT32 for column in range(len(sheet.kinds)))
        specs[key] = (Edges if key == "edge_index" else Nodes)(sheet, keep_precision=keeps, **given[key])
    return specs


def _having(headings: dict[str, Headings], keys: list[str], columns: Any) -> list[str]:
    if not (found := [key for key in keys if headings[key].lookup(columns) is not None]):
        headings[keys[0]].find(columns)
    return found


def with_options(work: Work, spec: Any) -> Any:
    """Options that hold for every table fill in what its own entry leaves open."""
    if isinstance(spec, Edges):
        return replace(spec, layout=spec.layout or work.use("edges_format"))
    layout, id_column = work.use("features_format"), work.use("id_column")
    return replace(spec, layout=spec.layout or layout, id=id_column if spec.id is None else spec.id)


def described(work: Work, sheets: dict[str, Sheet]) -> tuple[dict[str, Any], list[Any]]:
    """The schema's entry for each table that has one, and the entries for further files.

    If no entry is for one of these very files, the schema was made for others like them. It then applies by the
    files' names, or else in order.
    """
    if not sheets:
        return {}, []
    entries, work.described = work.described, []
    found: dict[str, Any] = {}

    def match(is_same: Any) -> None:
        for key, sheet in sheets.items():
            if key not in found and (entry := next((e for e in entries if is_same(e, key, sheet)), None)):
                entries.remove(entry)
                found[key] = replace(entry, source=sheet)

    def fits(entry: Any, key: str, sheet: Sheet) -> bool:
        return isinstance(entry, Edges) == (key == "edge_index") or len(sheets) == 1

    def has_columns(entry: Any, key: str, sheet: Sheet) -> bool:
        return fits(entry, key, sheet) and Headings(sheet).lookup(column_fields(entry)) is not None

    match(lambda entry, _, sheet: os.path.abspath(redacted(str(entry.source))) == os.path.abspath(sheet.origin))
    if found:
        return found, entries
    match(lambda entry, _, sheet: os.path.basename(redacted(str(entry.source))) == os.path.basename(sheet.origin))
    for key, sheet in sheets.items():
        if key not in found and len(able := [entry for entry in entries if has_columns(entry, key, sheet)]) > 1:
            raise InvalidInputError(f"{sheet.origin} fits {len(able)} entries of the schema; put its path in one")
        match(lambda entry, own, sheet, key=key: own == key and has_columns(entry, own, sheet))
    if entries and (missed := [sheet.origin for key, sheet in sheets.items() if key not in found]):
        raise InvalidInputError(f"{missed[0]} has the columns of no entry of the schema")
    for entry in entries:
        work.note(f"left out the schema's entry for {redacted(str(entry.source))}, since other files were given")
    return found, []
