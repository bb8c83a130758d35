"""Proposes what the columns of an edge table mean. It says what it guessed, and asks where it cannot."""

from __future__ import annotations

import re

import numpy as np

from ...errors import InvalidInputError
from ..base import words
from ..formats.sheet import Sheet
from .columns import Draft
from .spec import Edges, column_fields
from .types import propose_types

_ID_KINDS = ("int", "text")
_MATRIX_COLUMNS = 6  # from here on, a square table is as likely a matrix as a list


def _headed_ends(draft: Draft[Edges]) -> list[list[int]]:
    """The columns whose headings could mean the source, and those for the destination."""
    names = draft.sheet.names
    strict = [draft.named(pattern, *_ID_KINDS, "float") for pattern in (words.SOURCE, words.TARGET)]
    if all(strict):
        return [found[:1] for found in strict]
    types = [words.plain_name(own) for own in (draft.spec.type or ())[::2]]
    if len(set(types)) == 2:
        typed = [[c for c in draft.of_kind(*_ID_KINDS) if words.kind_of_node(names[c]) == own] for own in types]
        typed = [[c for c in found if names[c].endswith("id")] or found for found in typed]
        if all(typed):
            return typed
        if (
            any(typed)
            and len(
                rest := [
                    c for c in draft.free if c not in typed[0] + typed[1] and not words.MEASURE.fullmatch(names[c])
                ]
            )
            == 1
        ):
            return [found or rest for found in typed]
    loose = [
        own or [c for c in draft.named(pattern, *_ID_KINDS) if not words.MEASURE.fullmatch(names[c])]
        for own, pattern in zip(strict, (words.FROM, words.TO), strict=True)
    ]
    keyed = [[c for c in found if re.search(r"(^|_)(id|account|address)($|_)", names[c])] for found in loose]
    return [fewer or found for fewer, found in zip(keyed, loose, strict=True)]


def _relation_in_the_middle(draft: Draft[Edges]) -> bool | None:
    """Of three columns without headings. None if they could be read either way."""
    kinds = [draft.sheet.kinds[column] for column in draft.free]
    first, middle, last = (draft.words_in(column) for column in draft.free)
    if kinds == ["text"] * 3:
        if first & middle and not last & (first | middle):
            return False
        is_apart = not middle & (first | last)
        return True if is_apart and (first & last or 2 * len(middle) <= min(len(first), len(last))) else None
    if kinds == ["int"] * 3 and min(len(first), len(last)) > 10 and all(map(str.isdecimal, first | middle | last)):
        heads, relations, tails = (max(map(int, cells)) for cells in (first, middle, last))
        return None if 10 * relations < min(heads, tails) and heads / 2 < tails < 2 * heads else False
    return kinds[1] == "text" and kinds[0] == "int" == kinds[2]


def _ends_by_place(draft: Draft[Edges], headed: list[list[int]]) -> list[int]:
    sheet, names = draft.sheet, draft.sheet.names
    columns = [column for column in draft.free if not words.RELATION.fullmatch(names[column])]
    if len(columns) > 2 and words.EDGE_ID.fullmatch(names[columns[0]]):
        columns = columns[1:]
    if len(columns) > 2:
        columns = [c for c in columns if not words.MEASURE.fullmatch(names[c]) and sheet.kinds[c] != "time"]
    if len(columns) < 2:
        if len(draft.free) < 2:
            raise InvalidInputError(f"{sheet.origin} has one column, but an edge needs two")
        return []
    if not sheet.has_header and len(draft.free) == 3 == len(columns):
        if (is_triple := _relation_in_the_middle(draft)) is None:
            raise draft.ask(
                "three columns could be (head, relation, tail) or (source, target, value); pass "
                "--column src=1 --column relation=2 --column dst=3, or --column src=1 --column dst=2"
            )
        return columns[::2] if is_triple else columns[:2]
    keyed = [column for column in columns if names[column].endswith("id")]
    if len(columns) > 2 and len(keyed) == 2:
        columns = keyed
    is_doubtful = len(columns) > 2 and all(sheet.kinds[column] == "text" for column in columns[:3])
    return [] if is_doubtful or any(own and own != [columns[at]] for at, own in enumerate(headed)) else columns[:2]


