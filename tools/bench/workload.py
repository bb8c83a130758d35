"""What the benchmark reads: a table, and one epoch of batches. They are generated, or come from a user's store."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

import featuredb

_COMMUNITY_NODES = 4096
_PARETO_SHAPE = 1.6
_MAX_WEIGHT = 5000
_CHUNK_BYTES = 32 << 20
_LAYOUT = 2  # of a workload's folder, so that one which lacks a file is not reused
CLASSES = 64
INSIDE = 0.8


@dataclass(frozen=True)
class Workload:
    """Small and picklable; `folder` holds the trace, and the features unless they are the user's."""

    folder: Path
    store: Path
    table: str

    @property
    def info(self) -> dict[str, Any]:
        return featuredb.open(self.store).info()["tables"][self.table]

    @property
    def row_bytes(self) -> int:
        return self.info["bytes"] // self.info["shape"][0]

    @property
    def width(self) -> int:
        return int(np.prod(self.info["shape"][1:]))

    @property
    def has_seeds(self) -> bool:
        """The batches of a user's plan have none."""
        return (self.folder / "seeds.npy").exists()

    @property
    def seeds(self) -> np.ndarray:
        """A row for each batch."""
        return np.load(self.folder / "seeds.npy")

    @property
    def hot(self) -> np.ndarray | None:
        """The rows by falling degree, for a table of several tiles, whose store has no graph."""
        path = self.folder / "hot.npy"
        return np.load(path, "r") if path.exists() else None

    @property
    def graph_store(self) -> Path:
        """For a table of several tiles, it has the graph of one."""
        path = self.folder / "tile.fdb"
        return path if path.exists() else self.store

    @property
    def offsets(self) -> np.ndarray:
        return np.load(self.folder / "offsets.npy")

    def attach(self, tx: featuredb.Transaction) -> None:
        """Gives another store the table as `x`, with no copy."""
        table = self.info
        tx.attach("x", table["file"], dtype=table["dtype"], shape=tuple(table["shape"]), offset=table["offset"])

    def batches(self) -> Iterator[np.ndarray]:
        """Read one by one, so that the trace adds nothing to a contender's memory."""
        with (self.folder / "ids.bin").open("rb") as file:
            for count in np.diff(self.offsets):
                yield np.fromfile(file, np.int64, count)


def _sorted_distinct(values: np.ndarray) -> np.ndarray:
    values = np.sort(values, axis=None)
    return values[np.diff(values, prepend=-1) != 0]


def pareto_weights(count: int, rng: np.random.Generator) -> np.ndarray:
    """How popular each node is."""
    return np.minimum((1 - rng.random(count)) ** (-1 / _PARETO_SHAPE), _MAX_WEIGHT)


class GeneratedGraph(NamedTuple):
    indptr: np.ndarray
    sources: np.ndarray
    by_community: np.ndarray
    """The nodes, community by community."""


def power_law_graph(nodes: int, degree: int, rng: np.random.Generator, inside: float = INSIDE) -> GeneratedGraph:
    """An undirected graph with Pareto degrees and communities, whose ids say nothing of either. That share of the
    edges lies `inside` one."""
    count = nodes * degree // 2
    weights = pareto_weights(nodes, rng)
    mass = np.cumsum(weights)
    starts = np.searchsorted(mass, np.sort(rng.random(count)) * mass[-1])
    community = starts - starts % _COMMUNITY_NODES
    local = rng.random(count) < inside
    low = np.where(local, mass[community] - weights[community], 0)
    high = np.where(local, mass[np.minimum(community + _COMMUNITY_NODES, nodes) - 1], mass[-1])
    ends = np.searchsorted(mass, low + rng.random(count) * (high - low)).clip(max=nodes - 1)
    names = rng.permutation(nodes)
    starts = names[starts]
    ends = names[ends]
    arcs = _sorted_distinct(np.concatenate([starts * nodes + ends, ends * nodes + starts]))
    return GeneratedGraph(np.searchsorted(arcs, np.arange(nodes + 1) * nodes), arcs % nodes, names)


def write_graph(store: Path, indptr: np.ndarray, sources: np.ndarray) -> None:
    """With a random label for each node."""
    nodes = len(indptr) - 1
    with featuredb.open(store, "a").write() as tx:
        tx.put("y", np.random.default_rng(0).integers(CLASSES, size=nodes))
        tx.put_graph("graph", np.stack([sources, np.repeat(np.arange(nodes), np.diff(indptr))]), nodes)


def _draw_seeds(
    workload: Workload, nodes: np.ndarray, args: argparse.Namespace, rng: np.random.Generator
) -> np.ndarray:
    """From the first of the nodes."""
    labelled = np.sort(nodes[: max(1, int(len(nodes) * args.seed_share))])
    seeds = rng.choice(labelled, (args.batches, args.batch_size), args.batches * args.batch_size > len(labelled))
    np.save(workload.folder / "seeds.npy", seeds)
    return seeds


