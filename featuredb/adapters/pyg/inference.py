"""`infer`: PyG's stock layers as sums over neighbours, and its stock models as lists of those."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GATConv, GCNConv, GINConv, HeteroConv, HeteroDictLinear, Linear, MessagePassing, SAGEConv
from torch_geometric.nn.aggr import MeanAggregation, SumAggregation
from torch_geometric.nn.conv.hetero_conv import group
from torch_geometric.nn.models.basic_gnn import BasicGNN

from ... import Database, InvalidInputError
from .._inference import infer_layers
from .._inputs import Inputs
from .._layers import add_callable, by_neighbourhood, label_of, labelled, may_use_edge_features
from .._obstacles import hooks_of
from .._steps import ByNeighbourhood, LayerGraph, ModelStep, States, Summed, by_row, ends_in, only, taken_apart
from .traced import TracedModel, is_hetero


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _narrows(linear: Any) -> bool:
    """A sum and a linear map commute, and the narrower rows are the cheaper to sum."""
    return linear.weight.shape[0] < linear.weight.shape[1]


def _summed(whole: ByNeighbourhood, *inputs: ModelStep, **how: Any) -> Summed:
    is_averaged = type(whole.layer.aggr_module) is MeanAggregation  # type: ignore[attr-defined]
    return Summed(whole.label, whole.node_type, inputs, whole.relation, whole.keywords, is_averaged, **how)


def _sage(whole: ByNeighbourhood, conv: SAGEConv) -> ModelStep:
    label = whole.label
    sent = whole.inputs[0]
    root = whole.inputs[-1]
    is_early = _narrows(conv.lin_l)
    if conv.project:
        sent = by_row(label, lambda h: conv.lin(h).relu(), sent)
    if is_early:
        sent = by_row(label, lambda h: functional.linear(h, conv.lin_l.weight), sent)
    is_root_early = conv.root_weight and _narrows(conv.lin_r)
    if is_root_early:
        root = by_row(label, conv.lin_r, root)

    def finish(sums: Tensor, root: Tensor | None = None) -> Tensor:
        out = _plus(sums, conv.lin_l.bias) if is_early else conv.lin_l(sums)
        if root is not None:
            out = out + root if is_root_early else out.addmm_(root, conv.lin_r.weight.T)
        return functional.normalize(out) if conv.normalize else out

    return by_row(label, finish, _summed(whole, sent), *([root] if conv.root_weight else []))


def _gcn(whole: ByNeighbourhood, conv: GCNConv) -> ModelStep:
    is_early = _narrows(conv.lin)
    sums = _summed(
        whole,
        by_row(whole.label, conv.lin, whole.inputs[0]) if is_early else whole.inputs[0],
        norm="sym" if conv.normalize else "sum",
        loops="one" if conv.normalize and conv.add_self_loops else "as stored",
        loop_weight=2.0 if conv.improved else 1.0,
    )
    return by_row(whole.label, lambda h: _plus(h if is_early else conv.lin(h), conv.bias), sums)


def _gin(whole: ByNeighbourhood, conv: GINConv) -> ModelStep:
    sums = _summed(whole, whole.inputs[0])
    both = by_row(whole.label, lambda sums, root: sums + (1 + conv.eps) * root, sums, whole.inputs[-1])
    return by_row(f"the network of {whole.label}", conv.nn, both)


def _gat(whole: ByNeighbourhood, conv: GATConv) -> ModelStep:
    label = whole.label
    heads = conv.heads
    root = whole.inputs[-1]
    shared = getattr(conv, "lin", None)
    residual = getattr(conv, "res", None)

    def scores(values: Tensor, vector: Tensor) -> Tensor:
        return (values.view(len(values), heads, -1) * vector).sum(2)

    def send(h: Tensor) -> Tensor:
        values = (shared or conv.lin_src)(h)
        return torch.cat([values, scores(values, conv.att_src)], 1).float()

    def finish(sums: Tensor, kept: Tensor | None = None) -> Tensor:
        out = sums if conv.concat else sums.view(len(sums), heads, -1).mean(1)
        return _plus(_plus(out.to(conv.att_src.dtype), kept), conv.bias)

    sent = by_row(label, send, whole.inputs[0])
    dst_scores = by_row(label, lambda h: scores((shared or conv.lin_dst)(h), conv.att_dst).float(), root)
    loops = "one" if conv.add_self_loops else "as stored"
    sums = _summed(whole, sent, dst_scores, loops=loops, heads=heads, slope=conv.negative_slope)
    return by_row(label, finish, sums, *([by_row(label, residual, root)] if residual else []))


_STOCK: dict[type, Callable[..., ModelStep]] = {SAGEConv: _sage, GCNConv: _gcn, GINConv: _gin, GATConv: _gat}


def _is_stock(conv: Any) -> bool:
    """Whether `_STOCK` stands for all that it does. The sums reach into its linear maps, and attend in float32."""
    if type(conv) not in _STOCK or type(conv.aggr_module) not in (SumAggregation, MeanAggregation):
        return False
    if type(conv) is GATConv and (conv.att_src.dtype == torch.float64 or type(conv.aggr_module) is MeanAggregation):
        return False
    maps = [part for name, part in conv.named_children() if name.startswith(("lin", "res"))]
    return all(type(part) is Linear and not any(hooks_of(part)) for part in maps)


def _model(whole: ByNeighbourhood, model: BasicGNN) -> ModelStep:
    (h,) = whole.inputs
    kept = []
    for number, (conv, norm) in enumerate(zip(model.convs, model.norms, strict=True), 1):
        h = _over_edges(conv, label_of(conv, number), whole.relation, (h,), whole.keywords)
        if number < model.num_layers or model.jk_mode is not None:
            parts = (model.act, norm) if model.act_first else (norm, model.act)
            for part in (*parts, model.dropout):
                if part is not None:
                    h = by_row(label_of(part, number), part, h)
            kept.append(h)
    if hasattr(model, "jk"):
        h = by_row("jumping knowledge", lambda *rows: model.jk(list(rows)), *kept)
    return by_row("the last linear map", model.lin, h) if hasattr(model, "lin") else h


def _check_forward(model: Any, kind: Any, label: str) -> None:
    if type(model).forward is not kind.forward or type(model).__call__ is not kind.__call__:
        raise InvalidInputError(f"{label} has a forward pass of its own; give its layers as a list of callables")


def _handed_on(model: BasicGNN) -> list[str]:
    """The model's class says what its layers get, whatever they would take."""
    takes_features = model.supports_edge_attr and any(map(may_use_edge_features, model.convs))
    takes = {"edge_weight": model.supports_edge_weight, "edge_attr": takes_features}
    return [keyword for keyword in takes if takes[keyword]]