def _take_ends(draft: Draft[Edges]) -> None:
    given, headings = [draft.spec.src, draft.spec.dst], draft.headings
    ends = [
        found if own is None else [headings.one(own)] for own, found in zip(given, _headed_ends(draft), strict=True)
    ]
    if len(draft.free) == 1 and given.count(None) == 1:
        ends = [found or draft.free for found in ends]
    if list(map(len, ends)) == [1, 1] and (ends[0] != ends[1] or None not in given):
        src, dst = ends[0][0], ends[1][0]
    elif given == [None, None] and (found := _ends_by_place(draft, ends)):
        src, dst = found
        if len(draft.free) > 2 or draft.sheet.has_header:
            pair = f"{headings.name(src)} to {headings.name(dst)}"
            draft.note(f"read the edges as going from {pair}; --column src=NAME and dst=NAME say otherwise")
    else:
        raise draft.ask(
            f"cannot tell which of {headings.listed(draft.free)} hold the ends of an edge; "
            "pass --column src=NAME --column dst=NAME"
        )
    if src == dst:
        raise draft.ask(f"{headings.name(src)} cannot be both ends of an edge")
    draft.take("src", src)
    draft.take("dst", dst)


def _are_times(cells: list[str]) -> bool:
    return all(re.fullmatch(r"\d{9,10}(\.\d*)?|\d{13}", cell) for cell in cells)


def _layout(draft: Draft[Edges]) -> str:
    sheet, width = draft.sheet, len(draft.free)
    if column_fields(draft.spec) or width < 2:
        return "list"
    if sheet.has_header:
        labels = sheet.sample(0)
        return "matrix" if len(labels) > 1 and labels == sheet.headings[1 : len(labels) + 1] else "list"
    if width < 3 or len(draft.of_kind("int", "float")) < width:
        return "list"
    count = sheet.row_count(width + 1)
    if count == 2 and len(draft.of_kind("int")) == width:
        if width == 3 or (_are_times(sheet.sample(draft.free[-1])) and not _are_times(sheet.sample(draft.free[0]))):
            raise InvalidInputError(
                f"{sheet.where(0)}: two lines of {width} numbers could be two weighted edges or (2, E); "
                "pass --edges-format list or lines"
            )
        return "lines"
    if count != width:
        return "list"
    top = [sheet.sample(column) for column in draft.free[:100]]
    corner = np.array([cells[: len(top[0])] for cells in top[: len(top[0])]])[:, : len(top)]
    if all(map(draft.is_binary, draft.free[:100])) or draft.of_kind("float")[:1] in ([0], [1]):
        return "matrix"
    if width >= _MATRIX_COLUMNS or (corner == corner.T).all():
        raise draft.ask("a square table could be a list of edges or a matrix; pass --edges-format list or matrix")
    return "list"


