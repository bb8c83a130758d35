"""Which stored edges may carry messages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import InvalidInputError
from .._arrays import as_array
from ..storage.meanings import SUBSETS
from .view import EdgeType, StoreView

Masks = list[str | np.ndarray]
"""Tables' names or arrays, of which one must allow an edge. An empty list allows all."""


def masks_of(view: StoreView, edge_type: EdgeType, given: Any, what: str) -> Masks:
    """From "all", a mask, or some names: of the split's parts or of tables."""
    graph = view.graphs[edge_type]
    if isinstance(given, str) and given == "all":
        return []
    masks: Masks = []
    is_list = isinstance(given, list | tuple) and len(given) and all(isinstance(item, str) for item in given)
    for item in given if is_list else [given]:
        mask: Any
        if isinstance(item, str):
            name = view.split(edge_type).get(item) or view.table_called(item, what, graph.name)
            mask = view.snapshot[name]
            masks.append(name)
        else:
            mask = as_array(item, what).copy()
            masks.append(mask)
        if mask.shape != (graph.num_edge_ids,) or (mask.dtype != bool and mask.dtype != np.uint8):
            raise InvalidInputError(
                f"{what} needs a mask with an entry for each of {graph.name!r}'s {graph.num_edge_ids:,} edge ids, "
                f"but {item if isinstance(item, str) else 'it'} is {mask.dtype} of shape {mask.shape}"
            )
    return masks


def message_masks(view: StoreView, given: Any) -> dict[EdgeType, Masks]:
    """By default the training edges, where there is a split. The split's parts limit only the types that have one."""
    by_type = dict(given) if isinstance(given, Mapping) else {}
    unknown = [key for key in by_type if key not in view.graphs]
    if unknown:
        raise InvalidInputError(f"message_edges names {unknown[0]!r}, but the edge types are {list(view.graphs)}")
    for_others = "train" if given is None or isinstance(given, Mapping) else given
    names = for_others if isinstance(for_others, list | tuple) else [for_others]
    is_of_split = bool(names) and all(isinstance(name, str) and name in SUBSETS for name in names)
    if is_of_split and for_others is given and not any(map(view.split, view.graphs)):
        raise InvalidInputError(f"message_edges={given!r} needs a split of the edges, and these graphs have none")
    split_graphs = {graph.name for key, graph in view.graphs.items() if view.split(key)}
    masks = {}
    for key, graph in view.graphs.items():
        if key in by_type or not is_of_split or (view.split(key) and set(names) <= set(view.split(key))):
            masks[key] = masks_of(view, key, by_type.get(key, for_others), "message_edges")
        elif view.split(key) or view.state.graphs[graph.name].meaning.reverse in split_graphs:
            raise InvalidInputError(
                f"{graph.name!r} holds held-out edges or their reverses, but has no mask for {for_others!r}; give it "
                f'one, or say message_edges={{{key!r}: mask}}, or message_edges="all"'
            )
        else:
            masks[key] = []
    return masks
