"""`append=True` reads a table as the store's own were read: each column by its heading."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ... import schema
from ...errors import InvalidInputError
from ...storage.meanings import CATEGORIES, EDGE, ENCODED_TEXT, NODE, SUBSETS, Meaning, Provenance
from ...storage.names import GRAPH, LIKE_A_TIME, ends_in_name, leaf_of
from ..base.options import saying
from ..base.work import Work
from ..formats.sheet import Sheet
from ..schema.roles import Roles

LINK_OPTION = "link"  # in a graph's provenance: the heading of its keys
DANGLING_OPTION = "dangling"


def _is_like_a_time(sheet: Sheet, column: int) -> bool:
    kind = sheet.kinds[column]
    return kind == "time" or (kind in ("int", "float") and bool(LIKE_A_TIME.fullmatch(sheet.names[column])))


def provenance_of(roles: Roles, earlier: Provenance) -> Provenance:
    """`earlier` is that of other tables of the same nodes."""
    sheet = roles.sheet

    def joined(stored: Sequence[str], columns: Sequence[int]) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*stored, *map(sheet.name, columns)]))

    keys = [column for role in ("id", "src", "dst") for column in roles.get(role, ())]
    is_later = sheet.work.append and earlier != Provenance()  # so what it skips was never the stored rows' time
    times = [column for column in roles.unused if _is_like_a_time(sheet, column) and not is_later]
    options = {role: sheet.name(column) for role, column in roles.splits().items()}
    if roles.get("time") and sheet.kinds[roles["time"][0]] == "time":
        options["date_format"] = "".join(sheet.date_spellings(roles["time"][0])[:1])
    return Provenance(
        keys=joined(earlier.keys, keys),
        skipped=joined(earlier.skipped, roles.skipped()),
        skipped_times=joined(earlier.skipped_times, times),
        options=options | earlier.options,
    )


def graph_by_headings(work: Work, sheet: Sheet) -> str | None:
    """The one stored graph whose ends came from columns that this table has."""
    graphs = work.state.graphs
    found = [name for name in graphs if len(sheet.present(graphs[name].meaning.provenance.keys)) == 2]
    if GRAPH in found:
        return GRAPH
    return found[0] if len(found) == 1 and found[0].count("/") == 2 else None


def stored_links(work: Work, node_type: str) -> dict[str, str]:
    """The graphs that keys of these nodes gave, by the keys' headings."""
    return {
        graph.meaning.provenance.options[LINK_OPTION]: name
        for name, graph in work.state.graphs.items()
        if LINK_OPTION in graph.meaning.provenance.options and graph.meaning.ends[0] == node_type
    }


def type_by_headings(work: Work, sheet: Sheet) -> str | None:
    """The one stored node type with links whose id and keys came from columns that this table has."""
    found = []
    for name, record in work.state.node_types.items():
        keys = [*record.provenance.keys, *stored_links(work, name)]
        if 0 < len(record.provenance.keys) < len(keys) == len(sheet.present(keys)):
            found.append(name)
    return found[0] if len(found) == 1 else None


def stored_tables(roles: Roles, owner: str) -> dict[str, Meaning] | None:
    """Those of the node type or graph that this table is appended to, by leaf. None if it is not, or has no headings
    to go by."""
    work = roles.sheet.work
    is_stored = owner in (work.state.graphs if roles.is_edges else work.state.node_types)
    if not (work.append and is_stored and roles.spec.layout in (None, "dense", "list")):
        return None
    tables = schema.tables_per(work.state, EDGE if roles.is_edges else NODE, owner)
    return {leaf_of(name): table.meaning for name, table in tables.items()}


def _again(sheet: Sheet, said: set[int], headings: Sequence[str]) -> list[int]:
    """Those columns, if the table has them all and the user has `said` no other use for any."""
    columns = sheet.present(headings)
    return columns if len(columns) == len(headings) and said.isdisjoint(columns) else []


def _earlier_keys_and_splits(roles: Roles, provenance: Provenance) -> dict[str, list[int]]:
    """The columns that had those roles."""
    sheet = roles.sheet
    again = partial(_again, sheet, roles.used())
    before = {}
    if roles.spec.split is None:
        before = {role: again([provenance.options.get(role, "")]) for role in SUBSETS}
        if not any(before.values()):
            before["split"] = again([provenance.options.get("split", "")])
    if not roles.is_edges:
        before["id"] = again([key for key in provenance.keys if sheet.present([key])][:1])
    elif not roles.keys() & {"src", "dst"} and len(sheet.present(provenance.keys)) == 2:
        before |= {"src": again(provenance.keys[:1]), "dst": again(provenance.keys[1:])}
    return before


