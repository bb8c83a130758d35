"""Proposes what the columns of an edge table mean. It says what it guessed, and asks where it cannot."""

from __future__ import annotations

import re

import numpy as np

from ...errors import InvalidInputError
from ..base import words
from ..base.options import saying
from ..formats.sheet import Sheet
from .roles import Roles
from .spec import Edges
from .types import propose_types, refuse_mixed_types

_ID_KINDS = ("int", "text")
_RESOURCE = re.compile(r"[/_]\w.*|<?https?://.*")  # as Freebase, WordNet and RDF spell a relation
_ENTITY = re.compile(r"q\d+")  # Wikidata's, in lower case
_PROPERTY = re.compile(r"p\d+")
_FEW_IDS = 10  # among no more than these, a pattern may be chance
_NODES_PER_RELATION = 10  # at least, for numbers to look like a triple's relations
_CHECKED_COLUMNS = 100  # which stand for all of a wide table
_DISTINCT_PAIRS = 4  # of the ids 0 and 1, so that a longer list of them would repeat an edge
_MATRIX_COLUMNS = 6  # from here on, any square table is as likely a matrix as a list
_NAME_ENDS = saying(src="NAME", dst="NAME")


def _headed_ends(roles: Roles) -> list[list[int]]:
    """The columns whose headings could mean the source, and those for the destination."""
    names = roles.sheet.names
    strict = [roles.named(pattern, *_ID_KINDS, "float") for pattern in (words.SOURCE, words.TARGET)]
    if roles.named("u") and not strict[1]:
        strict[1] = roles.named("i", *_ID_KINDS)  # as JODIE's and DyGLib's files have it
    if all(strict):
        return [found[:1] for found in strict]
    types = [words.plain_name(name) for name in (roles.spec.type or ())[::2]]
    if len(set(types)) == 2:
        typed = [[c for c in roles.of_kind(*_ID_KINDS) if words.kind_of_node(names[c]) == name] for name in types]
        typed = [[c for c in found if names[c].endswith("id")] or found for found in typed]
        rest = [c for c in roles.free if c not in typed[0] + typed[1] and not words.MEASURE.fullmatch(names[c])]
        if all(typed) or (any(typed) and len(rest) == 1):
            return [found or rest for found in typed]
    ends = []
    for found, pattern in zip(strict, (words.FROM, words.TO), strict=True):
        loose = found or [c for c in roles.named(pattern, *_ID_KINDS) if not words.MEASURE.fullmatch(names[c])]
        ends.append([c for c in loose if re.search(r"(^|_)(id|account|address)($|_)", names[c])] or loose)
    return ends


def _is_triple(roles: Roles) -> bool | None:
    """Of three columns without headings: whether the outer ones are the ends. None if they could be read either way."""
    kinds = [roles.sheet.kinds[column] for column in roles.free]
    first, middle, last = map(roles.words_in, roles.free)
    if kinds[0] != kinds[2] or not set(kinds) <= set(_ID_KINDS):
        return False
    if kinds == ["int"] * 3:  # SNAP's weighted lists, unless the middle is too small to count the same nodes
        if min(len(first), len(last)) <= _FEW_IDS or not all(map(str.isdecimal, first | middle | last)):
            return False
        heads, relations, tails = (max(map(int, cells)) for cells in (first, middle, last))
        return None if _NODES_PER_RELATION * relations < min(heads, tails) and heads / 2 < tails < 2 * heads else False
    if kinds[1] == "int":
        return None if first & last else False
    if middle & (first | last):  # it names nodes, so it holds no relations
        return None if last & (first | middle) else False
    is_wikidata = all(map(_ENTITY.fullmatch, first | last)) and all(map(_PROPERTY.fullmatch, middle))
    if is_wikidata or all(map(_RESOURCE.fullmatch, first | middle | last)):
        return True
    # Shared names alone settle nothing, since (user, item, referrer) has them too.
    is_marked = len(middle) == 1 or roles.sheet.declared.is_benchmark or all(map(_RESOURCE.fullmatch, middle))
    return True if is_marked and first & last else None


