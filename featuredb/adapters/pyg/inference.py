"""`infer`: PyG's stock layers as sums over neighbours, and its stock models as lists of those."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GATConv, GCNConv, GINConv, Linear, MessagePassing, SAGEConv
from torch_geometric.nn.aggr import MeanAggregation, SumAggregation
from torch_geometric.nn.models.basic_gnn import BasicGNN

from ... import Database, InvalidInputError, Table
from .._inference import infer_layers
from .._layers import (
    ByNeighbourhood,
    ByRow,
    Keep,
    Step,
    Summed,
    TakenApart,
    label_of,
    labelled,
    may_use_edge_features,
    step_of,
)
from .._obstacles import hooks_of


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _narrows(linear: Any) -> bool:
    """A sum and a linear map commute, and the narrower rows are the cheaper to sum."""
    return linear.weight.shape[0] < linear.weight.shape[1]


def _nothing(h: Tensor) -> Tensor:
    return h[:, :0]


def _sage(conv: SAGEConv, label: str) -> Summed:
    is_early = _narrows(conv.lin_l)

    def send(h: Tensor) -> Tensor:
        h = conv.lin(h).relu() if conv.project else h
        return functional.linear(h, conv.lin_l.weight) if is_early else h

    def finish(sums: Tensor, own: Tensor) -> Tensor:
        out = _plus(sums, conv.lin_l.bias) if is_early else conv.lin_l(sums)
        if conv.root_weight:
            out = out + own if is_early else out.addmm_(own, conv.lin_r.weight.T)
        return functional.normalize(out) if conv.normalize else out

    own = _nothing if not conv.root_weight else conv.lin_r if is_early else None
    return Summed(label, send if is_early or conv.project else None, own, finish)


def _gcn(conv: GCNConv, label: str) -> Summed:
    is_early = _narrows(conv.lin)
    return Summed(
        label,
        send=conv.lin if is_early else None,
        own=_nothing,
        finish=lambda sums, _: _plus(sums if is_early else conv.lin(sums), conv.bias),
        norm="sym" if conv.normalize else "sum",
        loops="one" if conv.normalize and conv.add_self_loops else "as stored",
        loop_weight=2.0 if conv.improved else 1.0,
    )


def _gin(conv: GINConv, label: str) -> Summed:
    return Summed(label, None, None, lambda sums, own: sums + (1 + conv.eps) * own)


def _gat(conv: GATConv, label: str) -> Summed:
    heads, shared, residual = conv.heads, getattr(conv, "lin", None), getattr(conv, "res", None)

    def scores(values: Tensor, vector: Tensor) -> Tensor:
        return (values.view(len(values), heads, -1) * vector).sum(2)

    def send(h: Tensor) -> Tensor:
        values = (shared or conv.lin_src)(h)
        return torch.cat([values, scores(values, conv.att_src)], 1)

    def own(h: Tensor) -> Tensor:
        return torch.cat([(residual or _nothing)(h), scores((shared or conv.lin_dst)(h), conv.att_dst)], 1)

    def finish(sums: Tensor, own: Tensor) -> Tensor:
        out = sums if conv.concat else sums.view(len(sums), heads, -1).mean(1)
        return _plus(out + own[:, :-heads] if residual else out, conv.bias)

    loops = "one" if conv.add_self_loops else "as stored"
    return Summed(label, send, own, finish, loops=loops, heads=heads, slope=conv.negative_slope)


_STOCK: dict[type, Any] = {SAGEConv: _sage, GCNConv: _gcn, GINConv: _gin, GATConv: _gat}


def _is_stock(conv: Any) -> bool:
    """Whether `_STOCK` stands for all that it does. The sums reach into its linear maps, and attend in float32."""
    if type(conv) not in _STOCK or type(conv.aggr_module) not in (SumAggregation, MeanAggregation):
        return False
    if type(conv) is GATConv and (conv.att_src.dtype == torch.float64 or type(conv.aggr_module) is MeanAggregation):
        return False
    maps = [part for name, part in conv.named_children() if name.startswith(("lin", "res"))]
    return all(type(part) is Linear and not any(hooks_of(part)) for part in maps)


def _steps_of_conv(whole: ByNeighbourhood, conv: Any) -> Iterator[Step]:
    yield dataclasses.replace(
        _STOCK[type(conv)](conv, whole.label),
        is_averaged=type(conv.aggr_module) is MeanAggregation,
        takes_weights=whole.takes_weights,
    )
    if type(conv) is GINConv:  # its network is anyone's, so it is tried as a step of its own
        yield ByRow(f"the network of {whole.label}", conv.nn)


def _call_in(model: BasicGNN, layer: Any, label: str) -> ByNeighbourhood:
    """As the model calls it. The model's class says what it hands on, whatever the layer would take."""
    return ByNeighbourhood(
        label,
        layer,
        keywords=frozenset(["edge_weight"] if model.supports_edge_weight else []),
        takes_features=model.supports_edge_attr and layer is not model and may_use_edge_features(layer),
    )


