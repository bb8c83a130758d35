"""What the layers of an inferred model are given about each edge, beside its ends."""

from __future__ import annotations

from collections.abc import Sequence

from .. import InvalidInputError
from ..loader.rows import weight_table
from ..loader.view import StoreView
from ..storage.indexes import column_of
from ._layers import Step, readers_of_edges


def check_edge_features(steps: Sequence[Step], view: StoreView) -> None:
    features = view.edge_tables(None).get("edge_attr")
    for layer in readers_of_edges(steps):
        if features and layer.takes_features:
            raise InvalidInputError(
                f"{layer.label} takes edge features (edge_attr, or an edge_dim), but infer cannot give it those in "
                f"{features!r}; if it was trained without them, list it as lambda x, edges: layer(x, edges)"
            )


def weights_for(steps: Sequence[Step], view: StoreView, weight: str | None) -> str | None:
    """The name of the table that the layers get as `edge_weight`, if any do. `weight` is `infer`'s."""
    is_automatic = isinstance(weight, str) and weight == "auto"
    name = weight_table(view, None) if is_automatic else weight
    if name is None:
        return None
    layers = list(readers_of_edges(steps))
    is_taken = any(layer.takes_weights for layer in layers)
    if is_taken or not is_automatic:
        column_of(view.graph, view.state.graphs[view.graph], view.state.tables, name, "weight")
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
