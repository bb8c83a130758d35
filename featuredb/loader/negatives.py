"""The nodes that a link batch's negatives are drawn from."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ... import InvalidInputError
from ..._arrays import among, as_tensor
from ...sampling.columns import Column
from ...storage.times import Clock
from .view import EdgeType, PygView, ends

_SCAN_ROWS = 1 << 20


class Negatives:
    """Stands in for a NegativeSampling, which would draw erased nodes, and only from torch's global generator."""

    def __init__(self, given: Any, view: PygView, edge_type: EdgeType) -> None:
        self.amount, self.is_binary, self.is_triplet = given.amount, given.is_binary, given.is_triplet
        self.generator: torch.Generator | None = None
        self._sums: dict[str, torch.Tensor] = {}
        self._live_below: dict[str, torch.Tensor] = {}
        """For each erased node, how many others come before it."""
        for end, node_type in zip(("src", "dst"), ends(edge_type), strict=True):
            count, erased = view.num_nodes[node_type], torch.from_numpy(view.erased(node_type))
            self._live_below[end] = erased - torch.arange(len(erased))
            if (given_weight := getattr(given, f"{end}_weight")) is None:
                continue
            weight = given_weight.cpu().double().flatten().clone()
            if len(weight) == count:
                weight[erased] = 0
            self._sums[end] = weight.cumsum(0)
            if len(weight) != count or not (weight >= 0).all() or not 0 < self._sums[end][-1] < torch.inf:
                raise InvalidInputError(
                    f"neg_sampling's {end}_weight needs a finite weight for each of {count:,} nodes, "
                    "none below zero and not all zero"
                )

    def sample(self, count: int, endpoint: str, num_nodes: int) -> torch.Tensor:
        if (sums := self._sums.get(endpoint)) is not None:
            shares = 1 - torch.rand(count, dtype=sums.dtype, generator=self.generator)
            return torch.searchsorted(sums, shares * sums[-1])
        live_below = self._live_below[endpoint]
        ranks = torch.randint(num_nodes - len(live_below), (count,), generator=self.generator)
        return ranks + torch.searchsorted(live_below, ranks, right=True) if len(live_below) else ranks


class NodeTimes:
    """What PyG's negative sampling asks of a tensor of times, without loading them all."""

    def __init__(self, column: Column, clock: Clock, count: int, erased: np.ndarray) -> None:
        self._column, self._clock, self._count, self._erased = column, clock, count, erased
        self._earliest = -1

    def of(self, ids: np.ndarray) -> np.ndarray:
        return self._column.times_by(self._clock, ids)

    def __getitem__(self, ids: torch.Tensor) -> torch.Tensor:
        return as_tensor(self.of(ids.reshape(-1).numpy().copy())).view(ids.shape)

    def argmin(self) -> int:
        if self._earliest < 0:
            parts = (np.arange(at, min(at + _SCAN_ROWS, self._count)) for at in range(0, self._count, _SCAN_ROWS))
            live = (ids[~among(ids, self._erased)] for ids in parts)
            firsts = np.array([ids[self.of(ids).argmin()] for ids in live if len(ids)])
            self._earliest = int(firsts[self.of(firsts).argmin()])
        return self._earliest