def _are_times(cells: list[str]) -> bool:
    return all(re.fullmatch(r"\d{9,10}(\.\d*)?|\d{13}", cell) for cell in cells)


def _may_lead_with_a_key(roles: Roles) -> bool:
    """Of columns without headings: whether the first could be a time or a row's number, before the ends."""
    kinds = [roles.sheet.kinds[column] for column in roles.free[:3]]
    cells = roles.sheet.sample(roles.free[0])
    second, third = map(roles.words_in, roles.free[1:3])
    are_same_nodes = kinds[1] == kinds[2] and 4 * len(second & third) >= max(len(second), len(third))
    counters = ([str(row + first) for row in range(len(cells))] for first in (0, 1))
    is_counter = len(cells) > _FEW_IDS and cells in counters
    is_key = is_counter or _are_times(cells) or kinds[:2] == ["int", "text"]
    return kinds[0] == "time" != kinds[1] or (is_key and are_same_nodes and not _are_times(sorted(second)))


def _unheaded_ends(roles: Roles) -> list[int]:
    """The first two columns, or those of a triple. Else none."""
    columns = roles.free
    if len(columns) > 2 and _may_lead_with_a_key(roles):
        return []
    if len(columns) != 3:
        return [] if len(columns) > 3 and roles.of_kind("text")[:3] == columns[:3] else columns[:2]
    is_triple = _is_triple(roles)
    if is_triple is None:
        raise roles.ask(
            "three columns could be (head, relation, tail) or (source, target, value); pass "
            f"{saying(src=1, relation=2, dst=3)}, or {saying(src=1, dst=2)}"
        )
    return columns[::2] if is_triple else columns[:2]


def _only_possible_ends(roles: Roles, headed: list[list[int]]) -> list[int]:
    """The two columns that the other headings leave. Else none."""
    sheet = roles.sheet
    names = sheet.names
    columns = roles.free
    if any(sheet.kinds[column] == "text" for column in roles.indexes()):
        return []  # names down the side, as a matrix has them
    for role in (words.RELATION, words.EDGE_ID, words.MEASURE, words.LABEL, words.PROSE):
        others = [c for c in columns if not role.fullmatch(names[c])]
        if len(others) >= 2:
            columns = others
    if len(columns) > 2:
        columns = [column for column in columns if sheet.kinds[column] in _ID_KINDS]
    keyed = [column for column in columns if names[column].endswith("id")]
    if len(keyed) == 2:
        columns = keyed
    kinds = [words.kind_of_node(names[column]) for column in columns]
    is_pair = len(columns) == 2 or (len(columns) > 2 and (kinds.count(kinds[0]) == 2 and kinds[0] == kinds[1]))
    is_pair |= len(columns) > 2 and words.are_two_kinds(*kinds[:2])
    fits = is_pair and all(found in ([], [column]) for found, column in zip(headed, columns, strict=False))
    return columns[:2] if fits else []


def _guessed_ends(roles: Roles, headed: list[list[int]]) -> list[int]:
    """Where neither the user nor the headings name both. Empty if it cannot tell."""
    sheet = roles.sheet
    if len(roles.free) < 2:
        raise InvalidInputError(f"{sheet.origin} has one column, but an edge needs two")
    found = _only_possible_ends(roles, headed) if sheet.has_header else _unheaded_ends(roles)
    if found and (len(roles.free) > 2 or sheet.has_header):
        src, dst = map(sheet.name, found)
        roles.note(f"read the edges as going from {src} to {dst}; {_NAME_ENDS} says otherwise")
    return found


def _take_ends(roles: Roles) -> None:
    sheet = roles.sheet
    given = [roles.get("src"), roles.get("dst")]
    candidates = [said or found for said, found in zip(given, _headed_ends(roles), strict=True)]
    if len(roles.free) == 1 and given.count(None) == 1:
        candidates = [found or roles.free for found in candidates]
    if list(map(len, candidates)) == [1, 1] and (candidates[0] != candidates[1] or all(given)):
        ends = candidates[0] + candidates[1]
    else:
        ends = [] if any(given) else _guessed_ends(roles, candidates)
    if not ends:
        raise roles.ask(
            f"cannot tell which of {sheet.listed(roles.free)} hold the ends of an edge; pass {_NAME_ENDS}, or "
            "`edges_format='matrix'` if each column is a node"
        )
    src, dst = ends
    if src == dst:
        raise roles.ask(f"{sheet.name(src)} cannot be both ends of an edge")
    roles.take("src", src)
    roles.take("dst", dst)


