"""A loader's seeds, from the forms that PyG takes and from tables' names, in the one form that PyG always takes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch_geometric.data.graph_store import EdgeLayout

from ... import InvalidInputError, NotFoundError
from ..._arrays import as_array, as_flat_ids, as_ids, as_tensor, check_range
from .graphs import in_layout
from .schema import EdgeType, NodeType, Schema, ends, type_name


def array_of(schema: Schema, given: Any, what: str, owner: str | None = None) -> np.ndarray:
    """A copy of the array, or the rows of the table with that name, with or without its owner's in front."""
    if not isinstance(given, str):
        return as_array(given, what).copy()
    names = [name for name in (f"{owner}/{given}", given) if name in schema.snapshot.tables()]
    if not names:
        raise NotFoundError(f"{what}={given!r} names no table; the store has {schema.snapshot.tables()}")
    return schema.snapshot[names[0]][:]


def seed_nodes(schema: Schema, counts: dict[NodeType, int], given: Any) -> tuple[NodeType, torch.Tensor]:
    """Their type, and their ids or mask."""
    node_type = None
    if isinstance(given, tuple | list) and len(given) == 2 and (given[0] is None or isinstance(given[0], str)):
        node_type, given = given
    elif isinstance(given, str) and not schema.is_homogeneous:
        node_type, given = (given, None) if given in counts else (given.partition("/")[0], given)
    if node_type not in counts:
        wanted = (
            "but the graph has no node types"
            if schema.is_homogeneous
            else f"but must be of one of {list(counts)}, as in ({next(iter(counts))!r}, seeds)"
        )
        raise InvalidInputError(f"input_nodes has the type {node_type!r}, {wanted}")
    count = counts[node_type]
    seeds = np.arange(count) if given is None else array_of(schema, given, "input_nodes", node_type)
    if seeds.dtype != bool:
        seeds = as_flat_ids(seeds if seeds.size else [], "input_nodes")
        check_range(seeds, count, "the graph's nodes, in input_nodes")
    elif seeds.shape != (count,):
        raise InvalidInputError(f"input_nodes is a mask of shape {seeds.shape}, but there are {count:,} nodes")
    return node_type, as_tensor(seeds)


def _edge_type(schema: Schema, given: Any) -> EdgeType:
    """PyG also takes the relation alone, or the two ends, where only one type has them."""
    key = tuple(given.split("/")) if isinstance(given, str) else given and tuple(given)
    found = [each for each in schema.graphs if key == each or (each and key in (each[1:2], each[::2]))]
    if len(found) != 1:
        raise InvalidInputError(
            f"edge_label_index has the type {given!r}, which is not just one of the store's: {list(schema.graphs)}"
        )
    return found[0]


def _is_type(value: Any) -> bool:
    return isinstance(value, tuple | list) and bool(value) and all(isinstance(part, str) for part in value)


def seed_edges(schema: Schema, counts: dict[NodeType, int], given: Any) -> tuple[EdgeType, torch.Tensor, Any]:
    """Their type, their (2, E) ends, and their ids if they are all that is left of a graph."""
    named = None
    if _is_type(given) or (isinstance(given, str) and given in schema.graph_names and not schema.is_homogeneous):
        named, given = given, None
    elif isinstance(given, tuple | list) and len(given) == 2 and (given[0] is None or _is_type(given[0])):
        named, given = given
    edge_type = _edge_type(schema, named)
    if given is None:
        row, col, e_id = in_layout(schema.graphs[edge_type], EdgeLayout.COO)
        return edge_type, as_tensor(np.stack([row, col])), e_id
    edges = array_of(schema, given, "edge_label_index", edge_type and type_name(edge_type))
    if isinstance(given, str) and len(edges) != 2:  # a table usually has a row for each edge
        edges = edges.T
    if edges.ndim != 2 or len(edges) != 2:
        raise InvalidInputError(f"edge_label_index must have the shape (2, E), not {edges.shape}")
    edges = as_ids(edges, "edge_label_index")
    for ids, node_type in zip(edges, ends(edge_type), strict=True):
        check_range(ids, counts[node_type], "the graph's nodes, in edge_label_index")
    return edge_type, as_tensor(edges), None
