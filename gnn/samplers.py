"""Samplers choose the nodes and edges of each layer, from the seeds downwards."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

import featuredb as fdb

from .batching import chunks
from .config import LAYER_WISE, Config
from .features import check_finite, on_device, to_tensor
from .graphs import GraphView

_SCORED_BYTES = 4 << 20  # of candidates' features, which the adaptive sampler holds at a time
_LEAST_GAIN = 0.1  # it keeps every neighbour possible, and its importance bounded
_LEAST_MOMENT = 1e-12  # so that its logarithm is finite


@dataclass(frozen=True)
class Block:
    """The edges from a layer to its parents in the layer above, in local ids.

    The parents are the layer's first `num_dst` nodes. Edges are sorted by `dst`, and hold no self-loop.
    """

    src: Tensor
    dst: Tensor
    importance: Tensor  # of each edge: one over the probability that it was drawn
    degree: Tensor  # of each of the layer's nodes, before sampling
    num_dst: int

    @cached_property
    def gcn_weight(self) -> Tensor:
        """Each edge's entry in `D^-1/2 (A + I) D^-1/2`."""
        scale = (self.degree + 1.0).rsqrt()
        return scale[self.src] * scale[self.dst]

    def to(self, device: torch.device) -> Block:
        tensors = (self.src, self.dst, self.importance, self.degree)
        src, dst, importance, degree = (on_device(tensor, device) for tensor in tensors)
        return Block(src, dst, importance, degree, self.num_dst)


@dataclass(frozen=True)
class Sample:
    """The nodes whose features a batch needs, seeds first, and a block for each layer, input layer first."""

    n_id: np.ndarray
    blocks: list[Block]


