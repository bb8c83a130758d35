"""A link batch's negatives: nodes that are not erased and, if they have times, exist at their seed's."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .. import InvalidInputError
from .._arrays import as_array

_SCAN_NODES = 1 << 18  # whose times are read at once
_EARLIEST_NODES = 1 << 16  # these are listed, since a blind try would seldom find one of so few
_MAX_TRIES = 1 << 18  # in one round, for all seeds together


class NegativeRule(NamedTuple):
    is_triplet: bool
    amount: float
    src_weight: Any = None
    dst_weight: Any = None


def past_gaps(ranks: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """The numbers that have those ranks, once some are skipped. `gaps` is the i-th skipped number less i."""
    return ranks + gaps.searchsorted(ranks, "right") if len(gaps) else ranks


def _by_weight(sums: np.ndarray, limits: Any, count: int, rng: np.random.Generator) -> np.ndarray:
    return sums.searchsorted((1 - rng.random(count)) * limits)


class _EarliestNodes(NamedTuple):
    """The first nodes to exist, in that order."""

    ids: np.ndarray
    times: np.ndarray
    weight_sums: np.ndarray


class NegativePool:
    """The nodes of one type. `times` gives those of some ids, or is None."""

    def __init__(self, count: int, erased: np.ndarray, weight: Any, times: Callable | None, what: str) -> None:
        self._live_count = count - len(erased)
        self._gaps = erased - np.arange(len(erased))
        self._times = times
        self._weights = self._sums = None
        if weight is not None:
            weights = as_array(weight, what).astype(np.float64).reshape(-1)
            self._weights = weights
            if len(weights) == count:
                weights[erased] = 0
            self._sums = weights.cumsum()
            if len(weights) != count or not (weights >= 0).all() or not 0 < self._sums[-1] < np.inf:
                raise InvalidInputError(
                    f"{what} needs a finite weight for each of {count:,} nodes, none below zero and not all zero"
                )

    def _any(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if self._sums is not None:
            return _by_weight(self._sums, self._sums[-1], count, rng)
        return past_gaps(rng.integers(self._live_count, size=count), self._gaps)

    @cached_property
    def _earliest(self) -> _EarliestNodes:
        assert self._times
        kept = np.empty(0, np.int64)
        for first in range(0, self._live_count, _SCAN_NODES):
            ids = past_gaps(np.arange(first, min(first + _SCAN_NODES, self._live_count)), self._gaps)
            kept = np.concatenate([kept, ids if self._weights is None else ids[self._weights[ids] > 0]])
            kept = kept[np.argsort(self._times(kept), kind="stable")[:_EARLIEST_NODES]]
        weights = np.ones(len(kept)) if self._weights is None else self._weights[kept]
        return _EarliestNodes(kept, self._times(kept), np.cumsum(weights))

    def draw(self, count: int, seed_times: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        nodes = self._any(count, rng)
        if self._times is None or seed_times is None:
            return nodes
        late = np.flatnonzero(self._times(nodes) > seed_times)
        if not len(late):
            return nodes
        earliest = self._earliest
        existing = earliest.times.searchsorted(seed_times[late], "right")
        if not existing.all():
            raise InvalidInputError(f"no node exists yet at the time {seed_times[late].min()}, to be a negative")
        is_listed = (existing < len(earliest.ids)) | (len(earliest.ids) < _EARLIEST_NODES)
        limits = earliest.weight_sums[existing[is_listed] - 1]
        nodes[late[is_listed]] = earliest.ids[_by_weight(earliest.weight_sums, limits, int(is_listed.sum()), rng)]
        late = late[~is_listed]
        tries = 1
        while len(late):  # many nodes exist for these, so trying again soon finds one
            tries = max(1, min(2 * tries, _MAX_TRIES // len(late)))
            tried = self._any(len(late) * tries, rng)
            exists = self._times(tried).reshape(-1, tries) <= seed_times[late, None]
            nodes[late] = tried[np.arange(len(late)) * tries + exists.argmax(1)]
            late = late[~exists.any(1)]
        return nodes


class NegativeDraws(NamedTuple):
    """A rule, and the pools of one edge type's ends."""

    rule: NegativeRule
    src: NegativePool
    dst: NegativePool
