"""What `of=` and `tx.declare` do to the schema."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from . import schema
from .errors import LISTED_CHOICES, InvalidInputError, NotFoundError
from .storage import meanings, names, naming, settling
from .storage.meanings import EDGE, ITEM, NODE, NOTHING, UNKNOWN, Meaning, Propagation
from .storage.records import TableRecord
from .storage.state import State


def carried_over(earlier: TableRecord | None, table: TableRecord) -> TableRecord:
    """A table that replaces another keeps what was said of it. The unit and the sources went with the old values."""
    if earlier is None:
        return table
    old = earlier.meaning
    fits = len(earlier.shape) == len(table.shape) or (not old.ids_of and not old.axis and old.role != meanings.TIME)
    is_kept = old.is_declared and fits and (table.is_integer or not old.ids_of)
    meaning = dataclasses.replace(
        old if is_kept else Meaning(is_imported=old.is_imported, is_no_time=old.is_no_time),
        unit=table.meaning.unit,
        from_dates=table.meaning.from_dates,
        headings=old.headings if earlier.row_shape == table.row_shape else (),
        derivation=None,
    )
    return dataclasses.replace(table, meaning=meaning)


def destination_type(state: State, table: str, graph: str) -> str | None:
    """That of the nodes which a pass over those inputs gives rows, if it is known."""
    record = state.graphs[graph]
    source = state.tables[table].meaning
    if record.meaning.ends:
        return record.meaning.ends[1]
    return source.owner if source.per == NODE and not record.bipartite else None


def as_result(state: State, name: str, result: TableRecord, sources: list[str], node_type: str | None) -> TableRecord:
    """What a pass made of those tables and graphs. It has a row for each node of the type, if that is known."""
    per = UNKNOWN if node_type is None else NODE
    derivation = schema.derivation(state, name, sources)
    result = carried_over(state.tables.get(name), result)
    meaning = naming.owned(name, result, per, node_type or "", ids_of=(), is_declared=True, derivation=derivation)
    return dataclasses.replace(result, meaning=meaning)


def propagated(table: TableRecord, how: Propagation | None) -> TableRecord:
    """With None, it no longer holds just what a propagation gave."""
    made = table.meaning.derivation
    if made is None:
        return table
    meaning = dataclasses.replace(table.meaning, derivation=dataclasses.replace(made, propagation=how))
    return dataclasses.replace(table, meaning=meaning)


def check_of(of: Any) -> str:
    if not isinstance(of, str) or not of or not of.isprintable():
        raise InvalidInputError(f'of must name a node type or a graph, or be "nodes" or "nothing", not {of!r:.60}')
    return of


def awaiting_owner(state: State, name: str) -> State:
    """Kept from the naming rules until `with_owner` finds what `of=` named."""
    return state.described("table", name, per=UNKNOWN, owner="", axis=0, is_declared=True)


def _owner(state: State, name: str, of: str, is_final: bool) -> tuple[str, str] | None:
    if of in state.graphs:
        return EDGE, of
    if of in state.node_types:
        return NODE, of
    if of == schema.UNTYPED:
        return NODE, ""
    if of == "nothing":
        return NOTHING, ""
    if of != name and settling.is_list(state, of):
        return ITEM, of
    if not is_final:
        return None
    # Any other new type is likelier a slip, and erasure would then miss the table.
    if "/" not in of and of not in state.tables and (names.prefix_of(name) == of or not state.node_types):
        return NODE, of
    known = [node_type or schema.UNTYPED for node_type in schema.ranked_node_types(state)] + sorted(state.graphs)
    raise NotFoundError(
        f"table {name!r} is of={of!r}, which is no node type, graph or table of ids; the store has "
        f"{known[:LISTED_CHOICES]}. A table founds a new node type only if its name starts with that type and a slash"
    )


def with_owners(state: State, said: Mapping[str, str], is_final: bool) -> State:
    """`said` has each table's `of=`. Until `is_final`, one that names nothing waits for the rest of the transaction."""
    known = state
    for name, of in said.items():
        table = state.tables[name]
        found = _owner(known, name, of, is_final) if table.meaning.per == UNKNOWN else None
        if found is None:
            continue
        per, owner = found
        if table.meaning.ids_of and per in (NODE, EDGE) and table.numpy_dtype.kind != "i":
            raise InvalidInputError(f"table {name!r} needs a signed dtype, so that -1 can stand for an erased node")
        meaning = naming.owned(name, table, per, owner, axis=_axis(state, name, per, owner))
        if table.meaning.role == meanings.TIME and per in (NODE, EDGE):
            meaning = dataclasses.replace(meaning, role=meanings.TIME)
        state = state.changed("table", name, dataclasses.replace(table, meaning=meaning))
    return state


def _axis(state: State, name: str, per: str, owner: str) -> int:
    table = state.tables[name]
    if per == NODE and names.leaf_of(name) in names.ALL_MASKS and owner in state.node_types:
        count = state.node_types[owner].count
        return int(table.rows != count and table.row_shape == (count,))
    return int(per == NOTHING and bool(table.meaning.ids_of) and len(table.shape) == 2 and table.rows == 2)