def _is_like_matrix(roles: Roles) -> bool:
    """Of a small square table: whether it is symmetric, has nothing on its diagonal, or starts with fractions."""
    cells = np.array([roles.sheet.sample(column) for column in roles.free])
    return np.array_equal(cells, cells.T) or set(cells.diagonal()) <= {"0", "0.0"} or "float" in roles.sheet.kinds[:2]


def _layout(roles: Roles) -> str:
    sheet = roles.sheet
    width = len(roles.free)
    if roles.used() or width < 2:
        return "list"
    if sheet.has_header:
        labels = sheet.sample(0)
        return "matrix" if len(labels) > 1 and labels == sheet.headings[1 : len(labels) + 1] else "list"
    if width < 3 or len(roles.of_kind("int", "float")) < width:
        return "list"
    count = sheet.row_count(width + 1)
    if count == 2 and len(roles.of_kind("int")) == width:
        if width == 3 or (_are_times(sheet.sample(roles.free[-1])) and not _are_times(sheet.sample(roles.free[0]))):
            raise InvalidInputError(
                f"{sheet.where(0)}: two lines of {width} numbers could be two weighted edges or (2, E); "
                "pass `edges_format='list'` or `edges_format='lines'`"
            )
        return "lines"
    is_binary = all(map(roles.is_binary, roles.free[:_CHECKED_COLUMNS]))
    may_have_ends = sheet.work.text_ids or ["int", "int"] in (sheet.kinds[:2], sheet.kinds[1:3])
    if count == width and (not may_have_ends or (is_binary and count > _DISTINCT_PAIRS)):
        return "matrix"
    if (is_binary and width > 3) or (
        count == width and (is_binary or width >= _MATRIX_COLUMNS or _is_like_matrix(roles))
    ):
        raise roles.ask(
            "this could be a list of edges or a matrix; pass `edges_format='list'` or `edges_format='matrix'`"
        )
    return "list"


def _take_relation(roles: Roles) -> None:
    sheet = roles.sheet
    relations = roles.named(words.RELATION, "text") + [c for c in roles.free if sheet.headings[c] == ":TYPE"]
    if sheet.names[roles["src"][0]] == "subject":
        relations += roles.named(words.RELATION, "int")
    if not sheet.has_header and roles["src"] + roles["dst"] == [0, 2] and 1 in roles.of_kind("text"):
        relations.append(1)
    if relations and "relation" not in roles:
        roles.take("relation", relations[0])
        roles.note(f"kept {sheet.title(relations[0])} as edge_type")
    if "relation" in roles:
        roles.leave(roles.named("edge_type"))  # the same relations, as an export numbers them


def _take_time(roles: Roles) -> None:
    dates = roles.of_kind("time")
    main = dates if len(dates) == 1 else roles.named(words.TIME, "time")
    main = list(filter(roles.has_plain_dates, main)) if len(main) > 1 else main
    is_open = "time" not in roles and not roles.named("time", "int", "float")
    if len(main) == 1 and is_open and (main[0] in roles.named(words.TIME) or roles.has_plain_dates(main[0])):
        roles.take_dates(main[0])


def _take_unheaded_values(roles: Roles) -> None:
    weights = roles.of_kind("int", "float")[:1] if len(roles.sheet.filled()) == 3 else []
    if weights and "weight" not in roles:
        roles.take("weight", *weights)
    if roles.is_closed:
        return
    numbers = roles.numbers()
    if numbers:
        roles.take("features", *numbers)
    if (weights or numbers) and "time" not in roles:
        stored = f"{roles.sheet.listed(weights or numbers)} as {'weight' if weights else 'edge_attr'}"
        roles.note(f"stored {stored}; {saying(time='N')} or {saying(weight='N')} says otherwise")


