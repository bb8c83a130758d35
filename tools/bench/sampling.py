"""The sampler alone: from disk beside the page cache, and on one thread beside pyg-lib with the graph in RAM."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import featuredb

from .measure import Meter, Row, drain, in_turn
from .workload import Workload

WINDOW_MEMORY = "128MiB"
_BATCHES = 48
_TIMES = 1 << 20


class _Pairing(NamedTuple):
    """One kind of sample, drawn for some seeds."""

    name: str
    ours: Callable[[Any], Any]
    theirs: Callable[[Any], Callable[[Any], Any]]
    """Makes pyg-lib's draw, for an integer type."""


def epoch(workload: Workload, fanout: list[int], io: str) -> dict:
    """A mapped graph is timed once its pages are cached and checked."""
    graph = featuredb.open(workload.store).graph(io=io)
    seeds = workload.seeds
    meter = Meter()
    if io == "mmap":
        drain(graph.sample_many(seeds[: 2 * _BATCHES], fanout, 0))
    with meter.running():
        drain(graph.sample_many(seeds, fanout, 0, memory=WINDOW_MEMORY))
    return meter.result()


def edges_of(workload: Workload) -> np.ndarray:
    return edges_in(featuredb.open(workload.graph_store).graph())


def edges_in(graph: featuredb.Graph) -> np.ndarray:
    """(2, E), ascending in destination."""
    nodes = np.arange(graph.num_dst)
    indptr, sources, _ = graph.neighbors(nodes)
    return np.stack([sources, np.repeat(nodes, np.diff(indptr))])


def _csc(edges: np.ndarray, nodes: int, dtype: Any) -> list[Any]:
    import torch

    return [
        torch.from_numpy(part).to(dtype).contiguous()
        for part in (np.searchsorted(edges[1], np.arange(nodes + 1)), edges[0])
    ]


def _untyped(db: featuredb.Database, edges: np.ndarray, nodes: int, fanout: list[int]) -> Iterator[_Pairing]:
    """Times and weights are uniform, and seeds see the first half of the edges."""
    import pyg_lib  # type: ignore[import-not-found]
    import torch

    rng = np.random.default_rng(0)
    times: Any = rng.integers(_TIMES, size=edges.shape[1])
    weights: Any = rng.random(edges.shape[1], np.float32)
    with db.write() as tx:
        tx.put_graph("graph", edges, nodes)
        tx.put("graph/time", times)
        tx.put("graph/weight", weights)
        tx.index_graph("graph", time="graph/time", weight="graph/weight")
    ours = functools.partial(db.graph().sample, fanout=fanout)
    order = np.argsort(edges[1] * _TIMES + times)  # which pyg-lib needs
    edges = edges[:, order]
    times = torch.from_numpy(times[order])
    weights = torch.from_numpy(weights[order])

    def theirs(dtype: Any, **options: Any) -> Callable[[Any], Any]:
        sample = functools.partial(pyg_lib.sampler.neighbor_sample, *_csc(edges, nodes, dtype), csc=True, **options)

        def draw(seeds: Any) -> Any:
            when = {"seed_time": torch.full(seeds.shape, _TIMES // 2)} if "edge_time" in options else {}
            return sample(seeds.to(dtype), fanout, **when)

        return draw

    yield _Pairing("uniform", ours, theirs)
    yield _Pairing(
        "weighted", functools.partial(ours, weight="graph/weight"), functools.partial(theirs, edge_weight=weights)
    )
    temporal = functools.partial(ours, time="graph/time", seed_time=_TIMES // 2)
    yield _Pairing("temporal", temporal, functools.partial(theirs, edge_time=times, disjoint=True))


def _typed(db: featuredb.Database, edges: np.ndarray, nodes: int, fanout: list[int]) -> Iterator[_Pairing]:
    """Even and odd nodes are two types, with four relations that each draw half the fanout."""
    import pyg_lib
    from torch_geometric.sampler import NodeSamplerInput

    from featuredb.adapters.pyg import NeighborSampler

    names = ("even", "odd")
    count = -(-nodes // 2)
    halves = [-(-hop // 2) for hop in fanout]
    graphs = {}
    with db.write() as tx:
        for src, dst in itertools.product((0, 1), repeat=2):
            key = (names[src], "to", names[dst])
            graphs[key] = edges[:, (edges[0] & 1 == src) & (edges[1] & 1 == dst)] >> 1
            tx.put_graph("/".join(key), graphs[key], (count, count))
    sampler = NeighborSampler(db, halves)

    def theirs(dtype: Any) -> Callable[[Any], Any]:
        pointers = {}
        rows = {}
        for key, relation in graphs.items():
            pointers[key], rows[key] = _csc(relation, count, dtype)
        sample = pyg_lib.sampler.hetero_neighbor_sample
        hops = dict.fromkeys(graphs, halves)
        return lambda seeds: sample(pointers, rows, {"even": (seeds >> 1).to(dtype)}, hops, csc=True)

    def ours(seeds: Any) -> Any:
        return sampler.sample_from_nodes(NodeSamplerInput(None, seeds >> 1, input_type="even"))

    yield _Pairing("heterogeneous", ours, theirs)


def against_pyg_lib(workload: Workload, fanout: list[int], folder: Path, repeats: int) -> list[Row]:
    """pyg-lib has whichever integer type it is faster with."""
    import torch

    torch.set_num_threads(1)
    edges = edges_of(workload)
    nodes = featuredb.open(workload.store).graph().num_dst
    batches = torch.from_numpy(workload.seeds[:_BATCHES])
    rows = []

    def timed(draw: Callable[[Any], Any]) -> Callable[[], None]:
        return lambda: drain(map(draw, batches))

    for number, kinds in enumerate((_untyped, _typed)):
        for name, ours, theirs in kinds(featuredb.open(folder / f"{number}.fdb", "a"), edges, nodes, fanout):
            case = {f"{len(batches)} {name} samples": timed(ours)}
            by_dtype = (
                in_turn(case, "pyg-lib", timed(theirs(dtype)), repeats)[0] for dtype in (torch.int32, torch.int64)
            )
            rows.append(max(by_dtype, key=lambda row: row["ratios"]["pyg-lib"]))
    return rows