def check_length(state: State, name: str) -> None:
    """A table may lag behind its nodes or edges, but not outrun them."""
    table = state.tables[name]
    per = table.meaning.per
    owner = table.meaning.owner
    if per == NODE:
        count = state.node_types[owner].count
        what = f"{owner} nodes".strip()
    elif per == EDGE:
        count = state.graphs[owner].num_edge_ids
        what = f"edge ids in graph {owner!r}"
    elif per == ITEM:
        count = state.tables[owner].length
        what = f"items in table {owner!r}"
    else:
        return
    length = table.length
    if length > count or (per == ITEM and length < count):
        message = f"table {name!r} has {length:,} rows, but there are {count:,} {what}"
        if per == NODE:
            message += "; if there are more, first append to their x, or give their graph a larger num_nodes"
        raise InvalidInputError(message)


def _stored_type(state: State, given: Any) -> str:
    """The untyped nodes have the empty name. "nodes" means them, unless a type is called so."""
    return "" if given is None or (given == schema.UNTYPED and given not in state.node_types) else given


def _node_type(state: State, given: Any) -> str:
    node_type = _stored_type(state, given)
    schema.find_node_type(state, node_type)
    return node_type


def with_ids(state: State, name: str, ids_of: Any, has_owner: bool) -> State:
    """`has_owner` is whether `of=` comes with it."""
    table = state.find("table", name)
    given = ids_of if isinstance(ids_of, tuple | list) else [ids_of]
    types = tuple(_node_type(state, node_type) for node_type in given)
    if not table.is_integer:
        raise InvalidInputError(f"table {name!r} holds {table.dtype}, so its values are no node ids")
    if len(types) != 1 and not (len(types) == 2 and len(table.shape) == 2 and 2 in table.shape):
        raise InvalidInputError(
            f"ids_of takes a node type, or two for a table of pairs; it is {ids_of!r}, and {name!r} has the shape "
            f"{table.shape}"
        )
    meaning = table.meaning
    if meaning.per in (NODE, EDGE) and not has_owner and not meaning.is_declared:
        of = meaning.owner or schema.UNTYPED
        raise InvalidInputError(
            f'table {name!r} has as many rows as {of!r} has; add of={of!r} if it has one for each, or else of="nothing"'
        )
    return state.described("table", name, ids_of=types)


def _without_time(state: State, name: str) -> State:
    role = state.tables[name].meaning.role
    return state.described("table", name, is_no_time=True, role="" if role == meanings.TIME else role)


def with_time(state: State, name: str, time: Any) -> State:
    if name not in state.tables:
        return _owner_without_time(state, name, time)
    table = state.tables[name]
    if time is False:
        return _without_time(state, name)
    if time is not True and time not in tuple(meanings.NANOSECONDS):
        raise InvalidInputError(f'time must be True, False, or a unit: "s", "ms", "us" or "ns"; not {time!r:.60}')
    if not table.is_scalar or table.meaning.role not in ("", meanings.TIME):
        raise InvalidInputError(f"a time is a table of one number a row, with no other role; {name!r} is not")
    if table.meaning.per not in (NODE, EDGE):
        raise InvalidInputError(f"a time belongs to nodes or edges; {schema.how_to_declare(name)}")
    unit = table.meaning.unit if time is True else time
    if table.meaning.from_dates and unit != table.meaning.unit:
        raise InvalidInputError(f"table {name!r} was given dates, and holds them in {table.meaning.unit!r}")
    return state.described("table", name, role=meanings.TIME, unit=unit, is_no_time=False, is_declared=True)


def _owner_without_time(state: State, name: str, time: Any) -> State:
    if time is not False:
        raise InvalidInputError(f"{name!r} is no table; of a node type or a graph, only time=False can be declared")
    if name in state.graphs:
        per = EDGE
        owner = name
        provenance = dataclasses.replace(state.graphs[name].meaning.provenance, skipped_times=())
        state = state.described("graph", name, provenance=provenance)
    else:
        per = NODE
        owner = _node_type(state, name)
        known = state.node_types[owner]
        provenance = dataclasses.replace(known.provenance, skipped_times=())
        state = state.changed("node_type", owner, dataclasses.replace(known, provenance=provenance))
    for table in schema.tables_per(state, per, owner):
        state = _without_time(state, table)
    return state


def with_ends(state: State, name: str, ends: Any) -> State:
    state.find("graph", name)
    is_pair = isinstance(ends, tuple | list) and len(ends) == 2
    if not is_pair or not all(end is None or (isinstance(end, str) and end and "/" not in end) for end in ends):
        raise InvalidInputError(f'ends must be two node types, such as ("user", "item"), not {ends!r:.60}')
    types = tuple(_stored_type(state, end) for end in ends)
    return state.described("graph", name, ends=types, is_declared=True)


def with_sources(state: State, name: str, derived_from: Any) -> State:
    state.find("table", name)
    sources = [derived_from] if isinstance(derived_from, str) else derived_from
    if not isinstance(sources, list | tuple) or not all(isinstance(source, str) for source in sources):
        raise InvalidInputError(f"derived_from must list the names of tables and graphs, not {derived_from!r:.60}")
    return state.described("table", name, derivation=schema.derivation(state, name, sources) if sources else None)
