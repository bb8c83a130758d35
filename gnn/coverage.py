"""How much of the seeds' neighbourhoods a sampler lets the model see."""

from __future__ import annotations

import warnings

import numpy as np

from .ranks import Ranks
from .samplers import Block

KEYS = ("max_layer_nodes", "edges_kept", "seeds_cut_off")
_LOW = 0.25


class Coverage:
    """Sums over an epoch's batches."""

    def __init__(self) -> None:
        self._largest, self._sums = 0, np.zeros(4)

    def add(self, blocks: list[Block]) -> None:
        top = blocks[-1]
        degree = top.degree[: top.num_dst]
        linked = int(degree.count_nonzero())
        self._largest = max(self._largest, len(blocks[0].degree))
        self._sums += [len(top.dst), int(degree.sum()), linked - len(top.dst.unique_consecutive()), linked]

    def over(self, ranks: Ranks) -> dict[str, float]:
        """The largest layer; the share of the seeds' edges that were kept; and the share of the seeds with edges that
        kept none."""
        kept, edges, cut_off, linked = ranks.sum(self._sums.tolist())
        values = max(ranks.gather(self._largest)), kept / edges if edges else 1.0, cut_off / max(linked, 1)
        return dict(zip(KEYS, values, strict=True))


def warn_if_low(coverage: dict[str, float]) -> None:
    if coverage["seeds_cut_off"] > _LOW:
        warnings.warn(
            f"{coverage['seeds_cut_off']:.0%} of the seeds get none of their neighbours, and only "
            f"{coverage['edges_kept']:.1%} of their edges are kept, so the model hardly sees the graph; "
            "raise samples, or use batching 'grown' with fewer clusters",
            stacklevel=4,
        )
