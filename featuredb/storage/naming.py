"""The naming rules: what a table or graph means where nobody has said. docs/schema.md lists them.

They run when a table or graph is put, and on a store of an earlier format. What they decide is recorded, and stays.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from . import meanings, names
from .meanings import EDGE, ITEM, NODE, NOTHING, UNKNOWN, Meaning
from .records import GraphRecord, NodeTypeRecord, TableRecord
from .state import State

_FOUNDING_LEAVES = ("x", "y", names.IDS)  # a table of such a name brings its node type into being
_NODE_LEAVES = (*_FOUNDING_LEAVES, "pos", "time", *names.MASKS)
_EDGE_LEAVES = ("weight", "time", "edge_attr", "edge_weight", "edge_type", "edge_time", *names.MASKS)
_MASK_ROLES = dict(zip((*names.MASKS, *names.ALL_MASKS), 2 * meanings.SUBSETS, strict=True))
_SHARED_ROLES = dict.fromkeys(("y", "label", "labels"), meanings.LABELS) | _MASK_ROLES
_ROLES = {
    NODE: _SHARED_ROLES | {"time": meanings.TIME},
    EDGE: _SHARED_ROLES
    | dict.fromkeys(("time", "edge_time"), meanings.TIME)
    | dict.fromkeys(("weight", "edge_weight"), meanings.WEIGHT),
}
_COUNTING_ROLES = {"x": meanings.FEATURES, names.IDS: meanings.ID_MAP}
_LIST_OF_NODES = re.compile(r"(train|val|test)\w*_idx")
_LINK_TABLE = re.compile(r"(train|val|test)_(\w+)")
_LINK_LEADERS = ("edge", "source_node", "head")
_LINK_IDS = re.compile(r"(edge|source_node|target_node|head|tail)(_neg)?")
_RELEASED_IMPORT_MARK = 1 << 62  # formats 1 and 2 set this bit in the lineage of what an import wrote


def _role(name: str, table: TableRecord, per: str, owner: str) -> str:
    leaf = names.leaf_of(name)
    if per == NODE and leaf in _COUNTING_ROLES and names.prefix_of(name) == owner:
        return _COUNTING_ROLES[leaf]
    role = _ROLES.get(per, {}).get(leaf, "")
    if role in (meanings.TIME, meanings.WEIGHT) and not table.is_scalar:
        return ""
    return "" if role == meanings.TIME and table.meaning.is_no_time else role


def owned(name: str, table: TableRecord, per: str, owner: str, **more: Any) -> Meaning:
    """The table's meaning under that owner, with the role that its name gives it there."""
    fields: dict[str, Any] = {"per": per, "owner": owner, "axis": 0, "role": _role(name, table, per, owner)}
    return dataclasses.replace(table.meaning, **fields | more)


def _link_meaning(name: str, table: TableRecord, state: State) -> Meaning | None:
    """OGB's pairs, their negatives, and the values that go with them row by row."""
    found = _LINK_TABLE.fullmatch(names.leaf_of(name))
    if not found or "" not in state.node_types:
        return None
    subset, key = found.groups()
    ids_of = ("",) if _LINK_IDS.fullmatch(key) and table.is_integer else ()
    if key in _LINK_LEADERS or key == "edge_neg":
        return owned(name, table, NOTHING, "", ids_of=ids_of) if ids_of else None
    for leader in (f"{names.LINKS}/{subset}_{own}" for own in _LINK_LEADERS):
        if leader in state.tables and state.tables[leader].rows == table.rows:
            return owned(name, table, ITEM, leader, ids_of=ids_of)
    return None


def _usual_meaning(name: str, table: TableRecord, state: State) -> Meaning | None:
    """What the name says, whatever the table's length."""
    prefix, leaf = names.prefix_of(name), names.leaf_of(name)
    if prefix in state.graphs:
        return owned(name, table, EDGE, prefix) if leaf in _EDGE_LEAVES else None
    if name == names.RELATION_NAMES:
        return owned(name, table, NOTHING, "", role=meanings.NAMES)
    may_be_a_type = "/" not in prefix and prefix != names.GRAPH and not name.startswith("/")
    if prefix not in state.node_types and not (may_be_a_type and leaf in _FOUNDING_LEAVES):
        return _link_meaning(name, table, state) if prefix == names.LINKS else None
    if leaf in _NODE_LEAVES:
        return owned(name, table, NODE, prefix)
    if leaf in (names.CLASS_NAMES, names.LONG_IDS):
        role = meanings.NAMES if leaf == names.CLASS_NAMES else meanings.LONG_ID_MAP
        return owned(name, table, NOTHING, prefix, role=role)
    if table.is_scalar and table.is_integer and (leaf == names.ORDER or _LIST_OF_NODES.fullmatch(leaf)):
        role = meanings.ID_ORDER if leaf == names.ORDER else leaf.removesuffix("_idx") * (leaf in names.SPLITS)
        return owned(name, table, NOTHING, prefix, ids_of=(prefix,), role=role)
    return None


