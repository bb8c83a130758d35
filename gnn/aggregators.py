"""Aggregators map a layer's states `(num_src, in_dim)` and its `Block` to the parents' `(num_dst, out_dim)`."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

import featuredb as fdb

from .ops import Linear, propagate
from .samplers import Block
from .sparse import SparseRows

_LEAKY_SLOPE = 0.2  # GAT's
_STRANGER_BIAS = -6.0  # at first: strangers are many, so they start with little weight each


def _with_loops(block: Block) -> tuple[Tensor, Tensor, Tensor]:
    """`src` and `dst` with a self-loop before each parent's edges, and where the block's own edges now lie."""
    device = block.dst.device
    dst = torch.repeat_interleave(torch.bincount(block.dst, minlength=block.num_dst) + 1)
    moved = torch.arange(len(block.dst), device=device) + block.dst + 1
    return dst.index_copy(0, moved, block.src), dst, moved


class OwnState(Linear):
    """Looks at no neighbour, which makes the model an MLP."""

    def forward(self, h: Tensor | SparseRows, block: Block) -> Tensor:  # type: ignore[override]
        return super().forward(h[: block.num_dst])


class GCNAggregator(nn.Module):
    """Equation 3: `W sum(importance * A[v, u] * h[u])` over `v` and its drawn neighbours, for GCN's matrix `A`."""

    def __init__(self, in_dim: int, out_dim: int) -> None:
        super().__init__()
        self.linear = Linear(in_dim, out_dim)

    def forward(self, h: Tensor | SparseRows, block: Block) -> Tensor:
        src, dst, moved = _with_loops(block)
        weight = (1 / (block.degree + 1.0))[dst].index_copy(0, moved, block.gcn_weight * block.importance)
        return self.linear.of_sums(h, src, dst, weight, block.num_dst)


class MeanAggregator(nn.Module):
    """GraphSAGE's: `W mean(h[u]) + W' h[v]`, the mean being over drawn neighbours, weighted by importance."""

    def __init__(self, in_dim: int, out_dim: int) -> None:
        super().__init__()
        self.linear = Linear(in_dim, out_dim)
        self.root = Linear(in_dim, out_dim, bias=False)

    def forward(self, h: Tensor | SparseRows, block: Block) -> Tensor:
        total = block.importance.new_zeros(block.num_dst).index_add_(0, block.dst, block.importance)
        mean = self.linear.of_sums(h, block.src, block.dst, block.importance / total[block.dst], block.num_dst)
        return mean + self.root(h[: block.num_dst])


class AttentionAggregator(nn.Module):
    """Equations 7 and 8: each head sums `W h[u]`, weighted by a softmax of `LeakyReLU(a h[v] + b h[u])`.

    `mode` says which `u` a parent `v` attends to, besides itself:

    - "neighbors": its neighbours in the layer. This is GAT.
    - "paper": the drawn nodes, neighbours or not.
    - "biased": both, with a learned bias on the score for each of self, neighbour and stranger.

    The drawn nodes are the first `samples` after the parents. With `root`, a map of the parent's own state is added,
    as in `MeanAggregator`.
    """

    def __init__(
        self, in_dim: int, out_dim: int, heads: int = 4, mode: str = "biased", samples: int = 100, root: bool = False
    ) -> None:
        super().__init__()
        if out_dim % heads:
            raise fdb.InvalidInputError(f"{heads} heads cannot share a width of {out_dim} equally")
        if mode not in ("biased", "neighbors", "paper"):
            raise fdb.InvalidInputError(f"mode must be biased, neighbors or paper, not {mode!r}")
        self.heads = heads
        self.mode = mode
        self.samples = samples
        self.linear = Linear(in_dim, out_dim)
        # Equation 8 multiplies by a square matrix and then by a vector. This is their product, for each head.
        self.score = Linear(in_dim, 2 * heads, bias=False)
        self.root = Linear(in_dim, out_dim, bias=False) if root else None
        if mode == "biased":
            biases = torch.tensor([0.0, 0.0, _STRANGER_BIAS])  # for self, neighbour and stranger
            self.kind_bias = nn.Parameter(biases.repeat(heads, 1))

    def forward(self, h: Tensor | SparseRows, block: Block) -> Tensor:
        out = self._attended(h, block)
        return out if self.root is None else out + self.root(h[: block.num_dst])

    def _attended(self, h: Tensor | SparseRows, block: Block) -> Tensor:
        heads = self.heads
        parents = block.num_dst
        values = self.linear(h).view(len(h), heads, -1)
        as_dst, as_src = self.score(h).float().T.contiguous().split(heads)  # each (heads, nodes)

        if self.mode == "paper":
            src = dst = torch.arange(parents, device=values.device)
        else:
            src, dst, _ = _with_loops(block)
        by_dst = dst.expand(heads, -1)
        scores = as_dst.gather(1, by_dst) + as_src.gather(1, src.expand(heads, -1))
        scores = functional.leaky_relu(scores, _LEAKY_SLOPE)
        if self.mode == "biased":
            scores = scores + torch.where(src == dst, self.kind_bias[:, :1], self.kind_bias[:, 1:2])
        peak = scores.new_zeros(heads, parents).scatter_reduce_(1, by_dst, scores.detach(), "amax", include_self=False)
        weight = (scores - peak.gather(1, by_dst)).exp()
        total = torch.zeros_like(peak).scatter_add(1, by_dst, weight)

        drawn = slice(parents, min(len(h), parents + self.samples))
        if self.mode == "neighbors" or drawn.stop == parents:
            return propagate(values, src, dst, weight / total.gather(1, by_dst), parents).flatten(1)

        # A dense softmax over the drawn nodes, in which one more column stands for all the edges above.
        shared = functional.leaky_relu(as_dst[:, :parents, None] + as_src[:, None, drawn], _LEAKY_SLOPE)
        edges = peak + total.log()
        if self.mode == "biased":
            shared = shared.add_(_hide_neighbors(block, drawn))
            edges = edges - self.kind_bias[:, 2:]
        shared, edges = torch.cat([shared, edges[:, :, None]], 2).softmax(2).split(drawn.stop - parents, 2)
        out = propagate(values, src, dst, weight * (edges.squeeze(2) / total).gather(1, by_dst), parents)
        return (out + (shared.to(out.dtype) @ values[drawn].transpose(0, 1)).transpose(0, 1)).flatten(1)


def _hide_neighbors(block: Block, drawn: slice) -> Tensor:
    """A (parents, drawn) matrix to add to scores: zero for strangers, and minus infinity for neighbours."""
    mask = block.importance.new_zeros(block.num_dst, drawn.stop - drawn.start)
    linked = (block.src >= drawn.start) & (block.src < drawn.stop)
    mask[block.dst[linked], block.src[linked] - drawn.start] = -torch.inf
    return mask
