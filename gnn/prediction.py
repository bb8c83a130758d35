"""Write a model's output for every node back into the store."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import featuredb as fdb
from featuredb.adapters.torch import infer

from .aggregators import AttentionAggregator, GCNAggregator, MeanAggregator
from .checkpoints import load
from .features import check_finite, open_inputs, opened, to_tensor
from .graphs import GraphView
from .hops import input_stores
from .model import Model
from .ranks import Ranks, open_device
from .samplers import Block, evaluation_sampler
from .tasks import SPLITS

OUTPUTS = ("predictions", "probabilities", "embeddings")
_HUB_BYTES = 64 << 20  # `infer` allows this much for one node's neighbours, whatever its memory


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
    place = open_device(device)
    config = network.to(place).eval().config

    store = opened(db, "a")
    x, graph = open_inputs(store)
    taken = (network.in_dim - bool(config.hops)) // (config.hops + 1)  # hops add their features, and the degree
    width = int(np.prod(x.shape[1:]))
    if width != taken:
        raise fdb.InvalidInputError(f"the model takes {taken} features, but table 'x' has {width}")
    if table in store and not replace:
        raise fdb.InvalidInputError(f"{table!r} exists in the store; replace it, or choose another table")
    view = GraphView(graph)
    with input_stores(store, {"all": view}, config, Ranks(place)) as stores:
        source = stores["all"]
        rows: Iterator[np.ndarray] | fdb.Table
        if not _goes_by_layer(source, network):
            rows = _by_batch(network, source["x"], view, output, progress)
        else:
            _by_layer(source, table if source is store else "out", network, view, output, progress)
            if source is store:
                return table
            rows = source.table("out", cache=0)
        with store.write() as tx:
            tx.put(table, rows, of="nodes")
            tx.declare(table, derived_from=["x", "graph"])
    return table


def _goes_by_layer(db: fdb.Database, model: Model) -> bool:
    """Each layer must depend only on a node's neighbours, which a user's aggregator need not, and they must fit."""
    for part in (layer.aggregator for layer in model.layers):
        is_gat = type(part) is AttentionAggregator and part.mode == "neighbors"
        if model.config.sampler_name == "none" or not (is_gat or type(part) in (GCNAggregator, MeanAggregator)):
            return False
    widest = torch.float32.itemsize * max(model.in_dim, model.config.hidden, model.head.out_features)
    room = _HUB_BYTES
    if model.config.memory is None:
        room = max(room, db["x"].nbytes // 10)  # `_by_layer` then gives "10%"
    degree = db.info()["graphs"]["graph"]["max_degree"]
    if degree * widest > room:
        warnings.warn(f"a node's {degree:,} neighbours do not fit in memory, so they are sampled", stacklevel=3)
    return degree * widest <= room


def _output(model: Model, output: str, h: Tensor, x: fdb.Table, n_id: np.ndarray | None) -> Tensor:
    """From the top layer's states, which came from those rows of `x`."""
    out = (model.head(h) if output != "embeddings" or model.config.task == "link" else h).float()
    check_finite(out, x, n_id)
    if output == "predictions":
        return (out > 0).to(torch.uint8) if model.multilabel else out.argmax(1)
    if output == "probabilities":
        return out.sigmoid() if model.multilabel else out.softmax(1)
    return out


def _by_layer(db: fdb.Database, table: str, model: Model, graph: GraphView, output: str, progress: bool | None) -> None:
    def whole_layer(layer: nn.Module, h: Tensor, edges: Tensor, n_id: Tensor, batch_size: int) -> Tensor:
        src, dst = edges[:, edges[0] != edges[1]]
        degree = torch.from_numpy(graph.degree[n_id.cpu().numpy()]).to(h.device)
        return layer(h, Block(src, dst, torch.ones(len(src), device=h.device), degree, batch_size))

    middle = [partial(whole_layer, layer) for layer in model.layers]
    last = partial(_output, model, output, x=db.table("x", cache=0), n_id=None)
    memory = "10%" if model.config.memory is None else model.config.memory
    options = {"memory": memory, "device": model.head.weight.device, "replace": True, "progress": progress}
    infer([lambda x: model.inputs(to_tensor(x)), *middle, last], db, table, weight=None, message_edges="all", **options)


@torch.no_grad()
def _by_batch(model: Model, x: fdb.Table, graph: GraphView, output: str, progress: bool | None) -> Iterator[np.ndarray]:
    config = model.config
    device = model.head.weight.device
    sampler = evaluation_sampler(config)
    rng = np.random.default_rng(config.seed)
    starts = range(0, len(x), config.eval_batch_size)
    for start in tqdm(starts, unit="batch", leave=False, disable=None if progress is None else not progress):
        sample = sampler.sample(graph, np.arange(start, min(start + starts.step, len(x))), config.layers, rng)
        features = to_tensor(x.gather(sample.n_id)).to(device)
        top = model.states(features, [block.to(device) for block in sample.blocks])[1]
        yield _output(model, output, top, x, sample.n_id).cpu().numpy()