def _take_headed_values(roles: Roles) -> None:
    """Each keeps its heading. Where the columns to keep are listed, a time joins them all the same."""
    weights = roles.named(words.WEIGHT, "int", "float")
    if weights and "weight" not in roles:
        roles.take("weight", weights[0])
    vector = sorted(set(roles.sheet.declared.vector_columns).intersection(roles.free))
    if vector and not roles.is_closed:
        roles.take("features", *vector)
    kept = roles.numbers() + list(filter(roles.has_plain_dates, roles.of_kind("time")))
    tables = {roles.sheet.leaf(column): [column] for column in kept}
    if not roles.is_closed:
        if len(tables) < len(kept):
            raise roles.ask("two columns have the same heading")
        roles.tables = tables
    elif "time" not in roles:
        time = words.likeliest_time([*roles.tables, *tables])
        if time in tables:
            roles.tables[time] = tables[time]


def _take_direction(roles: Roles) -> None:
    if roles.spec.undirected is not None:
        return
    said = [c for c in roles.of_kind("text") if set() < roles.words_in(c) <= {"directed", "undirected"}]
    if said:
        roles.take("undirected", said[0])
    elif roles.sheet.declared.is_undirected:
        roles.set(undirected=True)
        roles.note("it says that it is undirected, so each edge got its reverse; `undirected=False` leaves them out")


def propose_edges(roles: Roles, may_have_types: bool, has_nodes: bool) -> None:
    """Fills in all that is open. `has_nodes` is whether something else says which nodes exist."""
    layout = _layout(roles) if roles.spec.layout is None else None
    if layout in ("matrix", "lines"):
        how = "an adjacency matrix" if layout == "matrix" else "a line of sources above a line of targets"
        roles.note(f"read it as {how}; `edges_format='list'` reads a row as an edge")
        roles.set(layout=layout)
    if roles.spec.layout in ("matrix", "lines"):
        return
    _take_direction(roles)
    roles.take_split()
    _take_ends(roles)
    roles.leave(roles.indexes())
    refuse_mixed_types(roles)
    if may_have_types:
        propose_types(roles, has_nodes)
    _take_relation(roles)
    _take_time(roles)
    if roles.sheet.has_header:
        _take_headed_values(roles)
    else:
        _take_unheaded_values(roles)
    roles.finish()


def looks_like_edges(sheet: Sheet) -> bool | None:
    """For a table whose name and place do not say. None where it could as well be features."""
    roles = Roles(Edges(sheet))
    roles.leave(sheet.declared.vector_columns)
    if all(_headed_ends(roles)) or sheet.declared.is_bipartite or sheet.declared.is_undirected:
        return True
    kinds = [sheet.kinds[column] for column in roles.free]
    if any(map(roles.named, (words.PLAIN_ID, words.FEATURE, words.LABEL))) or len(kinds) < 2:
        return False
    if kinds == ["int", "text", "int"]:
        return not sheet.has_header and len(roles.words_in(roles.free[1])) < len(sheet.sample(0))
    if kinds[0] != kinds[1] or kinds[0] not in _ID_KINDS:
        return False
    first, second = map(roles.words_in, roles.free[:2])
    names = [sheet.names[column] for column in roles.free[:2]]
    is_keyed = all(name.endswith("id") for name in names) or words.are_two_kinds(*names)
    is_keyed |= sheet.has_header and words.kind_of_node(names[0]) == words.kind_of_node(names[1])
    if len(kinds) <= 3:
        return True if not sheet.has_header or is_keyed or first & second else None
    if len(first) == len(sheet.sample(0)):
        return False
    if is_keyed and names[0][-1].isalpha():
        return True
    if all(map(roles.is_binary, roles.free[:2])):
        return False
    is_timed = not sheet.has_header and len(kinds) == 4 and _are_times(sheet.sample(roles.free[-1]))
    if is_timed:
        return True
    return None if first & second else False
