"""Gives a catalog of format 1 or 2 its schema, in memory. The blobs of all formats are alike."""

from __future__ import annotations

import dataclasses

from . import names, naming
from .meanings import EDGE, NODE, Meaning
from .settling import settled, with_meanings
from .state import State

_IMPORT_MARK = 1 << 62  # those formats set this bit in the lineage of what an import wrote


def _with_indexed_owners(state: State) -> State:
    """An index knows whose rows it took, where a bare name and a length may not tell."""
    for name, graph in state.graphs.items():
        if graph.index is None:
            continue
        for column in graph.index.columns:
            if column.name in state.tables and "/" not in column.name:
                per = NODE if column.of_nodes else EDGE
                owner = names.ends_in_name(name)[0] if column.of_nodes else name
                meaning = naming.owned(column.name, state.tables[column.name], per, owner)
                state = with_meanings(state, {column.name: meaning})
    return state


def _with_erased_nodes(state: State) -> State:
    """All that is left of an erasure is the nodes that the order of the ids lacks."""
    for name, known in state.node_types.items():
        ids = state.tables.get(names.table_name(name, names.IDS))
        order = state.tables.get(names.table_name(name, names.ORDER))
        if ids and order and order.rows < ids.rows:
            known = dataclasses.replace(known, survivors=order, survivors_among=ids.rows)
            state = state.changed("node_type", name, known)
    return state


def migrated(state: State) -> State:
    """Its node and edge types are in the order of their names, as those releases listed them."""
    for name, tag in state.tags.items():
        held = migrated(state.tagged(name))
        tag = dataclasses.replace(
            tag, tables=dict(held.tables), graphs=dict(held.graphs), node_types=dict(held.node_types)
        )
        state = state.changed("tag", name, tag)
    imported = [name for name, table in state.tables.items() if table.lineage & _IMPORT_MARK]
    state = _with_indexed_owners(with_meanings(state, dict.fromkeys(imported, Meaning(is_imported=True))))
    for rank, name in enumerate(sorted(state.graphs)):
        state = state.described("graph", name, rank=rank)
    state = settled(state, State(), {*state.tables, *state.graphs})
    for rank, (name, known) in enumerate(sorted(state.node_types.items())):
        state = state.changed("node_type", name, dataclasses.replace(known, rank=rank))
    return _with_erased_nodes(state)