def _fitting_meaning(name: str, table: TableRecord, state: State) -> Meaning | None:
    """The one owner that the name allows and that has as many nodes or edges as the table has rows."""
    prefix = names.prefix_of(name)
    if prefix in state.graphs:
        return owned(name, table, EDGE, prefix) if table.rows == state.graphs[prefix].num_edge_ids else None
    fitting = []
    if prefix in state.node_types and not name.startswith("/"):
        count = state.node_types[prefix].count
        if table.rows == count:
            fitting.append(owned(name, table, NODE, prefix))
        elif names.leaf_of(name) in names.ALL_MASKS and table.row_shape == (count,):
            fitting.append(owned(name, table, NODE, prefix, axis=1))
    if table.is_scalar and "/" not in name:  # a bare name may hold the times or weights of a graph's edges
        graphs = [own for own, graph in state.graphs.items() if graph.num_edge_ids == table.rows]
        fitting += [owned(name, table, EDGE, graph) for graph in graphs]
    return fitting[0] if len(fitting) == 1 else None


def _ends(name: str, graph: GraphRecord, state: State) -> tuple[str, ...]:
    if all(typed := names.ends_in_name(name)):
        return typed
    if graph.bipartite:
        return ()
    untyped = state.node_types.get("")
    fits = untyped.count == graph.num_dst if untyped else not state.node_types
    return ("", "") if name == names.GRAPH or fits else ()


def _counted(state: State, remembered: Mapping[str, NodeTypeRecord]) -> State:
    """With a record for each node type that anything speaks of. Its graphs, `x` and id map say how many nodes it has;
    without any of those, its other tables do. A `remembered` type that is spoken of again goes on as it was."""
    firm, id_kinds = defaultdict[str, int](int), {}
    loose, listed = defaultdict[str, list[TableRecord]](list), set[str]()
    for table in state.tables.values():
        meaning = table.meaning
        if meaning.per == NODE:
            loose[meaning.owner].append(table)
        if meaning.role in (meanings.FEATURES, meanings.ID_MAP):
            firm[meaning.owner] = max(firm[meaning.owner], table.rows)
        if meaning.role == meanings.ID_MAP:
            id_kinds[meaning.owner] = "text" if table.row_shape else "integer"
        if meaning.ids_of:
            listed.update(meaning.ids_of)
    for graph in sorted(state.graphs.values(), key=lambda graph: graph.meaning.rank):
        for node_type, count in zip(graph.meaning.ends, (graph.num_src, graph.num_dst), strict=False):
            firm[node_type] = max(firm[node_type], count)
    standing = [name for name, known in state.node_types.items() if known.is_given or name in listed]
    rank = max((known.rank + 1 for known in (*state.node_types.values(), *remembered.values())), default=0)
    node_types = {}
    for name in dict.fromkeys([*standing, *loose, *firm]):
        known = state.node_types.get(name, remembered.get(name))
        if known is None:
            known = NodeTypeRecord(rank=rank, count=0)
            rank += 1
        if name in firm:
            count = firm[name]
        else:
            lengths = [table.shape[table.meaning.axis] for table in loose.get(name, ())]
            count = max(lengths + [known.count] * (known.is_given or not lengths))
        is_given = known.is_given and name not in firm
        newer = dataclasses.replace(known, count=count, id_kind=id_kinds.get(name, "rows"), is_given=is_given)
        node_types[name] = known if newer == known else newer
    return dataclasses.replace(state, node_types=node_types)


def _with_meanings(state: State, decided: dict[str, Meaning]) -> State:
    if not decided:
        return state
    tables = {name: dataclasses.replace(state.tables[name], meaning=meaning) for name, meaning in decided.items()}
    return dataclasses.replace(state, tables={**state.tables, **tables})


def is_list(state: State, name: str) -> bool:
    """Whether it is a table of nodes or pairs, whose items may be taken out."""
    return (
        name in state.tables and state.tables[name].meaning.per == NOTHING and bool(state.tables[name].meaning.ids_of)
    )


