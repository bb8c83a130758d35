"""Proposes what the columns of a table of features or labels mean."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from ...errors import InvalidInputError
from ..base import words
from ..base.lazy import FLOAT64, LazyArray, is_whole
from ..base.texts import Ids, Texts
from ..formats.kinds import cell_kind
from ..formats.sheet import Pick, Sheet
from .columns import Draft
from .spec import Nodes


def _take_coo(draft: Draft[Nodes]) -> bool:
    """Whether the rows are (node, feature, value)."""
    sheet, spec, columns = draft.sheet, draft.spec, draft.free
    if spec.layout == "dense" or draft.is_closed:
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
    nodes, features = sheet.read(Pick(columns[:1], "text", optional=True), Pick(columns[1:2], "exact", optional=True))
    if nodes.value_count < len(nodes) and features.all(lambda chunk: is_whole(chunk) & (chunk >= 0)):
        raise InvalidInputError(
            f"{sheet.where(0)}: three columns could be three features or (node, feature, value); "
            "pass --features-format dense or coo"
        )


def _take_headed_id(draft: Draft[Nodes]) -> None:
    sheet, is_first = draft.sheet, draft.spec.id is True
    columns = sorted([*draft.free, *([] if draft.index is None else [draft.index])])
    if not columns or (len(columns) < 2 and not draft.is_closed and draft.spec.label is None):
        return
    able = [c for c in draft.free if not words.LABEL.fullmatch(sheet.names[c]) and sheet.kinds[c] != "list"]
    plain = [column for column in able if words.PLAIN_ID.fullmatch(sheet.names[column])]
    own = [c for c in able if sheet.names[c].endswith("id") and words.kind_of_node(sheet.names[c]) == draft.spec.type]
    index = sheet.declared.id_column
    declared = [index] if index is not None and index in able else []
    if found := plain or own or declared:
        draft.take("id", found[0])
        draft.leave(*declared)
    elif is_first:
        draft.take("id", columns[0])
    elif columns[0] in able and (words.NODE_ID.fullmatch(sheet.names[columns[0]]) or sheet.kinds[columns[0]] == "text"):
        draft.take("id", columns[0])
        draft.note(f"read {sheet.title(columns[0])} as node ids; --column id=NAME or --no-id-column says otherwise")
    elif draft.index is not None:
        draft.take("id", draft.index)


def _covers(ids: LazyArray, ends: Sequence[Ids]) -> bool:
    """Whether the first edges name only these nodes."""
    if not ends or not all(isinstance(own, LazyArray) for own in ends):
        return False
    wanted = np.unique(np.concatenate([next(iter(own.chunks()), np.empty(0)).reshape(-1)[: 1 << 16] for own in ends]))
    for chunk in ids.chunks():
        wanted = wanted[~np.isin(wanted, chunk)]
    return not len(wanted)


def _take_unheaded_id(draft: Draft[Nodes], columns: list[int], ends: Sequence[Ids], is_subset: bool) -> None:
    """Whole numbers in the first column may be ids. `is_subset` allows for nodes without a row."""
    sheet = draft.sheet
    if len(columns) < 2 or sheet.kinds[columns[0]] != "int":
        return
    if sheet.has_header and len({re.sub(r"\d+", "", sheet.names[column]) for column in columns[:2]}) == 1:
        return  # its heading belongs with the next one's, as f0 does with f1
    are_names = any(isinstance(own, Texts) and not own.are_numbers for own in ends)
    if are_names or "text" in map(cell_kind, sheet.sample(columns[0])):
        return _take_first(draft, columns)
    ids = sheet.read(Pick(columns[:1], "exact", optional=True))[0].flat()
    if len(ids) < 2 or not ids.all(lambda chunk: (chunk >= 0) & (is_whole(chunk) if ids.dtype == FLOAT64 else True)):
        return
    head = next(ids.chunks())
    count, largest = len(np.unique(head)), ids.max()
    if not (is_subset and largest > 1):  # a repeat among those is reported later, with its line
        if count < len(head) and (count < 0.9 * len(head) or len(head) < 10):
            return
        if not (is_subset or largest in (len(ids) - 1, len(ids)) or _covers(ids, ends)):
            raise InvalidInputError(
                f"{sheet.where(0)}: cannot tell whether the first column holds node ids or values; "
                "pass --id-column or --no-id-column"
            )
    return _take_first(draft, columns)


def _take_first(draft: Draft[Nodes], columns: list[int]) -> None:
    draft.take("id", columns[0])
    draft.note("read the first column as node ids; --no-id-column keeps it as values")


def _take_features(draft: Draft[Nodes], ends: Sequence[Ids], has_labels: bool, may_add_time: bool) -> None:
    sheet = draft.sheet
    labels = draft.named(words.LABEL)
    if any(sheet.names[column] == "x" and sheet.kinds[column] != "list" for column in draft.free):
        labels = [column for column in labels if sheet.names[column] != "y"]  # coordinates
    if not sheet.has_header and len(draft.free) > 1 and sheet.kinds[draft.free[-1]] == "text":
        labels = draft.free[-1:]
    if labels and draft.spec.label is None and not has_labels:
        draft.take("label", labels[0])
        draft.note(f"read {sheet.title(labels[0])} as labels, not as a feature")
    draft.leave(*labels[:1] if draft.spec.label is None or has_labels else ())
    dates = draft.named(words.TIME, "time")
    if (
        draft.spec.time is None
        and len(dates) == 1
        and len(sheet.date_spellings(dates[0])) == 1
        and all(sheet.sample(dates[0]))
    ):
        draft.take("time", dates[0])
    numbers = {sheet.names[column]: column for column in draft.of_kind("int", "float")}
    if may_add_time and draft.spec.time is None and (name := words.likeliest_time(list(numbers))):
        column = numbers[name]
        is_feature_too = words.INSTANT_OR_FEATURE.fullmatch(sheet.names[column])
        draft.set(time=draft.headings.name(column)) if is_feature_too else draft.take("time", column)
        draft.note(f"read {sheet.title(column)} as the nodes' time, {'and' if is_feature_too else 'not'} as a feature")
    if draft.spec.id is None:
        _take_unheaded_id(draft, draft.of_kind("int", "float", "list"), ends, is_subset=False)
    draft.take("features", draft.of_kind("int", "float", "list"))


def _take_label(draft: Draft[Nodes], ends: Sequence[Ids]) -> None:
    sheet, names = draft.sheet, draft.sheet.names
    if len(draft.free) == 1 and draft.named(words.PLAIN_ID):
        raise InvalidInputError(f"{sheet.origin} has a column of ids, but none of labels")
    named = draft.named(words.LABEL)
    if not named and len(draft.free) in (1, 2) and sheet.kinds[draft.free[-1]] == "text":
        named = draft.free[-1:] if len(draft.free) == 1 or draft.spec.id is None else []
    if named:
        if draft.spec.id is None and draft.free[0] != named[0] and sheet.kinds[draft.free[0]] != "list":
            draft.take("id", draft.free[0])
        return draft.take("label", named[0])
    if draft.spec.id is None:
        numbers = draft.of_kind("int", "float", "list")
        _take_unheaded_id(draft, numbers, ends, is_subset=len(numbers) == 2)
    numbers = draft.of_kind("int", "float", "list")
    numbers = [c for c in numbers if len(draft.free) == 1 or not words.NODE_ID.fullmatch(names[c])]
    texts = [column for column in draft.of_kind("text") if not words.PROSE.fullmatch(names[column])]
    is_mixed = sheet.has_header and len(set(map(draft.is_binary, numbers))) > 1
    if is_mixed or bool(numbers) + len(texts) != 1:
        flags = " or ".join(f"--column label={draft.headings.name(c)}" for c in sorted(numbers + texts)[:8])
        raise draft.ask(f"cannot tell which column holds the labels; pass {flags or '--column label=NAME'}")
    if len(draft.free) > 1:
        draft.note(f"read {draft.headings.listed(numbers + texts)} as the labels; --column label=NAME says otherwise")
    return draft.take("label", numbers + texts)


def propose_nodes(
    sheet: Sheet, spec: Nodes, ends: Sequence[Ids], role: str = "x", has_labels: bool = False, may_add_time: bool = True
) -> Nodes:
    """`spec`, with all that it left open filled in.

    `role` is "y" for a table of labels, and `has_labels` whether there is one beside this. `ends` are the edges' ids.
    """
    draft = Draft(sheet, spec)
    is_coo = role == "x" and _take_coo(draft)
    if draft.spec.id is None or draft.spec.id is True:
        _take_headed_id(draft)
    if not draft.is_closed and not is_coo:
        draft.take_split()
        if role == "x":
            _take_features(draft, ends, has_labels, may_add_time)
        elif spec.label is None:
            _take_label(draft, ends)
    is_keyed = draft.spec.id is not None and not isinstance(draft.spec.id, bool)
    draft.set(id=draft.spec.id if is_keyed else False, features=draft.spec.features or [])
    return draft.finish()
