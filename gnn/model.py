"""A stack of aggregators and a linear head."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .aggregators import AttentionAggregator, GCNAggregator, MeanAggregator, OwnState
from .config import Config
from .ops import Linear, dropout
from .samplers import Block
from .sparse import SparseRows, worth_compressing

AggregatorFactory = Callable[[int, int], nn.Module]


class _Layer(nn.Module):
    """`norm(skip(h) + dropout(relu(aggregate(h))))`. The skip is a projection where the width changes."""

    def __init__(self, aggregator: AggregatorFactory, in_dim: int, config: Config) -> None:
        super().__init__()
        self.aggregator = aggregator(in_dim, config.hidden)
        self.skip: nn.Module | None = None
        if config.skip:
            self.skip = nn.Identity() if in_dim == config.hidden else Linear(in_dim, config.hidden, bias=False)
        self.norm = config.norm
        self.dropout = config.dropout

    def forward(self, h: Tensor | SparseRows, block: Block) -> Tensor:
        out = dropout(self.aggregator(h, block).relu(), self.dropout if self.training else 0)
        if self.skip is not None:
            out = out + self.skip(h[: block.num_dst])
        return functional.layer_norm(out, out.shape[1:]) if self.norm else out


class Model(nn.Module):
    """The network that `config` describes. `aggregator(in_dim, out_dim)` replaces the one that it names."""

    def __init__(
        self,
        config: Config,
        in_dim: int,
        out_dim: int,
        multilabel: bool = False,
        aggregator: AggregatorFactory | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.in_dim = in_dim
        self.multilabel = multilabel
        named: dict[str, AggregatorFactory] = {
            "gcn": GCNAggregator,
            "mean": MeanAggregator,
            "none": OwnState,
            "attention": partial(
                AttentionAggregator,
                heads=config.heads,
                mode=config.attention_mode,
                samples=config.samples,
                root=config.root,
            ),
        }
        widths = [in_dim] + [config.hidden] * (config.layers - 1)
        # A user's aggregator is promised tensors. So are an identity skip and, in a model of one layer, the sampler.
        self._takes_sparse = (
            aggregator is None and config.precision == "float32" and in_dim != config.hidden and config.layers > 1
        )
        self.layers = nn.ModuleList(_Layer(aggregator or named[config.aggregator_name], n, config) for n in widths)
        self.head = Linear(config.hidden, out_dim)
        if config.hops:  # each input's mean and standard deviation over the training nodes
            self.register_buffer("moments", torch.stack([torch.zeros(in_dim), torch.ones(in_dim)]))

    def inputs(self, x: Tensor) -> Tensor:
        if self.config.hops:
            mean, deviation = self.get_buffer("moments")
            x = (x.float() - mean) / deviation
        return x.to(getattr(torch, self.config.precision))

    def states(self, x: Tensor, blocks: Sequence[Block]) -> tuple[Tensor, Tensor]:
        """The input and the output of the top layer. The output is the seeds' embeddings."""
        # Attention maps every row. The others sum first, and map only the parents'.
        dense_rows = len(x) if self.config.aggregator_name == "attention" else blocks[0].num_dst
        sparse = self._takes_sparse and not self.config.hops and worth_compressing(x, dense_rows)
        h: Any = SparseRows.of(x) if sparse else self.inputs(x)
        for layer, block in zip(self.layers, blocks, strict=True):
            below = h
            h = layer(below, block)
        return below, h

    def forward(self, x: Tensor, blocks: Sequence[Block]) -> Tensor:
        """The seeds' logits or, for link prediction, the vectors whose dot products score pairs."""
        return self.head(self.states(x, blocks)[1]).float()