def without_orphans(state: State) -> State:
    """A table whose graph or list is gone has rows for nobody knows what."""
    orphans = {}
    for name, table in state.tables.items():
        per, owner = table.meaning.per, table.meaning.owner
        if (per == EDGE and owner not in state.graphs) or (per == ITEM and not is_list(state, owner)):
            orphans[name] = owned(name, table, UNKNOWN, "", is_declared=False)
    return _with_meanings(state, orphans)


def _with_twins(state: State, fresh: Collection[str]) -> State:
    """PyG names the reverse of `a/r/b` `b/rev_r/a`."""
    for name, graph in state.graphs.items():
        if graph.meaning.reverse and graph.meaning.reverse not in state.graphs:
            state = state.described("graph", name, reverse="")
    for name in state.graphs:
        parts = name.split("/")
        twin = f"{parts[2]}/rev_{parts[1]}/{parts[0]}" if len(parts) == 3 else ""
        if twin in state.graphs and (name in fresh or twin in fresh):
            state = state.described("graph", name, reverse=twin).described("graph", twin, reverse=name)
    return state


def settled(state: State, before: State, fresh: Collection[str]) -> State:
    """`fresh` names the tables and graphs that were put since `before`. The rules decide for those, and for a table of
    unknown meaning whose owner has only now appeared."""
    counted = functools.partial(_counted, remembered=state.node_types)

    def decided(state: State, rule: Any) -> State:
        has_new_owner = state.graphs.keys() - before.graphs.keys() or state.node_types.keys() - before.node_types.keys()
        found = {}
        for name in [own for own in state.tables if has_new_owner or own in fresh] if has_new_owner or fresh else ():
            table = state.tables[name]
            if table.meaning.per == UNKNOWN and not table.meaning.is_declared and (meaning := rule(name, table, state)):
                earlier = before.graphs if meaning.per == EDGE else before.node_types
                if name in fresh or meaning.owner not in earlier:
                    found[name] = meaning
        return counted(_with_meanings(state, found)) if found else state

    state = decided(counted(without_orphans(state)), _usual_meaning)
    open_graphs = [name for name in state.graphs if name in fresh and not state.graphs[name].meaning.ends]
    for name in sorted(open_graphs, key=lambda name: ("/" not in name, name != names.GRAPH)):
        ends = _ends(name, state.graphs[name], state)
        state = state.described("graph", name, ends=ends)
        if not all(ends):  # the next graph without types is measured against these nodes
            state = counted(state)
    if open_graphs:
        state = decided(counted(state), _usual_meaning)
    state = decided(decided(state, _usual_meaning), _fitting_meaning)
    return _with_twins(state, fresh)


def migrated(state: State) -> State:
    """A state of format 1 or 2, with its schema. Its node and edge types are in the order of their names."""
    for name, tag in state.tags.items():
        held = migrated(tag_state := State(tag.version, tag.tables, tag.graphs))
        parts: Any = {kind: dict(getattr(held, kind)) for kind in ("tables", "graphs", "node_types")}
        state = state.changed("tag", name, dataclasses.replace(tag, **parts) if held != tag_state else tag)
    marked = {name for name, table in state.tables.items() if table.lineage & _RELEASED_IMPORT_MARK}
    state = _with_meanings(state, dict.fromkeys(marked, Meaning(is_imported=True)))
    for rank, (name, graph) in enumerate(sorted(state.graphs.items())):
        state = state.described("graph", name, rank=rank)
        for column in graph.index.columns if graph.index else ():
            if column.name in state.tables and "/" not in column.name:  # the index knows whose rows it took
                per, owner = (NODE, names.ends_in_name(name)[0]) if column.of_nodes else (EDGE, name)
                state = _with_meanings(state, {column.name: owned(column.name, state.tables[column.name], per, owner)})
    state = settled(state, State(), {*state.tables, *state.graphs})
    for rank, (name, known) in enumerate(sorted(state.node_types.items())):
        known = dataclasses.replace(known, rank=rank)
        ids, order = (state.tables.get(names.table_name(name, leaf)) for leaf in (names.IDS, names.ORDER))
        if ids and order and order.rows < ids.rows:  # all that those formats kept of an erasure
            known = dataclasses.replace(known, survivors=order, survivors_among=ids.rows)
        state = state.changed("node_type", name, known)
    return state
