"""Proposes what the columns of a table of features or labels mean."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from ...errors import InvalidInputError
from ..base import limits, words
from ..base.lazy import LazyArray, is_whole
from ..base.options import saying
from ..base.texts import Ids, Texts
from ..formats.cells import Cells
from ..formats.kinds import cell_kind
from ..formats.picking import Pick, pick_exact, read_columns
from .roles import Roles

_NUMBERS = ("int", "float", "list")
_LEAST_DISTINCT_SHARE = 0.9  # a column of ids may have a few repeats, which are faults to report
_FEW_ROWS = 10  # in fewer, any repeat says that they are no ids


def _are_counts(values: LazyArray) -> bool:
    return values.all(lambda chunk: (chunk >= 0) & (chunk.dtype.kind == "i" or is_whole(chunk)))


def _take_coo(roles: Roles) -> None:
    """Where the rows are (node, feature, value)."""
    sheet = roles.sheet
    layout = roles.spec.layout
    columns = roles.get("id", []) + roles.free
    if layout == "dense" or roles.is_closed or ("label" in roles and layout is None):
        return
    node, feature, value = (
        [column for column in columns if pattern.fullmatch(sheet.names[column])][:1]
        for pattern in (words.NODE_ID, words.FEATURE, words.VALUE)
    )
    found = node + feature + value
    numeric = [column for column in columns if column in found or sheet.kinds[column] != "text"]
    if len(set(found)) == len(numeric) == 3 and sheet.kinds[found[1]] == "int":
        columns = found
    elif layout != "coo":
        return _ask_if_coo(roles, columns, feature)
    elif len(columns) not in (2, 3):
        raise InvalidInputError(f"{sheet.origin} has {len(columns)} columns, not (node, feature, value)")
    roles.take("id", columns[0])
    roles.take("features", *columns[1:])
    roles.set(layout="coo")


def _ask_if_coo(roles: Roles, columns: list[int], feature: list[int]) -> None:
    sheet = roles.sheet
    if len(columns) != 3 or sheet.kinds[columns[0]] not in ("int", "text") or sheet.kinds[columns[1]] != "int":
        return
    if sheet.has_header and (feature != columns[1:2] or sheet.names[columns[1]][-1].isdigit()):
        return
    nodes, features = read_columns(sheet, Pick(columns[:1], Cells.classes), pick_exact(sheet, columns[1:2]))
    if nodes.value_count < len(nodes) and _are_counts(features):
        raise InvalidInputError(
            f"{sheet.where(0)}: three columns could be three features or (node, feature, value); "
            "pass `features_format='dense'` or `features_format='coo'`"
        )


def _take_headed_id(roles: Roles) -> None:
    sheet = roles.sheet
    names = sheet.names
    indexes = roles.indexes()
    columns = sorted({*roles.free, *indexes})
    if not columns or len(sheet.kinds) < 2:
        if roles.spec.id:
            raise roles.ask("no column is left for the ids that `id_column=True` says it has")
        return
    able = [c for c in roles.free if not words.LABEL.fullmatch(names[c]) and sheet.kinds[c] != "list"]
    plain = [column for column in able if words.PLAIN_ID.fullmatch(names[column])]
    typed = [c for c in able if names[c].endswith("id") and words.kind_of_node(names[c]) == roles.spec.type]
    declared = [c for c in sheet.declared.index_columns if c in able and len(sheet.declared.index_columns) == 1]
    first = min(roles.used().difference(roles.get("skip", ())).union(columns))
    found = plain or typed or declared or (columns if roles.spec.id else [])
    if found:
        roles.take("id", found[0])
    elif first in able and (words.NODE_ID.fullmatch(names[first]) or sheet.kinds[first] == "text"):
        roles.take("id", first)
        roles.note(f"read {sheet.title(first)} as node ids; {saying(id='NAME')} or `id_column=False` says otherwise")
    elif len(indexes) == 1 and not names[indexes[0]]:
        roles.take("id", *indexes)


def _holds_ids(roles: Roles, column: int, ends: Sequence[Ids], is_subset: bool) -> bool:
    """Of a first column of whole numbers. Shuffled row numbers may be ranks, unless they are headed as nodes."""
    sheet = roles.sheet
    name = sheet.names[column]
    are_names = any(isinstance(end, Texts) and not end.are_numbers for end in ends)
    if are_names or "text" in map(cell_kind, sheet.sample(column)):
        return True
    ids = read_columns(sheet, pick_exact(sheet, [column]))[0].flat()
    if len(ids) < 2 or not _are_counts(ids):
        return False
    head = next(ids.chunks())
    largest = ids.max()
    if is_subset and largest > 1:  # a repeat among those is reported later, with its line
        return True
    count = len(np.unique(head))
    if count < len(head) and (count < _LEAST_DISTINCT_SHARE * len(head) or len(head) < _FEW_ROWS):
        return False
    is_in_order = (np.diff(head) == 1).all() and not words.MEASURE.fullmatch(name)
    is_headed = name.endswith("id") or name == roles.spec.type or words.is_kind_of_node(words.kind_of_node(name))
    counts_rows = largest in (len(ids) - 1, len(ids)) and (is_in_order or is_headed)
    is_needed = any(isinstance(end, LazyArray) and end.max() > len(ids) for end in ends)  # no order would fit
    if not (is_subset or counts_rows or is_needed):
        raise InvalidInputError(
            f"{sheet.where(0)}: cannot tell whether the first column holds node ids or values; "
            "pass `id_column=True` or `id_column=False`"
        )
    return True


def _take_unheaded_id(roles: Roles, ends: Sequence[Ids], is_subset: bool = False) -> None:
    """`is_subset` allows for nodes without a row."""
    columns = sorted([*roles.of_kind(*_NUMBERS), *roles.get("features", ())])
    if "id" in roles or len(columns) < 2 or columns[0] not in roles.of_kind("int"):
        return
    stems = {re.sub(r"\d+", "", roles.sheet.names[column]) for column in columns[:2]}  # one for f0 and f1
    if not (roles.sheet.has_header and len(stems) == 1) and _holds_ids(roles, columns[0], ends, is_subset):
        roles.take("id", columns[0])
        roles.note("read the first column as node ids; `id_column=False` keeps it as values")


def _headed_label(roles: Roles) -> list[int]:
    """One column, or none. Others that are headed like labels are no features either."""
    sheet = roles.sheet
    found = roles.named(words.LABEL)
    if any(name == "x" and kind != "list" for name, kind in zip(sheet.names, sheet.kinds, strict=True)):
        found = [column for column in found if sheet.names[column] != "y"]  # coordinates
    if not sheet.has_header and len(sheet.filled()) > 1 and sheet.filled()[-1] in roles.of_kind("text"):
        found = sheet.filled()[-1:]
    roles.leave(found)
    return [column for column in found if sheet.names[column] in ("label", "y")][:1] or found


def _take_one_label(roles: Roles, found: list[int]) -> None:
    if len(found) != 1:
        options = " or ".join(saying(label=roles.sheet.name(column)) for column in found[: limits.LISTED_NAMES])
        raise roles.ask(f"cannot tell which column holds the labels; pass {options or saying(label='NAME')}")
    roles.take("label", *found)


def _take_time(roles: Roles, may_add_time: bool) -> None:
    names = roles.sheet.names
    dates = list(filter(roles.has_plain_dates, roles.named(words.TIME, "time")))
    if len(dates) == 1:
        return roles.take_dates(*dates)
    shared = [column for column in roles.get("features", ()) if words.INSTANT_OR_FEATURE.fullmatch(names[column])]
    numbers = {names[column]: column for column in roles.of_kind("int", "float") + shared}
    name = words.likeliest_time(list(numbers)) if may_add_time else None
    if name and words.INSTANT_OR_FEATURE.fullmatch(name):  # so it stays free to be a feature too
        roles["time"] = [numbers[name]]
        roles.note(f"read {name} as the nodes' time")
    elif name:
        roles.take("time", numbers[name])
        roles.note(f"read {name} as the nodes' time, not as a feature")


def _take_features(roles: Roles, ends: Sequence[Ids], labels: set[str] | None, may_add_time: bool) -> None:
    headed = _headed_label(roles)
    if headed and "label" not in roles and labels is None:
        _take_one_label(roles, headed)
        roles.note(f"read {roles.sheet.listed(headed)} as labels, not as a feature")
    roles.leave([column for column in roles.free if roles.sheet.names[column] in (labels or ())])
    if "time" not in roles:
        _take_time(roles, may_add_time)
    _take_unheaded_id(roles, ends)
    if not roles.is_closed:
        roles.take("features", *roles.numbers())


def _take_label(roles: Roles, ends: Sequence[Ids]) -> None:
    sheet = roles.sheet
    names = sheet.names
    if "label" not in roles and len(roles.free) == 1 and roles.named(words.PLAIN_ID):
        raise InvalidInputError(f"{sheet.origin} has a column of ids, but none of labels")
    headed = _headed_label(roles)
    if headed and "label" not in roles:
        _take_one_label(roles, headed)
    if "label" in roles:
        first = roles.of_kind("int", "text")[:1]
        if "id" not in roles and first and first < roles["label"]:
            roles.take("id", *first)
        return
    if len(roles.free) == 2 and roles.of_kind("text") == roles.free[1:] and "id" not in roles:
        roles.take("id", roles.free[0])
    _take_unheaded_id(roles, ends, is_subset=len(roles.of_kind(*_NUMBERS)) == 2)
    is_alone = len(roles.free) == 1
    numbers = [c for c in roles.of_kind(*_NUMBERS) if is_alone or not words.NODE_ID.fullmatch(names[c])]
    texts = [c for c in roles.of_kind("text") if is_alone or not words.PROSE.fullmatch(names[c])]
    if numbers and not texts and (not sheet.has_header or len(set(map(roles.is_binary, numbers))) == 1):
        roles.take("label", *numbers)
    else:
        _take_one_label(roles, sorted(numbers + texts))
    if not is_alone:
        roles.note(f"read {sheet.listed(numbers + texts)} as the labels; {saying(label='NAME')} says otherwise")


def _ask_about_ids(roles: Roles) -> None:
    """Rows go by their order only if no column that is left over could say which node each is for."""
    sheet = roles.sheet
    for column in [*roles.of_kind("int", "text"), *roles.indexes()]:
        is_prose = sheet.kinds[column] == "text" and any(" " in cell for cell in sheet.sample(column))
        if not is_prose and 1 < len(roles.words_in(column)) == len(sheet.sample(column)):
            name = sheet.name(column)
            raise roles.ask(f"{name} could hold the nodes' ids; pass {saying(id=name)}, or `id_column=False`")


def propose_nodes(roles: Roles, ends: Sequence[Ids], leaf: str, labels: set[str] | None, may_add_time: bool) -> None:
    """Fills in all that is open.

    `leaf` is "y" for a table of labels. `labels` are the plain headings of those in another table, if there is one.
    `ends` are the edges' ids.
    """
    if leaf == "x":
        _take_coo(roles)
    if "id" not in roles:
        _take_headed_id(roles)
    if leaf == "y" or roles.spec.layout != "coo":
        roles.leave(set(roles.indexes()).difference(roles.named(words.LABEL)))
        roles.take_split()
        if leaf == "x":
            _take_features(roles, ends, labels, may_add_time)
        else:
            _take_label(roles, ends)
        if "id" not in roles:
            _ask_about_ids(roles)
    roles.setdefault("features", [])
    roles.finish()
