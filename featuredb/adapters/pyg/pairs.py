"""Edges that are known by their two ends: a link batch's targets, and the mirror images in a bidirectional sample."""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import Graph
from ..._arrays import as_tensor
from ...io.sampling import number
from ...sampling.relation import NO_IDS, Frontier, Relation
from .view import EdgeType, PygView, ends


def _find(pairs: Any, among: Any) -> np.ndarray:
    """For each (source, destination), its first position among the others, or -1."""
    keys, known = np.zeros(len(pairs[0]), np.int64), np.zeros(len(among[0]), np.int64)
    for own, theirs in zip(pairs, among, strict=True):
        distinct = number(NO_IDS, [ranks := np.array(theirs)], len(theirs))
        number(distinct, [places := np.array(own)], 0)
        keys, known = keys * (len(distinct) + 1) + places + 1, known * (len(distinct) + 1) + ranks + 1
    number(known, [keys], 0)
    return keys


def _is_reverse(view: PygView, one: EdgeType, other: EdgeType) -> bool:
    """Between two node types, every relation that runs the other way counts, twin or not."""
    if one is None or other is None or ends(one) != ends(other)[::-1]:
        return one == other is None
    return (
        one[0] != one[2]
        or one == other
        or view.state.graphs[view.graph_name(one)].meaning.reverse == view.graph_name(other)
    )


def banned(view: PygView, target_type: EdgeType, targets: np.ndarray) -> dict[EdgeType, np.ndarray]:
    """These (2, E) targets and their reverses, for each type that may hold them, as the sampler takes them."""
    found = {}
    for key in view.graphs:
        if parts := [targets] * (key == target_type) + [targets[::-1]] * _is_reverse(view, key, target_type):
            found[key] = (both := np.hstack(parts)).take(np.lexsort(both), 1)
    return found


def _stored_ids(graph: Graph, pairs: np.ndarray) -> np.ndarray:
    """The id of the first stored edge with each pair of ends, or -1."""
    e_id, nodes = np.full(pairs.shape[1], -1), np.unique(pairs[1])
    for edges in Relation(graph._adjacency).whole(Frontier(nodes)):
        found = _find(pairs, (edges.src, nodes[edges.dst]))
        e_id[found >= 0] = edges.e_id[found[found >= 0]]
    return e_id


def restore_ids(both: Any, sampled: Any, edge_type: Any, graph: Graph | None) -> None:
    """PyG drops the ids of typed edges as it mirrors them. As in its untyped graphs, an edge that is its own type's
    mirror shares the id. One that mirrors another type is looked up in `graph`. If any is missing, none is kept."""
    wanted, own = (np.stack([out.row[edge_type].numpy(), out.col[edge_type].numpy()]) for out in (both, sampled))
    ids, (src, relation, dst) = sampled.edge[edge_type].numpy(), edge_type
    if src == dst and not relation.startswith("rev_") and (dst, f"rev_{relation}", src) not in sampled.row:
        own, ids = np.hstack([own, own[::-1]]), np.tile(ids, 2)
    e_id = np.append(ids, -1)[_find(wanted, own)]
    if graph is not None and len(rest := np.flatnonzero(e_id < 0)):
        pairs = np.stack([both.node[end].numpy()[places[rest]] for end, places in zip((src, dst), wanted, strict=True)])
        e_id[rest] = _stored_ids(graph, pairs)
    both.edge[edge_type] = None if (e_id < 0).any() else as_tensor(e_id)
