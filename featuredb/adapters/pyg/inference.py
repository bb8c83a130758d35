"""`infer`: PyG's stock layers as sums over neighbours, and its stock models as lists of those."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GATConv, GCNConv, GINConv, MessagePassing, SAGEConv
from torch_geometric.nn.models.basic_gnn import BasicGNN

from ... import Database, InvalidInputError, Table
from ..._sizes import Size
from .._inference import device_of, infer_steps
from .._layers import ByRow, Keep, Step, Summed, label_of, prepared, step_of

_NORMS = {"add": "sum", "sum": "sum", "mean": "mean"}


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
    return Summed(label, _NORMS[conv.aggr], "as stored", send if is_early or conv.project else None, own, finish)


def _gcn(conv: GCNConv, label: str) -> Summed:
    is_early = _narrows(conv.lin)
    norm, loops = (
        ("sym", "one" if conv.add_self_loops else "as stored") if conv.normalize else (_NORMS[conv.aggr], "as stored")
    )
    send = conv.lin if is_early else None
    return Summed(
        label, norm, loops, send, _nothing, lambda sums, _: _plus(sums if is_early else conv.lin(sums), conv.bias)
    )


def _gin(conv: GINConv, label: str) -> Summed:
    return Summed(label, _NORMS[conv.aggr], "as stored", None, None, lambda sums, own: sums + (1 + conv.eps) * own)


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
    return Summed(label, "sum", loops, send, own, finish, heads, conv.negative_slope)


_STOCK: dict[type, Any] = {SAGEConv: _sage, GCNConv: _gcn, GINConv: _gin, GATConv: _gat}


def _steps_of(layer: Any, label: str) -> Iterator[Step]:
    if isinstance(layer, BasicGNN):
        yield from _steps_of_model(layer)
    elif type(layer) in _STOCK and isinstance(layer.aggr, str) and layer.aggr in _NORMS:
        step = _STOCK[type(layer)](layer, label)
        if type(layer) is GINConv:  # its network is anyone's, so it is tried as a step of its own
            yield from (step, ByRow(f"the network of {label}", layer.nn))
        else:
            step.reference = layer
            yield step
    else:
        yield step_of(layer, label)


def _steps_of_model(model: BasicGNN) -> Iterator[Step]:
    joins = hasattr(model, "jk")
    for number, (conv, norm) in enumerate(zip(model.convs, model.norms, strict=True), 1):
        yield from _steps_of(conv, label_of(conv, number))
        if number < model.num_layers or model.jk_mode is not None:
            for part in filter(None, (model.act, norm) if model.act_first else (norm, model.act)):
                yield ByRow(label_of(part, number), part)
            if joins:
                yield Keep(label_of(conv, number))
    if joins:
        yield ByRow("jumping knowledge", model.jk, joins=True)
    if hasattr(model, "lin"):
        yield ByRow("the last linear map", model.lin)


def infer(
    model: Any,
    db: Database | str | os.PathLike[str],
    out: str,
    *,
    table: str = "x",
    graph: str = "graph",
    memory: Size = "10%",
    device: Any = None,
    replace: bool = False,
    progress: bool | None = None,
) -> Table:
    """Write `model(x, edge_index)` for every node to the table `out` of `db`, in one commit, and return that table.

    It goes layer by layer, with whole neighbourhoods, in evaluation mode; `model` itself is not changed. `model` is
    one of PyG's stock models, such as `GraphSAGE`, `GCN`, `GAT` or `GIN`; or one layer; or a list of layers and
    other callables, each of which takes `(x, edge_index)` or `x` alone. `table` and `graph` name its inputs.
    `memory` is a size, or a share of `table`. The layers run on `device`, by default where their weights are.
    `progress=None` shows bars only on a terminal.

    Raises:
        InvalidInputError: a layer, which it names, cannot be inferred exactly; or `out` exists, and `replace` is not
            set.

    Example:
        emb = infer([model.conv1, torch.relu, model.conv2], db, out="embeddings", memory="8GiB")
    """
    is_list = isinstance(model, list | tuple | torch.nn.ModuleList)
    if not (is_list or isinstance(model, BasicGNN | MessagePassing)) or (is_list and not len(model)):
        raise InvalidInputError(
            f"cannot tell the layers of {type(model).__name__}; give them as a list of callables, such as "
            "[model.conv1, torch.relu, model.conv2]"
        )
    place = device_of(device, given := list(model) if is_list else [model])
    layers = [prepared(layer, place) for layer in given]
    steps = [step for number, layer in enumerate(layers, 1) for step in _steps_of(layer, label_of(layer, number))]
    whole = None if is_list else layers[0]
    return infer_steps(steps, layers, db, out, table, graph, memory, place, replace, progress, whole)
