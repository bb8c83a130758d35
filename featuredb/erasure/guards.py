"""What stops an erasure, and what an erasure stops."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from .. import schema
from .._arrays import among
from ..errors import InvalidInputError
from ..storage import history
from ..storage.ancestry import ErasureMark
from ..storage.meanings import EDGE, ITEM, UNKNOWN
from ..storage.records import TableRecord
from ..storage.state import State
from . import edges

_LISTED_NAMES = 10


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES:,} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(map(repr, names[:_LISTED_NAMES])) + more


def _is_unknown(state: State, table: TableRecord) -> bool:
    """Also one that no longer lines up with its graph or list."""
    per = table.meaning.per
    owner = table.meaning.owner
    if per == EDGE:
        return table.rows > state.graphs[owner].num_edge_ids
    if per == ITEM:
        return table.rows != state.tables[owner].length
    return per == UNKNOWN and table.nbytes > 0


def refuse_unknown(state: State) -> None:
    graphs = sorted(name for name, graph in state.graphs.items() if not graph.meaning.ends)
    if graphs:
        raise InvalidInputError(
            f"nothing was erased, since it is not known which nodes the edges of {listed(graphs)} join; say so with "
            f'tx.declare({graphs[0]!r}, ends=("user", "item")), where "{schema.UNTYPED}" stands for the untyped ones'
        )
    tables = sorted(name for name, table in state.tables.items() if _is_unknown(state, table))
    if tables:
        raise InvalidInputError(
            f"nothing was erased, since it is not known what the rows of {listed(tables)} belong to; for each, "
            f"{schema.how_to_declare(tables[0])}"
        )


def derived_holders(state: State, node_type: str, ids: np.ndarray) -> list[str]:
    """The derived tables that these nodes may have gone into."""
    derivations = {name: table.meaning.derivation for name, table in sorted(state.tables.items())}
    return [name for name, made in derivations.items() if made and made.reach.get(node_type, 0) > ids[0]]


def _has_unknown(state: State) -> bool:
    has_table = any(_is_unknown(state, table) for table in state.tables.values())
    return has_table or not all(graph.meaning.ends for graph in state.graphs.values())


def _had_nodes(state: State, mark: ErasureMark) -> bool:
    known = state.node_types.get(mark.node_type)
    if known and (known.numbering != mark.numbering or known.count > mark.lowest):
        return True
    return _has_unknown(state) or bool(derived_holders(state, mark.node_type, np.array([mark.lowest])))


def predates_erasure(state: State, marks: Iterable[ErasureMark]) -> bool:
    """Whether this version, with its ancestry, may hold nodes that those erasures took from another."""
    return any(_had_nodes(state, mark) for mark in history.unseen_by(state, marks))


def _tag_holds(folder: Path, state: State, tag: State, node_type: str, ids: np.ndarray) -> bool:
    if _has_unknown(tag):
        return True
    known = tag.node_types.get(node_type)
    if known is None:
        return bool(derived_holders(tag, node_type, ids))
    if known.numbering != state.node_types[node_type].numbering:
        return True
    is_there = (ids < known.count) & ~among(ids, schema.erased_nodes(folder, known))
    return bool(is_there.any() or derived_holders(tag, node_type, ids))


def tag_holders(folder: Path, state: State, node_type: str, ids: np.ndarray) -> list[str]:
    return [name for name in sorted(state.tags) if _tag_holds(folder, state, state.tagged(name), node_type, ids)]


def refuse_edges_of_erased(folder: Path, before: State, state: State) -> None:
    """Among the edges that are new since `before`. An erased node would come back into samples through one."""
    for name, graph in state.graphs.items():
        earlier = before.graphs.get(name)
        if graph is earlier:
            continue
        ends = graph.meaning.ends
        known = earlier.levels if earlier and earlier.meaning.ends == ends else ()
        levels = [level for level in graph.levels if level not in known]
        if not levels or not any(state.node_types[end].erased_count for end in ends):
            continue
        erased = {end: schema.erased_nodes(folder, state.node_types[end]) for end in ends}
        for found in edges.live_and_marked(folder, graph, levels, edges.touching(graph, erased)):
            node = found.src[0] if among(found.src[:1], erased[ends[0]])[0] else found.dst[0]
            raise InvalidInputError(
                f"edge {found.e_id[0]} of graph {name!r} has the end {node}, a node that was erased; one who comes "
                "back needs a new node. To replace all nodes, first drop their tables and graphs"
            )
