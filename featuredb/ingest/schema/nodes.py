"""Proposes what the columns of a table of features or labels mean."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...errors import InvalidInputError
from ..base import words
from ..base.lazy import FLOAT64, LazyArray, is_whole
from ..base.options import saying
from ..base.texts import Ids, Texts
from ..formats.kinds import cell_kind
from ..formats.picking import Pick, read_columns
from ..formats.sheet import Sheet
from .columns import Draft
from .spec import Nodes, column_fields

_NUMBERS = ("int", "float", "list")


def _take_coo(draft: Draft[Nodes]) -> bool:
    """Whether the rows are (node, feature, value)."""
    sheet, spec, columns = draft.sheet, draft.spec, draft.free
    if spec.layout == "dense" or draft.is_closed or (spec.label is not None and spec.layout is None):
        return spec.layout == "coo"
    if spec.id is not None and not isinstance(spec.id, bool):
        columns = [draft.headings.one(spec.id), *columns]
    named = [
        [column for column in columns if pattern.fullmatch(sheet.names[column])][:1]
        for pattern in (words.NODE_ID, words.FEATURE, words.VALUE)
    ]
    found = [column for own in named for column in own]
    numeric = [column for column in columns if column in found or sheet.kinds[column] != "text"]
    if len(set(found)) == len(numeric) == 3 and sheet.kinds[found[1]] == "int":
        columns = found
    elif spec.layout != "coo":
        _ask_if_coo(draft, columns, named[1])
        return False
    elif len(columns) not in (2, 3):
        raise InvalidInputError(f"{sheet.origin} has {len(columns)} columns, not (node, feature, value)")
    draft.take("id", columns[0])
    draft.take("features", columns[1:])
    draft.set(layout="coo")
    return True


def _ask_if_coo(draft: Draft[Nodes], columns: list[int], feature: list[int]) -> None:
    sheet = draft.sheet
    if len(columns) != 3 or sheet.kinds[columns[0]] not in ("int", "text") or sheet.kinds[columns[1]] != "int":
        return
    if sheet.has_header and (feature != columns[1:2] or sheet.names[columns[1]][-1].isdigit()):
        return
    nodes, features = read_columns(
        sheet, Pick(columns[:1], "text", optional=True), Pick(columns[1:2], "exact", optional=True)
    )
    if nodes.value_count < len(nodes) and features.all(lambda chunk: is_whole(chunk) & (chunk >= 0)):
        raise InvalidInputError(
            f"{sheet.where(0)}: three columns could be three features or (node, feature, value); "
            "pass `features_format='dense'` or `features_format='coo'`"
        )


def _take_headed_id(draft: Draft[Nodes]) -> None:
    sheet, names = draft.sheet, draft.sheet.names
    columns = sorted({*draft.free, *draft.indexes})
    if not columns or len(sheet.kinds) < 2:
        return
    able = [c for c in draft.free if not words.LABEL.fullmatch(names[c]) and sheet.kinds[c] != "list"]
    plain = [column for column in able if words.PLAIN_ID.fullmatch(names[column])]
    typed = [c for c in able if names[c].endswith("id") and words.kind_of_node(names[c]) == draft.spec.type]
    declared = [c for c in sheet.declared.index_columns if c in able and len(sheet.declared.index_columns) == 1]
    first = min([*columns, *draft.headings.find(column_fields(replace(draft.spec, skip=None)))])
    if found := plain or typed or declared or columns[:1] * (draft.spec.id is True):
        draft.take("id", found[0])
    elif first in able and (words.NODE_ID.fullmatch(names[first]) or sheet.kinds[first] == "text"):
        draft.take("id", first)
        draft.note(f"read {sheet.title(first)} as node ids; {saying(id='NAME')} or `id_column=False` says otherwise")
    elif len(draft.indexes) == 1 and not names[draft.indexes[0]]:
        draft.take("id", draft.indexes[0])


def _take_unheaded_id(draft: Draft[Nodes], ends: Sequence[Ids], is_subset: bool = False) -> None:
    """Whole numbers in the first column may be ids. `is_subset` allows for nodes without a row."""
    sheet = draft.sheet
    columns = sorted([*draft.of_kind(*_NUMBERS), *draft.headings.find(draft.spec.features or [])])
    if draft.spec.id is not None or len(columns) < 2 or columns[0] not in draft.of_kind("int"):
        return
    if sheet.has_header and len({re.sub(r"\d+", "", sheet.names[column]) for column in columns[:2]}) == 1:
        return  # its heading belongs with the next one's, as f0 does with f1
    are_names = any(isinstance(own, Texts) and not own.are_numbers for own in ends)
    if are_names or "text" in map(cell_kind, sheet.sample(columns[0])):
        return _take_first(draft, columns)
    ids = read_columns(sheet, Pick(columns[:1], "exact", optional=True))[0].flat()
    if len(ids) < 2 or not ids.all(lambda chunk: (chunk >= 0) & (is_whole(chunk) if ids.dtype == FLOAT64 else True)):
        return
    head = next(ids.chunks())
    count, largest = len(np.unique(head)), ids.max()
    if not (is_subset and largest > 1):  # a repeat among those is reported later, with its line
        if count < len(head) and (count < 0.9 * len(head) or len(head) < 10):
            return
        counts_rows = largest in (len(ids) - 1, len(ids)) and not words.MEASURE.fullmatch(sheet.names[columns[0]])
        is_needed = any(isinstance(own, LazyArray) and own.max() > len(ids) for own in ends)  # no order would fit
        if not (is_subset or counts_rows or is_needed):
            raise InvalidInputError(
                f"{sheet.where(0)}: cannot tell whether the first column holds node ids or values; "
                "pass `id_column=True` or `id_column=False`"
            )
    return _take_first(draft, columns)


def _take_first(draft: Draft[Nodes], columns: list[int]) -> None:
    draft.take("id", columns[0])
    draft.note("read the first column as node ids; `id_column=False` keeps it as values")


def _headed_label(draft: Draft[Nodes]) -> list[int]:
    """One column, or none. Others that are headed like labels are no features either."""
    sheet = draft.sheet
    found = draft.named(words.LABEL)
    if any(name == "x" and kind != "list" for name, kind in zip(sheet.names, sheet.kinds, strict=True)):
        found = [column for column in found if sheet.names[column] != "y"]  # coordinates
    if not sheet.has_header and len(sheet.filled()) > 1 and sheet.filled()[-1] in draft.of_kind("text"):
        found = sheet.filled()[-1:]
    draft.leave(*found)
    return [column for column in found if sheet.names[column] in ("label", "y")][:1] or found


def _take_one_label(draft: Draft[Nodes], found: list[int]) -> None:
    if len(found) != 1:
        options = " or ".join(saying(label=draft.headings.name(column)) for column in found[:8])
        raise draft.ask(f"cannot tell which column holds the labels; pass {options or saying(label='NAME')}")
    draft.take("label", found[0])


def _take_time(draft: Draft[Nodes], may_add_time: bool) -> None:
    sheet = draft.sheet
    dates = list(filter(draft.has_plain_dates, draft.named(words.TIME, "time")))
    if len(dates) == 1:
        return draft.take_dates(dates[0])
    features = draft.headings.find(draft.spec.features or [])
    columns = draft.of_kind("int", "float") + [
        c for c in features if words.INSTANT_OR_FEATURE.fullmatch(sheet.names[c])
    ]
    numbers = {sheet.names[column]: column for column in columns}
    if may_add_time and (name := words.likeliest_time(list(numbers))):
        is_feature_too = words.INSTANT_OR_FEATURE.fullmatch(name)
        draft.set(time=draft.headings.name(numbers[name]))
        draft.leave(*[] if is_feature_too else [numbers[name]])
        draft.note(f"read {name} as the nodes' time" + ", not as a feature" * (not is_feature_too))


def _take_features(draft: Draft[Nodes], ends: Sequence[Ids], labels: set[str] | None, may_add_time: bool) -> None:
    headed = _headed_label(draft)
    if headed and draft.spec.label is None and labels is None:
        _take_one_label(draft, headed)
        draft.note(f"read {draft.spec.label} as labels, not as a feature")
    draft.leave(*(column for column in draft.free if draft.sheet.names[column] in (labels or ())))
    if draft.spec.time is None:
        _take_time(draft, may_add_time)
    _take_unheaded_id(draft, ends)
    if not draft.is_closed:
        draft.take("features", [column for column in draft.of_kind(*_NUMBERS) if not draft.is_mostly_null(column)])


def _take_label(draft: Draft[Nodes], ends: Sequence[Ids]) -> None:
    sheet, names = draft.sheet, draft.sheet.names
    if draft.spec.label is None and len(draft.free) == 1 and draft.named(words.PLAIN_ID):
        raise InvalidInputError(f"{sheet.origin} has a column of ids, but none of labels")
    headed = _headed_label(draft)
    if draft.spec.label is None and headed:
        _take_one_label(draft, headed)
    if draft.spec.label is not None:
        first = draft.of_kind("int", "text")[:1]
        if draft.spec.id is None and first and first[0] < draft.headings.find(draft.spec.label)[0]:
            draft.take("id", first[0])
        return
    if len(draft.free) == 2 and draft.of_kind("text") == draft.free[1:] and draft.spec.id is None:
        draft.take("id", draft.free[0])
    _take_unheaded_id(draft, ends, is_subset=len(draft.of_kind(*_NUMBERS)) == 2)
    is_alone = len(draft.free) == 1
    numbers = [c for c in draft.of_kind(*_NUMBERS) if is_alone or not words.NODE_ID.fullmatch(names[c])]
    texts = [c for c in draft.of_kind("text") if is_alone or not words.PROSE.fullmatch(names[c])]
    is_multi_label = not texts and (not sheet.has_header or len(set(map(draft.is_binary, numbers))) == 1)
    if numbers and is_multi_label:
        draft.take("label", numbers)
    else:
        _take_one_label(draft, sorted(numbers + texts))
    if not is_alone:
        draft.note(
            f"read {draft.headings.listed(numbers + texts)} as the labels; {saying(label='NAME')} says otherwise"
        )


def _ask_about_ids(draft: Draft[Nodes]) -> None:
    """Rows go by their order only if no column that is left over could say which node each is for."""
    sheet = draft.sheet
    for column in [*draft.of_kind("int", "text"), *draft.indexes]:
        is_prose = sheet.kinds[column] == "text" and any(" " in cell for cell in sheet.sample(column))
        if not is_prose and 1 < len(draft.words_in(column)) == len(sheet.sample(column)):
            name = draft.headings.name(column)
            raise draft.ask(f"{name} could hold the nodes' ids; pass {saying(id=name)}, or `id_column=False`")


def propose_nodes(
    sheet: Sheet, spec: Nodes, ends: Sequence[Ids], role: str, labels: set[str] | None, may_add_time: bool
) -> Nodes:
    """`spec`, with all that it left open filled in.

    `role` is "y" for a table of labels. `labels` are the plain headings of those in another table, if there is one.
    `ends` are the edges' ids.
    """
    draft = Draft(sheet, spec)
    is_coo = role == "x" and _take_coo(draft)
    if draft.spec.id is None or draft.spec.id is True:
        _take_headed_id(draft)
    if not is_coo:
        draft.leave(*(column for column in draft.indexes if not words.LABEL.fullmatch(sheet.names[column])))
        draft.take_split()
        if role == "x":
            _take_features(draft, ends, labels, may_add_time)
        else:
            _take_label(draft, ends)
        if draft.spec.id is None:
            _ask_about_ids(draft)
    is_keyed = draft.spec.id is not None and not isinstance(draft.spec.id, bool)
    draft.set(id=draft.spec.id if is_keyed else False, features=draft.spec.features or [])
    return draft.finish()