class Sampler(nn.Module):
    """The base of all samplers. A subclass implements `choose`."""

    learned = False  # whether draws depend on trained weights, so that they cannot be made ahead

    def sample(self, graph: GraphView, seeds: np.ndarray, layers: int, rng: np.random.Generator) -> Sample:
        """Sample `layers` layers below the distinct nodes `seeds`. Each layer is its parents plus what was drawn."""
        nodes = np.asarray(seeds, np.int64)
        blocks = []
        for _ in range(layers):
            num_dst = len(nodes)
            nodes, src, dst, importance = self.choose(graph, nodes, rng)
            edges = torch.from_numpy(src), torch.from_numpy(dst), torch.from_numpy(importance).float()
            blocks.append(Block(*edges, torch.from_numpy(graph.degree[nodes]), num_dst))
        return Sample(nodes, blocks[::-1])

    def choose(self, graph: GraphView, parents: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """One layer: its nodes, parents first, then `src`, `dst` and `importance` as in `Block`."""
        raise NotImplementedError

    def loss(self, block: Block, x: Tensor, hidden: Tensor) -> Tensor | float:
        """What trains a learned sampler, given the top block, the input features and that block's input states."""
        return 0.0


class FullSampler(Sampler):
    """Every neighbour."""

    def choose(self, graph: GraphView, parents: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        src, dst = graph.edges(parents)
        return *graph.number(parents, src), dst, np.ones(len(dst))


class NoSampler(Sampler):
    """No neighbour, for a model that does not use the graph."""

    def choose(self, graph: GraphView, parents: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        return parents, np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)


class NodeWiseSampler(Sampler):
    """GraphSAGE's: up to `fanout` neighbours of each parent, uniformly and without replacement."""

    def __init__(self, fanout: int = 10) -> None:
        super().__init__()
        self.fanout = fanout

    def choose(self, graph: GraphView, parents: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        src, dst, count = graph.draw(parents, self.fanout, int(rng.integers(2**63)))
        return *graph.number(parents, src), dst, np.maximum(count / self.fanout, 1)[dst]


class LayerWiseSampler(Sampler):
    """Adds `samples` of the parents' neighbours to each layer, in random order. A subclass implements `scores`.

    A candidate is drawn with probability `samples * q`, where `q` is its share of the scores, so that its edges'
    importance is the `1 / (samples * q)` of equation 3. Parents are in the layer already, and take no draw.
    """

    def __init__(self, samples: int = 100) -> None:
        super().__init__()
        self.samples = samples

    def scores(self, graph: GraphView, nodes: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """A score for each of `nodes`, positive for those in `src`. `src` and `dst` index `nodes`."""
        raise NotImplementedError

    def choose(self, graph: GraphView, parents: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        src, dst = graph.edges(parents)
        nodes, src = graph.number(parents, src)
        first = len(parents)
        chance = np.ones(len(nodes))
        drawn = rng.permutation(len(nodes) - first) + first
        if len(drawn) > self.samples:
            chance[first:] = _inclusion(self.scores(graph, nodes, src, dst)[first:], self.samples)
            # Systematic sampling: lay the chances end to end, and take those under a comb with teeth 1 apart.
            teeth_passed = np.zeros(len(drawn) + 1, np.int64)
            teeth_passed[1:] = chance[drawn].cumsum() + rng.random()
            drawn = drawn[teeth_passed[1:] != teeth_passed[:-1]]
        layer = np.concatenate([np.arange(first), drawn])
        position = np.full(len(nodes), -1)
        position[layer] = np.arange(len(layer))
        kept = position[src] >= 0
        src = src[kept]
        return nodes[layer], position[src], dst[kept], 1 / chance[src]


def _inclusion(scores: np.ndarray, count: int) -> np.ndarray:
    """Probabilities that sum to `count`, in proportion to `scores` except where that would exceed 1."""
    scale = count / scores.sum()
    if scores.max() * scale > 1:
        ascending = np.sort(scores)
        largest = ascending[::-1][:count]
        rest = np.cumsum(ascending)[::-1][:count]
        scales = (count - np.arange(count)) / rest  # the scale if the i largest are certain
        scale = scales[np.argmax(largest * scales <= 1)]
    return np.minimum(scores * scale, 1)


class BiDiffusionSampler(LayerWiseSampler):
    """BLS-GAN's, equations 4 to 6. With `P = D^-1 A` and parents `V`, the score of `u` is

    `sum(P[u, v] for v in V) * sum(P[v, u] for v in V)`.
    """

    def scores(self, graph: GraphView, nodes: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        step = 1 / np.maximum(graph.degree[nodes], 1)
        to_parents = np.bincount(src, minlength=len(nodes)) * step
        from_parents = np.bincount(src, step[dst], minlength=len(nodes))
        return to_parents * from_parents


class UniformSampler(LayerWiseSampler):
    """Every neighbour of the parents is as likely as any other."""

    def scores(self, graph: GraphView, nodes: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        return np.ones(len(nodes))


class FastGCNSampler(LayerWiseSampler):
    """FastGCN's: a node's score is the squared norm of its column in the normalised adjacency matrix."""

    def scores(self, graph: GraphView, nodes: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        return graph.column_norms[nodes].astype(np.float64)


class AdaptiveSampler(LayerWiseSampler):
    """AS-GCN's: a node's score is its number of edges to parents times `|g(x)|`, for a learned linear `g`."""

    learned = True

    def __init__(self, features: fdb.Table, samples: int = 100) -> None:
        super().__init__(samples)
        self._features = features
        self.weight = nn.Parameter(torch.zeros(int(np.prod(features.shape[1:]))))
        self.bias = nn.Parameter(torch.ones(()))
        rows = max(1, _SCORED_BYTES // max(1, len(self.weight) * features.dtype.itemsize))
        self._rows = np.empty((rows, *features.shape[1:]), features.dtype)
        self._scored: tuple[np.ndarray, np.ndarray] | None = None  # within `sample`: nodes, and their gains

    def sample(self, graph: GraphView, seeds: np.ndarray, layers: int, rng: np.random.Generator) -> Sample:
        # Most candidates recur from layer to layer, so each is read and scored once in a sample.
        # Seeds are parents in every layer, so their scores are never used.
        self._scored = np.asarray(seeds, np.int64), np.ones(len(seeds), np.float32)
        try:
            return super().sample(graph, seeds, layers, rng)
        finally:
            self._scored = None

    def _gain(self, x: Tensor) -> Tensor:
        return torch.addmv(self.bias, x.float(), self.weight).abs() + _LEAST_GAIN

    def scores(self, graph: GraphView, nodes: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        known, gains = self._scored or (np.empty(0, np.int64), np.empty(0, np.float32))
        known, position = graph.number(known, nodes)
        gains = np.concatenate([gains, *map(self._read_gains, chunks(known[len(gains) :], len(self._rows)))])
        if self._scored:
            self._scored = known, gains
        return np.bincount(src, minlength=len(nodes)) * gains[position]

    @torch.no_grad()
    def _read_gains(self, nodes: np.ndarray) -> np.ndarray:
        x = to_tensor(self._features.gather(nodes, out=self._rows[: len(nodes)])).to(self.weight.device)
        gains = self._gain(x).cpu().numpy()
        if not np.isfinite(gains).all():  # several times quicker than torch's test
            check_finite(torch.from_numpy(gains), self._features, nodes)
        return gains

    def loss(self, block: Block, x: Tensor, hidden: Tensor) -> Tensor:
        """The log of the top layer's second moment, `sum(|message(u)|^2 / q(u))`, estimated from the drawn nodes."""
        drawn = block.src >= block.num_dst
        src = block.src[drawn]
        importance = block.importance[drawn]
        gain = self._gain(x[: len(hidden)])[src]
        links = torch.bincount(src)[src]
        message = block.gcn_weight[drawn] * hidden.detach().float().norm(dim=1)[src]
        total_score = (importance * gain).sum()
        return torch.log(total_score * (importance * message**2 / (links * gain)).sum() + _LEAST_MOMENT)


def named_sampler(config: Config, x: fdb.Table) -> Sampler:
    layer_wise = {"bi-diffusion": BiDiffusionSampler, "uniform": UniformSampler, "fastgcn": FastGCNSampler}
    name = config.sampler_name
    if name == "adaptive":
        return AdaptiveSampler(x, config.samples)
    if name in LAYER_WISE:
        return layer_wise[name](config.samples)
    return {"full": FullSampler(), "node-wise": NodeWiseSampler(config.fanout), "none": NoSampler()}[name]


def evaluation_sampler(config: Config) -> Sampler:
    """Takes every neighbour, until that would add more than `eval_samples` nodes to a layer."""
    return NoSampler() if config.sampler_name == "none" else BiDiffusionSampler(config.eval_samples)
