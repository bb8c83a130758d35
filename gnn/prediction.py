"""Write a model's output for every node back into the store."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

import featuredb as fdb

from .checkpoints import load
from .features import check_finite, to_tensor
from .feeds import evaluation_sampler
from .graphs import GraphView
from .model import Model
from .ranks import open_device
from .tasks import SPLITS, open_inputs
from .training import opened

OUTPUTS = ("predictions", "probabilities", "embeddings")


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
    """Write a row for every node, one batch at a time and in one commit. Returns the table's name.

    `model` is `Result.model` or a checkpoint's path. `output` is "predictions" (a class, or a 0 or 1 for each
    label), "probabilities" or "embeddings"; a link model has only the last. `table` defaults to `output`.
    """
    network = model if isinstance(model, Model) else load(model)
    outputs = OUTPUTS if network.config.task == "node" else OUTPUTS[-1:]
    output = output or outputs[0]
    if output not in outputs:
        raise fdb.InvalidInputError(f"this model's output must be one of {', '.join(outputs)}, not {output!r}")
    table = table or output
    if table in ("x", "y", "graph", *(f"{split}_idx" for split in SPLITS)):
        raise fdb.InvalidInputError(f"{table!r} is part of the dataset; write to another table")
    network.to(open_device(device)).eval()

    with opened(db, "a") as store:
        x, graph = open_inputs(store)
        if (width := int(np.prod(x.shape[1:]))) != network.in_dim:
            raise fdb.InvalidInputError(f"the model takes {network.in_dim} features, but table 'x' has {width}")
        if table in store and not replace:
            raise fdb.InvalidInputError(f"{table!r} exists in the store; replace it, or choose another table")
        with store.write() as tx:
            tx.put(table, _rows(network, x, GraphView(graph), output, progress))
    return table


def _rows(model: Model, x: fdb.Table, graph: GraphView, output: str, progress: bool | None) -> Iterator[np.ndarray]:
    config, device = model.config, model.head.weight.device
    sampler, rng = evaluation_sampler(config), np.random.default_rng(config.seed)
    starts = range(0, len(x), config.eval_batch_size)
    for start in tqdm(starts, unit="batch", leave=False, disable=None if progress is None else not progress):
        sample = sampler.sample(graph, np.arange(start, min(start + starts.step, len(x))), config.layers, rng)
        features = to_tensor(x.gather(sample.n_id)).to(device)
        with torch.no_grad():
            out = model.states(features, [block.to(device) for block in sample.blocks])[1]
            if output != "embeddings" or config.task == "link":
                out = model.head(out)
        check_finite(out, features, sample.n_id)
        out = out.float()
        if output == "predictions":
            out = (out > 0).to(torch.uint8) if model.multilabel else out.argmax(1)
        elif output == "probabilities":
            out = out.sigmoid() if model.multilabel else out.softmax(1)
        yield out.cpu().numpy()