def _generated_batches(workload: Workload, args: argparse.Namespace) -> Iterator[np.ndarray]:
    """Neighbourhoods drawn with replacement. Successive batches go to successive tiles, whose ids interleave."""
    rng = np.random.default_rng(args.seed)
    indptr, neighbors, by_community = power_law_graph(args.nodes, args.degree, rng, args.inside)
    write_graph(workload.store if args.tiles == 1 else workload.folder / "tile.fdb", indptr, neighbors)
    if args.tiles > 1:
        hottest = np.argsort(-np.diff(indptr), kind="stable")
        np.save(workload.folder / "hot.npy", (hottest[:, None] * args.tiles + np.arange(args.tiles)).ravel())
    for number, seeds in enumerate(_draw_seeds(workload, by_community, args, rng)):
        hops = [seeds]
        for fanout in args.fanout:
            degrees = indptr[hops[-1] + 1] - indptr[hops[-1]]
            firsts = indptr[hops[-1]][degrees > 0, None]
            degrees = degrees[degrees > 0, None]
            found = _sorted_distinct(neighbors[firsts + (rng.random((len(firsts), fanout)) * degrees).astype(np.int64)])
            hops.append(found[~np.isin(found, np.concatenate(hops))])
        nodes = np.concatenate(hops)
        yield nodes * args.tiles + (nodes + number) % args.tiles


def _sampled_batches(workload: Workload, graph: featuredb.Graph, args: argparse.Namespace) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(args.seed)
    names = np.arange(graph.num_dst)
    if workload.store.parent == workload.folder:  # generated rows, which need the graph beside them
        names = rng.permutation(names) if args.shuffle_ids else names
        indptr, sources, _ = graph.neighbors(np.argsort(names))
        write_graph(workload.store, indptr, names[sources])
        graph = featuredb.open(workload.store).graph()
    elif args.shuffle_ids:
        raise featuredb.InvalidInputError("--shuffle-ids is for a store with no table x, whose rows are generated")
    for number, seeds in enumerate(_draw_seeds(workload, names, args, rng)):
        yield graph.sample(seeds, args.fanout, seed=args.seed + number).n_id


def write_features(store: Path, rows: int, dim: int) -> None:
    rng = np.random.default_rng(0)
    step = max(1, _CHUNK_BYTES // (4 * dim))
    with featuredb.open(store, "a").write() as tx:
        tx.put("x", (rng.random((min(step, rows - at), dim), np.float32) for at in range(0, rows, step)))


def _write_trace(folder: Path, batches: Iterable[np.ndarray]) -> None:
    offsets = [0]
    with (folder / "ids.bin").open("wb") as file:
        for ids in batches:
            ids.tofile(file)
            offsets.append(offsets[-1] + len(ids))
    if not offsets[-1]:
        raise featuredb.InvalidInputError("the batches ask for no rows, so there is nothing to measure")
    np.save(folder / "offsets.npy", offsets)


def prepare(args: argparse.Namespace, home: Path) -> Workload:
    """Reuses a workload that an earlier run left in `home`."""
    db = featuredb.open(args.db) if args.db else None
    shape = [args.nodes, args.degree, args.dim, args.batches, args.batch_size, args.fanout, args.tiles, args.seed]
    shape += [args.inside, args.seed_share, args.shuffle_ids]
    digest = xxhash.xxh32_hexdigest(repr([_LAYOUT, shape, db and db.info(), args.plan]).encode())
    folder = home / f"workload-{digest}"
    workload = Workload(folder, folder / "features.fdb", "x")
    batches = _generated_batches(workload, args)
    rows = args.nodes * args.tiles
    if db and args.plan:
        plan = db.plan(args.plan)
        if len(plan.tables) != 1:
            raise featuredb.InvalidInputError(f"bench takes a plan over one table, and this has {len(plan.tables)}")
        workload = Workload(folder, db.path, plan.tables[0])
        batches = (b.ids[plan.tables[0]] if isinstance(b.ids, dict) else b.ids for b in plan.epoch(0))
    elif db:
        graph = db.graph("graph")
        workload = Workload(folder, db.path, "x") if "x" in db else workload
        batches = _sampled_batches(workload, graph, args)
        rows = graph.num_dst
    if not (folder / "offsets.npy").exists():
        folder.mkdir(exist_ok=True)
        if workload.store.parent == folder:
            write_features(workload.store, rows, args.dim)
        _write_trace(folder, batches)
    if workload.info["file"] is None or not workload.info["bytes"]:
        raise featuredb.InvalidInputError(
            f"the baselines need table {workload.table!r} as one file with no codec; compact the store, or convert it"
        )
    return workload


def summarised(workload: Workload, store: Path, codec: str | None) -> Path:
    """A store with the workload's graph and rows, and their means as `x1`; both with that codec."""
    if not store.exists():
        graph = featuredb.open(workload.store).graph()
        with featuredb.open(store, "a") as db:
            with db.write() as tx:
                workload.attach(tx)
                tx.convert("x", codec)
            indptr, sources, _ = graph.neighbors(np.arange(graph.num_dst))
            write_graph(store, indptr, sources)
            db.propagate("x", "x1", progress=False)
            with db.write() as tx:
                tx.convert("x1", codec)
            db.gc()
    return store