def recall(roles: Roles, owner: str, has_labels: bool = False) -> None:
    """Gives the columns that the user left open the roles that their headings had before."""
    tables = stored_tables(roles, owner)
    if tables is None:
        return
    sheet = roles.sheet
    state = sheet.work.state
    provenance = state.graphs[owner].meaning.provenance if roles.is_edges else state.node_types[owner].provenance
    sheet.earlier_date_format = provenance.options.get("date_format")
    for heading, graph in stored_links(sheet.work, owner).items() if not roles.is_edges else ():
        for column in set(sheet.present([heading])).difference(roles.get("skip", ())):
            roles.links.setdefault(column, ends_in_name(graph)[1])
    said = roles.used()
    again = partial(_again, sheet, said)
    before = _earlier_keys_and_splits(roles, provenance)
    for leaf, meaning in tables.items():
        if meaning.role == ENCODED_TEXT and not said.issuperset(sheet.present(meaning.headings)):
            raise roles.ask(
                f"the stored {leaf} was encoded from text; give its encoder again, as in "
                f"Nodes(..., text={{{meaning.headings[0]!r}: encode}})"
            )
        if meaning.role == CATEGORIES:  # any that is missing is reported later
            before["categorical"] = again([heading for heading in meaning.headings if sheet.present([heading])])
        elif leaf in roles.leaves and leaf != "categories":
            before[roles.leaves[leaf]] = [] if has_labels and leaf == "y" else again(meaning.headings)
        elif not roles.is_closed and not leaf.endswith("_mask"):
            # A node table that no import wrote has no column, whatever it is called.
            columns = again(meaning.headings or ([leaf] if roles.is_edges else []))
            if columns:
                roles.tables[leaf] = columns
    roles.update({role: columns for role, columns in before.items() if columns and role not in roles})
    roles.is_closed |= "features" in roles or bool(roles.tables)
    taken = roles.used().union(*(sheet.present(meaning.headings) for meaning in tables.values()))
    skipped = [column for column in sheet.present(provenance.skipped) if column not in taken]
    if skipped:
        roles.note(f"skipped {sheet.listed(skipped)}, as before")
        roles["skip"] = roles.get("skip", []) + skipped
    roles.leave(roles.used())


def _in_stored_order(roles: Roles, leaf: str, stored: Sequence[str]) -> list[int]:
    """Columns without headings, and those that the user named under new ones, go by their order."""
    sheet = roles.sheet
    role = roles.leaves[leaf]
    columns = roles[role]
    found = sheet.present(stored)
    is_given = getattr(roles.spec, role) is not None
    if sorted(found) == sorted(columns) and len(found) == len(stored):
        return found
    is_headed = sheet.has_header and not all(heading.startswith("column ") for heading in stored)
    places = [set(sheet.present([heading])).intersection(columns) for heading in stored]
    is_moved = any(place - {column} for place, column in zip(places, columns, strict=False))
    missing = [heading for heading, place in zip(stored, places, strict=True) if not place]
    if is_headed and missing and (is_moved or not is_given):
        raise InvalidInputError(
            f"{sheet.origin} lacks the column {missing[0]!r} of the stored {leaf}; if it has another heading now, "
            "name all of that table's columns, in their stored order, with `columns=` or in a `schema=`"
        )
    if len(columns) > 1 and not is_given:
        roles.note(f"took {sheet.listed(columns)} for the {role}, in this order")
    return columns


def match_stored(roles: Roles, owner: str) -> None:
    """Once the roles are complete: puts each stored table's columns in their stored order, and refuses new ones."""
    tables = stored_tables(roles, owner)
    if tables is None:
        return
    sheet = roles.sheet
    for leaf, role in roles.leaves.items():
        count = len(roles.get(role, ()))
        if leaf in tables and leaf != "time" and count > (0 if leaf in ("x", "categories") else 1):
            roles[role] = _in_stored_order(roles, leaf, tables[leaf].headings)
    if roles.spec.features is None and roles.spec.tables is None and (roles.get("features") or roles.tables):
        for column in sorted(set(roles.unused).difference(roles.indexes())):
            if sheet.kinds[column] in ("int", "float", "list"):
                raise InvalidInputError(
                    f"{sheet.origin} has the column {sheet.name(column)!r}, which the stored "
                    f"{'edges lack' if roles.is_edges else 'x lacks'}; skip it with {saying(skip=sheet.name(column))}"
                )
