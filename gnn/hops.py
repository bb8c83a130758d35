"""`hops` and `last_hop`: inputs that hold propagated features, in stores that last as long as a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch

import featuredb as fdb

from .batching import chunks
from .config import Config
from .features import check_features, chunk_rows
from .graphs import GraphView
from .ranks import Ranks
from .samplers import Block, Sample

_LEAST_DEVIATION = 1e-6  # as a share of the mean; a column that varies less counts as constant


def _write(path: Path, x: fdb.Table, graph: GraphView, config: Config) -> None:
    """`[X, PX, PPX, ..., log(1 + degree)]`, where P takes the mean over the view's neighbours. For `last_hop`, the rows
    of PX follow those of X instead."""
    names = [f"x{hop}" for hop in range(1, (config.hops or 1) + 1)]
    db = fdb.open(path, "a")
    with db.write() as tx:
        tx.put("x", x)
        tx.put_graph("graph", (np.stack([src, nodes[dst]]) for nodes, src, dst in graph.scan()), graph.num_nodes)
    db.propagate("x", names, memory="10%" if config.memory is None else config.memory)

    def rows(tables: list[fdb.Table]) -> Iterator[np.ndarray]:
        step = chunk_rows(tables[-1])
        if config.last_hop:
            yield from (table[at : at + step].astype(np.float32) for table in tables for at in range(0, len(x), step))
            return
        for at in range(0, len(x), step):
            parts = [table[at : at + step] for table in tables] + [np.log1p(graph.degree[at : at + step])]
            yield np.concatenate([part.reshape(len(part), -1).astype(np.float32) for part in parts], axis=1)

    with db.write() as tx:
        tx.put("x", rows([db.table(name, cache=0) for name in ("x", *names)]))
        for name in names:
            tx.drop(name)
    db.gc()


def with_stand_ins(sample: Sample, graph: GraphView) -> Sample:
    """One layer deeper: each node that has edges gets one, from the row that has the mean over them."""
    nodes = sample.n_id
    degree = graph.degree[sample.n_id]
    owners = np.flatnonzero(degree)
    block = Block(
        src=torch.arange(len(nodes), len(nodes) + len(owners)),
        dst=torch.from_numpy(owners),
        importance=torch.ones(len(owners)),
        degree=torch.from_numpy(np.concatenate([degree, degree[owners]])),
        num_dst=len(nodes),
    )
    return Sample(np.concatenate([nodes, graph.num_nodes + nodes[owners]]), [block, *sample.blocks])


@contextmanager
def input_stores(
    db: fdb.Database, graphs: Mapping[str, GraphView], config: Config, ranks: Ranks
) -> Iterator[dict[str, fdb.Database]]:
    """For each split, the store whose `x` it reads. One that is propagated has seen only that split's edges, and one
    rank on each host makes it."""
    made = [split for split in graphs if config.hops or (config.last_hop and split == "train")]
    with db.temporary_folder() if made and ranks.local_rank == 0 else nullcontext() as temporary:
        if temporary:
            check_features(db.table("x", cache=0))  # once propagated, a NaN would be blamed on the wrong node
            for split in made:
                _write(temporary / split, db.table("x", cache=0), graphs[split], config)
        folder = ranks.gather(temporary)[ranks.rank - ranks.local_rank]
        yield {split: fdb.open(folder / split, "a") if split in made else db for split in graphs}


def moments(x: fdb.Table, nodes: np.ndarray) -> torch.Tensor:
    """Each column's mean and standard deviation over these nodes. A column that hardly varies gets a deviation of 1."""
    mean = sum(x[ids].sum(0, np.float64) for ids in chunks(nodes, chunk_rows(x))) / len(nodes)
    deviation = np.sqrt(sum(np.square(x[ids] - mean).sum(0) for ids in chunks(nodes, chunk_rows(x))) / len(nodes))
    return torch.from_numpy(np.stack([mean, np.where(deviation > _LEAST_DEVIATION * np.abs(mean), deviation, 1)]))
