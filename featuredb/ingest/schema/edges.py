"""Proposes what the columns of an edge table mean. It says what it guessed, and asks where it cannot."""

from __future__ import annotations

import re

import numpy as np

from ...errors import InvalidInputError
from ..base import words
from ..base.options import saying
from ..formats.sheet import Sheet
from .columns import Draft
from .spec import Edges, column_fields
from .types import propose_types, refuse_mixed_types

_ID_KINDS = ("int", "text")
_PREDICATE = re.compile(r"[/_]\w.*|<?https?://.*")  # as Freebase, WordNet and RDF spell a relation
_MATRIX_COLUMNS = 6  # from here on, a square table is as likely a matrix as a list


def _headed_ends(draft: Draft[Edges]) -> list[list[int]]:
    """The columns whose headings could mean the source, and those for the destination."""
    names = draft.sheet.names
    strict = [draft.named(pattern, *_ID_KINDS, "float") for pattern in (words.SOURCE, words.TARGET)]
    if draft.named(re.compile("u")) and not strict[1]:
        strict[1] = draft.named(re.compile("i"), *_ID_KINDS)  # as JODIE's and DyGLib's files have it
    if all(strict):
        return [found[:1] for found in strict]
    types = [words.plain_name(own) for own in (draft.spec.type or ())[::2]]
    if len(set(types)) == 2:
        typed = [[c for c in draft.of_kind(*_ID_KINDS) if words.kind_of_node(names[c]) == own] for own in types]
        typed = [[c for c in found if names[c].endswith("id")] or found for found in typed]
        if all(typed):
            return typed
        rest = [c for c in draft.free if c not in typed[0] + typed[1] and not words.MEASURE.fullmatch(names[c])]
        if any(typed) and len(rest) == 1:
            return [found or rest for found in typed]
    loose = [
        own or [c for c in draft.named(pattern, *_ID_KINDS) if not words.MEASURE.fullmatch(names[c])]
        for own, pattern in zip(strict, (words.FROM, words.TO), strict=True)
    ]
    keyed = [[c for c in found if re.search(r"(^|_)(id|account|address)($|_)", names[c])] for found in loose]
    return [fewer or found for fewer, found in zip(keyed, loose, strict=True)]


def _is_triple(draft: Draft[Edges]) -> bool | None:
    """Of three columns without headings: whether the outer ones are the ends. None if they could be read either way."""
    kinds = [draft.sheet.kinds[column] for column in draft.free]
    first, middle, last = (draft.words_in(column) for column in draft.free)
    if kinds[0] != kinds[2] or not set(kinds) <= set(_ID_KINDS):
        return False
    if kinds == ["int"] * 3:  # SNAP's weighted lists, unless the middle is too small to count the same nodes
        if min(len(first), len(last)) <= 10 or not all(map(str.isdecimal, first | middle | last)):
            return False
        heads, relations, tails = (max(map(int, cells)) for cells in (first, middle, last))
        return None if 10 * relations < min(heads, tails) and heads / 2 < tails < 2 * heads else False
    if kinds[1] == "int":
        return None if first & last else False
    if middle & (first | last):  # it names nodes, so it holds no relations
        return None if last & (first | middle) or not first & middle else False
    are_same_nodes = first & last and (kinds[0] == "text" or len(middle) <= min(len(first), len(last)))
    is_one_relation = len(middle) == 1 < min(len(first), len(last))
    is_marked = all(map(_PREDICATE.fullmatch, middle)) and len(middle) <= min(len(first), len(last))
    return True if are_same_nodes or is_one_relation or is_marked else None


def _may_lead_with_a_key(draft: Draft[Edges]) -> bool:
    """Of columns without headings: whether the first could be a time or a row's number, before the ends."""
    kinds = [draft.sheet.kinds[column] for column in draft.free[:3]]
    cells = draft.sheet.sample(draft.free[0])
    second, third = (draft.words_in(column) for column in draft.free[1:3])
    are_same_nodes = kinds[1] == kinds[2] and 4 * len(second & third) >= max(len(second), len(third))
    is_counter = len(cells) > 10 and cells in ([str(row + first) for row in range(len(cells))] for first in (0, 1))
    is_key = is_counter or _are_times(cells) or kinds[:2] == ["int", "text"]
    return kinds[0] == "time" != kinds[1] or (is_key and are_same_nodes and not _are_times(sorted(second)))


