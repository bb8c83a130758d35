"""What the layers of an inferred model are given about each edge, beside its ends."""

from __future__ import annotations

from collections.abc import Sequence

from .. import InvalidInputError, schema
from ..storage.indexes import column_of
from ..storage.meanings import EDGE
from ..storage.state import State
from ._layers import Step, readers_of_edges


def _by_attribute(state: State, graph: str) -> dict[str, str]:
    return {schema.attribute_of(name, table): name for name, table in schema.tables_per(state, EDGE, graph).items()}


def stored_weights(state: State, graph: str) -> str | None:
    """The table that a loader's batches have as `edge_weight`."""
    tables = _by_attribute(state, graph)
    is_renamed = "weight" in tables and not state.tables[tables["weight"]].meaning.attribute
    return tables.get("edge_weight", tables["weight"] if is_renamed else None)


def check_edge_features(steps: Sequence[Step], state: State, graph: str) -> None:
    features = _by_attribute(state, graph).get("edge_attr")
    for layer in readers_of_edges(steps):
        if features and layer.takes_features:
            raise InvalidInputError(
                f"{layer.label} takes edge features (edge_attr, or an edge_dim), but infer cannot give it those in "
                f"{features!r}; if it was trained without them, list it as lambda x, edges: layer(x, edges)"
            )


def weights_for(steps: Sequence[Step], state: State, graph: str, weight: str | None) -> str | None:
    """The name of the table that the layers get as `edge_weight`, if any do. `weight` is `infer`'s."""
    is_automatic = isinstance(weight, str) and weight == "auto"
    name = stored_weights(state, graph) if is_automatic else weight
    if name is None:
        return None
    layers = list(readers_of_edges(steps))
    is_taken = any(layer.takes_weights for layer in layers)
    if is_taken or not is_automatic:
        column_of(graph, state.graphs[graph], state.tables, name, "weight")
    for layer in layers:
        if layer.is_open_ended and not layer.takes_weights:
            raise InvalidInputError(
                f"{layer.label} takes *args or **kwargs, so infer cannot tell whether it wants the weights in "
                f"{name!r}; name its arguments, with edge_weight if it does, or pass weight=None"
            )
        if layer.takes_features and getattr(layer.layer, "edge_dim", None) == 1:
            raise InvalidInputError(
                f"{layer.label} has edge_dim=1, so it may want the weights in {name!r} as its edge features; "
                "list it as lambda x, edges, edge_weight: layer(x, edges, edge_weight[:, None]), or pass weight=None"
            )
    if not is_taken and not is_automatic:
        raise InvalidInputError(f"weight={name!r} would have no effect, since no layer takes an argument edge_weight")
    return name if is_taken else None
