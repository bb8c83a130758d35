"""Write a model's output for every node back into the store."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import featuredb as fdb
from featuredb.adapters.torch import infer

from .aggregators import AttentionAggregator, GCNAggregator, MeanAggregator
from .checkpoints import load
from .features import check_finite, to_tensor
from .graphs import GraphView
from .hops import check_features, hop_stores
from .model import Model
from .ranks import Ranks, open_device
from .samplers import Block, evaluation_sampler
from .tasks import SPLITS, open_inputs
from .training import opened

OUTPUTS = ("predictions", "probabilities", "embeddings")
_HUB_BYTES = 64 << 20


def predict(
    db: fdb.Database | str | Path,
    model: Model | str | Path,
    *,
    output: str | None = None,
    table: str | None = None,
    replace: bool = False,
    device: str = "cpu",
    progress: bool | None = None,
) -> str:
    """Write a row for every node, in one commit. Returns the table's name.

    It goes layer by layer with whole neighbourhoods, unless the model attends to its batch-mates or has an aggregator
    of your own; then it goes as evaluation does.

    `model` is `Result.model` or a checkpoint's path. `output` is "predictions" (a class, or a 0 or 1 for each
    label), "probabilities" or "embeddings"; a link model has only the last. `table` defaults to `output`.
    An open `db` needs mode "a". The model runs on `device`. `progress=None` draws bars only on a terminal.

    Raises:
        InvalidInputError: the model does not fit the store's `x`, or has no such output; `table` is part of the
            dataset; or it exists, and `replace` is not set.

    Example:
        table = gnn.predict("p.fdb", gnn.train("p.fdb", epochs=1).model, output="embeddings")
    """
    network = model if isinstance(model, Model) else load(model)
    outputs = OUTPUTS if network.config.task == "node" else OUTPUTS[-1:]
    output = output or outputs[0]
    if output not in outputs:
        raise fdb.InvalidInputError(f"this model's output must be one of {', '.join(outputs)}, not {output!r}")
    table = table or output
    if table in ("x", "y", "graph", *(f"{split}_idx" for split in SPLITS)):
        raise fdb.InvalidInputError(f"{table!r} is part of the dataset; write to another table")
    config = network.to(place := open_device(device)).eval().config

    with opened(db, "a") as store:
        x, graph = open_inputs(store)
        taken = (network.in_dim - bool(config.hops)) // (config.hops + 1)  # hops add their features, and the degree
        width = int(np.prod(x.shape[1:]))
        if width != taken:
            raise fdb.InvalidInputError(f"the model takes {taken} features, but table 'x' has {width}")
        if table in store and not replace:
            raise fdb.InvalidInputError(f"{table!r} exists in the store; replace it, or choose another table")
        view = GraphView(graph)
        if config.hops:
            with hop_stores(store, {"all": view}, config, Ranks(place)) as stores:
                _write(stores["all"], "out", network, view, output, progress)
                with store.write() as tx:
                    _put(tx, table, stores["all"].table("out", cache=0))
        else:
            _write(store, table, network, view, output, progress)
    return table


def _put(tx: fdb.Transaction, table: str, rows: Any) -> None:
    tx.put(table, rows, of="nodes")
    tx.declare(table, derived_from=["x", "graph"])


def _is_exact(model: Model) -> bool:
    """Whether each layer depends only on a node's neighbours. A user's aggregator may look at anything."""
    return all(
        type(part) in (GCNAggregator, MeanAggregator)
        or (type(part) is AttentionAggregator and part.mode == "neighbors")
        for part in (layer.aggregator for layer in model.layers)
    )


def _hubs_fit(db: fdb.Database, model: Model) -> bool:
    """A layer takes all of a node's neighbours at once, and `infer` allows them this much."""
    widest = 4 * max(model.in_dim, model.config.hidden, model.head.out_features)
    room = max(_HUB_BYTES, 0 if model.config.memory is not None else db["x"].nbytes // 10)
    if (degree := db.info()["graphs"]["graph"]["max_degree"]) * widest > room:
        warnings.warn(
            f"a node's {degree:,} neighbours do not fit in memory, so predictions are made from samples", stacklevel=4
        )
    return degree * widest <= room


def _write(db: fdb.Database, table: str, model: Model, graph: GraphView, output: str, progress: bool | None) -> None:
    if not _is_exact(model) or model.config.sampler_name == "none" or not _hubs_fit(db, model):
        with db.write() as tx:
            return _put(tx, table, _by_batch(model, db["x"], graph, output, progress))
    check_features(db.table("x", cache=0))

    def whole_layer(layer: nn.Module) -> Callable[..., Tensor]:
        def apply(h: Tensor, edges: Tensor, n_id: Tensor, batch_size: int) -> Tensor:
            src, dst = edges[:, edges[0] != edges[1]]
            degree = torch.from_numpy(graph.degree[n_id.cpu().numpy()]).to(h.device)
            return layer(h, Block(src, dst, torch.ones(len(src), device=h.device), degree, batch_size))

        return apply

    def result(h: Tensor) -> Tensor:
        if not torch.isfinite(out := _head(model, h, output)).all():
            raise fdb.InvalidInputError("the model's output is not finite, though its input is")
        return _as_output(model, out, output)

    layers = [lambda x: model.inputs(x.reshape(len(x), -1)), *map(whole_layer, model.layers), result]
    memory, device = "10%" if model.config.memory is None else model.config.memory, model.head.weight.device
    infer(
        layers,
        db,
        table,
        weight=None,
        message_edges="all",
        memory=memory,
        device=device,
        replace=True,
        progress=progress,
    )


def _head(model: Model, h: Tensor, output: str) -> Tensor:
    return (model.head(h) if output != "embeddings" or model.config.task == "link" else h).float()


def _as_output(model: Model, out: Tensor, output: str) -> Tensor:
    if output == "predictions":
        return (out > 0).to(torch.uint8) if model.multilabel else out.argmax(1)
    if output == "probabilities":
        return out.sigmoid() if model.multilabel else out.softmax(1)
    return out


def _by_batch(model: Model, x: fdb.Table, graph: GraphView, output: str, progress: bool | None) -> Iterator[np.ndarray]:
    config, device = model.config, model.head.weight.device
    sampler, rng = evaluation_sampler(config), np.random.default_rng(config.seed)
    starts = range(0, len(x), config.eval_batch_size)
    for start in tqdm(starts, unit="batch", leave=False, disable=None if progress is None else not progress):
        sample = sampler.sample(graph, np.arange(start, min(start + starts.step, len(x))), config.layers, rng)
        features = to_tensor(x.gather(sample.n_id)).to(device)
        with torch.no_grad():
            out = _head(model, model.states(features, [block.to(device) for block in sample.blocks])[1], output)
        check_finite(out, features, sample.n_id)
        yield _as_output(model, out, output).cpu().numpy()