def _over_edges(layer: Any, label: str, relation: LayerGraph, inputs: tuple, given: Any = None) -> ModelStep:
    """As `by_neighbourhood`, but a stock layer or model is taken apart."""
    if isinstance(layer, BasicGNN) and len(inputs) == 1:
        _check_forward(layer, BasicGNN, label)
        whole = by_neighbourhood(layer, label, relation, inputs, _handed_on(layer))
        return taken_apart(whole, _model(whole, layer))
    whole = by_neighbourhood(layer, label, relation, inputs, given)
    if _is_stock(layer) and not whole.table_for("edge_attr"):
        return taken_apart(whole, _STOCK[type(layer)](whole, layer))
    return whole


def _hetero_conv(convs: HeteroConv, label: str, states: States, inputs: Inputs) -> States:
    _check_forward(convs, HeteroConv, label)
    arriving: dict[str, list[ModelStep]] = {}
    for edge_type, conv in convs.convs.items():
        relation = inputs.relation(edge_type, label)
        conv_label = f"the {type(conv).__name__} of {label} for {edge_type}"
        arriving.setdefault(relation.dst, []).append(_over_edges(conv, conv_label, relation, ends_in(states, relation)))
    made: States = {}
    for node_type, steps in arriving.items():
        made[node_type] = by_row(label, lambda *rows: group(list(rows), convs.aggr), *steps)
    return only(made, states, label)


def _add_layer(layer: Any, label: str, states: States, inputs: Inputs) -> States:
    if isinstance(layer, HeteroConv):
        return _hetero_conv(layer, label, states, inputs)
    if is_hetero(layer):
        return TracedModel(layer, label, inputs, _over_edges).states_after(states)
    if type(layer) is HeteroDictLinear:
        maps = {key: functools.partial(lambda key, h: layer({key: h})[key], key) for key in states if key in layer.lins}
        return only({key: by_row(label, linear, states[key]) for key, linear in maps.items()}, states, label)
    if isinstance(layer, MessagePassing) and "edge_index_dict" in inspect.signature(layer.forward).parameters:
        raise InvalidInputError(f"{label} takes all edge types at once, so it cannot be inferred one type at a time")
    return add_callable(layer, label, states, inputs, _over_edges)


def infer(model: Any, db: Database | str | os.PathLike[str], out: str | dict[str, str], **options: Any) -> Any:
    """Write `model(x, edge_index)` for every node to the table `out` of `db`, in one commit, and return that table.
    With node types, `out` and the result are dicts by node type.

    It goes layer by layer, with whole neighbourhoods, in evaluation mode; `model` itself is not changed. `model` is
    one of PyG's stock models, such as `GraphSAGE`, `GCN`, `GAT` or `GIN`; what `to_hetero` made; one layer, such as a
    `HeteroConv`; or a list of those and other callables, each of which takes `(x, edge_index)` or `x` alone.

    `options` are these. `table` ("x") and `graph` ("graph") name its inputs. With node types, `table` is a dict of
    names, or of callables that make rows of the nodes' numbers; a type that it leaves out has its own `x`.
    A layer that takes `edge_weight` or `edge_attr` gets the table that `weight` or `edge_attr` names: by default the
    graph's own, if it has one; with None, none. With node types, those are dicts by edge type.
    `message_edges` is as for the loaders, but must be given where there are times or a split of the edges.
    `memory` ("10%") is a size, or a share of the nodes' tables. `threads` caps the cores that read and sum; torch has
    its own. The layers run on `device`, by default where their weights are. `progress=None` shows bars only on a
    terminal.

    Raises:
        InvalidInputError: a layer, which it names, cannot be inferred exactly; no layer takes the `weight` or
            `edge_attr` that was named; `message_edges` is needed; or `out` exists, and `replace` is not set.
        NotFoundError: the store lacks a node type or an edge type of the model's.

    Example:
        emb = infer([model.conv1, torch.relu, model.conv2], db, out="embeddings", memory="8GiB", message_edges="all")
    """
    is_whole = isinstance(model, BasicGNN | MessagePassing | HeteroConv) or is_hetero(model)
    layers = {type(model).__name__: model} if is_whole else labelled(model)
    if not layers:
        raise InvalidInputError(
            f"cannot tell the layers of {type(model).__name__}; give them as a list of callables, such as "
            "[model.conv1, torch.relu, model.conv2]"
        )
    return infer_layers(layers, _add_layer, db, out, **options)