def _steps_of_model(model: BasicGNN) -> Iterator[Step]:
    joins = hasattr(model, "jk")
    for number, (conv, norm) in enumerate(zip(model.convs, model.norms, strict=True), 1):
        yield _taken_apart(_call_in(model, conv, label_of(conv, number)))
        if number < model.num_layers or model.jk_mode is not None:
            parts = (model.act, norm) if model.act_first else (norm, model.act)
            yield from (ByRow(label_of(part, number), part) for part in (*parts, model.dropout) if part is not None)
            if joins:
                yield Keep(label_of(conv, number))
    if joins:
        yield ByRow("jumping knowledge", model.jk, joins=True)
    if hasattr(model, "lin"):
        yield ByRow("the last linear map", model.lin)


def _taken_apart(step: ByRow | ByNeighbourhood) -> Step:
    """The step itself, unless it is a stock layer or model."""
    if isinstance(step, ByRow):
        return step
    layer: Any = step.layer
    if isinstance(layer, BasicGNN):
        kind = type(layer)
        if kind.forward is not BasicGNN.forward or kind.__call__ is not BasicGNN.__call__:
            raise InvalidInputError(
                f"{step.label} has a forward pass of its own; give its layers as a list of callables"
            )
        return TakenApart(_call_in(layer, layer, step.label), list(_steps_of_model(layer)))
    return TakenApart(step, list(_steps_of_conv(step, layer))) if _is_stock(layer) else step


def infer(model: Any, db: Database | str | os.PathLike[str], out: str, **options: Any) -> Table:
    """Write `model(x, edge_index)` for every node to the table `out` of `db`, in one commit, and return that table.

    It goes layer by layer, with whole neighbourhoods, in evaluation mode; `model` itself is not changed. `model` is
    one of PyG's stock models, such as `GraphSAGE`, `GCN`, `GAT` or `GIN`; or one layer; or a list of layers and
    other callables, each of which takes `(x, edge_index)` or `x` alone.

    `options` are these. `table` ("x") and `graph` ("graph") name its inputs.
    A layer that takes `edge_weight` gets the table that `weight` names: by default the graph's stored weights, if it
    has any; with None, no weights.
    `memory` ("10%") is a size, or a share of `table`. `threads` caps the cores that read and sum; torch has its own.
    The layers run on `device`, by default where their weights are. `progress=None` shows bars only on a terminal.

    Raises:
        InvalidInputError: a layer, which it names, cannot be inferred exactly; no layer takes the `weight` that was
            named; or `out` exists, and `replace` is not set.

    Example:
        emb = infer([model.conv1, torch.relu, model.conv2], db, out="embeddings", memory="8GiB")
    """
    layers = {type(model).__name__: model} if isinstance(model, BasicGNN | MessagePassing) else labelled(model)
    if not layers:
        raise InvalidInputError(
            f"cannot tell the layers of {type(model).__name__}; give them as a list of callables, such as "
            "[model.conv1, torch.relu, model.conv2]"
        )
    return infer_layers(layers, lambda layer, label: _taken_apart(step_of(layer, label)), db, out, **options)
