"""A loader's seeds, from the forms that PyG takes and from tables' names, in the one form that PyG always takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data.graph_store import EdgeLayout

from ... import InvalidInputError, NotFoundError
from ..._arrays import as_array, as_flat_ids, as_ids, as_tensor, check_range
from ...schema import with_role
from ...storage.meanings import NANOSECONDS, NODE, TIME
from ...storage.times import with_dates
from .graphs import in_layout
from .sampler import refuse_erased
from .view import EdgeType, NodeType, PygView, ends


class SeedNodes(NamedTuple):
    node_type: NodeType
    ids_or_mask: torch.Tensor
    is_live: np.ndarray
    """For each seed that was given, whether it stays: erased nodes leave a mask, and all nodes."""


def _table_name(view: PygView, given: str, what: str, owner: str | None) -> str:
    """With or without its owner's name in front."""
    names = [name for name in (f"{owner}/{given}", given) if name in view.state.tables]
    if not names and given == "time" and (own := with_role(view.state, TIME, owner or view.stored_type(None))):
        return own
    if not names:
        raise NotFoundError(f"{what}={given!r} names no table; the store has {view.snapshot.tables()}")
    return names[0]


def array_of(view: PygView, given: Any, what: str, owner: str | None = None) -> np.ndarray:
    """A copy of the array, or the rows of the table with that name."""
    if isinstance(given, str):
        return view.snapshot[_table_name(view, given, what, owner)][:]
    return as_array(given, what).copy()


def times_of(view: PygView, given: Any, what: str, owner: str | None) -> np.ndarray:
    """As `array_of`, with dates as datetime64."""
    if not isinstance(given, str) or (given[:4].isdecimal() and given not in view.state.tables):
        return with_dates(given, what).copy()
    name = _table_name(view, given, what, owner)
    rows, unit = view.snapshot[name][:], view.state.tables[name].meaning.unit
    if unit and rows.dtype.kind not in "iu":
        return np.ceil(rows.astype(np.float64) * NANOSECONDS[unit]).astype("M8[ns]")
    return rows.astype(f"M8[{unit}]") if unit else rows


def _node_type_of(view: PygView, name: str) -> NodeType:
    """That of the nodes which a table lists or marks."""
    meaning = view.state.tables[name].meaning
    if not meaning.ids_of and meaning.per != NODE:
        return None
    return view.node_type(meaning.ids_of[0] if meaning.ids_of else meaning.owner)


def seed_nodes(view: PygView, given: Any) -> SeedNodes:
    node_type, counts = None, view.num_nodes
    if isinstance(given, tuple | list) and len(given) == 2 and (given[0] is None or isinstance(given[0], str)):
        node_type, given = given
    elif isinstance(given, str) and given in counts:
        node_type, given = given, None
    elif isinstance(given, str) and not view.is_homogeneous:
        node_type = (given in view.state.tables and _node_type_of(view, given)) or given.partition("/")[0]
    if node_type not in counts:
        wanted = (
            "but the graph has no node types"
            if view.is_homogeneous
            else f"but must be of one of {list(counts)}, as in ({next(iter(counts))!r}, seeds)"
        )
        raise InvalidInputError(f"input_nodes has the type {node_type!r}, {wanted}")
    count, erased = counts[node_type], view.erased(node_type)
    if isinstance(given, str):
        listed = _node_type_of(view, _table_name(view, given, "input_nodes", node_type))
        if listed not in (None, node_type):
            raise InvalidInputError(f"input_nodes={given!r} has nodes of the type {listed!r}, not {node_type!r}")
    seeds = np.ones(count, bool) if given is None else array_of(view, given, "input_nodes", node_type)
    if seeds.dtype != bool:
        seeds = as_flat_ids(seeds if seeds.size else [], "input_nodes")
        check_range(seeds, count, "the graph's nodes, in input_nodes")
        refuse_erased(view, node_type, seeds, "input_nodes")
        return SeedNodes(node_type, as_tensor(seeds), np.ones(len(seeds), bool))
    if seeds.shape != (count,):
        raise InvalidInputError(f"input_nodes is a mask of shape {seeds.shape}, but there are {count:,} nodes")
    live = seeds.copy()
    live[erased] = False
    return SeedNodes(node_type, as_tensor(live), live[seeds])


def _edge_type(view: PygView, given: Any) -> EdgeType:
    """PyG also takes the relation alone, or the two ends, where only one type has them."""
    key = tuple(given.split("/")) if isinstance(given, str) else given and tuple(given)
    found = [
        each
        for each in view.graphs
        if key == each or given == view.graphs[each].name or (each and key in (each[1:2], each[::2]))
    ]
    if len(found) != 1:
        raise InvalidInputError(
            f"edge_label_index has the type {given!r}, which is not just one of the store's: {list(view.graphs)}"
        )
    return found[0]


def _is_type(value: Any) -> bool:
    return isinstance(value, tuple | list) and bool(value) and all(isinstance(part, str) for part in value)


def seed_edges(view: PygView, given: Any) -> tuple[EdgeType, torch.Tensor, Any]:
    """Their type, their (2, E) ends, and their ids if they are all that is left of a graph."""
    named = None
    if _is_type(given) or (isinstance(given, str) and given in view.graph_names and not view.is_homogeneous):
        named, given = given, None
    elif isinstance(given, tuple | list) and len(given) == 2 and (given[0] is None or _is_type(given[0])):
        named, given = given
    edge_type = _edge_type(view, named)
    if given is None:
        row, col, e_id = in_layout(view.graphs[edge_type], EdgeLayout.COO)
        return edge_type, as_tensor(np.stack([row, col])), e_id
    owner = view.graph_name(edge_type)
    edges = array_of(view, given, "edge_label_index", owner)
    if isinstance(given, str):
        meaning = view.state.tables[_table_name(view, given, "edge_label_index", owner)].meaning
        is_by_rows = not meaning.axis if meaning.ids_of else len(edges) != 2
        edges = edges.T if is_by_rows else edges
    if edges.ndim != 2 or len(edges) != 2:
        raise InvalidInputError(f"edge_label_index must have the shape (2, E), not {edges.shape}")
    edges = as_ids(edges, "edge_label_index")
    for ids, node_type in zip(edges, ends(edge_type), strict=True):
        check_range(ids, view.num_nodes[node_type], "the graph's nodes, in edge_label_index")
        refuse_erased(view, node_type, ids, "edge_label_index")
    return edge_type, as_tensor(edges), None