def _ends_by_place(draft: Draft[Edges], headed: list[list[int]]) -> list[int]:
    """Without a header, the first two columns. With one, the only two that could be the ends. Else none."""
    sheet, names, columns = draft.sheet, draft.sheet.names, draft.free
    if len(columns) < 2:
        raise InvalidInputError(f"{sheet.origin} has one column, but an edge needs two")
    if not sheet.has_header and len(columns) > 2 and _may_lead_with_a_key(draft):
        return []
    if not sheet.has_header and len(columns) == 3:
        if (is_triple := _is_triple(draft)) is None:
            raise draft.ask(
                "three columns could be (head, relation, tail) or (source, target, value); pass "
                f"{saying(src=1, relation=2, dst=3)}, or {saying(src=1, dst=2)}"
            )
        return columns[::2] if is_triple else columns[:2]
    if not sheet.has_header:
        return [] if len(columns) > 2 and draft.of_kind("text")[:3] == columns[:3] else columns[:2]
    if any(sheet.kinds[column] == "text" for column in draft.indexes):
        return []  # names down the side, as a matrix has them
    for role in (words.RELATION, words.EDGE_ID, words.MEASURE, words.LABEL, words.PROSE):
        if len(others := [c for c in columns if not role.fullmatch(names[c])]) >= 2:
            columns = others
    if len(columns) > 2:
        columns = [column for column in columns if sheet.kinds[column] in _ID_KINDS]
    if len(keyed := [column for column in columns if names[column].endswith("id")]) == 2:
        columns = keyed
    kinds = [words.kind_of_node(names[column]) for column in columns]
    is_pair = len(columns) == 2 or (len(columns) > 2 and (kinds.count(kinds[0]) == 2 and kinds[0] == kinds[1]))
    is_pair |= len(columns) > 2 and words.are_two_kinds(*kinds[:2])
    fits = is_pair and all(found in ([], [column]) for found, column in zip(headed, columns, strict=False))
    return columns[:2] if fits else []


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
            draft.note(f"read the edges as going from {pair}; {saying(src='NAME', dst='NAME')} says otherwise")
    else:
        raise draft.ask(
            f"cannot tell which of {headings.listed(draft.free)} hold the ends of an edge; pass "
            f"{saying(src='NAME', dst='NAME')}, or `edges_format='matrix'` if each column is a node"
        )
    if src == dst:
        raise draft.ask(f"{headings.name(src)} cannot be both ends of an edge")
    draft.take("src", src)
    draft.take("dst", dst)


def _are_times(cells: list[str]) -> bool:
    return all(re.fullmatch(r"\d{9,10}(\.\d*)?|\d{13}", cell) for cell in cells)


def _is_like_matrix(draft: Draft[Edges]) -> bool:
    """Of a small square table: whether it is symmetric, or has nothing on its diagonal."""
    cells = np.array([draft.sheet.sample(column) for column in draft.free])
    return np.array_equal(cells, cells.T) or set(cells.diagonal()) <= {"0", "0.0"}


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
                "pass `edges_format='list'` or `edges_format='lines'`"
            )
        return "lines"
    is_binary = all(map(draft.is_binary, draft.free[:100]))
    if count == width and (is_binary or "float" in sheet.kinds[:2]):  # so its first two columns hold no graph's ids
        return "matrix"
    if (is_binary and width > 3) or (count == width and (width >= _MATRIX_COLUMNS or _is_like_matrix(draft))):
        raise draft.ask(
            "this could be a list of edges or a matrix; pass `edges_format='list'` or `edges_format='matrix'`"
        )
    return "list"


def _take_relation(draft: Draft[Edges]) -> None:
    sheet = draft.sheet
    src, dst = draft.headings.one(draft.spec.src), draft.headings.one(draft.spec.dst)
    relations = draft.named(words.RELATION, "text") + [c for c in draft.free if sheet.headings[c] == ":TYPE"]
    if sheet.names[src] == "subject":
        relations += draft.named(words.RELATION, "int")
    if not sheet.has_header and (src, dst) == (0, 2):
        relations += [column for column in draft.of_kind("text") if column == 1]
    if relations and draft.spec.relation is None:
        draft.take("relation", relations[0])
        draft.note(f"kept {sheet.title(relations[0])} as edge_type")
    if draft.spec.relation is not None:
        draft.leave(*draft.named(re.compile("edge_type")))  # the same relations, as an export numbers them


