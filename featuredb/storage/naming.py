"""The naming rules: what a table or graph means where nobody has said. docs/schema.md lists them.

They run when a table or graph is put, and on a store of an earlier format. What they decide is recorded, and stays.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from . import meanings, names
from .meanings import EDGE, ITEM, NODE, NOTHING, Meaning
from .records import GraphRecord, TableRecord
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
    for leader in (f"{names.LINKS}/{subset}_{leading}" for leading in _LINK_LEADERS):
        if leader in state.tables and state.tables[leader].rows == table.rows:
            return owned(name, table, ITEM, leader, ids_of=ids_of)
    return None


def usual_meaning(name: str, table: TableRecord, state: State) -> Meaning | None:
    """What the name says, whatever the table's length."""
    prefix = names.prefix_of(name)
    leaf = names.leaf_of(name)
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
        split = leaf.removesuffix("_idx") if leaf in names.SPLITS else ""
        role = meanings.ID_ORDER if leaf == names.ORDER else split
        return owned(name, table, NOTHING, prefix, ids_of=(prefix,), role=role)
    return None


def fitting_meaning(name: str, table: TableRecord, state: State) -> Meaning | None:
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
        owners = [owner for owner, graph in state.graphs.items() if graph.num_edge_ids == table.rows]
        fitting += [owned(name, table, EDGE, owner) for owner in owners]
    return fitting[0] if len(fitting) == 1 else None


def ends_of(name: str, graph: GraphRecord, state: State) -> tuple[str, ...]:
    typed = names.ends_in_name(name)
    if all(typed):
        return typed
    if graph.bipartite:
        return ()
    untyped = state.node_types.get("")
    fits = untyped.count == graph.num_dst if untyped else not state.node_types
    return ("", "") if name == names.GRAPH or fits else ()


def twin_of(graph: str) -> str | None:
    """PyG names the reverse of `a/r/b` `b/rev_r/a`."""
    parts = graph.split("/")
    return f"{parts[2]}/rev_{parts[1]}/{parts[0]}" if len(parts) == 3 else None