def _take_others(draft: Draft[Edges]) -> None:
    sheet, spec = draft.sheet, draft.spec
    src, dst = draft.headings.one(spec.src), draft.headings.one(spec.dst)
    relations = draft.named(words.RELATION, "text") + [c for c in draft.free if sheet.headings[c] == ":TYPE"]
    if sheet.names[src] == "subject":
        relations += draft.named(words.RELATION, "int")
    if not sheet.has_header and (src, dst) == (0, 2):
        relations += [column for column in draft.of_kind("text") if column == 1]
    if relations and spec.relation is None:
        draft.take("relation", relations[0])
        draft.note(f"kept {sheet.title(relations[0])} as edge_type")

    dates = draft.of_kind("time")
    main = dates if len(dates) == 1 else draft.named(words.TIME, "time")
    is_open = spec.time is None and not draft.named(re.compile("time"), "int", "float")
    if len(main) == 1 and is_open and (words.TIME.fullmatch(sheet.names[main[0]]) or _has_plain_dates(sheet, main[0])):
        draft.take("time", main[0])
    numbers = draft.of_kind("int", "float", "list")
    if sheet.has_header:
        if spec.weight is None and (weights := draft.named(words.WEIGHT, "int", "float")):
            draft.take("weight", weights[0])
        kept = draft.of_kind("int", "float", "list") + [c for c in draft.of_kind("time") if _has_plain_dates(sheet, c)]
        tables = {sheet.title(column).replace(" ", "_"): column for column in kept}
        if len(tables) < len(kept):
            raise draft.ask("two columns have the same heading")
        draft.take("tables", tables)
    elif numbers:
        is_weight = len(numbers) == 1 and spec.weight is None and sheet.kinds[numbers[0]] != "list"
        draft.take(*(("weight", numbers[0]) if is_weight else ("features", numbers)))
        became = "weight" if is_weight else "edge_attr"
        draft.note(f"stored {draft.headings.listed(numbers)} as {became}; --column time=N and weight=N say otherwise")


def _has_plain_dates(sheet: Sheet, column: int) -> bool:
    return len(sheet.date_spellings(column)) == 1 and all(sheet.sample(column))


def _take_direction(draft: Draft[Edges]) -> None:
    if draft.spec.undirected is not None:
        return
    said = [c for c in draft.of_kind("text") if set() < draft.words_in(c) <= {"directed", "undirected"}]
    if said and not draft.is_closed:
        draft.take("undirected", said[0])
    elif draft.sheet.declared.is_undirected:
        draft.set(undirected=True)
        draft.note("it says that it is undirected, so each edge got its reverse; --no-undirected leaves them out")


def propose_edges(sheet: Sheet, spec: Edges, may_have_types: bool, has_nodes: bool) -> Edges:
    """`spec`, with all that it left open filled in. `has_nodes` is whether something else says which nodes exist."""
    draft = Draft(sheet, spec)
    layout = spec.layout or _layout(draft)
    if layout != "list":
        if spec.layout is None:
            how = "an adjacency matrix" if layout == "matrix" else "a line of sources above a line of targets"
            draft.note(f"read it as {how}; --edges-format list reads a row as an edge")
        draft.set(layout=layout)
        return draft.spec
    _take_direction(draft)
    if not draft.is_closed:
        draft.take_split()
    _take_ends(draft)
    if may_have_types:
        propose_types(draft, has_nodes)
    if not draft.is_closed:
        _take_others(draft)
    draft.set(tables=draft.spec.tables or {})
    return draft.finish()


def looks_like_edges(sheet: Sheet) -> bool:
    """For a table whose name and place do not say."""
    draft = Draft(sheet, Edges(None))
    if all(_headed_ends(draft)) or sheet.declared.is_bipartite or sheet.declared.is_undirected:
        return True
    kinds = [sheet.kinds[column] for column in draft.free]
    if any(draft.named(pattern) for pattern in (words.PLAIN_ID, words.FEATURE, words.LABEL)) or len(kinds) < 2:
        return False
    if len(kinds) == 3 and kinds == ["int", "text", "int"]:
        return not sheet.has_header and len(draft.words_in(draft.free[1])) < len(sheet.sample(0))
    if kinds[0] != kinds[1] or kinds[0] not in _ID_KINDS:
        return False
    if len(kinds) <= 3:
        return True
    first, last = sheet.sample(draft.free[0]), sheet.sample(draft.free[-1])
    names = [sheet.names[column] for column in draft.free[:2]]
    is_keyed = all(name.endswith("id") for name in names) or words.are_two_kinds(*names)
    is_timed = len(kinds) == 4 and _are_times(last)
    return len(set(first)) < len(first) and (is_keyed or (is_timed and not sheet.has_header))