def _take_values(draft: Draft[Edges]) -> None:
    sheet, spec = draft.sheet, draft.spec
    dates = draft.of_kind("time")
    main = dates if len(dates) == 1 else draft.named(words.TIME, "time")
    main = list(filter(draft.has_plain_dates, main)) if len(main) > 1 else main
    is_open = spec.time is None and not draft.named(re.compile("time"), "int", "float")
    if len(main) == 1 and is_open and (words.TIME.fullmatch(sheet.names[main[0]]) or draft.has_plain_dates(main[0])):
        draft.take_dates(main[0])
    weights = draft.named(words.WEIGHT, "int", "float")
    if not sheet.has_header and len(sheet.filled()) == 3:
        weights = draft.of_kind("int", "float")
    if weights and spec.weight is None:
        draft.take("weight", weights[0])

    if not draft.is_closed and (vector := sorted(set(sheet.declared.vector_columns).intersection(draft.free))):
        draft.take("features", vector)
    numbers = [column for column in draft.of_kind("int", "float", "list") if not draft.is_mostly_null(column)]
    if not sheet.has_header and numbers and not draft.is_closed:
        draft.take("features", numbers)
    if not sheet.has_header and (weights or numbers) and spec.time is None and not draft.is_closed:
        stored = f"{draft.headings.listed(weights or numbers)} as {'weight' if weights else 'edge_attr'}"
        draft.note(f"stored {stored}; {saying(time='N')} or {saying(weight='N')} says otherwise")
    kept = numbers + list(filter(draft.has_plain_dates, draft.of_kind("time"))) if sheet.has_header else []
    tables = {draft.headings.leaf(column): column for column in kept}
    if not draft.is_closed:
        if len(tables) < len(kept):
            raise draft.ask("two columns have the same heading")
        draft.take("tables", tables)
    elif draft.spec.time is None and (time := words.likeliest_time(list(tables))):
        listed = draft.headings.by_leaf(Edges(None, tables=spec.tables))
        name = draft.headings.name(tables[time])
        if words.likeliest_time([*listed, time]) == time:
            draft.set(tables={leaf: draft.headings.names(found) for leaf, found in listed.items()} | {time: name})


def _take_direction(draft: Draft[Edges]) -> None:
    if draft.spec.undirected is not None:
        return
    said = [c for c in draft.of_kind("text") if set() < draft.words_in(c) <= {"directed", "undirected"}]
    if said:
        draft.take("undirected", said[0])
    elif draft.sheet.declared.is_undirected:
        draft.set(undirected=True)
        draft.note("it says that it is undirected, so each edge got its reverse; `undirected=False` leaves them out")


def propose_edges(sheet: Sheet, spec: Edges, may_have_types: bool, has_nodes: bool) -> Edges:
    """`spec`, with all that it left open filled in. `has_nodes` is whether something else says which nodes exist."""
    draft = Draft(sheet, spec)
    layout = spec.layout or _layout(draft)
    if layout != "list":
        if spec.layout is None:
            how = "an adjacency matrix" if layout == "matrix" else "a line of sources above a line of targets"
            draft.note(f"read it as {how}; `edges_format='list'` reads a row as an edge")
        draft.set(layout=layout)
        return draft.spec
    _take_direction(draft)
    draft.take_split()
    _take_ends(draft)
    draft.leave(*draft.indexes)
    refuse_mixed_types(draft)
    if may_have_types:
        propose_types(draft, has_nodes)
    _take_relation(draft)
    _take_values(draft)
    draft.set(tables=draft.spec.tables or {})
    return draft.finish()


def looks_like_edges(sheet: Sheet) -> bool | None:
    """For a table whose name and place do not say. None where it could as well be features."""
    draft = Draft(sheet, Edges(None))
    draft.leave(*sheet.declared.vector_columns)
    if all(_headed_ends(draft)) or sheet.declared.is_bipartite or sheet.declared.is_undirected:
        return True
    kinds = [sheet.kinds[column] for column in draft.free]
    if any(draft.named(pattern) for pattern in (words.PLAIN_ID, words.FEATURE, words.LABEL)) or len(kinds) < 2:
        return False
    if kinds == ["int", "text", "int"]:
        return not sheet.has_header and len(draft.words_in(draft.free[1])) < len(sheet.sample(0))
    if kinds[0] != kinds[1] or kinds[0] not in _ID_KINDS:
        return False
    first, second = (draft.words_in(column) for column in draft.free[:2])
    names = [sheet.names[column] for column in draft.free[:2]]
    is_keyed = all(name.endswith("id") for name in names) or words.are_two_kinds(*names)
    is_keyed |= sheet.has_header and words.kind_of_node(names[0]) == words.kind_of_node(names[1])
    if len(kinds) <= 3:
        return True if not sheet.has_header or is_keyed or first & second else None
    if len(first) == len(sheet.sample(0)):
        return False
    if is_keyed and names[0][-1].isalpha():
        return True
    if all(map(draft.is_binary, draft.free[:2])):
        return False
    is_timed = not sheet.has_header and len(kinds) == 4 and _are_times(sheet.sample(draft.free[-1]))
    return True if is_timed else None if first & second else False
