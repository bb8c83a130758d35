"""`hops` and `last_hop`: inputs that hold propagated features, in stores that last as long as a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch

import featuredb as fdb

from .batching import chunks
from .config import Config
from .features import check_finite, to_tensor
from .graphs import GraphView
from .ranks import Ranks
from .samplers import Block, Sample

_CHUNK_BYTES = 8 << 20


def _step(table: fdb.Table) -> int:
    return max(1, _CHUNK_BYTES * len(table) // max(table.nbytes, 1))


def _write(path: Path, x: fdb.Table, graph: GraphView, config: Config) -> None:
    """`[X, PX, PPX, ..., log(1 + degree)]`, where P takes the mean over the view's neighbours. For `last_hop`, the rows
    of PX follow those of X instead."""
    names = [f"x{hop}" for hop in range(1, (config.hops or 1) + 1)]
    memory = "10%" if config.memory is None else config.memory
    with fdb.open(path, "a") as db:
        with db.write() as tx:
            tx.put("x", x)
            tx.put_graph("graph", (np.stack([src, nodes[dst]]) for nodes, src, dst in graph.scan()), graph.num_nodes)
        db.propagate("x", names, memory=memory)

        def joined(tables: list[fdb.Table]) -> Iterator[np.ndarray]:
            for at in range(0, len(x), step := _step(tables[-1])):
                parts = [table[at : at + step] for table in tables] + [np.log1p(graph.degree[at : at + step])]
                yield np.concatenate([part.reshape(len(part), -1).astype(np.float32) for part in parts], axis=1)

        def stacked(tables: list[fdb.Table]) -> Iterator[np.ndarray]:
            step = _step(tables[-1])
            return (table[at : at + step].astype(np.float32) for table in tables for at in range(0, len(x), step))

        with db.write() as tx:
            tx.put("x", (stacked if config.last_hop else joined)([db.table(name, cache=0) for name in ("x", *names)]))
            for name in names:
                tx.drop(name)
        db.gc()


def with_stand_ins(sample: Sample, graph: GraphView) -> Sample:
    """One layer deeper: each node that has edges gets one, from the row that has the mean over them."""
    nodes, degree = sample.n_id, graph.degree[sample.n_id]
    owners = np.flatnonzero(degree)
    block = Block(
        src=torch.arange(len(nodes), len(nodes) + len(owners)),
        dst=torch.from_numpy(owners),
        importance=torch.ones(len(owners)),
        degree=torch.from_numpy(np.concatenate([degree, degree[owners]])),
        num_dst=len(nodes),
    )
    return Sample(np.concatenate([nodes, graph.num_nodes + nodes[owners]]), [block, *sample.blocks])


def check_features(x: fdb.Table) -> None:
    """Once propagated, a NaN would be blamed on the wrong node."""
    for at in range(0, len(x), step := _step(x)):
        rows = to_tensor(x[at : at + step])
        check_finite(rows.float(), rows, np.arange(at, at + len(rows)))


@contextmanager
def hop_stores(
    db: fdb.Database, graphs: Mapping[str, GraphView], config: Config, ranks: Ranks
) -> Iterator[dict[str, fdb.Database]]:
    """A store for each view, whose `x` has seen no other edges. One rank on each host makes them."""
    with ExitStack() as stack:
        folder = None
        if ranks.local_rank == 0:
            folder = stack.enter_context(db.temporary_folder())
            check_features(x := db.table("x", cache=0))
            for name, graph in graphs.items():
                _write(folder / name, x, graph, config)
        folder = ranks.gather(folder)[ranks.rank - ranks.local_rank]
        yield {name: fdb.open(folder / name, "a") for name in graphs}


def moments(x: fdb.Table, nodes: np.ndarray) -> torch.Tensor:
    """Each column's mean and standard deviation over these nodes. A column that hardly varies gets a deviation of 1."""
    mean = sum(x[ids].sum(0, np.float64) for ids in chunks(nodes, _step(x))) / len(nodes)
    deviation = np.sqrt(sum(np.square(x[ids] - mean).sum(0) for ids in chunks(nodes, _step(x))) / len(nodes))
    return torch.from_numpy(np.stack([mean, np.where(deviation > 1e-6 * np.abs(mean), deviation, 1)]))
